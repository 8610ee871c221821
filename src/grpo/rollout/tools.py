"""The built-in agent: call the model, and run the tools that it asks for, until it answers."""

import asyncio
import copy
import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from grpo.errors import UserError, describe
from grpo.records import Chat, Messages, Reply, Row, as_parts
from grpo.rewards.results import as_reward
from grpo.rollout.environments import Environments
from grpo.rollout.harness import name_of
from grpo.rollout.results import MAX_RESULT_CHARACTERS, NotText, are_text_parts, result_text
from grpo.rollout.session import Refused, Session
from grpo.rollout.stage import Stage
from grpo.rollout.workers import Outcome, Worker

Tools = Mapping[str, Callable[..., Any]]


class ToolLoop:
    call_lag = 0.0

    def __init__(self, tools: Sequence[Any], environments: Environments | None) -> None:
        self._tools = {name_of(tool): tool for tool in tools}
        self.environments = environments
        examples = environments.examples if environments else {}
        methods = {kind: list(each.tools().values()) for kind, each in examples.items()}
        self._schemas = {
            kind: _schemas([*tools, *own]) for kind, own in (methods or {None: []}).items()
        }
        classes = [type(each.object) for each in examples.values()]
        scores = any(hasattr(each, "get_reward") for each in classes)
        self.reward_name = "environment" if scores else None
        self.code = self._tools | {name_of(each): each for each in classes}

    def require(self, rows: Sequence[Row]) -> None:
        if self.environments:
            self.environments.require(rows)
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

    def tools_for(self, row: Row) -> list[dict[str, Any]]:
        return self._schemas[self.environments.kind_of(row) if self.environments else None]

    @asynccontextmanager
    async def opened(
        self, stage: Stage, groups: Sequence[Sequence[Session]]
    ) -> AsyncIterator[None]:
        if not self.environments:
            yield
            return
        await self.environments.lend(stage, groups)
        yield
        self.environments.take_back([session for group in groups for session in group])

    async def play(self, stage: Stage, session: Session) -> None:
        if session.failure:
            return
        instance, row = session.environment, session.prompt.row
        tools = self._tools | (instance.tools() if instance else {})
        worker = instance.worker if instance else Worker()
        messages = _opening(row, instance and instance.observation)
        try:
            while True:
                chat = Chat(messages, self.tools_for(row), session.prompt.options)
                reply = await stage.ask(session, chat)
                if reply.turn.truncated or not (reply.fault or "tool_calls" in reply.message):
                    break
                if len(session.turns) == session.limits.max_turns:
                    session.ending = "max_turns"
                    if instance:  # the last move still counts, though nobody reads its result
                        await _results(stage, session, reply, tools, worker)
                    break
                results = await _results(stage, session, reply, tools, worker)
                messages = [*messages, reply.message, *results]
        except Refused as refusal:
            if not (refusal.code and session.turns):
                session.fail(str(refusal), at_fault=True)
        get_reward = instance and getattr(instance.object, "get_reward", None)
        if self.environments and get_reward and not session.failure:
            name = f"{name_of(instance.object)}.get_reward"
            value = await self.environments.call(stage, session, name, get_reward)
            session.reward = as_reward(name, value, row)


async def _results(
    stage: Stage, session: Session, reply: Reply, tools: Tools, worker: Worker
) -> Messages:
    """A message for each call. The model reads its own errors."""
    if reply.fault:
        error = {"error": f"The tool call could not be parsed: {reply.fault}"}
        return [{"role": "tool", "name": "unknown", "content": str(error)}]

    async def result(call: Mapping[str, Any]) -> dict[str, Any]:
        name, arguments = call["name"], copy.deepcopy(call["arguments"])
        outcome = Outcome(error=ValueError(f"Tool {name} not found."))
        if name in tools:
            work = partial(tools[name], **arguments)
            outcome = await stage.call(name, work, worker, session.limits.timeout)
        text, error = outcome if outcome.error else Outcome.of(partial(result_text, outcome.value))
        if isinstance(error, NotText):
            raise UserError(
                f"The tool {name} returned {error}, at {session.prompt.row.source}. Only text can "
                "be shown to the model. Have the tool return text, or plain lists and dicts."
            )
        if error:
            session.counts["errors"] += 1
            text = str({"error": str(error)[:MAX_RESULT_CHARACTERS] or describe(error)})
        return {"role": "tool", "name": name, "content": text}

    calls = [call["function"] for call in reply.message["tool_calls"]]
    if all(inspect.iscoroutinefunction(tools.get(call["name"])) for call in calls):
        return list(await asyncio.gather(*map(result, calls)))
    return [await result(call) for call in calls]  # in order, since each may change a state


def _opening(row: Row, observation: Any) -> Messages:
    """The row's messages, with what the environment's reset returned at the end of the last."""
    chat = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    if observation is None:
        return chat
    text, error = Outcome.of(partial(result_text, observation))
    if error or not isinstance(observation, str | list):
        kind = f"a value of the type {type(observation).__name__}"
        cause = f"It returned {error or kind}." if isinstance(error, NotText | None) else error
        raise UserError(f"The environment's reset must return text or None. {cause}")
    content: Any = chat[-1]["content"]
    more: Any = text if isinstance(content, str) else as_parts(str(text))
    content = [*as_parts(content), *observation] if are_text_parts(observation) else content + more
    return [*chat[:-1], chat[-1] | {"content": content}]


def _schemas(tools: Sequence[Any]) -> list[dict[str, Any]]:
    from transformers.utils.chat_template_utils import get_json_schema

    names, schemas = list(map(name_of, tools)), []
    for name, tool in zip(names, tools, strict=True):
        if names.count(name) > 1:
            raise UserError(f"Two tools have the name {name}. Rename or remove one.")
        try:
            if not inspect.isroutine(tool):
                raise TypeError(f"It is {tool!r:.80}")
            schemas.append(get_json_schema(tool))
        except Exception as error:  # transformers has kinds of its own
            raise UserError(
                f"The tool {name} cannot be described to the model: {str(error).rstrip('.')}. A "
                "tool is a function with type hints, and a docstring with each argument under "
                "'Args:'. An environment's other methods need a name that starts with _."
            ) from None
    return schemas
