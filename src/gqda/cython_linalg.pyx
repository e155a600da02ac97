"""gqda's kernels, for other packages' Cython. cython_linalg.pxd documents the public functions.

This module validates arguments and allocates memory. It dispatches the computation to this CPU's
SIMD kernels, or to BLAS and LAPACK, by the same criteria as gqda.linalg.
"""

from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport INFINITY, fabs
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from gqda._kernels cimport (
    compute_log_det,
    compute_mahalanobis,
    factor_matrix,
    find_invalid_entry,
    is_simd_cholesky_faster,
    is_triangular_solve_faster,
    trtri,
)
from gqda._simd.kernel_tables cimport FittingTable, MatrixStack, ScoringTable
from gqda._simd.matrix_view cimport MatrixView

from gqda._runtime import dispatch
from gqda._rules.factors import SingularCovarianceError

_ERRORS_BY_STATUS = {
    BAD_SIZE: (
        ValueError,
        "p and n_classes must be at least 1, n_rows and n_matrices must be at least 0, and the "
        "array sizes must not overflow Py_ssize_t.",
    ),
    NO_MEMORY: (MemoryError, "A kernel could not allocate its workspace."),
    NOT_POSITIVE_DEFINITE: (
        SingularCovarianceError, "A matrix is not positive definite, or not finite."
    ),
    NOT_TRIANGULAR: (
        ValueError,
        "A matrix in factors is not lower triangular. Pass Cholesky factors, not covariances.",
    ),
    NOT_FINITE: (ValueError, "The input contains NaN or infinity, or the result overflows."),
    NOT_PREPARED: (ValueError, "prepared is NULL, or was created for a dtype other than X's."),
    BAD_WEIGHTS: (
        ValueError, "weights must be finite and non-negative, with a positive sum for each class."
    ),
}


cdef enum:
    ALIGNMENT_BYTES = 64  # one cache line, which the kernels require of their memory
    MAX_BYTES_PER_ELEMENT = 1024  # bounds a kernel's allocation per input element, with padding


cdef struct Prepared:
    const ScoringTable* kernels
    void* whiteners  # the packed means and inverse factors
    Py_ssize_t n_classes, p, itemsize


# Kernel dispatch


cdef Py_ssize_t baseline_feature_limit = dispatch.BASELINE_MAX_FEATURES
cdef const ScoringTable* scoring_kernels[2][2]  # [is float32][p > baseline_feature_limit]
cdef const FittingTable* scatter_kernels


def _load_function_tables():
    """Load the function tables of the kernel variant that `dispatch` selects."""
    global scatter_kernels
    for is_float32 in range(2):
        for exceeds_limit in range(2):
            itemsize = 4 if is_float32 else 8
            n_features = baseline_feature_limit + exceeds_limit
            scoring_kernels[is_float32][exceeds_limit] = <ScoringTable*>PyCapsule_GetPointer(
                dispatch.get_scoring_kernels(itemsize, n_features).KERNEL_TABLE, "ScoringTable"
            )
    scatter_kernels = <FittingTable*>PyCapsule_GetPointer(
        dispatch.get_fitting_kernels().KERNEL_TABLE, "FittingTable"
    )


_load_function_tables()


# Memory and argument validation


