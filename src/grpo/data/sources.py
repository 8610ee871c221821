"""From whatever the user named or passed to its reader."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from grpo.data.csv_text import csv_records
from grpo.data.json_text import json_records
from grpo.data.packed import require_readable, unpacked
from grpo.data.rows import Record, make_row, require_size
from grpo.data.tables import (
    HUB_NAME,
    HUB_PREFIX,
    folder_records,
    hub_parts,
    hub_records,
    object_records,
    parquet_records,
)
from grpo.data.workbook import is_workbook, workbook_records
from grpo.errors import UserError
from grpo.records import Row

# Not any bracket, since a CSV's title may be "[Draft] Tickets".
_OPENS_JSON = re.compile(r"(\s*(//|#).*\n)*+\s*(\{|\[\s*[{\[\]\"])")
_CODE_FENCE = re.compile(r"(\s*)```\w* *(\n.*\n)```\s*", re.DOTALL)


def read_rows(source: Any, prompt_column: str, needs_prompt: bool = True) -> list[Row]:
    """`source` is a file, a saved data set, hf:NAME, a list of dicts, a Dataset or a DataFrame."""
    records: Iterable[Record]
    if not isinstance(source, str | os.PathLike):
        name, records = "The data", object_records(source)
    elif _is_hub(name := os.fsdecode(source)):
        records = hub_records(name)
    elif os.path.isdir(name):
        records = folder_records(Path(name))
    else:
        records = _file_records(Path(name), prompt_column)
    found = [make_row(where, record, prompt_column, needs_prompt) for where, record in records]
    if not found:
        raise UserError(f"{name} has no rows. Add some, each with a {prompt_column!r} column.")
    return found


def absolute_source(name: str) -> str:
    """The same source, named so that it is found from any folder."""
    if not _is_hub(name):
        return str(Path(name).absolute())
    path = hub_parts(name)[0]
    if not os.path.isdir(path):
        return name
    return f"{HUB_PREFIX}{Path(path).absolute()}{name.removeprefix(HUB_PREFIX + path)}"


def _is_hub(name: str) -> bool:
    return name.startswith(HUB_PREFIX) and not os.path.exists(name)


def _file_records(path: Path, prompt_column: str) -> Iterable[Record]:
    """The content decides before the suffix does, since a pipe has none and files get misnamed."""
    content, name, suffix = _read(path), str(path), path.suffix.lower()
    if (inner := unpacked(content, name)) is not None:
        content, suffix = inner, Path(path.stem).suffix.lower() or suffix
    if content.startswith(b"PAR1"):
        return parquet_records(content, name)
    if is_workbook(content):
        return workbook_records(content, name, prompt_column)
    require_readable(content, name)
    text = _decode(content, name)
    if fenced := _CODE_FENCE.fullmatch(text):  # copied from a chat or a README
        text = fenced[1] + fenced[2]
    if suffix in (".json", ".jsonl", ".ndjson") or _OPENS_JSON.match(text):
        return json_records(text, name)
    return csv_records(text, name, prompt_column)


def _read(path: Path) -> bytes:
    try:
        require_size(path.stat().st_size, str(path))
        with path.open("rb") as file:
            content = bytearray()
            while chunk := file.read(2**20):
                content += chunk
                require_size(len(content), str(path))  # a pipe has no size until it ends
    except FileNotFoundError:
        like_file = path.suffix[1:].isalpha() or path.parent.is_dir()
        like_hub = HUB_NAME.fullmatch(str(path).split(":")[0]) and not like_file
        hint = f" For a data set on the Hugging Face Hub, write hf:{path}" if like_hub else ""
        raise UserError(f"The data file {path} does not exist. Check the path.{hint}") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return bytes(content)


def _decode(content: bytes, name: str) -> str:
    fix = 'Save it in UTF-8; a spreadsheet calls that "CSV UTF-8".'
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise UserError(f"{name}, line {line} is not UTF-8 text. {fix}") from None
    if "\0" in text:
        line = len(content[: content.index(b"\0") + 1].splitlines())
        raise UserError(
            f"{name}, line {line} has a zero byte, as UTF-16 text and some exports do. "
            f"Remove such bytes. {fix}"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
