# Loading rows into the lanes of vectors, and storing them back.
#
# A tile holds TILE_ROWS rows, transposed, as vec[n_columns][TILE_VECTORS]. A block is an array of
# tiles. In a partly filled vector, the unused lanes repeat a valid row.

cdef struct RowSelection:
    # `count` rows of `matrix`: consecutive ones from `first`, or those at first + indices[i]
    const MatrixView* matrix
    Py_ssize_t first
    Py_ssize_t count
    const int* indices  # may be NULL


cdef inline Py_ssize_t ceil_div(Py_ssize_t dividend, Py_ssize_t divisor) noexcept nogil:
    return (dividend + divisor - 1) // divisor


cdef inline Py_ssize_t round_up(Py_ssize_t value, Py_ssize_t multiple) noexcept nogil:
    return ceil_div(value, multiple) * multiple


cdef inline Py_ssize_t get_column_size(Py_ssize_t n_rows) noexcept nogil:
    """Return the number of vectors in one column of a block of `n_rows` rows."""
    return ceil_div(n_rows, TILE_ROWS) * TILE_VECTORS


cdef inline Py_ssize_t round_to_cache_lines(Py_ssize_t n_vectors) noexcept nogil:
    return round_up(n_vectors * sizeof(vec), CACHE_LINE_BYTES) // sizeof(vec)


cdef inline RowSelection select_all_rows(const MatrixView* matrix) noexcept nogil:
    return RowSelection(matrix, 0, matrix.n_rows, NULL)


cdef inline RowSelection slice_rows(
    const RowSelection* rows, Py_ssize_t start, Py_ssize_t max_count
) noexcept nogil:
    """Return rows[start : start + max_count]."""
    cdef RowSelection subset = rows[0]
    subset.count = min(max_count, rows.count - start)
    if rows.indices:
        subset.indices += start
    else:
        subset.first += start
    return subset


cdef inline RowSelection slice_columns(
    const RowSelection* rows, Py_ssize_t first_column, MatrixView* storage
) noexcept nogil:
    """Return rows[:, first_column:]. The result points to `storage`, which must outlive it."""
    storage[0] = rows.matrix[0]
    storage.data += first_column * storage.column_stride
    return RowSelection(storage, rows.first, rows.count, rows.indices)


cdef inline char* get_row_address(const RowSelection* rows, Py_ssize_t i) noexcept nogil:
    return rows.matrix.data + rows.matrix.row_stride * (
        rows.first + (rows.indices[i] if rows.indices else i)
    )


cdef inline Py_ssize_t get_itemsize(const MatrixView* matrix) noexcept nogil:
    return 4 if matrix.is_float32 else 8


cdef inline bint is_row_major(const MatrixView* matrix) noexcept nogil:
    return matrix.column_stride == get_itemsize(matrix)


cdef inline MatrixView make_float64_view(
    const double* data, Py_ssize_t n_rows, Py_ssize_t n_columns, Py_ssize_t row_step
) noexcept nogil:
    """Return a view of a row-major matrix whose rows start `row_step` values apart."""
    return MatrixView(
        <char*>data, n_rows, n_columns, row_step * sizeof(double), sizeof(double), False
    )


