"""Save a policy as transformers and peft load it, and load the saved weights back.

A whole model is saved as a copy of its starting folder, with the same tensor names, shards and
JSON keys: `save_pretrained` would write today's forms, which other readers may not know. An edited
config or tokenizer is loaded again as a check, and `save_pretrained` is the fallback.
"""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion

from grpo.errors import UserError
from grpo.models import hub, lora, quantization
from grpo.models.hub import CONFIG_FILE, StartingFolder
from grpo.models.options import quantisation, save_base_form
from grpo.models.policy import PolicyModel, blank_generation_config
from grpo.models.streaming import checkpoint_shards, like, write_shards

GENERATION_FILE = "generation_config.json"
TOKENIZER_CONFIG, TOKENIZER_FILE = hub.TOKENIZER_FILES
TEMPLATE_FILE = "chat_template.jinja"
ADDED_TOKENS, SPECIAL_TOKENS = "added_tokens.json", "special_tokens_map.json"
_DTYPE_KEYS = "dtype", "torch_dtype"
_BOOKKEEPING = "transformers_version", "architectures", *_DTYPE_KEYS
_TOKENIZER_SETTINGS = (
    *("chat_template", "response_template", "model_max_length", "padding_side", "truncation_side"),
    *("clean_up_tokenization_spaces", "split_special_tokens", "chat_control_tokens"),
    "sanitize_control_tokens",
)
_REMOVED = object()

Json = dict[str, Any]


