"""What the terminal shows: progress and warnings on standard error, results on standard output."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from grpo.records import Metrics
from grpo.utils.distributed import is_main_process
from grpo.utils.terminal import printable

_STEP_FIELDS = [
    ("reward", "reward {:.3f}"),
    ("tied_fraction", "zero-variance {:4.0%}"),
    ("truncated_fraction", "truncated {:4.0%}"),
    ("answer_tokens", "tokens {:5.1f}"),
    ("turns", "turns {:.1f}"),
    ("kl", "kl {:.4f}"),
    ("seconds", "{:.1f} s"),
]
_WARM_START_FIELDS = [("loss", "loss {:.3f}")]


class Display:
    def __init__(self) -> None:
        """Only rank 0 prints, but every rank prints its own errors."""
        self._errors = _Console(stderr=True, quiet=not is_main_process())
        self._output = _Console(quiet=not is_main_process())
        self._progress: Progress | None = None

    def note(self, message: str, style: str | None = None) -> None:
        _write(self._errors, message, style)

    def note_from_any_rank(self, message: str) -> None:
        """For what only this process has seen."""
        _write(_Console(stderr=True), message)

    def warn(self, message: str) -> None:
        self.note(f"Warning: {message}", "yellow")

    def error(self, message: str) -> None:
        _write(_Console(stderr=True), f"Error: {message}", "red")

    @contextmanager
    def working(self, activity: str, steps: int | None = None, done: int = 0) -> Iterator[None]:
        """A live bar in a terminal, and one line in a log."""
        if self._progress or not self._errors.is_terminal:
            self.note(activity)
            yield
            return
        label = TextColumn("{task.description}", markup=False)
        columns = label, BarColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        with Progress(
            *columns,
            console=self._errors,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,  # the default forgets steps that take over 30 s
            redirect_stdout=False,
        ) as self._progress:
            self._progress.add_task(printable(activity), total=steps, completed=done)
            try:
                yield
            finally:
                self._progress = None

    def step(self, metrics: Metrics, steps: int) -> None:
        shown = _STEP_FIELDS if "reward" in metrics else _WARM_START_FIELDS
        fields = [form.format(metrics[k]) for k, form in shown if metrics.get(k) is not None]
        line = "  ".join([f"step {metrics['step']:>{len(str(steps))}}/{steps}", *fields])
        self._errors.out(line, highlight=False)  # it holds only numbers, so nothing needs escaping
        if self._progress:
            self._progress.advance(self._progress.task_ids[0])

    def result(self, text: str) -> None:
        _write(self._output, text)


class _Console(Console):
    """One that never raises for a closed pipe, a lost terminal or a full disk."""

    @property  # type: ignore[misc]
    def file(self) -> Any:
        return _Stream(super().file)


class _Stream:
    """Showing a run's progress must not be able to end it."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> None:
        try:
            self._file.write(text)
            self._file.flush()
        except BlockingIOError:  # the reader is only slow
            pass
        except (OSError, ValueError):  # the second, if it was closed
            # From now on it takes anything, so that a reward's own print does not raise either.
            with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._file.fileno())

    def flush(self) -> None:
        """`write` has done it."""


def _write(console: Console, text: str, style: str | None = None) -> None:
    # A terminal that is not UTF-8 must not turn a finished run into a crash.
    text = printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.out(text, style=style, highlight=False)
