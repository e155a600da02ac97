"""Choosing the points about which squared distances are expanded.

Expanding about a center shares work between classes, but loses digits to cancellation if a class's
mean is far from it. A class's center is the mean of a nearby class: its center class.
"""

from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

from gqda._types import Array, Floats


@np.errstate(over="ignore", invalid="ignore")  # a distance that overflows counts as far
def assign_center_classes(
    means: Floats,
    compute_distances: Callable[[Array, Floats], Floats],
    max_distances: Floats,
    max_searches: int,
) -> list[int]:
    """Return the center class of each of the (K, p) `means`, using few distinct centers.

    ``compute_distances(classes, point)`` measures from the means of `classes` to a (1, p) point.
    Each search picks the unassigned class nearest their median, and assigns it to every class
    within its (K,) `max_distances`. A class that no search assigns is its own center class.
    """
    center_classes = np.arange(len(means))
    unassigned = np.arange(len(means))
    for _ in range(max_searches):
        median = np.median(means[unassigned], axis=0, keepdims=True)
        center_class = unassigned[compute_distances(unassigned, median).argmin()]
        distances = compute_distances(unassigned, means[center_class, None])
        is_near = (distances <= max_distances[unassigned]) | (unassigned == center_class)
        center_classes[unassigned[is_near]] = center_class
        unassigned = unassigned[~is_near]
        if not len(unassigned):
            break
    return [int(k) for k in center_classes]


def iter_center_groups(center_classes: list[int]) -> Iterator[tuple[slice, slice]]:
    """Yield (center class, classes) for each run of consecutive classes that share a center."""
    start = 0
    for center_class, run in groupby(center_classes):
        stop = start + len(list(run))
        yield slice(center_class, center_class + 1), slice(start, stop)
        start = stop
