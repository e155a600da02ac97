"""gqda's kernels, for other packages.

Each function takes one matrix or a stack, in float64 or float32 and in any memory order, and
releases the GIL. A *factor* is the lower triangular ``L`` with ``L @ L.T == covariance``.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gqda import _kernels
from gqda._backends.cpu.batches import DISTANCES, score_table
from gqda._backends.cpu.weighted_moments import compute_weighted_moments
from gqda._input import (
    IMPUTE_REMEDY,
    Schema,
    Table,
    as_named_array,
    as_real_array,
    as_table,
    check_covariance_size,
    check_row_order,
    is_default_index,
)
from gqda._rules.factors import SingularCovarianceError
from gqda._runtime.dispatch import get_scoring_kernels
from gqda._types import Array, Floats, Names, Rows

if TYPE_CHECKING:
    from gqda._simd.scoring import Scorer

__all__ = [
    "PreparedFactors",
    "cholesky",
    "log_det",
    "log_ellipsoid_volume",
    "scatter",
    "squared_mahalanobis",
]


# Cholesky factors


def cholesky(a: ArrayLike, overwrite_a: bool = False) -> Array:
    """Compute the lower Cholesky factor of each matrix, with the upper triangle zeroed.

    Parameters
    ----------
    a : array_like, shape (..., p, p)
        Symmetric positive definite matrices. Only the lower triangle is used.
    overwrite_a : bool
        Factor in place and return `a`, which must then be a writable float32 or float64 array.
        If the factorization fails, `a` may be left partly overwritten.

    Returns
    -------
    ndarray, shape (..., p, p)

    Raises
    ------
    SingularCovarianceError
        If a matrix is not positive definite, or not finite.

    Examples
    --------
    >>> gqda.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]])
    array([[2., 0.],
           [1., 3.]])
    """
    matrices = _check_square_matrices(a, "a")
    if overwrite_a:
        _check_overwritable(a, matrices)
    out = matrices if overwrite_a else np.empty(matrices.shape, matrices.dtype)
    if out.size:
        _factor_into(matrices, out)
    return a if overwrite_a and isinstance(a, np.ndarray) else out


def _check_overwritable(a: ArrayLike, matrices: Array) -> None:
    """Raise unless `matrices`, the validated form of `a`, is a writable view of it."""
    if not isinstance(a, np.ndarray):
        actual = f"a {type(a).__name__}"
    elif not matrices.flags.writeable:
        actual = "a read-only array"
    elif a.size and not np.may_share_memory(a, matrices):
        actual = f"an array of dtype {a.dtype} that needs conversion"
    else:
        return
    raise ValueError(
        "With overwrite_a=True, a must be a writable, native float32 or float64 array, "
        f"got {actual}."
    )


def _factor_into(matrices: Array, out: Array) -> None:
    """Write the factors of the non-empty `matrices` (..., p, p) to `out`, which may alias it."""
    # The kernels take 3-D stacks. Merge the leading axes if that needs no copy, or else loop.
    source, target = (matrices[None], out[None]) if out.ndim == 2 else (matrices, out)
    if source.ndim > 3 and source.flags.c_contiguous:
        source = _as_stack(source)
        target = _as_stack(target)
    stack_size, p = source.shape[-3:-1]
    use_simd = _kernels.is_simd_cholesky_faster(stack_size, p)
    factor_function = _factor_with_simd if use_simd else _factor_with_lapack
    outer_indices = np.ndindex(source.shape[:-3]) if source.ndim > 3 else [()]
    for stack_index, outer_index in enumerate(outer_indices):
        failure = factor_function(source[outer_index], target[outer_index])
        if failure is not None:
            matrix_index, pivot = failure
            matrix_name = _format_matrix_name(
                "a", matrices.shape, stack_index * stack_size + matrix_index
            )
            raise SingularCovarianceError(
                f"{matrix_name} is not positive definite, or not finite: "
                f"the factorization fails at row {pivot}."
            )


def _factor_with_simd(source: Array, target: Array) -> tuple[int, int] | None:
    """Factor `source` (n, p, p) into `target`, one matrix per SIMD lane.

    Returns (matrix index, pivot index) for the first failure, or None.
    """
    chunk_size = (1 << 20) // source.shape[-1] ** 2 * 16  # Ctrl-C is handled between chunks
    for start in range(0, len(source), chunk_size):
        chunk = slice(start, start + chunk_size)
        failure = get_scoring_kernels(source.itemsize).cholesky(source[chunk], target[chunk])
        if failure is not None:
            matrix_index, pivot = failure
            return start + matrix_index, pivot
    return None


def _factor_with_lapack(source: Array, target: Array) -> tuple[int, int] | None:
    """Factor `source` (n, p, p) into `target` with LAPACK. Returns as `_factor_with_simd` does."""
    target[...] = source  # NumPy skips the copy if they are the same memory
    return _kernels.factor_matrices(target)


def _check_square_matrices(values: ArrayLike, name: str) -> Array:
    """Convert the argument called `name` to a float array of shape (..., p, p)."""
    matrices = as_real_array(values, name, finite=False)
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(
            f"{name} must be a square matrix or a stack of them, got shape {matrices.shape}."
        )
    return matrices


def _as_stack(matrices: Array) -> Array:
    """Reshape `matrices` from (..., p, p) to (n_matrices, p, p)."""
    return matrices.reshape(math.prod(matrices.shape[:-2]), *matrices.shape[-2:])


def _format_matrix_name(name: str, shape: tuple[int, ...], flat_index: int) -> str:
    """Return text such as "a[1, 2]" for matrix `flat_index` of an array of `shape` (..., p, p)."""
    index = [int(i) for i in np.unravel_index(flat_index, shape[:-2])]
    return f"{name}{index}" if index else name


def _check_lower_factors(factors: Array, name: str) -> None:
    """Raise unless each matrix of `factors` (..., p, p) is a valid lower Cholesky factor."""
    stack = _as_stack(factors)
    invalid_entry = _kernels.find_invalid_factor(stack)
    if invalid_entry is None:
        return
    matrix_index, row, column = invalid_entry
    matrix = stack[matrix_index]
    matrix_name = _format_matrix_name(name, factors.shape, matrix_index)
    if row == column:
        raise SingularCovarianceError(
            f"{matrix_name} is not a Cholesky factor: its diagonal is zero or not finite "
            f"at row {row}."
        )
    detail = f"{matrix_name} contains {matrix[row, column]} at row {row}, column {column}"
    if row > column:
        raise ValueError(f"{name} must be finite, but {detail}.")
    if not np.tril(matrix, -1).any():
        raise ValueError(
            f"{name} must be lower triangular, but {matrix_name} is upper triangular. "
            "Transpose it, or pass lower=True to scipy.linalg.cholesky."
        )
    raise ValueError(
        f"{name} must be lower triangular, but {detail}. For a covariance, pass "
        "gqda.linalg.cholesky(covariance). For a factor whose other triangle is unused, as from "
        "scipy.linalg.cho_factor(lower=True), pass np.tril(factor)."
    )


def log_det(factor: ArrayLike) -> Array:
    """Compute ``log|L @ L.T|``, the log-determinant of the matrix whose factor is ``L``.

    Parameters
    ----------
    factor : array_like, shape (..., p, p)
        Lower or upper triangular Cholesky factors. Any other matrix raises ValueError.

    Returns
    -------
    ndarray, shape (...)
        A scalar for one factor.

    Examples
    --------
    >>> factor = gqda.linalg.cholesky([[4.0, 1.0], [1.0, 2.0]])
    >>> print(np.exp(gqda.linalg.log_det(factor)).round(12))
    7.0
    """
    factor = _check_square_matrices(factor, "factor")
    stack = _as_stack(factor)
    if _kernels.find_invalid_factor(stack) and _kernels.find_invalid_factor(stack.swapaxes(1, 2)):
        _check_lower_factors(factor, "factor")  # neither lower nor upper triangular, so this raises
    out = np.empty(len(stack))
    _kernels.compute_log_dets(stack.diagonal(0, 1, 2), out)
    log_dets: Array = out.astype(factor.dtype, copy=False).reshape(factor.shape[:-2])[()]
    return log_dets


def log_ellipsoid_volume(factor: ArrayLike, c: ArrayLike) -> Array:
    """Compute the log-volume of the ellipsoid within squared Mahalanobis distance `c` of the mean.

    Parameters
    ----------
    factor : array_like, shape (..., p, p)
        Cholesky factors of the covariances, as in `log_det`.
    c : array_like
        Non-negative squared distances, broadcast against the leading axes of `factor`.

    Examples
    --------
    >>> print(np.exp(gqda.linalg.log_ellipsoid_volume(np.eye(2), 1.0)).round(5))
    3.14159
    """
    factor = _check_square_matrices(factor, "factor")
    c = as_real_array(c, "c")
    if (c < 0).any():
        raise ValueError(f"c must not be negative, got {c.min()}.")
    half_p = factor.shape[-1] / 2
    with np.errstate(divide="ignore"):
        log_ball_volume = half_p * np.log(np.pi * c) - math.lgamma(half_p + 1)
    log_volumes: Array = (log_ball_volume + log_det(factor) / 2).astype(factor.dtype)
    return log_volumes


# Mahalanobis distances


def squared_mahalanobis(
    X: Rows,
    means: Rows,
    factors: ArrayLike,
    out: Array | None = None,
    *,
    workers: int | None = None,
) -> Array:
    """Compute the squared Mahalanobis distance from each row of `X` to each Gaussian.

    Parameters
    ----------
    X : array_like, shape (..., p)
    means : array_like, shape (K, p) or (p,)
        If both `means` and `X` have column names, the columns are matched by name.
    factors : array_like, shape (K, p, p) or (p, p)
        Lower Cholesky factors of the covariances. Entries above the diagonal must be 0 or NaN, so
        that a covariance passed by mistake is detected.
    out : ndarray, optional
        Where to write the result. It must have the result's shape and dtype.
    workers : int, optional
        The maximum number of threads, as in `Model.predict`.

    Returns
    -------
    ndarray, shape (..., K)
        Without the last axis for a single Gaussian. It is float32 if `X` and `factors` both
        are, and otherwise float64.

    See Also
    --------
    PreparedFactors : faster, if the same factors are used for several batches.

    Examples
    --------
    >>> gqda.linalg.squared_mahalanobis([[2.0, 0.0], [0.0, 3.0]], [0, 0], np.diag([2.0, 1.0]))
    array([1., 9.])
    """
    gaussians = _check_means_and_factors(means, factors)
    dtype = _get_result_dtype(X, gaussians.factors)
    return _compute_distances(X, gaussians, scorer=None, dtype=dtype, out=out, workers=workers)


class PreparedFactors:
    """Means and factors, inverted and packed once, to compute the distances of many batches.

    It copies its arguments and is immutable, so threads can share it. It can be pickled.

    Parameters
    ----------
    means, factors : array_like
        As in `squared_mahalanobis`.
    dtype : float32 or float64, optional
        The precision of the computation and of the results. By default, that of `factors`.

    Examples
    --------
    >>> prepared = gqda.linalg.PreparedFactors([[0, 0], [2, 0]], [np.eye(2), 2 * np.eye(2)])
    >>> prepared.squared_mahalanobis([[2.0, 0.0], [0.0, 2.0]])
    array([[4., 0.],
           [4., 2.]])
    """

    __slots__ = ("__weakref__", "_dtype", "_gaussians", "_scorer")

    def __init__(self, means: Rows, factors: ArrayLike, dtype: DTypeLike | None = None) -> None:
        gaussians = _check_means_and_factors(means, factors)
        dtype = np.dtype(gaussians.factors.dtype if dtype is None else dtype)
        if dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, got {dtype}.")
        self._initialize(gaussians._replace(factors=gaussians.factors.copy()), dtype)

    def _initialize(self, gaussians: _GaussianFactors, dtype: np.dtype[Any]) -> None:
        self._gaussians = gaussians
        self._dtype = dtype
        self._scorer = _build_distance_scorer(gaussians, dtype)

    def __getstate__(self) -> tuple[Any, ...]:
        # Released pickles fix this tuple's order. The scorer is omitted: it is specific to the CPU.
        gaussians = self._gaussians
        return gaussians.means, gaussians.factors, gaussians.feature_names, self._dtype

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        means, factors, feature_names, dtype = state
        self._initialize(_GaussianFactors(means, factors, feature_names), dtype)

    def __repr__(self) -> str:
        return (
            f"<gqda.linalg.PreparedFactors of shape {self._gaussians.factors.shape}, {self._dtype}>"
        )

    def squared_mahalanobis(
        self, X: Rows, out: Array | None = None, *, workers: int | None = None
    ) -> Array:
        """Compute distances as `gqda.linalg.squared_mahalanobis` does, in this object's dtype."""
        if out is None and (workers is None or workers == 1):
            # The fast path, which returns None if X needs the general one
            result: Array | None = self._scorer.score_small_batch(X, DISTANCES)
            if result is not None:
                return result if self._gaussians.means.ndim == 2 else result[..., 0][()]
        return _compute_distances(
            X, self._gaussians, scorer=self._scorer, dtype=self._dtype, out=out, workers=workers
        )


