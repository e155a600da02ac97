# The base class of all scorers: the loop over blocks of rows, on one or more threads.

from gqda._runtime.thread_pool cimport parallel_for

cdef enum FastPath:
    # Bit flags
    ROWWISE = 1
    QUADRATIC_FORMS = 2
    MIXED_PRECISION = 4
    LINEAR_FORM = 8
    PRUNING = 16
    EARLY_STOP = 32
    INTERLEAVED_MATRICES = 64
    NEAR_TIE = 128  # a form left some labels undecided, and those rows were scored in full

cdef dict FAST_PATH_NAMES = {
    ROWWISE: "rowwise",
    QUADRATIC_FORMS: "quadratic forms",
    MIXED_PRECISION: "mixed precision",
    LINEAR_FORM: "linear form",
    PRUNING: "pruning",
    EARLY_STOP: "early stop",
    INTERLEAVED_MATRICES: "interleaved matrices",
    NEAR_TIE: "near tie",
}

cdef enum:
    TASKS_PER_THREAD = 8  # so that threads of unequal speed finish together
    SMALL_BATCH_NANOSECONDS = 40_000  # a longer job may gain from threads, or from mixed precision
    RELEASE_GIL_NANOSECONDS = 2000  # reacquiring the GIL could take longer than a shorter job

# Looked up once, for the latency of one-row calls
cdef object np_empty = np.empty
cdef object np_ndarray = np.ndarray
cdef object LABEL_DTYPE = np.dtype(np.intp)


cdef struct ScoringJob:
    # The state of one call, on one thread
    MatrixView X
    Output output
    MatrixView out  # for LABELS, one column of Py_ssize_t
    vec* scores  # a block with one column for each class
    vec* work  # scratch, of the size that Scorer.get_work_size gives
    void* trace  # a ScreeningTrace to fill, or NULL
    int fast_paths  # the FastPath flags taken so far
    unsigned char* unscored_mask  # if not NULL, a row that fails is marked, and scoring continues
    Py_ssize_t first_failed  # the first row that failed, or X.n_rows


cdef struct ParallelContext:
    void* scorer
    ScoringJob* jobs  # a copy of the job for each thread, with its own scratch
    Py_ssize_t task_rows
    Py_ssize_t block_rows


cdef bint run_scoring_task(
    void* raw_context, Py_ssize_t task_index, Py_ssize_t thread_index
) noexcept nogil:
    """Score one task's rows, for a ParallelContext. Return whether a row failed."""
    cdef const ParallelContext* context = <ParallelContext*>raw_context
    cdef ScoringJob* job = context.jobs + thread_index
    cdef RowSelection all_rows = select_all_rows(&job.X)
    cdef RowSelection rows = slice_rows(
        &all_rows, task_index * context.task_rows, context.task_rows
    )
    return (<Scorer>context.scorer).score_rows(job, &rows, context.block_rows)


cdef bint has_nan_in_every_row(const RowSelection* rows) noexcept nogil:
    cdef Py_ssize_t n_columns = rows.matrix.n_columns
    cdef Py_ssize_t i, j
    cdef const char* row
    cdef int has_nan
    for i in range(rows.count):
        row = get_row_address(rows, i)
        has_nan = 0
        if not is_row_major(rows.matrix):
            for j in range(n_columns):
                has_nan |= isnan(read_row_value(row, rows.matrix, j))
        elif rows.matrix.is_float32:  # compilers vectorize the next two loops
            for j in range(n_columns):
                has_nan |= (<float*>row)[j] != (<float*>row)[j]
        else:
            for j in range(n_columns):
                has_nan |= (<double*>row)[j] != (<double*>row)[j]
        if not has_nan:
            return False
    return True


cdef Buffer get_float_buffer(X):
    """Return the buffer of `X` if it is exactly a 1-D or 2-D ndarray of floats, or else None."""
    cdef Buffer buffer
    if type(X) is not np_ndarray:
        return None
    try:
        buffer = get_buffer(X)
    except ValueError:  # the dtype has no buffer format
        return None
    return buffer if 1 <= buffer.view.ndim <= 2 and buffer.has_native_floats() else None


