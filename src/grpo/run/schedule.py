"""A run's learning-rate schedule, also after a resume or a branch has changed it."""

import math

from grpo.config.settings import Config
from grpo.errors import UserError
from grpo.records import RateSchedule
from grpo.storage.schema import Course, Progress, Schedule

SPENT = 0.025  # of the peak. Further steps below this rate would look healthy and learn nothing.
COURSE = ("steps", "lr_schedule", "min_lr_share")
RATES = (*COURSE, "warmup_steps", "updates_per_batch", "mini_batches")


def rate_schedule(config: Config, stored: Schedule | None = None) -> RateSchedule:
    points = (stored or _from_step(config, 0)).model_dump()
    total = config.steps * _updates_per_step(config)
    return RateSchedule(config.lr_schedule, total, floor=config.min_lr_share, **points)


def rate_schedules(config: Config, progress: Progress) -> list[tuple[float, RateSchedule]]:
    """Each with the last step that it is for."""
    earlier = [
        (each.until, rate_schedule(config.model_copy(update={"steps": each.steps}), each.schedule))
        for each in progress.courses
    ]
    return [*earlier, (math.inf, rate_schedule(config, progress.schedule))]


def follow_resumes(progress: Progress, latest: Progress, config: Config) -> None:
    """A branch that leaves the rates alone takes those that its parent went on to have."""
    was_resumed = any(course.until >= progress.step for course in latest.courses)
    if was_resumed and _same_rates(latest, config) and not config.restart_schedule:
        progress.schedule, progress.courses = latest.schedule, latest.courses
        progress.origin.settings["steps"] = config.steps


def resumed_schedule(progress: Progress, config: Config) -> tuple[Schedule | None, list[Course]]:
    """The new `schedule` and `courses` of `progress`."""
    step, schedule, length = progress.step, progress.schedule, progress.origin.settings["steps"]
    ahead = [course for course in progress.courses if course.until >= step]
    # The command that restarted it may be repeated.
    has_restarted = config.resume and length == config.steps and schedule and schedule.rises_from
    restarts = config.restart_schedule and not (has_restarted and not ahead)
    if _same_rates(progress, config) and not restarts:
        return schedule, progress.courses
    if not step:
        return None, []
    last = ahead[0] if ahead else Course(until=step, steps=length, schedule=schedule)
    old = Config.model_construct(**progress.origin.settings).model_copy(
        update={"steps": last.steps}
    )
    if restarts or old.warmup_steps != config.warmup_steps:
        schedule = _from_step(config, step)
    else:
        schedule = _continued(old, last.schedule, config, step)
    past = [course for course in progress.courses if course.until < step]
    past.append(last.model_copy(update={"until": step}))
    return schedule, past if schedule and config.resume else []


def _same_rates(progress: Progress, config: Config) -> bool:
    old = Config.model_construct(**progress.origin.settings)
    return all(getattr(old, key) == getattr(config, key) for key in RATES)


def _continued(
    old: Config, schedule: Schedule | None, config: Config, step: int
) -> Schedule | None:
    """With another length or kind of schedule, the rate goes on from where it was."""
    was, each = _updates_per_step(old), _updates_per_step(config)
    if all(getattr(old, key) == getattr(config, key) for key in COURSE):
        return schedule and _rescaled(schedule, was, each)
    then, last = schedule or _from_step(old, 0), step * each - 1
    schedule = _rescaled(then, was, each)
    if last < schedule.peaks_at or config.lr_schedule == "constant":
        schedule = schedule.model_copy(update={"falls_from": schedule.peaks_at, "top": 1.0})
        return None if schedule == _from_step(config, 0) else schedule
    share = rate_schedule(old, then).share(step * was - 1)
    if config.min_lr_share < SPENT and share < SPENT and config.steps > old.steps:
        run = config.from_ if config.begins_branch else config.out
        raise UserError(
            f"The {old.lr_schedule} schedule of {run} has fallen to {share:.2%} of its "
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


def _rescaled(schedule: Schedule, was: int, each: int) -> Schedule:
    """For `each` optimiser steps in a step."""
    points = schedule.model_dump(exclude={"top"})
    return schedule.model_copy(update={key: at * each // was for key, at in points.items()})


def _updates_per_step(config: Config) -> int:
    return config.updates_per_batch * config.mini_batches
