"""What the commands share. Each makes its cheap checks first: torch takes seconds to import."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from grpo.errors import UserError
from grpo.report.trackers import require_trackers
from grpo.run.job import Job, make_job
from grpo.utils.distributed import is_launched


def training_job(settings: Mapping[str, Any]) -> Job:
    job = make_job(settings)
    if job.config.trained_group_size > job.config.group_size:
        raise UserError(
            f"--subset-size {job.config.subset_size} is more than the --group-size of "
            f"{job.config.group_size} that it is chosen from. Lower the first or raise the second."
        )
    if job.config.group_size < 2:
        raise UserError(
            "--group-size is 1: use 2 or more, since an answer needs others to be compared against."
        )
    require_trackers(job.config.log_to)
    return job


def require_one_process(command: str) -> None:
    if is_launched():
        raise UserError(f"grpo {command} runs as one process. Start it without torchrun.")


@contextmanager
def emptied_at_error(*owners: object) -> Iterator[None]:
    """An error's frames reach these through closures, so they must let go of their tensors."""
    try:
        yield
    except BaseException:
        for owner in owners:
            getattr(owner, "free", vars(owner).clear)()
        raise
