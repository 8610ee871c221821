"""kernels.c, built by the machine's C compiler at first use and kept in the user's cache folder.

Between a step's matrix products lie thousands of small operators, each with a fixed cost and a pass
over memory. Without a compiler, or on another device, torch's own run instead.
"""

import ctypes
import hashlib
import os
import shlex
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

SOURCE = Path(__file__).with_name("kernels.c")
# Sums may be reordered. Not -ffast-math, which would let a NaN vanish.
FLAGS = [
    *("-O2", "-ftree-vectorize", "-fpeel-loops", "-march=native", "-fopenmp", "-fno-math-errno"),
    *("-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math"),
]
WIDE_VECTORS = ["-mprefer-vector-width=512"]
DTYPES = (torch.float32, torch.bfloat16)
NORM_GRAIN = 64  # as in the C


def work(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether there are kernels for matrix work in this type."""
    return device.type == "cpu" and dtype in DTYPES and _library(dtype) is not None


def call(name: str, dtype: torch.dtype, *arguments: Tensor | int | float) -> None:
    """The caller answers for each tensor's type and layout."""
    values = [
        ctypes.c_double(each)
        if isinstance(each, float)
        else ctypes.c_int64(each.data_ptr() if isinstance(each, Tensor) else each)
        for each in (torch.get_num_threads(), *arguments)
    ]
    getattr(_library(dtype), name)(*values)


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    cpu = dict(torch.cpu.get_capabilities())
    command = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, "-shared", "-fPIC"]
    command += WIDE_VECTORS * bool(cpu.get("avx512_f")) + ["-DBFLOAT16"] * (dtype == torch.bfloat16)
    # Machines with other CPUs may share a home folder.
    key = hashlib.sha256(SOURCE.read_bytes() + repr([command, sorted(cpu.items())]).encode())

    def built_in(folder: Path) -> ctypes.CDLL:
        library = folder / f"kernels-{key.hexdigest()[:24]}.so"
        with suppress(OSError):
            return ctypes.CDLL(str(library))
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as scratch:  # another process may be building it too
            draft = Path(scratch, library.name)
            subprocess.run([*command, SOURCE, "-o", draft, "-lm"], check=True, capture_output=True)
            draft.replace(library)
        return ctypes.CDLL(str(library))

    with suppress(subprocess.CalledProcessError, OSError):
        with suppress(OSError, RuntimeError):  # there is no home folder that can be written
            home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            return built_in(Path(home, "grpo").absolute())
        with TemporaryDirectory() as folder:
            return built_in(Path(folder))
    return None


def rms_norm(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Over the last axis, in float32. The result is in `dtype`."""
    inputs, weight = inputs.float(), weight.float()
    if not work(inputs.device, dtype):
        return torch.nn.functional.rms_norm(inputs, weight.shape, weight, eps).to(dtype)
    return _run(_Norm, inputs.contiguous(), weight.contiguous(), float(eps), dtype)


def rotate(heads: Tensor, turned: int, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the first `turned` of [N, heads, D]. `cos` and `sin` are [N, D], in equal halves."""
    if work(heads.device, heads.dtype):
        angles = cos.float().contiguous(), sin.float().contiguous()
        return _run(_Rotate, heads.contiguous(), turned, *angles, 1.0)
    own, rest = heads.tensor_split([turned], dim=1)
    first, second = own.chunk(2, dim=-1)
    own = torch.addcmul(own * cos[:, None], torch.cat([-second, first], dim=-1), sin[:, None])
    return torch.cat([own.to(heads.dtype), rest], dim=1)


def silu_gated(gate_up: Tensor) -> Tensor:
    """[N, 2 * I] -> [N, I]"""
    if work(gate_up.device, gate_up.dtype):
        return _run(_Gated, gate_up.contiguous())
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def softmax_back(scores: Tensor, grads: Tensor, mask: Tensor, scale: float) -> None:
    """In place, on float32 [..., keys], with `mask` [queries, keys] repeating along the rows.

    `scores` become w = softmax(scale * scores + mask), and `grads` go from w's to theirs.
    """
    if scores.dtype == grads.dtype == torch.float32 and work(scores.device, mask.dtype):
        rows = scores.numel() // mask.shape[1]
        call("softmax_back", mask.dtype, rows, *mask.shape, float(scale), mask, scores, grads)
        return
    weights = scores.view(-1, *mask.shape)
    torch.softmax(weights.mul_(scale).add_(mask), dim=-1, out=weights)
    grads.mul_(scores)
    grads.addcmul_(scores, grads.sum(dim=-1, keepdim=True), value=-1).mul_(scale)


def _run(operator: Any, *inputs: Any) -> Tensor:
    """Autograd's wrapper costs more than a kernel on a few rows does."""
    run: Callable[..., Tensor] = operator.apply if torch.is_grad_enabled() else operator.forward
    return run(*inputs)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        outputs, (width,) = torch.empty_like(inputs, dtype=dtype), weight.shape
        call("norm", dtype, inputs.numel() // width, width, eps, inputs, weight, outputs)
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.again, ctx.options = _Norm.forward, inputs[2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (eps, dtype) = ctx.saved_tensors, ctx.options
        rows, width = inputs.numel() // len(weight), len(weight)
        grads = torch.empty_like(inputs), weight.new_zeros(-(-rows // NORM_GRAIN), width)
        call("norm_back", dtype, rows, width, eps, inputs, weight, grad.contiguous(), *grads)
        return grads[0], grads[1].sum(dim=0), None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(heads: Tensor, turned: int, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        (rows, count, size), outputs = heads.shape, torch.empty_like(heads)
        if not cos.shape == sin.shape == (rows, size):
            raise NotImplementedError("its rotary positions turn only a part of each head")
        call("rotate", heads.dtype, rows, count, turned, size, sign, cos, sin, heads, outputs)
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.turn = inputs[1:4]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        turned, cos, sin = ctx.turn
        return _Rotate.forward(grad.contiguous(), turned, cos, sin, -1.0), None, None, None, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        outputs = gate_up.new_empty(rows, width // 2)
        call("gated", gate_up.dtype, rows, width // 2, gate_up, outputs)
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.again, ctx.options = _Gated.forward, ()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        outputs = torch.empty_like(gate_up)
        call("gated_back", gate_up.dtype, *grad.shape, gate_up, grad.contiguous(), outputs)
        return outputs
