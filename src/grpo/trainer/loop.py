"""GRPO's training loop, in the order of Algorithm 1 in DeepSeekMath (Shao et al., 2024)."""

from collections.abc import Collection
from dataclasses import replace

from grpo.records import Rollouts
from grpo.rollout.collect import Order, require_some_played
from grpo.trainer.run import Run
from grpo.trainer.setup import Setup
from grpo.trainer.update import Learner


def train(setup: Setup, learner: Learner, run: Run) -> None:
    for step in run.steps():
        # Sample a group of episodes for each prompt, and give each episode its rewards.
        with learner.placement.full_weights():
            rollouts = sample_groups(setup, step, run.cursor, run.evaluator.untested)

        # Score the sampled tokens under the frozen reference.
        batch = learner.prepare(rollouts.kept, policy_version=step - 1)

        # Compare each episode with the others of its group.
        advantages = setup.advantages(batch)

        # Take optimiser steps on the clipped surrogate, with the KL penalty.
        parts = learner.mini_batches(len(batch.groups)) * setup.config.updates_per_batch
        updates = [
            learner.update(batch.part(groups), advantages[groups], lr)
            for groups, lr in zip(parts, run.learning_rates(step), strict=True)
        ]

        setup.path.sampler.sync(step)
        run.record(rollouts, advantages, updates)  # log, and save if that is due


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
    setup.world.each(lambda: require_some_played(rollouts.kept))
    setup.stopwatch.lap("sampling")
    return rollouts
