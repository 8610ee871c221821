"""A block's small operators on a CPU, from c/block.c and c/decode.c.

Between a step's matrix products lie thousands of them, each with a fixed cost and a pass over
memory. Without a compiler, or on another device, torch's own run instead.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from grpo.models import native

SOURCES = "block.c", "decode.c"
DTYPES = (torch.float32, torch.bfloat16)
NORM_GRAIN = 64  # as in the C


@cache
def work(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether there are kernels for matrix work in this type."""
    return device.type == "cpu" and dtype in DTYPES and native.build(SOURCES, dtype) is not None


def call(name: str, dtype: torch.dtype, *arguments: Tensor | int | float) -> None:
    native.call(native.build(SOURCES, dtype), name, *arguments)


def with_whole_rows(table: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, and contiguous but for its first axis."""
    is_ready = table.dtype == dtype and table.stride()[1:] == _strides(table.shape[1:])
    return table if is_ready else table.to(dtype).contiguous()


@cache
def _strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def add(hidden: Tensor, change: Tensor, share: float) -> Tensor:
    """[N, H] in float32, plus a share of a change. torch would first copy a narrow one."""
    if change.dtype == hidden.dtype or not work(hidden.device, change.dtype):
        return hidden.add(change, alpha=share)
    return _Add.run(hidden.float().contiguous(), change.contiguous(), float(share))


def rms_norm(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Over the last axis, in float32. The result is in `dtype`."""
    inputs, weight = inputs.float(), weight.float()
    if not work(inputs.device, dtype):
        return torch.nn.functional.rms_norm(inputs, weight.shape, weight, eps).to(dtype)
    return _Norm.run(inputs.contiguous(), weight.contiguous(), float(eps), dtype)


def rotate(heads: Tensor, turned: int, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the first `turned` of [N, heads, D]. `cos` and `sin` are [N, D], in equal halves."""
    if work(heads.device, heads.dtype):
        angles = cos.float().contiguous(), sin.float().contiguous()
        return _Rotate.run(heads.contiguous(), turned, *angles, 1.0)
    own, rest = heads.tensor_split([turned], dim=1)
    first, second = own.chunk(2, dim=-1)
    own = torch.addcmul(own * cos[:, None], torch.cat([-second, first], dim=-1), sin[:, None])
    return torch.cat([own.to(heads.dtype), rest], dim=1)


def silu_gated(gate_up: Tensor) -> Tensor:
    """[N, 2 * I] -> [N, I]"""
    if work(gate_up.device, gate_up.dtype):
        return _Gated.run(gate_up.contiguous())
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def tanh_gelu(inputs: Tensor) -> Tensor:
    """It passes no gradient."""
    if not work(inputs.device, inputs.dtype):
        return torch.nn.functional.gelu(inputs.detach(), approximate="tanh")
    outputs, width = inputs.new_empty(inputs.shape), inputs.shape[-1]
    call("gelu", inputs.dtype, inputs.numel() // width, width, inputs.contiguous(), outputs)
    return outputs


def softmax_back(scores: Tensor, grads: Tensor, mask: Tensor, scale: float) -> None:
    """In place, on float32 [..., keys], with `mask` [queries, keys] repeating along the rows.

    `scores` become w = softmax(scale * scores + mask), and `grads` go from w's to theirs.
    """
    if scores.dtype == grads.dtype == torch.float32 and work(scores.device, mask.dtype):
        rows = scores.numel() // mask.shape[1]
        call("softmax_back", mask.dtype, rows, *mask.shape, float(scale), mask, scores, grads)
        return
    weights = scores.view(-1, *mask.shape)
    torch.softmax(weights.mul_(scale).add_(mask), dim=-1, out=weights)
    grads.mul_(scores)
    grads.addcmul_(scores, grads.sum(dim=-1, keepdim=True), value=-1).mul_(scale)


class _Kernel(torch.autograd.Function):
    """Not with torch's `setup_context`, which reads the function's signature at every call."""

    compute: Any
    keep: Any  # what the backward pass needs of the inputs

    @classmethod
    def run(cls, *inputs: Any) -> Tensor:
        """Autograd's wrapper costs more than a kernel on a few rows does."""
        run: Callable[..., Tensor] = cls.apply if torch.is_grad_enabled() else cls.compute
        return run(*inputs)

    @classmethod
    def forward(cls, ctx: Any, *inputs: Any) -> Any:
        cls.keep(ctx, *inputs)
        return cls.compute(*inputs)


class _Add(_Kernel):
    @staticmethod
    def compute(hidden: Tensor, change: Tensor, share: float) -> Tensor:
        outputs = torch.empty_like(hidden)
        call("add", change.dtype, *hidden.shape, share, hidden, change, outputs)
        return outputs

    @staticmethod
    def keep(ctx: Any, *inputs: Any) -> None:
        ctx.share = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, grad if ctx.share == 1 else grad * ctx.share, None


class _Norm(_Kernel):
    @staticmethod
    def compute(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        outputs, (width,) = torch.empty_like(inputs, dtype=dtype), weight.shape
        call("norm", dtype, inputs.numel() // width, width, eps, inputs, weight, outputs)
        return outputs

    @staticmethod
    def keep(ctx: Any, *inputs: Any) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.again, ctx.options = _Norm.compute, inputs[2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (eps, dtype) = ctx.saved_tensors, ctx.options
        rows, width = inputs.numel() // len(weight), len(weight)
        grads = torch.empty_like(inputs), weight.new_zeros(-(-rows // NORM_GRAIN), width)
        call("norm_back", dtype, rows, width, eps, inputs, weight, grad.contiguous(), *grads)
        return grads[0], grads[1].sum(dim=0), None, None


class _Rotate(_Kernel):
    @staticmethod
    def compute(heads: Tensor, turned: int, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        (rows, count, size), outputs = heads.shape, torch.empty_like(heads)
        if not cos.shape == sin.shape == (rows, size):
            raise NotImplementedError("its rotary positions turn only a part of each head")
        call("rotate", heads.dtype, rows, count, turned, size, sign, cos, sin, heads, outputs)
        return outputs

    @staticmethod
    def keep(ctx: Any, *inputs: Any) -> None:
        ctx.turn = inputs[1:4]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        turned, cos, sin = ctx.turn
        return _Rotate.compute(grad.contiguous(), turned, cos, sin, -1.0), None, None, None, None


class _Gated(_Kernel):
    @staticmethod
    def compute(gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        outputs = gate_up.new_empty(rows, width // 2)
        call("gated", gate_up.dtype, rows, width // 2, gate_up, outputs)
        return outputs

    @staticmethod
    def keep(ctx: Any, *inputs: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.again, ctx.options = _Gated.compute, ()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        outputs = torch.empty_like(gate_up)
        call("gated_back", gate_up.dtype, *grad.shape, gate_up, grad.contiguous(), outputs)
        return outputs
