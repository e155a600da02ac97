# Scoring a subset of the columns. The active columns of each block are copied, and the excluded
# ones are only checked: a row that is not finite in one gets NaN in its first active column.

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

cdef enum:
    MIN_BULK_LENGTH = 16  # from this length, one bulk operation beats a loop over indices

ctypedef fused float_bits:  # the bit pattern of a float32 or float64
    uint32_t
    uint64_t


cdef inline float_bits get_nonfinite_mask(const float_bits* values, Py_ssize_t n) noexcept nogil:
    """Return 0 if the `n` values are finite, or else all ones, which is the pattern of a NaN."""
    # Adding 1 to an exponent of all ones carries into the sign bit. Compilers vectorize this.
    cdef int sign_bit = 8 * sizeof(float_bits) - 1
    cdef float_bits exponent_unit = (<float_bits>1) << (23 if float_bits is uint32_t else 52)
    cdef float_bits exponent_mask = ((<float_bits>1) << sign_bit) - exponent_unit
    cdef float_bits carries = 0
    cdef Py_ssize_t i
    for i in range(n):
        carries |= (values[i] & exponent_mask) + exponent_unit
    return 0 - (carries >> sign_bit)


@cython.final
cdef class ColumnSubsetScorer(WrapperScorer):
    """Applies `inner` to the increasing `active_columns` of rows of `n_features` columns."""

    cdef const Py_ssize_t[::1] active_columns, excluded_columns
    # For each run of consecutive active columns: its start in a row, its start in a copy, length
    cdef const Py_ssize_t[:, ::1] runs

    def __cinit__(self, inner, active_columns, Py_ssize_t n_features):
        check_shape("active_columns", active_columns, (self.inner.n_features,))
        check_range("n_features", n_features, self.inner.n_features + 1)
        check_indices("active_columns", active_columns, n_features)
        check_increasing("active_columns", active_columns)
        self.n_features = n_features
        self.active_columns = active_columns
        self.excluded_columns = np.delete(np.arange(n_features, dtype=np.intp), active_columns)
        starts = np.flatnonzero(np.r_[True, np.diff(active_columns) != 1])
        lengths = np.diff(starts, append=len(active_columns))
        self.runs = np.stack([active_columns[starts], starts, lengths], axis=1)
        self.add_inner_cost(0.3 * n_features)

    cdef Py_ssize_t get_own_work_size(
        self, const ScoringJob* job, Py_ssize_t n_rows
    ) noexcept nogil:
        cdef Py_ssize_t n_values = round_up(n_rows, TILE_ROWS) * self.active_columns.shape[0]
        return ceil_div(n_values * get_itemsize(&job.X), sizeof(vec))

    cdef void adapt_job(self, ScoringJob* job, Py_ssize_t n_rows) noexcept nogil:
        """Point job.X to the copy at job.work, which is in Fortran order if the source is."""
        cdef Py_ssize_t itemsize = get_itemsize(&job.X)
        job.X.data = <char*>job.work
        job.X.n_columns = self.active_columns.shape[0]
        if job.X.row_stride == itemsize and not is_row_major(&job.X):
            job.X.column_stride = round_up(n_rows, TILE_ROWS) * itemsize
        else:
            job.X.row_stride = job.X.n_columns * itemsize
            job.X.column_stride = itemsize

    cdef void score_block(self, ScoringJob* job, const RowSelection* rows) noexcept nogil:
        cdef ScoringJob inner_job = self.make_inner_job(job, rows.count)
        cdef RowSelection copied_rows = RowSelection(&inner_job.X, 0, rows.count, NULL)
        if not is_row_major(&inner_job.X):
            if job.X.is_float32:
                copy_column_major(self, rows, inner_job.X.column_stride, <uint32_t*>job.work)
            else:
                copy_column_major(self, rows, inner_job.X.column_stride, <uint64_t*>job.work)
        elif job.X.is_float32:
            copy_row_major(self, rows, <uint32_t*>job.work)
        else:
            copy_row_major(self, rows, <uint64_t*>job.work)
        self.score_inner_block(job, &inner_job, &copied_rows)


cdef void copy_column_major(
    ColumnSubsetScorer scorer, const RowSelection* rows, Py_ssize_t out_stride, float_bits* out
) noexcept nogil:
    """Copy the active columns of the Fortran-order `rows` to `out`, `out_stride` bytes apart."""
    cdef Py_ssize_t stride = rows.matrix.column_stride
    cdef Py_ssize_t i, j
    cdef const char* first_row = get_row_address(rows, 0)
    cdef const float_bits* column
    for j in range(scorer.active_columns.shape[0]):
        memcpy(
            <char*>out + j * out_stride, first_row + scorer.active_columns[j] * stride,
            rows.count * sizeof(float_bits),
        )
    for j in range(scorer.excluded_columns.shape[0]):
        column = <float_bits*>(first_row + scorer.excluded_columns[j] * stride)
        if get_nonfinite_mask(column, rows.count):
            for i in range(rows.count):
                out[i] |= get_nonfinite_mask(column + i, 1)


cdef void copy_row_major(
    ColumnSubsetScorer scorer, const RowSelection* rows, float_bits* out
) noexcept nogil:
    """Copy the active columns of `rows`, of any strides, to the row-major `out`."""
    cdef Py_ssize_t stride = rows.matrix.column_stride
    cdef Py_ssize_t n_features = scorer.n_features
    cdef Py_ssize_t n_active = scorer.active_columns.shape[0]
    cdef Py_ssize_t n_runs = scorer.runs.shape[0]
    cdef Py_ssize_t i, j
    cdef const Py_ssize_t* active = &scorer.active_columns[0]
    cdef const Py_ssize_t* excluded = &scorer.excluded_columns[0]
    cdef bint is_contiguous = is_row_major(rows.matrix)
    cdef const char* row
    cdef float_bits nonfinite_mask
    for i in range(rows.count):
        row = get_row_address(rows, i)
        if is_contiguous and MIN_BULK_LENGTH * n_runs <= n_active:
            for j in range(n_runs):
                memcpy(
                    out + scorer.runs[j, 1], row + scorer.runs[j, 0] * stride,
                    scorer.runs[j, 2] * stride,
                )
        else:
            for j in range(n_active):
                out[j] = (<float_bits*>(row + active[j] * stride))[0]
        if is_contiguous and n_features - n_active > MIN_BULK_LENGTH:
            nonfinite_mask = get_nonfinite_mask(<float_bits*>row, n_features)
        else:
            nonfinite_mask = 0
            for j in range(n_features - n_active):
                nonfinite_mask |= get_nonfinite_mask(<float_bits*>(row + excluded[j] * stride), 1)
        out[0] |= nonfinite_mask
        out += n_active
