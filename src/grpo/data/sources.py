"""Read rows from a file, a folder, the Hub or a Python object."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from grpo.config.settings import is_generated
from grpo.data.gym import gym_records
from grpo.data.json_text import json_records
from grpo.data.rows import Record, make_row, require_size
from grpo.data.spreadsheets import csv_records, is_workbook, workbook_records
from grpo.data.tables import (
    HUB_NAME,
    HUB_PREFIX,
    folder_records,
    hub_parts,
    hub_records,
    object_records,
    parquet_records,
)
from grpo.errors import UserError
from grpo.records import Row

# Not any bracket, since a CSV's title may be "[Draft] Tickets".
_OPENS_JSON = re.compile(r"(\s*(//|#).*\n)*+\s*(\{|\[\s*[{\[\]\"])")
_CODE_FENCE = re.compile(r"(\s*)```\w* *(\n.*\n)```\s*", re.DOTALL)
# (open, compress), by a file's first bytes
_CODECS: dict[bytes, tuple[Any, Any]] = {
    rb"\x1f\x8b": (gzip.open, gzip.compress),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": (bz2.open, bz2.compress),
    rb"\xfd7zXZ\0": (lzma.open, partial(lzma.compress, preset=0)),
}
_END_MARKER = b"\0end\0"
_UNPACK = "Unpack it, and name the file inside"
_SAVE = "Save the rows as .xlsx or as CSV UTF-8"
_EXPORT = "Save the rows as JSONL, CSV or Parquet"
_UNREADABLE = {
    rb"PK\x03\x04.{26}mimetype.{0,64}opendocument": f"an OpenDocument file, such as .ods. {_SAVE}",
    rb"PK\x03\x04.*xl/workbook\.bin": f"a binary workbook (.xlsb). {_SAVE}",
    rb"PK\x03\x04.*Index/Document\.iwa": f"a file of Apple's Numbers or Pages. {_SAVE}",
    rb"PK\x03\x04.*word/document\.xml": f"a Word document. {_EXPORT}",
    rb"PK\x03\x04|PK\x05\x06": f"a zip archive. {_UNPACK}",
    rb"\xd0\xcf\x11\xe0": f"an old Office file, such as .xls, or one with a password. {_SAVE}",
    rb"\x28\xb5\x2f\xfd": f"compressed with Zstandard. {_UNPACK}",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4. {_UNPACK}",
    rb"\x5d\0\0": f"compressed with LZMA. {_UNPACK}",
    b"|".join(_CODECS): f"compressed twice. {_UNPACK}",
    rb"7z\xbc\xaf": f"a 7z archive. {_UNPACK}",
    rb"Rar!\x1a": f"a RAR archive. {_UNPACK}",
    rb".{257}ustar(\0|  \0)": f"a tar archive. {_UNPACK}",
    rb"ARROW1\0|\xff\xff\xff\xff": f"an Arrow or Feather file. {_EXPORT}",
    rb"SQLite format 3\0": f"an SQLite database. {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle. {_EXPORT}",
    rb"%PDF-": f"a PDF document. {_EXPORT}",
    rb"\{\\rtf": "rich text (RTF). Save it as plain text",
    rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)": f"HTML or XML. {_EXPORT}",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
}


def read_rows(
    source: Any, prompt_column: str, needs_prompt: bool = True, evaluates: bool = False
) -> list[Row]:
    """`source` is a file, a saved data set, hf:NAME, a list of dicts, a Dataset or a DataFrame.

    Or it generates rows, and then others if it `evaluates`.
    """
    records: Iterable[Record]
    if not isinstance(source, str | os.PathLike):
        name, records = "The data", object_records(source)
    elif is_generated(name := os.fsdecode(source)):
        records = gym_records(name, evaluates)
    elif _is_hub(name):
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
    if is_generated(name):
        return name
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
    if (inner := _decompress(content, name)) is not None:
        content, suffix = inner, Path(path.stem).suffix.lower() or suffix
    if content.startswith(b"PAR1"):
        return parquet_records(content, name)
    if is_workbook(content):
        return workbook_records(content, name, prompt_column)
    for start, kind in _UNREADABLE.items():
        if re.match(start, content, re.DOTALL):
            raise UserError(f"{name} is {kind}.")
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
            return _read_within_limit(file, str(path))
    except FileNotFoundError:
        like_file = path.suffix[1:].isalpha() or path.parent.is_dir()
        like_hub = HUB_NAME.fullmatch(str(path).split(":")[0]) and not like_file
        hint = f" For a data set on the Hugging Face Hub, write hf:{path}" if like_hub else ""
        if re.match("reasoning.?gym", str(path), re.IGNORECASE):
            hint = " For generated rows, write reasoning-gym:TASK"
        raise UserError(f"The data file {path} does not exist. Check the path.{hint}") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _read_within_limit(file: io.BufferedIOBase, name: str) -> bytes:
    """In chunks, since the size of a pipe or of a compressed file is known only at its end."""
    content = bytearray()
    while chunk := file.read(2**20):
        content += chunk
        require_size(len(content), name)
    return bytes(content)


def _decompress(content: bytes, name: str) -> bytes | None:
    """The content of a gzip, bzip2 or xz file. None for any other."""
    for start, (open_compressed, compress) in _CODECS.items():
        if re.match(start, content):
            # bz2 and lzma stop without an error at a damaged stream that is not the file's first,
            # and so do fsspec and xopen. An appended stream shows whether they reached the end.
            file = open_compressed(io.BytesIO(content + compress(_END_MARKER)))
            with suppress(OSError, EOFError, zlib.error, lzma.LZMAError):
                if (inner := _read_within_limit(file, f"{name}, unpacked,")).endswith(_END_MARKER):
                    return inner.removesuffix(_END_MARKER)
            raise UserError(f"{name} is damaged or truncated. Copy or compress it again.")
    return None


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
