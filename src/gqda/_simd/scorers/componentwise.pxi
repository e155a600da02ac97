# The screening rule that selects the features with the largest univariate |G|, and then compares
# the classes on those features jointly.

cdef inline uvec count_above(const vec* values, Py_ssize_t n, vec threshold) noexcept nogil:
    """Return the number of the `n` values that exceed `threshold`, in each lane."""
    cdef uvec count = splat_uint(0)
    cdef Py_ssize_t j
    for j in range(n):
        count -= vec_less(threshold, values[j])  # a set mask is −1
    return count


cdef void select_largest(
    const vec* values, Py_ssize_t n, Py_ssize_t n_selected, int* out
) noexcept nogil:
    """Write the indices of each lane's `n_selected` largest `values` to `out`, in increasing order.

    `out` is (LANES, n_selected + 1). Ties go to the lower index. The values must be finite and
    non-negative: their bit patterns are then ordered, and bisecting those finds each threshold.
    """
    cdef vec low = values[0]
    cdef vec high = values[0]
    cdef vec target = splat(n_selected)
    cdef vec n_above = splat(0)
    cdef vec middle, count
    cdef uvec has_excess, has_deficit
    cdef Py_ssize_t j, n_written, n_ties
    cdef real threshold, value
    cdef int lane
    for j in range(n):
        low = vec_min(low, values[j])
        high = vec_max(high, values[j])
    # Invariant: at least n_selected values are ≥ low, and n_above ≤ n_selected values are > high.
    while vec_any(vec_less(low, high)):
        middle = from_bits((as_bits(low) + as_bits(high)) >> 1)
        count = vec_from_uint(count_above(values, n, middle))
        has_excess = vec_less(target, count)
        has_deficit = vec_less(count, target)
        low = vec_select(has_deficit, low, from_bits(as_bits(middle) - has_excess))
        high = vec_select(has_excess, high, middle)
        n_above = vec_select(has_excess, n_above, count)
    for lane in range(LANES):
        threshold = (<real*>&high)[lane]
        n_ties = n_selected - <Py_ssize_t>(<real*>&n_above)[lane]
        n_written = 0
        for j in range(n):
            value = (<real*>(values + j))[lane]
            out[lane * (n_selected + 1) + n_written] = <int>j
            n_written += value > threshold
            if n_ties and value == threshold:
                n_written += 1
                n_ties -= 1


