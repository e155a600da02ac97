# The interface between scorers and covariance types, and the code that its implementations share.
#
# A row's squared radius is Σⱼ ((xⱼ − centerⱼ)/stdⱼ)². RoundingErrorBound takes it as input.

from libc.math cimport fabs

cdef enum:
    ROWWISE_MAX_ROWS = 3  # up to this batch size, one output per lane beats one row per lane


cdef class DistanceKernel:
    """Covariances and means, packed to compute squared Mahalanobis distances."""

    cdef readonly Py_ssize_t n_classes, n_features
    cdef Py_ssize_t block_rows  # the preferred number of rows per call; a multiple of TILE_ROWS
    cdef double row_multiplications

    cdef Py_ssize_t get_output_count(self) noexcept nogil:
        """Return the number of columns that compute_distances writes."""
        return self.n_classes

    cdef Py_ssize_t get_work_size(self, Py_ssize_t n_rows) noexcept nogil:
        """Return the number of scratch vectors needed for a block of `n_rows` rows."""
        return 0

    cdef void compute_distances(
        self, const RowSelection* rows, const double* mean, vec* work, vec* out
    ) noexcept nogil:
        """Write the squared distances of `rows` to the block `out`.

        `mean` is NULL, or replaces the mean of a kernel that has a single class.
        """

    cdef void compute_distances_and_radii(
        self, const RowSelection* rows, vec* work, vec* out, vec* radii
    ) noexcept nogil:
        """As compute_distances. A kernel built with `stds` also adds squared radii to `radii`."""
        self.compute_distances(rows, NULL, work, out)


cdef void add_block_radii(
    const real* inverse_stds, Py_ssize_t n_features, const vec* block, Py_ssize_t n_columns,
    Py_ssize_t n_rows, vec* radii,
) noexcept nogil:
    """Add Σⱼ (xⱼ/stdⱼ)², over the first `n_features` columns of `block`, to `radii` (n_rows,)."""
    cdef Py_ssize_t vector, j
    cdef const vec* x
    cdef vec[4] sums  # independent accumulators, to hide the latency of the additions
    cdef vec scaled
    cdef int i
    for vector in range(ceil_div(n_rows, LANES)):
        x = locate_vector(block, n_columns, vector * LANES)
        sums[0] = sums[1] = sums[2] = sums[3] = splat(0)
        for j in range(0, n_features - 3, 4):
            for i in range(4):
                scaled = x[(j + i) * TILE_VECTORS] * splat(inverse_stds[j + i])
                sums[i] += scaled * scaled
        for j in range(n_features - n_features % 4, n_features):
            scaled = x[j * TILE_VECTORS] * splat(inverse_stds[j])
            sums[0] += scaled * scaled
        radii[vector] += (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef void add_row_radii(
    const real* inverse_stds, Py_ssize_t n_features, const real* x, Py_ssize_t n_rows, vec* radii
) noexcept nogil:
    """As add_block_radii, for a row-major (n_rows, n_features) `x`."""
    cdef Py_ssize_t n_vectorized = n_features - n_features % PANEL_WIDTH
    cdef Py_ssize_t i, j
    cdef panel_vec sums, scaled
    cdef real remainder_sum
    for i in range(n_rows):
        sums = splat_panel(0)
        remainder_sum = 0
        for j in range(n_vectorized // PANEL_WIDTH):
            scaled = load_panel(x + j * PANEL_WIDTH) * load_panel(inverse_stds + j * PANEL_WIDTH)
            sums += scaled * scaled
        for j in range(n_vectorized, n_features):
            remainder_sum += (x[j] * inverse_stds[j]) * (x[j] * inverse_stds[j])
        (<real*>radii)[i] += sum_panel_lanes(sums) + remainder_sum
        x += n_features


cdef inline bint is_rowwise(const RowSelection* rows) noexcept nogil:
    """Return whether `rows` take the kernels that put outputs, not rows, in the lanes."""
    # The size of the whole batch decides, so that a row's rounding is the same in any block.
    return not USES_BLAS and rows.matrix.n_rows <= ROWWISE_MAX_ROWS


cdef inline bint can_share_center(double cancellation) noexcept nogil:
    """Return whether a class with mean m can use the shared center c in place of m.

    M(x − m) = M(x − c) − M(m − c) has an error of ε·cancellation, with cancellation = |M||m − c|.
    """
    return cancellation <= (64 if IS_FLOAT32 else 1024)


cdef double select_median(double* values, Py_ssize_t count) noexcept nogil:
    """Return the upper median of `values`, by quickselect, which reorders them."""
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t high = count - 1
    cdef Py_ssize_t middle = count // 2
    cdef Py_ssize_t i, j
    cdef double pivot
    while low < high:
        i = low
        j = high
        pivot = values[middle]
        while i <= j:
            while values[i] < pivot:
                i += 1
            while pivot < values[j]:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i += 1
                j -= 1
        if j < middle:
            low = i
        if middle < i:
            high = j
    return values[middle]


cdef void compute_shared_center(
    const double* means, Py_ssize_t n_classes, Py_ssize_t n_features, double* work, double* out
) noexcept nogil:
    """Write the column medians of the (K, p) `means` to `out` (p,). `work` is (K,)."""
    cdef Py_ssize_t j, k
    for j in range(n_features):
        for k in range(n_classes):
            work[k] = means[k * n_features + j]
        out[j] = select_median(work, n_classes)


cdef AlignedMemory copy_as_reals(str name, values, Py_ssize_t count):
    """Return the float64 `values`, flattened and cast to real. They must number `count`."""
    cdef const double[::1] source = np.ravel(values)
    cdef AlignedMemory memory = allocate_aligned(count, sizeof(real))
    cdef Py_ssize_t i
    if source.shape[0] != count:
        check_shape(name, source, (count,))
    for i in range(count):
        (<real*>memory.data)[i] = <real>source[i]
    return memory
