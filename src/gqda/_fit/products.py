"""Matrix products and decompositions on SciPy's BLAS, since NumPy's would compete for threads."""

import numpy as np
from scipy.linalg import blas, eigh, lapack

from gqda._fit.progress import refresh_progress
from gqda._types import Array, Floats


def multiply(a: Array, b: Array) -> Floats:
    """Return the C-contiguous product a @ b of two matrices, in float64."""
    if not (a.size and b.size):
        return np.zeros((len(a), b.shape[1]))
    refresh_progress()
    # BLAS is column-major, so compute bᵀaᵀ, passing each operand in the layout that needs no copy.
    transpose_a = not a.flags.c_contiguous
    transpose_b = not b.flags.c_contiguous
    product: Floats = blas.dgemm(
        1.0,
        b if transpose_b else b.T,
        a if transpose_a else a.T,
        trans_a=transpose_b,
        trans_b=transpose_a,
    ).T
    return product


def compute_gram(rows: Array) -> Floats:
    """Return the (n, n) matrix rows @ rows.T of the (n, p) `rows`."""
    if not rows.size:
        return np.zeros((len(rows), len(rows)))
    refresh_progress()
    transpose = rows.flags.c_contiguous
    upper: Floats = blas.dsyrk(1.0, rows.T if transpose else rows, trans=transpose)
    gram: Floats = upper + upper.T
    gram.flat[:: len(gram) + 1] /= 2
    return np.ascontiguousarray(gram)


def compute_eigenpairs(matrix: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues of a positive semidefinite `matrix` in descending order, and its
    eigenvectors as columns."""
    eigenvalues, eigenvectors = eigh(matrix.T, driver="evd", check_finite=False)
    return np.maximum(eigenvalues[::-1], 0), np.asfortranarray(eigenvectors[:, ::-1])


def factor_covariance(covariance: Floats) -> Floats:
    """Return the (rank, p) matrix F with FᵀF = `covariance`, by pivoted Cholesky decomposition."""
    stds = np.sqrt(np.diagonal(covariance))
    scales = np.where(stds > 0, stds, 1)
    correlation = covariance / scales / scales[:, None]
    pivoted_factor, pivots, rank, _ = lapack.dpstrf(correlation.T)
    factor = np.empty((rank, len(covariance)))
    factor[:, pivots - 1] = np.triu(pivoted_factor[:rank])
    return factor * stds
