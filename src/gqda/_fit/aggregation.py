"""Building a `Summary`: adding a chunk of rows to one, and merging two."""

import numpy as np

from gqda._fit.active_columns import ActiveColumns, find_active_columns
from gqda._fit.moments import CovarianceDetail, Moments, find_ranges_if_missing, merge_moments
from gqda._fit.preprocessing.outliers import compute_limits
from gqda._fit.row_split import Chunk, RowSplit, is_within_limits, merge_splits, split_chunk
from gqda._fit.sampling import (
    Sample,
    extend_sample,
    get_sample_capacity,
    make_empty_sample,
    merge_samples,
)
from gqda._fit.summary import MISSING_VALUES_MESSAGE, SampleLimit, Summary, choose_detail
from gqda._input import check_means_size, find_column_order, merge_classes
from gqda._types import Floats

_LIMIT_SAMPLE_ROWS = 2000  # from which the provisional limits of a split are computed


def add_chunk(
    summary: Summary | None, chunk: Chunk, limit: SampleLimit, workers: int | None
) -> Summary:
    """Return the summary of the rows of `summary`, if there is one, followed by `chunk`."""
    classes = chunk.classes
    new_indices = np.arange(len(classes), dtype=np.intc)
    if summary:
        classes, old_indices, new_indices = merge_classes(summary.moments.classes, classes)
    check_means_size(len(classes), chunk.table.n_features)
    summary, chunk, active = _restrict_to_active_columns(summary, chunk, limit)
    table = chunk.table
    has_groups = chunk.groups is not None
    summaries = [summary] if summary else []
    first_position = summary.n_rows if summary else 0

    sample = None
    if summary and summary.sample:
        _check_same_grouping(summary.sample, has_groups)
        sample = summary.sample.recode_classes(old_indices)
    elif not summary and limit.sample_size:
        sample = make_empty_sample(limit.sample_size, has_groups, table.n_features)
    sample, detail = _plan_storage(summaries, sample, table.n_rows, len(classes), limit)

    chunk_moments = _compute_chunk_moments(chunk, detail, sample is not None, workers)
    moments = chunk_moments
    if summary:
        old_moments = summary.get_moments(detail)
        moments = merge_moments(old_moments, chunk_moments, classes, old_indices, new_indices)

    if sample:
        codes = new_indices[chunk.codes]
        sample = extend_sample(
            sample, table, codes, chunk.weights, chunk.groups, first_position, workers
        )

    split = None
    if sample and detail:
        empty_split = _make_empty_split(summaries, sample, chunk_moments, limit)
        split = split_chunk(chunk, chunk_moments, empty_split, new_indices, detail, workers)
        if summary:
            old_split = summary.get_split(old_moments, empty_split, old_indices, detail)
            split = merge_splits(old_split, split, detail)
        split = _deduplicate_moments(split, moments)
    return Summary(moments, sample, split, active, first_position + table.n_rows)


def merge_summaries(a: Summary, b: Summary, limit: SampleLimit) -> Summary:
    """Return the summary of the rows of `a` followed by those of `b`, in the columns of `a`."""
    order = find_column_order(*b.schema, *a.schema)
    if order:
        b = b.permute_columns(np.array(order))
    if a.active or b.active:
        # Without a sample, all columns are active.
        is_active = a.get_active_mask() | b.get_active_mask() | (not limit.sample_size)
        a = a.activate_columns(is_active)
        b = b.activate_columns(is_active)
    classes, indices_a, indices_b = merge_classes(a.moments.classes, b.moments.classes)

    sample = None
    n_new_rows = 0
    if a.sample and b.sample:
        _check_same_grouping(a.sample, b.sample.has_groups)
        sample = a.sample._replace(size=limit.sample_size)
        n_new_rows = b.sample.n_rows
    sample, detail = _plan_storage([a, b], sample, n_new_rows, len(classes), limit)

    moments_a = a.get_moments(detail)
    moments_b = b.get_moments(detail)
    moments = merge_moments(moments_a, moments_b, classes, indices_a, indices_b)

    if sample and b.sample:
        sample_b = b.sample.recode_classes(indices_b).shift_positions(a.n_rows)
        sample = merge_samples(sample.recode_classes(indices_a), sample_b)

    split = None
    if sample and detail:
        empty_split = _make_empty_split([a, b], sample, moments, limit)
        split_a = a.get_split(moments_a, empty_split, indices_a, detail)
        split_b = b.get_split(moments_b, empty_split, indices_b, detail)
        split = _deduplicate_moments(merge_splits(split_a, split_b, detail), moments)
    active = a.active if a.schema.names else b.active  # they differ only in their names
    return Summary(moments, sample, split, active, a.n_rows + b.n_rows)


