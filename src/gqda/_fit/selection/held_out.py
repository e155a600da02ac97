"""Each row's distances and log-determinants under a model that was not trained on it.

A fold is held out by refitting without it. A single row is left out in closed form: with the
divisors and the target held fixed, that is a rank-one downdate of Sₖ and of S. The notation is
that of `candidates`.

About a mean of n rows, a new row's squared distance is inflated by 1 + 1/n. Each distance here is
divided by that, so that a class is not penalised for being small, or for the row that is left out.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gqda._fit.preprocessing.training_set import TrainingSet, make_slices
from gqda._fit.products import multiply
from gqda._fit.selection.basis import Basis, PrincipalAxes, get_basis_type
from gqda._fit.selection.candidates import (
    CLASS_VARIANCE_TARGET,
    Candidate,
    compute_blend,
    compute_class_variances,
    compute_relative_levels,
)
from gqda._runtime.dispatch import get_fitting_kernels
from gqda._types import Array, Floats

_MIN_SHARED_WEIGHT = 1e-9  # a distance has a rounding error of ε/w
_MIN_LEVEL_RATIO = 1e-6  # without a row, its class may have no variance left
# The products of one tile take 8 MB.
_TILE_ROWS = 1024
_TILE_AXES = 1024


class HeldOutScores(NamedTuple):
    """Two (K, n) arrays for K classes and n rows, or (G, K, n) for G candidates."""

    distances: Floats  # squared Mahalanobis distances
    log_dets: Floats

    def select(self, index: Any) -> HeldOutScores:
        """Apply the NumPy `index` to both arrays."""
        return HeldOutScores(self.distances[index], self.log_dets[index])

    def copy(self) -> HeldOutScores:
        return HeldOutScores(self.distances.copy(), self.log_dets.copy())


class _ClassParameters(NamedTuple):
    """The classes of G candidates after whitening by B, in the form that the kernel takes."""

    whitening: Floats  # (D,): the factors on a basis's coordinates
    means: Floats  # (K, D)
    axes: PrincipalAxes
    floor_ratios: Floats  # (G, d): the smallest eigenvalue of Σₖ over that along each axis
    class_terms: Floats  # (3, G, K): that smallest eigenvalue, the weight of Sₖ, and log|Σₖ|
    pooled_weight: float  # 1 − ρ
    levels: Floats  # (G, K)
    level_slopes: Floats  # (G, K): the derivative of log cₖ by the class's unpooled level


class Split:
    """The training set `data`, and the indices of the n `rows` in it to score.

    If `leave_out`, each of those rows is left out in turn. Otherwise `data` excludes them already.
    After `compute_scores`, `level_log_dets` holds the (G, K) terms of the log-determinants that
    come from the classes' levels.
    """

    def __init__(self, data: TrainingSet, rows: Array, leave_out: bool) -> None:
        self.data = data
        self.rows = rows
        self.codes = data.codes[rows]
        self._leave_out = leave_out
        # Removing a row with residual r and a fraction f of its class's weight moves the mean so
        # that the row lies at r/(1 − f) from it, and subtracts f/(1 − f)·rrᵀ from the covariance.
        removed_parts = leave_out / data.observation_counts[rows]
        self._removed_fractions = data.influences[rows] * removed_parts
        self._downdates = self._removed_fractions / (1 - self._removed_fractions)
        self._class_downdates = self._downdates
        if data.moments.pooled is not None:
            # Only the sample gives Sₖ, so a row is a larger fraction of that than of the mean.
            self._class_downdates = data.fractions[rows] * removed_parts
        self._basis_cache: dict[tuple[str, type], tuple[Basis, Floats]] = {}

    def compute_scores(
        self, candidates: list[Candidate], true_class_only: bool = False
    ) -> HeldOutScores:
        """Score the rows under G `candidates` with the same shared covariance.

        The scores are (G, K, n), or (G, 1, n) if `true_class_only`.
        """
        n_rows = len(self.rows)
        n_scored_classes = 1 if true_class_only else self.data.n_classes
        scores = HeldOutScores(*np.empty((2, len(candidates), n_scored_classes, n_rows)))
        self.level_log_dets = np.zeros((len(candidates), self.data.n_classes))
        if not n_rows:
            return scores
        if candidates[0].target == CLASS_VARIANCE_TARGET:
            self._score_diagonal(scores.select(0), true_class_only)
        else:
            self._score_blended(candidates, scores, true_class_only)
        return scores

    def _score_blended(
        self, candidates: list[Candidate], scores: HeldOutScores, true_class_only: bool
    ) -> None:
        """Fill `scores` for `candidates` that have one of the SHARED_TARGETS."""
        p = self.data.n_features
        parameters, residuals = self._compute_class_parameters(candidates)
        # The effective number of dimensions of each Σₖ that come from B, and so scale with cₖ
        n_shared = p - parameters.axes.sum_by_class(1 - parameters.floor_ratios)
        self.level_log_dets = n_shared * np.log(parameters.levels)
        for rows, class_blocks in self._list_tiles(parameters.axes, true_class_only):
            tile = scores.select(np.s_[..., rows])
            self._score_tile(residuals, rows, parameters, class_blocks, tile, true_class_only)
        if not self._leave_out:
            return
        true_class = slice(None), self.codes * (not true_class_only), np.arange(len(self.rows))
        scores.distances[true_class] *= self._inflation_ratios
        if (parameters.level_slopes > 0).any():
            # Leave the row out of its class's level too, which rescales those dimensions.
            level_changes = self._compute_level_changes(candidates[0].target, residuals)
            ratios = 1 + parameters.level_slopes[:, self.codes] * level_changes
            log_ratios = np.log(np.maximum(ratios, _MIN_LEVEL_RATIO))
            log_scales = (n_shared / p)[:, self.codes] * log_ratios
            scores.distances[true_class] *= np.exp(-log_scales)
            scores.log_dets[true_class] += p * log_scales

    @cached_property
    def _inflation_ratios(self) -> Floats:
        """(n,): 1 + the variance of each row's class mean, over the same without that row."""
        variances = self.data.mean_variances[self.codes]
        removed = self._removed_fractions
        ratios: Floats = (1 + variances) / (1 + (variances - removed**2) / (1 - removed) ** 2)
        return ratios

    def _get_basis(self, target: str, rho: float) -> tuple[Basis, Floats]:
        """Return a basis for `target` and `rho`, and the rows' (n, D) residuals in it.

        Those of the most recent basis type are cached for other candidates.
        """
        basis_type = get_basis_type(self.data, rho)
        if (target, basis_type) not in self._basis_cache:
            self._basis_cache = {
                key: value for key, value in self._basis_cache.items() if key[1] is basis_type
            }
            basis = basis_type(self.data, target)
            self._basis_cache[target, basis_type] = basis, basis.compute_residuals(self.rows)
        return self._basis_cache[target, basis_type]

    def _compute_class_parameters(
        self, candidates: list[Candidate]
    ) -> tuple[_ClassParameters, Floats]:
        """Compute the parameters of `candidates`, and the (n, D) residuals before whitening."""
        p = self.data.n_features
        rho = candidates[0].shared_shrinkage
        basis, residuals = self._get_basis(candidates[0].target, rho)
        shared_weights, poolings, levels = compute_blend(self.data, candidates)
        class_weights = 1 - shared_weights
        axes = basis.compute_axes(rho, (shared_weights < 1).sum(0) > 0)
        eigenvalues, floors = axes.compute_eigenvalues(
            class_weights,
            floors=np.maximum(shared_weights, _MIN_SHARED_WEIGHT) * levels,
            ranks=[candidate.rank for candidate in candidates],
            n_features=p,
        )
        ratios = eigenvalues / floors.repeat(axes.counts, 1)
        whitening, shared_log_det = basis.compute_whitening(rho)
        log_dets = shared_log_det + p * np.log(floors) + axes.sum_by_class(np.log(ratios))
        inflation = 1 + self.data.mean_variances
        parameters = _ClassParameters(
            whitening=whitening,
            means=basis.means * whitening,
            axes=axes,
            floor_ratios=1 / ratios,
            class_terms=np.array([floors * inflation, class_weights * inflation, log_dets]),
            pooled_weight=1 - rho,
            levels=levels,
            level_slopes=(1 - poolings) / levels,
        )
        return parameters, residuals

    def _list_class_blocks(self, axes: PrincipalAxes) -> list[slice]:
        """Split the classes into consecutive blocks of about _TILE_AXES `axes`."""
        n_classes = len(axes.offsets) - 1
        if axes.offsets[-1] + n_classes < _TILE_AXES:
            return [slice(0, n_classes)]
        starts = np.flatnonzero(np.diff(np.cumsum(axes.counts + 1) // _TILE_AXES)) + 1
        return [slice(*bounds) for bounds in pairwise([0, *starts.tolist(), n_classes])]

    def _list_tiles(
        self, axes: PrincipalAxes, true_class_only: bool
    ) -> list[tuple[slice, list[slice]]]:
        """List slices of the rows, each with the blocks of classes to score it under."""
        if true_class_only:
            classes, starts, counts = np.unique(self.codes, return_index=True, return_counts=True)
            return [
                (slice(start, start + count), [slice(k, k + 1)])
                for k, start, count in zip(classes, starts, counts, strict=True)
            ]
        class_blocks = self._list_class_blocks(axes)
        row_starts = range(0, len(self.rows), _TILE_ROWS)
        return [(slice(start, start + _TILE_ROWS), class_blocks) for start in row_starts]

    def _score_tile(
        self,
        all_residuals: Floats,
        rows: slice,
        parameters: _ClassParameters,
        class_blocks: list[slice],
        scores: HeldOutScores,
        true_class_only: bool,
    ) -> None:
        """Fill `scores`, which cover only `rows`, for the classes in `class_blocks`.

        The kernel's docstring defines its arguments. They are inner products of a row's residual r,
        the axes V, and the difference δ between its true class's mean and another class's.
        """
        axes = parameters.axes
        residuals = all_residuals[rows] * parameters.whitening
        codes = self.codes[rows]
        is_class_start = np.ones(len(codes), bool)
        is_class_start[1:] = codes[1:] != codes[:-1]
        true_classes = codes[is_class_start]
        local_codes = np.cumsum(is_class_start) - 1  # indices into `true_classes`
        true_means = parameters.means[true_classes]

        downdates = self._downdates[rows]
        shared_downdates = parameters.pooled_weight * self.data.proportions[codes] * downdates
        squared_norms = _dot_rows(residuals, residuals)
        row_terms = np.array(
            [squared_norms, shared_downdates, self._class_downdates[rows], 1 + downdates]
        )
        true_mean_products = _dot_rows(residuals, true_means[local_codes])
        true_mean_norms = _dot_rows(true_means, true_means)
        for block in class_blocks:
            means = parameters.means[block]
            offsets = axes.offsets[block.start : block.stop + 1]
            block_axes = slice(offsets[0], offsets[-1])
            vectors = axes.vectors[block_axes]
            is_true_class = np.arange(block.start, block.stop)[:, None] == true_classes
            norm_sums = _dot_rows(means, means)[:, None] + true_mean_norms
            mean_distances = norm_sums - 2 * multiply(means, true_means.T)
            mean_projections = _dot_rows(vectors, means.repeat(axes.counts[block], 0))
            output = scores if true_class_only else scores.select(np.s_[:, block])
            get_fitting_kernels().compute_leave_one_out(
                multiply(vectors, residuals.T),  # Vr
                multiply(vectors, true_means.T) - mean_projections[:, None],  # Vδ
                parameters.floor_ratios[:, block_axes],
                true_mean_products - multiply(means, residuals.T),  # rᵀδ
                np.where(is_true_class, 0, mean_distances),  # δᵀδ
                offsets,
                parameters.class_terms[:, :, block],
                row_terms,
                local_codes,
                np.where(is_true_class.any(1), is_true_class.argmax(1), -1),
                output.distances,
                output.log_dets,
            )

    def _compute_level_changes(self, target: str, residuals: Floats) -> Floats:
        """Compute the (n,) change in its class's unpooled level when each row is left out."""
        levels = compute_relative_levels(self.data, target)[self.codes]
        mean_squares = _dot_rows(residuals, residuals) / self.data.n_features
        loo_levels = (levels - self._downdates * mean_squares) / (1 - self._removed_fractions)
        changes: Floats = loo_levels - levels
        return changes

    def _score_diagonal(self, scores: HeldOutScores, true_class_only: bool) -> None:
        """Fill one candidate's `scores` for CLASS_VARIANCE_TARGET. Rows are left out exactly."""
        variances, floor = compute_class_variances(self.data)
        means = self.data.centered_means
        precisions = 1 / variances
        precision_means = means / variances
        if not true_class_only:
            scores.log_dets[:] = np.log(variances).sum(1, keepdims=True)
            scores.distances[:] = _dot_rows(precision_means, means)[:, None]
        output_classes = self.codes * (not true_class_only)
        for block in make_slices(len(self.rows), self.data.n_features):
            residuals = self.data.compute_residuals(self.rows[block])
            codes = self.codes[block]
            if not true_class_only:
                rows = residuals + means[codes]
                output = scores.distances[:, block]
                output += multiply(precisions, (rows**2).T) - 2 * multiply(precision_means, rows.T)
                np.maximum(output, 0, out=output)
            squares = residuals**2
            loo_variances = variances[codes] - self._downdates[block, None] * squares
            loo_variances = np.maximum(loo_variances, floor)
            remaining = 1 - self._removed_fractions[block]
            true_class = output_classes[block], np.r_[block]
            scores.distances[true_class] = (squares / loo_variances).sum(1) / remaining**2
            scores.log_dets[true_class] = np.log(loo_variances).sum(1)
        inflation = 1 + self.data.mean_variances
        scores.distances[:] /= inflation[self.codes] if true_class_only else inflation[:, None]
        scores.distances[output_classes, np.arange(len(self.rows))] *= self._inflation_ratios


def _dot_rows(a: Floats, b: Floats) -> Floats:
    """Compute the inner product of each row of `a` with the same row of `b`."""
    products: Floats = np.einsum("ij,ij->i", a, b)
    return products


def score_splits(
    splits: Iterable[Split], candidates: list[Candidate], true_class_only: bool = False
) -> HeldOutScores:
    """Concatenate the results of `Split.compute_scores` for all `splits`, by ascending row."""
    split_rows = []
    split_scores = []
    level_log_dets = []
    for split in splits:
        split_rows.append(split.rows)
        split_scores.append(split.compute_scores(candidates, true_class_only))
        level_log_dets.append(split.level_log_dets)
        del split  # frees its memory before a generator builds the next
    if len(split_scores) == 1:
        return split_scores[0]
    distances = np.concatenate([scores.distances for scores in split_scores], 2)
    log_dets = np.concatenate([scores.log_dets for scores in split_scores], 2)
    if not true_class_only:
        # A class that has lost rows to a fold has a lower rank there, which would leak those rows'
        # labels. So every row gets the folds' mean log-determinant, except for the level's term,
        # which must match the distances.
        level_terms = np.stack(level_log_dets, 2).repeat(list(map(len, split_rows)), 2)
        log_dets = (log_dets - level_terms).mean(2, keepdims=True) + level_terms
    order = np.concatenate(split_rows).argsort()
    return HeldOutScores(distances.take(order, 2), log_dets.take(order, 2))
