"""Splitting rows into blocks and products into tiles, so that no array has K·p entries a row."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

# The maximum size of an intermediate array, if the row count is known: 32 MB of float64.
TILE_ENTRIES = 1 << 22
# Its column count in a graph, where the row count is unknown. ONNX Runtime took up to 1.25 times as
# long with 64 on one row, and with 512 on 20,000 rows.
_GRAPH_TILE_WIDTH = 128
# A tile holds the panels of this many classes, which saves a third of the multiplications.
_CLASSES_PER_TILE = 3
# With fewer matrix entries in a panel, its graph nodes cost more on one row than it saves.
_MIN_PANEL_ENTRIES = 1 << 14


def iter_slices(length: int, step: int) -> Iterator[slice]:
    """Yield the slices of `step` items that cover ``range(length)``; the last may be shorter."""
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def split_evenly(interval: slice, max_length: int) -> list[slice]:
    """Split `interval` into the fewest near-equal slices of at most max(max_length, 1) items."""
    length = interval.stop - interval.start
    n_slices = -(-length // max(max_length, 1))
    boundaries = (interval.start + length * i // n_slices for i in range(n_slices + 1))
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def get_rows_per_block(entries_per_row: int) -> int:
    """Return the row count of a block whose largest untiled array has `entries_per_row` columns."""
    return max(1, TILE_ENTRIES // max(entries_per_row, _GRAPH_TILE_WIDTH))


def _get_tile_width(Z: Any) -> int:
    """Return the maximum number of entries for each row of `Z` in one intermediate array."""
    n_rows, n_features = Z.shape
    width_for_rows = 0 if n_rows is None else TILE_ENTRIES // max(n_rows, 1)
    return max(n_features, _GRAPH_TILE_WIDTH, width_for_rows)


def split_classes(Z: Any, classes: slice, entries_per_class: int) -> list[slice]:
    """Split `classes` into tiles, where a class needs `entries_per_class` for each row of `Z`."""
    return split_evenly(classes, _get_tile_width(Z) // entries_per_class)


def split_panels(Z: Any, classes: slice) -> list[slice]:
    """Split the p rows of the triangular matrices of `classes` into panels.

    A panel's product skips the zeros to the right of its last row.
    """
    n_features = Z.shape[1]
    min_height = _MIN_PANEL_ENTRIES // (n_features * (classes.stop - classes.start))
    height = max(_get_tile_width(Z) // _CLASSES_PER_TILE, min_height)
    return split_evenly(slice(0, n_features), height)
