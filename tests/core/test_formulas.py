import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal

from grpo import group_advantages, grpo_objective, kl_k3

EXAMPLE = {
    "logp": [[-1, -0.5, -2], [-0.3, -1.2, 0]],
    "old_logp": [[-1.1, -0.5, -1], [-0.6, -1, 0]],
    "ref_logp": [[-1.2, -0.4, -1.5], [-0.4, -1.1, 0]],
    "advantages": [1, -1],
    "mask": [[True, True, True], [True, True, False]],
}
LOGPS = ["logp", "old_logp", "ref_logp"]
any_finite = st.floats(allow_nan=False, allow_infinity=False)


def random_batch(seed, rows, width):
    rng = np.random.default_rng(seed)
    mask = rng.random((rows, width)) < 0.6
    mask[np.arange(rows), rng.integers(width, size=rows)] = True
    logps = {name: -rng.exponential(0.5, (rows, width)) for name in LOGPS}
    return {**logps, "advantages": rng.normal(size=rows), "mask": mask}


def literal_objective(logp, old_logp, ref_logp, advantages, mask, clip_eps, beta):
    answers = []
    for i, a in enumerate(advantages):
        terms = []
        for t in np.flatnonzero(mask[i]):
            ratio, d = math.exp(logp[i, t] - old_logp[i, t]), ref_logp[i, t] - logp[i, t]
            clipped = min(max(ratio, 1 - clip_eps), 1 + clip_eps)
            terms.append(min(ratio * a, clipped * a) - beta * (math.exp(d) - d - 1))
        answers.append(sum(terms) / len(terms))
    return sum(answers) / len(answers)


def test_worked_examples():
    assert_allclose(
        group_advantages([[1, 0, 0, 1], [0, 0, 1, 0]]),
        [
            [0.99999998, -0.99999998, -0.99999998, 0.99999998],
            [-0.57735026, -0.57735026, 1.73205077, -0.57735026],
        ],
        atol=5e-9,
        rtol=0,
    )
    assert_allclose(kl_k3([-1, -2, -0.5], [-1, -1.5, -1]), [0, 0.14872127, 0.10653066], atol=5e-9)
    assert grpo_objective(**EXAMPLE) == pytest.approx(-0.13122323326245566, abs=1e-15)
    assert grpo_objective(**EXAMPLE, beta=0) == pytest.approx(-0.1299723302889813, abs=1e-15)
    assert type(grpo_objective(**EXAMPLE)) is float


@given(arrays(float, array_shapes(min_dims=2, max_dims=2), elements=any_finite))
def test_advantages_match_high_precision_arithmetic_at_any_magnitude(rewards):
    with localcontext(prec=1500):
        for group, got in zip(rewards, group_advantages(rewards), strict=True):
            r = [Decimal(x) for x in group]
            mean = sum(r) / len(r)
            std = (sum((x - mean) ** 2 for x in r) / len(r)).sqrt()
            exact = [float((x - mean) / (std + Decimal("1e-8"))) for x in r]
            assert_allclose(got, exact, atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("eps", [1e-8, 0])
@given(reward=st.floats(-1e30, 1e30), size=st.integers(1, 70))
def test_a_tied_group_gives_exactly_zero(dtype, eps, reward, size):
    assert_array_equal(group_advantages(np.full((2, size), reward, dtype), eps), 0)


@given(st.floats(-100, 2.8), st.sampled_from([-1, 1]))
def test_k3_keeps_its_digits_at_every_gap(exponent, sign):
    gap = sign * 10**exponent
    with localcontext(prec=300):
        exact = float(Decimal(gap).exp() - Decimal(gap) - 1)
    assert_allclose(kl_k3(0.0, gap), exact, rtol=1e-12)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3, 4)])
def test_k3_keeps_the_shape(shape):
    assert kl_k3(np.zeros(shape), np.ones(shape)).shape == shape


@given(
    st.integers(0, 999),
    st.sampled_from([(1, 1), (3, 7), (64, 2), (2, 600)]),
    st.sampled_from([0, 0.2, 1, 3]),
    st.sampled_from([0, 0.04, 2]),
)
def test_objective_is_the_literal_formula(seed, shape, clip_eps, beta):
    batch = random_batch(seed, *shape) | {"clip_eps": clip_eps, "beta": beta}
    assert grpo_objective(**batch) == pytest.approx(literal_objective(**batch), abs=1e-12)


@pytest.mark.parametrize("padding", [1e308, -1e308, 0.5, np.inf, np.nan])
def test_padding_changes_nothing(padding):
    batch = random_batch(0, 64, 512)
    padded = batch | {
        name: np.where(batch["mask"], batch[name], padding * sign)
        for name, sign in zip(LOGPS, [1, -1, -1], strict=True)
    }
    with np.errstate(all="raise"):
        assert grpo_objective(**padded) == grpo_objective(**batch)


def test_inputs_are_never_written():
    batch = random_batch(1, 4, 5)
    before = {name: array.copy() for name, array in batch.items()}
    grpo_objective(**batch)
    kl_k3(batch["logp"], batch["ref_logp"])
    group_advantages(batch["logp"])
    for name in batch:
        assert_array_equal(batch[name], before[name])


@pytest.mark.parametrize(
    ("old_logp", "ref_logp", "advantage", "beta", "expected"),
    [
        (-2000, -1000, 1, 0, 1.2),  # clipped, though the ratio itself would overflow
        (-2000, -1000, 0, 0, 0),
        (-1100, -1000, -1, 0, -math.exp(100)),  # no cap on the ratio
        (-1000, -900, 0, 1, -math.exp(100)),  # nor on the KL
        (-1000, 0, 1, 0, 1),  # an overflowing KL is not read at beta 0
    ],
)
def test_extreme_gaps(old_logp, ref_logp, advantage, beta, expected):
    got = grpo_objective([[-1000]], [[old_logp]], [[ref_logp]], [advantage], [[True]], beta=beta)
    assert got == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, np.ones((2, 2))) for name in [*LOGPS, "mask"]),
        *((name, np.ones(3)) for name in [*LOGPS, "mask"]),
        *((name, [[0, np.nan, 0], [0, 0, 0]]) for name in [*LOGPS, "mask"]),
        ("logp", [[0, 0, 0], [0]]),
        ("logp", [["0", "0", "0"]] * 2),
        ("old_logp", [[0, -np.inf, 0], [0, 0, 0]]),
        ("advantages", [[1], [-1]]),
        ("advantages", [1]),
        ("advantages", [1, np.nan]),
        ("mask", [[True] * 3, [False] * 3]),
        ("mask", [[1, 0.5, 1], [1, 1, 1]]),
        ("clip_eps", -0.1),
        ("beta", np.nan),
    ],
)
def test_objective_names_the_bad_argument(name, value):
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        grpo_objective(**EXAMPLE | {name: value})


@pytest.mark.parametrize("rewards", [[1, 0], [[]], [[1, np.nan]], [[1, None]], [[1, 2], [3]], 3])
def test_advantages_name_the_bad_argument(rewards):
    with pytest.raises(ValueError, match=r"^rewards"):
        group_advantages(rewards)


@pytest.mark.parametrize(
    ("logp", "ref_logp", "name"),
    [([0, 0], [0], "ref_logp"), ([np.nan], [0], "logp"), (0, np.nan, "ref_logp")],
)
def test_k3_names_the_bad_argument(logp, ref_logp, name):
    with pytest.raises(ValueError, match=f"^{name}"):
        kl_k3(logp, ref_logp)
