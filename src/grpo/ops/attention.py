"""Attention over shared prefixes, plugged into a model through transformers' AttentionInterface.

The model sees one row of tokens with their positions. An `Attend` decides what each token sees.
Query heads that share a key head lie along an axis of their own, the fold.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from grpo.models import amx, kernels
from grpo.models.families import family_of, text_model
from grpo.models.layers import replaced_attention
from grpo.models.policy import Policy
from grpo.ops.recompute import GatherRows, without_keeping
from grpo.ops.tree import Indices, PrefixTree


class Rule(NamedTuple):
    """How one layer weighs a key for a query."""

    layer: int
    scale: float
    window: int | None = None  # a token sees this many, with itself
    cap: float | None = None  # scores become cap * tanh(score / cap)


# (rule, query [N, key heads, fold, D], key and value [N, key heads, D]) -> as query
Attend = Callable[[Rule, Tensor, Tensor, Tensor], Tensor]

BLOCK_NODES = 64
CUDA_BLOCK_NODES = 1024  # there a call costs more than the masked pairs of a larger block
LEAN_BLOCK_NODES = 256
SMALL_BLOCK_SCORES = 2**21
MASK_SHARE = 1 / 32  # of the memory budget, for the masks that all layers share
AMX_BLOCK_ROWS = 192  # of queries, with their fold
KEY_ALIGNMENT = 16  # CUDA's fused kernel would copy a mask of another width, in every layer
_IMPLEMENTATION = "grpo_shared_prefix"


@contextmanager
def shared_prefix_attention(policy: Policy) -> Iterator[None]:
    """Within this, `hidden_states` works, at the policy's precision."""
    AttentionInterface.register(_IMPLEMENTATION, _dispatch)
    with replaced_attention(policy.text_config, _IMPLEMENTATION), policy.computing():
        yield


def at_positions(tokens: Tensor, positions: Tensor) -> dict[str, Tensor]:
    """[N] tokens and positions, as the text model's keywords."""
    return {"input_ids": tokens[None], "position_ids": positions[None]}


def hidden_states(policy: Policy, inputs: dict[str, Any], attend: Attend) -> Tensor:
    """[N, H]: the input of the output layer, with the logits' scale."""
    output = text_model(policy.model)(**inputs, use_cache=False, grpo_attend=attend)
    hidden: Tensor = output.last_hidden_state[0]
    scale = family_of(policy.text_config).logit_scale(policy.text_config)
    return hidden if scale == 1 else hidden * scale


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
    """What the model's attention layers call."""
    if options.get("s_aux") is not None:
        raise NotImplementedError("attention over a prefix tree has no attention sinks")
    rule = Rule(module.layer_idx, scaling, options.get("sliding_window"), options.get("softcap"))
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    output = grpo_attend(rule, query.unflatten(1, (key.shape[1], -1)), key, value)
    return output.flatten(1, 2)[None], None  # [1, N, heads, D]


