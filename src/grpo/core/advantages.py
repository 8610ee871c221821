"""Rewards to advantages.

In the formulas, R is an answer's total reward and A its advantage; G is the group size and N the
number of answers in the batch. std takes the setting `std_ddof`, and eps is `std_eps`. A missing
reward is NaN. An answer with every reward missing gets A = 0, and counts in no statistic, G or N.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo.core.arrays import Array, as_floats, as_like, indicator, namespace, row_sum, stop_gradient
from grpo.core.settings import Settings

# GDPO's second normalisation. A smaller constant would turn rounding noise into advantages.
GDPO_EPS = 1e-4
WHITEN_EPS = 1e-8


@dataclass(frozen=True)
class BatchRewards:
    """The rewards of a batch. Each array is (num_groups, G)."""

    xp: Any  # numpy, torch or jax.numpy
    parts: list[tuple[float, Array]]  # (weight, rewards), with NaN where one is missing
    total: Array  # their weighted sum, with 0 where all are missing
    present: Array  # 1 where the answer has at least one reward, else 0
    lengths: Array | None  # tokens in each answer

    @property
    def centred(self) -> Array:
        """R - mean_group."""
        return _centred(self.total, self.present)

    @property
    def scored_lengths(self) -> Array:
        """Each answer's length in tokens, or 0 if it has no reward."""
        return as_like("lengths", self.lengths, self.total) * self.present


