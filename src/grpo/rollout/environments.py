"""Environments from users' classes: with tools, as TRL's `environment_factory` has them, or games.

The functions that take a `Host` run in the episode's worker, where its instance lives.
"""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from grpo.errors import UserError
from grpo.records import Content, Messages, Row, as_parts
from grpo.rewards.calling import as_reward, seed_generators, seeded_generators
from grpo.rewards.loading import fingerprint
from grpo.rollout.games import game_type
from grpo.rollout.harness import call_with, name_of, require_keywords
from grpo.rollout.host import CallError, Host
from grpo.rollout.tool_results import NotText, are_text_parts, result_content, tool_schema
from grpo.rollout.workers import Worker, Workers
from grpo.utils import aio

if TYPE_CHECKING:
    from grpo.rollout.session import Session

COLUMN = "environment"  # chooses among several
NOT_TOOLS = ("reset", "get_reward", "close")

Factories = dict[str | None, Callable[[], Any]]  # by the value of that column
RemoteTools = dict[str, Callable[[dict[str, Any]], Awaitable[Content]]]  # on a server, by name


@dataclass(frozen=True)
class EnvironmentSpec:
    """What an instance shows of its class."""

    name: str
    fingerprint: str
    tools: list[dict[str, Any]]
    has_reward: bool
    is_game: bool  # a reply that calls no tool is an action, and does not end the episode
    reset: inspect.Signature = field(default_factory=inspect.Signature)
    has_get_reward: bool = False
    is_single_use: bool = False


class Instance:
    """An environment during one episode. As it stands, it is that of a job which has none."""

    is_game = is_over = False
    moves = 0

    def __init__(self, session: "Session") -> None:
        self.session, self.row = session, session.prompt.row
        self.tools: RemoteTools = {}

    async def reset(self) -> Messages:
        """The episode's first messages."""
        return opening(self.row, None)

    async def step(self, action: str) -> Content:
        """A game's next observation."""
        raise NotImplementedError

    async def score(self) -> None:
        """Give the session its reward."""

    def give_sum(self, total: float, refusal: str = "") -> None:
        """Of the steps' rewards. Where each step costs something, it must not pay to skip them.

        `refusal` is why an action was not taken, if one was not.
        """
        session = self.session
        if self.is_game and session.counts["errors"]:
            refusal = refusal or "A tool call was malformed or ended in an error."
        elif self.is_game and not self.moves:
            refusal = refusal or "It made no move."
        if refusal and not self.is_over and total <= 0:
            session.fail(f"The episode was not over. {refusal}", at_fault=True)
        else:
            session.reward = None if math.isnan(total) else total


class Environments(Protocol):
    """Those of a job: `LocalEnvironments`, or an OpenEnv server."""

    specs: dict[str | None, EnvironmentSpec]  # by kind

    def kind_of(self, row: Row) -> str | None: ...

    def instance(self, session: "Session") -> AbstractAsyncContextManager[Instance]: ...


def factories_of(given: Any) -> Factories:
    """`given` is a class or another factory, a dict of them, or None."""
    if given is None:
        return {}
    factories = dict(given) if isinstance(given, Mapping) else {None: given}
    if not (factories and all(map(callable, factories.values()))):
        raise UserError(
            f"--environment is {given!r:.80}. Name a class, and not an object of it, or a "
            "function that makes the object, or a dict of those."
        )
    return factories


