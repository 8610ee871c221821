"""Offer the tools of MCP servers. The clients run on the trainer's event loop.

An episode gets its own process or session of a server, so that it cannot find what another left
there. Until it calls a tool that is not marked read-only, it uses one that all episodes share.
"""

import asyncio
import logging
import math
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import IO, Any, TypeVar

import anyio
import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import Tool

from grpo.errors import UserError, describe
from grpo.records import Content
from grpo.rewards.errors import is_outage
from grpo.rollout.environments import RemoteTools
from grpo.rollout.host import CallError
from grpo.rollout.mcp_config import McpServer
from grpo.rollout.mcp_results import function_schema, read_result
from grpo.utils import aio

T = TypeVar("T")
START_SECONDS = 120.0  # npx and uvx may first download the server
CLOSE_SECONDS = 10.0
RECONNECT_SECONDS = (1, 2, 4, 8)  # between tries at a url, whose server may be restarting


class _Connection:
    """One task opens and closes the client, as anyio requires. Others make the calls."""

    def __init__(self, server: McpServer, starting: asyncio.Semaphore, timeout: float) -> None:
        self.server, self._timeout, self._cause = server, timeout, ""
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._closing, self._scope = asyncio.Event(), anyio.CancelScope()
        self.task = asyncio.create_task(self._hold(starting))

    @property
    def is_closed(self) -> bool:
        return self._closing.is_set() or self.task.done()

    async def open(self) -> Client:
        either: list[asyncio.Future[Any]] = [self._client, self.task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._client.done():
            raise self._outage("did not start" if self.server.command else "cannot be reached")
        return self._client.result()

    async def request(self, call: Callable[[Client], Awaitable[T]], is_probe: bool = False) -> T:
        """Its result, a TimeoutError, or a CallError. Any error of a probe is an outage."""
        request = asyncio.ensure_future(aio.outcome(call(await self.open())))
        try:
            await asyncio.wait(
                [request, self.task], timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            is_late = request.cancel()
        if is_late and not self.is_closed:
            raise TimeoutError
        result, error = (None, ConnectionError()) if is_late else request.result()
        if error is None:
            return result  # type: ignore[return-value]
        if self.is_closed or is_probe or is_outage(error) or _is_closed_stream(error):
            await self.close()
            raise self._outage("stopped")
        if call is not _all_tools:  # no code tells a server's own error from a lost connection
            await self.require_answering()
        text = self.server.without_settings(str(error) or describe(error))
        raise CallError(f"The MCP server {self.server.name} answered: {text}", text)

    async def require_answering(self) -> None:
        try:
            await self.request(lambda client: client.list_tools(cache_mode="bypass"), is_probe=True)
        except TimeoutError:
            await self.close()
            raise self._outage("stopped answering") from None

    async def close(self) -> None:
        """If the caller is cancelled, the closing goes on."""
        if not self._client.done():
            self._scope.cancel()
        self._closing.set()
        await asyncio.wait([self.task])

    async def _hold(self, starting: asyncio.Semaphore) -> None:
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            try:
                with self._scope:
                    async with AsyncExitStack() as stack:
                        async with starting:
                            self._scope.deadline = anyio.current_time() + START_SECONDS
                            client = Client(await _transport(self.server, log, stack))
                            await stack.enter_async_context(client)
                        self._scope.deadline = math.inf
                        self._client.set_result(client)
                        await self._closing.wait()
                        self._scope.deadline = anyio.current_time() + CLOSE_SECONDS
                if not self._client.done():
                    self._cause = f" No answer came within {START_SECONDS:g} seconds."
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                self._cause = f" {describe(error).splitlines()[0].rstrip('.')}."
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2**16))
            if lines := self.server.without_settings(log.read()).strip().splitlines():
                printable = "".join(filter(str.isprintable, " ".join(lines[-3:])[-500:]))
                self._cause += f" Its last output: {printable}."

    def _outage(self, what: str) -> CallError:
        text = self.server.without_settings(self._cause)
        return CallError(f"The MCP server {self.server.name} {what}.{text}", "", is_outage=True)


