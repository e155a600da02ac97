"""Statistics of groups of dependent rows, which must be held out together.

Exact copies are one row already. `series` splits a time series into runs of consecutive rows, and
`clusters` finds near copies and repeated measures. This module holds what they share.
"""

import numpy as np

from gqda._fit.preprocessing.training_set import TrainingSet, encode_pairs, make_slices
from gqda._fit.selection import defaults
from gqda._types import Array, Floats

QUICK_ROWS = 200  # enough for a column's levels or a class's clusters; Ward's method takes 0.5 ms
MAX_PROBES = 600  # rows or pairs of rows to test, over all classes
RELATIVE_TOLERANCE = 1e-9  # of the largest value compared: the rounding error of an expanded square


def subsample_rows(rows: Floats, max_rows: int) -> Floats:
    """Return a view of up to `max_rows` evenly spaced `rows`."""
    return rows[:: -(-len(rows) // max_rows)]


def compute_continuous_scale(data: TrainingSet) -> Floats:
    """Compute (p,) factors on the residuals: 1/std for a continuous column, and 0 for the others.

    Independent rows often agree in a discrete column, so that is no evidence of dependence.
    """
    rows = subsample_rows(data.rows, QUICK_ROWS)
    blocks = make_slices(data.n_features, len(rows))
    is_continuous = np.concatenate([_find_continuous_columns(rows[:, block]) for block in blocks])
    scale: Floats = is_continuous * data.varies_within_class * data.pooled_variances**-0.5
    return scale


def _find_continuous_columns(rows: Floats) -> Array:
    """Return a (p,) mask of the columns of `rows` with many distinct values, and with no gap of
    half their range, as a noisy binary column has."""
    values = np.sort(np.ascontiguousarray(rows.T))
    gaps = np.diff(values)
    is_discrete = np.count_nonzero(gaps, axis=1) < min(defaults.MAX_LEVELS, len(rows) / 2)
    is_continuous: Array = ~is_discrete & (gaps.max(1, initial=0) <= np.ptp(values, axis=1) / 2)
    return is_continuous


def compute_scaled_residuals(data: TrainingSet, rows: Array | slice, scale: Floats) -> Floats:
    """Compute the residuals of `data` at the index `rows`, times the (p,) `scale`."""
    residuals = data.compute_residuals(rows)
    residuals *= scale
    return residuals


def compute_design_effect(data: TrainingSet) -> float:
    """Compute how many grouped rows are worth one independent row: Kish's 1 + (size − 1)·ICC."""
    if data.groups is None:
        return 1.0
    pairs = encode_pairs(data.groups, data.codes)
    order = np.argsort(pairs, stable=True)
    starts = np.searchsorted(pairs[order], np.arange(pairs.max() + 1))
    group_squares = 0.0
    row_squares = 0.0
    for block in make_slices(data.n_features, len(order)):
        residuals = data.rows[order, block] - data.moments.means[data.codes[order], block]
        residuals /= np.sqrt(data.pooled_variances[block])
        group_squares += (np.add.reduceat(residuals, starts) ** 2).sum()
        row_squares += (residuals**2).sum()
    return max(group_squares / row_squares, 1.0) if row_squares else 1.0
