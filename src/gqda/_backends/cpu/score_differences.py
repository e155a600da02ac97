"""Fast paths to the differences between scores, which suffice for labels and probabilities."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.linalg.lapack import dlauum

from gqda._backends.cpu.error_bounds import (
    ErrorBounds,
    bound_float64_errors,
    bound_quadratic_form_errors,
    get_kernel_scale,
)
from gqda._backends.cpu.predictor import ScorerFactory
from gqda._rules.covariances import Dense, ErrorScale
from gqda._rules.factors import ROUNDING_TOLERANCE
from gqda._rules.gaussian import Gaussian
from gqda._rules.structured import Structured
from gqda._types import Floats

if TYPE_CHECKING:
    from gqda._simd.scoring import Scorer

# By itemsize. The rounding error of a quadratic form grows as ε·amplification.
_MAX_AMPLIFICATION = {8: 1e6, 4: 2e4}
_MIN_FEATURES = 6
_MAX_CLASSES = 8  # with more, one product fewer saves under a tenth, and doubles the memory
# A smaller relative difference between weights is below the rounding error of the shared term.
_WEIGHT_TOLERANCE = 4 * ROUNDING_TOLERANCE
# Past this squared radius the full scores are rejected, unless their gap exceeds their error.
_MAX_SQUARED_RADIUS = 1e30


def has_linear_differences(rule: Gaussian) -> bool:
    """Return whether all scores have the same quadratic term xᵀB⁻¹x, about a single center."""
    structured = rule.covariances
    if not isinstance(structured, Structured) or rule.tail_scales is not None:
        return False
    weights = rule.scales / structured.scales
    return bool(
        len(set(structured.center_classes)) == 1
        and (structured.ratios == 1).all()
        and np.ptp(weights) <= _WEIGHT_TOLERANCE * weights.max()
    )


def allows_quadratic_differences(rule: Gaussian, kernels: Any) -> bool:
    """Return whether `rule` would use K − 1 quadratic forms, if dense and well conditioned."""
    n_classes, n_features = rule.means.shape
    return (
        2 <= n_classes <= _MAX_CLASSES
        and n_features >= _MIN_FEATURES
        and rule.tail_scales is None
        and not kernels.CALLS_BLAS
    )


def pack_score_differences(rule: Gaussian, kernels: Any) -> ScorerFactory | None:
    """Return the function from (K,) intercepts to a scorer of differences, or None if unsafe.

    In float64 that scorer rejects near ties, so that the full scores decide them.
    """
    covariances = rule.covariances
    itemsize = kernels.DTYPE.itemsize
    rejects_near_ties = itemsize == 8
    if isinstance(covariances, Structured) and has_linear_differences(rule):
        return _pack_linear_differences(rule, covariances, kernels, rejects_near_ties)
    if isinstance(covariances, Dense) and allows_quadratic_differences(rule, kernels):
        scale = covariances.compute_error_scale(rule.means)
        if (scale.amplifications * rule.scales).max() < _MAX_AMPLIFICATION[itemsize]:
            return pack_quadratic_differences(rule, covariances, scale, kernels, rejects_near_ties)
    return None


def _pack_linear_differences(
    rule: Gaussian, structured: Structured, kernels: Any, rejects_near_ties: bool
) -> ScorerFactory:
    """Pack the scores without their shared quadratic term.

    The full scores contain the same projections, so only that term's rounding error can differ.
    """
    center = rule.means[structured.center_classes[:1]]
    scale = structured.shared.compute_shared_error_scale(center, structured.scales)
    slopes = -rule.scales / 2
    linear_kernel = structured.pack_expansion(rule.means, kernels, None, scale.stds)
    bounds = ErrorBounds(np.zeros(len(slopes)), bound_float64_errors(scale), _MAX_SQUARED_RADIUS)

    def create_scorer(intercepts: Floats) -> Scorer:
        packed_bounds = (
            bounds.pack(kernels, rule.n_active, intercepts) if rejects_near_ties else None
        )
        scorer: Scorer = kernels.GaussianScorer(
            linear_kernel, intercepts, slopes, None, packed_bounds
        )
        return scorer

    return create_scorer


def pack_quadratic_differences(
    rule: Gaussian, dense: Dense, scale: ErrorScale, kernels: Any, rejects_near_ties: bool
) -> ScorerFactory:
    """Pack (scaleₖ·Dₖ − scale₀·D₀)/2 as one quadratic form for each k > 0.

    With x = z − center, d = mean − center and P = WᵀW, each D is xᵀPx − 2dᵀPx + dᵀPd.
    """
    n_classes, n_features = rule.means.shape
    weights = rule.scales
    whitened = np.einsum("kij,kj->ki", dense.whiteners, rule.means - scale.center)
    precision_products = weights[:, None] * np.einsum("kij,ki->kj", dense.whiteners, whitened)
    offsets = weights * (whitened**2).sum(1) / 2
    matrices = np.empty((n_classes, n_features, n_features))
    for matrix, whitener, weight in zip(matrices, dense.whiteners, weights, strict=True):
        np.multiply(weight, dlauum(whitener.T)[0].T, matrix)  # only the lower triangle is stored
    matrices[1:] -= matrices[0]
    matrices.reshape(n_classes, -1)[:, :: n_features + 1] /= 2
    linear_terms = precision_products[0] - precision_products[1:]
    centers = np.tile(scale.center, (n_classes - 1, 1))
    form_kernel = kernels.DenseDistanceKernel(
        matrices[1:, None], centers, [0], *get_kernel_scale(scale), linear_terms
    )
    bounds = bound_quadratic_form_errors(matrices[1:], linear_terms, weights / 2, scale, kernels)

    def create_scorer(intercepts: Floats) -> Scorer:
        intercepts = intercepts - offsets
        packed_bounds = bounds.pack(kernels, n_features, intercepts) if rejects_near_ties else None
        slopes = np.full(n_classes, -1.0)
        scorer: Scorer = kernels.GaussianScorer(
            form_kernel, intercepts - intercepts.max(), slopes, None, packed_bounds
        )
        return scorer

    return create_scorer
