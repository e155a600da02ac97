"""The pass over the rows that sums each class's moments, in shards that threads can divide.

The shards depend only on the shape of the data, so the sums do not depend on the thread count.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gqda._backends.cpu.threads import choose_workers, run_chunks
from gqda._fit.blocks import get_block_rows
from gqda._fit.progress import refresh_progress
from gqda._input import Table
from gqda._runtime.dispatch import get_fitting_kernels
from gqda._types import Floats

_MAX_SHARDS = 64
_MAX_SCATTER_ENTRIES = 1 << 22  # over all shards, which is 32 MB
_MAX_THREADED_FEATURES = 400  # with more, BLAS does the work, and has its own threads
_MIN_WORK_TO_OVERHEAD_RATIO = 30  # of a shard, so that sharding costs a single thread at most 3%


class MomentAccumulator(NamedTuple):
    """Running moments of K classes, which the kernels update in place. w is a row's weight."""

    weight_sums: Floats  # (K,): Σw
    squared_weight_sums: Floats  # (K,): Σw²
    means: Floats  # (K, p)
    scatters: Floats  # (K, p, p), in the lower triangles; or (K, p), the diagonals
    low: Floats  # (p,): each column's minimum
    high: Floats  # (p,): each column's maximum

    @classmethod
    def make_empty(cls, n_classes: int, n_features: int, full_scatter: bool) -> MomentAccumulator:
        """Return an accumulator of no rows, with only diagonals unless `full_scatter`."""
        scatter_shape = (n_features, n_features) if full_scatter else (n_features,)
        return cls(
            weight_sums=np.zeros(n_classes),
            squared_weight_sums=np.zeros(n_classes),
            means=np.zeros((n_classes, n_features)),
            scatters=np.zeros((n_classes, *scatter_shape)),
            low=np.full(n_features, np.inf),
            high=np.full(n_features, -np.inf),
        )

    def add_rows(self, rows: Floats, codes: NDArray[np.intc], weights: Floats | None) -> None:
        """Add the (n, p) `rows`, with (n,) class `codes` and `weights`."""
        kernels = get_fitting_kernels()
        accumulate = (
            kernels.accumulate_scatters if self.scatters.ndim == 3 else kernels.accumulate_variances
        )
        accumulate(rows, codes, weights, *self)


def accumulate_moments(
    table: Table,
    codes: NDArray[np.intc],
    weights: Floats | None,
    weight_scales: Floats,
    full_scatter: bool,
    workers: int | None,
) -> MomentAccumulator:
    """Accumulate the rows of `table` by their (n,) class `codes`, on up to `workers` threads.

    The (n,) `weights` are divided by their class's entry in the (K,) `weight_scales`. Raises
    ValueError if a row of positive weight is not finite.
    """
    n_rows = table.n_rows
    n_features = table.n_features
    n_classes = len(weight_scales)
    work_ns = n_rows * (6 + n_features + full_scatter * n_features * n_features / 60)
    n_shards = _choose_shard_count(n_classes, n_features, full_scatter, work_ns)
    shards = [
        MomentAccumulator.make_empty(n_classes, n_features, full_scatter) for _ in range(n_shards)
    ]
    # In each round, every shard takes one block of rows.
    n_rounds = -(-n_rows // (n_shards * get_block_rows(table)))
    n_blocks = n_rounds * n_shards
    n_threads = choose_workers(workers, work_ns)

    def add_block(first_block: int, shard_index: int) -> None:
        block_index = first_block + shard_index
        start = block_index * n_rows // n_blocks
        stop = (block_index + 1) * n_rows // n_blocks
        block_codes = codes[start:stop]
        block_weights = None
        if weights is not None:
            block_weights = weights[start:stop] / weight_scales[block_codes]
        shard = shards[shard_index]
        shard.add_rows(table.read(start, stop), block_codes, block_weights)
        if not np.isfinite(shard.means).all():
            table.check_finite(start, stop, block_weights)

    for first_block in range(0, n_blocks, n_shards):
        run_chunks(partial(add_block, first_block), n_shards, n_threads)
        refresh_progress()
    return _merge_shards(shards) if n_shards > 1 else shards[0]


def _choose_shard_count(n_classes: int, n_features: int, full_scatter: bool, work_ns: float) -> int:
    """Return the largest affordable power of two, for a pass that takes `work_ns` on one thread."""
    if full_scatter and n_features > _MAX_THREADED_FEATURES:
        return 1
    scatter_entries = n_classes * n_features * (n_features if full_scatter else 1)
    overhead_ns = 15_000 + 2 * scatter_entries  # to allocate and merge one shard
    max_shards = min(
        work_ns / (_MIN_WORK_TO_OVERHEAD_RATIO * overhead_ns),
        _MAX_SCATTER_ENTRIES / scatter_entries,
        _MAX_SHARDS,
    )
    return 1 << (int(max_shards) // 2).bit_length()


def _merge_shards(shards: list[MomentAccumulator]) -> MomentAccumulator:
    """Return the accumulator of the rows of all `shards`. Overwrites the first one's scatters.

    The total scatter is the sum of the shards' scatters, plus the scatter of the shards' means.
    """
    weight_sums, squared_weight_sums, means, scatters, lows, highs = zip(*shards, strict=True)
    total_scatters = scatters[0]
    for shard_scatters in scatters[1:]:
        total_scatters += shard_scatters
    n_classes, n_features = means[0].shape
    merged = MomentAccumulator.make_empty(n_classes, n_features, full_scatter=False)
    merged = merged._replace(scatters=total_scatters)
    codes = np.tile(np.arange(n_classes, dtype=np.intc), len(shards))
    merged.add_rows(np.concatenate(means), codes, np.concatenate(weight_sums))
    return merged._replace(
        squared_weight_sums=np.sum(squared_weight_sums, axis=0),
        low=np.min(lows, axis=0),
        high=np.max(highs, axis=0),
    )
