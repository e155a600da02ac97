# Functions of a class's squared distance D: its score or log density, and its typicality.

cdef enum:
    PIECE_PARAMETERS = 8  # the number of values that describe one piece of a PiecewiseTransform


cdef class DistanceTransform:
    cdef Py_ssize_t n_classes

    cdef void transform_tile(self, vec* tile, int n_vectors) noexcept nogil:
        """Transform the first `n_vectors` vectors of each class's column, in place. NaN is kept."""


@cython.final
cdef class ScoreTransform(DistanceTransform):
    """intercept + slope·h(D), where h(D) is D, or log(1 + D/ν) given the `degrees_of_freedom` ν.

    Each argument is (K,).
    """

    cdef AlignedMemory memory
    cdef const real* intercepts
    cdef const real* slopes
    cdef const real* inverse_dof  # 1/ν; may be NULL

    def __cinit__(self, intercepts, slopes, degrees_of_freedom=None):
        self.n_classes = len(intercepts)
        check_equal("len(slopes)", len(slopes), self.n_classes)
        parameters = [intercepts, slopes]
        if degrees_of_freedom is not None:
            check_shape("degrees_of_freedom", degrees_of_freedom, (self.n_classes,))
            parameters.append(1 / degrees_of_freedom)
        self.memory = copy_as_reals(
            "parameters", np.array(parameters), len(parameters) * self.n_classes
        )
        self.intercepts = <real*>self.memory.data
        self.slopes = self.intercepts + self.n_classes
        self.inverse_dof = NULL if degrees_of_freedom is None else self.slopes + self.n_classes

    cdef inline vec compute_score(self, Py_ssize_t k, vec distance) noexcept nogil:
        if self.inverse_dof:
            distance = vec_log(splat(1) + distance * splat(self.inverse_dof[k]))
        return splat(self.intercepts[k]) + distance * splat(self.slopes[k])

    cdef void transform_tile(self, vec* tile, int n_vectors) noexcept nogil:
        cdef Py_ssize_t k, v
        for k in range(self.n_classes):
            for v in range(n_vectors):
                tile[k * TILE_VECTORS + v] = self.compute_score(k, tile[k * TILE_VECTORS + v])


cdef inline uvec round_to_index(vec x, Py_ssize_t length) noexcept nogil:
    """Return the integer in range(length) that is nearest to `x`, or 0 for NaN."""
    cdef vec clipped = vec_min(splat(length - 1), vec_max(splat(0), x))
    return as_bits(clipped + get_magic_bias()) - as_bits(get_magic_bias())


cdef class PiecewiseTransform(DistanceTransform):
    """A piecewise function of x = scale·log D + shift, with one of T tables for each class.

    `tables` is (T, n_pieces, PIECE_PARAMETERS). `table_indices`, `scales` and `shifts` are (K,).
    """

    cdef const Py_ssize_t[::1] table_indices
    cdef Py_ssize_t n_pieces
    cdef AlignedMemory tables, scales, shifts

    def __cinit__(self, table_indices, scales, shifts, tables, *args, **kwargs):
        self.table_indices = table_indices
        self.n_classes = len(table_indices)
        self.n_pieces = tables.shape[1]
        check_range("tables.size", tables.size, 1)
        check_shape("tables", tables, (len(tables), self.n_pieces, PIECE_PARAMETERS))
        check_indices("table_indices", table_indices, len(tables))
        self.scales = copy_as_reals("scales", scales, self.n_classes)
        self.shifts = copy_as_reals("shifts", shifts, self.n_classes)
        # Padded, since a vector load may extend past the parameters of the last piece
        self.tables = copy_as_reals(
            "tables", np.append(tables, np.zeros(LANES)), tables.size + LANES
        )

    @cython.final
    cdef void convert_to_x(self, vec* tile, int n_vectors) noexcept nogil:
        """Replace D with x in `tile`."""
        # Each step of a transform has its own loop, so that the processor overlaps the iterations.
        cdef const real* scales = <real*>self.scales.data
        cdef const real* shifts = <real*>self.shifts.data
        cdef vec min_normal = splat(1.2e-38 if IS_FLOAT32 else 2.3e-308)
        cdef Py_ssize_t k, i
        for k in range(self.n_classes):
            for i in range(k * TILE_VECTORS, k * TILE_VECTORS + n_vectors):
                tile[i] = (
                    vec_log(vec_max(tile[i], min_normal)) * splat(scales[k]) + splat(shifts[k])
                )

    @cython.final
    cdef inline void gather_parameters(
        self, Py_ssize_t k, const lane_uint* pieces, vec* out
    ) noexcept nogil:
        """Set lane l of out[i] to parameter i of piece pieces[l] in class k's table."""
        cdef const real* table = (
            <real*>self.tables.data + self.table_indices[k] * self.n_pieces * PIECE_PARAMETERS
        )
        cdef vec[LANES] square
        cdef int group, lane
        for group in range(ceil_div(PIECE_PARAMETERS, LANES)):
            for lane in range(LANES):
                square[lane] = load_unaligned(
                    table + pieces[lane] * PIECE_PARAMETERS + group * LANES
                )
            transpose_vectors(square)
            for lane in range(min(<int>LANES, <int>PIECE_PARAMETERS)):
                out[group * LANES + lane] = square[lane]


