"""The cross-validation scheme: which rows are scored, and which rows train each one's model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gqda._fit.preprocessing.groups import compute_design_effect
from gqda._fit.preprocessing.training_set import TrainingSet, encode_pairs
from gqda._fit.selection import defaults
from gqda._fit.selection.calibration import ValidationSet
from gqda._fit.selection.candidates import Candidate
from gqda._fit.selection.held_out import HeldOutScores, Split, score_splits
from gqda._types import Array, Floats

QUICK_FOLDS = 5  # cost half as much as defaults.FOLDS
_MAX_CELLS_FOR_ALL_FOLDS = 3_000_000
_MIN_ROWS_PER_CLASS = 20  # to estimate its offset, scale and null distribution
# The start of a systematic sample. It is irrational, so that no row lies exactly on a threshold.
_SAMPLING_PHASE = (np.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False)
class Validation:
    """Leave-one-out or k-fold validation on `data`, scoring about `max_rows` rows at most."""

    data: TrainingSet
    max_rows: int
    folds: Array | None = None  # (n,): each row's fold, or −1; None for leave-one-out
    choose_columns: Callable[[TrainingSet], Array] | None = None  # called anew in each fold
    min_rows: float = np.inf  # once the first folds hold this many rows, the rest are not scored
    ignores_design_effect: bool = False  # to test whether groups matter, each row counts in full

    @cached_property
    def final_columns(self) -> Array:
        """The indices of the columns that the final model uses."""
        if self.choose_columns is None:
            return np.arange(self.data.n_features)
        return self.choose_columns(self.data)

    @cached_property
    def final_data(self) -> TrainingSet:
        """The training set of the final model."""
        return self.data.select_columns(self.final_columns)

    @cached_property
    def validation_set(self) -> ValidationSet:
        """The rows to score, and their weights."""
        data = self.data
        rows = self._find_eligible_rows()
        fractions = data.validation_fractions[rows]
        if len(rows) > self.max_rows:
            fractions = _subsample_fractions(data.codes[rows], fractions, self.max_rows)
        is_sampled = fractions > 0
        design_effect = 1.0 if self.ignores_design_effect else compute_design_effect(data)
        return ValidationSet(data, rows[is_sampled], fractions[is_sampled], design_effect)

    def with_folds(self, max_folds: int | None = None) -> Validation:
        """Return a k-fold validation: this one if it has folds, or else a copy with new ones."""
        if self.folds is not None:
            return self
        is_large = self.data.rows.size > _MAX_CELLS_FOR_ALL_FOLDS
        n_folds = QUICK_FOLDS if is_large else max_folds or defaults.FOLDS
        return replace(self, folds=assign_folds(self.data, n_folds))

    def with_groups(self, groups: Array) -> Validation:
        """Return a copy with new folds, which hold out each of the (n,) `groups` together."""
        return replace(self, data=replace(self.data, groups=groups), folds=None).with_folds()

    def with_more_rows(self, max_rows: int) -> Validation:
        """Return a copy that scores up to `max_rows` rows, and enough folds for every class.

        Returns this validation if the copy would score no more rows.
        """
        min_rows = max(self.min_rows, _MIN_ROWS_PER_CLASS * self.data.n_classes)
        larger = replace(self, max_rows=max_rows, min_rows=min_rows)
        return larger if len(larger.validation_set.rows) > len(self.validation_set.rows) else self

    def with_incomplete_rows(self) -> Validation:
        """Return a validation that scores all incomplete rows too, imputed from their classes."""
        if not self.data.imputation:
            return self
        imputation = self.data.imputation._replace(is_scored=np.ones(len(self.data.rows), bool))
        return replace(self, data=replace(self.data, imputation=imputation, validation_rows=None))

    def compute_scores(
        self, candidates: list[Candidate], true_class_only: bool = False
    ) -> HeldOutScores:
        """Score the validation set under G `candidates` with the same shared covariance.

        The scores are (G, K, n), or (G, 1, n) if `true_class_only`.
        """
        return score_splits(self.iter_splits(), candidates, true_class_only)

    def iter_splits(self) -> Iterator[Split]:
        """Yield a split for each fold that has rows to score, or one split for leave-one-out."""
        rows = self.validation_set.rows
        if self.folds is None or not len(rows):
            yield Split(self.final_data, rows, leave_out=True)
            return
        for fold in np.unique(self.folds[rows]):
            training = self.exclude_fold(fold)
            if self.choose_columns:
                training = training.select_columns(self.choose_columns(training))
            yield Split(training, rows[self.folds[rows] == fold], leave_out=False)

    def exclude_fold(self, fold: int) -> TrainingSet:
        """Return the data less one observation of each row in `fold`. Tied observations stay."""
        data = self.data
        held_out_fractions = (self.folds == fold) / data.observation_counts
        if data.validation_rows is not None:
            rows = np.where(held_out_fractions[:, None] == 1, data.validation_rows, data.rows)
            data = replace(data, rows=rows)
        return replace(data, parent=self.data).reweight(data.fractions * (1 - held_out_fractions))

    def _find_eligible_rows(self) -> Array:
        """Find the indices of the rows that can be held out and scored."""
        is_eligible = self.data.can_hold_out
        if self.folds is not None:
            cumulative_counts = np.cumsum(np.bincount(self.folds[is_eligible]))
            last_fold = np.searchsorted(cumulative_counts, self.min_rows)
            is_eligible = is_eligible & (self.folds <= last_fold)
        if self.data.imputation:
            is_eligible = is_eligible & self.data.imputation.is_scored
        return np.flatnonzero(is_eligible)


def assign_folds(data: TrainingSet, n_folds: int) -> Array:
    """Assign each row of `data` to one of `n_folds` folds, or to −1 if it is its whole class.

    The groups, or else single rows, are assigned round-robin, one class after another.
    """
    assert data.class_ranks is not None
    row_ranks = np.argsort(data.class_ranks[data.codes], stable=True).argsort()
    group_ranks = row_ranks
    if data.groups is not None:
        _, groups = np.unique(data.groups, return_inverse=True)
        first_row_ranks = np.full(len(row_ranks), len(row_ranks))
        np.minimum.at(first_row_ranks, groups, row_ranks)
        pairs = encode_pairs(data.groups, data.codes)
        is_too_large = np.bincount(pairs, data.fractions)[pairs] > defaults.MAX_ROW_FRACTION
        keys = np.where(is_too_large, row_ranks, first_row_ranks[groups])
        _, group_ranks = np.unique(keys, return_inverse=True)
    # Groups that span classes might still put all of a class in one fold.
    pairs = encode_pairs(group_ranks % n_folds, data.codes)
    is_in_one_fold = np.bincount(pairs)[pairs] == np.bincount(data.codes)[data.codes]
    folds = np.where(is_in_one_fold, row_ranks, group_ranks) % n_folds
    return np.where(data.can_hold_out, folds, -1)


def _subsample_fractions(codes: Array, fractions: Floats, max_rows: int) -> Floats:
    """Draw a systematic sample of about `max_rows` rows, by `fractions` within the sorted `codes`.

    Each class gets at least a quarter of an equal allocation. Returns the (n,) new relative
    weights, which are 0 for the rows not drawn.
    """
    class_counts = np.bincount(codes)
    min_quota = max_rows / (4 * np.count_nonzero(class_counts))
    quotas = np.maximum(class_counts * max_rows / len(codes), min_quota)
    expected_counts = fractions / np.bincount(codes, fractions)[codes] * quotas[codes]
    is_certain = (quotas >= class_counts)[codes] | (expected_counts >= 1)
    probabilities = expected_counts * ~is_certain
    cumulative = np.cumsum(probabilities)
    # Restart at each class, so that the sample does not depend on the order of the classes, unless
    # some class expects less than one row.
    if quotas.min() >= 1:
        cumulative -= (cumulative - probabilities)[np.searchsorted(codes, codes)]
    previous = cumulative - probabilities
    is_drawn = np.floor(cumulative + _SAMPLING_PHASE) > np.floor(previous + _SAMPLING_PHASE)
    weights: Floats = np.where(is_certain, expected_counts, is_drawn)
    return weights
