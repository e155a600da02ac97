"""Means and covariances of a table under several sets of row weights, on threads."""

from functools import partial
from typing import NoReturn

import numpy as np
from numpy.typing import DTypeLike

from gqda._backends.cpu.threads import choose_workers, run_chunks
from gqda._input import IMPUTE_REMEDY, Table, as_real_array
from gqda._rules.tiles import iter_slices
from gqda._runtime.dispatch import get_fitting_kernels
from gqda._types import Array

_TASK_NANOSECONDS = 5e5  # a hundred times the overhead of a task in Python
_MIN_ACCUMULATORS = 32  # with this many (shard, component) pairs, every thread has a task


def compute_weighted_moments(
    table: Table, weights: Array, dtype: DTypeLike, workers: int | None
) -> tuple[Array, Array]:
    """Return the (K, p) means and (K, p, p) covariances of `table`, for (n, K) or (n,) `weights`.

    A task adds one shard of the rows to the accumulators of a group of components. The shards
    depend only on the shapes and are merged in order, so no result depends on the thread count.
    """
    kernels = get_fitting_kernels()
    weight_matrix = weights.reshape(table.n_rows, -1)
    n_rows, n_components = weight_matrix.shape
    n_features = table.n_features
    row_time = kernels.estimate_soft_row_nanoseconds(n_features)
    is_serial = kernels.gram_calls_blas(n_features)  # BLAS has its own threads
    workers = choose_workers(workers, 0 if is_serial else weight_matrix.size * row_time)
    blocks_per_task = max(1, int(_TASK_NANOSECONDS / (kernels.SOFT_CHUNK_ROWS * row_time)))
    group_size = min(blocks_per_task, n_components)
    n_groups = -(-n_components // group_size)
    shard_rows = kernels.SOFT_CHUNK_ROWS * (blocks_per_task // group_size)
    n_shards = 1
    if not is_serial:
        n_shards = max(1, min(_MIN_ACCUMULATORS // n_components, -(-n_rows // shard_rows)))
    accumulators = kernels.make_soft_accumulators(n_shards, n_components, n_features)

    def accumulate_shard(first_row: int, task: int) -> None:
        shard, group = divmod(task, n_groups)
        components = slice(group * group_size, (group + 1) * group_size)
        start = first_row + shard * shard_rows
        stop = min(start + shard_rows, n_rows)
        if start < stop:
            shard_weights = weight_matrix[start:stop, components]
            kernels.accumulate_soft_moments(
                table.read(start, stop), shard_weights, accumulators[shard, components]
            )

    for first_row in range(0, n_rows, n_shards * shard_rows):
        run_chunks(partial(accumulate_shard, first_row), n_shards * n_groups, workers)
    means = np.empty((n_components, n_features), dtype)
    covariances = np.empty((n_components, n_features, n_features), dtype)
    failed_component = kernels.finalize_soft_moments(accumulators, means, covariances)
    if failed_component >= 0:
        name = f"weights[:, {failed_component}]" if weights.ndim == 2 else "weights"
        _require_non_negative(weights)
        _raise_component_error(table, weight_matrix[:, failed_component], name, shard_rows)
    return means, covariances


def _require_non_negative(weights: Array) -> None:
    """Raise ValueError if an entry of `weights` is negative or not finite."""
    negative = np.argwhere(as_real_array(weights, "weights") < 0)
    if negative.size:
        index = negative[0].tolist()
        raise ValueError(f"weights must not be negative, but entry {index} is {weights[*index]}.")


def _raise_component_error(table: Table, weights: Array, name: str, block_rows: int) -> NoReturn:
    """Raise the error that says why the (n,) `weights`, called `name`, give no finite moments."""
    with np.errstate(over="ignore"):
        total = weights.sum(dtype=np.float64)
    if total == 0:
        raise ValueError(f"{name} is all zero, so it gives no mean. Drop or restart its component.")
    if total == np.inf:
        raise ValueError(f"{name} adds up to more than float64 holds; scale it down.")
    for block in iter_slices(table.n_rows, block_rows):
        table.check_finite(block.start, block.stop, weights[block], remedy=IMPUTE_REMEDY)
    raise ValueError(f"The covariance under {name} overflows. Check X's values, or rescale it.")
