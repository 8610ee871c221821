"""Log-probabilities on the plain path: a padded row for each turn, through the model's `forward`.

It is the oracle of logprobs.py, and serves the models that the fast path cannot.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from grpo.models.families import can_skip_logits
from grpo.models.layers import checkpointed
from grpo.models.memory import BatchSize, logit_bytes
from grpo.models.policy import PolicyModel
from grpo.models.processor import TOKEN_TABLES
from grpo.ops.masks import mask_logits
from grpo.ops.padded import attention_bytes, image_inputs, pad_rows, plain_pass
from grpo.records import Episode, Turn, has_images
from grpo.trainer.logprobs import TokenScores, by_episode

LOGIT_COPIES = 5  # the logits, their log-softmax and the gradients on the way back
LOWEST_LOGP = -200.0  # its probability is 0 in float32


class PaddedLogprobs:
    def __init__(self, policy: PolicyModel) -> None:
        self._policy, self._logit_bytes = policy, LOGIT_COPIES * logit_bytes(policy.text_config)
        self._token_bytes = policy.activation_bytes() + self._logit_bytes
        self.token_budget = policy.budget_bytes // self._token_bytes  # with the padding

    def row_tokens(self, width: int) -> float:
        """How much of the token budget a row of this width takes."""
        return width + attention_bytes(self._policy, width, training=True) / self._token_bytes

    def pass_bytes(self, size: BatchSize) -> int:
        policy, logits, alone = self._policy, self._logit_bytes, self.row_tokens(size.width)
        # Shorter rows may fill a pass, and then every token may have logits.
        fitting = min(size.rows * alone, self.token_budget) / alone
        row = size.width * policy.activation_bytes() + attention_bytes(policy, size.width, True)
        kept_logits = size.new_tokens if can_skip_logits(policy.model) else size.width
        return int(max(row + kept_logits * logits, fitting * (row + size.width * logits)))

    def split(self, episodes: Sequence[Episode]) -> list[list[int]]:
        """Episodes of similar length go together, so that little of the budget is padding."""
        widths = [max(len(turn.input_ids) for turn in episode.turns) for episode in episodes]
        parts: list[list[int]] = []
        rows = 0
        for index in sorted(range(len(episodes)), key=widths.__getitem__):
            rows += len(episodes[index].turns)
            if not parts or rows * self.row_tokens(widths[index]) > self.token_budget:
                parts.append([])
                rows = len(episodes[index].turns)
            parts[-1].append(index)
        return parts

    def __call__(self, episodes: Sequence[Episode], with_entropy: bool = False) -> TokenScores:
        turns = [turn for episode in episodes for turn in episode.turns]
        width = max(len(turn.input_ids) for turn in turns)
        policy = self._policy.for_pass(len(turns) * self.row_tokens(width))
        logps, entropies = [], []
        texts = [turn for turn in turns if not has_images(turn.context_ids)]
        of_texts = _log_softmax_tables(policy, texts)
        inputs_of = cache(partial(image_inputs, policy))
        for turn in turns:
            if has_images(turn.context_ids):
                table = _table_with_images(policy, turn, inputs_of(turn.context_ids))
            else:
                table = next(of_texts)
            logps.append(table.gather(1, policy.tensor(turn.sampled_ids)[:, None])[:, 0])
            if with_entropy:  # computed again in the backward pass, to keep no more [T, V] tensors
                entropies.append(checkpoint(_entropy, table, use_reentrant=False))
        entropy = by_episode(torch.cat(entropies), episodes) if with_entropy else None
        return TokenScores(by_episode(torch.cat(logps), episodes), entropy)


def _table_with_images(
    policy: PolicyModel, turn: Turn, inputs: tuple[dict[str, Tensor], ...]
) -> Tensor:
    """One row at a time, since families pad and join their images in ways of their own."""
    (tables, others), answer = inputs, policy.tensor([turn.sampled_ids[:-1]])
    ids = torch.cat([tables["input_ids"], answer], dim=1)
    kinds = {
        name: pad(tables[name], (0, answer.shape[1])) for name in tables.keys() - TOKEN_TABLES[:2]
    }
    # The model counts placeholders, so a sampled one has another id for all but the embedding.
    placeholder, counted = policy.tower.processor.placeholder, ids.clone()
    counted[:, len(turn.context_ids) :][answer == placeholder] = int(not placeholder)

    def as_sampled(_: Any, given: tuple[Tensor]) -> tuple[Tensor]:
        return (ids.where(ids != counted, given[0]),) if given[0].shape == ids.shape else given

    embedding = policy.model.get_input_embeddings()
    with (
        policy.tower.remembered(policy.model, turn.context_ids),
        embedding.register_forward_pre_hook(as_sampled),
    ):
        return next(_tables_of(policy, [turn], counted, kinds | others))


def _log_softmax_tables(policy: PolicyModel, turns: Sequence[Turn]) -> Iterator[Tensor]:
    """For each turn, [T, V]: the distribution that each of its tokens was drawn from."""
    # On the right, padding is invisible to any causal model and moves no position. So it is not
    # masked, which would take a table of all pairs of tokens.
    ids, _ = pad_rows(policy, [turn.input_ids for turn in turns], "right")
    yield from _tables_of(policy, turns, ids, {})


def _tables_of(
    policy: PolicyModel, turns: Sequence[Turn], ids: Tensor, inputs: dict[str, Any]
) -> Iterator[Tensor]:
    options = inputs | {"attention_mask": torch.ones_like(ids), "use_cache": False}
    if can_skip_logits(policy.model):
        options["logits_to_keep"] = ids.shape[1] + 1 - min(len(turn.context_ids) for turn in turns)
    setting = partial(plain_pass, policy, ids.shape[1])
    with setting(), checkpointed(policy.model, policy.gradient_checkpointing, setting):
        logits = policy.model(input_ids=ids, **options).logits
    dropped = ids.shape[1] - logits.shape[1]
    for row, turn in zip(logits, turns, strict=True):
        first = len(turn.context_ids) - 1 - dropped  # the context's last token predicts the first
        own = row[first : first + len(turn.sampled_ids)]
        own = own.float() / turn.temperature
        yield (mask_logits(own, turn.masks) if turn.masks else own).log_softmax(dim=-1)


def _entropy(table: Tensor) -> Tensor:
    return -(table.exp() * table.clamp(min=LOWEST_LOGP)).sum(dim=-1)  # 0 * -inf would be NaN