class LocalEnvironments:
    def __init__(
        self, factories: Factories, rows: Sequence[Row], workers: Workers, is_scored: bool
    ) -> None:
        """It builds one of each kind, and refuses rows that they cannot play.

        `is_scored`: the job has a reward besides the environment's.
        """
        self._factories, self._workers, self._is_scored = factories, workers, is_scored
        self.specs = {kind: aio.run(self._inspect(kind)) for kind in factories}
        distinct = {(self.kind_of(row), *row.columns): row for row in rows[::-1]}
        for row in distinct.values() if factories else ():
            spec = self.specs[kind := self.kind_of(row)]
            offered = _offered(row, kind) | ({"seed": 0} if spec.is_game else {})
            require_keywords(spec.reset, f"{spec.name}.reset", row, offered)

    def kind_of(self, row: Row) -> str | None:
        if None in self._factories or not self._factories:
            return None
        if (kind := row.columns.get(COLUMN)) not in list(self._factories):
            raise UserError(
                f"{row.source}: {COLUMN!r} is {kind!r:.80}. With several environments, that "
                f"column must name one of {list(self._factories)}."
            )
        return str(kind)

    @asynccontextmanager
    async def instance(self, session: "Session") -> AsyncIterator[Instance]:
        """It stays open for the rewards, and for the worker's next episode."""
        if not self._factories:
            yield Instance(session)
            return
        spec = self.specs[kind := self.kind_of(session.prompt.row)]
        if spec.is_single_use:
            await self._workers.close_environment(self._workers[session.index])
        seed = session.group_seed if spec.is_single_use else None
        worker = await self._with_instance(session.index, kind, session, seed)
        session.environment = worker.environment
        yield _LocalInstance(session, spec, self._workers, worker)

    async def _with_instance(
        self,
        index: int,
        kind: str | None,
        session: "Session | None" = None,
        seed: list[int] | None = None,
    ) -> Worker:
        workers = self._workers
        if workers[index].kind != kind:
            await workers.close_environment(workers[index])
        worker, factory = workers[index], self._factories[kind]
        if worker.environment is None:
            build = partial(_build, is_scored=self._is_scored, seed=seed)
            alone = bool(seed) and not workers.isolated
            worker.environment = await workers.call(
                worker, name_of(factory), build, factory, session=session, alone=alone
            )
            worker.kind = kind
        return worker

    async def _inspect(self, kind: str | None) -> EnvironmentSpec:
        try:
            worker = await self._with_instance(0, kind)
            factory = self._factories[kind]
            spec: EnvironmentSpec = await self._workers.call(worker, "Its class", _spec, factory)
        except CallError as error:
            raise UserError(f"{error.for_user} Mend that --environment.") from None
        return spec


class _LocalInstance(Instance):
    def __init__(
        self, session: "Session", spec: EnvironmentSpec, workers: Workers, worker: Worker
    ) -> None:
        super().__init__(session)
        self._spec, self._workers, self._worker = spec, workers, worker
        self.is_game, self._total = spec.is_game, 0.0

    async def reset(self) -> Messages:
        """A group's resets start from one random state."""
        session, isolated = self.session, self._workers.isolated
        reset = partial(
            _reset,
            kind=self._worker.kind,
            seed=session.group_seed,
            game_seed=task_seed(session) if self.is_game else 0,
            isolated=isolated,
        )
        messages: Messages = await self._call("reset", reset, session=session, alone=not isolated)
        return messages

    async def step(self, action: str) -> Content:
        step = partial(_step, action=action)
        result: tuple[Content, float, bool] = await self._call("step", step, session=self.session)
        observation, reward, self.is_over = result
        self._total, self.moves = self._total + reward, self.moves + 1
        return observation

    async def score(self) -> None:
        session, spec = self.session, self._spec
        if spec.has_get_reward:
            session.reward = await self._call("get_reward", _get_reward)
            if self._total and self._total != session.reward:
                self._workers.say_once(
                    f"Warning: {spec.name}.get_reward gives the reward, in place of the sum over "
                    "the steps. To train on that sum, rename it _get_reward."
                )
        elif spec.is_single_use and not self.is_over:  # a 0 could beat a game that was lost
            session.fail(
                f"{spec.name} was not over after {len(session.turns)} turns, so it gave no "
                "reward. Raise --max-turns to the game's own limit.",
                at_fault=True,
            )
        elif spec.is_game:
            self.give_sum(self._total)

    async def _call(self, method: str, function: Callable[..., Any], **how: Any) -> Any:
        name = f"{self._spec.name}.{method}"
        return await self._workers.call(self._worker, name, function, name, self.row, **how)


def task_seed(session: "Session") -> Any:
    """The row's, or else the group's: even in training and odd when held out, so never alike."""
    if (own := session.prompt.row.columns.get("seed")) not in (None, ""):
        return int(own) if str(own).isdecimal() else own
    drawn = int(np.random.SeedSequence(session.group_seed).generate_state(1)[0])
    return drawn // 4 * 2 + session.group_seed[-1]


