# The microkernels: y = Wx + b for a panel of PANEL_WIDTH outputs, and a tile of rows or one row.
#
# A packed panel is real[1 + n_inputs][PANEL_WIDTH]: the biases, then the weights of each input.
# A panel of a triangular matrix ends in a diagonal block, in which input d feeds outputs ≥ d.

cdef enum Epilogue:
    # What a microkernel adds to the totals. The first two are for triangular matrices.
    SUM_OF_SQUARES  # Σ y²
    QUADRATIC_FORM  # Σ xy
    ACCUMULATE  # each y, to its own column


cdef enum:
    # Blocked summation adds the products in blocks of this many, and then adds the blocks. It
    # costs 3%, and keeps the rounding error bound from growing with the depth.
    SUM_BLOCK = 64
    PREFETCH_BYTES = 8192  # the lookahead in the weights: a large model streams from main memory


cdef struct RegisterTile:
    vec y[PANEL_WIDTH][TILE_VECTORS]
    vec sums[TILE_VECTORS]


cdef inline void accumulate_input(
    RegisterTile* tile, const real* weights, const vec* x, int first_output, int n_vectors
) noexcept nogil:
    """Add one input, `x`, times its `weights` to the outputs from `first_output` on."""
    cdef int output, v
    for output in range(first_output, PANEL_WIDTH):
        for v in range(n_vectors):
            tile.y[output][v] += splat(weights[output]) * x[v]


cdef inline void finish_output(
    RegisterTile* tile, int output, const real* weights, const vec* x, int padding, int n_vectors,
    bint is_form,
) noexcept nogil:
    """Accumulate the last input of `output`, in the diagonal block, and add its term to `sums`."""
    cdef int j = output - padding
    cdef int v
    if padding <= output < PANEL_WIDTH:
        accumulate_input(tile, weights + j * PANEL_WIDTH, x + j * TILE_VECTORS, output, n_vectors)
        for v in range(n_vectors):
            tile.sums[v] += tile.y[output][v] * (
                x[j * TILE_VECTORS + v] if is_form else tile.y[output][v]
            )


cdef inline void run_microkernel(
    const real* panel, const vec* x, Py_ssize_t depth, int padding, vec* totals, int n_vectors,
    Epilogue epilogue, bint blocked_sum,
) noexcept nogil:
    """Multiply `panel` by the first `n_vectors` vectors of the tile `x`, and apply `epilogue`.

    `depth` inputs precede the diagonal block, if any, whose first `padding` outputs are unused.
    A triangular panel of depth 0 is its matrix's first, so it overwrites `totals`.
    The last three arguments must be constants, so that the accumulators stay in registers.
    """
    cdef RegisterTile tile
    cdef bint is_form = epilogue == QUADRATIC_FORM
    cdef Py_ssize_t remaining = depth
    cdef Py_ssize_t block_depth = (depth - 1) % SUM_BLOCK + 1 if blocked_sum else depth
    cdef vec[PANEL_WIDTH][TILE_VECTORS] block_sums
    cdef const real* weights = panel + PANEL_WIDTH
    cdef Py_ssize_t _
    cdef int output, v
    for output in range(PANEL_WIDTH):
        for v in range(n_vectors):
            tile.y[output][v] = splat(panel[output])
    if blocked_sum:
        memset(block_sums, 0, sizeof(block_sums))
    while True:
        for _ in range(block_depth):
            accumulate_input(&tile, weights, x, 0, n_vectors)
            prefetch(<size_t>weights + PREFETCH_BYTES)
            weights += PANEL_WIDTH
            x += TILE_VECTORS
        remaining -= block_depth
        block_depth = SUM_BLOCK
        if not (blocked_sum and remaining):
            break
        for output in range(PANEL_WIDTH):
            for v in range(n_vectors):
                block_sums[output][v] += tile.y[output][v]
                tile.y[output][v] = splat(0)
    if blocked_sum:
        for output in range(PANEL_WIDTH):
            for v in range(n_vectors):
                tile.y[output][v] += block_sums[output][v]
    if epilogue == ACCUMULATE:
        for output in range(PANEL_WIDTH):
            for v in range(n_vectors):
                totals[output * TILE_VECTORS + v] += tile.y[output][v]
        return
    for v in range(n_vectors):
        tile.sums[v] = splat(0)
    # Unrolled by hand: compilers do not unroll so long a loop, and then y spills to memory.
    finish_output(&tile, 0, weights, x, padding, n_vectors, is_form)
    finish_output(&tile, 1, weights, x, padding, n_vectors, is_form)
    finish_output(&tile, 2, weights, x, padding, n_vectors, is_form)
    finish_output(&tile, 3, weights, x, padding, n_vectors, is_form)
    finish_output(&tile, 4, weights, x, padding, n_vectors, is_form)
    finish_output(&tile, 5, weights, x, padding, n_vectors, is_form)
    finish_output(&tile, 6, weights, x, padding, n_vectors, is_form)
    finish_output(&tile, 7, weights, x, padding, n_vectors, is_form)
    for v in range(n_vectors):
        totals[v] = totals[v] + tile.sums[v] if depth else tile.sums[v]


