"""The definition of each output, in the array API.

Each function takes a `Batch` and, unless it starts from the rows, the values of the output that it
is derived from. `_backends/output_specs.py` connects them. Every back end evaluates these
functions; the CPU back end has kernels for most, and evaluates them for the rows those reject.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gqda._rules.array_api import compute_nan_guard, concat
from gqda._rules.batch import Batch
from gqda._rules.gaussian import Gaussian
from gqda._rules.mixture import Mixture
from gqda._types import Array, Floats

# From the rows


def compute_scores(batch: Batch) -> Any:
    """Return the (n, K) scores."""
    adapted = batch.load_rule()
    rows = batch.prepare_rows(batch.rows, adapted)
    return adapted.rule.compute_scores(batch.xp, rows, batch.log_priors)


def compute_active_distances(batch: Batch) -> Any:
    """Return the (n, K) squared distances on the active columns."""
    adapted = batch.load_rule()
    rule = adapted.rule.gaussian
    assert rule is not None
    rows = batch.prepare_rows(batch.rows, adapted)
    distances = rule.compute_squared_distances(batch.xp, rows)
    return distances + compute_nan_guard(batch.xp, rows) if rule.excluded_columns else distances


def compute_contributions(batch: Batch) -> Any:
    """Return the (n, K, p) feature contributions, relative to the (1, p) baseline `argument`."""
    xp = batch.xp
    adapted = batch.load_rule(full_precision=True)
    rule = adapted.rule.gaussian
    assert rule is not None
    rows, baseline = (
        rule.select_active_columns(xp, batch.prepare_rows(values, adapted, full_precision=True))
        for values in (batch.rows, batch.argument)
    )
    rule = replace(rule, means=rule.select_active_columns(xp, rule.means), excluded_columns=None)
    by_class = [
        rule.compute_contributions(xp, rows, baseline, k) for k in range(rule.means.shape[0])
    ]
    contributions = xp.stack(by_class, axis=1)
    if excluded := batch.gaussian.excluded_columns:  # they all index an appended column of zeros
        nan_guard = compute_nan_guard(xp, batch.full_precision_rows)[:, None, :]
        padded = concat(xp, [contributions, xp.zeros_like(contributions[..., :1]) + nan_guard], 2)
        indices = batch.load_parameter("active indices", excluded.compute_active_indices)
        contributions = xp.take(padded, indices, axis=2)
    return contributions


# From the scores


def compute_probabilities(batch: Batch, scores: Any) -> Any:
    """Return the (n, K) softmax of `scores`."""
    return batch.get_posterior(scores).probabilities


def compute_log_probabilities(batch: Batch, scores: Any) -> Any:
    """Return the (n, K) log softmax of `scores`."""
    return batch.get_posterior(scores).log_probabilities


def find_max_score_classes(batch: Batch, scores: Any) -> Any:
    """Return the (n,) index of the first class with the largest score."""
    return batch.get_posterior(scores).argmax


def find_min_cost_classes(batch: Batch, probabilities: Any) -> Any:
    """Return the (n,) index of the class of least expected cost, for the (K, K) costs `argument`.

    A class of prior 0 has an infinite cost.
    """
    xp = batch.xp
    penalties = xp.where(xp.isinf(batch.log_priors), -batch.log_priors, 0)
    return xp.argmin(probabilities @ batch.argument + penalties, axis=1)


# From the squared distances on the active columns


def _load_excluded_columns(batch: Batch) -> Any:
    """Return the rule's `ExcludedColumns` in full precision, or None."""
    excluded = batch.gaussian.excluded_columns
    return excluded and batch.load_parameter("excluded", lambda: excluded, full_precision=True)


def _has_missing_values(batch: Batch) -> bool:
    return batch.marginalize is not None and bool(np.isnan(batch.rows).any())


