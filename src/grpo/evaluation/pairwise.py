"""The judge's reward in an evaluation: how an answer did against the starting model's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from grpo.records import Episode, Group, episodes_of
from grpo.storage.schema import Judged

OUTCOME = "judge_outcome"  # in `Episode.logged`: a field of Judged
# Against an episode that failed, 0.5 is as much of a gain as failing would be a loss.
SCORES = {"won": 1.0, "lost": 0.0, "tied": 0.5, "same": 0.5, "failed": 0.5}


def with_outcomes(groups: Sequence[Group], name: str, outcomes: Sequence[str]) -> list[Group]:
    """Each group has one episode, which gets the reward `name`. One that failed gets none."""

    def scored(episode: Episode, outcome: str) -> Episode:
        rewards, parts = episode.rewards | {name: SCORES.get(outcome)}, episode.parts
        if episode.failure or outcome not in SCORES:  # the other rewards alone would be a loss
            rewards, parts = dict.fromkeys(rewards), {}
        logged = episode.logged | {OUTCOME: outcome}
        return replace(episode, rewards=rewards, parts=parts, logged=logged)

    pairs = zip(groups, outcomes, strict=True)
    return [replace(group, episodes=[scored(group.episodes[0], each)]) for group, each in pairs]


def count_outcomes(groups: Sequence[Group]) -> Judged | None:
    """None if no judge has compared them."""
    found = Counter(str(e.logged[OUTCOME]) for e in episodes_of(groups) if OUTCOME in e.logged)
    return Judged(**found) if found else None
