# The vector kernels of gqda.linalg and gqda.cython_linalg: Cholesky factors of stacks of matrices,
# and distances under whiteners that are packed in the caller's memory.

from cpython.pycapsule cimport PyCapsule_New

from gqda._simd.kernel_tables cimport MatrixStack, ScoringTable


cdef MatrixStack get_stack_view(Buffer buffer) except *:
    """Return a view of `buffer`, which must have three axes."""
    cdef MatrixView first_rows = buffer.as_matrix()
    cdef Py_ssize_t row_stride = first_rows.row_stride
    first_rows.n_rows = buffer.view.shape[0]
    first_rows.row_stride = buffer.view.strides[0]
    return MatrixStack(first_rows, row_stride)


cdef Py_ssize_t get_factor_work_bytes(Py_ssize_t p) noexcept nogil:
    """Return the size of the `work` of factor_stack, for (p, p) matrices."""
    return get_interleaved_size(p, p) * sizeof(vec) + (p + 1) * sizeof(double)


cdef Py_ssize_t factor_stack(
    const MatrixStack* source, const MatrixStack* target, void* work
) noexcept nogil:
    """Write the lower Cholesky factor of each (p, p) matrix of `source` to `target`.

    Returns the first failure, as matrix index · p + pivot index, or −1.
    """
    cdef Py_ssize_t p = source.first_rows.n_columns
    cdef Py_ssize_t n_matrices = source.first_rows.n_rows
    cdef Py_ssize_t group, first, i, j, n_loaded
    cdef InterleavedMatrices matrices = make_interleaved(<vec*>work, p, p)
    cdef double* zeros = <double*>work + get_factor_work_bytes(p) // sizeof(double) - p
    cdef MatrixView ith_rows  # row i of every matrix
    cdef RowSelection lane_rows
    cdef uvec failed
    cdef int lane
    memset(zeros, 0, p * sizeof(double))
    for group in range(ceil_div(n_matrices, LANES)):
        first = group * LANES
        lane_rows = RowSelection(&ith_rows, first, min(<Py_ssize_t>LANES, n_matrices - first), NULL)
        ith_rows = source.first_rows
        for i in range(p):
            ith_rows.data = source.first_rows.data + i * source.row_stride
            n_loaded = min(p, max(i + 1, <Py_ssize_t>LANES))
            load_lanes(&lane_rows, n_loaded, zeros, matrices.entries + i * matrices.stride, 1)
        factor_interleaved(&matrices)
        failed = splat_uint(0)
        for j in range(p):
            failed |= ~(
                vec_less(splat(0), matrices.pivots[j])
                & vec_less(matrices.pivots[j], splat(INFINITY))
            )
        if vec_any(failed):
            for lane in range(lane_rows.count):
                for j in range(p):
                    if not 0 < (<real*>(matrices.pivots + j))[lane] < INFINITY:
                        return (first + lane) * p + j
        ith_rows = target.first_rows
        for i in range(p):
            for j in range(i + 1, p):
                matrices.entries[i * matrices.stride + j] = splat(0)
            ith_rows.data = target.first_rows.data + i * target.row_stride
            store_lanes(matrices.entries + i * matrices.stride, 1, &lane_rows)
    return -1


