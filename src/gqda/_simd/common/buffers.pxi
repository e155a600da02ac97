# Array buffers and aligned scratch memory. Each is released with the Python object that owns it.

cimport cython
from cpython.buffer cimport PyBUF_RECORDS, PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc

from gqda._simd.matrix_view cimport MatrixView


cdef extern from "Python.h":
    const bint PY_LITTLE_ENDIAN


cdef enum:
    CACHE_LINE_BYTES = 64


@cython.final
@cython.internal
cdef class Buffer:
    """An array's buffer. Acquiring a typed memoryview instead is too slow for a one-row call."""

    cdef Py_buffer view

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    cdef inline bint has_native_floats(self) noexcept:
        """Return whether the items are aligned float32 or float64 in native byte order."""
        cdef const char* format_code = self.view.format
        cdef size_t address_bits = <size_t>self.view.buf
        cdef int axis
        # NumPy prefixes the format of unaligned data, and of any dtype with an explicit byte order.
        # An explicit native order does not imply alignment, so that case is checked here.
        if format_code[0] == (c"<" if PY_LITTLE_ENDIAN else c">"):
            for axis in range(self.view.ndim):
                if self.view.shape[axis] > 1:
                    address_bits |= <size_t>self.view.strides[axis]
            if self.view.len and address_bits & <size_t>(self.view.itemsize - 1):
                return False
            format_code += 1
        return format_code[0] == c"d" or format_code[0] == c"f"

    cdef inline MatrixView as_matrix(self) except *:
        """Return a view of the last two axes. A 1-D array is a single row."""
        cdef MatrixView matrix
        cdef int last_axis = self.view.ndim - 1
        if last_axis < 0 or not self.has_native_floats():
            raise make_buffer_type_error(&self.view)
        matrix.data = <char*>self.view.buf
        matrix.is_float32 = self.view.itemsize == sizeof(float)
        matrix.n_columns = self.view.shape[last_axis]
        matrix.column_stride = self.view.strides[last_axis]
        matrix.n_rows = self.view.shape[last_axis - 1] if last_axis else 1
        matrix.row_stride = self.view.strides[last_axis - 1] if last_axis else 0
        return matrix


cdef make_buffer_type_error(const Py_buffer* view):
    return TypeError(
        "expected an aligned, native float32 or float64 array with ndim >= 1, "
        f"got format {view.format.decode()!r} with ndim={view.ndim}"
    )


cdef inline Buffer get_buffer(array, bint writable=False):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    PyObject_GetBuffer(array, &buffer.view, PyBUF_RECORDS if writable else PyBUF_RECORDS_RO)
    return buffer


@cython.final
@cython.internal
cdef class AlignedMemory:
    """Uninitialised memory. `data` is aligned to a cache line."""

    cdef void* allocation
    cdef void* data

    def __dealloc__(self):
        PyMem_RawFree(self.allocation)


cdef inline AlignedMemory allocate_aligned(Py_ssize_t count, size_t itemsize):
    """Allocate `count` items of `itemsize` bytes. Raises MemoryError on overflow or failure."""
    cdef AlignedMemory memory = AlignedMemory.__new__(AlignedMemory)
    cdef size_t offset_mask = CACHE_LINE_BYTES - 1
    if <size_t>count < (<size_t>-1) // 2 // itemsize:
        memory.allocation = PyMem_RawMalloc(count * itemsize + CACHE_LINE_BYTES)
    if memory.allocation == NULL:
        raise MemoryError(f"cannot allocate {count} items of {itemsize} bytes")
    memory.data = <void*>((<size_t>memory.allocation + offset_mask) & ~offset_mask)
    return memory
