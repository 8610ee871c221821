"""Prompts in, groups of episodes with their rewards out."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from grpo.chat.renderer import Renderer
from grpo.data.images import with_pil_images
from grpo.errors import UserError
from grpo.inference.engine import Engine
from grpo.records import (
    Episode,
    Group,
    Prompt,
    Request,
    Rollouts,
    Row,
    SamplingParams,
    TokenIds,
    TrainerState,
    Turn,
    episodes_of,
    first_failure,
)
from grpo.rewards.calling import Rewards, seeded_generators
from grpo.rewards.failures import with_failure_rewards
from grpo.rollout.harness import Harness
from grpo.rollout.session import Session, SessionSettings
from grpo.rollout.workers import shared_variables
from grpo.utils import aio
from grpo.utils.distributed import World

_NO_ROW = Row("", {}, "")


@dataclass(frozen=True)
class RolloutOptions:
    """What to sample for each prompt."""

    group_size: int
    state: TrainerState
    first: int = 0  # the index of the first prompt in its step
    greedy: bool = False
    evaluates: bool = False
    test: Collection[str] = ()  # the rewards to test for whether they are relative


def require_some_played(groups: Sequence[Group]) -> None:
    """If a whole step fails through no fault of the model's, the next would too."""
    if all(episode.failure and not episode.at_fault for episode in episodes_of(groups)):
        raise UserError(f"Every episode failed. {first_failure(groups)}")


@dataclass(frozen=True)
class MultiTurn:
    harness: Harness
    settings: SessionSettings
    max_episodes: int  # at a time, since each has a worker

    async def play(
        self, engine: Engine, prompt: Prompt, params: SamplingParams, index: int
    ) -> Episode:
        session = Session(self.settings, engine, prompt, params, index)
        session.join()
        try:
            await self.harness.play(session)
        finally:
            session.leave()
        return session.episode(self.harness.reward_name)

    def received(self, episode: Episode) -> Episode:
        """It may come from another rank, with images that this one has not met."""
        processor = self.settings.parser.processor
        images = tuple(map(processor.known, episode.images)) if processor else ()
        return replace(episode, images=images) if images else episode


