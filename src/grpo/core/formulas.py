"""GRPO's three formulas (Shao et al., 2024, arXiv:2402.03300), computed in float64."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grpo.core.arrays import Floats, row_sum, to_numpy
from grpo.core.loss import k3


def group_advantages(rewards: ArrayLike, eps: float = 1e-8) -> Floats:
    """A_i = (r_i - mean) / (std + eps), with the population std of each group.

    `rewards` and the result are (num_groups, G). A zero-variance group gives exactly 0.
    """
    r = _finite("rewards", rewards)
    if r.ndim != 2 or r.shape[1] == 0:
        raise ValueError(
            f"rewards has shape {r.shape}; it must be (num_groups, G), with G at least 1"
        )
    eps, size = _non_negative("eps", eps), r.shape[1]

    # Scaling by a power of two is exact, and keeps the squares of extreme rewards in range.
    scale = np.ldexp(1.0, -np.frexp(abs(r).max(axis=1, keepdims=True, initial=2.0**-901))[1])
    r = r * scale
    # Measuring from the first reward gives exactly 0 for equal rewards, unlike a rounded mean.
    r = r - r[:, :1]
    centred = r - row_sum(r) / size
    spread = np.sqrt(row_sum(centred * centred) / size) + eps * scale
    advantages: Floats = centred / np.where(spread > 0, spread, 1.0)
    return advantages


def kl_k3(logp: ArrayLike, ref_logp: ArrayLike) -> Floats:
    """Per token, exp(d) - d - 1 with d = ref_logp - logp. The result has the inputs' shape."""
    return np.asarray(k3(_ref_gap(logp, ref_logp)))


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
    # From here on, an array holds the valid tokens alone, answer after answer.
    lengths, log_ratio, ref_gap = _valid_tokens(mask, logp, old_logp, ref_logp)
    a = _finite("advantages", advantages, shape=lengths.shape)
    clip_eps, beta = _non_negative("clip_eps", clip_eps), _non_negative("beta", beta)

    # The min() caps the ratio from above where A >= 0, and from below where A < 0. Capping its
    # logarithm means that exp() never overflows on a token that is clipped anyway.
    good = (a >= 0).repeat(lengths)
    np.minimum(log_ratio, math.log1p(clip_eps), out=log_ratio, where=good)
    if clip_eps < 1:
        np.maximum(log_ratio, math.log1p(-clip_eps), out=log_ratio, where=~good)

    terms = np.exp(log_ratio, out=log_ratio)
    terms *= a.repeat(lengths)
    if beta:
        terms -= beta * k3(ref_gap)
    terms *= (1 / lengths / len(lengths)).repeat(lengths)
    return float(terms.sum())


# Input checks. They give float64, or a ValueError that names the argument.


def _finite(name: str, value: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
    """Convert to float64. Refuse NaN, infinity, and any shape but `shape` if that is given."""
    array = _floats(name, value, shape)
    is_finite = np.isfinite(array)
    if not is_finite.all():
        index = [int(i) for i in np.argwhere(~is_finite)[0]]
        found = (
            "masked"
            if np.ma.getmaskarray(np.ma.asarray(value))[tuple(index)]
            else array[tuple(index)]
        )
        raise ValueError(f"{name}{index or ''} is {found}; it must be finite")
    return array


def _ref_gap(logp: ArrayLike, ref_logp: ArrayLike) -> Floats:
    """ref_logp - logp. Both must be finite; checking their difference takes one pass, not two."""
    logp = _floats("logp", logp)
    ref_logp = _floats("ref_logp", ref_logp, logp.shape)
    with np.errstate(invalid="ignore"):
        difference: Floats = ref_logp - logp
    if not np.isfinite(difference).all():
        _finite("logp", logp)
        _finite("ref_logp", ref_logp)
    return difference


def _non_negative(name: str, value: float) -> float:
    if type(value) is float and 0 <= value < math.inf:
        return value
    number = float(_finite(name, value, shape=()))
    if number < 0:
        raise ValueError(f"{name} is {value}; it must be 0 or more")
    return number


def _valid_tokens(
    mask: ArrayLike, logp: ArrayLike, old_logp: ArrayLike, ref_logp: ArrayLike
) -> tuple[NDArray[np.int32], Floats, Floats]:
    """Check the (N, L) inputs and drop their padding.

    Returns each answer's length, (N,), then logp - old_logp and ref_logp - logp as 1-D arrays of
    the valid tokens.
    """
    logps = {"logp": logp, "old_logp": old_logp, "ref_logp": ref_logp}
    arrays = {name: to_numpy(name, value) for name, value in {**logps, "mask": mask}.items()}
    shapes = [array.shape for array in arrays.values()]
    shape = max(shapes, key=shapes.count)  # so that an error names the odd one out
    if len(shape) != 2 or shape[0] == 0:
        names = ", ".join(name for name, array in arrays.items() if array.shape == shape)
        raise ValueError(f"{names}: the shape is {shape}; it must be (N, L), with N at least 1")
    for name, array in arrays.items():
        _require_shape(name, array, shape)

    valid = arrays["mask"].astype(bool, copy=False)
    if valid is not arrays["mask"] and (valid != arrays["mask"]).any():
        raise ValueError("mask must hold only True and False, or 1 and 0")
    lengths = valid.sum(axis=1, dtype=np.int32)
    if not lengths.all():
        raise ValueError(f"mask[{lengths.argmin()}] has no valid token; each answer needs one")

    new, log_ratio, ref_gap = (arrays[name][valid].astype(float, copy=False) for name in logps)
    with np.errstate(invalid="ignore"):  # in place: at these sizes, a new array costs the most
        np.subtract(new, log_ratio, out=log_ratio)
        ref_gap -= new
    if not (np.isfinite(log_ratio).all() and np.isfinite(ref_gap).all()):
        for name in logps:
            _finite(name, np.where(valid, arrays[name], 0))
    return lengths, log_ratio, ref_gap


def _floats(name: str, value: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
    array = to_numpy(name, value).astype(np.float64, copy=False)
    if shape is not None:
        _require_shape(name, array, shape)
    return array


def _require_shape(name: str, array: NDArray[np.generic], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; it must be {shape}")
