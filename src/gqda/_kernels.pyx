"""BLAS and LAPACK kernels: scatter matrices, Cholesky, log-determinant, Mahalanobis distance.

Matrices are row-major, and symmetric or triangular ones are stored in the lower triangle. BLAS is
column-major, so it reads the same memory as the upper triangular transpose. Only the wrappers at
the top of this file depend on that. Strides and steps are in elements.
"""

from cpython.exc cimport PyErr_CheckSignals
from cython cimport floating
from libc.math cimport INFINITY, fabs, log
from libc.string cimport memset
from scipy.linalg.cython_blas cimport blas_int, dgemm, dsyrk, dtrmm, dtrsm, sgemm, strmm, strsm
from scipy.linalg.cython_lapack cimport dposv, dpotrf, dtrtri, spotrf


include "_simd/common/buffers.pxi"


cdef int check_dimension(
    str name, Py_ssize_t actual, str expected_name, Py_ssize_t expected
) except -1:
    """Raise ValueError unless the dimension called `name` has the `expected` size."""
    if actual != expected:
        raise ValueError(f"{name} is {actual}, expected {expected_name}={expected}")
    return 0


# BLAS and LAPACK wrappers


cdef void syrk(
    double alpha, const double* a, Py_ssize_t n, Py_ssize_t p, Py_ssize_t a_stride, double* c
) noexcept nogil:
    """Compute lower(C) += alpha · AᵀA, for A (n, p) with row stride `a_stride`, and C (p, p)."""
    cdef double beta = 1
    cdef blas_int order = <blas_int>p
    cdef blas_int depth = <blas_int>n
    cdef blas_int lda = <blas_int>a_stride
    dsyrk(b"U", b"N", &order, &depth, &alpha, <double*>a, &lda, &beta, c, &order)


cdef void subtract_outer_products(
    const double* a, Py_ssize_t p, Py_ssize_t n, double* c, Py_ssize_t c_stride
) noexcept nogil:
    """Compute lower(C) −= AAᵀ, for A (p, n), and C (p, p) with row stride `c_stride`."""
    cdef double alpha = -1
    cdef double beta = 1
    cdef blas_int order = <blas_int>p
    cdef blas_int depth = <blas_int>n
    cdef blas_int ldc = <blas_int>c_stride
    dsyrk(b"U", b"T", &order, &depth, &alpha, <double*>a, &depth, &beta, c, &ldc)


cdef void scale_and_add_outer_products(
    const double* a, Py_ssize_t p, Py_ssize_t n, Py_ssize_t a_stride, double beta, double* c
) noexcept nogil:
    """Compute lower(C) = beta · C + AAᵀ, for A (p, n) with row stride `a_stride`, and C (p, p)."""
    cdef double alpha = 1
    cdef blas_int order = <blas_int>p
    cdef blas_int depth = <blas_int>n
    cdef blas_int lda = <blas_int>a_stride
    dsyrk(b"U", b"T", &order, &depth, &alpha, <double*>a, &lda, &beta, c, &order)


cdef void gemm(
    floating* rows, floating* weights, blas_int n, blas_int m, blas_int p, floating* out
) noexcept nogil:
    """Compute out (n, m) += rows (n, p) · weights (m, p)ᵀ."""
    cdef floating one = 1
    if floating is double:
        dgemm(b"T", b"N", &m, &n, &p, &one, weights, &p, rows, &p, &one, out, &m)
    else:
        sgemm(b"T", b"N", &m, &n, &p, &one, weights, &p, rows, &p, &one, out, &m)


cdef void add_products(
    const void* rows, const void* weights, bint is_float32, Py_ssize_t n, Py_ssize_t m,
    Py_ssize_t p, void* out,
) noexcept nogil:
    """Call `gemm` on untyped arrays, which are all float32 if `is_float32`, or else float64."""
    if is_float32:
        gemm(<float*>rows, <float*>weights, <blas_int>n, <blas_int>m, <blas_int>p, <float*>out)
    else:
        gemm(<double*>rows, <double*>weights, <blas_int>n, <blas_int>m, <blas_int>p, <double*>out)


