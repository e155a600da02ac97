"""The constants that correct a squared distance and a log-determinant for estimation bias."""

import math

import numpy as np

from gqda._types import Floats

CORRECTIONS = ("asymptotic", "exact")


def get_row_count_bound(n_features: int, correction: str | None) -> int:
    """Return the row count that each class must exceed for `correction` to be defined."""
    return n_features + 2 if correction == "exact" else n_features


def compute_correction(n: float, p: int, correction: str | None) -> tuple[float, float]:
    """Return (scale, offset) in T = scale·D + log|S| + offset, for `n` rows of `p` features.

    A `correction` of None gives the plug-in rule.
    """
    if correction is None:
        return 1.0, 0.0
    if correction == "asymptotic":
        return 1 - p / n, p + (n - p) * math.log1p(-p / n)
    from scipy.special import digamma  # slow to import

    # The offset is −p/n − (E log|S| − log|Σ|), summed term by term to limit cancellation.
    bias = (digamma((n - np.arange(1, p + 1)) / 2) - math.log((n - 1) / 2)).sum()
    return (n - p - 2) / (n - 1), float(-p / n - bias)


def compute_univariate_terms(
    variances: Floats, counts: Floats, correction: str | None
) -> tuple[Floats, Floats]:
    """Return the (K, p) weights and offsets in T = weight·(z − mean)² + offset for one feature.

    `variances` is (K, p), and `counts` holds the (K,) effective row counts.
    """
    corrections = np.array([compute_correction(n, 1, correction) for n in counts.tolist()])
    scales, offsets = corrections.T[..., None]
    return scales / variances, np.log(variances) + offsets
