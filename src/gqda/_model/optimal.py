"""The Bayes-optimal rule for Gaussians with known parameters."""

from typing import Any

import numpy as np

from gqda._input import (
    check_class_order,
    check_gaussians,
    check_priors,
    encode_labels,
    format_label,
    get_axis_labels,
)
from gqda._model.parameters import Parameters
from gqda._rules.adjustments import Calibrated
from gqda._rules.covariances import Covariances, Dense
from gqda._rules.factors import SingularCovarianceError, compute_whiteners, get_variances
from gqda._rules.gaussian import Gaussian
from gqda._rules.null_distributions import ChiSquared
from gqda._rules.structured import Structured, find_center_classes
from gqda._types import Array, Floats

# Stricter than MAX_FLOAT64_CANCELLATION, to match the dense form: 2e-13 of a typical distance
_MAX_CANCELLATION = 1e3


def build_optimal_parameters(means: Any, covariances: Any, priors: Any, labels: Any) -> Parameters:
    """Validate the arguments of `Model.from_parameters`, and return the model's parameters."""
    axes = get_axis_labels(means)
    means, matrices, names = check_gaussians(means, covariances)
    n_classes, n_features = means.shape
    classes = np.arange(n_classes)
    if labels is not None:
        distinct, codes = encode_labels(labels, n_classes, "classes")
        if len(distinct) < n_classes:
            raise ValueError(
                f"classes must not hold a label twice: it has {len(distinct)} distinct labels, "
                f"expected {n_classes}."
            )
        classes = distinct[codes]
    check_class_order(axes[0] if axes else (), classes, "The index of means")
    uniform = np.full(n_classes, 1 / n_classes)
    priors = check_priors(priors, classes, uniform)
    adjustment = Calibrated.make_identity(n_classes)
    return Parameters(
        method="optimal",
        classes=classes,
        names=names,
        priors=priors,
        default_priors=uniform,
        counts=None,
        rule=Gaussian(means, _build_covariances(means, matrices, classes), adjustment),
        null_distribution=ChiSquared(n_features),
    )


def _build_covariances(means: Floats, matrices: Floats, classes: Array) -> Covariances:
    """Return one shared matrix if the (K, p, p) `matrices` are identical, or else K dense ones."""
    n_classes, n_features = means.shape
    if n_classes == 1 or not all(np.array_equal(matrix, matrices[0]) for matrix in matrices[1:]):
        return factor_user_covariances(matrices, classes)
    shared = factor_user_covariances(matrices[:1].copy(), classes)
    scales = np.ones(n_classes)
    return Structured(
        shared=shared,
        scales=scales,
        directions=np.empty((n_classes, 0, n_features)),
        ratios=np.empty((n_classes, 0)),
        center_classes=find_center_classes(shared, scales, means, _MAX_CANCELLATION),
    )


def factor_user_covariances(matrices: Floats, classes: Array) -> Dense:
    """Validate, symmetrize in place and factor the (K, p, p) `matrices` of `classes`."""

    def make_error(k: int, requirement: str = "positive definite") -> SingularCovarianceError:
        return SingularCovarianceError(
            f"The covariance given for {format_label(classes, k)} is not {requirement}; "
            "it must be symmetric positive definite."
        )

    for k, covariance in enumerate(matrices):
        if not np.isfinite(covariance).all():
            raise make_error(k, "finite")
        stds = np.sqrt(np.abs(get_variances(covariance)))
        if (np.abs(covariance - covariance.T) > 1e-6 * stds * stds[:, None]).any():
            raise make_error(k, "symmetric")
        covariance[...] = covariance / 2 + covariance.T / 2
    return Dense(matrices, *compute_whiteners(matrices, make_error))
