"""The per-token terms of the loss, each with its analytic derivative.

In order: the inputs, importance ratios, off-policy corrections, surrogates and KL estimators.
A is the advantage, and every term is minimised. docs/methods.md lists the papers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from grpo.core.arrays import Array, as_like, cap, indicator, namespace, row_sum, stop_gradient
from grpo.core.settings import Settings

TINY = 1e-30  # stands for 0 under a logarithm


@dataclass(frozen=True)
class Tokens:
    """A loss's inputs. Each array is (N, L) and 0 on padding. Only `logp` has a gradient."""

    xp: Any  # numpy, torch or jax.numpy
    scored: Array  # bool: the tokens that count in the loss
    logp: Array
    old_logp: Array
    ref_logp: Array
    sampler_logp: Array
    advantages: Array

    @property
    def log_ratio(self) -> Array:
        return self.logp - self.old_logp

    @property
    def ref_gap(self) -> Array:
        return self.ref_logp - self.logp

    def row_mean(self, values: Array) -> Array:
        """(N, 1): each row's mean over its scored tokens. `values` must be 0 on padding."""
        return row_sum(values) / row_sum(indicator(self.scored, self.logp)).clip(min=1)

    def by_sign(self, positive: float, negative: float) -> Array:
        """(N, L): `positive` where the token's advantage is 0 or more, else `negative`."""
        return self.xp.where(self.advantages >= 0, self.xp.full_like(self.logp, positive), negative)


def read_tokens(
    logp: Array, old_logp: Any, ref_logp: Any, sampler_logp: Any, advantages: Any, scored: Array
) -> Tokens:
    """Convert the arguments to match `logp`. A missing or NaN `sampler_logp` is `old_logp`."""
    xp, (rows, width) = namespace(logp), logp.shape

    def constant(name: str, value: Any) -> Array:
        # Selected and not multiplied, since padding may hold NaN or infinity.
        return xp.where(scored, stop_gradient(as_like(name, value, logp)), 0.0)

    advantages = as_like("advantages", advantages, logp, (rows,), (rows, 1), (rows, width))
    old = constant("old_logp", old_logp)
    sampler = old if sampler_logp is None else constant("sampler_logp", sampler_logp)
    return Tokens(
        xp,
        scored,
        logp=xp.where(scored, logp, 0.0),
        old_logp=old,
        ref_logp=constant("ref_logp", ref_logp),
        sampler_logp=xp.where(xp.isnan(sampler), old, sampler),
        advantages=xp.where(scored, stop_gradient(advantages.reshape(rows, -1)), 0.0),
    )


# Importance ratios of the policy to the old policy, for each token or each sequence.


@dataclass(frozen=True)
class Ratio:
    value: Array  # (N, L), or (N, 1) where a row shares it
    pull_back: Callable[[Array], Array]  # chain rule: d loss / d log(value) -> d loss / d logp
    clipped: Array = False  # the tokens clipped inside the ratio, as GMPO's are


def _token(t: Tokens, s: Settings) -> Ratio:
    """PPO and GRPO: exp(logp - old_logp)."""
    return Ratio(t.xp.exp(cap(t.log_ratio)), lambda slope: slope)


def _sequence(t: Tokens, s: Settings) -> Ratio:
    """GSPO: the geometric mean of a row's ratios."""
    return Ratio(t.xp.exp(cap(t.row_mean(t.log_ratio))), lambda slope: t.row_mean(slope) * t.scored)


def _sequence_token(t: Tokens, s: Settings) -> Ratio:
    """GSPO-token: the same value, with a gradient through each token's own logp alone."""
    one = t.xp.exp(t.logp - stop_gradient(t.logp))
    return Ratio(stop_gradient(_sequence(t, s).value) * one, lambda slope: slope)


def _geometric(t: Tokens, s: Settings) -> Ratio:
    """GMPO: as `sequence`, after each token is clipped in log space."""
    bound = t.by_sign(s.clip_high, -s.clip_low)
    clipped = t.xp.where(t.advantages >= 0, t.log_ratio > bound, t.log_ratio < bound)
    value = t.xp.exp(cap(t.row_mean(t.xp.where(clipped, bound, t.log_ratio))))
    return Ratio(value, lambda slope: t.row_mean(slope) * (t.scored & ~clipped), clipped)


