"""Where a run begins: at step 0, at its checkpoint, or at a copy of its parent's."""

import shutil
import zlib
from array import array
from pathlib import Path
from tempfile import TemporaryDirectory

from grpo.config.settings import FOR_JUDGE, JUDGE_CODE, PYTHON_OBJECT
from grpo.errors import UserError
from grpo.evaluation.comparison import compare
from grpo.rewards.relative import describe_relative
from grpo.run.baseline import Baseline, judge_again, starting_weights
from grpo.run.branch import Branch
from grpo.run.checkpoint import Checkpointer, weights_hash
from grpo.run.evaluator import Evaluator
from grpo.run.job import Task
from grpo.run.loop import Trainer
from grpo.run.planner import describe_plan
from grpo.run.run import Run
from grpo.run.setup import Setup
from grpo.run.warm_start import warm_start
from grpo.storage.changes import FREE, differences, edited_code, refusal
from grpo.storage.checkpoints import checkpoint_at, require_intact, rewind_best
from grpo.storage.folder import finish_branching
from grpo.storage.parent import Parent
from grpo.storage.schema import (
    BEST,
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
        **vars(task.hashes()),
        tokens=_tokens_hash(setup),
        frozen_weights=weights_hash(policy, trained=False),
        starting_weights="" if policy.is_adapter else weights_hash(policy, trained=True),
        template_time=time.isoformat() if time else None,
        conventions=setup.conventions,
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
    progress, warm, learned = Progress(origin=origin, before=[]), None, None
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
        if replays or is_object:
            checkpointer.save_weights(START)
        learned = warm_start(trainer, setup.demonstrations, setup.display)
        warm = evaluator.against(before, evaluator.answer())
    progress.note_start(before, warm)
    if replays or warm or is_object:  # even at beta 0, which a branch may raise
        checkpointer.save_weights(REFERENCE)
    run = Run(setup, trainer, checkpointer, progress, Baseline(before, warm), evaluator)
    left_out = evaluator.left_out
    run.warn(setup.warnings + ([describe_relative(left_out)] if left_out else []))
    if evaluator.has_judge:
        setup.display.note("The judge compares held-out answers with the first, which have 0.5.")
    if learned:
        run.record_warm_start(*learned)
    run.record_evaluation(warm or before)
    run.save_checkpoint()
    return run


def resume(
    setup: Setup, trainer: Trainer, folder: Path, now: Fingerprint, progress: Progress
) -> Run:
    """Check that the model is the one that the run began with, and load the checkpoint."""
    checkpointer = Checkpointer(setup, trainer.learner, folder)
    evaluator = Evaluator(setup, progress.relative, trainer.sampling)
    _restore_start(setup, trainer, checkpointer, now, progress)
    setup.world.all_gather(lambda: _require_same_tokens(setup, progress.origin, now))
    setup.world.on_rank_zero(lambda: rewind_best(folder))
    then, mended = progress.origin, set(edited_code(progress.origin, now.used_code))
    same_rewards = _judges(then) == _judges(now) and not mended & {"reward", "eval_reward"}
    edited = bool(mended) or not same_rewards or then.harness_code != now.harness_code
    has_other_curve = "eval_reward" in mended or _eval_rewards(then) != _eval_rewards(now)
    replanned = progress.origin.memory_plan != now.memory_plan
    _update_origin(progress.origin, now)
    if not same_rewards:
        progress.relative.clear()
        evaluator.test_rewards()
    evaluator.require_a_reward()

    _check_servers(setup, trainer)
    baseline = judge_again(setup, checkpointer, evaluator, progress, edited)
    if progress.has_trained:
        checkpointer.load(progress.step)
    run = Run(setup, trainer, checkpointer, progress, baseline, evaluator)
    setup.display.note(f"Resuming after step {progress.step}.")
    if replanned:
        plan = describe_plan(setup.policy)
        run.warn([f"The memory plan is now {plan}. Rounding will differ from an unbroken run's."])
    _warn_of_new_scores(run)
    if baseline.shifted or has_other_curve:
        run.restart_curve()
    return run


def fork(
    setup: Setup,
    trainer: Trainer,
    folder: Path,
    now: Fingerprint,
    branch: Branch,
    warnings: list[str],
) -> Run:
    """Go on from the copy of a parent's checkpoint, and replace it by the branch's own."""
    config, progress, then = setup.config, branch.progress, branch.progress.origin
    checkpointer = Checkpointer(setup, trainer.learner, folder)
    evaluator = Evaluator(setup, progress.relative, trainer.sampling)
    afresh = branch.answers_otherwise or then.tokens != now.tokens
    if not branch.prompts_otherwise:
        setup.world.all_gather(lambda: _require_same_tokens(setup, then, now))
    if progress.warm and not checkpointer.has(REFERENCE) and (afresh or trainer.learner.reference):
        text = "It has not kept the weights from the end of its warm start, which are needed for "
        raise refusal(config, [text + "--beta above 0, and for other rows or prompts."])
    _restore_start(setup, trainer, checkpointer, now, progress, afresh)
    # An object may have been trained since, so what is known of the model stays.
    settings = now.settings | {"model": then.settings["model"]}
    progress.origin = now.model_copy(
        update={"settings": settings, "starting_weights": then.starting_weights}
    )
    if edited := branch.judges_otherwise:
        progress.relative.clear()
        evaluator.test_rewards()
    evaluator.require_a_reward()

    _check_servers(setup, trainer)
    same_rows = then.held_out == now.held_out
    baseline = judge_again(setup, checkpointer, evaluator, progress, edited, afresh, same_rows)
    if evaluator.has_a_reward and edited:  # if no row can be judged, say so now
        setup.world.all_gather(lambda: compare(baseline.before, baseline.before))
    if progress.has_trained:
        checkpointer.load(progress.step)
        checkpointer.convert_moments(then.settings.get("adam_betas", config.adam_betas))
    if lacks_best := config.keep_best and not checkpointer.has(BEST):
        progress.best = progress.best_scores = None

    run = Run(setup, trainer, checkpointer, progress, baseline, evaluator)
    for note in branch.notes():
        setup.display.note(note)
    if branch.fork.changed:  # or else the parent's logs have these warnings
        left_out = evaluator.left_out
        run.warn(setup.warnings + warnings + ([describe_relative(left_out)] if left_out else []))
    elif then.memory_plan != now.memory_plan:
        plan = describe_plan(setup.policy)
        run.warn([f"The memory plan is now {plan}. Rounding will differ from the parent's."])
    if not edited:
        _warn_of_new_scores(run)
    if (restarts := edited or baseline.shifted) and progress.step:
        run.restart_curve()
    # Patience counts from the fork, so any evaluation that is due there comes first.
    waits_anew = config.patience and (restarts or branch.trains_otherwise)
    if restarts or lacks_best or (waits_anew and run.needs_evaluation()):
        run.evaluate()
    if waits_anew and progress.best:
        progress.best.evaluations_since = 0

    setup.world.on_rank_zero(lambda: shutil.rmtree(checkpoint_at(folder, progress.step)))
    run.save_checkpoint()
    run.open_trackers()
    setup.world.on_rank_zero(lambda: finish_branching(folder, branch.parent.header, branch.fork))
    return run


def preview(setup: Setup, task: Task, trainer: Trainer, parent: Parent) -> None:
    """Give the trainer the weights that a branch would begin with. It writes nothing."""
    progress, checkpointer = parent.progress, Checkpointer(setup, trainer.learner, parent.folder)
    require_intact(parent.folder, progress)
    is_object = setup.config.model == PYTHON_OBJECT
    replaced = is_object and progress.origin.settings["model"] == PYTHON_OBJECT
    now = fingerprint_of(setup, task)
    _require_same_model(setup, progress.origin, now, replaced and progress.has_trained)
    if progress.has_trained:
        for weight in trainer.learner.parameters if is_object else ():
            weight.data = weight.data.clone()  # until now, a view of the caller's own
        checkpointer.load(progress.step, only_weights=True)
    if trainer.learner.reference and checkpointer.has(REFERENCE):
        checkpointer.load_reference()
    setup.display.note(f"With the weights of {parent.folder} after step {progress.step}.")


def _warn_of_new_scores(run: Run) -> None:
    if changed := run.baseline.changed:
        text = f"The rewards now give {changed} of the held-out answers from before training"
        run.warn([f"{text} other scores. The verdict uses the new ones."])


def _restore_start(
    setup: Setup,
    trainer: Trainer,
    checkpointer: Checkpointer,
    now: Fingerprint,
    progress: Progress,
    answers_again: bool = False,
) -> None:
    """Check that the model is the one that the run began with, and load any stored reference."""
    config, has_reference = setup.config, checkpointer.has(REFERENCE)
    replays = config.has_episodes or answers_again
    lacks_start = replays and not checkpointer.has(starting_weights(progress))
    # An object was trained in place. That does no harm if what is needed of its start is stored.
    replaced = progress.has_trained and progress.origin.settings["model"] == PYTHON_OBJECT
    excused = replaced and (has_reference or not trainer.learner.reference) and not lacks_start
    excused &= config.model == PYTHON_OBJECT or not config.begins_branch
    setup.world.all_gather(lambda: _require_same_model(setup, progress.origin, now, excused))
    if lacks_start and config.has_episodes:
        checkpointer.save_weights(starting_weights(progress))
    if trainer.learner.reference and has_reference:
        checkpointer.load_reference()


def _check_servers(setup: Setup, trainer: Trainer) -> None:
    """Before they replay any episode."""
    if setup.engine_check and not setup.is_served_as_loaded:
        with trainer.sampling():
            pass


def _judges(origin: Fingerprint) -> object:
    judge = [origin.settings.get(key) for key in JUDGE_CODE]
    return origin.reward_code, origin.settings.get("eval_reward", []), judge


def _eval_rewards(origin: Fingerprint) -> list[str]:
    """Wherever their files lie."""
    return [Path(spec).name for spec in origin.settings.get("eval_reward", [])]


def _update_origin(origin: Fingerprint, now: Fingerprint) -> None:
    """Take over what a resumed run may change."""
    for key in set(FOR_JUDGE) - now.settings.keys():  # one that is not set is not stored
        origin.settings.pop(key, None)
    origin.settings |= {key: value for key, value in now.settings.items() if key in FREE}
    origin.reward_code, origin.harness_code = now.reward_code, now.harness_code
    origin.used_code = now.used_code
    origin.template_time, origin.memory_plan = now.template_time, now.memory_plan


def _require_same_model(setup: Setup, then: Fingerprint, now: Fingerprint, any_start: bool) -> None:
    same_start = any_start or now.starting_weights == then.starting_weights
    if now.frozen_weights != then.frozen_weights or not same_start:
        text = f"--model {setup.config.model} does not have the weights that"
        raise refusal(setup.config, [f"{text} {then.settings['model']} had at the start."])


def _require_same_tokens(setup: Setup, then: Fingerprint, now: Fingerprint) -> None:
    if now.tokens != then.tokens:
        text = "The tokenizer, its chat template or the end tokens have changed."
        raise refusal(setup.config, [f"{text} If the run was given tokenizer=, pass it again."])


def _tokens_hash(setup: Setup) -> str:
    checksum = zlib.crc32(array("q", sorted(setup.policy.end_ids)))
    for prompt in setup.prompts + setup.held_out:
        checksum = zlib.crc32(array("q", prompt.ids), checksum)
    return f"{checksum:08x}"
