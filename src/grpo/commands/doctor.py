"""`grpo doctor`: will it learn? The work is in diagnosis.py, which needs torch."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from grpo.commands.common import require_one_process, training_job
from grpo.commands.results import DoctorResult
from grpo.errors import UserError
from grpo.run.branch import chosen_parent, plan_branch
from grpo.run.held_out import of_parent
from grpo.run.job import training_task
from grpo.run.torch_session import torch_session
from grpo.utils.display import Display
from grpo.utils.distributed import World
from grpo.utils.process import back_in


def doctor(settings: Mapping[str, Any], gpu_memory: float | None = None) -> DoctorResult:
    require_one_process("doctor")
    is_size = isinstance(gpu_memory, int | float) and 1 <= gpu_memory <= 10_000
    if gpu_memory is not None and not is_size:
        raise UserError(f"--gpu-memory is {gpu_memory!r}: give a card's size in GB, such as 24.")
    job = training_job(settings)
    if job.config.from_ and job.config.resume:
        raise UserError("grpo doctor tries a branch before it begins. Leave out --resume.")
    parent = chosen_parent(job.config)
    progress = parent.progress if parent else None
    job = job.continuing(progress)
    code = progress.origin.reward_code if progress else None
    trained_on = of_parent(parent, parent.folder) if parent else None
    with closing(training_task(job, code, trained_on=trained_on)) as task, torch_session():
        from grpo.commands.diagnosis import diagnose
        from grpo.commands.sizing import plan_for_card
        from grpo.run.loop import Trainer
        from grpo.run.setup import load, on_a_copy
        from grpo.run.start import preview

        job = plan_branch(job, task, parent, parent.progress)[0] if parent else job.for_task(task)
        ahead = replace(task, demonstrations={}) if parent else task  # any warm start is over
        with back_in(job.folder):
            if gpu_memory:
                return plan_for_card(job, ahead, int(gpu_memory * 1e9))
            setup = load(on_a_copy(job), ahead, Display(), World(), progress)
        with closing(setup):
            trainer = Trainer(setup)
            if parent:
                preview(setup, task, trainer, parent)
            return diagnose(setup, trainer)
