"""The held-out answers from before training, which every verdict starts from.

Users' code, and whatever it imports or reads, may change during a run or between its parts. So
these are judged again beside the answers that they are compared with.
"""

from dataclasses import dataclass

from grpo.evaluation.best import set_best
from grpo.evaluation.comparison import paired_interval, rewards_of
from grpo.records import Group, varies
from grpo.run.checkpoint import Checkpointer
from grpo.run.evaluator import Evaluator
from grpo.run.setup import Setup
from grpo.storage.schema import BEST, REFERENCE, START, Progress, StartingAnswer


@dataclass(frozen=True)
class Baseline:
    before: list[Group]  # any training
    warm: list[Group] | None = None  # after a warm start
    changed: int = 0  # scores that differed when it was judged again
    shifted: bool = False  # and by more than the noise of a judge that samples

    @property
    def at_step_0(self) -> list[Group]:
        return self.warm or self.before


def starting_weights(progress: Progress) -> str:
    """The folder in which a run with episodes keeps the weights from before any training."""
    return START if progress.warm else REFERENCE


def judge_again(
    setup: Setup,
    checkpointer: Checkpointer,
    evaluator: Evaluator,
    progress: Progress,
    edited: bool = False,
    afresh: bool = False,
    same_rows: bool = True,
) -> Baseline:
    """The baseline under today's code.

    `edited`: the code is known to have changed, whatever the scores say. `afresh`: the stored
    answers are not those of these rows and settings, and the model is still as it was loaded.
    """

    def scored(answers: list[StartingAnswer]) -> list[Group]:
        pairs = zip(setup.held_out, answers, strict=True)
        return evaluator.score_again([answer.turn(prompt.ids) for prompt, answer in pairs])

    def played(name: str) -> list[Group]:
        with checkpointer.weights_from(name, progress):
            return evaluator.answer_as_loaded()

    if setup.config.has_episodes:  # users' code takes part in them, so they are played again
        before = played(starting_weights(progress))
        warm = played(REFERENCE) if progress.warm and checkpointer.has(REFERENCE) else None
    elif afresh:
        start = starting_weights(progress)
        before = played(start) if checkpointer.has(start) else evaluator.answer()
        warm = played(REFERENCE) if progress.warm else None
    else:
        before, warm = scored(progress.before), scored(progress.warm) if progress.warm else None
    warm = warm and evaluator.against(before, warm)

    changed = _differing(before, progress.before) if same_rows else 0
    if afresh and not edited and not changed:  # the same scores may be those of other answers
        progress.note_start(before, warm)
    baseline = Baseline(before, warm, changed, bool(changed) and _shifted(before, progress.before))
    if edited or changed or (warm and progress.warm and _differing(warm, progress.warm)):
        # Scores from other code cannot compete with new ones. A model that was kept is tried anew.
        progress.note_start(before, warm)
        best, progress.best, progress.best_scores, progress.peak = progress.best, None, None, None
        if best and not best.step:
            set_best(progress, 0, before, baseline.at_step_0)
        elif best and checkpointer.has(BEST):
            set_best(progress, best.step, before, evaluator.against(before, played(BEST)))
    return baseline


def _differing(answers: list[Group], stored: list[StartingAnswer]) -> int:
    pairs = zip(rewards_of(answers), [old.reward for old in stored], strict=True)
    return sum(varies(pair) or pair.count(None) == 1 for pair in pairs)


def _shifted(answers: list[Group], stored: list[StartingAnswer]) -> bool:
    then = [answer.reward or 0 for answer in stored]
    low, high = paired_interval(then, [reward or 0 for reward in rewards_of(answers)])
    return not low <= 0 <= high
