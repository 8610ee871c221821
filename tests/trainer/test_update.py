from dataclasses import replace

import numpy as np
import pytest
import torch

from grpo import Objective, group_advantages, grpo_objective
from grpo.core.presets import PRESETS
from grpo.model.paths import choose_path, plain_path
from grpo.model.plain import padded_logp, padded_logp_and_entropy
from grpo.records import Request, Sampling
from grpo.system.processes import World
from grpo.trainer.placement import Replicas
from grpo.trainer.update import Learner, UpdateStats
from tiny import FAMILIES, group, ragged_rollouts, tiny_policy

ROLLOUTS = ragged_rollouts()
REWARDS = [[1, 0, 0.5, 0.5], [2, 2, 2, 2], [0, 0, 1, 0], [0, 3, 1, 1]]
GROUPS = [group(rewards, ROLLOUTS[4 * i : 4 * i + 4]) for i, rewards in enumerate(REWARDS)]
ADVANTAGES = group_advantages(REWARDS).ravel()
LIMIT = 23
MASK = np.arange(23) < np.array([[len(rollout.answer_ids)] for rollout in ROLLOUTS])


def learner_for(
    family="llama", beta=0.04, budget=10_000, lr=1e-3, dtype=torch.float32, objective=None
):
    policy = tiny_policy(family, temperature=0.8, dtype=dtype)
    path, _ = choose_path(policy, longest=200)
    objective = objective or Objective(beta=beta)
    placement = Replicas(policy, objective.beta > 0, World())
    return Learner(placement, replace(path, token_budget=budget), objective, lr)


def learn(learner, groups, updates):
    return learner.learn(learner.plan(groups, LIMIT), updates)


def nudge(learner, seed):
    torch.manual_seed(seed)
    for parameter in learner.parameters:
        parameter.data += 0.02 * torch.randn_like(parameter)


def weights(learner):
    return torch.cat([parameter.detach().flatten() for parameter in learner.parameters])


def take_gradient(learner):
    gradient = torch.cat([parameter.grad.flatten() for parameter in learner.parameters])
    learner.optimizer.zero_grad()
    return gradient


def backward(learner, passes):
    stats = UpdateStats()
    for part in passes:
        learner.backward(part, stats)
    return stats, take_gradient(learner)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("beta", [0, 0.5])
def test_off_policy_loss_and_gradient_are_the_objectives_for_any_budget(family, beta):
    """Held to the formula as the paper writes it, over plain rows with nothing skipped."""
    learner = learner_for(family, beta)
    ref_logp = padded_logp(learner.policy, ROLLOUTS).detach()
    nudge(learner, 1)
    old_logp = padded_logp(learner.policy, ROLLOUTS).detach()
    plans = []
    for budget in (1, 180, 10_000):
        learner.path = replace(learner.path, token_budget=budget)
        plans.append(learner.plan(GROUPS, LIMIT).passes)
        backward(learner, plans[-1])
    assert len(plans[0]) >= len(plans[1]) > len(plans[2]) == 1
    nudge(learner, 2)

    logp, mask = padded_logp(learner.policy, ROLLOUTS), torch.tensor(MASK)
    ratio, gap, a = (logp - old_logp).exp(), ref_logp - logp, torch.tensor(ADVANTAGES)[:, None]
    surrogate = torch.minimum(ratio * a, ratio.clamp(0.8, 1.2) * a)
    terms = surrogate - beta * (gap.exp() - gap - 1)
    (-((terms * mask).sum(1) / mask.sum(1)).mean()).backward()
    expected = take_gradient(learner)
    objective = grpo_objective(logp.detach(), old_logp, ref_logp, ADVANTAGES, MASK, beta=beta)
    clipped = int((surrogate < ratio * a).sum())

    for passes in plans:
        stats, gradient = backward(learner, passes)
        assert stats.loss == pytest.approx(-objective, abs=2e-5)
        assert (gradient - expected).norm() < 1e-4 * expected.norm()
        assert stats.token_sums["clip_fraction"] == pytest.approx(clipped)
        assert clipped > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_case_13_ratio_is_1_and_kl_is_0_before_the_first_update(family):
    learner = learner_for(family)
    requests = [Request(rollout.prompt_ids, (0,)) for rollout in ROLLOUTS[::4]]
    groups = learner.path.sample(learner.policy, requests, Sampling(4, 8))
    passes = learner.plan(list(map(group, REWARDS, groups)), 8).passes
    first, _ = backward(learner, passes)
    assert first.sampler_gap < 1e-5 * first.scored_tokens
    stats, gradient = backward(learner, passes)  # a second forward pass, against the stored logp
    assert stats.token_sums["kl"] < 1e-8
    assert stats.token_sums["clip_fraction"] == 0
    assert stats.loss == pytest.approx(0, abs=1e-9)  # the mean advantage, so every ratio is 1
    assert gradient.norm() > 0.01


