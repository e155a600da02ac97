cdef struct MatrixView:
    # A strided matrix of float32 or float64. Strides are in bytes, and may be negative.
    char* data
    Py_ssize_t n_rows
    Py_ssize_t n_columns
    Py_ssize_t row_stride
    Py_ssize_t column_stride
    bint is_float32
