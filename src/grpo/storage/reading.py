"""Read the files of a run, in any format. A log of any size is read one checked line at a time."""

import json
import tomllib
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from grpo.errors import UserError
from grpo.records import Metrics
from grpo.storage.migrate import migrate
from grpo.storage.schema import (
    CONFIG,
    FORMAT_VERSION,
    HEADER,
    METRICS,
    RESULT,
    Comparison,
    Header,
    NoVerdict,
    StepMetrics,
)

MAX_LINE_BYTES = 64 << 20

Record = TypeVar("Record", bound=BaseModel)


def require_run(folder: Path) -> None:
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
    for key, value in migrate(CONFIG, table).items():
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
    if read_record(path, _Judged).verdict == "no verdict":
        return read_record(path, NoVerdict)
    return read_record(path, Comparison)


class _Judged(BaseModel):
    verdict: Any = None


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path} is damaged: {cause}. Mend it, or restore it from a copy.")


def read_record(path: Path, kind: type[Record]) -> Record:
    """A file that holds one JSON object."""
    with path.open("rb") as file:
        text = file.read(min(path.stat().st_size, MAX_LINE_BYTES))  # it allocates all it asks for
    try:
        return kind.model_validate(migrate(path.name, json.loads(text)))
    except (ValueError, RecursionError) as error:
        raise damaged(path, _cause(error)) from None


def read_lines(path: Path, kind: type[Record], offset: int = 0) -> Iterator[Record]:
    """The lines that start at byte `offset` or later. An absent file has none."""
    if not path.exists():
        return
    with path.open("rb") as file:
        if offset:
            file.seek(offset - 1)
            _next_line(path, file)
        while line := _next_line(path, file):
            if line.isspace():
                continue
            try:
                yield kind.model_validate(json.loads(line))
            except (ValueError, RecursionError) as error:
                if not line.endswith(b"\n"):  # the run was killed in this line, or is writing it
                    return
                number = _line_number(file, file.tell() - len(line))
                raise damaged(path, f"in line {number}, {_cause(error)}") from None


def offset_of_step(path: Path, step: int) -> int:
    """Where to read from for `step`, or the next after it. Steps ascend, so this bisects."""

    def reached(offset: int) -> bool:
        line = next(read_lines(path, _Stepped, offset), None)
        return line is None or line.step >= step

    return bisect_left(range(path.stat().st_size if path.exists() else 0), True, key=reached)


class _Stepped(BaseModel):
    step: int


def _next_line(path: Path, file: BinaryIO) -> bytes:
    line = file.readline(MAX_LINE_BYTES + 1)
    if len(line) > MAX_LINE_BYTES:
        raise UserError(
            f"{path} has a line of over {MAX_LINE_BYTES >> 20} MiB, which is more than a report "
            "reads. Remove that line."
        )
    return line


def _line_number(file: BinaryIO, offset: int) -> int:
    file.seek(0)
    blocks = (file.read(min(1 << 20, offset - start)) for start in range(0, offset, 1 << 20))
    return 1 + sum(block.count(b"\n") for block in blocks)


def _cause(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return "the text is not valid JSON"
    fault = error.errors()[0]
    if not fault["loc"]:
        return "the text is not a JSON object"
    name = [part for part in fault["loc"] if isinstance(part, str)][-1]
    return f"{name!r} is wrong ({fault['msg']})"