class _GaussianFactors(NamedTuple):
    """The validated means and lower Cholesky factors of K Gaussians, or of a single one."""

    means: Floats  # (K, p) or (p,)
    factors: Array  # (K, p, p) or (p, p)
    feature_names: Names | None


def _check_means_and_factors(means: Rows, factors: ArrayLike) -> _GaussianFactors:
    """Validate `means` and `factors`. The result has a float64 copy of `means`."""
    means, feature_names = as_named_array(means, "means")
    factors = _check_square_matrices(factors, "factors")
    if means.ndim > 2 or not means.size or factors.shape[:-1] != means.shape:
        raise ValueError(
            "means and factors must have shapes (K, p) and (K, p, p), or (p,) and (p, p), "
            f"got {means.shape} and {factors.shape}."
        )
    check_covariance_size(1, means.shape[-1])
    _check_lower_factors(factors, "factors")
    if is_default_index(feature_names or ()):
        feature_names = None
    return _GaussianFactors(np.array(means, dtype=np.float64, order="C"), factors, feature_names)


def _get_result_dtype(X: Rows, other: Array) -> np.dtype[Any]:
    """Return float32 if both `X` and `other` are float32, or else float64."""
    is_float32 = other.dtype == np.float32 and getattr(X, "dtype", None) == np.float32
    return np.dtype(np.float32 if is_float32 else np.float64)


