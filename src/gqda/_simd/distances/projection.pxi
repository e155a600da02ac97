# The product of a rectangular matrix and centered rows: y = W(x − center) + b.
#
# W is split into depth blocks of columns, so that the operands stay in L2 cache for any number of
# features. Each depth block is packed in panels. For BLAS it is row-major, followed by the biases.

from gqda._kernels cimport add_products

cdef enum:
    MAX_DEPTH_BLOCK = 256  # columns; KC in BLIS
    MAX_PROJECTION_OUTPUTS = 384  # enough to amortize loading the rows


cdef struct Projection:
    real* weights  # get_weight_count reals, which the owner initializes to 0
    Py_ssize_t n_outputs  # padded to a multiple of PANEL_WIDTH
    Py_ssize_t n_features
    Py_ssize_t depth  # of every depth block but the last
    const real* inverse_stds  # for the radii; may be NULL


cdef inline Projection plan_projection(Py_ssize_t n_outputs, Py_ssize_t n_features) noexcept nogil:
    """Return a Projection with depth blocks of nearly equal size, and no memory."""
    cdef Py_ssize_t n_blocks = ceil_div(n_features, MAX_DEPTH_BLOCK)
    cdef Py_ssize_t depth = round_up(ceil_div(n_features, n_blocks), LANES)
    return Projection(NULL, round_up(n_outputs, PANEL_WIDTH), n_features, depth, NULL)


cdef inline Py_ssize_t count_depth_blocks(const Projection* projection) noexcept nogil:
    return ceil_div(projection.n_features, projection.depth)


cdef inline Py_ssize_t get_weight_count(const Projection* projection) noexcept nogil:
    return projection.n_outputs * (projection.n_features + count_depth_blocks(projection))


cdef inline real* get_block_weights(const Projection* projection, Py_ssize_t block) noexcept nogil:
    return projection.weights + block * (projection.depth + 1) * projection.n_outputs


cdef inline Py_ssize_t get_block_depth(
    const Projection* projection, Py_ssize_t block
) noexcept nogil:
    return min(projection.depth, projection.n_features - block * projection.depth)


cdef void pack_projection_output(
    const Projection* projection, Py_ssize_t output, double factor, const double* direction,
    const double* shift, double shift_factor,
) noexcept nogil:
    """Pack weights so that y[output] = factor · direction·(x − center − shift_factor · shift)."""
    cdef Py_ssize_t step = 1 if USES_BLAS else PANEL_WIDTH
    cdef Py_ssize_t block, j, depth
    cdef real* weights
    cdef real* bias
    cdef double projected_shift
    for block in range(count_depth_blocks(projection)):
        depth = get_block_depth(projection, block)
        projected_shift = 0
        if USES_BLAS:
            weights = get_block_weights(projection, block) + output * depth
            bias = get_block_weights(projection, block) + projection.n_outputs * depth + output
        else:
            bias = get_block_weights(projection, block)
            bias += output // PANEL_WIDTH * PANEL_WIDTH * (depth + 1) + output % PANEL_WIDTH
            weights = bias + PANEL_WIDTH
        for j in range(depth):
            weights[j * step] = <real>(factor * direction[j])
            projected_shift += direction[j] * shift[j]
        bias[0] = <real>(-factor * shift_factor * projected_shift)
        direction += depth
        shift += depth


cdef inline Py_ssize_t get_projection_work_size(
    const Projection* projection, Py_ssize_t n_rows
) noexcept nogil:
    """Return the number of scratch vectors that project_rows needs for `n_rows` rows."""
    return get_column_size(n_rows) * (projection.depth + (projection.n_outputs if USES_BLAS else 0))


cdef void project_rows(
    const Projection* projection, const RowSelection* rows, const double* center, vec* work,
    vec* out, vec* radii,
) noexcept nogil:
    """Write y to the block `out`. Add the rows' squared radii to `radii`, unless it is NULL."""
    if USES_BLAS:
        project_rows_blas(projection, rows, center, <real*>work, out, radii)
    elif is_rowwise(rows):
        project_rows_rowwise(projection, rows, center, <real*>work, out, radii)
    else:
        project_rows_tiled(projection, rows, center, work, out, radii)


