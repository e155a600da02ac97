# Means and covariances under soft weights, with one row in each lane.
#
# For each component, the rows of nonzero weight are gathered in blocks. A block is centered,
# scaled by √w, and merged into the component's moments as one Gram matrix.
#
# scatter.pxi puts features in the lanes, which suits rows that each belong to one class. Run once
# for each component, it takes 3 times as long at 2 features, and twice as long at 8.

from cpython.pycapsule cimport PyCapsule_New
from cython cimport floating
from libc.math cimport isfinite, sqrt
from libc.string cimport memset

from gqda._kernels cimport scale_and_add_outer_products
from gqda._simd.kernel_tables cimport FittingTable

cdef enum:
    BLOCK_ROWS = 512  # one is reserved for the shift of the mean; 256 was 10% slower at p = 64
    CHUNK_ROWS = 8 * (BLOCK_ROWS - 1)  # rows that all components read while they are in cache
    BLOCK_VECTORS = BLOCK_ROWS // LANES
    COLUMN_STEP = BLOCK_VECTORS + 8 // LANES  # an extra cache line avoids set conflicts

SOFT_CHUNK_ROWS = CHUNK_ROWS


cdef struct SoftMoments:
    # A view of one component's accumulator. Averages do not depend on the scale of the weights.
    double* total_weight  # Σw
    double* mean
    double* mean_error  # the rounding error of `mean`, which matters for data far from 0
    double* covariance  # only the lower triangle is valid


cdef struct MergeProportions:
    # The proportions of the combined weight when a sample is merged into the moments so far
    double total_weight
    double old  # a
    double added  # b


cdef struct SoftBlock:
    vec* columns  # (p + SQUARE_TILE, COLUMN_STEP); the padding columns are 0
    vec* weights  # (BLOCK_VECTORS,)
    double* center  # (p,)
    int* indices  # (BLOCK_ROWS,)


cdef Py_ssize_t get_accumulator_size(Py_ssize_t p) noexcept nogil:
    """Return the number of float64 values in one component's accumulator. They start at 0."""
    return 1 + p * (2 + p)


cdef inline SoftMoments get_moments_view(const double* accumulator, Py_ssize_t p) noexcept nogil:
    cdef double* values = <double*>accumulator
    return SoftMoments(values, values + 1, values + 1 + p, values + 1 + 2 * p)


cdef Py_ssize_t get_block_bytes(Py_ssize_t p) noexcept nogil:
    """Return the size of the `work` of add_rows."""
    return (
        ((p + SQUARE_TILE) * COLUMN_STEP + BLOCK_VECTORS) * sizeof(vec)
        + p * sizeof(double)
        + BLOCK_ROWS * sizeof(int)
    )


cdef SoftBlock init_block(void* memory, Py_ssize_t p) noexcept nogil:
    cdef vec* weights = <vec*>memory + (p + SQUARE_TILE) * COLUMN_STEP
    cdef double* center = <double*>(weights + BLOCK_VECTORS)
    memset(<vec*>memory + p * COLUMN_STEP, 0, SQUARE_TILE * COLUMN_STEP * sizeof(vec))
    return SoftBlock(<vec*>memory, weights, center, <int*>(center + p))


cdef inline double sum_lanes_pairwise(vec x) noexcept nogil:
    cdef int stage
    for stage in range(3):
        if 1 << stage < LANES:
            x = zip_low(x, x) + zip_high(x, x)
    return (<real*>&x)[0]


cdef inline void update_covariance_tile(
    const vec* columns, Py_ssize_t n_vectors, Py_ssize_t p, Py_ssize_t i, Py_ssize_t j,
    bint on_diagonal, double beta, double* out,
) noexcept nogil:
    """Apply update_covariance to the register tile of `out` whose corner is (i, j)."""
    cdef vec[SQUARE_TILE * SQUARE_TILE + LANES] sums
    cdef double[SQUARE_TILE * SQUARE_TILE + LANES] products
    cdef Py_ssize_t v
    cdef int r, c
    for r in range(SQUARE_TILE * SQUARE_TILE + LANES):
        sums[r] = splat(0)
    for v in range(n_vectors):
        for r in range(SQUARE_TILE):
            for c in range(SQUARE_TILE):
                if c <= r or not on_diagonal:
                    sums[r * SQUARE_TILE + c] += (
                        columns[(i + r) * COLUMN_STEP + v] * columns[(j + c) * COLUMN_STEP + v]
                    )
    for r in range(ceil_div(SQUARE_TILE * SQUARE_TILE, LANES)):
        sum_each_vector(sums + r * LANES)
        store_unaligned(products + r * LANES, sums[r * LANES])
    out += i * p + j
    for r in range(SQUARE_TILE):
        for c in range(SQUARE_TILE):
            if i + r < p and (c <= r or not on_diagonal):
                out[r * p + c] = beta * out[r * p + c] + products[r * SQUARE_TILE + c]


