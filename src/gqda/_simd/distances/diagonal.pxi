# Distances under diagonal covariances: D = Σⱼ (weightⱼ·xⱼ + biasⱼ)², where x is the centered row.

cdef enum:
    DIAGONAL_DEPTH_BLOCK = 128  # columns; a tile of this depth stays in L1 cache for all classes


cdef inline void add_diagonal_tile(
    const real* weights, const real* biases, const vec* x, Py_ssize_t depth, vec* totals
) noexcept nogil:
    """Add the terms of D for the `depth` columns of the tile `x` to `totals`."""
    cdef vec[2][TILE_VECTORS] sums  # two accumulators hide the latency of the additions
    cdef vec y
    cdef Py_ssize_t last = depth - 1
    cdef Py_ssize_t pair, j
    cdef int parity, v
    for v in range(TILE_VECTORS):  # an odd depth leaves the last column unpaired
        y = splat(weights[last]) * x[last * TILE_VECTORS + v] + splat(biases[last])
        sums[0][v] = y * y if depth % 2 else splat(0)
        sums[1][v] = splat(0)
    for pair in range(depth // 2):
        for parity in range(2):
            j = 2 * pair + parity
            for v in range(TILE_VECTORS):
                y = splat(weights[j]) * x[j * TILE_VECTORS + v] + splat(biases[j])
                sums[parity][v] += y * y
    for v in range(TILE_VECTORS):
        totals[v] += sums[0][v] + sums[1][v]


cdef inline real compute_diagonal_row(
    const real* weights, const real* biases, const real* x, Py_ssize_t depth
) noexcept nogil:
    """Return the terms of D for the `depth` values of the single row `x`."""
    cdef panel_vec sums = splat_panel(0)
    cdef panel_vec y
    cdef real remainder_sum = 0
    cdef real scalar_y
    cdef Py_ssize_t panel, j
    for panel in range(depth // PANEL_WIDTH):
        j = panel * PANEL_WIDTH
        y = load_panel(weights + j) * load_panel(x + j) + load_panel(biases + j)
        sums += y * y
    for j in range(depth // PANEL_WIDTH * PANEL_WIDTH, depth):
        scalar_y = weights[j] * x[j] + biases[j]
        remainder_sum += scalar_y * scalar_y
    return sum_panel_lanes(sums) + remainder_sum


@cython.final
cdef class DiagonalDistanceKernel(DistanceKernel):
    """Computes distances for the (K, p) `variances` and `means`."""

    cdef const double[:, ::1] centers  # (K + 1, p): the means, then the shared center
    cdef const Py_ssize_t[::1] center_indices  # (K,): each class's row of `centers`
    cdef AlignedMemory weights, biases

    def __cinit__(self, variances, means):
        self.n_classes, self.n_features = means.shape
        check_range("means.size", means.size, 1)
        check_shape("variances", variances, means.shape)
        cdef const double[:, ::1] contiguous_means = np.ascontiguousarray(means)
        cdef double[::1] work = np.empty(self.n_classes)
        cdef double[::1] center = np.empty(self.n_features)
        compute_shared_center(
            &contiguous_means[0, 0], self.n_classes, self.n_features, &work[0], &center[0]
        )
        shared_center = np.asarray(center)
        weights = variances ** -0.5
        with np.errstate(over="ignore"):
            biases = weights * (shared_center - means)
        shares_center = np.array([can_share_center(bias) for bias in np.abs(biases).max(1)])
        biases[~shares_center] = 0
        self.centers = np.vstack([means, shared_center])
        self.center_indices = np.where(
            shares_center, self.n_classes, np.arange(self.n_classes, dtype=np.intp)
        )
        self.weights = copy_as_reals("weights", weights, means.size)
        self.biases = copy_as_reals("biases", biases, means.size)
        self.block_rows = TILE_ROWS
        self.row_multiplications = 2 * means.size

    cdef Py_ssize_t get_work_size(self, Py_ssize_t n_rows) noexcept nogil:
        return TILE_VECTORS * DIAGONAL_DEPTH_BLOCK

    cdef void compute_distances(
        self, const RowSelection* rows, const double* mean, vec* work, vec* out
    ) noexcept nogil:
        cdef Py_ssize_t max_depth = min(DIAGONAL_DEPTH_BLOCK, self.n_features)
        cdef Py_ssize_t tile, block
        cdef RowSelection tile_rows
        cdef vec* totals
        for tile in range(ceil_div(rows.count, TILE_ROWS)):
            tile_rows = slice_rows(rows, tile * TILE_ROWS, TILE_ROWS)
            totals = out + tile * self.n_classes * TILE_VECTORS
            memset(totals, 0, self.n_classes * TILE_VECTORS * sizeof(vec))
            if tile_rows.count <= 2 * LANES and not is_rowwise(rows):
                # The microkernel reads vectors that load_block does not write.
                memset(work, 0, max_depth * TILE_VECTORS * sizeof(vec))
            for block in range(ceil_div(self.n_features, DIAGONAL_DEPTH_BLOCK)):
                self.add_depth_block(&tile_rows, block * DIAGONAL_DEPTH_BLOCK, mean, work, totals)

    cdef void add_depth_block(
        self, const RowSelection* rows, Py_ssize_t first_column, const double* mean, vec* work,
        vec* totals,
    ) noexcept nogil:
        """Add the terms of the depth block at `first_column` to the tile `totals`."""
        cdef Py_ssize_t depth = min(DIAGONAL_DEPTH_BLOCK, self.n_features - first_column)
        cdef const real* weights = <real*>self.weights.data + first_column
        cdef const real* biases = <real*>self.biases.data + first_column
        cdef const double* center
        cdef MatrixView storage
        cdef RowSelection columns = slice_columns(rows, first_column, &storage)
        cdef Py_ssize_t k, i
        for k in range(self.n_classes):
            if k == 0 or self.center_indices[k] != self.center_indices[k - 1]:
                center = (mean if mean else &self.centers[self.center_indices[k], 0]) + first_column
                if is_rowwise(rows):
                    load_rows(&columns, depth, center, <real*>work)
                else:
                    load_block(&columns, depth, center, work, depth)
            if is_rowwise(rows):
                for i in range(rows.count):
                    (<real*>totals)[i] += compute_diagonal_row(
                        weights, biases, <real*>work + i * depth, depth
                    )
            else:
                add_diagonal_tile(weights, biases, work, depth, totals)
            weights += self.n_features
            biases += self.n_features
            totals += TILE_VECTORS
