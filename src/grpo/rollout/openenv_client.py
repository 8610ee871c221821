"""An environment on an OpenEnv server. Each episode has a session, which is one WebSocket.

OpenEnv's own client is not used: its package pins a version of mcp that --mcp cannot run on.
"""

import asyncio
import json
import math
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import aiohttp

from grpo.errors import UserError, describe
from grpo.records import Content, Messages, Row
from grpo.rollout.environments import (
    EnvironmentSpec,
    Instance,
    as_content,
    opening,
    step_reward,
    task_seed,
)
from grpo.rollout.harness import digest
from grpo.rollout.host import CallError
from grpo.rollout.mcp_results import function_schema, read_result
from grpo.rollout.workers import Workers
from grpo.utils import aio

if TYPE_CHECKING:
    from grpo.rollout.session import Session

NAME = "The OpenEnv server"
RECONNECT_SECONDS = (1, 2, 4, 8)  # between tries, since the server may be restarting
FULL_SECONDS = 1800.0  # to wait while others hold all its sessions, as another rank may
POLL_SECONDS = 0.2
CLOSE_SECONDS = 5.0
MAX_MESSAGE_BYTES = 100 * 2**20

_SCALARS = ("string", "integer", "number", "boolean")
_DOWN = (aiohttp.ClientError, OSError, TimeoutError)


class _Full(Exception):
    """The server has as many sessions as it allows."""


class _Refused(CallError):
    """The server answered with an error, and the session goes on."""


class _Socket:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, timeout: float) -> None:
        self._socket, self._timeout = socket, timeout
        self._replies = asyncio.Queue[str | None]()
        self._reader = asyncio.create_task(self._read())

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        message = {"type": kind} | ({} if data is None else {"data": data})
        async with asyncio.timeout(self._timeout):
            with suppress(aiohttp.ClientError, ConnectionError):  # it may have said why it closed
                await self._socket.send_str(json.dumps(message, default=str))
            if (text := await self._replies.get()) is None:
                self._replies.put_nowait(None)
                raise _outage("closed the session.")
        try:
            return self._answer_in(text, kind)
        except (ValueError, LookupError, TypeError):
            raise _outage(f"broke its protocol, in answer to a {kind}: {text!r:.200}") from None

    def _answer_in(self, text: str, kind: str) -> dict[str, Any]:
        answer = dict((reply := json.loads(text))["data"])
        if reply["type"] != "error":
            return answer | ({} if kind == "state" else {"observation": {**answer["observation"]}})
        if answer["code"] == "CAPACITY_REACHED":
            raise _Full
        if answer["code"] in ("FACTORY_ERROR", "SESSION_ERROR"):
            raise _outage(f"failed: {answer['message']}")
        causes = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in answer.get("errors", ())]
        cause = "; ".join(causes) or answer["message"]
        raise _Refused(f"{NAME} refused a {kind}: {cause}", cause)

    async def close(self) -> None:
        """The server closes the socket once it has freed the session for another episode."""
        try:
            with suppress(*_DOWN):
                await self._socket.send_str('{"type": "close"}')
                await asyncio.wait([self._reader], timeout=CLOSE_SECONDS)
        finally:
            self._reader.cancel()

    async def _read(self) -> None:
        """Also while the model samples, since the server drops a client that answers no ping."""
        try:
            async for message in self._socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    self._replies.put_nowait(message.data)
        finally:
            self._replies.put_nowait(None)


