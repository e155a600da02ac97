# Distances and log-determinants on a row's q observed features O, when m features M are missing.
#
# Impute any values. With the gradient g = Σ⁻¹(z − mean) and the precision block A = (Σ⁻¹)_MM,
#
#     D_O = D − g_Mᵀ A⁻¹ g_M        log|Σ_OO| = log|Σ| + log|A|
#
# If most features are missing, or that subtraction loses precision, Σ_OO is factored instead.
# Every covariance type has scale·Σ⁻¹ = Q − Σᵢ vᵢvᵢᵀ, with a dense or diagonal base precision Q.

cdef enum:
    MAX_CANCELLATION = 100000  # the largest ratio of a term to a difference; leaves 11 digits
    MAX_FACTOR_VECTORS = 1 << 18  # the scratch for the matrices of LANES rows; at most 16 MB


cdef struct IncompleteRows:
    # LANES rows with n_missing missing features each. Arrays of vectors have the step TILE_VECTORS.
    const double* x  # (LANES, row_step): centered, with 0 for the missing values
    const int* missing  # (n_missing, LANES): the missing columns, increasing
    Py_ssize_t n_missing
    const vec* base_distances  # the distances under Q, or NULL to omit them
    const vec* y  # the projections of x on the directions
    int* observed  # (q, LANES): scratch for the observed columns
    vec* work
    vec* distances  # output, for each class
    vec* log_dets  # output, for each class


cdef inline vec gather_values(const double* values, const int* indices) noexcept nogil:
    """Return values[indices[lane]] in each lane."""
    cdef vec gathered
    cdef int lane
    for lane in range(LANES):
        (<real*>&gathered)[lane] = values[indices[lane]]
    return gathered


cdef inline void gather_submatrix(
    const double* matrix, Py_ssize_t row_step, const int* indices, Py_ssize_t size,
    const InterleavedMatrices* out,
) noexcept nogil:
    """Copy the lower triangle of each lane's principal submatrix. `indices` is (size, LANES)."""
    cdef Py_ssize_t i, j
    cdef vec gathered
    cdef int lane
    for i in range(size):
        for j in range(i + 1):
            for lane in range(LANES):
                (<real*>&gathered)[lane] = matrix[
                    indices[i * LANES + lane] * row_step + indices[j * LANES + lane]
                ]
            out.entries[i * out.stride + j] = gathered


