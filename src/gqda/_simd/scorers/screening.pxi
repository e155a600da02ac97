# The base of the screening rules, which select features for each row and each pair of classes.
#
# With T = scale·D + log|S| + offset on those features, the statistic is G = T_b − T_a. The margin
# of a over b is G/2 + log(π_a/π_b). A class's score is its smallest margin, capped at 0.

from libc.string cimport memchr


cdef struct PairwiseResult:
    # The comparison of classes a and b for LANES rows. Without a trace only `statistic` is needed.
    vec statistic  # G; NaN if the row cannot be scored
    vec distance_difference  # D_b − D_a
    vec log_det_difference  # log|S_b| − log|S_a|
    int* features  # (LANES, screen_size + 1): the selected features, and one scratch entry


cdef struct ScreeningTrace:
    # For each row and class, the comparison with the competing class of the smallest margin
    double* margins  # (n, K), without the class's own log prior
    Py_ssize_t* competitors  # (n, K)
    double* differences  # (n, K, 2): the competitor's distance and log|S|, minus the class's
    Py_ssize_t* features  # (n, K, screen_size)


cdef inline Py_ssize_t find_lane_argmax(
    const vec* scores, Py_ssize_t n_classes, Py_ssize_t lane
) noexcept nogil:
    """Return the first class with the largest of the `scores` in `lane`."""
    cdef const real* lane_scores = <const real*>scores + lane
    cdef Py_ssize_t argmax = 0
    cdef Py_ssize_t k
    for k in range(1, n_classes):
        if lane_scores[k * TILE_ROWS] > lane_scores[argmax * TILE_ROWS]:
            argmax = k
    return argmax


