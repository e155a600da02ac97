"""The moments of all rows, when there are more than the sample holds and some cells are invalid.

Only the invalid cells are discarded, not their rows. The summary holds the moments of the *regular*
rows and, separately, the *irregular* rows themselves: those that are incomplete, or extreme in some
column. Here these are cleaned, imputed and added.
"""

from typing import NamedTuple

import numpy as np

from gqda._fit.moments import Moments, compute_moments, merge_moments
from gqda._fit.preprocessing.em import MissingDataEM
from gqda._fit.preprocessing.imputation import embed_imputation
from gqda._fit.preprocessing.training_set import TrainingSet, compute_row_medians
from gqda._fit.sampling import SampleRows
from gqda._fit.selection import defaults
from gqda._fit.summary import Summary
from gqda._input import as_table
from gqda._types import Array, Floats


class Refinement(NamedTuple):
    moments: Moments
    class_weights: Floats  # (K,): the total weight of the rows in `moments`
    irregular_factors: Floats  # (K,): the factor on the weight of an irregular row in `moments`


def extrapolate_limits(values: Floats, outlier_mask: Array, n_seen: float) -> Floats:
    """Compute the (2, p) outlier bounds for the `n_seen` rows of which `values` is a sample.

    They lie a significant gap beyond the sample's inliers or, if that is nearer, halfway to its
    outliers in `outlier_mask`.
    """
    n, p = values.shape
    inliers = np.ascontiguousarray(np.where(outlier_mask, np.nan, values).T)
    medians = compute_row_medians(inliers)
    deviations = np.fmax(np.abs(inliers - medians[:, None]), 0)
    tail_size = min(max(int(np.sqrt(n)), defaults.OUTLIER_TAIL_ROWS), n)
    tails = np.sort(np.partition(deviations, -tail_size)[:, -tail_size:])
    has_tail = (tails[:, 0] > 0) & (n > tail_size)
    hill_estimates = np.log(tails[has_tail] / tails[has_tail, :1]).mean(1)
    widths = np.full(p, np.inf)
    with np.errstate(over="ignore"):
        gap_ratios = (n_seen / n * p / defaults.SIGNIFICANCE) ** hill_estimates
        widths[has_tail] = tails[has_tail, -1] * np.maximum(gap_ratios, defaults.OUTLIER_GAP)
    min_inliers = np.fmin.reduce(inliers, 1)
    max_inliers = np.fmax.reduce(inliers, 1)
    nearest_below = values.max(0, where=outlier_mask & (values < min_inliers), initial=-np.inf)
    nearest_above = values.min(0, where=outlier_mask & (values > max_inliers), initial=np.inf)
    lower = np.fmax(medians - widths, (nearest_below + min_inliers) / 2)
    upper = np.fmin(medians + widths, (nearest_above + max_inliers) / 2)
    return np.array([lower, upper])


def refine_moments(summary: Summary, data: TrainingSet, limits: Floats) -> Refinement | None:
    """Compute the moments of all rows of `summary`, treating cells beyond `limits` as missing.

    `data` is the cleaned sample. Returns None if its moments must be used instead, because there
    are no irregular rows or the regular ones include an outlier.
    """
    assert summary.split is not None
    totals = summary.moments
    regular = summary.split.regular
    irregular = summary.split.irregular
    rows = irregular.rows
    has_outlier = regular and ((regular.low < limits[0]) | (regular.high > limits[1])).any()
    if has_outlier or not len(rows.codes):
        return None
    is_rarely_observed = _find_rarely_observed_columns(data)
    if is_rarely_observed.any():
        regular = None  # so that the column stays constant; the complete rows are few
    regular_weights = np.zeros(data.n_classes)
    regular_classes = np.empty(0, np.intp)
    if regular:
        regular_classes = np.searchsorted(totals.classes, regular.classes)
        regular_weights[regular_classes] = regular.weights
    invalid_mask = (rows.values < limits[0]) | (rows.values > limits[1]) | is_rarely_observed
    rows = rows._replace(values=np.where(invalid_mask, np.nan, rows.values))

    irregular_weights = np.bincount(rows.codes, rows.weights, data.n_classes)
    factors = np.ones(data.n_classes)
    if not irregular.is_complete:
        sampling_ratios = (totals.weights - regular_weights) / np.maximum(irregular_weights, 1e-300)
        bias_fraction = _estimate_bias_fraction(rows, regular, regular_classes, data)
        factors += bias_fraction * np.maximum(sampling_ratios - 1, 0) * (irregular_weights > 0)
    class_weights = regular_weights + factors * irregular_weights

    # Normalise the weights to sum to 1 over all rows.
    normalizers = data.proportions / class_weights
    rows = rows._replace(weights=rows.weights * (factors * normalizers)[rows.codes])
    if regular:
        regular = regular._replace(weights=(regular_weights * normalizers)[regular_classes])
    moments = _merge_with_imputed(rows, regular, regular_classes, summary, data)
    # Outliers that are extreme only for their class lie inside the limits, but raise variances.
    variance_ratios = data.proportions @ moments.variances / data.pooled_variances
    if data.has_outliers and (variance_ratios > 2).any():
        return None
    moments = moments._replace(weights=totals.weights, sizes=totals.sizes)
    return Refinement(moments, class_weights, factors)


