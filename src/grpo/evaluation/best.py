"""Which evaluation was the best. One half of the held-out prompts chooses, and the other judges.

A model's score on the rows that chose it is biased upward, since luck is part of why it won.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from grpo.data import prompt_key
from grpo.data.selection import in_hash_order
from grpo.errors import UserError
from grpo.evaluation.comparison import change_between, rewards_of, side_by_side
from grpo.evaluation.scores import mean_reward
from grpo.records import Group, Row, varies
from grpo.storage.schema import Best, Earlier, Evaluation, Progress


def require_halves(rows: Sequence[Row]) -> None:
    if len(set(map(prompt_key, rows))) < 2:
        raise UserError(
            "--keep-best and --patience choose on half of the held-out prompts, and there is only "
            "one. Add rows, or pass --eval-data."
        )


def halves(groups: Sequence[Group]) -> tuple[list[Group], list[Group]]:
    """(those that choose, those that judge)"""
    keys = [prompt_key(group.row) for group in groups]
    choosing, found = set(in_hash_order(keys)[::2]), (list[Group](), list[Group]())
    for key, group in zip(keys, groups, strict=True):
        found[key not in choosing].append(group)
    return found


def note_evaluation(progress: Progress, before: Sequence[Group], now: Sequence[Group]) -> None:
    """Update its best and its peak with the evaluation at its step. Of equals, the first stays."""
    best, step = progress.best, progress.step
    if best and not _improves(progress.best_scores, now, lambda rows: mean_reward(halves(rows)[0])):
        best.evaluations_since += 1
    else:
        set_best(progress, step, before, now)
    if step and _improves(progress.peak, now, mean_reward):
        progress.peak = _scores(step, now)


def set_best(progress: Progress, step: int, before: Sequence[Group], then: Sequence[Group]) -> None:
    """`then` has the held-out answers of that step's model."""
    choosing, judging = halves(then)
    best = progress.best
    progress.best_scores = _scores(step, then)
    progress.best = Best(
        step=step,
        choosing_reward=mean_reward(choosing),
        choosing_rows=len(choosing),
        judged=change_between(halves(before)[1], judging),
        evaluations_since=best.evaluations_since if best and best.step == step else 0,
    )


def clearly_better(peak: Evaluation | None, last: Sequence[Group]) -> Earlier | None:
    """The earlier evaluation, if the last is clearly below it."""
    lead = peak and change_between(*reversed(_with_earlier(peak, last)))
    if peak and lead and lead.verdict == "better":
        return Earlier(step=peak.step, reward=lead.after, lead=lead.interval)
    return None


def _scores(step: int, groups: Sequence[Group]) -> Evaluation:
    last = [index for index, group in enumerate(groups) if group.episodes[0].ranks_last]
    return Evaluation(step=step, rewards=rewards_of(groups), ranked_last=last)


def _with_earlier(earlier: Evaluation, now: Sequence[Group]) -> tuple[list[Group], list[Group]]:
    """(the earlier rows, the present ones), each with its total reward alone."""

    def rows(scores: Evaluation) -> list[Group]:
        found, failed = [], set(scores.ranked_last)
        for index, (group, reward) in enumerate(zip(now, scores.rewards, strict=True)):
            last = index in failed
            episode = replace(group.episodes[0], at_fault=last, ranks_last=last)
            episode = replace(episode, rewards={"total": reward}, reward_weights=())
            found.append(replace(group, episodes=[episode]))
        return found

    return side_by_side(rows(earlier), rows(_scores(0, now)))


def _improves(
    earlier: Evaluation | None,
    now: Sequence[Group],
    score: Callable[[Sequence[Group]], float | None],
) -> bool:
    old, new = map(score, _with_earlier(earlier, now)) if earlier else (None, score(now))
    return new is not None and (old is None or (new > old and varies([new, old])))
