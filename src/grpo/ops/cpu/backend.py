"""The CPU's backends: oneDNN's packed weights, and the kernels of SOURCES.

Between a step's matrix products lie thousands of small operators, each with a fixed cost and a
pass over memory. A kernel does the work of several.
"""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from grpo.models.layers import Forwards
from grpo.models.quantization import Linear
from grpo.ops.attention import Rule, SlotTable
from grpo.ops.backend import Backend
from grpo.ops.cpu.build import build

SOURCES = "block.c", "decode.c", "panels.c"
NORM_GRAIN = 64  # as in the C
TYPICAL_ROWS = 16  # a hint for oneDNN's layout; any number of rows works
SMALL_BLOCK_SCORES = 2**21


class CpuBackend(Backend):
    """For a machine without a C compiler."""

    static_shapes = False
    sparse_gradients = True

    @classmethod
    def is_available(cls, device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cpu"

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        scale: float,
        low_memory: bool,
    ) -> Tensor:
        if low_memory or query.shape[0] * query.shape[1] * mask.numel() > SMALL_BLOCK_SCORES:
            return _fused_attention(query, key, value, mask, scale)
        output: Tensor = _SmallBlock.apply(query, key, value, mask, scale, self.softmax_back)  # type: ignore[no-untyped-call]
        return output

    def softmax_back(self, scores: Tensor, grads: Tensor, mask: Tensor, scale: float) -> None:
        """In place, on float32 [..., keys], with `mask` [queries, keys] repeating along the rows.

        `scores` become w = softmax(scale * scores + mask), and `grads` go from w's to theirs.
        """
        weights = scores.view(-1, *mask.shape)
        torch.softmax(weights.mul_(scale).add_(mask), dim=-1, out=weights)
        grads.mul_(scores)
        grads.addcmul_(scores, grads.sum(dim=-1, keepdim=True), value=-1).mul_(scale)

    def prepared_linear(self, weight: Tensor, bias: Tensor | None, in_place: bool) -> Linear:
        if in_place:
            return partial(_weight_first, weight, bias)
        if packing_works(self.dtype):
            return _packed(self.dtype, weight, bias)
        return super().prepared_linear(weight, bias, in_place)

    def prepared_logits(self, weight: Tensor, centre: Tensor | None, in_place: bool) -> Linear:
        if centre is None:
            return self.prepared_linear(weight, None, in_place)
        return lambda hidden: torch.addmm(-(hidden @ centre), weight, hidden.T).T.contiguous()

    def vision_forwards(self, block: nn.Module) -> Forwards:
        return {block: partial(_on_rows, block.forward)}