class OpenEnv:
    def __init__(self, address: str, workers: Workers) -> None:
        """It reads the schema of the server's actions."""
        url = re.sub(r"^ws", "http", address if "://" in address else f"http://{address}")
        if not re.match(r"https?://(\[[\w:.]+\]|[^/\[\]@]+)(:\d+)?(/[^?#]*)?$", url):
            raise UserError("Write --environment as openenv:URL, such as openenv:http://HOST:8000.")
        self._url, self._workers = url.rstrip("/").removesuffix("/ws"), workers
        self._waiting, self._held, self._freed = asyncio.Lock(), 0, asyncio.Event()
        self._full_since = math.inf
        self.field: tuple[str, dict[str, Any]] | None = None  # an action's only one, if it is plain
        self.is_mcp = False  # its actions are calls of tools that it lists
        try:
            self.specs: dict[str | None, EnvironmentSpec] = {None: aio.run(self._inspect())}
        except (*_DOWN, CallError, ValueError, LookupError, TypeError) as error:
            cause = error.for_user if isinstance(error, CallError) else describe(error)
            raise UserError(
                f"No OpenEnv server answers at {self._url} ({cause:.300}). Start it, or correct "
                "--environment."
            ) from None

    def kind_of(self, row: Row) -> None:
        return None

    @asynccontextmanager
    async def instance(self, session: "Session") -> AsyncIterator[Instance]:
        row = session.prompt.row
        task = {"prompt": row.prompt} | row.columns | {"seed": task_seed(session)}
        async with AsyncExitStack() as stack:
            yield _OpenEnvInstance(session, self, *await self._open(stack, "reset", task, session))

    async def too_slow(self) -> CallError:
        """A step may be slow through the model's action, unless the whole server is."""
        try:
            await self._get("health")
        except _DOWN:
            return _outage("stopped answering.")
        return CallError(f"{NAME} gave no result within --tool-timeout.", "")

    async def _inspect(self) -> EnvironmentSpec:
        action = (await self._get("schema"))["action"]
        fields = {k: x for k, x in action.get("properties", {}).items() if k != "metadata"}
        self.is_mcp = action.get("title") in ("Action", "CallToolAction", "ListToolsAction")
        if self.is_mcp:
            async with AsyncExitStack() as stack:
                _, listed = await self._open(stack, "step", {"type": "list_tools"})
            described = listed["observation"]["tools"]
            tools = [
                function_schema(t["name"], t["description"], t["input_schema"]) for t in described
            ]
        elif len(fields) == 1 and next(iter(fields.values())).get("type") in _SCALARS:
            self.field, tools = next(iter(fields.items())), []
        else:
            about = action.get("description") or "Take an action."
            kept = {key: action[key] for key in ("required", "$defs") if key in action}
            tools = [function_schema("step", about, {"properties": fields} | kept)]
        return EnvironmentSpec("OpenEnv", digest([action, tools]), tools, True, not self.is_mcp)

    async def _open(
        self,
        stack: AsyncExitStack,
        kind: str,
        data: dict[str, Any],
        session: "Session | None" = None,
    ) -> tuple[_Socket, dict[str, Any]]:
        """A session, and the answer to its first message. `stack` closes it."""
        with suppress(_Full):
            if not self._waiting.locked():
                return await self._connect(stack, kind, data)
        self._workers.say_once(
            f"{NAME} has no free session, so episodes wait their turn. To play more at once, raise "
            "its max_concurrent_envs."
        )
        # The engine must go on with the episodes that hold the sessions.
        with session.paused() if session else nullcontext():
            async with self._waiting:
                while True:
                    self._freed.clear()
                    with suppress(_Full):
                        return await self._connect(stack, kind, data)
                    now = time.monotonic()
                    self._full_since = math.inf if self._held else min(self._full_since, now)
                    if now - self._full_since > FULL_SECONDS:
                        raise _outage(f"has had no free session for {FULL_SECONDS:g} seconds.")
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._freed.wait(), POLL_SECONDS)

    async def _connect(
        self, stack: AsyncExitStack, kind: str, data: dict[str, Any]
    ) -> tuple[_Socket, dict[str, Any]]:
        async with AsyncExitStack() as attempt:
            http = await attempt.enter_async_context(self._http())
            for seconds in (*RECONNECT_SECONDS, None):
                try:
                    raw = await http.ws_connect(f"{self._url}/ws", max_msg_size=MAX_MESSAGE_BYTES)
                    break
                except _DOWN as error:
                    if seconds is None:
                        raise _outage(f"cannot be reached: {describe(error)}") from None
                    await asyncio.sleep(seconds)
            attempt.push_async_callback((socket := _Socket(raw, self._workers.timeout)).close)
            try:
                answer = await socket.ask(kind, data)
            except TimeoutError:
                raise await self.too_slow() from None
            self._held, self._full_since = self._held + 1, math.inf
            stack.callback(self._release)
            await stack.enter_async_context(attempt.pop_all())
        return socket, answer

    def _release(self) -> None:
        self._held -= 1
        self._freed.set()

    async def _get(self, route: str) -> Any:
        async with self._http() as http, http.get(f"{self._url}/{route}") as response:
            response.raise_for_status()
            return await response.json()

    def _http(self) -> aiohttp.ClientSession:
        is_local = urlsplit(self._url).hostname in ("localhost", "127.0.0.1", "::1")
        timeout = aiohttp.ClientTimeout(total=max(self._workers.timeout, CLOSE_SECONDS))
        return aiohttp.ClientSession(timeout=timeout, trust_env=not is_local)


