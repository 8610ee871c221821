"""Attention over shared prefixes: a prefix tree for many tokens, and a KV cache for one more.

The model sees one row of tokens with their positions. An `Attend` decides what each token sees.
Shapes: K key heads, F query heads for each key head, D head size, R rows being decoded.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from grpo.models.memory import LEAST_GROWTH
from grpo.models.policy import PolicyModel
from grpo.records import TokenIds

Indices = NDArray[np.int64]

LOW_MEMORY_BLOCK_NODES = 256
MASK_SHARE = 1 / 32  # of the memory budget, for the masks that all layers share
LEAST_GATHER = 8192  # slots that paged attention may copy at a time
KEY_ALIGNMENT = 16  # CUDA's fused kernel would copy a mask of another width, in every layer


class Rule(NamedTuple):
    """How one layer weighs a key for a query."""

    layer: int
    scale: float
    window: int | None = None  # a token sees this many, with itself
    cap: float | None = None  # scores become cap * tanh(score / cap)


class Recurrence(NamedTuple):
    """A hybrid model's recurrent layer, which reads earlier tokens through a state."""

    layer: int
    forward: Callable[[Tensor, Any], Tensor]  # (hidden [B, T, H], transformers' cache) -> as hidden


# (rule, query [N, K, F, D], key and value [N, K, D]) -> as query. In sampling, a hybrid model also
# calls it as (recurrence, hidden [N, H]) -> as hidden.
Attend = Callable[..., Tensor]


@dataclass(frozen=True)
class PrefixTree:
    """Nodes are in depth-first order, so node i sees node j exactly when j <= i < ends[j]."""

    tokens: Indices  # [N], with an image's key at its placeholders
    depths: Indices  # [N]
    ends: Indices  # [N], one past the node's last descendant
    paths: list[Indices]  # for each sequence, the node of each of its tokens


def build_tree(sequences: Sequence[TokenIds]) -> PrefixTree:
    capacity = sum(map(len, sequences))
    tokens, depths, ends = np.empty((3, capacity), dtype=np.int64)
    paths = {}
    size, path = 0, np.empty(0, dtype=np.int64)
    for index, shared in _sorted_with_overlap(sequences):
        sequence = sequences[index]
        fresh = np.arange(size, size + len(sequence) - shared)
        tokens[fresh], depths[fresh] = sequence[shared:], np.arange(shared, len(sequence))
        size += len(fresh)
        path = paths[index] = np.concatenate([path[:shared], fresh])
        ends[path] = size
    return PrefixTree(
        tokens[:size], depths[:size], ends[:size], [paths[i] for i in range(len(sequences))]
    )


def count_nodes(sequences: Sequence[TokenIds]) -> int:
    return sum(len(sequences[index]) - shared for index, shared in _sorted_with_overlap(sequences))


def split_by_nodes(episodes: Sequence[Sequence[TokenIds]], budget: int) -> list[list[int]]:
    """Indices of `episodes`, each given as its turns' sequences, in trees of up to `budget` nodes.

    An episode is never cut, and a part may always grow to LEAST_GROWTH times its first one. The
    parts are as few as the budget allows, and then as even as they can be, which saves memory.
    """
    own_nodes = [count_nodes(turns) for turns in episodes]
    in_order = _sorted_with_overlap([turns[0] for turns in episodes])

    def split(most: int) -> list[list[int]]:
        parts: list[list[int]] = []
        size = 0  # it counts only what first turns share, so the real tree may be smaller
        for index, shared in in_order:
            size += own_nodes[index] - shared
            if not parts or size > max(most, LEAST_GROWTH * own_nodes[parts[-1][0]]):
                parts.append([])
                size = own_nodes[index]
            parts[-1].append(index)
        return parts

    if len(fewest := split(budget)) < 2:
        return fewest
    return split(bisect_left(range(budget), True, key=lambda n: len(split(n)) <= len(fewest)))


