"""Take a run directory for this process: a new one, which may be a branch, or one to resume."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

from grpo.config.names import TRACKERS
from grpo.config.settings import Config
from grpo.errors import UserError, WriteError
from grpo.storage.checkpoints import kept_steps, latest_checkpoint
from grpo.storage.files import PARTIAL, lock, write_whole, writing
from grpo.storage.parsing import read_lines
from grpo.storage.reading import read_record, require_run
from grpo.storage.schema import (
    BEST,
    BRANCHING,
    CHECKPOINTS,
    CONFIG,
    ENGINE,
    ENGINE_LOGS,
    EVAL_SAMPLES,
    FORMAT_VERSION,
    GROWING,
    HEADER,
    METRICS,
    MODEL,
    THUMBNAILS,
    WARM_PROMPTS,
    WARM_START,
    Fork,
    Header,
    Scoring,
    StepMetrics,
)

LOCK = ".lock"
# What a run may write before its first step. Its marks are the last to be removed.
_OWN_FILES = (*GROWING, WARM_START, WARM_PROMPTS, EVAL_SAMPLES, CONFIG, HEADER, BRANCHING)
_OWN_FOLDERS = (CHECKPOINTS, BEST, THUMBNAILS, ENGINE, ENGINE_LOGS, *TRACKERS)


@contextmanager
def claim(config: Config) -> Iterator[Path]:
    """The folder is marked at once, so that a kill at any later moment can be resumed.

    A new run that is refused before it has finished a step leaves nothing behind.
    """
    if config.resume:
        folder = Path(str(config.out))
        _require_resumable(folder)
        with _locked(folder):
            yield folder
        return
    folder, created = _new_folder(config.out)
    ours, absolute = False, folder.absolute()  # users' code may change the working directory
    try:
        with _locked(folder):
            _require_free(folder)  # again: another run may have come and gone meanwhile
            ours = True
            _clear(folder)
            if config.from_:
                write_whole(folder / BRANCHING, "")
            header = Header(format_version=FORMAT_VERSION, grpo=version("grpo"))
            write_whole(folder / HEADER, json.dumps(header.model_dump()))
            write_config(folder, config)
            yield folder
    except Exception as error:
        if ours and _leaves_nothing(absolute, error):
            with suppress(OSError):
                _clear(absolute)
                (absolute / LOCK).unlink(missing_ok=True)
                for path in created:
                    path.rmdir()
        raise


def write_config(folder: Path, config: Config) -> None:
    located = config.model_copy(update={"out": str(folder.absolute())})
    write_whole(folder / CONFIG, located.to_toml())


def update_header(
    folder: Path, path: str, starting_dtype: str, method_code: dict[str, str], scoring: Scoring
) -> None:
    """A resumed run writes today's format from here on."""
    header = read_record(folder / HEADER, Header).model_copy(update={"scoring": scoring})
    news = {"format_version": FORMAT_VERSION, "path": path, "method_code": method_code}
    dtype = {"starting_dtype": header.starting_dtype or starting_dtype}  # an object has changed
    write_whole(folder / HEADER, json.dumps(header.model_dump() | news | dtype))


def finish_branching(folder: Path, parent: Header, fork: Fork) -> None:
    """From here on, it is a run that needs no parent."""
    header = read_record(folder / HEADER, Header)
    header.forks = [*parent.forks, fork]
    header.starting_dtype = parent.starting_dtype or header.starting_dtype
    write_whole(folder / HEADER, json.dumps(header.model_dump()))
    with writing(folder / BRANCHING):
        (folder / BRANCHING).unlink()


def last_fork(folder: Path) -> Fork | None:
    """None if the folder holds no branch."""
    forks = read_record(folder / HEADER, Header).forks if (folder / HEADER).is_file() else []
    return forks[-1] if forks else None


def _new_folder(out: str | None) -> tuple[Path, list[Path]]:
    """It, and those of it and its parents that were made for it."""
    folder = Path(out or f"runs/{datetime.now():%Y%m%d-%H%M%S}")
    chain = [folder.absolute(), *folder.absolute().parents][0 if out else 1 :]
    missing = list(itertools.takewhile(lambda path: not os.path.exists(path), chain))
    nearest = chain[len(missing)]
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"{nearest} is not a folder that can be written. Choose another --out.")
    if out:
        folder.mkdir(parents=True, exist_ok=True)
        _require_free(folder)
        return folder, missing
    for attempt in itertools.count(1):  # another run may have started in the same second
        numbered = folder if attempt == 1 else Path(f"{folder}-{attempt}")
        with suppress(FileExistsError):
            numbered.mkdir(parents=True)
            break
    return numbered, [numbered.absolute(), *missing]


def _require_free(folder: Path) -> None:
    """Empty, or left by a run that was stopped before it finished a step."""
    names = {path.name.removesuffix(PARTIAL) for path in folder.iterdir()} - {LOCK}
    false_start = names & {HEADER, BRANCHING} and names <= {*_OWN_FILES, *_OWN_FOLDERS}
    if names and not (false_start and not _has_steps(folder)):
        resume = ", or pass --resume to continue that run" if HEADER in names else ""
        raise UserError(
            f"{folder} is not empty, and a run overwrites nothing. Choose another --out{resume}."
        )


def _require_resumable(folder: Path) -> None:
    if not any((folder / mark).is_file() for mark in (HEADER, BRANCHING)):
        raise UserError(
            f"There is no checkpoint to resume: {folder} holds no run. "
            "Check --out, or leave out --resume to start one."
        )
    require_run(folder)
    if latest_checkpoint(folder) is None and (_has_steps(folder) or (folder / MODEL).exists()):
        raise UserError(
            f"{folder} has no checkpoint to resume. To train its result further, start a new run "
            f"with --model {folder / MODEL}"
        )


def _locked(folder: Path) -> AbstractContextManager[object]:
    refusal = f"Another run is writing to {folder}. Stop it first, or choose another --out."
    return lock(folder.absolute() / LOCK, refusal)


def _leaves_nothing(folder: Path, error: Exception) -> bool:
    """Whether a new run that ends in this error has done nothing worth keeping."""
    if (folder / BRANCHING).exists():
        return True
    if isinstance(error, WriteError):
        return False
    with suppress(UserError, OSError):
        if fork := last_fork(folder):
            logged = any(
                line.step > fork.step for line in read_lines(folder / METRICS, StepMetrics)
            )
            return not (logged or kept_steps(folder) != [fork.step] or (folder / MODEL).exists())
    return not _has_steps(folder)


def _has_steps(folder: Path) -> bool:
    if (folder / BRANCHING).exists():
        return False
    logged = (folder / METRICS).is_file() and (folder / METRICS).stat().st_size
    checkpoint = latest_checkpoint(folder)
    is_warm = checkpoint and any(checkpoint.glob("*.safetensors"))
    return bool(logged or is_warm or (checkpoint and checkpoint.name != "step-0"))


def _clear(folder: Path) -> None:
    """Only what a run writes: the user's reward may have put files of its own there."""
    for name in _OWN_FOLDERS:
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in _OWN_FILES:
        (folder / name).unlink(missing_ok=True)
