"""The time that each phase of a step takes."""

import time
from typing import Literal, get_args

from grpo.records import Metrics
from grpo.utils.distributed import World

Phase = Literal["sampling", "reference", "gradient", "optimizer"]


class Stopwatch:
    def __init__(self, world: World) -> None:
        self._world = world
        self.start_step()

    def start_step(self) -> None:
        self._start = self._last_lap = time.perf_counter()
        self._communication_before = self._world.seconds
        self._seconds = dict.fromkeys(get_args(Phase), 0.0)

    def lap(self, phase: Phase) -> None:
        """Count the time since the last lap towards this phase."""
        now = time.perf_counter()
        self._seconds[phase] += now - self._last_lap
        self._last_lap = now

    def metrics(self) -> Metrics:
        times: Metrics = {"seconds": time.perf_counter() - self._start}
        times |= {f"{phase}_seconds": seconds for phase, seconds in self._seconds.items()}
        if self._world.size > 1:
            times["communication_seconds"] = self._world.seconds - self._communication_before
        return times
