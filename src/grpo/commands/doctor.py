"""`grpo doctor`: will it learn? The trial is in diagnosis.py, which needs torch."""

from collections.abc import Mapping
from typing import Any

from grpo.commands.common import require_one_process, torch_session, training_job
from grpo.commands.results import DoctorResult
from grpo.system.display import Display
from grpo.system.processes import World
from grpo.system.workdir import back_in
from grpo.trainer.job import training_task


def doctor(settings: Mapping[str, Any]) -> DoctorResult:
    require_one_process("doctor")
    job = training_job(settings)
    task = training_task(job)
    job = job.for_task(task)
    with torch_session():
        from grpo.commands.diagnosis import diagnose
        from grpo.trainer.setup import load, on_a_copy

        with back_in(job.folder):
            setup = load(on_a_copy(job), task, Display(), World())
        return diagnose(setup)
