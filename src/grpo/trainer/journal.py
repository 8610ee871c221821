"""Keep a run's progress, so that it can stop at any moment and go on from a whole step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from grpo.errors import UserError
from grpo.model.policy import save_policy
from grpo.records import Group
from grpo.results import TrainResult
from grpo.runs.files import whole_folder
from grpo.runs.progress import Progress, new_checkpoint
from grpo.trainer import tensors
from grpo.trainer.scribe import Scribe
from grpo.trainer.setup import Run
from grpo.trainer.steps import Step
from grpo.trainer.update import Learner

T = TypeVar("T")


class Journal:
    def __init__(
        self, run: Run, learner: Learner, folder: Path, progress: Progress, before: list[Group]
    ) -> None:
        self.progress, self._run, self._learner, self._folder = progress, run, learner, folder
        self._world, self._interrupts = run.world, run.interrupts
        self._saved = False
        self._scribes: list[Scribe] = []  # one on the first process, and none on the others
        self._world.on_leader(
            lambda: self._scribes.append(Scribe(run.config, folder, progress, before, run.display))
        )

    def close(self) -> None:
        for scribe in self._scribes:
            scribe.close()

    def warn(self, warnings: list[str]) -> None:
        self._tell(lambda scribe: list(map(scribe.warn, warnings)))

    def write_step(self, step: Step) -> None:
        self.progress.step += 1
        self.progress.cursor += len(step.groups)
        self._tell(lambda scribe: scribe.step(step))
        if _is_due(self.progress.step, self._run.config.save_every):
            self.save_checkpoint()
        self._interrupts.release()  # held since the step's first update

    def evaluation_is_due(self) -> bool:
        step = self.progress.step
        return step > self.progress.evaluated and _is_due(step, self._run.config.eval_every)

    def write_evaluation(self, answers: list[Group]) -> None:
        self._interrupts.hold()
        self.progress.evaluated = self.progress.step
        self._tell(lambda scribe: scribe.evaluation(answers))
        self._interrupts.release()

    def save_checkpoint(self) -> None:
        if not tensors.weights_are_finite(self._learner):
            raise UserError(
                f"The weights are not finite after step {self.progress.step}, and were not saved. "
                "Start a new run with a lower --lr."
            )
        self._tell(Scribe.settle)
        with self._world.enter_on_leader(
            lambda: new_checkpoint(self._folder, self.progress)
        ) as folder:
            if folder and self.progress.step:  # before that, the weights are those of --model
                tensors.save_tensors(self._learner, folder)

    def save(self) -> None:
        """A checkpoint, and the model for use. Training is over."""
        self._interrupts.hold()
        self._save()
        self._interrupts.release()

    @contextmanager
    def saving_at_any_stop(self) -> Iterator[None]:
        """An error or an interrupt keeps the finished steps."""
        display, progress = self._run.display, self.progress
        try:
            yield
        except BaseException as stop:
            self._learner.optimizer.zero_grad()
            if progress.step and not self._interrupts.holding and self._world.all_raised(stop):
                self._interrupts.hold()
                try:
                    self._save()
                    self._tell(Scribe.report)
                except UserError as error:  # it must not hide why the run stopped
                    display.warn(str(error))
            if progress.step:
                display.note(f"To continue, start it again with --resume --out {self._folder}")
            raise

    def finish(self, after: list[Group]) -> TrainResult:
        return self._tell(lambda scribe: scribe.result(after))

    def _save(self) -> None:
        run, path = self._run, self._folder / "model"

        def save_model() -> None:
            with whole_folder(path) as folder:
                save_policy(run.policy, run.collector.codec.tokenizer, folder)

        if not self._saved:
            self.save_checkpoint()
            self._learner.placement.hand_back()
            self._world.on_leader(save_model)
            self._saved = True
            run.display.note(f"Saved the model after step {self.progress.step} in {path}")

    def _tell(self, work: Callable[[Scribe], T]) -> T:
        return self._world.on_leader(lambda: work(self._scribes[0]))


def _is_due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0
