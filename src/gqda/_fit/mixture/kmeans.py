"""Weighted k-means on the rows of one class, initialised by splitting (Linde, Buzo and Gray).

No step is random. Throughout, `labels` is an (n,) array of cluster indices from 0 to m − 1.
"""

from typing import NamedTuple

import numpy as np

from gqda._fit.products import multiply
from gqda._fit.selection import defaults
from gqda._types import Array, Floats

_POWER_ITERATIONS = 6  # approximate a cluster's principal axis well enough to initialise a split
_MAX_LLOYD_ITERATIONS = 12  # with 3, the log loss on eight real sets was 4% higher
_MAX_ONE_HOT_ENTRIES = 1 << 20  # rows × clusters
_TIE_TOLERANCE = 1e-9  # of a squared distance, so that rounding errors break no tie


class Overlap(NamedTuple):
    """How each of n rows relates to the nearest cluster other than its own."""

    neighbor_labels: Array  # (n,): that cluster
    responsibilities: Floats  # (n,): the row's membership in it, from 0 to 1/2
    is_overlapping: Array  # (n,): whether the row's cluster overlaps it


class ClassKMeans(NamedTuple):
    """The training rows of one class, and the k-means steps on them.

    A missing value is stored as 0, and contributes to no distance or mean.
    """

    row_indices: Array  # (n,): into the rows of all classes
    rows: Floats  # (n, p): centred, in units of the pooled standard deviations
    weights: Floats  # (n,)
    observed_mask: Floats | None  # (n, p): 1 where a value is observed; None if all are

    def subsample(self, step: int) -> ClassKMeans:
        """Return every `step`-th row."""
        return ClassKMeans(
            self.row_indices[::step],
            self.rows[::step],
            self.weights[::step],
            None if self.observed_mask is None else self.observed_mask[::step],
        )

    def _sum_by_cluster(self, labels: Array, values: Floats) -> Floats:
        """Return the (m, d) weighted sums of the (n, d) `values` over each cluster."""
        if len(labels) * labels.max() > _MAX_ONE_HOT_ENTRIES:
            sums = [np.bincount(labels, self.weights * column) for column in values.T]
            return np.stack(sums, axis=1)
        one_hot = np.zeros((labels.max() + 1, len(labels)))
        one_hot[labels, np.arange(len(labels))] = self.weights
        return multiply(one_hot, values)

    def compute_centroids(self, labels: Array) -> Floats:
        """Return the (m, p) weighted means of the clusters' observed values."""
        mask = np.ones((len(labels), 1)) if self.observed_mask is None else self.observed_mask
        total_weights = self._sum_by_cluster(labels, mask)
        sums = self._sum_by_cluster(labels, self.rows)
        return sums / np.where(total_weights > 0, total_weights, 1)

    def _compute_residuals(self, labels: Array) -> Floats:
        """Return the (n, p) rows minus their centroids, with 0 for a missing value."""
        residuals: Floats = self.rows - self.compute_centroids(labels)[labels]
        return residuals if self.observed_mask is None else residuals * self.observed_mask

    def compute_similarities(self, centroids: Floats) -> Floats:
        """Return the (n, m) values of ‖x‖² − ‖x − c‖² for each row x and each of the `centroids`.

        The nearest centroid has the largest value.
        """
        if self.observed_mask is None:
            squared_norms: Floats = np.einsum("ij,ij->i", centroids, centroids)
        else:
            squared_norms = multiply(self.observed_mask, centroids.T**2)
        return multiply(self.rows, 2 * centroids.T) - squared_norms

    def split_clusters(self, labels: Array, max_clusters: int) -> Array:
        """Return new labels, with the clusters of largest inertia each bisected once.

        The result has at most `max_clusters` clusters, none below MIN_COMPONENT_ROWS rows.
        """
        residuals = self._compute_residuals(labels)
        squared_distances = np.einsum("ij,ij->i", residuals, residuals)
        sizes = np.bincount(labels)
        can_split = sizes >= 2 * defaults.MIN_COMPONENT_ROWS
        inertias = np.bincount(labels, self.weights * squared_distances) * can_split
        clusters = np.argsort(-inertias, kind="stable")[: max_clusters - len(sizes)]
        labels = labels.copy()
        for new_label, cluster in enumerate(clusters[inertias[clusters] > 0], start=len(sizes)):
            indices = np.flatnonzero(labels == cluster)
            farthest_index = _find_first_maximum(squared_distances[indices])
            moved = _bisect_cluster(residuals[indices], self.weights[indices], farthest_index)
            labels[indices[moved]] = new_label
        return labels

    def run_lloyd(self, labels: Array) -> Array:
        """Return the labels after Lloyd's iterations from `labels`.

        No row leaves a cluster that would then have fewer than MIN_COMPONENT_ROWS rows.
        """
        n_clusters = labels.max() + 1
        for _ in range(_MAX_LLOYD_ITERATIONS):
            similarities = self.compute_similarities(self.compute_centroids(labels))
            similarities[np.arange(len(labels)), labels] += _TIE_TOLERANCE
            new_labels = similarities.argmax(axis=1)
            while True:
                sizes = np.bincount(new_labels, minlength=n_clusters)
                is_too_small = sizes < defaults.MIN_COMPONENT_ROWS
                if not is_too_small.any():
                    break
                new_labels = np.where(is_too_small[labels], labels, new_labels)
            if (new_labels == labels).all():
                break
            labels = new_labels
        return labels

    def compute_overlap(self, labels: Array) -> Overlap:
        """Find each row's nearest other cluster, and its responsibility for that row.

        As in fuzzy k-means, responsibilities are inversely proportional to the fourth power of the
        distance, and they are 0 between clusters that do not overlap. They lowered the error on
        ten real sets by 5%.
        """
        centroids = self.compute_centroids(labels)
        indices = np.arange(len(labels))
        squared_norms = np.einsum("ij,ij->i", self.rows, self.rows)
        distances = squared_norms[:, None] - self.compute_similarities(centroids)  # squared
        assigned_distances = np.maximum(distances[indices, labels], 0)
        distances[indices, labels] = np.inf
        is_nearest = distances < distances.min(axis=1, keepdims=True) + _TIE_TOLERANCE
        neighbor_labels = is_nearest.argmax(axis=1)
        neighbor_distances = distances[indices, neighbor_labels] + _TIE_TOLERANCE

        # Project each row onto the line from its centroid, at 0, to the neighbour's, at 1. Two
        # clusters overlap if those projections' root mean square exceeds 1 / MIN_MODE_SEPARATION.
        directions = centroids[neighbor_labels] - centroids[labels]
        projections = np.einsum("ij,ij->i", self._compute_residuals(labels), directions)
        projections /= np.einsum("ij,ij->i", directions, directions) + _TIE_TOLERANCE
        pair_codes = labels * len(centroids) + neighbor_labels
        excess = (defaults.MIN_MODE_SEPARATION * projections) ** 2 - 1
        is_overlapping = (np.bincount(pair_codes, self.weights * excess) > 0)[pair_codes]

        neighbor_distances = np.maximum(neighbor_distances, assigned_distances + _TIE_TOLERANCE)
        odds = is_overlapping * (assigned_distances / neighbor_distances) ** 2
        return Overlap(neighbor_labels, odds / (1 + odds), is_overlapping)


