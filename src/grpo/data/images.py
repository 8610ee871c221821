"""A row's images: which cells hold them, and where they stand in its prompt."""

import base64
import binascii
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo.data import pictures
from grpo.data.columns import columns_of
from grpo.data.media import in_base64
from grpo.data.prompts import IMAGE_PARTS, parse_literal, plain
from grpo.data.rows import matching
from grpo.data.tables import is_a
from grpo.errors import UserError
from grpo.records import ImageRef, Messages, Row, as_parts

USUAL_COLUMNS = "image", "images"
MARK = "<image>"  # in a text, as LLaVA's and verl's data have it
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URI = re.compile(r"data:image/[\w.+-]+;base64,", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|p[pgb]m|hei[cf]|svg)\b", re.I)


def image_columns(rows: Sequence[Row], wanted: str | None, folder: Path) -> list[str]:
    """The column with images, if any. One of a usual name may hold others, such as Docker's."""
    if wanted:
        return matching(columns_of(rows), wanted)
    usual = usual_columns(rows)
    return [c for c in usual if any(_is_like_images(row.columns.get(c), folder) for row in rows)]


def usual_columns(rows: Sequence[Row]) -> list[str]:
    columns = columns_of(rows)
    return [column for name in USUAL_COLUMNS for column in matching(columns, name)]


def asks_for_images(row: Row) -> bool:
    """Whether its prompt has image parts."""
    return not isinstance(row.prompt, str) and any(map(_image_parts, row.prompt))


def with_images(
    rows: Sequence[Row], columns: Sequence[str], folder: Path, allow_faint: bool = False
) -> list[Row]:
    """With their `images`, each checked. Relative paths start in `folder`."""
    cells = [_cell_of(row, columns) for row in rows]
    placed = [_placed(row, items) for row, (_, items) in zip(rows, cells, strict=True)]
    named = [_source(item, row.source, folder) for row, items in placed for item in items]
    found, result = iter(pictures.checked(named, allow_faint)), []
    for (row, items), (column, own) in zip(placed, cells, strict=True):
        images = tuple(next(found) for _ in items)
        if not all(isinstance(item, str | os.PathLike) for item in own):
            shown = [image for image, item in zip(images, items, strict=True) if _is_in(item, own)]
            is_list = isinstance(plain(row.columns[column]), list | tuple)
            row = replace(row, columns=row.columns | {column: shown if is_list else shown[0]})
        result.append(replace(row, images=images))
    return result


def repeats_images(row: Row, column: str, folder: Path) -> bool:
    """Whether the column has only pictures that the row shows to the model anyway."""
    try:
        named = [_source(item, row.source, folder) for item in _items(row.columns[column])]
        return bool(named) and set(pictures.checked(named)) <= set(row.images)
    except UserError:
        return False


def for_users(cell: Any) -> Any:
    """A cell as users' code gets it: with PIL images, as in TRL, and with bytes for Arrow's."""
    if isinstance(cell, list) and any(isinstance(each, ImageRef | dict) for each in cell):
        return list(map(for_users, cell))
    if isinstance(cell, dict) and is_a(cell.get("bytes"), "pyarrow", "Buffer"):
        return cell | {"bytes": cell["bytes"].to_pybytes()}
    return pictures.upright(cell) if isinstance(cell, ImageRef) else cell


def with_image_parts(messages: Messages, count: int) -> Messages:
    """With a part for each image: its own, or at the marks, or before the first question."""
    if not count or any(map(_image_parts, messages)):
        return messages
    if any(MARK in text for text in _texts(messages)):
        return [m | {"content": _split_at_marks(m.get("content"))} for m in messages]
    place = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
    parts = [{"type": "image"}] * count + _split_at_marks(messages[place].get("content"))
    return [*messages[:place], messages[place] | {"content": parts}, *messages[place + 1 :]]


def _cell_of(row: Row, columns: Sequence[str]) -> tuple[str, list[Any]]:
    """(the column that has its images, those)"""
    filled = [(column, items) for column in columns if (items := _items(row.columns.get(column)))]
    if len(filled) > 1:
        raise UserError(
            f"{row.source} has images in both {filled[0][0]!r} and {filled[1][0]!r}. "
            "Name one with --image-column, or put them all in one list."
        )
    return filled[0] if filled else ("", [])


