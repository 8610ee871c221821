"""A model's mean reward and pass@k. Rows with the same prompt count as one, as in a verdict."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import comb

from grpo.data import prompt_key
from grpo.records import Group, mean, varies


def mean_reward(groups: Sequence[Group]) -> float | None:
    return _over_prompts(groups, lambda group: mean(episode.reward for episode in group.episodes))


def mean_pass_at_k(groups: Sequence[Group], k: int, threshold: float) -> float | None:
    """An episode passes with a reward of `threshold` or more."""

    def rate(group: Group) -> float | None:
        rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
        passed = sum(reward >= threshold or not varies([reward, threshold]) for reward in rewards)
        return pass_at_k(len(group.episodes), passed, k) if rewards else None

    return _over_prompts(groups, rate)


def pass_at_k(answers: int, passed: int, k: int) -> float:
    """The chance that k of these answers, drawn without replacement, hold one that passed."""
    return 1 - comb(answers - passed, k) / comb(answers, k)


def _over_prompts(groups: Sequence[Group], value: Callable[[Group], float | None]) -> float | None:
    by_prompt = defaultdict(list)
    for group in groups:
        by_prompt[prompt_key(group.row)].append(value(group))
    return mean(map(mean, by_prompt.values()))
