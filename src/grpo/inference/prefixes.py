"""The keys and values of earlier turns, so that a later turn computes only what is new in it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from grpo.models.memory import cache_bytes
from grpo.models.policy import Policy
from grpo.ops.tree import Indices, PrefixTree

BUDGET_SHARE = 0.5
ROOT, NO_SLOT = -2, -1


class PrefixStore:
    """A tree of tokens, each with a slot. Once it is full, further tokens are not kept."""

    _table: Tensor  # [layers, 2, slots, K, D]

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._capacity = int(BUDGET_SHARE * policy.budget_bytes) // cache_bytes(policy.text_config)
        self._slots: dict[tuple[int, int], int] = {}  # by (the slot before, the token)

    def begin_wave(self, contexts: PrefixTree) -> Indices:
        """Give slots to a wave's contexts. The result is the nodes that must be computed."""
        filled, slots = len(self._slots), np.empty(len(contexts.tokens), np.int64)
        chain = [ROOT]  # the slots on the way to a node
        for node, token in enumerate(contexts.tokens.tolist()):
            del chain[contexts.depths[node] + 1 :]
            chain.append(self._slot(chain[-1], token))
            slots[node] = chain[-1]
        lasts = [path[-1] for path in contexts.paths]
        known, new = (slots >= 0) & (slots < filled), slots >= filled
        known[lasts] = False  # their hidden states give the first tokens
        self.last_slots, fresh = slots[lasts].tolist(), np.flatnonzero(~known)
        tensor = self._policy.tensor
        self._fresh = tensor(fresh)
        self._known, self._new = (
            (tensor(np.flatnonzero(nodes)), tensor(slots[nodes])) for nodes in (known, new)
        )
        return fresh

    def complete(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """[computed nodes, K, D] -> [all the wave's nodes, K, D]. It keeps the new ones."""
        if not hasattr(self, "_table"):
            shape = self._policy.text_config.num_hidden_layers, 2, self._capacity, *key.shape[1:]
            self._table = key.new_empty(shape, dtype=torch.float32)
        (known, known_slots), (new, new_slots) = self._known, self._new
        table = self._table[layer]
        both = table.new_empty((2, len(known) + len(key), *key.shape[1:]))
        both[:, known] = table[:, known_slots]
        both[:, self._fresh] = torch.stack([key.float(), value.float()])
        table[:, new_slots] = both[:, new]
        return both[0], both[1]

    def keep(self, slot: int, tokens: Sequence[int], sampled: Tensor) -> None:
        """Add tokens after the one in `slot`. `sampled` is [layers, 2, K, length, D]."""
        filled, old = len(self._slots), 0
        for token in tokens:
            slot = self._slot(slot, token)
            old += 0 <= slot < filled
        added = sampled[..., old : old + len(self._slots) - filled, :]
        self._table[:, :, filled : len(self._slots)] = added.transpose(2, 3)

    def _slot(self, before: int, token: int) -> int:
        if len(self._slots) < self._capacity:
            return self._slots.setdefault((before, token), len(self._slots))
        return self._slots.get((before, token), NO_SLOT)
