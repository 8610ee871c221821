"""Wait for users' async functions from ordinary code, also inside a notebook's event loop."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import Awaitable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_background: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("loop", default=None)


def wait(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    """Run them concurrently. Each gives its result, or the exception that it raised."""
    if awaitables and _background.get():
        return start(_gather(awaitables)).result()
    return _waiter(os.getpid()).wait(awaitables) if awaitables else []


def in_background() -> AbstractContextManager[None]:
    """Within this, the loop runs on a thread of its own, and `start` hands it work."""
    return _waiter(os.getpid()).in_background()


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    loop = _background.get()
    assert loop is not None
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


class _Waiter:
    """The one loop of a process. Users' semaphores and clients bind to it, and outlive a run."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._turn = threading.RLock()  # runs in several threads take turns

    def wait(self, awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
        try:
            caller = asyncio.get_running_loop()
        except RuntimeError:
            caller = None
        with self._turn:
            task = self._free_loop().create_task(_gather(awaitables))
            if caller is None:
                _run(task)
            else:
                _run_in_thread(task, asyncio.current_task(caller))
        return task.result()

    @contextmanager
    def in_background(self) -> Iterator[None]:
        with self._turn:
            token = _background.set(loop := self._free_loop())
            thread = threading.Thread(target=loop.run_forever, daemon=True)
            thread.start()
            try:
                yield
            finally:
                _background.reset(token)
                loop.call_soon_threadsafe(loop.stop)
                thread.join(1)

    def _free_loop(self) -> asyncio.AbstractEventLoop:
        # An interrupted call may be stuck in it, and users' code may have closed it.
        if self._loop is None or self._loop.is_running() or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, _close, self._loop)
        return self._loop


@functools.cache
def _waiter(process: int) -> _Waiter:
    """A forked child cannot share its parent's loop."""
    return _Waiter()


async def _gather(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*map(_without_exit, awaitables), return_exceptions=True)


async def _without_exit(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # asyncio lets it through
        return error


def _run(task: asyncio.Task[Any]) -> None:
    loop = task.get_loop()
    try:
        loop.run_until_complete(asyncio.wait([task]))
    finally:
        if task.cancel():  # Ctrl-C: give the functions a moment to clean up
            loop.run_until_complete(asyncio.wait([task], timeout=1))


def _run_in_thread(task: asyncio.Task[Any], caller: asyncio.Task[Any] | None) -> None:
    """A thread can run only one loop at a time."""
    thread = threading.Thread(target=_run, args=(task,), daemon=True)
    cancellations = caller and caller.cancelling()
    try:
        thread.start()
        while thread.is_alive():
            thread.join(0.1)
            if caller and caller.cancelling() != cancellations:  # Ctrl-C, under asyncio.run
                raise KeyboardInterrupt
    except BaseException:
        task.get_loop().call_soon_threadsafe(task.cancel)
        if thread.is_alive():
            thread.join(1)  # so that the next call finds the loop free
        raise


def _close(loop: asyncio.AbstractEventLoop) -> None:
    if not loop.is_running():
        loop.close()
