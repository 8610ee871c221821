"""What the model reads of a tool: its schema, and its results as text and images."""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel

from grpo.data.images import as_file
from grpo.data.tables import is_a
from grpo.errors import UserError
from grpo.rollout.harness import name_of

MAX_RESULT_CHARACTERS = 500_000
MAX_ARRAY_ITEMS = 1000  # beyond that it is an image or a sound, and numpy prints only its ends
MAX_RESULT_IMAGES = 64

# How PNG, JPEG, GIF, WebP and AVIF files begin.
_IMAGE_FILE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|....ftypavi", re.DOTALL)
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video")
_PAYLOADS = {*_MEDIA, "url", "path", "data", "source", "base64"}


class NotText(Exception):
    """A result whose `str` would not say what it holds. The message names its kind."""


def tool_schema(tool: Any) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        if not inspect.isroutine(tool):
            raise TypeError(f"It is {tool!r:.80}")
        return get_json_schema(tool)
    except Exception as error:  # transformers has kinds of its own
        raise UserError(
            f"The tool {name_of(tool)} cannot be described to the model: {str(error).rstrip('.')}. "
            "A tool is a function with type hints, and a docstring with each argument under "
            "'Args:'. An environment's other methods need a name that starts with _."
        ) from None


def result_content(value: Any) -> str | list[dict[str, Any]]:
    """As `result_text`, or content parts if it is an image, or a list with some.

    Each image part holds a file's bytes, which can go to another process.
    """
    items = value if isinstance(value, list | tuple) else [value]
    files = list(map(_image_file, items))
    if not (count := len(files) - files.count(None)):
        return result_text(value)
    if count > MAX_RESULT_IMAGES:
        raise ValueError(f"The result has {count} images, and the limit is {MAX_RESULT_IMAGES}.")
    return [
        {"type": "image", "image": file}
        if file
        else {"type": "text", "text": result_text([item] if are_text_parts([item]) else item)}
        for item, file in zip(items, files, strict=True)
    ]


def _image_file(item: Any) -> bytes | None:
    match item:
        case {"type": "image", "image": bytes(file)}:
            return file
        case {"type": "image", "image": image}:
            return _image_file(image)
        case bytes() if _IMAGE_FILE.match(item):
            return item
    try:
        return as_file(item) if is_a(item, "PIL.Image", "Image") else None
    except UserError as error:
        raise NotText(f"an image that cannot be shown ({error})") from None


def result_text(value: Any) -> str:
    """As TRL shows it: a list of text parts by their text, and all else by `str`."""
    if are_text_parts(value):
        text = "".join(part["text"] for part in value)
    else:
        text = str(_readable(value))
    if len(text) > MAX_RESULT_CHARACTERS:
        raise ValueError(
            f"The result has {len(text)} characters, and the limit is {MAX_RESULT_CHARACTERS}."
        )
    return text


def are_text_parts(value: Any) -> bool:
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in parts
    )


def _readable(value: Any) -> Any:
    """With text for bytes and lists for arrays, at any depth."""
    if isinstance(value, str | Number | None):
        return value
    if isinstance(value, bytes | bytearray):
        return _decoded(value)
    if isinstance(value, dict):
        if (kind := str(value.get("type"))) in _MEDIA and _is_content(value):
            raise NotText(f"a content part of the type {kind!r}")
        items = _all_readable(value.values())
        return value if items is None else dict(zip(value, items, strict=True))
    if isinstance(value, list | tuple | set | frozenset):
        items = _all_readable(value)
        return value if items is None else tuple(items) if isinstance(value, tuple) else items
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    if hasattr(value, "to_string") and hasattr(value, "iloc"):  # pandas' `str` leaves rows out
        return value.to_string()
    if all(hasattr(value, name) for name in ("shape", "dtype", "tolist")):
        if len(value.shape) > 2 or np.prod(value.shape) > MAX_ARRAY_ITEMS:
            raise NotText(f"an array ({kind}) of the shape {tuple(value.shape)}")
        return _readable(value.tolist())
    if inspect.isroutine(value) or inspect.isclass(value) or _is_unevaluated(value):
        # No tool is written to return these, but a calculator does when the model gives it "abs".
        raise ValueError(f"The result is a {kind}, and not a value.")
    if any(hasattr(value, name) for name in ("getpixel", "savefig")):  # PIL, matplotlib
        raise NotText(f"an image ({kind})")
    if _prints_its_repr(value) and repr(value).startswith("<"):
        raise NotText(f"an object of the type {kind}")
    _all_readable(_printed_fields(value))
    return value


def _is_content(part: dict[Any, Any]) -> bool:
    """A search result or a listing only says where the thing is, beside its title."""
    keys = part.keys()
    return bool(keys & {"data", "base64"} or (keys & _PAYLOADS and not keys & {"title", "name"}))


def _is_unevaluated(value: Any) -> bool:
    """A module, or what `zip(...)`, `reversed(...)` or a generator expression gives."""
    if inspect.isgenerator(value):
        return value.gi_code.co_name == "<genexpr>"  # any other is a tool that yields
    is_built_in = type(value).__module__ in ("builtins", "itertools")
    return inspect.ismodule(value) or (is_built_in and isinstance(value, Iterator))


def _all_readable(items: Iterable[Any]) -> list[Any] | None:
    """None if they all are as they stand, so that their container prints as it does in TRL."""
    pairs = [(item, _readable(item)) for item in items]
    return None if all(old is new for old, new in pairs) else [new for _, new in pairs]


def _prints_its_repr(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__str__ is object.__str__


def _printed_fields(value: Any) -> list[Any]:
    if isinstance(value, BaseModel | SimpleNamespace):
        return list(vars(value).values())
    if dataclasses.is_dataclass(value) and _prints_its_repr(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.repr]
    return []


def _decoded(data: bytes | bytearray) -> str:
    text = data.decode(errors="replace")
    if "\0" in text or "\N{REPLACEMENT CHARACTER}" in text:
        raise NotText("bytes that are not UTF-8 text")
    return text
