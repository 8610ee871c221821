"""What `train`, `doctor` and `evaluate` return. Printed, each is its command's output."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from grpo.comparison import Comparison
from grpo.records import Group
from grpo.system.terminal import printable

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
    before: float
    after: float
    interval: tuple[float, float]
    verdict: str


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


def train_result(
    change: Comparison, before: Sequence[Group], after: Sequence[Group], folder: Path
) -> TrainResult:
    lines = []
    for old, new in zip(before[:EXAMPLES], after, strict=False):
        lines += [prompt_line(old), *answer_lines(old, "before"), *answer_lines(new, "after ")]
    low, high = change.interval
    lines += [
        "",
        f"Mean reward on {change.rows} held-out rows, with greedy decoding:",
        f"  before {change.before:.3f}  ({change.truncated_before:.0%} cut off)",
        f"  after  {change.after:.3f}  ({change.truncated_after:.0%} cut off)",
        f"  change {change.after - change.before:+.3f}, "
        f"95% interval {low:+.3f} to {high:+.3f}: {change.verdict}",
        *_cut_off_lines(change),
        f"Run directory: {folder}",
        f"Report: {folder / 'report.html'}",
    ]
    return TrainResult(
        "\n".join(lines), folder, change.before, change.after, change.interval, change.verdict
    )


def prompt_line(group: Group) -> str:
    prompt = group.row.prompt
    return _excerpt(prompt if isinstance(prompt, str) else prompt[-1]["content"])


def answer_lines(group: Group, label: str = "") -> list[str]:
    return [
        f"  {label}{label and ' '}[reward {'none' if a.reward is None else f'{a.reward:.3g}'}] "
        f"{_excerpt(a.text)}{' (cut off)' if a.rollout.truncated else ''}"
        for a in group.answers
    ]


def _cut_off_lines(change: Comparison) -> list[str]:
    same = change.same_ending
    if same and same.rows == change.rows:
        return ["No answer went from cut off to finished or back, so cut-offs explain none of it."]
    lines = [
        f"Answers that went from cut off to finished, or back, make "
        f"{change.change_from_cut_offs:+.3f} of that change."
    ]
    if same:
        others = "The other row" if same.rows == 1 else f"The other {same.rows} rows"
        lines.append(f"{others} went from {same.before:.3f} to {same.after:.3f}: {same.verdict}.")
    return lines


def _excerpt(text: str) -> str:
    half = EXCERPT_LENGTH // 2
    short = text if len(text) <= EXCERPT_LENGTH else f"{text[:half]} [...] {text[-half:]}"
    return short.replace("\n", "\\n")
