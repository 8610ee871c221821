"""The stored format: its version, the names of its files, and what each holds.

The names here are stored, so they never change, whatever the records in memory are called. A field
that an earlier format lacks has a default, or gets its value from migrate.py.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from grpo.config.settings import RUN_CONFIG
from grpo.records import (
    Conventions,
    Ending,
    Episode,
    FinishReason,
    Group,
    Messages,
    Stop,
    TokenIds,
    Turn,
)

FORMAT_VERSION = 4

HEADER = "run.json"  # a Header
CONFIG = RUN_CONFIG  # a Config, as TOML
METRICS = "metrics.jsonl"  # StepMetrics
SAMPLES = "samples.jsonl"  # TrainingSamples
WARNINGS = "warnings.jsonl"  # RunWarnings
EVAL_STEPS = "eval_steps.jsonl"  # EvalSteps
EVAL_SAMPLES = "eval_samples.jsonl"  # HeldOutSamples
EVAL_HISTORY = "eval_history.jsonl"  # EvalSamples
RESULT = "eval.json"  # a Comparison, or NoVerdict
REPORT = "report.html"
MODEL = "model"
BEST = "best"  # like it. A checkpoint may hold the one that was best at its own step.
WARM_START = "warm_start.jsonl"  # StepMetrics
WARM_PROMPTS = "warm_start_prompts.json"  # Prompts
ENGINE = "engine"  # while a run lasts: weights for vLLM
ENGINE_LOGS = "vllm"  # of the servers that the run has started
THUMBNAILS = "thumbnails"  # a JPEG file for each image that a sample names
BRANCHING = ".branching"  # empty. Until it goes, the folder is only a part copy of its parent.
CHECKPOINTS = "checkpoint"  # with folders step-N, which hold the next three
PROGRESS = "progress.json"  # a Progress
TENSORS = "tensors.safetensors"
CHECKSUMS = "checksums.json"  # Checksums, here and in the next two
REFERENCE = f"{CHECKPOINTS}/reference"  # the weights at step 0, if they are needed again
START = f"{CHECKPOINTS}/start"  # for episodes: those before a warm start

MAX_NUMBER = 1e300  # leaves room for sums and differences


def _if_finite(number: float | None) -> float | None:
    return number if number is not None and abs(number) <= MAX_NUMBER else None


Measure = Annotated[float | None, AfterValidator(_if_finite)]
Number = Annotated[float, Field(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Count = Annotated[int, Field(ge=0, le=2**53)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
# By setting: hashes of its functions with all that they use, and of the files that they are in.
UsedCode = dict[str, tuple[str, str]]
Verdict = Literal["better", "worse", "no clear change"]


class Fork(BaseModel):
    """Where a branch left its parent. Its logs up to `step` are copies of the parent's."""

    parent: str  # its folder then, which is only shown
    step: Count
    changed: dict[str, tuple[Any, Any]] = {}  # by setting: the parent's value, and the branch's
    not_held_out: list[str] = []  # hashes of prompts that would be, but were trained on before


class Prompts(BaseModel):
    hashes: list[str]  # as in a Fork


class Scoring(BaseModel):
    """The code that scores the held-out rows. Each has hashes, by name, of all that it uses."""

    rewards: dict[str, dict[str, str]]
    harness: dict[str, dict[str, str]] = {}  # the tools, the environments or the agent


class Header(BaseModel):
    format_version: Annotated[int, Field(ge=1)]
    grpo: Any = None  # the release that began the run
    path: Literal["fast", "hybrid", "plain"] | None = None  # of the latest start, once it is known
    starting_dtype: str | None = None  # of the model as it came, which `grpo export` restores
    method_code: dict[str, str] = {}  # users' advantage, loss or objective: name -> hash of source
    forks: list[Fork] = []  # the oldest first
    scoring: Scoring | None = None  # at the latest start


class StepMetrics(BaseModel):
    """On the disk, the values stand beside `step`."""

    step: Count
    values: dict[str, Measure]

    # Users name some metrics, and pydantic's extra fields refuse a name that is not valid UTF-8.
    @model_validator(mode="before")
    @classmethod
    def _gather_values(cls, line: Any) -> Any:
        if not isinstance(line, dict):
            return line
        return line | {"values": {key: value for key, value in line.items() if key != "step"}}


