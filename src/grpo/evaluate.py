"""Compare the same held-out prompts before and after training."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from grpo.data import prompt_key
from grpo.errors import UserError
from grpo.records import Group


@dataclass(frozen=True)
class Comparison:
    before: float
    after: float
    interval: tuple[float, float]  # 95%, of after - before
    rows: int  # scored both times
    verdict: str
    truncated_before: float
    truncated_after: float


def compare(before: Sequence[Group], after: Sequence[Group]) -> Comparison:
    """Each group holds one answer. Rows with the same prompt count as one observation."""
    by_prompt = defaultdict(list)
    for old, new in zip(before, after, strict=True):
        pair = old.answers[0].reward, new.answers[0].reward
        if pair[0] is not None and pair[1] is not None:
            by_prompt[prompt_key(old.row)].append((pair[0], pair[1]))
    if not by_prompt:
        raise UserError(
            "No held-out row could be judged: the rewards were None for each, before or after "
            "training. Have a reward return a number, such as 0, for a wrong answer."
        )
    old_rewards, new_rewards = np.array([np.mean(pairs, axis=0) for pairs in by_prompt.values()]).T
    low, high = paired_interval(old_rewards, new_rewards)
    return Comparison(
        before=float(old_rewards.mean()),
        after=float(new_rewards.mean()),
        interval=(low, high),
        rows=sum(map(len, by_prompt.values())),
        verdict="better" if low > 0 else "worse" if high < 0 else "no clear change",
        truncated_before=_truncated_fraction(before),
        truncated_after=_truncated_fraction(after),
    )


def paired_interval(before: ArrayLike, after: ArrayLike) -> tuple[float, float]:
    """A 95% normal interval for the mean of after - before.

    Two made-up pairs join the data: the largest gain and the largest loss that the range of the
    rewards allows. Without them, a few rows that all moved alike would claim certainty.
    """
    rewards = np.array([before, after], dtype=np.float64)
    span = np.ptp(rewards) or 1.0
    changes = np.append(rewards[1] - rewards[0], [span, -span])
    margin = NormalDist().inv_cdf(0.975) * changes.std(ddof=1) / np.sqrt(len(changes))
    return float(changes.mean() - margin), float(changes.mean() + margin)


def _truncated_fraction(groups: Sequence[Group]) -> float:
    return float(np.mean([group.answers[0].rollout.truncated for group in groups]))
