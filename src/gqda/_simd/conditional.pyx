"""The E-step for Gaussian rows with missing values.

A row is missing the features M. With P = Σ⁻¹, and u its deviation from the mean with zeros on M,

    E[u_M] = −(P_MM)⁻¹ (Pu)_M,        Cov[u_M] = (P_MM)⁻¹.

This module is not part of fitting.pyx: it has no vector code, and compiling it for each
instruction set would make its rounding depend on fused multiply-add.
"""

from libc.string cimport memcmp
from scipy.linalg.cython_blas cimport blas_int, ddot
from scipy.linalg.cython_lapack cimport dpotrf, dpotri, dpotrs

include "common/buffers.pxi"
include "common/validation.pxi"


def impute_deviations(
    double[:, ::1] deviations, const unsigned char[:, ::1] missing_mask,
    const Py_ssize_t[::1] row_order, const Py_ssize_t[::1] precision_indices,
    const double[:, :, ::1] precisions, const double[::1] weights, double[:, :, ::1] scatters,
):
    """Write the conditional means into the (n, p) `deviations`, for the rows in `row_order`.

    Row i takes the matrix precision_indices[i] of the (L, p, p) `precisions`, and adds weights[i]
    times its conditional covariance to the same matrix of `scatters`. Consecutive rows with one
    matrix and one pattern share a factorization. Raises ArithmeticError if that fails.
    """
    cdef Py_ssize_t n_rows = deviations.shape[0]
    cdef Py_ssize_t p = deviations.shape[1]
    cdef Py_ssize_t n_matrices = precisions.shape[0]
    cdef Py_ssize_t n_listed = row_order.shape[0]
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t matrix = 0
    cdef Py_ssize_t stop, first, row, a, b, j
    check_shape("missing_mask", missing_mask, (n_rows, p))
    check_shape("precision_indices", precision_indices, (n_rows,))
    check_shape("precisions", precisions, (n_matrices, p, p))
    check_equal("len(weights)", weights.shape[0], n_rows)
    check_shape("scatters", scatters, (n_matrices, p, p))
    for j in range(n_listed):
        row = row_order[j]
        if not 0 <= row < n_rows:
            check_range(f"row_order[{j}]", row, 0, n_rows - 1)
        if not 0 <= precision_indices[row] < n_matrices:
            check_range(f"precision_indices[{row}]", precision_indices[row], 0, n_matrices - 1)
    cdef AlignedMemory column_memory = allocate_aligned(p, sizeof(Py_ssize_t))
    cdef AlignedMemory work_memory = allocate_aligned(p * (p + 1), sizeof(double))
    cdef Py_ssize_t* columns = <Py_ssize_t*>column_memory.data  # M
    cdef double* solution = <double*>work_memory.data
    cdef double* block = solution + p  # P_MM
    cdef blas_int m  # the number of missing features
    cdef blas_int one = 1
    cdef blas_int length = <blas_int>p
    cdef blas_int info = 0
    cdef double total_weight, entry
    with nogil:
        while start < n_listed:
            first = row_order[start]
            matrix = precision_indices[first]
            m = 0
            for j in range(p):
                if missing_mask[first, j]:
                    columns[m] = j
                    m += 1
            if not m:
                start += 1
                continue
            for a in range(m):
                for b in range(a, m):
                    block[a * m + b] = precisions[matrix, columns[a], columns[b]]
            dpotrf(b"L", &m, block, &m, &info)
            if info:
                break
            total_weight = 0
            for stop in range(start, n_listed + 1):
                if stop == n_listed:
                    break
                row = row_order[stop]
                if precision_indices[row] != matrix or memcmp(
                    &missing_mask[row, 0], &missing_mask[first, 0], p
                ):
                    break
                for a in range(m):
                    deviations[row, columns[a]] = 0
                for a in range(m):
                    solution[a] = ddot(
                        &length, <double*>&precisions[matrix, columns[a], 0], &one,
                        &deviations[row, 0], &one,
                    )
                dpotrs(b"L", &m, &one, block, &m, solution, &m, &info)
                for a in range(m):
                    deviations[row, columns[a]] = -solution[a]
                total_weight += weights[row]
            start = stop
            if total_weight:
                dpotri(b"L", &m, block, &m, &info)
                for a in range(m):
                    scatters[matrix, columns[a], columns[a]] += total_weight * block[a * m + a]
                    for b in range(a + 1, m):
                        entry = total_weight * block[a * m + b]
                        scatters[matrix, columns[a], columns[b]] += entry
                        scatters[matrix, columns[b], columns[a]] += entry
    if info:
        raise ArithmeticError(f"precisions[{matrix}] is not positive definite")