def _build_distance_scorer(gaussians: _GaussianFactors, dtype: np.dtype[Any]) -> Scorer:
    """Invert the factors of `gaussians` in float64, and pack them for the kernel of `dtype`."""
    means = np.atleast_2d(gaussians.means)
    whiteners = np.array(gaussians.factors, dtype=np.float64, order="C", ndmin=3)
    _kernels.invert_factors(whiteners)
    kernels = get_scoring_kernels(dtype.itemsize, means.shape[1])
    ones = np.ones(len(means))  # placeholder score coefficients, on which no distance depends
    scorer: Scorer = kernels.GaussianScorer(
        kernels.DenseDistanceKernel(whiteners[:, None], means, [0]), ones, ones
    )
    return scorer


def _compute_distances(
    X: Rows,
    gaussians: _GaussianFactors,
    *,
    scorer: Scorer | None,
    dtype: np.dtype[Any],
    out: Array | None,
    workers: int | None,
) -> Array:
    """Return the squared distances from `X` (..., p) to `gaussians`, in `out` if it is given.

    `scorer` is the packed form of `gaussians`. If it is None, a small batch uses triangular
    solves, and a larger one builds a scorer.
    """
    *class_shape, n_features = gaussians.means.shape  # class_shape is [K], or [] for one Gaussian
    table = as_table(X, any_shape=True, schema=Schema(gaussians.feature_names, n_features))
    shape = (*table.row_shape, *class_shape)
    result = np.empty(shape, dtype) if out is None else _check_out_array(out, shape, dtype, X)
    result_2d = result.reshape(table.n_rows, math.prod(class_shape))
    if scorer is None and not _try_triangular_solve(table, gaussians, result_2d):
        scorer = _build_distance_scorer(gaussians, dtype)
    if scorer is not None:
        score_table(scorer, table, DISTANCES, dtype, workers, _check_row_is_finite, out=result_2d)
    if not np.may_share_memory(result_2d, result):  # reshaping `out` made a copy
        result[...] = result_2d.reshape(shape)
    return result[()] if out is None else out


