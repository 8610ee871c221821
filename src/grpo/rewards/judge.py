"""The built-in reward `judge`: a model behind an OpenAI-style URL scores episodes side by side.

Such scores hold only within a group. So an evaluation has the judge compare each answer with the
starting model's.
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from grpo.config.settings import JUDGE, Config, flag
from grpo.errors import UserError
from grpo.records import Episode, Messages, Row, TrainerState, Turn, varies
from grpo.rewards.errors import FAILED, Fatal
from grpo.rewards.judge_client import JudgeClient, Unanswered
from grpo.rewards.judge_prompt import GENERAL_RUBRIC, Question, shown
from grpo.rewards.loading import BuiltIn
from grpo.rewards.text import LogMetric
from grpo.utils import aio

MAX_GROUP_SIZE = 64
# The run stops once this many batches in a row, with this many groups, have gone unscored.
LOST_BATCHES, LOST_GROUPS = 3, 8
ONLY_TEXT = (
    "and the judge is shown only text. Use another --reward, or call a vision-language model in a "
    "function of your own."
)


class Judge:
    __name__ = JUDGE

    def __init__(self, config: Config, warn: Callable[[str], None], processes: int = 1) -> None:
        for key in ("judge_url", "judge_model"):
            if not getattr(config, key):
                raise UserError(
                    f"The reward judge needs {flag(key)}. Give the address of an OpenAI-style "
                    "server and the name of a model there, as in --judge-url "
                    "http://localhost:8000/v1 --judge-model NAME"
                )
        if JUDGE in config.reward and config.group_size > MAX_GROUP_SIZE:
            raise UserError(
                f"The judge reads a whole group at once, up to {MAX_GROUP_SIZE} episodes, and "
                f"--group-size is {config.group_size}. Lower it."
            )
        self._config, self._warn, self._client = config, warn, JudgeClient(config, processes)
        self._rubric = config.judge_rubric or GENERAL_RUBRIC
        self._warned: set[str] = set()
        self._lost: list[int] = []  # the groups of each of the latest batches that went unscored
        self._compared: dict[Question, list[float]] = {}  # an answer often outlasts an evaluation

    def as_built_in(self) -> BuiltIn:
        identity = ascii([self._config.judge_model, self._rubric]).encode()
        return BuiltIn(self, _require_no_images, hashlib.sha256(identity).hexdigest()[:16])

    def try_out(self) -> None:
        """Before the model loads, so that a judge which cannot work costs no time."""
        turns = (Turn((), (), (), "end_token"),)
        episodes = [Episode(turns, "Hello!"), Episode(turns, "")]
        task, texts = shown("Say hello.", None, None, episodes)
        try:
            aio.run(self._client.try_out(Question(self._rubric, task, tuple(texts))))
        except Unanswered as error:
            raise UserError(f"The judge at {self._client.url} does not work. {error}") from None

    def __call__(
        self,
        prompts: Sequence[str | Messages],
        episodes: Sequence[Episode],
        group_ids: Sequence[int],
        trainer_state: TrainerState,
        log_metric: LogMetric,
        answer: Sequence[Any] | None = None,
    ) -> list[float | None]:
        """From 0 to 1. Equal episodes are shown once, so that noise cannot rank them."""
        questions, texts, seed = [], [], (self._config.seed, trainer_state.global_step)
        for _, members in itertools.groupby(range(len(episodes)), group_ids.__getitem__):
            first, *_ = group = list(members)
            gold = answer[first] if answer else None
            task, own = self._shown(prompts[first], gold, [episodes[index] for index in group])
            questions.append(Question(self._rubric, task, tuple(dict.fromkeys(own)), seed))
            texts.append(own)
        replies = self._ask(questions, "Such a group goes unscored")
        errors = [reply for reply in replies if isinstance(reply, Unanswered)]
        self._lost = [*self._lost, len(errors)] if len(errors) == len(replies) else []
        if len(self._lost) >= LOST_BATCHES and sum(self._lost) >= LOST_GROUPS:
            raise Fatal(
                f"The judge at {self._client.url} has scored none of the last {sum(self._lost)} "
                f"groups. {errors[0]}"
            )
        scores = [
            None if isinstance(reply, Unanswered) else reply[question.episodes.index(text)]
            for question, reply, own in zip(questions, replies, texts, strict=True)
            for text in own
        ]
        for score in scores:
            log_metric(FAILED + JUDGE, score is None)
        return scores

    def compare(self, pairs: Sequence[tuple[Row, Any, Episode, Episode]]) -> list[str]:
        """For each (row, gold answer, before, after): how `after` did, as a key of OUTCOMES.

        It is shown in both orders and its two scores are added, so a place's advantage cancels.
        """
        orders = []
        for row, gold, before, after in pairs:
            task, (old, new) = self._shown(row.prompt, gold, [before, after])
            both = [Question(self._rubric, task, order) for order in ((old, new), (new, old))]
            orders.append([] if old == new else both)
        wanted = dict.fromkeys(itertools.chain(*orders))
        known = {question: s for question, s in self._compared.items() if question in wanted}
        open_ = [question for question in wanted if question not in known]
        for question, reply in zip(open_, self._ask(open_, "Such a row is left out"), strict=True):
            known |= {} if isinstance(reply, Unanswered) else {question: reply}
        self._compared |= known
        for stale in list(self._compared)[: -8 * len(pairs) or None]:
            del self._compared[stale]

        def outcome(both: list[Question]) -> str:
            if not both:
                return "same"
            if not all(question in known for question in both):
                return "unjudged"
            first, second = (known[question] for question in both)
            old, new = first[0] + second[1], first[1] + second[0]
            return "tied" if not varies([old, new]) else "won" if new > old else "lost"

        return list(map(outcome, orders))

    def _shown(
        self, prompt: str | Messages, gold: Any, episodes: list[Episode]
    ) -> tuple[str, list[str]]:
        if any(episode.images for episode in episodes):
            raise Fatal(f"An episode has an image, {ONLY_TEXT}")
        return shown(prompt, self._config.system_prompt, gold, episodes)

    def _ask(self, questions: list[Question], effect: str) -> list[list[float] | Unanswered]:
        replies = aio.run(self._client.ask_all(questions))
        for reply in replies:
            if isinstance(reply, Unanswered) and reply.cause + effect not in self._warned:
                self._warned.add(reply.cause + effect)
                self._warn(f"A request to the judge failed. {reply} {effect}.")
        return replies


def _require_no_images(rows: Sequence[Row]) -> None:
    if seen := next((row for row in rows if row.images), None):
        raise UserError(f"{seen.source} has an image, {ONLY_TEXT}")
