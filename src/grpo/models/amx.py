"""Matrix products in bfloat16 on Intel's AMX, from c/product.c."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo.models import native

SOURCES = "product.c", "tree.c", "layer.c"


@cache
def works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether it does the matrix work in this type."""
    has_tiles = device.type == "cpu" and torch.cpu.get_capabilities().get("amx_bf16")
    if not (has_tiles and dtype == torch.bfloat16):
        return False
    return bool((library := _library()) and library.request_tiles())


class TileLinear(NamedTuple):
    """[..., in] @ weight.T + bias, in `dtype`."""

    dtype: torch.dtype
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 2:
            return self(inputs.flatten(0, -2)).view(*inputs.shape[:-1], -1)
        if self.bias is None:
            return product(inputs, self.weight.T, self.dtype)
        return product(inputs, self.weight.T, torch.float32).add_(self.bias).to(self.dtype)


def call(name: str, *arguments: Any) -> int:
    return native.call(_library(), name, *arguments)


def product(a: Tensor, b: Tensor, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
    """[M, K] @ [K, N] in `dtype`, or added to a float32 `onto`. It has no gradient.

    Each of the three is bfloat16 or float32. The factors are read as bfloat16, and the sums are
    float32.
    """
    (rows, depth), (same, columns), a_strides, b_strides = a.shape, b.shape, a.stride(), b.stride()
    if 1 not in a_strides or 1 not in b_strides:
        return product(_with_lines(a), _with_lines(b), dtype, onto)
    out = torch.empty(rows, columns, dtype=dtype) if onto is None else onto
    if depth != same or not depth:
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)}")
    wide = _IS_WIDE[a.dtype] + 2 * _IS_WIDE[b.dtype] + 4 * _IS_WIDE[out.dtype]
    if rows and columns:
        factors = a, *a_strides, b, *b_strides
        call("matmul", rows, depth, columns, *factors, out, wide, int(onto is not None))
    return out


_IS_WIDE = {torch.bfloat16: 0, torch.float32: 1}


def _with_lines(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _library() -> ctypes.CDLL | None:
    return native.build(SOURCES, torch.bfloat16)
