"""The policy: a language model, with the precision and the memory that it computes in."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, PreTrainedModel

from grpo.models import rounding
from grpo.models.hub import Source
from grpo.models.layers import copy_with, replaced_forwards
from grpo.models.memory import activation_bytes, default_budget
from grpo.models.quantization import Copies, Dequantizer, quantised_data

if TYPE_CHECKING:
    from peft import PeftModel

T = TypeVar("T")

# Not cuDNN's, which builds a plan for each new shape. Every step has new shapes.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Published:
    """What a saved or exported model should keep of the one that it started from."""

    dtype: torch.dtype = torch.float32
    processor_files: Mapping[str, bytes] = field(default_factory=dict)
    source: Source | None = None  # its folder


class WeightCache:
    """Keeps what is made from a policy's weights, such as their bfloat16 copies.

    It keeps nothing until whoever changes the weights has called `clear` once, which is their
    promise to call it at every change.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] | None = None

    def clear(self) -> None:
        self._kept = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        kept = {} if self._kept is None else self._kept
        if key not in kept:
            with torch.inference_mode(False), torch.no_grad():  # a backward pass may save it
                kept[key] = make()
        found: T = kept[key]
        return found


@dataclass(frozen=True)
class PolicyModel:
    """The engine and the learner both compute with this, so they agree."""

    model: PreTrainedModel  # in eval mode even to train, which turns dropout off
    end_ids: tuple[int, ...]  # with which it ends a turn
    dtype: torch.dtype = torch.float32  # of the matrix work
    adapter: "PeftModel | None" = None  # peft's wrapper around `model`, which holds its layers
    gradient_checkpointing: bool = False
    memory_budget: int | None = None  # in bytes, in place of the default
    published: Published = field(default_factory=Published)
    tower: Any = None  # the Tower of ops/vision.py, if the prompts have images
    engine_budget: int | None = None  # in bytes, in place of `memory_budget`
    checkpoint_above: int | None = None  # a pass of more tokens is checkpointed in any case
    # If it was loaded in shards: by weight, which then has a shape and no memory, its DTensor.
    shards: dict[nn.Parameter, Any] | None = None

    @property
    def is_adapter(self) -> bool:
        return self.adapter is not None

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def budget_bytes(self) -> int:
        """What one micro-batch may take."""
        return self.memory_budget or default_budget(self.device)

    @property
    def engine_bytes(self) -> int:
        """What sampling may take, with its KV cache. It gives all of that back for the update."""
        return self.engine_budget or self.budget_bytes

    def for_pass(self, tokens: float) -> "PolicyModel":
        """Itself, or for a pass that would not fit, the same with gradient checkpointing."""
        if self.checkpoint_above is None or tokens <= self.checkpoint_above:
            return self
        policy = replace(self, gradient_checkpointing=True)
        vars(policy).update(weight_cache=self.weight_cache, dequantizer=self.dequantizer)
        return policy

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    def activation_bytes(self, recompute: bool = False) -> int:
        """What a training pass holds for one token. `recompute` is for the fast path."""
        in_bf16 = self.dtype == torch.bfloat16
        usual = activation_bytes(self.text_config, self.gradient_checkpointing, recompute, in_bf16)
        settings = self.adapter.active_peft_config if self.adapter else None
        dora = getattr(settings, "use_dora", False)  # it keeps each linear layer's output twice
        return 2 * usual if dora else usual

    @cached_property
    def dequantizer(self) -> Dequantizer | None:
        """If any weights are stored in 16 bits or fewer."""
        return Dequantizer(self.model, self.dtype) or None

    @cached_property
    def dithered_layers(self) -> set[nn.Module]:
        """Those whose float32 weights are rounded stochastically for the matrix work."""
        in_bf16 = self.dtype == torch.bfloat16
        return rounding.dithered_layers(self.model, self.is_adapter) if in_bf16 else set()

    @cached_property
    def weight_cache(self) -> WeightCache:
        return WeightCache()

    @contextmanager
    def computing(self, copies: Copies | None = None) -> Iterator[None]:
        """Within this, the model computes at the policy's precision, however it is stored."""
        autocast = torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)
        dequantizing = self.dequantizer.applied(copies) if self.dequantizer else nullcontext()
        forwards = rounding.dithering(layers, copies) if (layers := self.dithered_layers) else None
        dithering = replaced_forwards(forwards) if forwards else nullcontext()
        with autocast, attention_kernels(self.device), dequantizing, dithering:
            yield

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> torch.Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def trainable(self) -> dict[str, nn.Parameter]:
        """All that training changes, by name. Tied weights appear once."""
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def frozen_copy(self) -> "PolicyModel":
        """The policy as it is now. Weights that are frozen already are shared, not copied."""
        shared = {id(p): p for p in self.model.parameters() if not p.requires_grad}
        model, adapter = copy_with((self.model, self.adapter), shared | quantised_data(self.model))
        return replace(self, model=model.requires_grad_(False), adapter=adapter)


def attention_kernels(device: torch.device) -> AbstractContextManager[Any]:
    return sdpa_kernel(ATTENTION_KERNELS) if device.type == "cuda" else nullcontext()


@contextmanager
def blank_generation_config(model: PreTrainedModel) -> Iterator[None]:
    """Within this, the model has none of its own settings for `generate`."""
    own = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own


def with_views(owner: T, model: nn.Module, trained: bool | None = None) -> T:
    """A copy of `owner`, which is `model` or holds it, whose weights are views of the model's.

    It takes no memory. Converting, moving or adapting it leaves the model as it was, but a change
    in place reaches both. `trained` says whether its weights want gradients, if not as before.
    """
    views = {}
    for weight in model.parameters():
        wanted = weight.requires_grad if trained is None else trained
        views[id(weight)] = nn.Parameter(weight.detach(), wanted and weight.is_floating_point())
    return copy_with(owner, views | quantised_data(model))
