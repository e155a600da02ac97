"""The axis labels of pandas and xarray objects, and the check that arguments order rows alike."""

from typing import Any

from gqda._input.predicates import is_instance_of


def get_axis_labels(value: Any) -> list[Any]:
    """Return a pandas Index for each axis of `value`, or [] if it is not a labelled container.

    An unlabelled axis of a labelled container has the index 0, 1, 2, ...
    """
    if is_instance_of(value, "pandas", "Series") or is_instance_of(value, "pandas", "DataFrame"):
        return list(value.axes)
    if is_instance_of(value, "xarray", "DataArray") and any(
        coordinate.ndim for coordinate in value.coords.values()
    ):
        return [value.get_index(dimension) for dimension in value.dims]
    return []


def get_row_index(value: Any) -> Any:
    """Return the pandas Index of the first axis of `value`, or None if it has no labels."""
    if isinstance(value, dict):  # of columns, whose indexes have been checked against each other
        return next((axes[0] for axes in map(get_axis_labels, value.values()) if axes), None)
    axes = get_axis_labels(value)
    return axes[0] if axes else None


def is_reordered(left: Any, right: Any) -> bool:
    """Whether two pandas indexes of equal length have their shared labels in different orders."""
    if len(left) != len(right) or left.nlevels != right.nlevels or left.equals(right):
        return False
    left_shared = left[left.isin(right)]
    right_shared = right[right.isin(left)]
    if len(left_shared) != len(right_shared):  # one index has duplicates, as after a concat
        left_shared = left_shared.unique()
        right_shared = right_shared.unique()
    return len(left_shared) > 0 and not left_shared.equals(right_shared)


def check_row_order(X: Any, /, **arguments: Any) -> None:
    """Raise ValueError if `X` and `arguments` have the same row labels in different orders."""
    indexes = {name: get_row_index(value) for name, value in {"X": X, **arguments}.items()}
    indexed_names = [name for name, index in indexes.items() if index is not None]
    for name in indexed_names[1:]:
        first_name = indexed_names[0]
        if is_reordered(indexes[first_name], indexes[name]):
            raise ValueError(
                f"{name} has the index of {first_name} in another order, so their rows may not "
                f"match. Pass {name}.loc[{first_name}.index] to match by index, or "
                f"{name}.to_numpy() to match by position."
            )
