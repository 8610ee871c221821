"""Linear layers for decoding, where a few rows meet the same weights again and again."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.model import lora
from grpo.model.families import LINEAR_LAYERS, linear_weight
from grpo.model.policy import Policy

Linear = Callable[[Tensor], Tensor]

TYPICAL_ROWS = 16  # a hint for the layout; any number of rows works


class Linears:
    """Makes copies of the policy's linear layers, whose weights are prepared once."""

    def __init__(self, policy: Policy) -> None:
        pack = policy.device.type == "cpu" and packing_works(policy.dtype)
        self.prepare = partial(_packed if pack else _cast, policy.dtype)
        # In bfloat16, merging would round away an adapter's small changes, which the scorer sees.
        merge = policy.is_adapter and policy.dtype == torch.float32
        self._adapted = lora.adapted_linears(policy.model) if merge else set()

    def covers(self, module: nn.Module) -> bool:
        """Whether it is a linear layer, plain or adapted, that a copy can stand in for."""
        plain = type(module) in LINEAR_LAYERS or module in self._adapted
        return plain and "forward" not in vars(module)

    def within(self, parent: nn.Module) -> Iterator[nn.Module]:
        """All such layers below `parent`."""
        for child in parent.children():
            yield from [child] if self.covers(child) else self.within(child)

    def fused(self, *layers: nn.Module) -> Linear:
        """One matmul, which gives the layers' outputs side by side."""
        parts = [self._weights(layer) for layer in layers]
        if len(parts) == 1:
            return self.prepare(*parts[0])
        bias = None
        if any(b is not None for _, b in parts):  # an adapter may give only some of them one
            bias = torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in parts])
        return self.prepare(torch.cat([weight for weight, _ in parts]), bias)

    def _weights(self, layer: Any) -> tuple[Tensor, Tensor | None]:
        """([out, in], the bias)"""
        if layer in self._adapted:
            return lora.merged(layer)
        return linear_weight(layer), layer.bias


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


def _cast(dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> Linear:
    bias = None if bias is None else bias.to(dtype)
    return partial(nn.functional.linear, weight=weight.to(dtype), bias=bias)