LEVELS: dict[str, Callable[[Tokens, Settings], Ratio]] = {
    "token": _token,
    "sequence": _sequence,
    "sequence_token": _sequence_token,
    "geometric": _geometric,
}


# Factors on the surrogate that correct for off-policy samples. None has a gradient.

CORRECTIONS = (
    *("none", "token_truncate", "token_mask"),
    *("sequence_truncate", "sequence_mask", "geometric_truncate"),
)


def sampler_correction(t: Tokens, s: Settings) -> Array:
    """The importance weight exp(old_logp - sampler_logp): (N, L) by token, (N, 1) by sequence.

    Outside [correction_min, correction_max], "truncate" clips it and "mask" sets it to 0.
    """
    if s.correction == "none":
        return t.xp.ones_like(t.old_logp[:, :1])
    gap = t.old_logp - t.sampler_logp
    if s.correction == "geometric_truncate":  # the geometric mean of a row's `token_truncate`
        low = math.log(s.correction_min) if s.correction_min else -math.inf
        logs = cap(gap).clip(min=low, max=math.log(s.correction_max))
        return t.xp.exp(t.row_mean(t.xp.where(t.scored, logs, 0.0)))
    ratio = t.xp.exp(cap(row_sum(gap) if s.correction.startswith("sequence") else gap))
    bounded = ratio.clip(min=s.correction_min, max=s.correction_max)
    return bounded if s.correction.endswith("truncate") else ratio * (bounded == ratio)


def off_policy_mask(t: Tokens, s: Settings) -> Array:
    """DeepSeek-V3.2's sequence mask: (N, L) bool, False on the tokens to drop.

    An answer is dropped if A < 0 and its mean of sampler_logp - logp is above the threshold.
    """
    drift = t.row_mean(t.sampler_logp - stop_gradient(t.logp))
    return ~((t.advantages < 0) & (drift > s.off_policy_threshold))


# Surrogates: the policy loss of each token. To add one, decorate a function with `_surrogate`.


@dataclass(frozen=True)
class Term:
    """A surrogate's result for each token."""

    loss: Array
    slope: Array  # d loss / d log(ratio), or d loss / d logp unless `through_ratio`
    clipped: Array = False  # where a bound has acted


SurrogateFunction = Callable[[Tokens, Array, Settings], Term]  # the Array is the ratio


@dataclass(frozen=True)
class Surrogate:
    """A surrogate function, and how the objective must use it."""

    function: SurrogateFunction
    reads: tuple[str, ...]  # the settings that it uses
    levels: tuple[str, ...]  # the ratio levels that it works with
    through_ratio: bool  # the gradient flows through the ratio, not the token's own logp
    corrects_itself: bool  # it applies the sampler correction, so the objective must not


SURROGATES: dict[str, Surrogate] = {}
_UNCLIPPED_LEVELS = ("token", "sequence", "sequence_token")


def _surrogate(
    *reads: str,
    levels: tuple[str, ...] = ("token",),
    through_ratio: bool = False,
    corrects_itself: bool = False,
) -> Callable[[SurrogateFunction], SurrogateFunction]:
    """Register a function in SURROGATES under its name. The arguments are as in `Surrogate`."""

    def register(function: SurrogateFunction) -> SurrogateFunction:
        entry = Surrogate(function, reads, levels, through_ratio, corrects_itself)
        SURROGATES[function.__name__] = entry
        return function

    return register


@_surrogate("clip_low", "clip_high", "max_ratio", levels=_UNCLIPPED_LEVELS, through_ratio=True)
def clip(t: Tokens, ratio: Array, s: Settings) -> Term:
    """PPO: -min(ratio * A, clip(ratio, 1 - clip_low, 1 + clip_high) * A).

    Where A < 0, `max_ratio` also caps the ratio (dual clip). A ratio on a bound is not clipped.
    """
    floor, ceiling = t.by_sign(0.0, 1 - s.clip_low), t.by_sign(1 + s.clip_high, s.max_ratio)
    clipped = (ratio < floor) | (ratio > ceiling)
    loss = -t.advantages * t.xp.where(clipped, t.xp.where(ratio < floor, floor, ceiling), ratio)
    return Term(loss, loss * ~clipped, clipped)


@_surrogate(levels=(*_UNCLIPPED_LEVELS, "geometric"), through_ratio=True)
def unclipped(t: Tokens, ratio: Array, s: Settings) -> Term:
    """-ratio * A."""
    return Term(-t.advantages * ratio, -t.advantages * ratio)


