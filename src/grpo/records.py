"""Plain data that passes between the parts.

A Request goes to the engine and comes back as a Turn. An Episode is the turns of one attempt at
a prompt, with its rewards. A Group holds the episodes of one prompt, and Rollouts those of a step.

Shapes, here and everywhere: P prompts, G episodes per prompt, B = P * G, T sampled tokens,
N tokens in a prefix tree, V vocabulary, H hidden size, D head size.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.random import SeedSequence

TokenIds = tuple[int, ...]
Messages = list[dict[str, Any]]
Content = str | list[dict[str, Any]] | None  # of a message
Metrics = dict[str, float | None]  # one line of metrics.jsonl
FinishReason = Literal["end_token", "stop_string", "length"]
Stop = Literal["patience", "callback", "collapse"]  # what ended a run before its last step
# Of an episode. The three in the middle are the limits that can truncate it.
Ending = Literal["finished", "length", "context", "max_turns", "failed"]

THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")  # of a message, the usual one first


@dataclass(frozen=True)
class ImageRef:
    """An image that has been checked. Its pixels are read again when they are needed."""

    digest: str  # of those pixels
    size: tuple[int, int]
    source: Any = field(repr=False, compare=False)  # a path, bytes or a PIL image
    where: str = field(repr=False, compare=False)  # for messages

    def __str__(self) -> str:
        """As the logs have it."""
        return self.digest

    @property
    def key(self) -> int:
        """Below 0. In a prompt's ids, it stands at each of this image's placeholders."""
        return -1 - int(self.digest[:15], 16)


@dataclass(frozen=True)
class Row:
    """One example of the data."""

    prompt: str | Messages
    columns: dict[str, Any]  # all the others
    source: str  # for messages: "train.jsonl, line 7"
    identity: str = ""  # tells apart tasks with one prompt, which an environment or an agent plays
    images: tuple[ImageRef, ...] = ()  # in the order of the prompt


class AmbiguousNumber(str):
    """A cell such as 1,250 or 1.250, from a file that may use either mark for decimals."""


class ListResult(str):
    """A tool's list as the model reads it. Rewards get the list itself, as in TRL."""

    items: list[Any]

    def __new__(cls, text: str, items: list[Any]) -> "ListResult":
        result = super().__new__(cls, text)
        result.items = items
        return result

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A copy is plain text, since what the list holds may not reach another process."""
        return str, (str(self),)


@dataclass(frozen=True)
class Prompt:
    """A row, with its prompt as the model reads it."""

    row: Row
    ids: TokenIds
    options: dict[str, Any] = field(default_factory=dict)  # what the chat template was given
    begun: str = ""  # the start of the reply, with which it ends, such as "<think>\n"


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    seed: "SeedSequence | int" = 0  # it alone decides the draws, whatever else is being sampled
    temperature: float = 1.0
    # These three limit what is drawn. Log-probabilities stay those of the whole distribution.
    top_p: float = 1.0
    top_k: int = 0
    greedy: bool = False
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    grammar: str = ""  # in llguidance's Lark. The distribution is over the tokens that it allows.
    top_logprobs: int = 0


@dataclass(frozen=True)
class Request:
    """Asks the engine for one turn."""

    context_ids: TokenIds
    params: SamplingParams
    session: int | None = None  # its episode's, if more turns may follow
    group: tuple[int, ...] = ()  # the same for the requests of a group, which share a prefix


@dataclass(frozen=True)
class Turn:
    """One call of the model: what it saw, and what it sampled."""

    context_ids: TokenIds
    sampled_ids: TokenIds  # with the end token, so that stopping is trained
    sampler_logp: tuple[float, ...]  # of each sampled token
    finish_reason: FinishReason
    versions: tuple[int, ...] = ()  # of each token: the finished steps of the weights that drew it
    temperature: float = 1.0  # of the distribution that it was drawn from, and is scored under
    renormalised: bool = False  # `sampler_logp` may be over only what top-k and top-p have left
    top_logprobs: tuple[dict[int, float], ...] = ()  # at each token, by id, if asked for
    masks: tuple[bytes, ...] = ()  # at each token: those that a grammar allowed, as zipped bits

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def text_ids(self) -> TokenIds:
        """The sampled tokens without the end token. Not every end token is marked as special."""
        return self.sampled_ids[:-1] if self.finish_reason == "end_token" else self.sampled_ids

    @property
    def input_ids(self) -> TokenIds:
        """What the model reads to score this turn. The last token predicts nothing."""
        return self.context_ids + self.sampled_ids[:-1]


@dataclass(frozen=True)
class Chat:
    """One call of the model, as a tool loop or an agent makes it."""

    messages: Messages
    tools: list[dict[str, Any]]  # their JSON schemas
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    forced: tuple[str, ...] = ()  # the reply must call one of these tools
    parallel_tool_calls: bool = True
    schema: dict[str, Any] | None = None  # a reply that calls no tool must be JSON that fits it
    top_logprobs: int = 0

    @property
    def is_constrained(self) -> bool:
        return bool(self.forced) or self.schema is not None


@dataclass(frozen=True)
class Reply:
    message: dict[str, Any]
    turn: Turn
    text: str  # as it was sampled, with any special tokens
    parse_error: str = ""  # of a tool call in it
    begun: str = ""  # as in Prompt


@dataclass(frozen=True)
class Conversation:
    """What else is known of an episode with tools, an environment or an agent."""

    opening: Messages  # what its first turn answered
    ending: Ending
    tool_calls: int
    tool_errors: int  # calls that were malformed or unknown, raised, or ran out of time
    malformed_calls: int
    ids: TokenIds = ()  # those that it sampled, with those of the tools' results between them
    has_tools: bool = False  # the model was offered some


@dataclass(frozen=True)
class Episode:
    """One attempt at a prompt. A plain answer is an episode of one turn.

    It is one row of the objective: the sampled tokens of all its turns, in order. A turn's context
    may extend the turn before it or rewrite it, and the turn is scored on exactly that context.
    """

    turns: tuple[Turn, ...]  # none, if it failed before the first
    completion: str = ""  # the text that users' rewards read
    rewards: dict[str, float | None] = field(default_factory=dict)  # by function; None: unscored
    reward_weights: Sequence[float] = ()  # one for each function, or none for a plain sum
    parts: dict[str, float | None] = field(default_factory=dict)  # an agent's reward is their sum
    logged: dict[str, Any] = field(default_factory=dict)  # by the rewards, through log_extra
    messages: Messages = field(default_factory=list)  # all after the prompt, if they were parsed
    conversation: Conversation | None = None
    failure: str = ""  # why it has no rewards of its own: users' code raised or timed out
    at_fault: bool = False  # the model's reply may have caused that, so it counts against it
    ranks_last: bool = False  # its rewards were set below those of the episodes beside it
    begun: str = ""  # the start of its last reply, which the prompt wrote
    # (that start, the rest of the reply) for the built-in rewards: any thought is in <think> tags.
    tagged: tuple[str, str] | None = None
    environment: Any = field(default=None, compare=False)  # until the rewards have read it
    images: tuple[ImageRef, ...] = ()  # those that the model saw beside its row's

    @property
    def sampled_ids(self) -> TokenIds:
        return tuple(token for turn in self.turns for token in turn.sampled_ids)

    @property
    def sampler_logp(self) -> tuple[float, ...]:
        return tuple(logp for turn in self.turns for logp in turn.sampler_logp)

    @property
    def versions(self) -> tuple[int, ...]:
        return tuple(version for turn in self.turns for version in turn.versions)

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @property
    def truncated(self) -> bool:
        if self.conversation:
            return self.conversation.ending not in ("finished", "failed")
        return self.turns[-1].truncated

    @property
    def named_rewards(self) -> dict[str, float | None]:
        """All that is logged as reward/NAME. An agent's names may differ between episodes."""
        return self.rewards | self.parts

    @property
    def reward(self) -> float | None:
        """The weighted sum of the rewards, or None if no function scored it."""
        pairs = zip(self.reward_weights or repeat(1.0), self.rewards.values(), strict=False)
        scores = [weight * score for weight, score in pairs if score is not None]
        return sum(scores) if scores else None


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt, which are compared with each other."""

    row: Row
    episodes: list[Episode]
    replaced: bool = False  # by another prompt's group, so it is logged and not trained on
    subset: Sequence[int] | None = None  # if only these of its episodes are trained on

    @property
    def trained_indices(self) -> Sequence[int]:
        return () if self.replaced else self.subset or range(len(self.episodes))

    @property
    def trained(self) -> "Group":
        return Group(self.row, [self.episodes[index] for index in self.trained_indices])

    @property
    def is_zero_variance(self) -> bool:
        """No episode beats another, so the group carries no signal."""
        return not varies(episode.reward for episode in self.episodes)


@dataclass(frozen=True)
class Rollouts:
    """Groups, and the metrics that the rewards logged while they scored them."""

    groups: list[Group]
    logged_metrics: dict[str, list[float]] = field(default_factory=dict)
    # For the rewards that were tested on these groups: whether each compares a group's answers.
    relative: dict[str, bool] = field(default_factory=dict)

    @property
    def kept(self) -> list[Group]:
        """The groups to train on, each cut down to its subset."""
        return [group.trained for group in self.groups if not group.replaced]

    def __add__(self, other: "Rollouts") -> "Rollouts":
        ours, theirs = self.logged_metrics, other.logged_metrics
        joined = {name: ours.get(name, []) + theirs.get(name, []) for name in ours | theirs}
        relative = self.relative | other.relative | {n: r for n, r in self.relative.items() if r}
        return Rollouts(self.groups + other.groups, joined, relative)


@dataclass(frozen=True)
class Conventions:
    """How a run loads its model and reads its rows. It keeps those that it began with."""

    causal_lm_class: bool = False  # a multimodal model loads as AutoModelForCausalLM does
    trains_all_layers: bool = False  # a vision tower's too, and an adapter goes where peft puts it
    reads_row_options: bool = True  # such as `tools`, and drops the nulls of a row's messages
    ends_at_template_token: bool = True  # the one with which the chat template closes a turn
    parses_replies: bool = True  # and keeps their special tokens
    merges_repeated_rows: bool = True  # among the held-out ones
    default_lr_falls: bool = True  # from a higher start


@dataclass(frozen=True)
class TrainerState:
    """What a reward function is told about the run."""

    global_step: int  # finished steps
    max_steps: int
    epoch: float


@dataclass(frozen=True)
class LearningRate:
    """Before a schedule or a trust region lowers it."""

    first: float
    lasting: float

    def after(self, updates: int) -> float:
        return max(self.lasting, self.first / math.sqrt(updates + 1))


@dataclass(frozen=True)
class RateSchedule:
    """The share of the peak rate at each optimiser step, as transformers' schedulers give it."""

    kind: str
    total: int  # optimiser steps, as are the next three
    rises_from: int
    peaks_at: int
    falls_from: int
    top: float  # the share from which it falls
    floor: float  # and to which

    def share(self, done: int) -> float:
        if done < self.peaks_at:
            return (done - self.rises_from) / (self.peaks_at - self.rises_from)
        gone = (done - self.falls_from) / (self.total - self.falls_from)
        left = {"constant": 1, "linear": 1 - gone, "cosine": (1 + math.cos(math.pi * gone)) / 2}
        return self.floor + (self.top - self.floor) * left[self.kind]


