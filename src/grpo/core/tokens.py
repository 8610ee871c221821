"""The arguments of a loss, checked and with their padding set to 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo.core.arrays import (
    Array,
    as_floats,
    as_like,
    indicator,
    namespace,
    row_sum,
    stop_gradient,
)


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


def read_rows(name: str, value: Any) -> Array:
    """Convert to floats, and require a non-empty (N, L) array."""
    array = as_floats(name, value)
    if array.ndim != 2 or 0 in array.shape:
        shape = tuple(array.shape)
        raise ValueError(f"{name} has shape {shape}; it must be (N, L), with both at least 1")
    return array


def read_mask(mask: Any, like: Array, truncated: Any = None) -> Array:
    """(N, L) bool: the tokens that count in the loss. A `truncated` row has none."""
    values = as_like("mask", mask, like)
    # Values can be checked on numpy alone: a compiled function has none, and a GPU would wait.
    if namespace(values) is np and ((values != 0) & (values != 1)).any():
        raise ValueError("mask must hold only True and False, or 1 and 0")
    if truncated is None:
        return values != 0
    return (values != 0) & (as_like("truncated", truncated, like, (len(like),)) == 0)[:, None]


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
