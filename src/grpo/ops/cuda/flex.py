"""Attention over a prefix tree as one call of torch's FlexAttention."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from grpo.ops.attention import PrefixTree, Rule

BLOCK = 128  # nodes
RECOMPILE_LIMIT = 64  # torch's is 8, and each size of head takes several


class FlexTreeAttention:
    def __init__(self, tree: PrefixTree, device: torch.device, dtype: torch.dtype) -> None:
        """The tree is padded to whole blocks, with nodes that see only themselves."""
        self._device, self._dtype, self._size = device, dtype, len(tree.tokens)
        padded = max(2 * BLOCK, self._size + -self._size % BLOCK)  # one block would compile anew
        self._ends = np.concatenate([tree.ends, np.arange(self._size, padded) + 1])
        self._depths = np.pad(tree.depths, (0, padded - self._size))
        self._masks: dict[int | None, BlockMask] = {}  # by window

    def __call__(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if rule.window not in self._masks:
            self._masks[rule.window] = self._block_mask(rule.window or len(self._ends))
        missing = len(self._ends) - self._size
        inputs = [  # [1, heads, N, D]. Other strides would compile anew.
            pad(part.to(self._dtype), (0, 0, 0, 0, 0, missing)).contiguous().transpose(0, 1)[None]
            for part in (query.flatten(1, 2), key, value)
        ]
        options = {"block_mask": self._masks[rule.window], "scale": rule.scale, "enable_gqa": True}
        with (
            torch.autocast(self._device.type, enabled=False),
            torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT),
        ):
            output = compiled()(*inputs, score_mod=_soft_cap(rule.cap), **options)
        return output[0, :, : self._size].transpose(0, 1).reshape(query.shape)

    def _block_mask(self, window: int) -> BlockMask:
        """Which blocks meet follows from their bounds, so no N x N table is made."""
        ends, depths = (each.reshape(-1, BLOCK) for each in (self._ends, self._depths))
        firsts = np.arange(len(ends))[:, None] * BLOCK  # of each block of queries
        meet = np.tri(len(ends), dtype=bool) & (ends.max(axis=1) > firsts)
        meet &= depths.max(axis=1) > depths.min(axis=1)[:, None] - window
        counts, indices = meet.sum(axis=1), np.argsort(~meet, axis=1, kind="stable")
        # The window is in a table, so that every layer and tree uses one compiled kernel.
        tables = counts[None, None], indices[None, None], self._ends, self._depths
        count, index, end, depth, reach = (
            torch.as_tensor(table, dtype=torch.int32, device=self._device)
            for table in (*tables, self._depths + window)
        )

        def sees(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end[key]) & (depth[query] < reach[key])

        return BlockMask.from_kv_blocks(count, index, BLOCK_SIZE=BLOCK, mask_mod=sees)


@cache
def compiled() -> Callable[..., Tensor]:
    """The first size compiles as it is, and the second for all sizes.

    Without `fullgraph`, what cannot be compiled would silently make the N x N table of scores.
    """
    return torch.compile(flex_attention, fullgraph=True)


@cache
def _soft_cap(cap: float | None) -> Any:
    return (lambda score, batch, head, query, key: cap * torch.tanh(score / cap)) if cap else None
