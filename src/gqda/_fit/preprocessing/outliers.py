"""Extreme cells, such as −9999 for a failed reading: finding them, and deciding which to keep.

In each column, sort the absolute deviations from the median. A real tail, however heavy, decays at
a steady rate. The cells between one significant gap and the next form a *band*. A band consists of
outliers only if it carries no information: it neither predicts the class nor is a mode.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gqda._fit.preprocessing.training_set import compute_row_medians, make_slices
from gqda._fit.selection import defaults
from gqda._types import Array, Floats

_CACHE_LINE_COLUMNS = 8  # which are best read together


class Band(NamedTuple):
    """Extreme cells of one column."""

    column: int
    rows: Array
    deviations: Floats  # signed, from each row's median
    inlier_limit: float  # the largest absolute deviation below the column's first gap
    inlier_rms: float  # the root mean square of the deviations below that gap


class OutlierReport(NamedTuple):
    outlier_mask: Array  # (n, p): the cells to treat as missing
    sentinel_bands: list[Band]  # kept because they predict the class, though mostly one value


class LabelledRows(NamedTuple):
    values: Floats  # (n, p), sorted by class, with NaN for a missing value
    codes: Array  # (n,)
    counts: Floats  # (n,): each row's number of copies
    class_counts: Floats  # (K,): the sums of `counts`

    def count_by_class(self, rows: Array) -> Floats:
        """Sum `counts` at the indices `rows` within each class, giving (K,)."""
        return np.bincount(self.codes[rows], self.counts[rows], len(self.class_counts))


def compute_limits(rows: Floats) -> Floats:
    """Compute, from a small sample `rows`, (2, p) bounds that outliers exceed and few others do."""
    columns = np.ascontiguousarray(rows.T)
    medians = compute_row_medians(columns)
    deviations = np.sort(np.nan_to_num(np.abs(columns - medians[:, None])))
    is_gap = _find_gaps(deviations, len(columns), defaults.OUTLIER_GAP)
    below_gaps = np.where(is_gap[:, 1:], deviations[:, :-1], deviations[:, -1:])
    inlier_limits = below_gaps.min(1, initial=np.inf)
    has_tail = np.count_nonzero(deviations, axis=1) >= defaults.OUTLIER_TAIL_ROWS
    widths = np.where(has_tail, inlier_limits * defaults.OUTLIER_GAP / 2, np.inf)
    return np.nan_to_num(medians) + np.outer([-1, 1], widths)


def find_outliers(data: LabelledRows) -> OutlierReport | None:
    """Find the outliers and informative sentinels of `data`. Returns None if no cell is extreme."""
    class_bands = _find_bands(data.values, data.codes)
    if not class_bands:
        return None
    outlier_mask = np.zeros(data.values.shape, bool)
    sentinel_bands: dict[tuple[int, float], Band] = {}
    # Outliers can move a small class's median, so the first pass uses the whole column's.
    overall_bands = _find_bands(data.values, np.zeros_like(data.codes))
    _classify_bands(overall_bands, data, outlier_mask, sentinel_bands)
    if outlier_mask.any():
        class_bands = _find_bands(np.where(outlier_mask, np.nan, data.values), data.codes)
    _classify_bands(class_bands, data, outlier_mask, sentinel_bands)
    return OutlierReport(outlier_mask, list(sentinel_bands.values()))


def attenuate_sentinels(data: LabelledRows, bands: list[Band]) -> Floats:
    """Return the values of `data` with each of `bands` moved towards the median, until it only
    doubles the variance of the class in which it is most frequent.

    That class then has the largest variance in that column, so extreme rows are still assigned to
    it, but the column can again discriminate between the ordinary rows.
    """
    values = data.values.copy()
    for band in bands:
        max_rate = (data.count_by_class(band.rows) / data.class_counts).max()
        distance = band.inlier_rms / np.sqrt(min(max_rate, 1))
        values[band.rows, band.column] += np.sign(band.deviations) * distance - band.deviations
    return values


def _find_gaps(deviations: Floats, n_features: int, min_ratio: float) -> Array:
    """Return a mask of the entries just above a significant gap of at least `min_ratio`.

    `deviations` has a row of n ascending absolute deviations for each of some columns.
    """
    n = deviations.shape[1]
    start = max(n // 2 + 1, defaults.OUTLIER_TAIL_ROWS)
    is_gap = np.zeros(deviations.shape, bool)
    is_gap[:, start:] = deviations[:, start:] / min_ratio > deviations[:, start - 1 : -1]
    for column, index in zip(*np.nonzero(is_gap), strict=True):
        is_gap[column, index] = _is_significant_gap(deviations[column], index, n_features)
    return is_gap


def _is_significant_gap(deviations: Floats, index: int, n_features: int) -> bool:
    """Test the gap below `deviations[index]`, with a Bonferroni correction for `n_features`.

    In a Pareto tail of index 1/γ, i·log(dᵢ/dᵢ₊₁) is exponential with mean γ, where i counts from
    the top (Rényi). Hill's estimate from the ascending `deviations` below the gap gives γ.
    """
    below = deviations[:index]
    n_nonzero = index - np.searchsorted(below, 0, "right")
    if n_nonzero < defaults.OUTLIER_TAIL_ROWS:
        return False
    tail = below[-max(defaults.OUTLIER_TAIL_ROWS, math.isqrt(n_nonzero)) :]
    hill_estimate = np.log(tail[1:] / tail[0]).mean()
    log_gap = np.log(deviations[index]) - np.log(tail[-1])
    n_above = len(deviations) - index
    is_significant = n_above * log_gap > hill_estimate * np.log(n_features / defaults.SIGNIFICANCE)
    # A frequent value is more likely to be real, so it must lie further out.
    is_frequent = n_above > max(defaults.FREQUENT_FRACTION * len(deviations), 1)
    return bool(is_significant and (not is_frequent or log_gap > 2 * np.log(defaults.OUTLIER_GAP)))


def _find_bands(values: Floats, codes: Array) -> list[Band]:
    """Find the bands of the (n, p) `values`, about the medians of the classes in sorted `codes`.

    A gap must have a ratio of OUTLIER_GAP, or half that for a row beyond a gap in most columns.
    """
    n, p = values.shape
    class_starts = np.flatnonzero(np.diff(codes, prepend=-1))
    class_slices = [slice(start, stop) for start, stop in pairwise([*class_starts, n])]
    bands = list[Band]()
    weak_bands = list[Band]()
    n_varying = 0
    for block in make_slices(p, n // _CACHE_LINE_COLUMNS + 1):
        columns = np.ascontiguousarray(values[:, block].T)
        medians = np.array([compute_row_medians(columns[:, rows]) for rows in class_slices])
        deviations: Floats = columns - medians.T[:, codes]
        ordered: Floats = np.sort(np.fmax(np.abs(deviations), 0))  # NaN becomes 0
        n_varying += int(np.count_nonzero(ordered[:, -1]))
        is_gap = _find_gaps(ordered, p, defaults.OUTLIER_GAP / 2)
        for j in np.flatnonzero(is_gap.any(1)).tolist():
            gaps = np.flatnonzero(is_gap[j])
            column_bands = _split_into_bands(block.start + j, deviations[j], ordered[j], gaps)
            is_full_gap = ordered[j, gaps] / defaults.OUTLIER_GAP > ordered[j, gaps - 1]
            n_weak = int(is_full_gap.argmax()) if is_full_gap.any() else len(gaps)
            weak_bands += column_bands[:n_weak]
            bands += column_bands[n_weak:]
    if weak_bands:
        band_counts = np.bincount(np.concatenate([b.rows for b in bands + weak_bands]), minlength=n)
        is_extreme_row = band_counts > max(n_varying / 2, 1)
        for band in weak_bands:
            mask = is_extreme_row[band.rows]
            if mask.any():
                bands.append(band._replace(rows=band.rows[mask], deviations=band.deviations[mask]))
    return bands


def _split_into_bands(column: int, deviations: Floats, ordered: Floats, gaps: Array) -> list[Band]:
    """Make a band for each of `gaps`, which index `ordered`, the sorted absolute `deviations`."""
    inliers = ordered[: gaps[0]]
    limit = inliers[-1]
    rms = limit * np.sqrt(np.mean((inliers / limit) ** 2))
    band_numbers = np.searchsorted(ordered[gaps], np.fmax(np.abs(deviations), 0), side="right")
    band_rows = (np.flatnonzero(band_numbers == number) for number in range(1, len(gaps) + 1))
    return [Band(column, rows, deviations[rows], limit, rms) for rows in band_rows]


def _classify_bands(
    bands: list[Band],
    data: LabelledRows,
    outlier_mask: Array,
    sentinel_bands: dict[tuple[int, float], Band],
) -> None:
    """Mark the uninformative `bands` in `outlier_mask`, and add the informative ones that are
    mostly one value to `sentinel_bands`, by their column and that value."""
    for band, is_informative in zip(bands, _find_informative_bands(bands, data), strict=True):
        repeats = np.minimum(data.counts[band.rows], len(band.rows) + 1).astype(np.intp)
        values = data.values[band.rows, band.column].repeat(repeats)
        median = np.median(values)
        mad = np.median(np.abs(values - median))
        if is_informative and not mad:
            sentinel_bands[band.column, median] = band
        elif not is_informative and not _is_mode(band, mad, len(data.values)):
            outlier_mask[band.rows, band.column] = True


def _is_mode(band: Band, mad: float, n_rows: int) -> bool:
    """Return whether `band`, whose median absolute deviation is `mad`, is a cluster of real values.

    If it is frequent among `n_rows`, it must be narrow relative to its distance from the median. If
    it is rare, it must be no wider than the inliers.
    """
    if len(band.rows) < defaults.MIN_EVIDENCE_ROWS or not mad:
        return False
    if len(band.rows) > defaults.FREQUENT_FRACTION * n_rows:
        return bool(mad < abs(np.median(band.deviations)) / 2)
    return mad < band.inlier_limit


def _find_informative_bands(bands: list[Band], data: LabelledRows) -> list[bool]:
    """Test whether each of `bands` predicts a row's class, alone or jointly with the others."""
    base_rates = data.class_counts / data.class_counts.sum()
    threshold = -math.log(defaults.SIGNIFICANCE)
    band_counts = [data.count_by_class(band.rows) for band in bands]
    log_factors = [_compute_log_bayes_factor(counts, base_rates) for counts in band_counts]
    is_informative = [factor > threshold + math.log(len(bands)) for factor in log_factors]
    # Bands too small to test alone, such as one saturated reading in each column, are pooled.
    if sum(factor >= 0 for factor in log_factors) < 2:
        return is_informative
    rows = [band.rows for band, factor in zip(bands, log_factors, strict=True) if factor > -1]
    pooled_counts = data.count_by_class(np.unique(np.concatenate(rows)))
    if _compute_log_bayes_factor(pooled_counts, base_rates) <= 2 * threshold:
        return is_informative
    log_lifts = np.log((pooled_counts + base_rates) / (pooled_counts.sum() + 1) / base_rates)
    return [
        is_informative_alone or float(counts @ log_lifts) > 0
        for is_informative_alone, counts in zip(is_informative, band_counts, strict=True)
    ]


def _compute_log_bayes_factor(counts: Floats, base_rates: Floats) -> float:
    """Compute the evidence, in nats, that the (K,) `counts` do not follow `base_rates`.

    The alternative is Dirichlet-multinomial, with a prior of one row at the base rates.
    """
    from scipy.special import gammaln  # slow to import

    rates = base_rates[counts > 0]
    counts = counts[counts > 0]
    terms = gammaln(counts + rates) - gammaln(rates) - counts * np.log(rates)
    return round(float(terms.sum() - gammaln(counts.sum() + 1)), 9)
