"""Finding the columns that the others determine in all but a few rows.

Such a column is constant, nearly so, or a linear combination of other columns. If kept, it would
decide the class of any new row that violates the relation, on no evidence.
"""

import numpy as np
from scipy.linalg import cho_solve, qr, solve_triangular

from gqda import _kernels
from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.products import multiply
from gqda._fit.selection import defaults
from gqda._rules.excluded_columns import ExcludedColumns
from gqda._rules.factors import ROUNDING_TOLERANCE, compute_correlation
from gqda._types import Array, Floats

# A column is a combination if the others leave less than this fraction of its variance unexplained.
# A float32 sum leaves 2e-12.
_MAX_UNEXPLAINED_VARIANCE = 1e-10
# The noise variance allowed in a new row's combination, for rounding, relative to that of its terms
_RELATIVE_NOISE_VARIANCE = 1e-5


def find_excluded_columns(data: TrainingSet) -> ExcludedColumns:
    """Find the constant columns of `data`, and the linear combinations among the others."""
    is_constant, usual_values, violation_rate = _find_constant_columns(data)
    constant = np.flatnonzero(is_constant)
    varying = np.flatnonzero(~is_constant)
    dependent, coefficients, noise = _find_linear_combinations(data.select_columns(varying))
    active = np.delete(np.arange(len(varying)), dependent)
    return ExcludedColumns(
        active_columns=varying[active],
        dependent_columns=varying[dependent],
        coefficients=coefficients[active],
        noise_variances=noise,
        constant_columns=constant,
        constant_values=usual_values[constant],
        violation_rate=violation_rate,
    )


def _find_constant_columns(data: TrainingSet) -> tuple[Array, Floats, float]:
    """Find the columns that have one value in all but a few rows, which *violate* them.

    Returns a (p,) mask of those, each column's usual value, and the probability that a new row
    violates some constant column.
    """
    columns, usual_values, violations = _find_rarely_violated_columns(data)
    class_rates = np.add.reduceat(violations * data.fractions[:, None], data.class_starts)
    is_rare = class_rates.max(0) < defaults.FREQUENT_FRACTION * (
        1 - ROUNDING_TOLERANCE * len(data.rows)
    )
    rate = data.weights[violations[:, is_rare].any(1)].sum()
    max_rate = (
        defaults.FREQUENT_FRACTION if data.n_classes > 1 else defaults.ONE_CLASS_SPARSE_FRACTION
    )
    if rate > max_rate:  # in sparse data, many weak columns add up to evidence
        is_rare = ~violations.any(0)
    is_constant = np.zeros(data.n_features, bool)
    is_constant[columns[is_rare]] = True
    is_constant[0] &= not is_constant.all()  # a rule needs a column, even an uninformative one
    return is_constant, usual_values, _smooth_violation_rate(data, rate, violations, is_constant)


