"""The built-in reward `reasoning-gym`: each row's own checker, on the answer in the reply."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from grpo.config.settings import GYM
from grpo.data.gym import ENTRY, Entry, GymProcess, OutOfTime
from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards.answers import Begun, Completions, candidates, replies_of, tagged, unwrapped
from grpo.rewards.number import number
from grpo.rewards.text import LogMetric

SECONDS = 5.0  # of processor time, for one answer
TRIED_ROWS = 8  # of each task, at the start
NO_ANSWER = "I do not know"
_OR = re.compile(r"\bor\b", re.IGNORECASE)
_FENCED = re.compile(r"```(?:[a-z]*\n)?([^`]*)```|`([^`]*)`")


class GymReward:
    def __init__(self) -> None:
        self._process = GymProcess()

    def __call__(
        self,
        completions: Completions,
        log_metric: LogMetric,
        reward_entry: Sequence[Entry] = (),
        begun: Begun = None,
    ) -> list[float]:
        pairs = zip(replies_of(completions, begun), reward_entry, strict=True)
        score = cache(self._score)  # a group often repeats itself
        scores = [score(*pair) for pair in pairs]
        log_metric("checker_timeouts", scores.count(None) / len(scores))
        return [each or 0.0 for each in scores]

    def require_sound_checkers(self, rows: Sequence[Row]) -> None:
        """Some of the library's checkers pass what is wrong."""
        tasks: dict[str, list[Entry]] = defaultdict(list)
        for row in rows:
            if not isinstance(entry := row.columns.get(ENTRY), Entry):
                raise UserError(
                    f"The reward {GYM} checks only rows of {GYM}:TASK, and {row.source} is none. "
                    "Give such rows their own --reward or --eval-reward."
                )
            tasks[entry.task].append(entry)
        for task, entries in tasks.items():
            if answer := self._passing_all(entries[:TRIED_ROWS]):
                raise UserError(
                    f"The checker of {task} passes {answer!r:.80} for every question that was "
                    "tried, so a model would learn just that. Use another task, or another "
                    "--reward, such as exact."
                )

    def _passing_all(self, entries: list[Entry]) -> str:
        """An answer that passes on all of them, though it cannot be right."""
        distinct = [*dict.fromkeys(entry.answer for entry in entries if entry.answer)]
        of_another_row = distinct[:1] if len(distinct) > TRIED_ROWS // 2 else []
        for answer in (NO_ANSWER, *of_another_row):
            if all(self._score(f"<answer>{answer}</answer>", entry) == 1 for entry in entries):
                return answer
        return ""

    def _score(self, reply: str, entry: Entry) -> float | None:
        """None if the time ran out."""
        answer, gold = _answer_in(reply), (entry.answer or "").strip()
        if not answer or len(_OR.findall(answer)) > len(_OR.findall(gold)):
            return 0.0
        if entry.is_numeric and not re.fullmatch(r"[-+]?[\d.]+", answer):
            return number([reply], [gold])[0]  # which reads a sentence, and sees a hedge
        best = 0.0
        for text in dict.fromkeys([answer, unwrapped(answer) or answer]):
            try:
                score = self._process.ask(
                    "score", entry.task, entry.options, entry.whole, text, SECONDS
                )
            except OutOfTime:
                return None
            if score > 1 - 1e-9:
                return 1.0
            # Most checkers pay for an answer that merely holds the right one, as 17 holds 7.
            best = max(best, 0.0 if gold and gold in answer else score)
        return best


def _answer_in(reply: str) -> str:
    """One text, as it was written: a grid or a formula must keep its lines and its stars."""
    in_tags, first = tagged(reply), candidates(reply)[0]
    text = reply if in_tags is None else in_tags
    is_sentence = in_tags is None or re.fullmatch(r"(?i)(the )?(final )?answer( is\b|:).*", text)
    if first.kind == "box" or (first.kind == "declared" and is_sentence):
        return first.text
    return (fenced[1] or fenced[2] or "").strip() if (fenced := _FENCED.fullmatch(text)) else text