def save_policy(policy: PolicyModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Trained weights stay float32: rounding to bfloat16 would erase small updates."""
    model, published = policy.model, policy.published
    if policy.adapter is None:
        if start := StartingFolder.of(published.source):
            start.copy_to(folder, small_only=True)
        write_files(published.processor_files, folder)
        save_model(model, tokenizer, start, folder, torch.float32)
        return
    lora.save_adapter(policy.adapter, folder)
    save_base_form(model, folder)
    model.generation_config.to_json_file(folder / GENERATION_FILE)  # for its end tokens
    tokenizer.save_pretrained(folder)
    write_files(published.processor_files, folder)


def save_streamed(
    policy: PolicyModel,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    weights: Iterable[tuple[str, Tensor]],
) -> None:
    """As `save_policy` for a model whose `weights` come one at a time, in files of its own."""
    model, start = policy.model, StartingFolder.of(policy.published.source)
    stored = {n: x for shard in start.shards.values() for n, x in shard.items()} if start else {}

    def shards() -> Iterator[dict[str, Tensor]]:
        written: set[str] = set()
        for shard in checkpoint_shards(policy, weights, torch.float32):
            written |= shard.keys()
            yield shard
        # Such as a head for speculative decoding. A tied weight's second name is not among them.
        unloaded = stored.keys() - written - model.state_dict().keys()
        if unloaded and written <= stored.keys():
            yield {name: stored[name] for name in sorted(unloaded)}

    if start:
        start.copy_to(folder, small_only=True)
    write_files(policy.published.processor_files, folder)
    write_shards(shards(), folder)
    if not (start and _write_config(model.config, start, folder, torch.float32)):
        model.config.save_pretrained(folder)
        model.generation_config.to_json_file(folder / GENERATION_FILE)
    _write_generation_and_tokenizer(model, tokenizer, start, folder)


@torch.no_grad()
def load_trained(policy: PolicyModel, folder: Path) -> None:
    """Put the weights that `save_policy` wrote back into the same policy."""
    if policy.adapter:
        from peft import set_peft_model_state_dict

        weights = lora.read_weights(str(folder))
        set_peft_model_state_dict(policy.adapter, weights, policy.adapter.active_adapter)
        return
    # Through transformers, since a file may name and split its tensors otherwise than the model.
    saved = type(policy.model).from_pretrained(folder, dtype=torch.float32)
    for name, weight in policy.trainable().items():
        weight.copy_(like(weight, saved.get_parameter(name)))


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


def save_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    start: StartingFolder | None,
    folder: Path,
    dtype: torch.dtype,
    cast_all: bool = True,
) -> None:
    """`folder` has copies of `start`'s files. Without `cast_all`, only changed weights are cast."""
    weights = _original_state_dict(model, start) if start else None
    if start and weights and _write_config(model.config, start, folder, dtype):
        _write_shards(weights, start, folder, dtype, cast_all)
    else:
        quantization.convert(model, dtype)
        with blank_generation_config(model):  # transformers refuses to save some that it loads
            model.save_pretrained(folder)
        model.generation_config.to_json_file(folder / GENERATION_FILE)
        if start and start.config.model_type == model.config.model_type:
            _write_config(model.config, start, folder, dtype)
    _write_generation_and_tokenizer(model, tokenizer, start, folder)


def _write_generation_and_tokenizer(
    model: PreTrainedModel, tokenizer: Any, start: StartingFolder | None, folder: Path
) -> None:
    if start:
        _write_generation_config(model.generation_config, start, folder)
        _write_tokenizer(tokenizer, start, folder)
    else:
        tokenizer.save_pretrained(folder)


def _original_state_dict(model: Any, start: StartingFolder) -> dict[str, Tensor] | None:
    """The weights under the starting checkpoint's names, or None if the architecture differs."""
    depth, first_depth = (
        getattr(config.get_text_config(), "num_hidden_layers", 0)
        for config in (model.config, start.config)
    )
    if depth < first_depth:  # the removed layers would pass for weights that are never loaded
        return None
    # transformers renames and fuses older checkpoints as it loads, and may forget whether it did.
    reverted = revert_weight_conversion(model, model.state_dict())
    return _match_names(reverted, model, start) or _match_names(model.state_dict(), model, start)


def _match_names(
    state: dict[str, Tensor], model: Any, start: StartingFolder
) -> dict[str, Tensor] | None:
    stored = {name: tensor for shard in start.shards.values() for name, tensor in shard.items()}
    matched = {}
    for name in stored:
        # GPT-2 and others were published without the prefix that they have once loaded.
        key = name if name in state else f"{model.base_model_prefix}.{name}"
        if key in state:
            matched[name] = state.pop(key)
    pointers = {tensor.data_ptr() for tensor in matched.values()}
    new = {name: tensor for name, tensor in state.items() if tensor.data_ptr() not in pointers}
    unloaded = stored.keys() - matched.keys()  # such as a head for speculative decoding
    head = model.get_output_embeddings().weight.data_ptr()  # an adapter may have untied it
    if unloaded and any(tensor.data_ptr() != head for tensor in new.values()):
        return None  # what seems unloaded may be an old weight under another name
    if quantisation(start.config):  # drop the scales and tables of dequantised weights
        layers = tuple(name.removesuffix("weight") for name in matched if name.endswith(".weight"))
        unloaded = {name for name in unloaded if not name.startswith(layers)}
    return matched | new | {name: stored[name] for name in unloaded}


def _write_shards(
    weights: dict[str, Tensor],
    start: StartingFolder,
    folder: Path,
    dtype: torch.dtype,
    cast_all: bool,
) -> None:
    """Each weight goes into the shard that it came from, and new ones into the last."""
    count, weight_map, size = len(start.shards), dict[str, str](), 0
    for number, (file, stored) in enumerate(start.shards.items(), 1):
        if count == 1:
            file = hub.WEIGHTS_FILE
        elif not file.endswith(".safetensors") or file != Path(file).name:
            file = f"model-{number:05}-of-{count:05}.safetensors"
        names = weights.keys() & stored if number < count else weights.keys() - weight_map
        tensors, seen = {}, set()
        for name in names:
            tensor = _cast(weights[name], stored.get(name), start.stored_dtype, dtype, cast_all)
            # safetensors refuses tensors that share memory, as tied weights do.
            pointer = tensor.untyped_storage().data_ptr()
            tensors[name] = (tensor.clone() if pointer in seen else tensor).contiguous()
            seen.add(pointer)
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
    index_file = hub.WEIGHTS_FILE + hub.INDEX
    if count > 1 or (start.folder / index_file).is_file():
        index = start.read(index_file) | {"weight_map": weight_map}
        index["metadata"] = index.get("metadata", {}) | {"total_size": size}
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        (folder / index_file).write_text(text, encoding="utf-8")


def _cast(
    weight: Tensor, stored: Tensor | None, usual: torch.dtype, dtype: torch.dtype, cast_all: bool
) -> Tensor:
    """The tensor to save. `stored` is the starting checkpoint's, whose usual dtype is `usual`."""
    if weight is stored:  # transformers never loaded it
        return weight
    weight = weight.detach().cpu()
    if stored is not None and stored.is_floating_point():
        is_wider = stored.dtype.itemsize > usual.itemsize  # as a router's bias often is
        if is_wider or not cast_all:
            as_loaded = (stored, stored.to(usual)) if is_wider else (stored,)
            if any(torch.equal(weight.float(), each.float()) for each in as_loaded):
                return stored
        dtype = stored.dtype if is_wider else dtype
    return weight.to(dtype) if weight.is_floating_point() else weight


def _write_config(config: Any, start: StartingFolder, folder: Path, dtype: torch.dtype) -> bool:
    """Write the starting config.json with the model's changes. False if it cannot express them."""
    if (changes := _config_changes(start.config, config)) is None:
        return False
    settings = _patched(start.read(CONFIG_FILE), changes)
    if dtype != (start.config.dtype or start.stored_dtype):
        name = str(dtype).removeprefix("torch.")
        _set_dtype(settings, name)
        if not settings.keys() & _DTYPE_KEYS:
            settings |= dict.fromkeys(_DTYPE_KEYS, name)
    settings.pop("transformers_weights", None)
    with TemporaryDirectory() as scratch:
        draft = Path(shutil.copyfile(start.folder / CONFIG_FILE, Path(scratch, CONFIG_FILE)))
        _write_json(draft, settings)
        if changes and _config_changes(type(start.config).from_json_file(draft), config) != {}:
            return False
        shutil.copyfile(draft, folder / CONFIG_FILE)
    return True


def _config_changes(before: Any, now: Any) -> Json | None:
    """None for another kind of model. A text model may have come out of a multimodal one."""
    if now.model_type == before.model_type:
        return _diff(before.to_dict(), now.to_dict())
    text = before.get_text_config()
    if now.model_type != text.model_type:
        return None
    changes = _diff(text.to_dict(), now.to_dict())
    shared = {key: changes[key] for key in ("tie_word_embeddings",) if key in changes}
    return {"text_config": changes} | shared if changes else {}


def _set_dtype(settings: Json, name: str) -> None:
    for key, value in settings.items():
        if key in _DTYPE_KEYS:
            settings[key] = name
        elif _is_subconfig(key, value):
            _set_dtype(value, name)


def _write_generation_config(own: GenerationConfig, start: StartingFolder, folder: Path) -> None:
    """Not by `save_pretrained`, which refuses settings that load, such as a lone temperature."""
    if settings := start.read(GENERATION_FILE):
        changes = _diff(GenerationConfig.from_dict(dict(settings)).to_dict(), own.to_dict())
        if changes:  # with this mark, transformers 4 would prefer the model's config
            settings.pop("_from_model_config", None)
        _write_json(folder / GENERATION_FILE, _patched(settings, changes))
        return
    implied = GenerationConfig.from_model_config(start.read(CONFIG_FILE))
    if _diff(implied.to_dict(), own.to_dict()):
        own.to_json_file(folder / GENERATION_FILE)


def _write_tokenizer(tokenizer: Any, start: StartingFolder, folder: Path) -> None:
    """Keep the copied files if nothing changed, or else edit them, or else replace them."""
    stale = [*hub.TOKENIZER_FILES, ADDED_TOKENS, SPECIAL_TOKENS, TEMPLATE_FILE]
    with suppress(UserError):
        first = start.source.tokenizer()
        before, now = _tokenizer_state(first), _tokenizer_state(tokenizer)
        if before == now:
            return
        if before["tokens"].items() <= now["tokens"].items():  # tokens were only added
            _edit_tokenizer(tokenizer, before, now, start, folder)
            if _tokenizer_state(replace(start.source, name=str(folder)).tokenizer()) == now:
                return
        else:
            stale += first.vocab_files_names.values()
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / hub.TEMPLATES_FOLDER, ignore_errors=True)
    tokenizer.save_pretrained(folder)


