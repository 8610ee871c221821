"""Log-probabilities of sampled tokens, in one pass over a prefix tree. padded.py is its oracle.

Every turn goes into the tree as a sequence. Where turns share a prefix, as the episodes of a group
and the turns of an episode do, it is computed once. Where history was rewritten, the tree forks.
Logits are computed only where a token was sampled.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.models.memory import LEAST_GROWTH, BatchSize, logit_bytes
from grpo.models.policy import PolicyModel
from grpo.ops.attention import MASK_SHARE, build_tree, split_by_nodes
from grpo.ops.backend import Backend
from grpo.ops.forward import Forward
from grpo.ops.linear import Head
from grpo.ops.masks import mask_logits
from grpo.records import Episode, Group, Turn, episodes_of

CHUNK_SHARE = 1 / 32  # of the memory budget, for one chunk of logits
KEPT_CHUNKS = 4
WORKING_CHUNKS = 2
LEAST_CHUNK_ROWS = 16  # each chunk reads the whole output layer


class TokenScores(NamedTuple):
    """Each is [B, T], padded with 0. A row holds the sampled tokens of all an episode's turns."""

    logp: Tensor
    entropy: Tensor | None  # of the distribution that each token was drawn from, if asked for


class Logprobs(Protocol):
    """Of one policy."""

    token_budget: int  # how many tokens a micro-batch may hold, with its gradient

    def pass_bytes(self, size: BatchSize) -> int:
        """About the most that one micro-batch of such a batch holds, with its gradient."""

    def split(self, episodes: Sequence[Episode]) -> list[list[int]]:
        """Indices of `episodes`, cut into micro-batches that each fit one call."""

    def __call__(self, episodes: Sequence[Episode], with_entropy: bool = False) -> TokenScores:
        """One forward pass, which can be differentiated."""


