"""What a user's own loop passes to `Policy`: prompts, samples and advantages, checked."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from grpo.config.settings import Config
from grpo.core.arrays import to_numpy
from grpo.data.rows import make_row
from grpo.errors import UserError
from grpo.records import Episode, Row
from grpo.run.images import with_their_images


@dataclass(frozen=True, eq=False)
class Completion:
    """One sample: an answer to a prompt."""

    episode: Episode = field(repr=False)
    row: Row = field(repr=False)
    tokenizer: Any = field(repr=False)
    max_new_tokens: int = field(repr=False)
    # (which policy drew it, the changes to its weights until then), or None for given text.
    origin: tuple[str, int] | None = field(repr=False)
    # The learner's log-probabilities under those weights, once it has them.
    scored: list[float] = field(default_factory=list, repr=False)

    @property
    def text(self) -> str:
        """What a reward of `grpo train` would read. It has no end token."""
        return self.episode.completion

    @property
    def token_ids(self) -> list[int]:
        """The answer's tokens, with the end token if there is one."""
        return list(self.episode.sampled_ids)

    @property
    def logprobs(self) -> NDArray[np.float64]:
        """Of each token, as the engine drew it. NaN for given text."""
        return np.array(self.episode.sampler_logp)

    @property
    def truncated(self) -> bool:
        """Whether `max_new_tokens` cut it off."""
        return self.episode.truncated

    @property
    def prompt_ids(self) -> list[int]:
        """The prompt's tokens, with the chat template's."""
        return list(self.episode.turns[0].context_ids)

    def __deepcopy__(self, _: object) -> Self:
        return self  # nothing in it is for the caller to change, and a tokenizer is slow to copy

    def __repr__(self) -> str:
        return f"Completion({self.text!r}, truncated={self.truncated})"


Groups = Sequence[Sequence[Completion]]


def read_prompts(prompts: Any, config: Config, model: Any) -> tuple[list[Row], list[str]]:
    """(rows, warnings), from texts, lists of messages, or rows of data."""
    rows, column = [], config.prompt_column
    for index, prompt in enumerate(_listed(prompts, "prompts")):
        if isinstance(prompt, Mapping) and column not in prompt and "role" in prompt:
            raise UserError("prompts is one conversation. Put it in a list, as in [messages].")
        record = prompt if isinstance(prompt, Mapping) else {column: prompt}
        rows.append(make_row(f"prompts[{index}]", record, column))
    if not rows:
        return [], []
    (rows,), warnings = with_their_images([(None, rows)], config, lambda: model)
    if row := next((row for row in rows if row.images), None):
        raise UserError(f"{row.source} has an image, and Policy takes only text. Use grpo.train.")
    return rows, warnings


def read_texts(completions: Any, prompts: int) -> list[list[str]]:
    """A text, or a list of them, for each prompt."""
    given = _listed(completions, "completions")
    texts = [[each] if isinstance(each, str) else _listed(each, "completions[i]") for each in given]
    if len(texts) != prompts or not all(isinstance(text, str) for own in texts for text in own):
        raise UserError(
            f"completions needs a text, or a list of texts, for each of {prompts} prompts."
        )
    return texts


def read_groups(groups: Any, tokenizer: Any) -> list[list[Completion]]:
    """They may come from another policy, if its tokenizer gives their ids the same meaning."""
    found = [_listed(group, "Each of groups") for group in _listed(groups, "groups")]
    samples = [sample for group in found for sample in group]
    if not all(isinstance(sample, Completion) for sample in samples):
        raise UserError("groups must hold lists of samples, as from sample() or encode().")
    for sample in (sample for sample in samples if sample.tokenizer is not tokenizer):
        ids = sample.prompt_ids + sample.token_ids
        if tokenizer.convert_ids_to_tokens(ids) != sample.tokenizer.convert_ids_to_tokens(ids):
            raise UserError(
                "These samples come from a model with another tokenizer, so this one would misread "
                "their ids. Pass their prompts and texts, as in logprobs(prompts, texts)."
            )
    if len({sample.episode.turns[0].temperature for sample in samples}) > 1:
        raise UserError(
            "These samples differ in temperature. Pass those of each in their own call."
        )
    return found


def read_advantages(advantages: Any, groups: Groups) -> NDArray[np.float64]:
    """[B], or [B, T] padded with 0 if any sample has one for each token."""
    rows, by_group = [], _listed(advantages, "advantages")
    if len(by_group) != len(groups):
        raise UserError(f"There are {len(groups)} groups, and advantages for {len(by_group)}.")
    for g, (group, given) in enumerate(zip(groups, by_group, strict=True)):
        if len(own := _listed(given, f"advantages[{g}]")) != len(group):
            raise UserError(f"Group {g} has {len(group)} samples, and {len(own)} advantages.")
        for index, (sample, value) in enumerate(zip(group, own, strict=True)):
            rows.append(_advantage(f"advantages[{g}][{index}]", value, sample.episode.length))
    if not any(row.ndim for row in rows):
        return np.array(rows)
    lengths = [sample.episode.length for group in groups for sample in group]
    table = np.zeros((len(rows), max(lengths)))
    for padded, row, length in zip(table, rows, lengths, strict=True):
        padded[:length] = row
    return table


def _advantage(name: str, value: Any, tokens: int) -> NDArray[np.float64]:
    if isinstance(value, Tensor):  # of any dtype and device. An advantage is a constant.
        value = value.detach().cpu().double()
    try:
        found = to_numpy(name, value).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"{str(error).rstrip('.')}.") from None
    if found.ndim == 1 and not found[tokens:].any():
        found = found[:tokens]  # without its padding
    if found.shape not in ((), (tokens,)):
        raise UserError(
            f"{name} has the shape {found.shape}. Give one number, or one for each of that "
            f"sample's {tokens} token_ids, with only zeros after them."
        )
    if not np.isfinite(found).all():
        raise UserError(f"{name} is not finite. Give 0 for a sample that should teach nothing.")
    return found


def _listed(values: Any, name: str) -> list[Any]:
    is_scalar = getattr(values, "ndim", 1) == 0
    if is_scalar or isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise UserError(f"{name} must be a list, and it is {values!r:.80}.")
    return list(values)
