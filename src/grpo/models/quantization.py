"""Frozen weights in 16 or 4 bits: how they are held, and how a pass computes with them.

Under an adapter, the base model is held once, as an ordinary bfloat16 or quantised model. During a
pass, its layers get patched forwards, which dequantise one piece of a weight at a time.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from grpo.config.settings import BasePrecision
from grpo.errors import UserError
from grpo.models.families import LINEAR_LAYERS, linear_weight
from grpo.models.layers import Forwards, replaced_forwards

Linear = Callable[[Tensor], Tensor]
Copies = dict[nn.Parameter, nn.Parameter]  # of weights, in another precision

PIECE_VALUES = 2**21  # small enough for the allocator to reuse


def bitsandbytes() -> Any:
    if find_spec("bitsandbytes") is None:
        raise UserError("4-bit and 8-bit weights need bitsandbytes. Run: pip install bitsandbytes")
    import bitsandbytes

    return bitsandbytes


def is_quantised(model: Any) -> bool:
    return bool(getattr(model.config, "quantization_config", None))


def is_4bit(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Linear4bit" and type(layer).__module__.startswith("bitsandb")


def is_16bit(weight: Tensor) -> bool:
    return weight.dtype in (torch.bfloat16, torch.float16)


def storage_of(model: Any) -> BasePrecision:
    """The name of the form that the frozen weights have. `auto` is any other, such as float16."""
    if is_quantised(model):
        kinds = {layer.weight.quant_type for layer in model.modules() if is_4bit(layer)}
        return "nf4" if kinds == {"nf4"} else "auto"
    names: dict[Any, BasePrecision] = {torch.float32: "float32", torch.bfloat16: "bfloat16"}
    return names.get(max(model.parameters(), key=Tensor.numel).dtype, "auto")


def convert(model: nn.Module, dtype: torch.dtype, but: Iterable[Tensor] = ()) -> None:
    """Change the weights in place. Unlike `model.to`, it does not round the buffers."""
    for weight in set(model.parameters()).difference(but):
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)


def restore_frequencies(model: nn.Module) -> None:
    """`model.bfloat16()` also rounds the rotary frequencies.

    They are not saved, so the trained model would load with others than it was trained with.
    """
    for module in model.modules():
        rounded = [name for name, part in module.named_buffers(recurse=False) if is_16bit(part)]
        if any(name.endswith("inv_freq") for name in rounded) and hasattr(module, "config"):
            fresh = type(module)(module.config)
            for name in rounded:
                setattr(module, name, getattr(fresh, name).to(getattr(module, name).device))


def keep_differentiable(model: nn.Module) -> None:
    """On a CPU with bfloat16, a 4-bit layer repacks itself for a kernel that has no gradient."""
    for layer in filter(is_4bit, model.modules()):
        vars(layer)["support_avx512bf16_for_cpu"] = False
        layer.state_dict()  # this undoes a repacking that has happened already


class Dequantizer:
    """Makes a model with 16-bit or 4-bit weights compute as if they were float32."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        """`dtype` is that of the matrix work."""
        self._forwards: Forwards = {}
        self._small: list[tuple[nn.Module, str]] = []  # such as norms, which are copied whole
        self.exact = True  # whether all the arithmetic is then as precise as `dtype`
        for path, module in model.named_modules():
            weights = dict(module.named_parameters(recurse=False))
            in_16bit = [name for name, weight in weights.items() if is_16bit(weight)]
            if linear := dequantizing(module, dtype):
                self._forwards[module] = linear
            elif in_16bit and isinstance(module, nn.Embedding):
                self._forwards[module] = partial(_in_float32, module.forward)
            elif in_16bit and "experts" in path and weights[in_16bit[0]].ndim == 3:
                self._forwards[module] = partial(_as_stored, module.forward, weights[in_16bit[0]])
                self.exact = False
            elif is_foreign(module):
                self.exact = False
            else:
                self._small += [(module, name) for name in in_16bit]

    def __bool__(self) -> bool:
        """Whether the model has any 16-bit or quantised weights."""
        return bool(self._forwards or self._small) or not self.exact

    @contextmanager
    def applied(self, copies: Copies | None = None) -> Iterator[None]:
        """`copies` keeps the small weights' copies for the next call."""
        own = [(module, name, module.get_parameter(name)) for module, name in self._small]
        copies = {} if copies is None else copies
        try:
            for module, name, weight in own:
                if weight not in copies:
                    copies[weight] = nn.Parameter(weight.float(), requires_grad=False)
                setattr(module, name, copies[weight])
            with replaced_forwards(self._forwards):
                yield
        finally:
            for module, name, weight in own:
                setattr(module, name, weight)


