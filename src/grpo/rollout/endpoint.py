"""A local server that speaks OpenAI's API. Each episode has a secret address of its own."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from aiohttp import web

from grpo.errors import BadRequest
from grpo.records import Chat, Reply
from grpo.rollout import openai_protocol as protocol
from grpo.utils import aio

if TYPE_CHECKING:
    from grpo.rollout.session import Session

HOST = "127.0.0.1"
MAX_BODY_BYTES = 4 * 2**20
MAX_REFUSALS = 16  # in a row, after which the agent is not heard again
BACKLOG = 4096  # every episode connects at once
PARALLEL_SECONDS = 0.1  # the longest gap between calls that an agent makes together


class AgentConnection:
    """One episode's calls of the model."""

    def __init__(self, session: "Session", base_url: str) -> None:
        self.session, self.base_url = session, base_url
        self.called = asyncio.get_running_loop().create_future()  # done while a call is waiting
        self.refusal: BadRequest | None = None  # the latest
        self.refusals = 0  # in a row
        self.let_down = False  # its latest call asked for what is not served, or waited too long
        self.calls: list[tuple[Chat, asyncio.Future[Reply]]] = []

    async def ask(self, chat: Chat) -> Reply:
        self.calls.append((chat, reply := asyncio.Future[Reply]()))
        aio.wake(self.called)
        return await reply

    async def answer(self) -> None:
        """Parallel calls are answered together, in an order that does not depend on timing."""
        session, count, accepted = self.session, 0, []
        while count < min(len(self.calls), session.max_turns + 1):
            count = len(self.calls)
            await asyncio.sleep(PARALLEL_SECONDS)
        calls, self.calls = self.calls, []
        self.called = asyncio.get_running_loop().create_future()
        try:
            for chat, reply in sorted(calls, key=lambda call: repr(call[0])):
                try:
                    accepted += [] if reply.done() else [(chat, reply, session.request(chat))]
                except BadRequest as error:
                    reply.set_exception(error)
            turns = await aio.gather(session.engine.generate(each) for *_, each in accepted)
            for (chat, reply, request), turn in zip(accepted, turns, strict=True):
                if reply.done():  # the client has gone
                    session.withdraw(request)
                else:
                    reply.set_result(session.reply(chat, turn))
        finally:
            for _, reply in calls:
                reply.cancel()


class Endpoint:
    def __init__(self, say_once: Callable[[str, str], None]) -> None:
        """`say_once` takes a message for the user, and its kind."""
        self._say_once, self._connections = say_once, dict[str, AgentConnection]()
        self._runner: asyncio.Task[web.AppRunner] | None = None

    @asynccontextmanager
    async def connection(self, session: "Session") -> AsyncIterator[AgentConnection]:
        self._runner = self._runner or asyncio.create_task(self._listen())
        port, secret = (await asyncio.shield(self._runner)).addresses[0][1], secrets.token_hex(16)
        self._connections[secret] = AgentConnection(session, f"http://{HOST}:{port}/{secret}/v1")
        try:
            yield self._connections[secret]
        finally:
            for _, reply in self._connections.pop(secret).calls:
                reply.cancel()

    async def close(self) -> None:
        if runner := self._runner:
            self._runner = None
            await (await runner).cleanup()

    async def _listen(self) -> web.AppRunner:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{secret}/v1/{path:.*}", self._handle)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(
            application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await runner.setup()
        await web.TCPSite(runner, HOST, 0, backlog=BACKLOG).start()
        return runner

    async def _handle(self, request: web.Request) -> web.Response:
        connection = self._connections.get(request.match_info.get("secret", ""))
        if connection is None:
            return _error(404, "This address is wrong, or its episode has ended.")
        route = request.method, request.match_info["path"].strip("/")
        if route == ("GET", "models"):
            model = {"id": protocol.MODEL_NAME, "object": "model", "created": 1, "owned_by": "grpo"}
            return web.json_response({"object": "list", "data": [model]})
        try:
            connection.let_down = True  # until its request turns out to be one that is served
            if route == ("POST", "chat/completions"):
                return await self._complete(connection, protocol.read_body(await request.read()))
            status, refusal = 404, BadRequest("Only chat/completions and models are served.")
        except web.HTTPRequestEntityTooLarge:
            text = f"The body is over {MAX_BODY_BYTES >> 20} MiB."
            status, refusal = 413, BadRequest(text, of_messages=True)
        except BadRequest as error:
            status, refusal = 400, error
        connection.let_down &= not refusal.of_messages
        connection.refusal, connection.refusals = refusal, connection.refusals + 1
        if not refusal.code:  # the agent may catch it, and give the model a low reward
            self._say_once(f"Warning: a call of the agent was refused. {refusal}", "refusal")
        return _error(status, str(refusal), refusal.code)

    async def _complete(self, connection: AgentConnection, body: protocol.Body) -> web.Response:
        chat = protocol.chat_of(body, connection.session.prompt.options)
        for key in ("temperature", "seed"):
            if key in (body.model_extra or {}):
                self._say_once(f"The agent asks for a {key}. The run's --{key} applies.", key)
        connection.let_down = False
        if (
            connection.refusal and connection.refusals >= MAX_REFUSALS
        ):  # at once, so that its clock runs
            raise BadRequest(str(connection.refusal), connection.refusal.code)
        try:
            whole = protocol.completion(await connection.ask(chat))
        except asyncio.CancelledError:
            if connection in self._connections.values():  # so it is the client that has gone
                connection.refusal = BadRequest("The client gave up waiting.")
                connection.let_down, connection.refusals = True, connection.refusals + 1
                text = "Warning: the agent gave up waiting for a reply. Raise its client's timeout."
                self._say_once(text, "gave up")
            raise
        connection.refusals = 0
        if not body.stream:
            return web.json_response(whole)
        stream = protocol.events(whole, bool(body.stream_options.get("include_usage")))
        return web.Response(text="".join(stream), content_type="text/event-stream")


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    return web.json_response(protocol.error(message, code), status=status)