def opening(row: Row, observation: Content, gap: str = "") -> Messages:
    """The row's messages, with the first observation at the end of the last, after `gap`."""
    chat = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    if observation is None:
        return chat
    content: Any = chat[-1]["content"]
    if isinstance(observation, str):
        more = (gap if content and observation[:1].strip() else "") + observation
        content = content + (more if isinstance(content, str) else as_parts(more))
    else:
        content = [*as_parts(content), *observation]
    return [*chat[:-1], chat[-1] | {"content": content}]


def as_content(name: str, observation: Any) -> Content:
    """What the model reads of it."""
    try:
        content = result_content(observation)
        return observation if are_text_parts(observation) else content
    except Exception as error:
        cause = f"It returned {error}." if isinstance(error, NotText) else error
        raise UserError(f"{name} must return text, an image or None. {cause}") from None


def step_reward(name: str, value: Any, row: Row) -> float:
    """None adds nothing to the sum, and NaN leaves the episode unscored."""
    reward = 0.0 if value is None else as_reward(name, value, row)
    return math.nan if reward is None else reward


def _build(host: Host, factory: Callable[[], Any], is_scored: bool, seed: list[int] | None) -> Any:
    """With a `seed`, a factory that chooses a game at random chooses one for the whole group."""
    with seeded_generators(seed) if seed else nullcontext():
        environment = host.invoke(name_of(factory), factory)
    if not callable(getattr(environment, "reset", None)):
        raise UserError(f"The environment {name_of(factory)} needs a method reset(self, **row).")
    kind = game_type(environment, is_scored)
    host.environment, host.game = environment, kind and kind(environment, host.invoke)
    return host.export(environment)


def _spec(host: Host, factory: Callable[[], Any]) -> EnvironmentSpec:
    environment, kind, game = host.environment, type(host.environment), host.game
    # Of the class, since looking at the object would run its properties.
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not game]
    tools = [getattr(environment, n) for n in names if not n.startswith("_") and n not in NOT_TOOLS]
    signature = game.keywords() if game else inspect.signature(environment.reset)
    parameters = [  # without annotations or the defaults' values, which may not pickle
        inspect.Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else None)
        for p in signature.parameters.values()
    ]
    # A game's class may be a library's, and its settings are then in the factory.
    code = fingerprint({"class": kind} | ({"": factory} if game and factory is not kind else {}))
    has_get_reward = hasattr(kind, "get_reward")
    if game:
        has_get_reward = has_get_reward and _needs_no_arguments(environment.get_reward)
        try:
            game.check()
        except UserError:
            with suppress(CallError):  # one that was never reset may have nothing to close
                host.close_environment()
            raise
    return EnvironmentSpec(
        game.name if game else kind.__name__,
        "".join(code.values()),
        list(map(tool_schema, tools)),
        has_reward=has_get_reward or bool(game),
        is_game=bool(game),
        reset=inspect.Signature(parameters),
        has_get_reward=has_get_reward,
        is_single_use=bool(game and game.is_single_use),
    )


def _needs_no_arguments(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True


def _reset(
    host: Host,
    name: str,
    row: Row,
    kind: str | None,
    seed: list[int],
    game_seed: Any,
    isolated: bool,
) -> Messages:
    """Only in a process of its own do the generators stay seeded for the episode."""
    host.forget_exports()
    if isolated:
        seed_generators(seed)
    with nullcontext() if isolated else seeded_generators(seed):
        if host.game:
            value = host.game.reset(_offered(row, kind) | {"seed": game_seed})
        else:
            reset = partial(call_with, host.environment.reset, _offered(row, kind))
            value = host.invoke(name, reset)
    content = None if value is None else as_content("The environment's reset", value)
    if not (host.game or isinstance(content, list) or isinstance(value, str | list | None)):
        raise UserError(
            "The environment's reset must return text, an image or None. It returned a value of "
            f"the type {type(value).__name__}."
        )
    return opening(row, content, "\n\n" if host.game else "")


def _step(host: Host, name: str, row: Row, action: str) -> tuple[Content, float, bool]:
    observation, reward, is_over = host.game.step(action)
    content = "" if is_over or observation is None else as_content(name, observation)
    return content, step_reward(name, reward, row), is_over


def _get_reward(host: Host, name: str, row: Row) -> float | None:
    return as_reward(name, host.invoke(name, host.environment.get_reward), row)


def _offered(row: Row, kind: str | None) -> dict[str, Any]:
    return {"prompt": row.prompt} | {
        k: x for k, x in row.columns.items() if k != COLUMN or not kind
    }