def compute_squared_mahalanobis(batch: Batch, distances: Any) -> Any:
    """Return the (n, K) squared distances on all columns, in the dtype of `distances`."""
    xp = batch.xp
    excluded = _load_excluded_columns(batch)
    if excluded is None or not excluded.dependent_columns.shape[0]:
        return distances
    means = batch.load_parameter("means", lambda: batch.rule.means, full_precision=True)
    with np.errstate(over="ignore", invalid="ignore"):
        terms = excluded.compute_squared_distances(
            xp, batch.full_precision_rows, means, omit=_has_missing_values(batch)
        )
        return xp.astype(distances + xp.where(xp.isnan(terms), math.inf, terms), distances.dtype)


def compute_typicality(batch: Batch, distances: Any) -> Any:
    """Return the (n, K) p-values of the rows under each class's null distribution."""
    xp = batch.xp
    assert batch.null_distribution is not None
    distances = compute_squared_mahalanobis(batch, distances)
    p_values = batch.apply_on_host(batch.null_distribution.compute_survival, distances)
    if _has_missing_values(batch):
        _write_marginal_p_values(batch, distances, p_values)
    if excluded := _load_excluded_columns(batch):
        # A row that differs in a constant column is at most as typical as that was in training.
        has_violation = excluded.find_violations(xp, batch.full_precision_rows)[:, None]
        is_capped = has_violation & (p_values > excluded.violation_rate)
        p_values = xp.where(is_capped, excluded.violation_rate, p_values)
    return p_values


def _write_marginal_p_values(batch: Batch, distances: Array, p_values: Array) -> None:
    """Overwrite the (n, K) `p_values` of the rows that have missing values."""
    assert batch.null_distribution is not None
    rule = batch.gaussian
    missing_mask = rule.select_active_columns(np, np.isnan(batch.rows))
    if excluded := rule.excluded_columns:  # a column that is pure noise is one more dimension
        noise_columns = excluded.dependent_columns[excluded.coefficients.shape[1] :]
        missing_mask = np.c_[missing_mask, np.isnan(batch.rows[:, noise_columns])]
    n_missing = missing_mask.sum(1)
    n_dimensions = missing_mask.shape[1]
    is_partial = (n_missing > 0) & (n_missing < n_dimensions)
    with np.errstate(over="ignore"):
        p_values[is_partial] = batch.null_distribution.compute_marginal_survival(
            distances[is_partial], n_missing[is_partial, None], n_dimensions
        )
    p_values[n_missing == n_dimensions] = 1


class DensityTerms(NamedTuple):
    """log density = intercept + slope·h(D), where h(D) is D or log(1 + D/tail_scale)."""

    intercepts: Any
    slope: Any
    tail_scale: float | None


def compute_density_terms(rule: Gaussian, log_dets: Floats, n_observed: Any) -> DensityTerms:
    """Return the terms of the log density on `n_observed` columns with these `log_dets`."""
    from scipy.special import gammaln  # slow to import

    df = rule.adjustment.degrees_of_freedom
    if df is None:
        return DensityTerms(-(log_dets + n_observed * np.log(2 * np.pi)) / 2, -0.5, None)
    # Student's t with covariance Σ has the shape matrix Σ·(df − 2)/df.
    log_normalizers = log_dets + n_observed * np.log((df - 2) * np.pi)
    intercepts = gammaln((df + n_observed) / 2) - gammaln(df / 2) - log_normalizers / 2
    return DensityTerms(intercepts, -(df + n_observed) / 2, df - 2)


def compute_complete_density_terms(rule: Gaussian) -> DensityTerms:
    """Return the terms of the log density of a complete row, with (K,) intercepts."""
    return compute_density_terms(rule, rule.compute_covariance_log_dets(), rule.means.shape[1])


