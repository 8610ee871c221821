"""The inside of a worker: where users' code is called, and where an environment lives."""

import asyncio
import atexit
import builtins
import copy
import gc
import inspect
import operator
import os
import signal
import sys
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from grpo.errors import UserError, describe
from grpo.rewards.errors import describe_error, is_outage
from grpo.rollout.processes import flush, open_files
from grpo.rollout.shared_state import SharedState
from grpo.utils import aio


class CallError(Exception):
    """Users' code raised or timed out. Their own exception may not survive pickling."""

    def __init__(self, for_user: str, for_model: str, is_outage: bool = False) -> None:
        super().__init__(for_user, for_model, is_outage)
        self.for_user, self.for_model, self.is_outage = for_user, for_model, is_outage

    @classmethod
    def of(cls, name: str, error: BaseException) -> "CallError":
        return cls(describe_error(name, error), str(error) or describe(error), is_outage(error))


class Host:
    """As it stands, it is for a thread of the trainer's process."""

    environment: Any = None
    game: Any = None  # that environment as a `Game`, if it is one
    pending: Future[Any] | None = None  # the latest async call

    def invoke(self, name: str, function: Callable[[], Any]) -> Any:
        """Call users' code, plain or async, once."""
        try:
            value, error = function(), None
            if inspect.isawaitable(value):
                value, error = self.wait_for(aio.outcome(value))
        except BaseException as raised:
            error = raised
        if error:
            raise CallError.of(name, error) from None
        return value

    def wait_for(self, coroutine: Any) -> Any:
        self.pending = aio.start_users(coroutine)
        return self.pending.result()

    def export(self, value: Any) -> Any:
        """So that the trainer gets the object itself, or a `Remote` for it, and not a copy."""
        return value

    def copy_of(self, value: Any) -> Any:
        """For the trainer. None if there can be none."""
        return copy.deepcopy(value)

    def forget_exports(self) -> None:
        """All but the environment."""

    def exit(self) -> None:
        """The worker is about to end."""

    def close_environment(self) -> None:
        environment, self.environment, self.game = self.environment, None, None
        if close := getattr(environment, "close", None):
            self.invoke(f"{type(environment).__name__}.close", close)


