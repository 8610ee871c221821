from dataclasses import replace

import numpy as np
import pytest
import torch

from grpo import Objective, group_advantages, grpo_objective
from grpo.config.settings import VLLM_CORRECTION
from grpo.core.settings import PRESETS
from grpo.inference.engine import LocalEngine
from grpo.inference.runner import PagedRunner
from grpo.models.families import unused_by_text
from grpo.ops import backend_for
from grpo.ops.linear import Linears
from grpo.records import Episode, Turn
from grpo.run.self_test import choose_path
from grpo.trainer.learner import MAX_KL, Learner, TrustRegion
from grpo.trainer.logprobs import TokenScores, TreeLogprobs, sampler_gap
from grpo.trainer.method import WholeLoss
from grpo.trainer.optimizer import OptimizerSettings
from grpo.trainer.padded import PaddedLogprobs
from grpo.utils import aio
from grpo.utils.distributed import World
from tiny import (
    BOS,
    EOS,
    at_temperature,
    generate_all,
    group,
    padded_logp,
    ragged_episodes,
    requests,
    sample,
    tiny_policy,
    turn,
)

TEMPERATURE = 0.8
EPISODES = at_temperature(TEMPERATURE, ragged_episodes())
REWARDS = [[1, 0, 0.5, 0.5], [2, 2, 2, 2], [0, 0, 1, 0], [0, 3, 1, 1]]
GROUPS = [group(rewards, EPISODES[4 * i : 4 * i + 4]) for i, rewards in enumerate(REWARDS)]
ADVANTAGES = group_advantages(REWARDS).ravel()
LIMIT = 23
MASK = np.arange(23) < np.array([[len(episode.sampled_ids)] for episode in EPISODES])


def learner_for(
    family="llama", beta=0.04, lr=1e-3, dtype=torch.float32, objective=None, logprobs=None
):
    policy = tiny_policy(family, dtype=dtype)
    for weight in unused_by_text(policy.model):
        weight.requires_grad_(False)
    logprobs = logprobs or choose_path(policy, longest=200)[0].logprobs
    objective = objective or Objective(beta=beta)
    reference = policy.frozen_copy() if objective.beta else None
    learner = Learner(policy, reference, logprobs, OptimizerSettings(), World())
    with_budget(learner, 10_000)
    learner.objective, learner.lr = objective, lr  # for the helpers below
    return learner


def with_budget(learner, budget):
    learner._logprobs.token_budget = budget
    return learner._logprobs


def prepare(learner, groups, policy_version=0):
    batch = learner.prepare(groups, learner.objective, policy_version)
    rewards = [[episode.reward for episode in each.episodes] for each in groups]
    lengths = np.array([[episode.length for episode in each.episodes] for each in groups])
    kl = None if batch.kl is None else batch.kl.reshape(lengths.shape)
    advantages = learner.objective.advantages(rewards, lengths=lengths, max_length=LIMIT, kl=kl)
    return batch, advantages.ravel()


def learn(learner, groups, updates):
    prepared = prepare(learner, groups)
    return [
        replace(learner.forward_backward(*prepared), optim=learner.optim_step(learner.lr))
        for _ in range(updates)
    ]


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


def backward(learner, prepared, budget=10_000):
    with_budget(learner, budget)
    return learner.forward_backward(*prepared), take_gradient(learner)


def after_a_first_pass(learner, budgets):
    """By budget: the batch and its advantages, once old_logp is known."""
    found = {}
    for budget in budgets:
        with_budget(learner, budget)
        found[budget] = prepare(learner, GROUPS)
        backward(learner, found[budget], budget)
    return found


# The update knows nothing of families. test_logprobs.py holds each of them to the plain path.
SOME_FAMILIES = ["llama", "gpt2", "gemma2", "qwen3-moe", "qwen3-vl", "stablelm", "lfm2"]


