"""Where users' tools, environments and agents run: in a process for each episode, or on a thread.

Only a process can be stopped, whatever it is doing. It also gives its episode the main thread,
sys.stdout and the global random generators to itself.
"""

import asyncio
import signal
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import psutil

from grpo.errors import UserError
from grpo.rollout import processes
from grpo.rollout.host import CallError, Host, ProcessHost, Remote
from grpo.rollout.locks import across_processes
from grpo.rollout.shared_state import Changes, SharedState
from grpo.utils import aio
from grpo.utils.display import Display

GRACE_SECONDS = 1.0  # between an interrupt and a kill
USE_THREADS = "pass --tool-isolation thread"


class Worker(ABC):
    """It runs one call at a time: a function of ours, whose first argument is its `Host`."""

    def __init__(self) -> None:
        self.environment: Any = None
        self.kind: str | None = None  # of that environment
        self.timed_out = False  # so it is not used for another episode
        self.is_lost = False  # with its environment
        self.changes = Changes([], [])  # that its latest call made to shared variables

    @abstractmethod
    async def begin(self, function: Callable[..., Any], *args: Any) -> None: ...

    @abstractmethod
    async def wait(self, timeout: float, *others: asyncio.Future[Any]) -> bool:
        """Until the call or one of the others is done, or else the result is False."""

    @property
    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    async def result(self) -> Any: ...

    @abstractmethod
    async def stop(self) -> None:
        """Give up any call that is running."""

    @abstractmethod
    def end(self) -> None: ...


