"""Compare the same held-out prompts before and after training."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from grpo.data import prompt_key
from grpo.errors import UserError
from grpo.records import Group, first_failure, varies
from grpo.runs.schema import Change, Comparison, Verdict

MAX_SCORED_ONCE = 0.05  # as a share of the rows that are compared


class NothingToJudge(UserError):
    pass


class _Pair(NamedTuple):
    prompt: str
    before: float
    after: float
    same_ending: bool  # cut off both times, or neither


def compare(before: Sequence[Group], after: Sequence[Group]) -> Comparison:
    """Each group holds one answer. Rows with the same prompt count as one observation."""
    pairs, scored_once = [], 0
    for old_group, new_group in zip(before, after, strict=True):
        (old,), (new,) = old_group.episodes, new_group.episodes
        if old.reward is not None and new.reward is not None:
            same_ending = old.truncated == new.truncated
            pairs.append(_Pair(prompt_key(old_group.row), old.reward, new.reward, same_ending))
        scored_once += [old.reward, new.reward].count(None) == 1
    if not pairs and (failure := first_failure([*after, *before])):
        raise NothingToJudge(f"No held-out row could be judged, since episodes failed. {failure}")
    if not pairs:
        raise NothingToJudge(
            "No held-out row could be judged: the rewards were None for each, before or after "
            "training. Have a reward return a number, such as 0, for a wrong answer."
        )
    # Training decided which rows dropped out, so if many did, the rest are no fair sample.
    fair = scored_once <= MAX_SCORED_ONCE * len(pairs)
    alike = [pair for pair in pairs if pair.same_ending]
    endings = _change([p._replace(after=p.before) if p.same_ending else p for p in pairs], fair)
    return Comparison(
        **dict(_change(pairs, fair)),
        rows_scored_once=scored_once,
        truncated_before=_truncated_fraction(before),
        truncated_after=_truncated_fraction(after),
        change_from_cut_offs=endings.after - endings.before,
        same_ending=_change(alike, fair) if alike else None,
    )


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
