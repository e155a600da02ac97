# Outputs that are functions of a row's distances on all columns, the excluded ones included.

@cython.final
cdef class ExcludedColumnResiduals:
    """The terms of the columns that a rule excludes. Let x be a row minus the (p,) `center`.

    The residuals r are x[residual_columns], with x[predictor_columns] @ slopes subtracted from the
    first d. Class k's distance gains ‖r·weights − offsets[:, k]‖². A row is a violation if |x|
    exceeds its entry of `tolerances` in any of the `constant_columns`.

    `slopes` is (n_predictors, d), `weights` is (n_residuals,), and `offsets` is (n_residuals, K).
    """

    cdef const double[::1] center
    cdef const Py_ssize_t[::1] predictor_columns, residual_columns, constant_columns
    cdef Py_ssize_t n_classes, n_regressed
    cdef const double[::1] slopes, weights
    cdef AlignedMemory offsets, tolerances

    def __cinit__(
        self, center, predictor_columns, slopes, residual_columns, weights, offsets,
        constant_columns, tolerances,
    ):
        self.center = center
        self.predictor_columns = predictor_columns
        self.residual_columns = residual_columns
        self.constant_columns = constant_columns
        self.n_classes = offsets.shape[1]
        self.n_regressed = slopes.shape[1]
        n_residuals = len(residual_columns)
        check_indices("predictor_columns", predictor_columns, len(center))
        check_indices("residual_columns", residual_columns, len(center))
        check_indices("constant_columns", constant_columns, len(center))
        check_range("len(residual_columns)", n_residuals, self.n_regressed, len(center))
        check_shape("slopes", slopes, (len(predictor_columns), self.n_regressed))
        check_shape("weights", weights, (n_residuals,))
        self.slopes = slopes.ravel()
        self.weights = weights
        self.offsets = copy_as_reals("offsets", offsets, n_residuals * self.n_classes)
        self.tolerances = copy_as_reals("tolerances", tolerances, len(constant_columns))

    cdef inline vec_f64 load_column(self, const RowSelection* rows, Py_ssize_t j) noexcept nogil:
        """Return rows[:, j] − center[j] in float64, for at most LANES consecutive rows."""
        cdef vec_f64 values = splat_f64(0)
        cdef int lane
        for lane in range(LANES):
            (<double*>&values)[lane] = read_entry(
                rows.matrix, rows.first + min(lane, rows.count - 1), j
            )
        return values - splat_f64(self.center[j])

    cdef uvec add_to_distances(
        self, const RowSelection* rows, vec_f64* residuals, vec* distances
    ) noexcept nogil:
        """Add the terms of at most LANES `rows` to `distances`. Return the mask of violations.

        `residuals` is scratch. It is float64 because, for an exact linear combination, a float32
        residual would be only rounding error.
        """
        cdef const real* offsets = <real*>self.offsets.data
        cdef uvec is_violation = splat_uint(0)
        cdef Py_ssize_t i, j, k
        cdef vec_f64 predictor
        cdef vec scaled, deviation
        for i in range(self.residual_columns.shape[0]):
            residuals[i] = self.load_column(rows, self.residual_columns[i])
        for j in range(self.predictor_columns.shape[0]):
            predictor = self.load_column(rows, self.predictor_columns[j])
            for i in range(self.n_regressed):
                residuals[i] -= predictor * splat_f64(self.slopes[j * self.n_regressed + i])
        for i in range(self.residual_columns.shape[0]):
            scaled = from_f64(residuals[i] * splat_f64(self.weights[i]))
            for k in range(self.n_classes):
                deviation = scaled - splat(offsets[i * self.n_classes + k])
                distances[k * TILE_VECTORS] += deviation * deviation
        for i in range(self.constant_columns.shape[0]):
            deviation = vec_abs(from_f64(self.load_column(rows, self.constant_columns[i])))
            is_violation |= vec_less(splat((<real*>self.tolerances.data)[i]), deviation)
        return is_violation


@cython.final
cdef class DistanceOutputScorer(WrapperScorer):
    """Its DISTANCES are `transform` applied to those of `inner` plus the terms of `residuals`.

    Either may be None. In a row that violates a constant column, the result is at most
    `violation_limit`.
    """

    cdef ExcludedColumnResiduals residuals
    cdef DistanceTransform transform
    cdef real violation_limit

    def __cinit__(
        self, inner, ExcludedColumnResiduals residuals, DistanceTransform transform,
        double violation_limit,
    ):
        self.residuals = residuals
        self.transform = transform
        self.violation_limit = violation_limit
        if transform is not None:
            check_equal("transform.n_classes", transform.n_classes, self.n_classes)
        if residuals is not None:
            check_equal("residuals.n_classes", residuals.n_classes, self.n_classes)
            check_shape("residuals.center", residuals.center, (self.n_features,))
        self.set_row_cost(
            self.n_classes * (100 + (0 if residuals is None else 2 * self.n_features))
        )
        self.add_inner_cost(0)

    cdef Py_ssize_t get_own_work_size(
        self, const ScoringJob* job, Py_ssize_t n_rows
    ) noexcept nogil:
        # A vec_f64 for each residual, which takes at most two vectors
        return 0 if self.residuals is None else 2 * self.residuals.residual_columns.shape[0]

    cdef void score_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        cdef ScoringJob inner_job = self.make_inner_job(job, rows.count)
        cdef Py_ssize_t tile_index, start, k, i
        cdef vec limit = splat(self.violation_limit)
        cdef uvec[TILE_VECTORS] is_violation
        cdef vec* tile
        cdef RowSelection lane_rows
        cdef int v, n_vectors
        self.score_inner_block(job, &inner_job, rows)
        for tile_index in range(ceil_div(rows.count, TILE_ROWS)):
            start = tile_index * TILE_ROWS
            tile = job.scores + tile_index * self.n_classes * TILE_VECTORS
            n_vectors = ceil_div(min(TILE_ROWS, rows.count - start), LANES)
            for v in range(0 if self.residuals is None else n_vectors):
                lane_rows = slice_rows(rows, start + v * LANES, LANES)
                is_violation[v] = self.residuals.add_to_distances(
                    &lane_rows, <vec_f64*>job.work, tile + v
                )
            if self.transform is not None:
                self.transform.transform_tile(tile, n_vectors)
            for v in range(0 if self.residuals is None else n_vectors):
                for k in range(self.n_classes):
                    i = k * TILE_VECTORS + v
                    tile[i] = vec_select(is_violation[v] & vec_less(limit, tile[i]), limit, tile[i])
