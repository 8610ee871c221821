"""Linear layers for decoding, where a few rows meet the same weights again and again."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.models import amx, lora
from grpo.models.families import LINEAR_LAYERS, linear_weight
from grpo.models.head import Head
from grpo.models.policy import Policy
from grpo.models.quantization import Linear, is_4bit, is_narrow, stand_in
from grpo.models.working import WorkingCopies
from grpo.ops.block import is_used_to_score

TYPICAL_ROWS = 16  # a hint for the layout; any number of rows works


class Linears:
    """Stand-ins for the policy's linear layers.

    Float32 weights are copied, in the layout and the precision that suit a few rows. Narrow and
    quantised weights are read where they lie.
    """

    def __init__(self, policy: Policy) -> None:
        self._dtype, self._on_cpu = policy.dtype, policy.device.type == "cpu"
        is_shared = is_used_to_score(policy) and not policy.is_adapter
        self._working = policy.working if is_shared else WorkingCopies(policy.dtype)
        self._on_amx = amx.works(policy.device, policy.dtype)
        packs = self._on_cpu and not self._on_amx and packing_works(policy.dtype)
        kind: Any = amx.TileLinear if self._on_amx else _packed if packs else _cast
        self._copy: Callable[..., Linear] = partial(kind, policy.dtype)
        self._adapted = lora.adapted_linears(policy.model) if policy.is_adapter else set()

    def covers(self, module: Any) -> bool:
        """Whether it is a linear layer, plain or adapted, that has a stand-in."""
        if "forward" in vars(module):
            return False
        if module in self._adapted:
            runs_apart = lora.factors(module) is not None and self.covers(module.get_base_layer())
            return runs_apart or self._is_copied(module)
        return type(module) in LINEAR_LAYERS or is_4bit(module)

    def within(self, parent: nn.Module) -> Iterator[nn.Module]:
        """All such layers below `parent`."""
        for child in parent.children():
            yield from [child] if self.covers(child) else self.within(child)

    def head(self, head: Head) -> Linear:
        """[R, H] -> [R, V] logits in float32"""
        if head.is_on_amx(self._dtype):
            return lambda hidden: head.logits(hidden.to(self._dtype))
        if not head.as_stored:
            product = self._copy(head.weight, None)
            return lambda hidden: head.capped(product(hidden))
        if not self._reads_in_place(head.weight):
            return lambda hidden: head.logits(hidden.to(self._dtype))

        def logits(hidden: Tensor) -> Tensor:
            hidden = hidden.to(self._dtype)
            return head.capped(
                torch.addmm(head.offset(hidden), head.weight, hidden.T).T.contiguous()
            )

        return logits

    def fused(self, *layers: nn.Module) -> Linear:
        """One function, which gives the layers' outputs side by side."""
        if all(map(self._is_copied, layers)):
            if self._dtype != torch.float32:  # so none is adapted
                weights = [(linear_weight(layer), layer.bias) for layer in layers]
                return self._copy(self._working.joined(layers), _joined_bias(weights))
            return self._copy(*_joined([self._weights(layer) for layer in layers]))
        bases = [layer.get_base_layer() if layer in self._adapted else layer for layer in layers]  # type: ignore[operator]
        if all(map(self._is_copied, bases)):
            base = self.fused(*bases)
        else:
            base = _side_by_side([self._uncopied(layer) for layer in bases])
        return self._with_adapters(base, layers) if self._adapted.intersection(layers) else base

    def _is_copied(self, layer: Any) -> bool:
        if layer in self._adapted:
            # In bfloat16, merging would round away an adapter's small changes.
            return self._dtype == torch.float32 and self._is_copied(layer.get_base_layer())
        return type(layer) in LINEAR_LAYERS and not is_narrow(layer.weight)

    def _weights(self, layer: Any) -> tuple[Tensor, Tensor | None]:
        """([out, in], the bias)"""
        if layer in self._adapted:
            return lora.merged(layer)
        return linear_weight(layer), layer.bias

    def _reads_in_place(self, weight: Tensor) -> bool:
        return self._on_cpu and weight.dtype == self._dtype

    def _uncopied(self, layer: Any) -> Linear:
        if type(layer) in LINEAR_LAYERS and self._reads_in_place(layer.weight):
            weights = linear_weight(layer), layer.bias
            return self._copy(*weights) if self._on_amx else partial(_weight_first, *weights)
        return stand_in(layer, self._dtype) or self.fused(layer)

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


def _joined(parts: list[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([weight for weight, _ in parts]), _joined_bias(parts)


def _joined_bias(parts: Sequence[tuple[Tensor, Any]]) -> Tensor | None:
    if all(bias is None for _, bias in parts):  # an adapter may give only some of them one
        return None
    return torch.cat([w.new_zeros(len(w)) if bias is None else bias for w, bias in parts])


def _side_by_side(parts: list[Linear]) -> Linear:
    if len(parts) == 1:
        return parts[0]
    return lambda inputs: torch.cat([part(inputs) for part in parts], dim=-1)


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


def _cast(dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> Linear:
    bias = None if bias is None else bias.to(dtype)
    return partial(nn.functional.linear, weight=weight.to(dtype), bias=bias)
