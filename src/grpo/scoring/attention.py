"""Attention over shared prefixes, plugged into a model through transformers' AttentionInterface.

The model sees one row of tokens with their positions. An `Attend` decides what each token sees.
Query heads that share a key head lie along an axis of their own, the fold.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from grpo.model.layers import replaced_attention
from grpo.model.policy import Policy
from grpo.scoring.recompute import GatherRows, without_keeping
from grpo.scoring.tree import PrefixTree

# (layer, query [N, key heads, fold, D], key and value [N, key heads, D], scale) -> as query
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

BLOCK_NODES = 64
CUDA_BLOCK_NODES = 1024  # there a call costs more than the masked pairs of a larger block
LEAN_BLOCK_NODES = 256
MASK_SHARE = 1 / 32  # of the memory budget, for the masks that all layers share
KEY_ALIGNMENT = 16  # CUDA's fused kernel would copy a mask of another width, in every layer
_IMPLEMENTATION = "grpo_shared_prefix"


@contextmanager
def shared_prefix_attention(policy: Policy) -> Iterator[None]:
    """Within this, `hidden_states` works, at the policy's precision."""
    AttentionInterface.register(_IMPLEMENTATION, _dispatch)
    with replaced_attention(policy.model.config, _IMPLEMENTATION), policy.autocast():
        yield


def hidden_states(policy: Policy, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """[N] tokens and positions -> [N, H], the input of the output layer."""
    output = policy.model.base_model(
        input_ids=tokens[None], position_ids=positions[None], use_cache=False, grpo_attend=attend
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    grpo_attend: Attend,
    **options: Any,
) -> tuple[Tensor, None]:
    """What the model's attention layers call. `fast_path_obstacle` has ruled out a window."""
    for name in ("softcap", "s_aux"):  # a cap on the scores, and attention sinks
        if options.get(name) is not None:
            raise NotImplementedError(f"attention over a prefix tree cannot apply {name}")
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    output = grpo_attend(
        module.layer_idx, query.unflatten(1, (key.shape[1], -1)), key, value, scaling
    )
    return output.flatten(1, 2)[None], None  # [1, N, heads, D]


class TreeAttention:
    """Each node attends to its ancestors and itself.

    It works on blocks of consecutive nodes. A block sees only itself and the ancestors of its
    first node, so the cost is about N x depth and not N x N.

    The masks of all blocks also take N x depth. Where that is too much, it is lean: it holds the
    mask and the keys of one small block at a time, and makes them again wherever they are needed.
    """

    def __init__(self, policy: Policy, tree: PrefixTree) -> None:
        self._policy, self._tree = policy, tree
        least = CUDA_BLOCK_NODES if policy.device.type == "cuda" else BLOCK_NODES
        # Each block reads a copy of its ancestors' keys, so deep trees get larger blocks.
        self._block = block = max(least, int(tree.depths.max()) // 6)
        mask_bytes = policy.dtype.itemsize * block * int((tree.depths[::block] + block).sum())
        self._lean = len(tree.tokens) > block and mask_bytes > MASK_SHARE * policy.budget_bytes
        if self._lean:
            self._block = max(least, LEAN_BLOCK_NODES)
        else:
            views = [self._keys_and_mask(start) for start in range(0, len(tree.tokens), block)]
            self._keys, self._masks = map(list, zip(*views, strict=True))

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        dtype = self._policy.dtype
        query, key, value = (part.to(dtype).contiguous() for part in (query, key, value))
        queries = query.split(self._block)
        if self._lean:
            outputs = [
                without_keeping(partial(self._attend_alone, place, scale), block, key, value)
                for place, block in enumerate(queries)
            ]
            return torch.cat(outputs)
        keys, values = (GatherRows.apply(part, self._keys) for part in (key, value))  # type: ignore[no-untyped-call]
        blocks = zip(queries, keys, values, self._masks, strict=True)
        return torch.cat([_attend(*block, scale) for block in blocks])

    def _attend_alone(
        self, place: int, scale: float, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        keys, mask = self._keys_and_mask(place * self._block)
        return _attend(query, key.index_select(0, keys), value.index_select(0, keys), mask, scale)

    def _keys_and_mask(self, start: int) -> tuple[Tensor, Tensor]:
        """The nodes that the block from node `start` on reads, and its mask over them."""
        policy, tree = self._policy, self._tree
        stop = min(start + self._block, len(tree.tokens))
        seen = np.flatnonzero(tree.ends[:stop] > start)
        padding = 0, -len(seen) % KEY_ALIGNMENT
        keys = policy.tensor(np.pad(seen, padding))
        ends = policy.tensor(np.pad(tree.ends[seen], padding))  # 0 hides the padding
        queries = torch.arange(start, stop, device=policy.device)[:, None]
        visible = (keys <= queries) & (queries < ends)
        return keys, torch.where(visible, 0.0, -torch.inf).to(policy.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """torch's fused kernel, with key heads as its batch and the fold as its heads."""
    shape = -1, query.shape[2], -1, -1
    key, value = (part.transpose(0, 1)[:, None].expand(shape) for part in (key, value))
    output = scaled_dot_product_attention(query.movedim(0, 2), key, value, mask, scale=scale)
    return output.movedim(2, 0)