cdef void apply_triangular_matrix(
    floating* matrix, bint solve, floating* rows, blas_int n, blas_int p
) noexcept nogil:
    """Overwrite each x in `rows` (n, p) with M⁻¹x if `solve`, or else with Mx.

    M is `matrix` (p, p), which is lower triangular.
    """
    cdef floating one = 1
    if floating is double:
        (dtrsm if solve else dtrmm)(b"L", b"U", b"T", b"N", &p, &n, &one, matrix, &p, rows, &p)
    else:
        (strsm if solve else strmm)(b"L", b"U", b"T", b"N", &p, &n, &one, matrix, &p, rows, &p)


cdef blas_int potrf(floating* a, blas_int p) noexcept nogil:
    """Overwrite lower(A) with L, where LLᵀ = A. Return the 1-based failed pivot, or 0."""
    cdef blas_int info = 0
    if floating is double:
        dpotrf(b"U", &p, a, &p, &info)
    else:
        spotrf(b"U", &p, a, &p, &info)
    return info


cdef void trtri(double* a, Py_ssize_t p) noexcept nogil:
    """Overwrite the lower triangular A (p, p) with its inverse."""
    cdef blas_int info = 0
    cdef blas_int order = <blas_int>p
    dtrtri(b"U", b"N", &order, a, &order, &info)


cdef bint solve_positive_definite(double* a, double* b, Py_ssize_t p) noexcept nogil:
    """Overwrite b (p,) with A⁻¹b, and lower(A) with its Cholesky factor.

    Returns whether A (p, p) is positive definite.
    """
    cdef blas_int info = 0
    cdef blas_int nrhs = 1
    cdef blas_int order = <blas_int>p
    dposv(b"U", &order, &nrhs, a, &order, b, &order, &info)
    return info == 0


# Cholesky factors


cpdef bint is_simd_cholesky_faster(Py_ssize_t n_matrices, Py_ssize_t p) noexcept nogil:
    """Return whether factoring one p × p matrix per SIMD lane is faster than LAPACK."""
    return p <= 64 and n_matrices * 8 >= p


cdef Py_ssize_t factor_matrix(floating* a, Py_ssize_t p) noexcept nogil:
    """Overwrite A (p, p) with its lower Cholesky factor, and zero the upper triangle.

    Returns the index of the first failed pivot, or −1 on success.
    """
    cdef Py_ssize_t i
    cdef Py_ssize_t failed_pivot = potrf(a, <blas_int>p) - 1
    for i in range(p if failed_pivot < 0 else failed_pivot):
        if not a[i * p + i] < INFINITY:  # some LAPACK builds do not report a NaN pivot
            return i
        memset(a + i * p + i + 1, 0, (p - i - 1) * sizeof(floating))
    return failed_pivot


cdef void transpose_in_place(floating* a, Py_ssize_t p) noexcept nogil:
    """Transpose A (p, p) in blocks of 8 rows, which is one cache line of each column."""
    cdef Py_ssize_t block_start, block_stop, i, j
    for block_start in range(0, p, 8):
        block_stop = min(block_start + 8, p)
        for j in range(block_stop):
            for i in range(max(block_start, j + 1), block_stop):
                a[j * p + i], a[i * p + j] = a[i * p + j], a[j * p + i]


def factor_matrices(floating[:, :, :] matrices):
    """Overwrite each of `matrices` (n_matrices, p, p) with its lower Cholesky factor.

    Returns (matrix index, pivot index) for the first failure, or None. A matrix is copied only if
    it is neither C-contiguous nor Fortran-contiguous.
    """
    cdef Py_ssize_t k, failed_pivot
    cdef Py_ssize_t p = matrices.shape[1]
    cdef Py_ssize_t itemsize = sizeof(floating)
    cdef bint is_c_order = matrices.strides[1] == p * itemsize and matrices.strides[2] == itemsize
    cdef bint is_f_order = matrices.strides[2] == p * itemsize and matrices.strides[1] == itemsize
    cdef floating[:, ::1] contiguous_copy
    check_dimension("matrices.shape[2]", matrices.shape[2], "matrices.shape[1]", p)
    if p == 0:
        return None
    for k in range(matrices.shape[0]):
        if is_c_order or is_f_order:
            with nogil:
                if is_f_order:
                    transpose_in_place(&matrices[k, 0, 0], p)
                failed_pivot = factor_matrix(&matrices[k, 0, 0], p)
                if is_f_order:
                    transpose_in_place(&matrices[k, 0, 0], p)
        else:
            contiguous_copy = matrices[k].copy()
            with nogil:
                failed_pivot = factor_matrix(&contiguous_copy[0, 0], p)
            matrices[k, :, :] = contiguous_copy
        if failed_pivot >= 0:
            return k, failed_pivot
        PyErr_CheckSignals()
    return None


