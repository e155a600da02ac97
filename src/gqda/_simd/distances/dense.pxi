# Distances under dense covariances: ‖Mx‖² for a lower triangular M, fused in registers.
#
# M is packed in panels, each with the inputs up to its diagonal. If PANEL_WIDTH does not divide the
# size of M, the first panel, which has the fewest inputs, starts with `padding` unused outputs.

from libc.string cimport memcpy

from gqda._kernels cimport compute_mahalanobis_block


cdef inline Py_ssize_t get_panel_offset(Py_ssize_t panel, int padding) noexcept nogil:
    """Return the number of reals that precede `panel` in a packed triangular matrix."""
    return PANEL_WIDTH * (panel * (1 - padding) + PANEL_WIDTH * (panel * (panel + 1) // 2))


cdef inline void multiply_later_panel(
    MacroKernelArgs* args, Py_ssize_t panel, Epilogue epilogue, bint blocked_sum
) noexcept nogil:
    """Multiply the block by `panel` of args.matrix, for panel ≥ 1."""
    multiply_panel_by_block(
        args, args.matrix + get_panel_offset(panel, args.padding),
        panel * PANEL_WIDTH - args.padding, 0, epilogue, blocked_sum,
    )


cdef inline void multiply_panels(MacroKernelArgs* args, Epilogue epilogue) noexcept nogil:
    """Multiply the block by each panel in the range that `args` gives, with plain summation."""
    cdef Py_ssize_t panel
    if args.first_panel == 0:
        multiply_panel_by_block(args, args.matrix, 0, args.padding, epilogue, False)
    for panel in range(max(args.first_panel, 1), args.stop_panel):
        multiply_later_panel(args, panel, epilogue, False)


cdef void run_macro_kernel(MacroKernelArgs* args, bint is_form) noexcept nogil:
    """Add to args.totals the terms of ‖Mx‖², or of xᵀMx if `is_form`, for a range of panels."""
    cdef Py_ssize_t stop_panel = args.stop_panel
    # Only float32 uses blocked summation, and only in panels at least two blocks deep.
    cdef Py_ssize_t first_blocked = 2 * SUM_BLOCK // PANEL_WIDTH if IS_FLOAT32 else stop_panel
    cdef Py_ssize_t panel
    args.stop_panel = min(stop_panel, first_blocked)
    if is_form:
        multiply_panels(args, QUADRATIC_FORM)
    else:
        multiply_panels(args, SUM_OF_SQUARES)
    args.stop_panel = stop_panel
    for panel in range(max(args.first_panel, first_blocked), stop_panel):
        if is_form:
            multiply_later_panel(args, panel, QUADRATIC_FORM, True)
        else:
            multiply_later_panel(args, panel, SUM_OF_SQUARES, True)


cdef struct PackedMatrices:
    # The data of a DenseDistanceKernel. It holds no Python object, so it can be built without the
    # GIL: call plan_packing, then init_packing on get_packed_bytes bytes, then each pack_class.
    Py_ssize_t n_classes, n_groups, n_matrices, n_outputs, n_features, group_size
    Py_ssize_t n_panels, block_rows
    Py_ssize_t matrix_size  # reals in one packed matrix
    int padding
    bint is_form
    const Py_ssize_t* group_starts
    real* matrices
    double* means
    double* shared_center
    const double** centers  # for each class, its mean or shared_center: subtracted from the rows
    const real* inverse_stds  # for the radii about shared_center; may be NULL


cdef PackedMatrices plan_packing(
    Py_ssize_t n_classes, Py_ssize_t n_features, Py_ssize_t n_groups, Py_ssize_t group_size,
    const Py_ssize_t* group_starts, bint is_form,
) noexcept nogil:
    """Return a PackedMatrices with its sizes set and no memory."""
    cdef PackedMatrices packed
    memset(&packed, 0, sizeof(packed))
    packed.n_classes = n_classes
    packed.n_features = n_features
    packed.n_groups = n_groups
    packed.group_size = group_size
    packed.group_starts = group_starts
    packed.is_form = is_form
    packed.n_matrices = n_classes * n_groups
    packed.n_outputs = packed.n_matrices + is_form
    packed.n_panels = ceil_div(group_size, PANEL_WIDTH)
    packed.padding = <int>(packed.n_panels * PANEL_WIDTH - group_size)
    packed.matrix_size = (
        group_size * group_size if USES_BLAS else get_panel_offset(packed.n_panels, packed.padding)
    )
    packed.block_rows = choose_dense_block_rows(&packed)
    return packed


cdef Py_ssize_t choose_dense_block_rows(const PackedMatrices* packed) noexcept nogil:
    """Size a block so that its rows and outputs stay in L1 cache if two tiles fit, else in L2."""
    cdef Py_ssize_t tile_bytes = (packed.n_features + packed.n_matrices) * TILE_ROWS * sizeof(real)
    if USES_BLAS:
        return TILE_ROWS * max(1, min(170, (4 << 20) // tile_bytes))
    if tile_bytes <= 14 << 10:
        return TILE_ROWS * min(8, (28 << 10) // tile_bytes)
    return TILE_ROWS * (4 if tile_bytes <= 1 << 18 else 2 if tile_bytes <= 1 << 21 else 1)


cdef inline Py_ssize_t get_matrix_bytes(const PackedMatrices* packed) noexcept nogil:
    """Return the size of all packed matrices, padded to align the float64 values that follow."""
    return round_up(packed.n_matrices * packed.matrix_size * sizeof(real), sizeof(double))


cdef inline Py_ssize_t get_packed_bytes(const PackedMatrices* packed) noexcept nogil:
    return get_matrix_bytes(packed) + sizeof(double) * (
        (packed.n_classes + 1) * packed.n_features + packed.n_classes
    )


cdef void init_packing(PackedMatrices* packed, void* memory, const double* means) noexcept nogil:
    """Point `packed` into the aligned `memory`, copy the (K, p) `means`, and set the center."""
    packed.matrices = <real*>memory
    packed.means = <double*>(<char*>memory + get_matrix_bytes(packed))
    packed.shared_center = packed.means + packed.n_classes * packed.n_features
    packed.centers = <const double**>(packed.shared_center + packed.n_features)
    memcpy(packed.means, means, packed.n_classes * packed.n_features * sizeof(double))
    compute_shared_center(  # `centers` is not yet set, and serves as scratch
        means, packed.n_classes, packed.n_features, <double*>packed.centers, packed.shared_center
    )


cdef void pack_class(
    const PackedMatrices* packed, Py_ssize_t k, const double* matrices, const double* linear
) noexcept nogil:
    """Choose the center of class k, and pack its (G, q, q) `matrices`. `linear` may be NULL."""
    cdef Py_ssize_t n_entries = packed.group_size * packed.group_size
    cdef Py_ssize_t group
    packed.centers[k] = packed.shared_center
    for group in range(packed.n_groups):
        if USES_BLAS or (
            not packed.inverse_stds
            and needs_own_center(packed, matrices + group * n_entries, k, group)
        ):
            packed.centers[k] = packed.means + k * packed.n_features
    for group in range(packed.n_groups):
        pack_matrix(packed, matrices + group * n_entries, k, group, linear)


cdef inline real* get_packed_matrix(
    const PackedMatrices* packed, Py_ssize_t k, Py_ssize_t group
) noexcept nogil:
    return packed.matrices + (k * packed.n_groups + group) * packed.matrix_size


cdef bint needs_own_center(
    const PackedMatrices* packed, const double* matrix, Py_ssize_t k, Py_ssize_t group
) noexcept nogil:
    """Return whether any row of class k's `matrix` loses too many digits at the shared center."""
    cdef const double* mean = packed.means + k * packed.n_features + packed.group_starts[group]
    cdef const double* center = packed.shared_center + packed.group_starts[group]
    cdef Py_ssize_t i, j
    cdef double cancellation
    for i in range(packed.group_size):
        cancellation = 0
        for j in range(i + 1):
            cancellation += fabs(matrix[i * packed.group_size + j] * (mean[j] - center[j]))
        if not can_share_center(cancellation):
            return True
    return False


cdef void pack_matrix(
    const PackedMatrices* packed, const double* matrix, Py_ssize_t k, Py_ssize_t group,
    const double* linear,
) noexcept nogil:
    """Pack the (q, q) `matrix` M in panels, with the biases linear − M(mean − center).

    The BLAS build keeps M row-major, without biases.
    """
    cdef const double* mean = packed.means + k * packed.n_features + packed.group_starts[group]
    cdef const double* center = packed.centers[k] + packed.group_starts[group]
    cdef real* out = get_packed_matrix(packed, k, group)
    cdef real* column
    cdef Py_ssize_t size = packed.group_size
    cdef Py_ssize_t i, j
    cdef double bias
    memset(out, 0, packed.matrix_size * sizeof(real))
    for i in range(size):
        if USES_BLAS:
            for j in range(i + 1):
                out[i * size + j] = <real>matrix[i * size + j]
            continue
        column = out + get_panel_offset((i + packed.padding) // PANEL_WIDTH, packed.padding)
        column += (i + packed.padding) % PANEL_WIDTH
        bias = linear[i] if linear else 0
        for j in range(i + 1):
            column[(j + 1) * PANEL_WIDTH] = <real>matrix[i * size + j]
            bias -= matrix[i * size + j] * (mean[j] - center[j])
        column[0] = <real>bias


cdef Py_ssize_t get_dense_work_size(const PackedMatrices* packed, Py_ssize_t n_rows) noexcept nogil:
    """Return the number of scratch vectors that compute_dense needs for `n_rows` rows."""
    if not USES_BLAS:
        n_rows = min(n_rows, packed.block_rows)
    return get_column_size(n_rows) * (packed.n_features + 1) + PANEL_WIDTH


cdef inline Py_ssize_t count_inputs(
    const PackedMatrices* packed, Py_ssize_t n_panels
) noexcept nogil:
    """Return the number of leading features that the first `n_panels` panels read."""
    return packed.n_features - packed.group_size + n_panels * PANEL_WIDTH - packed.padding


cdef void compute_dense(
    const PackedMatrices* packed, const RowSelection* rows, const double** centers, vec* work,
    vec* out,
) noexcept nogil:
    """Write one column for each matrix to the block `out`, centering class k on centers[k]."""
    if USES_BLAS:
        compute_dense_blas(packed, rows, centers, <real*>work, out)
    elif is_rowwise(rows):
        compute_dense_rowwise(packed, rows, centers, <real*>work, out)
    else:
        compute_dense_tiled(packed, rows, centers, 0, packed.n_panels, work, out, NULL)


cdef void compute_dense_tiled(
    const PackedMatrices* packed, const RowSelection* rows, const double** centers,
    Py_ssize_t first_panel, Py_ssize_t stop_panel, vec* work, vec* out, vec* radii,
) noexcept nogil:
    """Accumulate a range of panels of every matrix in `out`. Add to `radii`, unless it is NULL."""
    cdef Py_ssize_t n_features = packed.n_features
    cdef Py_ssize_t n_outputs = packed.n_outputs
    cdef Py_ssize_t block, k, group, n_loaded
    cdef RowSelection block_rows
    cdef MacroKernelArgs args = make_macro_kernel_args(NULL, n_features, n_outputs)
    args.padding = packed.padding
    args.first_panel = first_panel
    args.stop_panel = stop_panel
    for block in range(ceil_div(rows.count, packed.block_rows)):
        block_rows = slice_rows(rows, block * packed.block_rows, packed.block_rows)
        set_block_rows(
            &args, &block_rows, n_features, packed.n_matrices * (stop_panel - first_panel)
        )
        args.totals = locate_vector(out, n_outputs, block * packed.block_rows)
        for k in range(packed.n_classes):
            if k == 0 or centers[k] != centers[k - 1]:
                n_loaded = n_features if radii else count_inputs(packed, stop_panel)
                load_block(&block_rows, n_loaded, centers[k], work, n_features)
            for group in range(packed.n_groups):
                args.matrix = get_packed_matrix(packed, k, group)
                args.x = work + packed.group_starts[group] * TILE_VECTORS
                run_macro_kernel(&args, packed.is_form)
                args.totals += TILE_VECTORS
        if radii:
            add_block_radii(
                packed.inverse_stds, n_features, work, n_features, block_rows.count, radii
            )
            radii += packed.block_rows // LANES


cdef void extend_partial_sums(
    const PackedMatrices* packed, const RowSelection* rows, Py_ssize_t k, Py_ssize_t first_panel,
    Py_ssize_t stop_panel, vec* work, vec* sums,
) noexcept nogil:
    """Add a range of panels of class k's single matrix to `sums`, of shape (rows.count,)."""
    cdef Py_ssize_t n_features = packed.n_features
    cdef Py_ssize_t block
    cdef RowSelection block_rows
    cdef MacroKernelArgs args = make_macro_kernel_args(work, n_features, 1)
    args.matrix = get_packed_matrix(packed, k, 0)
    args.padding = packed.padding
    args.first_panel = first_panel
    args.stop_panel = stop_panel
    for block in range(ceil_div(rows.count, packed.block_rows)):
        block_rows = slice_rows(rows, block * packed.block_rows, packed.block_rows)
        load_block(
            &block_rows, count_inputs(packed, stop_panel), packed.centers[k], work, n_features
        )
        args.n_rows = block_rows.count
        args.totals = sums + block * packed.block_rows // LANES
        run_macro_kernel(&args, False)


cdef void compute_dense_rowwise(
    const PackedMatrices* packed, const RowSelection* rows, const double** centers, real* work,
    vec* out,
) noexcept nogil:
    """Implement compute_dense for a few rows. The centered rows remain at work + PANEL_WIDTH."""
    cdef Py_ssize_t n_features = packed.n_features
    cdef Py_ssize_t k, group, panel, n_inputs
    # A quadratic form reads up to PANEL_WIDTH values before a row, and multiplies them by 0.
    cdef real* centered = work + PANEL_WIDTH
    cdef const real* weights
    cdef const real* x
    cdef panel_vec[ROWWISE_MAX_ROWS] terms
    cdef panel_vec y
    cdef int i
    memset(work, 0, PANEL_WIDTH * sizeof(real))
    for k in range(packed.n_classes):
        if k == 0 or centers[k] != centers[k - 1]:
            load_rows(rows, n_features, centers[k], centered)
        for group in range(packed.n_groups):
            for i in range(ROWWISE_MAX_ROWS):
                terms[i] = splat_panel(0)
            for panel in range(packed.n_panels):
                weights = (
                    get_packed_matrix(packed, k, group) + get_panel_offset(panel, packed.padding)
                )
                n_inputs = (panel + 1) * PANEL_WIDTH - packed.padding
                for i in range(ROWWISE_MAX_ROWS):
                    if i < rows.count:
                        x = centered + i * n_features + packed.group_starts[group]
                        y = multiply_panel_by_row(weights, x, n_inputs)
                        terms[i] += y * (
                            load_panel(x + n_inputs - PANEL_WIDTH) if packed.is_form else y
                        )
            for i in range(ROWWISE_MAX_ROWS):
                if i < rows.count:
                    set_tile_value(
                        out + (k * packed.n_groups + group) * TILE_VECTORS, i,
                        sum_panel_lanes(terms[i]),
                    )


cdef void compute_dense_blas(
    const PackedMatrices* packed, const RowSelection* rows, const double** centers, real* work,
    vec* out,
) noexcept nogil:
    """Implement compute_dense with one BLAS call for each matrix. `rows` must be consecutive."""
    cdef Py_ssize_t k, group, i
    cdef MatrixView columns = rows.matrix[0]
    columns.n_rows = rows.count
    columns.n_columns = packed.group_size
    for k in range(packed.n_classes):
        for group in range(packed.n_groups):
            columns.data = (
                get_row_address(rows, 0) + packed.group_starts[group] * columns.column_stride
            )
            compute_mahalanobis_block(
                &columns, centers[k] + packed.group_starts[group],
                get_packed_matrix(packed, k, group), IS_FLOAT32, work + rows.count, work,
            )
            for i in range(rows.count):
                locate_element(out, packed.n_matrices, i, k * packed.n_groups + group)[0] = work[i]


@cython.final
cdef class DenseDistanceKernel(DistanceKernel):
    """Computes ‖M(x − mean)‖² for one lower triangular M per class and group of features.

    `matrices` is (K, G, q, q) and `means` is (K, p). Group g is the q features from
    group_starts[g]. The output has K·G columns.

    Given `center` and `stds`, both (p,), every class uses that center and radii are computed.
    Given a (K, p) `linear` too, column k + 1 is the quadratic form uᵀ(Mu + linear[k]) with
    u = x − center. Column 0 is then 0, or NaN if another column is not finite. These options need
    a single group of all features, and a vector build.
    """

    cdef PackedMatrices packed
    cdef const Py_ssize_t[::1] group_starts
    cdef AlignedMemory memory, inverse_stds

    def __cinit__(
        self, const double[:, :, :, ::1] matrices not None, const double[:, ::1] means not None,
        group_starts, const double[::1] center=None, stds=None, const double[:, ::1] linear=None,
    ):
        cdef Py_ssize_t n_classes = matrices.shape[0]
        cdef Py_ssize_t n_groups = matrices.shape[1]
        cdef Py_ssize_t group_size = matrices.shape[2]
        cdef Py_ssize_t n_features = means.shape[1]
        cdef bint has_center = center is not None
        cdef bint is_form = linear is not None
        cdef Py_ssize_t k
        check_range("matrices.size", n_classes * n_groups * group_size, 1)
        check_shape("matrices", matrices, (n_classes, n_groups, group_size, group_size))
        check_shape("means", means, (n_classes, n_features))
        check_equal("len(group_starts)", len(group_starts), n_groups)
        check_range("min(group_starts)", min(group_starts), 0)
        check_range("max(group_starts)", max(group_starts), 0, n_features - group_size)
        if has_center:
            if USES_BLAS:
                raise ValueError("center must be None in the blas build")
            check_shape("center", center, (n_features,))
            check_shape("matrices", matrices, (n_classes, 1, n_features, n_features))
        if is_form:
            if not has_center:
                raise ValueError("linear requires center, got center=None")
            check_shape("linear", linear, (n_classes, n_features))

        self.group_starts = np.array(group_starts, dtype=np.intp)
        self.packed = plan_packing(
            n_classes, n_features, n_groups, group_size, &self.group_starts[0], is_form
        )
        self.n_classes = n_classes + is_form
        self.n_features = n_features
        self.block_rows = self.packed.block_rows
        self.row_multiplications = self.packed.n_matrices * 0.5 * group_size * group_size
        self.memory = allocate_aligned(get_packed_bytes(&self.packed), 1)
        init_packing(&self.packed, self.memory.data, &means[0, 0])
        if has_center:
            self.inverse_stds = copy_as_reals("stds", 1 / stds, n_features)
            self.packed.inverse_stds = <real*>self.inverse_stds.data
            memcpy(self.packed.shared_center, &center[0], n_features * sizeof(double))
        with nogil:
            for k in range(n_classes):
                pack_class(
                    &self.packed, k, &matrices[k, 0, 0, 0], &linear[k, 0] if is_form else NULL
                )

    cdef Py_ssize_t get_output_count(self) noexcept nogil:
        return self.packed.n_outputs

    cdef Py_ssize_t get_work_size(self, Py_ssize_t n_rows) noexcept nogil:
        return get_dense_work_size(&self.packed, n_rows)

    cdef void compute_distances(
        self, const RowSelection* rows, const double* mean, vec* work, vec* out
    ) noexcept nogil:
        cdef const PackedMatrices* packed = &self.packed
        compute_dense(
            packed, rows, &mean if mean else packed.centers, work,
            out + packed.is_form * TILE_VECTORS,
        )
        self.write_nan_guard(rows.count, out)

    cdef void compute_distances_and_radii(
        self, const RowSelection* rows, vec* work, vec* out, vec* radii
    ) noexcept nogil:
        cdef const PackedMatrices* packed = &self.packed
        if not packed.inverse_stds:
            self.compute_distances(rows, NULL, work, out)
        elif is_rowwise(rows):
            self.compute_distances(rows, NULL, work, out)
            add_row_radii(
                packed.inverse_stds, packed.n_features, <real*>work + PANEL_WIDTH, rows.count, radii
            )
        else:
            compute_dense_tiled(
                packed, rows, packed.centers, 0, packed.n_panels, work,
                out + packed.is_form * TILE_VECTORS, radii,
            )
            self.write_nan_guard(rows.count, out)

    cdef inline void write_nan_guard(self, Py_ssize_t n_rows, vec* out) noexcept nogil:
        """For quadratic forms, set column 0 of `out` to 0, or to NaN if a form is not finite."""
        cdef Py_ssize_t vector, k
        cdef vec* forms
        cdef vec nan_guard
        if not self.packed.is_form:
            return
        for vector in range(ceil_div(n_rows, LANES)):
            forms = locate_vector(out, self.n_classes, vector * LANES)
            nan_guard = splat(0)
            for k in range(1, self.n_classes):
                nan_guard += forms[k * TILE_VECTORS] - forms[k * TILE_VECTORS]
            forms[0] = nan_guard
