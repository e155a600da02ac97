"""The number of observations that a distinct row represents, and the limit on its weight.

Copies, as from oversampling, are one observation, and so is a row of any weight. Rows that tie by
chance, as in discrete data, count in full, since new rows will tie with them too. Only the ratios
of the weights matter, so integer weights equal repeated rows.
"""

import math

import numpy as np

from gqda._fit.preprocessing.training_set import encode_pairs
from gqda._fit.selection import defaults
from gqda._types import Array, Floats

_MAX_OBSERVATIONS = 20_000  # beyond this many, one more or less makes no difference


def count_copies(weights: Floats) -> Floats:
    """Express the (n,) `weights` as multiples of their greatest common divisor, at least 1."""
    weights = weights / weights.max()
    if weights.min() == 1:
        return np.ones(len(weights))
    min_divisor = weights.sum() / _MAX_OBSERVATIONS
    divisor = 0.0
    for weight in np.unique(weights).tolist():  # Euclid's algorithm
        while divisor > 1e-3 * min_divisor:
            weight, divisor = divisor, abs(math.remainder(weight, divisor))
        divisor = weight
        if divisor < min_divisor:
            break
    counts: Floats = np.maximum(weights / max(divisor, min_divisor), 1)
    return counts


def count_observations(rows: Floats, codes: Array, weights: Floats) -> Floats:
    """Count the observations in each of the (n, p) distinct `rows`, sorted by their class `codes`.

    That is its number of copies by `weights` if it ties by chance or is a point mass, and else 1.
    """
    counts = count_copies(weights)
    is_true_tie = counts > 1.5
    if not is_true_tie.any():
        return np.ones(len(rows))
    weights = weights / weights.max()
    class_totals = np.bincount(codes, weights)[codes]
    # The row's probability if its class's columns were independent, over its actual frequency
    log_ratios = np.log(class_totals / weights)
    for column in rows.T:
        pairs = encode_pairs(column, codes)
        log_ratios += np.log(np.bincount(pairs, weights)[pairs] / class_totals)
        is_true_tie &= log_ratios > np.log(defaults.TIE_PROBABILITY_RATIO)
        if not is_true_tie.any():
            break
    order = np.lexsort((weights, codes))
    sizes = np.bincount(codes)
    upper_deciles = weights[order[np.cumsum(sizes) - sizes + (sizes - 1) * 9 // 10]]
    is_point_mass = weights > defaults.TIE_WEIGHT_RATIO * upper_deciles[codes]
    return np.where(is_true_tie | is_point_mass, counts, 1)


def cap_point_masses(rows: Floats, codes: Array, fractions: Floats) -> Floats | None:
    """Return the (n,) `fractions` with point masses capped, or None if there is none to cap.

    A row that is most of its class, and has a value that few other `rows` have, would collapse the
    class's Gaussian to a point. It keeps its weight in validation, but counts as √m of the other m
    rows in the mean and covariance. `codes` must be sorted.
    """
    capped = None
    for row in np.flatnonzero(fractions > defaults.MAX_ROW_FRACTION).tolist():
        class_slice = slice(*np.searchsorted(codes, [codes[row], codes[row] + 1]))
        n_others = class_slice.stop - class_slice.start - 1
        if n_others < defaults.MIN_EVIDENCE_ROWS:
            continue
        # In binary and sparse data, each of the row's values is frequent.
        tie_counts = np.count_nonzero(rows[class_slice] == rows[row], axis=0) - 1
        if tie_counts.min() < defaults.FREQUENT_FRACTION * n_others:
            capped = fractions.copy() if capped is None else capped
            capped[row] = (1 - fractions[row]) / math.sqrt(n_others)
    return capped
