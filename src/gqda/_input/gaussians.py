"""Validation of user-supplied means and covariances, which may have feature names."""

from typing import Any

import numpy as np

from gqda._input.arguments import as_real_array
from gqda._input.column_names import check_column_names, find_column_order
from gqda._input.containers import make_container_table
from gqda._input.indexes import get_axis_labels
from gqda._input.limits import check_covariance_size
from gqda._input.predicates import is_default_index
from gqda._types import Array, Floats, Names


def as_named_array(values: Any, name: str, *, finite: bool = True) -> tuple[Array, Names | None]:
    """Convert `values` like `as_real_array`. Also return the names of its last axis, or None."""
    table = make_container_table(values)
    if table is None:
        return as_real_array(values, name, finite=finite), None
    array = as_real_array(table.restore_shape(table.read(0, table.n_rows)), name, finite=finite)
    return array, None if table.has_default_names else table.names


def check_gaussians(means: Any, covariances: Any) -> tuple[Floats, Floats, Names | None]:
    """Return float64 copies of (K, p) `means` and (K, p, p) `covariances`, and the feature names.

    The names are those of `means`. Positive definiteness is checked later, by the factorization.
    """
    means, names = as_named_array(means, "means")
    means = np.array(means, dtype=np.float64, order="C")
    if means.ndim != 2 or not means.size:
        raise ValueError(f"means must have shape (K, p), but has {means.shape}.")
    n_classes, n_features = means.shape
    check_covariance_size(n_classes, n_features)
    covariances = _stack_covariances(covariances, names)
    expected_shape = (n_classes, n_features, n_features)
    if covariances.shape != expected_shape:
        raise ValueError(
            f"covariances must have shape {expected_shape}, but has {covariances.shape}."
        )
    return means, np.array(covariances, dtype=np.float64, order="C"), names


def _stack_covariances(covariances: Any, names: Names | None) -> Array:
    """Convert `covariances` to one array, with each labelled matrix in the order of `names`.

    If `names` is None, the first labelled matrix sets the order.
    """
    if not (isinstance(covariances, list | tuple) or len(get_axis_labels(covariances)) == 3):
        return as_real_array(covariances, "covariances", finite=False)
    matrices = []
    for covariance in covariances:
        matrix, column_names = as_named_array(covariance, "covariances", finite=False)
        if (
            column_names
            and not is_default_index(column_names)
            and matrix.shape == (len(column_names), len(column_names))
        ):
            names = names or column_names
            row_names = _get_row_names(covariance, default=column_names)
            for axis, labels in enumerate((row_names, column_names)):
                order = find_column_order(labels, len(labels), names, len(names), "covariances")
                if order:
                    matrix = matrix.take(order, axis=axis)
        matrices.append(matrix)
    return as_real_array(matrices, "covariances", finite=False)


def _get_row_names(matrix: Any, default: Names) -> Names:
    """Return the row labels of `matrix`, or `default` if it has none or only 0, 1, 2, ..."""
    axes = get_axis_labels(matrix)
    names = check_column_names(axes[0]) if axes else default
    return default if is_default_index(names) else names
