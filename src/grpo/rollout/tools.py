"""The built-in agent: call the model, and run the tools that it asks for, until it answers.
In a game, an answer is an action, and the episode goes on until the game is over.

The functions that take a `Host` run in the episode's worker.
"""

import copy
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from grpo.errors import BadRequest, UserError
from grpo.records import Chat, Content, ListResult, Messages, Reply, Row
from grpo.rewards.calling import seed_generators
from grpo.rewards.loading import fingerprint
from grpo.rollout.environments import Environments, Instance, RemoteTools
from grpo.rollout.games import is_step_result
from grpo.rollout.harness import Harness, digest, name_of
from grpo.rollout.host import CallError, Host
from grpo.rollout.tool_results import MAX_RESULT_CHARACTERS, NotText, result_content, tool_schema
from grpo.rollout.workers import Worker, Workers

if TYPE_CHECKING:
    from grpo.rollout.mcp_client import McpTools
    from grpo.rollout.session import Session


class ToolLoop(Harness):
    def __init__(
        self,
        tools: Sequence[Any],
        workers: Workers,
        environments: Environments,
        mcp: "McpTools | None",
    ) -> None:
        self.workers, self._environments, specs = workers, environments, environments.specs
        self._tools, schemas = {name_of(t): t for t in tools}, list(map(tool_schema, tools))
        self._mcp, served = mcp, mcp.schemas if mcp else []
        schemas += served
        self._schemas = {kind: schemas + spec.tools for kind, spec in specs.items()}
        self._schemas = self._schemas or {None: schemas}
        for each in self._schemas.values():
            _require_distinct([schema["function"]["name"] for schema in each])
        self.reward_name = "environment" if any(x.has_reward for x in specs.values()) else None
        self.code = dict.fromkeys(self._tools, "") | fingerprint(self._tools)
        # By name, since a server may list them in any order.
        self.code |= dict(sorted((schema["function"]["name"], digest(schema)) for schema in served))
        self.code |= {spec.name: spec.fingerprint for spec in specs.values()}

    def tools_for(self, row: Row) -> list[dict[str, Any]]:
        return self._schemas[self._environments.kind_of(row)]

    async def play(self, session: "Session") -> None:
        try:
            async with AsyncExitStack() as stack:
                served = await stack.enter_async_context(self._mcp.episode()) if self._mcp else {}
                instance = await stack.enter_async_context(self._environments.instance(session))
                stack.callback(session.leave)  # the engine must not wait while a server closes
                await self._converse(session, instance, served | instance.tools)
                session.leave()
                if not session.failure:
                    await instance.score()
        except CallError as error:  # the model cannot be shown it
            session.fail(error.for_user, at_fault=not error.is_outage)

    def close(self) -> None:
        try:
            if self._mcp:
                self._mcp.close()
        finally:
            super().close()

    async def _converse(self, session: "Session", instance: Instance, remote: RemoteTools) -> None:
        tools, options = self.tools_for(session.prompt.row), session.prompt.options
        messages = await instance.reset()
        while not instance.is_over:
            try:
                reply = await session.chat(Chat(messages, tools, options))
            except BadRequest as error:
                if not (error.code and session.turns):
                    session.fail(str(error), at_fault=True)
                return
            calls = not reply.turn.truncated and (
                reply.parse_error or "tool_calls" in reply.message
            )
            if not (calls or instance.is_game):
                return
            if is_last := len(session.turns) == session.max_turns:
                session.leave()
                if session.environment is None:  # otherwise the last move counts, though unread
                    session.ending = "max_turns"
                    return
            try:
                if calls and (tools or not instance.is_game):
                    answers = await self._results(session, reply, remote)
                else:  # also a reply that was cut short: the game says what that is worth
                    action = _action(reply, session.end_of_thought)
                    answers = [{"role": "user", "content": await instance.step(action)}]
            finally:
                if is_last and not instance.is_over:
                    session.ending = "max_turns"
            if is_last:
                return
            messages = [*messages, reply.message, *answers]

    async def _results(self, session: "Session", reply: Reply, remote: RemoteTools) -> Messages:
        """A message for each call, in order, since each may change a state."""
        if reply.parse_error:
            error = {"error": f"The tool call could not be parsed: {reply.parse_error}"}
            return [{"role": "tool", "name": "unknown", "content": str(error)}]
        messages = []
        for call in (call["function"] for call in reply.message["tool_calls"]):
            content = await self._result(session, call["name"], call["arguments"], remote)
            messages.append({"role": "tool", "name": call["name"], "content": content})
        return messages

    async def _result(
        self, session: "Session", name: str, arguments: dict[str, Any], remote: RemoteTools
    ) -> Content:
        """The model reads its own errors, but not those of a server or an environment that died."""
        text = f"Tool {name} not found."
        if name in remote:
            try:
                return await remote[name](arguments)
            except CallError as error:
                if error.is_outage:
                    raise
                text = error.for_model
        elif any(x["function"]["name"] == name for x in self.tools_for(session.prompt.row)):
            worker = self.workers[session.index]
            try:
                return await self._in_worker(session, worker, name, arguments)
            except CallError as error:
                if worker.is_lost and worker.environment is not None:
                    session.counts["errors"] += 1
                    raise
                text = error.for_model
        session.counts["errors"] += 1
        return str({"error": text[:MAX_RESULT_CHARACTERS]})

    async def _in_worker(
        self, session: "Session", worker: Worker, name: str, arguments: dict[str, Any]
    ) -> Content:
        session.counts["made"] += 1
        seeds = self.workers.isolated and worker.environment is None  # or its reset has
        seed = [*session.seed, session.counts["made"]] if seeds else None
        call = self._tools.get(name, name), arguments, seed, session.prompt.row.source
        text, items = await self.workers.call(worker, name, _call_tool, *call, session=session)
        return text if items is None else ListResult(text, items)


