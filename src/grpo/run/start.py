"""Where a run begins: at step 0, or at its checkpoint."""

import zlib
from array import array
from pathlib import Path
from tempfile import TemporaryDirectory

from grpo.config.settings import FOR_JUDGE, PYTHON_OBJECT
from grpo.data import fingerprint
from grpo.errors import UserError
from grpo.evaluation.comparison import compare
from grpo.rewards.relative import describe_relative
from grpo.run.baseline import Baseline, judge_again, starting_weights
from grpo.run.checkpoint import Checkpointer, weights_hash
from grpo.run.evaluator import Evaluator
from grpo.run.job import Task
from grpo.run.loop import Trainer
from grpo.run.planner import describe_plan
from grpo.run.run import Run
from grpo.run.setup import Setup
from grpo.run.warm_start import warm_start
from grpo.storage.changes import FREE, differences, refusal
from grpo.storage.checkpoints import rewind_best
from grpo.storage.schema import (
    REFERENCE,
    START,
    Fingerprint,
    Progress,
)


def fingerprint_of(setup: Setup, task: Task) -> Fingerprint:
    """What the run begins from. It refuses processes that were given different runs."""
    policy, time = setup.policy, setup.collector.renderer.template.time
    origin = Fingerprint(
        settings=setup.config.stored(),
        rows=fingerprint(task.rows),
        held_out=fingerprint(task.held_out),
        tokens=_tokens_hash(setup),
        reward_code=task.reward_code,
        harness_code=task.harness_code,
        method_code=task.method.code,
        frozen_weights=weights_hash(policy, trained=False),
        starting_weights="" if policy.is_adapter else weights_hash(policy, trained=True),
        template_time=time.isoformat() if time else None,
        conventions=setup.collector.renderer.conventions,
        memory_plan=setup.memory_plan,
    )
    first, *others = setup.world.gather(origin)
    for other in others:
        if found := differences(first, other):
            raise UserError(
                f"The processes differ in: {', '.join(found)}. Give every machine the same "
                "command and files and, to resume, the same run directory."
            )
    if policy.is_adapter:  # a script that builds one draws other weights in each process
        setup.world.broadcast([weight.detach() for weight in policy.trainable().values()])
        origin.starting_weights = weights_hash(policy, trained=True)
    return origin


def require_shared(setup: Setup, folder: Path) -> None:
    """Refuse a folder that some process cannot see: each writes its shard of a checkpoint."""

    def look(name: str) -> None:
        if not (folder / name).exists():
            raise UserError(
                f"With --shard, all processes must see the same {folder}, and this one does not. "
                "Put --out on a file system that every machine shares."
            )

    with setup.world.enter_on_rank_zero(lambda: TemporaryDirectory(dir=folder)) as probe:
        setup.world.all_gather(lambda: look(Path(probe).name))


def begin(setup: Setup, trainer: Trainer, folder: Path, origin: Fingerprint) -> Run:
    """Evaluate the model as it is, do any warm start, and save the checkpoint of step 0."""
    checkpointer = Checkpointer(setup, trainer.learner, folder)
    progress, warm, lines = Progress(origin=origin, before=[]), None, []
    evaluator = Evaluator(setup, progress.relative, trainer.sampling)
    if setup.config.eval_reward:
        evaluator.test_rewards()
    before, is_object = evaluator.answer(), setup.config.model == PYTHON_OBJECT
    evaluator.require_a_reward()
    if evaluator.has_a_reward:
        setup.world.all_gather(
            lambda: compare(before, before)
        )  # if no row can be judged, say so now
    replays = setup.config.has_episodes  # they are played again, with the weights of each point
    if setup.demonstrations:
        if replays:
            checkpointer.save_weights(START)
        lines = warm_start(trainer, setup.demonstrations, setup.display)
        warm = evaluator.against(before, evaluator.answer())
    progress.note_start(before, warm)
    if replays or (trainer.learner.reference and (warm or is_object)):
        checkpointer.save_weights(REFERENCE)
    run = Run(setup, trainer, checkpointer, progress, Baseline(before, warm), evaluator)
    left_out = evaluator.left_out
    run.warn(setup.warnings + ([describe_relative(left_out)] if left_out else []))
    if evaluator.has_judge:
        setup.display.note("The judge compares held-out answers with the first, which have 0.5.")
    if lines:
        run.record_warm_start(lines)
    run.record_evaluation(warm or before)
    run.save_checkpoint()
    return run


