import pytest
import torch
from torch.testing import assert_close

from grpo.trainer.logprobs import KEPT_CHUNKS, TreeLogprobs
from tiny import (
    FAMILIES,
    FAST,
    VOCABULARY,
    at_temperature,
    padded_logp,
    ragged_episodes,
    tiny_policy,
    tree_logp,
)


def in_chunks(rows):
    def logp_of(policy, episodes):
        logprobs = TreeLogprobs(policy)
        logprobs.chunk_rows = rows
        return logprobs(episodes).logp

    return logp_of


def logp_and_gradient(logp_of, policy, temperature=1.0):
    logp = logp_of(policy, at_temperature(temperature, ragged_episodes()))
    weights = torch.randn(logp.shape, generator=torch.Generator().manual_seed(0)).to(logp)
    gradients = torch.autograd.grad(
        (weights * logp).sum(), list(policy.model.parameters()), materialize_grads=True
    )
    return logp, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("rows", [slice(None), slice(2, 7)])  # with and without a short prompt
def test_the_plain_path_equals_each_row_alone(family, rows):
    policy, episodes = tiny_policy(family), at_temperature(0.7, ragged_episodes()[rows])
    for got, episode in zip(padded_logp(policy, episodes), episodes, strict=True):
        (turn,) = episode.turns
        ids, start = turn.context_ids + turn.sampled_ids, len(turn.context_ids)
        logp = (policy.model(policy.tensor([ids])).logits[0] / 0.7).log_softmax(-1)
        alone = torch.stack([logp[t - 1, ids[t]] for t in range(start, len(ids))])
        assert_close(got[: len(alone)], alone, atol=1e-4, rtol=1e-4)
        assert not got[len(alone) :].any()


@pytest.mark.parametrize("family", FAST)
@pytest.mark.parametrize(("temperature", "chunk_rows"), [(1.0, 1000), (0.6, 7)])
def test_fast_equals_plain_in_logp_and_gradient(family, temperature, chunk_rows):
    policy = tiny_policy(family)
    fast_logp, fast_gradient = logp_and_gradient(in_chunks(chunk_rows), policy, temperature)
    plain_logp, plain_gradient = logp_and_gradient(padded_logp, policy, temperature)
    assert_close(fast_logp, plain_logp, atol=5e-5, rtol=0)
    assert (fast_gradient - plain_gradient).norm() < 2e-5 * plain_gradient.norm()


@pytest.mark.parametrize("family", FAST)
def test_bfloat16_stays_near_float32(family):
    logp, gradient = logp_and_gradient(tree_logp, tiny_policy(family, dtype=torch.bfloat16))
    exact_logp, exact_gradient = logp_and_gradient(padded_logp, tiny_policy(family))
    assert 0 < (logp - exact_logp).abs().mean() < 0.02
    assert (gradient - exact_gradient).norm() < 0.08 * exact_gradient.norm()
    assert gradient.dtype == torch.float32


def test_the_model_reads_each_prefix_once_and_keeps_a_bounded_share_of_logits():
    policy, episodes = tiny_policy(), ragged_episodes()
    read, kept = [], []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: read.append(inputs[0].numel())
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        in_chunks(2)(policy, episodes)
    sequences = [episode.turns[0].input_ids for episode in episodes]
    assert read == [len({ids[: n + 1] for ids in sequences for n in range(len(ids))})]
    logit_rows = [shape[0] for shape in kept if len(shape) == 2 and shape[1] == len(VOCABULARY)]
    assert logit_rows == [2] * KEPT_CHUNKS
