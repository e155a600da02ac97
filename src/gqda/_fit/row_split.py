"""Separating irregular rows from the moments, once there are more rows than the sample holds.

A row is irregular if it has a missing value, or a value outside its column's provisional limits.
Whether such a value is an outlier is decided only when a model is fitted.
"""

from typing import NamedTuple

import numpy as np

from gqda._fit.blocks import iter_blocks
from gqda._fit.moments import CovarianceDetail, Moments, compute_moments, merge_moments
from gqda._fit.sampling import Sample, extend_sample, merge_samples
from gqda._input import Table, merge_classes
from gqda._types import Array, Floats


class Chunk(NamedTuple):
    """The validated arguments of one `Statistics.update`, for n rows."""

    table: Table
    classes: Array  # (K,): the sorted labels, each of positive total weight
    codes: Array  # (n,): indices into `classes`
    weights: Floats | None  # (n,)
    groups: Array | None  # (n,): hashes of the group labels
    has_labels: bool
    may_have_missing: bool

    def with_weights(self, weights: Floats) -> Chunk:
        """Return this chunk with the (n,) `weights`, and without the classes of total weight 0."""
        is_present = np.bincount(self.codes, weights, len(self.classes)) > 0
        if is_present.all():
            return self._replace(weights=weights)
        # Rows of weight 0 are never read, so a dropped class's rows can have any valid code.
        codes = np.maximum(np.cumsum(is_present, dtype=np.intc) - 1, 0)[self.codes]
        return self._replace(classes=self.classes[is_present], codes=codes, weights=weights)

    def compute_moments(self, detail: CovarianceDetail, workers: int | None) -> Moments:
        """Compute the moments of these rows at `detail`, on up to `workers` threads."""
        moments = compute_moments(
            self.table, self.classes, self.codes, self.weights, detail, workers
        )
        return moments._replace(has_labels=self.has_labels)


class RowSplit(NamedTuple):
    """The moments of the regular rows, and a sample of the irregular ones."""

    regular: Moments | None  # None if no row is regular
    irregular: Sample  # whose codes index the classes of all rows
    limits: Floats  # (2, p): the latest provisional lower and upper limits


def is_within_limits(moments: Moments, limits: Floats) -> bool:
    """Return whether the range of every column in `moments` is within the (2, p) `limits`."""
    return bool((moments.low >= limits[0]).all() and (moments.high <= limits[1]).all())


def split_chunk(
    chunk: Chunk,
    moments: Moments,
    empty_split: RowSplit,
    class_indices: Array,
    detail: CovarianceDetail,
    workers: int | None,
) -> RowSplit:
    """Divide the rows of `chunk` into regular and irregular ones, by the limits of `empty_split`.

    `moments` are those of all rows of `chunk`, and `class_indices` are the indices of its classes
    among all classes seen.
    """
    table = chunk.table
    limits = empty_split.limits
    if not moments.has_missing and is_within_limits(moments, limits):
        return empty_split._replace(regular=moments)
    is_regular = np.empty(table.n_rows, bool)
    for block, rows in iter_blocks(table):
        is_regular[block] = ((rows >= limits[0]) & (rows <= limits[1])).all(axis=1)
    weights = np.ones(table.n_rows) if chunk.weights is None else chunk.weights
    regular_chunk = chunk.with_weights(weights * is_regular)
    regular = regular_chunk.compute_moments(detail, workers) if len(regular_chunk.classes) else None
    irregular = extend_sample(
        empty_split.irregular,
        table,
        codes=class_indices[chunk.codes],
        weights=weights * ~is_regular,
        groups=None,
        first_position=0,
        workers=workers,
    )
    return RowSplit(regular, irregular, limits)


def merge_splits(a: RowSplit, b: RowSplit, detail: CovarianceDetail) -> RowSplit:
    """Return the split of the rows of `a` and `b`, with at most `detail` and the limits of `b`.

    The irregular rows of both must use the same class codes.
    """
    regular_a = a.regular and a.regular.reduce_detail(detail)
    regular_b = b.regular and b.regular.reduce_detail(detail)
    regular = regular_a or regular_b
    if regular_a and regular_b:
        classes, indices_a, indices_b = merge_classes(regular_a.classes, regular_b.classes)
        regular = merge_moments(regular_a, regular_b, classes, indices_a, indices_b)
    return RowSplit(regular, merge_samples(a.irregular, b.irregular), b.limits)
