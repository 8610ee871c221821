"""Read the files of a run. Whatever format they have on the disk, they come back in today's."""

import base64
import re
import tomllib
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from grpo.errors import UserError
from grpo.records import Metrics
from grpo.storage.migrate import migrate
from grpo.storage.parsing import (
    MAX_LINE_BYTES,
    Record,
    damaged,
    offset_of_step,
    read_json,
    read_lines,
    validated,
)
from grpo.storage.schema import (
    BRANCHING,
    CONFIG,
    EVAL_STEPS,
    FORMAT_VERSION,
    HEADER,
    METRICS,
    RESULT,
    SAMPLES,
    THUMBNAILS,
    Comparison,
    EvalSample,
    EvalStep,
    Header,
    NoVerdict,
    StepMetrics,
    TrainingSample,
)

MAX_THUMBNAIL_BYTES = 2**16

AnySample = TypeVar("AnySample", bound=TrainingSample)

_LINE_START = re.compile(rb'\{"step": (\d{1,15}), "group": (\d{1,15}),')  # as log.py writes it


class Extent(NamedTuple):
    """Where some lines of one step and group lie in a log of samples."""

    step: int
    group: int
    offset: int
    lines: int = 1


def read_record(path: Path, kind: type[Record]) -> Record:
    """A file that holds one JSON object."""
    return validated(path, kind, migrate(path, read_json(path)))


def require_run(folder: Path) -> None:
    if (folder / BRANCHING).exists():
        raise UserError(
            f"{folder} is a branch that is still starting, or was stopped before it began. Wait "
            "for it, or repeat its command with --from and without --resume."
        )
    if not (folder / HEADER).is_file():
        inside = min(folder.glob(f"*/{HEADER}"), default=None)
        raise UserError(
            f"{folder} is not a run directory: "
            + (f"it has no {HEADER}. " if folder.exists() else "it does not exist. ")
            + "Name a folder that `grpo train` wrote"
            + (f", such as {inside.parent}." if inside else ".")
        )
    version = read_record(folder / HEADER, Header).format_version
    if version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format {version}, and this grpo reads up to format {FORMAT_VERSION}. "
            "Upgrade grpo."
        )


def read_settings(folder: Path) -> dict[str, Any]:
    """As one flat table."""
    path = folder / CONFIG
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"the text is not valid TOML ({error})") from None
    settings: dict[str, Any] = {}
    for key, value in migrate(path, table).items():
        if isinstance(value, dict):
            settings |= {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            settings[key] = value
    return settings


def read_history(folder: Path) -> list[Metrics]:
    """Each step's metrics, as they were when they were logged."""
    return [
        {"step": line.step, **line.values} for line in read_lines(folder / METRICS, StepMetrics)
    ]


def read_result(folder: Path) -> Comparison | NoVerdict | None:
    """None until the run has finished."""
    path = folder / RESULT
    if not (path.is_file() and path.stat().st_size):  # a kill can leave it empty
        return None
    content = migrate(path, read_json(path))
    if isinstance(content, dict) and content.get("verdict") == "no verdict":
        return validated(path, NoVerdict, content)
    return validated(path, Comparison, content)


def read_evaluations(folder: Path) -> Iterator[EvalStep]:
    yield from migrate(folder / EVAL_STEPS, read_lines(folder / EVAL_STEPS, EvalStep))


def read_groups(folder: Path, step: int, kind: type[AnySample]) -> Iterator[list[AnySample]]:
    """The samples of one step, by group. Only their lines are read."""
    path = folder / SAMPLES
    lines = read_lines(path, kind, offset_of_step(path, step))
    for _, group in groupby(takewhile(lambda s: s.step == step, lines), lambda s: s.group):
        yield migrate(path, list(group))


def find_samples(path: Path) -> Iterator[Extent]:
    """One for each line of samples.jsonl or eval_history.jsonl, mostly without parsing it."""
    if not path.exists():
        return
    with path.open("rb") as file:
        offset = 0
        for line in iter(partial(file.readline, MAX_LINE_BYTES), b""):
            if line.endswith(b"\n") and (start := _LINE_START.match(line)):
                yield Extent(int(start[1]), int(start[2]), offset)
            elif not line.isspace():
                if (sample := next(read_lines(path, EvalSample, offset), None)) is None:
                    return  # a torn last line
                yield Extent(sample.step, sample.group, offset)
                if not line.endswith(b"\n"):  # the rest of it may come while this reads
                    return
            offset += len(line)


def find_groups(folder: Path) -> list[Extent]:
    """Those of training."""
    runs = groupby(find_samples(folder / SAMPLES), lambda line: (line.step, line.group))
    return [next(lines)._replace(lines=1 + len(list(lines))) for _, lines in runs]


def read_extent(path: Path, extent: Extent, kind: type[Record]) -> list[Record]:
    samples = list(islice(read_lines(path, kind, extent.offset), extent.lines))
    migrated: list[Record] = migrate(path, samples)
    return migrated


def read_thumbnail(folder: Path, digest: str) -> str:
    """As a data URI, or "" if it is missing or is none of ours."""
    path = folder / THUMBNAILS / f"{digest}.jpg"
    if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_THUMBNAIL_BYTES:
        return ""
    content = path.read_bytes()
    is_jpeg = content.startswith(b"\xff\xd8")
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}" if is_jpeg else ""
