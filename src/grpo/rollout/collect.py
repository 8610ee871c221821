"""Prompts in, groups of episodes with their rewards out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from grpo.errors import UserError
from grpo.records import (
    Episode,
    Group,
    Prompt,
    Request,
    Rollouts,
    TokenIds,
    TrainerState,
    episodes_of,
    first_failure,
)
from grpo.rewards.calling import Rewards, seeded_generators
from grpo.rollout.chat import Codec
from grpo.sampling.sampler import Sampler, sample_all
from grpo.system.processes import World

Scored = tuple[list[Episode], dict[str, list[float]]]  # with the metrics that the rewards logged


@dataclass(frozen=True)
class Order:
    """What to sample for each prompt."""

    group_size: int
    state: TrainerState
    first: int = 0  # the place of the first prompt in its step
    greedy: bool = False
    evaluates: bool = False


def require_some_played(groups: Sequence[Group]) -> None:
    """If all of a step's episodes fail, those of the next would too."""
    if all(episode.failure for episode in episodes_of(groups)):
        raise UserError(f"Every episode failed. {first_failure(groups)}")


@dataclass(frozen=True)
class Collector:
    """For episodes of one turn. agents/collect.py has the one for several."""

    sampler: Sampler
    codec: Codec
    rewards: Rewards
    reward_weights: Sequence[float]
    max_new_tokens: int
    seed: int
    world: World

    def collect(self, prompts: Sequence[Prompt], order: Order) -> Rollouts:
        """Sample a group of episodes for each prompt, and reward them."""
        return self._shared(prompts, order, lambda places: self.episodes(prompts, places, order))

    def episodes(self, prompts: Sequence[Prompt], places: range, order: Order) -> Scored:
        """Those of the prompts at these places, group after group.

        An episode's seed is made of the run's, the step, its prompt's place in the step, and its
        own place in the group. In an evaluation, prompts with the same tokens share their answers,
        which are still rewarded for each row.
        """
        earliest: dict[TokenIds, int] = {}
        sources = [earliest.setdefault(prompts[p].ids, p) if order.evaluates else p for p in places]
        size, step, requests = order.group_size, order.state.global_step, []
        starts = {place: n * size for n, place in enumerate(dict.fromkeys(sources))}
        for place in starts:
            for seed in np.random.SeedSequence((self.seed, step, order.first + place)).spawn(size):
                requests.append(
                    Request(prompts[place].ids, self.max_new_tokens, seed, order.greedy)
                )
        turns = sample_all(self.sampler, requests)
        episodes = [
            self.codec.episode(prompts[place], turns[starts[source] + n])
            for place, source in zip(places, sources, strict=True)
            for n in range(size)
        ]
        return self.rewarded(prompts, places, episodes, order)

    def reward_again(
        self, prompts: Sequence[Prompt], episodes: Sequence[Episode], state: TrainerState
    ) -> Rollouts:
        """Groups of one, from an episode for each prompt that was sampled earlier."""
        order = Order(1, state)

        def work(places: range) -> Scored:
            return self.rewarded(prompts, places, [episodes[p] for p in places], order)

        return self._shared(prompts, order, work)

    def rewarded(
        self, prompts: Sequence[Prompt], places: range, episodes: list[Episode], order: Order
    ) -> Scored:
        size, state = order.group_size, order.state
        rows = [prompts[place].row for place in places for _ in range(size)]
        with seeded_generators([self.seed, state.global_step, order.first + places.start, size]):
            results = self.rewards.score(rows, episodes, state)
        return [
            replace(e, rewards=rewards, reward_weights=self.reward_weights, logged=logged)
            for e, rewards, logged in zip(episodes, results.rewards, results.logged, strict=True)
        ], dict(results.metrics)

    def _shared(
        self, prompts: Sequence[Prompt], order: Order, work: Callable[[range], Scored]
    ) -> Rollouts:
        """Each process works on its share of the prompts, and all get the whole result."""
        own, size = range(len(prompts))[self.world.share(len(prompts))], order.group_size
        rollouts = Rollouts([])
        for episodes, metrics in self.world.each(lambda: work(own) if own else ([], {})):
            rows = [prompt.row for prompt in prompts[len(rollouts.groups) :]]
            members = [episodes[start : start + size] for start in range(0, len(episodes), size)]
            rollouts += Rollouts(list(map(Group, rows, members)), metrics)
        return rollouts
