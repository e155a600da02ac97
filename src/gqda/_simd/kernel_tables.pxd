# The function tables through which cython_linalg calls a build of the kernels. Each module exports
# one, in a capsule named KERNEL_TABLE. The caller allocates all memory, aligned to a cache line.

from gqda._simd.matrix_view cimport MatrixView


cdef struct MatrixStack:
    MatrixView first_rows  # (n_matrices, p): row 0 of every matrix
    Py_ssize_t row_stride  # bytes between the rows of one matrix


cdef struct ScoringTable:
    # Defined and documented in linalg.pxi.
    Py_ssize_t (*get_factor_work_bytes)(Py_ssize_t) noexcept nogil
    Py_ssize_t (*factor_stack)(const MatrixStack*, const MatrixStack*, void*) noexcept nogil
    Py_ssize_t (*get_whitener_bytes)(Py_ssize_t, Py_ssize_t) noexcept nogil
    void (*init_whiteners)(void*, const double*, Py_ssize_t, Py_ssize_t) noexcept nogil
    void (*pack_whitener)(void*, Py_ssize_t, const double*) noexcept nogil
    Py_ssize_t (*get_distance_work_bytes)(const void*, Py_ssize_t) noexcept nogil
    bint (*write_distances)(const void*, const MatrixView*, const MatrixView*, void*) noexcept nogil


cdef struct FittingTable:
    # Defined and documented in fitting/soft_scatter.pxi.
    Py_ssize_t (*get_accumulator_size)(Py_ssize_t) noexcept nogil
    Py_ssize_t (*get_block_bytes)(Py_ssize_t) noexcept nogil
    void (*add_rows)(const MatrixView*, const MatrixView*, double*, void*) noexcept nogil
    bint (*write_moments)(const double*, Py_ssize_t, bint, void*, void*) noexcept nogil
