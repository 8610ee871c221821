"""What holds for the whole process: its signals, its working directory, its heap and libc."""

import ctypes
import gc
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from typing import Any

from grpo.utils.distributed import World

# Ctrl-C, a scheduler's request, a terminal that closes, and Ctrl-\. Windows lacks the last two.
STOPS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of glibc's mallopt
_SYNC_FILE_RANGE_WRITE = 2
KEPT_BYTES = 2**25  # larger blocks still go back, since they would seldom fit a gap in the heap
STEPS_BETWEEN_TRIMS = 4  # after a trim, the system clears every page again

_replaced: list[tuple[signal.Signals, Any]] = []  # with the handlers that they had


class Interrupts:
    """Turns the STOPS into KeyboardInterrupt, and puts it off from `hold` until `release`.

    So a signal stops a run at once, unless that would leave a step half recorded.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self.holding = False  # while it is, the weights, the logs and the progress may disagree
        self._requested = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A handler of the caller's own, or an order to ignore a signal, stays in force."""
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in STOPS:
                    if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                        restore.enter_context(handled(number, self._handle))
            yield

    def hold(self) -> None:
        self.holding = True

    def release(self) -> None:
        self.holding = False
        self.check()

    def check(self) -> None:
        """Raise an interrupt that was held, or that a reward's bare `except` swallowed."""
        self._world.all_gather(self._raise_if_requested)

    def _raise_if_requested(self) -> None:
        if self._requested:
            raise KeyboardInterrupt

    def _handle(self, number: int, _: object) -> None:
        again, self._requested = self._requested, True
        # Only a person insists. A scheduler and torchrun may each deliver the same signal.
        insisted = again and number == signal.SIGINT and self._world.size == 1
        if insisted or (not again and self._world.may_raise and not self.holding):
            raise KeyboardInterrupt


@contextmanager
def handled(number: signal.Signals, handler: Callable[..., None]) -> Iterator[None]:
    """Install a handler in this process, and not in the children that it forks.

    A reward may fork workers and end them with SIGTERM. With our handlers they would live on.
    """
    _replaced.append((number, signal.signal(number, handler)))
    try:
        yield
    finally:
        signal.signal(*_replaced.pop())


def _block() -> None:
    """During a fork: a signal that reached the child before its old handlers would be lost."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [number for number, _ in _replaced])


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number for number, _ in _replaced])


def _restore() -> None:
    for number, handler in reversed(_replaced):
        signal.signal(number, handler)
    _unblock()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore)


def current_folder() -> str | None:
    """None if it has been deleted."""
    with suppress(FileNotFoundError):
        return os.getcwd()
    return None


@contextmanager
def back_in(folder: str | None) -> Iterator[None]:
    """For work on relative paths that were given before users' code ran, which may chdir."""
    has_moved = folder and current_folder() not in (folder, None) and os.path.isdir(folder)
    with chdir(str(folder)) if has_moved else nullcontext():
        yield


@contextmanager
def never_stranded() -> Iterator[None]:
    """Come back from a folder that users' code entered and deleted. Few libraries work there."""
    before = current_folder()
    try:
        yield
    finally:
        if before and not current_folder():
            os.chdir(before if os.path.isdir(before) else os.path.abspath(os.sep))


def tune_allocator() -> None:
    """Make large tensors cheap on Linux. Call it before torch is imported."""
    # Settings in the environment are left as they are.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages
    chosen = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if (libc := _glibc()) and not chosen and "GLIBC_TUNABLES" not in os.environ:
        # By default, freed tensors go back to the system, which clears them anew in every pass.
        libc.mallopt(_MMAP_THRESHOLD, KEPT_BYTES)
        libc.mallopt(_TRIM_THRESHOLD, -1)


def trim_heap_before(size: int) -> None:
    """Call it before allocating `size` bytes. A large block cannot reuse the heap's free gaps."""
    if size > 8 * KEPT_BYTES:
        trim_heap()


def trim_heap_if_due(step: int) -> None:
    """Return free memory every few steps. Fragmentation would make the heap grow without end."""
    if step % STEPS_BETWEEN_TRIMS == 0:
        trim_heap()


def trim_heap() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def import_large(name: str) -> None:
    """Without collections, which would walk the new objects again and again, and free few."""
    if name in sys.modules:
        return
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        import_module(name)
    finally:
        if not gc.get_freeze_count():  # what the caller has frozen stays so
            gc.freeze()
            gc.unfreeze()  # which puts them in the oldest generation, without a look at them
        if was_enabled:
            gc.enable()


def start_writeback(descriptor: int) -> None:
    """Have Linux begin to write a file to the disk. Any error is still left for `fsync`."""
    if libc := _glibc():
        whole = ctypes.c_int64(0)
        libc.sync_file_range(descriptor, whole, whole, _SYNC_FILE_RANGE_WRITE)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
