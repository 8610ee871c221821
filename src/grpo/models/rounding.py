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
from grpo.models.layers import Forwards, replaced_forwards
from grpo.models.quantization import Copies, is_4bit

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


def dithered_layers(model: Any, is_adapter: bool) -> set[nn.Module]:
    """The linear layers that training may have moved. An adapter's factors start on no grid."""
    unused, head = set(families.unused_by_text(model)), model.get_output_embeddings()
    return {
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, families.LINEAR_LAYERS) and not is_4bit(layer)
        if layer is not head or _is_plain(layer)  # that one is patched to keep its precision
        if (weight := dict(layer.named_parameters(recurse=False)).get("weight")) is not None
        if weight.dtype == torch.float32
        if weight not in unused and (not is_adapter or "modules_to_save" in name)
    }


def dithering(layers: Iterable[Any], copies: Copies | None) -> Forwards:
    """In place of autocast's own cast. Only `copies` keeps the rounded weights, for decoding."""
    return {
        layer: partial(_forward, layer, layer.forward, _is_plain(layer), copies)
        for layer in layers
        if getattr(layer.forward, "func", None) is not _forward  # as in a nested context
    }


def _is_plain(layer: nn.Module) -> bool:
    return type(layer) in families.LINEAR_LAYERS and "forward" not in vars(layer)


def _forward(
    layer: Any, own: Any, is_plain: bool, copies: Copies | None, /, *args: Any, **kwargs: Any
) -> Any:
    weight, kept = layer.weight, {} if copies is None else copies
    if not torch.is_autocast_enabled(weight.device.type):  # the model wants float32 here
        return own(*args, **kwargs)
    if weight not in kept:
        kept[weight] = _Dithered.apply(weight)  # type: ignore[no-untyped-call]
    rounded: Any = kept[weight] if is_plain else kept[weight].float()  # others may rely on that
    with replaced_forwards({layer: rounded}, "weight"):
        return own(*args, **kwargs)


class _Dithered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return dithered(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.float()
