"""Surrogates: the policy loss of each token, with its derivative. A is the advantage.

To add one, write a function and decorate it with `_surrogate`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from grpo.core.arrays import Array, cap, row_sum, stop_gradient
from grpo.core.corrections import sampler_correction
from grpo.core.settings import Settings
from grpo.core.tokens import Tokens

TINY = 1e-30  # stands for 0 under a logarithm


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
