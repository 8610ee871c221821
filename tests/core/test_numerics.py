"""Inputs on which a direct implementation loses digits, or gives NaN."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from grpo import Objective
from grpo.core.advantages import ADVANTAGES
from grpo.core.loss import k3
from libraries import LIBRARIES, array, call, loss_and_grad, losses_and_grads

pytestmark = pytest.mark.parametrize("library", LIBRARIES)

TRL, VERL = Objective.from_trl(), Objective.from_verl(adv_estimator="grpo")
CLIPS = [Objective(beta=0), TRL, VERL]
KL = Objective(beta=1)
CAPPED = math.exp(20)


def token(logp=-1, old_logp=None, ref_logp=None, advantage=0, mask=1):
    old_logp, ref_logp = (logp if x is None else x for x in (old_logp, ref_logp))
    rows = {"logp": logp, "old_logp": old_logp, "ref_logp": ref_logp, "mask": mask}
    return {name: [np.atleast_1d(x)] for name, x in rows.items()} | {"advantages": [advantage]}


def assert_gives(library, objectives, batch, loss, grad, dtype="float32", rtol=1e-6, **extras):
    for found in losses_and_grads(library, objectives, batch, dtype, **extras):
        assert_allclose(found[0], loss, rtol=rtol)
        assert_allclose(found[1].ravel(), grad, rtol=rtol)


def advantages(library, objectives, rewards, dtype="float32"):
    lengths = np.arange(np.size(rewards)).reshape(np.shape(rewards)) + 1

    def each(rewards):
        return [objective.advantages(rewards, lengths=lengths) for objective in objectives]

    return np.array([np.asarray(x) for x in call(library, each, array(library, rewards, dtype))])


def every_advantage(library, rewards, dtype="float32"):
    objectives = [TRL, VERL, *(Objective(advantage=name) for name in ADVANTAGES)]
    found = advantages(library, objectives, rewards, dtype)
    return dict(zip(["trl", "verl", *ADVANTAGES], found, strict=True))


@pytest.mark.parametrize(
    "rewards",
    [[[0.35] * 7, [0.7] * 7], [[0.7]], [[0.35] * 8]],
    ids=["groups_of_seven", "group_of_one", "group_of_eight"],
)
def test_a_zero_variance_group_gives_exactly_zero(library, rewards):
    for name, found in every_advantage(library, rewards).items():
        assert_array_equal(found, 0, err_msg=name)


def test_a_missing_reward_gets_zero_and_enters_no_statistic(library):
    for found in advantages(library, [TRL, VERL], [[1, np.nan, 0, 0]]):
        assert_allclose(found, [[1.1545, 0, -0.5772, -0.5772]], atol=3e-4)


def test_rounding_noise_is_no_advantage(library):
    for name, found in every_advantage(library, [[0.1 + 0.2, 0.3]], "float64").items():
        assert abs(found).max() < 1e-4, name


def test_a_real_difference_is_of_order_one(library):
    for name, found in every_advantage(library, [[0.35] * 7 + [0]]).items():
        is_shared_lead = name.startswith("pass_at_k")
        assert not found.any() if is_shared_lead else -3 < found[0, -1] < -0.25, name


@pytest.mark.parametrize(
    "padding",
    [(0, -1e4, 0), (-np.inf,) * 3, (np.nan,) * 3],
    ids=["overflowing_ratio", "minus_infinity", "nan"],
)
def test_extreme_padding_is_ignored(library, padding):
    batch = token(*([-1, x] for x in padding), advantage=1, mask=[1, 0])
    assert {o.aggregation for o in CLIPS} == {"token_mean", "sequence_mean"}
    assert_gives(library, [*CLIPS, KL], batch, -1, [-1, 0])


def test_a_fully_masked_batch_gives_zero(library):
    assert_gives(library, [*CLIPS, KL], token(-1, -2, -3, advantage=1, mask=0), 0, [0])


@pytest.mark.parametrize(
    ("objectives", "delta", "advantage", "loss"),
    [
        pytest.param(CLIPS, 100, 1, -1.2, id="huge_ratio_positive_advantage"),
        pytest.param([Objective.from_trl(delta=3), VERL], 100, -1, 3, id="dual_clip"),
        pytest.param(CLIPS, 100, 0, 0, id="huge_ratio_zero_advantage"),
        pytest.param(CLIPS, -100, -1, 0.8, id="tiny_ratio_negative_advantage"),
    ],
)
def test_a_clipped_ratio_of_any_size(library, objectives, delta, advantage, loss):
    assert_gives(library, objectives, token(-101, -101 - delta, advantage=advantage), loss, [0])


def test_an_unclipped_ratio_is_capped_and_still_pulls_back(library):
    objectives = [TRL, Objective.preset("gspo"), Objective.preset("gmpo")]
    assert_gives(library, objectives, token(-1, -101, advantage=-1), CAPPED, [CAPPED], rtol=1e-5)


@pytest.mark.parametrize(
    ("logp", "ref_logp", "dtype", "loss", "grad"),
    [
        pytest.param(-101, -1, "float32", CAPPED - 21, 1 - CAPPED, id="far_below_reference"),
        pytest.param(-1, -101, "float32", 99, 1, id="far_above_reference"),
        pytest.param(-1e-5, 0, "float32", 5e-11, -1e-5, id="tiny_gap_float32"),
        pytest.param(-1e-9, 0, "float64", 5e-19, -1e-9, id="tiny_gap_float64"),
    ],
)
def test_the_kl_at_any_gap(library, logp, ref_logp, dtype, loss, grad):
    assert_gives(library, [KL], token(logp, ref_logp=ref_logp), loss, [grad], dtype, rtol=1e-4)


def test_k3_keeps_12_digits_on_both_sides_of_its_series(library):
    gaps = np.outer([-1, 1], np.geomspace(1e-9, 1, 200)).ravel()
    exact = [math.fsum(d**n / math.factorial(n) for n in range(2, 25)) for d in gaps]
    assert_allclose(call(library, k3, array(library, gaps)), exact, rtol=1e-12)


def test_the_weighted_kl_keeps_its_gradient_at_a_large_gap(library):
    objective = Objective(kl="k3_weighted", beta=1)
    assert_gives(library, [objective], token(-101, ref_logp=-1), CAPPED - 21, [-20], rtol=1e-5)


def test_an_overflowing_kl_is_capped_and_adds_nothing_if_masked(library):
    batch = token([-1, -100], ref_logp=[-1, -1], mask=[1, 1])
    slope = 0.04 / 2 * CAPPED
    assert_gives(library, [Objective()], batch, slope, [0, -slope], rtol=1e-5)
    assert_gives(library, [Objective()], batch | {"mask": [[1, 0]]}, 0, [0, 0])


def test_bfloat16_does_not_hide_a_narrow_clip(library):
    objectives = [
        Objective.preset("gspo"),
        Objective.from_verl(loss_mode="gspo", clip_ratio_low=3e-4, clip_ratio_high=4e-4),
    ]
    batch = token(-0.25, -0.251953125, advantage=1)
    assert_gives(library, objectives, batch, -1.0004, [0], "bfloat16")


def test_bfloat16_does_not_hide_the_kl(library):
    loss, grad = loss_and_grad(library, KL, token(-1, ref_logp=-0.96875), "bfloat16")
    assert loss == pytest.approx(math.expm1(1 / 32) - 1 / 32, rel=1e-4)
    assert grad.item() == pytest.approx(-math.expm1(1 / 32), rel=2**-8)  # autograd's is bfloat16


@pytest.mark.parametrize(
    ("objective", "divisors"),
    [
        pytest.param(TRL, [16] * 4, id="token_mean"),
        pytest.param(Objective(), [4, 4, 28, 28], id="sequence_mean"),
        pytest.param(Objective.from_trl(loss_type="bnpo"), [16] * 4, id="trl_bnpo"),
        pytest.param(Objective.from_verl(loss_mode="geo_mean"), [4, 4, 28, 28], id="verl_geo_mean"),
    ],
)
def test_micro_batches_share_the_whole_batchs_divisor(library, objective, divisors):
    mask, signs = np.arange(7) < np.c_[[1, 1, 7, 7]], np.array([1, -1, 1, -1])
    logps = dict.fromkeys(["logp", "old_logp", "ref_logp"], -np.ones((2, 7)))
    weights = call(library, objective.weights, array(library, mask, "float32"))
    for rows in (slice(0, 2), slice(2, 4)):
        piece = logps | {"advantages": signs[rows], "mask": mask[rows]}
        grad = loss_and_grad(
            library, objective, piece, "float32", weights=np.asarray(weights)[rows]
        )
        assert_allclose(grad[1], (mask * np.c_[-signs / divisors])[rows], rtol=1e-6)


def test_truncated_answers_leave_the_divisor(library):
    mask = np.arange(8) < np.c_[[3, 5, 8]]
    batch = dict.fromkeys(["logp", "old_logp", "ref_logp"], -np.ones((3, 8)))
    batch |= {"advantages": [1, 1, 1], "mask": mask}
    objectives, grad = [Objective.preset("dapo")], mask * np.c_[[-1 / 8, -1 / 8, 0]]
    assert_gives(library, objectives, batch, -1, grad.ravel(), truncated=[False, False, True])
    assert_gives(library, objectives, batch, 0, np.zeros(24), truncated=[True] * 3)


@pytest.mark.parametrize("advantage", [1, -1])
def test_a_ratio_on_a_bound_is_not_clipped(library, advantage):
    tight = {"clip_low": 0, "clip_high": 0}
    objectives = [Objective.preset(name, **tight) for name in ("grpo", "gspo", "gmpo")]
    assert_gives(library, objectives, token(advantage=advantage), -advantage, [-advantage])


def test_nan_in_a_scored_token_is_not_hidden(library):
    objectives = [*CLIPS, *map(Objective.preset, ["gspo", "gmpo", "cispo", "sapo", "vespo"])]
    for loss, _ in losses_and_grads(library, objectives, token(np.nan, -1, advantage=1)):
        assert math.isnan(loss)