class ProcessHost(Host):
    """Users' code has the main thread, and an event loop, to itself."""

    def __init__(self, shared: SharedState, connection: Connection) -> None:
        self._shared, self._connection, self._loop = shared, connection, asyncio.new_event_loop()
        self._exported: dict[int, Any] = {}
        self._is_invoking = False
        shared.find_exported = self._find

    def serve(self, files: list[Any]) -> None:
        """`files` are those that the trainer had open."""
        signal.signal(signal.SIGINT, self._interrupt)
        shared, before, modules = self._shared, self._shared.snapshot(), set(sys.modules)
        try:
            while True:
                updates, call = shared.loads(self._next_message())
                lost = shared.merge(updates).lost
                if updates:
                    before = shared.snapshot()
                function, args = shared.loads(call)
                try:
                    value, error = function(self, *args), None
                except (CallError, UserError) as raised:
                    value, error = None, raised
                changes = shared.changes(before, before := shared.snapshot(), with_base=True)
                imported = self._users_modules(sys.modules.keys() - modules)
                modules.update(sys.modules)
                flush(files)
                self._connection.send_bytes(shared.dumps((changes, lost, imported, value, error)))
        finally:
            with suppress(CallError):
                self.close_environment()
            self.exit()

    def exit(self) -> None:
        """What Python would do at its end, and a fork does not."""
        with suppress(CallError):
            self.invoke("An atexit handler", atexit._run_exitfuncs)
        flush(open_files())

    def invoke(self, name: str, function: Callable[[], Any]) -> Any:
        def interruptible() -> Any:
            asyncio.set_event_loop(self._loop)  # a call of asyncio.run unsets it
            self._is_invoking = True
            return function()

        try:
            return super().invoke(name, interruptible)
        finally:
            self._is_invoking = False

    def wait_for(self, coroutine: Any) -> Any:
        task = self._open_loop().create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():
                self._loop.run_until_complete(asyncio.wait([task]))

    def export(self, value: Any) -> Any:
        kind = type(value) if self._shared.try_dumps(type(value)) else object
        self._exported[id(value)] = value
        self._shared.exported[id(value)] = token = os.getpid(), id(value), kind
        return Remote(token, None)

    def copy_of(self, value: Any) -> Any:
        return value if self._shared.try_dumps(value) else None

    def forget_exports(self) -> None:
        for key in self._exported.keys() - {id(self.environment)}:
            del self._exported[key], self._shared.exported[key]

    def close_environment(self) -> None:
        try:
            super().close_environment()
        finally:
            self.forget_exports()
            gc.collect()  # for one that cleans up in __del__

    def apply(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
        """For `Remote`: (the result, the error). A result that cannot be copied stays here."""
        try:
            value, error = function(*args, **kwargs), None
            if is_awaited := inspect.isawaitable(value):
                value, error = self.wait_for(aio.outcome(value))
        except Exception as raised:
            error = raised
        if error:
            parts = type(error), error.args, vars(error)  # its __init__ may take other arguments
            return None, parts if self._shared.try_dumps(parts) else (
                RuntimeError,
                [describe(error)],
                {},
            )
        if inspect.isroutine(value) or not self._shared.try_dumps(value):
            value = self.export(value)
        return _Awaited(value) if is_awaited else value, None

    def _users_modules(self, names: set[str]) -> list[str]:
        modules = {name: getattr(sys.modules[name], "__dict__", {}) for name in names}
        is_users = self._shared.search.is_users
        return [
            name for name, module in modules.items() if module.get("__file__") and is_users(module)
        ]

    def _find(self, pid: int, key: int, kind: type) -> Any:
        if pid == os.getpid() and key in self._exported:
            return self._exported[key]
        return Remote((pid, key, kind), None)

    def _next_message(self) -> bytes:
        """The loop runs meanwhile, for an environment's background tasks."""
        loop, descriptor = self._open_loop(), self._connection.fileno()
        ready = loop.create_future()
        loop.add_reader(descriptor, aio.wake, ready)
        loop.run_until_complete(ready)
        loop.remove_reader(descriptor)
        return self._connection.recv_bytes()

    def _open_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop.is_closed():  # by users' code
            self._loop = asyncio.new_event_loop()
        return self._loop

    def _interrupt(self, *_: object) -> None:
        if self._is_invoking:
            self._is_invoking = False
            raise KeyboardInterrupt


class Remote:
    """An object in a worker, such as an environment. Its attributes come as copies, if they can."""

    __slots__ = ("_remote_apply", "_remote_token")
    _remote_token: tuple[Any, ...]
    __getattr__: Any

    def __init__(self, token: tuple[Any, ...], apply: Callable[..., Any] | None) -> None:
        object.__setattr__(self, "_remote_token", token)
        object.__setattr__(self, "_remote_apply", apply or _out_of_reach)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # for isinstance
        return self._remote_token[2]

    @staticmethod
    def token_of(remote: "Remote") -> tuple[Any, ...]:
        """For `SharedState`, which pickles this in its place."""
        return remote._remote_token

    def __exit__(self, kind: Any, error: Any, _: Any) -> Any:
        return self.__getattr__("__exit__")(kind, error, None)

    def __enter__(self) -> Any:
        return self.__getattr__("__enter__")()

    def __deepcopy__(self, _: Any) -> "Remote":
        return self

    def __eq__(self, other: Any) -> bool:
        return type(other) is Remote and self._remote_token == other._remote_token

    def __hash__(self) -> int:
        return hash(self._remote_token)


def _forward(name: str, function: Callable[..., Any]) -> None:
    setattr(
        Remote, f"__{name}__", lambda *args, **kwargs: args[0]._remote_apply(function, args, kwargs)
    )


for _name in ("getattr", "setattr", "bool", "str", "repr", "len", "iter", "next"):
    _forward(_name, getattr(builtins, _name))
for _name in ("call", "getitem", "setitem", "contains"):
    _forward(_name, getattr(operator, _name))


def _out_of_reach(*_: object) -> None:
    raise RuntimeError(
        "This object belongs to another episode's process, or to one that has ended. To share "
        "it, pass --tool-isolation thread."
    )


class _Awaited:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __await__(self) -> Generator[Any, None, Any]:
        yield from ()
        return self._value
