"""Partitioning each class into components, and a training set with those as its classes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gqda._fit.mixture.kmeans import ClassKMeans
from gqda._fit.preprocessing.imputation import fill_with_class_means, impute_missing_values
from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.selection import defaults
from gqda._types import Array, Floats

_MIN_RESPONSIBILITY = 0.05  # a smaller one is not worth a second copy of the row
# A class's centroids are fitted on a subsample of at most the larger of these row counts.
_KMEANS_BASE_ROWS = 10_000
_KMEANS_ROWS_PER_COMPONENT = 400


class Components(NamedTuple):
    """The M components of all classes of a training set with n rows."""

    data: TrainingSet  # with the components as its classes
    class_indices: Array  # (M,): each component's class, in ascending order
    proportions: Floats  # (M,): its mixing proportion within that class
    row_indices: Array  # (n,): the index in `data` of each original row
    has_separated_modes: bool  # whether some class's overlap is below MAX_OVERLAP_FRACTION


def _iter_splittable_classes(data: TrainingSet) -> Iterator[ClassKMeans]:
    """Yield the training rows of each class of `data` that has enough for two components."""
    inverse_stds = data.pooled_variances**-0.5
    for class_slice in data.class_slices:
        row_indices = class_slice.start + np.flatnonzero(data.fractions[class_slice])
        if len(row_indices) < 2 * defaults.MIN_COMPONENT_ROWS:
            continue
        rows = data.compute_residuals(row_indices) * inverse_stds
        observed_mask = None
        if data.imputation:
            missing_mask = data.imputation.missing_mask[row_indices]
            if missing_mask.any():
                rows = rows * ~missing_mask
                observed_mask = 1.0 - missing_mask
        yield ClassKMeans(row_indices, rows, data.fractions[row_indices], observed_mask)


def refine_labels(data: TrainingSet, labels: Array, max_components: int) -> Array:
    """Split the components in `labels`, up to `max_components` for each class of `data`.

    `labels` and the result are (n,): each row's component within its class. Held-out rows are not
    clustered, and keep the label 0.
    """
    labels = labels.copy()
    max_rows = max(_KMEANS_BASE_ROWS, _KMEANS_ROWS_PER_COMPONENT * max_components)
    for kmeans in _iter_splittable_classes(data):
        step = len(kmeans.row_indices) // max_rows + 1
        subsample = kmeans.subsample(step)
        old_labels = np.unique(labels[subsample.row_indices], return_inverse=True)[1]
        new_labels = subsample.split_clusters(old_labels, max_components)
        if new_labels.max() <= old_labels.max():
            continue
        new_labels = subsample.run_lloyd(new_labels)
        if step > 1:
            similarities = kmeans.compute_similarities(subsample.compute_centroids(new_labels))
            labels[kmeans.row_indices] = similarities.argmax(axis=1)
        labels[subsample.row_indices] = new_labels
    return labels


def build_components(data: TrainingSet, labels: Array) -> Components:
    """Make each component a class, given the (n,) `labels` of the rows within their classes.

    A row near the boundary of two components is in both, with its weight divided between them.
    """
    n_rows = len(labels)
    class_starts = [class_slice.start for class_slice in data.class_slices]
    component_counts = np.maximum.reduceat(labels, class_starts) + 1
    first_components = np.cumsum(component_counts) - component_counts
    neighbor_labels, responsibilities, has_separated_modes = _compute_soft_assignments(data, labels)

    # Append a second copy of each row that is in two components, then sort by component.
    copied = np.flatnonzero(responsibilities)
    sources = np.append(np.arange(n_rows), copied)
    codes = np.append(labels, neighbor_labels[copied]) + first_components[data.codes[sources]]
    fractions = np.append(1 - responsibilities, responsibilities[copied]) * data.fractions[sources]
    order = np.argsort(codes, kind="stable")
    sources = sources[order]
    codes = codes[order]
    fractions = fractions[order]

    class_indices = np.arange(data.n_classes).repeat(component_counts)
    proportions = np.bincount(codes, fractions).astype(np.float64)
    moments = data.moments._replace(
        classes=data.moments.classes[class_indices],
        weights=data.proportions[class_indices] * proportions,
    )
    rows = data.rows[sources]
    missing_mask = None
    if data.imputation:
        # Impute again from each row's component, except in held-out rows and unobserved columns.
        is_training_row = fractions > 0
        missing_mask = data.imputation.missing_mask[sources] & is_training_row[:, None]
        missing_mask &= ~missing_mask[is_training_row].all(axis=0)
        rows = fill_with_class_means(np.where(missing_mask, np.nan, rows), codes, data.moments)
    component_data = TrainingSet(
        rows, codes, fractions, fractions, data.observation_counts[sources], None, moments
    ).reweight(fractions)
    if missing_mask is not None and missing_mask.any():
        component_data = impute_missing_values(component_data, missing_mask, max_cycles=1)
    row_indices = order.argsort()[:n_rows]
    return Components(component_data, class_indices, proportions, row_indices, has_separated_modes)


def _compute_soft_assignments(data: TrainingSet, labels: Array) -> tuple[Array, Floats, bool]:
    """Return each row's second component and its responsibility, both (n,), and whether the
    components of some class are separated modes."""
    neighbor_labels = labels.copy()
    responsibilities = np.zeros(len(labels))
    has_separated_modes = False
    for kmeans in _iter_splittable_classes(data):
        class_labels = labels[kmeans.row_indices]
        if not class_labels.any():
            continue
        overlap = kmeans.compute_overlap(class_labels)
        neighbor_labels[kmeans.row_indices] = overlap.neighbor_labels
        responsibilities[kmeans.row_indices] = overlap.responsibilities
        overlap_fraction = kmeans.weights @ overlap.is_overlapping
        has_separated_modes |= bool(overlap_fraction < defaults.MAX_OVERLAP_FRACTION)
    responsibilities *= responsibilities > _MIN_RESPONSIBILITY
    return neighbor_labels, responsibilities, has_separated_modes
