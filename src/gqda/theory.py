"""The generalized rule's correction constants, and its asymptotic error rate."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import eigh

from gqda._input import as_real_array, check_choice, check_gaussians, check_integer
from gqda._model.optimal import factor_user_covariances
from gqda._rules.corrections import CORRECTIONS, compute_correction, get_row_count_bound
from gqda._types import Correction

__all__ = ["ErrorRates", "correction", "error_rates"]


def correction(n: float, p: int, kind: Correction = "asymptotic") -> tuple[float, float]:
    """Return ``(scale, offset)`` in the statistic ``T = scale * D + log|S| + offset``.

    D is the squared Mahalanobis distance under the sample covariance S.

    Parameters
    ----------
    n : float
        The number of training rows in the class.
    p : int
        The number of features.
    kind : {"asymptotic", "exact"}
        ``"asymptotic"`` needs n > p. ``"exact"`` makes T unbiased for Gaussian rows, and needs
        n > p + 2.

    Examples
    --------
    >>> np.round(gqda.theory.correction(200, 100), 4).tolist()
    [0.5, 30.6853]
    """
    check_choice(kind, "kind", CORRECTIONS)
    p = check_integer(p, "p", 1)
    row_count = as_real_array(n, "n")
    lower_bound = get_row_count_bound(p, kind)
    if row_count.ndim or row_count <= lower_bound:
        raise ValueError(
            f"n must be a scalar above {lower_bound} for kind={kind!r} and p={p}, got {n}."
        )
    return compute_correction(float(row_count), p, kind)


class ErrorRates(NamedTuple):
    """Predicted error rates, averaged over the two classes."""

    optimal: float
    generalized: float


def error_rates(
    means: ArrayLike, covariances: ArrayLike, counts: ArrayLike, fourth_moment: float = 3
) -> ErrorRates:
    """Predict the error of the optimal and generalized rules for two classes of equal prior.

    The result is asymptotic, for large p and symmetric distributions. It is accurate for Gaussian
    rows from p = 100, and overestimates the error for heavy-tailed ones.

    Parameters
    ----------
    means : array_like, shape (2, p)
    covariances : array_like, shape (2, p, p)
    counts : int or pair of int
        The number of training rows in each class, which must exceed p.
    fourth_moment : float
        The fourth moment of a row's independent, standardized entries: 3 if they are Gaussian.

    Examples
    --------
    How many rows does a class need for an error under 5%?

    >>> means, covariances = np.zeros((2, 100)), [np.eye(100), 2 * np.eye(100)]
    >>> next(n for n in range(200, 5000, 100)
    ...      if gqda.theory.error_rates(means, covariances, n).generalized < 0.05)
    600
    """
    class_means, class_covariances, _ = check_gaussians(means, covariances)
    n_classes, p = class_means.shape
    factored = factor_user_covariances(class_covariances, np.arange(n_classes))
    if n_classes != 2:
        raise ValueError(f"error_rates needs 2 classes, but means has {n_classes}.")
    class_counts = as_real_array(counts, "counts")
    kurtosis = as_real_array(fourth_moment, "fourth_moment")
    if class_counts.shape not in ((), (2,)) or (class_counts <= p).any():
        raise ValueError(
            f"counts must be one or two numbers above p = {p}, got {class_counts.tolist()}."
        )
    if kurtosis.ndim or kurtosis < 1:
        raise ValueError(f"fourth_moment must be a number of at least 1, got {kurtosis}.")

    residual_dof = np.broadcast_to(class_counts, 2) - p
    log_dets = factored.log_determinants
    optimal_error = 0.0
    generalized_error = 0.0
    for a, b in ((0, 1), (1, 0)):
        # A row μ_a + Σ_a^½ z of class a is misclassified if T_a − T_b > 0. With W_b the whitener
        # of class b, M = W_b Σ_a^½ and d = W_b (μ_a − μ_b), the difference is approximately normal:
        #     T_a − T_b = zᵀ(I − MᵀM)z − 2dᵀMz − dᵀd + log|Σ_a| − log|Σ_b|
        whitener = factored.whiteners[b]
        eigenvalues, eigenvectors = eigh(class_covariances[a])
        whitened_sqrt = whitener @ (eigenvectors * np.sqrt(eigenvalues)) @ eigenvectors.T  # M
        quadratic_form = np.eye(p) - whitened_sqrt.T @ whitened_sqrt
        whitened_shift = whitener @ (class_means[a] - class_means[b])  # d
        squared_distance = whitened_shift @ whitened_shift
        trace = np.trace(quadratic_form)
        mean = trace + log_dets[a] - log_dets[b] - squared_distance
        variance = (
            2 * (quadratic_form**2).sum()
            + (kurtosis - 3) * (np.diag(quadratic_form) ** 2).sum()
            + 4 * ((whitened_shift @ whitened_sqrt) ** 2).sum()
        )
        # The additional variance from estimating the parameters
        estimation_variance = (
            2 * p**2 / residual_dof[a] + 2 * (p - trace + squared_distance) ** 2 / residual_dof[b]
        )
        optimal_error += _compute_positive_probability(mean, variance) / 2
        generalized_error += _compute_positive_probability(mean, variance + estimation_variance) / 2
    return ErrorRates(optimal=optimal_error, generalized=generalized_error)


def _compute_positive_probability(mean: float, variance: float) -> float:
    """Return P(x > 0) for a normal x with this `mean` and `variance`."""
    # For identical classes, both are 0 up to rounding. The lower bound then gives probability 0.5.
    return math.erfc(-mean / math.sqrt(2 * max(variance, 1e-12))) / 2
