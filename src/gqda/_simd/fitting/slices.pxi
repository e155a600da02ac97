# Vector loads and stores for float64 arrays whose length need not be a multiple of LANES.

from libc.string cimport memcpy


cdef inline vec load_slice(
    const double* values, Py_ssize_t start, Py_ssize_t length
) noexcept nogil:
    """Return values[start : start + LANES], with 0 in the lanes past `length`."""
    cdef vec x = splat(0)
    if start + LANES <= length:
        return load_unaligned(values + start)
    memcpy(&x, values + start, (length - start) * sizeof(double))
    return x


cdef inline void store_slice(
    double* values, Py_ssize_t start, Py_ssize_t length, vec x
) noexcept nogil:
    """Set values[start : start + LANES] to `x`, omitting the lanes past `length`."""
    if start + LANES <= length:
        store_unaligned(values + start, x)
    else:
        memcpy(values + start, &x, (length - start) * sizeof(double))
