# The screening rule that selects the group of consecutive features with the largest |G|.

@cython.final
cdef class SubgroupScorer(ScreeningScorer):
    """`kernel` computes a distance for each class and group, and `log_dets` is (K, n_groups)."""

    cdef DenseDistanceKernel kernel
    cdef const double[:, ::1] log_dets

    def __cinit__(self, DenseDistanceKernel kernel not None, log_dets, log_priors, scales, offsets):
        self.n_classes = kernel.n_classes
        self.n_features = kernel.n_features
        check_shape("log_dets", log_dets, (self.n_classes, kernel.packed.n_groups))
        self.kernel = kernel
        self.log_dets = log_dets
        self.init_rule(kernel.packed.group_size, log_priors, scales, offsets)
        self.calls_blas = USES_BLAS
        self.set_row_cost(
            kernel.row_multiplications + 5.0 * kernel.get_output_count() * self.n_classes
        )

    cdef Py_ssize_t get_block_rows(self, const ScoringJob* job) noexcept nogil:
        return self.kernel.block_rows

    cdef inline Py_ssize_t get_distances_size(self, Py_ssize_t n_rows) noexcept nogil:
        return get_column_size(n_rows) * self.kernel.get_output_count()

    cdef Py_ssize_t get_work_size(self, const ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        return (
            self.get_base_work_size() + self.get_distances_size(n_rows)
            + self.kernel.get_work_size(n_rows)
        )

    cdef void prepare_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        cdef vec* distances = job.work + self.get_base_work_size()
        if is_rowwise(rows):
            job.fast_paths |= ROWWISE
        self.kernel.compute_distances(
            rows, NULL, distances + self.get_distances_size(rows.count), distances
        )

    cdef void compare_classes(
        self, const ScoringJob* job, const RowSelection* rows, Py_ssize_t start, Py_ssize_t a,
        Py_ssize_t b, PairwiseResult* result,
    ) noexcept nogil:
        cdef Py_ssize_t n_groups = self.kernel.packed.n_groups
        cdef Py_ssize_t group, i, j, lane
        cdef const vec* distances = locate_vector(
            job.work + self.get_base_work_size(), self.kernel.get_output_count(), start
        )
        cdef const vec* distances_a = distances + a * n_groups * TILE_VECTORS
        cdef const vec* distances_b = distances + b * n_groups * TILE_VECTORS
        cdef vec scale_a = splat(self.scales[a])
        cdef vec scale_b = splat(self.scales[b])
        cdef vec selected_statistic = splat(0)
        cdef vec selected_group = splat(0)
        cdef vec magnitude = splat(0)
        cdef vec statistic, difference
        cdef double offset = self.offsets[b] - self.offsets[a]
        cdef uvec is_larger
        for group in range(n_groups):
            i = group * TILE_VECTORS
            statistic = scale_b * distances_b[i] - scale_a * distances_a[i] + splat(
                self.log_dets[b, group] - self.log_dets[a, group] + offset
            )
            magnitude += distances_a[i] + distances_b[i]
            is_larger = vec_less(vec_abs(selected_statistic), vec_abs(statistic))
            selected_statistic = vec_select(is_larger, statistic, selected_statistic)
            selected_group = vec_select(is_larger, splat(group), selected_group)
        result.statistic = vec_select(
            is_gap_resolved(vec_abs(selected_statistic), magnitude), selected_statistic, splat(NAN)
        )
        if not job.trace:
            return
        for lane in range(LANES):
            group = <Py_ssize_t>(<real*>&selected_group)[lane]
            difference = distances_b[group * TILE_VECTORS] - distances_a[group * TILE_VECTORS]
            (<real*>&result.distance_difference)[lane] = (<real*>&difference)[lane]
            (<real*>&result.log_det_difference)[lane] = <real>(
                self.log_dets[b, group] - self.log_dets[a, group]
            )
            for j in range(self.screen_size):
                result.features[lane * (self.screen_size + 1) + j] = <int>(
                    self.kernel.group_starts[group] + j
                )
