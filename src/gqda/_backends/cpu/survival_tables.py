"""Survival functions of a squared distance D, as lookup tables for the kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gqda._types import Array, Floats

_ENTRY_SIZE = 8  # the numbers that the kernels read for each piece of a table

# A spline piece spans at most this much of log D, and at most this fraction of the interquartile
# range of log D. A p-value is then accurate to 11 digits.
_MAX_PIECE_WIDTH = 0.08
_MAX_PIECE_IQR_FRACTION = 0.2
_MIN_SURVIVAL = 1e-305
# Below this range of log D every p-value is 1; above it, 0 or a power of D.
_MIN_LOG_DISTANCE = -90.0
_MAX_LOG_DISTANCE = 60.0
_BISECTION_STEPS = 24  # enough to find a quantile to 1e-5

# With a uniform grid of this many cells, a search among 256 knots takes two or three steps.
_GRID_CELLS = 1024
_MIN_GRID_SPAN = 0.01


class SurvivalPacker:
    """Builds the tables of a `NullDistribution` for one build of the scoring `kernels`."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels

    def pack_smooth(self, survival: Callable[[Floats], Floats], table_indices: Array) -> Any:
        """Return a spline of log `survival` in log D.

        `survival` maps (n, T) distances to p-values, and class k uses column ``table_indices[k]``.
        """
        first, lower, upper, last = _find_log_quantiles(survival, table_indices.max() + 1)
        max_widths = np.where(upper < last, _MAX_PIECE_IQR_FRACTION * (upper - lower), np.inf)
        n_pieces = int(np.ceil(((last - first) / np.minimum(max_widths, _MAX_PIECE_WIDTH)).max()))
        widths = (last - first) / n_pieces
        nodes = np.polynomial.chebyshev.chebpts1(_ENTRY_SIZE) / 2
        positions = (np.arange(n_pieces)[:, None] + nodes + 0.5).reshape(-1, 1)
        logs = np.log(survival(np.exp(first + widths * positions)))
        logs = logs.T.reshape(-1, n_pieces, _ENTRY_SIZE)
        # The first piece is the constant 1.
        coefficients = np.zeros((len(logs), n_pieces + 2, _ENTRY_SIZE))
        inverse = np.linalg.inv(np.vander(nodes, increasing=True))
        coefficients[:, 1:-1] = np.einsum("ij,tnj->tni", inverse, logs - logs[..., :1])
        coefficients[:, 1:-1, 0] += logs[..., 0]
        # The last piece extrapolates along a chord: SciPy's F is inaccurate near underflow.
        slopes = (logs[:, -1, -1] - logs[:, -1, 0]) / np.ptp(nodes)
        coefficients[:, -1, 0] = logs[:, -1, -1] + slopes * (1 - nodes[-1])
        coefficients[:, -1, 1] = slopes
        shifts = (0.5 - first / widths)[table_indices]
        return self._kernels.LogSplineTransform(
            table_indices, 1 / widths[table_indices], shifts, coefficients
        )

    def pack_piecewise(
        self,
        tables: list[tuple[Floats, Floats, float]],
        table_indices: Array,
        scales: Floats,
        powers: Floats,
    ) -> Any:
        """Return an interpolant in v = (D/scale)^power, for the (K,) `scales` and `powers`.

        Each of `tables` holds ascending knots, their p-values, and the index of a power-law tail.
        From (0, 1) to the last knot, the p-value is piecewise linear in v.
        """
        pieces = [_build_pieces(*table) for table in tables]
        # The kernel's coordinate counts grid cells, which span all but a table's lowest few knots.
        grid_starts = np.array([entries[min(2, len(entries) - 1), 3] for _, entries in pieces])
        grid_spans = np.array([entries[-1, 3] for _, entries in pieces]) - grid_starts
        grid_scales = (_GRID_CELLS - 1) / np.maximum(grid_spans, _MIN_GRID_SPAN)
        for (starts, entries), origin, scale in zip(pieces, grid_starts, grid_scales, strict=True):
            starts[:] = scale * (starts - origin)
            entries[:, 3] = scale * (entries[:, 3] - origin)
            entries[:, 2] /= scale
        cell_edges = np.r_[-np.inf, np.arange(_GRID_CELLS - 1) + 0.5, np.inf]
        first_pieces = np.array(
            [np.searchsorted(starts, cell_edges, "right") - 1 for starts, _ in pieces], np.intc
        )
        search_width = 1 << int(np.diff(first_pieces).max()).bit_length()
        shape = (len(pieces), first_pieces.max() + search_width)
        all_starts = np.full(shape, np.inf)
        all_entries = np.zeros((*shape, _ENTRY_SIZE))
        for index, (starts, entries) in enumerate(pieces):
            all_starts[index, : len(starts)] = starts
            all_entries[index, : len(starts), :6] = entries
        class_scales = grid_scales[table_indices]
        return self._kernels.KnotTransform(
            table_indices,
            class_scales * powers,
            -class_scales * (powers * np.log(scales) + grid_starts[table_indices]),
            all_entries,
            all_starts,
            first_pieces[:, :-1].copy(),
            search_width,
        )


def _find_log_quantiles(survival: Callable[[Floats], Floats], n_tables: int) -> Floats:
    """Return (4, n_tables) values of log D where `survival` is nearly 1, ¾, ¼ and nearly 0."""
    levels = np.array([1 - 2.0**-50, 0.75, 0.25, _MIN_SURVIVAL])[:, None]
    low = np.full((len(levels), n_tables), _MIN_LOG_DISTANCE)
    high = np.full((len(levels), n_tables), _MAX_LOG_DISTANCE)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_below = survival(np.exp(middle)) > levels
        low = np.where(is_below, middle, low)
        high = np.where(is_below, high, middle)
    return low


def _build_pieces(knots: Floats, survivals: Floats, tail_index: float) -> tuple[Floats, Floats]:
    """Return the starts, in log v, and the entries of one table's pieces.

    An entry (a, b, rate, end, minimum, maximum) gives a + b·exp(rate·(log v − end)), clipped.
    """
    ends = np.log(np.maximum(knots, np.finfo(float).tiny))
    previous = np.append(1, survivals[:-1])
    starts = np.append(-np.inf, np.where(knots > 0, ends, -np.inf))
    relative_widths = -np.expm1(starts[:-1] - ends)  # each piece's width over v at its end
    slopes = (survivals - previous) / np.where(relative_widths > 0, relative_widths, np.inf)
    columns = [survivals - slopes, slopes, np.ones(len(ends)), ends, survivals, previous]
    tail = [0, survivals[-1], -tail_index, ends[-1], 0, survivals[-1]]
    return starts, np.vstack([np.stack(columns, axis=1), tail])
