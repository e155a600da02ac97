"""Choosing the target, the shrinkage, the pooling and the tail family by held-out log loss.

The candidates lie on *paths*, along which the weight of the target, or of the shared covariance,
rises to 1. Paths are compared by their evidence: the likelihood summed along each.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.progress import advance_progress
from gqda._fit.sampling import DEFAULT_SAMPLE_SIZE
from gqda._fit.selection import defaults
from gqda._fit.selection.calibration import ValidationSet
from gqda._fit.selection.candidates import CLASS_VARIANCE_TARGET, SHARED_TARGETS, Candidate
from gqda._fit.selection.cross_validation import Validation
from gqda._fit.selection.held_out import HeldOutScores, Split, score_splits
from gqda._types import Array, Floats

MAX_SCORES = 1_000_000  # rows × classes, which take 240 MB for the candidates of one path
TIE_NATS = 0.02  # so that rounding cannot decide between equivalent candidates

# Steps of a factor of ten near 0, where only the order of magnitude matters, and finer above
_WEIGHTS = (1e-6, 1e-5, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.08, 0.18, 0.35, 0.55, 0.75, 0.9, 0.97, 1.0)
_START_FRACTIONS = (0.6, 0.25, 0.85)  # of a path's length: the candidates that are evaluated first
_SHARED_SHRINKAGES = (1.0, 0.65, 0.2, 0.01)  # ρ; with three values, log loss rose 1% on real sets
_POOLINGS = (0.0, 0.3, 0.8, 1.0)  # tried where the user fixes the shrinkage

type _Path = list[Candidate]


class FixedParams(NamedTuple):
    """The hyperparameters that the user fixed. Those that are None are searched."""

    shrinkage: float | None = None
    pooling: float | None = None
    rank: int | None = None

    def get_truncation_rank(self, n_features: int) -> int | None:
        """Return `rank` if it is below `n_features`, and otherwise None."""
        return self.rank if self.rank is not None and self.rank < n_features else None


class Choice(NamedTuple):
    """The best candidate and tail family of a path."""

    cost: float  # the path's negative log evidence, in nats
    loss: float  # the lowest log loss on the path
    candidate: Candidate
    tail_family: str
    scores: HeldOutScores  # (K, n)


class Selection(NamedTuple):
    """A choice, and the validation whose rows its scores belong to."""

    validation: Validation
    choice: Choice

    @property
    def mean_loss(self) -> float:
        return self.choice.loss / self.validation.validation_set.size

    def with_groups(self, groups: Array | None) -> Selection:
        """Return the same choice, rescored with the (n,) `groups` held out unless they are None."""
        if groups is None:
            return self
        validation = self.validation.with_groups(groups)
        scores = validation.compute_scores([self.choice.candidate]).select(0)
        return Selection(validation, self.choice._replace(scores=scores))


def should_stop(loss: float, best_loss: float) -> bool:
    """Return whether `loss` is so far above `best_loss` that no neighbour of its candidate will be
    the best. This is the only early-stopping rule."""
    return loss > best_loss + defaults.STOP_SHARE * abs(best_loss) + 2 * defaults.PLAUSIBLE_NATS


def add_negligible_loss(loss: float) -> float:
    """Return the largest log loss that counts as equal to `loss`."""
    return loss + defaults.NEGLIGIBLE_LOSS_SHARE * abs(loss) + defaults.NEGLIGIBLE_NATS


def compute_min_shrinkage(data: TrainingSet, n_rows: float) -> float:
    """Compute the usual lower bound on the shrinkage for `n_rows` rows: 0 with several classes."""
    p = data.n_features
    return defaults.NOVELTY_SHRINKAGE * p / (p + n_rows) if data.n_classes == 1 else 0


def run_search(data: TrainingSet, groups: Array | None, fixed_params: FixedParams) -> Selection:
    """Select the best candidate for `data`, holding out the (n,) `groups` or else single rows."""
    # Half of the rows past a base, so that the search takes a fixed fraction of a fit's time.
    n_rows = max(data.n_seen / 2 - 4 * defaults.SEARCH_ROWS, defaults.SEARCH_ROWS)
    max_rows = round(min(n_rows, DEFAULT_SAMPLE_SIZE, MAX_SCORES / data.n_classes))
    validation = Validation(replace(data, groups=groups), max_rows)
    has_closed_form = (
        groups is None
        and fixed_params.get_truncation_rank(data.n_features) is None
        and data.validation_rows is None
    )
    # A row that is left out still affects the target, which matters in a very small set.
    is_small = (
        data.uses_shared_covariance[data.codes].mean() > 0.5
        and len(data.rows) < defaults.LARGE_SAMPLE_ROWS
    )
    if is_small or not has_closed_form:
        validation = validation.with_folds()
    return select_candidate(validation, fixed_params)


def select_candidate(validation: Validation, fixed_params: FixedParams) -> Selection:
    """Select the best candidate under `validation`."""
    splits = list(validation.iter_splits())
    return Selection(
        validation, CandidateSearch(splits, validation.validation_set, fixed_params).run()
    )


class CandidateSearch:
    """The search over the paths that `fixed_params` allow, on `splits` of `validation_set`."""

    def __init__(
        self, splits: Sequence[Split], validation_set: ValidationSet, fixed_params: FixedParams
    ) -> None:
        self._splits = splits
        self._validation_set = validation_set
        self._data = data = splits[0].data
        self._rank = fixed_params.get_truncation_rank(data.n_features)
        must_pool = data.n_classes > 1 and data.uses_shared_covariance.all()
        if must_pool and fixed_params.pooling is None:
            fixed_params = fixed_params._replace(pooling=1.0)
        self._fixed_params = fixed_params

    def run(self, quick: bool = False) -> Choice:
        """Return the best choice. If `quick`, skip the paths that must decompose each class."""
        data = self._data
        if data.n_classes == 1:
            return self._search_one_class()
        if not data.can_hold_out.any():
            return self._search_path([Candidate.from_shrinkage("ranges", 1, 1)])
        best = self._search_shared_targets(quick)
        shrinkage, pooling, rank = self._fixed_params
        allows_diagonal = shrinkage in (None, 1) and not pooling and rank is None
        if allows_diagonal and not data.uses_shared_covariance.any():
            path = [Candidate.from_shrinkage(CLASS_VARIANCE_TARGET, 1, 0)]
            best = _choose_lower_cost(best, self._search_path(path, best))
        return best

    def _search_one_class(self) -> Choice:
        """Choose the shrinkage by likelihood, going below its usual bound only for a large gain."""
        shrinkage = self._fixed_params.shrinkage
        pooling = self._fixed_params.pooling or 0
        if shrinkage is not None:
            return self._search_path([Candidate.from_shrinkage("ranges", shrinkage, pooling)])
        path = [Candidate.from_shrinkage("ranges", weight, pooling) for weight in _WEIGHTS]
        min_shrinkage = compute_min_shrinkage(self._data, self._validation_set.size)
        start = int(np.searchsorted(_WEIGHTS, min_shrinkage))
        bounded = self._search_path(path[start:])
        if start == 0 or bounded.candidate.shrinkage > _WEIGHTS[start]:
            return bounded
        unbounded = self._search_path(path[:start])
        gain = self._compute_density_cost(bounded.scores)
        gain -= self._compute_density_cost(unbounded.scores)
        return unbounded if gain > defaults.DENSITY_NATS * defaults.NOVELTY_GAIN else bounded

    def _search_shared_targets(self, quick: bool) -> Choice:
        """Choose the target on the paths of least and most pooling, then search those between."""
        paths = {target: self._list_paths(target) for target in SHARED_TARGETS}
        if quick:
            return self._search_path(paths[SHARED_TARGETS[-1]][-1])
        last_index = len(paths[SHARED_TARGETS[0]]) - 1
        best = None
        for index in sorted({0, last_index}):
            for target in SHARED_TARGETS:
                best = _choose_lower_cost(best, self._search_path(paths[target][index], best))
        assert best is not None
        for path in paths[best.candidate.target][1:-1]:
            choice = self._search_path(path, best)
            best = _choose_lower_cost(best, choice)
            if should_stop(choice.loss, best.loss) and best.candidate.pooling < 1:
                break
        return best

    def _list_paths(self, target: str) -> list[_Path]:
        """List the paths for `target`, by ascending pooling."""
        fixed = self._fixed_params
        shrinkages = _WEIGHTS if fixed.shrinkage is None else (fixed.shrinkage,)
        poolings = _POOLINGS if fixed.pooling is None else (fixed.pooling,)
        paths = [
            [Candidate.from_shrinkage(target, shrinkage, pooling) for shrinkage in shrinkages]
            for pooling in poolings
        ]
        if fixed.shrinkage is None and fixed.pooling is None:
            # These paths each have one shared covariance, and so one decomposition of each class.
            # If some class has only that covariance, it should not be diagonal (ρ = 1).
            start = 1 if self._data.uses_shared_covariance.any() else 0
            paths[:-1] = [
                [Candidate.from_shared_weight(target, rho, weight) for weight in _WEIGHTS]
                for rho in _SHARED_SHRINKAGES[start:]
            ]
        return paths

    def _search_path(self, path: _Path, best: Choice | None = None) -> Choice:
        """Return the best choice on `path`. The `best` of earlier paths allows early stopping."""
        advance_progress()
        if self._rank is not None:
            path = [candidate._replace(rank=self._rank) for candidate in path]
        get_scores = self._make_score_getter(path)

        @cache
        def compute_density_cost(index: int) -> float:
            return self._compute_density_cost(get_scores(index))

        def compute_loss(tail_family: str, index: int, loss_threshold: float) -> float:
            return self._validation_set.compute_loss(
                tail_family, get_scores(index), self._data.n_features, loss_threshold
            )

        tail_families = list(self._validation_set.tail_families)
        if best:
            tail_families.sort(key=lambda tail_family: tail_family != best.tail_family)
        best_loss = best.loss if best else np.inf
        starts = list(dict.fromkeys(round(f * (len(path) - 1)) for f in _START_FRACTIONS))
        choice = None
        for tail_family in tail_families:
            compute_family_loss = partial(compute_loss, tail_family)
            losses, costs = _explore_path(
                compute_family_loss, compute_density_cost, starts, len(path), best_loss
            )
            costs += defaults.LIGHT_TAIL_NATS * (tail_family != "heavy")
            path_cost = costs.min() - np.log(np.exp(costs.min() - costs).sum())
            index = _find_central_point(costs)
            max_loss = add_negligible_loss(losses[index])
            index = _reduce_shrinkage(compute_family_loss, compute_density_cost, index, max_loss)
            challenger = Choice(
                path_cost, losses.min(), path[index], tail_family, get_scores(index)
            )
            choice = _choose_lower_cost(choice, challenger)
            best_loss = min(best_loss, losses.min())
            starts = [index]
        assert choice is not None
        return choice._replace(scores=choice.scores.copy())  # frees the other candidates' scores

    def _make_score_getter(self, path: _Path) -> Callable[[int], HeldOutScores]:
        """Return a function from an index on `path` to that candidate's (K, n) scores.

        Candidates with the same shared covariance are scored at once, and others on demand.
        """
        if len({candidate.shared_shrinkage for candidate in path}) == 1:
            return cache(score_splits(self._splits, path).select)
        return cache(lambda index: score_splits(self._splits, [path[index]]).select(0))

    def _compute_density_cost(self, scores: HeldOutScores) -> float:
        """Compute the penalty for a poor density: DENSITY_NATS times the rows' mean deviance a
        feature in their true classes, at each class's best scale."""
        p = self._data.n_features
        mean_distances = self._validation_set.compute_class_means(scores.distances)
        mean_log_dets = self._validation_set.compute_class_means(scores.log_dets)
        scales = np.maximum(mean_distances / p, np.finfo(float).tiny)
        return defaults.DENSITY_NATS * float((np.log(scales) + mean_log_dets / p).mean())


