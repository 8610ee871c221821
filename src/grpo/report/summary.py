"""A run directory, reduced to a summary of bounded size."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from grpo.config.settings import JUDGE, PYTHON_OBJECT
from grpo.report.examples import Start, read_start
from grpo.storage import schema
from grpo.storage.parsing import damaged, read_lines
from grpo.storage.reading import (
    read_evaluations,
    read_record,
    read_result,
    read_settings,
    require_run,
)
from grpo.storage.schema import (
    Comparison,
    EvalStep,
    Fork,
    Header,
    NoVerdict,
    RunWarning,
    StepMetrics,
)

# Users name these, and so there can be any number of them.
NAMED_CURVES = ("reward/", "spread/", "logged/")
MAX_NAMED_CURVES = 24  # of each of the three
MAX_WARNINGS = 30
MAX_POINTS = 200  # in a curve


@dataclass(slots=True)
class Point:
    """One value, or the mean and the extremes of several in a row."""

    step: float
    mean: float
    low: float
    high: float
    count: int = 1

    def absorb(self, other: Self) -> None:
        self.count += other.count
        share = other.count / self.count
        self.step += (other.step - self.step) * share
        self.mean += (other.mean - self.mean) * share
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)


class Series:
    """A curve of any length, in bounded memory."""

    def __init__(self) -> None:
        self.width = 1  # lines of the log in each point; it doubles whenever the points run out
        self._points: dict[int, Point] = {}

    def add(self, line: int, point: Point) -> None:
        """`line` is the index in the log, from 0. One that is skipped leaves a gap in the curve."""
        while line // self.width >= MAX_POINTS:
            self.width *= 2
            old, self._points = self._points, {}
            for index, each in old.items():
                self._put(index // 2, each)
        self._put(line // self.width, point)

    def stretches(self) -> list[list[Point]]:
        """The points, split at the gaps."""
        stretches: list[list[Point]] = []
        for index, point in self._points.items():
            if index - 1 not in self._points:
                stretches.append([])
            stretches[-1].append(point)
        return stretches

    def _put(self, index: int, point: Point) -> None:
        if index in self._points:
            self._points[index].absorb(point)
        else:
            self._points[index] = point


@dataclass
class RunSummary:
    folder: Path
    name: str
    settings: dict[str, Any]
    evaluation: Comparison | None  # None until the run has finished
    start: Start | None
    no_verdict: str = ""  # why a finished run has none
    forks: list[Fork] = field(default_factory=list)
    last_step: int = 0
    last_eval: EvalStep | None = None
    curves: dict[str, Series] = field(default_factory=dict)
    curves_left_out: bool = False
    warnings: list[tuple[RunWarning, int]] = field(default_factory=list)  # each with its count
    warnings_left_out: int = 0

    @property
    def is_judged(self) -> bool:
        """Whether the judge is among the rewards of its held-out rows."""
        rewards = self.settings.get("eval_reward") or self.settings.get("reward")
        return isinstance(rewards, list) and JUDGE in rewards


def read_run(folder: Path, name: str) -> RunSummary:
    require_run(folder)
    result, header = read_result(folder), read_record(folder / schema.HEADER, Header)
    run = RunSummary(
        folder,
        name,
        read_settings(folder),
        result if isinstance(result, Comparison) else None,
        read_start(folder / schema.EVAL_SAMPLES),
        no_verdict=result.reason if isinstance(result, NoVerdict) else "",
        forks=header.forks,
    )
    for name in header.method_code:  # an object has no path
        key, _, used = name.partition(" ")
        key = "objective_class" if key == "objective" else key
        if run.settings.get(key) == PYTHON_OBJECT:
            run.settings[key] = used
    _add_metrics(run)
    if not run.no_verdict:
        _add_held_out(run)
    _add_warnings(run)
    return run


def _add_metrics(run: RunSummary) -> None:
    path = run.folder / schema.METRICS
    kinds: Counter[str] = Counter()
    for line, metrics in enumerate(read_lines(path, StepMetrics)):
        if metrics.step <= run.last_step:
            raise damaged(path, f"step {metrics.step} comes after step {run.last_step}")
        run.last_step = step = metrics.step
        for name, value in metrics.values.items():
            if value is None:
                continue
            if name not in run.curves:
                kind = next(filter(name.startswith, NAMED_CURVES), "")
                if kind and kinds[kind] == MAX_NAMED_CURVES:
                    run.curves_left_out = True
                    continue
                kinds[kind] += 1
                run.curves[name] = Series()
            run.curves[name].add(line, Point(step, value, value, value))


def _add_held_out(run: RunSummary) -> None:
    rewards, changes = Series(), Series()
    for line, each in enumerate(read_evaluations(run.folder)):
        run.last_eval = each
        if each.reward is None:
            continue
        if each.step == 0:  # a second line for it replaces the first
            rewards, changes = Series(), Series()
            changes.add(line, Point(0, 0, 0, 0))
        elif each.change is not None and each.interval:
            changes.add(line, Point(each.step, each.change, *each.interval))
        rewards.add(line, Point(each.step, each.reward, each.reward, each.reward))
    if rewards.stretches():
        run.curves["held_out"] = rewards
    if run.last_eval and run.last_eval.step and changes.stretches():
        run.curves["held_out_change"] = changes


def _add_warnings(run: RunSummary) -> None:
    """Warnings that differ only in their numbers count as one, so that a rare one stands out."""
    kinds: dict[str, tuple[RunWarning, int]] = {}
    for warning in read_lines(run.folder / schema.WARNINGS, RunWarning):
        kind = re.sub(r"(?<!\w)\d[\d.,]*", "", warning.message)
        if kind in kinds or len(kinds) < MAX_WARNINGS:
            first, count = kinds.get(kind, (warning, 0))
            kinds[kind] = first, count + 1
        else:
            run.warnings_left_out += 1
    run.warnings = list(kinds.values())
