"""Find a run's checkpoint, check it for damage, and replace it by a newer one."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grpo.errors import UserError
from grpo.storage.files import crc32, whole_folder, writing
from grpo.storage.reading import read_record
from grpo.storage.schema import (
    BEST,
    CHECKPOINTS,
    CHECKSUMS,
    PROGRESS,
    REFERENCE,
    START,
    Checksums,
    Progress,
)


def latest_checkpoint(run: Path) -> Path | None:
    found = (path for path in (run / CHECKPOINTS).glob("*") if re.fullmatch(r"step-\d+", path.name))
    return max(found, key=lambda path: int(path.name.removeprefix("step-")), default=None)


def checkpoint_at(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step}"


def read_progress(run: Path) -> Progress | None:
    checkpoint = latest_checkpoint(run)
    if checkpoint is None:
        return None
    if not (checkpoint / PROGRESS).is_file():
        raise _damaged(checkpoint / PROGRESS, "it is missing")
    return read_record(checkpoint / PROGRESS, Progress)


def require_intact(run: Path, progress: Progress) -> None:
    """Damaged weights would load without a word, and training would go on from them."""
    if (checkpoint := latest_checkpoint(run)) is None:
        return
    if progress.checksummed and not (checkpoint / CHECKSUMS).is_file():
        raise _damaged(checkpoint / CHECKSUMS, "it is missing")
    for folder in (checkpoint, run / REFERENCE, run / START):
        if (folder / CHECKSUMS).is_file():
            for name, checksum in read_record(folder / CHECKSUMS, Checksums).crc32.items():
                if not (folder / name).is_file():
                    raise _damaged(folder / name, "it is missing")
                if crc32(folder / name) != checksum:
                    raise _damaged(folder / name, "its checksum has changed since it was written")


@contextmanager
def checksummed_folder(path: Path) -> Iterator[Path]:
    """As `whole_folder`, with the checksums of all that was put in it."""
    with whole_folder(path) as folder:
        yield folder
        checksums = Checksums(
            crc32={file.name: crc32(file) for file in sorted(folder.iterdir()) if file.is_file()}
        )
        (folder / CHECKSUMS).write_text(checksums.model_dump_json(), encoding="utf-8")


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
    with checksummed_folder(checkpoint) as folder:
        yield folder
        (folder / PROGRESS).write_text(json.dumps(progress.model_dump()), encoding="ascii")
    _remove_others(run, checkpoint)


@contextmanager
def new_best(run: Path) -> Iterator[Path]:
    """Yields the folder to fill. The model that the checkpoint knows as the best moves into it."""
    checkpoint = latest_checkpoint(run)
    with whole_folder(run / BEST) as folder:
        yield folder
        if checkpoint and (run / BEST).is_dir() and not (checkpoint / BEST).exists():
            (run / BEST).rename(checkpoint / BEST)


def rewind_best(run: Path) -> None:
    """Restore the checkpoint's best model, so that a resumed run chooses as an unbroken one."""
    if (checkpoint := latest_checkpoint(run)) and (checkpoint / BEST).is_dir():
        with writing(run / BEST):
            shutil.rmtree(run / BEST, ignore_errors=True)
            (checkpoint / BEST).rename(run / BEST)


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} is damaged: {cause}. Restore the checkpoint from a copy, or start a new run, "
        "from this run's model folder if it has one."
    )


def _remove_others(run: Path, kept: Path | None) -> None:
    for path in (run / CHECKPOINTS).glob("step-*"):
        if path != kept and re.fullmatch(r"step-\d+(\.partial)?", path.name):
            shutil.rmtree(path, ignore_errors=True)
