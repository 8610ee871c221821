"""What counts as a prompt: text, or chat messages, which a cell may spell out as text."""

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from unicodedata import normalize

import numpy as np

from grpo.errors import UserError
from grpo.records import Messages, as_parts

_OPENS_OBJECT = re.compile(r"""\s*"?[\[(]*\s*\{\s*\\?["']""")
_OPENS_CHAT = re.compile(r"""\s*\[\s*\{([^{}]*?,)?\s*["'](role|content)["']\s*:""")
_PROSE_AFTER_LIST = re.compile(r"""\}\s*\]\s*[^\s,}\]"'\\]""")
IMAGE_PARTS = "image", "image_url"
_ROLES = {"system", "developer", "user", "assistant", "tool"}
# The keys of a message here and in other tools. Theirs are known so that they can be refused.
_MESSAGE_KEYS = [{"role", key} for key in ("content", "tool_calls", "parts", "text")]
_MESSAGE_KEYS.append({"from", "value"})


def read_prompt(value: Any, where: str) -> str | Messages:
    """The prompt that a cell holds. `where` names the row and the column."""
    prompt: str | Messages = plain(list(value) if isinstance(value, tuple) else value)
    if isinstance(prompt, str) and _OPENS_OBJECT.match(prompt):
        prompt = _spelled_chat(prompt, where)
    if isinstance(prompt, list) and prompt:
        for number, message in enumerate(prompt, start=1):
            if not _is_message(message):
                raise UserError(
                    f"{where} has {message!r:.120} as message {number}. A message looks like "
                    '{"role": "...", "content": "..."}. Its content must be text, a list of '
                    '{"type": "text", "text": "..."} parts, or null beside "tool_calls".'
                )
            _require_known_parts(message, where)
        prompt = [{**message, "role": _role(message["role"])} for message in prompt]
    elif not (isinstance(prompt, str) and prompt.strip()):
        raise UserError(
            f"{where} is {prompt!r:.80}. It must be text that is not empty, "
            'or a list of {"role": "...", "content": "..."} messages.'
        )
    try:  # tokenizers crash on lone surrogates, and the logs hold prompts as JSON
        (prompt if isinstance(prompt, str) else _as_json(prompt)).encode()
    except (TypeError, ValueError) as error:
        raise UserError(f"{where}: {error}. Mend or remove the row.") from None
    return prompt


def _as_json(chat: Messages) -> str:
    """An image part may hold a PIL image, which images.py takes out."""

    def storable(message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(parts := message.get("content"), list):
            return message
        return message | {"content": [part for part in parts if part["type"] not in IMAGE_PARTS]}

    return json.dumps(list(map(storable, chat)), ensure_ascii=False)


def plain(value: Any) -> Any:
    """With lists and Python's numbers for numpy's, which is how pandas keeps nested values."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def without_nulls(value: Any) -> Any:
    """Arrow gives each dict the keys of all the others in its column, with null as their value."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def is_blank(value: Any) -> bool:
    """Whether a cell is empty. Arrow fills an absent value with nulls, and pandas with NaN."""
    if isinstance(value, dict | list | tuple):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_chat(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def texts_of(messages: Messages) -> list[str]:
    return [part.get("text") or "" for m in messages for part in as_parts(m.get("content"))]


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content, calls = message.get("content"), message.get("tool_calls")
    if content is None or content == []:
        return isinstance(calls, list) and bool(calls) and all(isinstance(c, dict) for c in calls)
    return all(map(_is_part, content)) if isinstance(content, list) else isinstance(content, str)


def _require_known_parts(message: dict[str, Any], where: str) -> None:
    """A template would write a placeholder for a video, and the model would see nothing there."""
    for part in as_parts(message.get("content")):
        if part["type"] not in ("text", *IMAGE_PARTS):
            raise UserError(
                f"{where} has a content part of the type {part['type']!r:.40}, and only text and "
                "images can be trained on. Remove that part or the row."
            )


def _role(written: str) -> str:
    """A template would skip a message from "User ", or open a turn that the model never saw."""
    role = normalize("NFKC", written).strip(" .:").casefold()
    return role if role in _ROLES else written


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        return False
    return part["type"] != "text" or isinstance(part.get("text"), str)


def _spelled_chat(text: str, where: str) -> Any:
    """The chat that the text spells in JSON or, as pandas writes it, in Python; else the text."""
    value = parse_literal(text)
    if isinstance(value, str):  # json.dumps was called twice
        value = parse_literal(value)
    if value is None and _OPENS_CHAT.match(text) and not _PROSE_AFTER_LIST.search(text):
        raise UserError(
            f"{where} starts like a list of chat messages, but is not valid JSON. "
            "Write the cell with json.dumps, or save the data as JSONL."
        )
    if _holds_message(value):
        return list(value) if isinstance(value, tuple) else value
    return text


def parse_literal(text: str) -> Any:
    """The value that the text spells in JSON or in Python, or else None."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return None


def _holds_message(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_message, value))
    if isinstance(value, dict) and list(value) == ["messages"]:
        return _holds_message(value["messages"])
    return isinstance(value, dict) and any(keys <= value.keys() for keys in _MESSAGE_KEYS)
