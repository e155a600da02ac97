# Distances under a shared covariance B, with a low-rank update for each class.
#
# With x the row and m the class mean, both relative to a center, and precision product B⁻¹m,
#
#     scale · D = xᵀB⁻¹x − 2 (B⁻¹m)·(x − m/2) − Σᵢ (1 − 1/ratioᵢ) (directionᵢ·(x − m))²
#
# The shared term xᵀB⁻¹x is computed once for each center. The others come from projections of x.


cdef struct TermGroup:
    # Projections about one center: first linear terms, then the directions, each in class order
    Projection projection
    const double* center
    const Py_ssize_t* classes  # (n_terms,): the class of each term
    Py_ssize_t n_linear_terms
    Py_ssize_t n_terms


cdef inline void add_term_group(
    const TermGroup* group, vec shared_term, const vec* y, vec* sums
) noexcept nogil:
    """Combine the group's projections `y` of LANES rows into their classes' `sums`."""
    cdef const Py_ssize_t* classes = group.classes
    cdef Py_ssize_t n_terms = group.n_terms
    cdef Py_ssize_t k, i
    cdef vec squares
    for i in range(group.n_linear_terms):
        sums[classes[i] * TILE_VECTORS] = shared_term + y[i * TILE_VECTORS]
    i = group.n_linear_terms
    while i < n_terms:
        k = classes[i]
        squares = splat(0)
        while i < n_terms and classes[i] == k:
            squares += y[i * TILE_VECTORS] * y[i * TILE_VECTORS]
            i += 1
        sums[k * TILE_VECTORS] -= squares