@pytest.mark.parametrize("family", SOME_FAMILIES)
@pytest.mark.parametrize("beta", [0, 0.5])
def test_off_policy_loss_and_gradient_are_the_objectives_for_any_budget(family, beta):
    """Held to the formula as the paper writes it, over plain rows with nothing skipped."""
    learner = learner_for(family, beta)
    ref_logp = padded_logp(learner.policy, EPISODES).detach()
    nudge(learner, 1)
    old_logp = padded_logp(learner.policy, EPISODES).detach()
    batches = after_a_first_pass(learner, (1, 180, 10_000))
    cuts = [len(with_budget(learner, b).split(EPISODES)) for b in batches]
    assert cuts[0] >= cuts[1] > cuts[2] == 1
    nudge(learner, 2)

    logp, mask = padded_logp(learner.policy, EPISODES), torch.tensor(MASK)
    ratio, gap, a = (logp - old_logp).exp(), ref_logp - logp, torch.tensor(ADVANTAGES)[:, None]
    surrogate = torch.minimum(ratio * a, ratio.clamp(0.8, 1.2) * a)
    terms = surrogate - beta * (gap.exp() - gap - 1)
    (-((terms * mask).sum(1) / mask.sum(1)).mean()).backward()
    expected = take_gradient(learner)
    objective = grpo_objective(logp.detach(), old_logp, ref_logp, ADVANTAGES, MASK, beta=beta)
    clipped = int((surrogate < ratio * a).sum())

    for budget, prepared in batches.items():
        stats, gradient = backward(learner, prepared, budget)
        assert stats.loss == pytest.approx(-objective, abs=2e-5)
        assert (gradient - expected).norm() < 1e-4 * expected.norm()
        assert stats.token_sums["clip_fraction"] == pytest.approx(clipped)
        assert clipped > 0


@pytest.mark.parametrize("family", SOME_FAMILIES)
def test_ratio_is_1_and_kl_is_0_before_the_first_update(family):
    learner = learner_for(family)
    runner = choose_path(learner.policy, longest=200)[0].runner(learner.policy)
    contexts = [episode.turns[0].context_ids for episode in EPISODES[::4]]
    sampled = sample(runner, contexts, 4, 8, temperature=TEMPERATURE)
    prepared = prepare(learner, [group(r, sampled[4 * i :][:4]) for i, r in enumerate(REWARDS)])
    first, _ = backward(learner, prepared)
    assert first.sampler_gap < 1e-5 * first.scored_tokens
    stats, gradient = backward(learner, prepared)  # a second forward pass, against the stored logp
    assert stats.token_sums["kl"] < 1e-8
    assert stats.token_sums["clip_fraction"] == 0
    assert stats.loss == pytest.approx(0, abs=1e-9)  # the mean advantage, so every ratio is 1
    assert gradient.norm() > 0.01


def count_passes(beta, groups, updates=1):
    calls = []

    class Counted(TreeLogprobs):
        def __call__(self, episodes, with_entropy):
            calls.append(("policy" if self._policy.trainable() else "reference", len(episodes)))
            return super().__call__(episodes, with_entropy)

    learn(learner_for(beta=beta, logprobs=Counted), groups, updates)
    return calls


def test_no_pass_runs_whose_result_is_known():
    assert count_passes(0, GROUPS) == [("policy", np.count_nonzero(ADVANTAGES))]
    assert count_passes(0, GROUPS[1:2]) == []
    assert count_passes(0.04, GROUPS, 2) == [("reference", 16), *[("policy", 16)] * 2]


def test_skipping_a_zero_variance_batch_leaves_the_optimiser_as_computing_it_would():
    skipping, computing = (learner_for(beta=b, logprobs=PaddedLogprobs) for b in (0, 1e-30))
    for learner in (skipping, computing):
        for groups in (GROUPS[2:], GROUPS[1:2], GROUPS[2:]):
            learn(learner, groups, 1)
    torch.testing.assert_close(weights(skipping), weights(computing))


