"""The forward pass on shared prefixes, and a backend of operators for each kind of device."""

from functools import cache

import torch

from grpo.ops.backend import Backend
from grpo.ops.cpu.amx import AmxBackend
from grpo.ops.cpu.backend import CpuBackend, KernelBackend
from grpo.ops.cuda.backend import CudaBackend

BACKENDS = (CudaBackend, AmxBackend, KernelBackend, CpuBackend, Backend)  # the fastest first


@cache
def backend_for(device: torch.device, dtype: torch.dtype) -> Backend:
    """`dtype` is that of the matrix products."""
    return next(kind(device, dtype) for kind in BACKENDS if kind.is_available(device, dtype))
