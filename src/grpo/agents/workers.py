"""Threads for users' code, which may block, raise anything, or never return."""

import contextvars
import ctypes
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

# What Python says of code that was written for the main thread, where TRL runs tools.
_MAIN_THREAD_SIGNS = (
    "signal only works in main thread",
    "SQLite objects created in a thread",
    "There is no current event loop in thread",
)


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None

    @classmethod
    def of(cls, work: Callable[[], Any]) -> "Outcome":
        try:
            return cls(work())
        except (Exception, SystemExit) as error:
            return cls(error=error)

    @property
    def needs_main_thread(self) -> bool:
        """Many tools catch their own errors, and return the text."""
        values = list(self.value.values()) if isinstance(self.value, dict) else [self.value]
        texts = [str(v)[:500] for v in (self.error, *values) if isinstance(v, str | Exception)]
        return any(sign in text for text in texts for sign in _MAIN_THREAD_SIGNS)


class Worker:
    """One thread, so that what an environment opens is always used where it was opened."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None
        self.spoiled = False  # some work was given up, and may still be running

    def submit(self, work: Callable[[], Any]) -> Future[Outcome]:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            # A daemon, since a call that hangs must not keep the process alive.
            self._thread = threading.Thread(target=_serve, args=(self._jobs,), daemon=True)
            self._thread.start()
            self._stop = weakref.finalize(self, self._jobs.put, None)
        future: Future[Outcome] = Future()
        self._jobs.put(partial(contextvars.copy_context().run, settle, future, work))
        return future

    def abandon(self) -> None:
        """Raise SystemExit in the thread, once it next runs Python. Later work gets a new one."""
        if self._jobs is not None:
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
            self._stop()
        self._jobs, self.spoiled = None, True


def settle(future: Future[Outcome], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        future.set_result(Outcome.of(work))


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    try:
        while job := jobs.get():
            job()
            del job  # it may hold the worker's owner
    except SystemExit:  # it was abandoned just as its work ended
        pass
