"""What `grpo train` prints at the end."""

from collections.abc import Sequence
from pathlib import Path

from grpo.commands.results import EXAMPLES, answer_lines, prompt_line
from grpo.records import Group
from grpo.storage.schema import BEST, REPORT, Change, Comparison, NoVerdict, Part

STOPS = {
    "patience": "It stopped early, since evaluations showed no more gain (--patience).",
    "callback": "It stopped early, as a callback asked.",
    "collapse": "It stopped early, since no reward was left to learn from.",
}


def summary(
    change: Comparison | NoVerdict, before: Sequence[Group], after: Sequence[Group], folder: Path
) -> str:
    lines = []
    for old, new in zip(before[:EXAMPLES], after, strict=False):
        lines += [prompt_line(old), *answer_lines(old, "before"), *answer_lines(new, "after ")]
    paths = [f"Run directory: {folder}", f"Report: {folder / REPORT}"]
    if isinstance(change, NoVerdict):
        stop = [STOPS[change.stopped_by]] if change.stopped_by else []
        fix = f"To get one now, add that to --resume --out {folder}"
        return "\n".join([*lines, "", f"No verdict. {change.reason} {fix}", *stop, *paths])
    lines += [
        "",
        f"Mean reward on {change.rows} held-out rows, with greedy decoding:",
        f"  before {change.before:.3f}  ({change.truncated_before:.0%} truncated)",
        f"  after  {change.after:.3f}  ({change.truncated_after:.0%} truncated)",
        f"  change {with_interval(change)}",
        *([change.judge.explanation] if change.judge else []),
        *truncation_lines(change),
        *_stage_lines(change),
        *_part_lines("By reward:", change.rewards),
    ]
    for column, parts in change.by.items():
        lines += _part_lines(f"By {column}:", parts)
    lines += _choice_lines(change, folder)
    return "\n".join([*lines, *paths])


def with_interval(change: Change) -> str:
    low, high = change.interval
    return f"{change.change:+.3f}, 95% interval {low:+.3f} to {high:+.3f}: {change.verdict}"


def _stage_lines(change: Comparison) -> list[str]:
    stages = {"The warm start took it": change.warm_start, "GRPO then took it": change.grpo}
    return [
        f"{words} from {stage.before:.3f} to {stage.after:.3f}: change {with_interval(stage)}"
        for words, stage in stages.items()
        if stage
    ]


def _part_lines(heading: str, parts: dict[str, Part]) -> list[str]:
    lines = [
        f"  {' '.join(name.split()):.60}: {part.span} ({part.verdict}, on {part.rows} "
        f"row{'s' * (part.rows != 1)})"
        for name, part in parts.items()
    ]
    return [heading, *lines] if lines else []


def _choice_lines(change: Comparison, folder: Path) -> list[str]:
    lines = [STOPS[change.stopped_by]] if change.stopped_by else []
    if earlier := change.earlier:
        fix = "" if change.best else " To keep such a model, use --keep-best."
        lines.append(
            f"An earlier evaluation was clearly better than the last: {earlier.reward:.3f} at "
            f"step {earlier.step}.{fix}"
        )
    if best := change.best:
        lines.append(
            f"Best model: {folder / BEST}, from step {best.step}, chosen on {best.choosing_rows} "
            "of the held-out rows."
        )
        if judged := best.judged:
            lines.append(
                f"  On the other {judged.rows}, it went from {judged.before:.3f} to "
                f"{judged.after:.3f}: change {with_interval(judged)}"
            )
    return lines


def truncation_lines(change: Comparison) -> list[str]:
    same = change.same_ending
    if same and same.rows == change.rows:
        return ["No answer went from truncated to finished or back, so that explains none of it."]
    lines = [
        f"Answers that went from truncated to finished, or back, make "
        f"{change.change_from_cut_offs:+.3f} of that change."
    ]
    if same:
        others = "The other row" if same.rows == 1 else f"The other {same.rows} rows"
        lines.append(f"{others} went from {same.before:.3f} to {same.after:.3f}: {same.verdict}.")
    return lines
