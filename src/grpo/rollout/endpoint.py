"""A local server that speaks OpenAI's API. Each episode has a secret address of its own."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from grpo.rollout import wire
from grpo.rollout.session import Refused, Session
from grpo.rollout.stage import Stage

HOST = "127.0.0.1"
MAX_BODY_BYTES = 4 * 2**20
MAX_REFUSALS = 16  # in a row, after which the agent is not heard again
BACKLOG = 4096  # every episode connects at once


@dataclass
class Line:
    """One episode's connection to the model."""

    session: Session
    base_url: str
    waiting: int = 0  # calls that have no reply yet
    answered: float = field(default_factory=time.monotonic)  # when the latest one was
    refusal: Refused | None = None  # the latest
    refusals: int = 0  # in a row
    let_down: bool = False  # its latest call asked for what is not served, or waited too long

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self.waiting else time.monotonic() - self.answered


class Endpoint:
    def __init__(self, stage: Stage, say_once: Callable[[str, str], None]) -> None:
        """`say_once` takes the kind of a message for the user, and its text."""
        self._stage, self._say_once = stage, say_once
        self._lines: dict[str, Line] = {}

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{secret}/v1/{path:.*}", self._handle)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(
            application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, HOST, 0, backlog=BACKLOG).start()
            self._port = runner.addresses[0][1]
            yield
        finally:
            await runner.cleanup()

    @contextmanager
    def line(self, session: Session) -> Iterator[Line]:
        secret = secrets.token_hex(16)
        self._lines[secret] = Line(session, f"http://{HOST}:{self._port}/{secret}/v1")
        try:
            yield self._lines[secret]
        finally:
            del self._lines[secret]

    async def _handle(self, request: web.Request) -> web.Response:
        line = self._lines.get(request.match_info.get("secret", ""))
        if line is None:
            return _error(404, "This address is wrong, or its episode has ended.")
        route = request.method, request.match_info["path"].strip("/")
        if route == ("GET", "models"):
            model = {"id": wire.MODEL_NAME, "object": "model", "created": 1, "owned_by": "grpo"}
            return web.json_response({"object": "list", "data": [model]})
        try:
            line.let_down = True  # until its request turns out to be one that is served
            if route == ("POST", "chat/completions"):
                return await self._complete(line, wire.read_body(await request.read()))
            status, refusal = 404, Refused("Only chat/completions and models are served.")
        except web.HTTPRequestEntityTooLarge:
            text = f"The body is over {MAX_BODY_BYTES >> 20} MiB."
            status, refusal = 413, Refused(text, of_messages=True)
        except Refused as error:
            status, refusal = 400, error
        line.let_down &= not refusal.of_messages
        line.refusal, line.refusals = refusal, line.refusals + 1
        if not refusal.code:  # the agent may catch it, and give the model a low reward
            self._say_once("refusal", f"Warning: a call of the agent was refused. {refusal}")
        return _error(status, str(refusal), refusal.code)

    async def _complete(self, line: Line, body: wire.Body) -> web.Response:
        chat = wire.chat_of(body, line.session.prompt.options)
        for key in ("temperature", "seed"):
            if key in (body.model_extra or {}):
                self._say_once(key, f"The agent asks for a {key}. The run's --{key} applies.")
        line.let_down = False
        if line.refusal and line.refusals >= MAX_REFUSALS:  # at once, so that its clock runs
            raise Refused(str(line.refusal), line.refusal.code)
        line.waiting += 1
        try:
            whole: dict[str, Any] = wire.completion(await self._stage.ask(line.session, chat))
        except asyncio.CancelledError:
            line.answered, line.let_down = time.monotonic(), True
            line.refusal, line.refusals = Refused("The client gave up waiting."), line.refusals + 1
            text = "Warning: the agent gave up waiting for a reply. Raise its client's timeout."
            self._say_once("gave up", text)
            raise
        finally:
            line.waiting -= 1
        line.answered, line.refusals = time.monotonic(), 0
        if not body.stream:
            return web.json_response(whole)
        stream = wire.events(whole, bool(body.stream_options.get("include_usage")))
        return web.Response(text="".join(stream), content_type="text/event-stream")


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    return web.json_response(wire.error(message, code), status=status)
