# The rules that use all features: a class's score is a ScoreTransform of its distance.

cdef class GaussianScorer(Scorer):
    """`intercepts`, `slopes` and `degrees_of_freedom` are those of the ScoreTransform.

    Given an `error_bound`, LABELS fails for a row whose label the rounding error could change.
    """

    cdef DistanceKernel kernel
    cdef ScoreTransform transform
    cdef RoundingErrorBound error_bound

    def __cinit__(
        self, DistanceKernel kernel not None, intercepts, slopes, degrees_of_freedom=None,
        RoundingErrorBound error_bound=None,
    ):
        self.kernel = kernel
        self.transform = ScoreTransform(intercepts, slopes, degrees_of_freedom)
        self.error_bound = error_bound
        self.n_classes = kernel.n_classes
        self.n_features = kernel.n_features
        check_equal("the number of outputs of kernel", kernel.get_output_count(), self.n_classes)
        check_equal("len(intercepts)", len(intercepts), self.n_classes)
        if error_bound is not None:
            check_equal("error_bound.n_classes", error_bound.n_classes, self.n_classes)
        self.calls_blas = USES_BLAS
        self.set_row_cost(kernel.row_multiplications)

    cdef bint should_prune(self, const ScoringJob* job) noexcept nogil:
        return False

    cdef Py_ssize_t get_block_rows(self, const ScoringJob* job) noexcept nogil:
        return self.kernel.block_rows

    cdef Py_ssize_t get_work_size(self, const ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        return self.kernel.get_work_size(n_rows) + ceil_div(n_rows, LANES)

    cdef void score_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        cdef vec* radii = NULL
        self.record_fast_paths(job, rows)
        if job.output == LABELS and self.error_bound is not None:
            radii = job.work + self.kernel.get_work_size(rows.count)
            memset(radii, 0, ceil_div(rows.count, LANES) * sizeof(vec))
            self.kernel.compute_distances_and_radii(rows, job.work, job.scores, radii)
        else:
            self.kernel.compute_distances(rows, NULL, job.work, job.scores)
        if job.output != DISTANCES:
            self.convert_distances(job.scores, radii, job.scores, rows.count)

    @cython.final
    cdef inline void record_fast_paths(
        self, ScoringJob* job, const RowSelection* rows
    ) noexcept nogil:
        if is_rowwise(rows):
            job.fast_paths |= ROWWISE
        # A float32 scorer has an error bound only when it decides the labels of a float64 model.
        if IS_FLOAT32 and job.output == LABELS and self.error_bound is not None:
            job.fast_paths |= MIXED_PRECISION

    @cython.final
    cdef void convert_distances(
        self, const vec* distances, const vec* radii, vec* scores, Py_ssize_t n_rows
    ) noexcept nogil:
        """Fill the block `scores` from the block `distances`. Given `radii`, near ties get NaN."""
        cdef Py_ssize_t n_classes = self.n_classes
        cdef Py_ssize_t vector, offset, k
        cdef vec nan_guard = splat(0)
        for vector in range(ceil_div(n_rows, LANES)):
            offset = locate_vector(scores, n_classes, vector * LANES) - scores
            if radii and self.error_bound is not None:
                nan_guard = self.error_bound.flag_near_ties(
                    self.transform, distances + offset, radii[vector]
                )
            for k in range(n_classes):
                scores[offset + k * TILE_VECTORS] = self.transform.compute_score(
                    k, distances[offset + k * TILE_VECTORS]
                )
            scores[offset] += nan_guard


@cython.final
cdef class ScoreDifferenceScorer(Scorer):
    """Replaces `full` with the cheaper `form`, whose scores differ by a term common to all classes.

    `form` gives the probabilities, and the labels that its error bound decides. `full` gives the
    other outputs, and the labels of near ties.
    """

    cdef GaussianScorer full, form
    cdef bint is_linear

    def __cinit__(self, GaussianScorer full not None, GaussianScorer form not None):
        cdef int output
        check_equal("form.n_classes", form.n_classes, full.n_classes)
        check_equal("form.n_features", form.n_features, full.n_features)
        self.n_classes = full.n_classes
        self.n_features = full.n_features
        self.full = full
        self.form = form
        self.calls_blas = USES_BLAS
        self.is_linear = not isinstance(form.kernel, DenseDistanceKernel)
        for output in range(N_OUTPUTS):
            if is_shift_invariant(<Output>output):
                self.row_nanoseconds[output] = form.row_nanoseconds[output]
            else:
                self.row_nanoseconds[output] = full.row_nanoseconds[output]

    cdef inline bint should_use_form(self, const ScoringJob* job) noexcept nogil:
        if job.output == LABELS and self.form.error_bound is not None and not self.is_linear:
            # The error bound costs about 4p + 15K multiplications, and the forms save p²/2.
            if self.n_features * (self.n_features - 8) < 30 * self.n_classes:
                return False
        return is_shift_invariant(job.output) and not self.full.should_prune(job)

    cdef Py_ssize_t get_block_rows(self, const ScoringJob* job) noexcept nogil:
        if self.should_use_form(job):
            return self.form.get_block_rows(job)
        return self.full.get_block_rows(job)

    cdef Py_ssize_t get_work_size(self, const ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        if not self.should_use_form(job):
            return self.full.get_work_size(job, n_rows)
        cdef Py_ssize_t rescoring_size = 0
        if job.output == LABELS:
            rescoring_size = TILE_VECTORS * self.n_classes + self.full.get_work_size(
                job, n_rows if USES_BLAS else LANES
            )
        return max(self.form.get_work_size(job, n_rows), rescoring_size)

    cdef void score_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        cdef Py_ssize_t vector
        cdef vec* scores
        cdef RowSelection lane_rows
        if not self.should_use_form(job):
            self.full.score_block(job, rows)
            return
        job.fast_paths |= LINEAR_FORM if self.is_linear else QUADRATIC_FORMS
        self.form.score_block(job, rows)
        if job.output != LABELS or self.form.error_bound is None:
            return
        for vector in range(ceil_div(rows.count, LANES)):
            scores = locate_vector(job.scores, self.n_classes, vector * LANES)
            if not vec_any(~vec_equal(scores[0], scores[0])):
                continue
            if USES_BLAS:  # its rounding depends on the block, so the whole block is rescored
                job.fast_paths |= NEAR_TIE
                self.full.score_block(job, rows)
                return
            lane_rows = slice_rows(rows, vector * LANES, LANES)
            self.rescore_near_ties(job, &lane_rows, scores)

    cdef void rescore_near_ties(
        self, ScoringJob* job, const RowSelection* rows, vec* scores
    ) noexcept nogil:
        """For at most LANES `rows`, replace `scores` with those of `full` where they are NaN."""
        cdef uvec is_decided = vec_equal(scores[0], scores[0])
        cdef ScoringJob full_job = job[0]
        cdef Py_ssize_t k
        if job.unscored_mask and has_nan_in_every_row(rows):
            return
        job.fast_paths |= NEAR_TIE
        full_job.scores = job.work
        full_job.work = job.work + TILE_VECTORS * self.n_classes
        self.full.score_block(&full_job, rows)
        for k in range(self.n_classes):
            scores[k * TILE_VECTORS] = vec_select(
                is_decided, scores[k * TILE_VECTORS], full_job.scores[k * TILE_VECTORS]
            )
