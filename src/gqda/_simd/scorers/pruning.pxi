# Labels by partial distance search. A partial sum of squares only grows, so it gives an upper bound
# on a class's score, and a class whose bound is below another's final score is pruned. Completed
# sums are accumulated in the usual order, so the labels are exactly those of the full scores.

cdef enum:
    PRUNING_MIN_ROWS = 64  # in a batch
    PRUNING_BLOCK_ROWS = 768  # enough that the active rows of each class fill tiles


cdef struct PruningState:
    MatrixView X  # the rows of the block, row-major
    vec* distances  # a block of the partial sums
    vec* scores  # a block of the corresponding scores
    vec* work  # scratch for the distance kernel
    vec* sums  # (n_rows,) reals: one class's partial sums for the active rows
    real* max_scores  # (n_rows,): the largest final score so far
    int* likely_classes  # (n_rows,): the classes to complete first
    int* active_rows  # the rows in which the current class is being extended


@cython.final
cdef class PruningScorer(GaussianScorer):
    """A GaussianScorer that prunes for LABELS. It is faster with several classes and large p."""

    cdef DenseDistanceKernel dense_kernel

    def __cinit__(self, DenseDistanceKernel kernel not None, *args, **kwargs):
        self.dense_kernel = kernel

    cdef bint should_prune(self, const ScoringJob* job) noexcept nogil:
        return not USES_BLAS and job.output == LABELS and job.X.n_rows >= PRUNING_MIN_ROWS

    cdef Py_ssize_t get_block_rows(self, const ScoringJob* job) noexcept nogil:
        cdef Py_ssize_t kernel_rows = self.dense_kernel.block_rows
        cdef Py_ssize_t max_rows = (1 << 19) // (self.n_features + 2 * self.n_classes)
        if not self.should_prune(job):
            return kernel_rows
        return kernel_rows * max(1, min(PRUNING_BLOCK_ROWS, max_rows) // kernel_rows)

    cdef inline Py_ssize_t get_kernel_work_size(self) noexcept nogil:
        return round_to_cache_lines(self.dense_kernel.get_work_size(self.dense_kernel.block_rows))

    cdef Py_ssize_t get_work_size(self, const ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        if not self.should_prune(job):
            return GaussianScorer.get_work_size(self, job, n_rows)
        # The distances, five arrays with a value for each row, and a row-major copy of the rows
        return self.get_kernel_work_size() + get_column_size(n_rows) * (
            self.n_classes + 5 + (0 if is_row_major(&job.X) else 2 * self.n_features)
        )

    cdef void score_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        if not self.should_prune(job):
            GaussianScorer.score_block(self, job, rows)
            return
        cdef const PackedMatrices* packed = &self.dense_kernel.packed
        cdef Py_ssize_t n_panels = packed.n_panels
        cdef Py_ssize_t n_initial = max(1, n_panels * 3 // 8)  # panels computed for every class
        cdef Py_ssize_t column_size = get_column_size(rows.count)
        cdef Py_ssize_t k, n_active
        cdef vec* radii = job.work if packed.inverse_stds else NULL
        cdef PruningState state
        state.scores = job.scores
        state.work = job.work + column_size
        state.distances = state.work + self.get_kernel_work_size()
        state.sums = state.distances + column_size * self.n_classes
        state.max_scores = <real*>(state.sums + column_size)
        state.likely_classes = <int*>(state.sums + 2 * column_size)
        state.active_rows = <int*>(state.sums + 3 * column_size)
        if radii:
            memset(radii, 0, column_size * sizeof(vec))
        self.record_fast_paths(job, rows)
        compute_dense_tiled(
            packed, rows, packed.centers, 0, n_initial, state.work, state.distances, radii
        )
        if self.find_likely_classes(&state, rows.count, <double>count_inputs(packed, n_initial)):
            job.fast_paths |= PRUNING
            state.X = ensure_row_major(rows, <char*>(state.sums + 4 * column_size))
            self.convert_distances(state.distances, NULL, state.scores, rows.count)
            for k in range(self.n_classes):
                n_active = self.select_likely_rows(&state, k)
                self.extend_class(&state, k, n_active, n_initial, n_panels)
            for k in range(self.n_classes):
                self.prune_class(&state, k, n_initial)
            if self.error_bound is None:
                return
        else:
            compute_dense_tiled(
                packed, rows, packed.centers, n_initial, n_panels, state.work, state.distances, NULL
            )
        # The error bound also holds with a partial sum: it is too low, and its class is not best.
        self.convert_distances(state.distances, radii, state.scores, rows.count)

    cdef bint find_likely_classes(
        self, PruningState* state, Py_ssize_t n_rows, double n_summed
    ) noexcept nogil:
        """Set state.likely_classes by extrapolating the sums over the first `n_summed` features.

        Returns whether pruning should be faster: whether over 40% of the (row, class) pairs are
        expected to be pruned within four fifths of the features.
        """
        cdef Py_ssize_t n_classes = self.n_classes
        cdef Py_ssize_t vector, k
        cdef vec final_factor = splat(self.n_features / n_summed)
        # A sum of few terms is noisy and overstates the gaps, so the 24 discounts it.
        cdef vec pruning_factor = splat(0.8 * self.n_features / (n_summed + 24))
        cdef vec max_score, argmax, score, lane_counts
        cdef const vec* distances
        cdef double n_prunable = 0
        cdef int lane
        for vector in range(ceil_div(n_rows, LANES)):
            distances = locate_vector(state.distances, n_classes, vector * LANES)
            max_score = splat(-INFINITY)
            argmax = splat(0)
            lane_counts = splat(0)
            for k in range(n_classes):
                score = self.transform.compute_score(k, distances[k * TILE_VECTORS] * final_factor)
                argmax = vec_select(vec_less(max_score, score), splat(k), argmax)
                max_score = vec_max(max_score, score)
            for k in range(n_classes):
                score = self.transform.compute_score(
                    k, distances[k * TILE_VECTORS] * pruning_factor
                )
                lane_counts += vec_select(vec_less(score, max_score), splat(1), splat(0))
            for lane in range(LANES):
                state.likely_classes[vector * LANES + lane] = <int>(<real*>&argmax)[lane]
                state.max_scores[vector * LANES + lane] = <real>-INFINITY
                n_prunable += (<real*>&lane_counts)[lane]
        return n_prunable > 0.4 * n_rows * n_classes

    cdef Py_ssize_t select_likely_rows(self, PruningState* state, Py_ssize_t k) noexcept nogil:
        """Set state.active_rows to the rows whose likely class is k, and return their number."""
        cdef Py_ssize_t n_active = 0
        cdef Py_ssize_t i
        for i in range(state.X.n_rows):
            state.active_rows[n_active] = <int>i
            n_active += state.likely_classes[i] == k
        return n_active

    cdef void prune_class(self, PruningState* state, Py_ssize_t k, Py_ssize_t panel) noexcept nogil:
        """Extend class k from `panel`, an eighth at a time, in the rows where it may be best."""
        cdef Py_ssize_t n_panels = self.dense_kernel.packed.n_panels
        cdef Py_ssize_t panel_step = max(2, ceil_div(n_panels, 8))
        cdef Py_ssize_t n_active = 0
        cdef Py_ssize_t i, row, n_retained
        cdef real tolerance = <real>(1e-5 if IS_FLOAT32 else 1e-13)
        cdef real abs_intercept = <real>fabs(self.transform.intercepts[k])
        cdef real max_score
        if abs_intercept == INFINITY:  # the prior is 0
            return
        for i in range(state.X.n_rows):
            state.active_rows[n_active] = <int>i
            n_active += state.likely_classes[i] != k
        while n_active and panel < n_panels:
            n_retained = 0
            for i in range(n_active):
                row = state.active_rows[i]
                state.active_rows[n_retained] = <int>row
                max_score = state.max_scores[row]
                n_retained += not (
                    locate_element(state.scores, self.n_classes, row, k)[0]
                    < max_score - tolerance * (<real>fabs(max_score) + abs_intercept)
                )
            n_active = n_retained
            self.extend_class(state, k, n_active, panel, min(panel + panel_step, n_panels))
            panel += panel_step

    cdef void extend_class(
        self, PruningState* state, Py_ssize_t k, Py_ssize_t n_active, Py_ssize_t first_panel,
        Py_ssize_t stop_panel,
    ) noexcept nogil:
        """Add a range of panels to class k's sums in the active rows, and update their scores."""
        cdef const PackedMatrices* packed = &self.dense_kernel.packed
        cdef RowSelection rows = RowSelection(&state.X, 0, n_active, state.active_rows)
        cdef Py_ssize_t n_classes = self.n_classes
        cdef Py_ssize_t i, row
        cdef real* values = <real*>state.sums
        for i in range(round_up(n_active, LANES)):
            row = state.active_rows[min(i, n_active - 1)]
            values[i] = locate_element(state.distances, n_classes, row, k)[0]
        extend_partial_sums(packed, &rows, k, first_panel, stop_panel, state.work, state.sums)
        for i in range(n_active):
            locate_element(state.distances, n_classes, state.active_rows[i], k)[0] = values[i]
        for i in range(ceil_div(n_active, LANES)):
            state.sums[i] = self.transform.compute_score(k, state.sums[i])
        for i in range(n_active):
            row = state.active_rows[i]
            locate_element(state.scores, n_classes, row, k)[0] = values[i]
            if stop_panel == packed.n_panels and values[i] > state.max_scores[row]:
                state.max_scores[row] = values[i]


cdef MatrixView ensure_row_major(const RowSelection* rows, char* buffer) noexcept nogil:
    """Return a row-major view of `rows`, for fast gathering. If needed, copy them to `buffer`."""
    cdef MatrixView X = rows.matrix[0]
    cdef Py_ssize_t itemsize = get_itemsize(&X)
    cdef Py_ssize_t start, i, j
    cdef char* source
    X.data = get_row_address(rows, 0)
    X.n_rows = rows.count
    if is_row_major(&X):
        return X
    for start in range(0, X.n_rows, 16):
        for j in range(X.n_columns):
            for i in range(start, min(start + 16, X.n_rows)):
                source = X.data + i * X.row_stride + j * X.column_stride
                if X.is_float32:
                    (<float*>buffer)[i * X.n_columns + j] = (<float*>source)[0]
                else:
                    (<double*>buffer)[i * X.n_columns + j] = (<double*>source)[0]
    return MatrixView(buffer, X.n_rows, X.n_columns, X.n_columns * itemsize, itemsize, X.is_float32)
