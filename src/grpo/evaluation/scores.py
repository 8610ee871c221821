"""A model's mean reward and pass@k. Rows with the same prompt count as one, as in a verdict."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import repeat
from math import comb

from grpo.data import prompt_key
from grpo.records import Group, mean, varies


def mean_reward(groups: Sequence[Group]) -> float | None:
    return _over_prompts(groups, lambda group: mean(episode.reward for episode in group.episodes))


def mean_of_function(groups: Sequence[Group], name: str) -> float | None:
    return _over_prompts(
        groups, lambda group: mean(e.named_rewards.get(name) for e in group.episodes)
    )


def mean_pass_at_k(groups: Sequence[Group], k: int, pass_reward: float | None) -> float | None:
    """An episode passes with `pass_reward` or more, or else with its row's full marks."""

    def rate(group: Group) -> float | None:
        threshold = full_marks(group) if pass_reward is None else pass_reward
        if all(episode.reward is None for episode in group.episodes):
            return None
        rewards = [e.reward for e in group.episodes if e.reward is not None and not e.failure]
        passed = sum(reward >= threshold or not varies([reward, threshold]) for reward in rewards)
        return pass_at_k(len(group.episodes), passed, k)

    return _over_prompts(groups, rate)


def full_marks(group: Group) -> float:
    """The total if each reward that applies to this row gives 1, and each penalty 0.

    A reward applies if it scored some episode. Where it gave None to the others, they failed it.
    """
    first = group.episodes[0]
    weights = zip(first.rewards, first.reward_weights or repeat(1.0), strict=False)
    return sum(
        max(weight, 0)
        for name, weight in weights
        if any(episode.rewards[name] is not None for episode in group.episodes)
    )


def pass_at_k(answers: int, passed: int, k: int) -> float:
    """The chance that k of these answers, drawn without replacement, hold one that passed."""
    return 1 - comb(answers - passed, k) / comb(answers, k)


def _over_prompts(groups: Sequence[Group], value: Callable[[Group], float | None]) -> float | None:
    by_prompt = defaultdict(list)
    for group in groups:
        by_prompt[prompt_key(group.row)].append(value(group))
    return mean(map(mean, by_prompt.values()))
