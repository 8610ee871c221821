"""Read what a reward function returns, and refuse what is no reward."""

import inspect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from grpo.errors import UserError
from grpo.records import Row

MAX_REWARD = 1e100  # leaves room to add and square rewards in float64


def listed(result: Any, count: int) -> Any:
    """As a list, if it is any kind of sequence. A generator does its work only here."""
    if hasattr(result, "tolist"):  # numpy, torch and their kin; a masked entry becomes None
        is_column = tuple(getattr(result, "shape", ())) == (count, 1)
        return (result[:, 0] if is_column else result).tolist()
    unordered = isinstance(result, str | bytes | Mapping | set | frozenset)
    if unordered or inspect.isawaitable(result) or not isinstance(result, Iterable):
        return result
    return list(result if isinstance(result, Sequence) else itertools.islice(result, 2 * count))


def one_for_each(name: str, values: Any, count: int) -> list[Any]:
    if not isinstance(values, list) or len(values) != count:
        got = f"a list of {len(values)}" if isinstance(values, list) else f"{values!r:.80}"
        raise UserError(
            f"The reward {name} returned {got} for {count} completions. "
            "It must return a list with one number for each."
        )
    return values


def score_and_details(name: str, result: Any, row: Row) -> tuple[Any, dict[str, Any]]:
    """Of a verl function, which returns a number or a dict with "score"."""
    if not isinstance(result, Mapping):
        return result, {}
    if "score" not in result:
        raise UserError(
            f"The reward {name} returned the keys {list(result)!r:.80} for an answer to "
            f"{row.source}. Put the reward under the key 'score'."
        )
    return result["score"], {str(key): value for key, value in result.items() if key != "score"}


def as_reward(name: str, value: Any, row: Row) -> float | None:
    if np.ma.isMaskedArray(value) and value.size == 1 and np.ma.is_masked(value):
        return None  # item() would give the hidden value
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
