"""Choosing the warp, the component count and the tail family, all on the same folds."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gqda._fit.mixture.validation import MixtureValidation
from gqda._fit.progress import advance_progress
from gqda._fit.selection import defaults
from gqda._fit.selection.candidates import CLASS_VARIANCE_TARGET, SHARED_TARGETS, Candidate
from gqda._fit.selection.cross_validation import QUICK_FOLDS, Validation
from gqda._fit.selection.search import (
    MAX_SCORES,
    TIE_NATS,
    Choice,
    FixedParams,
    Selection,
    compute_min_shrinkage,
    should_stop,
)
from gqda._rules.mixture import Warp
from gqda._types import Array

_COMPONENT_COUNTS = (2, 4, 8, 16, 32, 64)  # each is a maximum for one class
# A coarser grid than auto's: 24 candidates in place of these 12 gained nothing on ten real sets.
_SHARED_WEIGHTS = (3e-3, 0.03, 0.18, 0.45, 0.75, 0.93)  # w, as in selection/candidates.py
_SHARED_SHRINKAGES = (1.0, 0.05)  # ρ
_TAIL_FAMILIES = ("heavy", "gaussian")
# The number of held-out rows to score. Each further fold costs a fit.
_MIN_VALIDATION_ROWS = 2500
_MAX_VALIDATION_ROWS = 5000


@dataclass(frozen=True, eq=False)
class MixtureResult:
    """A model, and its loss on the folds that all mixtures are compared on."""

    selection: Selection
    warp: Warp | None
    loss: float  # summed over the rows; for one class, the NLL in the user's units
    validation: Validation  # with those folds
    nll_offset: float  # converts a row's negative log-likelihood (NLL) to the user's units

    @property
    def max_components(self) -> int:
        if isinstance(self.validation, MixtureValidation):
            return self.validation.max_components
        return 1

    @property
    def _loss_scale(self) -> float:
        """The base of relative changes in the loss. An NLL has no natural zero: one nat a row."""
        validation_set = self.validation.validation_set
        return self.loss if validation_set.can_calibrate else validation_set.size

    @cached_property
    def mean_nlls(self) -> dict[str, float]:
        """For each tail family, the mean NLL of the held-out rows in their true classes."""
        validation = self.validation
        if validation.choose_columns:  # each fold has other features, so its NLL is not comparable
            return dict.fromkeys(_TAIL_FAMILIES, np.nan)
        validation_set = validation.validation_set
        scores = validation.compute_scores(
            [self.selection.choice.candidate], true_class_only=True
        ).select((0, 0))
        mean_nlls = {}
        for tail_family in _TAIL_FAMILIES:
            nll = validation_set.compute_nll(tail_family, scores, validation.data.n_features)
            mean_nlls[tail_family] = nll / validation_set.size + self.nll_offset
        return mean_nlls

    def is_better_than(self, other: MixtureResult) -> bool:
        """Return whether to prefer this model to `other`.

        Its loss must be lower by a margin, which is larger if it has more components, since those
        take longer to score. At equal loss a mixture is also preferred for a clearly lower NLL,
        because separated modes affect typicality even where they change no label.
        """
        loss_decrease = other.loss - self.loss
        has_more_components = self.max_components > other.max_components
        margin = defaults.PLAUSIBLE_NATS / 2
        if has_more_components:
            margin += defaults.NEGLIGIBLE_LOSS_SHARE * other._loss_scale
        if loss_decrease > margin * self.validation.validation_set.design_effect:
            return True
        if loss_decrease < -defaults.NEGLIGIBLE_NATS:
            return False
        if not isinstance(self.validation, MixtureValidation):
            return False
        if has_more_components and not self.validation.final_components.has_separated_modes:
            return False
        nll_decrease = min(other.mean_nlls.values()) - min(self.mean_nlls.values())
        return nll_decrease > defaults.MODE_DENSITY_GAIN


class MixtureSearch:
    """The search among mixtures on one set of features: the original ones, or those after `warp`.

    `selection` is auto's on those features, and the (n,) `groups` are held out together. To save
    time, a shared shrinkage or tail family that one call of `search_count` rejects is not tried by
    later calls.
    """

    def __init__(
        self,
        selection: Selection,
        groups: Array | None,
        warp: Warp | None,
        fixed_params: FixedParams,
    ) -> None:
        data = replace(selection.validation.data, groups=groups)
        choose_columns = selection.validation.choose_columns
        max_rows = min(_MAX_VALIDATION_ROWS, MAX_SCORES // data.n_classes)
        validation = Validation(data, max_rows, None, choose_columns, _MIN_VALIDATION_ROWS)
        validation = validation.with_folds(QUICK_FOLDS)
        validation_set = validation.validation_set

        self.max_feasible_components = (
            int(np.bincount(data.codes).max()) // defaults.MIN_COMPONENT_ROWS
        )
        self._warp = warp
        self._validation_set = validation_set
        self._mixture_validation = MixtureValidation(
            data, max_rows, validation.folds, choose_columns, _MIN_VALIDATION_ROWS
        )
        self._n_features = len(selection.validation.final_columns)
        self._rank = fixed_params.get_truncation_rank(self._n_features)
        self._shared_shrinkages: tuple[float, ...] = _SHARED_SHRINKAGES
        self._should_try_gaussian = True
        self._nll_offset = np.log(data.pooled_variances).sum() / 2
        if warp:
            log_jacobians = warp.compute_log_jacobians(data.rows[validation_set.rows])
            self._nll_offset -= validation_set.compute_mean(log_jacobians)

        # Auto's model gets its best tail family, so that no mixture is chosen for its tails alone.
        scores = validation.compute_scores([selection.choice.candidate]).select(0)
        loss = min(
            validation_set.compute_loss(tail_family, scores, self._n_features, np.inf)
            for tail_family in validation_set.tail_families
        )
        self._single_component = self._make_result(selection, loss, validation)

    def _make_result(
        self, selection: Selection, loss: float, validation: Validation
    ) -> MixtureResult:
        """Wrap `selection`. For one class `loss` is an NLL, and is put in the user's units."""
        if not self._validation_set.can_calibrate:
            loss += self._validation_set.size * self._nll_offset
        return MixtureResult(selection, self._warp, loss, validation, self._nll_offset)

    def search_count(self, max_components: int) -> MixtureResult:
        """Return the best model with up to `max_components` components for each class.

        It has Gaussian tails if those give a lower NLL than heavy tails, and classify as well.
        """
        max_components = min(max_components, self.max_feasible_components)
        if max_components < 2 or not len(self._validation_set.rows):
            return self._single_component
        validation = replace(self._mixture_validation, max_components=max_components)
        heavy = self._search_shrinkage(validation)
        self._shared_shrinkages = (heavy.selection.choice.candidate.shared_shrinkage,)
        if self._should_try_gaussian:
            self._should_try_gaussian = heavy.mean_nlls["gaussian"] < heavy.mean_nlls["heavy"]
        if not self._should_try_gaussian:
            return heavy
        gaussian = self._search_shrinkage(replace(validation, tail_family="gaussian"))
        return heavy if heavy.is_better_than(gaussian) else gaussian

    def _search_shrinkage(self, validation: MixtureValidation) -> MixtureResult:
        """Return the candidate of lowest loss under `validation`; among ties, the first."""
        advance_progress()
        validation_set = self._validation_set
        tail_family = validation.tail_family
        target = self._single_component.selection.choice.candidate.target
        if target == CLASS_VARIANCE_TARGET:
            target = SHARED_TARGETS[-1]
        rows_per_component = validation_set.size / validation.max_components
        min_weight = compute_min_shrinkage(validation.data, rows_per_component)
        candidates = [
            Candidate.from_shared_weight(target, shared_shrinkage, weight)._replace(rank=self._rank)
            for shared_shrinkage in self._shared_shrinkages
            for weight in _SHARED_WEIGHTS
            if weight >= min_weight
        ]
        scores = validation.compute_scores(candidates)
        losses: list[float] = []
        for index in range(len(candidates)):
            min_loss = min(losses, default=np.inf)
            loss = validation_set.compute_loss(
                tail_family, scores.select(index), self._n_features, min_loss
            )
            losses.append(loss)
        min_loss = min(losses)
        index = int((np.array(losses) < min_loss + TIE_NATS).argmax())
        choice = Choice(
            min_loss, min_loss, candidates[index], tail_family, scores.select(index).copy()
        )
        return self._make_result(Selection(validation, choice), min_loss, validation)


