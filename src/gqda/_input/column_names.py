"""Validation of column names, and matching of columns by name."""

from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np

from gqda._input.formatting import format_values, format_vector_mismatch
from gqda._input.schema import count_vector_features
from gqda._types import Names


def check_column_names(columns: Iterable[Hashable]) -> Names:
    """Return `columns` as a tuple of serializable names. Raise ValueError on duplicates."""
    names = tuple(columns)
    if set(map(type, names)) != {str}:
        names = tuple(map(_normalize_name, names))
    if len(set(names)) < len(names):
        duplicates = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"X has repeated column names: {format_values(duplicates)}.")
    return names


def _normalize_name(name: Hashable) -> Hashable:
    """Convert `name` to what a model file can store: a str, int, float or tuple of these."""
    if isinstance(name, tuple):
        return tuple(map(_normalize_name, name))
    if isinstance(name, np.number | np.bool_ | np.str_):
        name = name.item()
    is_storable = isinstance(name, str | int | float) and name == name  # NaN would match nothing
    return name if is_storable else str(name)


def find_column_order(
    names: Names | None,
    n_features: int,
    expected_names: Names | None,
    expected_n_features: int,
    argument_name: str = "X",
) -> list[int] | None:
    """Return the index in `names` of each of `expected_names`, or None if the order is the same.

    If either is None, columns match by position, and only the two counts are compared. Raises
    ValueError, for `argument_name`, if the counts or the sets of names differ.
    """
    if names is None or expected_names is None or names == expected_names:
        if n_features != expected_n_features:
            raise ValueError(
                f"{argument_name} has {n_features} features, but {expected_n_features} were "
                "expected."
            )
        return None
    index_by_name = {name: index for index, name in enumerate(names)}
    if index_by_name.keys() != set(expected_names):
        raise _make_name_mismatch_error(names, expected_names, argument_name)
    return [index_by_name[name] for name in expected_names]


def _make_name_mismatch_error(
    names: Names, expected_names: Names, argument_name: str
) -> ValueError:
    actual = set(names)
    expected = set(expected_names)
    differences = {
        "missing": [name for name in expected_names if name not in actual],
        "unexpected": [name for name in names if name not in expected],
    }
    details = "; ".join(
        f"{kind}: {format_values(columns)}" for kind, columns in differences.items() if columns
    )
    message = f"The columns of {argument_name} are not those expected ({details})."
    # Both directions occur, as statistics can be merged in either order.
    for scalar_side, vector_side in ((expected_names, names), (names, expected_names)):
        vector_widths = count_vector_features(vector_side)
        for name in scalar_side:
            if str(name) in vector_widths:
                return ValueError(f"{message} {format_vector_mismatch(name)}")
    return ValueError(message)