def cholesky(stack, out):
    """Write the lower factor of each matrix of the (n, p, p) `stack` to `out`.

    `out` may be `stack`. Returns the (matrix index, pivot index) of the first failure, or None.
    """
    cdef Buffer source_buffer = get_buffer(stack)
    cdef Buffer target_buffer = get_buffer(out, True)
    check_equal("stack.ndim", source_buffer.view.ndim, 3)
    cdef Py_ssize_t p = source_buffer.view.shape[2]
    expected_shape = (source_buffer.view.shape[0], p, p)
    check_shape("stack", stack, expected_shape)
    check_shape("out", out, expected_shape)
    check_equal("out.dtype", out.dtype, DTYPE)
    cdef MatrixStack source = get_stack_view(source_buffer)
    cdef MatrixStack target = get_stack_view(target_buffer)
    cdef AlignedMemory work = allocate_aligned(get_factor_work_bytes(p), 1)
    cdef Py_ssize_t failure
    with nogil:
        failure = factor_stack(&source, &target, work.data)
    return None if failure < 0 else (failure // p, failure % p)


cdef struct WhitenerHeader:
    # The start of the caller's memory. The packed data follow.
    PackedMatrices packed
    Py_ssize_t group_start  # 0: there is a single group of features
    vec alignment  # unused; aligns what follows for vectors


cdef Py_ssize_t get_whitener_bytes(Py_ssize_t n_classes, Py_ssize_t p) noexcept nogil:
    """Return the size of the `memory` of init_whiteners."""
    cdef PackedMatrices packed = plan_packing(n_classes, p, 1, p, NULL, False)
    return sizeof(WhitenerHeader) + get_packed_bytes(&packed)


cdef void init_whiteners(
    void* memory, const double* means, Py_ssize_t n_classes, Py_ssize_t p
) noexcept nogil:
    """Initialize `memory` for the (n_classes, p) `means`. Then call pack_whitener on each class."""
    cdef WhitenerHeader* header = <WhitenerHeader*>memory
    header.group_start = 0
    header.packed = plan_packing(n_classes, p, 1, p, &header.group_start, False)
    init_packing(&header.packed, header + 1, means)


cdef void pack_whitener(void* memory, Py_ssize_t k, const double* whitener) noexcept nogil:
    """Pack class k's `whitener`, the (p, p) inverse of its lower Cholesky factor."""
    pack_class(&(<WhitenerHeader*>memory).packed, k, whitener, NULL)


cdef Py_ssize_t get_distance_work_bytes(const void* memory, Py_ssize_t n_rows) noexcept nogil:
    """Return the size of the `work` of write_distances, for `n_rows` rows."""
    cdef const PackedMatrices* packed = &(<const WhitenerHeader*>memory).packed
    n_rows = min(n_rows, packed.block_rows)
    return sizeof(vec) * (
        get_dense_work_size(packed, n_rows) + get_column_size(n_rows) * packed.n_classes
    )


cdef bint write_distances(
    const void* memory, const MatrixView* X, const MatrixView* out, void* work
) noexcept nogil:
    """Write the (n, K) squared distances of `X` to `out`. Return whether all are finite."""
    cdef const PackedMatrices* packed = &(<const WhitenerHeader*>memory).packed
    cdef vec* block = <vec*>work + get_dense_work_size(packed, min(X.n_rows, packed.block_rows))
    cdef RowSelection all_rows = select_all_rows(X)
    cdef RowSelection rows, out_rows
    cdef Py_ssize_t block_index, vector, k
    cdef const vec* distances
    cdef uvec is_finite = ~splat_uint(0)
    for block_index in range(ceil_div(X.n_rows, packed.block_rows)):
        rows = slice_rows(&all_rows, block_index * packed.block_rows, packed.block_rows)
        compute_dense(packed, &rows, packed.centers, <vec*>work, block)
        for vector in range(ceil_div(rows.count, LANES)):
            distances = locate_vector(block, packed.n_classes, vector * LANES)
            for k in range(packed.n_classes):
                is_finite &= vec_less(distances[k * TILE_VECTORS], splat(INFINITY))
            out_rows = slice_rows(&rows, vector * LANES, LANES)
            out_rows.matrix = out
            store_lanes(distances, TILE_VECTORS, &out_rows)
    return not vec_any(~is_finite)


cdef ScoringTable kernel_table = ScoringTable(
    get_factor_work_bytes, factor_stack, get_whitener_bytes, init_whiteners, pack_whitener,
    get_distance_work_bytes, write_distances,
)
KERNEL_TABLE = PyCapsule_New(&kernel_table, "ScoringTable", NULL)
