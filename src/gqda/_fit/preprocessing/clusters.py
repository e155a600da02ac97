"""Detecting clusters of near copies or repeated measures within each class.

The neighbour distances of a few *probe* rows show whether there are clusters, and of what size.
Ward's method then assigns all rows to them.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gqda._fit.preprocessing.groups import (
    MAX_PROBES,
    QUICK_ROWS,
    RELATIVE_TOLERANCE,
    compute_scaled_residuals,
    subsample_rows,
)
from gqda._fit.preprocessing.training_set import TrainingSet, make_slices
from gqda._fit.products import multiply
from gqda._fit.selection import defaults
from gqda._types import Array, Floats

_MAX_CLUSTERED_ROWS = 3000  # a class; the time of Ward's method is quadratic in them
_MIN_COLUMNS = 3  # in fewer, near ties occur by chance


class Dendrogram(NamedTuple):
    """The hierarchical clustering of one class."""

    merges: Floats  # SciPy's linkage matrix, by Ward's method
    leaves: Array  # the leaf of each row of the class


class _Probes(NamedTuple):
    """What the probe rows of all classes show."""

    sizes: list[int]  # of each probe's cluster; 1 if it is in none
    separations: list[float]  # for each probe in a cluster; see `_measure_clusters`
    class_quartiles: Floats  # (K,): the lower quartile of a class's sizes; 1 if it has few probes


class ClusterDetector:
    """Finds clusters in each class of `data`, on its residuals times the (p,) `scale`."""

    def __init__(self, data: TrainingSet, scale: Floats) -> None:
        self._data = data
        self._scale = scale
        self.can_cluster = np.count_nonzero(scale) >= _MIN_COLUMNS
        min_total = defaults.MIN_MIXTURE_SUBJECTS if data.for_mixture else defaults.BLOCKS_PER_CLASS
        self._min_clusters = max(min_total // data.n_classes, defaults.BLOCKS_PER_CLASS // 2)

    @property
    def cluster_size(self) -> float:
        """The largest of the classes' typical cluster sizes; 1 if there are no clusters."""
        return float(self._class_cluster_sizes.max())

    @property
    def are_clusters_tight(self) -> bool:
        """Whether the rows of a cluster are near copies, rather than a mode of their class."""
        if self.cluster_size <= defaults.MAX_COPIES:
            return True
        separations = sorted(self._probes.separations) or [1]
        return separations[len(separations) // 2] > defaults.COPY_DISTANCE_RATIO**2

    def find_clusters(self) -> Array | None:
        """Return (n,) group labels, or None unless most rows of some class are in clusters."""
        if self.cluster_size == 1:
            return None
        return cut_dendrograms(self.build_dendrograms(), self._class_cluster_sizes)

    def build_dendrograms(self, max_rows: int = _MAX_CLUSTERED_ROWS) -> list[Dendrogram]:
        """Cluster up to `max_rows` rows of each class. Each other row joins the nearest leaf."""
        return [
            _build_dendrogram(compute_scaled_residuals(self._data, rows, self._scale), max_rows)
            for rows in self._data.class_slices
        ]

    @cached_property
    def _probes(self) -> _Probes:
        data = self._data
        probes = _Probes([], [], np.ones(data.n_classes))
        if not self.can_cluster:
            return probes
        n_probes = min(defaults.PROBE_ROWS, MAX_PROBES // data.n_classes + 1)
        for k, class_slice in enumerate(data.class_slices):
            n_rows = class_slice.stop - class_slice.start
            max_copies = min(n_rows // 2, defaults.MAX_COPIES)
            n_neighbors = max(max_copies, int(n_rows / self._min_clusters))
            if n_neighbors <= 1:
                continue
            rows = compute_scaled_residuals(data, class_slice, self._scale)
            distances = np.sort(_compute_probe_distances(rows, n_probes))
            sizes, separations = _measure_clusters(distances[:, 1 : n_neighbors + 1])
            probes.sizes.extend(sizes.tolist())
            probes.separations.extend(separations[sizes > 1].tolist())
            if n_probes == defaults.PROBE_ROWS and n_rows >= 2 * n_probes:
                probes.class_quartiles[k] = np.sort(sizes)[len(sizes) // 4]
        return probes

    @cached_property
    def _class_cluster_sizes(self) -> Floats:
        """(K,): the size of the clusters that three quarters of a class's rows are in, or 1."""
        probe_sizes = sorted(self._probes.sizes) or [1]
        sizes = self._probes.class_quartiles
        if probe_sizes[-1] > defaults.MAX_COPIES:
            sizes = self._confirm_large_clusters(sizes)
        sizes = np.where(sizes > 1, sizes, probe_sizes[len(probe_sizes) // 4])
        # The quartile shows that there are copies, but splitting a typical set of them would leak.
        median_size = min(np.median(probe_sizes), defaults.MAX_COPIES)
        return np.where(sizes > 1, np.maximum(sizes, median_size), 1)

    def _confirm_large_clusters(self, probed_sizes: Floats) -> Floats:
        """Correct the (K,) `probed_sizes` of large clusters by the jumps in Ward's heights."""
        row_counts = np.bincount(self._data.codes)
        cluster_counts, jumps = np.transpose(
            [
                _find_largest_jump(merges[:, 2], self._min_clusters, len(merges) // 4)
                for merges, _ in self.build_dendrograms(QUICK_ROWS)
            ]
        )
        sizes = np.where(probed_sizes > 1, probed_sizes, row_counts / cluster_counts)
        has_clusters = (probed_sizes > 1) | (jumps > defaults.COPY_DISTANCE_RATIO)
        is_large = has_clusters & (sizes > defaults.MAX_COPIES)
        if (row_counts / sizes) @ is_large < defaults.BLOCKS_PER_CLASS:  # so few are modes
            return np.where(is_large, 1, probed_sizes)
        # Once one class has large clusters, another needs less evidence.
        return np.where(jumps > defaults.CLUSTER_JUMP, sizes, probed_sizes)


def _compute_probe_distances(rows: Floats, max_probes: int) -> Floats:
    """Compute the squared distances from up to `max_probes` evenly spaced `rows` to all `rows`."""
    norms = np.einsum("ij,ij->i", rows, rows)
    distances = multiply(-2 * subsample_rows(rows, max_probes), rows.T)
    distances += norms
    distances += subsample_rows(norms, max_probes)[:, None]
    return distances


def _measure_clusters(distances: Floats) -> tuple[Array, Floats]:
    """Find each probe's cluster from its row of ascending squared neighbour `distances`.

    Returns the clusters' sizes, and their separations: the distance to the first neighbour outside
    over the median distance inside.
    """
    distances = np.maximum(distances, 0)
    probes = np.arange(len(distances))
    ranks = np.arange(distances.shape[1] - 1)
    min_ratio = defaults.COPY_DISTANCE_RATIO**2
    padded = distances + RELATIVE_TOLERANCE * distances[:, -1:] + np.finfo(float).tiny
    jumps = distances[:, 1:] / padded[:, :-1]
    separations = distances[:, 1:] / padded[:, ranks // 2]
    # A few near copies end at any large jump. A larger cluster ends at the largest jump.
    is_small = ranks < defaults.MAX_COPIES - 1
    is_boundary = (jumps > min_ratio) & is_small
    largest = (jumps * ~is_small).argmax(1)
    is_boundary[probes, largest] |= (
        ~is_small[largest]
        & (separations[probes, largest] > min_ratio)
        & (jumps[probes, largest] > defaults.CLUSTER_JUMP**2)
    )
    last_boundary = len(ranks) - 1 - is_boundary[:, ::-1].argmax(1)
    sizes = np.where(is_boundary.any(1), last_boundary + 2, 1)
    return sizes, np.sqrt(separations[probes, last_boundary])


def _build_dendrogram(rows: Floats, max_leaves: int) -> Dendrogram:
    """Cluster up to `max_leaves` of `rows` by Ward's method, and map each row to its nearest."""
    from scipy.cluster.hierarchy import linkage  # slow to import

    leaves = subsample_rows(rows, max_leaves)
    norms = np.einsum("ij,ij->i", leaves, leaves)
    distances = multiply(-2 * leaves, leaves.T) + norms + norms[:, None]
    condensed = np.sqrt(np.maximum(distances[~np.tri(len(leaves), dtype=bool)], 0))
    merges = linkage(condensed, "ward") if len(condensed) else np.empty((0, 4))
    nearest_leaves = [
        (multiply(-2 * rows[block], leaves.T) + norms).argmin(1)
        for block in make_slices(len(rows), len(leaves))
    ]
    return Dendrogram(merges, np.concatenate(nearest_leaves))


def cut_dendrograms(dendrograms: list[Dendrogram], sizes: Floats) -> Array:
    """Return (n,) group labels, for groups of about the (K,) `sizes` in the classes."""
    groups = []
    first_label = 0
    for (merges, leaves), size in zip(dendrograms, sizes, strict=True):
        n_rows = len(leaves)
        labels = np.arange(n_rows)
        if size > 1:
            min_count = min(defaults.BLOCKS_PER_CLASS, max(n_rows // 2, 2))
            target_count = max(n_rows / size, min_count)
            max_count = target_count  # a finer cut would split near copies
            if size > defaults.MAX_COPIES:
                max_count = max(2 * n_rows / size, min_count)
            n_clusters = _choose_cluster_count(merges[:, 2], target_count, max_count)
            labels = _label_leaves(merges, n_clusters)[leaves]
        groups.append(first_label + labels)
        first_label += 2 * n_rows
    return np.concatenate(groups)


def list_doubling_sizes(dendrograms: list[Dendrogram]) -> list[int]:
    """List the group sizes 2, 4, 8, …, up to that of BLOCKS_PER_CLASS in the largest class."""
    max_size = max(len(tree.leaves) for tree in dendrograms) / defaults.BLOCKS_PER_CLASS
    return [2**i for i in range(1, int(np.log2(max(max_size, 2))) + 1)]


def _choose_cluster_count(heights: Floats, target_count: float, max_count: float) -> int:
    """Choose the count, from half of `target_count` to `max_count`, at which the merge `heights`
    jump. If they do not, return `target_count`."""
    min_count = round(max(target_count / 2, min(target_count, defaults.BLOCKS_PER_CLASS / 2)))
    count, jump = _find_largest_jump(heights, min_count, round(max_count))
    return count if jump > defaults.CLUSTER_JUMP else min(round(target_count), len(heights) + 1)


def _find_largest_jump(heights: Floats, min_count: int, max_count: int) -> tuple[int, float]:
    """Find the cluster count with the largest ratio of consecutive `heights`, and that ratio."""
    n_leaves = len(heights) + 1
    counts = np.arange(min_count, min(max_count, n_leaves - 1) + 1)
    if not len(counts):
        return n_leaves, 1.0
    floor = RELATIVE_TOLERANCE * heights[-1] + np.finfo(float).tiny
    jumps = heights[n_leaves - counts] / (heights[n_leaves - counts - 1] + floor)
    return int(counts[jumps.argmax()]), float(jumps.max())


def _label_leaves(merges: Floats, n_clusters: int) -> Array:
    """Label each leaf of `merges` with one of `n_clusters`, several times as fast as fcluster."""
    n_leaves = len(merges) + 1
    n_merges = n_leaves - n_clusters
    parents = np.arange(2 * n_leaves)
    children = merges[:n_merges, :2].astype(np.intp)
    parents[children] = np.arange(n_leaves, n_leaves + n_merges)[:, None]
    for _ in range(n_leaves.bit_length()):  # pointer jumping
        parents = parents[parents]
    return parents[:n_leaves]
