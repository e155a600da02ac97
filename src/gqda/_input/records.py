"""Reading of containers with named fields: dicts, named tuples, series and structured arrays."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from gqda._input.arrays import as_array, is_sparse, make_array_table, slice_flattened_rows
from gqda._input.column_names import check_column_names
from gqda._input.conversion import as_float_array
from gqda._input.formatting import format_column_subject, format_vector_mismatch
from gqda._input.indexes import check_row_order, get_axis_labels
from gqda._input.predicates import is_default_index, is_missing
from gqda._input.schema import Schema
from gqda._input.table import Table
from gqda._input.vector_columns import VectorColumn, join_columns, read_vector_column
from gqda._types import Array, Names

type Fields = tuple[Sequence[Any], Sequence[Any]]  # (names, values)

_NUMBER_TYPES = {float, int, bool, np.float64, np.float32, np.int64}


def get_fields(record: Any) -> Fields | None:
    """Return the field names and values of `record`, or None if it has no named fields.

    A value is a scalar, a vector or a whole column.
    """
    if isinstance(record, dict):
        return tuple(record), list(record.values())
    if axes := get_axis_labels(record):  # a series is a record, but a frame is not
        return (axes[0].tolist(), np.asarray(record).tolist()) if len(axes) == 1 else None
    if names := getattr(getattr(record, "dtype", None), "names", None):  # a structured array
        return names, [record[name] for name in names]
    if isinstance(record, Sequence):  # a named tuple, or a Spark or SQLAlchemy row
        names = getattr(record, "__fields__", None) or getattr(record, "_fields", None)
        if names:
            return names, list(record)
    if dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record)]
        return names, [getattr(record, name) for name in names]
    if callable(getattr(record, "keys", None)) and not is_sparse(record):  # any other mapping
        names = list(record.keys())
        return names, [record[name] for name in names]
    return None


def make_fields_table(record: Any, fields: Fields, schema: Schema | None) -> Table:
    """Create the table of one `record`, given its `fields` from `get_fields`.

    Scalar fields form a single row. Otherwise each field is a column.
    """
    row_ndim = record.ndim if isinstance(record, np.ndarray | np.void) else 1
    table = _make_columns_table(*fields, schema, row_ndim)
    return _set_name_flags(table._replace(has_record_rows=table.leading_shape == ()), record)


def make_records_table(first_record: Any, records: list[Fields], schema: Schema | None) -> Table:
    """Create the table with a row for each of `records`, in which an absent field is missing.

    The type of `first_record` determines whether the columns can be matched by position.
    """
    distinct_name_tuples = {tuple(names): None for names, _ in records}
    if len(distinct_name_tuples) == 1:
        names = records[0][0]
        rows = [values for _, values in records]
    else:
        all_names = chain.from_iterable(map(check_column_names, distinct_name_tuples))
        names = list(dict.fromkeys(all_names))
        mappings = (dict(zip(check_column_names(keys), row, strict=True)) for keys, row in records)
        rows = [list(map(mapping.get, names)) for mapping in mappings]
    if names:
        columns = list(map(list, zip(*rows, strict=True)))
        table = _make_columns_table(names, columns, schema, row_ndim=1)
    else:
        table = make_array_table(np.empty((len(records), 0)), names=())
    return _set_name_flags(table._replace(has_record_rows=True), first_record)


def _set_name_flags(table: Table, record: Any) -> Table:
    """Return `table`, read from `record`, with `requires_names` or `has_default_names` set."""
    if isinstance(record, Mapping):
        return table._replace(requires_names=True)
    if is_default_index(table.names or ()):
        return table._replace(has_default_names=True)
    return table


def _make_columns_table(
    keys: Sequence[Any], columns: Sequence[Any], schema: Schema | None, row_ndim: int
) -> Table:
    """Create the table of `columns`, named by `keys`, which must have one shape.

    A vector column has an additional last axis of features. If `schema` has names, they identify
    the vector columns. Otherwise those are the columns with `row_ndim` + 1 axes.
    """
    names = check_column_names(keys)
    if _NUMBER_TYPES.issuperset(map(type, columns)):
        return make_array_table(np.array(columns), names)
    check_row_order(None, **dict(zip(map(_format_field, names), columns, strict=True)))
    try:
        scalar_columns, vector_columns, row_shape = _split_columns(names, columns, schema, row_ndim)
    except ValueError as error:
        name = _find_unexpected_vector_column(names, columns, schema, row_ndim)
        if name is None:
            raise
        raise ValueError(f"{error} {format_vector_mismatch(name)}") from None

    def read_scalars(start: int, stop: int) -> Array:
        block = np.empty((stop - start, len(scalar_columns)), order="F")
        for index, (name, column) in enumerate(scalar_columns.items()):
            values = slice_flattened_rows(column, column.ndim, start, stop)
            block[:, index] = as_float_array(values, format_column_subject(name))
        return block

    return join_columns(names, read_scalars, vector_columns, row_shape, schema)


def _split_columns(
    names: Names, columns: Sequence[Any], schema: Schema | None, row_ndim: int
) -> tuple[dict[Hashable, Array], dict[int, VectorColumn], tuple[int, ...]]:
    """Return the scalar `columns` by name, the vector columns by index, and their row shape.

    The parameters are those of `_make_columns_table`.
    """
    expected_widths = schema.vector_widths if schema and schema.names else None
    scalar_columns = {}
    vector_columns = {}
    shapes = []
    for index, (name, values) in enumerate(zip(names, columns, strict=True)):
        subject = _format_field(name)
        width = expected_widths.get(str(name)) if expected_widths else None
        if expected_widths is None or width:
            vector_column, shape = _read_vector_field(values, subject, width, row_ndim)
            if vector_column:
                vector_columns[index] = vector_column
                shapes.append(shape)
                continue
        scalar_columns[name] = as_array(values, subject)
        shapes.append(scalar_columns[name].shape)
    for name, shape in zip(names, shapes, strict=True):
        if shape != shapes[0]:
            raise ValueError(
                f"The columns of X must have one shape, but {names[0]!r} has {shapes[0]} "
                f"and {name!r} has {shape}."
            )
    return scalar_columns, vector_columns, shapes[0]


def _find_unexpected_vector_column(
    names: Names, columns: Sequence[Any], schema: Schema | None, row_ndim: int
) -> Hashable | None:
    """Return the name of a column that holds vectors, where `schema` has one scalar feature.

    Returns None if there is none, or if all such features hold vectors, as in an N-D input.
    """
    feature_names = set((schema and schema.names) or ())
    has_vectors = {
        name: _read_vector_field(values, _format_field(name), None, row_ndim)[0] is not None
        for name, values in zip(names, columns, strict=True)
        if name in feature_names
    }
    if all(has_vectors.values()):
        return None
    return next((name for name in has_vectors if has_vectors[name]), None)


def _read_vector_field(
    values: Any, name: str, expected_width: int | None, row_ndim: int
) -> tuple[VectorColumn | None, tuple[int, ...]]:
    """Return `values` as a vector column, or None if it holds scalars, and its row shape.

    An array holds vectors if `expected_width` is given, or if it has `row_ndim` + 1 axes.
    """
    if expected_width and is_missing(values):
        values = np.full(expected_width, np.nan)
    if column := read_vector_column(values, name, expected_width):
        return column, (column.n_rows,)
    array = as_array(values, name)
    has_vector_axis = array.ndim > 0 if expected_width else array.ndim == row_ndim + 1
    if not has_vector_axis:
        return None, array.shape

    def read_block(start: int, stop: int) -> Array:
        return as_float_array(slice_flattened_rows(array, array.ndim - 1, start, stop), name)

    row_shape = array.shape[:-1]
    return VectorColumn(read_block, math.prod(row_shape), array.shape[-1]), row_shape


def _format_field(name: Hashable) -> str:
    """Format the field `name` of X as an expression, for error messages."""
    return f"X[{name!r}]"
