"""Which curves are drawn, their axes, and their shapes in a box of 100 by 100."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from grpo.report.summary import MAX_NAMED_CURVES, NAMED_CURVES, Point, RunSummary

MAX_DOTS = 30  # more than this would hide the line

# In the page's order: a metric or a prefix of metrics -> its title and its meaning.
CURVES = {
    "held_out": ("Held-out reward", "Mean over the held-out rows"),
    "held_out_change": ("Held-out change", "Since step 0, with its 95% interval"),
    "reward": ("Training reward", "Mean over the sampled answers"),
    "reward/": ("Reward: ", "Mean of this function alone"),
    "tied_fraction": ("Zero-variance groups", "Equal rewards give no signal"),
    "truncated_fraction": ("Truncated answers", "Those that ran out of tokens"),
    "answer_tokens": ("Answer length", "Mean, in tokens"),
    "turns": ("Turns", "Calls of the model in an episode"),
    "tool_calls": ("Tool calls", "Mean in an episode"),
    "tool_errors": ("Tool errors", "Calls that were malformed, unknown, raised or timed out"),
    "entropy": ("Entropy", "Near 0, the answers stop varying"),
    "kl": ("KL", "Distance from the reference model, per token"),
    "clip_fraction": ("Clipped tokens", "Those whose gradient the clip removed"),
    "lr": ("Learning rate", "At the first update of each step"),
    "update_kl": ("KL of an update", "The default learning rate keeps it small"),
    "grad_norm": ("Gradient norm", "Before it is clipped"),
    "failed_fraction": ("Failed episodes", "The agent or the environment raised or timed out"),
    "unscored_fraction": ("Unscored answers", "No function gave a reward"),
    "staleness": ("Staleness", "Mean age of the trained tokens, in steps"),
    "skipped_updates": ("Skipped updates", "The gradient was not finite"),
    "resampled_groups": ("Resampled groups", "Zero-variance groups that were replaced"),
    "spread/": ("Spread: ", "Standard deviation within a group"),
    "logged/": ("Logged: ", "From log_metric"),
}
ONLY_IF_NOT_ZERO = (
    "failed_fraction",
    "unscored_fraction",
    "staleness",
    "skipped_updates",
    "resampled_groups",
    "tool_calls",
    "tool_errors",
)
FULL_SCALE = ("tied_fraction", "truncated_fraction", "unscored_fraction", "failed_fraction")
PERCENT = (*FULL_SCALE, "clip_fraction")


@dataclass(frozen=True)
class Axis:
    """Linear, including 0, with ticks on round numbers."""

    ticks: list[Decimal]  # it starts at the first
    end: Decimal

    def position(self, value: float | Decimal) -> float:
        """In percent of the axis's length."""
        low, high = self.ticks[0], self.end
        return round(float((Decimal(value) - low) / (high - low) * 100), 2)

    def labels(self, percent: bool = False) -> list[tuple[float, str]]:
        return [
            (self.position(tick), _label(tick * 100) + "%" if percent else _label(tick))
            for tick in self.ticks
        ]


def axis_over(values: Iterable[float], whole: bool = False) -> Axis:
    """With `whole`, for steps, ticks are integers and the axis ends at the largest value."""
    ends = [Decimal(f"{value:.12g}") for value in (0, *values)]  # drops binary rounding
    low, high = min(ends), max(ends)
    if low == high:
        high = Decimal(1)
    least = max((high - low) / 5, Decimal(whole))
    power = Decimal(1).scaleb(least.adjusted())
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    end = high if whole else math.ceil(high / gap) * gap
    return Axis([i * gap for i in range(math.floor(low / gap), math.floor(end / gap) + 1)], end)


def _label(tick: Decimal) -> str:
    tick = tick.normalize()
    if not -3 <= tick.adjusted() < 6:
        return f"{tick:e}".replace("+", "")
    return f"{(tick / 1000).normalize():f}k" if tick.adjusted() >= 3 else f"{tick:f}"


@dataclass(frozen=True)
class Trace:
    """One run's curve, as SVG paths."""

    run: int
    line: str
    band: str
    dots: str


@dataclass(frozen=True)
class Chart:
    title: str
    meaning: str
    x_labels: list[tuple[float, str]]
    y_labels: list[tuple[float, str]]
    traces: list[Trace]
    merged: bool  # some points stand for several steps
    forks: list[tuple[int, float]]  # the run, and the position on the axis of steps


def charts_of(runs: Sequence[RunSummary]) -> list[Chart]:
    steps = axis_over(
        [run.last_step for run in runs]
        + [run.last_eval.step for run in runs if run.last_eval]
        + [fork.step for run in runs for fork in run.forks],
        whole=True,
    )
    charts = []
    for key, (title, meaning) in CURVES.items():
        for name in _names(runs, key):
            curves = {i: run.curves[name] for i, run in enumerate(runs) if name in run.curves}
            stretches = {i: series.stretches() for i, series in curves.items()}
            points = [point for each in stretches.values() for part in each for point in part]
            values = [value for p in points for value in (p.low, p.mean, p.high)]
            if name in ONLY_IF_NOT_ZERO and not any(values):
                continue
            y = axis_over([*values, 1] if name in FULL_SCALE else values)
            charts.append(
                Chart(
                    title + name.removeprefix(key)[:80],
                    meaning,
                    steps.labels(),
                    y.labels(percent=name in PERCENT),
                    [_trace(i, each, steps, y) for i, each in stretches.items()],
                    merged=any(series.width > 1 for series in curves.values()),
                    forks=[
                        (i, steps.position(fork.step)) for i in curves for fork in runs[i].forks
                    ],
                )
            )
    return charts


def some_are_left_out(runs: Sequence[RunSummary]) -> bool:
    too_many = any(len(_starting_with(runs, key)) > MAX_NAMED_CURVES for key in NAMED_CURVES)
    return too_many or any(run.curves_left_out for run in runs)


def _names(runs: Sequence[RunSummary], key: str) -> list[str]:
    if key not in NAMED_CURVES:
        return [key] if any(key in run.curves for run in runs) else []
    names = _starting_with(runs, key)
    if key == "reward/" and len(names) == 1:
        return []  # it has the shape of the total
    return names[:MAX_NAMED_CURVES]


def _starting_with(runs: Sequence[RunSummary], prefix: str) -> list[str]:
    return list(dict.fromkeys(n for run in runs for n in run.curves if n.startswith(prefix)))


def _trace(run: int, stretches: list[list[Point]], x: Axis, y: Axis) -> Trace:
    def path(corners: Iterable[tuple[float, float]]) -> str:
        return "M" + " ".join(f"{x.position(s):g},{100 - y.position(v):.4g}" for s, v in corners)

    few = sum(map(len, stretches)) <= MAX_DOTS
    line = band = dots = ""
    for points in stretches:
        line += path((p.step, p.mean) for p in points)
        if any(p.low < p.high for p in points):
            highs, lows = [(p.step, p.high) for p in points], [(p.step, p.low) for p in points]
            band += path(highs + lows[::-1]) + "Z"
        if few or len(points) == 1:
            dots += "".join(path([(p.step, p.mean)]) + "h0" for p in points)
    return Trace(run, line, band, dots)
