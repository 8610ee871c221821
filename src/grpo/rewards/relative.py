"""Find rewards that compare the answers of a group, such as a rank or a z-score.

They can train a model but cannot judge it: an evaluation has one answer for each prompt.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

from grpo.records import varies

Scores = Sequence[float | None]
# Scores the answers with these indices in one call.
Rescore = Callable[[Sequence[int]], Scores]

TOLERANCE = 0.05  # of the spread within a group: padding moves a reward model's score a little
NOISE_FACTOR, CONFIRMATIONS = 3, 2
WHAT_INSTEAD = (
    "An evaluation has one answer for each prompt, so give --eval-reward a reward that scores an "
    "answer on its own."
)


def describe_relative(names: Sequence[str]) -> str:
    return (
        f"The reward {', '.join(names)} compares the answers of a group, so it cannot say how good "
        f"a model is, and evaluations leave it out. {WHAT_INSTEAD}"
    )


def is_relative(scores: Scores, group_ids: Sequence[int], rescore: Rescore) -> bool | None:
    """Whether an answer's score depends on the others. None, if no group has any variance.

    Each group is filled with copies of its best answer, and then of its worst. A reward that
    judges each answer alone gives those two what it gave them before.
    """
    groups: dict[int, dict[int, float]] = defaultdict(dict)
    for index, (group_id, score) in enumerate(zip(group_ids, scores, strict=True)):
        if score is not None:
            groups[group_id][index] = score
    if not (varied := {id_: group for id_, group in groups.items() if varies(group.values())}):
        return None
    spread = fmean(max(group.values()) - min(group.values()) for group in varied.values())

    def distance(one: float | None, other: float | None) -> float:
        return spread * (one != other) if one is None or other is None else abs(one - other)

    ends = [{id_: pick(g, key=g.__getitem__) for id_, g in varied.items()} for pick in (max, min)]

    def among_copies() -> dict[int, float | None]:
        found: dict[int, float | None] = {}
        for chosen in ends:
            again = rescore([chosen.get(id_, index) for index, id_ in enumerate(group_ids)])
            found |= {index: again[index] for index in chosen.values()}
        return found

    def moved(usual: Scores) -> float:
        return fmean(distance(usual[index], score) for index, score in among_copies().items())

    def moves_beyond_noise() -> bool:
        """A judge that samples, or a service that fails at times, differs from itself too."""
        usual, repeated = rescore(range(len(scores))), rescore(range(len(scores)))
        gaps = list(map(distance, usual, repeated))
        noise = max(fmean(gaps), fmean(gaps[index] for end in ends for index in end.values()))
        return moved(usual) > max(TOLERANCE * spread, NOISE_FACTOR * noise)

    if moved(scores) <= TOLERANCE * spread:
        return False
    return all(moves_beyond_noise() for _ in range(CONFIRMATIONS))
