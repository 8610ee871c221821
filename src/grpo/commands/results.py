"""What the commands return in Python. Printed, each is its command's output."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo.records import Episode, Group, Messages, message_text, transcript_line
from grpo.utils.terminal import printable

EXAMPLES = 4
EXCERPT_LENGTH = 160


@dataclass(frozen=True)
class _Printable:
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return printable(self._text)


@dataclass(frozen=True)
class TrainResult(_Printable):
    folder: Path
    before: float | None  # these three are None if the verdict is "no verdict"
    after: float | None
    interval: tuple[float, float] | None
    verdict: str
    # With an adapter, a PeftModel. None if it was loaded in shards.
    model: Any = field(default=None, repr=False, compare=False)
    tokenizer: Any = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class DoctorResult(_Printable):
    can_learn: bool
    problems: tuple[str, ...]


@dataclass(frozen=True)
class EvalResult(_Printable):
    reward: float  # of the greedy answers, as in eval.json
    sampled_reward: float | None
    pass_at_k: dict[int, float]
    rows: int
    folder: Path | None = None  # where it was saved


@dataclass(frozen=True)
class Difference:
    a: float  # the mean reward of each side
    b: float
    difference: float  # b - a
    interval: tuple[float, float]  # 95%, of that
    verdict: str  # on b
    rows: int  # scored on both sides


@dataclass(frozen=True)
class ChangedRow:
    prompt: str | Messages
    a: float  # the reward of each side
    b: float
    completion_a: str
    completion_b: str


@dataclass(frozen=True)
class CompareResult(Difference, _Printable):
    """Its own figures are of the greedy answers' total reward."""

    rewards: dict[str, Difference]  # by function, unweighted
    sampled: Difference | None  # between two saved evaluations that sampled alike
    from_truncation: float  # the part of `difference` from rows truncated on one side only
    changed: tuple[ChangedRow, ...] = field(repr=False)  # the largest change first
    notes: tuple[str, ...]  # on what was left out, or could not be checked


def prompt_line(group: Group) -> str:
    conversation = group.episodes[0].conversation
    prompt = (conversation and conversation.opening) or group.row.prompt
    return excerpt(prompt if isinstance(prompt, str) else message_text(prompt[-1]))


def answer_lines(group: Group, label: str = "") -> list[str]:
    return [
        f"  {label}{label and ' '}[reward {'none' if a.reward is None else f'{a.reward:.3g}'}] "
        f"{_shown(a)}{' (truncated)' if a.truncated else ''}"
        for a in group.episodes
    ]


def _shown(episode: Episode) -> str:
    if not episode.conversation:
        return excerpt(episode.completion)
    lines = [f"{m['role']}: {excerpt(transcript_line(m))}" for m in episode.messages]
    lines += [f"failed: {excerpt(episode.failure)}"] if episode.failure else []
    return "".join(f"\n      {line}" for line in lines)


def excerpt(text: str) -> str:
    half = EXCERPT_LENGTH // 2
    short = text if len(text) <= EXCERPT_LENGTH else f"{text[:half]} [...] {text[-half:]}"
    return short.replace("\n", "\\n")
