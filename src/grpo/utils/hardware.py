"""The choice of device and precision."""

import torch

from grpo.config.settings import Device, Precision
from grpo.errors import UserError


def choose_device(name: Device) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        name = "cuda" if present["cuda"] else "cpu"  # MPS has never been tried
    if not present[name]:
        raise UserError(
            f"torch {torch.__version__} finds no {name} device. "
            "Install a build of torch that supports yours, or use --device cpu."
        )
    # With its index, since transformers loads on threads, whose current device is the first.
    return torch.device(name, torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` takes bfloat16 only where it is native: emulated, it is several times slower."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bfloat16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32
