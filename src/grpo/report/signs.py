"""Signs of reward hacking. The reward may change at a fork, so each side is searched alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from grpo.report.gap import RewardGap, Scales, find_gap
from grpo.report.phrases import MIN_GROUPS, Phrase, find_phrases
from grpo.report.summary import RunSummary
from grpo.storage import schema
from grpo.storage.parsing import read_lines
from grpo.storage.reading import Extent, read_evaluations, read_extent
from grpo.storage.schema import EvalStep, HeldOutSample, Sample, StepMetrics, TrainingSample

# Of each stretch, the search for phrases reads about this much.
MAX_SAMPLES = 8_000
MAX_BYTES = 10_000_000
MIN_READ_GROUPS = 60  # however long they are


@dataclass(frozen=True)
class Stretch:
    """The steps from one fork to the next."""

    first: int
    last: int
    groups: int
    groups_read: int  # 0 if there are too few to search
    phrases: list[Phrase]
    gap: RewardGap | None

    @property
    def has_sign(self) -> bool:
        unasked = any(not phrase.is_asked_for for phrase in self.phrases)
        return unasked or bool(self.gap and self.gap.finding == "sign")


class _Scores:
    """The range of some samples' rewards, and the functions that gave them."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._rewards: set[float] = set()
        self.names: set[str] = set()
        self.add(samples)

    def add(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            self._rewards |= {sample.reward} if sample.reward is not None else set()
            self.names |= {name for name, score in sample.rewards.items() if score is not None}

    @property
    def range(self) -> tuple[float, float]:
        """Rewards that never varied are taken to lie between 0 and 1."""
        ends = self._rewards if len(self._rewards) > 1 else {0.0, 1.0, *self._rewards}
        return min(ends), max(ends)


def find_signs(run: RunSummary, groups: Sequence[Extent]) -> list[Stretch]:
    cuts = sorted({0, run.last_step, *(f.step for f in run.forks if f.step < run.last_step)})
    lines = read_lines(run.folder / schema.METRICS, StepMetrics)
    rewards = {line.step: r for line in lines if (r := line.values.get("reward")) is not None}
    held_out = _Scores(read_lines(run.folder / schema.EVAL_SAMPLES, HeldOutSample))
    evaluations = _latest_curve(run)
    judges_apart = run.is_judged or bool(run.settings.get("eval_reward"))
    stretches = []
    for start, end in pairwise(cuts):
        own = [group for group in groups if start < group.step <= end]
        chosen, training = _choose(own), _Scores()
        samples = _read(run, chosen, training)
        phrases = find_phrases(samples) if (is_enough := len(chosen) >= MIN_GROUPS) else []
        training.add(sample for group in samples for sample in group)
        later = {key for fork in run.forks if fork.step >= end for key in fork.changed}
        is_same = not (judges_apart or any("reward" in key for key in later))
        scales = Scales(
            training.range, held_out.range, is_same and training.names <= held_out.names
        )
        gap = find_gap(rewards, [each for each in evaluations if start <= each.step <= end], scales)
        stretches.append(Stretch(start + 1, end, len(own), len(chosen) * is_enough, phrases, gap))
    return stretches


def _choose(groups: Sequence[Extent]) -> Sequence[Extent]:
    """More densely at the start, where most is learnt."""
    if len(groups) <= MIN_READ_GROUPS:
        return groups
    size, lines = groups[-1].offset - groups[0].offset, sum(group.lines for group in groups)
    share = min(MAX_BYTES / size, MAX_SAMPLES / lines)
    if share >= 1:
        return groups
    count = max(MIN_READ_GROUPS, int(share * len(groups)))
    rest = len(groups) - count
    return [groups[i + round(rest * (i / (count - 1)) ** 2)] for i in range(count)]


def _read(run: RunSummary, groups: Sequence[Extent], scores: _Scores) -> Iterator[Sequence[Sample]]:
    for group in groups:
        if samples := read_extent(run.folder / schema.SAMPLES, group, TrainingSample):
            scores.add(samples)
            yield samples


def _latest_curve(run: RunSummary) -> list[EvalStep]:
    """The evaluations since step 0 was last logged, with an interval that can be trusted.

    If it was logged again after some steps, those had other code, so it is left out.
    """
    curve: list[EvalStep] = []
    for line, each in enumerate([] if run.no_verdict else read_evaluations(run.folder)):
        if not each.step:
            forked_here = any(not fork.step for fork in run.forks) and line <= len(run.forks)
            curve = [each] if not line or (forked_here and len(curve) == 1) else []
        elif each.interval and each.change is not None:
            # An interval that excludes 0 has no clear verdict if many rows lost their score.
            is_unfair = (
                each.verdict == "no clear change" and each.interval[0] * each.interval[1] > 0
            )
            curve += [] if is_unfair else [each]
    return curve
