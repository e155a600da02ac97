"""Fitting the subgroup and component-wise rules, which choose their features for each row."""

import math

import numpy as np

from gqda._fit.closed_form import (
    check_class_moments,
    compute_correction_terms,
    compute_unbiased_covariances,
    make_collinearity_error,
    make_parameters,
)
from gqda._fit.moments import Moments
from gqda._fit.products import compute_eigenpairs, compute_gram, multiply
from gqda._fit.summary import Summary
from gqda._model.parameters import Parameters
from gqda._rules.corrections import compute_univariate_terms
from gqda._rules.factors import SINGULAR_EIGENVALUE, SingularCovarianceError, compute_whiteners
from gqda._rules.scatters import FactoredScatters, FullScatters, Scatters
from gqda._rules.screening import Componentwise, Subgroup, compute_group_starts
from gqda._types import Floats


def fit_screening(
    summary: Summary, method: str, correction: str = "asymptotic", screen_size: int | None = None
) -> Parameters:
    """Fit the `method` "subgroup" or "componentwise". The options are those of `gqda.fit`."""
    moments = summary.moments
    if not moments.has_labels:
        raise ValueError(
            f'method="{method}" selects the features that separate classes, so it needs y, '
            "but y is None."
        )
    if screen_size is None:
        screen_size = _choose_screen_size(moments, correction)
    elif screen_size > moments.n_features:
        raise ValueError(
            f"screen_size must be at most the number of features, {moments.n_features}, "
            f"not {screen_size}."
        )
    check_class_moments(moments, screen_size, correction)
    scales, offsets = compute_correction_terms(moments.counts, screen_size, correction)
    scatters = _build_scatters(summary)
    common_fields = moments.means, scales, offsets, scatters, screen_size
    if method == "subgroup":
        whiteners, log_dets = _factor_groups(moments, scatters, screen_size)
        return make_parameters(moments, method, Subgroup(*common_fields, whiteners, log_dets))
    for class_index in range(len(moments.classes)):
        _check_nonsingular_subsets(moments, scatters, screen_size, class_index)
    univariate_terms = compute_univariate_terms(
        scatters.compute_variances(), moments.counts, correction
    )
    return make_parameters(moments, method, Componentwise(*common_fields, *univariate_terms))


def _choose_screen_size(moments: Moments, correction: str) -> int:
    """Return 3⌊√p⌋, limited to p, half the smallest class, and the size `correction` allows."""
    n_features = moments.n_features
    min_count = int(moments.counts.min())
    max_size = min_count - 3 if correction == "exact" else min_count
    return max(1, min(3 * math.isqrt(n_features), n_features, min_count // 2, max_size))


def _build_scatters(summary: Summary) -> Scatters:
    """Return the unbiased class covariances of `summary`, as full matrices or as low-rank factors.

    They are factors if the sample holds every row, and each class has fewer rows than features.
    """
    moments = summary.moments
    if not (summary.sample and summary.is_deferred):
        return FullScatters(compute_unbiased_covariances(summary))
    rows = summary.sample.rows
    max_class_rows = np.bincount(rows.codes).max()
    if max_class_rows >= moments.n_features:
        return FullScatters(compute_unbiased_covariances(summary))
    counts = moments.counts
    loadings = np.zeros((len(counts), moments.n_features, max_class_rows))
    for class_index, count in enumerate(counts):
        is_in_class = rows.codes == class_index
        residuals = rows.values[is_in_class] - moments.means[class_index]
        weights = rows.weights[is_in_class] / moments.weights[class_index] * count / (count - 1)
        residuals *= np.sqrt(weights)[:, None]
        # Rotate to the principal axes, so that the model reveals the covariance but not the rows.
        gram = compute_gram(residuals / np.sqrt(moments.variances[class_index]))
        _, rotation = compute_eigenpairs(gram)
        loadings[class_index, :, : len(rotation)] = multiply(residuals.T, rotation)
    return FactoredScatters(loadings)


def _factor_groups(moments: Moments, scatters: Scatters, screen_size: int) -> tuple[Floats, Floats]:
    """Factor each class's covariance on each of G groups of s = `screen_size` consecutive features.

    Returns the (K, G, s, s) whiteners and the (K, G) log-determinants.
    """
    n_classes = len(moments.classes)
    groups = np.add.outer(
        compute_group_starts(moments.n_features, screen_size), np.arange(screen_size)
    )
    blocks = np.concatenate([scatters.compute_submatrices(np, k, groups) for k in range(n_classes)])

    def make_error(block_index: int) -> SingularCovarianceError:
        class_index, group_index = divmod(block_index, len(groups))
        columns = groups[group_index].tolist()
        return make_collinearity_error(moments, class_index, blocks[block_index], columns)

    whiteners, log_dets = compute_whiteners(blocks, make_error)
    whiteners = whiteners.reshape(n_classes, -1, screen_size, screen_size)
    return whiteners, log_dets.reshape(n_classes, -1)


def _check_nonsingular_subsets(
    moments: Moments, scatters: Scatters, screen_size: int, class_index: int
) -> None:
    """Raise SingularCovarianceError if the class `class_index` has collinear features.

    If it has no more rows than features, only pairs are checked. A larger singular subset is
    reported when a scored row selects it.
    """
    if isinstance(scatters, FullScatters) and moments.counts[class_index] > moments.n_features:
        # Every principal submatrix of a positive definite matrix is positive definite.
        covariance = scatters.matrices[class_index]
        columns = range(moments.n_features)
        compute_whiteners(
            covariance[None],
            lambda _: make_collinearity_error(moments, class_index, covariance, columns),
        )
    elif screen_size > 1:
        pair = _find_collinear_pair(scatters, class_index)
        if pair:
            covariance = scatters.compute_submatrices(np, class_index, np.array([pair]))[0]
            raise make_collinearity_error(moments, class_index, covariance, pair)


def _find_collinear_pair(scatters: Scatters, class_index: int) -> list[int]:
    """Return two columns that are perfectly correlated in the class `class_index`, or [].

    Such columns have the same absolute correlation with any linear combination of the columns. So
    sort the columns by that correlation with a random one, and compare only near neighbours.
    """
    stds = np.sqrt(scatters.compute_variances()[class_index])
    coefficients = np.random.default_rng(0).normal(size=len(stds)) / stds
    covariances = scatters.multiply(class_index, coefficients)
    sort_keys = np.abs(covariances) / stds / np.sqrt(coefficients @ covariances)
    order = np.argsort(sort_keys)
    max_difference = np.sqrt(2 * SINGULAR_EIGENVALUE)
    for lag in range(1, len(order)):
        differences = sort_keys[order[lag:]] - sort_keys[order[:-lag]]
        starts = np.flatnonzero(differences < max_difference)
        if not len(starts):
            break
        pairs = np.sort(np.c_[order[starts], order[starts + lag]], axis=1)
        pair_covariances = scatters.compute_submatrices(np, class_index, pairs)[:, 0, 1]
        correlations = np.abs(pair_covariances) / stds[pairs].prod(axis=1)
        if correlations.max() > 1 - SINGULAR_EIGENVALUE:
            return [int(column) for column in pairs[correlations.argmax()]]
    return []
