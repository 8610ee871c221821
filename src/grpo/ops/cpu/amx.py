"""The backend for bfloat16 on Intel's AMX: c/product.c, c/tree.c and c/layer.c."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.models.layers import Forwards
from grpo.models.policy import PolicyModel
from grpo.models.quantization import Linear
from grpo.ops.attention import Attend, Indices, PrefixTree, Rule, TreeAttention
from grpo.ops.backend import RunBlocks
from grpo.ops.cpu.backend import KernelBackend, call, with_whole_rows
from grpo.ops.cpu.build import build

SOURCES = "product.c", "tree.c", "layer.c"
BLOCK_ROWS = 192  # of tree attention: queries times the query heads of one key head


class AmxBackend(KernelBackend):
    @classmethod
    def is_available(cls, device: torch.device, dtype: torch.dtype) -> bool:
        has_tiles = dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
        if not (has_tiles and super().is_available(device, dtype)):
            return False
        return bool((library := build(SOURCES, dtype)) and library.request_tiles())

    def tree_attention(
        self, policy: PolicyModel, tree: PrefixTree, queries: Indices | None = None
    ) -> Attend:
        blocks = TreeAttention(policy, tree, queries, self.sdpa, self.least_block)

        def attend(rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if rule.cap:
                return blocks(rule, query, key, value)
            parts = (with_whole_rows(part, self.dtype) for part in (query, key, value))
            window = min(rule.window or blocks.depth, blocks.depth)
            output: Tensor = _TreeKernel.apply(*parts, float(rule.scale), window, blocks.tables)  # type: ignore[no-untyped-call]
            return output

        return attend

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return TileLinear(self.dtype, weight, bias)(inputs)

    def matmul(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        return product(a, b, dtype)

    def add_matmul(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        product(a, b, torch.float32, onto=total)

    def logits(self, weight: Tensor, centre: Tensor | None, hidden: Tensor) -> Tensor:
        return product(hidden, weight.T, torch.float32)  # which has digits to spare

    def prepared_linear(self, weight: Tensor, bias: Tensor | None, in_place: bool) -> Linear:
        return TileLinear(self.dtype, weight, bias)

    def prepared_logits(self, weight: Tensor, centre: Tensor | None, in_place: bool) -> Linear:
        return partial(self.logits, weight, centre)

    def fused_blocks(self, blocks: Sequence[Any]) -> RunBlocks | None:
        return partial(_run_blocks, blocks) if all(map(_has_kernel, blocks)) else None

    def vision_forwards(self, block: nn.Module) -> Forwards:
        layers = [part for part in block.modules() if type(part) is nn.Linear]
        return super().vision_forwards(block) | {x: partial(_uncast_linear, x) for x in layers}


@dataclass(frozen=True)
class TileLinear:
    """[..., in] @ weight.T + bias, in `dtype`."""

    dtype: torch.dtype
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 2:
            return self(inputs.flatten(0, -2)).view(*inputs.shape[:-1], -1)
        if self.bias is None:
            return product(inputs, self.weight.T, self.dtype)
        return product(inputs, self.weight.T, torch.float32).add_(self.bias).to(self.dtype)


def _call(name: str, *arguments: Any) -> int:
    return call(build(SOURCES, torch.bfloat16), name, *arguments)


def product(a: Tensor, b: Tensor, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
    """[M, K] @ [K, N] in `dtype`, or added to a float32 `onto`. It has no gradient.

    Each of the three is bfloat16 or float32. The factors are read as bfloat16, and the sums are
    float32.
    """
    (rows, depth), (same, columns), a_strides, b_strides = a.shape, b.shape, a.stride(), b.stride()
    if 1 not in a_strides or 1 not in b_strides:
        return product(_with_lines(a), _with_lines(b), dtype, onto)
    out = torch.empty(rows, columns, dtype=dtype) if onto is None else onto
    if depth != same or not depth:
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)}")
    types = _IS_FP32[a.dtype] + 2 * _IS_FP32[b.dtype] + 4 * _IS_FP32[out.dtype]
    if rows and columns:
        factors = a, *a_strides, b, *b_strides
        _call("matmul", rows, depth, columns, *factors, out, types, int(onto is not None))
    return out


_IS_FP32 = {torch.bfloat16: 0, torch.float32: 1}


def _with_lines(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _uncast_linear(layer: Any, inputs: Tensor) -> Tensor:
    """Autocast would copy the weight at every call."""
    weight = layer.weight.float() if layer.weight.dtype == torch.float16 else layer.weight
    outputs = TileLinear(torch.bfloat16, weight)(inputs.bfloat16())
    return outputs if layer.bias is None else outputs.add_(layer.bias.bfloat16())


class _TreeKernel(torch.autograd.Function):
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
        block = max(1, BLOCK_ROWS // query.shape[2])
        ctx.options = *query.shape, scale, window, block, len(key), *tables
        ctx.save_for_backward(query, key, value)
        return _TreeKernel.run(ctx.options, (query, key, value), 0, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = torch.zeros(2, *inputs[1].shape, dtype=torch.float32)
        return (
            _TreeKernel.run(ctx.options, inputs, grad.contiguous(), grads),
            *grads,
            None,
            None,
            None,
        )

    @staticmethod
    def run(options: Any, inputs: tuple[Tensor, ...], *gradients: Tensor | int) -> Tensor:
        output = inputs[0].new_empty(inputs[0].shape)
        strided = (each for part in inputs for each in (part, part.stride(0)))
        if _call("tree_attention", *options, *strided, output, *gradients):
            raise MemoryError("attention ran out of memory")
        return output


def _has_kernel(block: Any) -> bool:
    """Whether c/layer.c computes this block."""
    return (
        block.is_silu
        and not block.head_norms
        and all(norm.weight.dtype == torch.float32 for norm in block.norms)
        and all(
            isinstance(x, TileLinear) and x.bias is None and x.weight.is_contiguous()
            for x in (block.qkv, block.out, block.gate_up, block.down)
        )
    )


def _run_blocks(
    blocks: Sequence[Any], hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend
) -> Tensor:
    """Each block, as one call before its attention and one after."""
    if cos.dtype != torch.float32 or sum(blocks[0].heads) * cos.shape[1] != len(
        blocks[0].qkv.weight
    ):
        for block in blocks:  # rotary positions may turn only a part of each head
            hidden = block(hidden, cos, sin, attend)
        return hidden
    (rows, width), counts, size = hidden.shape, blocks[0].heads, cos.shape[1]
    hidden, angles = hidden.to(torch.float32, copy=True), (cos.contiguous(), sin.contiguous())
    widest = max(width, *(len(x.weight) for block in blocks for x in (block.qkv, block.gate_up)))
    shared = rows, hidden, *torch.empty(2, rows, widest, dtype=torch.bfloat16)
    heads = torch.empty(rows, sum(counts), size, dtype=torch.bfloat16)
    query, key, value = heads.split_with_sizes(counts, dim=1)
    query = query.unflatten(1, (counts[1], -1))
    head_sizes = sum(counts), counts[0] + counts[1], size
    for block in blocks:
        before, after = ((float(norm.variance_epsilon), norm.weight) for norm in block.norms)
        weights = block.qkv.weight, block.out.weight, block.gate_up.weight, block.down.weight
        _call("before_attention", width, *head_sizes, *before, weights[0], *shared, *angles, heads)
        attended = attend(block.rule, query, key, value).to(torch.bfloat16).contiguous()
        sizes = width, counts[0] * size, weights[3].shape[1], float(block.share)
        _call("after_attention", *sizes, *after, *weights[1:], *shared, attended)
    return hidden
