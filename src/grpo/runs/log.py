"""Write the logs of a run."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from grpo.records import Group, Metrics
from grpo.runs import schema
from grpo.runs.files import PARTIAL, sync, write_whole, writing
from grpo.runs.schema import Comparison, EvalStep, RunWarning, sample_lines


class LogWriter:
    def __init__(self, folder: Path, lengths: Mapping[str, int]) -> None:
        """`lengths` come from a checkpoint. What was logged after it goes, to be logged again."""
        self.folder, self._lengths = folder, dict[str, int]()
        for name in (schema.RESULT, schema.REPORT):  # they would speak of an earlier end
            (folder / name).unlink(missing_ok=True)
        for leftover in folder.glob(f".report-*{PARTIAL}"):
            leftover.unlink()
        for name in schema.GROWING:
            path = folder / name
            if path.exists() and (length := min(lengths.get(name, 0), path.stat().st_size)):
                os.truncate(path, length)
                self._lengths[name] = length
            else:
                path.unlink(missing_ok=True)

    def synced_lengths(self) -> dict[str, int]:
        """The bytes of each file that were written whole, and are now safely on the disk."""
        for name in self._lengths:
            with writing(self.folder / name):
                sync(self.folder / name)
        return dict(sorted(self._lengths.items()))

    def write_step(
        self, metrics: Metrics, groups: Sequence[Group], advantages: Sequence[Sequence[float]]
    ) -> None:
        """`advantages` has a row for each group that was not replaced."""
        rows = iter(advantages)
        each = [a for g in groups for a in ([None] * len(g.episodes) if g.replaced else next(rows))]
        samples = zip(sample_lines(groups, step=metrics["step"]), each, strict=True)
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
        write_whole(self.folder / schema.EVAL_SAMPLES, _lines(samples))

    def write_result(self, comparison: Comparison) -> None:
        write_whole(self.folder / schema.RESULT, _lines([comparison.model_dump()]))

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        text, path = _lines(records).encode(), self.folder / name
        with writing(path), path.open("ab") as file:
            file.write(text)
            length = file.tell()
        self._lengths[name] = length


def _lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record, default=str) + "\n" for record in records)