cdef void update_covariance(
    const vec* columns, Py_ssize_t n_vectors, Py_ssize_t p, double beta, double* out
) noexcept nogil:
    """Set the lower triangle of `out` to beta·out + UUᵀ. U is the (p, n_vectors) `columns`."""
    cdef Py_ssize_t i, j
    if gram_calls_blas(p):
        scale_and_add_outer_products(
            <double*>columns, p, n_vectors * LANES, COLUMN_STEP * LANES, beta, out,
        )
        return
    for i in range(ceil_div(p, SQUARE_TILE)):
        for j in range(i):
            update_covariance_tile(
                columns, n_vectors, p, i * SQUARE_TILE, j * SQUARE_TILE, False, beta, out
            )
        update_covariance_tile(
            columns, n_vectors, p, i * SQUARE_TILE, i * SQUARE_TILE, True, beta, out
        )


cdef inline MergeProportions get_merge_proportions(
    const SoftMoments* moments, double added_weight
) noexcept nogil:
    cdef double total = moments.total_weight[0] + added_weight
    return MergeProportions(total, moments.total_weight[0] / total, added_weight / total)


cdef inline double merge_mean(
    const SoftMoments* moments, Py_ssize_t j, double center, double offset,
    MergeProportions proportions,
) noexcept nogil:
    """Merge a sample mean, center + offset, into moments.mean[j]. Return δ, that minus the old."""
    # Stepping from the heavier mean loses no precision to a light one that lies far away.
    cdef bint is_added_heavier = proportions.added > proportions.old
    cdef double delta = (center - moments.mean[j]) + (offset - moments.mean_error[j])
    cdef double base = center if is_added_heavier else moments.mean[j]
    cdef double step = (
        offset - proportions.old * delta if is_added_heavier
        else moments.mean_error[j] + proportions.added * delta
    )
    moments.mean[j] = base + step
    moments.mean_error[j] = (base - moments.mean[j]) + step
    return delta


cdef Py_ssize_t summarize_weights(
    const SoftBlock* block, Py_ssize_t n_vectors, double* total
) noexcept nogil:
    """Set `total` to Σ|w| over block.weights, and return the index of a largest weight."""
    cdef vec sums = splat(0)
    cdef vec max_weights = splat(0)
    cdef vec argmax = splat(0)
    cdef vec weights
    cdef Py_ssize_t v
    cdef int max_lane = 0
    cdef int lane
    for v in range(n_vectors):
        weights = block.weights[v]
        sums += vec_abs(weights)
        argmax = vec_select(vec_less(max_weights, weights), splat(v), argmax)
        max_weights = vec_max(max_weights, weights)
    for lane in range(LANES):
        if (<real*>&max_weights)[lane] > (<real*>&max_weights)[max_lane]:
            max_lane = lane
    total[0] = sum_lanes_pairwise(sums)
    return <Py_ssize_t>(<real*>&argmax)[max_lane] * LANES + max_lane


cdef inline void average_columns(
    const vec* columns, const vec* root_weights, Py_ssize_t n_vectors, double* out
) noexcept nogil:
    """Write Σ root_weight²·x for SQUARE_TILE `columns` to `out`. Their sums run in parallel."""
    cdef vec[SQUARE_TILE] sums
    cdef Py_ssize_t v
    cdef int c
    for c in range(SQUARE_TILE):
        sums[c] = splat(0)
    for v in range(n_vectors):
        for c in range(SQUARE_TILE):
            sums[c] += root_weights[v] * root_weights[v] * columns[c * COLUMN_STEP + v]
    for c in range(SQUARE_TILE):
        out[c] = sum_lanes_pairwise(sums[c])


