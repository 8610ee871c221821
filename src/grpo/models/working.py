"""Float32 weights at the precision of the matrix work, cast once after each update."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from grpo.models import amx
from grpo.models.families import linear_weight

T = TypeVar("T")


class WorkingCopies:
    """Keeps what is made from a policy's weights, for the sampler and the scorer alike.

    It keeps nothing until whoever changes the weights has called `clear` once, which is their
    promise to call it at every change.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._kept: dict[Hashable, Any] | None = None

    def clear(self) -> None:
        self._kept = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        kept = {} if self._kept is None else self._kept
        if key not in kept:
            with torch.inference_mode(False), torch.no_grad():  # a backward pass may save it
                kept[key] = make()
        found: T = kept[key]
        return found

    def joined(self, layers: Sequence[nn.Module]) -> Tensor:
        """[the layers' outputs, in]"""

        def make() -> Tensor:
            weights = list(map(linear_weight, layers))
            sizes = list(map(len, weights))
            whole = weights[0].new_empty((sum(sizes), weights[0].shape[1]), dtype=self._dtype)
            for place, weight in zip(whole.split(sizes), weights, strict=True):
                place.copy_(weight)
            return whole

        return self.get(tuple(layers), make)

    def product(self, layers: Sequence[Any], inputs: Tensor) -> Tensor:
        """The outputs of plain linear layers, side by side, with a gradient for each weight."""
        weights = [layer.weight for layer in layers]
        bias = None
        if layers[0].bias is not None:
            bias = torch.cat([layer.bias for layer in layers]).to(self._dtype)
        outputs: Tensor = _Product.apply(inputs, self.joined(layers), bias, *weights)  # type: ignore[no-untyped-call]
        return outputs


class _Product(torch.autograd.Function):
    """`inputs @ joined.T + bias`. The `weights` that were joined only receive the gradient."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, joined: Tensor, bias: Tensor | None, *weights: Tensor
    ) -> Tensor:
        ctx.joined, ctx.sizes = joined, list(map(len, weights))
        ctx.save_for_backward(inputs)
        if amx.works(joined.device, joined.dtype):
            return amx.TileLinear(joined.dtype, joined, bias)(inputs)
        return nn.functional.linear(inputs, joined, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, _, has_bias, *trained = ctx.needs_input_grad
        parts: Sequence[Tensor | None] = [None] * len(trained)
        product = amx.product if amx.works(grad.device, grad.dtype) else lambda a, b, _: a @ b
        if any(trained):
            parts = product(grad.T, ctx.saved_tensors[0], torch.float32).split(ctx.sizes)
        bias_grad = grad.sum(dim=0) if has_bias else None
        return product(grad, ctx.joined, grad.dtype), None, bias_grad, *parts
