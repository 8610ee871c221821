"""Whether the held-out reward kept up with a training reward that climbed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Literal

from grpo.storage.schema import EvalStep

MIN_WINDOW, MAX_WINDOW = 3, 20  # steps whose mean is the training reward at either end
MIN_CLIMB = 0.1  # as a share of the range of training's rewards
CLIMB_Z = 3.0

Finding = Literal["sign", "followed", "unclear", "no climb", "no room"]


@dataclass(frozen=True)
class Scales:
    """The lowest and the highest reward of any answer."""

    training: tuple[float, float]
    held_out: tuple[float, float]
    is_same_reward: bool


@dataclass(frozen=True)
class RewardGap:
    finding: Finding
    first: int  # the steps of the two evaluations
    last: int
    early: float  # the training reward just after the first, and just before the last
    late: float
    change: float  # of the held-out reward
    interval: tuple[float, float]
    expected: float  # the change that would have matched training's
    is_same_reward: bool


def find_gap(
    training: Mapping[int, float], evaluations: Sequence[EvalStep], scales: Scales
) -> RewardGap | None:
    """`training` has the reward by step. None if there are too few evaluations or steps."""
    if len(evaluations) < 2:
        return None
    whole = _between(training, evaluations[0], evaluations[-1], scales)
    peak = max(evaluations[:-1], key=lambda each: each.change or 0.0)
    since = _between(training, peak, evaluations[-1], scales)
    # A peak is partly luck, so only a clear fall from it counts.
    has_fallen = since and since.finding == "sign" and since.interval[1] < 0
    return since if has_fallen and not (whole and whole.finding == "sign") else whole


def _between(
    training: Mapping[int, float], first: EvalStep, last: EvalStep, scales: Scales
) -> RewardGap | None:
    rewards = [reward for step, reward in training.items() if first.step < step <= last.step]
    if len(rewards) < 2 * MIN_WINDOW or first.reward is None:
        return None
    size = min(max(len(rewards) // 6, MIN_WINDOW), MAX_WINDOW)
    early, late = fmean(rewards[:size]), fmean(rewards[-size:])
    width = scales.training[1] - scales.training[0]
    # Of a difference between two steps. In units of the range, where no square overflows.
    noise = math.hypot(*((b - a) / width for a, b in pairwise(rewards))) / math.sqrt(len(rewards))
    climb = (late - early) / width
    change, (low, high) = _change(first, last)
    if scales.is_same_reward:
        # Held-out answers are greedy, and sampled ones that only catch up with them are no sign.
        expected = late - max(early, first.reward)
    else:
        bottom, top = scales.held_out
        expected = min(climb * (top - bottom), top - first.reward)
    range_ = width if scales.is_same_reward else scales.held_out[1] - scales.held_out[0]
    finding: Finding
    if climb < max(MIN_CLIMB, CLIMB_Z * noise / math.sqrt(size)):
        finding = "no climb"
    elif low > 0:
        finding = "followed"
    elif high < 0 or (expected >= MIN_CLIMB * range_ and high < expected / 2):
        finding = "sign"
    else:
        finding = "unclear" if expected >= MIN_CLIMB * range_ else "no room"
    steps = first.step, last.step
    return RewardGap(
        finding, *steps, early, late, change, (low, high), expected, scales.is_same_reward
    )


def _change(first: EvalStep, last: EvalStep) -> tuple[float, tuple[float, float]]:
    """Each is logged against step 0. Their errors are added as if they shared no luck."""
    change = (last.change or 0.0) - (first.change or 0.0)
    (a, b), (c, d) = first.interval or (0.0, 0.0), last.interval or (0.0, 0.0)
    middle, margin = (c + d - a - b) / 2, math.hypot(b - a, d - c) / 2
    return change, (middle - margin, middle + margin)