cdef void add_block(
    const SoftBlock* block, RowSelection rows, const SoftMoments* moments
) noexcept nogil:
    """Merge `rows`, whose indices and weights are those of `block`, into `moments`."""
    # With proportions a (so far) and b (block), and the block's mean m, which is larger by δ:
    #     covariance = a · covariance + b Σ w (x − m)(x − m)ᵀ / Σw + ab δδᵀ
    # The last term is appended as a row. A negative weight propagates NaN through its root.
    cdef Py_ssize_t p = rows.matrix.n_columns
    cdef Py_ssize_t extra_row = rows.count
    cdef Py_ssize_t n_vectors = ceil_div(extra_row + 1, LANES)
    cdef Py_ssize_t j, v
    cdef vec* root_weights = block.weights
    cdef vec* column
    cdef vec scale
    cdef RowSelection lane_rows
    cdef double added_weight, offset
    memset(<double*>block.weights + extra_row, 0, (n_vectors * LANES - extra_row) * sizeof(double))
    # Centering on a row, the heaviest, gives a constant column a variance of exactly 0.
    block.indices[extra_row] = block.indices[summarize_weights(block, n_vectors, &added_weight)]
    rows.count += 1
    for j in range(p):
        block.center[j] = read_row_value(get_row_address(&rows, extra_row), rows.matrix, j)
    scale = splat(1 / sqrt(added_weight))
    for v in range(n_vectors):
        lane_rows = slice_rows(&rows, v * LANES, LANES)
        load_lanes(&lane_rows, p, block.center, block.columns + v, COLUMN_STEP)
        root_weights[v] = vec_sqrt(block.weights[v]) * scale

    cdef MergeProportions proportions = get_merge_proportions(moments, added_weight)
    cdef double root_b = sqrt(proportions.added)
    cdef double root_ab = sqrt(proportions.old) * root_b
    cdef double[SQUARE_TILE] offsets  # m − center
    for j in range(p):
        column = block.columns + j * COLUMN_STEP
        if j % SQUARE_TILE == 0:
            average_columns(column, root_weights, n_vectors, offsets)
        offset = offsets[j % SQUARE_TILE]
        for v in range(n_vectors):
            column[v] = splat(root_b) * root_weights[v] * (column[v] - splat(offset))
        (<double*>column)[extra_row] = root_ab * merge_mean(
            moments, j, block.center[j], offset, proportions
        )
    update_covariance(block.columns, n_vectors, p, proportions.old, moments.covariance)
    moments.total_weight[0] = proportions.total_weight


cdef inline void add_chunk(
    const SoftBlock* block, RowSelection rows, const char* weights, Py_ssize_t weight_stride,
    bint is_float32, const SoftMoments* moments,
) noexcept nogil:
    """Merge those of the consecutive `rows` whose `weights` are not 0 into `moments`, in blocks."""
    cdef double* block_weights = <double*>block.weights
    cdef int* indices = block.indices
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t i
    cdef double weight
    for i in range(rows.count):
        weight = load_centered_scalar(weights + i * weight_stride, is_float32, 0)
        block_weights[count] = weight
        indices[count] = <int>i
        count += weight != 0
        if count == BLOCK_ROWS - 1:
            add_block(block, RowSelection(rows.matrix, rows.first, count, indices), moments)
            count = 0
    if count:
        add_block(block, RowSelection(rows.matrix, rows.first, count, indices), moments)


cdef void add_rows(
    const MatrixView* X, const MatrixView* weights, double* accumulators, void* work
) noexcept nogil:
    """Add the (n, p) `X` to K consecutive `accumulators`, under the (n, K) `weights`."""
    cdef Py_ssize_t p = X.n_columns
    cdef Py_ssize_t chunk, k
    cdef SoftBlock block = init_block(work, p)
    cdef RowSelection all_rows = select_all_rows(X)
    cdef RowSelection rows
    cdef const char* column
    cdef SoftMoments moments
    for chunk in range(ceil_div(X.n_rows, CHUNK_ROWS)):
        rows = slice_rows(&all_rows, chunk * CHUNK_ROWS, CHUNK_ROWS)
        for k in range(weights.n_columns):
            moments = get_moments_view(accumulators + k * get_accumulator_size(p), p)
            column = weights.data + rows.first * weights.row_stride + k * weights.column_stride
            if weights.is_float32:
                add_chunk(&block, rows, column, weights.row_stride, True, &moments)
            else:
                add_chunk(&block, rows, column, weights.row_stride, False, &moments)


cdef void merge_moments(
    const SoftMoments* moments, const SoftMoments* other, Py_ssize_t p
) noexcept nogil:
    """Merge `other` into `moments`, as add_block does. Overwrites other.mean_error with √(ab) δ."""
    cdef MergeProportions proportions = get_merge_proportions(moments, other.total_weight[0])
    cdef double* deltas = other.mean_error
    cdef Py_ssize_t i, j
    for i in range(p):
        deltas[i] = sqrt(proportions.old * proportions.added) * merge_mean(
            moments, i, other.mean[i], other.mean_error[i], proportions
        )
        for j in range(i + 1):
            moments.covariance[i * p + j] = (
                proportions.old * moments.covariance[i * p + j]
                + proportions.added * other.covariance[i * p + j]
                + deltas[i] * deltas[j]
            )
    moments.total_weight[0] = proportions.total_weight


