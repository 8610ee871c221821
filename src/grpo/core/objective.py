"""One objective for the whole GRPO family. It minimises, over tokens,

weight * (factor * surrogate + beta * kl - entropy_coef * entropy)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from grpo.core import peers, rules
from grpo.core.advantages import (
    ADVANTAGES,
    BatchRewards,
    combine_rewards,
    read_rewards,
    soft_length_penalty,
    zero_variance_groups,
)
from grpo.core.arrays import (
    Array,
    as_like,
    cap,
    indicator,
    namespace,
    read_mask,
    read_rows,
    row_sum,
    sort,
    stop_gradient,
)
from grpo.core.loss import (
    ESTIMATORS,
    LEVELS,
    SURROGATES,
    k3,
    off_policy_mask,
    read_tokens,
    sampler_correction,
)
from grpo.core.settings import DEFAULTS, PRESETS, Settings

GroupSize = int | Sequence[int] | None  # of every group, or of each in turn
POLICY, KL, ENTROPY = range(3)  # the last axis of the weights


@dataclass(frozen=True, kw_only=True, repr=False)
class Objective(Settings):
    """A GRPO variant: its advantages and its loss. The defaults are those of `grpo_objective`.

    Its methods take numpy, torch or JAX arrays. Results are in the library and on the device of
    the first argument, in float32 or wider.
    """

    def __post_init__(self) -> None:
        for name in DEFAULTS:
            object.__setattr__(self, name, rules.validated(name, getattr(self, name)))
        rules.require_consistent(self)

    def __repr__(self) -> str:
        changed = [name for name, usual in DEFAULTS.items() if getattr(self, name) != usual]
        return f"Objective({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def kl_in_loss(self) -> bool:
        return self.beta > 0 and self.kl != "reward"

    @property
    def kl_in_reward(self) -> bool:
        return self.beta > 0 and self.kl == "reward"

    @classmethod
    def preset(cls, name: str, /, **changes: Any) -> Self:
        """A named method, with any settings changed."""
        if not isinstance(name, str) or name not in PRESETS:
            raise ValueError(f"{name!r} is no preset. Use one of {', '.join(PRESETS)}")
        return cls._from_settings(PRESETS[name], changes)

    @classmethod
    def from_trl(cls, **options: Any) -> Self:
        """From the options of TRL's `GRPOConfig`, with its defaults."""
        return cls._from_settings(peers.trl_settings(options), {})

    @classmethod
    def from_verl(cls, **options: Any) -> Self:
        """From verl's options, by the last part of their names, with its defaults."""
        return cls._from_settings(peers.verl_settings(options), {})

    @classmethod
    def _from_settings(cls, base: dict[str, Any], changes: dict[str, Any]) -> Self:
        """Apply `changes` to `base`, dropping the settings of `base` that then have no effect."""
        changes = {name: rules.validated(name, value) for name, value in changes.items()}
        unused = rules.unused_settings(Settings(**base | changes))
        return cls(**{name: value for name, value in base.items() if name not in unused} | changes)

    def advantages(
        self, rewards: Any, *, lengths: Any = None, max_length: int | None = None, kl: Any = None
    ) -> Array:
        """(num_groups, G), from rewards of that shape, or (num_groups, G, J) for J rewards.

        None or NaN is a missing reward. `lengths` counts each answer's tokens. `max_length`, the
        generation limit, turns on the soft length penalty. `kl` is each answer's sum of
        old_logp - ref_logp, which kl="reward" subtracts from the reward, times beta.
        """
        if self.advantage == "external":
            raise ValueError(
                "This objective has no advantage of its own. Give it one, or for verl an "
                "adv_estimator such as 'grpo': its default, gae, needs a critic"
            )
        return ADVANTAGES[self.advantage](net_rewards(self, rewards, lengths, max_length, kl), self)

    def weights(
        self,
        mask: Any,
        *,
        truncated: Any = None,
        entropy: Any = None,
        group_size: GroupSize = None,
    ) -> Array:
        """(N, L, 3): each token's share of the surrogate, the KL and the entropy bonus.

        Compute them on the whole batch, then pass each micro-batch's rows of them to `loss`.
        The micro-batches' losses and gradients then add up to the whole batch's.
        """
        like = read_rows("mask", mask)
        scored = read_mask(mask, like, truncated if self.mask_truncated else None)
        return token_weights(self, indicator(scored, like), entropy, group_size)

    def loss(
        self, logp: Any, old_logp: Any, ref_logp: Any, advantages: Any, mask: Any, **extras: Any
    ) -> Array:
        """The value to minimise. It has a gradient in `logp` and `entropy` alone.

        The log-probabilities and `mask` are (N, L), and `advantages` is (N,) or (N, L).
        `ref_logp` may be None if the loss has no KL term. The extras, for the settings that read
        them: `truncated` (N,), `entropy` (N, L), `sampler_logp` (N, L), `group_size`, and
        `weights` for a micro-batch.
        """
        return self._evaluate(logp, old_logp, ref_logp, advantages, mask, **extras)[0]

    def loss_and_grad(
        self, logp: Any, old_logp: Any, ref_logp: Any, advantages: Any, mask: Any, **extras: Any
    ) -> tuple[Array, Array]:
        """(loss, d loss / d logp) by the analytic derivative, which needs no autograd."""
        loss, grad = self._evaluate(logp, old_logp, ref_logp, advantages, mask, **extras)
        return loss, stop_gradient(grad)

    def diagnostics(
        self,
        logp: Any,
        old_logp: Any,
        ref_logp: Any,
        advantages: Any,
        mask: Any,
        *,
        rewards: Any = None,
    ) -> dict[str, Array]:
        """Scalars to log, over the tokens of `mask`: the clip fractions and the ratio's range.

        With `ref_logp` there is also "kl", and with `rewards` also "tied_fraction".
        """
        logp = stop_gradient(read_rows("logp", logp))
        reference = logp if ref_logp is None else ref_logp
        t = read_tokens(logp, old_logp, reference, None, advantages, read_mask(mask, logp))
        xp, count = t.xp, indicator(t.scored, logp).sum()
        ratio = LEVELS[self.level](t, self)
        term = SURROGATES[self.surrogate].function(t, ratio.value, self)
        clipped = (t.advantages != 0) & (term.clipped | ratio.clipped)
        rose = t.log_ratio > 0 if self.level == "geometric" else ratio.value > 1

        def mean(values: Array) -> Array:
            return (values * indicator(t.scored, logp)).sum() / count.clip(min=1)

        found = {
            "clip_fraction": mean(clipped),
            "clip_fraction_low": mean(clipped & ~rose),
            "clip_fraction_high": mean(clipped & rose),
            "ratio_min": xp.where(t.scored | (count == 0), ratio.value, np.inf).min(),
            "ratio_max": xp.where(t.scored | (count == 0), ratio.value, 0.0).max(),
        }
        if ref_logp is not None:
            found["kl"] = mean(k3(cap(t.ref_gap)))
        if rewards is not None:
            batch = read_rewards(self, rewards, None)
            zero_variance = indicator(zero_variance_groups(batch), batch.total[:, 0])
            found["tied_fraction"] = zero_variance.mean()
        return found

    def _evaluate(
        self,
        logp: Any,
        old_logp: Any,
        ref_logp: Any,
        advantages: Any,
        mask: Any,
        *,
        weights: Any = None,
        truncated: Any = None,
        entropy: Any = None,
        sampler_logp: Any = None,
        group_size: GroupSize = None,
    ) -> tuple[Array, Array]:
        """(loss, d loss / d logp)."""
        logp = read_rows("logp", logp)
        scored = read_mask(mask, logp, truncated if self.mask_truncated else None)
        if weights is None:
            weights = token_weights(self, indicator(scored, logp), entropy, group_size)
        weights = stop_gradient(as_like("weights", weights, logp, (*logp.shape, 3)))
        scored = scored & (weights[..., KL] > 0)
        weights = weights * scored[..., None]
        reference = ref_logp if self.kl_in_loss else logp
        t = read_tokens(logp, old_logp, reference, sampler_logp, advantages, scored)

        ratio, surrogate = LEVELS[self.level](t, self), SURROGATES[self.surrogate]
        term = surrogate.function(t, ratio.value, self)
        share = weights[..., POLICY] * off_policy_mask(t, self)
        if not surrogate.corrects_itself:
            share = share * sampler_correction(t, self)
        loss, grad = (share * term.loss).sum(), share * term.slope
        if surrogate.through_ratio:
            grad = ratio.pull_back(grad)

        if self.kl_in_loss:
            kl, slope = ESTIMATORS[self.kl](t)
            share = self.beta * weights[..., KL]
            loss, grad = loss + (share * kl).sum(), grad + share * slope
        if self.entropy_coef:
            entropy = t.xp.where(scored, as_like("entropy", entropy, logp), 0.0)
            loss = loss - self.entropy_coef * (weights[..., ENTROPY] * entropy).sum()
        return loss, grad


