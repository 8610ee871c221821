"""Choose the answers that the page shows, without cherry-picking, and bound their length."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, PlainValidator, model_validator

from grpo.report.texts import as_text, prompt_text, transcript
from grpo.storage.parsing import damaged, read_lines
from grpo.storage.reading import read_groups
from grpo.storage.schema import Digest, HeldOutSample, TrainingSample

PAIRS = 10
GROUPS_PER_STEP = 2
ANSWERS_PER_GROUP = 8
MAX_CHARACTERS = 1_000  # of one text on the page
MAX_MESSAGES = 24  # of one episode
OUTCOMES = ("improved", "worse", "same", "unscored")


@dataclass(frozen=True)
class Text:
    """The two ends of a text of any length."""

    head: str
    omitted: int
    tail: str
    digest: int  # of the whole


def digest(value: object) -> int:
    return int.from_bytes(blake2b(json.dumps(value).encode(), digest_size=16).digest())


def shorten(value: object) -> Text:
    text = as_text(value)
    if len(text) <= MAX_CHARACTERS:
        return Text(text, 0, "", digest(text))
    half = MAX_CHARACTERS // 2
    return Text(text[:half], len(text) - 2 * half, text[-half:], digest(text))


def _prompt(prompt: object) -> Text:
    return shorten(prompt_text(prompt))


ShownPrompt = Annotated[Text, PlainValidator(_prompt)]
ShownCompletion = Annotated[Text, PlainValidator(shorten)]


class _Shown(BaseModel):
    prompt: ShownPrompt
    completion: ShownCompletion
    # Of an episode of several turns: (role, text) for each message after the row's prompt.
    transcript: tuple[tuple[str, ShownCompletion], ...] = ()
    images: list[Digest] = []

    @property
    def question(self) -> int:
        """A digest of the prompt with its images."""
        return digest([self.prompt.digest, self.images]) if self.images else self.prompt.digest

    @model_validator(mode="before")
    @classmethod
    def _with_transcript(cls, line: Any) -> Any:
        """The messages themselves are dropped, since they have no bound on their length."""
        if not isinstance(line, dict):
            return line
        shown = transcript(line.get("prompt"), line.get("opening"), line.get("messages", []))
        if (extra := len(shown) - MAX_MESSAGES) > 0:
            half = MAX_MESSAGES // 2
            shown[half:-half] = [("", f"[{extra} messages left out]")]
        shown += [("failed", line["failure"])] if line.get("failure") else []
        return line | {"transcript": shown, "opening": None, "messages": []}


class ShownSample(_Shown, TrainingSample):
    pass


class ShownHeldOut(_Shown, HeldOutSample):
    pass


@dataclass(frozen=True)
class Pair:
    before: ShownHeldOut
    after: ShownHeldOut

    @property
    def outcome(self) -> str:
        old, new = self.before.reward, self.after.reward
        if old is None or new is None:
            return "unscored"
        if math.isclose(old, new, rel_tol=1e-12):  # 0.1 + 0.2 is no gain on 0.3
            return "same"
        return "improved" if new > old else "worse"


@dataclass
class Pairs:
    counts: Counter[str] = field(default_factory=Counter)  # of all rows, by outcome
    shown: list[Pair] = field(default_factory=list)


@dataclass(frozen=True)
class Start:
    """Digests of the held-out rows before training, in any order. They tell runs apart."""

    prompts: int
    answers: int
    rewards: int


@dataclass(frozen=True)
class ShownGroup:
    answers: list[tuple[ShownSample, int]]  # the best first, each with its number of copies
    size: int
    zero_variance: bool


@dataclass(frozen=True)
class ShownStep:
    stage: str
    step: int
    groups: list[ShownGroup]
    total: int
    zero_variance: int


def read_start(path: Path) -> Start | None:
    prompts = answers = rewards = 0
    for row in _held_out(path, "before"):
        prompts += row.question
        answers += digest([row.question, row.completion.digest])
        rewards += digest([row.question, row.reward])
    return Start(prompts, answers, rewards) if prompts else None


def read_pairs(path: Path) -> Pairs:
    """Every outcome that occurs is shown, about in its share. A hash of the prompt picks rows."""
    pairs, afters = Pairs(), _held_out(path, "after")
    candidates: dict[str, dict[int, Pair]] = {outcome: {} for outcome in OUTCOMES}
    for before in _held_out(path, "before"):
        after = next(afters, None)
        if after is None or after.question != before.question:
            raise damaged(path, f"held-out row {before.group} has no answer after training")
        pair = Pair(before, after)
        pairs.counts[pair.outcome] += 1
        kept = candidates[pair.outcome]
        # An environment's tasks may share one prompt.
        kept.setdefault(before.question + bool(before.ending) * digest(before.group), pair)
        if len(kept) > PAIRS:
            del kept[max(kept)]
    if next(afters, None):
        raise damaged(path, "it has more answers after training than before")
    for outcome, kept in candidates.items():
        if kept:
            count = math.ceil(PAIRS * pairs.counts[outcome] / pairs.counts.total())
            pairs.shown += [kept[key] for key in sorted(kept)[:count]]
    return pairs


def read_steps(folder: Path, last_step: int) -> list[ShownStep]:
    """The first, middle and last step."""
    stages = {(1 + last_step) // 2: "Middle", last_step: "Late", 1: "Early"} if last_step else {}
    steps = [_read_step(folder, stages[step], step) for step in sorted(stages)]
    return [step for step in steps if step.groups]


def _held_out(path: Path, when: str) -> Iterator[ShownHeldOut]:
    return (row for row in read_lines(path, ShownHeldOut) if row.when == when)


def _read_step(folder: Path, stage: str, step: int) -> ShownStep:
    shown: list[ShownGroup] = []
    total = zero_variance = 0
    for group in map(_condense, read_groups(folder, step, ShownSample)):
        shown = sorted([*shown, group], key=lambda group: group.zero_variance)[:GROUPS_PER_STEP]
        total, zero_variance = total + 1, zero_variance + group.zero_variance
    return ShownStep(stage, step, shown, total, zero_variance)


def _condense(answers: Sequence[ShownSample]) -> ShownGroup:
    copies: dict[object, list[ShownSample]] = {}
    for answer in sorted(answers, key=lambda a: math.inf if a.reward is None else -a.reward):
        key = answer.completion, answer.truncated, answer.advantage, *answer.rewards.values()
        copies.setdefault((key, answer.transcript, *answer.episode_images), []).append(answer)
    distinct = [(same[0], len(same)) for same in copies.values()]
    if len(distinct) > ANSWERS_PER_GROUP:  # evenly spaced, with the first and the last
        last, gaps = len(distinct) - 1, ANSWERS_PER_GROUP - 1
        distinct = [distinct[i * last // gaps] for i in range(ANSWERS_PER_GROUP)]
    zero_variance = len({answer.reward for answer in answers} - {None}) < 2
    return ShownGroup(distinct, len(answers), zero_variance)
