"""Hashing of labels, to encode them without a sort, and of rows, to sample them."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

include "../_simd/common/buffers.pxi"

cdef uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15ULL  # 2⁶⁴ / φ


cdef inline uint64_t mix_bits(uint64_t x) noexcept nogil:
    """Apply the SplitMix64 finalizer: a bijection in which each input bit affects every bit."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


cdef int check_length(str name, Py_ssize_t length, Py_ssize_t n_rows) except -1:
    """Raise ValueError unless the array called `name` has one element for each row."""
    if length != n_rows:
        raise ValueError(f"{name} has length {length}, expected n_rows={n_rows}")
    return 0


def hash_rows(X, const uint64_t[::1] seeds, uint64_t[::1] out):
    """Set out[i] to a hash of seeds[i] and the values in X[i].

    `X` is float32 or float64, of shape (n_rows, n_columns). The hash does not depend on the dtype,
    the sign of a zero or the payload of a NaN.
    """
    cdef Buffer buffer = get_buffer(X)
    cdef MatrixView rows = buffer.as_matrix()
    cdef Py_ssize_t i, j
    cdef uint64_t row_hash, column_salt
    cdef uint64_t value_bits = 0
    cdef double value
    cdef char* element
    check_length("seeds", seeds.shape[0], rows.n_rows)
    check_length("out", out.shape[0], rows.n_rows)
    with nogil:
        for i in range(rows.n_rows):
            row_hash = mix_bits(seeds[i])
            column_salt = 0
            for j in range(rows.n_columns):
                element = rows.data + i * rows.row_stride + j * rows.column_stride
                # Adding 0.0 converts −0.0 to 0.0.
                value = ((<float*>element)[0] if rows.is_float32 else (<double*>element)[0]) + 0.0
                memcpy(&value_bits, &value, sizeof(value_bits))
                # NaN has many bit patterns, so use one constant for all of them.
                value_bits = value_bits if value == value else GOLDEN_RATIO
                column_salt += GOLDEN_RATIO
                row_hash += mix_bits(value_bits + column_salt)
            out[i] = mix_bits(row_hash)


def encode_words(const uint32_t[:, ::1] labels, int[::1] codes, Py_ssize_t max_distinct):
    """Encode fixed-width labels as 0, 1, 2, ... in order of first occurrence.

    `labels`, of shape (n_rows, n_words), holds the bytes of each label as 32-bit words. The codes
    are written to `codes`, of shape (n_rows,). Returns the index of the first occurrence of each
    distinct label. Stops early, leaving `codes` incomplete, at `max_distinct` + 1 distinct labels.
    """
    cdef Py_ssize_t n_rows = labels.shape[0]
    cdef Py_ssize_t n_words = labels.shape[1]
    cdef Py_ssize_t n_distinct = 0
    cdef Py_ssize_t i, j
    cdef size_t n_slots = 64
    cdef size_t slot
    cdef uint64_t label_hash
    cdef uint32_t differing_bits
    cdef int code
    check_length("codes", codes.shape[0], n_rows)
    # A hash table with linear probing, at most half full. A slot holds a code, or −1 if empty.
    while n_slots < 2 * <size_t>min(n_rows, max_distinct + 1):
        n_slots *= 2
    cdef AlignedMemory slot_memory = allocate_aligned(n_slots, sizeof(int))
    cdef AlignedMemory index_memory = allocate_aligned(n_slots, sizeof(Py_ssize_t))
    cdef int* slots = <int*>slot_memory.data
    cdef Py_ssize_t* first_indices = <Py_ssize_t*>index_memory.data
    with nogil:
        memset(slots, -1, n_slots * sizeof(int))
        for i in range(n_rows):
            label_hash = 0
            for j in range(n_words):
                label_hash = (label_hash + labels[i, j]) * GOLDEN_RATIO
            slot = mix_bits(label_hash) & (n_slots - 1)
            while slots[slot] >= 0:
                differing_bits = 0
                for j in range(n_words):
                    differing_bits |= labels[i, j] ^ labels[first_indices[slots[slot]], j]
                if not differing_bits:
                    break
                slot = (slot + 1) & (n_slots - 1)
            code = slots[slot]
            if code < 0:
                code = <int>n_distinct
                slots[slot] = code
                first_indices[n_distinct] = i
                n_distinct += 1
                if n_distinct > max_distinct:
                    break
            codes[i] = code
    return [first_indices[i] for i in range(n_distinct)]


def encode_objects(list labels, int[::1] codes, Py_ssize_t max_distinct):
    """Encode a list of hashable `labels`, with the same outputs as `encode_words`."""
    cdef dict code_by_label = {}
    cdef list first_indices = []
    cdef Py_ssize_t i
    check_length("codes", codes.shape[0], len(labels))
    for i, label in enumerate(labels):
        code = code_by_label.get(label)
        if code is None:
            code = len(first_indices)
            code_by_label[label] = code
            first_indices.append(i)
            if len(first_indices) > max_distinct:
                break
        codes[i] = code
    return first_indices


def remap_codes(int[::1] codes, const int[::1] mapping):
    """Replace each of `codes` with mapping[code], in place. Out-of-range codes are unchanged."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(codes.shape[0]):
            if 0 <= codes[i] < mapping.shape[0]:
                codes[i] = mapping[codes[i]]
