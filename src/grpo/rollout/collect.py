"""Prompts in, groups of episodes of several turns out."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from grpo.chat.history import History
from grpo.chat.tool_parser import ToolParser
from grpo.inference.sampler import sample_all
from grpo.records import Group, Prompt, Rollouts
from grpo.rewards.calling import RewardResults, Rewards, seeded_generators
from grpo.rewards.failures import with_stand_ins
from grpo.rollout.collector import Collector, Order
from grpo.rollout.harness import Harness
from grpo.rollout.session import Limits, Session
from grpo.rollout.stage import Stage
from grpo.rollout.workers import Worker

MAX_AT_ONCE = 256  # episodes, each with a thread


@dataclass(frozen=True)
class EpisodeCollector(Collector):
    harness: Harness
    parser: ToolParser
    limits: Limits
    step_episodes: int  # no more than a step's run at once, since each may hold a connection
    _on_main: set[str] = field(default_factory=set)

    def episodes(self, prompts: Sequence[Prompt], places: range, order: Order) -> Rollouts:
        rollouts = Rollouts([])
        at_once = max(1, min(self.step_episodes, MAX_AT_ONCE) // order.group_size)
        for start in range(0, len(places), at_once):
            groups = [self._group(prompts[p], p, order) for p in places[start : start + at_once]]
            rollouts += self._play(groups, order)
        return rollouts

    def _group(self, prompt: Prompt, place: int, order: Order) -> list[Session]:
        # An evaluation has seeds of its own, so that an environment draws none of a step's tasks.
        seed = self.seed, order.state.global_step, order.first + place, int(order.evaluates)
        parts = order.greedy, self.limits, self.parser
        return [
            Session(prompt, (*seed, n), *parts, History(self.parser))
            for n in range(order.group_size)
        ]

    def _play(self, groups: list[list[Session]], order: Order) -> Rollouts:
        """Async rewards score each group as it ends. The others get the whole batch, as in TRL."""
        stage = Stage(partial(sample_all, self.sampler), self._on_main)
        sessions = [session for group in groups for session in group]
        waiting, others = self.rewards.split_by_waiting()
        results: dict[int, tuple[list[Session], RewardResults]] = {}

        async def play(session: Session) -> None:
            await self.harness.play(stage, session)
            stage.end(session)

        async def play_group(place: int) -> None:
            await asyncio.gather(*map(play, groups[place]))
            if waiting.names:
                work = partial(_score, waiting, [groups[place]], order)
                results[place], error = await asyncio.wrap_future(Worker().submit(work))
                if error:
                    raise error

        async def play_all() -> None:
            async with self.harness.opened(stage, groups):
                await asyncio.gather(*map(play_group, range(len(groups))))

        with self.sampler.keeping():
            stage.run(play_all, sessions, self.harness.call_lag)
        with seeded_generators([*sessions[0].seed, len(sessions)]):
            results[len(groups)] = _score(others, groups, order)
        return self._rewarded(groups, [results[place] for place in sorted(results)])

    def _rewarded(
        self, groups: list[list[Session]], parts: list[tuple[list[Session], RewardResults]]
    ) -> Rollouts:
        own, unscored = self.harness.reward_name, dict.fromkeys(self.rewards.names)
        episodes = {
            session: replace(
                session.episode(),
                rewards=unscored | ({own: session.reward} if own else {}),
                reward_weights=self.reward_weights,
            )
            for group in groups
            for session in group
        }
        logged = Rollouts([])
        for scored, results in parts:
            found = self.with_results([episodes[session] for session in scored], results)
            episodes.update(zip(scored, found, strict=True))
            logged += Rollouts([], dict(results.metrics), results.relative)
        played = [Group(group[0].prompt.row, [episodes[s] for s in group]) for group in groups]
        return replace(logged, groups=played)


def _score(
    rewards: Rewards, groups: list[list[Session]], order: Order
) -> tuple[list[Session], RewardResults]:
    """(the sessions that were scored, with a stand-in for each that failed; their rewards)"""
    group_ids = {s: n for n, group in enumerate(groups) for s in group}
    failed = {session for session in group_ids if session.failure}
    if not (sound := [s for group in groups for s in with_stand_ins(group, failed)]):
        return [], RewardResults([], [], {})
    rows = [
        replace(s.prompt.row, prompt=s.opening) if s.environment else s.prompt.row for s in sound
    ]
    episodes = [session.episode() for session in sound]
    environments = [session.environment and session.environment.object for session in sound]
    known = order.state, environments, [group_ids[s] for s in sound], order.test
    return sound, rewards.score(rows, episodes, *known)
