"""Find a run's checkpoint, and replace it by a newer one."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grpo.runs.files import whole_folder
from grpo.runs.reading import read_record
from grpo.runs.schema import CHECKPOINTS, PROGRESS, Progress


def latest_checkpoint(run: Path) -> Path | None:
    found = (path for path in (run / CHECKPOINTS).glob("*") if re.fullmatch(r"step-\d+", path.name))
    return max(found, key=lambda path: int(path.name.removeprefix("step-")), default=None)


def checkpoint_at(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step}"


def read_progress(run: Path) -> Progress | None:
    checkpoint = latest_checkpoint(run)
    return read_record(checkpoint / PROGRESS, Progress) if checkpoint else None


@contextmanager
def new_checkpoint(run: Path, progress: Progress) -> Iterator[Path | None]:
    """Yields the folder for its tensors, or None if this step has a checkpoint already.

    The one before is removed only once this one is whole.
    """
    checkpoint = checkpoint_at(run, progress.step)
    _remove_others(run, latest_checkpoint(run))  # what a kill left may be filling the disk
    if checkpoint.exists():
        yield None
        return
    with whole_folder(checkpoint) as folder:
        yield folder
        (folder / PROGRESS).write_text(json.dumps(progress.model_dump()), encoding="ascii")
    _remove_others(run, checkpoint)


def _remove_others(run: Path, kept: Path | None) -> None:
    for path in (run / CHECKPOINTS).glob("step-*"):
        if path != kept and re.fullmatch(r"step-\d+(\.partial)?", path.name):
            shutil.rmtree(path, ignore_errors=True)
