"""What the commands share. Each makes its cheap checks first: torch takes seconds to import."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from logging import getLogger
from typing import Any

from grpo.errors import UserError
from grpo.report.trackers import require_installed
from grpo.run.job import Job, make_job
from grpo.utils.distributed import is_launched


def training_job(settings: Mapping[str, Any]) -> Job:
    job = make_job(settings)
    if job.config.group_size < 2:
        raise UserError(
            "--group-size is 1: use 2 or more, since an answer needs others to be compared against."
        )
    require_installed(job.config.log_to)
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


@contextmanager
def torch_session() -> Iterator[None]:
    """Quieten transformers for a while, and explain running out of memory."""
    from transformers.utils import logging

    from grpo.models.memory import is_out_of_memory

    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        # On import it complains of a kernel for repacked weights, which we never use.
        getLogger("bitsandbytes.backends.cpu.ops").setLevel("ERROR")
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise
            raise UserError(
                "Out of memory. Use a smaller --model, --lora-rank 16 with --base-precision nf4, "
                "--gradient-checkpointing, a lower --memory-budget, --max-new-tokens or "
                "--group-size, or --beta 0, which needs no reference."
            ) from None