def _tokenizer_state(tokenizer: Any) -> Json:
    settings = {key: getattr(tokenizer, key, None) for key in _TOKENIZER_SETTINGS}
    special = dict(tokenizer.special_tokens_map)
    if others := sorted(map(str, tokenizer.extra_special_tokens)):
        special["additional_special_tokens"] = others  # the name that both major versions read
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # A call leaves its padding and truncation behind.
    pipeline = backend and json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    tokens = tokenizer.get_vocab()
    return {"settings": settings, "special": special, "tokens": tokens, "pipeline": pipeline}


def _edit_tokenizer(
    tokenizer: Any, before: Json, now: Json, start: StartingFolder, folder: Path
) -> None:
    settings = start.read(TOKENIZER_CONFIG)
    special = _diff(before["special"], now["special"])
    changes = {k: v for k, v in now["settings"].items() if v != before["settings"][k]}
    if isinstance(template := changes.get("chat_template"), str):
        shutil.rmtree(folder / hub.TEMPLATES_FOLDER, ignore_errors=True)
        if in_processor := (folder / hub.PROCESSOR_TEMPLATE).is_file():  # servers prefer it
            _write_json(folder / hub.PROCESSOR_TEMPLATE, {"chat_template": template})
        if (folder / TEMPLATE_FILE).is_file() or not ("chat_template" in settings or in_processor):
            (folder / TEMPLATE_FILE).write_bytes(template.encode())
            if "chat_template" not in settings:
                del changes["chat_template"]
    if before["pipeline"] != now["pipeline"] or before["tokens"] != now["tokens"]:
        if now["pipeline"]:
            _write_json(folder / TOKENIZER_FILE, now["pipeline"])
        added = tokenizer.added_tokens_decoder
        if "added_tokens_decoder" in settings:
            changes["added_tokens_decoder"] = {str(i): t.__getstate__() for i, t in added.items()}
        if listed := start.read(ADDED_TOKENS):
            new = dict(now["tokens"].items() - before["tokens"].items())
            _write_json(folder / ADDED_TOKENS, listed | new)
    if isinstance(settings.get("extra_special_tokens"), list):  # which would outrank the other
        changes["extra_special_tokens"] = now["special"].get("additional_special_tokens", [])
    _write_json(folder / TOKENIZER_CONFIG, _patched(settings | changes, special))
    if listed := start.read(SPECIAL_TOKENS):
        _write_json(folder / SPECIAL_TOKENS, _patched(listed, special))


