"""Find a run's checkpoints, check one for damage, and replace the oldest by a new one."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grpo.errors import UserError
from grpo.storage.files import PARTIAL, crc32, whole_folder, writing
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


def kept_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(0|[1-9]\d*)", p.name) for p in (run / CHECKPOINTS).glob("*"))
    return sorted(int(name[1]) for name in names if name)


def latest_checkpoint(run: Path) -> Path | None:
    return checkpoint_at(run, steps[-1]) if (steps := kept_steps(run)) else None


def checkpoint_at(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step}"


def read_progress(run: Path) -> Progress | None:
    return progress_at(run, steps[-1]) if (steps := kept_steps(run)) else None


def progress_at(run: Path, step: int) -> Progress:
    checkpoint = checkpoint_at(run, step)
    if not (checkpoint / PROGRESS).is_file():
        raise _damaged(checkpoint / PROGRESS, "it is missing")
    if (progress := read_record(checkpoint / PROGRESS, Progress)).step != step:
        raise _damaged(checkpoint / PROGRESS, f"it is that of step {progress.step}")
    return progress


def require_intact(run: Path, progress: Progress) -> None:
    """Damaged weights would load without a word, and training would go on from them."""
    checkpoint = checkpoint_at(run, progress.step)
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
def new_checkpoint(run: Path, progress: Progress, keep: int) -> Iterator[Path | None]:
    """Yields the folder for its tensors, or None if this step has a checkpoint already.

    The oldest is removed only once this one is whole.
    """
    checkpoint = checkpoint_at(run, progress.step)
    _prune(run, keep, progress.pinned)  # what a kill left may be filling the disk
    if checkpoint.exists():
        yield None
        return
    with checksummed_folder(checkpoint) as folder:
        yield folder
        (folder / PROGRESS).write_text(json.dumps(progress.model_dump()), encoding="ascii")
    _prune(run, keep, progress.pinned)


def pin_checkpoints(run: Path, progress: Progress, keep: int) -> list[str]:
    """A lower `keep` spares those that the higher one has kept. The result says so."""
    if keep >= progress.origin.settings.get("keep_checkpoints", 1):
        return []
    progress.pinned = kept_steps(run)
    return [
        f"--keep-checkpoints {keep} counts only new checkpoints. Those of step "
        f"{', '.join(map(str, progress.pinned))} stay in {run / CHECKPOINTS} until you delete them."
    ]


def best_at(run: Path, step: int) -> Path | None:
    """The model that was best at that checkpoint. Once beaten, it went into the latest one."""
    places = [*(checkpoint_at(run, later) for later in kept_steps(run) if later >= step), run]
    return next((place / BEST for place in places if (place / BEST).is_dir()), None)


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
    run, fix = path.parents[2], "start a new run, from this run's model folder if it has one"
    steps = kept_steps(run)
    others = [step for step in steps if checkpoint_at(run, step) != path.parent]
    if 0 < len(others) < len(steps):
        fix = f"branch from another one, with --from {run}@{others[-1]} and a new --out"
    return UserError(f"{path} is damaged: {cause}. Restore the checkpoint from a copy, or {fix}.")


def _prune(run: Path, keep: int, pinned: Collection[int]) -> None:
    for path in (run / CHECKPOINTS).glob("step-*"):
        if re.fullmatch(r"step-\d+\.partial", path.name):
            shutil.rmtree(path, ignore_errors=True)
    steps = kept_steps(run)
    for step in [step for step in steps if step not in pinned][:-keep]:
        checkpoint = checkpoint_at(run, step)
        earlier = [other for other in steps if other in pinned and other < step]
        if earlier and best_at(run, earlier[-1]) == checkpoint / BEST:
            with writing(checkpoint):
                (checkpoint / BEST).rename(checkpoint_at(run, earlier[-1]) / BEST)
        with suppress(OSError):  # renamed first, so that a kill leaves no half of a checkpoint
            shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(PARTIAL)), ignore_errors=True)