def _placed(row: Row, items: list[Any]) -> tuple[Row, list[Any]]:
    """(the row, whose image parts are bare; all its images, in the order of its prompt)"""
    chat: Messages = [{"content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    inline = [_payload(part) for message in chat for part in _image_parts(message)]
    places = sum(each is None for each in inline)
    if not inline:
        places = sum(text.count(MARK) for text in _texts(chat)) or len(items)
    if places != len(items):
        raise UserError(
            f"{row.source} has {len(items)} image{'s' * (len(items) != 1)}, and its prompt has a "
            f"place for {places}. Give each image one {'image part' if inline else MARK}. If they "
            "are in another column, name it with --image-column."
        )
    if not inline:
        return row, items
    bare, rest = {"type": "image"}, iter(items)
    prompt = [
        m | {"content": [bare if p["type"] in IMAGE_PARTS else p for p in m["content"]]}
        if _image_parts(m)
        else m
        for m in chat
    ]
    return replace(row, prompt=prompt), [next(rest) if each is None else each for each in inline]


def _image_parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content")
    return [p for p in content if p["type"] in IMAGE_PARTS] if isinstance(content, list) else []


def _payload(part: dict[str, Any]) -> Any:
    """The image that a part holds itself, as transformers or OpenAI write it."""
    found = (part.get(key) for key in ("image", "path", "url", "image_url", "base64"))
    value = next((each for each in found if not _is_empty(each)), None)
    return value["url"] if isinstance(value, dict) and "url" in value else value


def _texts(messages: Messages) -> list[str]:
    return [part.get("text") or "" for m in messages for part in as_parts(m.get("content"))]


def _split_at_marks(content: Any) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for part in as_parts(content):
        if part["type"] != "text":
            parts.append(part)
            continue
        for piece in filter(None, re.split(f"({MARK})", part["text"])):
            parts.append({"type": "image"} if piece == MARK else {"type": "text", "text": piece})
    return parts


def _items(cell: Any) -> list[Any]:
    """A CSV file has only text, which may spell a list."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        spelled = parse_literal(cell)
        cell = spelled if isinstance(spelled, list) else cell
    listed = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in listed if not _is_empty(item)]


def _is_empty(item: Any) -> bool:
    if isinstance(item, dict):
        return all(value is None for value in item.values())
    is_blank = isinstance(item, str) and not item.strip()
    return item is None or is_blank or (isinstance(item, float) and math.isnan(item))


def _is_stored(item: Any) -> bool:
    """Whether it is an image as `datasets` stores one."""
    return isinstance(item, dict) and bool(item) and item.keys() <= {"bytes", "path"}


def _is_in(item: Any, items: list[Any]) -> bool:
    return any(item is other for other in items)


def _is_like_images(cell: Any, folder: Path) -> bool:
    for item in _items(cell):
        if isinstance(item, dict) and not _is_stored(item):
            item = _payload(item) or item
        if not isinstance(item, str):
            if _is_stored(item) or not isinstance(item, int | float | dict):
                return True
            continue
        text = item.strip()
        if _FILE_NAME.search(text) or _DATA_URI.match(text) or os.path.isfile(folder / text):
            return True
        if text.lower().startswith(("http://", "https://")) or in_base64(text):
            return True
    return False


def _source(item: Any, row: str, folder: Path) -> tuple[Any, str]:
    """(a path, bytes or a PIL image; its name in messages)"""
    if isinstance(item, dict) and not _is_stored(item):  # as in verl's data
        item = _payload(item) or item
    if _is_stored(item):
        item = item["path"] if item.get("bytes") is None else item["bytes"]
    if (
        isinstance(item, bytes)
        or is_a(item, "pyarrow", "Buffer")
        or is_a(item, "PIL.Image", "Image")
    ):
        return item, f"{row}: its image"
    if not isinstance(item, str | os.PathLike):
        raise UserError(f"{row} has {item!r:.80} as an image. Give a file's path, or a PIL image.")
    name = os.fsdecode(item).strip()
    if _DATA_URI.match(name) or in_base64(name):
        try:
            return base64.b64decode(name.rpartition(",")[2]), f"{row}: its image"
        except (binascii.Error, ValueError):
            raise UserError(f"{row}: its image is not valid base64. Encode it again.") from None
    if _ADDRESS.match(name := name.removeprefix("file://")):
        raise UserError(
            f"{row}: the image {name!r:.200} is an address, and nothing is fetched. Download it, "
            "and give its path."
        )
    path = folder / os.path.expanduser(name)
    if not os.path.exists(path):  # the data may have been written on Windows
        path = folder / os.path.expanduser(name.replace("\\", "/"))
    return path, f"{row}: the image {name!r:.200}"