cdef class Scorer:
    """A packed classification rule. It holds no per-call state, so threads can share it.

    A subclass implements score_block, and may override get_block_rows and get_work_size.
    """

    cdef readonly Py_ssize_t n_classes, n_features
    cdef readonly bint calls_blas
    cdef double[N_OUTPUTS] row_nanoseconds  # the estimated time per row, for each Output

    cdef Py_ssize_t get_block_rows(self, const ScoringJob* job) noexcept nogil:
        """Return the preferred size of a block, given job.output and job.X.n_rows."""
        return TILE_ROWS

    cdef Py_ssize_t get_work_size(self, const ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        """Return the number of vectors that job.work must hold for a block of `n_rows` rows."""
        return 0

    cdef void score_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        """Fill job.scores for `rows`: with distances for DISTANCES. A row that fails gets NaN."""

    cdef void set_row_cost(self, double multiplications) noexcept:
        """Estimate row_nanoseconds from the `multiplications` per row and a fixed overhead."""
        cdef int output
        multiplications += 40 * self.n_classes + 10 * self.n_features
        for output in range(N_OUTPUTS):
            self.row_nanoseconds[output] = multiplications / (25 if USES_BLAS else 6 * LANES)

    cdef bint score_rows(
        self, ScoringJob* job, const RowSelection* rows, Py_ssize_t block_rows
    ) noexcept nogil:
        """Write job.out for the consecutive `rows`, in blocks. Return whether a row failed."""
        cdef RowSelection block, out
        cdef Py_ssize_t block_index, vector, start
        cdef int failed_lane
        for block_index in range(ceil_div(rows.count, block_rows)):
            block = slice_rows(rows, block_index * block_rows, block_rows)
            if job.unscored_mask and has_nan_in_every_row(&block):
                memset(job.unscored_mask + block.first, True, block.count)
                continue
            self.score_block(job, &block)
            for vector in range(ceil_div(block.count, LANES)):
                start = vector * LANES
                out = slice_rows(&block, start, LANES)
                out.matrix = &job.out
                failed_lane = write_output(
                    locate_vector(job.scores, self.n_classes, start), self.n_classes, job.output,
                    &out, job.unscored_mask + out.first if job.unscored_mask else NULL,
                )
                if failed_lane >= 0:
                    job.first_failed = out.first + failed_lane
                    return True
        return False

    @cython.final
    cdef Buffer init_job(self, ScoringJob* job, MatrixView X, Output output, out):
        """Validate `X` and `out`, and set `job`. Keep the returned buffer alive while it runs."""
        cdef Buffer out_buffer = get_buffer(out, True)
        job.X = X
        job.output = output
        job.out = get_output_view(out_buffer, output, X.n_rows, self.n_classes)
        job.scores = job.work = NULL
        job.trace = NULL
        job.fast_paths = 0
        job.unscored_mask = NULL
        job.first_failed = X.n_rows
        if X.n_columns != self.n_features:
            check_equal("X.shape[-1]", X.n_columns, self.n_features)
        if output != LABELS and job.out.is_float32 != <bint>IS_FLOAT32:
            check_equal("out.itemsize", get_itemsize(&job.out), sizeof(real))
        return out_buffer

    @cython.final
    cdef Py_ssize_t run_job(self, ScoringJob* job, Py_ssize_t n_threads) except -2:
        """Score every row on at most `n_threads` threads. Return the first that failed, or -1."""
        cdef Py_ssize_t n_rows = job.X.n_rows
        cdef ParallelContext context = ParallelContext(
            scorer=<void*>self, jobs=NULL, task_rows=n_rows, block_rows=self.get_block_rows(job)
        )
        cdef Py_ssize_t thread, blocks_per_thread, n_tasks
        n_threads = max(1, min(n_threads, ceil_div(n_rows, LANES)))
        if n_threads > 1:
            blocks_per_thread = ceil_div(n_rows, n_threads * context.block_rows)
            n_tasks = n_threads * min(blocks_per_thread, TASKS_PER_THREAD)
            context.task_rows = LANES * ceil_div(n_rows, LANES * n_tasks)

        # One allocation holds each thread's scores and work, followed by the copies of the job.
        cdef Py_ssize_t max_rows = min(context.block_rows, context.task_rows)
        cdef Py_ssize_t scores_size = round_to_cache_lines(
            get_column_size(max_rows) * self.n_classes
        )
        cdef Py_ssize_t thread_size = scores_size + round_to_cache_lines(
            self.get_work_size(job, max_rows)
        )
        cdef AlignedMemory scratch = allocate_aligned(
            n_threads * (thread_size * sizeof(vec) + sizeof(ScoringJob)), 1
        )
        context.jobs = <ScoringJob*>(<vec*>scratch.data + n_threads * thread_size)
        for thread in range(n_threads):
            context.jobs[thread] = job[0]
            context.jobs[thread].scores = <vec*>scratch.data + thread * thread_size
            context.jobs[thread].work = context.jobs[thread].scores + scores_size

        if n_threads > 1:
            parallel_for(run_scoring_task, &context, ceil_div(n_rows, context.task_rows), n_threads)
        elif n_rows * self.row_nanoseconds[<int>job.output] < RELEASE_GIL_NANOSECONDS:
            run_scoring_task(&context, 0, 0)
        else:
            with nogil:
                run_scoring_task(&context, 0, 0)
        for thread in range(n_threads):
            job.first_failed = min(job.first_failed, context.jobs[thread].first_failed)
            job.fast_paths |= context.jobs[thread].fast_paths
        return job.first_failed if job.first_failed < n_rows else -1

    def with_costs(self, costs):
        """Return a scorer whose LABELS minimize the expected `costs`, indexed [true, predicted].

        Returns None unless `costs` is a (K, K) float array: finite, non-negative and not all zero.
        """
        cdef CostScorer scorer = CostScorer.__new__(CostScorer, self)
        return scorer if scorer.pack_costs(costs) else None

    def estimate_row_nanoseconds(self, Output output):
        """Return the approximate time per row, for choosing chunk sizes and thread counts."""
        return self.row_nanoseconds[<int>output]

    def get_min_efficient_rows(self, Output output):
        """Return the smallest batch size that runs at full throughput."""
        cdef ScoringJob job
        memset(&job, 0, sizeof(job))
        job.output = output
        job.X.n_rows = 1 << 30
        return self.get_block_rows(&job)

    def score(self, X, Output output, out, unsigned char[::1] unscored_mask=None, int n_threads=1):
        """Write `output` for the (n, p) `X` to `out`. Return the first row that failed, or -1.

        If the (n,) `unscored_mask` is given, every row that fails is marked in it instead.
        """
        cdef Buffer buffer = get_buffer(X)
        cdef ScoringJob job
        _out_buffer = self.init_job(&job, buffer.as_matrix(), output, out)
        if unscored_mask is not None:
            if unscored_mask.shape[0] != job.X.n_rows:
                check_shape("unscored_mask", unscored_mask, (job.X.n_rows,))
            job.unscored_mask = &unscored_mask[0]
        return self.run_job(&job, n_threads)

    def get_fast_paths(self, X, Output output, out):
        """Score `X` as `score` does, and return the names of the fast paths that were taken."""
        cdef Buffer buffer = get_buffer(X)
        cdef ScoringJob job
        _out_buffer = self.init_job(&job, buffer.as_matrix(), output, out)
        self.run_job(&job, 1)
        cdef int flags = job.fast_paths
        return {name for flag, name in FAST_PATH_NAMES.items() if flags & flag}

    def score_small_batch(self, X, Output output, classes=None):
        """Return `output` for a small float ndarray `X`, of shape (n, p) or (p,).

        Returns None for any other `X`, or if a row fails. LABELS index `classes`, if given.
        """
        cdef Buffer buffer = get_float_buffer(X)
        if buffer is None:
            return None
        cdef MatrixView matrix = buffer.as_matrix()
        cdef bint is_1d = buffer.view.ndim == 1
        cdef ScoringJob job
        if matrix.n_columns != self.n_features or (
            matrix.n_rows > ROWWISE_MAX_ROWS
            and matrix.n_rows * self.row_nanoseconds[<int>output] > SMALL_BATCH_NANOSECONDS
        ):
            return None
        if output == LABELS:
            out = np_empty(matrix.n_rows, LABEL_DTYPE)
        elif is_1d:
            out = np_empty(self.n_classes, DTYPE)
        else:
            out = np_empty((matrix.n_rows, self.n_classes), DTYPE)
        _out_buffer = self.init_job(&job, matrix, output, out)
        if self.run_job(&job, 1) >= 0:
            return None
        if output == LABELS:
            if classes is not None:
                out = classes[out]
            if is_1d:
                return out[0]
        return out