def _bisect_cluster(residuals: Floats, weights: Floats, start_index: int) -> Array:
    """Return the indices of the rows of one cluster to move to a new cluster.

    The (n, p) `residuals` are cut at their mean, along the principal axis or one feature: whichever
    has the largest mean absolute deviation. The power iteration starts from row `start_index`.
    """
    principal_axis = residuals[start_index, :, None]
    for _ in range(_POWER_ITERATIONS):
        weighted_projections = weights[:, None] * multiply(residuals, principal_axis)
        principal_axis = multiply(residuals.T, weighted_projections)
        principal_axis /= np.linalg.norm(principal_axis)
    # The features are standardised, so modes along one feature do not show in the principal axis.
    coordinates = np.c_[multiply(residuals, principal_axis), residuals]
    absolute_deviations = np.einsum("i,ij->j", weights, np.abs(coordinates))
    projections = coordinates[:, _find_first_maximum(absolute_deviations)]
    # Normalise the sign and scale, so that the cut does not depend on the columns' units.
    projections = projections / projections[_find_first_maximum(np.abs(projections))]
    n_moved = np.clip(
        np.count_nonzero(projections > _TIE_TOLERANCE),
        defaults.MIN_COMPONENT_ROWS,
        len(residuals) - defaults.MIN_COMPONENT_ROWS,
    )
    return np.argsort(-projections.round(9), kind="stable")[:n_moved]


def _find_first_maximum(values: Floats) -> int:
    """Return the first index at which the nonnegative `values` are largest, up to rounding."""
    return int((values >= (1 - _TIE_TOLERANCE) * values.max()).argmax())
