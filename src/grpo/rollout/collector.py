"""Prompts in, groups of episodes with their rewards out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from grpo.chat.renderer import Renderer
from grpo.errors import UserError
from grpo.inference.sampler import Sampler, sample_all
from grpo.records import (
    Episode,
    Group,
    Prompt,
    Request,
    Rollouts,
    Row,
    TokenIds,
    TrainerState,
    episodes_of,
    first_failure,
)
from grpo.rewards.calling import RewardResults, Rewards, seeded_generators
from grpo.rewards.failures import with_failure_rewards
from grpo.utils.distributed import World

_NO_ROW = Row("", {}, "")


@dataclass(frozen=True)
class Order:
    """What to sample for each prompt."""

    group_size: int
    state: TrainerState
    first: int = 0  # the place of the first prompt in its step
    greedy: bool = False
    evaluates: bool = False
    test: Collection[str] = ()  # the rewards to test for whether they are relative


def require_some_played(groups: Sequence[Group]) -> None:
    """If a whole step fails through no fault of the model's, the next would too."""
    if all(episode.failure and not episode.at_fault for episode in episodes_of(groups)):
        raise UserError(f"Every episode failed. {first_failure(groups)}")


@dataclass(frozen=True)
class Collector:
    """For episodes of one turn. rollout/collect.py has the one for several."""

    sampler: Sampler
    renderer: Renderer
    rewards: Rewards
    reward_weights: Sequence[float]
    failure_reward: float | None
    max_new_tokens: int
    seed: int
    world: World

    def collect(self, prompts: Sequence[Prompt], order: Order) -> Rollouts:
        """Sample a group of episodes for each prompt, and reward them."""
        return self._shared(prompts, order, lambda places: self.episodes(prompts, places, order))

    def episodes(self, prompts: Sequence[Prompt], places: range, order: Order) -> Rollouts:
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
            self.renderer.episode(prompts[place], turns[starts[source] + n])
            for place, source in zip(places, sources, strict=True)
            for n in range(size)
        ]
        return self.rewarded(prompts, places, episodes, order)

    def reward_again(
        self, prompts: Sequence[Prompt], episodes: Sequence[Episode], state: TrainerState
    ) -> Rollouts:
        """Groups of one, from an episode for each prompt that was sampled earlier."""
        order = Order(1, state, evaluates=True)

        def work(places: range) -> Rollouts:
            return self.rewarded(prompts, places, [episodes[p] for p in places], order)

        return self._shared(prompts, order, work)

    def rewarded(
        self, prompts: Sequence[Prompt], places: range, episodes: list[Episode], order: Order
    ) -> Rollouts:
        size, state = order.group_size, order.state
        group_ids = [place for place in places for _ in range(size)]
        rows = [prompts[place].row for place in group_ids]
        with seeded_generators([self.seed, state.global_step, order.first + places.start, size]):
            results = self.rewards.score(rows, episodes, state, (), group_ids, order.test)
        episodes = self.with_results(episodes, results)
        groups = [Group(rows[i], episodes[i : i + size]) for i in range(0, len(rows), size)]
        return Rollouts(groups, dict(results.metrics), results.relative)

    def with_results(self, episodes: Sequence[Episode], results: RewardResults) -> list[Episode]:
        """Each episode, with these rewards beside any that it has."""
        found = []
        for index, episode in enumerate(episodes):
            rewards = episode.rewards | results.rewards[index]
            if failure := results.failures.get(index):
                episode = replace(episode, failure=failure, at_fault=True)
            found.append(
                replace(
                    episode,
                    rewards=dict.fromkeys(rewards) if episode.failure else rewards,
                    reward_weights=self.reward_weights,
                    logged=episode.logged | results.logged[index],
                )
            )
        return found

    def _shared(
        self, prompts: Sequence[Prompt], order: Order, work: Callable[[range], Rollouts]
    ) -> Rollouts:
        """Each process works on its share of the prompts, and all get the whole result."""
        own = range(len(prompts))[self.world.share(len(prompts))]

        def own_share() -> Rollouts:
            rollouts = work(own) if own else Rollouts([])
            # Every process has the rows, and a cell may be large or impossible to pickle.
            return replace(rollouts, groups=[Group(_NO_ROW, g.episodes) for g in rollouts.groups])

        whole = sum(self.world.all_gather(own_share), Rollouts([]))
        groups = [Group(p.row, g.episodes) for p, g in zip(prompts, whole.groups, strict=True)]
        groups = with_failure_rewards(groups, self.failure_reward, evaluates=order.evaluates)
        return replace(whole, groups=groups)
