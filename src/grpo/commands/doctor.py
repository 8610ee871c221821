"""`grpo doctor`: will it learn? The work is in diagnosis.py, which needs torch."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from grpo.commands.common import require_one_process, training_job
from grpo.commands.results import DoctorResult
from grpo.errors import UserError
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
    if job.config.from_:
        raise UserError("--from is not for grpo doctor. Pass the run's model/ as --model.")
    with closing(training_task(job)) as task, torch_session():
        from grpo.commands.diagnosis import diagnose
        from grpo.commands.sizing import plan_for_card
        from grpo.run.setup import load, on_a_copy

        with back_in(job.folder):
            if gpu_memory:
                return plan_for_card(job.for_task(task), task, int(gpu_memory * 1e9))
            setup = load(on_a_copy(job.for_task(task)), task, Display(), World())
        with closing(setup):
            return diagnose(setup)
