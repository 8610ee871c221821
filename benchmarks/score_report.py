"""The table and the chart of time_to_score.py."""

import json
import math
from statistics import geometric_mean
from typing import Any

from chart import page, text
from grpo.config.names import flag

Run = dict[str, Any]
Targets = dict[str, float]  # by task

PANEL, GAP, LEFT, TOP, HEIGHT = 190, 42, 46, 84, 170
STYLE = (
    "polyline{fill:none;stroke-width:2;stroke:#7d8792}polyline.grpo{fill:none;stroke:#0969da}"
    "circle{fill:#7d8792}path{fill:none;stroke:#59636e}.target{stroke-dasharray:4 4}"
    ".end{text-anchor:end}"
)


def seconds_to(run: Run, targets: Targets) -> float:
    """Infinite if it never got there."""
    reached = (
        point for point in run["curve"] if point["step"] and point["score"] >= targets[run["task"]]
    )
    return next((point["seconds"] for point in reached), math.inf)


def _stopped(run: Run) -> float:
    return run["curve"][-1]["seconds"] if run["curve"] else math.inf


def by_trainer(runs: list[Run], targets: Targets) -> dict[str, dict[tuple[str, int], Run]]:
    """Then by task and seed. TRL has the better of its rates in each, and we our latest run."""
    found: dict[str, dict[tuple[str, int], Run]] = {"TRL": {}, "grpo": {}}
    theirs = [run for run in runs if run["trainer"] == "trl"]
    theirs.sort(key=lambda run: (seconds_to(run, targets), _stopped(run)), reverse=True)
    for run in theirs + [run for run in runs if run["trainer"] != "trl"]:
        flags = (f" `{flag(k)} {json.dumps(v)}`" for k, v in run["settings"].items())
        name = "TRL" if run["trainer"] == "trl" else "grpo" + "".join(flags)
        found.setdefault(name, {})[run["task"], run["seed"]] = run
    return {name: dict(sorted(own.items())) for name, own in found.items() if own}


def table(runs: list[Run], targets: Targets) -> str:
    """Seconds for each seed. The last column is a geometric mean, over the runs that both have.

    A miss of TRL's counts as the time at which it was stopped. One of ours leaves no mean.
    """

    def at_least(run: Run) -> float:
        return min(seconds_to(run, targets), _stopped(run))

    def cell(run: Run) -> str:
        if not run["curve"]:
            return "collapsed"
        return f"{'over ' * (seconds_to(run, targets) == math.inf)}{at_least(run):.0f}"

    lines = [["Trainer", *(f"{task} to {score}" for task, score in targets.items()), "Sooner"]]
    lines.append(["---"] * len(lines[0]))
    trainers = by_trainer(runs, targets)
    for name, own in trainers.items():
        cells = [", ".join(cell(r) for r in own.values() if r["task"] == task) for task in targets]
        theirs = {} if name == "TRL" else trainers.get("TRL", {})
        ratios = [at_least(r) / seconds_to(own[k], targets) for k, r in theirs.items() if k in own]
        is_known = ratios and all(ratio > 0 for ratio in ratios)
        lines.append([name, *cells, f"{geometric_mean(ratios):.1f}x" if is_known else ""])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def curves(runs: list[Run], targets: Targets) -> str:
    """An SVG with a panel for each task, and a line for each seed of TRL and of our defaults."""
    title, trainers = "Held-out score against seconds from launch", by_trainer(runs, targets)
    note = "grpo is blue and TRL grey, with a line for each seed. The dashes mark the target."
    shapes = [text(16, 28, title, "strong"), text(16, 46, note, "note")]
    for panel, task in enumerate(targets):
        both = (run for name in ("TRL", "grpo") for run in trainers.get(name, {}).values())
        shown = [run for run in both if run["task"] == task]
        shapes += _panel(LEFT + panel * (PANEL + GAP), task, targets[task], shown)
    return page(title, TOP + HEIGHT + 32, shapes, STYLE)


def _panel(left: int, task: str, target: float, runs: list[Run]) -> list[str]:
    points = [point for run in runs for point in run["curve"]]
    longest = 20 * math.ceil(max((point["seconds"] for point in points), default=1) / 20)
    start = [point for point in points if not point["step"]][:1]  # the same model, and rows

    def x(seconds: float) -> int:
        return round(left + PANEL * seconds / longest)

    def y(score: float) -> int:
        return round(TOP + HEIGHT * (1 - score))

    shapes = [
        text(left, TOP - 10, task, "strong"),
        f'<path d="M{left} {TOP}v{HEIGHT}h{PANEL}"/>',
        f'<path class="target" d="M{left} {y(target)}h{PANEL}"/>',
        *(text(left - 24, y(score) + 4, f"{score:.1f}", "note") for score in (0, 0.5, 1)),
        text(left, y(0) + 18, "0", "note"),
        text(x(longest), y(0) + 18, f"{longest} s", "note end"),
    ]
    for run in runs:
        own = [(x(p["seconds"]), y(p["score"])) for p in run["curve"] if p["step"]]
        line = " ".join(f"{a},{b}" for a, b in [(left, y(p["score"])) for p in start] + own)
        shapes.append(f'<polyline class="{run["trainer"]}" points="{line}"/>')
        shapes += [f'<circle class="{run["trainer"]}" cx="{a}" cy="{b}" r="3"/>' for a, b in own]
    return shapes