def read_rewards(s: Settings, rewards: Any, lengths: Any) -> BatchRewards:
    """Check `rewards`, and add up several with `reward_weights`."""
    rewards = stop_gradient(as_floats("rewards", rewards))
    shape = tuple(rewards.shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(
            f"rewards has shape {shape}; it must be (num_groups, G), "
            "or (num_groups, G, J) for J rewards"
        )
    if namespace(rewards) is np and np.isinf(rewards).any():
        raise ValueError("rewards holds an infinity; use a finite number, or NaN if missing")
    rewards = rewards.reshape(*shape[:2], -1)
    weights = s.reward_weights or (1.0,) * rewards.shape[2]
    if len(weights) != rewards.shape[2]:
        raise ValueError(
            f"reward_weights has {len(weights)} entries, so rewards must be "
            f"(num_groups, G, {len(weights)}), and not {shape}"
        )
    return combine_rewards([(weight, rewards[..., j]) for j, weight in enumerate(weights)], lengths)


def combine_rewards(parts: list[tuple[float, Array]], lengths: Array | None) -> BatchRewards:
    """R = sum_j u_j R_j, from the pairs (u_j, R_j). A missing R_j adds 0."""
    xp = namespace(parts[0][1])
    total: Array = sum(weight * xp.where(xp.isnan(part), 0.0, part) for weight, part in parts)
    found: Array = sum(indicator(~xp.isnan(part), total) for _, part in parts)
    return BatchRewards(xp, parts, total, found.clip(max=1), lengths)


def soft_length_penalty(lengths: Array, max_length: float, share: float) -> Array:
    """DAPO's penalty: 0, rising linearly to 1 over the last `share` of `max_length`."""
    ramp = share * max_length
    return ((lengths - (max_length - ramp)) / ramp).clip(min=0, max=1)


def zero_variance_groups(r: BatchRewards) -> Array:
    """(num_groups,) bool: whether all of a group's rewards are equal."""
    return row_sum(abs(r.centred))[:, 0] == 0


def _group_std(r: BatchRewards, s: Settings) -> Array:
    """GRPO: A = (R - mean_group) / (std_group + eps)."""
    return _divide(r.centred, _std(r.total, r.present, s.std_ddof) + s.std_eps)


def _batch_std(r: BatchRewards, s: Settings) -> Array:
    """Lite PPO, ScaleRL: A = (R - mean_group) / (std_batch + eps), with the std of the raw R."""
    std = _std(r.total.reshape(1, -1), r.present.reshape(1, -1), s.std_ddof)
    return _divide(r.centred, std + s.std_eps)


def _unscaled(r: BatchRewards, s: Settings) -> Array:
    """Dr. GRPO: A = R - mean_group."""
    return r.centred


def _leave_one_out(r: BatchRewards, s: Settings) -> Array:
    """RLOO: A = R - (mean of the group's other rewards) = (R - mean_group) * G / (G - 1)."""
    count = row_sum(r.present)
    return r.centred * count / (count - 1).clip(min=1)


def _gpg(r: BatchRewards, s: Settings) -> Array:
    """GPG: A = (R - mean_group) * N / max(1, number of non-zero R in the batch)."""
    return r.centred * r.present.sum() / indicator(r.total != 0, r.total).sum().clip(min=1)


def _pass_at_k_unscaled(r: BatchRewards, s: Settings) -> Array:
    """Pass@k: A = R_best - R_second for a group's best answer, and 0 for the others.

    If several answers share the best reward, all get 0.
    """
    xp, scored = r.xp, r.present > 0
    is_best = scored & (r.total == _row_max(r.total, scored))
    second = _row_max(r.total, scored & ~is_best)
    leads = is_best & (row_sum(is_best) == 1) & (row_sum(r.present) > 1)
    return xp.where(leads, r.total - second, 0.0)


def _pass_at_k(r: BatchRewards, s: Settings) -> Array:
    """Pass@k: A = (R_best - R_second) / (std_group + eps) for the best answer, else 0."""
    return _divide(_pass_at_k_unscaled(r, s), _std(r.total, r.present, s.std_ddof) + s.std_eps)


def _length_baseline(r: BatchRewards, s: Settings) -> Array:
    """OPO: A = R - sum_group(n * R) / sum_group(n), where n is the length of an answer."""
    baseline = row_sum(r.scored_lengths * r.centred) / row_sum(r.scored_lengths).clip(min=1)
    return (r.centred - baseline) * r.present


def _token_whitened(r: BatchRewards, s: Settings) -> Array:
    """REINFORCE++ with a baseline: A = whiten(R - mean_group). See `_whiten`."""
    return _whiten(r.centred, r)


def _gdpo(r: BatchRewards, s: Settings) -> Array:
    """GDPO: A = (S - mean_batch(S)) / (std_batch(S) + 1e-4). See `_sum_of_standardised` for S."""
    summed = _sum_of_standardised(r, s)  # each group sums to 0, so the batch mean is 0 already
    std = _std(summed.reshape(1, -1), r.present.reshape(1, -1), s.std_ddof)
    return summed / (std + GDPO_EPS)


def _gdpo_token_whitened(r: BatchRewards, s: Settings) -> Array:
    """GDPO as in verl: A = whiten(S). See `_whiten`, and `_sum_of_standardised` for S."""
    return _whiten(_sum_of_standardised(r, s), r)


ADVANTAGES: dict[str, Callable[[BatchRewards, Settings], Array]] = {
    "group_std": _group_std,
    "batch_std": _batch_std,
    "unscaled": _unscaled,
    "leave_one_out": _leave_one_out,
    "gpg": _gpg,
    "pass_at_k": _pass_at_k,
    "pass_at_k_unscaled": _pass_at_k_unscaled,
    "length_baseline": _length_baseline,
    "token_whitened": _token_whitened,
    "gdpo": _gdpo,
    "gdpo_token_whitened": _gdpo_token_whitened,
}
# The advantages that use `std_ddof` and `std_eps`.
STANDARDISED = ("group_std", "batch_std", "pass_at_k", "gdpo", "gdpo_token_whitened")


def _sum_of_standardised(r: BatchRewards, s: Settings) -> Array:
    """S = sum_j u_j * (R_j - mean_group(R_j)) / (std_group(R_j) + eps), with weights u_j."""
    return sum(
        weight * _group_std(combine_rewards([(1.0, part)], None), s) for weight, part in r.parts
    )


def _whiten(values: Array, r: BatchRewards) -> Array:
    """whiten(a) = (a - mean) / sqrt(variance + 1e-8), with the sample variance (ddof 1).

    The mean and variance are over the batch's tokens, so an answer of n tokens counts n times.
    """
    count = r.scored_lengths.sum()
    centred = (values - (r.scored_lengths * values).sum() / count.clip(min=1)) * r.present
    variance = (r.scored_lengths * centred * centred).sum() / (count - 1).clip(min=1)
    return centred / r.xp.sqrt(variance + WHITEN_EPS)


def _centred(values: Array, present: Array) -> Array:
    """Each value minus the mean of those present in its row, and 0 where it is missing."""
    # Measuring from a member of the row gives exactly 0 for equal values, unlike a rounded mean.
    shifted = (values - _row_max(values, present > 0)) * present
    return (shifted - row_sum(shifted) / row_sum(present).clip(min=1)) * present


def _std(values: Array, present: Array, ddof: int) -> Array:
    """(rows, 1): the standard deviation of the values present in each row."""
    xp, centred = namespace(values), _centred(values, present)
    size = xp.amax(abs(centred), axis=1, keepdims=True)
    unit = _divide(centred, size)  # keeps the squares of extreme rewards in range
    return size * xp.sqrt(row_sum(unit * unit) / (row_sum(present) - ddof).clip(min=1))


def _divide(values: Array, scale: Array) -> Array:
    """values / scale, where a scale of 0 counts as 1."""
    return values / namespace(values).where(scale == 0, 1.0, scale)


def _row_max(values: Array, among: Array) -> Array:
    """(rows, 1): the largest value where `among` is True, or the row's lowest if it never is."""
    xp = namespace(values)
    lowest = xp.amin(values, axis=1, keepdims=True)
    return xp.amax(xp.where(among, values, lowest), axis=1, keepdims=True)