def _sorted_with_overlap(sequences: Sequence[TokenIds]) -> list[tuple[int, int]]:
    """(index, tokens in common with the sequence before), in sorted order.

    In that order, no earlier sequence shares a longer prefix than the one just before.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    previous = [(), *(sequences[index] for index in order)]
    return [(i, common_length(p, sequences[i])) for i, p in zip(order, previous, strict=False)]


def common_length(first: TokenIds, second: TokenIds) -> int:
    """How many tokens the two share at their start."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class TreeAttention:
    """Each node attends to its ancestors and itself.

    It works on blocks of consecutive nodes. A block sees only itself and the ancestors of its
    first node, so the cost is about N x depth and not N x N.

    The masks of all blocks also take N x depth. Where that is too much, it holds the mask and the
    keys of one small block at a time, and makes them again wherever they are needed.
    """

    def __init__(
        self,
        policy: PolicyModel,
        tree: PrefixTree,
        queries: Indices | None,
        sdpa: Callable[..., Tensor],
        least_block: int,
    ) -> None:
        """It takes the keys of all nodes, and the queries of all or of those named."""
        self._queries = queries = np.arange(len(tree.tokens)) if queries is None else queries
        self._policy, self._tree, self._sdpa = policy, tree, sdpa
        self.depth = int(tree.depths.max()) + 1
        # Each block reads a copy of its ancestors' keys, so deep trees get larger blocks.
        self._block = block = max(least_block, self.depth // 6)
        most = MASK_SHARE * policy.budget_bytes / policy.dtype.itemsize  # values in the masks
        self.low_memory = len(queries) > block and block * self._keys_read().sum() > most
        if self.low_memory:
            self._block = max(least_block, LOW_MEMORY_BLOCK_NODES)
        # After short tool results, a block of queries would read the contexts of many sequences.
        while (keys := self._keys_read().max()) > 2 * (self.depth + self._block):
            if min(self._block, len(queries)) * keys <= most:
                break
            self._block, self.low_memory = self._block // 2, True
        self._views: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by window, then by block

    def __call__(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dtype, window = self._policy.dtype, min(rule.window or self.depth, self.depth)
        query, key, value = (part.to(dtype).contiguous() for part in (query, key, value))
        queries = query.split(self._block)
        if self.low_memory:
            outputs = [
                recomputed(partial(self._attend_alone, rule, index, window), block, key, value)
                for index, block in enumerate(queries)
            ]
            return torch.cat(outputs)
        if window not in self._views:
            self._views[window] = [self._view(index, window) for index in range(len(queries))]
        seen, masks = map(list, zip(*self._views[window], strict=True))
        keys, values = (GatherRows.apply(part, seen) for part in (key, value))  # type: ignore[no-untyped-call]
        attend = partial(self._attend, rule)
        if rule.cap:  # no fused kernel applies it, and the scores are too many to keep
            attend = partial(recomputed, attend)
        return torch.cat(list(map(attend, queries, keys, values, masks)))

    @cached_property
    def tables(self) -> list[Tensor]:
        """The queries' nodes, and the depths and ends of all nodes, for a kernel."""
        tables = self._queries, self._tree.depths, self._tree.ends
        return [self._policy.tensor(table).contiguous() for table in tables]

    def _keys_read(self) -> Indices:
        """By each block, at most."""
        firsts = self._queries[:: self._block]
        lasts = np.append(self._queries[self._block - 1 : -1 : self._block], self._queries[-1])
        keys: Indices = self._tree.depths[firsts] + lasts + 1 - firsts
        return keys

    def _attend(
        self, rule: Rule, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        """One block. The K key heads are the batch, and the F query heads of each are its heads."""
        query = query.movedim(0, 2)
        key, value = (part.transpose(0, 1)[:, None] for part in (key, value))
        if rule.cap:
            return _capped_attention(rule, query, key, value, mask).movedim(2, 0)
        return self._sdpa(query, key, value, mask, rule.scale, self.low_memory).movedim(2, 0)

    def _attend_alone(
        self, rule: Rule, index: int, window: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        seen, mask = self._view(index, window)
        return self._attend(
            rule, query, key.index_select(0, seen), value.index_select(0, seen), mask
        )

    def _view(self, index: int, window: int) -> tuple[Tensor, Tensor]:
        """The nodes that a block reads, and its mask over them."""
        policy, tree = self._policy, self._tree
        own = self._queries[index * self._block :][: self._block]
        start, stop = own[0], own[-1] + 1
        oldest = tree.depths[own] - window  # of each query: the last depth that it misses
        seen = np.flatnonzero((tree.ends[:stop] > start) & (tree.depths[:stop] > oldest.min()))
        keys = np.pad(seen, (0, -len(seen) % KEY_ALIGNMENT))
        ends = np.pad(tree.ends[seen], (0, len(keys) - len(seen)))  # 0 hides the padding
        queries, nodes = policy.tensor(own)[:, None], policy.tensor(keys)
        visible = (nodes <= queries) & (queries < policy.tensor(ends))
        if window < self.depth:
            visible &= policy.tensor(tree.depths[keys]) > policy.tensor(oldest)[:, None]
        return nodes, torch.where(visible, 0.0, -torch.inf).to(policy.dtype)


@dataclass
class SlotTable:
    """Where each row's tokens are in the KV cache. Its last token is the one being computed."""

    slots: Tensor  # [R, width], padded with slot 0
    lengths: Tensor  # [R]
    _views: dict[int | None, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def within(self, window: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """(the slots that each row reads, the latest first; their mask), once for all layers."""
        if window not in self._views:
            width = self.slots.shape[1]
            width = min(width, (window or width) + -(window or 0) % KEY_ALIGNMENT)
            ages = torch.arange(width, device=self.slots.device)
            positions = self.lengths[:, None] - 1 - ages
            visible = (positions >= 0) & (ages < (window or width))
            slots = self.slots.gather(1, positions.clamp(min=0)).where(visible, 0)
            self._views[window] = slots, torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None]
        return self._views[window]


def paged_attention(
    rule: Rule, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, table: SlotTable
) -> Tensor:
    """One new token for each row. It writes that to `cache`, one layer's [K, slots, 2, D]."""
    slots, masks = table.within(rule.window, cache.dtype)
    new = torch.stack([key, value], dim=2).transpose(0, 1)
    cache.index_copy_(1, slots[:, 0], new.to(cache.dtype))
    # Rows that share a prompt each get a copy of it. In parts, those stay near one layer's cache.
    rows, outputs = max(1, max(cache.shape[1], LEAST_GATHER) // slots.shape[1]), []
    for queries, own, mask in zip(*(x.split(rows) for x in (query, slots, masks)), strict=True):
        keys, values = cache.index_select(1, own.flatten()).unflatten(1, own.shape).unbind(3)
        parts = queries.transpose(0, 1).to(cache.dtype), keys, values, mask[None]
        if rule.cap:
            outputs.append(_capped_attention(rule, *parts))
        else:
            outputs.append(scaled_dot_product_attention(*parts, scale=rule.scale))
    return (torch.cat(outputs, dim=1) if outputs[1:] else outputs[0]).transpose(0, 1)


def _capped_attention(
    rule: Rule, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    assert rule.cap
    scores = torch.tanh((query @ key.mT).float() * (rule.scale / rule.cap)) * rule.cap
    return (scores + mask).softmax(dim=-1).to(value.dtype) @ value


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which keeps only its inputs and runs again in the backward pass."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    output: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return output


class GatherRows(torch.autograd.Function):
    """`whole.index_select(0, rows)` for each of `indices`, with copies that need not be kept.

    With separate calls, the backward pass would also fill a whole gradient for each of them.
    """

    @staticmethod
    def forward(ctx: Any, whole: Tensor, indices: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.indices = whole.shape, indices
        ctx.save_for_backward(whole)
        return tuple(whole.index_select(0, rows) for rows in indices)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        total = grads[0].new_zeros(ctx.shape, dtype=torch.float32)  # a row may have many readers
        for rows, grad in zip(ctx.indices, grads, strict=True):
            total.index_add_(0, rows, grad.float())
        return total, None
