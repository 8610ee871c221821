"""Files and folders that appear whole or not at all, even if the machine stops."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grpo.errors import UserError, WriteError, describe

PARTIAL = ".partial"


def write_whole(path: Path, text: str) -> None:
    with writing(path):
        replace_file(path, text, path.with_name(path.name + PARTIAL))


def replace_file(path: Path, text: str, draft: Path) -> None:
    """Write the file `draft`, and rename it to `path` once it is on the disk."""
    try:
        draft.write_bytes(text.encode("utf-8", "backslashreplace"))
        sync(draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which then takes the place of `path`."""
    partial, old = (path.with_name(path.name + suffix) for suffix in (PARTIAL, ".old"))
    with writing(path):
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):
                with suppress(OSError):  # some file systems have no modes
                    file.chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask
            for each in (*partial.rglob("*"), partial):
                sync(each)
            if path.exists():
                shutil.rmtree(old, ignore_errors=True)
                path.rename(old)
            partial.rename(path)
            sync(path.parent)
            shutil.rmtree(old, ignore_errors=True)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Within this, any failure becomes a WriteError that names `path`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # safetensors reports a full disk with a kind of its own
        raise WriteError(
            f"Cannot write {path}: {describe(error)}. "
            "Check the free space and the permissions, and then continue with --resume."
        ) from None


def crc32(path: Path, length: int | None = None) -> int:
    """Of the file, or of its first `length` bytes."""
    checksum, left = 0, path.stat().st_size if length is None else length
    with path.open("rb") as file:
        while block := file.read(min(left, 1 << 20)):
            checksum, left = zlib.crc32(block, checksum), left - len(block)
    return checksum


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
