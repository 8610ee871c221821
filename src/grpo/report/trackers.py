"""Copies of the metrics for the trackers of --log-to. docs/trackers.md describes them."""

import hashlib
import math
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import Any

from grpo.errors import UserError, describe
from grpo.report.sinks.mlflow import MlflowSink
from grpo.report.sinks.sink import Opening, Sink
from grpo.report.sinks.tensorboard import TensorBoardSink
from grpo.report.sinks.trackio import TrackioSink
from grpo.report.sinks.wandb import WandbSink
from grpo.storage.parsing import read_lines
from grpo.storage.reading import read_history
from grpo.storage.schema import EVAL_STEPS, EvalStep
from grpo.utils.distributed import is_main_process

SINKS: dict[str, type[Sink]] = {
    "tensorboard": TensorBoardSink,
    "wandb": WandbSink,
    "mlflow": MlflowSink,
    "trackio": TrackioSink,
}
RETRY_SECONDS = 120  # each try at a server that is down holds the training up
_PROMPTS = ("system_prompt", "chat_template", "judge_rubric")
_MAY_HOLD_SECRETS = ("engine_arg",)  # such as --hf-token


def require_installed(names: Sequence[str]) -> None:
    for name in names:
        if name not in SINKS:
            raise UserError(f"--log-to {name!r} is no tracker. Use: {', '.join(SINKS)}.")
        SINKS[name].silence()
        try:
            # Each leaves a folder of its own name behind, which imports as an empty package.
            installed = import_module(name).__file__ is not None
        except ImportError:
            installed = False
        if not installed:
            raise UserError(f"--log-to {name} needs its library. Run: pip install {name}")


def require_trackers(names: Sequence[str]) -> None:
    require_installed(names)
    for name in names if is_main_process() else ():
        with _starting(name):
            SINKS[name].check()


class Trackers:
    """`first_step` is the first step to be trained. The folder's logs have those before it."""

    def __init__(
        self,
        names: Sequence[str],
        folder: Path,
        settings: dict[str, Any],
        first_step: int = 1,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        require_installed(names)
        self._feeds: list[_Feed] = []
        self._latest, self._warn = first_step - 1, warn
        self._not_ours = sys.exception()  # the caller may be in an `except` block of its own
        opening = Opening(folder.absolute(), shareable(settings), first_step, warn)
        past = _past(folder) if names else []
        try:
            for name in dict.fromkeys(names):
                with _starting(name):
                    sink = SINKS[name](opening)
                self._feeds.append(feed := _Feed(name, sink, warn))
                feed.send(past if sink.needs_past else [])
        except BaseException:
            self.close()
            raise

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Several calls for one step add up to one row."""
        if step < self._latest and self._feeds:
            self._warn(
                f"The trackers keep their {', '.join(metrics)} up to step {self._latest}, which "
                "was scored in another way. report.html has the curve that counts."
            )
            return
        self._latest = step
        for feed in self._feeds:
            feed.send([(step, metrics)])

    def close(self) -> None:
        """An exception that is on its way up gives the run its status."""
        stop = sys.exception()
        while self._feeds:
            self._feeds.pop().close(None if stop is self._not_ours else stop)


class _Feed:
    """Gives a sink each value once, and keeps its failures from the training."""

    def __init__(self, name: str, sink: Sink, warn: Callable[[str], None]) -> None:
        self._name, self._sink, self._warn, self._held = name, sink, warn, cache(sink.held)
        self._waiting: deque[tuple[int, Mapping[str, float | None]]] = deque()
        self._retry_at: float | None = None
        self._has_differed = False

    def send(self, rows: Sequence[tuple[int, Mapping[str, float | None]]]) -> None:
        self._waiting.extend(rows)
        if self._retry_at and monotonic() < self._retry_at:
            return
        try:
            self._drain()
        except Exception as error:
            if not self._retry_at:
                self._warn(f"{self._failed(error)}\nTraining goes on, and it is tried again later.")
            self._retry_at = monotonic() + RETRY_SECONDS
        else:
            self._retry_at = None

    def close(self, stop: BaseException | None) -> None:
        try:
            try:
                self._drain()
            finally:
                self._sink.close(stop)
        except Exception as error:
            lacks = f"the steps from {self._waiting[0][0]} on" if self._waiting else "the run's end"
            self._warn(f"{self._failed(error)}\nIt lacks {lacks}. metrics.jsonl has every step.")

    def _drain(self) -> None:
        while self._waiting:
            step, metrics = self._waiting[0]
            if values := self._new_values(step, metrics):
                self._sink.log(step, values)
            self._waiting.popleft()

    def _new_values(self, step: int, metrics: Mapping[str, float | None]) -> dict[str, float]:
        values = {}
        for name, value in metrics.items():
            if name == "step" or value is None or not math.isfinite(value):
                continue
            if (held := self._held(name).get(step)) is None:
                values[name] = value
            elif name in ("reward", "eval/reward") and held != value and not self._has_differed:
                self._has_differed = True
                self._warn(
                    f"{self._name} cannot replace a value, so it keeps those of an earlier try "
                    f"at these steps: {name} at step {step} is {held:g} there, and now {value:g}. "
                    f"To get a new tracker run, delete {self._name}/ in --out and --resume."
                )
        return values

    def _failed(self, error: Exception) -> str:
        return f"--log-to {self._name} failed: {_cause(error)}"


def shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A hash in place of a private value still shows which runs differ in it."""
    return {
        key: f"sha256:{hashlib.sha256(ascii(value).encode()).hexdigest()[:12]}"
        if value and key in (*_PROMPTS, *_MAY_HOLD_SECRETS)
        else _without_credentials(value)
        for key, value in settings.items()
    }


def _without_credentials(value: Any) -> Any:
    """An address can have them before its host, or in its query."""
    if isinstance(value, list):
        return list(map(_without_credentials, value))
    if isinstance(value, dict):
        return shareable(value)
    if not isinstance(value, str):
        return value
    return re.sub(r"(://[^\s?]*)\?\S+", r"\1", re.sub(r"://[^\s/]*@", "://", value))


def _past(folder: Path) -> list[tuple[int, Mapping[str, float | None]]]:
    """What a tracker lacks if it is new to the run, was down, or lost its buffer in a kill."""
    rows = {int(line["step"] or 0): line for line in read_history(folder)}
    rewards: dict[int, float | None] = {}
    for line in read_lines(folder / EVAL_STEPS, EvalStep):
        if not line.step:  # the curve starts again
            rewards.clear()
        rewards[line.step] = line.reward
    for step, reward in rewards.items():
        rows.setdefault(step, {})["eval/reward"] = reward
    return sorted(rows.items())


@contextmanager
def _starting(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"--log-to {name} did not start: {_cause(error)}\n"
            f"{SINKS[name].fix}, or leave out --log-to {name}."
        ) from None


def _cause(error: Exception) -> str:
    return str(_without_credentials(describe(error).partition("\n")[0]))