@cython.final
cdef class LowRankDistanceKernel(DistanceKernel):
    """Computes the distance of class k about the mean of class center_classes[k].

    `shared` is the kernel of B, with a single class. If it is None, the shared term is omitted,
    which shifts every scale · D equally. `means` and `precision_products` are (K, p), `scales` is
    (K,), `directions` (K, r, p) and `ratios` (K, r). Given the (p,) `stds`, radii are computed
    about the first center.
    """

    cdef DistanceKernel shared
    cdef const double[:, ::1] means
    cdef const Py_ssize_t[::1] term_classes
    cdef AlignedMemory inverse_scales, inverse_stds, group_memory, weight_memory
    cdef TermGroup* groups
    cdef Py_ssize_t n_groups
    cdef Projection largest_projection

    def __cinit__(
        self, DistanceKernel shared, means, center_classes, scales,
        const double[:, ::1] precision_products not None, directions, ratios, stds=None,
    ):
        self.shared = shared
        self.means = means
        self.n_classes, self.n_features = means.shape
        center_classes = np.array(center_classes, dtype=np.intp)
        rank = ratios.shape[1]
        check_range("means.size", means.size, 1)
        check_shape("precision_products", precision_products, means.shape)
        check_shape("directions", directions, (self.n_classes, rank, self.n_features))
        check_shape("ratios", ratios, (self.n_classes, rank))
        check_shape("center_classes", center_classes, (self.n_classes,))
        check_indices("center_classes", center_classes, self.n_classes)
        if shared is not None:
            check_equal("shared.n_classes", shared.n_classes, 1)
            check_equal("shared.n_features", shared.n_features, self.n_features)

        self.inverse_scales = copy_as_reals("scales", 1 / scales, self.n_classes)
        # Term 0 of a class is its linear term, and term i + 1 is its direction i.
        classes, term_indices = np.nonzero(np.c_[np.ones(self.n_classes, bool), ratios > 1])
        order = np.lexsort((term_indices > 0, center_classes[classes]))
        classes = classes[order]
        term_indices = term_indices[order]
        self.term_classes = classes
        self.plan_groups(center_classes[classes], term_indices)
        self.pack_groups(term_indices, precision_products, directions, np.sqrt(1 - 1 / ratios))
        self.block_rows = self.choose_block_rows()
        if stds is not None:
            self.inverse_stds = copy_as_reals("stds", 1 / stds, self.n_features)
            self.groups[0].projection.inverse_stds = <real*>self.inverse_stds.data

    cdef plan_groups(self, term_centers, term_indices):
        """Split the terms, sorted by `term_centers`, into groups, and allocate their weights."""
        cdef Py_ssize_t n_weights = 0
        cdef Py_ssize_t i
        cdef TermGroup* group
        edges = [0, *(np.flatnonzero(np.diff(term_centers)) + 1), len(term_centers)]
        n_centers = len(edges) - 1
        ranges = [
            (start, min(start + MAX_PROJECTION_OUTPUTS, edges[i + 1]))
            for i in range(n_centers)
            for start in range(edges[i], edges[i + 1], MAX_PROJECTION_OUTPUTS)
        ]
        self.n_groups = len(ranges)
        self.group_memory = allocate_aligned(self.n_groups, sizeof(TermGroup))
        self.groups = <TermGroup*>self.group_memory.data
        for i, (start, stop) in enumerate(ranges):
            group = self.groups + i
            group.n_terms = stop - start
            group.n_linear_terms = np.count_nonzero(term_indices[start:stop] == 0)
            group.center = &self.means[<Py_ssize_t>term_centers[start], 0]
            group.classes = &self.term_classes[<Py_ssize_t>start]
            group.projection = plan_projection(group.n_terms, self.n_features)
            n_weights += get_weight_count(&group.projection)
            if group.projection.n_outputs > self.largest_projection.n_outputs:
                self.largest_projection = group.projection
        self.weight_memory = allocate_aligned(n_weights, sizeof(real))
        memset(self.weight_memory.data, 0, n_weights * sizeof(real))
        self.row_multiplications = n_weights
        if self.shared is not None:
            self.row_multiplications += n_centers * self.shared.row_multiplications

    cdef pack_groups(
        self, const Py_ssize_t[::1] term_indices, const double[:, ::1] precision_products,
        const double[:, :, ::1] directions, const double[:, ::1] factors,
    ):
        """Pack the weights of every term. Direction i of class k is scaled by factors[k, i]."""
        cdef AlignedMemory shift_memory = allocate_aligned(self.n_features, sizeof(double))
        cdef double* shift = <double*>shift_memory.data
        cdef real* weights = <real*>self.weight_memory.data
        cdef Py_ssize_t n_packed = 0
        cdef Py_ssize_t index, output, j, k, direction
        cdef TermGroup* group
        with nogil:
            for index in range(self.n_groups):
                group = self.groups + index
                group.projection.weights = weights
                weights += get_weight_count(&group.projection)
                for output in range(group.n_terms):
                    k = group.classes[output]
                    direction = term_indices[n_packed + output] - 1
                    for j in range(self.n_features):
                        shift[j] = self.means[k, j] - group.center[j]
                    if direction < 0:
                        pack_projection_output(
                            &group.projection, output, -2, &precision_products[k, 0], shift, 0.5
                        )
                    else:
                        pack_projection_output(
                            &group.projection, output, factors[k, direction],
                            &directions[k, direction, 0], shift, 1,
                        )
                n_packed += group.n_terms

    cdef Py_ssize_t choose_block_rows(self) noexcept:
        """Take four tiles, which amortize reading the weights, unless the outputs exceed 16 MB."""
        cdef Py_ssize_t max_tiles = (16 << 20) // (self.n_classes * TILE_ROWS * sizeof(real))
        return TILE_ROWS * max(1, min(64 if USES_BLAS else 4, max_tiles))

    cdef Py_ssize_t get_work_size(self, Py_ssize_t n_rows) noexcept nogil:
        cdef Py_ssize_t column_size = get_column_size(n_rows)
        return column_size + max(
            column_size * self.largest_projection.n_outputs
            + get_projection_work_size(&self.largest_projection, n_rows),
            0 if self.shared is None else self.shared.get_work_size(n_rows),
        )

    cdef void compute_distances(
        self, const RowSelection* rows, const double* mean, vec* work, vec* out
    ) noexcept nogil:
        self.sum_terms(rows, mean, work, out, NULL)

    cdef void compute_distances_and_radii(
        self, const RowSelection* rows, vec* work, vec* out, vec* radii
    ) noexcept nogil:
        self.sum_terms(rows, NULL, work, out, NULL if self.inverse_stds is None else radii)

    cdef void sum_terms(
        self, const RowSelection* rows, const double* mean, vec* work, vec* out, vec* radii
    ) noexcept nogil:
        """Implement compute_distances. Add to `radii`, unless it is NULL."""
        cdef Py_ssize_t column_size = get_column_size(rows.count)
        cdef Py_ssize_t index, vector, n_outputs
        cdef vec* shared_terms = work
        cdef vec* y = shared_terms + column_size
        cdef const double* center
        cdef const TermGroup* group
        for index in range(self.n_groups):
            group = self.groups + index
            center = mean if mean else group.center
            n_outputs = group.projection.n_outputs
            if self.shared is None:
                memset(shared_terms, 0, column_size * sizeof(vec))
            elif index == 0 or group.center != self.groups[index - 1].center:
                self.shared.compute_distances(rows, center, y, shared_terms)
            project_rows(&group.projection, rows, center, y + column_size * n_outputs, y, radii)
            radii = NULL
            for vector in range(ceil_div(rows.count, LANES)):
                add_term_group(
                    group, shared_terms[vector], locate_vector(y, n_outputs, vector * LANES),
                    locate_vector(out, self.n_classes, vector * LANES),
                )
        for vector in range(ceil_div(rows.count, LANES)):
            self.rescale_sums(locate_vector(out, self.n_classes, vector * LANES))

    cdef inline void rescale_sums(self, vec* sums) noexcept nogil:
        """Divide each class's sum by its scale, and clip a distance that rounded below 0."""
        cdef const real* inverse_scales = <real*>self.inverse_scales.data
        cdef vec minimum = splat(-INFINITY if self.shared is None else 0)
        cdef vec total
        cdef Py_ssize_t k
        for k in range(self.n_classes):
            total = sums[k * TILE_VECTORS]
            # total − total is 0, or NaN after an overflow.
            total = vec_select(vec_less(total, minimum), total - total, total)
            sums[k * TILE_VECTORS] = total * splat(inverse_scales[k])
