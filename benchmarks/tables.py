"""Results as Markdown tables. The seeds of one trainer on one workload are taken together."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from trainers import PHASES, TRAINERS
from workloads import WORKLOADS

Result = dict[str, Any]  # of one process, from `trainers.measure`
Runs = dict[str, dict[str, list[Result]]]  # by workload and trainer; the baseline comes first


def by_workload(results: Sequence[Result]) -> Runs:
    runs: Runs = {}
    for workload in WORKLOADS:
        for trainer in TRAINERS:
            for result in sorted(results, key=lambda result: result["seed"]):
                if (result["workload"], result["trainer"]) == (workload, trainer):
                    runs.setdefault(workload, {}).setdefault(trainer, []).append(result)
    return runs


def values(seeds: Sequence[Result], name: str) -> list[float]:
    return [value for result in seeds for value in result[name]]


def mean(seeds: Sequence[Result], name: str) -> float:
    return fmean(values(seeds, name))


def speed(trainers: dict[str, list[Result]], trainer: str) -> float:
    """As a multiple of the baseline's."""
    return mean(next(iter(trainers.values())), "seconds") / mean(trainers[trainer], "seconds")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def report(runs: Runs) -> str:
    peak = max(r.get("peak_flops", 0) for w in runs.values() for t in w.values() for r in t)
    totals, phases, curves = [], [], []
    for workload, trainers in runs.items():
        for trainer, seeds in trainers.items():
            seconds, names = values(seeds, "seconds"), [workload, trainer]
            spread = f"{fmean(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
            sizes = (
                f"{max(values(seeds, 'peak_bytes')) / 1e9:.1f}",
                f"{mean(seeds, 'answer_tokens') * seeds[0]['answers']:.0f}",
            )
            totals.append(
                [*names, len(seconds), spread, f"{speed(trainers, trainer):.1f}x", *sizes]
            )
            times = [f"{mean(seeds, f'{phase}_seconds'):.2f}" for phase in PHASES]
            if trainer == "grpo":
                least = [fmean(step[p] for step in values(seeds, "floors")) for p in PHASES]
                times = [f"{own} ({floor:.2f})" for own, floor in zip(times, least, strict=True)]
            start_up = f"{fmean(result['start_up_seconds'] for result in seeds):.0f}"
            share = mean(seeds, "flop") / fmean(seconds) / peak if trainer == "grpo" else None
            phases.append([*names, *times, start_up, f"{share:.0%}" if share else ""])
            if WORKLOADS[workload].seeds > 1:
                curve = [fmean(step) for step in zip(*(r["reward"] for r in seeds), strict=True)]
                by_seed = ", ".join(f"{fmean(result['reward']):.2f}" for result in seeds)
                curves.append([*names, " ".join(f"{reward:.2f}" for reward in curve), by_seed])
    names = ["Workload", "Trainer"]
    measures = ["Steps", "Seconds per step", "Speed", "Peak GB", "Tokens sampled per step"]
    parts = [*(f"{phase.title()} (floor)" for phase in PHASES), "Start-up", "Share of peak"]
    tables = [table(names + measures, totals), table(names + parts, phases)]
    if peak:
        tables.append(f"Peak: {peak / 1e9:.0f} GFLOP/s")
    if curves:
        tables.append(table([*names, "Reward at each step", "Mean reward of each seed"], curves))
    return "\n\n".join(tables)
