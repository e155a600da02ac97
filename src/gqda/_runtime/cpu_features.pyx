"""Run-time detection of the instruction sets that this CPU supports."""

cdef extern from *:
    """
    #if defined(__GNUC__) && defined(__x86_64__) && !defined(_WIN32)
    #define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    #define HAS_AVX512 (HAS_AVX2 && __builtin_cpu_supports("avx512f") \\
        && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    #else
    #define HAS_AVX2 0
    #define HAS_AVX512 0
    #endif
    """
    const bint HAS_AVX2
    const bint HAS_AVX512


def get_supported_kernels():
    """Return the names of the kernel variants that this CPU can run, fastest first."""
    names = []
    if HAS_AVX512:
        names.append("avx512")
    if HAS_AVX2:
        names.append("avx2")
    return [*names, "baseline", "blas"]
