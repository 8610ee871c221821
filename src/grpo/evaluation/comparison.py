"""Compare the same held-out prompts before and after training."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from grpo.data import prompt_key
from grpo.data.columns import ABSENT, find_path, paths_of, value_at
from grpo.data.prompts import plain
from grpo.errors import UserError
from grpo.evaluation.pairwise import count_outcomes
from grpo.records import Episode, Group, Row, first_failure, reward_names, varies
from grpo.rewards.failures import with_failure_rewards
from grpo.rewards.relative import WHAT_INSTEAD
from grpo.storage.schema import Change, Comparison, Part, Verdict

MAX_SCORED_ONCE = 0.05  # as a share of the rows that are compared
MAX_VALUES = 100  # in a column of --eval-by


class NothingToJudge(UserError):
    pass


class _Pair(NamedTuple):
    prompt: str
    before: float
    after: float
    same_ending: bool  # truncated both times, or neither


def compare(before: Sequence[Group], after: Sequence[Group]) -> Comparison:
    """Each group holds one answer. Rows with the same prompt count as one observation."""
    pairs, scored_once = _pairs(*side_by_side(before, after), lambda episode: episode.reward)
    if not pairs and (judged := count_outcomes(after)) and judged.unjudged:
        raise NothingToJudge("No held-out row could be judged, since the judge gave no scores.")
    if not pairs and (failure := first_failure([*after, *before])):
        raise NothingToJudge(f"No held-out row could be judged, since episodes failed. {failure}")
    if not pairs:
        raise NothingToJudge(
            "No held-out row could be judged: the rewards were None for each, before or after "
            "training. Have a reward return a number, such as 0, for a wrong answer. If it "
            f"compares a group: {WHAT_INSTEAD}"
        )
    fair = _is_fair(pairs, scored_once)
    alike = [pair for pair in pairs if pair.same_ending]
    endings = _change([p._replace(after=p.before) if p.same_ending else p for p in pairs], fair)
    return Comparison(
        **dict(_change(pairs, fair)),
        rows_scored_once=scored_once,
        truncated_before=_truncated_fraction(before),
        truncated_after=_truncated_fraction(after),
        change_from_cut_offs=endings.after - endings.before,
        same_ending=_change(alike, fair) if alike else None,
        judge=count_outcomes(after),
    )


def change_between(before: Sequence[Group], after: Sequence[Group]) -> Change | None:
    pairs, scored_once = _pairs(*side_by_side(before, after), lambda episode: episode.reward)
    return _change(pairs, _is_fair(pairs, scored_once)) if pairs else None


def side_by_side(
    before: Sequence[Group], after: Sequence[Group]
) -> tuple[list[Group], list[Group]]:
    """A failure gets the same reward at both ends, and no episode at either gets less."""
    both = with_failure_rewards([*before, *after], evaluates=True)
    return both[: len(before)], both[len(before) :]


def rewards_of(groups: Sequence[Group]) -> list[float | None]:
    return [group.episodes[0].reward for group in groups]


def by_reward(before: Sequence[Group], after: Sequence[Group]) -> dict[str, Part]:
    before, after = side_by_side(before, after)

    def part(name: str) -> Part | None:
        return _part(before, after, lambda episode: episode.named_rewards.get(name))

    return {name: found for name in reward_names(after) if (found := part(name))}


def by_value(before: Sequence[Group], after: Sequence[Group], column: str) -> dict[str, Part]:
    before, after = side_by_side(before, after)

    def part(indices: list[int]) -> Part | None:
        old, new = ([groups[index] for index in indices] for groups in (before, after))
        return _part(old, new, lambda episode: episode.reward)

    indices = indices_by_value([group.row for group in after], column)
    return {value: found for value in indices if (found := part(indices[value]))}


def indices_by_value(rows: Sequence[Row], column: str) -> dict[str, list[int]]:
    if (path := find_path(rows, column)) is None:
        raise UserError(
            f"--eval-by is {column!r}, but beside the prompt the held-out rows have only "
            f"{paths_of(rows)!r:.400}. Name one of those."
        )
    indices = defaultdict(list)
    for index, row in enumerate(rows):
        value = plain(value_at(row.columns, path))
        indices["(empty)" if value in (None, ABSENT, "") else str(value)].append(index)
    return {v: indices[v] for v in sorted(indices, key=lambda v: v.zfill(20) if v.isdigit() else v)}


def require_columns(rows: Sequence[Row], columns: Sequence[str]) -> None:
    for column in columns:
        if (count := len(indices_by_value(rows, column))) > MAX_VALUES:
            raise UserError(
                f"--eval-by {column} has {count} values, and the limit is {MAX_VALUES}. "
                "Name a column of categories."
            )


def _pairs(
    before: Sequence[Group], after: Sequence[Group], score: Callable[[Episode], float | None]
) -> tuple[list[_Pair], int]:
    """(the rows that were scored both times, the number of those scored once)"""
    pairs, scored_once = [], 0
    for old_group, new_group in zip(before, after, strict=True):
        (old,), (new,) = old_group.episodes, new_group.episodes
        first, last = score(old), score(new)
        if first is not None and last is not None:
            same_ending = old.truncated == new.truncated
            pairs.append(_Pair(prompt_key(old_group.row), first, last, same_ending))
        scored_once += [first, last].count(None) == 1
    return pairs, scored_once


def _is_fair(pairs: Sequence[_Pair], scored_once: int) -> bool:
    """Training decided which rows dropped out, so if many did, the rest are no fair sample."""
    return scored_once <= MAX_SCORED_ONCE * len(pairs)


def _part(
    before: Sequence[Group], after: Sequence[Group], score: Callable[[Episode], float | None]
) -> Part | None:
    pairs, scored_once = _pairs(before, after, score)
    if not pairs:
        return None
    scores = {each for pair in pairs for each in (pair.before, pair.after)}
    return Part(**dict(_change(pairs, _is_fair(pairs, scored_once))), pass_or_fail=scores <= {0, 1})


def _change(pairs: Sequence[_Pair], fair: bool) -> Change:
    by_prompt = defaultdict(list)
    for pair in pairs:
        by_prompt[pair.prompt].append((pair.before, pair.after))
    before, after = np.array([np.mean(rewards, axis=0) for rewards in by_prompt.values()]).T
    low, high = paired_interval(before, after)
    unclear = low <= 0 <= high or not fair or not varies([*before, *after])
    verdict: Verdict = "no clear change" if unclear else "better" if low > 0 else "worse"
    return Change(
        before=before.mean(),
        after=after.mean(),
        interval=(low, high),
        rows=len(pairs),
        verdict=verdict,
    )


def paired_interval(before: ArrayLike, after: ArrayLike) -> tuple[float, float]:
    """A 95% t interval for the mean of after - before.

    Two made-up pairs join the data: the largest gain and the largest loss that the range of the
    rewards allows. Without them, a few rows that all moved alike would claim certainty.
    """
    rewards = np.array([before, after], dtype=np.float64)
    span = np.ptp(rewards) or 1.0
    changes = np.append(rewards[1] - rewards[0], [span, -span])
    margin = _t_quantile(len(changes) - 1) * changes.std(ddof=1) / np.sqrt(len(changes))
    return float(max(changes.mean() - margin, -span)), float(min(changes.mean() + margin, span))


def _t_quantile(degrees: int) -> float:
    """Student's 97.5% point, by its series around the normal's. Within 1% from 4 degrees on."""
    z = NormalDist().inv_cdf(0.975)
    return z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)


def _truncated_fraction(groups: Sequence[Group]) -> float:
    return float(np.mean([group.episodes[0].truncated for group in groups]))