class _OpenEnvInstance(Instance):
    def __init__(
        self, session: "Session", server: OpenEnv, socket: _Socket, first: dict[str, Any]
    ) -> None:
        super().__init__(session)
        self._server, self._socket, self._refusal = server, socket, ""
        # What a reward gets in `environments`, once the session is closed.
        self._record = SimpleNamespace(observations=[first["observation"]], reward=0.0, state=None)
        session.environment, self.is_game = self._record, not server.is_mcp
        for name in (tool["function"]["name"] for tool in server.specs[None].tools):
            self.tools[name] = partial(self._call_tool, name) if server.is_mcp else self._act

    async def reset(self) -> Messages:
        text = _text(self._record.observations[0])
        if self._server.field:
            name, schema = self._server.field
            if schema["type"] != "string" or "enum" in schema:
                shown = json.dumps({k: x for k, x in schema.items() if k != "title"})
                text = f"{text}\n\nReply with only the value of {name}: {shown}".lstrip()
        return opening(self.row, text or None, "\n\n")

    async def step(self, action: str) -> Content:
        try:
            if not self._server.field:
                self._refusal = "A reply called no tool."
                return "Call the tool step to act."
            return await self._act({self._server.field[0]: action})  # the server casts it
        except _Refused as error:
            return str({"error": error.for_model})

    async def score(self) -> None:
        with suppress(_Refused):
            self._record.state = await self._ask("state")
        self.give_sum(self._record.reward, self._refusal)

    async def _act(self, action: dict[str, Any]) -> Content:
        return _text(await self._step(action))

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> Content:
        seen = await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        if error := seen.get("error"):
            raise CallError(error["message"], error["message"])
        result: Any = seen.get("result")
        is_mcp = isinstance(result, dict) and isinstance(result.get("content"), list)
        return read_result(name, result) if is_mcp else as_content(name, result)

    async def _step(self, action: dict[str, Any]) -> dict[str, Any]:
        if self.is_over:
            raise CallError("The episode is over.", "The episode is over.")
        try:
            answer = await self._ask("step", action)
        except _Refused as error:
            self._refusal = error.for_user if self.is_game else ""
            raise
        self._record.reward += step_reward(NAME, answer.get("reward"), self.row)
        observation: dict[str, Any] = answer["observation"]
        self._record.observations.append(observation)
        self.is_over, self.moves = bool(answer.get("done")), self.moves + 1
        return observation

    async def _ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            return await self._socket.ask(kind, data)
        except TimeoutError:  # its answer may still come, and would be taken for the next one's
            error, self.is_over = await self._server.too_slow(), True
            self.session.fail(error.for_user, at_fault=not error.is_outage and kind == "step")
            raise error from None


def _text(observation: dict[str, Any]) -> str:
    """Its metadata is for the trainer, and may hold the answer."""
    fields = {key: value for key, value in observation.items() if key != "metadata"}
    if len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
        return str(as_content(NAME, only))
    return str(as_content(NAME, json.dumps(fields, ensure_ascii=False))) if fields else ""


def _outage(what: str) -> CallError:
    return CallError(f"{NAME} {what}", "", is_outage=True)