def _choose_lower_cost(current: Choice | None, challenger: Choice) -> Choice:
    """Return the choice of lower cost. A tie goes to `current`."""
    if current is None or challenger.cost < current.cost - TIE_NATS:
        return challenger
    return current


def _explore_path(
    compute_loss: Callable[[int, float], float],
    compute_density_cost: Callable[[int], float],
    indices: list[int],
    path_length: int,
    best_loss: float,
) -> tuple[Floats, Floats]:
    """Evaluate the candidates at `indices`, and then the neighbours of all plausible ones.

    Returns the losses, and those plus the density costs. Both are infinite where not evaluated.
    """
    losses, costs = np.full((2, path_length), np.inf)
    margin = defaults.PLAUSIBLE_NATS
    visited = set(indices)
    while indices:
        for index in indices:
            losses[index] = compute_loss(index, best_loss + margin)
            costs[index] = losses[index] + compute_density_cost(index)
            best_loss = min(best_loss, losses[index])
        if should_stop(losses.min(), best_loss):
            break
        is_plausible = losses <= max(losses.min(), best_loss + margin)
        is_plausible[costs.argmin()] = True
        plausible = np.flatnonzero(is_plausible).tolist()
        neighbors = {index + step for index in plausible for step in (-1, 1)}
        indices = sorted(neighbors - {-1, path_length, *visited})
        visited.update(indices)
    return losses, costs


def _find_central_point(costs: Floats) -> int:
    """Find the index nearest the posterior mean, among those with nearly the lowest of `costs`.

    That varies less between samples than the minimum does.
    """
    weights = np.exp(costs.min() - costs)
    indices = np.arange(len(costs))
    distances = np.abs(indices - (weights @ indices / weights.sum() + TIE_NATS))
    is_near_minimum = costs <= costs.min() + defaults.PLAUSIBLE_NATS / 2
    return int(np.where(is_near_minimum, distances, np.inf).argmin())


def _reduce_shrinkage(
    compute_loss: Callable[[int, float], float],
    compute_density_cost: Callable[[int], float],
    index: int,
    max_loss: float,
) -> int:
    """Decrease `index` while the density improves and the loss stays within `max_loss`.

    Shrinkage that does not affect classification can still hide anomalies along directions of low
    variance.
    """
    min_gain = defaults.DENSITY_GAIN * defaults.DENSITY_NATS
    while (
        index > 0
        and compute_density_cost(index - 1) < compute_density_cost(index) - min_gain
        and compute_loss(index - 1, max_loss) <= max_loss
    ):
        index -= 1
    return index
