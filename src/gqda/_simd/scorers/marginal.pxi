# Scoring the rows with missing values that a Scorer left unscored. They are read in windows and
# sorted by their number of missing values, so that all lanes factor matrices of the same size.

from libc.math cimport isinf

cdef enum:
    MAX_WINDOW_ROWS = 1024  # enough that most vectors are full
    MAX_WINDOW_VALUES = 1 << 19  # 4 MB


cdef struct MarginalJob:
    MatrixView X
    Output output
    MatrixView out  # for LABELS, one column of Py_ssize_t
    double* log_dets  # (n, K); may be NULL
    unsigned char* unscored_mask
    const double* log_priors
    Py_ssize_t first_failed  # the first row that failed, or X.n_rows
    # For each row of a window:
    Py_ssize_t* source_rows  # its index in X
    double* window  # its active columns, centered
    lane_uint* missing_codes  # its number of missing values, and from bit 32 their columns' sum
    int* order  # the rows of the window, sorted by their number of missing values
    int* bucket_ends  # for each such number, where its rows end in `order`
    # For a block of rows with the same number of missing values:
    double* imputed
    int* missing
    vec* base_distances
    vec* y
    double* staged_output  # (LANES, K): the outputs of rows that cannot be written in place
    IncompleteRows lane_rows


cdef inline void copy_staged_output(
    const MarginalJob* job, Py_ssize_t lane, Py_ssize_t row, Py_ssize_t n_classes
) noexcept nogil:
    """Copy job.staged_output[lane] to job.out[row], in the dtype of job.out."""
    cdef char* out = job.out.data + row * job.out.row_stride
    cdef const double* values = job.staged_output + lane * n_classes
    cdef Py_ssize_t k
    if job.output == LABELS:
        (<Py_ssize_t*>job.out.data)[row] = (<Py_ssize_t*>job.staged_output)[lane]
    elif job.out.is_float32:
        for k in range(n_classes):
            (<float*>(out + k * job.out.column_stride))[0] = <float>values[k]
    else:
        for k in range(n_classes):
            (<double*>(out + k * job.out.column_stride))[0] = values[k]


cdef void* allocate_owned(list owners, Py_ssize_t count, size_t itemsize) except NULL:
    """Allocate aligned memory that lives as long as the list `owners`."""
    cdef AlignedMemory memory = allocate_aligned(count, itemsize)
    owners.append(memory)
    return memory.data


