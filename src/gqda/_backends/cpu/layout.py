"""Choosing the representation and the columns with which a Gaussian rule is packed."""

from dataclasses import replace

import numpy as np

from gqda._rules.covariances import Covariances, Dense, count_triangular_multiplications
from gqda._rules.gaussian import Gaussian
from gqda._types import Array, Floats

# Full matrices are built for speed only up to this many entries: 64 MB.
MAX_DENSE_ENTRIES = 1 << 23
# They are built only if their estimated cost is below this fraction of the current one.
_MAX_DENSE_COST_RATIO = 0.9
_COPY_COST = 30  # of copying one feature out of a row, in multiplications


def select_fastest_representation(
    covariances: Covariances, means: Floats, n_products: int
) -> Covariances:
    """Return `covariances`, or their dense form if `n_products` triangular products cost less."""
    dense_cost = n_products * count_triangular_multiplications(means.shape[1])
    if dense_cost < _MAX_DENSE_COST_RATIO * covariances.estimate_cost():
        return covariances.to_dense_if_small(means, MAX_DENSE_ENTRIES)
    return covariances


def pad_excluded_columns(
    rule: Gaussian, active_columns: Array, n_features: int, n_products: int
) -> Gaussian:
    """Extend a dense `rule` on `active_columns` with zero weights, if that costs less than copying.

    Zero times a finite value is zero, and times any other is NaN, so the excluded columns are still
    checked. The result is valid only for packing.
    """
    dense = rule.covariances
    padded_cost = count_triangular_multiplications(n_features)
    extra_cost = n_products * (padded_cost - count_triangular_multiplications(len(active_columns)))
    if not (isinstance(dense, Dense) and 0 < extra_cost < _COPY_COST * n_features):
        return rule
    n_classes = len(rule.means)
    means = np.zeros((n_classes, n_features))
    matrices, whiteners = np.zeros((2, n_classes, n_features, n_features))
    means[:, active_columns] = rule.means
    matrices[:, active_columns[:, None], active_columns] = dense.matrices
    whiteners[:, active_columns[:, None], active_columns] = dense.whiteners
    return replace(
        rule, means=means, covariances=Dense(matrices, whiteners, dense.log_determinants)
    )
