"""A language model as a distribution over tokens; loading and saving it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from grpo.errors import UserError, describe


@dataclass(frozen=True)
class Policy:
    """Samplers and scorers take all that shapes the distribution from here, so they agree."""

    model: PreTrainedModel  # float32, and in eval mode even to train, which turns dropout off
    end_ids: tuple[int, ...]
    temperature: float = 1.0
    dtype: torch.dtype = torch.float32  # of the matrix work

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def context(self) -> int | None:
        """The most tokens that a sequence may have, if the model says."""
        limit = getattr(self.text_config, "max_position_embeddings", None)
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this, one long sequence changes the encoding of every other in its batch.
            limit = rope["original_max_position_embeddings"]
        return limit if limit and limit > 0 else None

    def output_weight(self) -> torch.Tensor:
        """[V, H], at the policy's precision."""
        weight: torch.Tensor = self.model.get_output_embeddings().weight
        if self.dtype == torch.float32:
            return weight
        # Softmax ignores an offset that all logits share, but it would use up their few digits:
        # GPT-2's lie near -100, where bfloat16 counts in halves.
        return (weight - weight.detach().mean(dim=0)).to(self.dtype)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> torch.Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def frozen_copy(self) -> "Policy":
        return replace(self, model=copy.deepcopy(self.model).requires_grad_(False))


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise UserError(f"The model folder {name} does not exist. Check --model.")
    with _loading(name):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            name, trust_remote_code=False
        )
    return tokenizer


def load_model(name: str, device: torch.device) -> PreTrainedModel:
    if Path(name, "adapter_config.json").exists():
        raise UserError(f"{name} is a LoRA adapter. Merge it into its base model, and pass that.")
    with _loading(name):
        result: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    model, report = result
    if report["missing_keys"]:
        raise UserError(
            f"{name} lacks weights such as {min(report['missing_keys'])}, which would start as "
            "noise. Pass a complete causal language model as --model."
        )
    if getattr(model.config, "quantization_config", None):
        raise UserError(f"{name} is quantised and cannot be trained. Pass the original model.")
    loaded: PreTrainedModel = model.to(device).eval()
    return loaded


def end_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Chat models often end a turn with a token that only one of these two lists."""
    ids: set[int] = set()
    for listed in (tokenizer.eos_token_id, model.generation_config.eos_token_id):
        ids.update([listed] if isinstance(listed, int) else listed or [])
    return tuple(sorted(ids))


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """In float32: rounding to bfloat16 would erase small updates."""
    # transformers loads generation settings that it then refuses to save, such as a temperature
    # without do_sample. They must not cost the trained weights, so they are written apart.
    with blank_generation_config(model):
        model.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


@contextmanager
def blank_generation_config(model: PreTrainedModel) -> Iterator[None]:
    own = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers each raise their own kinds
        raise UserError(
            f"Cannot load {name}. --model takes the Hub name or the folder of a causal language "
            f"model with its tokenizer. {describe(error).splitlines()[0]:.400}"
        ) from None