def test_several_updates_move_the_policy_and_never_the_reference():
    learner = learner_for(lr=1e-2)
    start = padded_logp(learner.policy, EPISODES)
    first, _, stats = learn(learner, GROUPS, updates=3)
    assert first.token_sums["clip_fraction"] == 0
    assert stats.token_sums["clip_fraction"] > 0
    assert stats.token_sums["kl"] > 0
    assert torch.equal(padded_logp(learner.reference, EPISODES), start)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    learner = learner_for()
    start = weights(learner)
    hook = learner.parameters[3].register_hook(lambda gradient: gradient * torch.inf)
    assert not np.isfinite(learn(learner, GROUPS, 1)[0].optim.grad_norm)
    assert torch.equal(weights(learner), start)
    hook.remove()
    learn(learner, GROUPS, 1)
    assert weights(learner).isfinite().all()
    assert not torch.equal(weights(learner), start)


def test_small_updates_survive_bfloat16():
    learner = learner_for(lr=1e-6, dtype=torch.bfloat16)
    start = weights(learner)
    assert learn(learner, GROUPS, 1)[0].token_sums["kl"] < 1e-8
    assert (weights(learner) - start).abs().median() == pytest.approx(1e-6, rel=0.05)


OBJECTIVES = {
    **{name: Objective.preset(name) for name in PRESETS},
    "kl in reward": Objective.preset("rloo", beta=0.3),
    "dro": Objective(surrogate="dro", beta=0),
    "entropy": Objective(entropy_quantile=0.3, entropy_coef=0.2, beta=0),
    "corrected": Objective(correction="token_truncate", correction_min=0.1, mask_truncated=True),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_any_objective_gets_the_whole_batchs_gradient_from_any_passes(name):
    """Held to the objective's own loss over plain rows, in one piece and with nothing skipped."""
    objective = OBJECTIVES[name]
    if objective.aggregation == "constant":
        objective = replace(objective, length_constant=40)
    learner = learner_for(objective=objective)
    ref_logp = padded_logp(learner.policy, EPISODES).detach().double()
    nudge(learner, 1)
    with torch.no_grad():
        old_logp, old_entropy = PaddedLogprobs(learner.policy)(EPISODES, with_entropy=True)
    batches = after_a_first_pass(learner, (1, 10_000))
    nudge(learner, 2)

    lengths, kl = MASK.sum(axis=1).reshape(4, 4), (old_logp - ref_logp).sum(1).reshape(4, 4)
    advantages = objective.advantages(REWARDS, lengths=lengths, max_length=LIMIT, kl=kl.numpy())
    truncated = [episode.truncated for episode in EPISODES]
    shares = objective.weights(MASK, truncated=truncated, entropy=old_entropy.numpy(), group_size=4)
    logp, entropy = PaddedLogprobs(learner.policy)(EPISODES, with_entropy=True)
    extras = {"truncated": truncated, "entropy": entropy, "sampler_logp": 0 * old_logp}
    inputs = logp.double(), old_logp, ref_logp, advantages.ravel(), MASK
    objective.loss(*inputs, weights=shares, **extras).backward()
    expected = take_gradient(learner)
    assert expected.norm() > 0
    for budget, prepared in batches.items():
        assert (backward(learner, prepared, budget)[1] - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("aggregation", ["sequence_mean", "prompt_mean"])
def test_groups_of_uneven_size_give_the_mean_of_their_own_gradients(aggregation):
    learner = learner_for(objective=Objective(aggregation=aggregation, beta=0.3))
    nudge(learner, 1)
    parts, expected = [slice(1), slice(1, 6), slice(6, 9)], 0
    groups = [group([0] * len(EPISODES[part]), EPISODES[part]) for part in parts]
    advantages = np.linspace(-1, 2, 9)
    for each, part in zip(groups, parts, strict=True):
        share = 1 / 3 if aggregation == "prompt_mean" else len(each.episodes) / 9
        alone = learner.prepare([each], learner.objective), advantages[part]
        expected += share * backward(learner, alone)[1]
    gradient = backward(learner, (learner.prepare(groups, learner.objective), advantages))[1]
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize("advantage", [0.0, 1.0])
def test_a_mini_batch_of_short_answers_has_its_update_bounded(own_loss, advantage):
    learner, episodes = learner_for(beta=0), sorted(EPISODES, key=lambda episode: episode.length)
    groups = [group([0, 1], episodes[:2]), group([0, 1], episodes[-2:])]
    loss_fn = WholeLoss("own", learner.objective.loss, seed=0) if own_loss else None
    batch = learner.prepare(groups, learner.objective, mini_batches=2, loss_fn=loss_fn)
    (short, _), (long, _) = batch.mini_batches()
    for part, own in ((long, 1.0), (short, advantage)):
        learner.forward_backward(part, np.array([-own, own]))
        assert 0 < learner.optim_step(1.0, TrustRegion()).update_kl <= MAX_KL


def three_turns(first_reply):
    """The second turn extends the first. Before the third, the agent rewrote its history."""
    first = turn([BOS, *range(3, 20)], first_reply)
    second = turn([*first.context_ids, *first.sampled_ids, 20, 21], [9, 10, EOS])  # a tool's output
    third = turn([*first.context_ids, 22, *second.sampled_ids, 23], [11, 12, 13, 14, EOS])
    return Episode((first, second, third))


SEVERAL_TURNS = at_temperature(
    TEMPERATURE, [three_turns([5, 6, 7, EOS]), three_turns([5, 8, EOS]), EPISODES[12]]
)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("logprobs", [TreeLogprobs, PaddedLogprobs])
@pytest.mark.parametrize("budget", [1, 10_000])
def test_an_episode_of_three_turns_counts_once_and_each_turn_sees_its_own_context(
    family, logprobs, budget
):
    """Held to the paper's loss, with each turn alone through the model's own forward."""
    learner, rewards = learner_for(family, beta=0.5, logprobs=logprobs), [1, 0, 0.25]
    with_budget(learner, budget)
    nudge(learner, 1)

    def logp_of(policy, episode):
        parts = []
        for each in episode.turns:
            logits = policy.model(policy.tensor([each.context_ids + each.sampled_ids])).logits[0]
            table = (logits[len(each.context_ids) - 1 : -1] / TEMPERATURE).log_softmax(-1)
            parts.append(table[range(len(table)), each.sampled_ids])
        return torch.cat(parts)

    for episode, advantage in zip(SEVERAL_TURNS, group_advantages([rewards])[0], strict=True):
        logp = logp_of(learner.policy, episode)
        gap = logp_of(learner.reference, episode) - logp
        terms = (logp - logp.detach()).exp() * advantage - 0.5 * (gap.exp() - gap - 1)
        (-terms.mean() / 3).backward()
    expected = take_gradient(learner)

    stats, gradient = backward(learner, prepare(learner, [group(rewards, SEVERAL_TURNS)]), budget)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
    assert stats.trained_tokens == 12 + 11 + 4  # sampled tokens alone, and no tool output


def test_the_tree_computes_what_turns_share_once_and_forks_at_rewritten_history():
    policy, read = tiny_policy(), []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: read.append(inputs[0].numel())
    )
    TreeLogprobs(policy)(SEVERAL_TURNS[:1])
    assert read == [18 + (4 + 2 + 2) + (1 + 3 + 1 + 4)]  # the prompt, and the two branches


def test_old_logp_is_the_learners_own_and_stale_tokens_have_a_gap_of_their_own():
    learner = learner_for(beta=0)
    engine = LocalEngine(learner.policy, PagedRunner(learner.policy))
    old = generate_all(engine, requests([(BOS, 4)], 2, 5, temperature=TEMPERATURE))
    nudge(learner, 1)
    aio.run(engine.update_weights(learner.policy.trainable().items(), 2))
    new = generate_all(engine, requests([(BOS, 5)], 2, 5, temperature=TEMPERATURE))
    mixed = [Episode(turns) for turns in zip(old, new, strict=True)]
    batch, advantages = prepare(learner, [group([0, 1], mixed)], policy_version=2)
    stats = learner.forward_backward(batch, advantages)

    stale, fresh = (sum(len(turn.sampled_ids) for turn in turns) for turns in (old, new))
    assert (batch.old_logp - padded_logp(learner.policy, mixed).detach()).abs().max() < 1e-4
    assert (batch.old_logp - batch.sampler_logp).abs().max() > 0.01
    assert stats.ratio_min == stats.ratio_max == 1
    gap = sampler_gap(padded_logp(learner.policy, mixed), mixed).sum().item()
    assert (stats.compared_tokens, stats.stale_tokens) == (fresh, stale)
    assert 0 < stats.sampler_gap < 1e-4
    assert stats.stale_gap == pytest.approx(gap, abs=1e-3)
    assert batch.staleness == pytest.approx(2 * stale / (stale + fresh))


class ThreeTokens:
    """A policy that is one softmax, whatever the context. Its logits are a weight's first three."""

    def __init__(self, policy):
        self.logits = policy.model.model.norm.weight

    def split(self, episodes):
        return [list(range(len(episodes)))]

    def __call__(self, episodes, with_entropy=False):
        tokens = torch.tensor([episode.sampled_ids for episode in episodes])
        return TokenScores(self.logits[:3].log_softmax(0)[tokens], None)

    def become(self, *probabilities):
        self.logits.data[:3] = torch.tensor(probabilities).log()


@pytest.mark.parametrize("as_users_loss", [False, True])
def test_the_gradient_of_stale_tokens_is_the_one_worked_by_hand(as_users_loss):
    """Tokens 0, 1 and 2, with advantages 1, -1 and 1, each an answer.

    behaviour (0.4, 0.5, 0.1), proximal (0.5, 0.2, 0.3): weights 1.25, 0.4 and 3, truncated to 2.
    The loss's slope in a token's logp is -weight * ratio * A / 3, or 0 where it is clipped. In the
    logits that gives slope - p * sum(slopes).
    """
    objective = Objective(beta=0, **VLLM_CORRECTION)
    learner = learner_for(objective=objective, logprobs=ThreeTokens)
    policy, behaviour = learner._logprobs, np.log([0.4, 0.5, 0.1])
    drawn = [Episode((Turn((BOS,), (n,), (behaviour[n],), "length", (3,)),)) for n in range(3)]
    plain = WholeLoss("--loss-fn", Objective(beta=0).loss, 0) if as_users_loss else None
    policy.become(0.5, 0.2, 0.3)
    batch = learner.prepare([group([0, 0, 0], drawn)], objective, 5, loss_fn=plain)

    def gradient():
        learner.optimizer.zero_grad()
        stats = learner.forward_backward(batch, np.array([1.0, -1.0, 1.0]))
        assert stats.stale_tokens == 3
        return (3 * policy.logits.grad[:3]).tolist()

    # Every ratio is 1. Slopes (-1.25, 0.4, -2), with the sum -2.85.
    assert gradient() == pytest.approx([0.175, 0.97, -1.145], abs=1e-6)
    # Ratios 1.3 (clipped), 0.85 and 0.6. Slopes (0, 0.34, -1.2), with the sum -0.86.
    policy.become(0.65, 0.17, 0.18)
    assert gradient() == pytest.approx([0.559, 0.4862, -1.0452], abs=1e-6)
    assert batch.staleness == 2


def test_weights_are_cast_once_for_an_update_and_never_outlive_it():
    learner = learner_for(dtype=torch.bfloat16, lr=0.05)
    policy, layers = learner.policy, (learner.policy.model.model.layers[0].mlp.down_proj,)
    cast = Linears(policy, backend_for(policy.device, policy.dtype), True)._cast
    kept = cast(layers)
    learner.forward_backward(*prepare(learner, GROUPS))
    assert cast(layers) is kept
    learn(learner, GROUPS, 1)
    fresh = replace(policy)  # which keeps no copies
    assert torch.equal(*(TreeLogprobs(each)(EPISODES).logp for each in (policy, fresh)))
    assert not torch.equal(cast(layers), kept)
