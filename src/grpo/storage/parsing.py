"""Parse and validate JSON files. A log of any size is read one line at a time."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from grpo.errors import UserError
from grpo.storage.schema import EVAL_HISTORY, EVAL_STEPS, GROWING, Progress, StepMetrics

MAX_LINE_BYTES = 64 << 20

Record = TypeVar("Record", bound=BaseModel)


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path} is damaged: {cause}. Mend it, or restore it from a copy.")


def read_json(path: Path) -> Any:
    with path.open("rb") as file:
        text = file.read(min(path.stat().st_size, MAX_LINE_BYTES))  # it allocates all it asks for
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, _cause(error)) from None


def validated(path: Path, kind: type[Record], content: Any) -> Record:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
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


def intact_lines(path: Path, progress: Progress) -> Iterator[bytes]:
    """The lines of a log, up to the checkpoint with `progress`, that are valid and in order."""
    kind, length, least = GROWING[path.name], progress.log_bytes[path.name], 0
    of_evaluations = path.name in (EVAL_STEPS, EVAL_HISTORY)  # whose curve may start again
    last_step = progress.evaluated if of_evaluations else progress.step
    with path.open("rb") as file:
        while file.tell() < length and (line := file.readline(MAX_LINE_BYTES)):
            with suppress(ValueError, RecursionError):
                step = kind.model_validate(json.loads(line)).step or 0
                least = 0 if of_evaluations and not step else least
                if least <= step <= last_step and line.endswith(b"\n"):
                    yield line
                    least = step + (kind is StepMetrics)  # which has one line for a step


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
    first = error.errors()[0]
    if not first["loc"]:
        return "the text is not a JSON object"
    name = [part for part in first["loc"] if isinstance(part, str)][-1]
    return f"{name!r} is wrong ({first['msg']})"