class KernelBackend(CpuBackend):
    has_kernels = True
    has_panels = torch.backends.cpu.get_cpu_capability() == "AVX2"  # not timed on other CPUs

    @classmethod
    def is_available(cls, device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cpu" and build(SOURCES, dtype) is not None

    def prepared_linear(self, weight: Tensor, bias: Tensor | None, in_place: bool) -> Linear:
        if self.has_panels and self.dtype == torch.float32 and not in_place:
            return in_panels(weight, bias)
        return super().prepared_linear(weight, bias, in_place)

    def paged_attention(
        self, rule: Rule, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, table: SlotTable
    ) -> Tensor:
        output, inputs = torch.empty(query.shape, dtype=self.dtype), list[Tensor | int]()
        for part in (query, key, value):
            part = with_whole_rows(part, self.dtype)
            inputs += [part, part.stride(0)]
        weighing = float(rule.scale), float(rule.cap or 0), rule.window or 2**62
        paging = cache, cache.shape[1], table.slots, table.slots.shape[1], table.lengths
        _call("decode", self.dtype, *query.shape, *weighing, *inputs, *paging, output)
        return output

    def softmax_back(self, scores: Tensor, grads: Tensor, mask: Tensor, scale: float) -> None:
        if not scores.dtype == grads.dtype == torch.float32:
            return super().softmax_back(scores, grads, mask, scale)
        rows = scores.numel() // mask.shape[1]
        _call("softmax_back", mask.dtype, rows, *mask.shape, float(scale), mask, scores, grads)

    def add(self, hidden: Tensor, change: Tensor, share: float) -> Tensor:
        if change.dtype == hidden.dtype:  # otherwise torch would first copy the bfloat16 one
            return hidden.add(change, alpha=share)
        return _Add.run(hidden.float().contiguous(), change.contiguous(), float(share))

    def rms_norm(self, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        inputs, weight = inputs.float().contiguous(), weight.float().contiguous()
        return _Norm.run(inputs, weight, float(eps), self.dtype)

    def rotate(self, heads: Tensor, turned: int, cos: Tensor, sin: Tensor) -> Tensor:
        angles = cos.float().contiguous(), sin.float().contiguous()
        return _Rotate.run(heads.contiguous(), turned, *angles, 1.0)

    def silu_gated(self, gate_up: Tensor) -> Tensor:
        return _Gated.run(gate_up.contiguous())

    def tanh_gelu(self, inputs: Tensor) -> Tensor:
        inputs, width = inputs.to(self.dtype).contiguous(), inputs.shape[-1]
        outputs = torch.empty_like(inputs)
        _call("gelu", self.dtype, inputs.numel() // width, width, inputs, outputs)
        return outputs

    def vision_forwards(self, block: nn.Module) -> Forwards:
        gelus = [part for part in block.modules() if type(part).__name__ == "GELUTanh"]
        return super().vision_forwards(block) | dict.fromkeys(gelus, self.tanh_gelu)


def call(library: ctypes.CDLL | None, name: str, *arguments: Any) -> int:
    """With whole numbers, floats and tensors. The caller answers for their types and layouts."""
    function = getattr(library, name)
    if function.argtypes is None:
        kinds = (ctypes.c_double if type(each) is float else ctypes.c_int64 for each in arguments)
        function.argtypes = ctypes.c_int64, *kinds
    values = [each if type(each) in (int, float) else each.data_ptr() for each in arguments]
    result: int = function(torch.get_num_threads(), *values)
    return result


def _call(name: str, dtype: torch.dtype, *arguments: Tensor | int | float) -> None:
    if dtype not in (torch.float32, torch.bfloat16):
        raise NotImplementedError(f"the kernel {name} does not take {dtype}")
    call(build(SOURCES, dtype), name, *arguments)


def with_whole_rows(table: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, and contiguous but for its first axis."""
    is_ready = table.dtype == dtype and table.stride()[1:] == _strides(table.shape[1:])
    return table if is_ready else table.to(dtype).contiguous()


@cache
def _strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _weight_first(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """oneDNN repacks the second factor of a product on every call, so that is the few rows."""
    columns = inputs.to(weight.dtype).reshape(-1, inputs.shape[-1]).T
    outputs = weight @ columns if bias is None else torch.addmm(bias[:, None], weight, columns)
    return outputs.T.contiguous().view(*inputs.shape[:-1], -1)


@cache
def packing_works(dtype: torch.dtype) -> bool:
    """The oneDNN operators are private to torch, so they are tried before they are trusted."""
    # Small whole numbers, whose products and sums are exact in bfloat16 too.
    random = partial(torch.randint, -2, 3, generator=torch.Generator().manual_seed(0))
    weight, bias, inputs = (random(shape).float() for shape in [(24, 40), (24,), (1, 3, 40)])
    try:
        return torch.equal(_packed(dtype, weight, bias)(inputs).float(), inputs @ weight.T + bias)
    except (AttributeError, RuntimeError, TypeError):  # as for bfloat16 on a CPU without it
        return False


def _packed(dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> Linear:
    """Weights in oneDNN's blocked layout, which a plain matmul would rebuild on every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), TYPICAL_ROWS)
    bias = None if bias is None else bias.to(dtype)
    linear = torch.ops.mkldnn._linear_pointwise.default

    def product(inputs: Tensor) -> Tensor:
        inputs = inputs if inputs.dtype == dtype else inputs.to(dtype)
        outputs: Tensor = linear(inputs, packed, bias, "none", [], "")
        return outputs

    return product


def in_panels(weight: Tensor, bias: Tensor | None) -> Linear:
    """A float32 linear layer for a few rows, by c/panels.c."""
    library, (outputs, inputs) = build(SOURCES, torch.float32), weight.shape
    width = call(library, "panel_width")
    panels = torch.empty(-(-outputs // width), inputs, width, dtype=torch.float32)
    call(library, "pack_panels", outputs, inputs, weight.detach().float().contiguous(), panels)

    def product(values: Tensor) -> Tensor:
        rows = values.reshape(-1, inputs).float().contiguous()
        result = rows.new_empty(len(rows), outputs)
        call(library, "panel_product", len(rows), outputs, inputs, rows, panels, result)
        return (result if bias is None else result.add_(bias)).view(*values.shape[:-1], outputs)

    return product


def _on_rows(forward: Any, *inputs: Any, **options: Any) -> Any:
    """Patches come from a convolution with their features far apart, and sums keep that layout."""
    return forward(*(x.contiguous() for x in inputs[:1]), *inputs[1:], **options)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


class _SmallBlock(torch.autograd.Function):
    """Where a block's scores fit the CPU's cache, five products beat the fused backward pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, back: Any
    ) -> Tensor:
        ctx.scale, ctx.softmax_back = scale, back
        ctx.save_for_backward(query, key, value, mask)
        return _fused_attention(query, key, value, mask, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, mask = ctx.saved_tensors
        query, key, value, out_grad = (x.float().flatten(1, 2) for x in (*inputs, grad))
        weights, score_grad = query @ key.mT, out_grad @ value.mT  # [K, F * queries, keys]
        ctx.softmax_back(weights, score_grad, mask, ctx.scale)
        grads = score_grad @ key, score_grad.mT @ query, weights.mT @ out_grad
        return *(g.view(x.shape) for g, x in zip(grads, inputs, strict=True)), None, None, None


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
        _call("add", change.dtype, *hidden.shape, share, hidden, change, outputs)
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
        _call("norm", dtype, inputs.numel() // width, width, eps, inputs, weight, outputs)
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
        _call("norm_back", dtype, rows, width, eps, inputs, weight, grad.contiguous(), *grads)
        return grads[0], grads[1].sum(dim=0), None, None


class _Rotate(_Kernel):
    @staticmethod
    def compute(heads: Tensor, turned: int, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        (rows, count, size), outputs = heads.shape, torch.empty_like(heads)
        if not cos.shape == sin.shape == (rows, size):
            raise NotImplementedError("its rotary positions turn only a part of each head")
        _call("rotate", heads.dtype, rows, count, turned, size, sign, cos, sin, heads, outputs)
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
        _call("gated", gate_up.dtype, rows, width // 2, gate_up, outputs)
        return outputs

    @staticmethod
    def keep(ctx: Any, *inputs: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.again, ctx.options = _Gated.compute, ()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        outputs = torch.empty_like(gate_up)
        _call("gated_back", gate_up.dtype, *grad.shape, gate_up, grad.contiguous(), outputs)
        return outputs
