"""How much memory there is, what the weights take, and rough sizes for one token."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import psutil
import torch

from grpo.models.families import has_llama_block, sizes_of

RUNTIME_BYTES = 2**29  # torch and transformers themselves; on a GPU, kernels and workspaces
CUDA_CONTEXT_BYTES = 600_000_000  # it is gone before the free memory can be read
HOST_BUDGET_BYTES = 2 * 2**30
CUDA_BUDGET_SHARE = 0.2  # of the card
HEAP_GAPS = 1.25  # short-lived tensors leave gaps between the few that are kept
BF16_SHARE = 0.8  # of what a float32 pass keeps; under autocast, the norms stay float32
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

    @property
    def tokens(self) -> int:
        """Of its prefix tree."""
        own = self.prompt_tokens - self.shared_tokens
        return self.shared_tokens + self.prompts * own + self.rows * self.new_tokens


@dataclass(frozen=True)
class Footprint:
    """The bytes of one process that do not depend on the tokens."""

    weights: int
    optimizer: int
    reference: int
    sampling: int  # further bytes while it samples: copies of weights
    training: int  # further bytes while it trains: the gradients, and casts of weights

    @property
    def gradients(self) -> int:
        return self.optimizer // 2

    @property
    def lasting(self) -> int:
        return RUNTIME_BYTES + self.weights + self.optimizer + self.reference

    def peak(self, engine_bytes: int = 0, pass_bytes: int = 0) -> int:
        return self.lasting + max(self.sampling + engine_bytes, self.training + pass_bytes)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def default_budget(device: torch.device) -> int:
    """For a policy that has no memory plan, and for the runs of formats 2 and 3."""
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


def free_bytes(device: torch.device) -> int:
    """What this process can still get, and its RUNTIME_BYTES if it holds those already."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # torchrun's processes on this machine
    own = psutil.Process().memory_info().rss
    free = [limit // sharing - own for limit in _cgroup_limits()]
    free.append(psutil.virtual_memory().available // sharing)
    return int(max(0, min(free))) + RUNTIME_BYTES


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
    config: Any, checkpointing: bool = False, recompute: bool = False, in_bf16: bool = False
) -> int:
    """What a training pass holds for one token. `recompute` is for the fast path."""
    s, one_layer = sizes_of(config), working_bytes(config)
    if checkpointing:  # each layer's input, and one whole layer with its gradients
        return min(4 * s.layers * s.hidden + 2 * one_layer, s.layers * one_layer)
    if not (recompute and has_llama_block(config)):
        return s.layers * one_layer
    kept = 4 * (2 * s.hidden + 3 * s.queries + 3 * s.keys + 2 * s.inner)
    return int(s.layers * kept * HEAP_GAPS * (BF16_SHARE if in_bf16 else 1)) + one_layer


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
