"""Reading a table of training rows one block at a time."""

from collections.abc import Iterator

from gqda._fit.progress import refresh_progress
from gqda._input import Table
from gqda._types import Array

_MIN_BLOCK_ROWS = 512  # unless a copy of them would exceed _MAX_COPY_ENTRIES
_COPY_ENTRIES = 1 << 19  # 4 MB, the usual size of a copied block
_MAX_COPY_ENTRIES = 1 << 22  # 32 MB
_MAX_BLOCK_ROWS = 1 << 18
_MAX_BLOCK_MULTIPLICATIONS = 1 << 33  # rows × p², a small fraction of a second


def get_block_rows(table: Table, will_copy: bool = False) -> int:
    """Return how many rows of `table` to read at once.

    Memory limits a block if reading it makes a copy, or the caller `will_copy` it. Otherwise the
    time to add it to a scatter matrix does.
    """
    n_features = table.n_features
    if will_copy or table.copies_on_read:
        min_rows = min(_MIN_BLOCK_ROWS, _MAX_COPY_ENTRIES // n_features + 1)
        return max(min_rows, _COPY_ENTRIES // (n_features + 8))
    return max(_MIN_BLOCK_ROWS, min(_MAX_BLOCK_ROWS, _MAX_BLOCK_MULTIPLICATIONS // n_features**2))


def iter_blocks(table: Table, block_rows: int | None = None) -> Iterator[tuple[slice, Array]]:
    """Yield the slice and the values of each block of `table`, and refresh the progress bar.

    By default, `block_rows` is small enough for the caller to copy a block.
    """
    block_rows = block_rows or get_block_rows(table, will_copy=True)
    for start in range(0, table.n_rows, block_rows):
        stop = min(start + block_rows, table.n_rows)
        yield slice(start, stop), table.read(start, stop)
        refresh_progress()
