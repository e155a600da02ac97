"""Fitting and scoring Dask arrays and data frames. Needs the extra ``dask``.

No task mutates its input, so Dask may rerun any of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache, partial
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any, Unpack

import numpy as np

from gqda._extras import require_extra
from gqda._fit.options import FitConfig, Options
from gqda._fit.progress import refresh_progress, show_progress
from gqda._fit.statistics import Statistics, make_statistics
from gqda._input import as_labels, check_weights, get_axis_labels, is_instance_of, is_reordered
from gqda._model.model import Model, check_model
from gqda._types import Array, Method, NanPolicy, Priors

require_extra("dask", "dask.array")

import dask
import dask.array
import dask.callbacks

__all__ = ["fit", "predict", "predict_proba"]

_MERGE_FAN_IN = 4  # statistics merged by one task
# The pandas dtype for each type of string label
_STRING_DTYPES = (str, "string"), (bytes, "binary[pyarrow]")

# Dask's annotations are partial, so its functions are called untyped.
_dask: Any = dask


def fit(
    X: Any,
    y: Any = None,
    method: Method = "auto",
    *,
    priors: Priors = None,
    sample_weight: Any = None,
    groups: Any = None,
    nan_policy: NanPolicy = "raise",
    **options: Unpack[Options],
) -> Model:
    """Compute statistics for each partition, merge them in a tree, and fit locally. Not lazy.

    `X` is a Dask array, data frame or series of vectors. `y`, `sample_weight` and `groups` are best
    taken from the same Dask frame. If `X` is a frame, a Dask series must be partitioned like it.
    They may also be Dask arrays or be held in memory, which may cost a pass over `X` if its
    partition lengths are unknown. A pandas series is then aligned with a frame's rows by index.
    Anything else is aligned by position, which is an error if Dask may have sorted the frame. The
    other arguments are those of `gqda.fit`.

    Examples
    --------
    >>> import dask.array as da
    >>> case = gqda.datasets.make_case(2, n=500, p=10, rng=0)
    >>> X, y = da.from_array(case.X, chunks=250), da.from_array(case.y, chunks=250)
    >>> model = gqda.dask.fit(X, y)
    >>> gqda.dask.predict_proba(model, X).compute().shape
    (1000, 2)
    """
    config = FitConfig.from_arguments(method, options, groups)
    X = _check_collection(X)
    if X.ndim > 2:
        raise _make_ndim_error(X)
    arguments = {"X": X, "y": y, "sample_weight": sample_weight, "groups": groups}
    chunks = _partition_arguments(
        {name: value for name, value in arguments.items() if value is not None}
    )
    empty_statistics = make_statistics(config)
    tasks = [
        _dask.delayed(_compute_statistics)(empty_statistics, index, nan_policy=nan_policy, **chunk)
        for index, chunk in enumerate(chunks)
    ]
    while len(tasks) > 1:
        starts = range(0, len(tasks), _MERGE_FAN_IN)
        tasks = [_dask.delayed(sum)(tasks[start : start + _MERGE_FAN_IN]) for start in starts]
    with show_progress(config.progress):
        # The local schedulers run this callback in the calling thread. A cluster has its dashboard.
        with _dask.callbacks.Callback(posttask=lambda *_: refresh_progress()):
            statistics: Statistics = tasks[0].compute()
        return statistics.fit(method, priors=priors, **options)


def predict(model: Model, X: Any, *, nan_policy: NanPolicy = "raise") -> Any:
    """Predict labels lazily: a Dask array for an array, and a series with X's index for a frame."""
    method = partial(Model.predict, nan_policy=nan_policy)
    return _score_partitions(method, model, _check_collection(X))


def predict_proba(model: Model, X: Any, *, nan_policy: NanPolicy = "raise") -> Any:
    """Predict probabilities lazily: a Dask array for an array, and a frame for a frame.

    The frame has X's index, and a column for each class.
    """
    method = partial(Model.predict_proba, nan_policy=nan_policy)
    return _score_partitions(method, model, _check_collection(X))


# Dask collections


def _is_dask_array(value: Any) -> bool:
    return isinstance(value, _dask.array.Array)


def _is_dask_frame(value: Any) -> bool:
    """Whether `value` is a Dask data frame or series. Does not import `dask.dataframe`."""
    return hasattr(type(value), "divisions")


def _is_dask_collection(value: Any) -> bool:
    return _is_dask_array(value) or _is_dask_frame(value)


def _has_known_lengths(collection: Any) -> bool:
    """Whether the row count of each partition of `collection` is known without computing it."""
    return _is_dask_array(collection) and not np.isnan(collection.shape[0])