def is_foreign(module: nn.Module) -> bool:
    """Whether it holds quantised weights, which only its own library can compute with."""
    if hasattr(module, "qweight"):  # GPTQ and AWQ keep them as a buffer
        return True
    weights = module.parameters(recurse=False)
    return any(w.dtype.itemsize == 1 or not w.is_floating_point() for w in weights)


def quantised_data(model: nn.Module) -> dict[int, Any]:
    """By id, all that quantised layers hold, which a copy of the model should share."""
    parts = []
    for layer in filter(is_foreign, model.modules()):
        weights = [w for w in layer.parameters(recurse=False) if not w.is_floating_point()]
        parts += [*weights, *layer.buffers(recurse=False), getattr(layer, "quant_state", None)]
    return {id(part): part for part in parts if part is not None}


def dequantizing(layer: Any, dtype: torch.dtype) -> Linear | None:
    """A linear layer with 16-bit or 4-bit weights, computing in `dtype`. None for other modules."""
    if "forward" in vars(layer):
        return None
    if is_4bit(layer):
        return partial(_4bit_linear, bitsandbytes().matmul_4bit, layer, dtype)
    if type(layer) in LINEAR_LAYERS and is_16bit(layer.weight):
        return partial(_16bit_linear, layer, dtype)
    return None


def _4bit_linear(matmul: Any, layer: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(dtype)
    state = copy.copy(layer.weight.quant_state)
    state.dtype = dtype  # or the backward pass would unpack the weight to the checkpoint's dtype
    outputs: Tensor = matmul(inputs.to(dtype), layer.weight, state, bias=bias)
    return outputs


def _16bit_linear(layer: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    weight, bias = linear_weight(layer), None if layer.bias is None else layer.bias.to(dtype)
    if weight.dtype == dtype:
        return nn.functional.linear(inputs.to(dtype), weight, bias)
    outputs: Tensor = _DequantizedProduct.apply(inputs.to(dtype), weight)  # type: ignore[no-untyped-call]
    return outputs if bias is None else outputs + bias


class _DequantizedProduct(torch.autograd.Function):
    """`inputs @ weight.T` for a frozen weight. Autograd itself would keep the dequantised copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return project(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return project_back(grad, ctx.weight), None


def project(inputs: Tensor, weight: Tensor) -> Tensor:
    """[..., in] @ [out, in].T, in the dtype of the inputs."""
    if weight.dtype == inputs.dtype:
        return inputs @ weight.T
    return torch.cat([inputs @ piece.to(inputs.dtype).T for piece in pieces(weight)], dim=-1)


def project_back(grad: Tensor, weight: Tensor) -> Tensor:
    """[..., out] @ [out, in], in the dtype of the gradient."""
    if weight.dtype == grad.dtype:
        return grad @ weight
    parts = pieces(weight)
    total = grad.new_zeros((*grad.shape[:-1], weight.shape[1]), dtype=torch.float32)
    for part, piece in zip(grad.split(len(parts[0]), dim=-1), parts, strict=True):
        total += part @ piece.to(grad.dtype)
    return total.to(grad.dtype)


def pieces(weight: Tensor) -> tuple[Tensor, ...]:
    """Blocks of its rows, for work that would otherwise make a temporary of its whole size."""
    return torch.split(weight, max(1, PIECE_VALUES // weight.shape[1]))


def _in_float32(own: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """The embedding's output is the residual stream, which adds up many small changes."""
    return own(*args, **kwargs).float()


def _as_stored(
    own: Callable[..., Tensor], weight: Tensor, hidden: Tensor, /, *args: Any, **kwargs: Any
) -> Tensor:
    """A layer's experts are one tensor, which is too large to dequantise."""
    with torch.autocast(hidden.device.type, weight.dtype):
        return own(hidden, *args, **kwargs).to(hidden.dtype)
