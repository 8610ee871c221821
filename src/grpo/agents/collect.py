"""Prompts in, groups of episodes of several turns out."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from grpo.agents.harness import Harness
from grpo.agents.session import Limits, Session
from grpo.agents.stage import Stage
from grpo.agents.workers import Worker
from grpo.records import Episode, Prompt, TrainerState
from grpo.rewards.calling import RewardResults, Rewards, seeded_generators
from grpo.rollout.collect import Collector, Order, Scored
from grpo.rollout.dialect import Dialect
from grpo.rollout.history import History
from grpo.sampling.sampler import sample_all

MAX_AT_ONCE = 256  # episodes, each with a thread


@dataclass(frozen=True)
class EpisodeCollector(Collector):
    harness: Harness
    dialect: Dialect
    limits: Limits
    step_episodes: int  # no more than a step's run at once, since each may hold a connection
    _on_main: set[str] = field(default_factory=set)

    def episodes(self, prompts: Sequence[Prompt], places: range, order: Order) -> Scored:
        found: list[Episode] = []
        metrics: dict[str, list[float]] = defaultdict(list)
        at_once = max(1, min(self.step_episodes, MAX_AT_ONCE) // order.group_size)
        for start in range(0, len(places), at_once):
            groups = [self._group(prompts[p], p, order) for p in places[start : start + at_once]]
            episodes, logged = self._play(groups, order.state)
            found += episodes
            for name, values in logged.items():
                metrics[name] += values
        return found, dict(metrics)

    def _group(self, prompt: Prompt, place: int, order: Order) -> list[Session]:
        # An evaluation has seeds of its own, so that an environment draws none of a step's tasks.
        seed = self.seed, order.state.global_step, order.first + place, int(order.evaluates)
        parts = order.greedy, self.limits, self.dialect
        return [
            Session(prompt, (*seed, n), *parts, History(self.dialect))
            for n in range(order.group_size)
        ]

    def _play(self, groups: list[list[Session]], state: TrainerState) -> Scored:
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
                work = partial(_score, waiting, groups[place], state)
                results[place], error = await asyncio.wrap_future(Worker().submit(work))
                if error:
                    raise error

        async def play_all() -> None:
            async with self.harness.opened(stage, groups):
                await asyncio.gather(*map(play_group, range(len(groups))))

        with self.sampler.keeping():
            stage.run(play_all, sessions, self.harness.call_lag)
        with seeded_generators([*sessions[0].seed, len(sessions)]):
            results[len(groups)] = _score(others, sessions, state)
        return self._rewarded(sessions, [results[place] for place in sorted(results)])

    def _rewarded(
        self, sessions: list[Session], parts: list[tuple[list[Session], RewardResults]]
    ) -> Scored:
        own = self.harness.reward_name
        rewards = {
            s: dict.fromkeys(self.rewards.names) | ({own: s.reward} if own else {})
            for s in sessions
        }
        logged: dict[Session, dict[str, object]] = {session: {} for session in sessions}
        metrics: dict[str, list[float]] = defaultdict(list)
        for scored, results in parts:
            for session, scores, extras in zip(
                scored, results.rewards, results.logged, strict=True
            ):
                rewards[session] |= scores
                logged[session] |= extras
            for name, values in results.metrics.items():
                metrics[name] += values
        weights = self.reward_weights
        return [
            replace(s.episode(), rewards=rewards[s], reward_weights=weights, logged=logged[s])
            for s in sessions
        ], metrics

    def rewarded(
        self, prompts: Sequence[Prompt], places: range, episodes: list[Episode], order: Order
    ) -> Scored:
        """For episodes that were played earlier. Those of an environment keep their scores."""
        own = self.harness.reward_name
        episodes = [replace(e, reward_weights=self.reward_weights) for e in episodes]
        sound = [n for n, episode in enumerate(episodes) if not episode.failure]
        if sound and not self.harness.has_environments:
            asked, played = [prompts[places[n]] for n in sound], [episodes[n] for n in sound]
            again, _ = super().rewarded(asked, range(len(sound)), played, order)
            for n, new in zip(sound, again, strict=True):
                kept = {own: episodes[n].rewards[own]} if own else {}
                episodes[n] = replace(new, rewards=new.rewards | kept)
        return episodes, {}


def _score(
    rewards: Rewards, sessions: list[Session], state: TrainerState
) -> tuple[list[Session], RewardResults]:
    """(the sessions that did not fail, their rewards)"""
    sound = [session for session in sessions if not session.failure]
    if not sound:
        return [], RewardResults([], [], {})
    rows = [
        replace(s.prompt.row, prompt=s.opening) if s.environment else s.prompt.row for s in sound
    ]
    environments = [session.environment and session.environment.object for session in sound]
    return sound, rewards.score(rows, [session.episode() for session in sound], state, environments)