cdef void* malloc_aligned(Py_ssize_t n_bytes) noexcept nogil:
    """Return `n_bytes` of memory aligned to ALIGNMENT_BYTES, or NULL on failure.

    The pointer from malloc is stored just before the result, for `free_aligned`. Python's raw
    allocator would acquire the GIL while tracemalloc runs, and MSVC has no aligned_alloc.
    """
    cdef void* base = malloc(n_bytes + ALIGNMENT_BYTES)
    if base == NULL:
        return NULL
    cdef void** aligned = <void**>((<size_t>base // ALIGNMENT_BYTES + 1) * ALIGNMENT_BYTES)
    (aligned - 1)[0] = base
    return aligned


cdef void free_aligned(void* aligned) noexcept nogil:
    """Free a result of `malloc_aligned`, which may be NULL."""
    if aligned != NULL:
        free((<void**>aligned - 1)[0])


cdef bint is_valid_size(Py_ssize_t n_rows, Py_ssize_t n_matrices, Py_ssize_t p) noexcept nogil:
    """Return whether the dimensions are in range, and no allocation size can overflow."""
    cdef double n_elements = n_rows * (<double>p + n_matrices) + (n_matrices + 1.0) * p * p
    return (
        n_rows >= 0 and n_matrices >= 0 and p > 0
        and n_elements * MAX_BYTES_PER_ELEMENT < PY_SSIZE_T_MAX
    )


cdef MatrixView make_matrix_view(
    const floating* data, Py_ssize_t n_rows, Py_ssize_t n_columns
) noexcept nogil:
    """Return a strided view of the C-contiguous array `data` (n_rows, n_columns)."""
    return MatrixView(
        <char*>data, n_rows, n_columns, n_columns * sizeof(floating), sizeof(floating),
        floating is float,
    )


cdef bint copy_to_float64(const floating* values, Py_ssize_t count, double* out) noexcept nogil:
    """Copy `count` elements from `values` to `out`. Return whether all are finite."""
    cdef Py_ssize_t i
    cdef bint is_finite = True
    for i in range(count):
        out[i] = values[i]
        is_finite &= fabs(out[i]) < INFINITY
    return is_finite


cdef int validate_factors(
    const floating* factors, Py_ssize_t n_matrices, Py_ssize_t p
) noexcept nogil:
    """Return the status for the first invalid entry of `factors` (n_matrices, p, p), or OK."""
    cdef Py_ssize_t k, flat_index, row, column
    for k in range(n_matrices):
        flat_index = find_invalid_entry(factors + k * p * p, p, p, 1)
        if flat_index >= 0:
            row = flat_index // p
            column = flat_index % p
            if row == column:
                return NOT_POSITIVE_DEFINITE
            return NOT_TRIANGULAR if row < column else NOT_FINITE
    return OK


cdef int check(int status) except -1 nogil:
    if status == OK:
        return 0
    with gil:
        if status not in _ERRORS_BY_STATUS:
            raise ValueError(f"status must be one of {[OK, *_ERRORS_BY_STATUS]}, got {status}.")
        error_type, message = _ERRORS_BY_STATUS[status]
        raise error_type(message)


# Cholesky factors


cdef int cholesky(
    floating* a, Py_ssize_t n_matrices, Py_ssize_t p, Py_ssize_t* failed
) noexcept nogil:
    cdef const ScoringTable* kernels = scoring_kernels[floating is float][False]
    cdef Py_ssize_t k, failure, unused_output
    cdef MatrixStack matrices
    cdef void* workspace
    if failed == NULL:
        failed = &unused_output
    failed[0] = -1
    if not is_valid_size(0, n_matrices, p):
        return BAD_SIZE
    if is_simd_cholesky_faster(n_matrices, p):
        matrices = MatrixStack(make_matrix_view(a, n_matrices, p), p * sizeof(floating))
        matrices.first_rows.row_stride *= p  # the first rows of the matrices are p rows apart
        workspace = malloc_aligned(kernels.get_factor_work_bytes(p))
        if workspace == NULL:
            return NO_MEMORY
        failure = kernels.factor_stack(&matrices, &matrices, workspace)  # matrix index · p + pivot
        free_aligned(workspace)
        failed[0] = failure // p if failure >= 0 else -1
    else:
        for k in range(n_matrices):
            if factor_matrix(a + k * p * p, p) >= 0:
                failed[0] = k
                break
    return OK if failed[0] < 0 else NOT_POSITIVE_DEFINITE


cdef int log_det(
    const floating* factors, Py_ssize_t n_matrices, Py_ssize_t p, floating* out
) noexcept nogil:
    if not is_valid_size(0, n_matrices, p):
        return BAD_SIZE
    cdef int status = validate_factors(factors, n_matrices, p)
    cdef Py_ssize_t k
    if status == OK:
        for k in range(n_matrices):
            out[k] = <floating>compute_log_det(factors + k * p * p, p, p + 1)
    return status


# Mahalanobis distances


cdef int prepare(
    const floating* means, const floating* factors, Py_ssize_t n_classes, Py_ssize_t p,
    Prepared** prepared,
) noexcept nogil:
    cdef bint exceeds_limit = p > baseline_feature_limit
    cdef const ScoringTable* kernels = scoring_kernels[floating is float][exceeds_limit]
    cdef Py_ssize_t k
    prepared[0] = NULL
    if not (n_classes > 0 and is_valid_size(0, n_classes, p)):
        return BAD_SIZE
    cdef Prepared* handle = <Prepared*>malloc_aligned(sizeof(Prepared))
    cdef void* whiteners = malloc_aligned(kernels.get_whitener_bytes(n_classes, p))
    # Holds the means in float64, and then each factor in turn.
    cdef double* workspace = <double*>malloc_aligned(max(n_classes, p) * p * sizeof(double))
    cdef int status = NO_MEMORY
    if handle != NULL and whiteners != NULL and workspace != NULL:
        status = validate_factors(factors, n_classes, p)
    if status == OK and not copy_to_float64(means, n_classes * p, workspace):
        status = NOT_FINITE
    if status == OK:
        kernels.init_whiteners(whiteners, workspace, n_classes, p)
        for k in range(n_classes):
            copy_to_float64(factors + k * p * p, p * p, workspace)
            trtri(workspace, p)
            kernels.pack_whitener(whiteners, k, workspace)
        handle[0] = Prepared(kernels, whiteners, n_classes, p, sizeof(floating))
        prepared[0] = handle
    else:
        free_aligned(whiteners)
        free_aligned(handle)
    free_aligned(workspace)
    return status


cdef int prepared_mahalanobis(
    const Prepared* prepared, const floating* X, Py_ssize_t n_rows, floating* out
) noexcept nogil:
    if prepared == NULL or prepared.itemsize != sizeof(floating):
        return NOT_PREPARED
    if not is_valid_size(n_rows, prepared.n_classes, prepared.p):
        return BAD_SIZE
    cdef const ScoringTable* kernels = prepared.kernels
    cdef MatrixView rows = make_matrix_view(X, n_rows, prepared.p)
    cdef MatrixView distances = make_matrix_view(out, n_rows, prepared.n_classes)
    cdef void* workspace = malloc_aligned(
        kernels.get_distance_work_bytes(prepared.whiteners, n_rows)
    )
    if workspace == NULL:
        return NO_MEMORY
    cdef bint is_finite = kernels.write_distances(prepared.whiteners, &rows, &distances, workspace)
    free_aligned(workspace)
    return OK if is_finite else NOT_FINITE


cdef void release(Prepared* prepared) noexcept nogil:
    if prepared != NULL:
        free_aligned(prepared.whiteners)
        free_aligned(prepared)


cdef int solve_mahalanobis(
    const MatrixView* rows, const floating* means, const floating* factors, Py_ssize_t n_classes,
    floating* out,
) noexcept nogil:
    """Implement `squared_mahalanobis` by triangular solves, without inverting `factors`."""
    cdef Py_ssize_t i, k
    cdef Py_ssize_t n_rows = rows.n_rows
    cdef Py_ssize_t p = rows.n_columns
    cdef int status = validate_factors(factors, n_classes, p)
    if status != OK:
        return status
    # One allocation holds a mean (p,), its distances (n_rows,) and the workspace (n_rows, p).
    cdef double* mean = <double*>malloc_aligned(
        p * sizeof(double) + n_rows * (p + 1) * sizeof(floating)
    )
    if mean == NULL:
        return NO_MEMORY
    cdef floating* distances = <floating*>(mean + p)
    cdef floating* workspace = distances + n_rows
    for k in range(n_classes):
        copy_to_float64(means + k * p, p, mean)
        compute_mahalanobis(rows, mean, <floating*>factors + k * p * p, False, workspace, distances)
        for i in range(n_rows):
            out[i * n_classes + k] = distances[i]
            if not distances[i] < INFINITY:
                status = NOT_FINITE
    free_aligned(mean)
    return status


cdef int squared_mahalanobis(
    const floating* X, const floating* means, const floating* factors, Py_ssize_t n_rows,
    Py_ssize_t n_classes, Py_ssize_t p, floating* out,
) noexcept nogil:
    if not (n_classes > 0 and is_valid_size(n_rows, n_classes, p)):
        return BAD_SIZE
    cdef MatrixView rows = make_matrix_view(X, n_rows, p)
    if is_triangular_solve_faster(n_rows, p):
        return solve_mahalanobis(&rows, means, factors, n_classes, out)
    cdef Prepared* prepared
    cdef int status = prepare(means, factors, n_classes, p, &prepared)
    if status == OK:
        status = prepared_mahalanobis(prepared, X, n_rows, out)
    release(prepared)
    return status


# Weighted moments


cdef bint has_valid_weights(
    const floating* weights, Py_ssize_t n_rows, Py_ssize_t n_classes
) noexcept nogil:
    """Return whether `weights` (n_rows, n_classes) is non-negative, with column sums in (0, ∞)."""
    cdef Py_ssize_t i, k
    cdef double total
    for k in range(n_classes):
        total = 0
        for i in range(n_rows):
            if weights[i * n_classes + k] < 0:
                return False
            total += weights[i * n_classes + k]
        if not 0 < total < INFINITY:
            return False
    return True


cdef int scatter(
    const floating* X, const floating* weights, Py_ssize_t n_rows, Py_ssize_t n_classes,
    Py_ssize_t p, floating* means, floating* covariances,
) noexcept nogil:
    if not (n_classes > 0 and is_valid_size(n_rows, n_classes, p)):
        return BAD_SIZE
    cdef MatrixView rows = make_matrix_view(X, n_rows, p)
    cdef MatrixView weight_rows = make_matrix_view(weights, n_rows, n_classes)
    cdef Py_ssize_t k
    cdef Py_ssize_t size_per_class = scatter_kernels.get_accumulator_size(p)
    cdef Py_ssize_t n_bytes = n_classes * size_per_class * sizeof(double)
    cdef double* accumulators = <double*>malloc_aligned(n_bytes)
    cdef void* workspace = malloc_aligned(scatter_kernels.get_block_bytes(p))
    cdef int status = NO_MEMORY if accumulators == NULL or workspace == NULL else OK
    if status == OK:
        memset(accumulators, 0, n_bytes)
        scatter_kernels.add_rows(&rows, &weight_rows, accumulators, workspace)
        for k in range(n_classes):
            if not scatter_kernels.write_moments(
                accumulators + k * size_per_class, p, floating is float, means + k * p,
                covariances + k * p * p,
            ):
                # The weights are scanned only after a failure, to identify its cause.
                if has_valid_weights(weights, n_rows, n_classes):
                    status = NOT_FINITE
                else:
                    status = BAD_WEIGHTS
                break
    free_aligned(workspace)
    free_aligned(accumulators)
    return status
