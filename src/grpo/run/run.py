"""All that surrounds the loop: a run's progress, evaluations, logs and checkpoints.

A run can stop at any moment, and go on from a whole step.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from typing import TypeVar

from grpo.errors import UserError
from grpo.evaluation.best import note_evaluation, set_best
from grpo.evaluation.comparison import change_between
from grpo.evaluation.pairwise import count_outcomes
from grpo.records import Group, Metrics, Row, Stop
from grpo.rewards.errors import describe_error
from grpo.rewards.relative import describe_relative
from grpo.run.baseline import Baseline, judge_again
from grpo.run.checkpoint import Checkpointer
from grpo.run.evaluator import Evaluator
from grpo.run.logger import RunLogger, step_metrics
from grpo.run.loop import StepResult, Trainer
from grpo.run.schedule import rate_schedules
from grpo.run.setup import Setup
from grpo.storage.folder import update_header
from grpo.storage.schema import Comparison, NoVerdict, Progress

T = TypeVar("T")


class Run:
    def __init__(
        self,
        setup: Setup,
        trainer: Trainer,
        checkpointer: Checkpointer,
        progress: Progress,
        baseline: Baseline,
        evaluator: Evaluator,
    ) -> None:
        """The trainer goes on from `progress`."""
        self.progress, self.baseline, self.folder = progress, baseline, checkpointer.folder
        self._setup, self._trainer, self._checkpointer = setup, trainer, checkpointer
        self._world, self._interrupts = setup.world, setup.interrupts
        self._model_saved, self._first_step = False, progress.step
        self.evaluator, self.untested = evaluator, evaluator.untested
        self._lr, self._schedules = setup.learning_rate, rate_schedules(setup.config, progress)
        self._answers: tuple[int, list[Group]] = -1, []  # the latest, with its step
        self._world.on_rank_zero(self._open_logger)
        trainer.step, trainer.cursor = progress.step, progress.cursor
        trainer.policy.trust_region.scale = progress.lr_scale

    def learning_rates(self) -> list[float]:
        """One for each optimiser step of the next step."""
        each = self._setup.config.updates_per_batch * self._setup.config.mini_batches
        done = self.progress.step * each
        schedule = next(one for last, one in self._schedules if self.progress.step < last)
        return [self._lr.after(n) * schedule.share(n) for n in range(done, done + each)]

    def record(self, result: StepResult) -> Metrics:
        """Count a step as finished, and log it."""
        setup, trainer, progress = self._setup, self._trainer, self.progress
        progress.step, progress.cursor = trainer.step, trainer.cursor
        progress.lr_scale = trainer.policy.trust_region.scale
        metrics = step_metrics(progress.step, result, setup.method, setup.config.updates_per_batch)
        groups, advantages = result.rollouts.groups, result.advantages.tolist()
        self._with_logger(lambda logger: logger.step(metrics, groups, advantages))
        if result.rollouts.relative:
            self._note_relative(result.rollouts.relative)
        return metrics

    def needs_evaluation(self) -> bool:
        return self.progress.step > self.progress.evaluated

    def evaluate(self) -> None:
        self.record_evaluation(self._held_out_answers())

    def is_out_of_patience(self) -> bool:
        best = self.progress.best
        return bool(best and best.evaluations_since >= (self._setup.config.patience or inf))

    def reason_to_stop(self, metrics: Metrics) -> Stop | None:
        """After a step. It calls all the callbacks."""
        config = self._setup.config
        if config.keep_best or config.patience:
            self.evaluator.require_a_reward()
        is_asked = self._world.on_rank_zero(lambda: _call(self._setup.callbacks, metrics))
        if self.progress.step >= config.steps:
            return None
        return "callback" if is_asked else "collapse" if self._has_collapsed() else None

    def _has_collapsed(self) -> bool:
        """If so, it says why."""
        if not (message := self._with_logger(RunLogger.collapse)):
            return False
        if not self._setup.config.shuffle:  # the latest rows may just be the hardest
            change = change_between(self.baseline.at_step_0, self._held_out_answers())
            if not (change and change.verdict == "worse"):
                return False
        self.warn([message])
        return True

    def record_warm_start(self, lines: Sequence[Metrics], rows: Sequence[Row]) -> None:
        self._with_logger(lambda logger: logger.warm_start(lines, rows))

    def record_evaluation(self, answers: list[Group]) -> None:
        self._interrupts.hold()
        progress, step = self.progress, self.progress.step
        progress.evaluated = step
        if step and (judged := count_outcomes(answers)) and judged.was_down:
            self.warn([f"The judge scored no held-out answer, so step {step} is not evaluated."])
        elif self.evaluator.has_a_reward:
            note_evaluation(progress, self.baseline.before, answers)
            start = self.baseline.at_step_0
            self._with_logger(lambda logger: logger.evaluation(step, start, answers))
            if self._setup.config.keep_best and progress.best and progress.best.step == step:
                self._checkpointer.save_best()
        self._interrupts.release()

    def restart_curve(self) -> None:
        """Log step 0 again, since the evaluations so far were under other code."""
        start = self.baseline.at_step_0
        if self.evaluator.has_a_reward:
            self._with_logger(lambda logger: logger.evaluation(0, start, start))

    def open_trackers(self) -> None:
        self._with_logger(RunLogger.open_trackers)

    def warn(self, warnings: list[str]) -> None:
        self._with_logger(lambda logger: list(map(logger.warn, warnings)))

    def save_checkpoint(self) -> None:
        self._with_logger(RunLogger.flush)
        self._checkpointer.save(self.progress)

    def finish(self, stopped_by: Stop | None) -> tuple[Comparison | NoVerdict, list[Group]]:
        """Save the model and evaluate it. It returns the verdict and the held-out answers."""
        self._interrupts.hold()
        self._save_all()
        self._interrupts.release()
        evaluator, after = self.evaluator, self._latest_answers()
        if evaluator.runs_users_code and self.progress.step > self._first_step:
            parts = self._setup, self._checkpointer, evaluator, self.progress
            self.baseline = judge_again(*parts)
            if self.baseline.shifted:
                self.restart_curve()
        after = evaluator.against(self.baseline.before, after)
        if (judged := count_outcomes(after)) and judged.was_down:
            raise UserError(
                "There is no verdict, since the judge scored none of the held-out answers. A "
                "warning above has the cause. Mend that, and --resume gives the verdict."
            )
        if self.needs_evaluation():
            self.record_evaluation(after)
        reason = "" if evaluator.has_a_reward else describe_relative(evaluator.left_out)
        ends = self.baseline.before, self.baseline.warm, after
        return self._with_logger(lambda log: log.result(*ends, stopped_by, reason)), after

    def close(self) -> None:
        if self._world.is_rank_zero:
            self._logger.close()

    @contextmanager
    def saving_at_any_stop(self) -> Iterator[None]:
        """An error or an interrupt keeps the finished steps."""
        display, progress = self._setup.display, self.progress
        try:
            yield
        except BaseException as stop:
            self._trainer.learner.optimizer.zero_grad()
            # A branch that fails before its first step is removed, as a new run is.
            is_new = self._setup.config.begins_branch and progress.step == self._first_step
            is_kept = progress.has_trained and not (is_new and isinstance(stop, Exception))
            if is_kept and not self._interrupts.holding and self._world.all_raised(stop):
                self._interrupts.hold()
                try:
                    self._save_all()
                    self._with_logger(RunLogger.report)
                except UserError as error:  # it must not hide why the run stopped
                    display.warn(str(error))
            if is_kept:
                display.note(f"To continue, start it again with --resume --out {self.folder}")
            raise

    def _held_out_answers(self) -> list[Group]:
        """Of the model as it is."""
        return self.evaluator.against(self.baseline.before, self._latest_answers())

    def _latest_answers(self) -> list[Group]:
        """Before any judge has compared them."""
        if self._answers[0] != self.progress.step:
            self._answers = self.progress.step, self.evaluator.answer()
        return self._answers[1]

    def _note_relative(self, tested: Mapping[str, bool]) -> None:
        """A reward that proves relative is also taken out of the evaluations so far."""
        progress, evaluator = self.progress, self.evaluator
        progress.relative.update(tested)
        self.untested = evaluator.untested
        if not (names := [name for name, is_relative in tested.items() if is_relative]):
            return
        self.warn([describe_relative(names)])
        before, warm = self.baseline.before, self.baseline.warm
        before, warm = evaluator.without_relative(before), warm and evaluator.without_relative(warm)
        self.baseline = Baseline(before, warm)
        progress.note_start(before, warm)
        progress.best = progress.best_scores = progress.peak = None
        if evaluator.has_a_reward and not progress.evaluated:
            set_best(progress, 0, self.baseline.before, self.baseline.at_step_0)
            self.restart_curve()

    def _save_all(self) -> None:
        """A checkpoint, and the model for use. Training is over."""
        if not self._model_saved:
            self.save_checkpoint()
            path = self._checkpointer.save_model()
            self._model_saved = True
            self._setup.display.note(f"Saved the model after step {self.progress.step} in {path}")

    def _open_logger(self) -> None:
        config, display = self._setup.config, self._setup.display
        dtype = str(self._setup.policy.published.dtype).removeprefix("torch.")
        code = self._setup.method.code, self._setup.scoring
        update_header(self.folder, self._setup.path.name, dtype, *code)
        self._logger = RunLogger(config, self.folder, self.progress, self.baseline.before, display)
        self._setup.cleanup.callback(self._logger.close)  # also at a stop before the first step

    def _with_logger(self, work: Callable[[RunLogger], T]) -> T:
        """Only the first process has a logger. Its result or its error reaches all."""
        return self._world.on_rank_zero(lambda: work(self._logger))


def _call(callbacks: Sequence[Callable[[Metrics], object]], metrics: Metrics) -> bool:
    try:
        return any([callback(dict(metrics)) for callback in callbacks])  # noqa: C419
    except Exception as error:
        raise UserError(describe_error("A callback", error)) from error
