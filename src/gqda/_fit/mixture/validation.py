"""Cross-validation of mixtures, whose components are clustered and fitted anew in each fold."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np

from gqda._fit.mixture.components import Components, build_components, refine_labels
from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.selection import defaults
from gqda._fit.selection.calibration import transform_distances
from gqda._fit.selection.candidates import Candidate
from gqda._fit.selection.cross_validation import Validation
from gqda._fit.selection.held_out import HeldOutScores, Split
from gqda._rules.tiles import split_evenly
from gqda._types import Array, Floats

_TILE_ENTRIES = 1 << 18  # candidates × components × rows, which take 4 MB
_MIN_TILE_ROWS = 128
_MIN_EXPONENT = -40  # a smaller term changes no sum, and exp is slow where it underflows
_NO_FOLD = -1  # the fold index of the final fit, which holds out no row


class MixtureSplit(Split):
    """Scores held-out `rows` under each component, then reduces the scores to one for each class.

    A class's result has the form of one Gaussian's: the distance is that to its nearest component,
    and the log-determinant is the remainder of −2·log Σ proportion·density.
    """

    def __init__(self, components: Components, rows: Array, tail_family: str) -> None:
        super().__init__(components.data, components.row_indices[rows], leave_out=False)
        self._components = components
        self._tail_family = tail_family
        # (K + 1,): class k has the components from bounds[k] to bounds[k + 1]
        self._class_bounds = np.append(0, np.cumsum(np.bincount(components.class_indices)))

    def compute_scores(
        self, candidates: list[Candidate], true_class_only: bool = False
    ) -> HeldOutScores:
        """Return the (G, K, n) scores under G `candidates` with the same shared covariance.

        If `true_class_only`, they are (G, 1, n), and give the density of each row's true class.
        """
        parameters, residuals = self._compute_class_parameters(candidates)
        n_candidates = len(candidates)
        n_rows = len(self.rows)
        n_classes = len(self._class_bounds) - 1
        n_components = self._class_bounds[-1]
        power = 1 if true_class_only or n_classes == 1 else defaults.MIXTURE_POWER
        if true_class_only:
            tasks = self._list_true_class_tasks()
        else:
            tasks = [(slice(0, n_rows), self._list_class_blocks(parameters.axes))]

        scores = HeldOutScores(
            *np.empty((2, n_candidates, 1 if true_class_only else n_classes, n_rows))
        )
        tile_rows = max(_TILE_ENTRIES // (n_candidates * n_components), _MIN_TILE_ROWS)
        buffer = HeldOutScores(*np.empty((2, n_candidates, n_components, min(tile_rows, n_rows))))
        for row_slice, component_slices in tasks:
            component_slice = slice(component_slices[0].start, component_slices[-1].stop)
            for rows in split_evenly(row_slice, tile_rows):
                tile = buffer.select(np.s_[..., : rows.stop - rows.start])
                self._score_tile(
                    residuals, rows, parameters, component_slices, tile, true_class_only=False
                )
                component_scores = tile.select(np.s_[:, component_slice])
                class_scores = self._reduce_to_classes(component_scores, component_slice, power)
                scores.distances[..., rows] = class_scores.distances
                scores.log_dets[..., rows] = class_scores.log_dets
        return scores

    def _list_true_class_tasks(self) -> list[tuple[slice, list[slice]]]:
        """Pair the slice of each class's held-out rows, if it has any, with its components."""
        row_classes = self._components.class_indices[self.codes]
        row_bounds = np.searchsorted(row_classes, np.arange(len(self._class_bounds)))
        row_ranges = pairwise(row_bounds.tolist())
        component_ranges = pairwise(self._class_bounds.tolist())
        return [
            (slice(start, stop), [slice(*component_range)])
            for (start, stop), component_range in zip(row_ranges, component_ranges, strict=True)
            if start < stop
        ]

    def _reduce_to_classes(
        self, scores: HeldOutScores, component_slice: slice, power: float
    ) -> HeldOutScores:
        """Reduce the (G, m, n) `scores` of the components in `component_slice` to their classes'.

        A class's density is the weighted power mean of its components', with exponent `power`.
        """
        n_features = self.data.n_features
        class_indices = self._components.class_indices[component_slice]
        class_starts = np.flatnonzero(np.diff(class_indices, prepend=-1))

        # A log-sum-exp over each class, in place
        terms = transform_distances(self._tail_family, scores.distances, n_features)
        terms = terms + scores.log_dets
        terms *= -power / 2
        terms += np.log(self._components.proportions[component_slice, None])
        max_terms = _reduce_segments(np.maximum, terms, class_starts)
        terms -= max_terms[:, class_indices - class_indices[0]]
        np.exp(np.maximum(terms, _MIN_EXPONENT, out=terms), out=terms)
        deviances = -2 / power * (max_terms + np.log(_reduce_segments(np.add, terms, class_starts)))

        min_distances = _reduce_segments(np.minimum, scores.distances, class_starts)
        distance_terms = transform_distances(self._tail_family, min_distances, n_features)
        return HeldOutScores(min_distances, deviances - distance_terms)