@_surrogate("tau_pos", "tau_neg", levels=_UNCLIPPED_LEVELS, through_ratio=True)
def sapo(t: Tokens, ratio: Array, s: Settings) -> Term:
    """SAPO: -A * (4 / tau) * sigmoid(tau * (ratio - 1))."""
    tau = t.by_sign(s.tau_pos, s.tau_neg)
    gate = (1 + t.xp.tanh(tau * (ratio - 1) / 2)) / 2  # the sigmoid, in a form that cannot overflow
    return Term(-t.advantages * 4 / tau * gate, -t.advantages * ratio * 4 * gate * (1 - gate))


@_surrogate()
def reinforce(t: Tokens, ratio: Array, s: Settings) -> Term:
    """REINFORCE: -A * logp."""
    return Term(-t.advantages * t.logp, -t.advantages)


@_surrogate("min_ratio", "max_ratio", levels=_UNCLIPPED_LEVELS)
def cispo(t: Tokens, ratio: Array, s: Settings) -> Term:
    """CISPO: REINFORCE, weighted by clip(ratio, min_ratio, max_ratio)."""
    weight = ratio.clip(min=s.min_ratio, max=s.max_ratio)
    return _weighted_reinforce(t, weight, clipped=weight != ratio)


@_surrogate("kappa_pos", "lambda_pos", "kappa_neg", "lambda_neg", corrects_itself=True)
def vespo(t: Tokens, ratio: Array, s: Settings) -> Term:
    """VESPO: REINFORCE, weighted by W^kappa exp(lambda (1 - W)) of the whole answer's ratio W."""
    xp, correction = t.xp, sampler_correction(t, s)
    kept = t.scored & (correction > 0)
    log_correction = xp.log(xp.where(correction > 0, correction, 1.0))
    if s.correction.startswith("token"):
        log_correction = row_sum(log_correction * kept)
    log_w = cap(stop_gradient(row_sum(t.log_ratio * kept)) + log_correction)
    kappa, lambda_ = t.by_sign(s.kappa_pos, s.kappa_neg), t.by_sign(s.lambda_pos, s.lambda_neg)
    return _weighted_reinforce(t, xp.exp(kappa * log_w - lambda_ * xp.expm1(log_w)) * kept)


@_surrogate("clip_low", "clip_high", "max_ratio")
def dppo_tv(t: Tokens, ratio: Array, s: Settings) -> Term:
    """DPPO, where the divergence is the absolute change in the token's probability."""
    return _dppo(t, ratio, s, divergence=abs(t.xp.exp(t.logp) - t.xp.exp(t.old_logp)))


@_surrogate("clip_low", "clip_high", "max_ratio")
def dppo_kl(t: Tokens, ratio: Array, s: Settings) -> Term:
    """DPPO, where the divergence is the binary KL over "this token or any other"."""
    rest, old_rest = (-t.xp.expm1(t.logp)).clip(min=TINY), (-t.xp.expm1(t.old_logp)).clip(min=TINY)
    divergence = old_rest * t.xp.log(old_rest / rest) - t.xp.exp(t.old_logp) * t.log_ratio
    return _dppo(t, ratio, s, divergence)


@_surrogate("eta")
def dro(t: Tokens, ratio: Array, s: Settings) -> Term:
    """DRO: -A * logp + eta * log(ratio)^2 / 2."""
    loss = -t.advantages * t.logp + s.eta * t.log_ratio**2 / 2
    return Term(loss, -t.advantages + s.eta * t.log_ratio)


def _dppo(t: Tokens, ratio: Array, s: Settings, divergence: Array) -> Term:
    """REINFORCE, weighted by min(ratio, max_ratio).

    A token is dropped if it has diverged too far in the direction that its advantage pushes.
    """
    too_far = divergence > t.by_sign(s.clip_high, s.clip_low)
    dropped = too_far & (t.advantages * t.log_ratio > 0)
    return _weighted_reinforce(t, ratio.clip(max=s.max_ratio) * ~dropped, dropped)


def _weighted_reinforce(t: Tokens, weight: Array, clipped: Array = False) -> Term:
    """-weight * A * logp, with no gradient through `weight`."""
    slope = -stop_gradient(weight) * t.advantages
    return Term(slope * t.logp, slope, clipped)


# Estimators of the KL to the reference, from gap = ref_logp - logp.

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
