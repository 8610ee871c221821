"""Call reward functions by TRL's convention, and check what they return."""

import asyncio
import copy
import inspect
import math
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo.errors import UserError, describe
from grpo.records import Rollout, Row, TrainerState
from grpo.rewards.loading import BUILT_IN, RewardFunction
from grpo.rewards.number import require_numbers

MAX_REWARD = 1e100  # leaves room to add and square rewards in float64
_SUPPLIED = (
    *("prompts", "completions", "completion_ids", "truncated"),
    *("trainer_state", "log_metric", "log_extra"),
)


@dataclass(frozen=True)
class Scores:
    rewards: list[dict[str, float | None]]  # for each answer, by function
    metrics: dict[str, list[float]]  # what the functions passed to log_metric
    extras: dict[str, list[Any]]  # and to log_extra


class Rewards:
    def __init__(self, functions: Mapping[str, RewardFunction], *datasets: Sequence[Row]) -> None:
        """`datasets` hold all the rows that will be scored. A missing column is refused now."""
        rows = [row for dataset in datasets for row in dataset]
        self._functions, self._columns = functions, _columns_of(rows)
        self._loop: asyncio.AbstractEventLoop | None = None  # kept: async clients bind to one
        if clash := set(self._columns) & set(_SUPPLIED) - {"completion_ids"}:
            raise UserError(
                f"Rename the data column {min(clash)!r}: rewards get an argument of that name."
            )
        for dataset in datasets:
            for name, function in functions.items():
                _require_arguments(name, function, dataset)
        if any(function in BUILT_IN.values() for function in functions.values()):
            require_numbers(rows)

    def score(
        self,
        rows: Sequence[Row],
        rollouts: Sequence[Rollout],
        texts: Sequence[str],
        state: TrainerState,
    ) -> Scores:
        """`rows`, `rollouts` and `texts` have one entry for each answer."""
        scores = Scores([{} for _ in rows], defaultdict(list), defaultdict(list))
        lists = {column: [row.columns.get(column) for row in rows] for column in self._columns}
        lists["prompts"] = [row.prompt for row in rows]
        lists["completions"] = [
            text if isinstance(row.prompt, str) else [{"role": "assistant", "content": text}]
            for row, text in zip(rows, texts, strict=True)
        ]
        lists["completion_ids"] = [list(rollout.answer_ids) for rollout in rollouts]
        lists["truncated"] = [rollout.truncated for rollout in rollouts]
        hooks = {
            "trainer_state": state,
            "log_metric": lambda name, value: scores.metrics[name].append(float(value)),
            "log_extra": lambda column, values: scores.extras[column].extend(values),
        }
        for name, function in self._functions.items():
            keywords = _accepted(function, self._columns)
            # Copies, so that a function which edits its arguments cannot edit the data.
            arguments = {k: hooks[k] if k in hooks else copy.deepcopy(lists[k]) for k in keywords}
            values = _one_for_each(name, self._call(name, arguments), len(rows))
            for rewards, value, row in zip(scores.rewards, values, rows, strict=True):
                rewards[name] = _as_reward(name, value, row)
        return scores

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        try:
            result = self._functions[name](**arguments)
            if inspect.isawaitable(result):
                self._loop = self._loop or asyncio.new_event_loop()
                result = self._loop.run_until_complete(result)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"The reward {name} raised {describe(error)} ({frame.filename}, line "
                f"{frame.lineno}). Have it return a low score for an answer that it cannot read."
            ) from None
        return result


def _columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row.columns))


def _accepted(function: RewardFunction, columns: Sequence[str]) -> list[str]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return [keyword for keyword in (*_SUPPLIED, *columns) if takes_all or keyword in parameters]


def _require_arguments(name: str, function: RewardFunction, rows: Sequence[Row]) -> None:
    columns = _columns_of(rows)
    try:
        inspect.signature(function).bind(**dict.fromkeys(_accepted(function, columns)))
    except TypeError as error:
        raise UserError(
            f"The reward {name} cannot be called: {error}. It can take prompts, completions and "
            f"the data's other columns: {columns} at {rows[0].source}. "
            "Rename the column or the argument."
        ) from None


def _one_for_each(name: str, result: Any, count: int) -> Sequence[Any]:
    values = result.tolist() if hasattr(result, "tolist") else result  # numpy and torch
    is_list = isinstance(values, list | tuple)
    if not is_list or len(values) != count:
        got = f"a list of {len(values)}" if is_list else f"{values!r:.80}"
        raise UserError(
            f"The reward {name} returned {got} for {count} completions. "
            "It must return a list with one number for each."
        )
    return list(values)


def _as_reward(name: str, value: Any, row: Row) -> float | None:
    try:
        reward = math.nan if value is None else math.fsum([value])  # unlike float(), refuses "1"
    except (TypeError, ValueError, OverflowError):
        reward = math.inf
    if abs(reward) > MAX_REWARD:
        raise UserError(
            f"The reward {name} returned {value!r:.80} for an answer to {row.source}. "
            f"It must return a number within ±{MAX_REWARD:g}, or None to leave an answer unscored."
        )
    return None if math.isnan(reward) else reward
