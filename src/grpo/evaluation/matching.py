"""Find the rows that two sides share, by their content."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from grpo.data.identity import spelling
from grpo.evaluation.sides import Answer, Side

Pairs = Sequence[tuple[int, int]]  # a row's place on each side


@dataclass(frozen=True)
class Matching:
    pairs: Pairs
    notes: list[str]  # on the rows that are left out, or could not be checked


def match(a: Side, b: Side) -> Matching:
    if all(answer.row_hash for answer in (*a.greedy, *b.greedy)):
        pairs, notes = _by_hash(a, b)
    else:
        pairs, notes = _by_prompt(a, b)
    same = [(i, j) for i, j in pairs if not _began_apart(a.greedy[i], b.greedy[j])]
    if count := len(pairs) - len(same):
        notes.append(f"Equal rows whose episodes began with different tasks are left out: {count}.")
    return Matching(same, notes)


def _by_hash(a: Side, b: Side) -> tuple[list[tuple[int, int]], list[str]]:
    # An environment that draws its own tasks plays one row many times. Those pair up in order.
    pairs = _paired(*(_numbered([x.row_hash for x in side.greedy]) for side in (a, b)))
    first, second = (
        Counter(_prompt(x) for place, x in enumerate(side.greedy) if place not in taken)
        for side, taken in ((a, {i for i, _ in pairs}), (b, {j for _, j in pairs}))
    )
    count = (first & second).total()
    note = f"Rows with the same prompt but another answer or other columns are left out: {count}."
    return pairs, [note] * bool(count)


def _by_prompt(a: Side, b: Side) -> tuple[list[tuple[int, int]], list[str]]:
    """For a run from before rows had hashes."""
    first, second = ([_prompt(answer) for answer in side.greedy] for side in (a, b))
    if a.held_out and a.held_out == b.held_out and first == second:
        return [(place, place) for place in range(len(first))], []
    earlier = next(side for side in (a, b) if not all(x.row_hash for x in side.greedy))
    cause = f"{earlier.folder} is from a release that stored only each row's prompt"
    sources = {side.settings.eval_data or side.settings.data for side in (a, b)}
    if (a.held_out and b.held_out) or len(sources) > 1:
        return [], [f"{cause}, and the data may differ, so equal prompts may be other rows."]
    repeated = {key for keys in (first, second) for key, n in Counter(keys).items() if n > 1}
    pairs = [(i, j) for i, j in _paired(first, second) if first[i] not in repeated]
    notes = [f"{cause}. Rows are matched by that, and the data is taken to be unchanged."]
    left_out = f"Prompts that several rows share are left out: {len(repeated)}."
    return pairs, notes + [left_out] * bool(repeated)


def _prompt(answer: Answer) -> str:
    return spelling([answer.prompt, answer.images])


def _numbered(keys: Sequence[Hashable]) -> list[Hashable]:
    seen, numbered = Counter[Hashable](), list[Hashable]()
    for key in keys:
        seen[key] += 1
        numbered.append((key, seen[key]))
    return numbered


def _paired(first: Sequence[Hashable], second: Sequence[Hashable]) -> list[tuple[int, int]]:
    places = {key: place for place, key in enumerate(second)}
    return [(place, places[key]) for place, key in enumerate(first) if key in places]


def _began_apart(one: Answer, other: Answer) -> bool:
    """An episode that failed at once has no opening. A system prompt is no part of the task."""
    first, second = (
        [m for m in x.opening or [] if m.get("role") != "system"] for x in (one, other)
    )
    return bool(first and second) and first != second
