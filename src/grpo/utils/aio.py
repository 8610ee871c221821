"""Run coroutines from ordinary code, also in a notebook, whose own event loop is running.

Our loop has a thread of its own. The calling thread stays free for torch's work, and is the one
that Ctrl-C reaches. Users' async rewards get a second loop, which they may block. Their clients
bind to it, and outlive a run.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Any, TypeVar

T = TypeVar("T")
STUCK_SECONDS = 2.0

# By (process, whether it is the users'): a forked child cannot share its parent's.
_loops: dict[tuple[int, bool], asyncio.AbstractEventLoop] = {}
_starting = Lock()
_jobs: ContextVar[SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]] = ContextVar("jobs")


def run(coroutine: Coroutine[Any, Any, T], is_users: bool = False) -> T:
    """Its result. Meanwhile this thread does what the coroutine passes to `on_calling_thread`."""
    jobs, caller = SimpleQueue[Any](), None
    with suppress(RuntimeError):
        caller = asyncio.current_task()
    cancellations = caller and caller.cancelling()

    async def main() -> T:
        _jobs.set(jobs)
        return await coroutine

    result = asyncio.run_coroutine_threadsafe(main(), _loop(is_users))
    result.add_done_callback(lambda _: jobs.put(None))
    try:
        while not result.done():
            with suppress(Empty):
                if job := jobs.get(timeout=0.1):
                    settle(*job)
            if caller and caller.cancelling() != cancellations:  # Ctrl-C, under asyncio.run
                raise KeyboardInterrupt
        return result.result()
    finally:
        if result.cancel() and is_users:
            replace_users_loop_if_stuck()


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """It goes on while this thread does other work."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop(is_users=False))


def start_users(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop(is_users=True))


def replace_users_loop_if_stuck() -> None:
    """After a call was given up. It may be blocking, and would then hold up every later one."""
    try:
        start_users(asyncio.sleep(0)).result(STUCK_SECONDS)
    except TimeoutError:
        _loops.pop((os.getpid(), True), None)


async def on_calling_thread(work: Callable[[], T]) -> T:
    """For long work, which would block the loop. Outside `run`, another thread does it."""
    if (jobs := _jobs.get(None)) is None:
        return await asyncio.to_thread(work)
    jobs.put((work, future := Future[T]()))
    return await asyncio.wrap_future(future)


def settle(work: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results. The first error cancels the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


async def outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """(its result, its error), for users' code. A SystemExit would otherwise end the loop."""
    try:
        return await awaitable, None
    except BaseException as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return None, error


def _loop(is_users: bool) -> asyncio.AbstractEventLoop:
    def keep_running(loop: asyncio.AbstractEventLoop) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a task, which has failed with it
                loop.run_forever()

    with _starting:
        if (key := (os.getpid(), is_users)) not in _loops:
            _loops[key] = asyncio.new_event_loop()
            Thread(target=keep_running, args=(_loops[key],), daemon=True).start()
        return _loops[key]
