"""Finding the rows that lie on a segment between two others of their class, as SMOTE makes them.

They add no information, but make their endpoints look easy to predict.
"""

import numpy as np

from gqda._fit.preprocessing.groups import compute_scaled_residuals
from gqda._fit.preprocessing.training_set import TrainingSet, make_slices
from gqda._fit.products import multiply
from gqda._fit.progress import refresh_progress
from gqda._fit.selection import defaults
from gqda._types import Array, Floats

_COSINE_TOLERANCE = 1e-8  # from −1; rows rounded to float32 are off by about 1e-10
_MAX_NEIGHBOR_RANK = 8  # of the neighbours to try as one endpoint of the segment
_MAX_PROBE_ENDPOINT_RANK = 100  # in two dimensions, one of thousands of rows is collinear by chance
_BATCH_ROWS = 2000
_MAX_PAIRS = 2e8  # of rows, over all further passes, which then take about two seconds
_GRID_DIVISOR = 840  # values on a grid divide a segment in a ratio whose denominator divides this


def find_interpolated_rows(data: TrainingSet) -> Array:
    """Return an (n,) mask of those rows, in each class where a few probe rows include one."""
    is_interpolated = np.zeros(len(data.rows), bool)
    if data.varies_within_class.sum() < 2:
        return is_interpolated
    scale = data.varies_within_class * data.pooled_variances**-0.5
    for class_slice in data.class_slices:
        n_rows = class_slice.stop - class_slice.start
        if n_rows < 2 * defaults.PROBE_ROWS:
            continue
        rows = compute_scaled_residuals(data, class_slice, scale)
        probes = np.linspace(0, n_rows - 1, defaults.PROBE_ROWS + 2)[1:-1].astype(np.intp)
        if not _is_on_segment(rows, probes, neighbor_rank=1, is_probe=True).any():
            continue
        originals = _find_original_rows(rows)
        if len(originals) > 2:  # otherwise the whole class lies on a line
            is_interpolated[class_slice] = True
            is_interpolated[class_slice.start + originals] = False
    return is_interpolated


def find_unverifiable_classes(data: TrainingSet, is_interpolated: Array) -> Array:
    """Return a (K,) mask of the classes in a partial sample whose covariance cannot be validated.

    A row whose endpoints were not sampled is missing from the (n,) `is_interpolated`, and leaks
    into its neighbours. That matters unless the remaining rows are ample, or there is no other
    class to pool with.
    """
    remaining_counts = np.bincount(data.codes, ~is_interpolated)
    has_few_rows = remaining_counts < defaults.AMPLE_ROWS_PER_FEATURE * data.n_features
    is_unverifiable: Array = has_few_rows & (np.bincount(data.codes, is_interpolated) > 0)
    return is_unverifiable & (data.n_classes > 1)


def _find_original_rows(rows: Floats) -> Array:
    """Find the indices of the (n, p) `rows` that are not found between two others."""
    # Each batch is tested among the rows that remain so far, which are few if the segments are.
    remaining = np.empty(0, np.intp)
    n_batches = -(-len(rows) // _BATCH_ROWS)
    for start in range(n_batches):
        indices = np.append(remaining, np.arange(start, len(rows), n_batches))
        remaining = _drop_interpolated(rows, indices, start=len(remaining), neighbor_rank=1)
    # Interpolated rows are often each other's nearest neighbours, so further passes find more.
    neighbor_rank = 1
    n_unchanged_passes = 0
    n_pairs = 0
    while n_unchanged_passes < _MAX_NEIGHBOR_RANK and len(remaining) > 2:
        n_before = len(remaining)
        n_pairs += n_before**2
        if n_pairs > _MAX_PAIRS:
            break
        remaining = _drop_interpolated(rows, remaining, start=0, neighbor_rank=neighbor_rank)
        n_unchanged_passes = 0 if len(remaining) < n_before else n_unchanged_passes + 1
        if len(remaining) >= (1 - defaults.FREQUENT_FRACTION) * n_before:
            neighbor_rank = neighbor_rank % _MAX_NEIGHBOR_RANK + 1
    return remaining


def _drop_interpolated(rows: Floats, indices: Array, start: int, neighbor_rank: int) -> Array:
    """Remove from `indices[start:]` those whose `rows` lie between two others of `indices`."""
    subset = rows[indices]
    neighbor_rank = min(neighbor_rank, len(subset) - 1)
    is_interpolated = np.zeros(len(indices), bool)
    for block in make_slices(len(indices) - start, len(indices) // 8 + 1):
        tested = start + np.r_[block]
        is_interpolated[tested] = _is_on_segment(subset, tested, neighbor_rank)
        refresh_progress()
    remaining: Array = indices[~is_interpolated]
    return remaining


def _is_on_segment(
    rows: Floats, indices: Array, neighbor_rank: int, is_probe: bool = False
) -> Array:
    """Test whether each of `rows[indices]` lies between its neighbour of `neighbor_rank` and some
    other row. If `is_probe`, that other row must be near too."""
    points = rows[indices]
    norms = np.einsum("ij,ij->i", rows, rows)
    distances = multiply(-2 * points, rows.T)
    distances += norms
    distances += norms[indices, None]
    distances[distances < 1e-10 * norms[indices, None] + 1e-300] = np.inf  # itself, or a copy
    if neighbor_rank == 1:
        neighbors = distances.argmin(1)
    else:
        neighbors = distances.argpartition(neighbor_rank - 1)[:, neighbor_rank - 1]

    # The other endpoint is the row whose direction is most nearly opposite to the neighbour's.
    to_neighbor = rows[neighbors] - points
    projections = multiply(to_neighbor, rows.T)
    projections -= np.einsum("ij,ij->i", to_neighbor, points)[:, None]
    opposites = (projections / np.sqrt(distances)).argmin(1)
    to_opposite = rows[opposites] - points
    near_lengths = np.sqrt(np.einsum("ij,ij->i", to_neighbor, to_neighbor))
    far_lengths = np.sqrt(np.einsum("ij,ij->i", to_opposite, to_opposite))
    products = np.einsum("ij,ij->i", to_neighbor, to_opposite)
    is_between: Array = products < (_COSINE_TOLERANCE - 1) * near_lengths * far_lengths
    if is_probe:
        opposite_distances = distances[np.arange(len(indices)), opposites, None]
        is_between &= (distances < opposite_distances).sum(1) < _MAX_PROBE_ENDPOINT_RANK

    # Discrete values, and rows that differ in one column only, are collinear by chance.
    grid_steps = _GRID_DIVISOR * near_lengths / (near_lengths + far_lengths + 1e-300)
    is_between &= np.abs(grid_steps - np.rint(grid_steps)) > 1e-4
    is_between &= np.count_nonzero(to_neighbor, axis=1) > 1
    return is_between