def compute_log_density(batch: Batch, distances: Any) -> Any:
    """Return the (n, K) log densities, on all observed columns."""
    xp = batch.xp
    rule = batch.gaussian
    if batch.marginalize:
        distances, log_dets, n_observed = batch.marginalize(batch.rows, distances)
        if excluded := rule.excluded_columns:
            observed_mask = excluded.compute_observed_mask(np, batch.rows)
            log_dets += (observed_mask @ np.log(excluded.noise_variances))[:, None]
            n_observed += observed_mask.sum(1)
            n_observed += (~np.isnan(batch.rows[:, excluded.constant_columns])).sum(1)
        intercepts, slope, tail_scale = compute_density_terms(rule, log_dets, n_observed[:, None])
    else:
        terms = compute_complete_density_terms(rule)
        _, slope, tail_scale = terms
        intercepts = batch.load_parameter("density intercepts", lambda: terms.intercepts)
    distances = compute_squared_mahalanobis(batch, distances)
    if excluded := _load_excluded_columns(batch):  # a constant column has a variance of 1
        with np.errstate(over="ignore"):
            squares = excluded.compute_constant_deviations(xp, batch.full_precision_rows) ** 2
        sum_squares = np.nansum if batch.marginalize else xp.sum
        sums = sum_squares(squares, axis=1, keepdims=True)
        distances = distances + xp.astype(sums, distances.dtype, copy=False)
    transformed = distances if tail_scale is None else xp.log1p(distances / tail_scale)
    return intercepts + slope * transformed


def compute_score_terms(batch: Batch, distances: Any) -> Any:
    """Return the (n, 3, K) volume, distance and correction terms of the scores."""
    xp = batch.xp
    if batch.marginalize:
        distances, log_dets, n_observed = batch.marginalize(batch.rows, distances)
        statistics = np.empty(distances.shape)
        for count in np.flatnonzero(np.bincount(n_observed)).tolist():
            mask = n_observed == count
            statistics[mask] = batch.gaussian.compute_statistics(
                np, distances[mask], log_dets[mask], count
            )
    else:
        rule = batch.load_rule().rule.gaussian
        assert rule is not None
        log_dets = xp.broadcast_to(rule.covariances.compute_log_dets(xp), distances.shape)
        statistics = rule.compute_statistics(xp, distances, log_dets, rule.n_active)
    return xp.stack([-log_dets, -distances, distances + log_dets - statistics], axis=1) / 2


def unpack_score_terms(xp: Any, terms: Any, log_priors: Any) -> tuple[Any, ...]:
    """Split (..., 3, K) `terms` into the (..., K) log prior, volume, distance and correction."""
    volume, distance, correction = xp.unstack(terms, axis=-2)
    log_prior = xp.zeros_like(volume) + xp.astype(log_priors, volume.dtype, copy=False)
    return log_prior, volume, distance, correction


# From the values of a mixture's M components to those of its K classes, in NumPy. Each function
# takes the (n, p) warped rows, their (n, M) distances, and the output's values for the components.


def reduce_by_min(rule: Mixture, warped: Floats, distances: Floats, values: Array) -> Any:
    """Return the (n, K) minimum of `values` in each class."""
    return rule.group_by_class(np, values).min(2)


def reduce_by_max(rule: Mixture, warped: Floats, distances: Floats, values: Array) -> Any:
    """Return the (n, K) maximum of `values` in each class."""
    return rule.group_by_class(np, values).max(2)


def reduce_log_densities(rule: Mixture, warped: Floats, distances: Floats, values: Array) -> Any:
    """Return the (n, K) log of each class's weighted sum of densities, in the original units."""
    log_jacobians = rule.warp.compute_log_jacobians(warped)[:, None] if rule.warp else 0
    return rule.compute_log_sums(np, values) + log_jacobians


def reduce_score_terms(rule: Mixture, warped: Floats, distances: Floats, values: Array) -> Any:
    """Return (n, 3, K): the nearest component's volume and distance, and the remaining score."""
    scores = rule.combine_scores(np, values.sum(1))
    nearest = rule.component_offsets[:-1] + rule.group_by_class(np, distances).argmin(2)
    terms = np.take_along_axis(values, nearest[:, None], 2)
    terms[:, 2] = scores - terms[:, 0] - terms[:, 1]
    return terms
