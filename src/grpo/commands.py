"""Train, doctor and evaluate. The cheap checks come first: torch takes seconds to import."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from grpo.errors import UserError
from grpo.job import Job, make_job
from grpo.results import DoctorResult, EvalResult, TrainResult
from grpo.runs.changes import check_resume
from grpo.runs.folder import claim
from grpo.runs.progress import read_progress
from grpo.system.display import Display
from grpo.system.processes import World, is_launched, joined
from grpo.task import evaluation_task, training_task
from grpo.trackers import require_installed


def train(settings: Mapping[str, Any]) -> TrainResult:
    job, display = _training_job(settings), Display()
    with (
        joined(job.config.device) as world,
        world.enter_on_leader(lambda: claim(job.portable_config())) as folder,
    ):
        task = world.everywhere(lambda: training_task(job))
        progress = world.on_leader(lambda: read_progress(folder))
        config = job.config.model_copy(update={"reward": job.portable_config().reward})
        changes = world.on_leader(lambda: check_resume(progress, config, task) if progress else [])
        if job.config.resume and not (progress and progress.step):
            display.note(f"{folder} has no checkpoint past its start, so it begins at step 1.")
        with _torch_session():
            from grpo.trainer import loop, setup, start

            run = world.everywhere(lambda: setup.prepare(job, task, display, world))
            origin = start.origin_of(run, task)
            if config.shard and world.size > 1:
                start.require_shared(run, folder)
            elif config.shard:
                display.note("--shard does nothing in one process. Start several with torchrun.")
            learner = run.make_learner()
            display.note(
                f"{len(run.prompts)} rows to train on, {len(run.held_out)} held out. "
                f"Method {run.config.method} at beta {run.config.beta:g} and lr {run.config.lr:g}"
                + (f", on {world.size} processes." if world.size > 1 else ".")
            )
            with run.interrupts.installed(), learner.placement.handing_back():
                if progress:
                    journal = start.resume(run, learner, folder, origin, progress)
                    journal.warn(changes)
                else:
                    journal = start.begin(run, learner, folder, origin)
                return loop.train(run, learner, journal)


def doctor(settings: Mapping[str, Any]) -> DoctorResult:
    _require_alone("doctor")
    job = _training_job(settings)
    task = training_task(job)
    with _torch_session():
        from grpo.trainer import doctor, setup

        return doctor.diagnose(setup.prepare(setup.on_a_copy(job), task, Display(), World()))


def evaluate(settings: Mapping[str, Any], pass_reward: float | None) -> EvalResult:
    _require_alone("eval")
    if pass_reward is not None and not math.isfinite(pass_reward):
        raise UserError(f"--pass-reward is {pass_reward}: it must be a finite number.")
    job, display = make_job(settings), Display()
    job = replace(job, config=job.config.model_copy(update={"lora_rank": None}), warnings=[])
    whole_data = settings.get("data") is not None and settings.get("eval_data") is None
    task = evaluation_task(job, whole_data)
    with _torch_session():
        from grpo.trainer import evaluation, setup

        run = setup.prepare(setup.on_a_copy(job, trained=True), task, display, World())
        for warning in run.warnings:
            display.warn(warning)
        return evaluation.evaluate(run, pass_reward)


def _training_job(settings: Mapping[str, Any]) -> Job:
    job = make_job(settings)
    if job.config.group_size < 2:
        raise UserError(
            "--group-size is 1: use 2 or more, since an answer needs others to be compared against."
        )
    require_installed(job.config.log_to)
    return job


def _require_alone(command: str) -> None:
    if is_launched():
        raise UserError(f"grpo {command} runs as one process. Start it without torchrun.")


@contextmanager
def _torch_session() -> Iterator[None]:
    """Quieten transformers for a while, and explain running out of memory."""
    from transformers.utils import logging

    from grpo.model.memory import is_out_of_memory

    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise
            raise UserError(
                "Out of memory. Use a smaller --model, --lora-rank 16, --gradient-checkpointing, "
                "a lower --memory-budget, --max-new-tokens or --group-size, or --beta 0, which "
                "needs no reference."
            ) from None
