# Argument checks. The kernels have no bounds checks, so every entry point validates its arguments.

cdef check_shape(str name, array, tuple expected):
    """Raise ValueError unless `array`, an ndarray or a memoryview, has the `expected` shape."""
    if array.shape != expected:
        raise ValueError(f"{name} has shape {array.shape}, expected {expected}")


cdef check_equal(str name, actual, expected):
    if actual != expected:
        raise ValueError(f"{name} is {actual}, expected {expected}")


cdef check_range(str name, value, minimum, maximum=None):
    """Raise ValueError unless minimum <= value <= maximum."""
    if value < minimum:
        raise ValueError(f"{name} is {value}, expected at least {minimum}")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} is {value}, expected at most {maximum}")


cdef inline check_indices(str name, indices, Py_ssize_t length):
    """Raise ValueError unless every entry of the ndarray `indices` is in range(length)."""
    if indices.size:
        check_range(f"min({name})", indices.min(), 0)
        check_range(f"max({name})", indices.max(), 0, length - 1)


cdef inline check_increasing(str name, indices):
    if not (indices[1:] > indices[: len(indices) - 1]).all():
        raise ValueError(f"{name} must be strictly increasing, got {indices}")
