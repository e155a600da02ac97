"""The `Summary` of the training rows: their moments, and a sample of them.

While the sample holds every row, covariances are deferred until a fit needs them. Once the sample
must drop rows, the covariances are accumulated in as much detail as fits in memory, and the
irregular rows are stored separately (see row_split.py). aggregation.py builds summaries.
"""

from typing import NamedTuple

import numpy as np

from gqda._fit.active_columns import ActiveColumns
from gqda._fit.moments import CovarianceDetail, Moments, pad_columns
from gqda._fit.row_split import Chunk, RowSplit, split_chunk
from gqda._fit.sampling import DEFAULT_SAMPLE_ENTRIES, Sample
from gqda._input import Schema, as_table, format_columns
from gqda._types import Array

# The covariance entries to store beside a sample: 512 MiB, of which an update holds three copies
_MAX_COVARIANCE_ENTRIES = 1 << 26

MISSING_VALUES_MESSAGE = (
    'X holds missing values. Only method="auto" and "mixture" fit such rows, and they need a '
    "sample_size above 0."
)


class SampleLimit(NamedTuple):
    """The limits on the raw rows that a summary may hold."""

    sample_size: int
    only_while_wide: bool = False  # discard the sample once it has as many rows as features
    irregular_size: int = 0  # the irregular rows to hold, if more than `sample_size`

    def get_enlarged_size(self, n_rows: int, n_features: int) -> int:
        """Return `sample_size`, raised towards `n_rows` as far as DEFAULT_SAMPLE_ENTRIES allows."""
        return max(self.sample_size, min(n_rows, DEFAULT_SAMPLE_ENTRIES // n_features))


class Summary(NamedTuple):
    """The state of a `Statistics`. It is immutable, so a failed update corrupts nothing."""

    moments: Moments  # of all rows
    sample: Sample | None
    split: RowSplit | None = None  # if covariances are stored beside the sample
    active: ActiveColumns | None = None  # if the other fields omit the all-zero columns
    n_rows: int = 0  # seen so far, which is the position of the next row

    @property
    def schema(self) -> Schema:
        """The names and the count of the input's columns, inactive ones included."""
        source = self.active or self.moments
        return Schema(source.names, source.n_features)

    @property
    def is_deferred(self) -> bool:
        """Whether no covariance is stored yet, because the sample holds every row."""
        return bool(
            self.sample and self.sample.is_complete and not (self.moments.detail or self.split)
        )

    @property
    def detail(self) -> CovarianceDetail:
        """The detail of the regular rows' moments; with no such row, the highest affordable."""
        if not self.split:
            return self.moments.detail
        if self.split.regular:
            return self.split.regular.detail
        return choose_detail(len(self.moments.classes), self.moments.n_features)

    def format_column(self, column: int) -> str:
        """Name `column`, an index into the active columns, for a message."""
        input_column = self.active.indices[column] if self.active else column
        return format_columns(self.schema.names, [input_column])

    def get_moments(self, detail: CovarianceDetail) -> Moments:
        """Return the moments of all rows at `detail`, computing deferred covariances if needed.

        With missing values, no covariances are computed and the detail may be lower.
        """
        moments = self.moments
        if detail <= moments.detail or moments.has_missing:
            return moments.reduce_detail(detail)
        if not (self.sample and self.sample.is_complete):
            raise ValueError(
                "These statistics hold no covariance for each class: there are more rows than "
                f"sample_size allows, and K·p² = {len(moments.classes) * moments.n_features**2:,} "
                f"exceeds {_MAX_COVARIANCE_ENTRIES:,}, the size limit when a sample is stored. "
                'Use method="auto", or compute the statistics with sample_size=0.'
            )
        computed = self._make_sample_chunk().compute_moments(detail, workers=1)
        return moments._replace(pooled=computed.pooled, covariances=computed.covariances)

    def _make_sample_chunk(self) -> Chunk:
        """Return all rows of the sample as a chunk. It is not flushed, which could drop rows."""
        assert self.sample is not None
        chunks = self.sample.all_chunks
        table = as_table(np.concatenate([chunk.values for chunk in chunks]))
        return Chunk(
            table=table._replace(names=self.moments.names),
            classes=self.moments.classes,
            codes=np.concatenate([chunk.codes for chunk in chunks]).astype(np.intc),
            weights=np.concatenate([chunk.weights for chunk in chunks]),
            groups=None,
            has_labels=self.moments.has_labels,
            may_have_missing=True,
        )

    def get_split(
        self,
        moments: Moments,
        empty_split: RowSplit,
        class_indices: Array,
        detail: CovarianceDetail,
    ) -> RowSplit:
        """Return the split of these rows, with each class code k replaced by class_indices[k].

        If none is stored, it is computed from the sample, with the arguments of `split_chunk`.
        """
        if self.split:
            return self.split._replace(irregular=self.split.irregular.recode_classes(class_indices))
        chunk = self._make_sample_chunk()
        return split_chunk(chunk, moments, empty_split, class_indices, detail, workers=1)

    def flush(self) -> Summary:
        """Return this summary with no buffered rows in either sample."""
        split = self.split and self.split._replace(irregular=self.split.irregular.flush())
        return self._replace(sample=self.sample and self.sample.flush(), split=split)

    def permute_columns(self, order: Array) -> Summary:
        """Return the summary of X[:, order], for a permutation `order` of the input's columns."""
        active = self.active
        if active:
            new_indices = np.argsort(order)[active.indices]
            names = active.names and tuple(active.names[column] for column in order)
            active = ActiveColumns(np.sort(new_indices), len(order), names)
            order = np.argsort(new_indices)  # now a permutation of the active columns
        split = self.split and RowSplit(
            regular=self.split.regular and self.split.regular.select_columns(order),
            irregular=self.split.irregular.select_columns(order),
            limits=self.split.limits[:, order],
        )
        sample = self.sample and self.sample.select_columns(order)
        return Summary(self.moments.select_columns(order), sample, split, active, self.n_rows)

    def activate_columns(self, is_active: Array) -> Summary:
        """Add all-zero columns, so that the active columns are those of the (p,) mask `is_active`.

        The mask must include every column that is active already.
        """
        indices = np.flatnonzero(is_active)
        n_active = len(indices)
        if not self.active or n_active == len(self.active.indices):
            return self
        old_columns = np.searchsorted(indices, self.active.indices)  # among the new active ones
        names = self.active.names and tuple(self.active.names[column] for column in indices)
        detail = choose_detail(len(self.moments.classes), n_active)

        def pad_moments(moments: Moments) -> Moments:
            return moments.reduce_detail(detail).embed_columns(old_columns, n_active, names)

        def pad_sample(sample: Sample) -> Sample:
            return sample.map_values(lambda values: pad_columns(values, old_columns, n_active))

        split = None
        if self.split and detail:
            split = RowSplit(
                regular=self.split.regular and pad_moments(self.split.regular),
                irregular=pad_sample(self.split.irregular),
                limits=pad_columns(self.split.limits, old_columns, n_active),
            )
        return Summary(
            moments=pad_moments(self.moments),
            sample=self.sample and pad_sample(self.sample),
            split=split,
            active=None if is_active.all() else self.active._replace(indices=indices),
            n_rows=self.n_rows,
        )

    def get_active_mask(self) -> Array:
        """Return a new (p,) mask of the input's columns that this summary holds."""
        is_active = np.full(self.schema.n_features, not self.active)
        if self.active:
            is_active[self.active.indices] = True
        return is_active


def choose_detail(n_classes: int, n_features: int, allocated_entries: int = 0) -> CovarianceDetail:
    """Return the highest detail whose covariances may be stored beside a sample.

    They may exceed _MAX_COVARIANCE_ENTRIES only up to `allocated_entries`, a size in use already.
    """
    max_entries = max(allocated_entries, _MAX_COVARIANCE_ENTRIES)
    if n_classes * n_features**2 <= max_entries:
        return CovarianceDetail.CLASSES
    return CovarianceDetail.POOLED if n_features**2 <= max_entries else CovarianceDetail.VARIANCES
