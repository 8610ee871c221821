"""Linear layers for decoding, where a few rows meet the same weights again and again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn

from grpo.model.policy import Policy

Linear = Callable[[Tensor], Tensor]
Prepare = Callable[[Tensor, Tensor | None], Linear]  # from a weight and a bias

TYPICAL_ROWS = 16  # a hint for the layout; any number of rows works
SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@contextmanager
def decoding_linears(policy: Policy) -> Iterator[None]:
    """Within this, the layers use a copy of their weights that is prepared once.

    The copy is no larger than the gradients, which do not exist while sampling.
    """
    pack = policy.device.type == "cpu" and policy.dtype == torch.float32 and packing_works()
    prepare: Prepare = _packed if pack else partial(_cast, policy.dtype)
    head = policy.model.get_output_embeddings()
    forwards: dict[nn.Module, Linear] = {head: prepare(policy.output_weight(), None)}
    for module in policy.model.modules():  # parents come before their children
        children = dict(module.named_children())
        for names in SAME_INPUT:
            layers = [layer for name in names if type(layer := children.get(name)) is nn.Linear]
            if len(layers) == len(names):
                fused = _Fused(layers, prepare)
                forwards |= {layer: partial(fused, place) for place, layer in enumerate(layers)}
        if type(module) is nn.Linear and module not in forwards:
            forwards[module] = prepare(module.weight, module.bias)
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


class _Fused:
    """Sibling layers as one matmul, which runs when the first of them sees a new input."""

    def __init__(self, layers: Sequence[nn.Linear], prepare: Prepare) -> None:
        self._widths = [layer.out_features for layer in layers]
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._linear = prepare(torch.cat([layer.weight for layer in layers]), bias)
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # place -> (input, output)

    def __call__(self, place: int, inputs: Tensor) -> Tensor:
        if place not in self._waiting or self._waiting[place][0] is not inputs:
            outputs = self._linear(inputs).split_with_sizes(self._widths, dim=-1)
            self._waiting = {i: (inputs, output) for i, output in enumerate(outputs)}
        return self._waiting.pop(place)[1]


@cache
def packing_works() -> bool:
    """The oneDNN operators are private to torch, so they are tried before they are trusted."""
    weight, bias, inputs = torch.randn(24, 40), torch.randn(24), torch.randn(1, 3, 40)
    try:
        return torch.allclose(_packed(weight, bias)(inputs), inputs @ weight.T + bias, atol=1e-4)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _packed(weight: Tensor, bias: Tensor | None) -> Linear:
    """Weights in oneDNN's blocked layout, which a plain matmul would rebuild on every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: linear(inputs, packed, bias, "none", [], "")


def _cast(dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> Linear:
    return partial(nn.functional.linear, weight=weight.to(dtype), bias=bias)
