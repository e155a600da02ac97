"""A bounded sample of distinct rows that does not depend on their order or chunking.

This is bottom-k sampling: each class keeps the rows with the smallest hashes, up to a quota that is
the same for all classes. More data can only lower the quota and the hash thresholds, so a row in
the final sample was never dropped earlier, and has the summed weight of all its duplicates.

The sample also keeps the few heavy hitters, such as a row with half of its class's weight, which
the draw by hash could miss.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gqda._backends.cpu.threads import choose_workers, run_chunks
from gqda._fit.blocks import get_block_rows, iter_blocks
from gqda._input import Table
from gqda._runtime import hashing
from gqda._types import Array, Floats

DEFAULT_SAMPLE_SIZE = 50_000  # rows
DEFAULT_SAMPLE_ENTRIES = 1 << 25  # rows × columns in a sample of the default size: 256 MiB
_MIN_QUOTA = 2  # one row to hold out, and one to fit
_HEAVY_WEIGHT_RATIO = 8  # a heavy hitter has at least this multiple of the median weight,
_HEAVY_CLASS_FRACTION = 1 / 200  # and at least this fraction of its class's weight
_N_HASH_BUCKETS = 4096  # a row with that fraction then has 20 times a bucket's mean weight
_MAX_BUFFERED_CHUNKS = 1000  # each update copies the tuple of them
_MAX_BUFFERED_CAPACITY_RATIO = 1.5  # of the rows held, buffered ones included, to the capacity


class SampleRows(NamedTuple):
    """Parallel arrays for n rows."""

    values: Floats  # (n, p)
    codes: Array  # (n,): indices into the classes
    weights: Floats  # (n,)
    groups: NDArray[np.uint64]  # (n,): hashes of the group labels; all 0 if none were given
    hashes: NDArray[np.uint64]  # (n,): of the values and the group
    positions: Array  # (n,): the index of each row's first occurrence in the input

    def take(self, indices: Array) -> SampleRows:
        """Return the rows at `indices`, which may be a Boolean mask."""
        fields: list[Array] = list(self)
        return SampleRows(*(field[indices] for field in fields))


class Sample(NamedTuple):
    """An immutable sample. New rows are buffered, so a small chunk costs no pass over `rows`."""

    size: int  # the user's sample_size
    has_groups: bool
    rows: SampleRows  # distinct; sorted by class, then hash
    quota: int | None = None  # the rows to draw from each class; None until a row is dropped
    buffered_chunks: tuple[SampleRows, ...] = ()  # newer rows, which `flush` merges into `rows`

    @property
    def all_chunks(self) -> tuple[SampleRows, ...]:
        return (self.rows, *self.buffered_chunks)

    @property
    def n_features(self) -> int:
        return int(self.rows.values.shape[1])

    @property
    def capacity(self) -> int:
        """The maximum number of rows to draw."""
        return get_sample_capacity(self.size, self.n_features)

    @property
    def n_rows(self) -> int:
        """The number of rows held, buffered ones included."""
        return sum(len(chunk.codes) for chunk in self.all_chunks)

    @property
    def is_complete(self) -> bool:
        """Whether the sample holds every row seen. `flush` may change that."""
        return self.quota is None

    def _map_chunks(self, convert: Callable[[SampleRows], SampleRows]) -> Sample:
        """Apply `convert` to `rows` and to each buffered chunk."""
        buffered_chunks = tuple(map(convert, self.buffered_chunks))
        return self._replace(rows=convert(self.rows), buffered_chunks=buffered_chunks)

    def recode_classes(self, class_indices: Array) -> Sample:
        """Replace each class code k by class_indices[k]. The indices must be ascending."""
        if class_indices[-1] == len(class_indices) - 1:  # the identity
            return self
        return self._map_chunks(lambda rows: rows._replace(codes=class_indices[rows.codes]))

    def shift_positions(self, offset: int) -> Sample:
        """Add `offset` to the position of every row."""
        return self._map_chunks(lambda rows: rows._replace(positions=rows.positions + offset))

    def map_values(self, convert: Callable[[Floats], Floats]) -> Sample:
        """Apply `convert` to each (n, p) array of values.

        A complete sample is then rehashed. Any other keeps the hashes by which it was drawn.
        """
        sample = self._map_chunks(lambda rows: rows._replace(values=convert(rows.values)))
        if not sample.is_complete:
            return sample
        rehashed_chunks = tuple(
            rows._replace(hashes=_compute_hashes(rows.values, rows.groups))
            for rows in sample.all_chunks
            if len(rows.codes)
        )
        empty_sample = make_empty_sample(self.size, self.has_groups, sample.n_features)
        return empty_sample._replace(buffered_chunks=rehashed_chunks)

    def select_columns(self, columns: Array) -> Sample:
        """Return the sample of the columns with the indices `columns`, in that order."""
        return self.map_values(lambda values: values.take(columns, axis=1))

    def subsample_values(self, n_rows: int) -> Floats:
        """Return the values of about `n_rows` evenly spaced rows, or of all if there are fewer."""
        step = self.n_rows // n_rows + 1
        return np.concatenate([chunk.values[::step] for chunk in self.all_chunks])

    def flush(self) -> Sample:
        """Merge the buffered chunks into `rows`, combine duplicates, and apply the quota."""
        if not self.buffered_chunks:
            return self
        # The values are large, so only those of the surviving rows are copied, at the end.
        value_chunks, *other_fields = zip(*self.all_chunks, strict=True)
        codes, weights, groups, hashes, positions = map(np.concatenate, other_fields)
        order = np.argsort(hashes)
        order = order[np.argsort(codes[order].astype(np.uint16), stable=True)]  # a radix sort

        is_new_row = np.diff(codes[order]).astype(bool) | np.diff(hashes[order]).astype(bool)
        run_starts = np.flatnonzero(np.append(True, is_new_row))
        weights = np.add.reduceat(weights[order], run_starts)
        positions = np.minimum.reduceat(positions[order], run_starts)
        order = order[run_starts]

        quota = _get_min_quota(self.quota, _compute_quota(np.bincount(codes[order]), self.capacity))
        if quota is not None:
            is_retained = _select_retained_rows(codes[order], weights, quota, self.capacity)
            order = order[is_retained]
            weights = weights[is_retained]
            positions = positions[is_retained]
        values = _gather_rows(value_chunks, order)
        rows = SampleRows(values, codes[order], weights, groups[order], hashes[order], positions)
        return self._replace(rows=rows, quota=quota, buffered_chunks=())

    def compute_fractions(self, class_weights: Floats) -> Floats:
        """Return the (n,) fraction of its class that each of the flushed `rows` represents.

        `class_weights` are the (K,) total weights of all rows seen. A row that was retained as a
        possible heavy hitter, but is not one, gets 0.
        """
        codes = self.rows.codes
        exact_fractions = self.rows.weights / class_weights[codes]
        if self.quota is None:
            return exact_fractions
        is_drawn = _rank_within_class(codes) < self.quota
        is_heavy = exact_fractions >= _HEAVY_CLASS_FRACTION
        is_heavy &= _has_heavy_weight(self.rows.weights, is_drawn)
        # A heavy hitter represents itself. The other drawn rows represent the rest of their class.
        heavy_fractions = exact_fractions * is_heavy
        drawn_fractions = exact_fractions * (is_drawn & ~is_heavy)
        remainders = np.maximum(1 - np.bincount(codes, heavy_fractions), 0)
        scales = remainders / np.maximum(np.bincount(codes, drawn_fractions), np.finfo(float).tiny)
        fractions: Floats = heavy_fractions + drawn_fractions * scales[codes]
        return fractions


def get_sample_capacity(size: int, n_features: int) -> int:
    """Return the maximum row count of a sample: `size`, or less if `n_features` is large.

    The memory limit is DEFAULT_SAMPLE_ENTRIES, and grows in proportion to a larger `size`.
    """
    max_entries = DEFAULT_SAMPLE_ENTRIES * max(size, DEFAULT_SAMPLE_SIZE) // DEFAULT_SAMPLE_SIZE
    return min(size, max_entries // n_features)


def make_empty_sample(size: int, has_groups: bool, n_features: int) -> Sample:
    rows = SampleRows(
        values=np.empty((0, n_features)),
        codes=np.empty(0, np.intc),
        weights=np.empty(0),
        groups=np.empty(0, np.uint64),
        hashes=np.empty(0, np.uint64),
        positions=np.empty(0, np.int64),
    )
    return Sample(size, has_groups, rows)


def extend_sample(
    sample: Sample,
    table: Table,
    codes: Array,
    weights: Floats | None,
    groups: Array | None,
    first_position: int,
    workers: int | None,
) -> Sample:
    """Return `sample` updated with the rows of `table`, except those of weight 0.

    `codes`, `weights` and `groups` are (n,). The rows' positions start at `first_position`.
    """
    block_rows = min(get_block_rows(table), max(sample.capacity // 2, _N_HASH_BUCKETS))
    for block, values in iter_blocks(table, block_rows):
        block_groups = np.zeros(len(values), np.uint64) if groups is None else groups[block]
        rows = SampleRows(
            values=values,
            codes=codes[block],
            weights=np.ones(len(values)) if weights is None else weights[block],
            groups=block_groups,
            hashes=_compute_hashes(values, block_groups, workers),
            positions=first_position + np.arange(block.start, block.stop),
        )
        rows = rows.take(np.flatnonzero(_find_admissible_rows(sample, rows) & (rows.weights > 0)))
        rows = rows._replace(values=rows.values.astype(float, copy=False))
        sample = _buffer_chunks(sample, rows)
    return sample


def merge_samples(a: Sample, b: Sample) -> Sample:
    """Return the sample of the rows of `a` and `b`, which must use the same class codes."""
    merged = a._replace(size=min(a.size, b.size), quota=_get_min_quota(a.quota, b.quota))
    return _buffer_chunks(merged, *b.all_chunks)


def _buffer_chunks(sample: Sample, *chunks: SampleRows) -> Sample:
    """Append `chunks` to the buffer of `sample`, and flush it if it is then full."""
    new_chunks = tuple(chunk for chunk in chunks if len(chunk.codes))
    sample = sample._replace(buffered_chunks=sample.buffered_chunks + new_chunks)
    is_full = (
        sample.n_rows > _MAX_BUFFERED_CAPACITY_RATIO * sample.capacity
        or len(sample.buffered_chunks) > _MAX_BUFFERED_CHUNKS
    )
    return sample.flush() if is_full else sample


def _find_admissible_rows(sample: Sample, rows: SampleRows) -> Array | bool:
    """Return a mask of the new `rows` that a flush of `sample` could retain, or True for all."""
    quota = sample.quota
    if quota is None or len(rows.codes) < _N_HASH_BUCKETS:
        return True  # a small chunk is not filtered, so that a heavy hitter's duplicates add up
    sampled_hashes = sample.rows.hashes
    counts = np.bincount(sample.rows.codes, minlength=rows.codes.max() + 1)
    stops = np.cumsum(counts)
    starts = stops - counts

    # A class that has filled its quota admits no hash above the largest that it has drawn.
    is_full = counts >= quota
    max_hashes = np.full(len(counts), np.iinfo(np.uint64).max)
    max_hashes[is_full] = sampled_hashes[starts[is_full] + quota - 1]

    # A heavy hitter either raises the total weight of its hash bucket, or is in the sample already.
    buckets = (rows.hashes % _N_HASH_BUCKETS).astype(np.intp)
    bucket_weights = np.bincount(buckets, rows.weights, _N_HASH_BUCKETS)
    is_heavy_bucket = bucket_weights / _HEAVY_WEIGHT_RATIO >= bucket_weights.mean()
    for class_index in np.flatnonzero(counts > quota):
        heavy_hashes = sampled_hashes[starts[class_index] + quota : stops[class_index]]
        is_heavy_bucket[heavy_hashes % _N_HASH_BUCKETS] = True
    is_admissible: Array = (rows.hashes <= max_hashes[rows.codes]) | is_heavy_bucket[buckets]
    return is_admissible


def _select_retained_rows(codes: Array, weights: Floats, quota: int, capacity: int) -> Array:
    """Return a mask of each class's first `quota` rows, and of the heaviest few of the others.

    The (n,) `codes` and `weights` are sorted by class, then hash.
    """
    is_retained: Array = _rank_within_class(codes) < quota
    heavy_indices = np.flatnonzero(~is_retained & _has_heavy_weight(weights, is_retained))
    max_heavy_rows = 2 * _MIN_QUOTA + int(capacity * _HEAVY_CLASS_FRACTION)
    heaviest = np.argsort(-weights[heavy_indices], kind="stable")[:max_heavy_rows]
    is_retained[heavy_indices[heaviest]] = True
    return is_retained


def _compute_hashes(
    values: Array, groups: NDArray[np.uint64], workers: int | None = 1
) -> NDArray[np.uint64]:
    """Return the (n,) hashes of the (n, p) `values` and their `groups`."""
    n_rows = len(values)
    hashes = np.empty(n_rows, np.uint64)
    n_threads = choose_workers(workers, values.size)  # a value takes about 1 ns

    def hash_shard(index: int) -> None:
        shard = slice(index * n_rows // n_threads, (index + 1) * n_rows // n_threads)
        hashing.hash_rows(values[shard], groups[shard], hashes[shard])

    run_chunks(hash_shard, n_threads, n_threads)
    return hashes


def _get_min_quota(*quotas: int | None) -> int | None:
    """Return the smallest of `quotas`, where None means no limit."""
    return min((quota for quota in quotas if quota is not None), default=None)


def _compute_quota(counts: Array, capacity: int) -> int | None:
    """Return the largest quota with Σ min(counts, quota) ≤ `capacity`, but at least _MIN_QUOTA.

    Returns None if no class in the (K,) `counts` exceeds it.
    """
    counts = np.sort(counts)
    rows_in_smaller_classes = np.cumsum(counts) - counts
    n_remaining_classes = np.arange(len(counts), 0, -1)
    quotas = (capacity - rows_in_smaller_classes) // n_remaining_classes
    quota = max(_MIN_QUOTA, int(quotas.max()))
    return quota if quota < counts[-1] else None


def _rank_within_class(codes: Array) -> Array:
    """Return each row's index within its class, for the sorted (n,) `codes`."""
    counts = np.bincount(codes)
    ranks: Array = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks


def _has_heavy_weight(weights: Floats, is_drawn: Array) -> Array:
    """Return which `weights` are at least _HEAVY_WEIGHT_RATIO times the drawn rows' median."""
    return weights / _HEAVY_WEIGHT_RATIO >= np.median(weights[is_drawn])


def _gather_rows(chunks: tuple[Floats, ...], indices: Array) -> Floats:
    """Return np.concatenate(chunks)[indices] for distinct `indices`, with no concatenated copy."""
    gathered = np.empty((len(indices), chunks[0].shape[1]))
    order = np.argsort(indices)
    offsets = np.cumsum([0] + [len(chunk) for chunk in chunks])
    bounds = np.searchsorted(indices[order], offsets)
    for chunk, offset, start, stop in zip(chunks, offsets, bounds, bounds[1:], strict=False):
        targets = order[start:stop]
        if len(targets) == len(chunk):
            gathered[targets] = chunk
        else:
            gathered[targets] = chunk[indices[targets] - offset]
    return gathered
