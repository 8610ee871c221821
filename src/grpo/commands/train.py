"""`grpo train`: check the job, load the model, run the loop, and give the verdict."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.commands.common import emptied_at_error, training_job
from grpo.commands.results import TrainResult
from grpo.commands.summary import summary
from grpo.records import Group
from grpo.run.branch import Branch, chosen_parent, plan_branch
from grpo.run.held_out import named_by, of_parent
from grpo.run.job import Job, Task, training_task
from grpo.run.schedule import describe_schedule, resumed_schedule
from grpo.run.torch_session import torch_session
from grpo.storage.changes import check_resume
from grpo.storage.checkpoints import pin_checkpoints, read_progress, require_intact
from grpo.storage.folder import claim, last_fork
from grpo.storage.parent import Parent, copy_parent
from grpo.storage.schema import Comparison, NoVerdict, Progress
from grpo.utils.display import Display
from grpo.utils.distributed import World, joined
from grpo.utils.process import back_in

if TYPE_CHECKING:
    from grpo.run.setup import Setup
    from grpo.trainer.learner import Learner


def train(settings: Mapping[str, Any]) -> TrainResult:
    job = training_job(settings)
    with joined(job.config.device) as world:
        return _train_in(world, job, world.on_rank_zero(lambda: chosen_parent(job.config)))


def _train_in(world: World, job: Job, parent: Parent | None) -> TrainResult:
    with (
        world.enter_on_rank_zero(lambda: claim(job.portable_config())) as named,
        ExitStack() as cleanup,
    ):
        folder = named.absolute()  # now, since users' code may change the working directory
        parent = world.on_rank_zero(lambda: parent and copy_parent(parent, folder, job.config))
        progress = world.on_rank_zero(lambda: read_progress(folder))
        job = job.continuing(progress)
        task = _task(job, world, folder, progress, parent, cleanup)
        branch, changes = None, []
        if parent and progress:
            job, branch = plan_branch(job, task, parent, progress)
        else:
            job = job.for_task(task, progress.epochs_from if progress else (0, 0))
        if progress:
            changes = [] if branch else world.on_rank_zero(lambda: _changes(progress, job, task))
            resumed = world.on_rank_zero(lambda: resumed_schedule(progress, job.config))
            progress.schedule, progress.courses = resumed
            changes += describe_schedule(job.config, progress)
            world.all_gather(lambda: require_intact(folder, progress))
        if progress and not branch:
            changes += pin_checkpoints(folder, progress, job.config.keep_checkpoints)
        with torch_session():
            setup = _load(job, task, world, folder, progress, cleanup)
            (change, before, after), trained = _train(
                setup, task, folder, branch or progress, changes
            )
    shown = named if os.path.realpath(named) == os.path.realpath(folder) else folder
    figures = change.before, change.after, change.interval, change.verdict
    return TrainResult(summary(change, before, after, shown), shown, *figures, **trained)


def _task(
    job: Job,
    world: World,
    folder: Path,
    progress: Progress | None,
    parent: Parent | None,
    cleanup: ExitStack,
) -> Task:
    earlier_code = progress.origin.reward_code if progress else None
    trained_on = named_by(world.on_rank_zero(lambda: last_fork(folder)))
    if parent:
        trained_on = of_parent(parent, folder)
    load = partial(training_task, job, earlier_code, world.size, trained_on)
    task = world.everywhere(lambda: cleanup.enter_context(closing(load())))
    # A constant may hold the rank, and all must agree on whether the code has changed.
    return replace(task, used_code=world.on_rank_zero(lambda: task.used_code))


def _changes(progress: Progress, job: Job, task: Task) -> list[str]:
    return check_resume(progress, job.config, task.hashes(), job.given)


def _load(
    job: Job, task: Task, world: World, folder: Path, progress: Progress | None, cleanup: ExitStack
) -> "Setup":
    from grpo.run.setup import load

    display = Display()
    if job.config.resume and not (progress and progress.has_trained):
        display.note(f"{folder} has no checkpoint past its start, so it begins at step 1.")

    def loaded() -> "Setup":
        return cleanup.enter_context(closing(load(job, task, display, world, progress, folder)))

    with back_in(job.folder):
        return world.everywhere(loaded)


def _train(
    setup: "Setup", task: Task, folder: Path, at: Branch | Progress | None, changes: list[str]
) -> tuple[tuple[Comparison | NoVerdict, list[Group], list[Group]], dict[str, Any]]:
    """((the verdict, the held-out answers before, and after), the model and its tokenizer)"""
    from grpo.run import start
    from grpo.run.loop import Trainer

    display, world = setup.display, setup.world
    config, origin = setup.config, start.fingerprint_of(setup, task)
    if config.shard and world.size > 1:
        start.require_shared(setup, folder)
    elif config.shard:
        display.note("--shard does nothing in one process. Start several with torchrun.")
    trainer = Trainer(setup)
    display.note(
        f"{len(setup.prompts)} rows to train on, {len(setup.held_out)} held out. "
        f"Method {config.method} at beta {config.beta:g} and lr "
        + ("up to " * (config.lr is None) + f"{setup.learning_rate.first:g}")
        + "".join(f", with the {name}" for name in task.method.code)
        + (f", on {world.size} processes." if world.size > 1 else ".")
    )
    with (
        emptied_at_error(*setup.tensor_owners, trainer.learner),
        setup.interrupts.installed(),
        _whole_at_error(trainer.learner),
    ):
        if isinstance(at, Branch):
            run = start.fork(setup, trainer, folder, origin, at, changes)
        elif at:
            run = start.resume(setup, trainer, folder, origin, at)
            run.warn(changes)
        else:
            run = start.begin(setup, trainer, folder, origin)
        with closing(run), run.saving_at_any_stop():
            with display.working("Training", config.steps, run.progress.step):
                stopped_by = trainer.train(run)
            change, after = run.finish(stopped_by)
    policy, tokenizer = setup.policy, setup.collector.renderer.tokenizer
    model = (policy.adapter or policy.model) if policy.shards is None else None
    return (change, run.baseline.before, after), {"model": model, "tokenizer": tokenizer}


@contextmanager
def _whole_at_error(learner: "Learner") -> Iterator[None]:
    """The model may be the caller's own object, which sharding must not leave empty."""
    try:
        yield
    except BaseException as stop:
        if learner.world.all_raised(stop):
            learner.keep_full_weights()
        raise