@dataclass(frozen=True)
class Collector:
    engine: Engine
    renderer: Renderer
    params: SamplingParams  # with the run's seed
    rewards: Rewards
    reward_weights: Sequence[float]
    failure_reward: float | None
    world: World
    multi_turn: MultiTurn | None = None  # with tools, an environment or an agent

    def collect(self, prompts: Sequence[Prompt], options: RolloutOptions) -> Rollouts:
        """Sample a group of episodes for each prompt, and reward them."""
        own = range(len(prompts))[self.world.share(len(prompts))]
        return self.on_all_ranks(prompts, options, own, partial(self._collect, prompts, options))

    def reward_again(
        self, prompts: Sequence[Prompt], episodes: Sequence[Episode], state: TrainerState
    ) -> Rollouts:
        """Groups of one, from an episode for each prompt that was sampled earlier."""
        options = RolloutOptions(1, state, evaluates=True)

        def work(own: Sequence[int]) -> Rollouts:
            return self.rewarded(prompts, options, own, [episodes[index] for index in own])

        own = range(len(prompts))[self.world.share(len(prompts))]
        return self.on_all_ranks(prompts, options, own, work)

    def _collect(
        self, prompts: Sequence[Prompt], options: RolloutOptions, own: Sequence[int]
    ) -> Rollouts:
        rollouts, multi_turn = Rollouts([]), self.multi_turn
        at_once = max(1, multi_turn.max_episodes // options.group_size) if multi_turn else len(own)
        for part in (own[start : start + at_once] for start in range(0, len(own), at_once)):
            episodes = aio.run(self.play(prompts, options, part))
            rollouts += self.rewarded(prompts, options, part, episodes)
            if multi_turn:
                multi_turn.harness.workers.retire(range(len(episodes)))
        return rollouts

    async def play(
        self,
        prompts: Sequence[Prompt],
        options: RolloutOptions,
        indices: Sequence[int],
        first_worker: int = 0,
    ) -> list[Episode]:
        """Group after group. In an evaluation, prompts with the same tokens share their answers."""
        turns: dict[tuple[int | TokenIds, int], asyncio.Task[Turn]] = {}

        async def play(number: int, index: int, member: int) -> Episode:
            prompt, group = prompts[index], self._group_seed(options, index)
            seed = np.random.SeedSequence(group, spawn_key=[member])
            params = replace(self.params, seed=seed, greedy=options.greedy)
            if self.multi_turn:
                return await self.multi_turn.play(self.engine, prompt, params, number)
            if (key := (prompt.ids if options.evaluates else index, member)) not in turns:
                request = Request(prompt.ids, params, group=tuple(group))
                turns[key] = asyncio.create_task(self.engine.generate(request))
            return self.renderer.episode(prompt, await turns[key])

        members = enumerate(product(indices, range(options.group_size)), first_worker)
        return await aio.gather(play(number, *each) for number, each in members)

    def _group_seed(self, options: RolloutOptions, index: int) -> list[int]:
        """An evaluation has its own, so that an environment draws none of a step's tasks."""
        assert isinstance(self.params.seed, int)
        step = options.state.global_step
        return [self.params.seed, step, options.first + index, int(options.evaluates)]

    def rewarded(
        self,
        prompts: Sequence[Prompt],
        options: RolloutOptions,
        indices: Sequence[int],
        episodes: list[Episode],
    ) -> Rollouts:
        size = options.group_size
        group_ids = [index for index in indices for _ in range(size)]
        rows = [_as_played(prompts[i].row, e) for i, e in zip(group_ids, episodes, strict=True)]
        seeds = [*self._group_seed(options, indices[0])[:3], size]
        with shared_variables if self.multi_turn else nullcontext(), seeded_generators(seeds):
            results = self.rewards.score(rows, episodes, options.state, group_ids, options.test)
        rewarded = []
        for index, episode in enumerate(episodes):
            rewards = results.rewards[index] | episode.rewards  # an agent's own comes last
            if taken := episode.parts.keys() & rewards.keys():
                raise UserError(
                    f"The agent returned a reward named {min(taken)!r}, which is the name of a "
                    "--reward, or of the sum of its own. Rename it."
                )
            if failure := results.failures.get(index):
                episode = replace(episode, parts={}, failure=failure, at_fault=True)
            rewarded.append(
                replace(
                    episode,
                    rewards=dict.fromkeys(rewards) if episode.failure else rewards,
                    reward_weights=self.reward_weights,
                    logged=results.logged[index],
                    environment=None,
                )
            )
        # Every process has the rows, and a cell may be large or impossible to pickle.
        groups = [Group(_NO_ROW, rewarded[i : i + size]) for i in range(0, len(rows), size)]
        return Rollouts(groups, dict(results.metrics), results.relative)

    def on_all_ranks(
        self,
        prompts: Sequence[Prompt],
        options: RolloutOptions,
        own: Sequence[int],
        work: Callable[[Sequence[int]], Rollouts],
    ) -> Rollouts:
        """Each process works on its `own` indices of the prompts, and all get the whole result."""
        parts = self.world.all_gather(lambda: (own, work(own) if own else Rollouts([])))
        found = {i: g for indices, part in parts for i, g in zip(indices, part.groups, strict=True)}
        groups = [Group(prompt.row, found[index].episodes) for index, prompt in enumerate(prompts)]
        if multi_turn := self.multi_turn:
            groups = [Group(g.row, list(map(multi_turn.received, g.episodes))) for g in groups]
        if any(episode.at_fault for episode in episodes_of(groups)):
            groups = with_failure_rewards(groups, self.failure_reward, evaluates=options.evaluates)
        return replace(sum((part for _, part in parts), Rollouts([])), groups=groups)


def _as_played(row: Row, episode: Episode) -> Row:
    """Rewards see the prompt with the text from an environment's reset."""
    if episode.environment is None or not episode.conversation:
        return row
    return replace(row, prompt=list(map(with_pil_images, episode.conversation.opening)))
