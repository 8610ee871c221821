"""Float32 weights as bfloat16 for the matrix products, rounded so that small updates count.

Most checkpoints are bfloat16, so each weight starts exactly on a bfloat16 value. Rounding to the
nearest takes it back there until training has moved it by half the spacing: 2.4e-4 for a weight
of 0.1, or fifty updates of 5e-6 in one direction. Until then the model would sample as before.

Stochastic rounding has no such bias: a weight that has come a tenth of the way is rounded up with
a probability of a tenth. Each position keeps its random number, so equal weights round alike.
"""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grpo.models import families
from grpo.models.layers import Forwards

PERIOD = 2**17 - 1  # of the random numbers: a prime, and small enough for the CPU's cache
PERIODS_AT_ONCE = {"cpu": 2}  # elsewhere 128, since each piece costs launches


@torch.no_grad()
def dithered(weight: Tensor, out: Tensor | None = None) -> Tensor:
    """A float32 tensor in bfloat16. A value that bfloat16 can hold stays as it is."""
    out = (
        torch.empty(weight.shape, dtype=torch.bfloat16, device=weight.device)
        if out is None
        else out
    )
    bits, target = weight.detach().reshape(-1).view(torch.int32), out.view(-1)
    noise = _noise(weight.device)
    for piece, own in zip(bits.split(len(noise)), target.split(len(noise)), strict=True):
        # bfloat16 is the upper half of the bits, and the noise carries into it or does not.
        own.copy_((piece + noise[: len(piece)]).bitwise_and_(-(2**16)).view(torch.float32))
    return out


@cache
def _noise(device: torch.device) -> Tensor:
    numbers = np.random.RandomState(0).randint(2**16, size=PERIOD, dtype=np.int32)  # never changes
    with torch.inference_mode(False):
        return torch.from_numpy(np.tile(numbers, PERIODS_AT_ONCE.get(device.type, 128))).to(device)


def dithered_layers(model: nn.Module, is_adapter: bool) -> set[nn.Module]:
    """The linear layers that training may have moved. An adapter's factors start on no grid."""
    unused = set(families.unused_by_text(model))
    return {
        layer
        for name, layer in model.named_modules()
        if type(layer) in families.LINEAR_LAYERS and "forward" not in vars(layer)
        if isinstance(weight := layer.weight, Tensor) and weight.dtype == torch.float32
        if weight not in unused and (not is_adapter or "modules_to_save" in name)
    }


def dithering(layers: Iterable[Any]) -> Forwards:
    """In place of autocast's own cast. As that does, they keep the copies while they last."""
    copies: dict[Any, Tensor] = {}

    def forward(layer: Any, inputs: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(inputs.device.type):  # the model wants float32 here
            return type(layer).forward(layer, inputs)  # type: ignore[no-any-return]
        if (weight := copies.get(key := (layer, torch.is_grad_enabled()))) is None:
            weight = copies[key] = _Dithered.apply(layer.weight)  # type: ignore[no-untyped-call]
        return nn.functional.linear(
            inputs, weight if type(layer) is nn.Linear else weight.T, layer.bias
        )

    return {layer: partial(forward, layer) for layer in layers}


class _Dithered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return dithered(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.float()
