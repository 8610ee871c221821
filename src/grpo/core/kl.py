"""Estimates of the KL to the reference, from gap = ref_logp - logp."""

from collections.abc import Callable
from functools import partial

import numpy as np

from grpo.core.arrays import Array, cap, namespace, stop_gradient
from grpo.core.tokens import Tokens

Estimator = Callable[[Tokens], tuple[Array, Array]]  # (each token's estimate, its d / d logp)


def k3(gap: Array) -> Array:
    """exp(gap) - gap - 1. Near 0 its terms cancel, so there the Taylor series takes over."""
    xp = namespace(gap)
    if xp is not np:
        is_small = abs(gap) <= 1e-3
        return xp.where(is_small, _k3_series(xp.where(is_small, gap, 0.0)), xp.expm1(gap) - gap)

    # numpy needs no fixed shapes, so it sums the series only where it is used.
    gaps = gap.ravel()
    values = np.expm1(gaps)
    values -= gaps
    small = (values < 5e-7).nonzero()  # k3(1e-3)
    values[small] = _k3_series(gaps[small])
    return values.reshape(gap.shape)


def _k3_series(d: Array) -> Array:
    return d * d * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d / 120)))


def _k1(t: Tokens) -> tuple[Array, Array]:
    """-gap."""
    return -t.ref_gap, t.xp.ones_like(t.logp)


def _abs(t: Tokens) -> tuple[Array, Array]:
    """|gap|."""
    sign = stop_gradient(t.xp.sign(t.ref_gap))  # JAX's own abs has a slope of 1 at 0
    return sign * t.ref_gap, -sign


def _k2(t: Tokens) -> tuple[Array, Array]:
    """gap^2 / 2."""
    return t.ref_gap**2 / 2, -t.ref_gap


def _k3(t: Tokens) -> tuple[Array, Array]:
    """exp(gap) - gap - 1, with the gap capped."""
    gap = cap(t.ref_gap)
    return k3(gap), -t.xp.expm1(gap)


def _k3_weighted(t: Tokens) -> tuple[Array, Array]:
    """k3 times the token's ratio, which makes its gradient unbiased off-policy."""
    gap, ratio = cap(t.ref_gap), t.xp.exp(cap(t.log_ratio))
    # ratio * exp(gap) does not depend on logp. Autograd would find that out by cancelling two
    # huge terms, and lose the rest of the gradient in their rounding.
    far = stop_gradient(ratio * t.xp.exp(gap)) - ratio * (1 + gap)
    return t.xp.where(gap > 1, far, ratio * k3(gap)), -ratio * gap


def _straight_through(estimator: Estimator, t: Tokens) -> tuple[Array, Array]:
    """The estimator's value with the gradient of k2."""
    k2, slope = _k2(t)
    return stop_gradient(estimator(t)[0]) + (k2 - stop_gradient(k2)), slope


ESTIMATORS: dict[str, Estimator] = {
    "k1": _k1,
    "abs": _abs,
    "k2": _k2,
    "k3": _k3,
    "k3_weighted": _k3_weighted,
    "k1+": partial(_straight_through, _k1),
    "abs+": partial(_straight_through, _abs),
    "k3+": partial(_straight_through, _k3),
}
