"""Reading of columns whose cells are vectors, such as embeddings.

In each function, `name` identifies the column in errors.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from gqda._input.arrays import as_array
from gqda._input.column_names import check_column_names
from gqda._input.conversion import as_float_array
from gqda._input.formatting import NULL_VECTOR_REMEDY, format_column_subject
from gqda._input.predicates import is_container, is_instance_of, is_missing
from gqda._input.schema import Schema, expand_vector_name
from gqda._input.table import BlockReader, Table, make_table
from gqda._types import Array, Names

_NULL_LENGTH = -1  # the length recorded for a null cell
_PLAIN_VECTOR_TYPES = {np.ndarray, list, tuple}


class VectorColumn(NamedTuple):
    """A column of vectors. `read(start, stop)` returns a (stop − start, width) float array."""

    read: BlockReader
    n_rows: int
    width: int


class _CellLayout(NamedTuple):
    """A library-independent description of a vector column, before its lengths are checked."""

    lengths: Array  # (n,), with _NULL_LENGTH for a null cell
    flatten: Callable[[int, int], Array]  # concatenates the non-null cells in start:stop
    fixed_width: int | None = None  # if the dtype specifies one


def read_vector_column(values: Any, name: str, default_width: int | None) -> VectorColumn | None:
    """Return the column `values` as a `VectorColumn`, or None if its cells are not vectors.

    A null cell is read as a vector of NaN. If every cell is null, the width is that of the dtype,
    or else `default_width`.
    """
    layout = _inspect_cells(values, name, allow_all_null=default_width is not None)
    if layout is None:
        return None
    is_present = layout.lengths != _NULL_LENGTH
    width = layout.fixed_width or default_width
    if is_present.any():
        width = _check_equal_lengths(layout.lengths, is_present, name)
    if width is None:
        raise ValueError(
            f"{name} holds no vector, so its number of features is unknown. {NULL_VECTOR_REMEDY}"
        )

    def read_block(start: int, stop: int) -> Array:
        present_mask = is_present[start:stop]
        if not present_mask.any():
            return np.full((len(present_mask), width), np.nan)
        flat = layout.flatten(start, stop)
        if flat.ndim != 1:
            raise TypeError(f"{name} must hold 1-D vectors, but its cells are {flat.ndim}-D.")
        vectors = as_float_array(flat, name).reshape(np.count_nonzero(present_mask), width)
        if len(vectors) == len(present_mask):
            return vectors
        block = np.full((len(present_mask), width), np.nan, vectors.dtype)
        block[present_mask] = vectors
        return block

    return VectorColumn(read_block, len(is_present), width)


def check_no_mixed_cells(cells: Array, name: str) -> None:
    """Raise ValueError if the 1-D object array `cells` holds both vectors and non-null scalars."""
    cell_by_type = dict(zip(map(type, cells), cells, strict=True))  # one cell of each type
    if not any(map(_is_vector, cell_by_type.values())):
        return
    vector_rows = (row for row, cell in enumerate(cells) if _is_vector(cell))
    scalar_rows = (
        row for row, cell in enumerate(cells) if not (is_container(cell) or is_missing(cell))
    )
    vector_row = next(vector_rows, None)
    scalar_row = next(scalar_rows, None)
    if vector_row is not None and scalar_row is not None:
        raise ValueError(
            f"{name} must not mix vectors and scalars, but row {scalar_row} holds the scalar "
            f"{cells[scalar_row]!r:.60} and row {vector_row} holds a vector of length "
            f"{len(cells[vector_row])}. Use None for a missing vector."
        )


def join_columns(
    names: Names,
    read_scalars: BlockReader,
    vector_columns: Mapping[int, VectorColumn],
    row_shape: tuple[int, ...],
    schema: Schema | None,
) -> Table:
    """Create the table of the columns `names`, expanding each vector column into its features.

    `vector_columns` is keyed by index into `names`, and `read_scalars` reads all other columns.
    The features of a vector column are name[0], name[1], ..., and their count must match `schema`.
    """
    if not vector_columns:
        return make_table(read_scalars, (*row_shape, len(names)), names)
    for index, column in vector_columns.items():
        expected_width = schema.vector_widths.get(str(names[index])) if schema else None
        if expected_width and column.width != expected_width:
            raise ValueError(
                f"{format_column_subject(names[index])} holds vectors of length {column.width}, "
                f"but length {expected_width} was expected."
            )
    names_by_column = [
        expand_vector_name(name, vector_columns[index].width)
        if index in vector_columns
        else (name,)
        for index, name in enumerate(names)
    ]
    feature_names = check_column_names(chain.from_iterable(names_by_column))
    offsets = list(accumulate(map(len, names_by_column), initial=0))
    scalar_offsets = [offsets[index] for index in range(len(names)) if index not in vector_columns]

    def read_block(start: int, stop: int) -> Array:
        if len(names) == 1:
            return vector_columns[0].read(start, stop)
        block = np.empty((stop - start, len(feature_names)))
        if scalar_offsets:
            block[:, scalar_offsets] = read_scalars(start, stop)
        for index, column in vector_columns.items():
            block[:, offsets[index] : offsets[index + 1]] = column.read(start, stop)
        return block

    return make_table(read_block, (*row_shape, len(feature_names)), feature_names)


def _check_equal_lengths(lengths: Array, is_present: Array, name: str) -> int:
    """Return the common value of the (n,) `lengths` where `is_present`, or raise ValueError."""
    first_row = int(is_present.argmax())
    width = int(lengths[first_row])
    mismatch_mask = is_present & (lengths != width)
    if mismatch_mask.any():
        row = int(mismatch_mask.argmax())
        raise ValueError(
            f"{name} must hold vectors of one length, but row {row} has length {lengths[row]} "
            f"and row {first_row} has length {width}."
        )
    return width


def _inspect_cells(values: Any, name: str, allow_all_null: bool) -> _CellLayout | None:
    """Return the layout of the column `values`, or None if its cells are not vectors.

    An untyped column with only null cells counts as a vector column if `allow_all_null`.
    """
    if is_instance_of(values, "pandas", "Series"):
        if is_instance_of(values.dtype, "pandas", "ArrowDtype"):
            return _inspect_arrow_cells(import_module("pyarrow").array(values))
        if values.dtype != object:
            return None
        values = values.to_numpy()
    if is_instance_of(values, "pyarrow", "Array") or is_instance_of(
        values, "pyarrow", "ChunkedArray"
    ):
        return _inspect_arrow_cells(values)
    if is_instance_of(values, "polars", "Series"):
        return _inspect_polars_cells(values)
    is_object_array = type(values) is np.ndarray and values.dtype == object and values.ndim == 1
    if is_object_array or type(values) is list:
        return _inspect_object_cells(values, name, allow_all_null)
    return None


def _inspect_arrow_cells(array: Any) -> _CellLayout | None:
    """Return the layout of an Arrow `array` of lists or 1-D tensors, or else None."""
    pyarrow = import_module("pyarrow")
    compute = import_module("pyarrow.compute")
    if isinstance(array.type, pyarrow.FixedShapeTensorType) and len(array.type.shape) == 1:
        array = array.cast(array.type.storage_type)
    if not hasattr(array.type, "value_field") or pyarrow.types.is_nested(array.type.value_type):
        return None

    def flatten_cells(start: int, stop: int) -> Array:
        return np.asarray(compute.list_flatten(array[start:stop]))

    lengths = np.asarray(compute.list_value_length(array).fill_null(_NULL_LENGTH))
    return _CellLayout(lengths, flatten_cells, fixed_width=getattr(array.type, "list_size", None))


def _inspect_polars_cells(series: Any) -> _CellLayout | None:
    """Return the layout of a polars `series` of 1-D lists, arrays or objects, or else None."""
    polars = import_module("polars")
    dtype = series.dtype
    if dtype == polars.Object:
        return _inspect_object_cells(series.to_numpy(), "X", allow_all_null=False)
    if not isinstance(dtype, polars.List | polars.Array) or dtype.inner.is_nested():
        return None
    needs_cast = dtype.inner.is_numeric() and not dtype.inner.is_float()

    def flatten_cells(start: int, stop: int) -> Array:
        flat = series[start:stop].drop_nulls().explode()
        return np.asarray(flat.cast(polars.Float64) if needs_cast else flat)

    lengths = series.list.len() if isinstance(dtype, polars.List) else series.arr.len()
    lengths = lengths.cast(polars.Int64).fill_null(_NULL_LENGTH)
    return _CellLayout(lengths.to_numpy(), flatten_cells, fixed_width=getattr(dtype, "size", None))


def _inspect_object_cells(cells: Any, name: str, allow_all_null: bool) -> _CellLayout | None:
    """Return the layout of a list or 1-D object array of vectors and nulls, or else None."""
    first_cell = next((cell for cell in cells if not is_missing(cell)), None)
    if not (allow_all_null if first_cell is None else _is_vector(first_cell)):
        return None
    if set(map(type, cells)) <= _PLAIN_VECTOR_TYPES:
        lengths = np.fromiter(map(len, cells), np.intp, len(cells))
        return _CellLayout(
            lengths, lambda start, stop: _concatenate_vectors(cells[start:stop], name)
        )
    if not all(is_missing(cell) or _is_vector(cell) for cell in cells):
        return None

    def flatten_cells(start: int, stop: int) -> Array:
        arrays = (as_array(cell, name) for cell in cells[start:stop] if not is_missing(cell))
        return _concatenate_vectors([as_float_array(array, name) for array in arrays], name)

    lengths = np.array([_NULL_LENGTH if is_missing(cell) else len(cell) for cell in cells])
    return _CellLayout(lengths, flatten_cells)


def _is_vector(cell: Any) -> bool:
    """Whether `cell` is an array or a sequence. One with field names is a record instead."""
    if type(cell) in (list, tuple):
        return True
    has_names = hasattr(cell, "keys") or hasattr(cell, "_fields") or isinstance(cell, np.void)
    is_sized = hasattr(cell, "__len__") and getattr(cell, "ndim", 1) > 0
    return is_sized and not has_names and not isinstance(cell, str | bytes)


def _concatenate_vectors(vectors: Any, name: str) -> Array:
    try:
        return np.concatenate(list(vectors))
    except ValueError as error:
        raise TypeError(f"{name} must hold 1-D vectors of numbers: {error}") from error
