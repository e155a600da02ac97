# The vector types, the intrinsics, and the constants that depend on the instruction set. No other
# file contains C or tests for an instruction set: they are written in terms of these constants.
#
# The build defines REAL_BITS and VECTOR_BYTES. With VECTOR_BYTES=0 a vector is a scalar.

cdef extern from * nogil:
    """
    #include <math.h>
    #include <stdint.h>
    #include <string.h>

    #if REAL_BITS == 32
    typedef float real;
    typedef uint32_t lane_uint;
    #define real_sqrt sqrtf
    #else
    typedef double real;
    typedef uint64_t lane_uint;
    #define real_sqrt sqrt
    #endif

    #if VECTOR_BYTES == 64 || defined(__aarch64__)
    #define N_REGISTERS 32
    #else
    #define N_REGISTERS 16
    #endif
    #define PANEL_WIDTH (N_REGISTERS / 4)
    #define SQUARE_TILE (N_REGISTERS == 32 ? 4 : 3)

    #if VECTOR_BYTES
    #undef CYTHON_INLINE
    #define CYTHON_INLINE inline __attribute__((always_inline))
    #define LANES (VECTOR_BYTES * 8 / REAL_BITS)
    #define VECTOR(type, n) type __attribute__((vector_size(n * sizeof(type))))
    #define UNALIGNED(type, n) VECTOR(type, n) __attribute__((aligned(sizeof(type))))
    #define CONVERT __builtin_convertvector
    #define prefetch(address) __builtin_prefetch((const void *)(address), 0, 2)
    #define as_bits(x) ((uvec)(x))
    #define from_bits(x) ((vec)(x))
    #define vec_less(a, b) ((uvec)((a) < (b)))
    #define vec_equal(a, b) ((uvec)((a) == (b)))
    #if LANES == 2
    #define ZIP_INDICES(i) i, i + 2
    #elif LANES == 4
    #define ZIP_INDICES(i) i, i + 4, i + 1, i + 5
    #elif LANES == 8
    #define ZIP_INDICES(i) i, i + 8, i + 1, i + 9, i + 2, i + 10, i + 3, i + 11
    #else
    #define ZIP_INDICES(i) i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19, \\
        i + 4, i + 20, i + 5, i + 21, i + 6, i + 22, i + 7, i + 23
    #endif
    #ifdef __clang__
    #define ZIP(a, b, i) __builtin_shufflevector(a, b, ZIP_INDICES(i))
    #else
    #define ZIP(a, b, i) __builtin_shuffle(a, b, (uvec){ZIP_INDICES(i)})
    #endif
    #else
    #define LANES 1
    #define VECTOR(type, n) type
    #define UNALIGNED(type, n) type
    #define CONVERT(x, type) ((type)(x))
    #define prefetch(address) ((void)0)
    static inline lane_uint as_bits(real x) { lane_uint y; memcpy(&y, &x, sizeof y); return y; }
    static inline real from_bits(lane_uint x) { real y; memcpy(&y, &x, sizeof y); return y; }
    #define vec_less(a, b) ((lane_uint)0 - ((a) < (b)))
    #define vec_equal(a, b) ((lane_uint)0 - ((a) == (b)))
    #define ZIP(a, b, i) (a)
    #endif

    typedef VECTOR(real, LANES) vec;
    typedef VECTOR(lane_uint, LANES) uvec;
    typedef UNALIGNED(real, LANES) unaligned_vec;
    typedef UNALIGNED(real, PANEL_WIDTH) panel_vec;
    typedef UNALIGNED(double, LANES) vec_f64;
    typedef UNALIGNED(float, LANES) vec_f32;

    #define splat(x) ((real)(x) - (vec){0})
    #define splat_uint(x) ((lane_uint)(x) - (uvec){0})
    #define splat_panel(x) ((real)(x) - (panel_vec){0})
    #define splat_f64(x) ((double)(x) - (vec_f64){0})
    #define zip_low(a, b) ZIP(a, b, 0)
    #define zip_high(a, b) ZIP(a, b, LANES / 2)
    #define load_unaligned(address) (*(const unaligned_vec *)(address))
    #define store_unaligned(address, x) (*(unaligned_vec *)(address) = (x))
    #define load_panel(address) (*(const panel_vec *)(address))
    #define store_panel(address, x) (*(panel_vec *)(address) = (x))
    #define from_f64(x) CONVERT(x, vec)
    #define to_f64(x) CONVERT(x, vec_f64)
    #define load_centered_f64(x, c) CONVERT(*(const vec_f64 *)(x) - *(const vec_f64 *)(c), vec)
    #define load_centered_f32(x, c) \\
        CONVERT(CONVERT(*(const vec_f32 *)(x), vec_f64) - *(const vec_f64 *)(c), vec)

    enum {
        IS_FLOAT32 = REAL_BITS == 32,
        USES_BLAS = !VECTOR_BYTES,
        TILE_VECTORS = 3,
        TILE_ROWS = TILE_VECTORS * LANES,
        GRAM_MAX_FEATURES = LANES > 2 ? 400 : 32
    };
    """
    # The vectors are declared as scalars, so Cython passes their arithmetic to the C compiler.
    ctypedef double real  # float or double
    ctypedef size_t lane_uint  # an unsigned integer of the size of a real
    ctypedef double vec  # LANES reals
    ctypedef size_t uvec  # LANES lane_uints. A comparison returns a mask: all ones or 0 per lane.
    ctypedef double vec_f64  # LANES float64
    ctypedef double panel_vec  # PANEL_WIDTH reals

    enum:
        IS_FLOAT32
        USES_BLAS  # the scalar build, in which BLAS replaces the microkernels
        LANES
        # The main register tile has PANEL_WIDTH × TILE_VECTORS accumulators, which occupy three
        # quarters of the registers.
        TILE_VECTORS
        TILE_ROWS  # TILE_VECTORS · LANES; NR in BLIS
        PANEL_WIDTH  # outputs computed at once; MR in BLIS
        SQUARE_TILE  # the side of the square register tile of Cholesky factors and Gram matrices
        GRAM_MAX_FEATURES  # with more features, syrk is as fast as the Gram microkernels

    real real_sqrt(real)
    vec splat(double)
    uvec splat_uint(lane_uint)
    panel_vec splat_panel(double)
    vec_f64 splat_f64(double)
    vec from_f64(vec_f64)
    vec_f64 to_f64(vec)
    uvec as_bits(vec)
    vec from_bits(uvec)
    uvec vec_less(vec, vec)
    uvec vec_equal(vec, vec)
    vec zip_low(vec, vec)  # the lower halves of two vectors, interleaved
    vec zip_high(vec, vec)
    vec load_unaligned(const void*)  # the address needs only the alignment of a real
    void store_unaligned(void*, vec)
    panel_vec load_panel(const real*)
    void store_panel(real*, panel_vec)
    vec load_centered_f64(const void*, const double*)  # x − center for LANES values, in float64
    vec load_centered_f32(const void*, const double*)
    void prefetch(size_t)
