"""GRPO's training loop, in the order of Algorithm 1 in DeepSeekMath (Shao et al., 2024)."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from grpo.records import Rollouts
from grpo.rollout.collector import Order, require_some_played
from grpo.run.run import Run
from grpo.run.setup import Setup
from grpo.storage.schema import Stop
from grpo.trainer.learner import Learner
from grpo.trainer.metrics import StepResult
from grpo.trainer.trust_region import TrustRegion
from grpo.utils.allocator import trim_heap_if_due


def train(setup: Setup, learner: Learner, run: Run) -> Stop | None:
    """Take the steps that are left. The result is what stopped it early, if anything did."""
    config, progress = setup.config, run.progress
    while progress.step < config.steps:
        if progress.step > progress.evaluated and _is_due(progress.step, config.eval_every):
            run.evaluate()
        if run.is_out_of_patience():
            return "patience"

        step, rates, test = progress.step + 1, run.learning_rates(), run.evaluator.untested
        result = train_step(setup, learner, step, progress.cursor, rates, run.trust_region, test)
        metrics = run.record(result)
        if _is_due(step, config.save_every):
            run.save_checkpoint()
        setup.interrupts.release()  # the weights, the logs and the progress agree again

        run.evaluator.require_a_judge()
        if run.call_callbacks(metrics) and step < config.steps:
            return "callback"
        if step < config.steps and run.has_collapsed():
            return "collapse"
    return None


def train_step(
    setup: Setup,
    learner: Learner,
    step: int,
    cursor: int,
    rates: Sequence[float],
    trust_region: TrustRegion | None = None,
    test: Collection[str] = (),
) -> StepResult:
    """`rates` has one for each optimiser step. From the first of those, Ctrl-C is held."""
    config, method, timer = setup.config, setup.method, setup.stopwatch
    timer.start_step()
    trim_heap_if_due(step)

    # Sample a group of episodes for each prompt, and give each episode its rewards.
    with learner.placement.full_weights():
        rollouts = sample_groups(setup, step, cursor, test)
    timer.lap("sampling")

    # Score the sampled tokens under the frozen reference.
    batch = learner.prepare(
        rollouts.kept, method.objective, step - 1, config.mini_batches, method.whole_loss
    )
    timer.lap("reference")

    # Compare each episode with the others of its group.
    advantages = setup.advantages(batch)  # [P, G]

    # Take optimiser steps on the clipped surrogate, with the KL penalty.
    updates, parts = [], batch.mini_batches() * config.updates_per_batch
    for (part, rows), lr in zip(parts, rates, strict=True):
        stats = learner.forward_backward(part, advantages.ravel()[rows])
        timer.lap("gradient")
        setup.interrupts.hold()
        updates.append(replace(stats, optim=learner.optim_step(lr, trust_region)))
        timer.lap("optimizer")

    setup.path.sampler.sync(step)
    return StepResult(rollouts, advantages, updates)


def sample_groups(setup: Setup, step: int, cursor: int, test: Collection[str] = ()) -> Rollouts:
    """The groups of the prompts from `cursor` on. `test` is as in `Order`.

    For up to `resample_rounds` more rounds, as in DAPO, the next prompts replace the tied groups.
    """
    config, state = setup.config, setup.state(step - 1, cursor)
    rollouts = Rollouts([])
    for rounds_left in range(setup.method.objective.resample_rounds, -1, -1):
        if not (missing := config.prompts_per_step - len(rollouts.kept)):
            break
        first = len(rollouts.groups)
        prompts = setup.take_prompts(cursor + first, missing)
        new = setup.collector.collect(prompts, Order(config.group_size, state, first, test=test))
        groups = [replace(group, replaced=group.tied and rounds_left > 0) for group in new.groups]
        rollouts += replace(new, groups=groups)
    setup.interrupts.check()
    setup.world.all_gather(lambda: require_some_played(rollouts.kept))
    return rollouts


def _is_due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0
