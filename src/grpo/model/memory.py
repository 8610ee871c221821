"""How much memory a pass may take, and rough sizes for one token, at 4 bytes a value."""

from typing import Any

import torch

HOST_PASS_BYTES = 2 * 2**30
CUDA_PASS_SHARE = 0.2  # of the card; the weights and the optimiser need the rest


def pass_bytes(device: torch.device) -> int:
    """It depends on the hardware alone, not on what is free now, so that runs repeat."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * CUDA_PASS_SHARE)
    return HOST_PASS_BYTES


def activation_bytes(config: Any) -> int:
    """What the backward pass keeps for one token."""
    hidden = _size(config, "hidden_size", 4096)
    inner = _size(config, "intermediate_size", 4 * hidden)
    return 4 * _size(config, "num_hidden_layers", 32) * (10 * hidden + 4 * inner)


def cache_bytes(config: Any) -> int:
    """One token's keys and values."""
    heads = _size(config, "num_attention_heads", 1)
    head_size = _size(config, "head_dim", _size(config, "hidden_size", 4096) // heads)
    width = head_size * _size(config, "num_key_value_heads", heads)
    return 4 * _size(config, "num_hidden_layers", 32) * 2 * width


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception of its own for this."""
    return any(words in str(error) for words in ("out of memory", "can't allocate memory"))


def _size(config: Any, name: str, otherwise: int) -> int:
    """Some models lack a size, or have one for each layer. An estimate must not fail on those."""
    size = vars(config).get(config.attribute_map.get(name, name))
    return size if isinstance(size, int) and size > 0 else otherwise
