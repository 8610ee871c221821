"""Write the logs of a run. On a resume they are first cut back, and repaired if need be."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpo.records import Group, Metrics
from grpo.storage import schema
from grpo.storage.files import PARTIAL, crc32, sync, write_whole, writing
from grpo.storage.reading import MAX_LINE_BYTES
from grpo.storage.schema import Comparison, EvalStep, NoVerdict, Progress, RunWarning, sample_lines
from grpo.storage.thumbnails import write_thumbnails


class LogWriter:
    def __init__(self, folder: Path, progress: Progress) -> None:
        """What was logged after the checkpoint with `progress` goes, to be logged again."""
        self.folder, self._lengths, self._checksums = folder, dict[str, int](), dict[str, int]()
        self.repaired: list[str] = []  # the logs that have lost lines to damage
        for name in (schema.RESULT, schema.REPORT):  # they would speak of an earlier end
            (folder / name).unlink(missing_ok=True)
        for leftover in folder.glob(f".report-*{PARTIAL}"):
            leftover.unlink()
        for name in schema.GROWING:
            with writing(folder / name):
                self._rewind(name, progress)

    def flush(self, progress: Progress) -> None:
        """Put all that was logged safely on the disk, and note it in `progress`."""
        for name in self._lengths:
            with writing(self.folder / name):
                sync(self.folder / name)
        progress.log_bytes = dict(sorted(self._lengths.items()))
        progress.log_checksums = dict(sorted(self._checksums.items()))

    def write_step(
        self, metrics: Metrics, groups: Sequence[Group], advantages: Sequence[Sequence[float]]
    ) -> None:
        """`advantages` has a row for each group that was not replaced."""
        rows = iter(advantages)
        each = [a for g in groups for a in ([None] * len(g.episodes) if g.replaced else next(rows))]
        samples = zip(sample_lines(groups, step=metrics["step"]), each, strict=True)
        write_thumbnails(self.folder, groups)
        self._append(schema.SAMPLES, [sample | {"advantage": a} for sample, a in samples])
        self._append(schema.METRICS, [metrics])

    def write_warning(self, step: int, message: str) -> None:
        self._append(schema.WARNINGS, [dict(RunWarning(step=step, message=message))])

    def write_eval_step(self, step: int, change: Comparison) -> None:
        line = EvalStep(
            step=step,
            reward=change.after,
            truncated_fraction=change.truncated_after,
            change=change.change if step else None,
            interval=change.interval if step else None,
            verdict=change.verdict if step else None,
        )
        self._append(schema.EVAL_STEPS, [line.model_dump()])

    def write_held_out(self, before: Sequence[Group], after: Sequence[Group] = ()) -> None:
        samples = sample_lines(before, when="before") + sample_lines(after, when="after")
        write_thumbnails(self.folder, before)
        write_whole(self.folder / schema.EVAL_SAMPLES, _lines(samples))

    def write_result(self, result: Comparison | NoVerdict) -> None:
        write_whole(self.folder / schema.RESULT, _lines([result.model_dump()]))

    def write_warm_start(self, lines: Sequence[Metrics]) -> None:
        write_whole(self.folder / schema.WARM_START, _lines(lines))

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        text, path = _lines(records).encode(), self.folder / name
        with writing(path), path.open("ab") as file:
            file.write(text)
            length = file.tell()
        self._lengths[name] = length
        self._checksums[name] = zlib.crc32(text, self._checksums.get(name, 0))

    def _rewind(self, name: str, progress: Progress) -> None:
        path, length = self.folder / name, progress.log_bytes.get(name, 0)
        if not length:
            path.unlink(missing_ok=True)
            return
        path.touch()
        expected = (progress.log_checksums or {}).get(name)
        if path.stat().st_size >= length and crc32(path, length) == expected:
            os.truncate(path, length)
        else:
            last_step = progress.evaluated if name == schema.EVAL_STEPS else progress.step
            _keep_sound_lines(path, length, last_step)
            if expected is not None or path.stat().st_size < length:
                self.repaired.append(name)
        self._lengths[name], self._checksums[name] = path.stat().st_size, crc32(path)


def _keep_sound_lines(path: Path, length: int, last_step: int) -> None:
    """Those that can be read and are in order, from the first `length` bytes."""
    draft, kind, least = path.with_name(path.name + PARTIAL), schema.GROWING[path.name], 0
    with path.open("rb") as old, draft.open("wb") as new:
        while old.tell() < length and (line := old.readline(MAX_LINE_BYTES)):
            with suppress(ValueError, RecursionError):
                step = kind.model_validate(json.loads(line)).step or 0
                if least <= step <= last_step and line.endswith(b"\n"):
                    new.write(line)
                    least = step + (kind is schema.StepMetrics)  # which has one line for a step
    sync(draft)
    draft.replace(path)


def _lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record, default=str) + "\n" for record in records)
