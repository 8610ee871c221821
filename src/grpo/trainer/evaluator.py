"""Answer and score the held-out rows, in the same way at every point of a run."""

from collections.abc import Sequence
from dataclasses import replace

from grpo.errors import UserError
from grpo.records import Episode, Group, Turn
from grpo.rewards.calling import RewardError
from grpo.rewards.failures import with_failure_rewards
from grpo.rewards.relative import WHAT_INSTEAD, describe_relative
from grpo.rollout.collect import Collector, Order
from grpo.trainer.placement import Replicas
from grpo.trainer.setup import Setup


class Evaluator:
    """Every row is scored as at step 0, since a reward may follow a schedule."""

    def __init__(self, setup: Setup, placement: Replicas, relative: dict[str, bool]) -> None:
        """`relative` is the run's own table, which grows as training tests the rewards."""
        self._setup, self._placement, self._relative = setup, placement, relative

    @property
    def untested(self) -> list[str]:
        """Training's rewards that judge the held-out rows too, and may still prove relative."""
        judging = self._setup.eval_collector.rewards.names
        own = self._setup.collector.rewards.may_be_relative
        return [name for name in own if name in judging and name not in self._relative]

    @property
    def left_out(self) -> list[str]:
        names = self._setup.eval_collector.rewards.names
        return [name for name in names if self._relative.get(name)]

    @property
    def has_a_judge(self) -> bool:
        """Whether some reward is left that scores an answer on its own."""
        names = self._setup.eval_collector.rewards.names
        return self._setup.has_own_reward or len(self.left_out) < len(names)

    @property
    def runs_users_code(self) -> bool:
        return self._setup.config.has_episodes or self._setup.eval_collector.rewards.has_users_code

    def require_a_judge(self) -> None:
        config = self._setup.config
        if (config.keep_best or config.patience) and not self.has_a_judge:
            raise UserError(
                "--keep-best and --patience have nothing to choose by. "
                + describe_relative(self.left_out)
            )

    def answer(self) -> list[Group]:
        """One greedy answer to each row."""
        with self._placement.full_weights():
            return self.answer_as_loaded()

    def answer_as_loaded(self) -> list[Group]:
        """Within `full_weights`, where the caller may have put other weights in the model."""
        setup = self._setup
        order = Order(1, setup.state(0, 0), greedy=True, evaluates=True)
        with setup.display.working(f"Evaluating on {len(setup.held_out)} held-out rows"):
            try:
                groups = self._collector().collect(setup.held_out, order).groups
            except RewardError as error:
                if not error.may_need_groups:
                    raise
                raise UserError(
                    f"{error} If it compares a group: {WHAT_INSTEAD}"
                ) from error.__cause__
        setup.interrupts.check()
        return groups

    def score_again(self, turns: Sequence[Turn]) -> list[Group]:
        """Plain answers that were sampled earlier, one for each row."""
        setup, collector = self._setup, self._collector()
        episodes = list(map(collector.codec.episode, setup.held_out, turns))
        groups = collector.reward_again(setup.held_out, episodes, setup.state(0, 0)).groups
        setup.interrupts.check()
        return groups

    def without_relative(self, groups: Sequence[Group]) -> list[Group]:
        """For answers that were scored before a reward was known to be relative."""

        def without(episode: Episode) -> Episode:
            dropped = dict.fromkeys(episode.rewards if episode.at_fault else self.left_out)
            return replace(episode, rewards=episode.rewards | dropped)

        found = [replace(group, episodes=list(map(without, group.episodes))) for group in groups]
        return with_failure_rewards(found, self._setup.config.failure_reward)

    def _collector(self) -> Collector:
        collector = self._setup.eval_collector
        return replace(collector, rewards=collector.rewards.without(self.left_out))