cdef void project_rows_tiled(
    const Projection* projection, const RowSelection* rows, const double* center, vec* x, vec* out,
    vec* radii,
) noexcept nogil:
    cdef Py_ssize_t n_blocks = count_depth_blocks(projection)
    cdef Py_ssize_t n_panels = projection.n_outputs // PANEL_WIDTH
    cdef Py_ssize_t block, panel, depth, start
    cdef MatrixView storage
    cdef RowSelection columns
    cdef MacroKernelArgs args = make_macro_kernel_args(x, projection.depth, projection.n_outputs)
    set_block_rows(&args, rows, projection.n_features, n_blocks * n_panels)
    memset(out, 0, ceil_div(rows.count, TILE_ROWS) * args.totals_step * sizeof(vec))
    for block in range(n_blocks):
        start = block * projection.depth
        columns = slice_columns(rows, start, &storage)
        depth = get_block_depth(projection, block)
        load_block(&columns, depth, center + start, x, projection.depth)
        if radii:
            add_block_radii(
                projection.inverse_stds + start, depth, x, projection.depth, rows.count, radii
            )
        for panel in range(n_panels):
            args.totals = out + panel * PANEL_WIDTH * TILE_VECTORS
            multiply_panel_by_block(
                &args, get_block_weights(projection, block) + panel * PANEL_WIDTH * (depth + 1),
                depth, 0, ACCUMULATE, False,
            )


cdef inline Py_ssize_t load_depth_block(
    const Projection* projection, const RowSelection* rows, Py_ssize_t block, const double* center,
    real* x, vec* radii,
) noexcept nogil:
    """Load depth block `block` of rows − center to the row-major `x`, and return its depth.

    Adds its terms to `radii`, unless that is NULL.
    """
    cdef Py_ssize_t start = block * projection.depth
    cdef Py_ssize_t depth = get_block_depth(projection, block)
    cdef MatrixView storage
    cdef RowSelection columns = slice_columns(rows, start, &storage)
    load_rows(&columns, depth, center + start, x)
    if radii:
        add_row_radii(projection.inverse_stds + start, depth, x, rows.count, radii)
    return depth


cdef void project_rows_rowwise(
    const Projection* projection, const RowSelection* rows, const double* center, real* x, vec* out,
    vec* radii,
) noexcept nogil:
    cdef real[ROWWISE_MAX_ROWS][MAX_PROJECTION_OUTPUTS] y
    cdef Py_ssize_t block, panel, depth, i, output
    cdef const real* weights = projection.weights
    cdef real* sums
    for i in range(rows.count):
        memset(y[i], 0, projection.n_outputs * sizeof(real))
    for block in range(count_depth_blocks(projection)):
        depth = load_depth_block(projection, rows, block, center, x, radii)
        for panel in range(projection.n_outputs // PANEL_WIDTH):
            for i in range(rows.count):
                sums = y[i] + panel * PANEL_WIDTH
                store_panel(
                    sums, load_panel(sums) + multiply_panel_by_row(weights, x + i * depth, depth)
                )
            weights += PANEL_WIDTH * (depth + 1)
    for i in range(rows.count):
        for output in range(projection.n_outputs):
            set_tile_value(out + output * TILE_VECTORS, <int>i, y[i][output])


cdef void project_rows_blas(
    const Projection* projection, const RowSelection* rows, const double* center, real* x, vec* out,
    vec* radii,
) noexcept nogil:
    cdef Py_ssize_t n_outputs = projection.n_outputs
    cdef Py_ssize_t block, depth, i, output
    cdef real* y = x + rows.count * projection.depth
    cdef const real* weights
    memset(y, 0, rows.count * n_outputs * sizeof(real))
    for block in range(count_depth_blocks(projection)):
        depth = load_depth_block(projection, rows, block, center, x, radii)
        weights = get_block_weights(projection, block)
        add_products(x, weights, IS_FLOAT32, rows.count, n_outputs, depth, y)
        for i in range(rows.count):
            for output in range(n_outputs):
                y[i * n_outputs + output] += weights[n_outputs * depth + output]
    for i in range(rows.count):
        for output in range(n_outputs):
            locate_element(out, n_outputs, i, output)[0] = y[i * n_outputs + output]
