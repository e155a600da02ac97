"""Choosing the asinh transform that brings each column closest to a normal distribution."""

from dataclasses import replace

import numpy as np

from gqda._fit.preprocessing.imputation import impute_missing_values
from gqda._fit.preprocessing.training_set import TrainingSet, make_slices
from gqda._fit.selection import defaults
from gqda._rules.mixture import Warp
from gqda._types import Array, Floats

_N_QUANTILES = 200
_LOW_INDEX = 2  # of the quantile at about 1%
_HIGH_INDEX = -3  # at about 99%
_N_CENTERS = 3  # to try: the median and those two quantiles
# The scales to try, relative to the range between those quantiles: from nearly linear to nearly
# logarithmic. Smaller ones isolate a column's ties, and raised log loss on eight real sets by 2%.
_RELATIVE_SCALES = np.array([10, 1, 0.3, 0.1, 0.03, 0.01])
_TIE_TOLERANCE = 1e-6  # of a correlation or a column's range, so that rounding errors break no tie


def choose_warp(data: TrainingSet, columns: Array, is_forced: bool) -> Warp | None:
    """Choose x → asinh((x − center) / scale) for each of `columns`; None if no column is warped.

    The center and scale maximise the correlation of the column's quantiles with normal ones.
    Unless `is_forced`, a column is not warped if the gain in that correlation could be chance.
    """
    from scipy.special import ndtri  # slow to import

    normal_quantiles = ndtri((np.arange(_N_QUANTILES) + 0.5) / _N_QUANTILES)
    normal_quantiles /= normal_quantiles.std()
    min_gain = -np.inf
    if not is_forced:
        min_gain = defaults.WARP_CHANCE_GAIN * (data.weights**2 / data.observation_counts).sum()
    centers = np.zeros(data.n_features)
    inverse_scales = np.zeros(data.n_features)  # 0 for a column that is not warped
    for block in make_slices(len(columns), _N_QUANTILES * len(_RELATIVE_SCALES) * _N_CENTERS):
        indices = columns[block]
        quantiles = np.array([_compute_quantiles(data, column) for column in indices])
        ranges = quantiles[:, _HIGH_INDEX] - quantiles[:, _LOW_INDEX]
        is_varying = ranges > _TIE_TOLERANCE * data.ranges[indices]
        indices = indices[is_varying]
        quantiles = quantiles[is_varying]
        ranges = ranges[is_varying]

        # The grid is (columns, scales × centers). Its first point is practically no warp.
        medians = quantiles[:, _N_QUANTILES // 2 - 1 : _N_QUANTILES // 2 + 1].mean(axis=1)
        grid_centers = np.c_[medians, quantiles[:, [_LOW_INDEX, _HIGH_INDEX]]]
        grid_centers = np.tile(grid_centers, len(_RELATIVE_SCALES))
        grid_inverse_scales = 1 / np.outer(ranges, _RELATIVE_SCALES.repeat(_N_CENTERS))
        deviations = quantiles[:, None] - grid_centers[..., None]
        transformed = np.arcsinh(deviations * grid_inverse_scales[..., None])
        correlations = np.einsum("jgi,i->jg", transformed, normal_quantiles)
        correlations /= _N_QUANTILES * transformed.std(axis=2)

        is_best = correlations > correlations.max(axis=1, keepdims=True) - _TIE_TOLERANCE
        best = np.arange(len(indices)), is_best.argmax(axis=1)
        is_warped = correlations[best] ** 2 - correlations[:, 0] ** 2 > min_gain
        centers[indices] = is_warped * (data.moments.low[indices] + grid_centers[best])
        inverse_scales[indices] = is_warped * grid_inverse_scales[best]
    return Warp(centers, inverse_scales) if inverse_scales.any() else None


def _compute_quantiles(data: TrainingSet, column: int) -> Floats:
    """Return the (_N_QUANTILES,) means of equal-weight bins of `column`, minus its minimum.

    Missing values have no weight. The result does not depend on the order of tied values.
    """
    values = data.rows[:, column] - data.moments.low[column]
    weights = data.weights
    if data.imputation:
        weights = weights * ~data.imputation.missing_mask[:, column]
    order = np.argsort(values)
    cumulative_weights = np.append(0, np.cumsum(weights[order]))
    cumulative_sums = np.append(0, np.cumsum((weights * values)[order]))
    bin_edges = np.linspace(0, cumulative_weights[-1], _N_QUANTILES + 1)
    bin_sums = np.diff(np.interp(bin_edges, cumulative_weights, cumulative_sums))
    quantiles: Floats = bin_sums / bin_edges[1]
    return quantiles


def apply_warp(data: TrainingSet, warp: Warp) -> TrainingSet:
    """Return `data` with its rows transformed by `warp`, and new moments and imputed values."""
    rows = warp.apply(np, data.rows)
    warped_data = replace(data, rows=rows, imputation=None, validation_rows=None)
    warped_data = warped_data.reweight(data.fractions)
    if data.imputation:
        return impute_missing_values(warped_data, data.imputation.missing_mask)
    return warped_data
