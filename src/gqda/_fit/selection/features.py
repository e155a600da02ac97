"""Univariate tests that find the features which do not discriminate between the classes."""

import numpy as np

from gqda._fit.preprocessing.training_set import TrainingSet, make_slices
from gqda._fit.selection import defaults
from gqda._types import Array, Floats

_FEATURE_COUNTS = (10, 30, 100, 300, 1000, 3000)
_MAX_CELLS = 4_000_000  # rows × selected features, which every fold holds at once


def compute_f_statistics(data: TrainingSet) -> Floats:
    """Compute each column's F statistic, (p,): the larger of ANOVA's and Levene's."""
    means = data.moments.means
    variances = data.moments.variances
    absolute_deviations = np.zeros(means.shape)
    for k, class_slice in enumerate(data.class_slices):
        rows = data.rows[class_slice]
        fractions = data.fractions[class_slice]
        for block in make_slices(len(rows), data.n_features):
            deviations = rows[block] - means[k]
            np.abs(deviations, out=deviations)
            absolute_deviations[k] += np.einsum("i,ij->j", fractions[block], deviations)
    return np.maximum(
        _compute_anova(data, means, variances),
        _compute_anova(data, absolute_deviations, variances - absolute_deviations**2),
    )


def _compute_anova(data: TrainingSet, means: Floats, variances: Floats) -> Floats:
    """Compute the (p,) one-way F statistics from the classes' (K, p) `means` and `variances`."""
    sizes = data.effective_sizes
    squared_effects = (means - np.average(means, 0, sizes)) ** 2
    between = np.einsum("k,kj->j", sizes, squared_effects) / (data.n_classes - 1)
    within = np.einsum("k,kj->j", sizes, variances) / max(sizes.sum() - data.n_classes, 1)
    statistics: Floats = between / np.maximum(within, np.finfo(float).eps * data.pooled_variances)
    return statistics


def list_feature_counts(data: TrainingSet) -> list[int]:
    """List the numbers of features to try keeping: none, if most features are informative."""
    max_count = min(data.n_features / 2, _MAX_CELLS / len(data.rows))
    counts = [count for count in _FEATURE_COUNTS if count <= max_count]
    if not counts or data.is_wide:
        return counts
    return counts if np.median(compute_f_statistics(data)) < defaults.NOISE_F_STATISTIC else []


def rank_features(data: TrainingSet) -> Array:
    """Return the column indices of `data` by descending F statistic."""
    return np.argsort(-compute_f_statistics(data), stable=True)


def find_incomparable_columns(data: TrainingSet) -> Array:
    """Find the columns observed in fewer than two classes, whose differences are spurious."""
    if data.imputation is None:
        return np.empty(0, np.intp)
    is_scored = data.imputation.is_scored
    observed_mask = ~data.imputation.missing_mask & is_scored[:, None]
    counts = np.add.reduceat(observed_mask, data.class_starts, dtype=np.intp)
    min_counts = defaults.FREQUENT_FRACTION * np.bincount(data.codes, is_scored)
    return np.flatnonzero(np.count_nonzero(counts > min_counts[:, None], axis=0) < 2)


def find_weak_flags(data: TrainingSet) -> Array:
    """Find the binary columns whose rates do not differ between the classes, by χ² tests of each
    column and of all those together.

    Under a Gaussian, a rare value in such a column decides the class of any row that has it.
    """
    from scipy.special import chdtri  # slow to import

    rates = (data.moments.means - data.moments.low) / data.ranges
    # Only a binary column attains the Bhatia–Davis bound on the variance.
    variance_deficits = rates * (1 - rates) - data.moments.variances / data.ranges**2
    binary_columns = np.flatnonzero(data.proportions @ variance_deficits < 1e-9)
    if not len(binary_columns):
        return binary_columns
    rates = rates[:, binary_columns]
    overall_rates = np.average(rates, 0, data.effective_sizes)
    variances = np.maximum(overall_rates * (1 - overall_rates), 1e-300)
    statistics = data.effective_sizes @ (rates - overall_rates) ** 2 / variances
    is_weak = statistics < chdtri(data.n_classes - 1, defaults.SIGNIFICANCE)
    joint_dof = (data.n_classes - 1) * max(int(is_weak.sum()), 1)
    is_jointly_significant = statistics[is_weak].sum() > chdtri(joint_dof, defaults.SIGNIFICANCE)
    weak_columns: Array = binary_columns[is_weak & ~is_jointly_significant]
    return weak_columns
