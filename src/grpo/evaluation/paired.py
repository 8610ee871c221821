"""The difference between two sides on the rows that they share, by the test of a run's verdict."""

from dataclasses import dataclass, replace

from grpo.evaluation.comparison import by_reward, change_between, compare, side_by_side
from grpo.evaluation.matching import Pairs
from grpo.evaluation.sides import Answer, Side
from grpo.records import Group, Row, mean, varies
from grpo.storage.schema import Change, Comparison


@dataclass(frozen=True)
class Moved:
    """A row whose reward differs. A failed episode's is as it counted here."""

    answers: tuple[Answer, Answer]
    rewards: tuple[float, float]

    @property
    def change(self) -> float:
        return self.rewards[1] - self.rewards[0]


def greedy_change(a: Side, b: Side, pairs: Pairs) -> tuple[Comparison, list[Moved]]:
    """(from a to b, the rows that differ, by how much). It may raise NothingToJudge."""
    answers = [a.greedy[i] for i, _ in pairs], [b.greedy[j] for _, j in pairs]
    rows = _rows(a, pairs)
    first, second = side_by_side(
        *(
            [Group(row, [e]) for row, e in zip(rows, side.episodes(own), strict=True)]
            for side, own in zip((a, b), answers, strict=True)
        )
    )
    change = compare(first, second)
    change.rewards = by_reward(first, second)
    moved = []
    for one, other, old, new in zip(*answers, first, second, strict=True):
        before, after = old.episodes[0].reward, new.episodes[0].reward
        if before is not None and after is not None and varies([before, after]):
            moved.append(Moved((one, other), (before, after)))
    return change, sorted(moved, key=lambda row: -abs(row.change))


def sampled_change(a: Side, b: Side, pairs: Pairs) -> Change | None:
    """Of each row's mean. Its answers are not independent, so more of them make no more rows."""
    rows = _rows(a, pairs)
    first = [Group(row, a.episodes(a.sampled[i])) for row, (i, _) in zip(rows, pairs, strict=True)]
    second = [Group(row, b.episodes(b.sampled[j])) for row, (_, j) in zip(rows, pairs, strict=True)]
    first, second = side_by_side(first, second)
    return change_between(list(map(_averaged, first)), list(map(_averaged, second)))


def _averaged(group: Group) -> Group:
    rewards = {"mean": mean(episode.reward for episode in group.episodes)}
    episode = replace(group.episodes[0], rewards=rewards, reward_weights=(), at_fault=False)
    return Group(group.row, [episode])


def _rows(side: Side, pairs: Pairs) -> list[Row]:
    """As in a verdict, those with one prompt count as one, unless each is a task of its own."""
    are_tasks = side.settings.environment or side.settings.agent
    return [
        Row(answer.prompt, {}, f"row {i + 1}", f" {answer.images} {i if are_tasks else ''}")
        for i, _ in pairs
        for answer in [side.greedy[i]]
    ]
