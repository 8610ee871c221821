"""Where a run begins: at step 0, or at its checkpoint."""

import zlib
from array import array
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from grpo.comparison import compare
from grpo.config import PYTHON_OBJECT
from grpo.data import fingerprint
from grpo.errors import UserError
from grpo.records import Group, Rollout, varies
from grpo.runs.changes import differences, refusal
from grpo.runs.files import whole_folder
from grpo.runs.progress import CHECKPOINTS, Origin, Progress, StartingAnswer, checkpoint_at
from grpo.task import Task
from grpo.trainer import tensors
from grpo.trainer.journal import Journal
from grpo.trainer.setup import Run
from grpo.trainer.steps import answer_held_out
from grpo.trainer.update import Learner

REFERENCE = f"{CHECKPOINTS}/reference"


def origin_of(run: Run, task: Task) -> Origin:
    """Call it before training. Processes that were given different runs are refused."""
    policy = run.policy
    origin = Origin(
        settings=run.config.stored(),
        rows=fingerprint(task.rows),
        held_out=fingerprint(task.held_out),
        tokens=_tokens_hash(run),
        reward_code=task.reward_code,
        frozen_weights=tensors.weights_hash(policy, trained=False),
        starting_weights="" if policy.is_adapter else tensors.weights_hash(policy, trained=True),
    )
    first, *others = run.world.gather(origin)
    for other in others:
        if found := differences(first, other):
            raise UserError(
                f"The processes differ in: {', '.join(found)}. Give every machine the same "
                "command and files and, to resume, the same run directory."
            )
    if policy.is_adapter:  # a script that builds one draws other weights in each process
        run.world.broadcast([weight.detach() for weight in policy.trainable().values()])
        origin.starting_weights = tensors.weights_hash(policy, trained=True)
    return origin


def require_shared(run: Run, folder: Path) -> None:
    """Each process writes its own shard of a checkpoint."""

    def look(name: str) -> None:
        if not (folder / name).exists():
            raise UserError(
                f"With --shard, all processes must see the same {folder}, and this one does not. "
                "Put --out on a file system that every machine shares."
            )

    with run.world.enter_on_leader(lambda: TemporaryDirectory(dir=folder)) as probe:
        run.world.each(lambda: look(Path(probe).name))


def begin(run: Run, learner: Learner, folder: Path, origin: Origin) -> Journal:
    before = answer_held_out(run, learner.placement)
    run.world.each(lambda: compare(before, before))  # if no row can be judged, say so now
    if learner.reference and run.config.model == PYTHON_OBJECT:
        with run.world.enter_on_leader(lambda: whole_folder(folder / REFERENCE)) as partial:
            tensors.save_reference(learner, partial)
    progress = Progress(origin=origin, before=list(map(_stored, before)))
    journal = Journal(run, learner, folder, progress, before)
    journal.warn(run.warnings)
    journal.write_evaluation(before)
    journal.save_checkpoint()
    return journal


def resume(run: Run, learner: Learner, folder: Path, now: Origin, progress: Progress) -> Journal:
    stored_reference = run.world.on_leader((folder / REFERENCE).is_dir)
    # An object was trained in place. That does no harm if all that it began with is stored.
    replaced = progress.step > 0 and progress.origin.settings["model"] == PYTHON_OBJECT
    excused = replaced and (stored_reference or not learner.reference)
    run.world.each(lambda: _require_same_model(run, progress.origin, now, excused))
    if learner.reference and stored_reference:
        tensors.load_reference(learner, folder / REFERENCE)
    if progress.step:
        tensors.load_tensors(learner, checkpoint_at(folder, progress.step))

    before = _score_again(run, progress.before)
    journal = Journal(run, learner, folder, progress, before)
    run.display.note(f"Resuming after step {progress.step}.")
    rewards = [group.answers[0].reward for group in before]
    pairs = zip(rewards, [old.reward for old in progress.before], strict=True)
    if changed := sum(varies(pair) or pair.count(None) == 1 for pair in pairs):
        text = f"The rewards now give {changed} of the held-out answers from before training"
        journal.warn([f"{text} other scores. The verdict uses the new ones."])
    return journal


def _require_same_model(run: Run, then: Origin, now: Origin, any_start: bool) -> None:
    same_start = any_start or now.starting_weights == then.starting_weights
    if now.frozen_weights != then.frozen_weights or not same_start:
        text = f"--model {run.config.model} does not have the weights that"
        raise refusal(run.config, [f"{text} {then.settings['model']} had at the start."])
    if now.tokens != then.tokens:
        text = "The tokenizer, its chat template or the end tokens have changed."
        raise refusal(run.config, [f"{text} If the run was given tokenizer=, pass it again."])


def _tokens_hash(run: Run) -> str:
    checksum = zlib.crc32(array("q", sorted(run.policy.end_ids)))
    for prompt in run.prompts + run.held_out:
        checksum = zlib.crc32(array("q", prompt.ids), checksum)
    return f"{checksum:08x}"


def _score_again(run: Run, answers: list[StartingAnswer]) -> list[Group]:
    """So that a reward that was mended meanwhile judges both ends of the run alike."""
    rollouts = [
        [Rollout(prompt.ids, old.answer_ids, (), old.truncated, old.stopped)]
        for prompt, old in zip(run.held_out, answers, strict=True)
    ]
    groups = run.collector.score(run.held_out, rollouts, run.state(0, 0)).groups
    run.interrupts.check()
    return groups


def _stored(group: Group) -> StartingAnswer:
    (answer,) = group.answers
    return StartingAnswer(**asdict(answer.rollout), reward=answer.reward)
