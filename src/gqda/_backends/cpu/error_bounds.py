"""Bounds on the rounding errors of dense scores, within which a fast path may decide a label.

docs/mathematics.md has the proof. With the center and stds of an `ErrorScale`, a row x has
v = (x − center)/stds and the squared radius R² = ‖v‖² + p. Every bound is a multiple of R² or of
the squared distance itself.
"""

from typing import Any, NamedTuple

import numpy as np

from gqda._rules.covariances import ErrorScale
from gqda._types import Floats

_UNIT_ROUNDOFF = {4: 2.0**-24, 8: 2.0**-53}  # u, by itemsize
# (1 + u)ⁿ − 1 ≤ 1.01·nu while nu < 0.01, which the size limit ensures.
_HIGHER_ORDER_FACTOR = 1.01
# The error from underflow for each feature, relative to R², if the stds are within these limits
_UNDERFLOW_ERROR = 1e-15
MIN_STD = 1e-10
MAX_STD = 1e10
_POWER_ITERATIONS = 3  # enough to bound a spectral norm to within 2%


class ErrorBounds(NamedTuple):
    """Class k's squared distance D is within relative[k]·|D| + absolute[k]·R² of float64's."""

    relative: Floats
    absolute: Floats
    max_squared_radius: float = np.inf  # R² is clipped to this

    def pack(
        self, kernels: Any, n_features: int, intercepts: Floats, max_log_slope: float = 0
    ) -> Any:
        """Return the kernel's bounds, which include the errors of the step from D to the scores.

        `intercepts` are the (K,) scores at distance 0, and `max_log_slope` is the largest
        coefficient of a logarithm in a score.
        """
        roundoff = _UNIT_ROUNDOFF[kernels.DTYPE.itemsize]
        finite = intercepts[np.isfinite(intercepts)]
        float64_margin = 8 * _UNIT_ROUNDOFF[8] * np.abs(finite).max()
        margin = roundoff * (8 * np.ptp(finite) + 1200 * max_log_slope) + float64_margin
        relative = _HIGHER_ORDER_FACTOR * self.relative + 8 * roundoff
        absolute = _HIGHER_ORDER_FACTOR * self.absolute
        return kernels.RoundingErrorBound(
            relative, absolute, n_features, margin, self.max_squared_radius
        )


def get_kernel_scale(scale: ErrorScale) -> tuple[Floats, Floats]:
    """Return the center and stds for a kernel, such that a padded column adds nothing to R²."""
    return scale.center, np.where(scale.stds > 0, scale.stds, np.inf)


def bound_float64_errors(scale: ErrorScale) -> Floats:
    """Return (K,) bounds on twice the error of a float64 distance over R², for any center."""
    n_features = len(scale.center)
    rounding_errors = 64 * (n_features + 8) * _UNIT_ROUNDOFF[8] * scale.amplifications
    return rounding_errors + n_features * _UNDERFLOW_ERROR


def bound_distance_errors(
    whiteners: Floats, means: Floats, scale: ErrorScale, kernels: Any
) -> ErrorBounds:
    """Bound the float32 errors of D = ‖y‖², where y = Wx + bias for the (K, p, p) `whiteners` W."""
    term_roundings, sum_roundings = _count_roundings(len(scale.center), kernels)
    weights = term_roundings * scale.stds
    gains = np.empty(len(means))  # ‖error in y‖ ≤ gain·R
    for k, whitener in enumerate(whiteners):
        biases = np.einsum("ij,j->i", whitener, means[k] - scale.center)
        norm = _bound_spectral_norm(
            np.abs(whitener) * weights, np.abs(biases) * term_roundings[:, 0]
        )
        gains[k] = _UNIT_ROUNDOFF[4] * norm
    # The error in ‖y‖² is at most 2‖y‖δ + δ² ≤ t‖y‖² + (1 + 1/t)δ². This t is best for R² = 2D.
    t = np.sqrt(2) * gains
    return ErrorBounds(
        relative=t + sum_roundings * _UNIT_ROUNDOFF[4],
        absolute=gains**2 + t / 2 + bound_float64_errors(scale),
    )


def bound_quadratic_form_errors(
    matrices: Floats, linear_terms: Floats, weights: Floats, scale: ErrorScale, kernels: Any
) -> ErrorBounds:
    """Bound the errors of the K − 1 forms xᵀ(Mx + linear) that give weightₖ·Dₖ − weight₀·D₀."""
    errors = weights * bound_float64_errors(scale)
    if np.float32 == kernels.DTYPE:  # in float64, those bounds already cover the form's errors
        term_roundings, sum_roundings = _count_roundings(len(scale.center), kernels)
        roundings = (term_roundings + sum_roundings + 1) * scale.stds[:, None]
        for k, (matrix, linear) in enumerate(zip(matrices, linear_terms, strict=True), 1):
            norm = _bound_spectral_norm(
                np.abs(matrix) * roundings * scale.stds, np.abs(linear) * roundings[:, 0]
            )
            errors[k] += _UNIT_ROUNDOFF[4] * norm
    return ErrorBounds(np.zeros(len(errors)), np.append(0, errors[1:] + errors[0]))


def _count_roundings(p: int, kernels: Any) -> tuple[Floats, int]:
    """Count the roundings in the float32 kernel's triangular product with `p` features.

    Returns the (p, p) counts on term j of output i, whose bias counts as term 0, and the count on
    an output's contribution to the total. Terms are added by ascending j, in runs, and outputs in
    panels.
    """
    run_length = kernels.SUM_BLOCK_SIZE
    panel_size = kernels.PANEL_SIZE
    indices = np.arange(p, dtype=float)
    blocked_additions = run_length + p // run_length + panel_size + 1
    max_additions = np.where(indices < 2 * run_length, p, blocked_additions)
    additions = np.clip(indices[:, None] - indices + 2, 0, max_additions[:, None])
    # The other 4 are of the weight, the row (twice) and their product.
    return additions + 4, panel_size + p // panel_size + 2


def _bound_spectral_norm(matrix: Floats, column: Floats) -> float:
    """Return an upper bound on the spectral norm of the non-negative G = [matrix, column/√p].

    By Collatz and Wielandt, λmax(GᵀG) ≤ max (GᵀGv)ⱼ/vⱼ for any v > 0.
    """
    G = np.c_[matrix, column / np.sqrt(len(column))]
    v = np.ones(len(column) + 1)
    for _ in range(_POWER_ITERATIONS):
        product = np.einsum("ij,i->j", G, np.einsum("ij,j->i", G, v))
        bound = (product / v).max()
        v = product + (1e-3 * product.max() or 1)
    return float(np.sqrt(bound))
