"""Keys and values for decoding. A group of rows reads its context's from one shared copy."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from grpo.inference.prefixes import PrefixStore
from grpo.models import kernels
from grpo.models.layers import ContextFactory
from grpo.models.policy import Policy
from grpo.ops.attention import Rule, TreeAttention
from grpo.ops.tree import Indices, PrefixTree

WHOLE_TREE_SHARE, WHOLE_TREE_WIDTHS = 0.6, 4
GROWTH = 32  # the fewest tokens for which a cache makes room at a time


class GroupCache(ABC):
    """`prefill` and `decode` are `Attend` functions. R is the number of rows being decoded.

    It computes in float32 at any precision, since bfloat16 scores would blur the softmax. Its
    products have one batch axis, for each of the K key heads of each context or row.
    """

    _dtype = torch.float32  # of what it holds

    def __init__(
        self,
        policy: Policy,
        contexts: PrefixTree,
        groups: Indices,
        length: int,
        store: PrefixStore | None = None,
    ) -> None:
        """Row r continues context `groups[r]`, for up to `length` tokens."""
        self._prefixes = store
        # The nodes that the prefill computes.
        self.fresh = store.begin_wave(contexts) if store else np.arange(len(contexts.tokens))
        self._last_slots = store.last_slots if store else []
        self._tree_attention = TreeAttention(policy, contexts, self.fresh)
        nodes, ages = _context_table(contexts, length)
        self._context_nodes, self._context_ages = policy.tensor(nodes), policy.tensor(ages)
        # By layer, the keys and values of the contexts and of the rows' own tokens.
        self._contexts: dict[int, Tensor] = {}  # [2, P, K, context length, D]
        self._sampled: dict[int, Tensor] = {}  # [2, slots, K, room, D]
        self._policy, self._groups, self._length = policy, groups, length
        self._in_float32: ContextFactory = nullcontext
        if policy.dtype != torch.float32:
            self._in_float32 = partial(torch.autocast, policy.device.type, enabled=False)

    def prefill(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention over the tree of contexts, whose keys and values it keeps."""
        if self._prefixes:
            key, value = self._prefixes.complete(rule.layer, key, value)
        _, self._heads, size = key.shape  # only now are they known
        self._sampled[rule.layer] = self._allocate(self._heads, size)
        both = torch.stack([key, value]).to(self._dtype)[:, self._context_nodes]
        self._contexts[rule.layer] = both.transpose(2, 3).contiguous()
        return self._tree_attention(rule, query, key, value)

    def decode(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """One new token for each row: a single softmax over its context and its own tokens."""
        context_keys, context_values = self._contexts[rule.layer].flatten(1, 2)
        own_keys, own_values = self._store(rule.layer, key, value)
        mask = self._mask(rule.window, own_values.shape[1])
        with self._in_float32():
            scaled = (query.float() * rule.scale).flatten(0, 1)  # [R * K, fold, D]
            on_context = self._by_row(self._by_group(scaled).bmm(context_keys.mT))
            scores = torch.cat([on_context, scaled.bmm(own_keys)], dim=-1)
            if rule.cap:
                scores.div_(rule.cap).tanh_().mul_(rule.cap)
            weights = scores.add_(mask).softmax(dim=-1)
            on_context, on_own = weights.tensor_split([on_context.shape[-1]], dim=-1)
            output = self._by_row(self._by_group(on_context).bmm(context_values))
            return output.baddbmm_(on_own, own_values).view(query.shape)

    def keep(self, slot: int, group: int, tokens: list[int]) -> None:
        """The row in this slot has ended after these tokens, which a later turn may read."""
        if self._prefixes:
            own = torch.stack([table[:, slot] for table in self._sampled.values()])
            self._prefixes.keep(self._last_slots[group], tokens, own)

    def move_to(self, position: Tensor | int) -> None:
        """The next token goes to this position among the sampled ones."""
        self._position = position
        self._masks: dict[int | None, Tensor] = {}  # by window

    def _mask(self, window: int | None, own_places: int) -> Tensor:
        """Over a row's context and then its own tokens. A key's age is how far back it is."""
        if window not in self._masks:
            own_ages = -torch.arange(own_places, device=self._policy.device)
            parts = self._row_ages, own_ages.expand(len(self._row_ages), 1, -1)
            ages = torch.cat(parts, dim=-1) + self._position
            seen = (ages >= 0) & (ages < (window or torch.inf))
            self._masks[window] = torch.where(seen, 0.0, -torch.inf)
        return self._masks[window]

    @abstractmethod
    def _allocate(self, heads: int, size: int) -> Tensor: ...

    @abstractmethod
    def _store(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new token. The result is the rows' own keys, transposed, and their values."""

    def _arrange(self, groups: Indices) -> None:
        """Index the rows as a table of [context, key head, place in the group].

        One product then serves all the rows of a group. Smaller groups are padded with row 0.
        """
        heads, contexts = self._heads, len(self._context_nodes)
        self._row_ages = self._context_ages[self._policy.tensor(groups.repeat(heads))][:, None]
        groups = groups % contexts  # all are one group, if they read the whole tree
        order = np.argsort(groups, kind="stable")
        places = np.empty_like(groups)
        places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
        width = places.max() + 1
        cells = ((groups[:, None] * heads + np.arange(heads)) * width + places[:, None]).ravel()
        rows = np.zeros(contexts * heads * width, np.int64)
        rows[cells] = np.arange(len(cells))
        self._cell_of_row, self._row_of_cell = self._policy.tensor(cells), self._policy.tensor(rows)

    def _by_group(self, per_row: Tensor) -> Tensor:
        """[R * K, fold, X] -> [P * K, up to G * fold, X]"""
        cells = per_row.index_select(0, self._row_of_cell)
        return cells.view(len(self._context_nodes) * self._heads, -1, cells.shape[2])

    def _by_row(self, per_group: Tensor) -> Tensor:
        """The inverse of `_by_group`."""
        cells = per_group.view(self._row_of_cell.shape[0], -1, per_group.shape[2])
        return cells.index_select(0, self._cell_of_row)


class BranchCache(GroupCache):
    """Holds only the distinct unfinished rows, the branches, and room for a few more tokens."""

    _used, _room = 0, GROWTH  # sampled tokens so far, and how many fit

    def branch(self, parents: Indices, groups: Indices, rows: int) -> Indices:
        """Make room for the next token, and give each new branch its slot, from 0 on.

        Branch i continues the one in slot `parents[i]`, in the group `groups[i]`. A parent's first
        child stays where it is if it can, so that only a fork or an end costs a copy. There are
        `rows` unfinished rows, and so there will never be more branches than that.
        """
        count, used = len(parents), self._used
        taken, first_children = np.unique(parents, return_index=True)
        moved = np.setdiff1d(np.arange(count), first_children[taken < count])
        slots = parents.copy()
        slots[moved] = np.setdiff1d(np.arange(count), taken)
        if used and len(moved):
            sources, places = (self._policy.tensor(each[moved]) for each in (parents, slots))
            for table in self._sampled.values():
                past = table[..., :used, :]
                past.index_copy_(1, places, past.index_select(1, sources))
        if used == self._room:
            self.resize(rows)
        self._count, self._used = count, used + 1
        self.move_to(used)
        self._arrange(groups[np.argsort(slots)])
        return slots

    def resize(self, rows: int) -> None:
        """Keep only `rows` slots. It copies one layer at a time, so little is held twice."""
        used, room = self._used, min(self._length, self._used + max(GROWTH, self._used // 4))
        for layer, old in self._sampled.items():
            new = self._sampled[layer] = old.new_empty(2, rows, old.shape[2], room, old.shape[4])
            new[..., :used, :] = old[:, :rows, :, :used]
        self._room = room

    def _allocate(self, heads: int, size: int) -> Tensor:
        shape = 2, len(self._groups), heads, min(self._length, GROWTH), size
        return torch.empty(shape, dtype=self._dtype, device=self._policy.device)

    def _store(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._sampled[layer][:, : self._count, :, : self._used]
        keys[:, :, -1], values[:, :, -1] = key, value
        return keys.flatten(0, 1).mT, values.flatten(0, 1)


class KernelCache(BranchCache):
    """The same at the policy's precision, with `decode` as one call of a CPU kernel."""

    @property
    def _dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._policy.dtype

    def decode(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context, own, dtype = self._contexts[rule.layer], self._sampled[rule.layer], self._dtype
        output, inputs = torch.empty(query.shape, dtype=dtype), list[Tensor | int]()
        for part in (query, key, value):
            part = kernels.with_whole_rows(part, dtype)
            inputs += [part, part.stride(0)]
        weighing = float(rule.scale), float(rule.cap or 0), rule.window or 2**62
        shared = self._row_groups, context, context.shape[1], context.shape[3], self._context_ages
        sampled = own, own.shape[1], own.shape[3], self._used - 1
        kernels.call("decode", dtype, *query.shape, *weighing, *inputs, *shared, *sampled, output)
        return output

    def _arrange(self, groups: Indices) -> None:
        self._row_groups = self._policy.tensor(groups)


class StaticCache(GroupCache):
    """Holds every row throughout. No shape or address changes, as a CUDA graph demands."""

    _position: Tensor  # [1]

    def _allocate(self, heads: int, size: int) -> Tensor:
        if not self._sampled:  # the same for every layer
            self._arrange(self._groups)
        shape = 2, len(self._groups), heads, self._length, size
        # Places that are not filled yet are read with a weight of 0, so they must hold no NaN.
        return torch.zeros(shape, dtype=self._dtype, device=self._policy.device)

    def _store(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._sampled[layer].unbind()
        keys.index_copy_(2, self._position, key.float()[:, :, None])
        values.index_copy_(2, self._position, value.float()[:, :, None])
        return keys.flatten(0, 1).mT, values.flatten(0, 1)


def _context_table(contexts: PrefixTree, length: int) -> tuple[Indices, Indices]:
    """(the nodes that each group reads, their ages as its first sampled token sees them)

    Where the contexts share most of their tokens, as the turns of episodes do, all the groups read
    one copy of the whole tree. An age of -length stays below 0, and so unseen.
    """
    paths, size = contexts.paths, len(contexts.tokens)
    width = max(map(len, paths))
    whole = size <= min(WHOLE_TREE_SHARE * len(paths), WHOLE_TREE_WIDTHS) * width
    nodes = np.zeros((len(paths), size if whole else width), np.int64)
    ages = np.full_like(nodes, -length)
    for group, path in enumerate(paths):
        places = path if whole else np.arange(len(path))
        nodes[group, places], ages[group, places] = path, np.arange(len(path), 0, -1)
    return np.arange(size)[None] if whole else nodes, ages