cdef inline floating sum_abs(const floating* x, Py_ssize_t n) noexcept nogil:
    """Return Σⱼ |x[j]| over the first `n` elements."""
    cdef floating[8] sums  # independent accumulators, which the compiler vectorizes
    cdef Py_ssize_t j, lane
    for lane in range(8):
        sums[lane] = 0
    for j in range(n // 8):
        for lane in range(8):
            sums[lane] += abs(x[8 * j + lane])
    for j in range(n - n % 8, n):
        sums[0] += abs(x[j])
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))


cdef Py_ssize_t find_invalid_entry(
    const floating* factor, Py_ssize_t p, Py_ssize_t row_step, Py_ssize_t column_step
) noexcept nogil:
    """Return i·p + j for the first entry (i, j) that is invalid in a lower factor, or −1.

    The lower triangle must be finite, the diagonal nonzero, and the upper triangle zero or NaN.
    NaN is accepted there because it marks the triangle as unused, and no covariance contains it.
    """
    cdef Py_ssize_t i, j
    cdef const floating* row
    cdef floating abs_value
    for i in range(p):
        row = factor + i * row_step
        # Fast path: two vectorized sums validate a contiguous row.
        if column_step == 1 and row[i] != 0 and (
            sum_abs(row, i + 1) < INFINITY and sum_abs(row + i + 1, p - i - 1) == 0
        ):
            continue
        for j in range(p):
            abs_value = abs(row[j * column_step])
            if (
                (j > i and abs_value > 0)
                or (j == i and abs_value == 0)
                or (j <= i and not abs_value < INFINITY)
            ):
                return i * p + j
    return -1


def find_invalid_factor(const floating[:, :, :] factors):
    """Return (matrix index, row, column) for the first invalid entry of `factors`, or None.

    `factors` has shape (n_matrices, p, p). See `find_invalid_entry` for what is valid.
    """
    cdef Py_ssize_t k, flat_index
    cdef Py_ssize_t p = factors.shape[1]
    cdef Py_ssize_t itemsize = sizeof(floating)
    cdef Py_ssize_t row_step = factors.strides[1] // itemsize
    cdef Py_ssize_t column_step = factors.strides[2] // itemsize
    check_dimension("factors.shape[2]", factors.shape[2], "factors.shape[1]", p)
    if p == 0:
        return None
    with nogil:
        for k in range(factors.shape[0]):
            flat_index = find_invalid_entry(&factors[k, 0, 0], p, row_step, column_step)
            if flat_index >= 0:
                with gil:
                    return k, flat_index // p, flat_index % p
    return None


def invert_factors(double[:, :, ::1] factors):
    """Invert each lower triangular matrix of `factors` (n_matrices, p, p), in place.

    The diagonals must be nonzero.
    """
    cdef Py_ssize_t k
    cdef Py_ssize_t p = factors.shape[1]
    check_dimension("factors.shape[2]", factors.shape[2], "factors.shape[1]", p)
    if p == 0:
        return
    for k in range(factors.shape[0]):
        with nogil:
            trtri(&factors[k, 0, 0], p)
        PyErr_CheckSignals()


cdef double compute_log_det(const floating* diagonal, Py_ssize_t p, Py_ssize_t step) noexcept nogil:
    """Return log|LLᵀ| = 2 Σⱼ log|Lⱼⱼ|, where Lⱼⱼ is diagonal[j · step]."""
    cdef Py_ssize_t j
    cdef double total = 0
    for j in range(p):
        total += log(fabs(diagonal[j * step]))
    return 2 * total


def compute_log_dets(const floating[:, :] diagonals, double[::1] out):
    """Set out[k] = log|LLᵀ|, for the factor L whose diagonal is `diagonals`[k], of shape (p,)."""
    cdef Py_ssize_t k
    cdef Py_ssize_t step = diagonals.strides[1] // <Py_ssize_t>sizeof(floating)
    check_dimension("out.shape[0]", out.shape[0], "diagonals.shape[0]", diagonals.shape[0])
    with nogil:
        for k in range(out.shape[0]):
            out[k] = compute_log_det(&diagonals[k, 0], diagonals.shape[1], step)


