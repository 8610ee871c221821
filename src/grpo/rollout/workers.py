"""Threads for users' code, which may block, raise anything, or never return."""

import asyncio
import contextvars
import ctypes
import inspect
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
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return cls(error=error)

    @property
    def needs_main_thread(self) -> bool:
        """Many tools catch their own errors, and return the text."""
        value = self.error or self.value
        if isinstance(value, dict):
            value = value.get("error")
        elif isinstance(value, str) and "error" not in value[:40].lower():
            return False
        text = str(value)[:200] if isinstance(value, str | Exception) else ""
        return any(sign in text for sign in _MAIN_THREAD_SIGNS)


def captures_output(work: Callable[[], Any]) -> bool:
    """Whether it replaces sys.stdout, as tools that run a model's Python do."""
    code = getattr(inspect.unwrap(getattr(work, "func", work)), "__code__", None)
    names = set(code.co_names) if code else set()
    return "redirect_stdout" in names or {"sys", "stdout"} <= names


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
