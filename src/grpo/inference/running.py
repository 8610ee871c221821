"""Waves that are being decoded on a CPU, where arithmetic and reading the weights are the cost.

Finished rows leave, rows that are equal so far are computed once, and all the running waves go
through the model together.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from grpo.inference.cache import BranchCache, GroupCache, KernelCache
from grpo.inference.draws import Draws
from grpo.inference.prefixes import PrefixStore
from grpo.inference.sampler import Wave
from grpo.models import kernels
from grpo.models.memory import BatchSize
from grpo.models.policy import Policy
from grpo.ops.attention import Rule, at_positions, hidden_states
from grpo.ops.inputs import TreeInputs
from grpo.ops.tree import Indices, PrefixTree, build_tree
from grpo.records import Request, TokenIds


def contexts_of(wave: Wave) -> tuple[PrefixTree, Indices]:
    """(the tree of its distinct contexts, the one that each row continues)"""
    places: dict[TokenIds, int] = {}
    groups = np.array([places.setdefault(r.context_ids, len(places)) for r in wave.requests])
    return build_tree(list(places)), groups


def prefill(policy: Policy, contexts: PrefixTree, cache: GroupCache) -> tuple[Tensor, Indices]:
    """Fill the cache. For each context: (its [H] last hidden state, the position that follows)"""
    inputs = TreeInputs(policy, contexts)
    hidden = hidden_states(policy, inputs.keywords(cache.fresh), cache.prefill)
    lasts = np.searchsorted(cache.fresh, [path[-1] for path in contexts.paths])
    return hidden[policy.tensor(lasts)], inputs.next_positions()


class RunningWave:
    """`tokens` and `positions` are what the model reads next, one for each branch."""

    def __init__(
        self, policy: Policy, wave: Wave, requests: dict[int, Request], store: PrefixStore | None
    ) -> None:
        """It prefills the contexts, and draws the first tokens."""
        contexts, groups = contexts_of(wave)
        self._policy, self._groups, self._keeps = policy, groups, store is not None
        self.requests, self.draws, length = requests, Draws(policy, wave), wave.max_new_tokens
        widest, longest = int(np.bincount(groups).max()), max(map(len, contexts.paths))
        self.size = BatchSize(len(contexts.paths), widest, longest, length)
        kind = KernelCache if kernels.work(policy.device, policy.dtype) else BranchCache
        self.cache = kind(policy, contexts, groups, length, store)
        self.rows = np.arange(len(groups))  # the unfinished ones
        self._slots = groups  # of each of those rows' branch, in the logits and in the cache
        self._position = 0
        hidden, self._first_positions = prefill(policy, contexts, self.cache)
        self.draw(policy.model.get_output_embeddings()(hidden))

    @property
    def ended(self) -> int:
        return len(self._groups) - len(self.rows)

    def draw(self, logits: Tensor) -> None:
        """From [branches, V] logits, a token for each unfinished row."""
        rows, slots, position, tensor = self.rows, self._slots, self._position, self._policy.tensor
        tokens = self.draws.draw(logits.index_select(0, tensor(slots)), tensor(rows), position)
        going = ~self.draws.ended.cpu().numpy()[rows] & (position + 1 < self.size.new_tokens)
        for row, slot in zip(rows[~going], slots[~going], strict=True) if self._keeps else ():
            self.cache.keep(slot, self._groups[row], self.draws.tokens_before(row, position))
        self.rows, parents, drawn = rows[going], slots[going], tokens.cpu().numpy()[going]
        if not going.any():
            return
        leaders, branches = _branches(parents, drawn)
        groups = self._groups[self.rows[leaders]]
        branch_slots = self.cache.branch(parents[leaders], groups, len(self.rows))
        self._slots, order = branch_slots[branches], np.argsort(branch_slots)
        self.tokens = drawn[leaders[order]]
        self.positions = self._first_positions[groups[order]] + position
        self._position += 1

    def release_ended(self) -> None:
        self.cache.resize(len(self.rows))


def step_together(policy: Policy, waves: Sequence[RunningWave]) -> None:
    """One more token for every unfinished row."""
    counts = [len(wave.tokens) for wave in waves]

    def attend(rule: Rule, *inputs: Tensor) -> Tensor:
        parts = zip(waves, *(torch.split(each, counts) for each in inputs), strict=True)
        return torch.cat([wave.cache.decode(rule, *own) for wave, *own in parts])

    tokens = policy.tensor(np.concatenate([wave.tokens for wave in waves]))
    positions = policy.tensor(np.concatenate([wave.positions for wave in waves]))
    hidden = hidden_states(
        policy, at_positions(tokens, positions), attend if waves[1:] else waves[0].cache.decode
    )
    logits = policy.model.get_output_embeddings()(hidden)
    for wave, own in zip(waves, logits.split(counts), strict=True):
        wave.draw(own)


def _branches(parents: Indices, tokens: Indices) -> tuple[Indices, Indices]:
    """(the first row of each distinct pair of parent and token, each row's place among those)"""
    pairs = parents * (tokens.max() + 1) + tokens
    _, leaders, branches = np.unique(pairs, return_index=True, return_inverse=True)
    return leaders, branches
