"""Detecting serial correlation within the classes, and splitting them into consecutive runs."""

import numpy as np

from gqda._fit.preprocessing.groups import MAX_PROBES, RELATIVE_TOLERANCE, compute_scaled_residuals
from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.selection import defaults
from gqda._types import Array, Floats

_MAX_COLUMNS = 256  # to test, which bounds the memory for wide data


class SeriesDetector:
    """Tests each class of `data`, in input order, on its residuals times the (p,) `scale`."""

    def __init__(self, data: TrainingSet, scale: Floats) -> None:
        n_columns = int(np.count_nonzero(scale))
        # Adjacent runs leak if their rows correlate by two standard errors over all the columns.
        self._max_run_correlation = min(defaults.SERIAL_CORRELATION, 2 / max(n_columns, 1) ** 0.5)
        if n_columns > _MAX_COLUMNS:
            # Evenly spaced in an order that depends on neither their units nor their positions
            order = np.argsort(scale * data.ranges)[-n_columns:]
            columns = np.sort(order[:: -(-n_columns // _MAX_COLUMNS)])
            data = data.select_columns(columns)
            scale = scale[columns]
        assert data.input_indices is not None
        self._data = data
        self._scale = scale
        self._order = np.lexsort((data.input_indices, data.codes))
        self._input_indices = data.input_indices[self._order]

    def count_independent_runs(self) -> int:
        """Count the runs in a class that are longer than its autocorrelation.

        Returns 0 if the rows are not a series, and otherwise from 2 to BLOCKS_PER_CLASS.
        """
        codes = self._data.codes
        has_successor = (np.diff(codes) == 0) & (np.diff(self._input_indices) > 0)
        if not self._scale.any():
            return 0
        if not self._is_autocorrelated(has_successor, 1, defaults.SERIAL_CORRELATION):
            return 0
        class_size = int(np.median(np.bincount(codes)[codes]))
        n_runs = defaults.BLOCKS_PER_CLASS
        while n_runs > 2:
            lag = class_size // (2 * n_runs) + 1
            if not self._is_autocorrelated(
                codes[lag:] == codes[:-lag], lag, self._max_run_correlation
            ):
                break
            n_runs //= 2
        return 0 if n_runs < defaults.BLOCKS_PER_CLASS and self._is_sorted_by_mode() else n_runs

    def split_into_runs(self, n_runs: int) -> Array:
        """Return (n,) group labels that split each class into `n_runs` runs of consecutive rows."""
        is_start = np.zeros(len(self._order), bool)
        for class_slice in self._data.class_slices:
            is_start[class_slice] = _find_run_starts(self._compute_residuals(class_slice), n_runs)
        groups = np.empty(len(self._order), np.intp)
        groups[self._order] = np.cumsum(is_start)
        return groups

    def _compute_residuals(self, index: Array | slice) -> Floats:
        """Compute the scaled residuals at `index` in the rows sorted by class and input order."""
        return compute_scaled_residuals(self._data, self._order[index], self._scale)

    def _is_autocorrelated(self, mask: Array, lag: int, threshold: float) -> bool:
        """Return whether the rows in `mask` correlate above `threshold` with those `lag` later."""
        indices = np.flatnonzero(mask)
        indices = indices[:: len(indices) // MAX_PROBES + 1]
        earlier = self._compute_residuals(indices)
        later = self._compute_residuals(indices + lag)
        margin = 2 / np.sqrt(max(len(indices), 1))  # two standard errors
        return bool(_compute_lag_correlation(earlier, later) > threshold + margin)

    def _is_sorted_by_mode(self) -> bool:
        """Return whether the rows are independent between a few change points of the mean."""
        earlier = []
        later = []
        for class_slice in self._data.class_slices:
            rows = self._compute_residuals(class_slice)
            for segment in np.split(rows, _find_change_points(rows)):
                segment -= segment.mean(0)
            earlier.append(rows[:-1])
            later.append(rows[1:])
        correlation = _compute_lag_correlation(np.concatenate(earlier), np.concatenate(later))
        return correlation < defaults.SERIAL_CORRELATION


def _compute_lag_correlation(earlier: Floats, later: Floats) -> float:
    """Compute the median over columns of the correlation of the paired rows `earlier` and `later`.

    A table is often sorted by one column, if only within sections. So the most correlated column is
    first regressed out of the others, which in a true series stay correlated.
    """
    is_used = earlier.any(0)
    if not is_used.any():
        return 0.0
    n_pairs = len(earlier)
    stacked = np.r_[earlier, later][:, is_used]

    def correlate_columns(rows: Floats) -> Floats:
        steps = rows[n_pairs:] - rows[:n_pairs]
        return 1 - np.square(steps).sum(0) / np.square(rows).sum(0)

    sort_key = stacked[:, correlate_columns(stacked).argmax()]
    residuals = stacked - np.outer(sort_key, sort_key @ stacked / (sort_key @ sort_key))
    has_residual = np.square(residuals).sum(0) > RELATIVE_TOLERANCE * np.square(stacked).sum(0)
    if has_residual.any():
        return float(np.median(correlate_columns(residuals[:, has_residual])))
    steps = sort_key[n_pairs:] - sort_key[:n_pairs]
    is_sorted = (steps >= 0).all() or (steps <= 0).all()
    return 0.0 if is_sorted else float(correlate_columns(sort_key[:, None])[0])


def _find_change_points(rows: Floats) -> list[int]:
    """Find up to BLOCKS_PER_CLASS indices at which the moving average of `rows` jumps."""
    window = defaults.MIN_EVIDENCE_ROWS
    if len(rows) <= 2 * window:
        return []
    sums = np.cumsum(np.r_[0 * rows[:1], rows], axis=0)
    differences = sums[2 * window :] - 2 * sums[window:-window] + sums[: -2 * window]
    jumps = np.square(differences).sum(1)
    min_jump = defaults.COPY_DISTANCE_RATIO**2 * np.median(jumps)
    change_points = list[int]()
    while len(change_points) < defaults.BLOCKS_PER_CLASS and jumps.max() > min_jump:
        index = int(jumps.argmax())
        change_points.append(index + window)
        jumps[max(index - window, 0) : index + window] = 0
    return sorted(change_points)


def _find_run_starts(rows: Floats, n_runs: int) -> Array:
    """Return an (n,) mask of the `rows` that start a run, at the largest step near each of the
    `n_runs` equal divisions.

    If the rows are ordered by subject, that step lies between two subjects.
    """
    is_start = np.arange(len(rows)) == 0
    steps = np.diff(rows, axis=0)
    squared_lengths = np.einsum("ij,ij->i", steps, steps)
    for division in range(1, n_runs):
        start = round((division - 1 / 3) * len(steps) / n_runs)
        stop = round((division + 1 / 3) * len(steps) / n_runs)
        if start < stop:
            is_start[start + squared_lengths[start:stop].argmax() + 1] = True
    return is_start
