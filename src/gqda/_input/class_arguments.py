"""Validation of priors and costs, whose entries are matched to the classes by label or position."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from gqda._input.arguments import check_choice, check_non_negative
from gqda._input.arrays import as_array
from gqda._input.containers import make_container_table
from gqda._input.formatting import format_values
from gqda._input.indexes import get_axis_labels
from gqda._input.predicates import is_default_index
from gqda._input.records import get_fields
from gqda._types import Array, Floats


def check_priors(priors: Any, classes: Array, default: Floats) -> Floats:
    """Return the (K,) `priors` in the order of `classes`, summing to 1, or `default` for None.

    `priors` is "uniform", an array in class order, or a mapping, series or record keyed by label.
    """
    if priors is None:
        return default
    if isinstance(priors, str):
        check_choice(priors, "priors given as a string", ["uniform"])
        priors = np.ones(len(classes))
    elif fields := get_fields(priors):
        keys, field_values = fields
        allow_positions = not isinstance(priors, Mapping)
        order = _find_class_order(list(keys), classes, "priors", allow_positions=allow_positions)
        priors = [field_values[index] for index in order]
    values = check_non_negative(priors, "priors", classes.shape, "one for each class")
    values = _divide_by_max(values, "priors")
    normalized: Floats = values / values.sum()
    return normalized


def check_costs(costs: Any, classes: Array) -> Floats:
    """Return the (K, K) `costs` in the order of `classes`, scaled to a maximum of 1."""
    axes = get_axis_labels(costs)
    if len(axes) == 2:
        orders = [_find_class_order(index.tolist(), classes, "costs") for index in axes]
        costs = as_array(costs, "costs")[np.ix_(*orders)]
    elif (table := make_container_table(costs)) and table.names:
        check_class_order(table.names, classes, "costs")  # its rows have no labels to reorder by
    shape = (len(classes), len(classes))
    values = check_non_negative(costs, "costs", shape, "as [true, predicted]")
    return _divide_by_max(values, "costs")


def check_class_order(labels: Collection[object], classes: Array, name: str) -> None:
    """Raise ValueError if `labels`, compared as strings, are `classes` in another order.

    For an argument `name` that has labels, but can only be matched to the classes by position.
    """
    actual = list(map(str, labels))
    expected = list(map(str, classes.tolist()))
    if actual != expected and set(actual) == set(expected) and not is_default_index(labels):
        raise ValueError(
            f"{name} names the classes in another order. Put it in the order of the classes: "
            f"{format_values(classes.tolist())}."
        )


def _find_class_order(
    keys: list[Any], classes: Array, name: str, *, allow_positions: bool = True
) -> list[int]:
    """Return the index in `keys` of each of `classes`, or raise ValueError for the argument `name`.

    If `allow_positions`, the keys 0, 1, 2, ... are positions, unless they are the class labels.
    """
    comparable_keys = keys
    labels = classes.tolist()
    if classes.dtype.kind in "mM" and not is_default_index(keys):
        # Dates and durations have many types and units, so convert both sides to one dtype.
        with suppress(TypeError, ValueError):
            times = np.array([getattr(key, "asm8", key) for key in keys], classes.dtype.char)
            converted = np.concatenate([times, classes]).tolist()
            comparable_keys = converted[: len(keys)]
            labels = converted[len(keys) :]
    index_by_key = {key: index for index, key in enumerate(comparable_keys)}
    if len(keys) == len(labels) and index_by_key.keys() == set(labels):
        return [index_by_key[label] for label in labels]
    if allow_positions and is_default_index(keys):
        return keys
    raise ValueError(
        f"{name} must have one entry for each class ({format_values(classes.tolist())}), "
        f"but has entries for {format_values(keys) or 'none'}."
    )


def _divide_by_max(values: Floats, name: str) -> Floats:
    """Scale the non-negative `values` to a maximum of 1, so that their sum cannot overflow."""
    if not values.any():
        raise ValueError(f"{name} must not be all zero.")
    scaled: Floats = values / values.max()
    return scaled
