"""`grpo compare`: is one model better than another? It reads two folders, and loads no model."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from grpo.commands.judge_alike import how_to_judge_alike
from grpo.commands.results import ChangedRow, CompareResult, Difference, excerpt
from grpo.commands.summary import truncation_lines, with_interval
from grpo.errors import UserError
from grpo.evaluation import fairness
from grpo.evaluation.comparison import MAX_SCORED_ONCE, NothingToJudge
from grpo.evaluation.matching import Pairs, match
from grpo.evaluation.paired import Moved, greedy_change, sampled_change
from grpo.evaluation.sides import Answer, Side, read_side
from grpo.records import message_text, transcript_line
from grpo.storage.checkpoints import latest_checkpoint
from grpo.storage.schema import MODEL, Change, Comparison

SHOWN_ROWS = 3  # of the gains, and of the losses
SEEDS = "The interval covers the choice of rows, and not the luck of a training seed."


def compare(first: Path, second: Path) -> CompareResult:
    a, b = read_side(first), read_side(second)
    pairs, notes = _shared_rows(a, b)
    try:
        change, moved = greedy_change(a, b, pairs)
    except NothingToJudge:
        raise UserError(
            f"None of the {len(pairs)} rows that {a.folder} and {b.folder} share was scored in "
            "both. Have a reward return a number, such as 0, for a wrong answer, and mend any "
            f"episodes that fail.\n{how_to_judge_alike(a, b)}"
        ) from None
    notes += _scoring_notes(a, b, pairs, change) + fairness.caveats(a, b, pairs)
    sampled = None
    if a.is_run != b.is_run:
        notes.append("A run has only greedy answers, so the sampled ones are not compared.")
    elif unlike := not a.is_run and fairness.other_settings(a, b, fairness.SAMPLING):
        notes.append(f"The sampled answers are not compared. {' '.join(unlike)}")
    elif not a.is_run:
        sampled = sampled_change(a, b, pairs)

    lines = [*_row_lines(moved), f"A: {_title(a)}", f"B: {_title(b)}"]
    lines += [*_change_lines(change, sampled), *notes, SEEDS]
    return CompareResult(
        "\n".join(lines),
        **vars(_difference(change)),
        rewards={name: _difference(part) for name, part in change.rewards.items()},
        sampled=_difference(sampled) if sampled else None,
        from_truncation=change.change_from_cut_offs,
        changed=tuple(
            ChangedRow(row.answers[0].prompt, *row.rewards, *(x.completion for x in row.answers))
            for row in moved
        ),
        notes=tuple(notes),
    )


def _shared_rows(a: Side, b: Side) -> tuple[Pairs, list[str]]:
    """(their places, notes). It refuses sides that cannot be compared."""

    def refuse(cause: str, details: Sequence[str] = ()) -> UserError:
        lines = [cause, *(f"  {line}" for line in details), how_to_judge_alike(a, b)]
        return UserError("\n".join(lines))

    for side in (a, b):
        if side.lacks == "a verdict":
            raise refuse(f"{side.folder} has no verdict: its rewards only compare answers.")
        if side.lacks:
            resume = shlex.join(["grpo", "train", "--resume", "--out", str(side.folder)])
            fix = f"Wait for it, or finish it with: {resume}"
            fix = fix if latest_checkpoint(side.folder) else "Wait for it, or start it again."
            cause = f"{side.folder} has not finished, so it has no last evaluation. {fix}"
            if all((each.folder / MODEL).is_dir() for each in (a, b) if each.is_run):
                raise refuse(f"{cause}\nOr take the model that it last saved.")
            raise UserError(cause)
    matching = match(a, b)
    unlike = fairness.differences(a, b) or fairness.differences_in_answers(a, b, matching.pairs)
    if unlike:
        raise refuse(f"{a.folder} and {b.folder} were judged differently:", unlike)
    if not matching.pairs:
        raise refuse(f"{a.folder} and {b.folder} share no held-out row.", matching.notes)
    return matching.pairs, list(matching.notes)


def _scoring_notes(a: Side, b: Side, pairs: Pairs, change: Comparison) -> list[str]:
    notes, shared, once = [], len(pairs), change.rows_scored_once
    if shared < max(len(a.greedy), len(b.greedy)):
        notes.append(f"They share {shared} rows, of {len(a.greedy)} in A and {len(b.greedy)} in B.")
    if unscored := shared - change.rows:
        notes.append(f"Unscored rows are left out: {unscored}, of which {once} on one side only.")
    if once > MAX_SCORED_ONCE * change.rows:
        notes.append("So the rest are no fair sample, and no change counts as clear.")
    first = sum(bool(a.greedy[i].failure) for i, _ in pairs)
    second = sum(bool(b.greedy[j].failure) for _, j in pairs)
    if first or second:
        notes.append(
            f"Episodes failed: {first} in A and {second} in B. Those that failed after a reply "
            "count against the model, with one reward on both sides."
        )
    if a.has_judge:
        notes.append("The judge's reward is each model's win rate against their common start.")
    return notes


def _difference(change: Change) -> Difference:
    figures = change.before, change.after, change.change, change.interval
    return Difference(*figures, change.verdict, change.rows)


def _title(side: Side) -> str:
    return f"{side.folder}" + ("" if side.is_run else f" ({side.settings.model})")


def _change_lines(change: Comparison, sampled: Change | None) -> list[str]:
    lines = [
        f"Mean reward on {change.rows} held-out rows, with greedy decoding:",
        f"  A      {change.before:.3f}  ({change.truncated_before:.0%} truncated)",
        f"  B      {change.after:.3f}  ({change.truncated_after:.0%} truncated)",
        f"  B - A  {with_interval(change)}",
        *truncation_lines(change),
        "By reward, from A to B:",
    ]
    for name, part in change.rewards.items():
        rows = f", on {part.rows} of the rows" * (part.rows != change.rows)
        lines.append(f"  {' '.join(name.split()):.60}: {part.span}, {with_interval(part)}{rows}")
    if sampled:
        span = f"{sampled.before:.3f} to {sampled.after:.3f}"
        lines += ["Each row's sampled answers, averaged:", f"  {span}, {with_interval(sampled)}"]
    return lines


def _row_lines(moved: Sequence[Moved]) -> list[str]:
    lines = []
    for word, sign in (("higher", 1), ("lower", -1)):
        if rows := [row for row in moved if row.change * sign > 0]:
            most = ", most of all on these" * (len(rows) > SHOWN_ROWS)
            lines.append(f"B scored {word} on {len(rows)} row{'s' * (len(rows) > 1)}{most}:")
            for row in rows[:SHOWN_ROWS]:
                lines.append(f"  {_prompt(row.answers[0])}")
                lines += map(_answer, "AB", row.answers, row.rewards)
            lines.append("")
    return lines or ["No row's reward differs.", ""]


def _prompt(answer: Answer) -> str:
    prompt = answer.opening or answer.prompt
    return excerpt(prompt if isinstance(prompt, str) else message_text(prompt[-1]))


def _answer(label: str, answer: Answer, reward: float) -> str:
    text = str(answer.completion)
    if answer.ending:
        text = " | ".join(f"{m.get('role')}: {transcript_line(m)}" for m in answer.messages)
    failed = f" (failed: {excerpt(answer.failure)})" if answer.failure else ""
    truncated = " (truncated)" * answer.truncated
    return f"    {label} [reward {reward:.3g}] {excerpt(text)}{truncated}{failed}"
