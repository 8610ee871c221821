"""Which evaluation was the best. One half of the held-out prompts chooses, and the other judges.

The rows that choose a model flatter it, since a lucky score is part of why it won.
"""

from collections.abc import Sequence

from grpo.data import prompt_key
from grpo.data.selection import in_hash_order
from grpo.errors import UserError
from grpo.evaluation.comparison import change_between, rewards_of
from grpo.evaluation.scores import mean_reward
from grpo.records import Group, Row, varies
from grpo.runs.schema import Best, Earlier, Peak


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


def best_after(best: Best | None, step: int, before: Sequence[Group], now: Sequence[Group]) -> Best:
    """With one more evaluation. Of equal ones, the first stays."""
    choosing, judging = halves(now)
    reward = mean_reward(choosing)
    if best and not _gains(reward, best.choosing_reward):
        return best.model_copy(update={"evaluations_since": best.evaluations_since + 1})
    judged = change_between(halves(before)[1], rewards_of(judging))
    return Best(step=step, choosing_reward=reward, choosing_rows=len(choosing), judged=judged)


def peak_after(peak: Peak | None, step: int, now: Sequence[Group]) -> Peak | None:
    """The highest evaluation so far, on all the rows."""
    reward = mean_reward(now)
    if reward is not None and _gains(reward, peak.reward if peak else None):
        return Peak(step=step, reward=reward, rewards=rewards_of(now))
    return peak


def clearly_better(peak: Peak | None, last: Sequence[Group]) -> Earlier | None:
    """The earlier evaluation, if the last is clearly below it."""
    lead = peak and change_between(last, peak.rewards)
    if peak and lead and lead.verdict == "better":
        return Earlier(step=peak.step, reward=lead.after, lead=lead.interval)
    return None


def _gains(reward: float | None, earlier: float | None) -> bool:
    return reward is not None and (
        earlier is None or (reward > earlier and varies([reward, earlier]))
    )
