"""Files and folders that appear whole or not at all, even if the machine stops."""

import os
import shutil
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from grpo.errors import UserError, WriteError, describe
from grpo.utils.process import start_writeback

PARTIAL = ".partial"
LARGE_BYTES, WRITEBACK_SECONDS = 2**24, 0.05


def write_whole(path: Path, text: str) -> None:
    with writing(path), whole_file(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


@contextmanager
def whole_file(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Yields a draft to write, which replaces `path` once it is on the disk."""
    draft = draft or path.with_name(path.name + PARTIAL)
    try:
        with draft.open("wb") as file:
            yield file
        sync(draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which then replaces `path`, inside a run."""
    # Not `.old` alone, which is what people call their own copies.
    partial, old = (path.with_name(path.name + suffix + PARTIAL) for suffix in ("", ".old"))
    with writing(path):
        try:
            _remove(partial, old)
            partial.mkdir(parents=True)
            with _writing_back(partial):
                yield partial
            _settle(partial)
            if path.exists():
                path.rename(old)
            partial.rename(path)
            sync(path.parent)
            _remove(old)
        finally:
            _remove(partial)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """As `whole_folder`, among the user's own files: `path` must be absent or empty.

    Beside it, only a name that says it is ours is cleared, and only if its writer has died.
    """
    scratch = path.with_name(f"{path.name}.grpo{PARTIAL}")
    with writing(path):
        scratch.mkdir(parents=True, exist_ok=True)
        held = lock(scratch / "lock", f"Another process is writing {path}. Wait for it to end.")
        try:
            with held:
                _remove(partial := scratch / "new")
                partial.mkdir()
                with _writing_back(partial):
                    yield partial
                _settle(partial)
                if path.exists():
                    path.rmdir()  # which fails if it has been filled meanwhile
                partial.rename(path)
                sync(path.parent)
        finally:
            _remove(scratch)


def unused_name(stem: str, taken: str | None = None) -> str:
    """A path to suggest: `stem`, or else stem-2, stem-3 and so on."""
    names = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
    return next(name for name in names if name != taken and not os.path.lexists(name))


def lock(path: Path, refusal: str) -> AbstractContextManager[object]:
    """Take it now, or raise `refusal`. Leaving a `with` block on the result releases it."""
    try:
        return FileLock(path, blocking=False).acquire()
    except Timeout:
        raise UserError(refusal) from None


@contextmanager
def _writing_back(folder: Path) -> Iterator[None]:
    """Within this, large files go to the disk as they grow, so `_settle` has little to wait for."""
    filled, files = threading.Event(), dict[Path, BinaryIO]()

    def follow() -> None:
        with ExitStack() as opened:  # until the end: a network file system may upload at each close
            while not filled.wait(WRITEBACK_SECONDS):
                with suppress(OSError):  # the writer may have renamed its draft
                    for path in set(folder.iterdir()) - files.keys():
                        if path.stat().st_size >= LARGE_BYTES:
                            files[path] = opened.enter_context(path.open("rb"))
                for file in files.values():
                    start_writeback(file.fileno())

    if sys.platform != "linux":  # others lack the call, and Windows cannot rename an open file
        filled.set()
    (thread := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
    finally:
        filled.set()
        thread.join()


def _settle(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with suppress(OSError):  # some file systems have no modes
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
    for each in (*folder.rglob("*"), folder):
        sync(each)


def _remove(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()  # a link is not followed
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Within this, any failure becomes a WriteError that names `path`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # safetensors reports a full disk with a kind of its own
        raise write_error(path, error) from None


def write_error(path: Path, error: Exception) -> WriteError:
    return WriteError(f"Cannot write {path}: {describe(error)}. {WriteError.FIX}")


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