cdef struct MacroKernelArgs:
    # The operands of a macro-kernel, which multiplies a range of panels by a block of rows
    const real* matrix  # a packed triangular matrix; this and the next three are for those only
    int padding
    Py_ssize_t first_panel
    Py_ssize_t stop_panel  # exclusive
    const vec* x  # the block of rows
    Py_ssize_t x_step  # vectors between its tiles
    vec* totals
    Py_ssize_t totals_step
    Py_ssize_t n_rows
    size_t prefetch_address  # in the rows of the next block
    Py_ssize_t prefetch_lines  # cache lines to prefetch at each microkernel call


cdef inline MacroKernelArgs make_macro_kernel_args(
    const vec* x, Py_ssize_t n_inputs, Py_ssize_t n_outputs
) noexcept nogil:
    """Return the arguments for a block `x` of `n_inputs` columns, and totals of `n_outputs`."""
    return MacroKernelArgs(
        matrix=NULL, padding=0, first_panel=0, stop_panel=0, x=x, x_step=n_inputs * TILE_VECTORS,
        totals=NULL, totals_step=n_outputs * TILE_VECTORS, n_rows=0, prefetch_address=0,
        prefetch_lines=0,
    )


cdef inline void set_block_rows(
    MacroKernelArgs* args, const RowSelection* rows, Py_ssize_t n_features, Py_ssize_t n_panels
) noexcept nogil:
    """Set args.n_rows. For nearly contiguous `rows`, prefetch the next block during `n_panels`."""
    cdef Py_ssize_t stride = rows.matrix.row_stride
    args.n_rows = rows.count
    args.prefetch_address = <size_t>get_row_address(rows, 0) + rows.count * stride
    if 0 < rows.matrix.column_stride * n_features <= stride <= 16 * n_features:
        args.prefetch_lines = ceil_div(TILE_ROWS * stride, CACHE_LINE_BYTES * n_panels)


cdef inline void multiply_panel_by_block(
    MacroKernelArgs* args, const real* panel, Py_ssize_t depth, int padding, Epilogue epilogue,
    bint blocked_sum,
) noexcept nogil:
    """Call run_microkernel on each tile of the block args.x."""
    cdef const vec* x = args.x
    cdef vec* totals = args.totals
    cdef Py_ssize_t remaining = args.n_rows
    cdef Py_ssize_t _
    while remaining > 2 * LANES:
        for _ in range(args.prefetch_lines):
            prefetch(args.prefetch_address)
            args.prefetch_address += CACHE_LINE_BYTES
        run_microkernel(panel, x, depth, padding, totals, 3, epilogue, blocked_sum)
        x += args.x_step
        totals += args.totals_step
        remaining -= TILE_ROWS
    if remaining > LANES:
        run_microkernel(panel, x, depth, padding, totals, 2, epilogue, blocked_sum)
    elif remaining > 0:
        run_microkernel(panel, x, depth, padding, totals, 1, epilogue, blocked_sum)


cdef inline panel_vec multiply_panel_by_row(
    const real* panel, const real* x, Py_ssize_t n_inputs
) noexcept nogil:
    """Return Wx + b for the single row `x`, with one output in each lane."""
    cdef panel_vec[4] y  # independent accumulators, to hide the latency of the additions
    cdef Py_ssize_t j = 0
    cdef int i
    y[0] = load_panel(panel)
    y[1] = y[2] = y[3] = splat_panel(0)
    while j + 4 <= n_inputs:
        for i in range(4):
            y[i] += load_panel(panel + (j + i + 1) * PANEL_WIDTH) * splat_panel(x[j + i])
        j += 4
    for i in range(3):
        if j + i < n_inputs:
            y[i] += load_panel(panel + (j + i + 1) * PANEL_WIDTH) * splat_panel(x[j + i])
    return (y[0] + y[1]) + (y[2] + y[3])


cdef inline real sum_panel_lanes(panel_vec terms) noexcept nogil:
    cdef real[2] partial_sums
    cdef int lane
    partial_sums[0] = partial_sums[1] = 0
    for lane in range(<int>(sizeof(terms) // sizeof(real))):
        partial_sums[lane % 2] += (<real*>&terms)[lane]
    return partial_sums[0] + partial_sums[1]