cdef inline bint store_value(double value, bint is_float32, void* out, Py_ssize_t i) noexcept nogil:
    """Set out[i] to `value`, and return whether it is finite in that precision."""
    if is_float32:
        (<float*>out)[i] = <float>value
        return isfinite((<float*>out)[i])
    (<double*>out)[i] = value
    return isfinite(value)


cdef bint write_moments(
    const double* accumulator, Py_ssize_t p, bint is_float32, void* mean, void* covariance
) noexcept nogil:
    """Write the (p,) `mean` and (p, p) `covariance` of one `accumulator`.

    Returns whether its weight is positive and every value is finite.
    """
    cdef SoftMoments moments = get_moments_view(accumulator, p)
    cdef Py_ssize_t i, j
    cdef bint is_valid = 0 < moments.total_weight[0] < INFINITY
    for i in range(p):
        is_valid &= store_value(moments.mean[i], is_float32, mean, i)
        for j in range(p):
            is_valid &= store_value(
                moments.covariance[max(i, j) * p + min(i, j)], is_float32, covariance, i * p + j
            )
    return is_valid


def estimate_soft_row_nanoseconds(Py_ssize_t p):
    """Return the approximate time per row and component, for choosing task sizes and threads."""
    return 1 + p * (p + 16.0) / (10 * max(<int>LANES, 4))


def make_soft_accumulators(n_shards, n_components, Py_ssize_t p):
    """Return empty accumulators, of shape (n_shards, n_components, size). Entry 0 of each is Σw."""
    return np.zeros((n_shards, n_components, get_accumulator_size(p)))


def accumulate_soft_moments(X, weights, double[:, ::1] accumulators):
    """Add the (n, p) `X` to one of the K `accumulators` for each column of the (n, K) `weights`.

    A row of weight 0 is not read, so it may contain NaN.
    """
    cdef Buffer buffer = get_buffer(X)
    cdef Buffer weight_buffer = get_buffer(weights)
    cdef MatrixView matrix = buffer.as_matrix()
    cdef MatrixView weight_matrix = weight_buffer.as_matrix()
    cdef Py_ssize_t p = matrix.n_columns
    check_range("X.shape[1]", p, 1)
    check_equal("len(weights)", weight_matrix.n_rows, matrix.n_rows)
    check_range("weights.shape[1]", weight_matrix.n_columns, 1)
    check_shape("accumulators", accumulators, (weight_matrix.n_columns, get_accumulator_size(p)))
    cdef AlignedMemory work = allocate_aligned(get_block_bytes(p), 1)
    with nogil:
        add_rows(&matrix, &weight_matrix, &accumulators[0, 0], work.data)


def finalize_soft_moments(
    double[:, :, ::1] accumulators, floating[:, ::1] means, floating[:, :, ::1] covariances
):
    """Merge the shards of `accumulators` into the first, in order, and write the moments.

    `means` is (K, p), and `covariances` is (K, p, p). Returns the first component that has no
    weight or is not finite, or −1.
    """
    cdef Py_ssize_t n_shards = accumulators.shape[0]
    cdef Py_ssize_t n_components = means.shape[0]
    cdef Py_ssize_t p = means.shape[1]
    cdef Py_ssize_t first_failed = -1
    cdef Py_ssize_t k, shard
    cdef SoftMoments moments, other
    check_range("len(accumulators)", n_shards, 1)
    check_range("means.shape[1]", p, 1)
    check_shape("accumulators", accumulators, (n_shards, n_components, get_accumulator_size(p)))
    check_shape("covariances", covariances, (n_components, p, p))
    with nogil:
        for k in range(n_components):
            moments = get_moments_view(&accumulators[0, k, 0], p)
            for shard in range(1, n_shards):
                other = get_moments_view(&accumulators[shard, k, 0], p)
                if other.total_weight[0] != 0:
                    merge_moments(&moments, &other, p)
            if not write_moments(
                &accumulators[0, k, 0], p, floating is float, &means[k, 0], &covariances[k, 0, 0]
            ):
                first_failed = k
                break
    return first_failed


cdef FittingTable kernel_table = FittingTable(
    get_accumulator_size, get_block_bytes, add_rows, write_moments
)
KERNEL_TABLE = PyCapsule_New(&kernel_table, "FittingTable", NULL)
