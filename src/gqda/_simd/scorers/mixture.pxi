# The two steps around the scorer of a mixture's components: the asinh warp of the features before
# it, and the reduction over each class's components after it.


cdef inline vec vec_asinh(vec x, vec* hypotenuse) noexcept nogil:
    """Return asinh(x) = sign(x)·log(|x| + √(1 + x²)), and set `hypotenuse` to √(1 + x²)."""
    cdef vec abs_x = vec_abs(x)
    # Above 1e9 the root equals |x|, and x² may overflow.
    hypotenuse[0] = vec_select(vec_less(abs_x, splat(1e9)), vec_sqrt(splat(1) + x * x), abs_x)
    return from_bits(as_bits(vec_log(abs_x + hypotenuse[0])) ^ (as_bits(x) ^ as_bits(abs_x)))


cdef inline Py_ssize_t get_warped_stride(Py_ssize_t n_rows) noexcept nogil:
    """Return the bytes between the columns of a warped block of `n_rows` rows."""
    # An odd number of tiles distributes the columns over the cache sets.
    return (ceil_div(n_rows, TILE_ROWS) | 1) * TILE_ROWS * sizeof(double)


@cython.final
cdef class WarpScorer(WrapperScorer):
    """Applies `inner` to asinh((x − centers)·inverse_scales), where that inverse scale is not 0.

    Both arrays are (p,). If `adds_jacobian`, the log Jacobian of the warp is added to the outputs,
    which must then be log densities.
    """

    cdef const double[::1] centers, inverse_scales
    cdef bint adds_jacobian
    cdef double log_jacobian_offset  # Σ log(inverse scale) over the warped columns

    def __cinit__(self, inner, centers, inverse_scales, bint adds_jacobian):
        check_shape("centers", centers, (self.n_features,))
        check_shape("inverse_scales", inverse_scales, (self.n_features,))
        self.centers = centers
        self.inverse_scales = inverse_scales
        self.adds_jacobian = adds_jacobian
        self.log_jacobian_offset = np.log(inverse_scales[inverse_scales > 0]).sum()
        self.add_inner_cost(12.0 * self.n_features / LANES)

    cdef Py_ssize_t get_own_work_size(
        self, const ScoringJob* job, Py_ssize_t n_rows
    ) noexcept nogil:
        # The warped columns, and one more for the log Jacobians
        return (self.n_features + 1) * get_warped_stride(n_rows) // sizeof(vec)

    cdef void adapt_job(self, ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        """Point job.X to the warped copy at job.work, in Fortran order."""
        job.X.data = <char*>job.work
        job.X.is_float32 = False  # so that an unwarped column keeps its precision until centered
        job.X.row_stride = sizeof(double)
        job.X.column_stride = get_warped_stride(n_rows)

    cdef void score_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        cdef ScoringJob inner_job = self.make_inner_job(job, rows.count)
        cdef RowSelection warped_rows = RowSelection(&inner_job.X, 0, rows.count, NULL)
        cdef RowSelection lane_rows
        cdef Py_ssize_t stride = inner_job.X.column_stride
        cdef Py_ssize_t vector, k
        cdef vec* log_jacobians = <vec*>(inner_job.X.data + self.n_features * stride)
        cdef vec* scores
        for vector in range(ceil_div(rows.count, LANES)):
            lane_rows = slice_rows(rows, vector * LANES, LANES)
            log_jacobians[vector] = self.warp_rows(
                &lane_rows, get_row_address(&warped_rows, vector * LANES), stride
            )
        self.score_inner_block(job, &inner_job, &warped_rows)
        if not self.adds_jacobian:
            return
        for vector in range(ceil_div(rows.count, LANES)):
            scores = locate_vector(job.scores, self.n_classes, vector * LANES)
            for k in range(self.n_classes):
                scores[k * TILE_VECTORS] += log_jacobians[vector]

    cdef vec warp_rows(
        self, const RowSelection* rows, char* out, Py_ssize_t out_stride
    ) noexcept nogil:
        """Write at most LANES warped `rows` to the columns of `out`, `out_stride` bytes apart.

        Returns their log Jacobians, which are valid only if adds_jacobian.
        """
        cdef vec log_jacobian = splat(self.log_jacobian_offset)
        cdef vec hypotenuse
        cdef const char* addresses[LANES]
        cdef vec_f64 x = splat_f64(0)
        cdef Py_ssize_t j, offset
        cdef int lane
        for lane in range(LANES):
            addresses[lane] = get_row_address(rows, min(lane, rows.count - 1))
        for j in range(self.n_features):
            offset = j * rows.matrix.column_stride
            if rows.matrix.is_float32:
                for lane in range(LANES):
                    (<double*>&x)[lane] = (<float*>(addresses[lane] + offset))[0]
            else:
                for lane in range(LANES):
                    (<double*>&x)[lane] = (<double*>(addresses[lane] + offset))[0]
            if self.inverse_scales[j]:
                x = (x - splat_f64(self.centers[j])) * splat_f64(self.inverse_scales[j])
                x = to_f64(vec_asinh(from_f64(x), &hypotenuse))
                if self.adds_jacobian:
                    log_jacobian -= vec_log(hypotenuse)
            (<vec_f64*>(out + j * out_stride))[0] = x
        return log_jacobian


@cython.final
cdef class MixtureScorer(WrapperScorer):
    """Reduces the M components of `inner` to K classes. Class k has bounds[k] to bounds[k + 1].

    Its score is intercept + temperature·log Σ weight·exp(component score), with `weights` (M,) and
    `intercepts` (K,). Its DISTANCES are the same log-sum-exp of the components' if `reduction` is
    0, their minimum if it is −1, and their maximum if it is 1.
    """

    cdef const Py_ssize_t[::1] bounds
    cdef AlignedMemory log_weights, intercepts
    cdef real temperature, reduction

    def __cinit__(self, inner, bounds, weights, intercepts, double temperature, int reduction):
        self.bounds = bounds
        self.n_classes = len(bounds) - 1
        check_range("len(bounds)", len(bounds), 2)
        check_equal("bounds[0]", bounds[0], 0)
        check_equal("bounds[-1]", bounds[self.n_classes], self.inner.n_classes)
        check_increasing("bounds", bounds)
        self.log_weights = copy_as_reals("weights", np.log(weights), self.inner.n_classes)
        self.intercepts = copy_as_reals("intercepts", intercepts, self.n_classes)
        self.temperature = temperature
        self.reduction = reduction
        self.set_row_cost(40 * self.inner.n_classes)
        self.add_inner_cost(0)

    cdef Py_ssize_t get_own_work_size(
        self, const ScoringJob* job, Py_ssize_t n_rows
    ) noexcept nogil:
        return get_column_size(n_rows) * self.inner.n_classes

    cdef void adapt_job(self, ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        """Request the components' unnormalized values, in a block at job.work."""
        job.output = get_unnormalized_output(job.output)
        job.scores = job.work

    cdef void score_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        cdef ScoringJob inner_job = self.make_inner_job(job, rows.count)
        cdef Py_ssize_t vector, k
        cdef const vec* values
        cdef vec* out
        self.score_inner_block(job, &inner_job, rows)
        for vector in range(ceil_div(rows.count, LANES)):
            values = locate_vector(inner_job.scores, self.inner.n_classes, vector * LANES)
            out = locate_vector(job.scores, self.n_classes, vector * LANES)
            for k in range(self.n_classes):
                if job.output == DISTANCES and self.reduction:
                    out[k * TILE_VECTORS] = self.compute_extremum(values, k)
                else:
                    out[k * TILE_VECTORS] = self.compute_logsumexp(values, k)

    cdef inline vec compute_extremum(self, const vec* values, Py_ssize_t k) noexcept nogil:
        """Return the minimum or maximum of class k's `values`, or NaN if one is not finite."""
        cdef vec maximum = splat(-INFINITY)
        cdef vec sign = splat(self.reduction)
        cdef vec nan_guard = splat(0)
        cdef Py_ssize_t m
        for m in range(self.bounds[k], self.bounds[k + 1]):
            maximum = vec_max(maximum, sign * values[m * TILE_VECTORS])
            nan_guard += values[m * TILE_VECTORS] * splat(0)
        return sign * maximum + nan_guard

    cdef inline vec compute_logsumexp(self, const vec* values, Py_ssize_t k) noexcept nogil:
        """Return class k's score from its components' `values`, or NaN if one is not finite."""
        cdef const real* log_weights = <real*>self.log_weights.data
        cdef const real* intercepts = <real*>self.intercepts.data
        cdef Py_ssize_t start = self.bounds[k]
        cdef Py_ssize_t stop = self.bounds[k + 1]
        cdef Py_ssize_t m
        cdef vec maximum = splat(-INFINITY)
        cdef vec total = splat(0)
        cdef vec nan_guard = splat(0)
        for m in range(start, stop):
            maximum = vec_max(maximum, values[m * TILE_VECTORS] + splat(log_weights[m]))
            nan_guard += values[m * TILE_VECTORS] * splat(0)
        cdef vec log_sum = maximum
        if stop - start > 1:
            for m in range(start, stop):
                total += vec_exp(values[m * TILE_VECTORS] + splat(log_weights[m]) - maximum)
            log_sum += vec_log(total)
        return splat(intercepts[k]) + splat(self.temperature) * log_sum + nan_guard
