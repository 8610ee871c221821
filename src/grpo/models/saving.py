"""Write a model or an adapter as transformers and peft load it."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from grpo.models import companions, forms, lora, quantization, shards
from grpo.models.policy import Policy, blank_generation_config
from grpo.models.start import StartingFolder, is_outdated


def save_policy(policy: Policy, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Trained weights stay float32: rounding to bfloat16 would erase small updates."""
    model, published = policy.model, policy.published
    if policy.adapter is None:
        start = StartingFolder.of(published.source) if published.source else None
        copy_files(start, start.small_files() if start else [], published.processor_files, folder)
        save_model(model, tokenizer, start, folder, torch.float32)
        return
    lora.save_adapter(policy.adapter, folder)
    forms.record(model, folder)
    model.generation_config.to_json_file(folder / companions.GENERATION_FILE)  # for its end tokens
    tokenizer.save_pretrained(folder)
    copy_files(None, [], published.processor_files, folder)


def copy_files(
    start: StartingFolder | None, names: Iterable[Path], newer: Mapping[str, bytes], folder: Path
) -> None:
    for name in names:
        if start and not is_outdated(name.name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(start.folder / name, folder / name)
    for file, content in newer.items():
        (folder / file).write_bytes(content)


def save_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    start: StartingFolder | None,
    folder: Path,
    dtype: torch.dtype,
    converts_all: bool = True,
) -> None:
    """Into a folder that has copies of the other files of `start`."""
    layout = shards.layout_of(model, start) if start and _is_as_deep(model, start) else None
    if start and layout and companions.write_config(model.config, start, folder, dtype):
        shards.write_shards(layout, start, folder, dtype, converts_all)
    else:
        quantization.convert(model, dtype)
        with blank_generation_config(model):  # transformers refuses to save some that it loads
            model.save_pretrained(folder)
        model.generation_config.to_json_file(folder / companions.GENERATION_FILE)
        if start and start.config.model_type == model.config.model_type:
            companions.write_config(model.config, start, folder, dtype)
    if start:
        companions.write_generation_config(model.generation_config, start, folder)
        companions.write_tokenizer(tokenizer, start, folder)
    else:
        tokenizer.save_pretrained(folder)


def _is_as_deep(model: PreTrainedModel, start: StartingFolder) -> bool:
    """The weights of layers that were cut off would pass for some that transformers never loads."""
    own, first = (
        getattr(config.get_text_config(), "num_hidden_layers", 0)
        for config in (model.config, start.config)
    )
    return own >= first