@cython.final
cdef class MarginalScorer:
    """score = log prior + intercept + slope·h(D_O) − temperature·log|Σ_OO|/2; see ScoreTransform.

    The rule reads the p `active_columns` of `n_features`, minus the (p,) `center`. `intercepts` and
    `slopes` are (p + 1, K), with a row for each number of missing values. If `is_linear`, the
    distance under the shared covariance shifts all scores equally, so it can be omitted.
    """

    cdef MarginalDistanceKernel kernel
    cdef const double[::1] center, inverse_dof
    cdef const double[:, ::1] intercepts, slopes
    cdef const Py_ssize_t[::1] active_columns
    cdef Py_ssize_t n_features
    cdef double temperature
    cdef bint is_linear
    cdef AlignedMemory column_codes  # what a missing value in each column adds to missing_codes

    def __cinit__(
        self, MarginalDistanceKernel kernel not None, center, active_columns, Py_ssize_t n_features,
        intercepts, slopes, double temperature, degrees_of_freedom, bint is_linear,
    ):
        cdef Py_ssize_t n_active = kernel.n_features
        cdef Py_ssize_t j
        check_shape("center", center, (n_active,))
        check_shape("active_columns", active_columns, (n_active,))
        check_indices("active_columns", active_columns, n_features)
        check_increasing("active_columns", active_columns)
        check_shape("intercepts", intercepts, (n_active + 1, kernel.n_classes))
        check_shape("slopes", slopes, (n_active + 1, kernel.n_classes))
        if degrees_of_freedom is not None:
            check_shape("degrees_of_freedom", degrees_of_freedom, (kernel.n_classes,))
        self.kernel = kernel
        self.center = center
        self.active_columns = active_columns
        self.n_features = n_features
        self.intercepts = intercepts
        self.slopes = slopes
        self.inverse_dof = None if degrees_of_freedom is None else 1 / degrees_of_freedom
        self.temperature = temperature
        self.is_linear = is_linear and kernel.has_shared_base
        self.column_codes = allocate_aligned(kernel.row_step, sizeof(lane_uint))
        for j in range(kernel.row_step):
            (<lane_uint*>self.column_codes.data)[j] = (<lane_uint>j << 32) + 1

    def score(
        self, X, Output output, out, unsigned char[::1] unscored_mask not None,
        const double[::1] log_priors not None, double[:, ::1] log_dets=None,
    ):
        """Write `output` to `out` for the rows of `X` in `unscored_mask`, and clear their marks.

        A row stays marked if its matrices are too large, or lose too much precision. If given, the
        (n, K) `log_dets` receives log|Σ_OO|. Returns the first row that failed, or -1.
        """
        cdef Buffer buffer = get_buffer(X)
        cdef Buffer out_buffer = get_buffer(out, True)
        cdef Py_ssize_t n_classes = self.kernel.n_classes
        cdef MarginalJob job
        job.X = buffer.as_matrix()
        job.output = output
        cdef Py_ssize_t n_rows = job.X.n_rows
        job.out = get_output_view(out_buffer, output, n_rows, n_classes)
        check_equal("X.shape[-1]", job.X.n_columns, self.n_features)
        check_equal("len(unscored_mask)", unscored_mask.shape[0], n_rows)
        check_equal("len(log_priors)", log_priors.shape[0], n_classes)
        if log_dets is not None:
            check_shape("log_dets", log_dets, (n_rows, n_classes))
        if not n_rows:
            return -1
        job.unscored_mask = &unscored_mask[0]
        job.log_priors = &log_priors[0]
        job.log_dets = NULL if log_dets is None else &log_dets[0, 0]
        job.first_failed = n_rows

        cdef Py_ssize_t window_rows = min(
            n_rows, MAX_WINDOW_ROWS,
            max(MAX_WINDOW_VALUES // self.kernel.n_features, <Py_ssize_t>LANES),
        )
        cdef Py_ssize_t next_row = 0
        _scratch = self.allocate_scratch(&job, window_rows)
        with nogil:
            memset(job.window, 0, window_rows * self.kernel.row_step * sizeof(double))
            while next_row < job.first_failed:
                self.score_window(&job, self.read_window(&job, &next_row, window_rows))
        return job.first_failed if job.first_failed < n_rows else -1

    cdef list allocate_scratch(self, MarginalJob* job, Py_ssize_t window_rows):
        """Allocate the arrays of `job` for windows of `window_rows`. Return their owners."""
        cdef MarginalDistanceKernel kernel = self.kernel
        cdef Py_ssize_t n_active = kernel.n_features
        cdef Py_ssize_t block_rows = round_up(min(window_rows, kernel.block_rows), TILE_ROWS)
        cdef Py_ssize_t column_size = get_column_size(block_rows)
        cdef IncompleteRows* lane_rows = &job.lane_rows
        cdef list owners = []
        job.source_rows = <Py_ssize_t*>allocate_owned(owners, window_rows, sizeof(Py_ssize_t))
        job.window = <double*>allocate_owned(owners, window_rows * kernel.row_step, sizeof(double))
        job.missing_codes = <lane_uint*>allocate_owned(owners, window_rows, sizeof(lane_uint))
        job.order = <int*>allocate_owned(owners, window_rows, sizeof(int))
        job.bucket_ends = <int*>allocate_owned(owners, n_active + 2, sizeof(int))
        job.imputed = <double*>allocate_owned(owners, block_rows * kernel.row_step, sizeof(double))
        job.missing = <int*>allocate_owned(owners, block_rows * n_active, sizeof(int))
        job.base_distances = <vec*>allocate_owned(
            owners, column_size * kernel.base.n_classes, sizeof(vec)
        )
        job.y = <vec*>allocate_owned(owners, column_size * kernel.projection.n_outputs, sizeof(vec))
        job.staged_output = <double*>allocate_owned(owners, kernel.n_classes, sizeof(vec))
        lane_rows.observed = <int*>allocate_owned(owners, n_active * LANES, sizeof(int))
        lane_rows.work = <vec*>allocate_owned(owners, kernel.get_work_size(block_rows), sizeof(vec))
        # The distances and the log-determinants are vectors 0 and 1 of one tile.
        lane_rows.distances = <vec*>allocate_owned(
            owners, TILE_VECTORS * kernel.n_classes, sizeof(vec)
        )
        lane_rows.log_dets = lane_rows.distances + 1
        return owners

    cdef Py_ssize_t read_window(
        self, MarginalJob* job, Py_ssize_t* next_row, Py_ssize_t max_rows
    ) noexcept nogil:
        """Load at most `max_rows` unscored rows from `next_row` on. Advance it; return the count.

        An unscored row that has no missing value failed for another reason, and ends the job.
        """
        cdef Py_ssize_t n_active = self.active_columns.shape[0]
        cdef Py_ssize_t row_step = self.kernel.row_step
        cdef Py_ssize_t row = next_row[0]
        cdef Py_ssize_t n_rows = 0
        cdef Py_ssize_t i, j
        cdef const uvec* column_codes = <uvec*>self.column_codes.data
        cdef const char* address
        cdef vec* x
        cdef uvec lane_codes
        cdef lane_uint code
        while n_rows < max_rows and row < job.first_failed:
            if job.unscored_mask[row]:
                job.source_rows[n_rows] = row
                n_rows += 1
            row += 1
        next_row[0] = row
        for i in range(n_rows):
            address = job.X.data + job.source_rows[i] * job.X.row_stride
            x = <vec*>(job.window + i * row_step)
            if n_active == self.n_features:
                load_row(address, &job.X, n_active, &self.center[0], <real*>x)
            elif not self.load_active_columns(address, &job.X, <real*>x):
                job.first_failed = job.source_rows[i]
                n_rows = i
                break
        for i in range(n_rows):
            x = <vec*>(job.window + i * row_step)
            lane_codes = splat_uint(0)
            code = 0
            for j in range(<size_t>row_step // LANES):
                lane_codes += ~vec_equal(x[j], x[j]) & column_codes[j]
            for j in range(LANES):
                code += (<lane_uint*>&lane_codes)[j]
            job.missing_codes[i] = code
            if not code and n_active == self.n_features:
                job.first_failed = job.source_rows[i]
                return i
        return n_rows

    cdef bint load_active_columns(
        self, const char* row, const MatrixView* X, real* out
    ) noexcept nogil:
        """Center `row`'s active columns into `out`. Return whether it has NaN and no infinity."""
        cdef bint has_nan = False
        cdef bint has_infinity = False
        cdef Py_ssize_t j
        for j in range(self.active_columns.shape[0]):
            out[j] = read_row_value(row, X, self.active_columns[j]) - self.center[j]
        for j in range(self.n_features):
            has_nan |= isnan(read_row_value(row, X, j)) != 0
            has_infinity |= isinf(read_row_value(row, X, j)) != 0
        return has_nan and not has_infinity

    cdef void score_window(self, MarginalJob* job, Py_ssize_t n_rows) noexcept nogil:
        """Sort the window's `n_rows` rows by a counting sort, and score each bucket in blocks."""
        cdef Py_ssize_t n_active = self.kernel.n_features
        cdef Py_ssize_t start = 0
        cdef Py_ssize_t i, n_missing, count
        memset(job.bucket_ends, 0, (n_active + 2) * sizeof(int))
        for i in range(n_rows):
            job.bucket_ends[<unsigned int>job.missing_codes[i] + 1] += 1
        for n_missing in range(n_active):
            job.bucket_ends[n_missing + 1] += job.bucket_ends[n_missing]
        for i in range(n_rows):
            n_missing = <unsigned int>job.missing_codes[i]
            job.order[job.bucket_ends[n_missing]] = <int>i
            job.bucket_ends[n_missing] += 1
        for n_missing in range(n_active + 1):
            while start < job.bucket_ends[n_missing]:
                count = min(job.bucket_ends[n_missing] - start, self.kernel.block_rows)
                if self.kernel.can_marginalize(n_missing):
                    self.score_block(job, job.order + start, count, n_missing)
                start += count

    cdef void impute_block(
        self, MarginalJob* job, const int* indices, Py_ssize_t count, Py_ssize_t n_missing
    ) noexcept nogil:
        """Copy window[indices] to job.imputed with 0 for NaN, and list the columns in job.missing.

        Unused lanes repeat the last row.
        """
        cdef Py_ssize_t row_step = self.kernel.row_step
        cdef Py_ssize_t i, j, n_listed, index
        cdef const vec* x
        cdef int* missing
        for i in range(round_up(count, LANES)):
            index = indices[min(i, count - 1)]
            x = <vec*>(job.window + index * row_step)
            for j in range(<size_t>row_step // LANES):
                (<vec*>(job.imputed + i * row_step))[j] = vec_select(
                    vec_equal(x[j], x[j]), x[j], splat(0)
                )
            missing = job.missing + <size_t>i // LANES * LANES * n_missing + <size_t>i % LANES
            if n_missing == 1:
                missing[0] = <int>(job.missing_codes[index] >> 32)
                continue
            n_listed = j = 0
            while n_listed < n_missing:
                missing[n_listed * LANES] = <int>j
                n_listed += isnan((<real*>x)[j]) != 0
                j += 1

    cdef void score_block(
        self, MarginalJob* job, const int* indices, Py_ssize_t count, Py_ssize_t n_missing
    ) noexcept nogil:
        """Score the `count` rows window[indices], which have `n_missing` missing values each."""
        cdef Py_ssize_t row_step = self.kernel.row_step
        cdef Py_ssize_t n_bases = self.kernel.base.n_classes
        cdef Py_ssize_t n_outputs = self.kernel.projection.n_outputs
        cdef Py_ssize_t vector, start
        # This n_rows rules out the rowwise kernels, so a row's rounding is the same in any batch.
        cdef MatrixView imputed = make_float64_view(
            job.imputed, ROWWISE_MAX_ROWS + 1, self.kernel.n_features, row_step
        )
        cdef RowSelection rows = RowSelection(&imputed, 0, count, NULL)
        cdef vec* base_distances = (
            NULL if self.is_linear and is_shift_invariant(job.output) else job.base_distances
        )
        cdef IncompleteRows* lane_rows = &job.lane_rows
        self.impute_block(job, indices, count, n_missing)
        if not self.kernel.should_factor_observed(n_missing):
            self.kernel.compute_imputed_terms(&rows, lane_rows.work, base_distances, job.y)
        for vector in range(ceil_div(count, LANES)):
            start = vector * LANES
            lane_rows.x = job.imputed + start * row_step
            lane_rows.missing = job.missing + start * n_missing
            lane_rows.n_missing = n_missing
            lane_rows.base_distances = (
                locate_vector(base_distances, n_bases, start) if base_distances else NULL
            )
            lane_rows.y = locate_vector(job.y, n_outputs, start)
            self.write_rows(
                job, indices + start, min(<Py_ssize_t>LANES, count - start),
                self.kernel.compute_marginals(lane_rows),
            )

    cdef void write_rows(
        self, MarginalJob* job, const int* indices, Py_ssize_t count, uvec is_deferred
    ) noexcept nogil:
        """Convert the distances in job.lane_rows to outputs, for the `count` rows window[indices].

        The rows in the lanes of `is_deferred` stay marked as unscored.
        """
        cdef Py_ssize_t n_missing = job.lane_rows.n_missing
        cdef Py_ssize_t n_classes = self.kernel.n_classes
        cdef Py_ssize_t k, row, lane
        cdef vec* scores = job.lane_rows.distances
        cdef const vec* log_dets = job.lane_rows.log_dets
        cdef unsigned char[LANES] is_invalid
        cdef MatrixView staged = make_float64_view(job.staged_output, LANES, n_classes, n_classes)
        cdef RowSelection out = RowSelection(&staged, 0, count, NULL)
        cdef Py_ssize_t first_row = job.source_rows[indices[0]]
        cdef bint is_in_place = not job.out.is_float32 and (
            job.source_rows[indices[count - 1]] == first_row + count - 1
        )
        cdef vec transformed
        for k in range(0 if job.output == DISTANCES else n_classes):
            transformed = scores[k * TILE_VECTORS]
            if self.inverse_dof is not None:
                transformed = vec_log(splat(1) + transformed * splat(self.inverse_dof[k]))
            scores[k * TILE_VECTORS] = (
                splat(job.log_priors[k] + self.intercepts[n_missing, k])
                + splat(self.slopes[n_missing, k]) * transformed
                - splat(self.temperature / 2) * log_dets[k * TILE_VECTORS]
            )
        if is_in_place:
            out = RowSelection(&job.out, first_row, count, NULL)
        memset(is_invalid, 0, LANES)
        write_output(scores, n_classes, job.output, &out, is_invalid)
        for lane in range(count):
            if (<lane_uint*>&is_deferred)[lane]:
                continue
            row = job.source_rows[indices[lane]]
            job.unscored_mask[row] = False
            if is_invalid[lane]:
                job.first_failed = min(job.first_failed, row)
            if not is_in_place:
                copy_staged_output(job, lane, row, n_classes)
            if job.log_dets:
                for k in range(n_classes):
                    job.log_dets[row * n_classes + k] = (<real*>(log_dets + k * TILE_VECTORS))[lane]
