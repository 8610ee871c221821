"""GRPO's training loop, in the order of Algorithm 1 in DeepSeekMath (Shao et al., 2024)."""

import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from grpo.core.subset import max_variance_subset
from grpo.errors import UserError
from grpo.records import Episode, Group, Metrics, Prompt, Rollouts, Stop, TrainerState, episodes_of
from grpo.rewards.failures import with_failures_last
from grpo.rollout.collector import RolloutOptions, require_some_played
from grpo.rollout.queue import RolloutQueue
from grpo.run.policy import Policy
from grpo.run.setup import Setup
from grpo.trainer.learner import UpdateStats
from grpo.trainer.method import Table
from grpo.utils.distributed import World
from grpo.utils.process import trim_heap_if_due


@dataclass(frozen=True)
class StepResult:
    rollouts: Rollouts
    advantages: Table  # [P, G], of the groups and episodes that were kept
    updates: Sequence[UpdateStats]
    staleness: float | None  # the mean age of the trained tokens, in steps
    seconds: Metrics


class RunHooks(Protocol):
    """What the loop needs of the run around it. run/run.py has them."""

    untested: list[str]  # as `test` in RolloutOptions

    def needs_evaluation(self) -> bool: ...
    def evaluate(self) -> None: ...
    def is_out_of_patience(self) -> bool: ...
    def learning_rates(self) -> list[float]: ...
    def record(self, result: StepResult) -> Metrics: ...
    def save_checkpoint(self) -> None: ...
    def reason_to_stop(self, metrics: Metrics) -> Stop | None: ...


class Trainer:
    def __init__(self, setup: Setup) -> None:
        self.config, self.prompts, self.method = setup.config, setup.prompts, setup.method
        self.collector, self.interrupts = setup.collector, setup.interrupts
        self.policy = Policy.of(setup)
        self.learner = self.policy.learner
        self.step = 0  # finished steps, which is the version of the weights
        self.cursor = 0  # prompts taken
        sizes = self.config.prompts_per_step, self.config.group_size, self.config.max_staleness
        self._queue = RolloutQueue(self.collector, self.take, *sizes) if sizes[-1] else None

    def train(self, run: RunHooks) -> Stop | None:
        """Take the steps that are left. The result is what stopped it early, if anything did."""
        config = self.config
        with closing(self._queue) if self._queue else nullcontext():
            while self.step < config.steps:
                if _is_due(self.step, config.eval_every) and run.needs_evaluation():
                    run.evaluate()
                if run.is_out_of_patience():
                    return "patience"

                metrics = run.record(self.train_step(run.learning_rates(), run.untested))
                if _is_due(self.step, config.save_every):
                    run.save_checkpoint()
                self.interrupts.release()  # the weights, the logs and the progress agree again

                if reason := run.reason_to_stop(metrics):
                    return reason
        return None

    def train_step(self, rates: Sequence[float], test: Collection[str] = ()) -> StepResult:
        """`rates` has one for each optimiser step. From the first of those, Ctrl-C is held."""
        config, method, policy = self.config, self.method, self.policy
        timer = Stopwatch(self.learner.world)
        trim_heap_if_due(self.step + 1)

        # Sample a group of episodes for each prompt, and give each episode its rewards.
        with self.sampling():
            rollouts = self.sample_groups(test)
        timer.lap("sampling")

        # Score the sampled tokens under the frozen reference.
        batch = self.learner.prepare(
            rollouts.kept, method.objective, self.step, config.mini_batches, method.whole_loss
        )
        timer.lap("reference")

        # Compare each episode with the others of its group.
        advantages = self.advantages(batch.groups, batch.kl)  # [P, G]

        # Take optimiser steps on the clipped surrogate, with the KL penalty.
        updates, parts = [], batch.mini_batches() * config.updates_per_batch
        for (part, rows), lr in zip(parts, rates, strict=True):
            policy.forward_backward(part, advantages.ravel()[rows])
            timer.lap("gradient")
            self.interrupts.hold()
            policy.optim_step(lr, bounded=config.lr is None)
            updates.append(policy.last_update)
            timer.lap("optimizer")

        self.step, self.cursor = self.step + 1, self.cursor + len(rollouts.groups)
        return StepResult(rollouts, advantages, updates, batch.staleness, timer.metrics())

    def sampling(self) -> AbstractContextManager[None]:
        """Within this, the engine samples with the learner's weights."""
        return self.policy.sampling(self.step)

    def sample_groups(self, test: Collection[str] = ()) -> Rollouts:
        """Up to `resample_rounds` times, as in DAPO, new prompts replace zero-variance groups."""
        config, rollouts = self.config, Rollouts([])
        state = TrainerState(self.step, config.steps, self.cursor / len(self.prompts))
        for left in range(self.method.objective.resample_rounds, -1, -1):
            if not (missing := config.prompts_per_step - len(rollouts.kept)):
                break
            options = RolloutOptions(config.group_size, state, len(rollouts.groups), test=test)
            if self._queue:  # they have been playing since an earlier step
                new = self._queue.collect(self.cursor + options.first, missing, options)
            else:
                prompts = self.take(self.cursor + options.first, missing)
                new = self.collector.collect(prompts, options)
            groups = [self.with_subset(group) for group in new.groups]
            groups = [replace(g, replaced=g.trained.is_zero_variance and left > 0) for g in groups]
            rollouts += replace(new, groups=groups)
        self.interrupts.check()
        self.learner.world.all_gather(lambda: require_some_played(rollouts.kept))
        return rollouts

    def with_subset(self, group: Group) -> Group:
        """As in PODS, only the `subset_size` episodes whose rewards differ most are trained on."""
        if not (size := self.config.subset_size):
            return group
        masks_truncated = self.method.objective.mask_truncated
        return replace(group, subset=choose_subset(group.episodes, size, masks_truncated))

    def take(self, cursor: int, count: int) -> list[Prompt]:
        """The next `count` training prompts, after `cursor` of them have been taken."""
        size, cursors = len(self.prompts), range(cursor, cursor + count)
        indices = row_order(size, self.config.seed, cursors) if self.config.shuffle else cursors
        return [self.prompts[index % size] for index in indices]

    def advantages(self, groups: Sequence[Group], kl: NDArray[np.float64] | None) -> Table:
        """[P, G]. Users' code may take part, so one process computes them for all."""
        if self.method.objective.advantage == "gdpo" and any(e.parts for e in episodes_of(groups)):
            raise UserError(
                "GDPO normalises each reward alone, but an agent's named rewards count as their "
                "sum. Make each a --reward, or use another --method."
            )
        rewards = np.array([[list(e.rewards.values()) for e in g.episodes] for g in groups], float)
        lengths = np.array([[episode.length for episode in group.episodes] for group in groups])
        kl = None if kl is None else kl.reshape(lengths.shape)
        advantages = self.learner.world.on_rank_zero(
            lambda: np.asarray(self.method.advantages(rewards, lengths=lengths, kl=kl))
        )
        if any(episode.ranks_last for episode in episodes_of(groups)):
            return with_failures_last(advantages, groups)
        return advantages


