"""When two prompts, or two lists of rows, count as the same."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from grpo.data.prompts import without_nulls
from grpo.records import Row


def prompt_key(row: Row) -> str:
    """Equal for two rows that ask the same, whatever their spacing and case."""
    texts = [row.prompt] if isinstance(row.prompt, str) else map(_message_text, row.prompt)
    return " ".join(" ".join(texts).casefold().split()) + row.identity + _images(row)


def fingerprint(rows: Iterable[Row]) -> str:
    """A hash of the rows' values and order, the same in every process and from any source."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(spelling([row.prompt, row.columns]).encode() + _images(row).encode())
    return digest.hexdigest()


def distinct_rows(rows: Iterable[Row]) -> list[Row]:
    """The first of each set of rows that are equal in their prompt and in every column."""
    first: dict[str, Row] = {}
    for row in rows:
        first.setdefault(fingerprint([row]) + row.identity, row)
    return list(first.values())


def _images(row: Row) -> str:
    return "".join(f" {image.digest}" for image in row.images)


def _message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    parts = without_nulls([*(content or []), *(message.get("tool_calls") or [])])
    return " ".join(p["text"] if p.get("type") == "text" else spelling(p) for p in parts)


def spelling(value: Any) -> str:
    """Like ascii(), but without what varies by process: the order of sets, and addresses."""
    if hasattr(value, "tolist"):  # the repr of a long array leaves out its middle
        value = value.tolist()
    if hasattr(value, "to_pybytes"):  # an image that was left in Arrow's table
        value = value.to_pybytes()
    if isinstance(value, str | bytes | int | float | None):
        return ascii(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spelling, value))}]"
    if isinstance(value, Mapping):
        return _spelling_unordered(value.items())
    if isinstance(value, set | frozenset):
        return _spelling_unordered(value)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", ascii(value))


def _spelling_unordered(items: Iterable[Any]) -> str:
    return f"{{{','.join(sorted(map(spelling, items)))}}}"
