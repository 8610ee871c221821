"""The inputs that the audit feeds to a loss, and the shrinking of one that fails."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from grpo.core.arrays import Floats

LOGPS = ("logp", "old_logp", "ref_logp")
ARGUMENTS = (*LOGPS, "advantages", "mask")


@dataclass(frozen=True)
class LossInputs:
    """A loss's arguments: `advantages` is (N,), the others are (N, L)."""

    logp: Floats
    old_logp: Floats
    ref_logp: Floats
    advantages: Floats
    mask: Floats
    dtype: str | None = None  # to pass the log-probabilities as; None: the widest the loss takes

    @property
    def arrays(self) -> list[Floats]:
        return [getattr(self, name) for name in ARGUMENTS]

    @property
    def drift(self) -> float:
        """The largest |logp - old_logp| on a scored token."""
        return float(abs((self.logp - self.old_logp) * self.mask).max())

    def with_advantages(self, advantages: ArrayLike) -> Self:
        return replace(self, advantages=np.zeros(len(self.mask)) + np.asarray(advantages))

    def with_padding(self, value: float) -> Self:
        return self._map(lambda logps: np.where(self.mask, logps, value))

    def widened(self, columns: int = 1) -> Self:
        """The same answers, followed by more padding."""
        widths = ((0, 0), (0, columns))
        wide = self._map(lambda logps: np.pad(logps, widths))
        return replace(wide, mask=np.pad(self.mask, widths))

    def rows(self, index: ArrayLike) -> Self:
        logp, old_logp, ref_logp, advantages, mask = (a[np.asarray(index)] for a in self.arrays)
        return type(self)(logp, old_logp, ref_logp, advantages, mask, self.dtype)

    def columns(self, index: ArrayLike) -> Self:
        kept = np.asarray(index)
        return replace(self._map(lambda logps: logps[:, kept]), mask=self.mask[:, kept])

    def _map(self, change: Callable[[Floats], Floats]) -> Self:
        logp, old_logp, ref_logp = map(change, self.arrays[:3])
        return replace(self, logp=logp, old_logp=old_logp, ref_logp=ref_logp)


def token(
    advantage: float, drift: float = 0, gap: float = 0, logp: float | None = None
) -> LossInputs:
    """One answer of one token, with logp - old_logp = drift and ref_logp - logp = gap."""
    if logp is None:
        logp = -0.5 + min(drift, 0, -gap)  # so that all three are below 0
    x = np.full((1, 1), float(logp))
    return LossInputs(x, x - drift, x + gap, np.full(1, float(advantage)), np.ones((1, 1)))


def ragged(rows: int, width: int, spread: float, seed: int = 0, holes: bool = False) -> LossInputs:
    """Answers of unequal length, with both advantage signs and ordinary numbers in the padding.

    logp - old_logp is within `spread`, and leans one way in each row to move sequence ratios too.
    """
    random, shape = np.random.default_rng(seed), (rows, width)
    mask = np.arange(width) < random.permutation(np.linspace(width, 1, rows).round())[:, None]
    drift = spread * (random.uniform(-0.5, 0.5, shape) + random.uniform(-0.5, 0.5, (rows, 1)))
    old_logp = random.uniform(-5, -0.1, shape).round(2) - spread
    logp = (old_logp + drift).round(7)
    ref_logp = (logp + random.uniform(-1.5, 1.5, shape)).round(3)
    ref_logp = np.where(ref_logp < 0, ref_logp, (logp - 0.7).round(3))
    signs = np.where(random.permutation(rows) % 2, -1, 1)
    advantages = signs * random.uniform(0.3, 2, rows).round(2)
    mask = random.permuted(mask, axis=1) if holes else mask
    return LossInputs(logp, old_logp, ref_logp, advantages, mask.astype(float))


def ordinary(group: int = 1) -> list[LossInputs]:
    """The batches that every loss must get right. They have few shapes, as JAX compiles each.

    Row counts are multiples of `group`. The spreads reach clip ranges from GSPO's to GMPO's.
    """
    few, many = (-(-rows // group) * group for rows in (6, 12))
    spreads = (0.4, 0, 0.001, 0.006, 0.05, 0.2, 0.8, 1.5, 2.5)
    batches = [ragged(few, 5, spread, seed) for seed, spread in enumerate(spreads)]
    batches += [ragged(few, 5, 0.4, seed=10, holes=True)]
    uneven = np.resize([1, 0, 6, 0.01, 1, 7], few)  # zero-variance groups, and rare rewards
    batches += [batches[0].with_advantages(batches[0].advantages * uneven)]
    batches += [batches[0].with_advantages(sign * abs(batches[0].advantages)) for sign in (1, -1)]
    batches += [ragged(many, 37, spread, seed=11) for spread in (0.002, 0.1, 0.6)]
    # Either term, if small, would hide behind the other.
    batches += [replace(batches[i], ref_logp=batches[i].logp) for i in (0, 2, 6, -1)]
    return batches + [batches[i].with_advantages(0) for i in (0, 6, 9, 15)]


def shrink(batch: LossInputs, fails: Callable[[LossInputs], object]) -> LossInputs:
    """Drop rows and columns from a batch, then round its numbers, while it still fails."""
    while simpler := next(filter(fails, _smaller(batch)), None):
        batch = simpler
    for _ in range(2):  # rounding one number can let another be rounded
        for name in ("advantages", "ref_logp", "old_logp", "logp"):
            for index in list(np.ndindex(getattr(batch, name).shape))[:24]:
                batch = next(filter(fails, _rounder(batch, name, index)), batch)
    return batch


def _smaller(batch: LossInputs) -> Iterator[LossInputs]:
    for size, keep in zip(batch.mask.shape, (batch.rows, batch.columns), strict=True):
        everything = np.arange(size)
        for block in sorted({size - 1, size // 2, 1} - {0, size}, reverse=True):
            for start in range(0, size, block):
                smaller = keep(np.delete(everything, slice(start, start + block)))
                if smaller.mask.any(axis=1).all():
                    yield smaller


def _rounder(batch: LossInputs, name: str, index: tuple[int, ...]) -> Iterator[LossInputs]:
    now = getattr(batch, name)[index]
    first = [np.sign(now), 0] if name == "advantages" else [batch.logp[index], -1]
    for value in (*first[name == "logp" :], *(round(now, digits) for digits in range(5))):
        if value == now:
            return
        changed = {}
        for other in LOGPS if name == "logp" else (name,):  # those equal to logp move with it
            changed[other] = array = getattr(batch, other).copy()
            array[index] = value if array[index] == now else array[index]
        yield replace(batch, **changed)
