"""The built-in agent: call the model, and run the tools that it asks for, until it answers.

The functions that take a `Host` run in the episode's worker.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from grpo.errors import BadRequest, UserError
from grpo.records import Chat, ListResult, Messages, Reply, Row
from grpo.rewards.calling import seed_generators
from grpo.rewards.loading import fingerprint
from grpo.rollout.environments import Environments, factories_of
from grpo.rollout.harness import Harness, name_of
from grpo.rollout.host import CallError, Host
from grpo.rollout.tool_results import MAX_RESULT_CHARACTERS, NotText, result_text, tool_schema
from grpo.rollout.workers import Workers

if TYPE_CHECKING:
    from grpo.rollout.session import Session


class ToolLoop(Harness):
    def __init__(
        self,
        tools: Sequence[Any],
        environment: Any,
        rows: Sequence[Row],
        start: Callable[..., Workers],
    ) -> None:
        """`start` makes the workers, from the code that they will run."""
        _require_playable(rows)
        self._tools, factories = {name_of(tool): tool for tool in tools}, factories_of(environment)
        schemas = list(map(tool_schema, tools))
        self.workers = start([*tools, *factories.values()])
        try:
            self._environments = Environments(factories, rows, self.workers)
            specs = self._environments.specs
            self._schemas = {kind: schemas + spec.tools for kind, spec in specs.items()}
            self._schemas = self._schemas or {None: schemas}
            for each in self._schemas.values():
                _require_distinct([schema["function"]["name"] for schema in each])
        except BaseException:
            self.close()
            raise
        self.reward_name = "environment" if any(x.has_reward for x in specs.values()) else None
        self.code = dict.fromkeys(self._tools, "") | fingerprint(self._tools)
        self.code |= {spec.name: spec.fingerprint for spec in specs.values()}

    def tools_for(self, row: Row) -> list[dict[str, Any]]:
        return self._schemas[self._environments.kind_of(row)]

    async def play(self, session: "Session") -> None:
        try:
            await self._converse(session, await self._environments.reset(session))
            session.leave()
            await self._environments.get_reward(session)
        except CallError as error:  # the model cannot be shown it
            session.fail(error.for_user, at_fault=not error.is_outage)

    async def _converse(self, session: "Session", messages: Messages) -> None:
        tools, options = self.tools_for(session.prompt.row), session.prompt.options
        while True:
            try:
                reply = await session.chat(Chat(messages, tools, options))
            except BadRequest as error:
                if not (error.code and session.turns):
                    session.fail(str(error), at_fault=True)
                return
            if reply.turn.truncated or not (reply.parse_error or "tool_calls" in reply.message):
                return
            if len(session.turns) == session.max_turns:
                session.ending = "max_turns"
                session.leave()
                if session.environment is not None:  # the last move counts, though nobody reads it
                    await self._results(session, reply)
                return
            messages = [*messages, reply.message, *await self._results(session, reply)]

    async def _results(self, session: "Session", reply: Reply) -> Messages:
        """A message for each call, in order, since each may change a state."""
        if reply.parse_error:
            error = {"error": f"The tool call could not be parsed: {reply.parse_error}"}
            return [{"role": "tool", "name": "unknown", "content": str(error)}]
        calls = [call["function"] for call in reply.message["tool_calls"]]
        return [
            {"role": "tool", "name": call["name"], "content": await self._result(session, call)}
            for call in calls
        ]

    async def _result(self, session: "Session", call: Mapping[str, Any]) -> str:
        """The model reads its own errors."""
        name, row, text = call["name"], session.prompt.row, f"Tool {call['name']} not found."
        if any(schema["function"]["name"] == name for schema in self.tools_for(row)):
            worker, tool = self.workers[session.index], self._tools.get(name, name)
            session.counts["made"] += 1
            seeds = self.workers.isolated and session.environment is None  # or its reset has
            seed = [*session.seed, session.counts["made"]] if seeds else None
            try:
                text, items = await self.workers.call(
                    worker,
                    name,
                    _call_tool,
                    tool,
                    call["arguments"],
                    seed,
                    row.source,
                    session=session,
                )
                return text if items is None else ListResult(text, items)
            except CallError as error:
                if worker.is_lost and session.environment is not None:
                    session.counts["errors"] += 1
                    raise
                text = error.for_model[:MAX_RESULT_CHARACTERS]
        session.counts["errors"] += 1
        return str({"error": text})


def _call_tool(
    host: Host, tool: Any, arguments: dict[str, Any], seed: list[int] | None, source: str
) -> tuple[str, list[Any] | None]:
    """(the result's text, the result if it is a list). A name stands for a method."""
    tool = getattr(host.environment, tool) if isinstance(tool, str) else tool
    if seed:
        seed_generators(seed)
    value = host.invoke(name := name_of(tool), partial(tool, **copy.deepcopy(arguments)))
    try:
        text = result_text(value)
        # A copy, since an environment may go on changing the list that it returned.
        return text, host.copy_of(value) if isinstance(value, list) else None
    except NotText as error:
        raise UserError(
            f"The tool {name} returned {error}, at {source}. Only text can be shown to the model. "
            "Have the tool return text, or plain lists and dicts."
        ) from None
    except Exception as error:
        raise CallError.of(name, error) from None


def _require_playable(rows: Sequence[Row]) -> None:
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
