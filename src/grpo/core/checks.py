"""Input checks for formulas.py. They give float64, or a ValueError that names the argument."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grpo.core.arrays import Floats, to_numpy


def finite(name: str, value: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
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


def gap(logp: ArrayLike, ref_logp: ArrayLike) -> Floats:
    """ref_logp - logp. Both must be finite; checking their difference takes one pass, not two."""
    logp = _floats("logp", logp, None)
    ref_logp = _floats("ref_logp", ref_logp, logp.shape)
    with np.errstate(invalid="ignore"):
        difference: Floats = ref_logp - logp
    if not np.isfinite(difference).all():
        finite("logp", logp)
        finite("ref_logp", ref_logp)
    return difference


def non_negative(name: str, value: float) -> float:
    if type(value) is float and 0 <= value < math.inf:
        return value
    number = float(finite(name, value, shape=()))
    if number < 0:
        raise ValueError(f"{name} is {value}; it must be 0 or more")
    return number


def rewards(value: ArrayLike) -> Floats:
    array = finite("rewards", value)
    if array.ndim != 2 or array.shape[1] == 0:
        raise ValueError(
            f"rewards has shape {array.shape}; it must be (num_groups, G), with G at least 1"
        )
    return array


def valid_tokens(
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
            finite(name, np.where(valid, arrays[name], 0))
    return lengths, log_ratio, ref_gap


def _floats(name: str, value: ArrayLike, shape: tuple[int, ...] | None) -> Floats:
    array = to_numpy(name, value).astype(np.float64, copy=False)
    if shape is not None:
        _require_shape(name, array, shape)
    return array


def _require_shape(name: str, array: NDArray[np.generic], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; it must be {shape}")
