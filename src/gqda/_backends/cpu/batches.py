"""Passing a table through a scorer in chunks: in bounded memory, on threads, and interruptibly."""

from collections.abc import Callable
from typing import NoReturn, Protocol

import numpy as np
from numpy.typing import DTypeLike

from gqda._backends import output_specs as specs
from gqda._backends.cpu.threads import choose_workers, run_chunks
from gqda._input import Table
from gqda._runtime.dispatch import get_scoring_kernels
from gqda._types import Array

# The kernels' codes for the outputs that every scorer has
DISTANCES = int(get_scoring_kernels(8).Output.DISTANCES)
SCORES = int(get_scoring_kernels(8).Output.SCORES)
LOG_PROBABILITIES = int(get_scoring_kernels(8).Output.LOG_PROBABILITIES)
PROBABILITIES = int(get_scoring_kernels(8).Output.PROBABILITIES)
LABELS = int(get_scoring_kernels(8).Output.LABELS)
KERNEL_OUTPUTS = {
    specs.ACTIVE_DISTANCES: DISTANCES,
    specs.SCORES: SCORES,
    specs.LOG_PROBABILITIES: LOG_PROBABILITIES,
    specs.PROBABILITIES: PROBABILITIES,
    specs.LABELS: LABELS,
}

_TARGET_CHUNK_NANOSECONDS = 5e6
_MAX_CHUNK_NANOSECONDS = 2e8  # so that Ctrl-C takes effect promptly
_MIN_CHUNK_NANOSECONDS = 1e6  # to amortize the time for which each chunk holds the GIL
_MIN_CHUNK_NANOSECONDS_PER_WORKER = 6e4  # as the threads contend for the GIL
_MAX_COPY_BYTES = 6 << 20  # of rows copied at once, over all threads
_MIN_COPY_BYTES_PER_WORKER = 2 << 20
_CHUNK_ALIGNMENT = 96  # rows: a whole number of tiles in every kernel
_VECTOR_ROWS = 16  # the alignment of smaller chunks: the widest vector
# Fewer rows use the single-row kernel, which rounds differently. No piece of a batch may be
# shorter, or the result would depend on the number of threads.
_MIN_BATCH_ROWS = 4

# fallback(rows, out, unscored_mask) writes the outputs of the masked rows to `out`. It returns the
# index of the first row that it cannot score, or -1.
type Fallback = Callable[[Array, Array, Array], int]
# postprocess(rows, values) maps a kernel's values for the rows to another output.
type Postprocess = Callable[[Array, Array], Array]
# diagnose_row(table, row) may raise a specific error for a row that could not be scored.
type DiagnoseRow = Callable[[Table, int], None]


class BatchScorer(Protocol):
    """The members of a kernel's scorer that this module uses."""

    @property
    def n_classes(self) -> int: ...
    @property
    def calls_blas(self) -> bool: ...
    def estimate_row_nanoseconds(self, output: int, /) -> float: ...
    def get_min_efficient_rows(self, output: int, /) -> int: ...
    def score(
        self,
        X: Array,
        output: int,
        out: Array,
        unscored_mask: Array | None = None,
        n_threads: int = 1,
        /,
    ) -> int: ...


def score_rows(
    scorer: BatchScorer,
    output: int,
    fallback: Fallback | None,
    rows: Array,
    out: Array,
    n_threads: int = 1,
) -> int:
    """Write `output` for the (n, p) `rows` to `out`, using `fallback` for those `scorer` rejects.

    Returns the index of the first row that neither can score, or -1.
    """
    if fallback is None:
        return scorer.score(rows, output, out, None, n_threads)
    unscored_mask = np.zeros(len(rows), np.uint8)
    scorer.score(rows, output, out, unscored_mask, n_threads)
    return fallback(rows, out, unscored_mask) if np.count_nonzero(unscored_mask) else -1


def find_unscored_rows(unscored_mask: Array) -> Array:
    """Return the indices of the masked rows, repeated if needed to use the batch's own kernel."""
    indices = np.flatnonzero(unscored_mask.view(bool))
    if len(indices) < _MIN_BATCH_ROWS <= len(unscored_mask):
        return indices.repeat(_MIN_BATCH_ROWS)
    return indices


def make_postprocess_fallback(
    scorer: BatchScorer,
    output: int,
    dtype: DTypeLike,
    fallback: Fallback | None,
    postprocess: Postprocess,
) -> Fallback:
    """Return a fallback that applies `postprocess` to the `output` of `scorer` and `fallback`."""

    def score_unscored_rows(rows: Array, out: Array, unscored_mask: Array) -> int:
        indices = find_unscored_rows(unscored_mask)
        subset = rows[indices]
        values = np.empty((len(subset), scorer.n_classes), dtype)
        failed_row = score_rows(scorer, output, fallback, subset, values)
        if failed_row >= 0:
            return int(indices[failed_row])
        out[indices] = postprocess(subset, values)
        return -1

    return score_unscored_rows


