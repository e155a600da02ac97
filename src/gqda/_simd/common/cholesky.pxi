# Cholesky factorization of LANES small matrices at once, one in each lane.

from libc.string cimport memset


cdef struct InterleavedMatrices:
    # An (n_rows, size) matrix of vectors. Factorization replaces the lower triangle of the leading
    # square with L, and each further row d with L⁻¹d.
    vec* entries
    Py_ssize_t size
    Py_ssize_t n_rows
    Py_ssize_t stride  # vectors between rows
    vec* pivots  # (size,): Lⱼⱼ²
    vec* inverse_diagonal  # (size,): 1 / Lⱼⱼ


cdef inline Py_ssize_t get_interleaved_size(Py_ssize_t size, Py_ssize_t n_rows) noexcept nogil:
    """Return the number of vectors that make_interleaved needs."""
    return n_rows * (size | 1) + 2 * size


cdef inline InterleavedMatrices make_interleaved(
    vec* memory, Py_ssize_t size, Py_ssize_t n_rows
) noexcept nogil:
    # An odd stride distributes a column over the cache sets.
    return InterleavedMatrices(memory + 2 * size, size, n_rows, size | 1, memory, memory + size)


cdef inline void factor_register_tile(
    const InterleavedMatrices* matrices, Py_ssize_t i, int height, Py_ssize_t j, int width,
    bint on_diagonal,
) noexcept nogil:
    """Compute L[i : i + height, j : j + width], given the columns of L before j."""
    # Lᵢⱼ = (Aᵢⱼ − Σₖ₍ₖ<ⱼ₎ Lᵢₖ Lⱼₖ) / Lⱼⱼ
    cdef vec[4][4] tile
    cdef Py_ssize_t stride = matrices.stride
    cdef vec* rows = matrices.entries + i * stride
    cdef vec* pivot_rows = matrices.entries + j * stride
    cdef vec diagonal
    cdef Py_ssize_t k
    cdef int r, c, previous
    for r in range(height):
        for c in range(width):
            tile[r][c] = rows[r * stride + j + c] if c <= r or not on_diagonal else splat(0)
    for k in range(j):
        for r in range(height):
            for c in range(width):
                if c <= r or not on_diagonal:
                    tile[r][c] -= rows[r * stride + k] * pivot_rows[c * stride + k]
    for c in range(width):
        for r in range(height):
            if c <= r or not on_diagonal:
                for previous in range(width):
                    if previous < c:
                        tile[r][c] -= tile[r][previous] * pivot_rows[c * stride + j + previous]
                if on_diagonal and r == c:
                    diagonal = vec_sqrt(tile[r][c])
                    matrices.pivots[j + c] = tile[r][c]
                    matrices.inverse_diagonal[j + c] = splat(1) / diagonal
                    tile[r][c] = diagonal
                else:
                    tile[r][c] *= matrices.inverse_diagonal[j + c]
                rows[r * stride + j + c] = tile[r][c]


cdef inline void factor_columns(
    const InterleavedMatrices* matrices, Py_ssize_t j, int width
) noexcept nogil:
    """Compute L[j:, j : j + width], given the columns of L before j."""
    cdef Py_ssize_t i = j + width
    factor_register_tile(matrices, j, width, j, width, True)
    while i + SQUARE_TILE <= matrices.n_rows:
        factor_register_tile(matrices, i, SQUARE_TILE, j, width, False)
        i += SQUARE_TILE
    while i < matrices.n_rows:
        factor_register_tile(matrices, i, 1, j, width, False)
        i += 1


cdef void factor_interleaved(const InterleavedMatrices* matrices) noexcept nogil:
    """Factor `matrices` in place.

    A matrix that is not positive definite gets a non-positive or NaN pivot, in its own lane only.
    """
    cdef Py_ssize_t remainder = matrices.size % SQUARE_TILE
    cdef Py_ssize_t j
    for j in range(remainder):  # the remainder goes first, where the sums are shortest
        factor_columns(matrices, j, 1)
    for j in range(matrices.size // SQUARE_TILE):
        factor_columns(matrices, remainder + j * SQUARE_TILE, SQUARE_TILE)


cdef void compute_interleaved_gram(
    const vec* loadings, Py_ssize_t depth, Py_ssize_t stride, const InterleavedMatrices* out
) noexcept nogil:
    """Set the lower triangle of `out` to that of UUᵀ, where U is the (size, depth) `loadings`.

    The rows of U are `stride` vectors apart, and their number is padded to SQUARE_TILE.
    """
    cdef vec[SQUARE_TILE][SQUARE_TILE] tile
    cdef Py_ssize_t i, j, k, row, column
    cdef int r, c
    for i in range(ceil_div(out.size, SQUARE_TILE)):
        for j in range(i + 1):
            for r in range(SQUARE_TILE):
                for c in range(SQUARE_TILE):
                    tile[r][c] = splat(0)
            for k in range(depth):
                for r in range(SQUARE_TILE):
                    for c in range(SQUARE_TILE):
                        tile[r][c] += (
                            loadings[(i * SQUARE_TILE + r) * stride + k]
                            * loadings[(j * SQUARE_TILE + c) * stride + k]
                        )
            for r in range(SQUARE_TILE):
                for c in range(SQUARE_TILE):
                    row = i * SQUARE_TILE + r
                    column = j * SQUARE_TILE + c
                    if column <= row < out.size:
                        out.entries[row * out.stride + column] = tile[r][c]
