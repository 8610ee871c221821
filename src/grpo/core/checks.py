"""Turn the core's arguments into float64 arrays, or raise a ValueError that names the argument."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def finite(name: str, value: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
    """An array with no NaN or infinity, of the given shape if there is one."""
    array = _floats(name, value, shape)
    is_finite = np.isfinite(array)
    if not is_finite.all():
        index = [int(i) for i in np.argwhere(~is_finite)[0]]
        raise ValueError(f"{name}{index or ''} is {array[tuple(index)]}; it must be finite")
    return array


def non_negative(name: str, value: float) -> float:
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


def valid_tokens(mask: ArrayLike, **logps: ArrayLike) -> tuple[NDArray[np.bool_], list[Floats]]:
    """The (N, L) mask, and each of `logps` with 0 in its padding, before any arithmetic sees it."""
    arrays = {name: _numbers(name, value) for name, value in {**logps, "mask": mask}.items()}
    shapes = [array.shape for array in arrays.values()]
    shape = max(shapes, key=shapes.count)  # so that an error names the odd one out
    if len(shape) != 2 or shape[0] == 0:
        names = ", ".join(name for name, array in arrays.items() if array.shape == shape)
        raise ValueError(f"{names}: the shape is {shape}; it must be (N, L), with N at least 1")
    for name, array in arrays.items():
        _require_shape(name, array, shape)

    valid = arrays["mask"].astype(bool, copy=False)
    if (valid != arrays["mask"]).any():
        raise ValueError("mask must hold only True and False, or 1 and 0")
    has_token = valid.any(axis=1)
    if not has_token.all():
        raise ValueError(f"mask[{has_token.argmin()}] has no valid token; each answer needs one")
    return valid, [finite(name, np.where(valid, arrays[name], 0)) for name in logps]


def _floats(name: str, value: ArrayLike, shape: tuple[int, ...] | None) -> Floats:
    array = _numbers(name, value).astype(np.float64, copy=False)
    if shape is not None:
        _require_shape(name, array, shape)
    return array


def _numbers(name: str, value: ArrayLike) -> NDArray[np.generic]:
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O":  # Fractions and huge ints convert; None becomes NaN
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _require_shape(name: str, array: NDArray[np.generic], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; it must be {shape}")
