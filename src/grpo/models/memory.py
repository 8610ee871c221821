"""How much memory a micro-batch may take, and rough sizes for one token, at 4 bytes a value."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from grpo.models.families import has_llama_block, sizes_of

RUNTIME_BYTES = 2**29  # torch and transformers themselves
HOST_BUDGET_BYTES = 2 * 2**30
CUDA_BUDGET_SHARE = 0.2  # of the card; the weights and the optimiser need the rest
HEAP_GAPS = 1.25  # short-lived tensors leave gaps between the few that are kept
NARROW_SHARE = 0.8  # of what a float32 pass keeps; under autocast, the norms stay float32
# A pass or a batch may always take this many times what its first sequence does. Otherwise a prompt
# that fills the budget would be computed again for every answer, to save little memory.
LEAST_GROWTH = 1.5
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class BatchSize:
    """Bounds on what is sampled or scored together."""

    prompts: int
    group_size: int
    prompt_tokens: int
    new_tokens: int
    shared_tokens: int = 0  # at the start of every prompt

    @property
    def rows(self) -> int:
        return self.prompts * self.group_size

    @property
    def width(self) -> int:
        return self.prompt_tokens + self.new_tokens


def automatic_budget(device: torch.device) -> int:
    """It depends on the hardware alone, not on what is free now, so that runs repeat."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * CUDA_BUDGET_SHARE)
    return HOST_BUDGET_BYTES


def device_bytes(device: torch.device) -> int | None:
    """All the memory there is for this process, used or not. None if the system does not say."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if not hasattr(os, "sysconf"):  # Windows
        return None
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()])


def _cgroup_limits() -> list[int]:
    """The limits on our control group and those above it, as a container or a scheduler sets."""
    limits = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        if file := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):  # v2, v1
            own = PurePosixPath(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # not mounted here, or "max"
                    limits.append(int((CGROUPS / controller / group / file).read_text()))
    return limits


def activation_bytes(
    config: Any, checkpointing: bool = False, recompute: bool = False, narrow: bool = False
) -> int:
    """What a training pass holds for one token. `recompute` is for the fast path."""
    s, one_layer = sizes_of(config), working_bytes(config)
    if checkpointing:  # each layer's input, and one whole layer with its gradients
        return min(4 * s.layers * s.hidden + 2 * one_layer, s.layers * one_layer)
    if not (recompute and has_llama_block(config)):
        return s.layers * one_layer
    kept = 4 * (2 * s.hidden + 3 * s.queries + 3 * s.keys + 2 * s.inner)
    return int(s.layers * kept * HEAP_GAPS * (NARROW_SHARE if narrow else 1)) + one_layer


def working_bytes(config: Any) -> int:
    """All the tensors that one layer makes for one token."""
    s = sizes_of(config)
    return 4 * (6 * s.hidden + 6 * s.queries + 5 * s.inner + 6 * s.state)


def cache_bytes(config: Any) -> int:
    """One token's keys and values."""
    s = sizes_of(config)
    return 4 * s.layers * 2 * s.keys


def logit_bytes(config: Any) -> int:
    """One token's logits. A caller counts how many tensors of that size it has at once."""
    return 4 * int(config.vocab_size)


def pair_bytes(config: Any, all_layers: bool = False) -> int:
    """What the model's own attention holds for one query and one key, in one layer or in all."""
    s = sizes_of(config)
    if not s.heads:
        return 0
    # The fused kernel keeps only its mask. Eager attention keeps each head's scores, before and
    # after the softmax, and has twice that while it works.
    kept = 4 * 2 * s.heads if config._attn_implementation == "eager" else 4
    return kept * (s.layers + 1 if all_layers else 2) + 4  # with the mask that layers share


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception of its own for this."""
    signs = "out of memory", "can't allocate memory", "not enough memory"  # the last on Windows
    return any(words in str(error) for words in signs)
