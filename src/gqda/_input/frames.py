"""Reading of data frames and series through Narwhals. This module is imported on first use."""

from importlib import import_module
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gqda._input.column_names import check_column_names
from gqda._input.conversion import as_float_array
from gqda._input.formatting import format_column_subject
from gqda._input.predicates import is_instance_of
from gqda._input.schema import Schema
from gqda._input.table import BlockReader, Table
from gqda._input.vector_columns import check_no_mixed_cells, join_columns, read_vector_column
from gqda._types import Array

# NumPy has no equivalent of these, so the frame's library casts them to float64 first.
_CAST_DTYPES = {nw.Decimal, nw.Int128, nw.UInt128}
# Every library converts these to floats itself, with NaN for null.
_NUMERIC_DTYPES = {
    *(nw.Float64, nw.Float32, nw.Boolean),
    *(nw.Int8, nw.Int16, nw.Int32, nw.Int64, nw.UInt8, nw.UInt16, nw.UInt32, nw.UInt64),
    *_CAST_DTYPES,
}


def convert_to_array(native: Any, name: str) -> Array:
    """Convert the series or frame `native` to a 1-D or 2-D array, of any dtype."""
    data = _wrap_native(native, name)
    if isinstance(data, nw.Series):
        return _convert_series(data)
    if nw.Categorical in data.schema.dtypes():
        return np.ma.column_stack([_convert_series(series) for series in data.iter_columns()])
    return np.asarray(data.to_native())


def make_frame_table(native: Any, schema: Schema | None) -> Table | None:
    """Create the table of the frame `native`. Return None for a series, which has no feature names.

    `schema` gives the width of a vector column that has no non-null cell.
    """
    frame = _wrap_native(native, "X")
    if isinstance(frame, nw.Series):
        return None
    names = check_column_names(frame.columns)
    dtype_classes = list(map(type, frame.schema.dtypes()))
    expected_widths = schema.vector_widths if schema else {}
    default_width = None
    if schema and not schema.names and schema.n_features > len(names):
        # With no names in the schema, such a column supplies all the remaining features.
        default_width = schema.n_features - len(names) + 1
    vector_columns = {}
    for index, (name, dtype_class) in enumerate(zip(names, dtype_classes, strict=True)):
        if dtype_class in _NUMERIC_DTYPES:
            continue
        cells = frame[:, index].to_native()
        width = expected_widths.get(str(name), default_width)
        subject = format_column_subject(name)
        if column := read_vector_column(cells, subject, width):
            vector_columns[index] = column
        elif dtype_class is nw.Object:
            check_no_mixed_cells(np.asarray(cells), subject)
    scalar_indices = [index for index in range(len(names)) if index not in vector_columns]
    read_scalars = _make_scalar_reader(
        frame[:, scalar_indices] if vector_columns else frame,
        [names[index] for index in scalar_indices],
        [dtype_classes[index] for index in scalar_indices],
    )
    return join_columns(names, read_scalars, vector_columns, (len(frame),), schema)


def _wrap_native(native: Any, name: str) -> Any:
    """Wrap `native` as an eager Narwhals frame or series, or raise TypeError for argument `name`.

    A series of structs becomes a frame with a column for each field.
    """
    if hasattr(type(native), "dask"):  # Narwhals needs a plugin for Dask
        raise _make_lazy_error(name)
    try:
        data = nw.from_native(native, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError:
        check_column_names(getattr(native, "column_names", native.columns))  # names the duplicates
        raise
    if isinstance(data, nw.LazyFrame):
        raise _make_lazy_error(name)
    if not isinstance(data, nw.DataFrame | nw.Series):
        if not (hasattr(native, "__arrow_c_stream__") or hasattr(native, "__arrow_c_array__")):
            raise TypeError(
                f"{name} is a {type(native).__name__}, whose columns gqda cannot read by name. "
                "Convert it to a pandas, polars or Arrow frame."
            )
        data = nw.from_native(import_module("pyarrow").chunked_array(native), series_only=True)
    if isinstance(data, nw.Series) and isinstance(dtype := data.dtype, nw.Struct):
        field_names = check_column_names(field.name for field in dtype.fields)
        structs = data.alias("row").to_frame()
        return structs.select(nw.col("row").struct.field(str(field)) for field in field_names)
    return data


def _make_lazy_error(name: str) -> TypeError:
    return TypeError(
        f"{name} is lazy, so its rows and their order are not known yet. Call its compute() or "
        "collect() first, or use gqda.dask for Dask collections."
    )


def _convert_series(series: nw.Series[Any]) -> Array:
    """Convert `series` to an array of shape (n, ...), in which nulls remain missing values."""
    if series.dtype in (nw.Int128, nw.UInt128):
        return np.array(series.to_list(), dtype=object)
    native = series.to_native()
    if is_instance_of(getattr(native, "type", None), "pyarrow", "FixedShapeTensorType"):
        tensors: Array = native.combine_chunks().to_numpy_ndarray()
        return tensors
    if series.dtype != nw.Categorical or not series.null_count():
        return np.asarray(native)
    # pyarrow would convert these nulls to the last category.
    non_null_values = np.asarray(series.drop_nulls().to_native())
    null_mask = series.is_null().to_numpy()
    values = np.zeros(len(series), non_null_values.dtype)
    values[~null_mask] = non_null_values
    return np.ma.array(values, mask=null_mask)


def _make_scalar_reader(frame: Any, names: list[Any], dtype_classes: list[type]) -> BlockReader:
    """Create the block reader of a Narwhals `frame`, given each column's name and dtype class.

    Numeric columns are converted together, and the others one at a time.
    """
    cast_indices = [j for j, cls in enumerate(dtype_classes) if cls in _CAST_DTYPES]
    numeric_indices = [j for j, cls in enumerate(dtype_classes) if cls in _NUMERIC_DTYPES]
    other_indices = [j for j, cls in enumerate(dtype_classes) if cls not in _NUMERIC_DTYPES]
    dtype = np.float32 if set(dtype_classes) == {nw.Float32} else np.float64

    def read_block(start: int, stop: int) -> Array:
        rows = frame[start:stop]
        if cast_indices:
            rows = rows.with_columns(nw.nth(*cast_indices).cast(nw.Float64))
        if not other_indices:
            return as_float_array(np.asarray(rows, dtype), "X")
        block = np.empty((stop - start, len(names)), order="F")
        if numeric_indices:
            block[:, numeric_indices] = np.asarray(rows[:, numeric_indices], dtype)
        for index in other_indices:
            values = _convert_series(rows[:, index])
            subject = format_column_subject(names[index])
            if values.ndim > 1:
                raise TypeError(
                    f"{subject} must hold one number or one 1-D vector a row, but its cells have "
                    f"shape {values.shape[1:]}."
                )
            block[:, index] = as_float_array(values, subject)
        return block

    return read_block
