# The label that minimizes the expected cost. The negated expected costs replace the scores.

@cython.final
@cython.internal
cdef class CostScorer(WrapperScorer):
    """Built by Scorer.with_costs, which then calls pack_costs."""

    cdef AlignedMemory panels  # the negated costs, divided by the largest
    cdef Py_ssize_t n_outputs  # n_classes, padded to a multiple of PANEL_WIDTH

    def __cinit__(self, inner):
        self.n_outputs = round_up(self.n_classes, PANEL_WIDTH)
        self.set_row_cost(self.n_classes * self.n_outputs)
        self.add_inner_cost(0)

    cdef bint pack_costs(self, costs) except -1:
        """Pack the (K, K) `costs` in panels. Return whether they are valid."""
        cdef Buffer buffer = get_float_buffer(costs)
        if buffer is None or buffer.view.ndim != 2:
            return False
        cdef MatrixView matrix = buffer.as_matrix()
        cdef size_t n_classes = self.n_classes
        cdef size_t n_weights = (n_classes + 1) * self.n_outputs
        cdef size_t k, j, index
        cdef double max_cost = 0
        cdef double cost, factor
        if not self.n_classes == matrix.n_rows == matrix.n_columns:
            return False
        for k in range(n_classes):
            for j in range(n_classes):
                cost = read_entry(&matrix, k, j)
                if not 0 <= cost < INFINITY:
                    return False
                max_cost = max(max_cost, cost)
        factor = -1 / max_cost
        self.panels = allocate_aligned(n_weights, sizeof(real))
        cdef real* panels = <real*>self.panels.data
        memset(panels, 0, n_weights * sizeof(real))
        for k in range(n_classes):
            for j in range(n_classes):
                index = (j // PANEL_WIDTH * (n_classes + 1) + k + 1) * PANEL_WIDTH + j % PANEL_WIDTH
                panels[index] = <real>(read_entry(&matrix, k, j) * factor)
        return factor > -INFINITY

    cdef Py_ssize_t get_own_work_size(
        self, const ScoringJob* job, Py_ssize_t n_rows
    ) noexcept nogil:
        return TILE_VECTORS * (self.n_classes + PANEL_WIDTH)

    cdef void adapt_job(self, ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        job.output = PROBABILITIES

    cdef void score_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        cdef ScoringJob inner_job = self.make_inner_job(job, rows.count)
        cdef Py_ssize_t tile_size = self.n_classes * TILE_VECTORS
        cdef Py_ssize_t tile
        self.score_inner_block(job, &inner_job, rows)
        for tile in range(ceil_div(rows.count, TILE_ROWS)):
            self.compute_expected_costs(
                job.scores + tile * tile_size, min(TILE_ROWS, rows.count - tile * TILE_ROWS),
                job.work, job.work + tile_size,
            )

    cdef void compute_expected_costs(
        self, vec* scores, Py_ssize_t n_rows, vec* odds, vec* sums
    ) noexcept nogil:
        """Replace the tile `scores` with the negated expected costs, up to a factor for each row.

        `odds` and `sums` are scratch tiles, of K and PANEL_WIDTH columns.
        """
        cdef Py_ssize_t n_classes = self.n_classes
        cdef Py_ssize_t n_vectors = ceil_div(n_rows, LANES)
        cdef Py_ssize_t v, k, panel, i
        cdef const real* panels = <real*>self.panels.data
        cdef Argmax argmax
        cdef MacroKernelArgs args = make_macro_kernel_args(odds, 0, 0)
        args.totals = sums
        args.n_rows = n_rows
        # The odds against the most probable class are proportional to the probabilities.
        for v in range(n_vectors):
            argmax = find_argmax(scores + v, n_classes, PROBABILITIES)
            for k in range(n_classes):
                odds[k * TILE_VECTORS + v] = vec_exp(scores[k * TILE_VECTORS + v] - argmax.score)
            odds[v] = vec_select(argmax.is_valid, odds[v], splat(NAN))
        for panel in range(self.n_outputs // PANEL_WIDTH):
            for i in range(PANEL_WIDTH * TILE_VECTORS):
                sums[i] = splat(0)
            multiply_panel_by_block(
                &args, panels + panel * (n_classes + 1) * PANEL_WIDTH, n_classes, 0, ACCUMULATE,
                False,
            )
            for k in range(min(<Py_ssize_t>PANEL_WIDTH, n_classes - panel * PANEL_WIDTH)):
                for v in range(n_vectors):
                    i = (panel * PANEL_WIDTH + k) * TILE_VECTORS + v
                    # A class with a prior of 0 keeps its score of −∞, so it is never predicted.
                    scores[i] = sums[k * TILE_VECTORS + v] + vec_select(
                        vec_equal(scores[i], splat(-INFINITY)), scores[i], splat(0)
                    )
