"""Estimating each class's scale and null distribution from its rows' held-out distances."""

from typing import NamedTuple

import numpy as np

from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.selection import defaults
from gqda._fit.selection.calibration import ValidationSet
from gqda._rules.null_distributions import (
    ChiSquared,
    Empirical,
    NullDistribution,
    estimate_tail_index,
)
from gqda._types import Floats

_MAX_KNOTS = 256  # in a table; the interpolation error is then below the sampling error
_MIN_RELATIVE_DISTANCE = 1e-6  # of the mean distance; a floor for rows that coincide


class _SurvivalTable(NamedTuple):
    knots: Floats  # ascending
    survivals: Floats  # the probability that a new value is at least each knot
    tail_exponent: float  # of the power law beyond the last knot


class NullEstimator:
    """Weighted statistics, by class, of (n,) values for the rows of `validation_set`.

    In each method, `distances` are those rows' held-out squared distances to their true classes.
    """

    def __init__(self, data: TrainingSet, validation_set: ValidationSet) -> None:
        self._n_classes = data.n_classes
        self._codes = codes = validation_set.codes
        fractions = validation_set.fractions
        if data.validation_factors is not None:  # a point mass would make all other rows atypical
            fractions = fractions / data.validation_factors[validation_set.rows]
            fractions = fractions / np.bincount(codes, fractions)[codes]
        self._fractions = fractions
        self._observation_fractions = fractions / data.observation_counts[validation_set.rows]
        squares = np.bincount(codes, fractions * self._observation_fractions, data.n_classes)
        # Grouped rows count as fewer, and the class's mean takes one: two rows give one distance.
        independent_fractions = (1 - data.mean_variances) / validation_set.design_effect
        sizes = np.maximum(independent_fractions / np.maximum(squares, 1e-300), 1)
        self._sizes = sizes * (squares > 0)
        self._dofs = np.maximum(self._sizes - 1, 0)
        self._weights = fractions * self._sizes[codes]

    def compute_class_means(self, values: Floats) -> Floats:
        """Compute the (K,) weighted means of the (n,) `values`; 0 for a class with no row."""
        return np.bincount(self._codes, self._fractions * values, self._n_classes).astype(float)

    def estimate_scales(self, distances: Floats, n_features: int) -> Floats:
        """Estimate the (K,) factors on the covariances that make `distances` average p."""
        if not distances.any():
            return np.ones(self._n_classes)
        codes = self._codes
        distances = np.maximum(distances, _MIN_RELATIVE_DISTANCE * distances.mean())
        geometric_means = np.exp(self.compute_class_means(np.log(distances)))
        clipped = np.minimum(distances, defaults.OUTLIER_GAP**2 * geometric_means[codes])
        means = np.where(self._sizes > 0, self.compute_class_means(clipped), 1)
        variance = self._compute_pooled_variance(clipped / means[codes], np.ones(self._n_classes))
        log_scales, _ = _shrink_to_mean(np.log(means), variance, self._sizes)
        scales: Floats = np.exp(log_scales)
        mean_distance = np.average(clipped / scales[codes], weights=self._weights)
        return scales * float(mean_distance / n_features)

    def estimate_distribution(self, distances: Floats, n_features: int) -> NullDistribution:
        """Estimate the distribution of `distances` in each class.

        Each large class has a table. The small ones share table 0, of standardised log distances,
        which is widened for each class by the uncertainty of its location and standard deviation.
        """
        if not distances.any():
            return ChiSquared(n_features)
        standardized, locations, widths = self._standardize_logs(distances)
        max_log = defaults.OUTLIER_GAP**2
        unit_weights = self._observation_fractions * self._sizes[self._codes]
        shared_values = np.exp(np.clip(standardized, -max_log, max_log))
        tables = [_tabulate_survival(shared_values, self._weights, unit_weights)]
        is_large = self._sizes >= defaults.LARGE_SAMPLE_ROWS
        for k in np.flatnonzero(is_large):
            rows = slice(*np.searchsorted(self._codes, [k, k + 1]))
            table = _tabulate_survival(distances[rows], self._weights[rows], unit_weights[rows])
            tables.append(table)
        knots, survivals, exponents = zip(*tables, strict=True)
        # Few rows cannot show that the tail is light. This bounds its index in terms of D.
        max_exponent = defaults.MIN_TAIL_INDEX + self._sizes.sum() / defaults.ROWS_PER_TAIL_INDEX
        max_exponent *= np.median(widths)
        return Empirical(
            table_indices=np.cumsum(is_large) * is_large,
            scales=np.where(is_large, 1, np.exp(locations)),
            powers=np.where(is_large, 1, 1 / widths),
            table_offsets=np.cumsum([0, *map(len, knots)]),
            knots=np.concatenate(knots),
            survivals=np.concatenate(survivals),
            tail_indices=np.array([min(exponents[0], max_exponent), *exponents[1:]]),
        )

    def _standardize_logs(self, distances: Floats) -> tuple[Floats, Floats, Floats]:
        """Standardise the logarithms of `distances` within each class.

        Returns those (n,) values, and the (K,) predictive locations and widths for a new row.
        """
        codes = self._codes
        dofs = self._dofs
        logs = np.log(np.maximum(distances, _MIN_RELATIVE_DISTANCE * distances.mean()))
        means = self.compute_class_means(logs)
        pooled_variance = self._compute_pooled_variance(logs, means)
        locations, location_variances = _shrink_to_mean(means, pooled_variance, self._sizes)

        sums_of_squares = self._sizes * self.compute_class_means((logs - means[codes]) ** 2)
        variances = sums_of_squares / np.maximum(dofs, 1e-9)
        variances = np.maximum(variances, pooled_variance / defaults.OUTLIER_GAP**2)
        log_stds = np.log(variances) / 2 + 0.5 / np.maximum(dofs, 1)
        log_stds, log_std_variances = _shrink_to_mean(log_stds, 0.5, dofs * (dofs >= 1))
        stds = np.exp(log_stds)

        # A row helped to locate its class, which reduces its deviation by this factor.
        deflations = np.sqrt(np.maximum(1 - location_variances / pooled_variance, 0.25))
        standardized = (logs - locations[codes]) / (stds * deflations)[codes]
        inflations = np.exp(defaults.SPREAD_INFLATION * log_std_variances)
        return standardized, locations, np.sqrt(stds**2 + location_variances) * inflations

    def _compute_pooled_variance(self, values: Floats, means: Floats) -> float:
        """Compute the variance of the (n,) `values` about the (K,) `means`; 1 if there is none."""
        dof = self._dofs.sum()
        sum_of_squares = self._sizes @ self.compute_class_means((values - means[self._codes]) ** 2)
        return float(sum_of_squares / dof) if dof and sum_of_squares else 1.0


