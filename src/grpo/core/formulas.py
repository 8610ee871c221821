"""GRPO's three formulas (Shao et al., 2024, arXiv:2402.03300), computed in float64.

The helpers that take `xp` run on numpy or torch. The trainer differentiates those same helpers.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from grpo.core import checks
from grpo.core.checks import Floats

Array = Any  # an array of the library `xp`


def group_advantages(rewards: ArrayLike, eps: float = 1e-8) -> Floats:
    """A_i = (r_i - mean) / (std + eps), with the population std of each group.

    `rewards` and the result are (num_groups, G). A tied group gives exactly 0.
    """
    r, eps = checks.rewards(rewards), checks.non_negative("eps", eps)

    # Scaling by a power of two is exact, and keeps the squares of extreme rewards in range.
    scale = 2.0 ** -np.frexp(abs(r).max(axis=1, keepdims=True))[1].clip(min=-900)
    # Measuring from the first reward makes a tie exactly 0, which a rounded mean would not.
    r = r * scale - r[:, :1] * scale
    centred = r - r.mean(axis=1, keepdims=True)
    spread = r.std(axis=1, keepdims=True) + eps * scale
    advantages: Floats = centred / np.where(spread > 0, spread, 1.0)
    return advantages


def kl_k3(logp: ArrayLike, ref_logp: ArrayLike) -> Floats:
    """Per token, exp(d) - d - 1 with d = ref_logp - logp. The result has the inputs' shape."""
    logp = checks.finite("logp", logp)
    ref_logp = checks.finite("ref_logp", ref_logp, shape=logp.shape)
    return np.asarray(k3(np, ref_logp - logp))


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
    mask, logps = checks.valid_tokens(mask, logp=logp, old_logp=old_logp, ref_logp=ref_logp)
    advantages = checks.finite("advantages", advantages, shape=mask.shape[:1])
    clip_eps, beta = checks.non_negative("clip_eps", clip_eps), checks.non_negative("beta", beta)

    logp, old_logp, ref_logp = logps  # their padding is now 0
    terms = token_terms(np, logp, old_logp, ref_logp, advantages, clip_eps, beta)
    return float((token_weights(mask) * terms).sum())


def token_weights(mask: Array) -> Array:
    """(N, L): each token's share of J. Taken over a whole batch, so that its parts simply add."""
    return mask / (len(mask) * mask.sum(axis=1, keepdims=True))


def token_terms(
    xp: Any,
    logp: Array,
    old_logp: Array,
    ref_logp: Array,
    advantages: Array,
    clip_eps: float,
    beta: float,
) -> Array:
    """(N, L): the clipped surrogate minus the KL penalty. `ref_logp` is not read at beta 0."""
    ratio = xp.exp(clipped_log_ratio(xp, logp - old_logp, advantages, clip_eps))
    surrogate = ratio * advantages[:, None]
    return surrogate - beta * k3(xp, ref_logp - logp) if beta else surrogate


def clipped_log_ratio(xp: Any, log_ratio: Array, advantages: Array, clip_eps: float) -> Array:
    """(N, L): PPO's min() caps the ratio from above where A >= 0, and from below where A < 0.

    Capping the logarithm means that exp() never overflows on a token that is clipped anyway.
    """
    high = math.log1p(clip_eps)
    low = math.log1p(-clip_eps) if clip_eps < 1 else -math.inf
    return xp.where(advantages[:, None] >= 0, log_ratio.clip(max=high), log_ratio.clip(min=low))


def k3(xp: Any, gap: Array) -> Array:
    """exp(gap) - gap - 1. Near 0 its terms cancel, so there the Taylor series takes over."""
    d = gap.clip(min=-1e-3, max=1e-3)
    series = d * d * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d / 120)))
    return xp.where(d == gap, series, xp.expm1(gap) - gap)
