"""The run that a branch begins from: choose its checkpoint, and copy it. It is only ever read."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.config.settings import Config, flag, run_and_step
from grpo.errors import UserError, describe
from grpo.storage.checkpoints import (
    best_at,
    checkpoint_at,
    kept_steps,
    progress_at,
    read_progress,
    require_intact,
)
from grpo.storage.files import PARTIAL, sync
from grpo.storage.reading import read_record, read_settings, require_run
from grpo.storage.schema import (
    BEST,
    CHECKPOINTS,
    GROWING,
    HEADER,
    MODEL,
    REFERENCE,
    START,
    THUMBNAILS,
    WARM_PROMPTS,
    WARM_START,
    Header,
    Progress,
)

ATTEMPTS = 3  # a parent that is running may replace what is being copied
BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Parent:
    folder: Path  # absolute
    header: Header
    settings: dict[str, Any]  # as they are now, which a resume may have changed
    progress: Progress  # of the chosen checkpoint
    latest: Progress


def find_parent(name: str) -> Parent:
    """`name` is RUN or RUN@STEP."""
    run, step = run_and_step(name)
    require_run(run)
    steps = kept_steps(run)
    if not steps:
        fix = "Wait for its first one, or start it again."
        if (run / MODEL).is_dir():
            fix = f"To train its result further, start a new run with --model {run / MODEL}"
        raise UserError(f"{run} has no checkpoint to branch from. {fix}")
    if step is not None and not (step.isdecimal() and int(step) in steps):
        raise UserError(
            f"{run} has no checkpoint of step {step or '(none)'}. It has kept step "
            f"{', '.join(map(str, steps))}. Name one, as in --from {run}@{steps[-1]}. "
            "A run keeps more with --keep-checkpoints."
        )
    progress = latest = progress_at(run, steps[-1] if step is None else int(step))
    with suppress(UserError):  # its damage may be the reason to branch
        latest = read_progress(run) or latest
    header = read_record(run / HEADER, Header)
    return Parent(run.absolute(), header, read_settings(run), progress, latest)


def require_outside(parent: Parent, config: Config) -> None:
    for key, name in (("out", config.out or "runs"), ("engine_dir", config.engine_dir)):
        if name and Path(os.path.realpath(name)).is_relative_to(os.path.realpath(parent.folder)):
            raise UserError(
                f"A branch never writes to its parent, and {flag(key)} {name} is within "
                f"{parent.folder}. Choose another. To continue that run itself, use --resume in "
                "place of --from."
            )


def copy_parent(parent: Parent, folder: Path, config: Config) -> Parent:
    """Make `folder` what the parent was at its checkpoint. The result is the one that was copied.

    They are copies and not links, so that nothing that befalls one run can reach the other.
    """
    for _ in range(ATTEMPTS):
        before = _state(parent)
        try:
            require_intact(parent.folder, parent.progress)
            _copy_all(parent, folder, config.keep_best)
        except (OSError, UserError) as error:
            if _state(parent) == before and before[0]:
                raise _explained(error, parent, folder) from None
        else:
            if _state(parent) == before and before[0]:
                return parent
        for name in (CHECKPOINTS, BEST):
            shutil.rmtree(folder / name, ignore_errors=True)
        parent = find_parent(str(config.from_))
    raise UserError(
        f"{parent.folder} replaces its checkpoints faster than they can be copied. Stop it for a "
        "moment, or resume it with a higher --keep-checkpoints."
    )


def _explained(error: Exception, parent: Parent, folder: Path) -> Exception:
    if isinstance(error, UserError):
        return error
    return UserError(
        f"Cannot copy {parent.folder} to {folder}: {describe(error)}. "
        "Check the free space and the permissions, and then try again."
    )


def _state(parent: Parent) -> tuple[bool, Path | None, int]:
    """It changes if the parent removes the checkpoint, or moves its best model."""
    run, step, inode = parent.folder, parent.progress.step, 0
    if best := best_at(run, step):
        with suppress(OSError):
            inode = best.stat().st_ino
    return step in kept_steps(run), best, inode


def _copy_all(parent: Parent, folder: Path, with_best: bool) -> None:
    run, progress = parent.folder, parent.progress
    checkpoint = checkpoint_at(run, progress.step)
    files = [path for path in checkpoint.iterdir() if path.is_file()]
    files += [path for name in (REFERENCE, START, THUMBNAILS) for path in _files_in(run / name)]
    files += [run / name for name in (WARM_START, WARM_PROMPTS) if (run / name).is_file()]
    for path in files:
        _copy(path, folder / path.relative_to(run))
    if with_best and (best := best_at(run, progress.step)):
        for path in _files_in(best):
            _copy(path, folder / BEST / path.relative_to(best))
    for name in GROWING:
        if (run / name).is_file():  # any damage is mended later, as on a resume
            _copy(run / name, folder / name, progress.log_bytes.get(name, 0))


def _files_in(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_file() and path.suffix != PARTIAL)


def _copy(source: Path, target: Path, length: int | None = None) -> None:
    """The file, or its first `length` bytes. Its mode stays behind: a parent may be read-only."""
    target.parent.mkdir(parents=True, exist_ok=True)
    left = source.stat().st_size if length is None else length
    with source.open("rb") as old, target.open("wb") as new:
        while block := old.read(min(left, BLOCK_BYTES)):
            left -= new.write(block)
    sync(target)