# Mahalanobis distances


cpdef bint is_triangular_solve_faster(Py_ssize_t n_rows, Py_ssize_t p) noexcept nogil:
    """Return whether a solve, at p² per row, is faster than first inverting the factor, at p³/3."""
    return 0 < n_rows < p // 2


cdef inline void center_row(
    const MatrixView* rows, Py_ssize_t i, const double* mean, floating* out
) noexcept nogil:
    """Set out = rows[i] − mean. The subtraction is in float64 for either dtype."""
    cdef char* row = rows.data + i * rows.row_stride
    cdef Py_ssize_t j
    cdef Py_ssize_t p = rows.n_columns
    cdef Py_ssize_t byte_stride = rows.column_stride
    if rows.is_float32:
        for j in range(p):
            out[j] = <floating>((<float*>(row + j * byte_stride))[0] - mean[j])
    elif byte_stride == sizeof(double):
        for j in range(p):
            out[j] = <floating>((<double*>row)[j] - mean[j])
    else:
        for j in range(p):
            out[j] = <floating>((<double*>(row + j * byte_stride))[0] - mean[j])


cdef void compute_mahalanobis(
    const MatrixView* rows, const double* mean, floating* matrix, bint is_inverse,
    floating* workspace,
    floating* out,
) noexcept nogil:
    """Set out[i] = ‖L⁻¹(rows[i] − mean)‖², for `rows` of shape (n_rows, p).

    `matrix` (p, p) is L⁻¹ if `is_inverse`, or else L. `workspace` has n_rows · p elements.
    """
    cdef Py_ssize_t i, j, lane
    cdef Py_ssize_t p = rows.n_columns
    cdef floating[4] sums
    cdef floating* whitened
    for i in range(rows.n_rows):
        center_row(rows, i, mean, workspace + i * p)
    apply_triangular_matrix(matrix, not is_inverse, workspace, <blas_int>rows.n_rows, <blas_int>p)
    for i in range(rows.n_rows):
        whitened = workspace + i * p
        sums[0] = sums[1] = sums[2] = sums[3] = 0
        for j in range(0, p - 3, 4):
            for lane in range(4):
                sums[lane] += whitened[j + lane] * whitened[j + lane]
        for j in range(p - p % 4, p):
            sums[0] += whitened[j] * whitened[j]
        out[i] = (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef void compute_mahalanobis_block(
    const MatrixView* rows, const double* mean, const void* whitener, bint is_float32,
    void* workspace,
    void* out,
) noexcept nogil:
    """Call `compute_mahalanobis` with `whitener` = L⁻¹ and untyped arrays, for the SIMD modules.

    `whitener`, `workspace` and `out` are float32 if `is_float32`, or else float64.
    """
    if is_float32:
        compute_mahalanobis(rows, mean, <float*>whitener, True, <float*>workspace, <float*>out)
    else:
        compute_mahalanobis(rows, mean, <double*>whitener, True, <double*>workspace, <double*>out)


def solve_mahalanobis(
    X, const double[:, ::1] means, const floating[:, :, ::1] factors, floating[:, :] out
):
    """Set out[i, k] = ‖factors[k]⁻¹(X[i] − means[k])‖² by triangular solves, for a small batch.

    The shapes are X (n_rows, p), means (n_classes, p), factors (n_classes, p, p) and
    out (n_rows, n_classes).
    """
    cdef Buffer buffer = get_buffer(X)
    cdef MatrixView rows = buffer.as_matrix()
    cdef Py_ssize_t i, k
    cdef Py_ssize_t n_rows = rows.n_rows
    cdef Py_ssize_t p = rows.n_columns
    cdef Py_ssize_t n_classes = means.shape[0]
    if n_rows == 0 or p == 0:
        raise ValueError(f"X must not be empty, got shape ({n_rows}, {p})")
    check_dimension("means.shape[1]", means.shape[1], "n_features", p)
    check_dimension("factors.shape[0]", factors.shape[0], "n_classes", n_classes)
    check_dimension("factors.shape[1]", factors.shape[1], "n_features", p)
    check_dimension("factors.shape[2]", factors.shape[2], "n_features", p)
    check_dimension("out.shape[0]", out.shape[0], "n_rows", n_rows)
    check_dimension("out.shape[1]", out.shape[1], "n_classes", n_classes)
    cdef AlignedMemory scratch = allocate_aligned(n_rows * (p + 1), sizeof(floating))
    cdef floating* distances = <floating*>scratch.data
    cdef floating* workspace = distances + n_rows
    for k in range(n_classes):
        with nogil:
            compute_mahalanobis(
                &rows, &means[k, 0], <floating*>&factors[k, 0, 0], False, workspace, distances
            )
            for i in range(n_rows):
                out[i, k] = distances[i]
        PyErr_CheckSignals()


# Scatter and covariance matrices


def add_gram(double alpha, const double[:, ::1] a, double[:, ::1] out):
    """Compute lower(out) += alpha · aᵀa, for `a` of shape (n, p) and `out` of shape (p, p)."""
    cdef Py_ssize_t n = a.shape[0]
    cdef Py_ssize_t p = a.shape[1]
    check_dimension("out.shape[0]", out.shape[0], "a.shape[1]", p)
    check_dimension("out.shape[1]", out.shape[1], "a.shape[1]", p)
    if n and p:
        with nogil:
            syrk(alpha, &a[0, 0], n, p, p, &out[0, 0])


def normalize_scatters(double[:, :, ::1] scatters, const double[::1] divisors):
    """Convert `scatters` (n_classes, p, p) to symmetric covariance matrices, in place.

    The lower triangle of scatters[k] is divided by divisors[k], and copied to the upper triangle.
    """
    cdef Py_ssize_t k, block_start, block_stop, i, j
    cdef Py_ssize_t n_classes = scatters.shape[0]
    cdef Py_ssize_t p = scatters.shape[1]
    cdef double scale, value
    check_dimension("scatters.shape[2]", scatters.shape[2], "scatters.shape[1]", p)
    check_dimension("divisors.shape[0]", divisors.shape[0], "n_classes", n_classes)
    with nogil:
        for k in range(n_classes):
            scale = 1 / divisors[k]
            for block_start in range(0, p, 8):  # blocked as in transpose_in_place
                block_stop = min(block_start + 8, p)
                for j in range(block_stop):
                    for i in range(max(block_start, j), block_stop):
                        value = scale * scatters[k, i, j]
                        scatters[k, j, i] = value
                        scatters[k, i, j] = value


def merge_covariances(
    double[:, :, ::1] target,
    const int[::1] target_indices,
    const double[::1] target_weights,
    const double[:, :, ::1] source,
    const double[::1] source_weights,
    const double[:, ::1] mean_shifts,
):
    """Merge the covariances `source` (n_source, p, p) into `target` (n_classes, p, p), in place.

    For each k, with t = target_indices[k] and d = mean_shifts[k], of shape (p,):

        target[t] = target_weights[k] · target[t] + source_weights[k] · source[k] + ddᵀ

    An index t that is out of range is skipped.
    """
    cdef Py_ssize_t k, i, j, t
    cdef Py_ssize_t n_source = source.shape[0]
    cdef Py_ssize_t p = target.shape[1]
    check_dimension("target.shape[2]", target.shape[2], "n_features", p)
    check_dimension("target_indices.shape[0]", target_indices.shape[0], "len(source)", n_source)
    check_dimension("target_weights.shape[0]", target_weights.shape[0], "len(source)", n_source)
    check_dimension("source.shape[1]", source.shape[1], "n_features", p)
    check_dimension("source.shape[2]", source.shape[2], "n_features", p)
    check_dimension("source_weights.shape[0]", source_weights.shape[0], "len(source)", n_source)
    check_dimension("mean_shifts.shape[0]", mean_shifts.shape[0], "len(source)", n_source)
    check_dimension("mean_shifts.shape[1]", mean_shifts.shape[1], "n_features", p)
    with nogil:
        for k in range(n_source):
            t = target_indices[k]
            if not 0 <= t < target.shape[0]:
                continue
            for i in range(p):
                for j in range(p):
                    target[t, i, j] = (
                        target_weights[k] * target[t, i, j] + source_weights[k] * source[k, i, j]
                        + mean_shifts[k, i] * mean_shifts[k, j]
                    )
