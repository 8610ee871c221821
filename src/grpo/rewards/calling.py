"""Call reward functions by TRL's convention, and check what they return."""

import copy
import inspect
import itertools
import math
import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from grpo.errors import UserError
from grpo.records import Episode, Messages, Row, TrainerState
from grpo.rewards.arguments import SUPPLIED, choose_keywords, columns_of
from grpo.rewards.blame import explain
from grpo.rewards.loading import BuiltIn, RewardFunction
from grpo.rewards.waiting import Waiter

MAX_REWARD = 1e100  # leaves room to add and square rewards in float64


@dataclass(frozen=True)
class RewardResults:
    rewards: list[dict[str, float | None]]  # for each episode, by function
    # What the functions passed to log_metric and to log_extra.
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    @property
    def logged(self) -> list[dict[str, Any]]:
        """`extras`, for each episode."""
        return [
            {name: values[i] for name, values in self.extras.items() if i < len(values)}
            for i in range(len(self.rewards))
        ]


_Sample = tuple[Row, Episode]


class Rewards:
    def __init__(self, functions: Mapping[str, RewardFunction], *datasets: Sequence[Row]) -> None:
        """`datasets` hold all the rows that will be scored. A missing column is refused now."""
        tables = [(rows[0].source, columns_of(rows)) for rows in datasets if rows]
        columns = {column for _, present in tables for column in present}
        if clash := columns & set(SUPPLIED) - {"completion_ids"}:
            raise UserError(
                f"Rename the data column {min(clash)!r}: rewards get an argument of that name."
            )
        self._functions, self._waiter = functions, Waiter()
        self._keywords = {name: choose_keywords(name, f, tables) for name, f in functions.items()}
        for name, function in functions.items():
            if isinstance(function, BuiltIn):
                values, rows = self._keywords[name].values, itertools.chain(*datasets)
                function.require([replace(row, columns=values(row)) for row in rows])

    def score(
        self, rows: Sequence[Row], episodes: Sequence[Episode], state: TrainerState
    ) -> RewardResults:
        """Call every function on all the episodes. `rows` has one entry for each episode."""
        samples = list(zip(rows, episodes, strict=True))
        texts = [episode.completion for episode in episodes]
        scores = RewardResults([{} for _ in rows])
        for name, outcome in self._run(list(self._functions), samples, state, scores).items():
            if isinstance(outcome, BaseException):
                retry = partial(self._retry, name, samples, state)
                raise UserError(explain(name, outcome, retry, rows, texts)) from outcome
            values = _one_for_each(name, outcome, len(rows))
            for rewards, value, row in zip(scores.rewards, values, rows, strict=True):
                rewards[name] = _as_reward(name, value, row)
        return scores

    def _retry(self, name: str, samples: list[_Sample], state: TrainerState, part: range) -> object:
        return self._run([name], [samples[i] for i in part], state, RewardResults([]))[name]

    def _run(
        self, names: list[str], samples: list[_Sample], state: TrainerState, log: RewardResults
    ) -> dict[str, Any]:
        """Each function's result or exception. The async ones run together, after the others."""
        outcomes: dict[str, Any] = {}
        try:
            for name in names:
                arguments = self._arguments(name, samples, state, log)
                try:
                    outcomes[name] = _listed(self._functions[name](**arguments), len(samples))
                except (Exception, SystemExit) as error:
                    return {name: error}
            pending = [name for name in names if inspect.isawaitable(outcomes[name])]
            results = self._waiter.wait([_awaited(outcomes.pop(n), len(samples)) for n in pending])
        finally:
            for unstarted in filter(inspect.iscoroutine, outcomes.values()):
                unstarted.close()
        outcomes |= zip(pending, results, strict=True)
        return {name: outcomes[name] for name in names}

    def _arguments(
        self, name: str, samples: list[_Sample], state: TrainerState, log: RewardResults
    ) -> dict[str, Any]:
        keywords = self._keywords[name]
        values = [keywords.values(row) for row, _ in samples]
        lists: dict[str, list[Any]] = {
            "prompts": [row.prompt for row, _ in samples],
            "completions": [_completion(row, episode) for row, episode in samples],
            "completion_ids": [list(episode.sampled_ids) for _, episode in samples],
            "truncated": [episode.truncated for _, episode in samples],
            **{keyword: [each[keyword] for each in values] for keyword in keywords.columns},
        }
        hooks = {
            "trainer_state": state,
            "log_metric": lambda name, value: log.metrics[name].append(float(value)),
            "log_extra": lambda column, values: log.extras[column].extend(values),
        }
        # Copies, so that a function which edits its arguments cannot edit the data.
        return {
            k: hooks[k] if k in hooks else copy.deepcopy(lists[k])
            for k in (*keywords.supplied, *keywords.columns)
        }


@contextmanager
def seeded_generators(seeds: list[int]) -> Iterator[None]:
    """Seed the global generators for a while, so that a reward's draws depend on no earlier call.

    Only users' code draws from those. The sampler and the order of the rows have their own.
    """
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            restore.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield


def _completion(row: Row, episode: Episode) -> str | Messages:
    """Text for a text prompt, and messages for a chat."""
    if isinstance(row.prompt, str):
        return episode.completion
    return episode.messages or [{"role": "assistant", "content": episode.completion}]


async def _awaited(awaitable: Any, count: int) -> Any:
    return _listed(await awaitable, count)


def _listed(result: Any, count: int) -> Any:
    """As a list, if it is any kind of sequence. A generator does its work only here."""
    if hasattr(result, "tolist"):  # numpy, torch and their kin
        is_column = tuple(getattr(result, "shape", ())) == (count, 1)
        return (result[:, 0] if is_column else result).tolist()
    unordered = isinstance(result, str | bytes | Mapping | set | frozenset)
    if unordered or inspect.isawaitable(result) or not isinstance(result, Iterable):
        return result
    return list(result if isinstance(result, Sequence) else itertools.islice(result, 2 * count))


def _one_for_each(name: str, values: Any, count: int) -> list[Any]:
    if not isinstance(values, list) or len(values) != count:
        got = f"a list of {len(values)}" if isinstance(values, list) else f"{values!r:.80}"
        raise UserError(
            f"The reward {name} returned {got} for {count} completions. "
            "It must return a list with one number for each."
        )
    return values


def _as_reward(name: str, value: Any, row: Row) -> float | None:
    try:
        number = value.item() if hasattr(value, "item") else value
        reward = math.nan if number is None else math.fsum([number])  # unlike float(), refuses "1"
    except (TypeError, ValueError, OverflowError, RuntimeError):
        reward = math.inf
    if abs(reward) > MAX_REWARD:
        raise UserError(
            f"The reward {name} returned {value!r:.80} for an answer to {row.source}. "
            f"It must return a number within ±{MAX_REWARD:g}, or None to leave an answer unscored."
        )
    return None if math.isnan(reward) else reward
