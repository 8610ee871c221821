"""What an episode gets when it fails.

If a crash were left unscored, it would get an advantage of 0, and so beat a wrong answer.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from grpo.records import Episode, Group, episodes_of, first_failure


def describe_failures(groups: Sequence[Group]) -> str:
    """How many episodes failed, what they get, and an example. Empty if none did."""
    total, sentences = len(episodes_of(groups)), []
    outcomes = {True: "after a reply, which counts against the model", False: "and go unscored"}
    for at_fault, outcome in outcomes.items():
        failed = [
            replace(g, episodes=[e for e in g.episodes if e.failure and e.at_fault == at_fault])
            for g in groups
        ]
        if count := len(episodes_of(failed)):
            example = first_failure(failed)
            sentences.append(f"{count} of {total} episodes failed {outcome}. {example}")
    return " ".join(sentences)


def with_failure_rewards(
    groups: Sequence[Group], fixed: float | None = None, *, evaluates: bool
) -> list[Group]:
    """Give rewards to the episodes that failed through the model's fault. They add up to `fixed`.

    Without it, in training each is below all that its function gave in the group or, if the whole
    group failed, in all the groups. In an evaluation a made-up margin could outweigh the real
    scores, so each is 0, or the lowest of all if that is less, unless none would then be higher.
    """
    everyone = episodes_of(groups)
    if (first := next(filter(_is_open, everyone), None)) is None:
        return list(groups)
    weights = dict(zip(first.rewards, first.reward_weights or repeat(1.0), strict=False))
    among_all = _failure_rewards(weights, _scored(everyone), fixed, evaluates)

    def filled(group: Group) -> Group:
        peers = [] if evaluates else _scored(group.episodes)
        rewards = _failure_rewards(weights, peers, fixed, evaluates) if peers else among_all
        episodes = [
            replace(e, rewards=dict(rewards), ranks_last=fixed is None) if _is_open(e) else e
            for e in group.episodes
        ]
        return replace(group, episodes=episodes)

    return [filled(g) if any(map(_is_open, g.episodes)) else g for g in groups]


def _failure_rewards(
    weights: dict[str, float], peers: Sequence[Episode], fixed: float | None, evaluates: bool
) -> dict[str, float | None]:
    """By function: what a failure gets beside these episodes."""
    signs = {name: -1 if weights[name] < 0 else 1 for name in weights}  # -1: higher is worse
    scores = {
        name: [sign * score for peer in peers if (score := peer.rewards[name]) is not None]
        for name, sign in signs.items()
    }
    used = [name for name in weights if scores[name]] or [*weights]
    lows = {name: min([0.0, *scores[name]]) for name in used}
    if fixed is not None:
        lows = dict.fromkeys(used, fixed / (sum(abs(weights[name]) for name in used) or 1))
    elif not (evaluates and any(s > lows[name] for name in used for s in scores[name])):
        lows = {name: _below(scores[name]) for name in used}
    return dict.fromkeys(weights) | {name: signs[name] * lows[name] for name in used}


def with_failures_last(
    advantages: NDArray[np.float64], groups: Sequence[Group]
) -> NDArray[np.float64]:
    """[P, G]. A penalty for length or KL comes after the rewards, and could undo their order."""
    last = np.array([[episode.ranks_last for episode in group.episodes] for group in groups])
    scored = np.array([[e.reward is not None for e in group.episodes] for group in groups])
    lowest = np.where(scored & ~last, advantages, np.inf).min(axis=1, keepdims=True)
    return np.where(last, np.minimum(advantages, lowest), advantages)


def _is_open(episode: Episode) -> bool:
    """A reward that was set below others is set again when the episode meets new ones."""
    return episode.at_fault and (episode.ranks_last or episode.reward is None)


def _scored(episodes: Sequence[Episode]) -> list[Episode]:
    return [e for e in episodes if not e.at_fault and e.reward is not None]


def _below(scores: Sequence[float]) -> float:
    """By a margin on the scores' own scale. It is at most 0, as a missing score counts as 0."""
    low, high = min(scores, default=0.0), max(scores, default=0.0)
    return low - (max(high - low, abs(low)) or 1.0)
