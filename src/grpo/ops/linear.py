"""Linear layers on the fast path: the output layer, and the others in training and in decoding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from grpo.models import lora, rounding
from grpo.models.families import LINEAR_LAYERS
from grpo.models.policy import PolicyModel
from grpo.models.quantization import Linear, dequantizing, is_4bit, project, project_back
from grpo.ops.backend import Backend

CENTRE_ROWS = 256
CACHED_VALUES = 2**18  # in float32, they stay in the CPU's cache


@dataclass(frozen=True)
class Head:
    """The output layer. Softmax ignores an offset of all logits, but it would use up bf16's digits.

    GPT-2's logits lie near -100, where bfloat16 counts in halves. So the offset is taken out: from
    the weights if they must be copied anyway, and else within the product, before it is rounded.
    """

    backend: Backend
    weight: Tensor  # [V, H], without a gradient
    centre: Tensor | None  # [H]: a typical row, whose logit is taken from all
    cap: float | None  # a soft cap, which does depend on the offset
    in_place: bool = False  # the weight is the model's own 16-bit one, and must not be copied

    @classmethod
    def of(cls, weight: Tensor, cap: float | None, backend: Backend) -> Self:
        weight, centre, dtype = weight.detach(), None, backend.dtype
        if dtype != torch.float32 and not cap:
            centre = weight[:: max(1, len(weight) // CENTRE_ROWS)].float().mean(dim=0)
        if weight.dtype != torch.float32:
            centre = centre.to(dtype) if centre is not None and weight.dtype == dtype else None
            return cls(backend, weight, centre, cap, in_place=True)
        if centre is None:
            return cls(
                backend, weight if dtype == weight.dtype else rounding.dithered(weight), None, cap
            )
        # Less the centre, the weights lie anywhere between bfloat16's values, so no update is lost.
        copy, rows = torch.empty_like(weight, dtype=dtype), max(1, CACHED_VALUES // weight.shape[1])
        for piece, target in zip(weight.split(rows), copy.split(rows), strict=True):
            torch.sub(piece, centre, out=target)
        return cls(backend, copy, None, cap)

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, V] in float32"""
        hidden = hidden.to(self.backend.dtype)
        if self.weight.dtype != hidden.dtype:
            return self._capped(project(hidden, self.weight))
        return self._capped(self.backend.logits(self.weight, self.centre, hidden))

    def back(self, grad: Tensor, hidden: Tensor, weight_grad: Tensor | None) -> Tensor:
        """From the float32 gradient of the uncapped logits to `hidden`'s. It adds the weight's."""
        if weight_grad is not None:
            self.backend.add_matmul(weight_grad, grad.T, hidden)
        if self.weight.dtype != hidden.dtype:
            return project_back(grad.to(hidden.dtype), self.weight)
        return self.backend.matmul(grad, self.weight, hidden.dtype)

    def for_decoding(self) -> Linear:
        """`logits`, for a few rows at a time."""
        if self.weight.dtype != (dtype := self.backend.dtype):
            return self.logits
        product = self.backend.prepared_logits(self.weight, self.centre, self.in_place)
        return lambda hidden: self._capped(product(hidden.to(dtype)))

    def _capped(self, logits: Tensor) -> Tensor:
        return logits.float().div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits.float()