def _is_possibly_sorted(X: Any) -> bool:
    """Whether `X` is a frame whose rows Dask may have sorted by index, as `from_pandas` does."""
    return (
        _is_dask_frame(X)
        and X.known_divisions
        and not is_instance_of(X._meta.index, "pandas", "RangeIndex")
    )


def _check_collection(X: Any) -> Any:
    """Validate the Dask collection `X`, and return it with all its features in each partition."""
    if not _is_dask_collection(X):
        raise TypeError(f"X must be a Dask array or data frame, but it is a {type(X).__name__}.")
    if X.ndim < 2 and (_is_dask_array(X) or X.dtype.kind != "O"):  # a series may hold vectors
        raise _make_ndim_error(X)
    return X.rechunk({X.ndim - 1: -1}) if _is_dask_array(X) and X.numblocks[-1] > 1 else X


def _make_ndim_error(X: Any) -> ValueError:
    return ValueError(f"X must be 2-D (rows by features), but it is {X.ndim}-D.")


def _get_partitions(collection: Any) -> list[Any]:
    """Return a `Delayed` for each partition of `collection`."""
    # In unoptimized graphs, columns keep their shared keys, so each source partition is read once.
    partitions = collection.to_delayed(optimize_graph=False)
    return list(partitions.flat if _is_dask_array(collection) else partitions)


def _compute_row_indexes(X: Any, partitions: list[Any]) -> list[Any]:
    """Return the row index of each of the `partitions` of `X`. For an array, each is a range."""
    if _has_known_lengths(X):
        return list(map(range, X.chunks[0]))
    return list(_dask.compute(*map(_dask.delayed(_get_row_index), partitions)))


def _get_row_index(partition: Any) -> Any:
    axes = get_axis_labels(partition)
    return axes[0] if axes else range(partition.shape[0])


# Alignment of y, sample_weight and groups with the partitions of X