def net_rewards(
    o: Objective, rewards: Any, lengths: Any, max_length: int | None, kl: Any
) -> BatchRewards:
    """The weighted rewards, less any length penalty and KL cost: what advantages are made of."""
    batch = read_rewards(o, rewards, lengths)
    costs = []
    if o.soft_length_share and max_length is not None:
        if not rules.is_number(max_length) or not max_length > 0:
            raise ValueError(f"max_length is {max_length!r}; it must be a number above 0")
        share = o.soft_length_share
        costs.append(soft_length_penalty(batch.scored_lengths, max_length, share))
    if o.kl_in_reward:
        costs.append(o.beta * stop_gradient(as_like("kl", kl, batch.total)))
    # An answer with no reward gets no cost either, so it still counts as missing.
    parts = [(-1.0, batch.xp.where(batch.present > 0, cost, np.nan)) for cost in costs]
    return combine_rewards(batch.parts + parts, lengths)


def token_weights(s: Settings, mask: Array, entropy: Any, group_size: GroupSize) -> Array:
    """(N, L, 3): the weights of the surrogate, the KL and the entropy bonus.

    Only these depend on the whole batch. Given them, the losses of micro-batches simply add.
    `mask` holds 1.0 and 0.0. The KL's weight is above 0 on every scored token.
    """

    def weights_of(aggregation: str) -> Array:
        name = s.aggregation if aggregation == "same" else aggregation
        return mask / _divisor(name, mask, s.length_constant, group_size)

    kept = mask
    if s.entropy_quantile < 1:
        entropy = stop_gradient(as_like("entropy", entropy, mask))
        kept = _high_entropy_mask(entropy, mask, s.entropy_quantile)
    if s.entropy_aggregation == "kept_token_mean":  # over the tokens that the quantile keeps
        bonus = kept / kept.sum().clip(min=1)
    else:
        bonus = weights_of(s.entropy_aggregation)
    parts = [weights_of(s.aggregation) * kept, weights_of(s.kl_aggregation), bonus]
    return namespace(mask).stack(parts, axis=-1)


