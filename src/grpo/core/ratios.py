"""The importance ratio of the policy to the old policy, for each token or each sequence."""

from collections.abc import Callable
from dataclasses import dataclass

from grpo.core.arrays import Array, cap, stop_gradient
from grpo.core.settings import Settings
from grpo.core.tokens import Tokens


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