def _partition_arguments(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Split `arguments` into a dict of `Delayed` values for each partition of arguments["X"]."""
    X = arguments["X"]
    partitions = _partition_jointly(arguments)
    # Deferred and cached, as this may take a pass over X.
    get_row_indexes = cache(partial(_compute_row_indexes, X, partitions["X"]))
    for name, column in arguments.items():
        if name not in partitions:
            partitions[name] = _partition_column(column, name, X, get_row_indexes)
    chunks = zip(*partitions.values(), strict=True)
    return [dict(zip(partitions, chunk, strict=True)) for chunk in chunks]


def _partition_jointly(arguments: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the partitions of arguments["X"] and, if it is a frame, of every other Dask frame.

    The frames are simplified as one expression, so that a Parquet source is read once, and only in
    the columns used. Simplifying them separately could shuffle their rows differently.
    """
    X = arguments["X"]
    if _is_dask_array(X):
        return {"X": _get_partitions(X)}
    frames = {name: value for name, value in arguments.items() if _is_dask_frame(value)}
    for name, frame in frames.items():
        if frame.npartitions != X.npartitions:
            raise ValueError(
                f"{name} must be partitioned like X, which has {X.npartitions} partitions of "
                f"unknown length, but has {frame.npartitions}. Take both from one Dask frame."
            )
        if X.known_divisions and frame.known_divisions and frame.divisions != X.divisions:
            raise _make_alignment_error(name)
    combined = import_module("dask.dataframe").map_partitions(
        _make_tuple, *frames.values(), meta=X._meta, enforce_metadata=False, align_dataframes=False
    )
    tuples = _get_partitions(combined.simplify())
    return {name: [partition[index] for partition in tuples] for index, name in enumerate(frames)}


def _make_tuple(*partitions: Any) -> tuple[Any, ...]:
    return partitions


def _partition_column(
    column: Any, name: str, X: Any, get_row_indexes: Callable[[], list[Any]]
) -> list[Any]:
    """Split `column`, the argument `name`, into a `Delayed` for each partition of `X`.

    `get_row_indexes()` returns the row index of each partition of `X`.
    """
    if not _is_dask_collection(column):
        return _partition_local_column(column, name, X, get_row_indexes())
    # `frame.values` fuses Parquet partitions by the number of columns, so the counts may differ.
    if _is_dask_array(X) and not _has_known_lengths(X) and column.npartitions == X.npartitions:
        return _get_partitions(column)
    lengths = tuple(map(len, get_row_indexes()))
    if _is_dask_frame(column):
        column = column.map_partitions(np.asarray)
    if not _has_known_lengths(column):
        column = column.copy().compute_chunk_sizes()
    if len(column) != sum(lengths):
        raise ValueError(f"{name} has {len(column)} entries for {sum(lengths)} rows.")
    return _get_partitions(column.rechunk((lengths, *column.shape[1:])))


def _partition_local_column(column: Any, name: str, X: Any, row_indexes: list[Any]) -> list[Any]:
    """Split the in-memory `column` like `X`, whose partitions have the `row_indexes`."""
    lengths = tuple(map(len, row_indexes))
    if name == "sample_weight":
        values = check_weights(column, sum(lengths))
    else:
        values = as_labels(column, sum(lengths), name)
    assert values is not None
    if _is_dask_frame(X) and (axes := get_axis_labels(column)):
        import pandas

        frame_index = row_indexes[0].append(row_indexes[1:])
        values = values[_find_row_order(axes[0], frame_index, X.known_divisions, name)]
        # Each partition keeps its index and is checked again, as the next pass over X may produce
        # its rows in another order.
        return [
            _dask.delayed(pandas.Series(values[start:stop], index=frame_index[start:stop]))
            for start, stop in pairwise(accumulate(lengths, initial=0))
        ]
    if _is_possibly_sorted(X) and np.ndim(column):
        raise _make_alignment_error(name)
    return _get_partitions(_dask.array.from_array(values, chunks=(lengths,), asarray=False))


def _find_row_order(column_index: Any, frame_index: Any, is_sorted: bool, name: str) -> Any:
    """Return the indexer that aligns the argument `name`, with `column_index`, to `frame_index`.

    If the labels do not match one to one, rows are aligned by position. That is an error if the
    frame `is_sorted`, or if the shared labels are in different orders.
    """
    if column_index.equals(frame_index):
        return slice(None)
    if (
        column_index.is_unique
        and frame_index.is_unique
        and column_index.nlevels == frame_index.nlevels
    ):
        order = column_index.get_indexer(frame_index)
        if (order >= 0).all():
            return order
    if is_sorted or is_reordered(frame_index, column_index):
        raise _make_alignment_error(name)
    return slice(None)


def _make_alignment_error(name: str) -> ValueError:
    return ValueError(
        f"{name} cannot be matched to X by index, and Dask may have put the rows of X in another "
        f"order. Put X and {name} in one pandas frame, make the Dask frame from that, and take "
        "both from it."
    )


# Tasks. Each uses one worker thread, as Dask provides the parallelism.


@contextmanager
def _prefix_errors(partition_index: int) -> Iterator[None]:
    """Prefix the message of a ValueError with `partition_index`, to which its rows are relative."""
    try:
        yield
    except ValueError as error:
        error.args = (f"In partition {partition_index}: {error}",)
        raise


def _compute_statistics(
    empty_statistics: Statistics, partition_index: int, nan_policy: NanPolicy, **chunk: Any
) -> Statistics:
    """Return a copy of `empty_statistics`, updated with the arguments in `chunk`."""
    if not any(values.shape[0] for values in chunk.values()):
        return empty_statistics  # `update` cannot infer the width of an empty vector column
    with _prefix_errors(partition_index):
        return copy(empty_statistics).update(**chunk, nan_policy=nan_policy, workers=1)


def _score_block(block: Any, model: Model, method: Any, block_id: tuple[int, ...] = (0,)) -> Array:
    """Return `method(model, block)`. Dask's `map_blocks` supplies `block_id`."""
    with _prefix_errors(block_id[0]):
        values: Array = method(model, block, workers=1)
    return values


def _score_frame(frame: Any, model: Model, method: Any, partition_info: Any = None) -> Any:
    """Return `method(model, frame)` as a pandas object with the index of `frame`.

    Dask's `map_partitions` supplies `partition_info`.
    """
    import pandas

    partition_index = partition_info["number"] if partition_info else 0
    values = _score_block(frame, model, method, block_id=(partition_index,))
    if values.ndim == 2:
        return pandas.DataFrame(values, index=frame.index, columns=model.classes)
    # Dask cannot infer the type of an object column, and so could not write it to Parquet.
    label = model.classes[0]
    dtypes = (dtype for label_type, dtype in _STRING_DTYPES if isinstance(label, label_type))
    return pandas.Series(values, index=frame.index, dtype=next(dtypes, None))


def _score_partitions(method: Callable[..., Any], model: Model, X: Any) -> Any:
    """Lazily apply `method`, an unbound method of `model`, to each partition of `X`."""
    check_model(model)
    # The model has one key in the graph, so each worker receives it once.
    delayed_model = _dask.delayed(model, traverse=False)
    if _is_dask_frame(X):
        meta = _score_frame(X._meta, model, method)
        return X.map_partitions(_score_frame, delayed_model, method, meta=meta)
    meta = method(model, np.empty((0,) * (X.ndim - 1) + X.shape[-1:]))
    shape_options: dict[str, Any]
    if meta.ndim == X.ndim:
        shape_options = {"chunks": (*X.chunks[:-1], meta.shape[-1:])}
    else:
        shape_options = {"drop_axis": X.ndim - 1}
    return X.map_blocks(
        _score_block, delayed_model, method, meta=meta, dtype=meta.dtype, **shape_options
    )
