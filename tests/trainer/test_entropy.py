import pytest
import torch
from torch.testing import assert_close

from grpo.run.self_test import FAST_PATH, PLAIN_PATH
from tiny import BOS, EOS, at_temperature, episode, ragged_episodes, tiny_policy


def scores_and_gradient(logprobs, policy, used):
    scores = logprobs(at_temperature(0.6, ragged_episodes()), with_entropy=True)
    weights = torch.randn(2, *scores[0].shape, generator=torch.Generator().manual_seed(0))
    loss = sum((weights[index].to(policy.device) * scores[index]).sum() for index in used)
    gradients = torch.autograd.grad(loss, list(policy.model.parameters()))
    return scores, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("path", [FAST_PATH, PLAIN_PATH])
def test_entropy_is_that_of_the_tempered_distribution_and_0_on_padding(path):
    policy, episodes = tiny_policy(), at_temperature(0.7, ragged_episodes()[2:7])
    logp, entropy = path.logprobs(policy)(episodes, with_entropy=True)
    assert torch.equal(logp, path.logprobs(policy)(episodes).logp)
    for got, row in zip(entropy, episodes, strict=True):
        logits = policy.model(policy.tensor([row.turns[0].input_ids])).logits[0, -row.length :]
        alone = torch.distributions.Categorical(logits=logits / 0.7).entropy()
        assert_close(got[: len(alone)], alone, atol=1e-4, rtol=0)
        assert not got[len(alone) :].any()


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["logp", "entropy", "both"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 0.08)])
def test_fast_equals_plain_in_entropy_and_gradient(used, dtype, tolerance):
    policy, exact = tiny_policy(dtype=dtype), tiny_policy()
    logprobs = FAST_PATH.logprobs(policy)
    logprobs.chunk_rows = 7
    fast, fast_gradient = scores_and_gradient(logprobs, policy, used)
    plain, plain_gradient = scores_and_gradient(PLAIN_PATH.logprobs(exact), exact, used)
    assert (fast[1] - plain[1]).abs().mean() < tolerance
    assert (fast_gradient - plain_gradient).norm() < tolerance * plain_gradient.norm()


def test_a_token_that_the_model_rules_out_leaves_the_entropy_finite():
    policy = tiny_policy()
    policy.model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, policy.tensor([9]), -torch.inf)
    )
    _, entropy = PLAIN_PATH.logprobs(policy)([episode([BOS], [5, EOS])], with_entropy=True)
    (5 * entropy).sum().backward()
    assert entropy.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in policy.model.parameters())
