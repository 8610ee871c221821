"""Turn what an earlier format stored into today's records. No other code tells formats apart.

Files are migrated as they are read, and stay as they are on the disk. A field or a setting that an
earlier format lacks needs nothing here if its default is what that format did.
"""

import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo.config.settings import NO_IMAGES
from grpo.core.formulas import group_advantages
from grpo.records import Conventions, mean
from grpo.storage import schema
from grpo.storage.parsing import damaged, intact_lines, read_json, read_lines, validated
from grpo.storage.schema import EvalStep, Evaluation, MemoryPlan, Progress, TrainingSample

_FORMAT_2 = Conventions(
    causal_lm_class=True,
    trains_all_layers=True,
    reads_row_options=False,
    ends_at_template_token=False,
    parses_replies=False,
    merges_repeated_rows=False,
)


def migrate(path: Path, content: Any) -> Any:
    """`content` is what was read from a run's file: its table, its lines, or a group of samples."""
    run = path.parent
    match path.name:
        case schema.CONFIG if content:
            return {"method": "grpo"} | content  # format 1 knew no other
        case schema.PROGRESS:
            return _progress(path, content)
        case schema.SAMPLES if _is_format_1(run):
            return _with_advantages(content)
        case schema.EVAL_STEPS if _is_format_1(run):
            return _first_and_last_evaluation(run)
        case schema.RESULT if _is_format_1(run) and isinstance(content, dict):
            return content | {"change_from_cut_offs": _change_from_truncation(run)}
    return content


def _progress(path: Path, content: Any) -> Progress:
    progress = validated(path, Progress, content)
    origin, stored = progress.origin, content["origin"]
    origin.settings.setdefault("base_precision", "float32")
    if "processor_kwargs" not in origin.settings:  # it began before images were read
        origin.settings.setdefault("image_column", NO_IMAGES)
    if "conventions" not in stored and stored.get("began_in_format", 2) == 2:
        origin.conventions = _FORMAT_2
    if "default_lr_falls" not in stored.get("conventions", {}):
        origin.conventions = replace(origin.conventions, default_lr_falls=False)
    if "memory_plan" not in stored:
        origin.memory_plan = validated(path, MemoryPlan, _plan_from_settings(origin.settings))
    if (best := progress.best) and not progress.best_scores:  # format 3 kept only their mean
        rewards = [best.choosing_reward] * len(progress.before)
        progress.best_scores = Evaluation(step=best.step, rewards=rewards)
    if "log_checksums" not in content:  # format 2: a log is intact if all its lines are valid
        progress.checksummed = False
        for name in progress.log_bytes.keys() & schema.GROWING:
            log, checksum = path.parents[2] / name, 0
            for line in intact_lines(log, progress) if log.exists() else []:
                checksum = zlib.crc32(line, checksum)
            progress.log_checksums[name] = checksum
    return progress


def _plan_from_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Before there were memory plans, sampling and training had the same fixed budget."""
    given = settings.get("memory_budget")
    budget = int(given * 1e9) if isinstance(given, int | float) else None
    return {
        "device": settings.get("device", "cpu"),
        "gradient_checkpointing": settings.setdefault("gradient_checkpointing", False),
        "pass_budget": budget,
        "engine_budget": budget,
    }


def _is_format_1(run: Path) -> bool:
    path = run / schema.HEADER
    return validated(path, schema.Header, read_json(path)).format_version == 1


def _with_advantages(group: list[TrainingSample]) -> list[TrainingSample]:
    """GRPO's own, with unscored answers left out of the baseline."""
    rewards = [sample.reward for sample in group if sample.reward is not None]
    advantages = iter(group_advantages([rewards])[0] if rewards else [])
    for sample in group:
        sample.advantage = 0.0 if sample.reward is None else float(next(advantages))
    return group


def _first_and_last_evaluation(run: Path) -> list[EvalStep]:
    """Format 1 evaluated only before and after training, and kept both in its result."""
    path = run / schema.RESULT
    if not (path.is_file() and path.stat().st_size):
        return []
    end = validated(path, schema.Change, read_json(path))
    steps = (line.step for line in read_lines(run / schema.METRICS, schema.StepMetrics))
    return [
        EvalStep(step=0, reward=end.before, interval=None, verdict=None),
        EvalStep(
            step=max(steps, default=0),
            reward=end.after,
            change=end.change,
            interval=end.interval,
            verdict=end.verdict,
        ),
    ]


def _change_from_truncation(run: Path) -> float:
    """As `compare` finds it: a mean over prompts, in which rows that ended alike count as 0."""
    path, before, by_prompt = run / schema.EVAL_SAMPLES, {}, defaultdict(list)
    for row in read_lines(path, schema.HeldOutSample):
        if row.when == "before":
            before[row.group] = row
        elif (old := before.get(row.group)) and old.reward is not None and row.reward is not None:
            change = row.reward - old.reward if row.truncated != old.truncated else 0.0
            by_prompt[tuple(str(row.prompt).casefold().split())].append(change)
    if (found := mean(map(mean, by_prompt.values()))) is None:
        raise damaged(path, "it has no row that was scored before and after training")
    return found
