"""Array operations that the array API standard lacks."""

import math
from typing import Any


def gather(xp: Any, values: Any, indices: Any) -> Any:
    """Return ``values[indices]``, for `indices` of any shape."""
    selected = xp.take(values, xp.reshape(indices, (math.prod(indices.shape),)), axis=0)
    return xp.reshape(selected, indices.shape + values.shape[1:])


def gather_submatrices(xp: Any, matrix: Any, columns: Any) -> Any:
    """Return the (n, q, q) principal submatrices of a (p, p) `matrix` on the (n, q) `columns`."""
    flat_indices = columns[:, :, None] * matrix.shape[1] + columns[:, None, :]
    return gather(xp, xp.reshape(matrix, (-1,)), flat_indices)


def concat(xp: Any, arrays: list[Any], axis: int) -> Any:
    """Concatenate `arrays`, without copying if there is only one."""
    return xp.concat(arrays, axis=axis) if len(arrays) > 1 else arrays[0]


def prepend_ones(xp: Any, rows: Any) -> Any:
    """Prepend a column of ones to the (n, p) `rows`, so that one product is an affine map."""
    if hasattr(xp, "prepend_ones"):  # ONNX has a single operator for this
        return xp.prepend_ones(rows)
    return concat(xp, [xp.ones_like(rows[:, :1]), rows], axis=1)


def compute_nan_guard(xp: Any, rows: Any) -> Any:
    """Return an (n, 1) column that is 0 for a finite row and NaN for any other."""
    return xp.sum(rows - rows, axis=1, keepdims=True)


def get_dtype_and_device(array: Any) -> dict[str, Any]:
    """Return the keyword arguments that create an array with the dtype and device of `array`."""
    # An array that JAX is tracing has no device.
    return {name: getattr(array, name) for name in ("dtype", "device") if hasattr(array, name)}