def _find_rarely_observed_columns(data: TrainingSet) -> Array:
    """Return a (p,) mask of the columns of `data` that are constant for lack of observed values."""
    if not data.imputation:
        return np.zeros(data.n_features, bool)
    is_rare: Array = data.imputation.missing_mask.mean(0) > 1 - defaults.FREQUENT_FRACTION
    return is_rare & ~data.varies_within_class


def _estimate_bias_fraction(
    rows: SampleRows, regular: Moments | None, regular_classes: Array, data: TrainingSet
) -> float:
    """Estimate the fraction of the squared difference between the class means of the irregular
    `rows` and of the `regular` ones that is not sampling noise.

    If it is 0, the irregular rows that were not sampled resemble the regular ones, and weighting
    `rows` up to represent them would only add variance. `regular_classes` index `data`'s classes.
    """
    if regular is None:
        return 1.0
    means = np.full(data.moments.means.shape, np.nan)
    means[regular_classes] = regular.means
    sizes = np.ones(data.n_classes)
    sizes[regular_classes] = regular.sizes
    deviations = (rows.values - means[rows.codes]) / np.sqrt(data.pooled_variances)
    classes, starts = np.unique(rows.codes, return_index=True)
    counts = np.add.reduceat(~np.isnan(deviations), starts, dtype=float)
    sums = np.add.reduceat(np.nan_to_num(deviations), starts)
    observed = (sums**2 / np.maximum(counts, 1)).sum()
    expected = ((counts > 0) + counts / sizes[classes, None]).sum()
    return max(1 - float(expected / observed), 0) if observed else 0.0


def _merge_with_imputed(
    rows: SampleRows,
    regular: Moments | None,
    regular_classes: Array,
    summary: Summary,
    data: TrainingSet,
) -> Moments:
    """Impute the NaN in the irregular `rows` by EM, and merge their moments with `regular`."""
    classes = summary.moments.classes
    codes = rows.codes.astype(np.intp)
    missing_mask = np.isnan(rows.values)
    columns = np.flatnonzero(data.varies_within_class)
    imputed = np.where(missing_mask, data.moments.means[codes], rows.values)
    imputation = None
    if missing_mask[:, columns].any():
        complete = None
        if regular:
            complete = regular.select_columns(columns).embed_classes(classes, regular_classes)
        scale = np.sqrt(data.pooled_variances[columns])
        sizes = np.bincount(codes, minlength=len(classes)) + (complete.sizes if complete else 0.0)
        em = MissingDataEM(rows.values[:, columns], codes, rows.weights, sizes, scale, complete)
        result = em.run(defaults.EM_MAX_CYCLES)
        imputed[:, columns] = result.rows
        imputation = embed_imputation(result, columns, missing_mask, is_scored=np.empty(0, bool))
    irregular_classes, local_codes = np.unique(codes, return_inverse=True)
    table = as_table(imputed)._replace(names=summary.moments.names)
    moments = compute_moments(
        table, classes[irregular_classes], local_codes.astype(np.intc), rows.weights, summary.detail
    )
    moments = moments._replace(has_labels=summary.moments.has_labels)
    if regular:
        indices = irregular_classes.astype(np.intc)
        moments = merge_moments(regular, moments, classes, regular_classes, indices)
    return imputation.add_to_moments(moments) if imputation else moments
