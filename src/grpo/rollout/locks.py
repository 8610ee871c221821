"""Locks and semaphores that hold across workers, in place of threading's and asyncio's.

They are locks on the bytes of a file, which the system releases when their holder is killed.
"""

import asyncio
import math
import threading
import time
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any

POLL_SECONDS = 0.005
_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())


def across_processes(lock: Any) -> "_Slots | None":
    """Its replacement, to be made before the fork. None if it is no lock."""
    kind = type(lock)
    if kind in (_LOCK, _RLOCK, asyncio.Lock):
        slots = 1
    elif issubclass(kind, threading.Semaphore | asyncio.Semaphore) and lock._value > 0:
        slots = lock._value
    else:
        return None
    is_async = issubclass(kind, asyncio.Lock | asyncio.Semaphore)
    return (AsyncFileLock if is_async else FileLock)(slots, is_reentrant=kind is _RLOCK)


class _Slots:
    def __init__(self, slots: int, is_reentrant: bool) -> None:
        self._slots, self._is_reentrant = slots, is_reentrant
        self._file, self._mutex = TemporaryFile(), threading.Lock()  # noqa: SIM115
        self._held: list[tuple[int, int]] = []  # by this process: (a slot, its thread)

    def release(self) -> None:
        import fcntl

        with self._mutex:
            if (latest := self._held.pop()) not in self._held:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, latest[0])

    def locked(self) -> bool:
        if is_free := self._take():
            self.release()
        return not is_free

    def _take(self) -> bool:
        import fcntl

        with self._mutex:
            if self._is_reentrant and (0, threading.get_ident()) in self._held:
                self._held.append(self._held[-1])
                return True
            for slot in set(range(self._slots)) - {slot for slot, _ in self._held}:
                with suppress(OSError):
                    fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
                    self._held.append((slot, threading.get_ident()))
                    return True
        return False


class FileLock(_Slots):
    def acquire(self, blocking: bool = True, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (math.inf if timeout is None or timeout < 0 else timeout)
        while not (is_taken := self._take()) and blocking and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return is_taken

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()


class AsyncFileLock(_Slots):
    async def acquire(self) -> bool:
        while not self._take():
            await asyncio.sleep(POLL_SECONDS)
        return True

    __aenter__ = acquire

    async def __aexit__(self, *_: object) -> None:
        self.release()
