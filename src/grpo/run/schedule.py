"""A run's learning-rate schedule, also after its length has changed."""

import math

from grpo.config.settings import Config
from grpo.errors import UserError
from grpo.records import RateSchedule
from grpo.storage.schema import Progress, Schedule

SPENT = 0.025  # of the peak. Further steps below this rate would look healthy and learn nothing.


def rate_schedule(config: Config, stored: Schedule | None = None) -> RateSchedule:
    points = (stored or _from_step(config, 0)).model_dump()
    total = config.steps * _updates_per_step(config)
    return RateSchedule(config.lr_schedule, total, floor=config.min_lr_share, **points)


def resumed_schedule(progress: Progress, config: Config) -> Schedule | None:
    """For a run whose length may have changed. The rate goes on from where it was."""
    old = config.model_copy(update={"steps": progress.origin.settings["steps"]})
    schedule, same_length = progress.schedule, old.steps == config.steps
    has_restarted = same_length and schedule and schedule.rises_from  # the command is repeated
    if config.restart_schedule and not has_restarted:
        return _from_step(config, progress.step)
    if same_length or not progress.step:
        return schedule
    schedule, last = schedule or _from_step(old, 0), progress.step * _updates_per_step(config) - 1
    if last < schedule.peaks_at or config.lr_schedule == "constant":
        return None if schedule == _from_step(config, 0) else schedule
    share = rate_schedule(old, schedule).share(last)
    if config.min_lr_share < SPENT and share < SPENT and config.steps > old.steps:
        raise UserError(
            f"The {config.lr_schedule} schedule of {config.out} has fallen to {share:.2%} of its "
            f"peak, so steps up to {config.steps} would learn nothing. Add --restart-schedule to "
            "warm up and fall again over the steps that are left."
        )
    return schedule.model_copy(update={"falls_from": last, "top": share})


def describe_schedule(config: Config, progress: Progress) -> list[str]:
    """A warning, if the run's new length leaves its rate below the peak for good."""
    schedule = progress.schedule
    if config.steps <= progress.origin.settings["steps"] or not schedule or schedule.top == 1:
        return []
    return [
        f"The rate goes on from {schedule.top:.0%} of its peak, and falls until step "
        f"{config.steps}. To start from the peak again, add --restart-schedule."
    ]


def _from_step(config: Config, finished_steps: int) -> Schedule:
    each, warmup = _updates_per_step(config), config.warmup_steps
    first, total = finished_steps * each, config.steps * each
    peak = first + math.ceil(round(warmup * (each if warmup >= 1 else total - first), 9))
    return Schedule(rises_from=first, peaks_at=peak, falls_from=peak, top=1.0)


def _updates_per_step(config: Config) -> int:
    return config.updates_per_batch * config.mini_batches
