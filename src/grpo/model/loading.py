"""Load a model, an adapter or a model object as a Policy, and save one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file

from grpo.errors import UserError, describe
from grpo.model import lora
from grpo.model.layers import blocks
from grpo.model.policy import Policy, blank_generation_config
from grpo.model.stops import endings

if TYPE_CHECKING:
    from peft import PeftModel

ADAPTER_FILE = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def load_policy(
    model: "str | Path | PreTrainedModel | PeftModel",
    tokenizer: PreTrainedTokenizerBase,
    *,
    device: torch.device,
    dtype: torch.dtype,
    temperature: float,
    lora_rank: int | None = None,
    seed: int = 0,
    gradient_checkpointing: bool = False,
    stop: Sequence[str] = (),
    memory_budget: int | None = None,
) -> Policy:
    """From the Hub name or folder of a model or an adapter, or from an object, in place."""
    with torch.random.fork_rng(devices=[]):  # peft draws on the CPU, whatever the device
        torch.default_generator.manual_seed(seed % 2**64)
        source = _load(str(model), lora_rank) if isinstance(model, str | Path) else model
        adapter = lora.adapter_of(source)
        if adapter is not None:
            lora.check_config(adapter.active_peft_config, lora_rank)
        inner = _checked(source if adapter is None else adapter.get_base_model())
        if gradient_checkpointing and not blocks(inner):
            raise UserError(
                f"{type(inner).__name__} has no layers that can be checkpointed. "
                "Leave out --gradient-checkpointing."
            )
        end_ids, stops = endings(inner, tokenizer, stop)
        _to_float32(inner)
        if adapter is None and lora_rank is not None:
            adapter = lora.add_adapter(inner, lora_rank)
    if adapter is not None:
        lora.make_trainable(adapter)
        adapter.eval()
    inner.to(device).eval().zero_grad()  # an old gradient would join the first update
    policy = Policy(
        inner, end_ids, temperature, dtype, adapter, stops, gradient_checkpointing, memory_budget
    )
    if not policy.trainable():
        raise UserError(
            "All of this model's weights are frozen. Call its requires_grad_(True), "
            "or set a LoRA rank."
        )
    return policy


def save_policy(policy: Policy, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """A model for transformers or an adapter for peft, with the tokenizer."""
    if policy.adapter is None:
        save_model(policy.model, tokenizer, folder)
    else:
        lora.save_adapter(policy.adapter, folder)
        tokenizer.save_pretrained(folder)


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """An adapter without a tokenizer of its own uses its base model's."""
    revision = None
    if (config := _adapter_config(name)) and not any(_has(name, f) for f in TOKENIZER_FILES):
        name, revision = config.base_model_name_or_path, config.revision
    with _loading(name):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    return tokenizer


def load_model(name: str, device: torch.device, revision: str | None = None) -> PreTrainedModel:
    if _has(name, ADAPTER_FILE):  # transformers would attach it, frozen
        raise UserError(f"{name} is a LoRA adapter. Merge it into its base model, and pass that.")
    with _loading(name):
        result: Any = AutoModelForCausalLM.from_pretrained(
            name,
            revision=revision,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
        )
    model, report = result
    if report["missing_keys"]:
        raise UserError(
            f"{name} lacks weights such as {min(report['missing_keys'])}, which would start as "
            "noise. Pass a complete causal language model as --model."
        )
    loaded: PreTrainedModel = _checked(model).to(device).eval()
    return loaded


def _load(name: str, lora_rank: int | None) -> "PreTrainedModel | PeftModel":
    cpu = torch.device("cpu")
    if (config := _adapter_config(name)) is None:
        return load_model(name, cpu)
    lora.check_config(config, lora_rank)  # before the base model, which may take minutes
    base = load_model(config.base_model_name_or_path, cpu, config.revision)
    try:
        return lora.load_adapter(base, name)
    except Exception as error:  # as in `_loading`
        cause = " ".join(describe(error).split())
        raise UserError(
            f"Cannot put the adapter {name} on {config.base_model_name_or_path}. Check that its "
            f"weights are complete and made for that model. {cause:.400}"
        ) from None


def _adapter_config(name: str) -> Any:
    """peft's settings, if `name` is an adapter."""
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise UserError(f"The model folder {name} does not exist. Check --model.")
    if not _has(name, ADAPTER_FILE):
        return None
    if any(Path(name, file).exists() for file in WEIGHT_FILES):
        raise UserError(
            f"{name} holds both a whole model and an adapter, and either could be meant. "
            "Move one of them to a folder of its own."
        )
    with _loading(name):
        config = lora.read_config(name)
    base = config.base_model_name_or_path
    if not base or (base.startswith((".", "/")) and not Path(base).is_dir()):
        raise UserError(
            f"Cannot find {base or 'the base model'}, which the adapter {name} needs. Set "
            f"base_model_name_or_path in its {ADAPTER_FILE} to that model's Hub name or folder."
        )
    return config


def _has(name: str, file: str) -> bool:
    """Whether a folder or a Hub repository has this file. A Hub file is downloaded."""
    with _loading(name):
        found = cached_file(
            name,
            file,
            _raise_exceptions_for_missing_entries=False,
            # A model that is already in the cache loads without access to the Hub.
            _raise_exceptions_for_connection_errors=False,
            _raise_exceptions_for_gated_repo=False,
        )
    return found is not None


def _checked(model: Any) -> PreTrainedModel:
    if (
        not isinstance(model, PreTrainedModel)
        or not model.can_generate()
        or model.config.is_encoder_decoder
    ):
        raise UserError(
            f"{type(model).__name__} is not a causal language model. Pass a Hub name, a folder, "
            "a model from AutoModelForCausalLM, or a PeftModel around one."
        )
    name = model.name_or_path or "This model"
    if getattr(model.config, "quantization_config", None):
        raise UserError(f"{name} is quantised and cannot be trained. Pass the original model.")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise UserError(f"{name} is not all on one device. Load it without a device_map.")
    return model


def _to_float32(model: PreTrainedModel) -> None:
    """In bfloat16, a weight near 0.02 would not move for an update below 6e-5."""
    for module in model.modules():
        # `model.bfloat16()` also rounds the rotary frequencies. They are not saved, so the
        # trained model would load with other ones than it was trained with.
        rounded = [n for n, b in module.named_buffers(recurse=False) if b.dtype.itemsize == 2]
        if any(name.endswith("inv_freq") for name in rounded) and hasattr(module, "config"):
            fresh = type(module)(module.config)
            for name in rounded:
                setattr(module, name, getattr(fresh, name))
    model.float()


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """In float32: rounding to bfloat16 would erase small updates."""
    # transformers loads generation settings that it then refuses to save, such as a temperature
    # without do_sample. They must not cost the trained weights, so they are written apart.
    with blank_generation_config(model):
        model.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers each raise their own kinds
        raise UserError(
            f"Cannot load {name}. --model takes the Hub name or the folder of a causal language "
            f"model with its tokenizer. {describe(error).splitlines()[0]:.400}"
        ) from None
