"""`grpo doctor`: will it learn? The work is in diagnosis.py, which needs torch."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from grpo.commands.common import require_one_process, torch_session, training_job
from grpo.commands.results import DoctorResult
from grpo.run.job import training_task
from grpo.utils.display import Display
from grpo.utils.distributed import World
from grpo.utils.process import back_in


def doctor(settings: Mapping[str, Any]) -> DoctorResult:
    require_one_process("doctor")
    job = training_job(settings)
    with closing(training_task(job)) as task, torch_session():
        from grpo.commands.diagnosis import diagnose
        from grpo.run.setup import load, on_a_copy

        with back_in(job.folder):
            setup = load(on_a_copy(job.for_task(task)), task, Display(), World())
        return diagnose(setup)