def _try_triangular_solve(table: Table, gaussians: _GaussianFactors, out: Array) -> bool:
    """Write the distances to `out` (n_rows, K) without inverting the factors, if that is faster.

    Returns False if inversion is faster, or if a distance is not finite. The caller then uses a
    scorer, which reports the invalid row.
    """
    if not _kernels.is_triangular_solve_faster(table.n_rows, table.n_features):
        return False
    factors = np.ascontiguousarray(_as_stack(gaussians.factors), out.dtype)
    means = np.atleast_2d(gaussians.means)
    _kernels.solve_mahalanobis(table.read(0, table.n_rows), means, factors, out)
    return bool(np.isfinite(out).all())


def _check_row_is_finite(table: Table, row_index: int) -> None:
    """Raise ValueError if row `row_index` of `table` contains NaN or infinity."""
    table.check_finite(row_index, row_index + 1, remedy=IMPUTE_REMEDY)


def _check_out_array(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any], X: object) -> Array:
    """Return `out` as a plain ndarray, or raise if it cannot store a result computed from `X`."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, got {type(out).__name__}.")
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(
            f"out must be {dtype} of shape {shape}, got {out.dtype} of shape {out.shape}."
        )
    if not (out.flags.writeable and out.flags.aligned):
        raise ValueError(
            "out must be writable and aligned, "
            f"got writeable={out.flags.writeable} and aligned={out.flags.aligned}."
        )
    if isinstance(X, np.ndarray) and np.shares_memory(out, X):
        raise ValueError("out must not share memory with X.")
    return np.asarray(out)


# Weighted moments


def scatter(X: Rows, weights: ArrayLike, *, workers: int | None = None) -> tuple[Array, Array]:
    """Compute the weighted mean and covariance of `X` for each column of `weights`.

    With responsibilities for weights, this is the M-step of a Gaussian mixture. The divisor is
    the column's sum, and nothing is added to the diagonal. A row whose weight is 0 is skipped,
    and takes almost no time.

    Parameters
    ----------
    X : array_like, shape (n, p)
    weights : array_like, shape (n, K) or (n,)
        Non-negative, with at least one positive weight in each column.
    workers : int, optional
        The maximum number of threads, as in `Model.predict`. The result does not depend on it.

    Returns
    -------
    means : ndarray, shape (K, p)
    covariances : ndarray, shape (K, p, p)
        Both lack the first axis if `weights` is 1-D. They are computed in float64, and rounded
        to float32 if `X` and `weights` both are.

    Examples
    --------
    >>> means, covariances = gqda.linalg.scatter([[0], [2], [10]], [[1, 0], [1, 0.75], [0, 0.25]])
    >>> means.ravel(), covariances.ravel()
    (array([1., 4.]), array([ 1., 12.]))
    """
    check_row_order(X, weights=weights)
    table = as_table(X)
    weights = as_real_array(weights, "weights", finite=False)
    if weights.ndim not in (1, 2) or len(weights) != table.n_rows or not weights.size:
        raise ValueError(
            "X and weights must have shapes (n, p) and (n, K) or (n,), with n and K at least 1, "
            f"got {(table.n_rows, table.n_features)} and {weights.shape}."
        )
    check_covariance_size(weights.size // table.n_rows, table.n_features)
    means, covariances = compute_weighted_moments(
        table, weights, _get_result_dtype(X, weights), workers
    )
    return (means, covariances) if weights.ndim == 2 else (means[0], covariances[0])
