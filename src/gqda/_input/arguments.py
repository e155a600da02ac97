"""Validation of scalar options, numeric arrays and sample weights.

In each function, `name` identifies the argument in errors.
"""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from gqda._input.arrays import as_array
from gqda._input.conversion import as_float_array
from gqda._input.formatting import format_values
from gqda._types import Array, Floats


def check_choice(value: object, name: str, choices: Collection[object]) -> None:
    """Raise ValueError unless `value` is a string or an integer in `choices`."""
    if not isinstance(value, str | Integral) or value not in choices:
        raise ValueError(f"{name} must be one of {format_values(choices)}, not {value!r}.")


def check_nan_policy(nan_policy: object) -> bool:
    """Validate `nan_policy`, and return whether it is "omit"."""
    check_choice(nan_policy, "nan_policy", ("raise", "omit"))
    return nan_policy == "omit"


def check_integer(value: Any, name: str, minimum: int) -> int:
    """Return `value` as an int. It must be an integer, not a bool, of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def check_fraction(value: Any, name: str) -> float:
    """Return `value` as a float. It must be a real number, not a bool, in [0, 1]."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number from 0 to 1, not {value!r}.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}.")
    return float(value)


def check_flag(value: Any, name: str) -> bool:
    """Return the Python or NumPy bool `value` as a bool. The caller handles None."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True, False or None, not {value!r}.")
    return bool(value)


def as_real_array(values: Any, name: str, *, finite: bool = True) -> Array:
    """Convert `values` to a native float array, which may share memory with it.

    Float32 is kept, and every other dtype becomes float64. If `finite`, NaN and infinity raise
    ValueError.
    """
    array = as_array(values, name)
    floats = as_float_array(array, name)
    if array.dtype.char != "f":
        floats = floats.astype(np.float64, copy=False)
    if finite and not np.isfinite(floats).all():
        entry = _format_first_entry(floats, ~np.isfinite(floats))
        raise ValueError(f"{name} must be finite, but {entry}.")
    return floats


def check_non_negative(
    values: Any, name: str, shape: tuple[int, ...], shape_description: str
) -> Floats:
    """Return `values` as a contiguous float64 array, which must be finite, ≥ 0 and of `shape`."""
    array = as_real_array(values, name)
    if array.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, {shape_description}, but has {array.shape}."
        )
    if (array < 0).any():
        entry = _format_first_entry(array, array < 0)
        raise ValueError(f"{name} must not be negative, but {entry}.")
    return np.ascontiguousarray(array, dtype=np.float64)


def check_weights(weights: Any, n_rows: int) -> Floats | None:
    """Return the sample `weights` with shape (n_rows,), or None. A scalar is broadcast."""
    if weights is None:
        return None
    if isinstance(weights, Real):
        weights = np.full(n_rows, weights)
    return check_non_negative(weights, "sample_weight", (n_rows,), "one weight for each row")


def _format_first_entry(array: Array, mask: Array) -> str:
    """Format the first entry of `array` where `mask` is true, as "entry [3] is NaN"."""
    index = [int(i) for i in np.unravel_index(mask.argmax(), mask.shape)]
    value = array[tuple(index)]
    return f"entry {index} is {'NaN' if np.isnan(value) else value}"
