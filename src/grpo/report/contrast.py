"""How several runs differ, and when their rewards cannot be compared."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

from grpo.report.summary import RunSummary


def differing_settings(runs: Sequence[RunSummary]) -> dict[str, list[Any]]:
    """One value for each run, and None where it has none."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "out")
    table = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {key: values for key, values in table.items() if _vary(values)}


def cautions(runs: Sequence[RunSummary]) -> list[str]:
    found = []
    if sides := _sides(runs, lambda run: run.start and run.start.prompts):
        found.append(
            f"The runs were judged on different held-out prompts ({sides}), so their held-out "
            "rewards cannot be compared. Give them the same --eval-data."
        )
    if sides := _sides(runs, _rewards) or _sides(runs, _reward_names):
        found.append(
            f"The runs have different reward functions or weights ({sides}), so a higher reward "
            "in one does not mean a better model."
        )
    elif sides := _rewarded_differently(runs):
        found.append(
            f"The runs gave different rewards to the same answers before training ({sides}). The "
            "reward's code or the data's other columns differ, or the reward is random."
        )
    if sides := _sides(runs, lambda run: run.settings.get("max_new_tokens")):
        found.append(
            f"The runs have different --max-new-tokens ({sides}), which can move the reward by "
            "itself."
        )
    if unknown := ", ".join(run.name for run in runs if not run.start):
        found.append(
            f"Some runs hold no held-out answers ({unknown}), so their prompts could not be "
            "compared."
        )
    return found


def _sides(runs: Sequence[RunSummary], view: Callable[[RunSummary], object]) -> str:
    """Such as "a, b against c", or "" if all agree. A run whose view is empty takes no side."""
    sides: dict[str, list[str]] = {}
    for run in runs:
        if seen := view(run):
            sides.setdefault(repr(seen), []).append(run.name)
    return " against ".join(map(", ".join, sides.values())) if len(sides) > 1 else ""


def _rewarded_differently(runs: Sequence[RunSummary]) -> str:
    starts = [(run.name, run.start) for run in runs if run.start]
    for (first, a), (second, b) in combinations(starts, 2):
        if a.answers == b.answers and a.rewards != b.rewards:
            return f"{first} against {second}"
    return ""


def _rewards(run: RunSummary) -> list[str]:
    """Each function with its weight, in any order."""
    functions, weights = run.settings.get("reward"), run.settings.get("reward_weight")
    if judging := run.settings.get("eval_reward"):
        functions, weights = judging, None
    if not isinstance(functions, list):
        functions = [functions] if functions else []
    if not isinstance(weights, list) or not weights:
        weights = [1.0] * len(functions)
    return sorted(map(repr, zip(functions, weights, strict=False)))


def _reward_names(run: RunSummary) -> list[str]:
    """The settings do not tell one Python object from another, but their names may."""
    return sorted(name for name in run.curves if name.startswith("reward/"))


def _vary(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values)