class Linears:
    """Makes one function of several linear layers, which gives their outputs side by side."""

    def __init__(self, policy: PolicyModel, backend: Backend, shares_casts: bool) -> None:
        """`shares_casts`: training uses the same bfloat16 copies of the weights as decoding."""
        self._policy, self._backend, self._dtype = policy, backend, policy.dtype
        self._shares_casts = shares_casts and not policy.is_adapter
        self._adapted = lora.adapted_linears(policy.model) if policy.is_adapter else set()

    def for_training(self, *layers: Any) -> Linear:
        """It can be differentiated, and reads the weights at each call."""
        are_plain = all(type(x) is nn.Linear and self._is_copied(x) for x in layers)
        if self._dtype != torch.float32 and are_plain and len({x.bias is None for x in layers}) < 2:
            return partial(self._cast_product, layers)
        return _side_by_side([partial(self._called, layer) for layer in layers])

    def for_decoding(self, *layers: Any) -> Linear:
        """It is good until the weights change.

        Float32 weights are copied, in the layout and the precision that suit a few rows. Those in
        16 or 4 bits are read where they lie.
        """
        if all(map(self._is_copied, layers)):
            if self._dtype != torch.float32:  # so none is adapted
                weight = self._cast(layers) if self._shares_casts else self._new_cast(layers)
                return self._backend.prepared_linear(weight, _joined_bias(_parts(layers)), False)
            parts = [lora.merged(x) if x in self._adapted else _parts([x])[0] for x in layers]
            weight = torch.cat([weight for weight, _ in parts]) if parts[1:] else parts[0][0]
            return self._backend.prepared_linear(weight, _joined_bias(parts), False)
        if not all(map(self.can_prepare, layers)):
            return self.for_training(*layers)
        bases = [layer.get_base_layer() if layer in self._adapted else layer for layer in layers]
        if all(map(self._is_copied, bases)):
            base = self.for_decoding(*bases)
        else:
            base = _side_by_side([self._uncopied(layer) for layer in bases])
        return self._with_adapters(base, layers) if self._adapted.intersection(layers) else base

    def can_prepare(self, module: Any) -> bool:
        """Whether it is a linear layer, plain or adapted, that `for_decoding` need not call."""
        if "forward" in vars(module):
            return False
        if module in self._adapted:
            runs_apart = lora.factors(module) and self.can_prepare(module.get_base_layer())
            return bool(runs_apart) or self._is_copied(module)
        return type(module) in LINEAR_LAYERS or is_4bit(module)

    def within(self, parent: nn.Module) -> Iterator[nn.Module]:
        """All such layers below `parent`."""
        for child in parent.children():
            yield from [child] if self.can_prepare(child) else self.within(child)

    def _is_copied(self, layer: Any) -> bool:
        if "forward" in vars(layer):
            return False
        if layer in self._adapted:
            # In bfloat16, merging would round away an adapter's small changes.
            return self._dtype == torch.float32 and self._is_copied(layer.get_base_layer())
        return type(layer) in LINEAR_LAYERS and layer.weight.dtype == torch.float32

    def _called(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        outputs: Tensor = layer(inputs).to(self._dtype)
        return outputs

    def _cast(self, layers: tuple[Any, ...]) -> Tensor:
        return self._policy.weight_cache.get(layers, partial(self._new_cast, layers))

    def _new_cast(self, layers: Sequence[Any]) -> Tensor:
        """[the layers' outputs, in]"""
        weights = [weight for weight, _ in _parts(layers)]
        sizes = list(map(len, weights))
        whole = weights[0].new_empty((sum(sizes), weights[0].shape[1]), dtype=self._dtype)
        for target, layer, weight in zip(whole.split(sizes), layers, weights, strict=True):
            if layer not in self._policy.dithered_layers:
                target.copy_(weight)
            elif weight is layer.weight:
                rounding.dithered(weight, out=target)
            else:
                target.copy_(rounding.dithered(layer.weight).T)
        return whole

    def _cast_product(self, layers: tuple[Any, ...], inputs: Tensor) -> Tensor:
        bias = _joined_bias(_parts(layers))
        cast = self._cast(layers), None if bias is None else bias.to(self._dtype)
        weights = [layer.weight for layer in layers]
        outputs: Tensor = _CastProduct.apply(self._backend, inputs, *cast, *weights)  # type: ignore[no-untyped-call]
        return outputs

    def _uncopied(self, layer: Any) -> Linear:
        if type(layer) in LINEAR_LAYERS and layer.weight.dtype == self._dtype:
            return self._backend.prepared_linear(*_parts([layer])[0], in_place=True)
        return dequantizing(layer, self._dtype) or self.for_decoding(layer)

    def _with_adapters(self, base: Linear, layers: Sequence[Any]) -> Linear:
        """The adapters of all the layers run as one, whose second factor is block-diagonal."""
        pairs = [lora.factors(layer) if layer in self._adapted else None for layer in layers]
        down = torch.cat([pair[0] for pair in pairs if pair])
        ups = [
            p[1] if p else down.new_zeros(x.out_features, 0)
            for p, x in zip(pairs, layers, strict=True)
        ]
        down, up = down.to(self._dtype).T, torch.block_diag(*ups).to(self._dtype).T

        def product(inputs: Tensor) -> Tensor:
            rows = inputs.to(down.dtype).reshape(-1, inputs.shape[-1])
            return base(rows).addmm_(rows @ down, up).view(*inputs.shape[:-1], -1)

        return product


def _parts(layers: Sequence[Any]) -> list[tuple[Tensor, Tensor | None]]:
    """Each one's [out, in] weight and bias. GPT-2's layers store the weight transposed."""
    return [(x.weight if type(x) is nn.Linear else x.weight.T, x.bias) for x in layers]


def _joined_bias(parts: Sequence[tuple[Tensor, Any]]) -> Tensor | None:
    if all(bias is None for _, bias in parts):  # an adapter may give only some of them one
        return None
    return torch.cat([w.new_zeros(len(w)) if bias is None else bias for w, bias in parts])


def _side_by_side(parts: list[Linear]) -> Linear:
    if len(parts) == 1:
        return parts[0]
    return lambda inputs: torch.cat([part(inputs) for part in parts], dim=-1)


class _CastProduct(torch.autograd.Function):
    """`inputs @ cast.T + bias`. The float32 `weights` behind `cast` only receive the gradient."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, inputs: Tensor, cast: Tensor, bias: Any, *weights: Tensor
    ) -> Tensor:
        ctx.matmul, ctx.cast, ctx.sizes = backend.matmul, cast, list(map(len, weights))
        ctx.save_for_backward(inputs)
        return backend.linear(inputs, cast, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, _, _, has_bias, *trained = ctx.needs_input_grad
        parts: Sequence[Tensor | None] = [None] * len(trained)
        if any(trained):
            parts = ctx.matmul(grad.T, ctx.saved_tensors[0], torch.float32).split(ctx.sizes)
        bias_grad = grad.sum(dim=0) if has_bias else None
        return None, ctx.matmul(grad, ctx.cast, grad.dtype), None, bias_grad, *parts
