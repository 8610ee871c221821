"""The fast scorer: one pass over a prefix tree, with logits only where a token was sampled.

Every turn goes into the tree as a sequence. Where turns share a prefix, as the episodes of a group
and the turns of an episode do, it is computed once. Where history was rewritten, the tree forks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from grpo.models.head import Head
from grpo.models.layers import Forwards, checkpointed, replaced_forwards
from grpo.models.memory import LEAST_GROWTH, BatchSize, logit_bytes
from grpo.models.policy import Policy
from grpo.ops.attention import MASK_SHARE, TreeAttention, hidden_states, shared_prefix_attention
from grpo.ops.block import scoring_forwards
from grpo.ops.inputs import TreeInputs
from grpo.ops.recompute import recomputing
from grpo.ops.scorer import TokenScores, by_episode
from grpo.ops.tree import PrefixTree, build_tree, split_by_nodes
from grpo.records import Episode

CHUNK_SHARE = 1 / 32  # of the memory budget, for one chunk of logits
KEPT_CHUNKS = 4
WORKING_CHUNKS = 2
LEAST_CHUNK_ROWS = 16  # each chunk reads the whole output layer


@dataclass(frozen=True)
class FastScorer:
    token_budget: int  # nodes of the tree

    @classmethod
    def within_budget(cls, policy: Policy) -> Self:
        budget = policy.budget_bytes
        for_activations = max(budget - _other_bytes(policy), budget // 4)
        return cls(for_activations // policy.activation_bytes(recompute=True))

    def pass_bytes(self, policy: Policy, size: BatchSize) -> int:
        answers, shared = size.rows * size.new_tokens, size.shared_tokens
        nodes = shared + size.prompts * (size.prompt_tokens - shared) + answers
        nodes = min(nodes, max(self.token_budget, int(LEAST_GROWTH * size.width)))
        return nodes * policy.activation_bytes(recompute=True) + _other_bytes(policy, answers)

    def split(self, episodes: Sequence[Episode]) -> list[list[int]]:
        sequences = [[turn.input_ids for turn in episode.turns] for episode in episodes]
        return split_by_nodes(sequences, self.token_budget)

    @staticmethod
    def score(
        policy: Policy, episodes: Sequence[Episode], with_entropy: bool = False
    ) -> TokenScores:
        turns = [turn for episode in episodes for turn in episode.turns]
        tree = build_tree([turn.input_ids for turn in turns])
        hidden = _tree_hidden_states(policy, tree)

        # The node before a token predicts it. Where turns branch, one node predicts several.
        predictors = [
            path[-len(t.sampled_ids) :] for path, t in zip(tree.paths, turns, strict=True)
        ]
        nodes, rows = map(policy.tensor, np.unique(np.concatenate(predictors), return_inverse=True))
        head = Head.of(policy)
        logp, entropy = _ChunkedLogp.apply(  # type: ignore[no-untyped-call]
            hidden[nodes].to(policy.dtype),
            policy.model.get_output_embeddings().weight,
            head,
            rows,
            policy.tensor([token for turn in turns for token in turn.sampled_ids]),
            policy.temperature,
            with_entropy,
            chunk_rows(policy),
        )
        entropy = by_episode(entropy[rows], episodes) if with_entropy else None
        return TokenScores(by_episode(logp, episodes), entropy)


def chunk_rows(policy: Policy) -> int:
    """How many rows of logits are computed at a time."""
    row_bytes = logit_bytes(policy.text_config)
    return max(LEAST_CHUNK_ROWS, int(policy.budget_bytes * CHUNK_SHARE) // row_bytes)


def _other_bytes(policy: Policy, sampled_tokens: int | None = None) -> int:
    """What a pass holds beside its activations: its chunks of logits, and its masks."""
    rows = (KEPT_CHUNKS + WORKING_CHUNKS) * chunk_rows(policy)
    if sampled_tokens is not None:
        rows = min(rows, sampled_tokens + WORKING_CHUNKS * min(sampled_tokens, chunk_rows(policy)))
    return rows * logit_bytes(policy.text_config) + int(MASK_SHARE * policy.budget_bytes)


def _tree_hidden_states(policy: Policy, tree: PrefixTree) -> Tensor:
    """[N, H]"""
    tree_attention = partial(shared_prefix_attention, policy)
    inputs, saving_memory = TreeInputs(policy, tree), recomputing
    if policy.gradient_checkpointing:
        saving_memory = partial(checkpointed, policy.model, True, tree_attention)
    with tree_attention(), replaced_forwards(_forwards(policy)), saving_memory():
        return hidden_states(policy, inputs.keywords(), TreeAttention(policy, tree))


def _forwards(policy: Policy) -> Forwards:
    """A tied embedding adds its few rows to the output layer's gradient, and fills no other."""
    table: Any = policy.model.get_input_embeddings()
    head = policy.model.get_output_embeddings()
    is_plain = type(table) is torch.nn.Embedding and "forward" not in vars(table)
    if not (is_plain and table.weight is head.weight and policy.device.type == "cpu"):
        return scoring_forwards(policy)
    sparse = partial(embedding, padding_idx=table.padding_idx, sparse=True)
    return scoring_forwards(policy) | {table: lambda tokens: sparse(tokens, table.weight)}


class _ChunkedLogp(torch.autograd.Function):
    """log_softmax(head.logits(hidden) / temperature)[rows, targets], in bounded memory.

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
        with_entropy: bool,
        size: int,
    ) -> tuple[Tensor, Tensor]:
        ctx.head, ctx.temperature, ctx.size = head, temperature, size
        ctx.set_materialize_grads(False)  # an entropy that is only logged costs backward nothing
        logp = hidden.new_empty(len(rows), dtype=torch.float32)
        entropy = logp.new_zeros(len(hidden))
        kept: list[Tensor] = []
        for chunk, picked in _chunks(len(hidden), size, rows):
            table = _log_softmax(head.logits(hidden[chunk]), temperature)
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
                table = _log_softmax(table, ctx.temperature)
            # d logp[target] / d logits = one_hot(target) - softmax(logits)
            factor = -row_grad[chunk, None]
            if entropy_grad is not None:
                # d entropy / d logits = -softmax(logits) * (log_softmax(logits) + entropy)
                scale = -entropy_grad[chunk, None] / ctx.temperature
                factor = (table + entropy[chunk, None]).mul_(scale).add_(factor)
            logit_grad = table.exp_().mul_(factor)  # so a second backward pass raises an error
            places = rows[picked] - chunk.start, targets[picked]
            logit_grad = logit_grad.index_put_(places, grad[picked], True)
            logit_grad = logit_grad if slope is None else logit_grad.mul_(slope)
            hidden_grad[chunk] = ctx.head.back(logit_grad, hidden[chunk], weight_grad)
        return hidden_grad, weight_grad, None, None, None, None, None, None


def _chunks(count: int, size: int, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """(a slice of `hidden`, the places in `rows` that point into it)"""
    for start in range(0, count, size):
        yield slice(start, start + size), (rows // size == start // size).nonzero()[:, 0]


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """In place."""
    if temperature != 1:
        logits /= temperature
    return torch.log_softmax(logits, dim=-1, out=logits)