cdef inline real* locate_element(
    const vec* block, Py_ssize_t n_columns, size_t row, Py_ssize_t column
) noexcept nogil:
    """Return the address of block[row, column]."""
    return <real*>block + (row // TILE_ROWS * n_columns + column) * TILE_ROWS + row % TILE_ROWS


cdef inline vec* locate_vector(
    const vec* block, Py_ssize_t n_columns, size_t first_row
) noexcept nogil:
    """Return the address of column 0 for the LANES rows from `first_row`, a multiple of LANES.

    Column j of those rows is at index j · TILE_VECTORS of the result.
    """
    return <vec*>locate_element(block, n_columns, first_row, 0)


cdef inline vec load_centered_vector(
    const char* address, bint is_float32, const double* center
) noexcept nogil:
    return load_centered_f32(address, center) if is_float32 else load_centered_f64(address, center)


cdef inline real load_centered_scalar(
    const char* address, bint is_float32, double center
) noexcept nogil:
    return <real>(((<float*>address)[0] if is_float32 else (<double*>address)[0]) - center)


cdef inline real read_row_value(
    const char* row, const MatrixView* matrix, Py_ssize_t column
) noexcept nogil:
    """Return row[column], where `row` is the address of a row of `matrix`."""
    return load_centered_scalar(row + column * matrix.column_stride, matrix.is_float32, 0)


cdef inline double read_entry(const MatrixView* matrix, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    cdef const char* address = matrix.data + i * matrix.row_stride + j * matrix.column_stride
    return (<float*>address)[0] if matrix.is_float32 else (<double*>address)[0]


cdef inline void load_lanes_typed(
    const RowSelection* rows, bint is_float32, Py_ssize_t n_columns, const double* center, vec* out,
    Py_ssize_t out_step,
) noexcept nogil:
    """Implement load_lanes. `is_float32` is a constant, so each dtype gets its own code."""
    cdef Py_ssize_t itemsize = sizeof(float) if is_float32 else sizeof(double)
    cdef Py_ssize_t stride = rows.matrix.column_stride
    cdef Py_ssize_t group, j
    cdef char* addresses[LANES]
    cdef double[LANES] lane_centers
    cdef vec[LANES] square
    cdef int lane
    if rows.matrix.row_stride == itemsize and rows.count == LANES and not rows.indices:
        # In Fortran order, the LANES values of a column are already contiguous.
        addresses[0] = get_row_address(rows, 0)
        for j in range(n_columns):
            for lane in range(LANES):
                lane_centers[lane] = center[j]
            out[j * out_step] = load_centered_vector(
                addresses[0] + j * stride, is_float32, lane_centers
            )
            prefetch(<size_t>addresses[0] + j * stride + 2 * TILE_ROWS * itemsize)
        return
    for lane in range(LANES):
        addresses[lane] = get_row_address(rows, min(lane, rows.count - 1))
    if stride == itemsize and n_columns >= LANES:
        for group in range(ceil_div(n_columns, LANES)):
            j = min(group * LANES, n_columns - LANES)  # the last group overlaps the previous one
            for lane in range(LANES):
                square[lane] = load_centered_vector(
                    addresses[lane] + j * itemsize, is_float32, center + j
                )
            transpose_vectors(square)
            for lane in range(LANES):
                out[(j + lane) * out_step] = square[lane]
    else:
        for j in range(n_columns):
            for lane in range(LANES):
                (<real*>(out + j * out_step))[lane] = load_centered_scalar(
                    addresses[lane] + j * stride, is_float32, center[j]
                )


cdef void load_lanes(
    const RowSelection* rows, Py_ssize_t n_columns, const double* center, vec* out,
    Py_ssize_t out_step,
) noexcept nogil:
    """Set out[j · out_step] = rows[:, j] − center[j] for j < n_columns, for at most LANES rows."""
    if rows.matrix.is_float32:
        load_lanes_typed(rows, True, n_columns, center, out, out_step)
    else:
        load_lanes_typed(rows, False, n_columns, center, out, out_step)


cdef void load_block(
    const RowSelection* rows, Py_ssize_t n_loaded, const double* center, vec* block,
    Py_ssize_t n_columns,
) noexcept nogil:
    """Load rows − center into the first `n_loaded` of the `n_columns` columns of `block`."""
    cdef Py_ssize_t vector, start
    cdef RowSelection lane_rows
    for vector in range(ceil_div(rows.count, LANES)):
        start = vector * LANES
        lane_rows = slice_rows(rows, start, LANES)
        load_lanes(
            &lane_rows, n_loaded, center, locate_vector(block, n_columns, start), TILE_VECTORS
        )


cdef void store_lanes(const vec* values, Py_ssize_t step, const RowSelection* rows) noexcept nogil:
    """Set rows[:, j] = values[j · step], for at most LANES consecutive rows of reals."""
    cdef Py_ssize_t n_columns = rows.matrix.n_columns
    cdef Py_ssize_t row_stride = rows.matrix.row_stride
    cdef Py_ssize_t stride = rows.matrix.column_stride
    cdef Py_ssize_t group, j
    cdef char* out = get_row_address(rows, 0)
    cdef vec[LANES] square
    cdef int lane
    if rows.count < LANES:
        for lane in range(rows.count):
            for j in range(n_columns):
                (<real*>(out + lane * row_stride + j * stride))[0] = (
                    <real*>(values + j * step)
                )[lane]
    elif stride == sizeof(real) and n_columns >= LANES:
        for group in range(ceil_div(n_columns, LANES)):
            j = min(group * LANES, n_columns - LANES)
            for lane in range(LANES):
                square[lane] = values[(j + lane) * step]
            transpose_vectors(square)
            for lane in range(LANES):
                store_unaligned(out + lane * row_stride + j * stride, square[lane])
    else:
        for j in range(n_columns):
            for lane in range(LANES):
                (<real*>(out + lane * row_stride + j * stride))[0] = (
                    <real*>(values + j * step)
                )[lane]


cdef inline void load_row(
    const char* row, const MatrixView* matrix, Py_ssize_t n_columns, const double* center, real* out
) noexcept nogil:
    """Set out[:n_columns] = row − center, where `row` is the address of a row of `matrix`."""
    cdef Py_ssize_t stride = matrix.column_stride
    cdef bint is_float32 = matrix.is_float32
    cdef Py_ssize_t n_vectors = <size_t>n_columns // LANES if is_row_major(matrix) else 0
    cdef Py_ssize_t j
    for j in range(n_vectors):
        store_unaligned(
            out + j * LANES,
            load_centered_vector(row + j * LANES * stride, is_float32, center + j * LANES),
        )
    for j in range(n_vectors * LANES, n_columns):
        out[j] = load_centered_scalar(row + j * stride, is_float32, center[j])


cdef void load_rows(
    const RowSelection* rows, Py_ssize_t n_columns, const double* center, real* out
) noexcept nogil:
    """Set the row-major (rows.count, n_columns) `out` to rows − center."""
    cdef Py_ssize_t i
    for i in range(rows.count):
        load_row(get_row_address(rows, i), rows.matrix, n_columns, center, out + i * n_columns)


cdef inline void set_tile_value(vec* column, int row, real value) noexcept nogil:
    """Set column[row] in a tile. Call it in increasing order of `row`, to fill unused lanes."""
    if row % LANES == 0:
        column[row // LANES] = splat(value)
    else:
        (<real*>column)[row] = value
