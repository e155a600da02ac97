"""Formatting of values, classes and columns for error messages."""

from collections.abc import Hashable, Iterable

from gqda._types import Array, Names

NULL_VECTOR_REMEDY = (
    "Replace its nulls with vectors of NaN, or give it a fixed-size dtype, such as "
    "pyarrow.list_(pyarrow.float64(), length)."
)
_MAX_LISTED_VALUES = 10


def format_values(values: Iterable[object]) -> str:
    """Join the reprs of `values` with commas. A long list ends in "and 5 more"."""
    items = [repr(value) for value in values]
    n_omitted = len(items) - _MAX_LISTED_VALUES
    suffix = f" and {n_omitted} more" if n_omitted > 0 else ""
    return ", ".join(items[:_MAX_LISTED_VALUES]) + suffix


def format_label(classes: Array, class_index: int) -> str:
    """Format `classes[class_index]` as "class 'a'", with the repr of a Python scalar."""
    return f"class {classes[class_index : class_index + 1].tolist()[0]!r}"


def format_columns(names: Names | None, indices: Iterable[int]) -> str:
    """Format the columns at `indices` as "columns 'a', 'b'", or by index if `names` is None."""
    columns = [int(index) if names is None else names[index] for index in indices]
    return ("column " if len(columns) == 1 else "columns ") + format_values(columns)


def format_column_subject(name: Hashable) -> str:
    """Format the column `name` of X as the subject that starts an error message."""
    return f"Column {name!r} of X"


def format_vector_mismatch(name: Hashable) -> str:
    """Format the cause of, and remedy for, a column `name` that is both scalar and vector."""
    return (
        f"Column {name!r} was read as scalars in some rows and as vectors in others. In a stream, "
        "this happens if it is untyped (object dtype) and all null in the first chunk or in one "
        f"partition, which leaves its length unknown. {NULL_VECTOR_REMEDY}"
    )