def make_shared_null_distribution(distances: Floats, n_classes: int) -> NullDistribution:
    """Make a null distribution in which all classes share one table of `distances`."""
    weights = np.ones(len(distances))
    knots, survivals, exponent = _tabulate_survival(distances, weights, weights)
    allowance = len(distances) / defaults.ROWS_PER_TAIL_INDEX * np.log(distances).std()
    return Empirical(
        table_indices=np.zeros(n_classes, np.intp),
        scales=np.ones(n_classes),
        powers=np.ones(n_classes),
        table_offsets=np.array([0, len(knots)]),
        knots=knots,
        survivals=survivals,
        tail_indices=np.array([min(exponent, defaults.MIN_TAIL_INDEX + allowance)]),
    )


def _shrink_to_mean(values: Floats, unit_variance: float, sizes: Floats) -> tuple[Floats, Floats]:
    """Apply James–Stein shrinkage to (K,) `values`, whose variances are `unit_variance` / `sizes`.

    Returns the posterior means and variances. A class of size 0 gets the mean of the others.
    """
    has_data = sizes > 0
    if not has_data.any():
        return np.zeros(len(values)), np.full(len(values), unit_variance)
    n_estimates = has_data.sum()
    error_variances = unit_variance / sizes[has_data]
    grand_mean = values[has_data].mean()
    deviations = values[has_data] - grand_mean
    sum_of_squares = (deviations**2).sum()
    prior_variance = np.inf  # three classes or fewer cannot show that they are alike
    if n_estimates > 3:
        mean_error = error_variances.mean()
        excess = sum_of_squares / (n_estimates - 3) - mean_error
        prior_variance = max(excess, mean_error / n_estimates)
    reliabilities = 1 / (1 + error_variances / prior_variance)
    means = np.full(len(values), grand_mean)
    means[has_data] = grand_mean + reliabilities * deviations
    variances = np.full(len(values), min(prior_variance, sum_of_squares + unit_variance))
    variances[has_data] = reliabilities * error_variances
    return means, variances


def _tabulate_survival(values: Floats, weights: Floats, unit_weights: Floats) -> _SurvivalTable:
    """Tabulate the empirical survival function of the (n,) `values`.

    `weights` count each value's observations, and `unit_weights` are the weights of one of them.
    Tied observations get the p-value of the first.
    """
    n = len(values)
    order = np.argsort(values)
    values = values[order]
    weights = weights[order]
    survivals = 1 - (np.cumsum(weights) - weights + unit_weights[order]) / (weights.sum() + 1)
    # Dense in the tail, where p-values matter
    ranks_from_top = np.r_[np.geomspace(1, n, _MAX_KNOTS // 2), np.linspace(1, n, _MAX_KNOTS // 2)]
    indices = np.unique(n - np.rint(ranks_from_top).astype(np.intp))
    return _SurvivalTable(values[indices], survivals[indices], estimate_tail_index(values))
