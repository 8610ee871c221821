"""Environments, as TRL's `environment_factory` takes them: built once, and reset often."""

import asyncio
import copy
import inspect
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from grpo.data.images import for_users
from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards.calling import seeded_generators
from grpo.rewards.errors import describe_error
from grpo.rewards.failures import is_outage
from grpo.rollout.harness import keywords_for, name_of, require_keywords
from grpo.rollout.session import Session
from grpo.rollout.stage import Stage
from grpo.rollout.workers import Outcome, Worker

COLUMN = "environment"  # chooses among several


@dataclass
class Instance:
    """It serves one episode at a time."""

    kind: str | None
    worker: Worker = field(default_factory=Worker)
    object: Any = None
    observation: Any = None  # what its latest reset returned

    def tools(self) -> dict[str, Callable[..., Any]]:
        # Of the class, since looking at the object would run its properties.
        methods = dict(inspect.getmembers(type(self.object), inspect.isfunction))
        names = [n for n in methods if not n.startswith("_") and n not in ("reset", "get_reward")]
        return {name: getattr(self.object, name) for name in names}


class Environments:
    def __init__(self, given: Any, timeout: float) -> None:
        """`given` is a class or another factory, or a dict of them."""
        self.factories = dict(given) if isinstance(given, Mapping) else {None: given}
        self._timeout = timeout
        if not (self.factories and all(map(callable, self.factories.values()))):
            raise UserError(
                f"--environment is {given!r:.80}. Name a class, and not an object of it, or a dict "
                "of classes."
            )
        self.examples = {kind: self._first(kind) for kind in self.factories}
        self._idle = {kind: [instance] for kind, instance in self.examples.items()}

    def kind_of(self, row: Row) -> str | None:
        if None in self.factories:
            return None
        if (kind := row.columns.get(COLUMN)) not in list(self.factories):
            raise UserError(
                f"{row.source}: {COLUMN!r} is {kind!r:.80}. With several environments, that "
                f"column must name one of {list(self.factories)}."
            )
        return str(kind)

    def require(self, rows: Sequence[Row]) -> None:
        for row in {(self.kind_of(row), *row.columns): row for row in rows[::-1]}.values():
            example = self.examples[self.kind_of(row)].object
            require_keywords(example.reset, f"{name_of(example)}.reset", row, self._offered(row))

    async def lend(self, stage: Stage, groups: Sequence[Sequence[Session]]) -> None:
        """Give each session an instance, and reset it. A group starts from one random state.

        The global generators are shared, so a reset that draws from them must run alone.
        """
        together = []
        for first, *others in groups:
            if await self._reset_alone(stage, first):
                for session in others:
                    await self._reset_alone(stage, session)
            else:
                together += others
        await asyncio.gather(*(self._reset(stage, session) for session in together))

    def take_back(self, sessions: Sequence[Session]) -> None:
        """In an order that lends each to the same place next time."""
        for instance in (session.environment for session in reversed(sessions)):
            if instance and instance.object is not None and not instance.worker.spoiled:
                self._idle[instance.kind].append(instance)

    async def _reset_alone(self, stage: Stage, session: Session) -> bool:
        """The result is whether it drew random numbers, or may have."""
        await self._build(stage, session)  # first, since building may draw too
        with seeded_generators(list(session.seed[:-1])):
            before = _random_state()
            await self._reset(stage, session)
            return bool(session.failure) or _random_state() != before

    async def _build(self, stage: Stage, session: Session) -> None:
        if session.environment:
            return
        kind = self.kind_of(session.prompt.row)
        idle, factory = self._idle[kind], self.factories[kind]
        session.environment = instance = idle.pop() if idle else Instance(kind)
        if instance.object is None:
            instance.object = await self.call(stage, session, name_of(factory), factory)

    async def _reset(self, stage: Stage, session: Session) -> None:
        await self._build(stage, session)
        if not session.failure:
            instance, offered = session.environment, self._offered(session.prompt.row)
            reset = instance.object.reset
            work = partial(reset, **copy.deepcopy(keywords_for(reset, offered)))
            name = f"{name_of(instance.object)}.reset"
            instance.observation = await self.call(stage, session, name, work)

    async def call(self, stage: Stage, session: Session, name: str, work: Callable[[], Any]) -> Any:
        """For what is not a tool: the model cannot be shown its error, so the episode fails."""
        value, error = await stage.call(name, work, session.environment.worker, self._timeout)
        if error:
            session.fail(describe_error(name, error), at_fault=not is_outage(error))
        return value

    def _offered(self, row: Row) -> dict[str, Any]:
        columns = {k: v for k, v in row.columns.items() if k != COLUMN or None in self.factories}
        return {"prompt": row.prompt} | {name: for_users(cell) for name, cell in columns.items()}

    def _first(self, kind: str | None) -> Instance:
        instance, factory = Instance(kind), self.factories[kind]
        outcome = Outcome(error=TimeoutError(f"no result within --tool-timeout {self._timeout:g}"))
        with suppress(TimeoutError):
            outcome = instance.worker.submit(factory).result(self._timeout)
        instance.object, error = Outcome.of(factory) if outcome.needs_main_thread else outcome
        if error:
            raise UserError(f"{describe_error(name_of(factory), error)} Mend that --environment.")
        if not callable(getattr(instance.object, "reset", None)):
            raise UserError(
                f"The environment {name_of(factory)} needs a method reset(self, **row)."
            )
        return instance


def _random_state() -> object:
    torch = sys.modules.get("torch")
    _, key, place, *_ = np.random.get_state()
    return random.getstate(), bytes(key), place, torch and torch.get_rng_state().tolist()  # type: ignore[arg-type]
