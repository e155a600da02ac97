# gqda's kernels, for other packages' Cython. The manual's page "Kernels for other packages" has
# an example.
#
# Arrays are C-contiguous and share one type, double or float. A factor is the lower triangular L
# with LLᵀ equal to the covariance. Only `check` acquires the GIL, and no function retains a
# pointer to an argument. All but `check` and `release` return one of the statuses below.
#
# Names, signatures and statuses are fixed: later releases only add to them.

from cython cimport floating

cdef enum:
    OK = 0
    BAD_SIZE = 1  # p or n_classes is below 1, another count is below 0, or their product overflows
    NO_MEMORY = 2
    NOT_POSITIVE_DEFINITE = 3  # or a factor has 0, NaN or infinity on its diagonal
    NOT_TRIANGULAR = 4  # a factor has a value other than 0 or NaN above its diagonal
    NOT_FINITE = 5  # the input contains NaN or infinity, or the result overflows
    NOT_PREPARED = 6  # the handle is NULL, or was prepared in the other precision
    BAD_WEIGHTS = 7  # a weight is negative, or a class's weights sum to 0, NaN or infinity

# An opaque handle to means and factors, packed for computing distances. Threads may share it.
cdef struct Prepared

# Raises the Python exception for any status but OK. Acquires the GIL only to raise.
cdef int check(int status) except -1 nogil

# Overwrites each symmetric matrix in `a` with its factor. Reads only the lower triangle.
# If the status is NOT_POSITIVE_DEFINITE, `a` is left partly overwritten.
cdef int cholesky(
    floating* a,  # (n_matrices, p, p)
    Py_ssize_t n_matrices,
    Py_ssize_t p,
    Py_ssize_t* failed,  # optional output: the index of the first matrix that failed, or −1
) noexcept nogil

# Writes log|LLᵀ| for each factor L to `out`.
cdef int log_det(
    const floating* factors,  # (n_matrices, p, p)
    Py_ssize_t n_matrices,
    Py_ssize_t p,
    floating* out,  # (n_matrices,)
) noexcept nogil

# Writes the squared Mahalanobis distance from each row of `X` to each class to `out`.
# A non-finite row gives the status NOT_FINITE, but the distances of the other rows are valid.
cdef int squared_mahalanobis(
    const floating* X,  # (n_rows, p)
    const floating* means,  # (n_classes, p)
    const floating* factors,  # (n_classes, p, p)
    Py_ssize_t n_rows,
    Py_ssize_t n_classes,
    Py_ssize_t p,
    floating* out,  # (n_rows, n_classes)
) noexcept nogil

# Copies, inverts and packs `means` and `factors` once, for use with several batches.
cdef int prepare(
    const floating* means,  # (n_classes, p)
    const floating* factors,  # (n_classes, p, p)
    Py_ssize_t n_classes,
    Py_ssize_t p,
    Prepared** prepared,  # output: the handle, or NULL on failure
) noexcept nogil

# Equivalent to `squared_mahalanobis`, with the means and factors in `prepared`.
cdef int prepared_mahalanobis(
    const Prepared* prepared,
    const floating* X,  # (n_rows, p)
    Py_ssize_t n_rows,
    floating* out,  # (n_rows, n_classes)
) noexcept nogil

# Frees a handle, which may be NULL.
cdef void release(Prepared* prepared) noexcept nogil

# Writes each class's weighted mean and covariance, with the divisor Σw, to `means` and
# `covariances`. A row is ignored in each class where its weight is 0.
cdef int scatter(
    const floating* X,  # (n_rows, p)
    const floating* weights,  # (n_rows, n_classes)
    Py_ssize_t n_rows,
    Py_ssize_t n_classes,
    Py_ssize_t p,
    floating* means,  # (n_classes, p)
    floating* covariances,  # (n_classes, p, p)
) noexcept nogil