def _divisor(name: str, mask: Array, constant: float | None, group_size: GroupSize) -> Array:
    """What the aggregation `name` divides a token's loss by: a scalar, or (N, 1)."""
    rows, width = mask.shape
    if name == "sequence_mean":
        return rows * row_sum(mask).clip(min=1)
    if name == "token_mean":
        return mask.sum().clip(min=1)
    if name == "prompt_mean":
        if isinstance(group_size, list | tuple):
            return len(group_size) * _uneven_group_tokens(mask, group_size).clip(min=1)
        if not isinstance(group_size, int | np.integer) or group_size < 1 or rows % group_size:
            raise ValueError(
                f"group_size is {group_size!r}; prompt_mean needs one that divides the {rows} rows"
            )
        lengths = row_sum(mask).reshape(-1, group_size)
        group_tokens = row_sum(lengths) * namespace(mask).ones_like(lengths)
        return rows // group_size * group_tokens.reshape(-1, 1).clip(min=1)
    return {"constant": rows * (constant or width), "sequence_sum": rows, "token_sum": 1}[name]


def _uneven_group_tokens(mask: Array, sizes: Sequence[int]) -> Array:
    """(N, 1): the scored tokens of each row's group."""
    if not all(isinstance(n, int | np.integer) and n > 0 for n in sizes) or sum(sizes) != len(mask):
        raise ValueError(f"group_size is {sizes!r}; its sizes must add up to the {len(mask)} rows")
    xp, lengths = namespace(mask), row_sum(mask)
    groups = [lengths[start:end] for start, end in pairwise([0, *accumulate(sizes)])]
    return xp.concatenate([group.sum() * xp.ones_like(group) for group in groups])


def _high_entropy_mask(entropy: Array, mask: Array, share: float) -> Array:
    """1.0 on the scored tokens at or above the (1 - share) quantile of their entropies."""
    xp = namespace(mask)
    rising = sort(xp.where(mask > 0, entropy, math.inf).reshape(-1))
    ranks = xp.ones_like(rising, dtype=xp.int32).cumsum(0) - 1  # float32 stops counting at 2**24
    # An interpolated quantile keeps the same tokens as the next entropy up. Rounding must not
    # push a whole-numbered index past its rank.
    index = (1 - share) * (mask.sum() - 1)
    index = index - 2 * xp.finfo(mask.dtype).eps * mask.sum()
    threshold = xp.where(ranks >= index, rising, math.inf).min()
    return indicator(~(entropy < threshold), mask) * mask