def _restrict_to_active_columns(
    summary: Summary | None, chunk: Chunk, limit: SampleLimit
) -> tuple[Summary | None, Chunk, ActiveColumns | None]:
    """Return `summary` and `chunk` on the columns that are active in either, and those columns.

    The first chunk decides whether columns are dropped at all: only if its rows are so long that
    memory, not `sample_size`, limits the sample.
    """
    table = chunk.table
    if summary:
        should_restrict = summary.active is not None
    else:
        capacity = get_sample_capacity(limit.sample_size, table.n_features)
        should_restrict = capacity < limit.sample_size and not limit.only_while_wide
    if not should_restrict:
        return summary, chunk, None
    is_active = summary.get_active_mask() if summary else np.zeros(table.n_features, bool)
    is_active = find_active_columns(table, is_active)
    if not is_active.any():
        is_active[0] = True  # a summary needs at least one column
    names = (summary and summary.schema.names) or table.names
    summary = summary and summary.activate_columns(is_active)
    if is_active.all():
        return summary, chunk, None
    active = ActiveColumns(np.flatnonzero(is_active), table.n_features, names)
    return summary, chunk._replace(table=table.select_columns(active.indices)), active


def _plan_storage(
    summaries: list[Summary],
    sample: Sample | None,
    n_new_rows: int,
    n_classes: int,
    limit: SampleLimit,
) -> tuple[Sample | None, CovarianceDetail]:
    """Decide what to store once `n_new_rows` are added to `sample`, given the input `summaries`.

    Returns `sample`, or None if it must be discarded, and the detail of the moments.
    """
    if sample:
        n_features = sample.n_features
        capacity = sample.capacity
        if limit.only_while_wide:
            capacity = min(n_features - 1, capacity)
        can_defer = all(summary.is_deferred for summary in summaries)
        if can_defer and sample.n_rows + n_new_rows <= capacity:
            return sample, CovarianceDetail.VARIANCES
    if sample is None or limit.only_while_wide:
        if any(summary.moments.has_missing for summary in summaries):
            raise ValueError(MISSING_VALUES_MESSAGE)
        return None, CovarianceDetail.CLASSES
    covariances = [summary.moments.covariances for summary in summaries]
    allocated_entries = max((array.size for array in covariances if array is not None), default=0)
    details = [summary.detail for summary in summaries if not summary.is_deferred]
    return sample, min([choose_detail(n_classes, n_features, allocated_entries), *details])


def _compute_chunk_moments(
    chunk: Chunk, detail: CovarianceDetail, has_sample: bool, workers: int | None
) -> Moments:
    """Compute the moments of all rows of `chunk` at `detail`.

    With missing values, only the weights, sizes and ranges are valid. The fit must then use the
    sample, so it is an error unless `has_sample`.
    """
    table = chunk.table
    ranges = find_ranges_if_missing(table, chunk.weights) if chunk.may_have_missing else None
    if ranges is None:
        return chunk.compute_moments(detail, workers)
    if not has_sample:
        raise ValueError(MISSING_VALUES_MESSAGE)

    def read_without_nan(start: int, stop: int) -> Floats:
        rows = table.read(start, stop)
        return np.where(np.isnan(rows), 0, rows)

    zero_filled = chunk._replace(table=table._replace(read=read_without_nan, copies_on_read=True))
    moments = zero_filled.compute_moments(CovarianceDetail.VARIANCES, workers)
    low, high = ranges
    return moments._replace(low=low, high=high, has_missing=True)


def _make_empty_split(
    summaries: list[Summary], sample: Sample, moments: Moments, limit: SampleLimit
) -> RowSplit:
    """Return a split with no rows, and the limits by which to divide the rows of `moments`.

    The limits of one of `summaries` are reused if they contain those rows. Otherwise new ones are
    computed from `sample`.
    """
    for summary in summaries:
        if summary.split and is_within_limits(moments, summary.split.limits):
            limits = summary.split.limits
            break
    else:
        limits = compute_limits(sample.subsample_values(_LIMIT_SAMPLE_ROWS))
    size = limit.get_enlarged_size(limit.irregular_size, moments.n_features)
    irregular = make_empty_sample(size, has_groups=False, n_features=moments.n_features)
    return RowSplit(None, irregular, limits)


def _deduplicate_moments(split: RowSplit, moments: Moments) -> RowSplit:
    """If every row of `split` is regular, make it share `moments`, those of all rows."""
    return split if split.irregular.n_rows else split._replace(regular=moments)


def _check_same_grouping(sample: Sample, has_groups: bool) -> None:
    """Raise ValueError unless new rows have groups exactly if the rows of `sample` do."""
    if sample.has_groups != has_groups:
        raise ValueError(
            "groups must be given for all of the rows or for none, but it is None for only some "
            "chunks."
        )
