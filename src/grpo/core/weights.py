"""Each token's weight in the loss, which is how the tokens are averaged.

Only the weights depend on the whole batch. Given them, the losses of micro-batches simply add.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from grpo.core.arrays import Array, as_like, indicator, namespace, row_sum, sort, stop_gradient
from grpo.core.settings import Settings

AGGREGATIONS = (
    *("sequence_mean", "token_mean", "constant"),
    *("sequence_sum", "token_sum", "prompt_mean"),
)
KEPT_TOKEN_MEAN = "kept_token_mean"  # for the entropy bonus: over what `entropy_quantile` keeps

GroupSize = int | Sequence[int] | None  # of every group, or of each in turn
POLICY, KL, ENTROPY = range(3)  # the last axis of the weights


def token_weights(s: Settings, mask: Array, entropy: Any, group_size: GroupSize) -> Array:
    """(N, L, 3): the weights of the surrogate, the KL and the entropy bonus.

    `mask` holds 1.0 and 0.0. The KL's weight is above 0 on every scored token.
    """

    def weights_of(aggregation: str) -> Array:
        name = s.aggregation if aggregation == "same" else aggregation
        return mask / _divisor(name, mask, s.length_constant, group_size)

    kept = mask
    if s.entropy_quantile < 1:
        entropy = stop_gradient(as_like("entropy", entropy, mask))
        kept = _high_entropy_mask(entropy, mask, s.entropy_quantile)
    if s.entropy_aggregation == KEPT_TOKEN_MEAN:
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
    # push a whole-numbered place past its rank.
    place = (1 - share) * (mask.sum() - 1)
    place = place - 2 * xp.finfo(mask.dtype).eps * mask.sum()
    threshold = xp.where(ranks >= place, rising, math.inf).min()
    return indicator(~(entropy < threshold), mask) * mask
