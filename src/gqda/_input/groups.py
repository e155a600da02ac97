"""Conversion of group labels to integer keys that are the same in every chunk and process."""

from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gqda._input.labels import as_labels, make_missing_label_error
from gqda._input.predicates import is_missing
from gqda._types import Array


def compute_group_keys(groups: Any, n_rows: int) -> NDArray[np.uint64]:
    """Return (n_rows,) keys that are equal where the labels in `groups` are.

    Unlike the number of classes, the number of groups has no limit.
    """
    labels = as_labels(groups, n_rows, "groups")
    if labels.dtype.kind in "biu":
        return labels.astype(np.uint64)
    if labels.dtype.kind in "mM":
        return _compute_time_keys(labels)
    values = labels.tolist()
    unique_values = set(values)
    if any(map(is_missing, unique_values)):
        first_row = next(row for row, value in enumerate(values) if is_missing(value))
        raise make_missing_label_error("groups", first_row)
    key_by_label = {label: _hash_label(label) for label in unique_values}
    return np.fromiter(map(key_by_label.__getitem__, values), np.uint64, n_rows)


def _compute_time_keys(labels: Array) -> NDArray[np.uint64]:
    """Convert datetime or timedelta `labels` to nanoseconds modulo 2⁶⁴.

    These keys do not depend on the unit, and do not overflow for a distant date.
    """
    is_nat = np.isnat(labels)
    if is_nat.any():
        raise make_missing_label_error("groups", int(is_nat.argmax()))
    if labels.dtype.kind == "M" and np.datetime_data(labels.dtype)[0] in ("Y", "M"):
        labels = labels.astype("M8[D]")  # years and months have no fixed length
    unit, count = np.datetime_data(labels.dtype)
    nanoseconds_per_tick = np.array(count, f"m8[{unit}]").astype("m8[ns]").astype(np.uint64)
    return labels.astype(np.int64).astype(np.uint64) * np.maximum(nanoseconds_per_tick, 1)


def _hash_label(label: Any) -> int:
    """Return a 64-bit key: an integer-valued `label` modulo 2⁶⁴, or else a hash of its string."""
    if isinstance(label, int | float | np.integer | np.floating) and label % 1 == 0:
        return int(label) % 2**64
    encoded = str(label).encode(errors="surrogatepass")
    return int.from_bytes(blake2b(encoded, digest_size=8).digest())
