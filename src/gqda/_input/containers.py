"""Dispatch from the type of X to its reader. NumPy converts only inputs that have no names."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gqda._input.array_adapters import get_array_adapter
from gqda._input.arrays import (
    as_array,
    is_columnar,
    is_sparse,
    make_adapter_table,
    make_array_table,
    make_ragged_error,
    make_sparse_table,
)
from gqda._input.column_names import check_column_names
from gqda._input.conversion import as_float_array
from gqda._input.indexes import get_axis_labels
from gqda._input.predicates import is_container, is_instance_of
from gqda._input.records import get_fields, make_fields_table, make_records_table
from gqda._input.schema import Schema
from gqda._input.table import Table, make_table
from gqda._input.vector_columns import check_no_mixed_cells, read_vector_column
from gqda._types import Array

_SCALAR_TYPES = {float, int}
_UNNAMED_ROW_TYPES = {list, tuple, np.ndarray}
# The dtypes of pandas, polars and Arrow that are read without Narwhals. Arrow's "bool" is
# excluded, as `to_tensor` does not support it.
_FAST_PATH_DTYPE_PATTERN = re.compile(
    r"[Ff]loat(32|64)?|double|[Ii]nt(8|16|32|64)|(uint|UInt)(8|16|32)|[Bb]oolean"
)
_SMALL_FRAME_CELLS = 4096  # pandas converts this many faster than it lists their dtypes


def as_table(X: Any, *, any_shape: bool = False, schema: Schema | None = None) -> Table:
    """Convert `X` to a `Table`. Its shape must be (n, p) or, if `any_shape`, (..., p).

    If `schema` is given, the columns are validated against it and put in its order.
    """
    adapter = get_array_adapter(X)
    table = make_adapter_table(adapter) if adapter and X.ndim else make_container_table(X, schema)
    if table is None:
        array = as_array(X, "X")
        if array.ndim == 0:
            raise TypeError(f"X must be an array or a data frame, but it is a {type(X).__name__}.")
        # The conversion may produce a structured array, as it does for an HDF5 dataset.
        table = make_container_table(array, schema) or make_array_table(array)
    if table.leading_shape is not None and not any_shape:
        shape = (*table.leading_shape, table.n_features)
        raise ValueError(f"X must be 2-D (rows by features), but its shape is {shape}.")
    if (
        table.n_features == 0
        and table.leading_shape != ()
        and not (schema and table.has_record_rows)
    ):
        raise ValueError(f"X needs at least one feature, but its shape is {(*table.row_shape, 0)}.")
    return table.align_columns(*schema) if schema else table


def make_container_table(X: Any, schema: Schema | None = None) -> Table | None:
    """Create the table of `X`, or return None if `np.asarray` would convert `X` correctly.

    `schema` only identifies the vector columns. The result is not aligned to it.
    """
    container_type = type(X)
    if container_type is np.ndarray and X.dtype.names is None and X.dtype != object:
        return None
    if container_type is list or container_type is tuple:
        return _make_sequence_table(X, schema)
    if isinstance(X, Table):
        return X
    if container_type is not dict:
        if table := _make_cell_table(X, schema):
            return table
        if is_columnar(X):
            return _make_frame_table(X, schema)
        if is_sparse(X):
            return make_sparse_table(X)
        if is_instance_of(X, "xarray", "Dataset"):
            X = X.to_dataarray("variable").transpose(..., "variable")
        axes = get_axis_labels(X)
        if len(axes) > 1:
            return make_array_table(as_array(X, "X"), check_column_names(axes[-1].tolist()))
    if fields := get_fields(X):
        return make_fields_table(X, fields, schema)
    is_sequence = isinstance(X, Sequence) and not isinstance(X, str | bytes | memoryview)
    return _make_sequence_table(X, schema) if is_sequence else None


def _make_cell_table(X: Any, schema: Schema | None) -> Table | None:
    """Create the table of a 1-D `X` whose cells are vectors or records. Otherwise return None."""
    if getattr(X, "ndim", 1) != 1:
        return None
    if schema and _is_series_with_label(X, schema.vector_widths):
        return None  # X is one row of a frame that has a vector column
    dtype = getattr(X, "dtype", None)
    has_object_dtype = isinstance(dtype, np.dtype) and dtype.kind == "O"
    has_objects = has_object_dtype and X.size
    cells = np.asarray(X) if has_object_dtype and not hasattr(X, "dask") else X
    # An all-null object array is one row of missing values, not a column of null vectors.
    default_width = schema.n_features if schema and not has_objects else None
    if column := read_vector_column(cells, "X", default_width):
        return make_table(column.read, (column.n_rows, column.width))
    if type(cells) is not np.ndarray or not has_objects:
        return None
    if all(map(get_fields, cells)):
        return _make_sequence_table(cells.tolist(), schema)
    # A series that is indexed by feature names is one row, whose errors name its fields.
    string_names = (name for name in (schema and schema.names) or () if isinstance(name, str))
    if not _is_series_with_label(X, string_names):
        check_no_mixed_cells(cells, "X")
    return None


def _is_series_with_label(X: Any, labels: Iterable[str]) -> bool:
    """Whether `X` is a pandas Series whose index contains any of `labels`."""
    return is_instance_of(X, "pandas", "Series") and any(map(X.__contains__, labels))


def _make_frame_table(X: Any, schema: Schema | None) -> Table | None:
    """Create the table of the columnar `X`, or return None if it is a series of scalars."""
    # Narwhals adds 0.1 ms to each call and block, so common numeric frames bypass it.
    table = None
    if is_instance_of(X, "pandas", "DataFrame"):
        table = _make_pandas_table(X)
    elif is_instance_of(X, "polars", "DataFrame"):
        table = _make_polars_table(X)
    elif is_instance_of(X, "pyarrow", "Table") or is_instance_of(X, "pyarrow", "RecordBatch"):
        table = _make_arrow_table(X)
    if table is None:
        from gqda._input import frames

        return frames.make_frame_table(X, schema)
    return table


def _make_pandas_table(X: Any) -> Table | None:
    names = X.columns.tolist()
    if len(X) * len(names) <= _SMALL_FRAME_CELLS:
        values = X.to_numpy()
        if values.dtype.kind in "fiu":
            return make_array_table(values, check_column_names(names))
    dtypes = frozenset(X.dtypes)
    has_one_numpy_dtype = len(dtypes) == 1 and isinstance(next(iter(dtypes)), np.dtype)
    block_dtype = None if has_one_numpy_dtype else np.float64  # pandas would otherwise use object
    return _make_fast_path_table(
        X, names, dtypes, lambda start, stop: X.iloc[start:stop].to_numpy(block_dtype)
    )


def _make_polars_table(X: Any) -> Table | None:
    def convert_rows(start: int, stop: int) -> Any:
        rows = X[start:stop] if stop - start < len(X) else X
        return rows.to_numpy()

    return _make_fast_path_table(X, X.columns, X.dtypes, convert_rows)


def _make_arrow_table(X: Any) -> Table | None:
    def convert_rows(start: int, stop: int) -> Any:
        rows = X[start:stop]
        batch = rows.combine_chunks().to_batches()[0] if hasattr(rows, "to_batches") else rows
        return batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()

    return _make_fast_path_table(X, X.column_names, X.schema.types, convert_rows)


def _make_fast_path_table(
    X: Any, names: list[Any], dtypes: Iterable[Any], convert_rows: Callable[[int, int], Array]
) -> Table | None:
    """Create the table of the frame `X`, whose blocks are `convert_rows(start, stop)`.

    Returns None if `X` has no rows, or if any of its column `dtypes` needs Narwhals.
    """
    if not (len(X) and _has_fast_path(frozenset(dtypes))):
        return None
    return make_table(
        lambda start, stop: as_float_array(convert_rows(start, stop), "X"),
        X.shape,
        check_column_names(names),
    )


@lru_cache(maxsize=32)
def _has_fast_path(dtypes: frozenset[Any]) -> bool:
    """Whether a frame with the column `dtypes` can be read without Narwhals."""
    return all(
        _FAST_PATH_DTYPE_PATTERN.fullmatch(str(dtype)) or dtype is np.dtype(bool)
        for dtype in dtypes
    )


def _make_sequence_table(items: Sequence[Any], schema: Schema | None) -> Table | None:
    """Create the table of a sequence of records or containers.

    Returns None if `items` are scalars, arrays, or lists of scalars, which NumPy converts.
    """
    item_types = set(map(type, items))
    if item_types <= _SCALAR_TYPES:
        return None
    if item_types <= _UNNAMED_ROW_TYPES:
        first_row = items[0]
        first_value = first_row[0] if type(first_row) is not np.ndarray and first_row else None
        if not is_container(first_value):
            return None
    elif not any(map(is_container, items)):
        return None
    records = list(filter(None, map(get_fields, items)))
    if len(records) == len(items):
        return make_records_table(items[0], records, schema)
    return _stack_tables([as_table(item, any_shape=True) for item in items])


def _stack_tables(tables: list[Table]) -> Table:
    """Stack `tables` along a new first axis, with the column order of the first."""
    first = tables[0]
    is_unnamed = [table.names is None or table.has_default_names for table in tables]
    if any(is_unnamed) and not all(is_unnamed):
        raise ValueError(
            "Some rows of X have names and some do not, so they cannot be matched: row "
            f"{is_unnamed.index(False)} has names and row {is_unnamed.index(True)} has none."
        )
    if len({(table.row_shape, table.n_features) for table in tables}) > 1:
        raise make_ragged_error("X", [table.n_rows * table.n_features for table in tables])
    tables = [table.align_columns(first.names, first.n_features) for table in tables]
    array = np.stack([table.restore_shape(table.read(0, table.n_rows)) for table in tables])
    return make_array_table(array, first.names)._replace(
        requires_names=first.requires_names, has_default_names=first.has_default_names
    )
