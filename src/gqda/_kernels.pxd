# Each function is documented at its definition, in _kernels.pyx.

from cython cimport floating

from gqda._simd.matrix_view cimport MatrixView


# BLAS and LAPACK wrappers

cdef void syrk(
    double alpha, const double* a, Py_ssize_t n, Py_ssize_t p, Py_ssize_t a_stride, double* c
) noexcept nogil

cdef void subtract_outer_products(
    const double* a, Py_ssize_t p, Py_ssize_t n, double* c, Py_ssize_t c_stride
) noexcept nogil

cdef void scale_and_add_outer_products(
    const double* a, Py_ssize_t p, Py_ssize_t n, Py_ssize_t a_stride, double beta, double* c
) noexcept nogil

cdef void add_products(
    const void* rows, const void* weights, bint is_float32, Py_ssize_t n, Py_ssize_t m,
    Py_ssize_t p, void* out,
) noexcept nogil

cdef void trtri(double* a, Py_ssize_t p) noexcept nogil

cdef bint solve_positive_definite(double* a, double* b, Py_ssize_t p) noexcept nogil


# Cholesky factors

cpdef bint is_simd_cholesky_faster(Py_ssize_t n_matrices, Py_ssize_t p) noexcept nogil

cdef Py_ssize_t factor_matrix(floating* a, Py_ssize_t p) noexcept nogil

cdef Py_ssize_t find_invalid_entry(
    const floating* factor, Py_ssize_t p, Py_ssize_t row_step, Py_ssize_t column_step
) noexcept nogil

cdef double compute_log_det(const floating* diagonal, Py_ssize_t p, Py_ssize_t step) noexcept nogil


# Mahalanobis distances

cpdef bint is_triangular_solve_faster(Py_ssize_t n_rows, Py_ssize_t p) noexcept nogil

cdef void compute_mahalanobis(
    const MatrixView* rows, const double* mean, floating* matrix, bint is_inverse,
    floating* workspace,
    floating* out,
) noexcept nogil

cdef void compute_mahalanobis_block(
    const MatrixView* rows, const double* mean, const void* whitener, bint is_float32,
    void* workspace,
    void* out,
) noexcept nogil