def resume(
    setup: Setup, trainer: Trainer, folder: Path, now: Fingerprint, progress: Progress
) -> Run:
    """Check that the model is the one that the run began with, and load the checkpoint."""
    checkpointer = Checkpointer(setup, trainer.learner, folder)
    evaluator = Evaluator(setup, progress.relative, trainer.sampling)
    lacks_start = setup.config.has_episodes and not checkpointer.has(starting_weights(progress))
    # An object was trained in place. That does no harm if what is needed of its start is stored.
    replaced = progress.has_trained and progress.origin.settings["model"] == PYTHON_OBJECT
    has_reference = checkpointer.has(REFERENCE)
    excused = replaced and (has_reference or not trainer.learner.reference) and not lacks_start
    setup.world.all_gather(lambda: _require_same_model(setup, progress.origin, now, excused))
    if lacks_start:
        checkpointer.save_weights(starting_weights(progress))
    if trainer.learner.reference and has_reference:
        checkpointer.load_reference()
    setup.world.on_rank_zero(lambda: rewind_best(folder))
    same_rewards = _judges(progress.origin) == _judges(now)
    edited = not same_rewards or progress.origin.harness_code != now.harness_code
    replanned = progress.origin.memory_plan != now.memory_plan
    _update_origin(progress.origin, now)
    if not same_rewards:
        progress.relative.clear()
        evaluator.test_rewards()
    evaluator.require_a_reward()

    if setup.engine_check and not setup.is_served_as_loaded:
        with trainer.sampling():  # which checks the servers, before they replay any episode
            pass
    baseline = judge_again(setup, checkpointer, evaluator, progress, edited)
    if progress.has_trained:
        checkpointer.load(progress.step)
    run = Run(setup, trainer, checkpointer, progress, baseline, evaluator)
    setup.display.note(f"Resuming after step {progress.step}.")
    if replanned:
        plan = describe_plan(setup.policy)
        run.warn([f"The memory plan is now {plan}. Rounding will differ from an unbroken run's."])
    if changed := baseline.changed:
        text = f"The rewards now give {changed} of the held-out answers from before training"
        run.warn([f"{text} other scores. The verdict uses the new ones."])
    if baseline.shifted:
        run.restart_curve()
    return run


def _judges(origin: Fingerprint) -> object:
    judge = [origin.settings.get(key) for key in ("judge_model", "judge_rubric")]
    return origin.reward_code, origin.settings.get("eval_reward", []), judge


def _update_origin(origin: Fingerprint, now: Fingerprint) -> None:
    """Take over what a resumed run may change."""
    for key in set(FOR_JUDGE) - now.settings.keys():  # one that is not set is not stored
        origin.settings.pop(key, None)
    origin.settings |= {key: value for key, value in now.settings.items() if key in FREE}
    origin.reward_code, origin.harness_code = now.reward_code, now.harness_code
    origin.template_time, origin.memory_plan = now.template_time, now.memory_plan


def _require_same_model(setup: Setup, then: Fingerprint, now: Fingerprint, any_start: bool) -> None:
    same_start = any_start or now.starting_weights == then.starting_weights
    if now.frozen_weights != then.frozen_weights or not same_start:
        text = f"--model {setup.config.model} does not have the weights that"
        raise refusal(setup.config, [f"{text} {then.settings['model']} had at the start."])
    if now.tokens != then.tokens:
        text = "The tokenizer, its chat template or the end tokens have changed."
        raise refusal(setup.config, [f"{text} If the run was given tokenizer=, pass it again."])


def _tokens_hash(setup: Setup) -> str:
    checksum = zlib.crc32(array("q", sorted(setup.policy.end_ids)))
    for prompt in setup.prompts + setup.held_out:
        checksum = zlib.crc32(array("q", prompt.ids), checksum)
    return f"{checksum:08x}"
