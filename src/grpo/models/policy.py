"""The policy: a language model, and all else that decides its distribution over tokens."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, PreTrainedModel

from grpo.models.hub import Source
from grpo.models.layers import copy_with
from grpo.models.memory import activation_bytes, automatic_budget
from grpo.models.quantization import Dequantizer, quantised_data
from grpo.models.stops import StopStrings
from grpo.models.working import WorkingCopies

if TYPE_CHECKING:
    from peft import PeftModel

# Not cuDNN's, which builds a plan for each new shape. Every step has new shapes.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Published:
    """What a saved or exported model should keep of the one that it started from."""

    dtype: torch.dtype = torch.float32
    processor_files: Mapping[str, bytes] = field(default_factory=dict)
    source: Source | None = None  # its folder


@dataclass(frozen=True)
class Policy:
    """Samplers and scorers take all that shapes the distribution from here, so they agree."""

    model: PreTrainedModel  # in eval mode even to train, which turns dropout off
    end_ids: tuple[int, ...]
    temperature: float = 1.0
    dtype: torch.dtype = torch.float32  # of the matrix work
    adapter: "PeftModel | None" = None  # peft's wrapper around `model`, which holds its layers
    stops: StopStrings | None = None
    gradient_checkpointing: bool = False
    memory_budget: int | None = None  # in bytes, in place of the automatic one
    published: Published = field(default_factory=Published)
    # These two limit what is drawn. Log-probabilities stay those of the whole distribution.
    top_p: float = 1.0
    top_k: int = 0
    tower: Any = None  # the Tower of tower.py, if the prompts have images

    @property
    def is_adapter(self) -> bool:
        return self.adapter is not None

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def budget_bytes(self) -> int:
        """What one micro-batch, or one wave of sampling, may take."""
        return self.memory_budget or automatic_budget(self.device)

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    def activation_bytes(self, recompute: bool = False) -> int:
        """What a training pass holds for one token. `recompute` is for the fast scorer."""
        narrow = self.dtype == torch.bfloat16
        usual = activation_bytes(self.text_config, self.gradient_checkpointing, recompute, narrow)
        settings = self.adapter.active_peft_config if self.adapter else None
        dora = getattr(settings, "use_dora", False)  # it keeps each linear layer's output twice
        return 2 * usual if dora else usual

    @cached_property
    def dequantizer(self) -> Dequantizer:
        return Dequantizer(self.model, self.dtype)

    @cached_property
    def working(self) -> WorkingCopies:
        return WorkingCopies(self.dtype)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Within this, the model computes at the policy's precision, however it is stored."""
        autocast = torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)
        kernels = sdpa_kernel(ATTENTION_KERNELS) if self.device.type == "cuda" else nullcontext()
        with autocast, kernels, self.dequantizer.applied():
            yield

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> torch.Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def trainable(self) -> dict[str, nn.Parameter]:
        """All that training changes, by name. Tied weights appear once."""
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def frozen_copy(self) -> "Policy":
        """The policy as it is now. Weights that are frozen already are shared, not copied."""
        shared = {id(p): p for p in self.model.parameters() if not p.requires_grad}
        model, adapter = copy_with((self.model, self.adapter), shared | quantised_data(self.model))
        return replace(self, model=model.requires_grad_(False), adapter=adapter)


@contextmanager
def blank_generation_config(model: PreTrainedModel) -> Iterator[None]:
    """Within this, the model has none of its own settings for `generate`."""
    own = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own