def _find_rarely_violated_columns(data: TrainingSet) -> tuple[Array, Floats, Array]:
    """Find the m columns in which fewer than MIN_EVIDENCE_ROWS rows differ from one value.

    Returns their indices, the (p,) usual values, and an (n, m) mask of the cells that differ.
    """
    # So few violations cannot move the median of twice as many rows.
    n_probes = min(2 * defaults.MIN_EVIDENCE_ROWS - 1, len(data.rows))
    probes = data.rows[np.linspace(0, len(data.rows) - 1, n_probes).astype(np.intp)]
    medians = np.sort(probes, axis=0)[n_probes // 2]
    tolerances = ROUNDING_TOLERANCE * np.abs(medians)
    probe_counts = (np.abs(probes - medians) > tolerances).sum(0)
    columns = np.flatnonzero(probe_counts < min(defaults.MIN_EVIDENCE_ROWS, n_probes))
    violations = np.abs(data.rows[:, columns] - medians[columns]) > tolerances[columns]
    counts = np.einsum("i,ij->j", data.observation_counts, violations)
    if data.moments.detail:  # the sample may lack some, but each adds at most a squared range
        squares = np.einsum("k,kj->j", data.moments.sizes, data.moments.variances[:, columns])
        counts = np.maximum(counts, squares / data.ranges[columns] ** 2)
    has_few = counts < defaults.MIN_EVIDENCE_ROWS
    return columns[has_few], medians, violations[:, has_few]


def _smooth_violation_rate(
    data: TrainingSet, rate: float, violations: Array, is_constant: Array
) -> float:
    """Convert the observed `rate` of rows with `violations` to a probability for a new row."""
    # Good–Turing: a new row is as likely to be a column's first violation as a training row was to
    # be its only one.
    is_only_violation = violations[:, np.count_nonzero(violations, axis=0) == 1].any(1)
    rate = max(rate, data.weights[is_only_violation & (data.observation_counts == 1)].sum())
    n_observations = data.observation_counts.sum()
    if rate:  # as a p-value, which counts the new row too: (violations + 1)/(n + 1)
        rate += (1 - rate) / (n_observations + 1)
    if data.imputation:  # a constant that was observed in few rows is weak evidence
        observed_counts = data.observation_counts @ ~data.imputation.missing_mask[:, is_constant]
        is_mostly_missing = observed_counts < n_observations / 2
        rate = np.max(1 / (observed_counts[is_mostly_missing] + 1), initial=rate)
    return min(float(rate), 1.0)


def _find_linear_combinations(data: TrainingSet) -> tuple[Array, Floats, Floats]:
    """Find the d columns that are linear combinations of others, in every class alike.

    Returns their indices, their (p, d) regression coefficients, and their (d,) noise variances.
    """
    empty_result = np.empty(0, np.intp), np.empty((data.n_features, 0)), np.empty(0)
    if data.n_features < 2 or data.is_wide:
        return empty_result
    pooled = data.pooled_covariance
    varying = np.flatnonzero(data.varies_within_class)
    dependent = varying[
        _find_redundant_columns(compute_correlation(pooled[np.ix_(varying, varying)]))
    ]
    if not len(dependent):
        return empty_result
    regressors = np.setdiff1d(varying, dependent)
    factor = pooled[np.ix_(regressors, regressors)]
    has_failed = _kernels.factor_matrices(factor[None])
    if has_failed or _has_full_leverage_row(data, regressors, factor):
        return empty_result
    coefficients = np.zeros((data.n_features, len(dependent)))
    coefficients[regressors] = cho_solve((factor, True), pooled[np.ix_(regressors, dependent)])
    term_variances = np.diagonal(pooled)[:, None] * coefficients**2
    variances = np.diagonal(pooled)[dependent]
    coefficients[term_variances < _MAX_UNEXPLAINED_VARIANCE * variances] = 0  # rounding error
    noise = _RELATIVE_NOISE_VARIANCE * (term_variances.sum(0) + variances) / 2
    # A relation that the class means violate discriminates between the classes, so it is kept.
    means = data.moments.means - data.moments.means[0]
    is_valid = ((means[:, dependent] - multiply(means, coefficients)) ** 2 < noise / 100).all(0)
    return dependent[is_valid], coefficients[:, is_valid], noise[is_valid]


def _has_full_leverage_row(data: TrainingSet, columns: Array, factor: Floats) -> bool:
    """Return whether one row gives all the variance in some direction of `columns`.

    The rows are then too few to tell a relation from chance. `factor` is the lower Cholesky factor
    of those columns' pooled covariance.
    """
    whitened = solve_triangular(factor, data.compute_residuals()[:, columns].T, lower=True)
    fractions = data.influences / data.observation_counts * data.can_hold_out
    leverages = (whitened**2).sum(0) * fractions / (1 - fractions) * data.proportions[data.codes]
    return bool((leverages > 0.99).any())


def _find_redundant_columns(correlation: Floats) -> Array:
    """Find the columns without which the (p, p) `correlation` is nonsingular.

    They have the largest loading in each relation, as a sum has beside its terms, so they do not
    depend on the column order.
    """
    p = len(correlation)
    # With a little jitter the factorisation continues past a combination, leaving a tiny pivot.
    factor = correlation + _MAX_UNEXPLAINED_VARIANCE / 1000 * np.eye(p)
    has_failed = _kernels.factor_matrices(factor[None])
    small_pivots = np.flatnonzero(np.diagonal(factor) ** 2 < _MAX_UNEXPLAINED_VARIANCE)
    if has_failed or not len(small_pivots):
        return np.empty(0, np.intp)
    null_space = solve_triangular(factor, np.eye(p)[:, small_pivots], lower=True, trans="T")
    tie_breakers = 1 + 1e-6 * np.arange(p) / p  # in favour of the later column
    loadings = qr(null_space, mode="economic")[0].T * tie_breakers
    _, pivots = qr(loadings, mode="r", pivoting=True)
    return np.sort(pivots[: len(small_pivots)]).astype(np.intp)
