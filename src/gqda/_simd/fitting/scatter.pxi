# Class means and scatter matrices in one pass, with one feature in each lane.
#
# Rows are buffered by class. A full buffer is centered and added as one Gram matrix: by a
# microkernel up to GRAM_MAX_FEATURES, and by syrk beyond.

from libc.math cimport sqrt
from libc.string cimport memcpy, memset

from gqda._kernels cimport syrk

cdef enum:
    CACHE_LINE_DOUBLES = 8  # buffered rows are padded to this, a multiple of LANES and PANEL_WIDTH
    LARGE_BUFFER_FEATURES = 400  # with more features, syrk needs large buffers for full speed


cdef struct ScatterWorkspace:
    Py_ssize_t n_features
    Py_ssize_t n_vectors  # in a padded row
    Py_ssize_t row_step  # values between buffered rows
    vec* minima  # of each column so far
    vec* maxima
    vec* center  # scratch


cdef struct ClassAccumulator:
    # The running moments of one class, and the rows that are not yet in them
    double* total_weight  # Σw
    double* total_squared_weight  # Σw²
    double* mean
    double* scatter  # the lower triangle holds Σ w (x − mean)(x − mean)ᵀ
    double* buffered_rows  # (capacity + 1, row_step)
    double* buffered_weights  # (capacity,)
    Py_ssize_t n_buffered


cdef struct MergeFactors:
    # To merge a sample of weight b, whose mean is larger by δ, into moments of weight a:
    double mean  # b/(a + b), the factor of δ in the mean
    double scatter  # ab/(a + b), the factor of δδᵀ in the scatter matrix


cdef inline MergeFactors get_merge_factors(double weight, double added_weight) noexcept nogil:
    cdef double fraction = added_weight / (weight + added_weight)
    return MergeFactors(fraction, weight * fraction)


cpdef bint gram_calls_blas(Py_ssize_t n_features) noexcept nogil:
    """Return whether Gram matrices of `n_features` columns are computed by BLAS."""
    return USES_BLAS or n_features > GRAM_MAX_FEATURES


cdef inline void add_gram_tile(
    const ScatterWorkspace* workspace, const double* rows, Py_ssize_t n_rows, Py_ssize_t i,
    Py_ssize_t j, int n_vectors, double* out,
) noexcept nogil:
    """Add Σ xxᵀ over `rows` to out[i : i + PANEL_WIDTH, j : j + n_vectors · LANES]."""
    cdef vec[PANEL_WIDTH][TILE_VECTORS] sums
    cdef Py_ssize_t p = workspace.n_features
    cdef Py_ssize_t row_step = workspace.row_step
    cdef Py_ssize_t _
    cdef double* target
    cdef int r, v
    for r in range(PANEL_WIDTH):
        for v in range(n_vectors):
            sums[r][v] = splat(0)
    for _ in range(n_rows):
        for r in range(PANEL_WIDTH):
            for v in range(n_vectors):
                sums[r][v] += splat(rows[i + r]) * (<vec*>(rows + j))[v]
        rows += row_step
    for r in range(PANEL_WIDTH):
        for v in range(n_vectors):
            target = out + (i + r) * p + j + v * LANES
            if i + r < p and j + (v + 1) * LANES <= p:
                store_unaligned(target, load_unaligned(target) + sums[r][v])
            elif i + r < p:
                add_leading_lanes(target, sums[r][v], p - j - v * LANES)


cdef void add_leading_lanes(double* target, vec values, Py_ssize_t n_lanes) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(n_lanes):
        target[lane] += (<real*>&values)[lane]


