"""The loss across all axes: against plain loops, against autograd, and in pieces."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import grpo
from core.loops import plain_loss
from core.samples import EVERY_CHOICE, batches, objectives, random_batch
from grpo import Objective
from grpo.core import rules
from grpo.core.loss import SURROGATES
from grpo.core.rules import AGGREGATIONS
from grpo.core.settings import PRESETS
from libraries import ARGUMENTS, array, loss_and_grad, losses_and_grads


def assert_same(found, expected, label=""):
    for a, b in zip(found, expected, strict=True):
        assert np.isfinite(a).all(), label
        assert_allclose(a, b, rtol=1e-9, atol=1e-12, err_msg=str(label))


def in_pieces(objective, batch, extras, sizes):
    """The sum of the pieces, each also cut to the width of its own longest row."""
    whole = {name: extras[name] for name in ("truncated", "entropy", "group_size")}
    weights = objective.weights(batch["mask"], **whole)
    loss, grad = 0, np.zeros_like(batch["logp"])
    for rows in np.split(np.arange(len(grad)), np.cumsum(sizes)[:-1]):
        width = max(np.flatnonzero(batch["mask"][rows].any(axis=0)), default=0) + 1

        def cut(values, rows=rows, width=width):
            return values[rows] if values.ndim == 1 else values[rows, :width]

        part, grad[rows, :width] = objective.loss_and_grad(
            *(cut(batch[name]) for name in ARGUMENTS),
            weights=cut(weights),
            entropy=cut(extras["entropy"]),
            sampler_logp=cut(extras["sampler_logp"]),
        )
        loss += part
    return loss, grad


def test_the_listed_objectives_use_every_choice():
    for name in rules.CHOICES.keys() - {"advantage"}:
        assert {getattr(o, name) for o in EVERY_CHOICE} == set(rules.CHOICES[name]), name
    pairs = {(name, level) for name, entry in SURROGATES.items() for level in entry.levels}
    assert {(o.surrogate, o.level) for o in EVERY_CHOICE} == pairs


@settings(max_examples=400)
@given(objectives(), batches())
def test_the_loss_is_the_plain_formula(objective, sample):
    batch, extras = sample
    expected = plain_loss(objective, **batch, **extras)
    assert objective.loss(**batch, **extras) == pytest.approx(expected, rel=1e-9, abs=1e-12)


@settings(max_examples=300)
@given(objectives(), batches(spreads=(0, 0.003, 0.3, 1.5, 30), per_token=True))
def test_the_analytic_gradient_is_torchs(objective, sample):
    batch, extras = sample
    loss, grad = loss_and_grad("numpy", objective, batch, **extras)
    their_loss, their_grad = loss_and_grad("torch", objective, batch, **extras)
    assert np.isfinite(grad).all()
    assert loss == pytest.approx(their_loss, rel=1e-9, abs=1e-12)
    assert_allclose(grad, their_grad, rtol=1e-9, atol=1e-12 * max(1, abs(grad).max()))


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_every_choice_gives_the_plain_loss_and_the_analytic_gradient(library):
    batch, extras = random_batch(3)
    found = losses_and_grads(library, EVERY_CHOICE, batch, **extras)
    for objective, both in zip(EVERY_CHOICE, found, strict=True):
        grad = objective.loss_and_grad(**batch, **extras)[1]
        assert grad.any()
        assert_same(both, (plain_loss(objective, **batch, **extras), grad), objective)


@settings(max_examples=100)
@given(objectives(), batches())
def test_the_gradient_is_the_slope_of_the_plain_formula(objective, sample):
    """Autograd shares each stop-gradient with the loss. The plain loops place their own."""
    batch, extras = sample
    step = 1e-7 * np.random.default_rng(0).normal(size=batch["logp"].shape)
    up, down = (
        plain_loss(objective, **batch | {"logp": batch["logp"] + s}, **extras, frozen=batch["logp"])
        for s in (step, -step)
    )
    grad = objective.loss_and_grad(**batch, **extras)[1]
    slack = 1e-13 * max(1, abs(up), abs(grad).max())
    assert (grad * step).sum() == pytest.approx((up - down) / 2, rel=1e-4, abs=slack)


@settings(max_examples=150)
@given(objectives(), batches(per_token=True), st.data())
def test_pieces_add_up_to_the_whole(objective, sample, data):
    batch, extras = sample
    rows = len(batch["mask"])
    ends = sorted(data.draw(st.sets(st.integers(1, rows))) | {rows})
    pieces = in_pieces(objective, batch, extras, np.diff([0, *ends]))
    assert_same(pieces, objective.loss_and_grad(**batch, **extras))


@pytest.mark.parametrize("sizes", [[4], [2, 2], [1, 3], [1, 1, 1, 1]])
def test_the_gradient_does_not_depend_on_the_micro_batches(sizes):
    batch, extras = random_batch(0, lengths=[2, 2, 30, 30])
    for objective in [*EVERY_CHOICE, *map(Objective.preset, PRESETS)]:
        whole = objective.loss_and_grad(**batch, **extras)
        assert_same(in_pieces(objective, batch, extras, sizes), whole, objective)


@given(objectives(), batches(), st.sampled_from([np.nan, np.inf, -np.inf, 1e308]))
def test_padding_changes_nothing(objective, sample, padding):
    batch, extras = sample

    def padded(arrays):
        return arrays | {
            name: np.where(batch["mask"], values, padding)
            for name, values in arrays.items()
            if name.endswith(("logp", "entropy"))
        }

    for library in ("numpy", "torch"):
        loss, grad = loss_and_grad(library, objective, padded(batch), **padded(extras))
        clean_loss, clean_grad = loss_and_grad(library, objective, batch, **extras)
        assert loss == clean_loss
        assert_array_equal(grad, clean_grad)
        assert not grad[~batch["mask"]].any()


@given(objectives(), batches(spreads=(100,)))
def test_huge_gaps_stay_finite_in_float32(objective, sample):
    batch, extras = sample
    for library in ("numpy", "torch"):
        loss, grad = loss_and_grad(library, objective, batch, "float32", **extras)
        assert np.isfinite([loss, *grad.ravel()]).all()


@given(st.integers(0, 999), st.sampled_from([0, 0.2, 1, 3]), st.sampled_from([0, 0.04, 2]))
def test_the_defaults_are_the_three_functions(seed, clip_eps, beta):
    batch, _ = random_batch(seed, lengths=[1, 4, 9, 2])
    assert Objective().loss(**batch) == pytest.approx(-grpo.grpo_objective(**batch), abs=1e-13)
    objective = Objective(clip_low=clip_eps, clip_high=clip_eps, beta=beta)
    expected = -grpo.grpo_objective(**batch, clip_eps=clip_eps, beta=beta)
    assert objective.loss(**batch) == pytest.approx(expected, abs=1e-13)

    rewards = batch["logp"].round()
    assert_allclose(Objective().advantages(rewards), grpo.group_advantages(rewards), atol=1e-13)
    kl = grpo.kl_k3(batch["logp"], batch["ref_logp"])[batch["mask"]].mean()
    assert Objective().diagnostics(**batch)["kl"] == pytest.approx(kl)


def test_only_logp_and_entropy_have_gradients():
    batch, extras = random_batch(1)
    for objective in EVERY_CHOICE:
        objective = replace(objective, entropy_coef=0.5)
        values = batch | {name: extras[name] for name in ("entropy", "sampler_logp")}
        tensors = {name: array("torch", value).requires_grad_() for name, value in values.items()}
        objective.loss(**extras | tensors).backward()
        assert {name for name, x in tensors.items() if x.grad is not None} == {"logp", "entropy"}
        assert tensors["entropy"].grad.max() <= 0 > tensors["entropy"].grad.min()


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_weights_by_hand(aggregation):
    mask = np.arange(4) < np.array([[1], [3], [0], [2]])
    divisors = {
        "sequence_mean": [4, 12, math.inf, 8],
        "token_mean": [6] * 4,
        "constant": [16] * 4,
        "sequence_sum": [4] * 4,
        "token_sum": [1] * 4,
        "prompt_mean": [8, 8, 4, 4],
    }[aggregation]
    weights = Objective(aggregation=aggregation).weights(mask, group_size=2)
    assert_allclose(weights, np.dstack([mask / np.c_[divisors]] * 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("share", "kept"), [(0, 1), (0.2, 3), (0.25, 3), (0.3, 4), (0.7, 8)])
def test_a_quantile_that_falls_on_a_token_keeps_it(dtype, share, kept):
    entropy = torch.arange(11, dtype=dtype)[None]
    weights = Objective(entropy_quantile=share).weights(torch.ones_like(entropy), entropy=entropy)
    assert (weights[0, :, 0] > 0).tolist() == [False] * (11 - kept) + [True] * kept