@cython.final
cdef class ComponentwiseScorer(ScreeningScorer):
    """On a single feature, T = weights·(x − means)² + intercepts. All three arrays are (K, p).

    `scatters` holds each class's (p, p) covariance S or, if it is (K, p, r) with r < p, loadings U
    with S = UUᵀ. A row fails if a pivot of its submatrix is below `tolerance` times the variance.
    """

    cdef const double[:, ::1] means, weights, intercepts
    cdef const double[:, :, ::1] scatters
    cdef const double[::1] zeros
    cdef Py_ssize_t rank  # r, or 0 for full matrices
    cdef double tolerance

    def __cinit__(
        self, means, scatters, weights, intercepts, Py_ssize_t screen_size, log_priors, scales,
        offsets, double tolerance,
    ):
        self.means = means
        self.scatters = scatters
        self.weights = weights
        self.intercepts = intercepts
        self.tolerance = tolerance
        self.n_classes, self.n_features = means.shape
        check_shape("weights", weights, means.shape)
        check_shape("intercepts", intercepts, means.shape)
        check_shape("scatters", scatters, (*means.shape, scatters.shape[2]))
        check_range("scatters.shape[2]", scatters.shape[2], 1, self.n_features)
        self.rank = scatters.shape[2] % self.n_features
        self.zeros = np.zeros(self.rank)
        self.init_rule(screen_size, log_priors, scales, offsets)
        cdef double entry_cost = self.rank / 2.0 + LANES
        self.set_row_cost(
            self.n_classes * (self.n_classes - 1.0)
            * (screen_size ** 2 * (entry_cost + screen_size / 6.0) + 60.0 * self.n_features)
        )

    cdef Py_ssize_t get_work_size(self, const ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        cdef Py_ssize_t size = self.screen_size
        return (
            self.get_base_work_size()
            + 3 * self.n_features  # the deviations from two means, and |G|
            + size  # the variances
            + get_interleaved_size(size, size + 1)
            + round_up(size, SQUARE_TILE) * (self.rank | 1)  # the loadings
        )

    cdef void prepare_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        if not USES_BLAS:
            job.fast_paths |= INTERLEAVED_MATRICES

    cdef void compare_classes(
        self, const ScoringJob* job, const RowSelection* rows, Py_ssize_t start, Py_ssize_t a,
        Py_ssize_t b, PairwiseResult* result,
    ) noexcept nogil:
        cdef Py_ssize_t n_features = self.n_features
        cdef Py_ssize_t j
        cdef RowSelection lane_rows = slice_rows(rows, start, LANES)
        cdef vec* deviations_a = job.work + self.get_base_work_size()
        cdef vec* deviations_b = deviations_a + n_features
        cdef vec* abs_statistics = deviations_b + n_features
        cdef vec* work = abs_statistics + n_features
        cdef vec magnitude = splat(0)
        cdef vec max_statistic = splat(0)
        cdef vec term_a, term_b, statistic, distance_a, distance_b, log_det_a, log_det_b
        load_lanes(&lane_rows, n_features, &self.means[a, 0], deviations_a, 1)
        load_lanes(&lane_rows, n_features, &self.means[b, 0], deviations_b, 1)
        for j in range(n_features):
            term_a = splat(self.weights[a, j]) * deviations_a[j] * deviations_a[j]
            term_b = splat(self.weights[b, j]) * deviations_b[j] * deviations_b[j]
            statistic = vec_abs(
                term_b - term_a + splat(self.intercepts[b, j] - self.intercepts[a, j])
            )
            abs_statistics[j] = vec_select(
                vec_less(statistic, splat(INFINITY)), statistic, splat(0)
            )
            magnitude += term_a + term_b
            max_statistic = vec_max(max_statistic, abs_statistics[j])
        select_largest(abs_statistics, n_features, self.screen_size, result.features)
        self.compute_selected_terms(
            a, deviations_a, result.features, lane_rows.count, work, &distance_a, &log_det_a
        )
        self.compute_selected_terms(
            b, deviations_b, result.features, lane_rows.count, work, &distance_b, &log_det_b
        )
        result.distance_difference = distance_b - distance_a
        result.log_det_difference = log_det_b - log_det_a
        statistic = splat(self.scales[b]) * distance_b - splat(self.scales[a]) * distance_a
        statistic += result.log_det_difference + splat(self.offsets[b] - self.offsets[a])
        result.statistic = vec_select(
            is_gap_resolved(max_statistic, magnitude), statistic, splat(NAN)
        )

    cdef void compute_selected_terms(
        self, Py_ssize_t k, const vec* deviations, const int* features, Py_ssize_t n_lanes,
        vec* work, vec* distance, vec* log_det,
    ) noexcept nogil:
        """Write class k's `distance` and `log_det` on each lane's `features`; NaN if singular."""
        # Factor each lane's submatrix with its deviation d as an extra row: D = ‖L⁻¹d‖².
        cdef Py_ssize_t size = self.screen_size
        cdef Py_ssize_t i, j, lane
        cdef vec* variances = work
        cdef InterleavedMatrices system = make_interleaved(work + size, size, size + 1)
        cdef vec* d = system.entries + size * system.stride
        cdef uvec is_regular = ~splat_uint(0)
        if self.rank:
            self.multiply_loadings(k, features, n_lanes, d + system.stride, &system)
        else:
            self.gather_covariance(k, features, n_lanes, &system)
        for i in range(size):
            variances[i] = system.entries[i * system.stride + i]
            d[i] = splat(0)
            for lane in range(n_lanes):
                j = features[lane * (size + 1) + i]
                (<real*>(d + i))[lane] = (<real*>(deviations + j))[lane]
        factor_interleaved(&system)
        distance[0] = log_det[0] = splat(0)
        for j in range(size):
            distance[0] += d[j] * d[j]
            log_det[0] += vec_log(system.pivots[j])
            is_regular &= vec_less(variances[j] * splat(self.tolerance), system.pivots[j])
        log_det[0] = vec_select(is_regular, log_det[0], splat(NAN))

    cdef inline void gather_covariance(
        self, Py_ssize_t k, const int* features, Py_ssize_t n_lanes, const InterleavedMatrices* out
    ) noexcept nogil:
        """Copy the lower triangle of class k's covariance on each lane's `features` to `out`."""
        cdef Py_ssize_t i, j, lane
        cdef const int* selected
        cdef const double* source
        cdef real* target
        for i in range(out.size):
            if n_lanes < LANES:  # the unused lanes factor the identity
                memset(out.entries + i * out.stride, 0, i * sizeof(vec))
                out.entries[i * out.stride + i] = splat(1)
            for lane in range(n_lanes):
                selected = features + lane * (out.size + 1)
                source = &self.scatters[k, selected[i], 0]
                target = <real*>(out.entries + i * out.stride) + lane
                for j in range(i + 1):
                    target[j * LANES] = <real>source[selected[j]]

    cdef void multiply_loadings(
        self, Py_ssize_t k, const int* features, Py_ssize_t n_lanes, vec* work,
        const InterleavedMatrices* out,
    ) noexcept nogil:
        """As gather_covariance, but compute the submatrix from the loadings, copied to `work`."""
        cdef Py_ssize_t rank = self.rank
        cdef Py_ssize_t stride = rank | 1
        cdef Py_ssize_t i, lane
        cdef int[LANES] selected
        cdef MatrixView loadings = make_float64_view(
            &self.scatters[k, 0, 0], self.n_features, rank, rank
        )
        cdef RowSelection rows = RowSelection(&loadings, 0, n_lanes, &selected[0])
        for i in range(round_up(out.size, SQUARE_TILE)):
            for lane in range(n_lanes):
                selected[lane] = features[lane * (out.size + 1) + min(i, out.size - 1)]
            load_lanes(&rows, rank, &self.zeros[0], work + i * stride, 1)
        compute_interleaved_gram(work, rank, stride, out)
