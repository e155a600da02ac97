# The base class of the scorers that add a step before or after another scorer. Both steps run on
# one block of rows at a time, while it is in cache.

cdef class WrapperScorer(Scorer):
    """Delegates to the scorer `inner`, and by default has its sizes.

    A subclass's score_block calls make_inner_job and score_inner_block. The subclass owns the first
    get_own_work_size vectors of job.work, and `inner` gets the remainder.
    """

    cdef Scorer inner

    def __cinit__(self, Scorer inner not None, *args, **kwargs):
        self.inner = inner
        self.n_classes = inner.n_classes
        self.n_features = inner.n_features
        self.calls_blas = inner.calls_blas

    cdef Py_ssize_t get_own_work_size(
        self, const ScoringJob* job, Py_ssize_t n_rows
    ) noexcept nogil:
        """Return the number of scratch vectors that this scorer itself needs for `n_rows` rows."""
        return 0

    cdef void adapt_job(self, ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        """Modify `job`, a copy of this scorer's job, into that of `inner` for `n_rows` rows."""

    @cython.final
    cdef inline ScoringJob make_inner_job(
        self, const ScoringJob* job, Py_ssize_t n_rows
    ) noexcept nogil:
        cdef ScoringJob inner_job = job[0]
        self.adapt_job(&inner_job, n_rows)
        return inner_job

    @cython.final
    cdef inline Py_ssize_t get_inner_work_offset(
        self, const ScoringJob* job, Py_ssize_t n_rows
    ) noexcept nogil:
        return round_to_cache_lines(self.get_own_work_size(job, n_rows))

    @cython.final
    cdef inline void score_inner_block(
        self, ScoringJob* job, ScoringJob* inner_job, const RowSelection* rows
    ) noexcept nogil:
        """Fill inner_job.scores for `rows`, and record the fast paths of `inner` in `job`."""
        inner_job.work = job.work + self.get_inner_work_offset(job, rows.count)
        self.inner.score_block(inner_job, rows)
        job.fast_paths = inner_job.fast_paths

    cdef Py_ssize_t get_block_rows(self, const ScoringJob* job) noexcept nogil:
        cdef ScoringJob inner_job = self.make_inner_job(job, 0)
        return self.inner.get_block_rows(&inner_job)

    cdef Py_ssize_t get_work_size(self, const ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        cdef ScoringJob inner_job = self.make_inner_job(job, n_rows)
        return self.get_inner_work_offset(job, n_rows) + self.inner.get_work_size(
            &inner_job, n_rows
        )

    @cython.final
    cdef void add_inner_cost(self, double overhead_nanoseconds) noexcept:
        """Add the time of `inner`, for the output that it computes, to row_nanoseconds."""
        cdef ScoringJob job
        cdef int output
        memset(&job, 0, sizeof(job))
        for output in range(N_OUTPUTS):
            job.output = <Output>output
            self.adapt_job(&job, 0)
            self.row_nanoseconds[output] += (
                self.inner.row_nanoseconds[<int>job.output] + overhead_nanoseconds
            )