cdef void add_gram(
    const ScatterWorkspace* workspace, const double* rows, Py_ssize_t n_rows, double* out
) noexcept nogil:
    """Add Σ xxᵀ over `n_rows` buffered `rows` to the lower triangle of the (p, p) `out`."""
    cdef Py_ssize_t tile, panel, i, j
    if gram_calls_blas(workspace.n_features):
        syrk(1, rows, n_rows, workspace.n_features, workspace.row_step, out)
        return
    for tile in range(ceil_div(workspace.n_features, TILE_ROWS)):
        j = tile * TILE_ROWS
        for panel in range(j // PANEL_WIDTH, ceil_div(workspace.n_features, PANEL_WIDTH)):
            i = panel * PANEL_WIDTH
            if i + PANEL_WIDTH - j > 2 * LANES:
                add_gram_tile(workspace, rows, n_rows, i, j, 3, out)
            elif i + PANEL_WIDTH - j > LANES:
                add_gram_tile(workspace, rows, n_rows, i, j, 2, out)
            else:
                add_gram_tile(workspace, rows, n_rows, i, j, 1, out)


cdef void flush_buffer(const ScatterWorkspace* workspace, ClassAccumulator* moments) noexcept nogil:
    """Merge the buffered rows of `moments` into its sums, and into the columns' bounds."""
    # With δ the buffer's mean minus the running mean, and total weights a (so far) and b (buffer):
    #     scatter += Σ w (x − mean − δ)(x − mean − δ)ᵀ + ab/(a + b) δδᵀ
    # The last term is appended as a row, so one Gram matrix adds both, without cancellation.
    cdef Py_ssize_t n_rows = moments.n_buffered
    cdef Py_ssize_t n_vectors = workspace.n_vectors
    cdef Py_ssize_t i, v
    cdef vec* delta = <vec*>(moments.buffered_rows + n_rows * workspace.row_step)
    cdef vec* minima = workspace.minima
    cdef vec* maxima = workspace.maxima
    cdef vec* center = workspace.center
    cdef vec* row
    cdef vec factor, x
    cdef double added_weight = 0
    cdef double added_squared_weight = 0
    cdef double weight
    # Centering the first buffer on its first row gives a constant column a variance of exactly 0.
    memcpy(
        center, moments.mean if moments.total_weight[0] else moments.buffered_rows,
        workspace.n_features * sizeof(double),
    )
    memset(delta, 0, n_vectors * sizeof(vec))
    for i in range(n_rows):
        row = <vec*>(moments.buffered_rows + i * workspace.row_step)
        weight = moments.buffered_weights[i]
        factor = splat(weight)
        added_weight += weight
        added_squared_weight += weight * weight
        for v in range(n_vectors):
            x = row[v]
            minima[v] = vec_min(minima[v], x)
            maxima[v] = vec_max(maxima[v], x)
            delta[v] += factor * (x - center[v])
    for v in range(n_vectors):
        delta[v] /= splat(added_weight)
    for i in range(n_rows):
        row = <vec*>(moments.buffered_rows + i * workspace.row_step)
        weight = moments.buffered_weights[i]
        factor = splat(1 if weight == 1 else sqrt(weight))
        for v in range(n_vectors):
            row[v] = factor * ((row[v] - center[v]) - delta[v])
    cdef MergeFactors merge = get_merge_factors(moments.total_weight[0], added_weight)
    for v in range(n_vectors):
        center[v] += splat(merge.mean) * delta[v]
        delta[v] *= splat(sqrt(merge.scatter))
    memcpy(moments.mean, center, workspace.n_features * sizeof(double))
    add_gram(workspace, moments.buffered_rows, n_rows + 1, moments.scatter)
    moments.total_weight[0] += added_weight
    moments.total_squared_weight[0] += added_squared_weight
    moments.n_buffered = 0


cdef inline void copy_padded_row(
    const MatrixView* X, Py_ssize_t i, Py_ssize_t padded_length, double* out
) noexcept nogil:
    """Copy X[i] to the aligned `out` as float64, padded with zeros to `padded_length`."""
    cdef const char* row = X.data + i * X.row_stride
    cdef Py_ssize_t p = X.n_columns
    cdef Py_ssize_t stride = X.column_stride
    cdef Py_ssize_t j
    memset(out + padded_length - CACHE_LINE_DOUBLES, 0, CACHE_LINE_BYTES)
    if X.is_float32:
        for j in range(p):
            out[j] = (<float*>(row + j * stride))[0]
    elif stride == sizeof(double) and p >= LANES:
        for j in range(p // LANES):
            (<vec*>out)[j] = load_unaligned(row + j * sizeof(vec))
            prefetch(<size_t>row + j * sizeof(vec) + 4096)
        store_unaligned(out + p - LANES, load_unaligned(row + (p - LANES) * sizeof(double)))
    else:
        for j in range(p):
            out[j] = (<double*>(row + j * stride))[0]


cdef inline void add_row_to_variances(
    const double* row, Py_ssize_t p, MergeFactors merge, double* mean, double* scatter,
    double* minima, double* maxima,
) noexcept nogil:
    """Merge the aligned `row` into `mean`, the diagonal `scatter` and the bounds, all (p,)."""
    cdef Py_ssize_t n_vectors = <size_t>p // LANES
    cdef Py_ssize_t v, j
    cdef vec x, deltas
    cdef double delta
    cdef int lane
    for v in range(n_vectors):
        j = v * LANES
        x = (<vec*>row)[v]
        deltas = x - load_unaligned(mean + j)
        store_unaligned(mean + j, load_unaligned(mean + j) + splat(merge.mean) * deltas)
        store_unaligned(
            scatter + j, load_unaligned(scatter + j) + splat(merge.scatter) * deltas * deltas
        )
        store_unaligned(minima + j, vec_min(load_unaligned(minima + j), x))
        store_unaligned(maxima + j, vec_max(load_unaligned(maxima + j), x))
    for lane in range(LANES - 1):  # a constant trip count keeps the remainder scalar
        j = n_vectors * LANES + lane
        if j >= p:
            break
        delta = row[j] - mean[j]
        mean[j] += merge.mean * delta
        scatter[j] += merge.scatter * delta * delta
        minima[j] = min(minima[j], row[j])
        maxima[j] = max(maxima[j], row[j])


cdef check_moment_arguments(
    MatrixView X, const int[::1] class_indices, const double[::1] weights,
    double[::1] total_weights, double[::1] total_squared_weights, double[:, ::1] means,
    double[::1] minima, double[::1] maxima,
):
    """Validate the arguments that accumulate_scatters and accumulate_variances share."""
    cdef Py_ssize_t n_classes = total_weights.shape[0]
    check_equal("len(class_indices)", class_indices.shape[0], X.n_rows)
    if weights is not None:
        check_equal("len(weights)", weights.shape[0], X.n_rows)
    check_equal("len(total_squared_weights)", total_squared_weights.shape[0], n_classes)
    check_shape("means", means, (n_classes, X.n_columns))
    check_equal("len(minima)", minima.shape[0], X.n_columns)
    check_equal("len(maxima)", maxima.shape[0], X.n_columns)


def accumulate_scatters(
    X, const int[::1] class_indices, const double[::1] weights, double[::1] total_weights,
    double[::1] total_squared_weights, double[:, ::1] means, double[:, :, ::1] scatters,
    double[::1] minima, double[::1] maxima,
):
    """Add the rows of the (n, p) `X` to the moments of their classes, and to the column bounds.

    `class_indices` and `weights` are (n,), and `weights` may be None. The rest are updated in
    place: Σw and Σw² (K,), `means` (K, p), the lower triangles of `scatters` (K, p, p), and the
    bounds (p,). NaN or infinity in a row of positive weight propagates to its class's mean.
    """
    cdef Buffer buffer = get_buffer(X)
    cdef MatrixView matrix = buffer.as_matrix()
    cdef Py_ssize_t n_classes = total_weights.shape[0]
    cdef Py_ssize_t p = matrix.n_columns
    cdef Py_ssize_t i, k
    cdef bint is_weighted = weights is not None
    if p < 1:  # tested here, so that the compiler can hoist invariants out of the loops over p
        raise ValueError(f"X has {p} columns, expected at least 1")
    check_moment_arguments(
        matrix, class_indices, weights, total_weights, total_squared_weights, means, minima, maxima
    )
    check_range("len(total_weights)", n_classes, 1)
    check_shape("scatters", scatters, (n_classes, p, p))

    cdef Py_ssize_t padded_length = round_up(p, CACHE_LINE_DOUBLES)
    # An odd number of cache lines distributes a column over the cache sets.
    cdef Py_ssize_t row_step = (ceil_div(p, CACHE_LINE_DOUBLES) | 1) * CACHE_LINE_DOUBLES
    # The buffers of all classes fit in cache, unless the Gram matrix needs more rows to be fast.
    cdef Py_ssize_t capacity = 383 if p > LARGE_BUFFER_FEATURES else min(
        127, max(8192 // (n_classes * row_step), p, 15)
    )
    capacity = min(capacity, matrix.n_rows)
    cdef Py_ssize_t rows_size = (capacity + 1) * row_step
    cdef Py_ssize_t buffer_size = rows_size + round_up(capacity + 1, CACHE_LINE_DOUBLES)
    cdef AlignedMemory memory = allocate_aligned(
        3 * row_step + n_classes * buffer_size, sizeof(double)
    )
    cdef AlignedMemory accumulator_memory = allocate_aligned(n_classes, sizeof(ClassAccumulator))
    cdef ClassAccumulator* accumulators = <ClassAccumulator*>accumulator_memory.data
    cdef ClassAccumulator* moments
    cdef double* values = <double*>memory.data
    cdef ScatterWorkspace workspace = ScatterWorkspace(
        n_features=p, n_vectors=padded_length // LANES, row_step=row_step, minima=<vec*>values,
        maxima=<vec*>(values + row_step), center=<vec*>(values + 2 * row_step),
    )
    cdef double weight
    with nogil:
        memset(values, 0, 3 * row_step * sizeof(double))
        memcpy(workspace.minima, &minima[0], p * sizeof(double))
        memcpy(workspace.maxima, &maxima[0], p * sizeof(double))
        values += 3 * row_step
        for k in range(n_classes):
            accumulators[k] = ClassAccumulator(
                total_weight=&total_weights[k], total_squared_weight=&total_squared_weights[k],
                mean=&means[k, 0], scatter=&scatters[k, 0, 0], buffered_rows=values,
                buffered_weights=values + rows_size, n_buffered=0,
            )
            values += buffer_size
        for i in range(matrix.n_rows):
            k = class_indices[i]
            weight = weights[i] if is_weighted else 1
            if weight > 0 and 0 <= k < n_classes:
                moments = accumulators + k
                copy_padded_row(
                    &matrix, i, padded_length, moments.buffered_rows + moments.n_buffered * row_step
                )
                moments.buffered_weights[moments.n_buffered] = weight
                moments.n_buffered += 1
                if moments.n_buffered == capacity:
                    flush_buffer(&workspace, moments)
        for k in range(n_classes):
            if accumulators[k].n_buffered:
                flush_buffer(&workspace, accumulators + k)
        memcpy(&minima[0], workspace.minima, p * sizeof(double))
        memcpy(&maxima[0], workspace.maxima, p * sizeof(double))


def accumulate_variances(
    X, const int[::1] class_indices, const double[::1] weights, double[::1] total_weights,
    double[::1] total_squared_weights, double[:, ::1] means, double[:, ::1] scatters,
    double[::1] minima, double[::1] maxima,
):
    """As `accumulate_scatters`, but `scatters` is the (K, p) diagonals. Uses Welford's update."""
    cdef Buffer buffer = get_buffer(X)
    cdef MatrixView matrix = buffer.as_matrix()
    cdef Py_ssize_t n_classes = total_weights.shape[0]
    cdef Py_ssize_t p = matrix.n_columns
    cdef Py_ssize_t i, k
    cdef bint is_weighted = weights is not None
    if p < 1:  # tested here, so that the compiler can hoist invariants out of the loops over p
        raise ValueError(f"X has {p} columns, expected at least 1")
    check_moment_arguments(
        matrix, class_indices, weights, total_weights, total_squared_weights, means, minima, maxima
    )
    check_shape("scatters", scatters, (n_classes, p))
    cdef Py_ssize_t padded_length = round_up(p, CACHE_LINE_DOUBLES)
    cdef AlignedMemory row_memory = allocate_aligned(padded_length, sizeof(double))
    cdef double* row = <double*>row_memory.data
    cdef MergeFactors merge
    cdef double weight
    with nogil:
        for i in range(matrix.n_rows):
            k = class_indices[i]
            weight = weights[i] if is_weighted else 1
            if weight > 0 and 0 <= k < n_classes:
                copy_padded_row(&matrix, i, padded_length, row)
                merge = get_merge_factors(total_weights[k], weight)
                total_weights[k] += weight
                total_squared_weights[k] += weight * weight
                add_row_to_variances(
                    row, p, merge, &means[k, 0], &scatters[k, 0], &minima[0], &maxima[0]
                )
