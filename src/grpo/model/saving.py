"""Write a model or an adapter as transformers and peft load it."""

from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from grpo.model import forms, lora
from grpo.model.policy import Policy, blank_generation_config

GENERATION_FILE = "generation_config.json"


def save_policy(policy: Policy, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Trained weights stay float32: rounding to bfloat16 would erase small updates."""
    if policy.adapter is None:
        save_model(policy.model, folder)
    else:
        lora.save_adapter(policy.adapter, folder)
        forms.record(policy.model, folder)
        policy.model.generation_config.to_json_file(folder / GENERATION_FILE)  # for its end tokens
    save_companions(tokenizer, policy.published.processor_files, folder)


def save_model(model: PreTrainedModel, folder: Path) -> None:
    # transformers loads generation settings that it then refuses to save, such as a temperature
    # without do_sample. They must not cost the trained weights, so they are written apart.
    with blank_generation_config(model):
        model.save_pretrained(folder)
    model.generation_config.to_json_file(folder / GENERATION_FILE)


def save_companions(
    tokenizer: PreTrainedTokenizerBase, processor_files: Mapping[str, bytes], folder: Path
) -> None:
    tokenizer.save_pretrained(folder)
    for name, content in processor_files.items():
        (folder / name).write_bytes(content)
