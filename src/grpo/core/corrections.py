"""Factors on the surrogate that correct for off-policy samples. None has a gradient."""

import math

from grpo.core.arrays import Array, cap, row_sum, stop_gradient
from grpo.core.settings import Settings
from grpo.core.tokens import Tokens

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