class McpTools:
    def __init__(self, servers: Sequence[McpServer], timeout: float) -> None:
        """It starts each server, and lists its tools."""
        # The library would log tracebacks for what we report, such as a line that is not JSON.
        logging.getLogger("mcp").addHandler(logging.NullHandler())
        self._timeout, self._open = timeout, set[_Connection]()
        self._starting = asyncio.Semaphore(max(2, os.cpu_count() or 1))
        self._shared: dict[str, _Connection] = {}
        try:
            listed = aio.run(aio.gather(map(self._list, servers)))
        except BaseException:
            self.close()
            raise
        pairs = [(s, tool) for s, tools in zip(servers, listed, strict=True) for tool in tools]
        names = [tool.name for _, tool in pairs]
        named = [
            (f"{server.name}_" * (names.count(tool.name) > 1) + tool.name, server, tool)
            for server, tool in pairs
        ]
        self._tools = {name: (server, tool) for name, server, tool in named}
        self.schemas = [
            function_schema(name, t.description, t.input_schema) for name, _, t in named
        ]
        writing = {s.name: (s, tool) for s, tool in pairs[::-1] if not _is_shareable(s, tool)}
        self.warnings = [_sharing_warning(*pair) for pair in writing.values()]

    @asynccontextmanager
    async def episode(self) -> AsyncIterator[RemoteTools]:
        own: dict[str, _Connection] = {}  # by server
        try:
            yield {name: partial(self._call, own, *pair) for name, pair in self._tools.items()}
        finally:
            await asyncio.gather(*(c.close() for c in own.values() if not c.server.shared))

    def close(self) -> None:
        async def close() -> None:
            await aio.gather(connection.close() for connection in list(self._open))

        aio.run(close())

    async def _call(
        self, own: dict[str, _Connection], server: McpServer, tool: Tool, arguments: dict[str, Any]
    ) -> Content:
        def call(client: Client) -> Awaitable[Any]:
            return client.call_tool(tool.name, arguments)

        result = None
        if server.name not in own and not server.shared and _is_shareable(server, tool):
            # If it hangs or dies, another episode may be the cause. This call is safe to repeat.
            try:
                result = await (shared := self._shared_connection(server)).request(call)
            except TimeoutError:
                await shared.close()
            except CallError as error:
                if not error.is_outage:
                    raise
        if result is None:
            if server.name not in own:
                own[server.name] = await self._connect_episode(server)
            try:
                result = await own[server.name].request(call)
            except TimeoutError:
                if server.shared or server.url:  # others use it too, and may have blocked it
                    await own[server.name].require_answering()
                late = TimeoutError(f"It gave no result within {self._timeout:g} seconds.")
                raise CallError.of(tool.name, late) from None
        return read_result(tool.name, result.model_dump(), server.without_secrets)

    async def _connect_episode(self, server: McpServer) -> _Connection:
        async def connect() -> _Connection:
            if server.shared:
                await (connection := self._shared_connection(server)).require_answering()
            else:
                await (connection := self._connect(server)).open()
            return connection

        for seconds in RECONNECT_SECONDS if server.url else (0,):
            try:
                return await connect()
            except CallError:
                await asyncio.sleep(seconds)
        return await connect()

    def _shared_connection(self, server: McpServer) -> _Connection:
        if server.name not in self._shared or self._shared[server.name].is_closed:
            self._shared[server.name] = self._connect(server)
        return self._shared[server.name]

    def _connect(self, server: McpServer) -> _Connection:
        self._open.add(connection := _Connection(server, self._starting, self._timeout))
        connection.task.add_done_callback(lambda _: self._open.discard(connection))
        return connection

    async def _list(self, server: McpServer) -> list[Tool]:
        try:
            listed = await (connection := self._shared_connection(server)).request(_all_tools)
        except CallError as error:
            raise UserError(f"{error.for_user.rstrip('.')}. Mend it in the --mcp file.") from None
        except TimeoutError:
            raise UserError(
                f"The MCP server {server.name} did not list its tools within --tool-timeout "
                f"{self._timeout:g}. Raise that."
            ) from None
        names = [tool.name for tool in listed]
        if unknown := [name for name in server.disabled_tools if name not in names]:
            raise UserError(  # the tool that was meant would be offered
                f"The MCP server {server.name} has no tool {unknown[0]!r} to disable. In "
                f'"disabledTools", name only some of {", ".join(names):.1000}.'
            )
        if not (tools := [tool for tool in listed if tool.name not in server.disabled_tools]):
            raise UserError(f"The MCP server {server.name} offers no tool. Remove it from --mcp.")
        if not any(_is_shareable(server, tool) for tool in tools):
            await connection.close()
        return tools


async def _all_tools(client: Client) -> list[Tool]:
    tools = list((page := await client.list_tools()).tools)
    while page.next_cursor:
        tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
    return tools


async def _transport(server: McpServer, log: IO[str], stack: AsyncExitStack) -> Any:
    if server.transport == "stdio":
        command = StdioServerParameters(
            command=server.command, args=server.args, env=server.env, cwd=server.cwd
        )
        return stdio_client(command, log)  # type: ignore[arg-type]
    if server.transport == "sse":
        return sse_client(server.url, server.headers, timeout=30, sse_read_timeout=1e9)
    http = httpx2.AsyncClient(
        headers=server.headers,
        timeout=httpx2.Timeout(None, connect=30),
        event_hooks={"response": [_require_available]},
    )
    return streamable_http_client(server.url, http_client=await stack.enter_async_context(http))


async def _require_available(response: httpx2.Response) -> None:
    """The library would pass on a gateway's 503 as if the tool had failed."""
    try:
        response.raise_for_status()
    except httpx2.HTTPStatusError as error:
        if response.request.method == "POST" and is_outage(error):
            raise ConnectionError(f"HTTP {response.status_code} {response.reason_phrase}") from None


def _is_closed_stream(error: BaseException) -> bool:
    return type(error).__name__ == "ConnectionClosedError"  # which mcp has from 2.4


def _is_shareable(server: McpServer, tool: Tool) -> bool:
    return server.shared or bool(tool.annotations and tool.annotations.read_only_hint)


def _sharing_warning(server: McpServer, tool: Tool) -> str:
    own, rest = ("session", "outside a session") if server.url else ("process", "in files")
    return (
        f"The MCP server {server.name} does not mark {tool.name} as read-only, so an episode that "
        f"calls it gets a {own} of its own. What the server keeps {rest} still reaches other "
        'episodes. If no call changes what another returns, add "shared": true, which is faster.'
    )
