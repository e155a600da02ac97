# The conversion of class scores to the requested output, for LANES rows at a time.
#
# Here `scores` points into a block: the score of class k is scores[k · TILE_VECTORS].

cpdef enum Output:
    DISTANCES
    SCORES
    LOG_PROBABILITIES
    PROBABILITIES
    LABELS


cdef enum:
    N_OUTPUTS = 5  # the length of an array indexed by Output


cdef inline bint is_shift_invariant(Output output) noexcept nogil:
    """Return whether `output` depends only on the differences between a row's scores."""
    return output == LOG_PROBABILITIES or output == PROBABILITIES or output == LABELS


cdef inline Output get_unnormalized_output(Output output) noexcept nogil:
    """Return the output from which `output` is derived: SCORES, or else `output` itself."""
    return SCORES if is_shift_invariant(output) else output


cdef MatrixView get_output_view(
    Buffer buffer, Output output, Py_ssize_t n_rows, Py_ssize_t n_classes
) except *:
    """Validate and view the array `out`: contiguous (n_rows,) intp for LABELS, else (n_rows, K).

    For a single row of floats, (K,) is accepted too.
    """
    cdef MatrixView out
    if output != LABELS:
        out = buffer.as_matrix()
        if out.n_rows != n_rows or out.n_columns != n_classes:
            check_shape("out", <object>buffer.view.obj, (n_rows, n_classes))
        return out
    if buffer.view.ndim != 1 or buffer.view.shape[0] != n_rows:
        check_shape("out", <object>buffer.view.obj, (n_rows,))
    if buffer.view.itemsize != sizeof(Py_ssize_t):
        check_equal("out.itemsize", buffer.view.itemsize, sizeof(Py_ssize_t))
    if n_rows > 1 and buffer.view.strides[0] != sizeof(Py_ssize_t):
        check_equal("out.strides[0]", buffer.view.strides[0], sizeof(Py_ssize_t))
    return MatrixView(<char*>buffer.view.buf, n_rows, 1, 0, 0, False)


cdef inline uvec is_gap_resolved(vec gap, vec magnitude) noexcept nogil:
    """Return the lanes in which values of this `magnitude` can be ordered despite rounding.

    Far from the means, rounding hides the `gap` between classes of equal covariance. A NaN
    `magnitude` gives False.
    """
    return (
        vec_less(magnitude, splat(1e14 if IS_FLOAT32 else 1e24))
        | vec_less(magnitude * splat(1e-6 if IS_FLOAT32 else 2e-15), gap)
    )


cdef uvec is_argmax_resolved(const vec* scores, Py_ssize_t n_classes, vec max_score) noexcept nogil:
    """Apply is_gap_resolved to the gap between the two largest `scores`."""
    cdef vec largest = splat(-INFINITY)
    cdef vec second_largest = largest
    cdef Py_ssize_t k
    for k in range(n_classes):
        second_largest = vec_max(second_largest, vec_min(largest, scores[k * TILE_VECTORS]))
        largest = vec_max(largest, scores[k * TILE_VECTORS])
    return is_gap_resolved(largest - second_largest, vec_abs(max_score))


cdef inline void apply_softmax(
    vec* scores, Py_ssize_t n_classes, vec max_score, bint take_log
) noexcept nogil:
    """Replace `scores` with their softmax, or its logarithm if `take_log`."""
    cdef vec total = splat(0)
    cdef vec term, normalizer
    cdef Py_ssize_t k, index
    for k in range(n_classes):
        index = k * TILE_VECTORS
        term = vec_exp(scores[index] - max_score)
        scores[index] = scores[index] - max_score if take_log else term
        total += term
    normalizer = vec_log(total) if take_log else splat(1) / total
    for k in range(n_classes):
        index = k * TILE_VECTORS
        scores[index] = scores[index] - normalizer if take_log else scores[index] * normalizer


cdef struct Argmax:
    vec score
    uvec index  # of the first class with that score
    uvec is_valid  # whether the row's scores can be compared


cdef inline Argmax find_argmax(
    const vec* scores, Py_ssize_t n_classes, Output output
) noexcept nogil:
    """Return the largest of the `scores` in each lane, and whether the lane can give `output`."""
    cdef vec max_score = scores[0]
    cdef vec total = max_score  # NaN if any score is
    cdef uvec index = splat_uint(0)
    cdef uvec is_greater, is_valid
    cdef Py_ssize_t k
    for k in range(1, n_classes):
        is_greater = vec_less(max_score, scores[k * TILE_VECTORS])
        index = (is_greater & splat_uint(k)) | (~is_greater & index)
        max_score = vec_select(is_greater, scores[k * TILE_VECTORS], max_score)
        total += scores[k * TILE_VECTORS]
    is_valid = vec_equal(total, total) & is_gap_resolved(splat(0), vec_abs(max_score))
    if vec_any(~is_valid):
        # DISTANCES, which may be log densities, need only be finite.
        is_valid = vec_equal(total, total) & (
            vec_less(vec_abs(max_score), splat(INFINITY)) if output == DISTANCES
            else is_argmax_resolved(scores, n_classes, max_score)
        )
    return Argmax(max_score, index, is_valid)


cdef inline int write_output(
    vec* scores, Py_ssize_t n_classes, Output output, const RowSelection* out,
    unsigned char* unscored_mask,
) noexcept nogil:
    """Convert `scores` to `output`, and write it to the at most LANES rows of `out`.

    Returns the first lane with invalid scores, or -1. If `unscored_mask` is not NULL, every such
    lane is marked in it instead.
    """
    cdef Argmax argmax = find_argmax(scores, n_classes, output)
    cdef int lane
    if vec_any(~argmax.is_valid):
        for lane in range(out.count):
            if not (<lane_uint*>&argmax.is_valid)[lane]:
                if not unscored_mask:
                    return lane
                unscored_mask[lane] = True
    cdef const lane_uint* labels = <lane_uint*>&argmax.index
    if output == LABELS:
        if out.count == LANES:  # a constant trip count, which the compiler unrolls
            for lane in range(LANES):
                (<Py_ssize_t*>out.matrix.data)[out.first + lane] = labels[lane]
        else:
            for lane in range(out.count):
                (<Py_ssize_t*>out.matrix.data)[out.first + lane] = labels[lane]
        return -1
    if output == PROBABILITIES:
        apply_softmax(scores, n_classes, argmax.score, False)
    elif output == LOG_PROBABILITIES:
        apply_softmax(scores, n_classes, argmax.score, True)
    store_lanes(scores, TILE_VECTORS, out)
    return -1