def choose_mixture(
    searches: list[MixtureSearch], n_components: int | None, min_components: int
) -> MixtureResult:
    """Return the best model of any of `searches`, with `n_components` for each class.

    If that is None, try 1 component, then doubling counts from `min_components` until the loss
    stops falling.
    """
    best, _ = _compare_searches(searches, n_components or 1)
    if n_components:
        return best
    n_without_improvement = 0
    for max_components in _COMPONENT_COUNTS:
        if max_components < min_components:
            continue
        result, search = _compare_searches(searches, max_components)
        has_lower_loss = result.loss < best.loss - defaults.NEGLIGIBLE_NATS
        n_without_improvement = 0 if has_lower_loss else n_without_improvement + 1
        if result.is_better_than(best):
            best = result
            n_without_improvement = 0
        if (
            max_components >= search.max_feasible_components
            or n_without_improvement == defaults.MAX_NO_IMPROVEMENT
            or should_stop(result.loss, best.loss)
        ):
            break
        # With one component, a warp may gain only by merging two modes. So the searches were
        # compared again at the first count above 1, and only the better one continues.
        searches = [search]
    return best


def _compare_searches(
    searches: list[MixtureSearch], max_components: int
) -> tuple[MixtureResult, MixtureSearch]:
    """Return the best result at `max_components`, and its search. Ties go to the first search."""
    results = [search.search_count(max_components) for search in searches]
    for result, search in zip(results[1:], searches[1:], strict=True):
        if result.is_better_than(results[0]):
            return result, search
    return results[0], searches[0]
