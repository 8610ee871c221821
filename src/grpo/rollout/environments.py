"""Environments, as TRL's `environment_factory` takes them: built once, and reset often.

The functions that take a `Host` run in the episode's worker, where its instance lives.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from grpo.errors import UserError
from grpo.records import Messages, Row, as_parts
from grpo.rewards.calling import as_reward, seed_generators, seeded_generators
from grpo.rewards.loading import fingerprint
from grpo.rollout.harness import call_with, name_of, require_keywords
from grpo.rollout.host import CallError, Host
from grpo.rollout.tool_results import NotText, are_text_parts, result_text, tool_schema
from grpo.rollout.workers import Worker, Workers
from grpo.utils import aio

if TYPE_CHECKING:
    from grpo.rollout.session import Session

COLUMN = "environment"  # chooses among several
NOT_TOOLS = ("reset", "get_reward", "close")

Factories = dict[str | None, Callable[[], Any]]  # by the value of that column


@dataclass(frozen=True)
class EnvironmentSpec:
    """What an instance shows of its class."""

    name: str
    fingerprint: str
    tools: list[dict[str, Any]]
    reset: inspect.Signature
    has_reward: bool


def factories_of(given: Any) -> Factories:
    """`given` is a class or another factory, a dict of them, or None."""
    if given is None:
        return {}
    factories = dict(given) if isinstance(given, Mapping) else {None: given}
    if not (factories and all(map(callable, factories.values()))):
        raise UserError(
            f"--environment is {given!r:.80}. Name a class, and not an object of it, or a dict "
            "of classes."
        )
    return factories


class Environments:
    def __init__(self, factories: Factories, rows: Sequence[Row], workers: Workers) -> None:
        """It builds one of each kind, and refuses rows that they cannot play."""
        self._factories, self._workers = factories, workers
        self.specs = {kind: aio.run(self._inspect(kind)) for kind in factories}
        distinct = {(self.kind_of(row), *row.columns): row for row in rows[::-1]}
        for row in distinct.values() if factories else ():
            spec = self.specs[kind := self.kind_of(row)]
            require_keywords(spec.reset, f"{spec.name}.reset", row, _offered(row, kind))

    def kind_of(self, row: Row) -> str | None:
        if None in self._factories or not self._factories:
            return None
        if (kind := row.columns.get(COLUMN)) not in list(self._factories):
            raise UserError(
                f"{row.source}: {COLUMN!r} is {kind!r:.80}. With several environments, that "
                f"column must name one of {list(self._factories)}."
            )
        return str(kind)

    async def reset(self, session: "Session") -> Messages:
        """The episode's first messages. A group's resets start from one random state."""
        row, workers = session.prompt.row, self._workers
        if not self._factories:
            return _opening(row, None)
        worker = await self._with_instance(session.index, kind := self.kind_of(row), session)
        session.environment, name = worker.environment, f"{self.specs[kind].name}.reset"
        reset = partial(
            _reset, name=name, kind=kind, seed=session.group_seed, isolated=workers.isolated
        )
        opening: Messages = await workers.call(
            worker, name, reset, row, session=session, alone=not workers.isolated
        )
        return opening

    async def get_reward(self, session: "Session") -> None:
        spec = self.specs.get(self.kind_of(row := session.prompt.row))
        if spec and spec.has_reward and not session.failure:
            worker, name = self._workers[session.index], f"{spec.name}.get_reward"
            session.reward = await self._workers.call(worker, name, _get_reward, name, row)

    async def _with_instance(
        self, index: int, kind: str | None, session: "Session | None" = None
    ) -> Worker:
        if self._workers[index].kind != kind:
            await self._workers.close_environment(self._workers[index])
        worker, factory = self._workers[index], self._factories[kind]
        if worker.environment is None:
            worker.environment = await self._workers.call(
                worker, name_of(factory), _build, factory, session=session
            )
            worker.kind = kind
        return worker

    async def _inspect(self, kind: str | None) -> EnvironmentSpec:
        try:
            worker = await self._with_instance(0, kind)
            spec: EnvironmentSpec = await self._workers.call(worker, "Its class", _spec)
        except CallError as error:
            raise UserError(f"{error.for_user} Mend that --environment.") from None
        return spec


def _build(host: Host, factory: Callable[[], Any]) -> Any:
    environment = host.invoke(name_of(factory), factory)
    if not callable(getattr(environment, "reset", None)):
        raise UserError(f"The environment {name_of(factory)} needs a method reset(self, **row).")
    host.environment = environment
    return host.export(environment)


def _spec(host: Host) -> EnvironmentSpec:
    environment, kind = host.environment, type(host.environment)
    # Of the class, since looking at the object would run its properties.
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
    tools = [getattr(environment, n) for n in names if not n.startswith("_") and n not in NOT_TOOLS]
    parameters = [  # without annotations or the defaults' values, which may not pickle
        inspect.Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else None)
        for p in inspect.signature(environment.reset).parameters.values()
    ]
    return EnvironmentSpec(
        kind.__name__,
        fingerprint({"": kind}).get("", ""),
        list(map(tool_schema, tools)),
        inspect.Signature(parameters),
        hasattr(kind, "get_reward"),
    )


def _reset(
    host: Host, row: Row, name: str, kind: str | None, seed: list[int], isolated: bool
) -> Messages:
    """Only in a process of its own do the generators stay seeded for the episode."""
    host.forget_exports()
    if isolated:
        seed_generators(seed)
    with nullcontext() if isolated else seeded_generators(seed):
        reset = partial(call_with, host.environment.reset, _offered(row, kind))
        return _opening(row, host.invoke(name, reset))


def _get_reward(host: Host, name: str, row: Row) -> float | None:
    return as_reward(name, host.invoke(name, host.environment.get_reward), row)


def _offered(row: Row, kind: str | None) -> dict[str, Any]:
    return {"prompt": row.prompt} | {
        k: x for k, x in row.columns.items() if k != COLUMN or not kind
    }


def _opening(row: Row, observation: Any) -> Messages:
    """The row's messages, with what the environment's reset returned at the end of the last."""
    chat = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    if observation is None:
        return chat
    try:
        text = result_text(observation)
        if not isinstance(observation, str | list):
            raise NotText(f"a value of the type {type(observation).__name__}")
    except Exception as error:
        cause = f"It returned {error}." if isinstance(error, NotText) else error
        raise UserError(f"The environment's reset must return text or None. {cause}") from None
    content: Any = chat[-1]["content"]
    more: Any = text if isinstance(content, str) else as_parts(text)
    content = [*as_parts(content), *observation] if are_text_parts(observation) else content + more
    return [*chat[:-1], chat[-1] | {"content": content}]
