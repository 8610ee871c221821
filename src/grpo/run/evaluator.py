"""Answer and score the held-out rows, in the same way at every point of a run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain

from grpo.errors import UserError
from grpo.evaluation.pairwise import with_outcomes
from grpo.records import Episode, Group, Turn, episodes_of
from grpo.rewards.calling import RewardError
from grpo.rewards.failures import with_failure_rewards
from grpo.rewards.relative import WHAT_INSTEAD, describe_relative
from grpo.rollout.collector import Collector, RolloutOptions
from grpo.run.setup import Setup

TEST_BATCHES = 4  # the most that are sampled to find a group whose rewards differ


class Evaluator:
    """Every row is scored as at step 0, since a reward may follow a schedule."""

    def __init__(
        self,
        setup: Setup,
        relative: dict[str, bool],
        sampling: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`relative` is the run's own table, which grows as training tests the rewards.

        `sampling` is the trainer's, if there is one.
        """
        self._setup, self._sampling, self._relative = setup, sampling, relative
        self._own_reward_scores = bool(setup.own_reward)  # until an agent is seen to return None
        self._judge = None
        if setup.config.judge_url:
            from grpo.rewards.judge import Judge  # aiohttp is slow to import

            self._judge = setup.eval_collector.rewards.built_in(Judge)

    @property
    def has_judge(self) -> bool:
        return self._judge is not None

    @property
    def untested(self) -> list[str]:
        """Training's rewards that judge the held-out rows too, and may still prove relative."""
        return [] if self._setup.config.eval_reward else self._open_questions()

    def test_rewards(self) -> None:
        """Find the relative ones from groups for a few held-out rows, where no step will."""
        setup, size = self._setup, self._setup.config.prompts_per_step
        for first in range(0, min(len(setup.held_out), TEST_BATCHES * size), size):
            if names := self._open_questions():
                state, rows = setup.first_state, setup.held_out[first : first + size]
                options = RolloutOptions(
                    setup.config.group_size, state, first, evaluates=True, test=names
                )
                with self._sampling():
                    self._relative.update(self._collector().collect(rows, options).relative)

    @property
    def left_out(self) -> list[str]:
        names = self._setup.eval_collector.rewards.names
        return [name for name in names if self._relative.get(name)]

    @property
    def has_a_reward(self) -> bool:
        """Whether some reward is left that scores an answer on its own."""
        names = self._setup.eval_collector.rewards.names
        return self._own_reward_scores or not self.left_out or len(self.left_out) < len(names)

    @property
    def runs_users_code(self) -> bool:
        return self._setup.config.has_episodes or self._setup.eval_collector.rewards.has_users_code

    def require_a_reward(self) -> None:
        config = self._setup.config
        if (config.keep_best or config.patience) and not self.has_a_reward:
            raise UserError(
                "--keep-best and --patience have nothing to choose by. "
                + describe_relative(self.left_out)
            )

    def answer(self) -> list[Group]:
        """One greedy answer to each row. Until `against`, a judge scores each as the start."""
        with self._sampling():
            return self.answer_as_loaded()

    def answer_as_loaded(self) -> list[Group]:
        """With the weights that the engine has now."""
        setup = self._setup
        options = RolloutOptions(1, setup.first_state, greedy=True, evaluates=True)
        with setup.display.working(f"Evaluating on {len(setup.held_out)} held-out rows"):
            try:
                groups = self._collector().collect(setup.held_out, options).groups
            except RewardError as error:
                if not error.may_need_groups:
                    raise
                raise UserError(
                    f"{error} If it compares a group: {WHAT_INSTEAD}"
                ) from error.__cause__
        setup.interrupts.check()
        sound = [episode for episode in episodes_of(groups) if not episode.failure]
        if (own := setup.own_reward) and sound:
            self._own_reward_scores = any(episode.rewards[own] is not None for episode in sound)
        return self._as_the_start(groups)

    def score_again(self, turns: Sequence[Turn]) -> list[Group]:
        """Plain answers that were sampled earlier, one for each row."""
        setup, collector = self._setup, self._collector()
        episodes = list(map(collector.renderer.episode, setup.held_out, turns))
        groups = collector.reward_again(setup.held_out, episodes, setup.first_state).groups
        setup.interrupts.check()
        return self._as_the_start(groups)

    def against(self, before: Sequence[Group], answers: list[Group]) -> list[Group]:
        """With the judge's reward, if there is one, for each answer beside that in `before`."""
        if not self._judge:
            return answers
        setup, (name, judge) = self._setup, self._judge
        rewards, pairs = setup.eval_collector.rewards, {}
        for index, (old, new) in enumerate(
            zip(episodes_of(before), episodes_of(answers), strict=True)
        ):
            if not (old.failure or new.failure):
                row = answers[index].row
                pairs[index] = row, rewards.answer_for(name, row), old, new
        own = list(pairs.values())[setup.world.share(len(pairs))]
        with setup.display.working("Asking the judge about them"):
            shares = setup.world.all_gather(lambda: judge.compare(own))
        setup.interrupts.check()
        found = dict(zip(pairs, chain(*shares), strict=True))
        return self._with(answers, name, [found.get(i, "failed") for i in range(len(answers))])

    def _as_the_start(self, groups: list[Group]) -> list[Group]:
        return self._with(groups, self._judge[0], ["same"] * len(groups)) if self._judge else groups

    def _with(self, groups: list[Group], name: str, outcomes: list[str]) -> list[Group]:
        found = with_outcomes(groups, name, outcomes)
        return with_failure_rewards(found, self._setup.config.failure_reward, evaluates=True)

    def without_relative(self, groups: Sequence[Group]) -> list[Group]:
        """For answers that were scored before a reward was known to be relative."""

        def without(episode: Episode) -> Episode:
            dropped = dict.fromkeys(episode.rewards if episode.at_fault else self.left_out)
            return replace(episode, rewards=episode.rewards | dropped)

        found = [replace(group, episodes=list(map(without, group.episodes))) for group in groups]
        return with_failure_rewards(found, self._setup.config.failure_reward, evaluates=True)

    def _open_questions(self) -> list[str]:
        names = self._setup.eval_collector.rewards.may_be_relative
        return [name for name in names if name not in self._relative]

    def _collector(self) -> Collector:
        collector, skipped = self._setup.eval_collector, self.left_out
        skipped += [self._judge[0]] if self._judge else []
        return replace(collector, rewards=collector.rewards.without(skipped))