def _diff(before: Mapping[str, Any], now: Mapping[str, Any]) -> Json:
    """The new value of each key that changed. For a sub-config, that is its own diff."""
    changes: Json = {}
    for key in sorted(before.keys() | now.keys()):
        old, new = before.get(key), now.get(key)
        if key.startswith("_") or key in _BOOKKEEPING or _as_json(old) == _as_json(new):
            continue
        if not (_is_subconfig(key, old) and _is_subconfig(key, new)):
            changes[key] = now.get(key, _REMOVED)
        elif inner := _diff(before[key], now[key]):
            changes[key] = inner
    return changes


def _patched(settings: Json, changes: Json) -> Json:
    for key, value in changes.items():
        if value is _REMOVED:
            settings.pop(key, None)
        elif key == "text_config" and key not in settings:  # the oldest form has its keys on top
            _patched(settings, value)
        elif _is_subconfig(key, value):
            _patched(settings.setdefault(key, {}), value)
        else:
            settings[key] = value
    return settings


def _is_subconfig(key: str, value: object) -> bool:
    return key.endswith("_config") and isinstance(value, dict)


def _as_json(value: object) -> object:
    return json.loads(json.dumps(value, default=str))


def _write_json(path: Path, content: Json) -> None:
    """A file that already has this content keeps its bytes."""
    if hub.read_json(path) != _as_json(content):
        path.write_bytes((json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())
