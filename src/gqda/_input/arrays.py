"""Conversion to NumPy arrays, and the tables of dense, sparse and array API arrays."""

import math
from collections.abc import Sequence
from operator import length_hint
from typing import Any

import numpy as np

from gqda._input.array_adapters import ArrayAdapter, get_array_adapter
from gqda._input.conversion import as_float_array, check_real_dtype, is_native_float
from gqda._input.limits import check_feature_count
from gqda._input.predicates import is_instance_of
from gqda._input.table import Table, make_table
from gqda._types import Array, Names

_COLUMNAR_ATTRIBUTES = (
    "columns",  # a data frame
    "__arrow_c_stream__",  # an Arrow-compatible column
    "__arrow_c_array__",
    "divisions",  # a Dask series
)


def is_columnar(value: object) -> bool:
    """Whether `value` is a data frame or a column that `frames` reads. Imports no Narwhals."""
    if is_instance_of(value, "pandas", "Series") or is_instance_of(value, "xarray", "DataArray"):
        return False  # these export Arrow too, but are read as arrays with labelled axes
    # Look on the type, as reading the attribute of a lazy frame would start a computation.
    return any(hasattr(type(value), attribute) for attribute in _COLUMNAR_ATTRIBUTES)


def is_sparse(value: object) -> bool:
    """Whether `value` is a sparse matrix or array that converts to SciPy's CSR."""
    return hasattr(type(value), "tocsr")


def as_array(values: Any, name: str) -> Array:
    """Convert `values` to a NumPy array of any dtype, without a copy if possible.

    Masked and null values stay missing, so the result may be a masked array. `name` identifies the
    argument in errors.
    """
    if type(values) is np.ndarray:
        return values
    if type(values) is not list:
        if adapter := get_array_adapter(values):
            return adapter.to_host(values)
        if is_sparse(values):
            raise TypeError(f"{name} must be dense, but it is sparse; pass {name}.toarray().")
        if is_columnar(values):
            from gqda._input import frames

            return frames.convert_to_array(values, name)
        if hasattr(values, "__dlpack__") and not hasattr(values, "__array__"):
            return np.from_dlpack(values)
    try:
        array = np.asanyarray(values)
    except ValueError as error:
        raise make_ragged_error(name, [length_hint(row) for row in values]) from error
    return array if hasattr(array, "mask") else np.asarray(array)


def make_ragged_error(name: str, row_sizes: Sequence[int]) -> ValueError:
    """Create the error for the argument `name`, whose rows have the unequal `row_sizes`."""
    message = f"{name} must be rectangular, but its rows differ in length"
    for row, size in enumerate(row_sizes):
        if size != row_sizes[0]:
            return ValueError(
                f"{message}: row {row} has {size} values and row 0 has {row_sizes[0]}."
            )
    return ValueError(f"{message}.")


def slice_flattened_rows(array: Array, n_axes: int, start: int, stop: int) -> Array:
    """Return rows start:stop of `array`, with its first `n_axes` flattened into one.

    Copies at most those rows.
    """
    shape = array.shape[:n_axes]
    strides = array.strides[:n_axes]
    reshape_is_view = all(strides[i - 1] == strides[i] * shape[i] for i in range(1, n_axes))
    if reshape_is_view or not array.size:
        return array.reshape(math.prod(shape), *array.shape[n_axes:])[start:stop]
    rows: Array = array[np.unravel_index(np.arange(start, stop), shape)]
    return rows


def make_array_table(array: Array, names: Names | None = None) -> Table:
    """Create the table of the NumPy `array` of shape (..., p), with the column `names`."""
    check_real_dtype(array.dtype, "X")
    if array.ndim > 2:

        def read_block(start: int, stop: int) -> Array:
            return as_float_array(slice_flattened_rows(array, array.ndim - 1, start, stop), "X")

        is_view = is_native_float(array) and array.flags.c_contiguous
        return make_table(read_block, array.shape, names, copies_on_read=not is_view)
    rows = array if array.ndim == 2 else array[None]
    return make_table(
        lambda start, stop: as_float_array(rows[start:stop], "X"),
        array.shape,
        names,
        copies_on_read=not is_native_float(array),
    )


def make_adapter_table(adapter: ArrayAdapter) -> Table:
    """Create the table of `adapter.array`: a view if possible, else copied to the host by block."""
    view = adapter.get_numpy_view()
    if view is not None:
        return make_array_table(view)
    is_complex = "complex" in str(adapter.array.dtype)
    check_real_dtype(np.dtype(complex if is_complex else float), "X")

    def read_block(start: int, stop: int) -> Array:
        with adapter.make_compute_context():
            return as_float_array(adapter.to_host(adapter.slice_rows(start, stop)), "X")

    return make_table(read_block, tuple(adapter.array.shape))


def make_sparse_table(matrix: Any) -> Table:
    """Create the table of the sparse `matrix` of shape (..., p), which is converted to CSR."""
    shape = matrix.shape
    check_feature_count(shape[-1])  # converting some formats allocates memory for every column
    rows = matrix.reshape((math.prod(shape[:-1]), shape[-1])).tocsr()
    table = make_table(lambda start, stop: as_float_array(rows[start:stop].toarray(), "X"), shape)
    return table._replace(sparse_rows=rows)