cdef inline vec dot_gathered_rows(
    const double* matrix, const int* indices, const double* x, Py_ssize_t row_step
) noexcept nogil:
    """Return matrix[indices[lane]] · x[lane] in each lane. Rows are zero-padded to `row_step`."""
    cdef vec[LANES] sums
    cdef const double* rows[LANES]
    cdef Py_ssize_t j
    cdef int lane
    for lane in range(LANES):
        rows[lane] = matrix + indices[lane] * row_step
        sums[lane] = splat(0)
    for j in range(row_step // LANES):
        for lane in range(LANES):
            sums[lane] += load_unaligned(rows[lane] + j * LANES) * (<vec*>(x + lane * row_step))[j]
    sum_each_vector(sums)
    return sums[0]


cdef inline void downdate_precision(
    const InterleavedMatrices* source, const InterleavedMatrices* out, Py_ssize_t size,
    const vec* v, Py_ssize_t step, const vec* y, Py_ssize_t rank,
) noexcept nogil:
    """From A and the row g below it in `source`, write A − Σᵣ vᵣvᵣᵀ and g − Σᵣ yᵣvᵣ to `out`.

    Entry i of vᵣ is v[i · step + r], for i < size and r < rank.
    """
    cdef Py_ssize_t i, j, r
    cdef vec total
    for i in range(size):
        for j in range(i + 1):
            total = source.entries[i * source.stride + j]
            for r in range(rank):
                total -= v[i * step + r] * v[j * step + r]
            out.entries[i * out.stride + j] = total
        total = source.entries[size * source.stride + i]
        for r in range(rank):
            total -= v[i * step + r] * y[r * TILE_VECTORS]
        out.entries[size * out.stride + i] = total


cdef inline vec solve_quadratic_form(
    const InterleavedMatrices* system, Py_ssize_t size, vec* log_det
) noexcept nogil:
    """Return gᵀA⁻¹g, where `system` holds A and the row g below it. Add log|A| to `log_det`."""
    cdef const vec* g = system.entries + size * system.stride
    cdef vec total = splat(0)
    cdef Py_ssize_t j
    if size == 1:
        system.pivots[0] = system.entries[0]
        total = g[0] * (g[0] / system.entries[0])
    else:
        factor_interleaved(system)
        for j in range(size):
            total += g[j] * g[j]
    for j in range(size):
        log_det[0] += vec_log(system.pivots[j])
    return total


cdef inline uvec has_valid_pivots(
    const vec* pivots, const vec* min_pivots, Py_ssize_t size
) noexcept nogil:
    """Return the mask of the lanes in which every pivot exceeds its minimum."""
    cdef uvec is_valid = ~splat_uint(0)
    cdef Py_ssize_t j
    for j in range(size):
        is_valid &= vec_less(min_pivots[j], pivots[j])
    return is_valid


@cython.final
cdef class MarginalDistanceKernel:
    """Computes D_O and log|Σ_OO| for centered rows. `shifts` are the (K, p) centered means.

    There is one Q for each class, or one for all. `base` computes the distances under each, and
    `precisions` holds them: (·, p, p), or (·, 1, p) for diagonals. The rows of `directions` are the
    `n_shared` vectors v common to all classes, then for each class its precision product and its
    own vectors v. That product is the class's shift times the precision without its own v.
    `scales` and `log_dets` are (K,). `covariances` is (K, p, p), or None if that is too large.
    """

    cdef readonly Py_ssize_t n_classes, n_features
    cdef Py_ssize_t row_step  # n_features, padded to a multiple of LANES
    cdef Py_ssize_t n_shared, rank, n_directions, block_rows
    cdef Py_ssize_t max_missing, max_observed  # the largest A and Σ_OO within MAX_FACTOR_VECTORS
    cdef bint has_shared_base, has_diagonal_base, has_independent_features
    cdef DistanceKernel base
    cdef Projection projection
    cdef AlignedMemory weights
    cdef const double[:, :, ::1] precisions, covariances
    cdef const double[:, ::1] shifts, transposed_directions
    cdef const double[::1] inverse_scales, log_scales, log_dets, zeros

    def __cinit__(
        self, DistanceKernel base not None, precisions, shifts, directions, Py_ssize_t n_shared,
        scales, log_dets, covariances,
    ):
        n_classes, n_features = shifts.shape
        self.n_classes = n_classes
        self.n_features = n_features
        self.n_shared = n_shared
        self.n_directions = len(directions)
        self.rank = (self.n_directions - n_shared) // n_classes - 1
        self.has_shared_base = base.n_classes < n_classes or self.n_directions > n_classes
        self.has_diagonal_base = precisions.shape[1] == 1
        self.has_independent_features = self.has_diagonal_base and self.n_directions == n_classes
        n_bases = 1 if self.has_shared_base else n_classes
        check_equal("base.n_features", base.n_features, n_features)
        check_equal("base.n_classes", base.n_classes, n_bases)
        check_equal("the number of outputs of base", base.get_output_count(), n_bases)
        check_shape(
            "precisions", precisions,
            (n_bases, 1 if self.has_diagonal_base else n_features, n_features),
        )
        check_range("n_shared", n_shared, 0, self.n_directions - n_classes)
        check_shape("directions", directions, (n_shared + n_classes * (self.rank + 1), n_features))
        check_shape("scales", scales, (n_classes,))
        check_shape("log_dets", log_dets, (n_classes,))
        if covariances is not None:
            check_shape("covariances", covariances, (n_classes, n_features, n_features))

        self.row_step = round_up(n_features, LANES)
        self.precisions = np.pad(precisions, [(0, 0), (0, 0), (0, self.row_step - n_features)])
        self.base = base
        self.shifts = shifts
        self.covariances = covariances
        self.log_dets = log_dets
        self.transposed_directions = directions.T.copy()
        self.zeros = np.zeros(max(n_features, self.n_directions))
        self.inverse_scales = 1 / scales
        self.log_scales = np.log(scales)
        self.block_rows = TILE_ROWS * (32 if USES_BLAS else 4)
        if self.has_shared_base:
            self.pack_directions(directions)
        self.max_missing = 1
        while self.max_missing < n_features and (
            self.get_correction_work_size(self.max_missing + 1) <= MAX_FACTOR_VECTORS
        ):
            self.max_missing += 1
        self.max_observed = 0
        while covariances is not None and self.max_observed < n_features and (
            get_interleaved_size(self.max_observed + 1, self.max_observed + 2) <= MAX_FACTOR_VECTORS
        ):
            self.max_observed += 1

    cdef pack_directions(self, const double[:, ::1] directions):
        """Pack one projection for each direction, giving the terms stated in low_rank.pxi."""
        cdef Py_ssize_t i, k
        cdef bint is_linear_term
        self.projection = plan_projection(self.n_directions, self.n_features)
        self.weights = allocate_aligned(get_weight_count(&self.projection), sizeof(real))
        self.projection.weights = <real*>self.weights.data
        memset(self.weights.data, 0, get_weight_count(&self.projection) * sizeof(real))
        for i in range(self.n_shared):
            pack_projection_output(&self.projection, i, 1, &directions[i, 0], &self.zeros[0], 0)
        for i in range(self.n_shared, self.n_directions):
            k = (i - self.n_shared) // (self.rank + 1)
            is_linear_term = (i - self.n_shared) % (self.rank + 1) == 0
            pack_projection_output(
                &self.projection, i, -2 if is_linear_term else 1, &directions[i, 0],
                &self.shifts[k, 0], 0.5 if is_linear_term else 1,
            )

    cdef inline Py_ssize_t get_correction_work_size(self, Py_ssize_t n_missing) noexcept nogil:
        """Return the number of scratch vectors that add_corrections needs."""
        cdef Py_ssize_t n_gradients = (
            self.n_classes if self.has_shared_base and not self.rank else 1
        )
        return (
            n_missing * (self.n_directions + 1)
            + get_interleaved_size(n_missing, n_missing + 1)
            + get_interleaved_size(n_missing, n_missing + n_gradients)
        )

    cdef Py_ssize_t get_work_size(self, Py_ssize_t n_rows) noexcept nogil:
        """Return the number of scratch vectors for compute_imputed_terms and compute_marginals."""
        return max(
            self.base.get_work_size(n_rows),
            get_projection_work_size(&self.projection, n_rows),
            self.get_correction_work_size(self.max_missing),
            get_interleaved_size(self.max_observed, self.max_observed + 1),
        )

    cdef inline bint should_factor_observed(self, Py_ssize_t n_missing) noexcept nogil:
        """Return whether to factor Σ_OO rather than A."""
        cdef Py_ssize_t n_observed = self.n_features - n_missing
        return n_observed <= self.max_observed and (
            n_observed < n_missing or n_missing > self.max_missing
        )

    cdef inline bint can_marginalize(self, Py_ssize_t n_missing) noexcept nogil:
        return (
            n_missing <= self.max_missing
            or self.has_independent_features
            or self.should_factor_observed(n_missing)
        )

    cdef void compute_imputed_terms(
        self, const RowSelection* rows, vec* work, vec* base_distances, vec* y
    ) noexcept nogil:
        """Write the blocks `base_distances`, unless NULL, and `y` for the zero-imputed `rows`."""
        if base_distances:
            self.base.compute_distances(rows, NULL, work, base_distances)
        if self.has_shared_base:
            project_rows(&self.projection, rows, &self.zeros[0], work, y, NULL)

    cdef uvec compute_marginals(self, const IncompleteRows* rows) noexcept nogil:
        """Write rows.distances and rows.log_dets. Return the mask of the lanes that failed."""
        cdef Py_ssize_t n_missing = rows.n_missing
        cdef Py_ssize_t n_observed = self.n_features - n_missing
        cdef Py_ssize_t k, i
        cdef uvec failed = splat_uint(0)
        cdef uvec is_inexact
        cdef vec shared_squares = splat(0)
        cdef vec subtracted, distance
        cdef const vec* y
        if self.should_factor_observed(n_missing):
            self.list_observed(rows)
            for k in range(self.n_classes):
                failed |= self.factor_observed(rows, k, ~splat_uint(0))
            return failed
        for k in range(self.n_classes):
            rows.distances[k * TILE_VECTORS] = splat(0)
            rows.log_dets[k * TILE_VECTORS] = splat(
                self.log_dets[k] - n_missing * self.log_scales[k]
            )
        if n_missing == 1 or self.has_independent_features:
            for i in range(n_missing):  # the compiler specializes for the constant size
                self.add_corrections(rows, rows.missing + i * LANES, 1)
        elif n_missing:
            self.add_corrections(rows, rows.missing, n_missing)
        for i in range(self.n_shared if rows.base_distances else 0):
            shared_squares += rows.y[i * TILE_VECTORS] * rows.y[i * TILE_VECTORS]
        for k in range(self.n_classes):
            subtracted = rows.distances[k * TILE_VECTORS] + shared_squares
            distance = splat(0)
            if rows.base_distances:
                distance = rows.base_distances[0 if self.has_shared_base else k * TILE_VECTORS]
            if self.has_shared_base:
                y = rows.y + (self.n_shared + k * (self.rank + 1)) * TILE_VECTORS
                for i in range(1, self.rank + 1):
                    subtracted += y[i * TILE_VECTORS] * y[i * TILE_VECTORS]
                distance += y[0] - subtracted
                subtracted += vec_abs(y[0])
            else:
                distance -= subtracted
            distance *= splat(self.inverse_scales[k])
            subtracted *= splat(self.inverse_scales[k] / MAX_CANCELLATION)
            if rows.base_distances:
                distance = vec_max(distance, splat(0))
            rows.distances[k * TILE_VECTORS] = distance
            is_inexact = vec_less(
                splat(n_observed) + (distance if rows.base_distances else splat(0)), subtracted
            )
            if not vec_any(is_inexact):
                continue
            if rows.base_distances and n_observed <= self.max_observed:
                self.list_observed(rows)
                is_inexact = self.factor_observed(rows, k, is_inexact)
            failed |= is_inexact
        return failed

    cdef inline void add_corrections(
        self, const IncompleteRows* rows, const int* missing, Py_ssize_t size
    ) noexcept nogil:
        """Add gᵀA⁻¹g to rows.distances and log|A| to rows.log_dets, as if each scale were 1.

        `missing` is (size, LANES). A lane in which a pivot has lost its precision gets infinity.
        """
        cdef Py_ssize_t n_directions = self.n_directions
        cdef Py_ssize_t i, k, first
        cdef vec* min_pivots = rows.work
        cdef vec* v = min_pivots + size  # (size, n_directions): the directions on M
        cdef vec* matrix_memory = v + size * n_directions
        cdef InterleavedMatrices system = make_interleaved(matrix_memory, size, size + 1)
        cdef InterleavedMatrices shared_system = make_interleaved(
            matrix_memory + get_interleaved_size(size, size + 1), size, size + 1
        )
        cdef MatrixView directions = make_float64_view(
            &self.transposed_directions[0, 0], self.n_features, n_directions, n_directions
        )
        cdef RowSelection features = RowSelection(&directions, 0, LANES, NULL)
        cdef vec correction
        for i in range(size):
            features.indices = missing + i * LANES
            load_lanes(&features, n_directions, &self.zeros[0], v + i * n_directions, 1)
        if self.has_shared_base:
            self.gather_base_precision(rows, 0, missing, size, &shared_system, min_pivots)
            downdate_precision(
                &shared_system, &shared_system, size, v, n_directions, rows.y, self.n_shared
            )
            if not self.rank:
                self.add_shared_corrections(rows, &shared_system, min_pivots, v)
                return
        for k in range(self.n_classes):
            first = self.n_shared + k * (self.rank + 1)  # the class's precision product
            if self.has_shared_base:
                downdate_precision(
                    &shared_system, &system, size, v + first + 1, n_directions,
                    rows.y + (first + 1) * TILE_VECTORS, self.rank,
                )
            else:
                self.gather_base_precision(rows, k, missing, size, &system, min_pivots)
            for i in range(size):
                system.entries[size * system.stride + i] -= v[i * n_directions + first]
            correction = solve_quadratic_form(&system, size, rows.log_dets + k * TILE_VECTORS)
            rows.distances[k * TILE_VECTORS] += vec_select(
                has_valid_pivots(system.pivots, min_pivots, size), correction, splat(INFINITY)
            )

    cdef void add_shared_corrections(
        self, const IncompleteRows* rows, InterleavedMatrices* system, const vec* min_pivots,
        const vec* v,
    ) noexcept nogil:
        """Complete add_corrections at rank 0, where one A serves all classes, with a row per g."""
        cdef Py_ssize_t size = system.size
        cdef Py_ssize_t i, k
        cdef vec* g = system.entries + size * system.stride
        cdef vec log_det = splat(0)
        cdef vec correction
        system.n_rows = size + self.n_classes
        for k in range(self.n_classes - 1, -1, -1):  # row 0 is the source, so it is written last
            for i in range(size):
                g[k * system.stride + i] = g[i] - v[i * self.n_directions + self.n_shared + k]
        factor_interleaved(system)
        for i in range(size):
            log_det += vec_log(system.pivots[i])
        cdef uvec is_valid = has_valid_pivots(system.pivots, min_pivots, size)
        for k in range(self.n_classes):
            correction = splat(0)
            for i in range(size):
                correction += g[k * system.stride + i] * g[k * system.stride + i]
            rows.distances[k * TILE_VECTORS] += vec_select(is_valid, correction, splat(INFINITY))
            rows.log_dets[k * TILE_VECTORS] += log_det

    cdef inline void gather_base_precision(
        self, const IncompleteRows* rows, Py_ssize_t k, const int* missing, Py_ssize_t size,
        const InterleavedMatrices* out, vec* min_pivots,
    ) noexcept nogil:
        """Write Q_MM of base k and the row (Qx)_M to `out`, and the smallest accurate pivots."""
        cdef const double* precision = &self.precisions[k, 0, 0]
        cdef Py_ssize_t i, j
        if not self.has_diagonal_base:
            gather_submatrix(precision, self.row_step, missing, size, out)
        for i in range(size):
            if self.has_diagonal_base:
                for j in range(i):
                    out.entries[i * out.stride + j] = splat(0)
                out.entries[i * out.stride + i] = gather_values(precision, missing + i * LANES)
            out.entries[size * out.stride + i] = (
                splat(0) if self.has_diagonal_base
                else dot_gathered_rows(precision, missing + i * LANES, rows.x, self.row_step)
            )
            min_pivots[i] = out.entries[i * out.stride + i] * splat(1.0 / MAX_CANCELLATION)

    cdef void list_observed(self, const IncompleteRows* rows) noexcept nogil:
        """Fill rows.observed with the complement of rows.missing."""
        cdef Py_ssize_t n_skipped
        cdef int j, lane
        for lane in range(LANES):
            n_skipped = 0
            for j in range(self.n_features):
                if n_skipped < rows.n_missing and rows.missing[n_skipped * LANES + lane] == j:
                    n_skipped += 1
                else:
                    rows.observed[(j - n_skipped) * LANES + lane] = j

    cdef uvec factor_observed(
        self, const IncompleteRows* rows, Py_ssize_t k, uvec mask
    ) noexcept nogil:
        """Write class k's outputs in the lanes of `mask` by factoring Σ_OO. Return failed lanes."""
        cdef Py_ssize_t size = self.n_features - rows.n_missing
        cdef Py_ssize_t index = k * TILE_VECTORS
        cdef Py_ssize_t i
        cdef InterleavedMatrices system = make_interleaved(rows.work, size, size + 1)
        cdef vec log_det = splat(0)
        cdef vec x, distance
        cdef uvec is_valid = ~splat_uint(0)
        cdef int lane
        if size:
            gather_submatrix(
                &self.covariances[k, 0, 0], self.n_features, rows.observed, size, &system
            )
        for i in range(size):
            for lane in range(LANES):
                (<real*>&x)[lane] = rows.x[lane * self.row_step + rows.observed[i * LANES + lane]]
            system.entries[size * system.stride + i] = x - gather_values(
                &self.shifts[k, 0], rows.observed + i * LANES
            )
        distance = solve_quadratic_form(&system, size, &log_det)
        for i in range(size):
            is_valid &= vec_less(splat(0), system.pivots[i])
        rows.distances[index] = vec_select(mask, distance, rows.distances[index])
        rows.log_dets[index] = vec_select(mask, log_det, rows.log_dets[index])
        return mask & ~is_valid
