"""Where users' tools, environments and agents run: in a process for each episode, or on a thread.

Only a process can be stopped, whatever it is doing. It also gives its episode the main thread,
sys.stdout and the global random generators to itself.
"""

import asyncio
import io
import random
import signal
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import psutil

from grpo.errors import UserError
from grpo.rewards.calling import seed_generators
from grpo.rollout import processes
from grpo.rollout.host import CallError, Host, ProcessHost, Remote
from grpo.rollout.locks import across_processes
from grpo.rollout.shared_state import Changes, SharedState, Snapshot
from grpo.utils import aio
from grpo.utils.display import Display

if TYPE_CHECKING:
    from grpo.rollout.session import Session

GRACE_SECONDS = 1.0  # between an interrupt and a kill
USE_THREADS = "pass --tool-isolation thread"
# Held while rewards run. Episodes that are played ahead must not change variables under them.
shared_variables = threading.RLock()


class Worker(ABC):
    """It runs one call at a time: a function of ours, whose first argument is its `Host`."""

    def __init__(self) -> None:
        self.environment: Any = None
        self.kind: str | None = None  # of that environment
        self.timed_out = False  # so it is not used for another episode
        self.is_lost = False  # with its environment
        self.changes = Changes([], [])  # that its latest call made to shared variables
        self.imported: list[str] = []  # users' modules that only it has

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
    """Shared variables are read and written while no reward is running."""

    def __init__(
        self, shared: SharedState, server: processes.ForkServer, seen: Snapshot, seed: list[int]
    ) -> None:
        """`seen` is the snapshot from before the server's fork. `seed` sets the forks apart."""
        super().__init__()
        self._shared, self._seen, self._is_busy = shared, seen, False
        self.process, self._connection = server.start_worker()
        self._lock, self._seed = threading.Lock(), seed  # a reward may have threads

    async def begin(self, function: Callable[..., Any], *args: Any) -> None:
        if self._seed:
            function, args, self._seed = _seed, (self._seed, function, *args), []
        await aio.on_calling_thread(partial(_between_rewards, self._send, function, args))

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
        return await aio.on_calling_thread(partial(_between_rewards, self._receive))

    async def stop(self) -> None:
        if self.is_lost or not self._is_busy:
            return
        with suppress(psutil.Error):
            self.process.send_signal(signal.SIGINT)
        if await self.wait(GRACE_SECONDS):
            with suppress(CallError, UserError, ChildProcessError):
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
                raise TimeoutError(
                    f"The environment gave no result within --tool-timeout {timeout:g}."
                )
            value, failure = self._receive()
        if failure:
            kind, arguments, attributes = failure
            (error := kind.__new__(kind, *arguments)).args = arguments
            vars(error).update(attributes)
            raise error
        return value

    def _send(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        updates = self._shared.changes(self._seen, now := self._shared.snapshot(), with_base=False)
        message = self._shared.dumps((updates, self._shared.dumps((function, args), by_key=True)))
        self._seen, self._is_busy, self.changes = now, True, Changes([], [])
        with suppress(OSError):  # it has died, which `_receive` will say
            self._connection.send_bytes(message)

    def _receive(self) -> Any:
        try:
            changes, lost, imported, value, error = self._shared.loads(
                self._connection.recv_bytes()
            )
        except (EOFError, OSError):
            self.end()
            raise ChildProcessError("Its process crashed, or was killed.") from None
        self._is_busy, self.changes = False, self._shared.merge(changes)
        self.changes.lost.extend(lost)
        self.imported += imported
        if changes:  # it gets those back, as they are after the merge
            changed = {change.key for change in changes}
            self._seen = {key: node for key, node in self._seen.items() if key not in changed}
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
            if self._host.pending and self._host.pending.cancel():
                await asyncio.to_thread(aio.replace_users_loop_if_stuck)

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
        self._new_worker: Callable[[int], Worker] = lambda index: ThreadWorker()
        server = self._fork(SharedState(list(code), constants), shares_locks) if isolated else None
        self._end = weakref.finalize(self, _end, self._workers, server)

    def __getitem__(self, index: int) -> Worker:
        if index not in self._workers or self._workers[index].is_lost:
            self._workers[index] = self._new_worker(index)
        return self._workers[index]

    async def call(
        self,
        worker: Worker,
        name: str,
        function: Callable[..., Any],
        *args: Any,
        session: "Session | None" = None,
        alone: bool = False,
    ) -> Any:
        """Its result, or a CallError. The clock starts when the call does.

        Calls that change shared variables take turns, so that each sees what the last one left.
        A function's first call shows whether it does.
        """
        async with AsyncExitStack() as turn:
            if alone or self._takes_turns.get(name, self.isolated):
                await turn.enter_async_context(self._turn)
            if not (alone or self._takes_turns.get(name, self.isolated)):
                await turn.aclose()
            try:
                await worker.begin(function, *args)
                return await self.finish(worker, name, await self.wait(worker, session))
            finally:
                self._note_changes(name, worker.changes.made)

    async def wait(
        self, worker: Worker, session: "Session | None", *others: asyncio.Future[Any]
    ) -> bool:
        """As `Worker.wait`. After half the time, the engine goes on without this episode.

        It may need what another episode holds until its end, such as a sandbox from a pool.
        """
        if await worker.wait(self.timeout / 2, *others):
            return True
        with session.paused() if session else nullcontext():
            return await worker.wait(self.timeout / 2, *others)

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
            while worker.imported:
                self.say_once(
                    f"Warning: {name} imports {worker.imported.pop()} as it runs, so each "
                    "episode has its own copy of its variables. To share them, import it first."
                )
            for variable in worker.changes.lost:
                self.say_once(
                    f"Warning: a change to {variable}, around a call of {name}, did not reach all "
                    "episodes and rewards: two changed it at once, or the value cannot be copied. "
                    f"If it must reach them, {USE_THREADS}.",
                    kind=variable,
                )

    async def close_environment(self, worker: Worker) -> None:
        if worker.environment is not None and not worker.is_lost:
            worker.environment = None
            try:
                await self.call(worker, "The environment's close", _close_environment)
            except CallError as error:
                self.say_once(f"Warning: {error.for_user}")

    def retire(self, indices: Iterable[int], only_timed_out: bool = True) -> None:
        """Close their environments, and end them with all that they have started."""

        async def retire(index: int) -> None:
            await (worker := self._workers[index]).stop()
            await self.close_environment(worker)
            if self.isolated and not worker.is_lost:
                with suppress(CallError):
                    await self.call(worker, "An atexit handler", _exit)
            self._workers.pop(index).end()

        started = [index for index in indices if index in self._workers]
        if chosen := [i for i in started if self._workers[i].timed_out or not only_timed_out]:
            aio.run(aio.gather(map(retire, chosen)))

    def close(self) -> None:
        try:
            self.retire(list(self._workers), only_timed_out=False)
        finally:
            self._end()

    def say_once(self, text: str, kind: str = "") -> None:
        if (kind or text) not in self._said:
            self._said.add(kind or text)
            Display().note_from_any_rank(text)

    def _note_changes(self, name: str, variables: list[str]) -> None:
        if variables and not self._takes_turns.get(name):
            self.say_once(
                f"{name} changes {variables[0]}, which episodes share, so its calls take turns. "
                f"To run them side by side, write to a file, or {USE_THREADS}."
            )
        self._takes_turns[name] = bool(variables) or self._takes_turns.get(name, False)

    def _fork(self, shared: SharedState, shares_locks: bool) -> processes.ForkServer:
        workers, timeout = self._workers, self.timeout
        files, own, replacements = processes.open_files(), set(), list[tuple[Any, Any]]()
        start = shared.snapshot()
        for name, value in shared.unshared:
            _require_no_thread(name, value)
            new = (shares_locks and across_processes(value)) or _without_threads(value)
            if new and shared.can_replace(value):
                replacements.append((value, new))
            elif isinstance(value, io.IOBase):
                files.append(value)
            else:
                own.add(name)
        if own:
            self.warnings.append(
                "Each episode runs in a process of its own, with its own copy of "
                f"{', '.join(sorted(own))}. A connection in it is closed. If episodes or rewards "
                f"must share it, {USE_THREADS}."
            )

        def serve(connection: Connection) -> None:
            for old, new in replacements:
                shared.replace_constant(old, new)
            ProcessHost(shared, connection).serve(files)

        def remote(*token: Any) -> Remote:
            owners = [w for w in workers.values() if isinstance(w, ProcessWorker)]
            calls = (partial(w.apply, timeout) for w in owners if w.process.pid == token[0])
            return Remote(token, next(calls, None))

        processes.flush(files)
        shared.find_exported = remote
        server, seed = processes.ForkServer(serve), hash(random.getstate()[1]) % 2**32
        self._new_worker = lambda index: ProcessWorker(shared, server, start, [seed, index])
        return server


def _between_rewards(function: Callable[..., Any], *args: Any) -> Any:
    with shared_variables:
        return function(*args)


def _require_no_thread(name: str, value: Any) -> None:
    is_running = isinstance(value, asyncio.AbstractEventLoop) and value.is_running()
    if is_running or (isinstance(value, threading.Thread) and value.is_alive()):
        raise UserError(
            f"{name} runs on a thread, which an episode's process would not have. Start it in an "
            f"environment's __init__, or {USE_THREADS}."
        )


def _without_threads(value: Any) -> ThreadPoolExecutor | None:
    """A pool that has been used would wait for threads that a fork does not have."""
    return ThreadPoolExecutor(value._max_workers) if type(value) is ThreadPoolExecutor else None


def _seed(host: Host, seed: list[int], function: Callable[..., Any], *args: Any) -> Any:
    seed_generators(seed)
    return function(host, *args)


def _exit(host: Host) -> None:
    host.exit()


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