class Sample(BaseModel):
    """An episode, as log.py writes it."""

    group: int
    prompt: Any  # text or messages
    images: list[Digest] = []
    completion: Any
    reward: Measure
    truncated: bool
    rewards: dict[str, Measure]  # by function
    # For an episode of several turns:
    opening: Messages | None = None
    messages: Messages = []
    episode_images: list[Digest] = []  # from tools, an environment or an agent
    ending: Ending | None = None
    failure: str = ""

    @model_validator(mode="before")
    @classmethod
    def _gather_rewards(cls, line: Any) -> Any:
        if not isinstance(line, dict):
            return line
        columns = [key for key in line if key.startswith("reward/")]
        return line | {"rewards": {key.removeprefix("reward/"): line[key] for key in columns}}


class TrainingSample(Sample):
    step: Count
    advantage: Measure = None
    # If earlier weights drew some of it: (their finished steps, how many tokens in a row).
    versions: list[tuple[Count, Count]] = []


class HeldOutSample(Sample):
    when: Literal["before", "after"]
    row_hash: str | None = None  # of its prompt, columns and images
    ids_hash: str | None = None  # of the sampled tokens


class EvalSample(Sample):
    """A held-out answer of one evaluation. `group` is its row."""

    step: Count


class EvalStep(BaseModel):
    step: Count
    reward: Measure
    truncated_fraction: Measure = None
    change: Measure = None  # over the rows scored both here and at step 0, as the interval is
    interval: tuple[Number, Number] | None
    verdict: Verdict | None


class Change(BaseModel):
    """The mean reward of the same rows, before and after training."""

    before: Number
    after: Number
    interval: tuple[Number, Number]  # 95%, of after - before
    rows: Count  # scored both times
    verdict: Verdict

    @property
    def change(self) -> float:
        return self.after - self.before


class Part(Change):
    """That of one reward function, or of the rows with one value in a column."""

    pass_or_fail: bool  # every score was 0 or 1

    @property
    def span(self) -> str:
        form = ".0%" if self.pass_or_fail else ".3f"
        return f"{self.before:{form}} to {self.after:{form}}"


class Best(BaseModel):
    """The evaluation that half of the held-out rows chose."""

    step: Count
    choosing_reward: Measure
    choosing_rows: Count
    judged: Change | None  # against the starting model, on the other half
    evaluations_since: Count = 0


class Evaluation(BaseModel):
    """The scores of an earlier evaluation."""

    step: Count
    rewards: list[float | None]  # of each row
    ranked_last: list[int] = []  # the rows that failed, and count as below all others


class Earlier(BaseModel):
    """An evaluation that was clearly better than the last."""

    step: Count
    reward: Number
    lead: tuple[Number, Number]  # the 95% interval of it less the last


class Judged(BaseModel):
    """How many held-out answers had each outcome, beside the starting model's."""

    won: Count = 0
    lost: Count = 0
    tied: Count = 0
    same: Count = 0  # the two were equal, so the judge was not asked
    failed: Count = 0  # one of the two episodes failed
    unjudged: Count = 0  # the judge gave no scores

    @property
    def was_down(self) -> bool:
        """Whether the judge was asked, and scored nothing."""
        return bool(self.unjudged) and not (self.won or self.lost or self.tied)

    @property
    def explanation(self) -> str:
        text = (
            "The judge compared each answer with the starting model's, in both orders: "
            f"{self.won} won, {self.lost} lost, {self.tied} tied and {self.same} were unchanged."
        )
        text += f" In {self.failed} more, an episode failed." * bool(self.failed)
        text += f" It gave no scores for {self.unjudged}, left out." * bool(self.unjudged)
        return f"{text} A win counts 1, a tie 0.5 and a loss 0, so the start has 0.5 by definition."


class Comparison(Change):
    rows_scored_once: Count  # only before or only after, and so left out
    truncated_before: Number
    truncated_after: Number
    change_from_cut_offs: Number  # the part from rows that were truncated only once
    same_ending: Change | None = None  # on the other rows
    rewards: dict[str, Part] = {}  # by function, unweighted
    by: dict[str, dict[str, Part]] = {}  # by column and then by value
    judge: Judged | None = None  # if that reward is among them
    warm_start: Change | None = None  # from the starting model to the end of the warm start
    grpo: Change | None = None  # from there to the end
    best: Best | None = None
    earlier: Earlier | None = None
    stopped_by: Stop | None = None


class NoVerdict(BaseModel):
    """The result of a run whose rewards only compare the answers of a group."""

    before: None = None
    after: None = None
    interval: None = None
    verdict: Literal["no verdict"] = "no verdict"
    reason: str
    stopped_by: Stop | None = None


class RunWarning(BaseModel):
    step: Count | None
    message: str


