"""Validation of class labels, and their encoding as indices into the sorted classes.

In each function, `name` identifies the argument in errors.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gqda._input.arrays import as_array
from gqda._input.limits import MAX_CLASSES, check_class_count
from gqda._input.predicates import is_missing
from gqda._runtime import hashing
from gqda._runtime.thread_pool import run_chunks
from gqda._types import Array


def encode_labels(
    y: Any, n_rows: int, name: str = "y", n_threads: int = 1
) -> tuple[Array, NDArray[np.intc]]:
    """Return the (K,) sorted unique labels of `y`, and the (n_rows,) index of each row's label."""
    labels = as_labels(y, n_rows, name)
    codes = np.empty(n_rows, np.intc)

    # Each thread encodes one shard independently. Hashing Python objects needs the GIL.
    n_shards = 1 if labels.dtype.kind == "O" else n_threads
    shards = [slice(i * n_rows // n_shards, (i + 1) * n_rows // n_shards) for i in range(n_shards)]
    first_rows_by_shard: list[list[int]] = [[]] * n_shards

    def factorize_shard(index: int) -> None:
        shard = shards[index]
        first_rows_by_shard[index] = _factorize_labels(labels[shard], codes[shard], name)

    run_chunks(factorize_shard, n_shards, n_threads)

    # Sorting the unique labels of all shards merges those that several shards have.
    first_rows = [
        shard.start + row
        for shard, rows in zip(shards, first_rows_by_shard, strict=True)
        for row in rows
    ]
    shard_labels = labels[first_rows]
    _check_label_values(shard_labels, first_rows, name)
    check_class_count(max(map(len, first_rows_by_shard)))
    classes, inverse = np.unique(_normalize_label_dtype(shard_labels), return_inverse=True)
    check_class_count(len(classes))
    class_indices = inverse.astype(np.intc)
    offsets = [0, *accumulate(map(len, first_rows_by_shard))]

    def recode_shard(index: int) -> None:
        hashing.remap_codes(
            codes[shards[index]], class_indices[offsets[index] : offsets[index + 1]]
        )

    run_chunks(recode_shard, n_shards, n_threads)
    return classes, codes


def merge_classes(left: Array, right: Array) -> tuple[Array, Array, Array]:
    """Return the sorted union of two class arrays, and the indices in it of `left` and `right`."""
    if left.dtype.kind == right.dtype.kind:
        labels = np.concatenate([left, right])
    else:
        labels = np.array([*left.tolist(), *right.tolist()], dtype=object)
    classes, codes = encode_labels(labels, len(labels))
    return classes, codes[: len(left)], codes[len(left) :]


def as_labels(y: Any, n_rows: int, name: str = "y") -> Array:
    """Convert `y` to an array of shape (n_rows,). `encode_labels` validates its values."""
    labels = as_array(y, name)
    if labels.ndim == 0:
        raise TypeError(f"{name} must be a sequence of labels, but it is a {type(y).__name__}.")
    if labels.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must hold one label a row, but its shape is {labels.shape}.")
    if len(labels) != n_rows:
        raise ValueError(f"{name} has {len(labels)} labels for {n_rows} rows.")
    if hasattr(labels, "mask") and labels.mask.any():
        raise make_missing_label_error(name, int(labels.mask.argmax()))
    if labels.dtype.kind in "cV" or labels.dtype.char == "g":
        raise TypeError(f"{name} must hold strings, integers or bools, not {labels.dtype}.")
    if labels.dtype.kind in "USf" and isinstance(y, Sequence):
        # NumPy's dtype promotion may have rounded large integers, or converted values to strings.
        objects = np.asarray(y, dtype=object).reshape(-1)
        if len(set(map(type, objects))) > 1 or objects.tolist() != labels.reshape(-1).tolist():
            return objects
    return np.asarray(labels, dtype=object if labels.dtype.kind == "T" else None).reshape(-1)


def make_missing_label_error(name: str, row: int) -> ValueError:
    return ValueError(f"{name} has a missing label (NaN or None) at row {row}.")


def _factorize_labels(labels: Array, codes: NDArray[np.intc], name: str) -> list[int]:
    """Fill the (n,) `codes`, numbering the unique `labels` in order of first appearance.

    Returns the first row of each unique label.
    """
    if labels.dtype.kind != "O":
        return hashing.encode_words(_as_uint32_words(labels), codes, MAX_CLASSES)
    try:
        return hashing.encode_objects(labels.tolist(), codes, MAX_CLASSES)
    except TypeError as error:
        raise TypeError(f"{name} must hold strings, integers or bools: {error}.") from error


def _as_uint32_words(labels: Array) -> NDArray[np.uint32]:
    """View the (n,) `labels` as (n, n_words), after widening them to a multiple of 4 bytes."""
    itemsize = labels.dtype.itemsize
    if itemsize % 4 or not itemsize:
        padded_dtype = f"S{itemsize // 4 * 4 + 4}" if labels.dtype.kind == "S" else np.float32
        labels = labels.astype(padded_dtype)
    words = np.require(labels, requirements=["C", "A"]).view(np.uint32)
    return words.reshape(len(labels), labels.dtype.itemsize // 4)


def _check_label_values(labels: Array, rows: list[int], name: str) -> None:
    """Raise if `labels`, taken from `rows`, are missing, non-integer floats or of mixed types."""
    if labels.dtype.kind in "biuUS":
        return
    example_by_type = {}
    for row, label in zip(rows, labels.tolist(), strict=True):
        if is_missing(label):
            raise make_missing_label_error(name, row)
        if isinstance(label, float | np.floating) and not float(label).is_integer():
            raise ValueError(
                f"{name} looks continuous: row {row} holds {label}. "
                "Class labels must be strings, integers, bools or integer-valued floats."
            )
        if labels.dtype.kind == "O":
            example_by_type[_get_label_type(label, name)] = label
    if len(example_by_type) > 1:
        first, second, *_ = example_by_type.values()
        raise TypeError(f"{name} mixes labels of different types: {first!r} and {second!r}.")


def _get_label_type(label: object, name: str) -> type:
    """Return str, bytes, or int for any number or bool. Raise TypeError for any other `label`."""
    for string_type in (str, bytes):
        if isinstance(label, string_type):
            return string_type
    if isinstance(label, int | float | np.integer | np.floating | np.bool_):
        return int
    raise TypeError(f"{name} must hold strings, integers or bools, but it holds {label!r:.60}.")


def _normalize_label_dtype(labels: Array) -> Array:
    """Convert `labels` to a dtype that does not depend on how they were stored or chunked."""
    if labels.dtype.kind in "US":
        return np.array(labels.tolist(), dtype=labels.dtype.kind)
    if labels.dtype.kind == "O" and len(labels) and not isinstance(labels[0], str):
        values = [
            label.item() if isinstance(label, np.generic) else label for label in labels.tolist()
        ]
        inferred = np.array(values)
        return inferred if inferred.tolist() == values else np.array(values, dtype=object)
    return labels.astype(labels.dtype.newbyteorder("="), copy=False)