def _reduce_segments(operation: np.ufunc, values: Floats, starts: Array) -> Floats:
    """Compute `operation.reduceat(values, starts, axis=1)`, several times as fast."""
    segments = pairwise([*starts.tolist(), values.shape[1]])
    reduced = [operation.reduce(values[:, start:stop], axis=1) for start, stop in segments]
    return np.stack(reduced, axis=1)


@dataclass(frozen=True, eq=False)
class MixtureValidation(Validation):
    """K-fold validation of mixtures with up to `max_components` components for each class."""

    max_components: int = 1
    tail_family: str = "heavy"
    # The rows' component labels by (fold, max_components). Copies from `replace` share it.
    label_cache: dict[tuple[int, int], Array] = field(default_factory=dict)

    def with_groups(self, groups: Array) -> Validation:
        """Hold out `groups` in new folds, and discard the labels of the old folds."""
        cache = {key: labels for key, labels in self.label_cache.items() if key[0] == _NO_FOLD}
        return Validation.with_groups(replace(self, label_cache=cache), groups)

    def _get_labels(self, data: TrainingSet, fold: int, max_components: int) -> Array:
        """Return the (n,) component labels for `data`, the training set of `fold`.

        They are refined from the labels for half of `max_components`, and cached.
        """
        if max_components == 1:
            return np.zeros(len(data.rows), np.intp)
        if (fold, max_components) not in self.label_cache:
            coarser_labels = self._get_labels(data, fold, (max_components + 1) // 2)
            labels = refine_labels(data, coarser_labels, max_components)
            self.label_cache[fold, max_components] = labels
        return self.label_cache[fold, max_components]

    @cached_property
    def final_components(self) -> Components:
        """The components of the final model, which is fitted to all rows."""
        data = self.data.select_columns(self.final_columns)
        return build_components(data, self._get_labels(data, _NO_FOLD, self.max_components))

    @cached_property
    def final_data(self) -> TrainingSet:
        return self.final_components.data

    def compute_scores(
        self, candidates: list[Candidate], true_class_only: bool = False
    ) -> HeldOutScores:
        """Return (G, K, n) held-out scores of G `candidates`, or (G, 1, n) if `true_class_only`.

        Unlike auto's, the candidates may differ in their shared covariance.
        """
        assert self.folds is not None
        # A candidate's first two fields determine its shared covariance.
        batches = [list(batch) for _, batch in groupby(candidates, lambda candidate: candidate[:2])]
        fold_scores = []
        for split in self.iter_splits():
            labels = self._get_labels(split.data, self.folds[split.rows[0]], self.max_components)
            components = build_components(split.data, labels)
            mixture_split = MixtureSplit(components, split.rows, self.tail_family)
            batch_scores = [
                mixture_split.compute_scores(batch, true_class_only) for batch in batches
            ]
            fold_scores.append(np.concatenate(batch_scores, axis=1))
        # The concatenated rows are sorted by fold; restore the order of the validation set.
        order = np.argsort(self.folds[self.validation_set.rows], kind="stable").argsort()
        return HeldOutScores(*np.concatenate(fold_scores, axis=3).take(order, axis=3))
