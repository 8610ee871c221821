"""Tell of a run: in its logs, its report, the terminal and the trackers. One process does this."""

from pathlib import Path

from grpo.comparison import Comparison, NothingToJudge, compare
from grpo.config import Config
from grpo.records import Group
from grpo.report.page import write_report
from grpo.results import TrainResult, train_result
from grpo.runs.folder import write_config
from grpo.runs.log import RunLog
from grpo.runs.progress import Progress
from grpo.system.display import Display
from grpo.trackers import Trackers
from grpo.trainer.health import problems_after
from grpo.trainer.steps import Step

QUIET_STEPS = 100  # before a warning of the same kind is given again


class Scribe:
    def __init__(
        self,
        config: Config,
        folder: Path,
        progress: Progress,
        before: list[Group],
        display: Display,
    ) -> None:
        """From here on, the folder holds what it held at `progress`."""
        self._steps, self._progress, self._before = config.steps, progress, before
        self._display = display
        self._trackers = Trackers(config.log_to, folder, config.stored(), progress.step + 1)
        self._log = RunLog(folder, progress.log_bytes)
        self._log.write_held_out(before)
        write_config(folder, config)
        self._history = self._log.history()

    def close(self) -> None:
        self._trackers.close()

    def warn(self, message: str) -> None:
        self._display.warn(message)
        self._log.write_warning(self._progress.step, message)

    def step(self, step: Step) -> None:
        number, warned = self._progress.step, self._progress.warned
        self._log.write_step(step.metrics, step.groups, step.advantages)
        self._history.append(step.metrics)
        self._trackers.log(number, step.metrics)
        self._display.step(step.metrics, self._steps)
        for kind in [kind for kind, at in warned.items() if at + QUIET_STEPS <= number]:
            del warned[kind]
        for kind, message in problems_after(self._history, self._steps).items():
            if kind not in warned:
                warned[kind] = number
                self.warn(message)

    def evaluation(self, answers: list[Group]) -> None:
        try:
            change = compare(self._before, answers)
        except NothingToJudge as error:  # a look on the way must not end the training
            self.warn(str(error))
        else:
            self._held_out(change)

    def _held_out(self, change: Comparison) -> None:
        step = self._progress.step
        self._log.write_eval_step(step, change)
        self._trackers.log(step, {"eval/reward": change.after})
        since = f", from {change.before:.3f}: {change.verdict}" if step else ""
        self._display.note(f"Held-out reward at step {step}: {change.after:.3f}{since}")

    def settle(self) -> None:
        """Put the logs safely on the disk, and their lengths in the progress."""
        self._progress.log_bytes = self._log.synced_lengths()

    def result(self, after: list[Group]) -> TrainResult:
        change = compare(self._before, after)
        if change.rows_scored_once:
            self.warn(
                f"{change.rows_scored_once} rows were scored only before or only after training, "
                "and are left out. Many such rows rule out a clear verdict. Have the reward give "
                "a bad answer a low score, and not None."
            )
        if self._progress.step > self._progress.evaluated:
            self._held_out(change)
        self._log.write_held_out(self._before, after)
        self._log.write_result(change)
        self.report()
        return train_result(change, self._before, after, self._log.folder)

    def report(self) -> None:
        write_report([self._log.folder], self._log.folder / "report.html")
