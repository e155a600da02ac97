"""Imputing the missing values of a training set."""

from dataclasses import replace

import numpy as np

from gqda._fit.moments import Moments
from gqda._fit.preprocessing.em import (
    ImputedRows,
    MissingDataEM,
    compute_conditional_means,
    invert_covariances,
)
from gqda._fit.preprocessing.training_set import Imputation, TrainingSet
from gqda._fit.selection import defaults
from gqda._input import format_columns
from gqda._types import Array, Floats


def fill_with_class_means(rows: Floats, codes: Array, totals: Moments) -> Floats:
    """Return the (n, p) `rows` with each NaN replaced by its class's mean, or else its column's.

    The rows must be sorted by `codes`, in which every class occurs. A column with too few observed
    values becomes a constant, its minimum in `totals`, so that the fit excludes it.
    """
    empty_columns = np.flatnonzero(totals.low > totals.high)
    if len(empty_columns):
        columns = format_columns(totals.names, empty_columns)
        raise ValueError(f"X has no value at all in {columns}, so nothing is known of it. Drop it.")
    observed_mask = ~np.isnan(rows)
    min_count = min(defaults.MIN_EVIDENCE_ROWS, defaults.FREQUENT_FRACTION * len(rows))
    has_too_few = np.count_nonzero(observed_mask, axis=0) < min_count
    if has_too_few.any():
        rows = np.where(has_too_few, totals.low, rows)
        observed_mask |= has_too_few
    origin = rows[observed_mask.argmax(0), np.arange(rows.shape[1])]  # keeps a constant exact
    class_starts = np.flatnonzero(np.diff(codes, prepend=-1))
    sums = np.add.reduceat(np.where(observed_mask, rows - origin, 0), class_starts)
    counts = np.add.reduceat(observed_mask, class_starts, dtype=float)
    means = np.where(counts > 0, sums / np.maximum(counts, 1), sums.sum(0) / counts.sum(0))
    return np.where(observed_mask, rows, (means + origin)[codes])


def impute_missing_values(
    data: TrainingSet, missing_mask: Array, max_cycles: int | None = None
) -> TrainingSet:
    """Return `data` with the cells of the (n, p) `missing_mask` at their conditional means.

    Those cells must hold the values of `fill_with_class_means`. `max_cycles` limits EM.
    """
    is_varying = data.varies_within_class
    missing_fractions = np.add.reduceat(missing_mask * data.fractions[:, None], data.class_starts)
    observed_fractions = np.where(is_varying, 1 - data.proportions @ missing_fractions, np.inf)
    variances = data.pooled_variances / observed_fractions
    if 1 < np.count_nonzero(is_varying) < len(data.rows):
        data = _impute_by_em(data, missing_mask, variances, max_cycles or defaults.EM_MAX_CYCLES)
    else:
        # Wide data have no p × p matrix, and a class's mean would leak its rows' labels.
        column_means = np.average(data.rows, 0, ~missing_mask * data.weights[:, None])
        rows = np.where(missing_mask & is_varying, column_means, data.rows)
        is_scored = np.ones(len(rows), bool)
        imputation = Imputation(missing_mask, is_scored, missing_fractions * variances)
        data = replace(data, rows=rows, imputation=imputation)
    return data.reweight(data.fractions)


def _impute_by_em(
    data: TrainingSet, missing_mask: Array, variances: Floats, max_cycles: int
) -> TrainingSet:
    """Impute the varying columns of `data` by EM, standardised by the (p,) `variances`."""
    columns = np.flatnonzero(data.varies_within_class)
    mask = missing_mask[:, columns]
    scale = np.sqrt(variances[columns])
    incomplete = np.where(mask, np.nan, data.rows[:, columns])
    sizes = np.bincount(data.codes, data.fractions > 0)
    result = MissingDataEM(incomplete, data.codes, data.weights, sizes, scale).run(max_cycles)
    rows = data.rows.copy()
    rows[:, columns] = np.where(mask, result.rows, incomplete)

    is_scored = _choose_scored_rows(data, mask.sum(1))
    scored_mask = mask & is_scored[:, None]
    validation_rows = data.validation_rows
    if scored_mask.any():
        validation_rows = (rows if validation_rows is None else validation_rows).copy()
        unsupervised = _impute_without_labels(result, scored_mask, scale)
        validation_rows[:, columns] = np.where(mask, unsupervised, validation_rows[:, columns])
    imputation = embed_imputation(result, columns, missing_mask, is_scored)
    return replace(data, rows=rows, validation_rows=validation_rows, imputation=imputation)


def embed_imputation(
    result: ImputedRows, columns: Array, missing_mask: Array, is_scored: Array
) -> Imputation:
    """Expand `result`, which covers only `columns`, to all those of the (n, p) `missing_mask`."""
    p = missing_mask.shape[1]

    def embed_matrix(matrix: Floats) -> Floats:
        if len(columns) == p:
            return matrix
        full = np.zeros((p, p))
        full[np.ix_(columns, columns)] = matrix
        return full

    variances = np.zeros((len(result.variances), p))
    variances[:, columns] = result.variances
    class_scatters = {k: embed_matrix(scatter) for k, scatter in result.class_scatters.items()}
    return Imputation(
        missing_mask, is_scored, variances, class_scatters, embed_matrix(result.pooled_scatter)
    )


def _impute_without_labels(result: ImputedRows, mask: Array, scale: Floats) -> Floats:
    """Impute the cells of `result.rows` in `mask` under one Gaussian for all classes, so that
    validation does not see their labels. `scale` is the (p,) one that EM used."""
    deviations = np.ascontiguousarray((result.rows - result.total_mean) / scale)
    covariance = result.total_covariance / np.outer(scale, scale)
    total_stds = np.sqrt(np.diagonal(covariance))  # large, if the classes lie far apart
    deviations /= total_stds
    precision = invert_covariances(covariance[None] / np.outer(total_stds, total_stds))
    compute_conditional_means(deviations, mask, precision)
    return deviations * total_stds * scale + result.total_mean


def _choose_scored_rows(data: TrainingSet, missing_counts: Array) -> Array:
    """Return an (n,) mask of the rows to validate on: each class's lowest `missing_counts`."""
    is_scored: Array = missing_counts == 0
    # An incomplete row can be scored only by folds. That is not worth it for a class of a few rows.
    min_class_size = defaults.PROBE_ROWS if is_scored.mean() > 0.5 else 0
    for class_slice in data.class_slices:
        counts = missing_counts[class_slice]
        if len(counts) >= min_class_size:
            rank = min(len(counts) // 2, max(defaults.MIN_SCORED_ROWS, len(counts) // 10))
            is_scored[class_slice] = counts <= np.partition(counts, rank)[rank]
    return is_scored