class TreeLogprobs:
    def __init__(self, policy: PolicyModel, backend: Backend | None = None) -> None:
        self._policy, self._forward, budget = policy, Forward(policy, backend), policy.budget_bytes
        self._row_bytes = logit_bytes(policy.text_config)
        self.chunk_rows = max(LEAST_CHUNK_ROWS, int(budget * CHUNK_SHARE) // self._row_bytes)
        for_activations = max(budget - self._other_bytes(), budget // 4)
        self.token_budget = for_activations // policy.activation_bytes(recompute=True)

    def __call__(self, episodes: Sequence[Episode], with_entropy: bool = False) -> TokenScores:
        policy, turns = self._policy, [turn for episode in episodes for turn in episode.turns]
        (temperature,) = {turn.temperature for turn in turns}
        tree = build_tree([turn.input_ids for turn in turns])
        own = policy.for_pass(len(tree.tokens))
        forward = self._forward if own is policy else Forward(own, self._forward.backend)
        hidden = forward.for_training(tree)

        # The node before a token predicts it. Where turns branch, one node predicts several.
        predictors = [
            path[-len(t.sampled_ids) :] for path, t in zip(tree.paths, turns, strict=True)
        ]
        nodes, masks, row_of_token = _distributions(np.concatenate(predictors), turns)
        rows = policy.tensor(row_of_token)
        logp, entropy = _ChunkedLogp.apply(  # type: ignore[no-untyped-call]
            hidden[policy.tensor(nodes)].to(policy.dtype),
            policy.model.get_output_embeddings().weight,
            self._forward.head(),
            rows,
            policy.tensor([token for turn in turns for token in turn.sampled_ids]),
            temperature,
            masks,
            with_entropy,
            self.chunk_rows,
        )
        entropy = by_episode(entropy[rows], episodes) if with_entropy else None
        return TokenScores(by_episode(logp, episodes), entropy)

    def split(self, episodes: Sequence[Episode]) -> list[list[int]]:
        sequences = [[turn.input_ids for turn in episode.turns] for episode in episodes]
        return split_by_nodes(sequences, self.token_budget)

    def pass_bytes(self, size: BatchSize) -> int:
        answers = size.rows * size.new_tokens
        nodes = min(size.tokens, max(self.token_budget, int(LEAST_GROWTH * size.width)))
        return nodes * self._policy.activation_bytes(recompute=True) + self._other_bytes(answers)

    def _other_bytes(self, sampled_tokens: int | None = None) -> int:
        """What a pass holds beside its activations: its chunks of logits, and its masks."""
        rows = (KEPT_CHUNKS + WORKING_CHUNKS) * self.chunk_rows
        if sampled_tokens is not None:
            rows = min(rows, sampled_tokens + WORKING_CHUNKS * min(sampled_tokens, self.chunk_rows))
        return rows * self._row_bytes + int(MASK_SHARE * self._policy.budget_bytes)


def _distributions(
    predictors: NDArray[np.int64], turns: Sequence[Turn]
) -> tuple[NDArray[np.int64], list[bytes | None], NDArray[np.int64]]:
    """(the node of each distinct distribution, its mask, the distribution of each token)"""
    masks = [mask for turn in turns for mask in turn.masks or [None] * len(turn.sampled_ids)]
    distinct = list(dict.fromkeys(masks))
    numbers = {mask: number for number, mask in enumerate(distinct)}
    pairs = predictors.astype(np.int64) * len(distinct) + [numbers[mask] for mask in masks]
    found, rows = np.unique(pairs, return_inverse=True)
    nodes, kinds = np.divmod(found.astype(np.int64), len(distinct))
    return nodes, [distinct[number] for number in kinds], rows


def by_episode(values: Tensor, episodes: Sequence[Episode]) -> Tensor:
    """One value for each sampled token, in order -> [B, T], padded with 0."""
    rows = values.split([episode.length for episode in episodes])
    return pad_sequence(list(rows), batch_first=True)


def of_each_episode(logprobs: Logprobs, groups: Sequence[Group]) -> Tensor:
    """[B, T], in float64 on the CPU, with a pass for each."""
    rows = [logprobs([episode]).logp[0].cpu().double() for episode in episodes_of(groups)]
    return pad_sequence(rows, batch_first=True)


def sampler_logp(episodes: Sequence[Episode]) -> Tensor:
    """[B, T]: the log-probabilities that the engine recorded, in float64 on the CPU."""
    recorded = [logp for episode in episodes for logp in episode.sampler_logp]
    return by_episode(torch.tensor(recorded, dtype=torch.float64), episodes)


def sampler_gap(logp: Tensor, episodes: Sequence[Episode]) -> Tensor:
    """[B, T]: how far the learner's `logp` is from what the engine recorded."""
    return (logp.detach().cpu() - sampler_logp(episodes)).abs()


class _ChunkedLogp(torch.autograd.Function):
    """log_softmax(head.logits(hidden) / temperature)[rows, targets], in bounded memory.

    Each row is over the tokens that its mask allows.
    `weight` is the parameter that `head` was made from, and only receives the gradient.
    The second result is the entropy at each row of `hidden`, or zeros if it is not wanted.
    The first KEPT_CHUNKS chunks are kept for the backward pass, which computes the rest again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        head: Head,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        masks: list[bytes | None],
        with_entropy: bool,
        size: int,
    ) -> tuple[Tensor, Tensor]:
        ctx.head, ctx.temperature, ctx.masks, ctx.size = head, temperature, masks, size
        ctx.set_materialize_grads(False)  # an entropy that is only logged costs backward nothing
        logp = hidden.new_empty(len(rows), dtype=torch.float32)
        entropy = logp.new_zeros(len(hidden))
        kept: list[Tensor] = []
        for chunk, picked in _chunks(len(hidden), size, rows):
            table = _log_softmax(head.logits(hidden[chunk]), temperature, masks[chunk])
            logp[picked] = table[rows[picked] - chunk.start, targets[picked]]
            if with_entropy:
                entropy[chunk] = -table.exp().mul_(table).sum(dim=-1)
            if any(ctx.needs_input_grad) and len(kept) < KEPT_CHUNKS and not head.cap:
                kept.append(table)
        ctx.save_for_backward(hidden, rows, targets, entropy, *kept)
        return logp, entropy

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, entropy_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, rows, targets, entropy, *kept = ctx.saved_tensors
        grad = entropy.new_zeros(len(rows)) if grad is None else grad / ctx.temperature
        row_grad = grad.new_zeros(len(hidden)).index_add_(0, rows, grad)
        hidden_grad = torch.empty_like(hidden)
        kept_rows, frozen = len(kept) * ctx.size, not ctx.needs_input_grad[1]
        weight_grad = None if frozen else torch.zeros_like(ctx.head.weight, dtype=torch.float32)
        for chunk, picked in _chunks(len(hidden), ctx.size, rows):
            table, slope = kept.pop(0) if kept else ctx.head.logits(hidden[chunk]), None
            if ctx.head.cap:  # d (cap * tanh(x / cap)) / dx
                slope = 1 - (table / ctx.head.cap).square_()
            if chunk.start >= kept_rows:
                table = _log_softmax(table, ctx.temperature, ctx.masks[chunk])
            # d logp[target] / d logits = one_hot(target) - softmax(logits)
            factor = -row_grad[chunk, None]
            if entropy_grad is not None:
                # d entropy / d logits = -softmax(logits) * (log_softmax(logits) + entropy)
                scale = -entropy_grad[chunk, None] / ctx.temperature
                factor = (table + entropy[chunk, None]).mul_(scale).add_(factor)
            logit_grad = table.exp_().mul_(factor)  # so a second backward pass raises an error
            indices = rows[picked] - chunk.start, targets[picked]
            logit_grad = logit_grad.index_put_(indices, grad[picked], True)
            logit_grad = logit_grad if slope is None else logit_grad.mul_(slope)
            hidden_grad[chunk] = ctx.head.back(logit_grad, hidden[chunk], weight_grad)
        return hidden_grad, weight_grad, *[None] * 7


def _chunks(count: int, size: int, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """(a slice of `hidden`, the indices in `rows` that point into it)"""
    for start in range(0, count, size):
        yield slice(start, start + size), (rows // size == start // size).nonzero()[:, 0]


def _log_softmax(logits: Tensor, temperature: float, masks: list[bytes | None]) -> Tensor:
    """In place."""
    if temperature != 1:
        logits /= temperature
    if any(masks):
        mask_logits(logits, masks)
    return torch.log_softmax(logits, dim=-1, out=logits)
