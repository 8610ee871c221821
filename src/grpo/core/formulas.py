"""GRPO's three formulas (Shao et al., 2024, arXiv:2402.03300), computed in float64."""

import math

import numpy as np
from numpy.typing import ArrayLike

from grpo.core import checks
from grpo.core.arrays import Floats, row_sum
from grpo.core.loss import k3


def group_advantages(rewards: ArrayLike, eps: float = 1e-8) -> Floats:
    """A_i = (r_i - mean) / (std + eps), with the population std of each group.

    `rewards` and the result are (num_groups, G). A zero-variance group gives exactly 0.
    """
    r, eps = checks.rewards(rewards), checks.non_negative("eps", eps)
    size = r.shape[1]

    # Scaling by a power of two is exact, and keeps the squares of extreme rewards in range.
    scale = np.ldexp(1.0, -np.frexp(abs(r).max(axis=1, keepdims=True, initial=2.0**-901))[1])
    r = r * scale
    # Measuring from the first reward gives exactly 0 for equal rewards, unlike a rounded mean.
    r = r - r[:, :1]
    centred = r - row_sum(r) / size
    spread = np.sqrt(row_sum(centred * centred) / size) + eps * scale
    advantages: Floats = centred / np.where(spread > 0, spread, 1.0)
    return advantages


def kl_k3(logp: ArrayLike, ref_logp: ArrayLike) -> Floats:
    """Per token, exp(d) - d - 1 with d = ref_logp - logp. The result has the inputs' shape."""
    return np.asarray(k3(checks.gap(logp, ref_logp)))


def grpo_objective(
    logp: ArrayLike,
    old_logp: ArrayLike,
    ref_logp: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike,
    clip_eps: float = 0.2,
    beta: float = 0.04,
) -> float:
    """The objective that training maximises. With ratio = exp(logp - old_logp):

        J = mean over answers of the mean over an answer's valid tokens of
            min(ratio * A, clip(ratio, 1 - clip_eps, 1 + clip_eps) * A) - beta * k3

    The log-probabilities and `mask` (True is a valid token) are (N, L); `advantages` is (N,).
    """
    # From here on, an array holds the valid tokens alone, answer after answer.
    lengths, log_ratio, ref_gap = checks.valid_tokens(mask, logp, old_logp, ref_logp)
    a = checks.finite("advantages", advantages, shape=lengths.shape)
    clip_eps, beta = checks.non_negative("clip_eps", clip_eps), checks.non_negative("beta", beta)

    # The min() caps the ratio from above where A >= 0, and from below where A < 0. Capping its
    # logarithm means that exp() never overflows on a token that is clipped anyway.
    good = (a >= 0).repeat(lengths)
    np.minimum(log_ratio, math.log1p(clip_eps), out=log_ratio, where=good)
    if clip_eps < 1:
        np.maximum(log_ratio, math.log1p(-clip_eps), out=log_ratio, where=~good)

    terms = np.exp(log_ratio, out=log_ratio)
    terms *= a.repeat(lengths)
    if beta:
        terms -= beta * k3(ref_gap)
    terms *= (1 / lengths / len(lengths)).repeat(lengths)
    return float(terms.sum())