class TreeAttention:
    """Each node attends to its ancestors and itself.

    It works on blocks of consecutive nodes. A block sees only itself and the ancestors of its
    first node, so the cost is about N x depth and not N x N.

    The masks of all blocks also take N x depth. Where that is too much, it is lean: it holds the
    mask and the keys of one small block at a time, and makes them again wherever they are needed.
    """

    def __init__(self, policy: Policy, tree: PrefixTree, queries: Indices | None = None) -> None:
        """It takes the keys of all nodes, and the queries of all or of those named."""
        self._queries = queries = np.arange(len(tree.tokens)) if queries is None else queries
        self._policy, self._tree, self._depth = policy, tree, int(tree.depths.max()) + 1
        least = CUDA_BLOCK_NODES if policy.device.type == "cuda" else BLOCK_NODES
        # Each block reads a copy of its ancestors' keys, so deep trees get larger blocks.
        self._block = block = max(least, self._depth // 6)
        spans = np.diff(queries[::block], append=len(tree.tokens))
        read = int((tree.depths[queries[::block]] + spans).sum())
        mask_bytes = policy.dtype.itemsize * block * read
        self._lean = len(queries) > block and mask_bytes > MASK_SHARE * policy.budget_bytes
        if self._lean:
            self._block = max(least, LEAN_BLOCK_NODES)
        self._views: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by window, then by block

    def __call__(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dtype, window = self._policy.dtype, min(rule.window or self._depth, self._depth)
        if amx.works(query.device, dtype) and not rule.cap:
            parts = (kernels.with_whole_rows(part, dtype) for part in (query, key, value))
            found: Tensor = _OnAmx.apply(*parts, float(rule.scale), window, self._tables)  # type: ignore[no-untyped-call]
            return found
        query, key, value = (part.to(dtype).contiguous() for part in (query, key, value))
        queries = query.split(self._block)
        if self._lean:
            outputs = [
                without_keeping(partial(self._attend_alone, rule, place, window), block, key, value)
                for place, block in enumerate(queries)
            ]
            return torch.cat(outputs)
        if window not in self._views:
            self._views[window] = [self._view(place, window) for place in range(len(queries))]
        seen, masks = map(list, zip(*self._views[window], strict=True))
        keys, values = (GatherRows.apply(part, seen) for part in (key, value))  # type: ignore[no-untyped-call]
        attend = partial(_attend, rule)
        if rule.cap:  # no fused kernel applies it, and the scores are too many to keep
            attend = partial(without_keeping, attend)
        return torch.cat(list(map(attend, queries, keys, values, masks)))

    @cached_property
    def _tables(self) -> list[Tensor]:
        tables = self._queries, self._tree.depths, self._tree.ends
        return [self._policy.tensor(table).contiguous() for table in tables]

    def _attend_alone(
        self, rule: Rule, place: int, window: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        seen, mask = self._view(place, window)
        key, value = key.index_select(0, seen), value.index_select(0, seen)
        return _attend(rule, query, key, value, mask, lean=True)

    def _view(self, place: int, window: int) -> tuple[Tensor, Tensor]:
        """The nodes that a block reads, and its mask over them."""
        policy, tree = self._policy, self._tree
        own = self._queries[place * self._block :][: self._block]
        start, stop = own[0], own[-1] + 1
        oldest = tree.depths[own] - window  # of each query: the last depth that it misses
        seen = np.flatnonzero((tree.ends[:stop] > start) & (tree.depths[:stop] > oldest.min()))
        keys = np.pad(seen, (0, -len(seen) % KEY_ALIGNMENT))
        ends = np.pad(tree.ends[seen], (0, len(keys) - len(seen)))  # 0 hides the padding
        queries, nodes = policy.tensor(own)[:, None], policy.tensor(keys)
        visible = (nodes <= queries) & (queries < policy.tensor(ends))
        if window < self._depth:
            visible &= policy.tensor(tree.depths[keys]) > policy.tensor(oldest)[:, None]
        return nodes, torch.where(visible, 0.0, -torch.inf).to(policy.dtype)


def _attend(
    rule: Rule, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, lean: bool = False
) -> Tensor:
    """torch's fused kernel, with key heads as its batch and the fold as its heads."""
    query, fold = query.movedim(0, 2), query.shape[2]
    key, value = (part.transpose(0, 1)[:, None] for part in (key, value))
    if rule.cap:
        scores = torch.tanh((query @ key.mT).float() * (rule.scale / rule.cap)) * rule.cap
        return ((scores + mask).softmax(dim=-1).to(value.dtype) @ value).movedim(2, 0)
    if query.device.type != "cpu":
        # CUDA's kernel for masks needs a key head for each query head, and misreads the mask if
        # they are views with a stride of 0 (pytorch 191937).
        key, value = (part.repeat(1, fold, 1, 1) for part in (key, value))
        output = scaled_dot_product_attention(query, key, value, mask, scale=rule.scale)
    elif query.shape[0] * fold * mask.numel() <= SMALL_BLOCK_SCORES and not lean:
        output = _SmallBlock.apply(query, key, value, mask, rule.scale)  # type: ignore[no-untyped-call]
    else:
        output = _fused_on_cpu(query, key, value, mask, rule.scale)
    return output.movedim(2, 0)


def _fused_on_cpu(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


class _SmallBlock(torch.autograd.Function):
    """Where a block's scores fit the CPU's cache, five products beat the fused backward pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, mask)
        return _fused_on_cpu(query, key, value, mask, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, mask = ctx.saved_tensors
        query, key, value, out_grad = (x.float().flatten(1, 2) for x in (*inputs, grad))
        weights, score_grad = query @ key.mT, out_grad @ value.mT  # [K, fold * queries, keys]
        kernels.softmax_back(weights, score_grad, mask, ctx.scale)
        grads = score_grad @ key, score_grad.mT @ query, weights.mT @ out_grad
        return *(g.view(x.shape) for g, x in zip(grads, inputs, strict=True)), None, None


class _OnAmx(torch.autograd.Function):
    """All of `TreeAttention` as one call of c/tree.c, which needs no masks and keeps no copies."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
        tables: list[Tensor],
    ) -> Tensor:
        block = max(1, AMX_BLOCK_ROWS // query.shape[2])
        ctx.options = *query.shape, scale, window, block, len(key), *tables
        ctx.save_for_backward(query, key, value)
        return _OnAmx.run(ctx.options, (query, key, value), 0, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = torch.zeros(2, *inputs[1].shape, dtype=torch.float32)
        return _OnAmx.run(ctx.options, inputs, grad.contiguous(), grads), *grads, None, None, None

    @staticmethod
    def run(options: Any, inputs: tuple[Tensor, ...], *gradients: Tensor | int) -> Tensor:
        output = inputs[0].new_empty(inputs[0].shape)
        strided = (each for part in inputs for each in (part, part.stride(0)))
        if amx.call("tree_attention", *options, *strided, output, *gradients):
            raise MemoryError("attention ran out of memory")
        return output
