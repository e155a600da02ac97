# Elementwise functions of vectors, accurate to a few ulp, and operations across lanes.

from libc.math cimport INFINITY, M_LN2, M_SQRT1_2, NAN, isnan


cdef inline vec vec_select(uvec mask, vec if_set, vec if_clear) noexcept nogil:
    return from_bits((mask & as_bits(if_set)) | (~mask & as_bits(if_clear)))


cdef inline vec vec_max(vec a, vec b) noexcept nogil:
    """Return the elementwise maximum, or `a` where either argument is NaN."""
    return vec_select(vec_less(a, b), b, a)


cdef inline vec vec_min(vec a, vec b) noexcept nogil:
    """Return the elementwise minimum, or `a` where either argument is NaN."""
    return vec_select(vec_less(b, a), b, a)


cdef inline vec vec_abs(vec x) noexcept nogil:
    return from_bits(as_bits(x) & ~as_bits(splat(-0.0)))


cdef inline bint vec_any(uvec mask) noexcept nogil:
    cdef lane_uint combined = 0
    cdef int lane
    for lane in range(LANES):
        combined |= (<lane_uint*>&mask)[lane]
    return combined != 0


cdef inline vec vec_sqrt(vec x) noexcept nogil:
    cdef int lane
    for lane in range(LANES):
        (<real*>&x)[lane] = real_sqrt((<real*>&x)[lane])
    return x


cdef inline int get_mantissa_bits() noexcept nogil:
    return 23 if IS_FLOAT32 else 52


cdef inline vec get_magic_bias() noexcept nogil:
    """Return 1.5 · 2^mantissa_bits. Adding it rounds a value to an integer, in the low bits."""
    return splat(12582912.0 if IS_FLOAT32 else 6755399441055744.0)


cdef inline vec vec_from_uint(uvec integers) noexcept nogil:
    """Convert integers of magnitude below 2^(mantissa_bits − 1) to reals."""
    return from_bits(as_bits(get_magic_bias()) + integers) - get_magic_bias()


cdef inline vec vec_exp(vec x) noexcept nogil:
    """Return exp(x) for x ≤ 0. Underflow gives 0."""
    # exp(x) = 2ⁿ exp(r) with |r| ≤ log(2)/2, and exp(r) is its Taylor series.
    cdef vec biased_n = x * splat(1 / M_LN2) + get_magic_bias()
    cdef vec n = biased_n - get_magic_bias()
    # Cody–Waite reduction: log 2 is split so that n times the first term is exact.
    cdef vec r = (x - n * splat(0.693359375)) + n * splat(2.1219444005469057e-4)
    cdef double factorial = 5040 if IS_FLOAT32 else 479001600
    cdef vec series = splat(1 / factorial)
    cdef int degree
    for degree in range(7 if IS_FLOAT32 else 12, 0, -1):
        factorial /= degree
        series = series * r + splat(1 / factorial)
    series = from_bits(as_bits(series) + (as_bits(biased_n) << get_mantissa_bits()))
    return vec_select(vec_less(x, splat(-86 if IS_FLOAT32 else -707)), splat(0), series)


cdef inline vec vec_log(vec x) noexcept nogil:
    """Return log(x) for normal x > 0. NaN and infinity give NaN."""
    # x = 2ⁿ m with m in [√½, √2), and log m = 2 atanh((m − 1)/(m + 1)).
    cdef uvec one = as_bits(splat(1))
    cdef uvec exponent = (as_bits(x) + (one - as_bits(splat(M_SQRT1_2)))) >> get_mantissa_bits()
    cdef vec m = from_bits(as_bits(x) + one - (exponent << get_mantissa_bits()))
    cdef vec n = vec_from_uint(exponent - (one >> get_mantissa_bits()))
    cdef vec ratio = (m - splat(1)) / (m + splat(1))
    cdef vec squared_ratio = ratio * ratio
    cdef vec series = splat(0)
    cdef int degree
    for degree in range(9 if IS_FLOAT32 else 19, 0, -2):
        series = series * squared_ratio + splat(2.0 / degree)
    return n * splat(M_LN2) + ratio * series + (x - x)


cdef inline void transpose_vectors(vec* vectors) noexcept nogil:
    """Transpose the (LANES, LANES) matrix whose rows are `vectors`, in place."""
    # Interleaving the upper half with the lower half log₂(LANES) times is a transposition.
    cdef vec[LANES] interleaved
    cdef int i, stage
    for stage in range(4):
        if 1 << stage < LANES:
            for i in range(LANES // 2):
                interleaved[2 * i] = zip_low(vectors[i], vectors[i + LANES // 2])
                interleaved[2 * i + 1] = zip_high(vectors[i], vectors[i + LANES // 2])
            for i in range(LANES):
                vectors[i] = interleaved[i]


cdef inline void sum_each_vector(vec* vectors) noexcept nogil:
    """Set lane i of vectors[0] to the sum of the lanes of vectors[i], for i < LANES ≤ 8."""
    # A transposition that adds the two halves, so that each stage halves the number of vectors
    cdef int stage, half, i
    for stage in range(3):
        half = LANES >> (stage + 1)
        for i in range(half):
            vectors[i] = (
                zip_low(vectors[i], vectors[i + half]) + zip_high(vectors[i], vectors[i + half])
            )