def _choose_chunk_rows(
    scorer: BatchScorer, output: int, n_rows: int, workers: int, bytes_per_row: int
) -> int:
    """Return the row count of a chunk, for a task that copies `bytes_per_row`."""
    row_time = scorer.estimate_row_nanoseconds(output)
    efficient_rows = min(scorer.get_min_efficient_rows(output), _MAX_CHUNK_NANOSECONDS / row_time)
    target_rows = max(_TARGET_CHUNK_NANOSECONDS / row_time, efficient_rows)
    if workers > 1:  # make enough chunks for the threads to finish together
        min_time = max(_MIN_CHUNK_NANOSECONDS, workers * _MIN_CHUNK_NANOSECONDS_PER_WORKER)
        min_rows = min_time / row_time
        balanced_rows = max(n_rows / (8 * workers), min_rows, efficient_rows)
        rows_per_worker = max(n_rows / workers + _VECTOR_ROWS, min_rows)
        target_rows = min(target_rows, balanced_rows, rows_per_worker)
    copy_bytes = max(_MAX_COPY_BYTES // workers, _MIN_COPY_BYTES_PER_WORKER)
    chunk_rows = int(min(target_rows, copy_bytes // bytes_per_row))
    alignment = _CHUNK_ALIGNMENT if chunk_rows >= _CHUNK_ALIGNMENT else _VECTOR_ROWS
    return max(chunk_rows // alignment * alignment, _VECTOR_ROWS)


def run_in_chunks(
    task: Callable[[int, int, int], None],
    scorer: BatchScorer,
    output: int,
    n_rows: int,
    bytes_per_row: int,
    workers: int | None,
) -> None:
    """Call ``task(start, stop, n_threads)`` on each chunk. The task copies `bytes_per_row`."""
    nanoseconds = n_rows * scorer.estimate_row_nanoseconds(output)
    workers = choose_workers(workers, 0 if scorer.calls_blas else nanoseconds)
    if nanoseconds <= _TARGET_CHUNK_NANOSECONDS and n_rows * bytes_per_row <= _MAX_COPY_BYTES:
        task(0, n_rows, workers)  # the kernel distributes the rows, without the GIL
        return
    step = _choose_chunk_rows(scorer, output, n_rows, workers, bytes_per_row)
    last_chunk = max(0, n_rows - _MIN_BATCH_ROWS) // step

    def run_chunk(index: int) -> None:
        task(index * step, n_rows if index == last_chunk else (index + 1) * step, 1)

    run_chunks(run_chunk, last_chunk + 1, workers)


def score_table(
    scorer: BatchScorer,
    table: Table,
    output: int,
    dtype: DTypeLike,
    workers: int | None,
    diagnose_row: DiagnoseRow,
    *,
    out: Array,
    postprocess: Postprocess | None = None,
    fallback: Fallback | None = None,
    copies_rows: bool = False,
    omit_missing: bool = False,
) -> Array:
    """Write the `output` of `scorer` for every row of `table` to `out`, and return `out`.

    `dtype` is that of the scorer's values, to which `postprocess` is applied chunk by chunk.
    `copies_rows` says whether `postprocess` or `fallback` may copy a chunk. With `omit_missing`,
    NaN is not reported as the cause of a failure.
    """
    row_shape = () if output == LABELS else (scorer.n_classes,)
    entries_per_row = (table.copies_on_read + copies_rows) * table.n_features + 2
    if postprocess:
        entries_per_row += 2 * sum(row_shape)

    def score_chunk(start: int, stop: int, n_threads: int) -> None:
        values = np.empty((stop - start, *row_shape), dtype) if postprocess else out[start:stop]
        rows = table.read(start, stop)
        failed_row = score_rows(scorer, output, fallback, rows, values, n_threads)
        if failed_row >= 0:
            raise_row_error(table, start + failed_row, diagnose_row, omit_missing)
        if postprocess and len(rows):
            out[start:stop] = postprocess(rows, values)

    run_in_chunks(score_chunk, scorer, output, table.n_rows, 8 * entries_per_row, workers)
    return out


def raise_row_error(
    table: Table, row: int, diagnose_row: DiagnoseRow, omit_missing: bool = False
) -> NoReturn:
    """Raise the error that says why `row` of `table` could not be scored."""
    diagnose_row(table, row)
    table.check_finite(row, row + 1, allow_nan=omit_missing)
    raise make_overflow_error(table, row)


def make_overflow_error(table: Table, row: int) -> ValueError:
    """Return the error for a finite `row` of `table` that could not be scored."""
    return ValueError(
        f"X is too far from the classes at {table.format_row(row)}: its distances overflow, or are "
        "too large to compare. Check that row's values and units."
    )
