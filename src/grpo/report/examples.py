"""Choose the answers that the page shows, without picking the flattering ones."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from pathlib import Path
from typing import TypeVar

from grpo.core.formulas import group_advantages
from grpo.report.texts import ShownHeldOut, ShownSample, digest
from grpo.storage.reading import damaged, offset_of_step, read_lines

PAIRS = 10
GROUPS_PER_STEP = 2
ANSWERS_PER_GROUP = 8
OUTCOMES = ("improved", "worse", "same", "unscored")

Item = TypeVar("Item")


@dataclass(frozen=True)
class Pair:
    before: ShownHeldOut
    after: ShownHeldOut

    @property
    def outcome(self) -> str:
        old, new = self.before.reward, self.after.reward
        if old is None or new is None:
            return "unscored"
        if math.isclose(old, new, rel_tol=1e-12):  # 0.1 + 0.2 is no gain on 0.3
            return "same"
        return "improved" if new > old else "worse"


@dataclass
class Pairs:
    counts: Counter[str] = field(default_factory=Counter)  # of all rows, by outcome
    improved_by_finishing: int = 0  # cut off before, and not after
    same_ending: int = 0  # scored both times, and cut off both times or neither
    shown: list[Pair] = field(default_factory=list)


@dataclass(frozen=True)
class Start:
    """Digests of the held-out rows before training, in any order. They tell runs apart."""

    prompts: int
    answers: int
    rewards: int


@dataclass(frozen=True)
class ShownGroup:
    answers: list[tuple[ShownSample, int]]  # the best first, each with its number of copies
    size: int
    tied: bool


@dataclass(frozen=True)
class ShownStep:
    stage: str
    step: int
    groups: list[ShownGroup]
    total: int
    tied: int


def read_start(path: Path) -> Start | None:
    prompts = answers = rewards = 0
    for row in _held_out(path, "before"):
        prompts += row.question
        answers += digest([row.question, row.completion.digest])
        rewards += digest([row.question, row.reward])
    return Start(prompts, answers, rewards) if prompts else None


def read_pairs(path: Path) -> Pairs:
    """Every outcome that occurs is shown, about in its share. A hash of the prompt picks rows."""
    pairs, afters = Pairs(), _held_out(path, "after")
    candidates: dict[str, dict[int, Pair]] = {outcome: {} for outcome in OUTCOMES}
    for before in _held_out(path, "before"):
        after = next(afters, None)
        if after is None or after.question != before.question:
            raise damaged(path, f"held-out row {before.group} has no answer after training")
        pair = Pair(before, after)
        pairs.counts[pair.outcome] += 1
        if pair.outcome == "improved" and before.truncated and not after.truncated:
            pairs.improved_by_finishing += 1
        if pair.outcome != "unscored" and before.truncated == after.truncated:
            pairs.same_ending += 1
        kept = candidates[pair.outcome]
        # An environment's tasks may share one prompt.
        kept.setdefault(before.question + bool(before.ending) * digest(before.group), pair)
        if len(kept) > PAIRS:
            del kept[max(kept)]
    if next(afters, None):
        raise damaged(path, "it has more answers after training than before")
    for outcome, kept in candidates.items():
        if kept:
            places = math.ceil(PAIRS * pairs.counts[outcome] / pairs.counts.total())
            pairs.shown += [kept[key] for key in sorted(kept)[:places]]
    return pairs


def read_steps(path: Path, last_step: int) -> list[ShownStep]:
    """The first, middle and last step. Only their lines are read."""
    stages = {(1 + last_step) // 2: "Middle", last_step: "Late", 1: "Early"} if last_step else {}
    steps = [_read_step(path, stages[step], step) for step in sorted(stages)]
    return [step for step in steps if step.groups]


def _held_out(path: Path, when: str) -> Iterator[ShownHeldOut]:
    return (row for row in read_lines(path, ShownHeldOut) if row.when == when)


def _read_step(path: Path, stage: str, step: int) -> ShownStep:
    lines = read_lines(path, ShownSample, offset_of_step(path, step))
    shown: list[ShownGroup] = []
    total = tied = 0
    for _, members in groupby(takewhile(lambda s: s.step == step, lines), lambda s: s.group):
        answers = list(members)
        if "advantage" not in answers[0].model_fields_set:
            _add_advantages(answers)
        group = _condense(answers)
        shown = sorted([*shown, group], key=lambda group: group.tied)[:GROUPS_PER_STEP]
        total, tied = total + 1, tied + group.tied
    return ShownStep(stage, step, shown, total, tied)


def _add_advantages(answers: Sequence[ShownSample]) -> None:
    rewards = [answer.reward for answer in answers if answer.reward is not None]
    advantages = iter(group_advantages([rewards])[0] if rewards else [])
    for answer in answers:
        answer.advantage = 0.0 if answer.reward is None else float(next(advantages))


def _condense(answers: Sequence[ShownSample]) -> ShownGroup:
    copies: dict[object, list[ShownSample]] = {}
    for answer in sorted(answers, key=lambda a: math.inf if a.reward is None else -a.reward):
        key = answer.completion, answer.truncated, answer.advantage, *answer.rewards.values()
        copies.setdefault((key, answer.transcript), []).append(answer)
    distinct = [(same[0], len(same)) for same in copies.values()]
    tied = len({answer.reward for answer in answers} - {None}) < 2
    return ShownGroup(_spaced(distinct, ANSWERS_PER_GROUP), len(answers), tied)


def _spaced(items: list[Item], count: int) -> list[Item]:
    """At most `count`, evenly spaced, with the first and the last."""
    if len(items) <= count:
        return items
    return [items[i * (len(items) - 1) // (count - 1)] for i in range(count)]
