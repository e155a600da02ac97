"""Conversion of NumPy arrays of any dtype to the floats that the kernels read."""

from typing import Any

import numpy as np

from gqda._input.predicates import is_missing
from gqda._types import Array

_DTYPE_KIND_DESCRIPTIONS = {
    "c": "complex numbers",
    "m": "time spans",
    "M": "dates",
    "V": "structured records",
}
_ENCODE_REMEDY = (
    "Encode text or categories as numbers first, as pandas.get_dummies and scikit-learn's "
    "OneHotEncoder do."
)


def check_real_dtype(dtype: np.dtype[Any], name: str) -> None:
    """Raise TypeError, for the argument `name`, unless `dtype` is real-valued or object."""
    # can_cast accepts ml_dtypes' bfloat16, whose kind is "V".
    if dtype.kind in "biufO" or np.can_cast(dtype, np.longdouble):
        return
    if dtype.kind in _DTYPE_KIND_DESCRIPTIONS:
        raise _make_not_real_error(name, f"{_DTYPE_KIND_DESCRIPTIONS[dtype.kind]}.")
    raise _make_not_real_error(name, f"text. {_ENCODE_REMEDY}")


def is_native_float(array: Array) -> bool:
    """Whether `array` is an aligned float32 or float64 base ndarray in native byte order."""
    return (
        type(array) is np.ndarray
        and array.dtype.char in "df"
        and array.dtype.isnative
        and array.flags.aligned
    )


def as_float_array(array: Array, name: str) -> Array:
    """Convert `array` to native float32 or float64, with NaN for each masked or null value.

    Copies only if necessary. `name` identifies the argument in errors.
    """
    if is_native_float(array):
        return array
    check_real_dtype(array.dtype, name)
    if hasattr(array, "mask"):
        return np.where(array.mask, np.nan, as_float_array(np.ma.filled(array, 0), name))
    if array.dtype.kind == "O":
        return _convert_object_array(array, name)
    with np.errstate(over="ignore"):  # a long double beyond float64's range becomes infinity
        return array.astype(np.float32 if array.dtype.itemsize <= 2 else np.float64)


def _convert_object_array(array: Array, name: str) -> Array:
    """Convert an object array to float64. Strings are rejected, even if they parse as numbers."""

    def convert_value(value: Any) -> float:
        if is_missing(value):
            return np.nan
        if isinstance(value, str | bytes):
            raise _make_not_real_error(name, f"text: {value!r:.60}. {_ENCODE_REMEDY}")
        is_number = hasattr(value, "__float__") and not getattr(value, "ndim", 0)
        if not is_number or isinstance(value, complex | np.complexfloating):
            raise _make_not_real_error(name, f"a {type(value).__name__}: {value!r:.60}.")
        try:
            return float(value)
        except OverflowError:
            return np.inf

    return np.fromiter(map(convert_value, array.flat), np.float64, array.size).reshape(array.shape)


def _make_not_real_error(name: str, actual: str) -> TypeError:
    return TypeError(f"{name} must hold real numbers, but it holds {actual}")