class MemoryPlan(BaseModel):
    """How the run divides its memory. That changes rounding, so a resumed run keeps it."""

    device: str
    gradient_checkpointing: bool
    checkpoint_above: Annotated[int, Field(ge=1)] | None = None  # tokens in a pass
    pass_budget: Count | None  # in bytes. None: 2 GiB, or a fifth of a CUDA card.
    engine_budget: Count | None


class Fingerprint(BaseModel):
    """What the run began from. A resumed run is held to it."""

    settings: dict[str, Any]
    rows: str  # this and the rest are hashes
    held_out: str
    tokens: str  # of all those prompts, and those that end an answer
    reward_code: dict[str, str]
    harness_code: dict[str, str] = {}  # of the tools, the environments or the agent
    method_code: dict[str, str] = {}  # as in the Header
    used_code: UsedCode = {}
    frozen_weights: str
    starting_weights: str  # of those that are trained
    template_time: str | None = None  # ISO 8601: what the chat template was told the time was
    conventions: Conventions = Conventions()
    memory_plan: MemoryPlan | None = None  # of the latest start


class StartingAnswer(BaseModel):
    """The answer to a held-out row before training."""

    answer_ids: tuple[int, ...]
    truncated: bool
    stopped: bool
    reward: float | None

    @classmethod
    def of(cls, episode: Episode) -> Self:
        return cls(
            answer_ids=episode.sampled_ids,
            truncated=episode.truncated,
            stopped=any(turn.finish_reason == "stop_string" for turn in episode.turns),
            reward=episode.reward,
        )

    def turn(self, context_ids: TokenIds) -> Turn:
        """Without its log-probabilities, which only training reads."""
        ending: FinishReason = "stop_string" if self.stopped else "end_token"
        return Turn(context_ids, self.answer_ids, (), "length" if self.truncated else ending)


class Schedule(BaseModel):
    """The learning rate's course. Its three points count optimiser steps."""

    rises_from: Count
    peaks_at: Count
    falls_from: Count
    top: float  # the share of the peak at `falls_from`


class Course(BaseModel):
    """A length and a schedule that a resume replaced. A branch from before that follows them."""

    until: Count  # its last step
    steps: Count
    schedule: Schedule | None


class Progress(BaseModel):
    """All of a checkpoint but its tensors."""

    origin: Fingerprint
    before: list[StartingAnswer]
    warm: list[StartingAnswer] | None = None  # after a warm start
    best: Best | None = None
    best_scores: Evaluation | None = None
    peak: Evaluation | None = None  # the highest after step 0
    relative: dict[str, bool] = {}  # by reward, once tested: whether it compares a group's answers
    schedule: Schedule | None = None  # if it is no longer the one that the settings give
    courses: list[Course] = []  # the oldest first
    lr_scale: float = 1.0  # without --lr: the share of the default rate that the policy can take
    step: int = 0  # finished steps
    cursor: int = 0  # prompts drawn, which resampling makes more than the steps imply
    epochs_from: tuple[Count, Count] = (0, 0)  # the step and the cursor that --epochs counts from
    task_from: Count = 0  # up to this step, a parent trained on other rows or rewards
    pinned: list[Count] = []  # checkpoints that stay, though --keep-checkpoints was lowered
    evaluated: int = 0  # the step of the latest evaluation
    warned: dict[str, int] = {}  # by kind: the step of the latest warning
    log_bytes: dict[str, int] = {}  # by file: its length at this step
    log_checksums: dict[str, int] = {}  # CRC-32 of those bytes
    checksummed: bool = Field(default=True, exclude=True)  # whether its folder must hold CHECKSUMS

    def note_start(self, before: Sequence[Group], warm: Sequence[Group] | None) -> None:
        """Keep the held-out answers from before training, and any from after a warm start."""
        self.before = [StartingAnswer.of(group.episodes[0]) for group in before]
        if warm:
            self.warm = [StartingAnswer.of(group.episodes[0]) for group in warm]

    @property
    def has_trained(self) -> bool:
        """Whether the weights are no longer those of --model."""
        return bool(self.step or self.warm)


class Checksums(BaseModel):
    crc32: dict[str, int]  # of each other file in the folder


# The logs that are appended to, with what a line of each holds.
GROWING: dict[str, type[StepMetrics | TrainingSample | EvalStep | EvalSample | RunWarning]] = {
    METRICS: StepMetrics,
    SAMPLES: TrainingSample,
    EVAL_STEPS: EvalStep,
    EVAL_HISTORY: EvalSample,
    WARNINGS: RunWarning,
}