class ProcessWorker(Worker):
    """Shared variables are read and written on the trainer's thread, where rewards use them."""

    def __init__(self, shared: SharedState, server: processes.ForkServer, seen: Any) -> None:
        """`seen` is the snapshot from before the server's fork."""
        super().__init__()
        self._shared, self._seen, self._is_busy = shared, seen, False
        self.process, self._connection = server.start_worker()
        self._lock = threading.Lock()  # a reward may have threads

    async def begin(self, function: Callable[..., Any], *args: Any) -> None:
        await aio.on_calling_thread(partial(self._send, function, args))

    async def wait(self, timeout: float, *others: asyncio.Future[Any]) -> bool:
        """Time that it spends waiting for a core is ours, and does not count."""
        loop, descriptor = asyncio.get_running_loop(), self._connection.fileno()
        ready, left = loop.create_future(), timeout
        began, queued = time.monotonic(), processes.queued_seconds(self.process, False)
        loop.add_reader(descriptor, aio.wake, ready)
        try:
            while left > 0 and not await _any_within([ready, *others], max(left, 0.05)):
                now = processes.queued_seconds(self.process, True)
                excused = max((now[key] - queued.get(key, 0) for key in now), default=0)
                left = timeout - (time.monotonic() - began - excused)
        finally:
            loop.remove_reader(descriptor)
        return left > 0 or self.is_done

    @property
    def is_done(self) -> bool:
        return self._connection.poll()

    async def result(self) -> Any:
        return await aio.on_calling_thread(self._receive)

    async def stop(self) -> None:
        if self.is_lost or not self._is_busy:
            return
        with suppress(psutil.Error):
            self.process.send_signal(signal.SIGINT)
        if await self.wait(GRACE_SECONDS):
            with suppress(CallError, UserError):
                await self.result()
        if self._is_busy or self.environment is None:
            self.end()

    def end(self) -> None:
        if not self.is_lost:
            self.is_lost = True
            processes.kill(self.process)
            self._connection.close()

    def apply(self, timeout: float, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a `Remote`, between episodes."""
        with self._lock:
            if self.is_lost or self._is_busy:
                raise RuntimeError("The environment is closed, or is playing another episode.")
            self._send(ProcessHost.apply, (function, args, kwargs))
            if not self._connection.poll(timeout):
                self.end()
                raise TimeoutError(f"The environment gave no result within {timeout:g} seconds.")
            value, error = self._receive()
        if error:
            raise error
        return value

    def _send(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        seen, now = self._seen, self._shared.snapshot()
        updates = {key: data for key, data in now.items() if data and data != seen.get(key)}
        message = self._shared.dumps((updates, function, args))
        self._seen, self._is_busy = now, True
        with suppress(OSError):  # it has died, which `_receive` will say
            self._connection.send_bytes(message)

    def _receive(self) -> Any:
        try:
            before, after, value, error = self._shared.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self.end()
            raise ChildProcessError("Its process crashed, or was killed.") from None
        self._is_busy, self.changes = False, self._shared.merge(before, after)
        self._seen = {key: data for key, data in self._seen.items() if key not in after}
        if error:
            raise error
        return value


class ThreadWorker(Worker):
    """One thread, so that what an environment opens is used where it was opened."""

    def __init__(self) -> None:
        super().__init__()
        self._host, self._future = Host(), Future[Any]()
        self._future.set_result(None)
        self._start()

    async def begin(self, function: Callable[..., Any], *args: Any) -> None:
        self._future = Future()
        self._jobs.put((partial(function, self._host, *args), self._future))

    async def wait(self, timeout: float, *others: asyncio.Future[Any]) -> bool:
        ready = asyncio.wrap_future(self._future)
        ready.add_done_callback(asyncio.Future.exception)  # which `result` raises
        return await _any_within([ready, *others], timeout)

    @property
    def is_done(self) -> bool:
        return self._future.done()

    async def result(self) -> Any:
        return self._future.result()

    async def stop(self) -> None:
        """A thread cannot be stopped. It is left to itself, and later calls get a new one."""
        if not self.is_done:
            self.end()
            self._start()

    def end(self) -> None:
        self._jobs.put(None)

    def _start(self) -> None:
        def serve(jobs: SimpleQueue[Any]) -> None:
            while job := jobs.get():
                aio.settle(*job)

        self._jobs: SimpleQueue[Any] = SimpleQueue()
        # A daemon, since a call that hangs must not keep the process alive.
        threading.Thread(target=serve, args=(self._jobs,), daemon=True).start()


class Workers:
    """One for each episode that is played at a time. The next episodes use them again."""

    def __init__(
        self,
        code: Iterable[Any],
        constants: Iterable[Any],
        timeout: float,
        isolated: bool,
        shares_locks: bool = True,
    ) -> None:
        """Workers are passed `code` and `constants` without a copy, since a fork has them."""
        self.timeout, self.isolated, self.warnings = timeout, isolated, list[str]()
        self._workers: dict[int, Worker] = {}
        self._takes_turns: dict[str, bool] = {}  # by function, once it has been called
        self._turn, self._said = asyncio.Lock(), set[str]()
        self._new_worker: Callable[[], Worker] = ThreadWorker
        server = self._fork(SharedState(list(code), constants), shares_locks) if isolated else None
        self._end = weakref.finalize(self, _end, self._workers, server)

    def __getitem__(self, index: int) -> Worker:
        if index not in self._workers or self._workers[index].is_lost:
            self._workers[index] = self._new_worker()
        return self._workers[index]

    async def call(
        self,
        worker: Worker,
        name: str,
        function: Callable[..., Any],
        *args: Any,
        alone: bool = False,
    ) -> Any:
        """Its result, or a CallError. The clock starts when the call does.

        Calls that overwrite shared variables take turns, so that each sees what the last one left.
        A function's first call shows whether it does.
        """
        async with AsyncExitStack() as turn:
            if alone or self._takes_turns.get(name, self.isolated):
                await turn.enter_async_context(self._turn)
            if not (alone or self._takes_turns.get(name, self.isolated)):
                await turn.aclose()
            try:
                await worker.begin(function, *args)
                return await self.finish(worker, name, await worker.wait(self.timeout))
            finally:
                self._note_overwrites(name, worker.changes.overwritten)

    async def finish(self, worker: Worker, name: str, in_time: bool, late: str = "") -> Any:
        """The result of the call that the worker has begun. `late` says how it was too slow."""
        try:
            if in_time:
                return await worker.result()
            worker.timed_out = True
            await worker.stop()
            raise TimeoutError(late or f"It gave no result within {self.timeout:g} seconds.")
        except (TimeoutError, ChildProcessError) as error:
            raise CallError.of(name, error) from None
        finally:
            for variable in worker.changes.lost:
                self.say_once(
                    f"Warning: {name} changed {variable}, and the other episodes and the rewards "
                    "do not see all of that: another episode changed it at the same time, or the "
                    f"value cannot be pickled. If they must, {USE_THREADS}."
                )

    async def close_environment(self, worker: Worker) -> None:
        if worker.environment is not None and not worker.is_lost:
            worker.environment = None
            try:
                await self.call(worker, "The environment's close", _close_environment)
            except CallError as error:
                self.say_once(f"Warning: {error.for_user}")

    def retire(self, only_timed_out: bool = True) -> None:
        """Close their environments, and end them with all that they have started."""

        async def retire(index: int) -> None:
            await self._workers[index].stop()
            await self.close_environment(self._workers[index])
            self._workers.pop(index).end()

        if chosen := [i for i, w in self._workers.items() if w.timed_out or not only_timed_out]:
            aio.run(aio.gather(map(retire, chosen)))

    def close(self) -> None:
        try:
            self.retire(only_timed_out=False)
        finally:
            self._end()

    def say_once(self, text: str, kind: str = "") -> None:
        if (kind or text) not in self._said:
            self._said.add(kind or text)
            Display().note(text)

    def _note_overwrites(self, name: str, variables: list[str]) -> None:
        if variables and not self._takes_turns.get(name):
            self.say_once(
                f"{name} changes {variables[0]}, which episodes share, so its calls take turns. "
                f"To run them side by side, {USE_THREADS}."
            )
        self._takes_turns[name] = bool(variables) or self._takes_turns.get(name, False)

    def _fork(self, shared: SharedState, shares_locks: bool) -> processes.ForkServer:
        workers, timeout = self._workers, self.timeout
        replace_locks = shared.replacements(across_processes if shares_locks else lambda _: None)
        if own := set(shared.unshared.values()) - {""}:
            self.warnings.append(
                f"Each episode runs in a process of its own, with its own copy of "
                f"{', '.join(sorted(own))}. A connection in it is closed. If episodes or rewards "
                f"must share it, {USE_THREADS}."
            )

        def serve(connection: Connection) -> None:
            replace_locks()
            ProcessHost(shared, connection).serve()

        def remote(*token: Any) -> Remote:
            owners = [w for w in workers.values() if isinstance(w, ProcessWorker)]
            calls = (partial(w.apply, timeout) for w in owners if w.process.pid == token[0])
            return Remote(token, next(calls, None))

        start, shared.find_exported = shared.snapshot(), remote
        self._new_worker = partial(
            ProcessWorker, shared, server := processes.ForkServer(serve), start
        )
        return server


def _close_environment(host: Host) -> None:
    host.close_environment()


def _end(workers: dict[int, Worker], server: processes.ForkServer | None) -> None:
    while workers:
        workers.popitem()[1].end()
    if server:
        server.close()


async def _any_within(futures: list[asyncio.Future[Any]], timeout: float) -> bool:
    done, _ = await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)
