"""A fast path from lists, tuples and dicts of Python numbers, such as parsed JSON, to an array."""

import numpy as np

include "../_simd/common/buffers.pxi"

cdef object np_empty = np.empty


cdef inline bint read_number(value, double* out) except -1:
    """Store `value` in out[0] if it is a float or an int (not a bool). Return whether it is."""
    if not (isinstance(value, float) or type(value) is int):
        return False
    out[0] = value
    return True


cdef bint read_row(row, Py_ssize_t n_features, tuple feature_names, double* out) except -1:
    """Copy `row` to out[:n_features]. Return False if it is not a literal row of that length."""
    cdef Py_ssize_t j
    if not (type(row) in (list, tuple, dict) and len(row) == n_features):
        return False
    if type(row) is not dict:
        row = tuple(row)  # another thread could shorten a list during the loop
    elif feature_names is None:
        return False
    for j in range(n_features):
        value = (<dict>row).get(feature_names[j]) if type(row) is dict else (<tuple>row)[j]
        if not read_number(value, out + j):
            return False
    return True


def read_literal_rows(rows, Py_ssize_t n_features, tuple feature_names=None):
    """Convert `rows` to a float64 array, or return None if they need the general input path.

    A literal row is a list or tuple of `n_features` floats and ints, or a dict of them whose keys
    are exactly `feature_names`. One row gives shape (n_features,). A list or tuple of rows, all
    of one type, gives shape (n_rows, n_features).
    """
    if not (type(rows) in (list, tuple, dict) and len(rows)):
        return None
    if feature_names is not None and len(feature_names) != n_features:
        raise ValueError(
            f"feature_names has length {len(feature_names)}, expected n_features={n_features}"
        )
    cdef tuple batch = (rows,) if type(rows) is dict else tuple(rows)
    row_type = type(batch[0])
    if row_type in (list, tuple, dict) and type(rows) is not dict:
        if len(batch[0]) != n_features:
            return None
        out = np_empty((len(batch), n_features))
    else:
        batch = (rows,)
        row_type = type(rows)
        out = np_empty(n_features)
    cdef Buffer buffer = get_buffer(out, True)
    cdef double* out_row = <double*>buffer.view.buf
    try:
        for row in batch:
            if not (type(row) is row_type and read_row(row, n_features, feature_names, out_row)):
                return None
            out_row += n_features
    except OverflowError:  # an int outside the range of float64
        return None
    return out