def count_passes(learner, groups, updates=1):
    calls, logp = [], learner.path.logp

    def counted(policy, rollouts):
        calls.append(("policy" if policy is learner.policy else "reference", len(rollouts)))
        return logp(policy, rollouts)

    learner.path = replace(learner.path, logp=counted)
    learn(learner, groups, updates)
    return calls


def test_no_pass_runs_whose_result_is_known():
    assert count_passes(learner_for(beta=0), GROUPS) == [("policy", np.count_nonzero(ADVANTAGES))]
    assert count_passes(learner_for(beta=0), GROUPS[1:2]) == []
    assert count_passes(learner_for(), GROUPS, 2) == [("reference", 16), *[("policy", 16)] * 2]


def test_skipping_a_tied_batch_leaves_the_optimiser_as_computing_it_would():
    skipping, computing = learner_for(beta=0), learner_for(beta=1e-30)
    for learner in (skipping, computing):
        learner.path = plain_path(learner.policy)
        for groups in (GROUPS[2:], GROUPS[1:2], GROUPS[2:]):
            learn(learner, groups, 1)
    torch.testing.assert_close(weights(skipping), weights(computing))


def test_several_updates_move_the_policy_and_never_the_reference():
    learner = learner_for(lr=1e-2)
    start = padded_logp(learner.policy, ROLLOUTS)
    stats = learn(learner, GROUPS, updates=3)
    assert len(stats.grad_norms) == 3
    assert stats.token_sums["clip_fraction"] > 0
    assert stats.token_sums["kl"] > 0
    assert torch.equal(padded_logp(learner.reference, ROLLOUTS), start)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    learner = learner_for()
    start = weights(learner)
    hook = learner.parameters[3].register_hook(lambda gradient: gradient * torch.inf)
    assert not np.isfinite(learn(learner, GROUPS, 1).grad_norms[0])
    assert torch.equal(weights(learner), start)
    hook.remove()
    learn(learner, GROUPS, 1)
    assert weights(learner).isfinite().all()
    assert not torch.equal(weights(learner), start)


def test_case_21_small_updates_survive_bfloat16():
    learner = learner_for(lr=1e-6, dtype=torch.bfloat16)
    start = weights(learner)
    assert learn(learner, GROUPS, 1).token_sums["kl"] < 1e-8
    assert (weights(learner) - start).abs().median() == pytest.approx(1e-6, rel=0.05)


OBJECTIVES = {
    **{name: Objective.preset(name) for name in PRESETS},
    "kl in reward": Objective.preset("rloo", beta=0.3),
    "dro": Objective(surrogate="dro", beta=0),
    "entropy": Objective(entropy_quantile=0.3, entropy_coef=0.2, beta=0),
    "corrected": Objective(correction="token_truncate", correction_min=0.1, mask_truncated=True),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_cases_6_and_19_any_objective_gets_the_whole_batchs_gradient_from_any_passes(name):
    """Held to the objective's own loss over plain rows, in one piece and with nothing skipped."""
    objective = OBJECTIVES[name]
    if objective.aggregation == "constant":
        objective = replace(objective, length_constant=40)
    learner = learner_for(objective=objective)
    ref_logp = padded_logp(learner.policy, ROLLOUTS).detach().double()
    nudge(learner, 1)
    with torch.no_grad():
        old_logp, old_entropy = padded_logp_and_entropy(learner.policy, ROLLOUTS)
    plans = []
    for budget in (1, 10_000):
        learner.path = replace(learner.path, token_budget=budget)
        plans.append(learner.plan(GROUPS, LIMIT).passes)
        backward(learner, plans[-1])
    nudge(learner, 2)

    lengths, kl = MASK.sum(axis=1).reshape(4, 4), (old_logp - ref_logp).sum(1).reshape(4, 4)
    advantages = objective.advantages(REWARDS, lengths=lengths, max_length=LIMIT, kl=kl.numpy())
    truncated = [rollout.truncated for rollout in ROLLOUTS]
    shares = objective.weights(MASK, truncated=truncated, entropy=old_entropy.numpy(), group_size=4)
    logp, entropy = padded_logp_and_entropy(learner.policy, ROLLOUTS)
    extras = {"truncated": truncated, "entropy": entropy, "sampler_logp": 0 * old_logp}
    inputs = logp.double(), old_logp, ref_logp, advantages.ravel(), MASK
    objective.loss(*inputs, weights=shares, **extras).backward()
    expected = take_gradient(learner)
    assert expected.norm() > 0
    for passes in plans:
        assert (backward(learner, passes)[1] - expected).norm() < 1e-3 * expected.norm()