def _action(reply: Reply, end_of_thought: str) -> str:
    """Without any thought, in which a game would find moves that were only considered."""
    text = reply.text if "tool_calls" in reply.message else reply.message["content"] or ""
    return text.rpartition(end_of_thought)[2].rpartition("</think>")[2].strip()


def _call_tool(
    host: Host, tool: Any, arguments: dict[str, Any], seed: list[int] | None, source: str
) -> tuple[Content, list[Any] | None]:
    """(what the model reads, the result if it is a plain list). A name stands for a method."""
    may_be_game = tool == "step" and not hasattr(host.environment, "get_reward")
    tool = getattr(host.environment, tool) if isinstance(tool, str) else tool
    if seed:
        seed_generators(seed)
    value = host.invoke(name := name_of(tool), partial(tool, **copy.deepcopy(arguments)))
    if may_be_game and is_step_result(value) and isinstance(value[-1], dict):
        raise UserError(
            "The environment's step is documented as a tool, but returns a reward as a game's "
            "does, which would be lost. For a game, annotate it with `-> tuple`. For a tool, "
            "return text."
        )
    try:
        if not isinstance(content := result_content(value), str):
            return content, None
        # A copy, since an environment may go on changing the list that it returned.
        return content, host.copy_of(value) if isinstance(value, list) else None
    except NotText as error:
        raise UserError(
            f"The tool {name} returned {error}, at {source}. That cannot be shown to the model. "
            "Have the tool return text, plain lists and dicts, or images with no dict around them."
        ) from None
    except Exception as error:
        raise CallError.of(name, error) from None


def require_playable(rows: Sequence[Row]) -> None:
    for row in rows:
        if row.columns.get("tools") is not None:
            raise UserError(
                f"{row.source} has a column 'tools', but an episode gets those of --tool and "
                "--environment. Remove or rename that column."
            )
        if not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant":
            raise UserError(
                f"{row.source} ends with an assistant message, which an episode with tools "
                "cannot continue. End the prompt with the user's message."
            )


def _require_distinct(names: list[str]) -> None:
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two tools have the name {twice[0]}. Rename or remove one.")