class Stopwatch:
    """The time that each phase of a step takes."""

    def __init__(self, world: World) -> None:
        self._world, self._communication_before = world, world.seconds
        self._start = self._last_lap = time.perf_counter()
        self._seconds: dict[str, float] = {}

    def lap(self, phase: str) -> None:
        """Count the time since the last lap towards this phase."""
        now = time.perf_counter()
        self._seconds[phase] = self._seconds.get(phase, 0) + now - self._last_lap
        self._last_lap = now

    def metrics(self) -> Metrics:
        times: Metrics = {"seconds": time.perf_counter() - self._start}
        times |= {f"{phase}_seconds": seconds for phase, seconds in self._seconds.items()}
        if self._world.size > 1:
            times["communication_seconds"] = self._world.seconds - self._communication_before
        return times


def choose_subset(episodes: Sequence[Episode], size: int, masks_truncated: bool) -> list[int]:
    """An episode with no token in the loss would waste its place, so it only fills one up."""
    counts = [bool(e.turns) and not (masks_truncated and e.truncated) for e in episodes]
    order = sorted(range(len(episodes)), key=lambda i: (not counts[i], not episodes[i].turns))
    rewards = [episodes[i].reward if counts[i] else None for i in order]
    return sorted(order[i] for i in max_variance_subset(rewards, size))


def row_order(row_count: int, seed: int, cursors: range) -> list[int]:
    """The row index at each cursor. Each epoch visits every row once, in a new order."""
    epochs = {cursor // row_count for cursor in cursors}
    orders = {e: np.random.default_rng([seed, e]).permutation(row_count) for e in epochs}
    return [int(orders[cursor // row_count][cursor % row_count]) for cursor in cursors]


def _is_due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0
