"""Were two sides judged alike? A difference refuses a comparison, and a note goes beside it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from grpo.config.settings import JUDGE, JUDGE_CODE, LIMITS, PROMPTING, SCORING, setting_name
from grpo.evaluation.matching import Pairs
from grpo.evaluation.scoring import BUILT_IN, OWN_SOURCE
from grpo.evaluation.sides import Answer, Side
from grpo.rewards.loading import MODEL

SAMPLING = ("temperature", "top_p", "top_k")  # no greedy answer depends on these
ROUNDING = 1e-4  # as a share of a score. A reward that runs a model rounds by its batch.


def differences(a: Side, b: Side) -> list[str]:
    """Those that the settings and the hashes of the code show."""
    judge = JUDGE_CODE if a.has_judge and b.has_judge else ()
    found = [*_reward_differences(a, b), *_harness_differences(a, b)]
    return found + other_settings(a, b, SCORING + LIMITS + judge)


def other_settings(a: Side, b: Side, keys: Sequence[str]) -> list[str]:
    found = []
    for key in keys:
        first, second = (getattr(side.settings, key) for side in (a, b))
        if (set(first) != set(second)) if key == "stop" else (first != second):
            name = setting_name(key)
            found.append(f"{name} is {_both(a, b, _shown(first), _shown(second))}.")
    return found


def differences_in_answers(a: Side, b: Side, pairs: Pairs) -> list[str]:
    """Those that only the answers show, such as of a file that a reward reads."""
    found = []
    if a.has_judge and (count := sum(_text(a.start[i]) != _text(b.start[j]) for i, j in pairs)):
        found.append(
            "The judge compared each run with its own start, and the starts' answers differ on "
            f"{count} of {len(pairs)} rows."
        )
    for name in a.weights:
        # These two are noisy, and are known by their models.
        if not a.scoring.rewards.get(name, {}).get(BUILT_IN, "").startswith((JUDGE, MODEL)):
            clashes = [clash for pair in pairs if (clash := _clash(a, b, pair, name))]
            found += [
                f"The reward {name} gave equal answers different scores on {len(clashes)} of "
                f"{len(pairs)} rows, such as {_both(a, b, *clash)}. It is random, or something "
                "that it reads has changed."
                for clash in clashes[:1]
            ]
    return found


def caveats(a: Side, b: Side, pairs: Pairs) -> list[str]:
    # Prompts go with a model, and may be what is being compared.
    notes = [f"The prompts differ: {text}" for text in other_settings(a, b, PROMPTING)]
    codes = [(name, side.scoring.rewards.get(name)) for side in (a, b) for name in side.weights]
    unseen = [n for n, code in codes if code is not None and not code.keys() & {"", BUILT_IN}]
    unseen += [name for side in (a, b) if not side.records_code for name in side.scoring.harness]
    if unseen:
        notes.append(
            f"Not all the code of {', '.join(dict.fromkeys(unseen))} is recorded on both sides, so "
            "a change to it may have gone unseen. No equal answers got different scores."
        )
    scored = [
        {
            name
            for pair in pairs
            for name, x in side.greedy[pair[n]].rewards.items()
            if x is not None
        }
        for n, side in enumerate((a, b))
    ]
    for name in sorted(scored[0] ^ scored[1]):
        only = a if name in scored[0] else b
        notes.append(f"The reward {name} scored answers only in {only.folder}.")
    return notes


def _reward_differences(a: Side, b: Side) -> Iterator[str]:
    first, second = a.weights, b.weights
    if first.keys() != second.keys():
        yield f"The rewards are {_both(a, b, ', '.join(first), ', '.join(second))}."
    for name in [name for name in first if name in second]:
        if first[name] != second[name]:
            yield f"The weight of {name} is {_both(a, b, first[name], second[name])}."
        one, other = (side.scoring.rewards.get(name, {}) for side in (a, b))
        specs = a.spec_of(name), b.spec_of(name)
        changed = _changed(one, other)
        if BUILT_IN in one | other:
            is_other = one != other
        else:  # with no hash to go by, another file is another function
            is_other = changed is None and specs[0] != specs[1]
        if is_other and specs[0] == specs[1]:
            yield f"The reward {specs[0]} has other weights or another tokenizer."
        elif is_other:
            yield f"The reward {name} is {_both(a, b, *specs)}."
        elif changed:
            yield _other_code(f"the reward {name}", changed)


def _harness_differences(a: Side, b: Side) -> Iterator[str]:
    first, second = a.scoring.harness, b.scoring.harness
    names = [sorted(name for name in each if not name.startswith("--")) for each in (first, second)]
    if names[0] != names[1]:
        shown = [", ".join(each) or "none" for each in names]
        yield f"The tools, environments or agents are {_both(a, b, *shown)}."
        return
    for name in first:
        if changed := _changed(first[name], second.get(name, {})):
            yield _other_code(name, changed)


def _changed(one: Mapping[str, str], other: Mapping[str, str]) -> list[str] | None:
    """The names of the parts that differ, or None if the two have no hashes of one kind."""
    if "" in one and "" in other:
        names = (one.keys() | other.keys()) - {OWN_SOURCE}
        return sorted(name for name in names if one.get(name) != other.get(name))
    if OWN_SOURCE in one and OWN_SOURCE in other:
        return [""] * (one[OWN_SOURCE] != other[OWN_SOURCE])
    return None


def _other_code(of: str, changed: list[str]) -> str:
    uses = "" if "" in changed else f", in what it uses: {', '.join(changed):.200}"
    return f"The code of {of} differs{uses}."


def _clash(a: Side, b: Side, pair: tuple[int, int], name: str) -> tuple[str, str] | None:
    """Two scores for one answer. Runs from one start share all their answers before training."""
    answers = (
        [each[place] for each in (side.greedy, side.start) if each]
        for side, place in zip((a, b), pair, strict=True)
    )
    for one, other in product(*answers):
        is_scored = all(x.reward is not None and not x.failure for x in (one, other))
        same_ids = one.ids_hash == other.ids_hash or not (one.ids_hash and other.ids_hash)
        first, second = one.rewards.get(name), other.rewards.get(name)
        if is_scored and same_ids and _text(one) == _text(other) and _apart(first, second):
            return _shown(first, "unscored"), _shown(second, "unscored")
    return None


def _apart(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return first != second
    return abs(first - second) > ROUNDING * max(abs(first), abs(second), ROUNDING)


def _text(answer: Answer) -> object:
    """Without the ids of tool calls, and with what the tools said."""
    said = [
        (m.get("role"), m.get("content"), [c.get("function") for c in m.get("tool_calls") or ()])
        for m in answer.messages
    ]
    return answer.completion, said, answer.episode_images, answer.truncated


def _both(a: Side, b: Side, first: object, second: object) -> str:
    return f"{first} in {a.folder} and {second} in {b.folder}"


def _shown(value: object, absent: str = "not set") -> str:
    return absent if value in (None, [], {}) else f"{value!r:.100}"
