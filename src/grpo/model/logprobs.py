"""The fast scorer: one pass over a prefix tree, and logits only where an answer needs them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.model.attention import TreeAttention, hidden_states, shared_prefix_attention
from grpo.model.packing import build_tree
from grpo.model.policy import Policy
from grpo.records import Rollout

CHUNK_LOGITS = 2**24  # 64 MiB
KEPT_CHUNKS = 4


def tree_logp(policy: Policy, rollouts: Sequence[Rollout]) -> Tensor:
    """[B, T] log-probabilities of the answers' tokens, padded with 0."""
    tree = build_tree([rollout.input_ids for rollout in rollouts])
    with shared_prefix_attention(policy):
        tokens, positions = policy.tensor(tree.tokens), policy.tensor(tree.depths)
        hidden = hidden_states(policy, tokens, positions, TreeAttention(policy, tree))

    # The node before a token predicts it. Where answers branch, one node predicts several.
    lengths = [len(rollout.answer_ids) for rollout in rollouts]
    predictors = np.concatenate([path[-n:] for path, n in zip(tree.paths, lengths, strict=True)])
    nodes, rows = np.unique(predictors, return_inverse=True)
    targets = [token for rollout in rollouts for token in rollout.answer_ids]
    logp: Tensor = _ChunkedLogp.apply(  # type: ignore[no-untyped-call]
        hidden[policy.tensor(nodes)].to(policy.dtype),
        policy.output_weight(),
        policy.tensor(rows),
        policy.tensor(targets),
        policy.temperature,
    )
    return pad_sequence(list(logp.split(lengths)), batch_first=True)


class _ChunkedLogp(torch.autograd.Function):
    """log_softmax(hidden @ weight.T / temperature)[rows, targets], in bounded memory.

    The first KEPT_CHUNKS chunks are kept for the backward pass, which computes the rest again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        ctx.temperature = temperature
        logp = hidden.new_empty(len(rows), dtype=torch.float32)
        kept: list[Tensor] = []
        for chunk, picked in _chunks(hidden, weight, rows):
            table = _log_softmax(hidden[chunk], weight, temperature)
            logp[picked] = table[rows[picked] - chunk.start, targets[picked]]
            if any(ctx.needs_input_grad) and len(kept) < KEPT_CHUNKS:
                kept.append(table)
        ctx.save_for_backward(hidden, weight, rows, targets, *kept)
        return logp

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, targets, *kept = ctx.saved_tensors
        grad = grad / ctx.temperature
        row_grad = grad.new_zeros(len(hidden)).index_add_(0, rows, grad)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        for chunk, picked in _chunks(hidden, weight, rows):
            table = kept.pop(0) if kept else _log_softmax(hidden[chunk], weight, ctx.temperature)
            # d logp[target] / d logits = one_hot(target) - softmax(logits)
            logit_grad = table.exp().mul_(-row_grad[chunk, None])
            places = rows[picked] - chunk.start, targets[picked]
            logit_grad = logit_grad.index_put_(places, grad[picked], True).to(weight.dtype)
            hidden_grad[chunk] = logit_grad @ weight
            if weight.dtype == torch.float32:
                weight_grad.addmm_(logit_grad.T, hidden[chunk])
            else:  # the product is bfloat16, but the sum over chunks must not be
                weight_grad += logit_grad.T @ hidden[chunk]
        return hidden_grad, weight_grad, None, None, None


def _chunks(hidden: Tensor, weight: Tensor, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """(a slice of `hidden`, the places in `rows` that point into it)"""
    size = max(1, CHUNK_LOGITS // len(weight))
    for start in range(0, len(hidden), size):
        yield slice(start, start + size), (rows // size == start // size).nonzero()[:, 0]


def _log_softmax(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float().div_(temperature)
    return torch.log_softmax(logits, dim=-1, out=logits)
