"""Read one side of a comparison, which is a run or a saved evaluation."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from grpo.config.settings import JUDGE, Config
from grpo.errors import UserError
from grpo.evaluation.scoring import BUILT_IN, OWN_SOURCE, own_sources
from grpo.records import Episode, Turn
from grpo.rewards.loading import MODEL, form_of
from grpo.storage import schema
from grpo.storage.checkpoints import read_progress
from grpo.storage.evaluations import EVALUATION, SavedSample, read_evaluation
from grpo.storage.parsing import damaged, read_lines, validated
from grpo.storage.reading import read_record, read_result, read_settings, require_run
from grpo.storage.schema import Fingerprint, Header, HeldOutSample, NoVerdict, Scoring

Answer = HeldOutSample | SavedSample
_DEFAULT = Config.model_construct()


class Conditions(BaseModel):
    """The settings that bear on an evaluation. Any others are passed over."""

    model: str
    data: str | None = None
    eval_data: str | None = None
    reward: list[str]
    reward_weight: list[float] = []
    eval_reward: list[str] = []
    answer_column: str = _DEFAULT.answer_column
    failure_reward: float | None = None
    judge_model: str | None = None
    judge_rubric: str | None = None
    max_new_tokens: int
    stop: list[str] = []
    tools: list[str] = []
    mcp: str | None = None
    environment: str | None = None
    agent: str | None = None
    max_turns: int = _DEFAULT.max_turns
    tool_timeout: float = _DEFAULT.tool_timeout
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    chat: bool = True
    system_prompt: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    processor_kwargs: dict[str, Any] = {}
    base_precision: str = "auto"
    trust_remote_code: bool = False

    @property
    def specs(self) -> list[str]:
        """Of the rewards that score the held-out rows."""
        return self.eval_reward or self.reward


@dataclass(frozen=True)
class Side:
    folder: Path
    is_run: bool
    settings: Conditions
    lacks: Literal["an end", "a verdict"] | None = None  # if so, it has none of the rest
    scoring: Scoring = field(default_factory=lambda: Scoring(rewards={}))
    records_code: bool = True  # earlier runs have no more than a hash of each function's own source
    held_out: str | None = None  # a hash of all its rows
    greedy: Sequence[Answer] = ()  # one for each row
    start: Sequence[Answer] = ()  # in a run: the same from before training
    sampled: Sequence[Sequence[Answer]] = ()  # in a saved evaluation: a group for each row
    forks: int = 0

    @property
    def weights(self) -> dict[str, float]:
        """By function, with that of an environment or an agent. `grpo eval` asks no judge."""
        given = [] if self.settings.eval_reward else self.settings.reward_weight
        weights = dict(zip(self.scoring.rewards, given or repeat(1.0), strict=False))
        own = _own_reward(self.settings, self.greedy)
        weights |= {own: 1.0} if own else {}
        return {n: weights[n] for n in sorted(weights) if self.is_run or not self._is_judge(n)}

    @property
    def has_judge(self) -> bool:
        return self.is_run and self._is_judge(JUDGE)

    def spec_of(self, name: str) -> str:
        specs = dict(zip(self.scoring.rewards, self.settings.specs, strict=False))
        return specs.get(name, name)

    def episodes(self, answers: Sequence[Answer]) -> list[Episode]:
        """With their scores and endings, and no text."""
        weights = self.weights
        return [
            Episode(
                (Turn((), (), (), "length" if answer.truncated else "end_token"),),
                rewards={name: answer.rewards.get(name) for name in weights},
                reward_weights=list(weights.values()),
                parts={n: score for n, score in answer.rewards.items() if n not in weights},
                failure=answer.failure,
                at_fault=(at_fault := bool(answer.failure) and answer.reward is not None),
                ranks_last=at_fault and self.settings.failure_reward is None,
            )
            for answer in answers
        ]

    def _is_judge(self, name: str) -> bool:
        return self.scoring.rewards.get(name) == {BUILT_IN: JUDGE}


def read_side(folder: Path) -> Side:
    if (folder / EVALUATION).is_file():
        side, samples = _read_evaluation(folder), folder / schema.SAMPLES
    elif (folder / schema.HEADER).is_file():
        side, samples = _read_run(folder), folder / schema.EVAL_SAMPLES
    else:
        marks = [*folder.glob(f"*/{schema.HEADER}"), *folder.glob(f"*/{EVALUATION}")]
        near = min(marks or folder.parent.glob(schema.HEADER), default=None)
        raise UserError(
            f"{folder} {'is no run or saved evaluation' if folder.exists() else 'does not exist'}. "
            "Name a folder that `grpo train` or `grpo eval --out` wrote"
            + (f", such as {near.parent}." if near else ".")
        )
    for answer, episode in zip(side.greedy, side.episodes(side.greedy), strict=True):
        found, stored = episode.reward or 0, answer.reward or 0
        if not math.isclose(found, stored, rel_tol=1e-6, abs_tol=1e-6):
            raise damaged(samples, f"its rewards do not add up as {schema.CONFIG} says")
    return side


def _read_evaluation(folder: Path) -> Side:
    saved, path = read_evaluation(folder), folder / schema.SAMPLES
    greedy, groups = list[SavedSample](), defaultdict[int, list[SavedSample]](list)
    for sample in read_lines(path, SavedSample):
        (greedy if sample.decoding == "greedy" else groups[sample.group]).append(sample)
    sampled = [groups[sample.group] for sample in greedy]
    if len(greedy) != saved.rows or {*map(len, sampled)} != {saved.group_size}:
        raise damaged(path, f"it does not have all the answers to its {saved.rows} rows")
    side = Side(folder, False, _settings(folder), None, saved.scoring, held_out=saved.held_out)
    return replace(side, greedy=greedy, sampled=sampled)


def _read_run(folder: Path) -> Side:
    require_run(folder)
    settings, result = _settings(folder), read_result(folder)
    if result is None or isinstance(result, NoVerdict):
        return Side(folder, True, settings, "a verdict" if result else "an end")
    samples = list(read_lines(path := folder / schema.EVAL_SAMPLES, HeldOutSample))
    start, greedy = ([s for s in samples if s.when == when] for when in ("before", "after"))
    if not greedy or [s.group for s in start] != [s.group for s in greedy]:
        raise damaged(path, "it does not have an answer to each row, before and after training")
    origin = None
    with suppress(UserError):  # a checkpoint may be deleted, so a damaged one is no worse
        origin = progress.origin if (progress := read_progress(folder)) else None
    header = read_record(folder / schema.HEADER, Header)
    scoring = header.scoring or _earlier_scoring(settings, greedy, origin)
    held_out = origin.held_out if origin else None
    side = Side(folder, True, settings, None, scoring, bool(header.scoring), held_out)
    return replace(side, greedy=greedy, start=start, forks=len(header.forks))


def _settings(folder: Path) -> Conditions:
    if not (path := folder / schema.CONFIG).is_file():
        raise damaged(path, "it is missing")
    settings: dict[str, Any] = {}
    for key, value in read_settings(folder).items():
        table, _, inner = key.partition(".")
        settings[table] = {**settings.get(table, {}), inner: value} if inner else value
    return validated(path, Conditions, settings)


def _own_reward(settings: Conditions, answers: Sequence[Answer]) -> str | None:
    name = "agent" if settings.agent else "environment" if settings.environment else None
    return name if answers and name in answers[0].rewards else None


def _earlier_scoring(
    settings: Conditions, answers: Sequence[Answer], origin: Fingerprint | None
) -> Scoring:
    """What can be known of a run that recorded none."""
    names, rewards = list(answers[0].rewards), {}
    code = origin.reward_code if origin and not settings.eval_reward else {}
    specs = settings.specs or ([] if _own_reward(settings, answers) else names)  # a default
    for name, spec in zip(names, specs, strict=False):
        if form_of(spec):
            rewards[name] = {BUILT_IN: code.get(name, spec) if spec.startswith(MODEL) else spec}
        else:
            rewards[name] = {OWN_SOURCE: code[name]} if code.get(name) else {}
    given = [*settings.tools, settings.mcp, settings.environment, settings.agent]
    played = origin.harness_code if origin else dict.fromkeys(filter(None, given), "")
    return Scoring(rewards=rewards, harness=own_sources(played))