@cython.final
cdef class LogSplineTransform(PiecewiseTransform):
    """Piece i is the exponential of a polynomial in x − i, and applies where |x − i| ≤ ½.

    The first and last pieces extend to infinity.
    """

    cdef void transform_tile(self, vec* tile, int n_vectors) noexcept nogil:
        cdef vec[PIECE_PARAMETERS] coefficients
        cdef vec offset, polynomial
        cdef uvec pieces
        cdef Py_ssize_t k, i
        cdef int degree
        self.convert_to_x(tile, n_vectors)
        for k in range(self.n_classes):
            for i in range(k * TILE_VECTORS, k * TILE_VECTORS + n_vectors):
                pieces = round_to_index(tile[i], self.n_pieces)
                self.gather_parameters(k, <lane_uint*>&pieces, coefficients)
                offset = tile[i] - vec_from_uint(pieces)
                polynomial = coefficients[PIECE_PARAMETERS - 1]
                for degree in range(PIECE_PARAMETERS - 2, -1, -1):
                    polynomial = polynomial * offset + coefficients[degree]
                tile[i] = vec_min(polynomial, splat(0))
        for k in range(self.n_classes):
            for i in range(k * TILE_VECTORS, k * TILE_VECTORS + n_vectors):
                tile[i] = vec_exp(tile[i]) + (tile[i] - tile[i])


@cython.final
cdef class KnotTransform(PiecewiseTransform):
    """The piece is the last whose knot is at most x. With its parameters (a, b, c, d, low, high),
    the value is a + b·exp(c·(x − d)), clipped to [low, high]. The exponent must not be positive.

    `knots` is (T, n_pieces), increasing. `search_starts` is (T, n_cells): if the cell nearest to x
    is j, the piece lies within `search_length`, a power of 2, from search_starts[table, j].
    """

    cdef AlignedMemory knots
    cdef const int[:, ::1] search_starts
    cdef size_t search_length

    def __cinit__(self, table_indices, scales, shifts, tables, knots, search_starts, search_length):
        self.knots = copy_as_reals("knots", knots, len(tables) * self.n_pieces)
        self.search_starts = search_starts
        self.search_length = search_length
        check_equal("len(search_starts)", len(search_starts), len(tables))
        check_range("search_starts.size", search_starts.size, 1)
        check_indices("search_starts", search_starts, self.n_pieces - search_length + 1)

    cdef void transform_tile(self, vec* tile, int n_vectors) noexcept nogil:
        cdef vec[TILE_VECTORS][PIECE_PARAMETERS] parameters
        cdef lane_uint[TILE_ROWS] pieces
        cdef const vec* piece
        cdef vec* x
        cdef Py_ssize_t k
        cdef vec value
        cdef int v
        self.convert_to_x(tile, n_vectors)
        for k in range(self.n_classes):
            x = tile + k * TILE_VECTORS
            for v in range(n_vectors):
                self.search_pieces(k, x[v], pieces + v * LANES)
            for v in range(n_vectors):
                self.gather_parameters(k, pieces + v * LANES, parameters[v])
            for v in range(n_vectors):
                piece = parameters[v]
                value = piece[0] + piece[1] * vec_exp(piece[2] * (x[v] - piece[3]))
                x[v] = vec_min(piece[5], vec_max(piece[4], value)) + (x[v] - x[v])

    cdef inline void search_pieces(self, Py_ssize_t k, vec x, lane_uint* out) noexcept nogil:
        """Write each lane's piece to `out`, by branchless binary searches run in lockstep."""
        cdef const real* knots = <real*>self.knots.data + self.table_indices[k] * self.n_pieces
        cdef size_t[LANES] pieces
        cdef bint is_past_knot
        cdef size_t step = self.search_length // 2
        cdef uvec cells = round_to_index(x, self.search_starts.shape[1])
        cdef int lane
        for lane in range(LANES):
            pieces[lane] = self.search_starts[self.table_indices[k], (<lane_uint*>&cells)[lane]]
        while step:
            for lane in range(LANES):
                is_past_knot = knots[pieces[lane] + step] <= (<real*>&x)[lane]
                pieces[lane] += step & -<size_t>is_past_knot
            step //= 2
        for lane in range(LANES):
            out[lane] = <lane_uint>pieces[lane]
