"""Carry what has changed about a model into the copies of its starting folder's small files.

transformers would write them anew in today's form, and drop keys that other readers still need.
An edited config or tokenizer is loaded again, and transformers' own is the one kept if they differ.
"""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import GenerationConfig

from grpo.errors import UserError
from grpo.models.sources import CONFIG_FILE, PROCESSOR_TEMPLATE, TOKENIZER_FILES
from grpo.models.start import TEMPLATES_FOLDER, StartingFolder, read_json

GENERATION_FILE = "generation_config.json"
TOKENIZER_CONFIG, TOKENIZER_FILE = TOKENIZER_FILES
TEMPLATE_FILE = "chat_template.jinja"
ADDED_TOKENS, SPECIAL_TOKENS = "added_tokens.json", "special_tokens_map.json"
_DTYPE_KEYS = "dtype", "torch_dtype"
_BOOKKEEPING = "transformers_version", "architectures", *_DTYPE_KEYS
_TOKENIZER_SETTINGS = (
    *("chat_template", "response_template", "model_max_length", "padding_side", "truncation_side"),
    *("clean_up_tokenization_spaces", "split_special_tokens", "chat_control_tokens"),
    "sanitize_control_tokens",
)
_GONE = object()

Json = dict[str, Any]


def config_changes(config: Any, start: StartingFolder) -> Json | None:
    """None for another kind of model. A text model may have come out of a multimodal one."""
    if config.model_type == start.config.model_type:
        return _changes(start.config.to_dict(), config.to_dict())
    text = start.config.get_text_config()
    if config.model_type != text.model_type:
        return None
    changes = _changes(text.to_dict(), config.to_dict())
    shared = {key: changes[key] for key in ("tie_word_embeddings",) if key in changes}
    return {"text_config": changes} | shared if changes else {}


def write_config(config: Any, start: StartingFolder, folder: Path, dtype: torch.dtype) -> bool:
    """Whether the starting folder's form could say it."""
    if (changes := config_changes(config, start)) is None:
        return False
    settings = _changed(start.read(CONFIG_FILE), changes)
    if dtype != start.config.dtype and (start.config.dtype or dtype != start.stored_dtype):
        name = str(dtype).removeprefix("torch.")
        _set_dtype(settings, name)
        if not settings.keys() & _DTYPE_KEYS:
            settings |= dict.fromkeys(_DTYPE_KEYS, name)
    settings.pop("transformers_weights", None)
    with TemporaryDirectory() as trial:
        draft = Path(shutil.copyfile(start.folder / CONFIG_FILE, Path(trial, CONFIG_FILE)))
        _write(draft, settings)
        if changes and _changes_left(config, start, draft):
            return False
        shutil.copyfile(draft, folder / CONFIG_FILE)
    return True


def _changes_left(config: Any, start: StartingFolder, draft: Path) -> bool:
    again = type(start.config).from_json_file(draft)
    return config_changes(config, replace(start, config=again)) != {}


def _set_dtype(settings: Json, name: str) -> None:
    for key, value in settings.items():
        if key in _DTYPE_KEYS:
            settings[key] = name
        elif key.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, name)


def write_generation_config(own: GenerationConfig, start: StartingFolder, folder: Path) -> None:
    """Not by `save_pretrained`, which refuses settings that load, such as a lone temperature."""
    if settings := start.read(GENERATION_FILE):
        changes = _changes(GenerationConfig.from_dict(dict(settings)).to_dict(), own.to_dict())
        if changes:  # with this mark, transformers 4 would prefer the model's config
            settings.pop("_from_model_config", None)
        _write(folder / GENERATION_FILE, _changed(settings, changes))
    elif _changes(
        GenerationConfig.from_model_config(start.read(CONFIG_FILE)).to_dict(), own.to_dict()
    ):
        own.to_json_file(folder / GENERATION_FILE)


def write_tokenizer(tokenizer: Any, start: StartingFolder, folder: Path) -> None:
    stale = [*TOKENIZER_FILES, ADDED_TOKENS, SPECIAL_TOKENS, TEMPLATE_FILE]
    with suppress(UserError):
        first = start.source.tokenizer()
        before, now = _described(first), _described(tokenizer)
        if before == now:
            return
        if before["tokens"].items() <= now["tokens"].items():  # so its vocabulary's files hold
            _edit_tokenizer(tokenizer, before, now, start, folder)
            if _described(replace(start.source, name=str(folder)).tokenizer()) == now:
                return
        else:
            stale += first.vocab_files_names.values()
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / TEMPLATES_FOLDER, ignore_errors=True)
    tokenizer.save_pretrained(folder)


def _described(tokenizer: Any) -> Json:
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
    special = _changes(before["special"], now["special"])
    changes = {k: v for k, v in now["settings"].items() if v != before["settings"][k]}
    if isinstance(template := changes.get("chat_template"), str):
        shutil.rmtree(folder / TEMPLATES_FOLDER, ignore_errors=True)
        if (folder / PROCESSOR_TEMPLATE).is_file():  # servers prefer it
            _write(folder / PROCESSOR_TEMPLATE, {"chat_template": template})
        if (folder / TEMPLATE_FILE).is_file() or not (
            "chat_template" in settings or (folder / PROCESSOR_TEMPLATE).is_file()
        ):
            (folder / TEMPLATE_FILE).write_bytes(template.encode())
            if "chat_template" not in settings:
                del changes["chat_template"]
    if before["pipeline"] != now["pipeline"] or before["tokens"] != now["tokens"]:
        if now["pipeline"]:
            _write(folder / TOKENIZER_FILE, now["pipeline"])
        added = tokenizer.added_tokens_decoder
        if "added_tokens_decoder" in settings:
            changes["added_tokens_decoder"] = {str(i): t.__getstate__() for i, t in added.items()}
        if listed := start.read(ADDED_TOKENS):
            _write(
                folder / ADDED_TOKENS,
                listed | dict(now["tokens"].items() - before["tokens"].items()),
            )
    if isinstance(settings.get("extra_special_tokens"), list):  # which would outrank the other
        changes["extra_special_tokens"] = now["special"].get("additional_special_tokens", [])
    _write(folder / TOKENIZER_CONFIG, _changed(settings | changes, special))
    if listed := start.read(SPECIAL_TOKENS):
        _write(folder / SPECIAL_TOKENS, _changed(listed, special))


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Json:
    """The new values by key, and for a part's own config, its changes."""
    changes: Json = {}
    for key in sorted(before.keys() | now.keys()):
        old, new = before.get(key), now.get(key)
        if key.startswith("_") or key in _BOOKKEEPING or _as_json(old) == _as_json(new):
            continue
        if not (_is_part(key, old) and _is_part(key, new)):
            changes[key] = now.get(key, _GONE)
        elif inner := _changes(before[key], now[key]):
            changes[key] = inner
    return changes


def _changed(settings: Json, changes: Json) -> Json:
    for key, value in changes.items():
        if value is _GONE:
            settings.pop(key, None)
        elif key == "text_config" and key not in settings:  # the oldest form has its keys on top
            _changed(settings, value)
        elif _is_part(key, value):
            _changed(settings.setdefault(key, {}), value)
        else:
            settings[key] = value
    return settings


def _is_part(key: str, value: object) -> bool:
    return key.endswith("_config") and isinstance(value, dict)


def _as_json(value: object) -> object:
    return json.loads(json.dumps(value, default=str))


def _write(path: Path, content: Json) -> None:
    """A file that says this already keeps its bytes."""
    if read_json(path) != _as_json(content):
        path.write_bytes((json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())
