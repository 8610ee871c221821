"""Unpacking compressed files, and naming the kinds of file that hold no rows that we can read."""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any

from grpo.data import rows
from grpo.errors import UserError

# By their first bytes.
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b": lambda: zlib.decompressobj(wbits=31),  # gzip
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\0": lzma.LZMADecompressor,
}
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
    b"|".join(_DECOMPRESSORS): f"compressed twice. {_UNPACK}",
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


def unpacked(content: bytes, name: str) -> bytes | None:
    """What gzip, bzip2 or xz has packed, or None if it is none of them."""
    new = next((new for start, new in _DECOMPRESSORS.items() if re.match(start, content)), None)
    if new is None:
        return None
    damaged = f"{name} is a compressed file that is damaged or cut short. Copy or pack it again."
    # Not bz2.open or lzma.open, which drop a damaged part of a joined file in silence.
    file, decompressor, result, chunk = io.BytesIO(content), new(), bytearray(), b""
    while chunk := chunk or file.read(2**16):
        if decompressor.eof:
            if not (chunk := chunk.lstrip(b"\0")):  # zeros may pad a part
                continue
            decompressor = new()
        try:
            result += decompressor.decompress(chunk, rows.MAX_BYTES + 1 - len(result))
        except (OSError, zlib.error, lzma.LZMAError):
            raise UserError(damaged) from None
        rows.require_size(len(result), f"{name}, unpacked,")
        chunk = decompressor.unused_data
    if not decompressor.eof:
        raise UserError(damaged)
    return bytes(result)


def require_readable(content: bytes, name: str) -> None:
    for start, kind in _UNREADABLE.items():
        if re.match(start, content, re.DOTALL):
            raise UserError(f"{name} is {kind}.")
