"""A local server that speaks OpenAI's API. Each episode has its own address and model name."""

import asyncio
import hmac
import json
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from aiohttp import web

from grpo.errors import NO_GRAMMAR, BadRequest
from grpo.records import Chat, Reply
from grpo.rollout import openai_protocol as protocol
from grpo.rollout import openai_responses as responses
from grpo.utils import aio

if TYPE_CHECKING:
    from grpo.rollout.session import Session

HOST = "127.0.0.1"
ROUTES = "POST chat/completions", "POST responses"
MAX_BODY_BYTES = 64 * 2**20  # each request repeats all of an episode's images, in base64
MAX_REFUSALS = 16  # in a row, after which the agent is not heard again
BACKLOG = 4096  # every episode connects at once
PARALLEL_SECONDS = 0.1  # the longest gap between calls that an agent makes together
EXPIRED = (
    "This address is wrong, or its episode has ended. Build the client in each episode from its "
    "base_url, or give every call the episode's model."
)


class AgentConnection:
    """One episode's calls of the model."""

    def __init__(self, session: "Session", base_url: str) -> None:
        self.session, self.base_url = session, base_url
        # Clients' caches are keyed by it, and some outlast a run. So it cannot come from the seed.
        self.model = f"policy-{secrets.token_hex(8)}"
        self.stored = responses.Stored()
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
        self._key = secrets.token_bytes(16)
        self.has_replied = False
        self.limits = {EXPIRED}  # the refusals that a call to another episode's address may get

    @asynccontextmanager
    async def connection(self, session: "Session") -> AsyncIterator[AgentConnection]:
        self._runner = self._runner or asyncio.create_task(self._listen())
        port = (await asyncio.shield(self._runner)).addresses[0][1]
        secret = self._signed(secrets.token_hex(8))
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

    def _signed(self, nonce: str) -> str:
        """So that an ended episode's address is known without a list of them all."""
        return nonce + hmac.digest(self._key, nonce.encode(errors="replace"), "sha256").hex()[:32]

    async def _handle(self, request: web.Request) -> web.Response:
        secret = request.match_info.get("secret", "")
        if not (secret.isascii() and hmac.compare_digest(secret, self._signed(secret[:16]))):
            return _error(404, EXPIRED)
        route, status = f"{request.method} {request.match_info['path'].strip('/')}", 400
        connection = self._connections.get(secret)
        if connection and route == "GET models":
            model = {"id": connection.model, "object": "model", "created": 1, "owned_by": "grpo"}
            return web.json_response({"object": "list", "data": [model]})
        if connection and route not in ROUTES:
            connection.let_down = True
        try:
            if route not in ROUTES:
                status = 404
                raise BadRequest(f"{route:.80} is not served. Use chat/completions or responses.")
            fields = _fields(await request.read())
            # The name comes first: a client that is kept or shared has another episode's address.
            named = (c for c in self._connections.values() if c.model == fields.get("model"))
            if connection := next(named, self._connections.get(secret)):
                connection.let_down = True  # until its request turns out to be one that is served
                return await self._respond(connection, fields, route.endswith("responses"))
        except web.HTTPRequestEntityTooLarge:
            text = f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send fewer or smaller images."
            status, refusal = 413, BadRequest(text, of_messages=True)
        except BadRequest as error:
            refusal = error
        if connection is None:
            return _error(404, EXPIRED)
        connection.let_down &= not refusal.of_messages
        connection.let_down |= refusal.code == NO_GRAMMAR
        connection.refusal, connection.refusals = refusal, connection.refusals + 1
        if refusal.code == "max_turns":
            self.limits.add(str(refusal))
        if refusal.code in (None, NO_GRAMMAR):  # the agent may catch it, and give a low reward
            self._say_once(f"Warning: a call of the agent was refused. {refusal}", "refusal")
        return _error(status, str(refusal), refusal.code)

    async def _respond(
        self, connection: AgentConnection, fields: dict[str, Any], is_responses: bool
    ) -> web.Response:
        asked = responses.translated(fields, connection.stored) if is_responses else fields
        body = protocol.read_body(asked)
        whole = await self._complete(connection, body)
        if is_responses:
            whole = responses.response(whole, fields, asked, connection.stored)
        if not body.stream:
            return web.json_response(whole)
        with_usage = bool(body.stream_options.get("include_usage"))
        stream = responses.events(whole) if is_responses else protocol.events(whole, with_usage)
        return web.Response(text="".join(stream), content_type="text/event-stream")

    async def _complete(self, connection: AgentConnection, body: protocol.Body) -> dict[str, Any]:
        chat = protocol.chat_of(body, connection.session.prompt.options)
        for key in ("temperature", "seed"):
            if key in (body.model_extra or {}):
                self._say_once(f"The agent asks for a {key}. The run's --{key} applies.", key)
        connection.let_down = False
        # At once, so that its clock runs.
        if connection.refusal and connection.refusals >= MAX_REFUSALS:
            raise BadRequest(str(connection.refusal), connection.refusal.code)
        try:
            reply = await connection.ask(chat)
        except asyncio.CancelledError:
            if connection in self._connections.values():  # so it is the client that has gone
                connection.refusal = BadRequest("The client gave up waiting.")
                connection.let_down, connection.refusals = True, connection.refusals + 1
                text = "Warning: the agent gave up waiting for a reply. Raise its client's timeout."
                self._say_once(text, "gave up")
            raise
        connection.refusals, self.has_replied = 0, True
        wanted, decode = body.logprobs or body.top_logprobs, connection.session.decode
        logprobs = protocol.logprobs(reply.turn, decode) if wanted else None
        return protocol.completion(reply, connection.model, logprobs)


def _fields(raw: bytes) -> dict[str, Any]:
    with suppress(ValueError, AttributeError, RecursionError):
        return {key: value for key, value in json.loads(raw).items() if value is not None}
    raise BadRequest("The body is not a JSON object.")


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    return web.json_response(protocol.error(message, code), status=status)
