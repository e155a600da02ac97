"""Factoring covariance matrices, and diagnosing singular ones."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import eigh

from gqda import _kernels
from gqda._input import format_columns, format_label
from gqda._types import Array, Floats, Names

# A covariance is singular if its correlation matrix has an eigenvalue below this. Real spectra
# reach 8e-9, and a float32 column that is the sum of two others 2e-12.
SINGULAR_EIGENVALUE = 1e-11
# A few roundings. A column is constant if its standard deviation is within this fraction of its
# magnitude.
ROUNDING_TOLERANCE = 4 * float(np.finfo(np.float64).eps)


class SingularCovarianceError(np.linalg.LinAlgError, ValueError):
    """A covariance matrix cannot be inverted. The message gives the class, cause and remedy."""

    __module__ = "gqda"


def get_variances(covariances: Floats) -> Floats:
    """Return a (..., p) view of the diagonals of the (..., p, p) `covariances`."""
    return np.diagonal(covariances, axis1=-2, axis2=-1)


def compute_correlation(covariance: Floats) -> Floats:
    """Return the correlation matrix of a (p, p) `covariance`."""
    inverse_stds = get_variances(covariance) ** -0.5
    correlation: Floats = covariance * inverse_stds * inverse_stds[:, None]
    return correlation


def compute_amplification(whiteners: Floats, variances: Floats) -> Floats:
    """Return ‖W diag(σ)‖² for each of the (..., p, p) `whiteners`, given (..., p) `variances` σ².

    It measures how much W amplifies rounding errors in rows with standard deviations σ. With a
    class's own variances, it is the trace of the inverse correlation matrix.
    """
    result: Floats = (np.einsum("...ij,...ij->...j", whiteners, whiteners) * variances).sum(-1)
    return result


def compute_whiteners(
    covariances: Floats, make_error: Callable[[int], Exception], *, strict: bool = True
) -> tuple[Floats, Floats]:
    """Return the lower triangular W with WSWᵀ = I, and log|S|, for (K, p, p) `covariances` S.

    Raises ``make_error(index)`` for the first matrix that has no Cholesky factor or, if `strict`,
    whose correlation matrix has an eigenvalue below SINGULAR_EIGENVALUE.
    """
    whiteners = covariances.copy()
    if failure := _kernels.factor_matrices(whiteners):
        # An earlier singular matrix may have been factored thanks to rounding. Report that first.
        compute_whiteners(covariances[: failure[0]], make_error, strict=strict)
        raise make_error(failure[0])
    log_dets = np.empty(len(whiteners))
    _kernels.compute_log_dets(get_variances(whiteners), log_dets)
    _kernels.invert_factors(whiteners)
    if strict:
        # The smallest eigenvalue is at least 1/trace(R⁻¹), so few matrices need `eigh`.
        traces = compute_amplification(whiteners, get_variances(covariances))
        for index in np.flatnonzero(~(traces * SINGULAR_EIGENVALUE < 1)):
            correlation = compute_correlation(covariances[index])
            min_eigenvalue = eigh(correlation, eigvals_only=True, subset_by_index=(0, 0))[0]
            if min_eigenvalue < SINGULAR_EIGENVALUE:
                raise make_error(int(index))
    return whiteners, log_dets


def describe_dependence(covariance: Floats, columns: Sequence[int], names: Names | None) -> str:
    """Describe a linear dependence among `columns`, given their singular `covariance`."""
    eigenvalues, eigenvectors = eigh(compute_correlation(covariance))
    loadings = np.abs(eigenvectors[:, 0])
    *others, last = (columns[int(j)] for j in np.flatnonzero(loadings > 1e-3 * loadings.max()))
    regressors = format_columns(names, others)
    cause = f"{format_columns(names, [last])} is a linear combination of {regressors}"
    nullity = int((eigenvalues < SINGULAR_EIGENVALUE).sum())
    if nullity > 1:
        size = len(eigenvalues)
        cause += f" (in all, its rows span only {size - nullity} of {size} dimensions)"
    return cause


def make_singular_class_error(
    classes: Array, k: int, cause: str, remedy: str
) -> SingularCovarianceError:
    """Return the error for the singular covariance of ``classes[k]``."""
    return SingularCovarianceError(
        f"The covariance of {format_label(classes, k)} is singular: {cause}. "
        f'Use method="auto", which fits such data, or {remedy}.'
    )