def as_parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def images_of(messages: Messages) -> list[Any]:
    """What their image parts hold, in order. None stands for the next of a row's images."""
    parts = (part for message in messages for part in as_parts(message.get("content")))
    return [part.get("image") for part in parts if part["type"] == "image"]


def message_text(message: dict[str, Any]) -> str:
    """For showing a message, whose content may be text, a list of parts, or only tool calls."""
    content = message.get("content") or message.get("tool_calls") or ""
    if isinstance(content, list):
        return " ".join(map(_part_text, content))
    return str(content)


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return str(part)
    return "[image]" if part.get("type") == "image" else str(part.get("text", part))


def transcript_line(message: dict[str, Any]) -> str:
    """For showing a message, with each of its tool calls as name(arguments)."""
    parts = [message_text(message | {"tool_calls": None}).strip()]
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        parts.append(
            f"{function.get('name')}({json.dumps(function.get('arguments'), ensure_ascii=False)})"
        )
    return " ".join(filter(None, parts))


def has_images(ids: TokenIds) -> bool:
    return min(ids, default=0) < 0


def episodes_of(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def reward_names(groups: Iterable[Group]) -> list[str]:
    return list({name: 0 for episode in episodes_of(groups) for name in episode.named_rewards})


def first_failure(groups: Iterable[Group]) -> str:
    """With its row, or "" if no episode failed."""
    failed = ((g.row, episode) for g in groups for episode in g.episodes if episode.failure)
    return next((f"At {row.source}: {episode.failure}" for row, episode in failed), "")


def varies(rewards: Iterable[float | None]) -> bool:
    """Whether some differ by more than rounding, as 0.1 + 0.2 and 0.3 do not."""
    scored = [reward for reward in rewards if reward is not None]
    return bool(scored) and not math.isclose(min(scored), max(scored), rel_tol=1e-14)


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are not None."""
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None


def finite(metrics: Metrics) -> Metrics:
    """JSON has no NaN or infinity."""
    return {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}