cdef class ScreeningScorer(Scorer):
    """A subclass calls init_rule, and implements prepare_block and compare_classes."""

    cdef Py_ssize_t screen_size
    cdef const double[::1] log_priors, scales, offsets

    cdef init_rule(self, Py_ssize_t screen_size, log_priors, scales, offsets):
        """Set the number of selected features and the (K,) parameters, after the sizes."""
        check_range("screen_size", screen_size, 1, self.n_features)
        check_shape("log_priors", log_priors, (self.n_classes,))
        check_shape("scales", scales, (self.n_classes,))
        check_shape("offsets", offsets, (self.n_classes,))
        self.screen_size = screen_size
        self.log_priors = log_priors
        self.scales = scales
        self.offsets = offsets

    cdef inline Py_ssize_t get_base_work_size(self) noexcept nogil:
        """Return the leading vectors of job.work that hold the features and a flag per class."""
        return self.screen_size + 1 + ceil_div(self.n_classes, sizeof(vec))

    cdef void prepare_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        """Compute what all pairs of classes share for the block `rows`, and record fast paths."""

    cdef void compare_classes(
        self, const ScoringJob* job, const RowSelection* rows, Py_ssize_t start, Py_ssize_t a,
        Py_ssize_t b, PairwiseResult* result,
    ) noexcept nogil:
        """Fill `result` for classes a and b, on rows[start : start + LANES]."""

    cdef void score_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        # A score can only decrease with further comparisons. So for LABELS a row is decided once
        # its best class has been compared with all others, and the other scores are upper bounds.
        cdef Py_ssize_t n_classes = self.n_classes
        cdef Py_ssize_t vector, start, k, lane
        cdef char* is_final = <char*>(job.work + self.screen_size + 1)
        cdef vec* scores
        cdef vec nan_guard
        self.prepare_block(job, rows)
        for vector in range(ceil_div(rows.count, LANES)):
            start = vector * LANES
            scores = locate_vector(job.scores, n_classes, start)
            nan_guard = splat(0)
            for k in range(n_classes):
                scores[k * TILE_VECTORS] = splat(0 if self.log_priors[k] > -INFINITY else -INFINITY)
                is_final[k] = False
            if job.output == LABELS and n_classes > LANES:
                for lane in range(min(LANES, rows.count - start)):
                    k = find_lane_argmax(scores, n_classes, lane)
                    while not is_final[k]:
                        nan_guard += self.finalize_class(job, rows, start, k, is_final)
                        k = find_lane_argmax(scores, n_classes, lane)
                if memchr(is_final, False, n_classes):
                    job.fast_paths |= EARLY_STOP
            else:
                for k in range(n_classes - 1):
                    nan_guard += self.finalize_class(job, rows, start, k, is_final)
            scores[0] += nan_guard

    @cython.final
    cdef inline vec finalize_class(
        self, const ScoringJob* job, const RowSelection* rows, Py_ssize_t start, Py_ssize_t k,
        char* is_final,
    ) noexcept nogil:
        """Compare class k with each class that is not final, on rows[start : start + LANES].

        Updates job.scores. Returns 0, or NaN in the lanes where a comparison failed.
        """
        cdef vec* scores = locate_vector(job.scores, self.n_classes, start)
        cdef RowSelection lane_rows = slice_rows(rows, start, LANES)
        cdef Py_ssize_t competitor, a, b
        cdef PairwiseResult result
        cdef vec nan_guard = splat(0)
        cdef vec margin
        result.features = <int*>job.work
        is_final[k] = True
        for competitor in range(self.n_classes):
            a = min(k, competitor)
            b = max(k, competitor)
            if is_final[competitor] or self.log_priors[a] == self.log_priors[b] == -INFINITY:
                continue
            self.compare_classes(job, rows, start, a, b, &result)
            nan_guard += result.statistic - result.statistic
            margin = result.statistic * splat(0.5) + splat(self.log_priors[a] - self.log_priors[b])
            scores[a * TILE_VECTORS] = vec_min(scores[a * TILE_VECTORS], margin)
            scores[b * TILE_VECTORS] = vec_min(scores[b * TILE_VECTORS], -margin)
            if job.trace:
                self.update_trace(<ScreeningTrace*>job.trace, &lane_rows, a, b, 1, &result)
                self.update_trace(<ScreeningTrace*>job.trace, &lane_rows, b, a, -1, &result)
        return nan_guard

    cdef void update_trace(
        self, ScreeningTrace* trace, const RowSelection* rows, Py_ssize_t k, Py_ssize_t competitor,
        double sign, const PairwiseResult* result,
    ) noexcept nogil:
        """Record `result` for class k where its margin is smallest. `sign` is −1 if k is b."""
        cdef Py_ssize_t size = self.screen_size
        cdef Py_ssize_t lane, i, j
        cdef double margin
        for lane in range(rows.count):
            i = (rows.first + lane) * self.n_classes + k
            margin = sign * (<real*>&result.statistic)[lane] / 2 - self.log_priors[competitor]
            # A failed comparison takes precedence, so that the error can name its features.
            if margin < trace.margins[i] or margin != margin or trace.competitors[i] == k:
                trace.margins[i] = margin
                trace.competitors[i] = competitor
                trace.differences[2 * i] = sign * (<real*>&result.distance_difference)[lane]
                trace.differences[2 * i + 1] = sign * (<real*>&result.log_det_difference)[lane]
                for j in range(size):
                    trace.features[i * size + j] = result.features[lane * (size + 1) + j]

    def score_with_trace(
        self, X, scores, Py_ssize_t[:, ::1] competitors not None,
        double[:, :, ::1] differences not None, Py_ssize_t[:, :, ::1] features not None,
        int n_threads=1,
    ):
        """As `score` for SCORES, and also fill the arrays that ScreeningTrace describes."""
        cdef Buffer buffer = get_buffer(X)
        cdef ScoringJob job
        _out_buffer = self.init_job(&job, buffer.as_matrix(), SCORES, scores)
        shape = (job.X.n_rows, self.n_classes)
        check_shape("competitors", competitors, shape)
        check_shape("differences", differences, (*shape, 2))
        check_shape("features", features, (*shape, self.screen_size))
        if not job.X.n_rows:
            return -1
        np.asarray(competitors)[:] = np.arange(self.n_classes)
        differences[:] = 0
        features[:] = 0
        cdef double[:, ::1] margins = np.zeros(shape)
        cdef ScreeningTrace trace = ScreeningTrace(
            &margins[0, 0], &competitors[0, 0], &differences[0, 0, 0], &features[0, 0, 0]
        )
        job.trace = &trace
        return self.run_job(&job, n_threads)
