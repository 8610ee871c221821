"""Read inputs, and compute alike on numpy, torch and JAX arrays.

The rest of the core uses only operations that the three libraries share. Neither torch nor JAX is
imported: if one of their arrays is passed in, the caller has imported it already.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any
Floats = NDArray[np.float64]

MAX_LOG_GAP = 20.0  # exp() of it is 5e8, whose square still fits float32


def namespace(array: Array) -> Any:
    """The array's library: numpy, torch or jax.numpy. The core calls it `xp`."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and isinstance(array, torch.Tensor):
        return torch
    return jax.numpy if jax is not None and isinstance(array, jax.Array) else np


def stop_gradient(array: Array) -> Array:
    if namespace(array) is np:
        return array
    is_torch = hasattr(array, "detach")
    return array.detach() if is_torch else sys.modules["jax"].lax.stop_gradient(array)


def sort(array: Array) -> Array:
    """Sort a 1-D array in ascending order."""
    return array.sort().values if hasattr(array, "detach") else namespace(array).sort(array)


def to_numpy(name: str, value: Any) -> NDArray[Any]:
    """Require a rectangular array of real numbers. Errors mention `name`."""
    try:
        array = np.asarray(_fill_masked(value))
        if array.dtype.kind in "OV":  # None becomes NaN; V is bfloat16
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _fill_masked(value: Any) -> Any:
    """Replace a masked array's masked entries with NaN. `np.asarray` would expose their values."""
    if isinstance(value, np.ndarray) and hasattr(value, "filled") and np.ma.is_masked(value):
        return np.where(np.ma.getmaskarray(value), np.nan, np.ma.getdata(value))
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        return [_fill_masked(row) for row in value]
    return value


def as_floats(name: str, value: Any) -> Array:
    """Convert to float32 or wider, in the same library. In bfloat16, 1.002 rounds to 1."""
    xp = namespace(value)
    if xp is np:
        array = to_numpy(name, value)
        return array.astype(np.float32 if array.dtype.char in "ef" else np.float64, copy=False)
    dtype = xp.promote_types(value.dtype, xp.float32)
    return value.to(dtype) if hasattr(value, "detach") else value.astype(dtype)


def as_like(name: str, value: Any, like: Array, *shapes: tuple[int, ...]) -> Array:
    """Convert to the library, dtype and device of `like`.

    The shape must be one of `shapes`, or that of `like` if none is given. Errors mention `name`.
    """
    if value is None:
        raise ValueError(f"{name} is missing, and this objective needs it")
    xp = namespace(like)
    if namespace(value) is not xp:
        value = to_numpy(name, value)
    if hasattr(like, "detach"):
        value = value if hasattr(value, "detach") else xp.from_numpy(value.copy())
        array = value.to(device=like.device, dtype=like.dtype)
    else:
        array = xp.asarray(value, dtype=like.dtype)
    shapes = shapes or (tuple(like.shape),)
    if tuple(array.shape) not in shapes:
        allowed = " or ".join(map(str, shapes))
        raise ValueError(f"{name} has shape {tuple(array.shape)}; it must be {allowed}")
    return array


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


def indicator(condition: Array, like: Array) -> Array:
    """1 where the condition holds and 0 elsewhere, in the type of `like`."""
    return condition * namespace(like).ones_like(like)


def row_sum(array: Array) -> Array:
    return array.sum(axis=1, keepdims=True)


def cap(log_gap: Array) -> Array:
    """min(log_gap, MAX_LOG_GAP), so that exp() of it cannot overflow.

    Unlike a clip, it passes the gradient through, so a token past the cap is still corrected.
    """
    at_cap = MAX_LOG_GAP + (log_gap - stop_gradient(log_gap))
    return namespace(log_gap).where(log_gap > MAX_LOG_GAP, at_cap, log_gap)
