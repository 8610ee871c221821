"""Prompts in, groups of episodes with their rewards out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from grpo.records import Episode, Group, Prompt, Request, Rollouts, TokenIds, TrainerState, Turn
from grpo.rewards.calling import Rewards, seeded_generators
from grpo.rollout.chat import Codec
from grpo.sampling.sampler import Sampler, sample_all
from grpo.system.processes import World

Scored = tuple[list[Episode], dict[str, list[float]]]  # with the metrics that the rewards logged


@dataclass(frozen=True)
class Collector:
    sampler: Sampler
    codec: Codec
    rewards: Rewards
    reward_weights: Sequence[float]
    max_new_tokens: int
    seed: int
    world: World

    def collect(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        state: TrainerState,
        first: int = 0,
        greedy: bool = False,
        once: bool = False,
    ) -> Rollouts:
        """Sample a group of one-turn episodes for each prompt, and reward them.

        An episode's seed is made of the run's, the step, its prompt's place in the step, which
        starts at `first`, and its own place in the group. With `greedy` or `once`, prompts with
        the same tokens share their answers, which are still rewarded for each row.
        """

        def sample(places: range) -> list[Turn]:
            earliest: dict[TokenIds, int] = {}
            sources = [
                earliest.setdefault(prompts[p].ids, p) if greedy or once else p for p in places
            ]
            starts = {place: n * group_size for n, place in enumerate(dict.fromkeys(sources))}
            requests = []
            for place in starts:
                group_seed = np.random.SeedSequence((self.seed, state.global_step, first + place))
                for seed in group_seed.spawn(group_size):
                    requests.append(Request(prompts[place].ids, self.max_new_tokens, seed, greedy))
            turns = sample_all(self.sampler, requests)
            return [turns[starts[place] + n] for place in sources for n in range(group_size)]

        return self._collect(prompts, group_size, sample, state, first)

    def reward_again(
        self, prompts: Sequence[Prompt], turns: Sequence[Turn], state: TrainerState
    ) -> Rollouts:
        """Groups of one, from a turn for each prompt that was sampled earlier."""
        return self._collect(prompts, 1, lambda places: [turns[p] for p in places], state, 0)

    def _collect(
        self,
        prompts: Sequence[Prompt],
        size: int,
        sample: Callable[[range], list[Turn]],
        state: TrainerState,
        first: int,
    ) -> Rollouts:
        """Each process works on its share of the prompts, and all get the whole result."""
        own = range(len(prompts))[self.world.share(len(prompts))]

        def work() -> Scored:
            if not own:
                return [], {}
            asked = [prompts[place] for place in own for _ in range(size)]
            episodes = list(map(self.codec.episode, asked, sample(own)))
            rows = [prompt.row for prompt in asked]
            with seeded_generators([self.seed, state.global_step, first + own.start, size]):
                results = self.rewards.score(rows, episodes, state)
            return [
                replace(e, rewards=rewards, reward_weights=self.reward_weights, logged=logged)
                for e, rewards, logged in zip(
                    episodes, results.rewards, results.logged, strict=True
                )
            ], dict(results.metrics)

        rollouts = Rollouts([])
        for episodes, metrics in self.world.each(work):
            rows = [prompt.row for prompt in prompts[len(rollouts.groups) :]]
            members = [episodes[start : start + size] for start in range(0, len(episodes), size)]
            rollouts += Rollouts(list(map(Group, rows, members)), metrics)
        return rollouts
