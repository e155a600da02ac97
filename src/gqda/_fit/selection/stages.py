"""The decisions around the search: which rows are independent, which features to keep, and the
lowest sufficient rank."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gqda._fit.preprocessing.clusters import ClusterDetector, cut_dendrograms, list_doubling_sizes
from gqda._fit.preprocessing.groups import QUICK_ROWS, compute_continuous_scale
from gqda._fit.preprocessing.series import SeriesDetector
from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.selection import defaults, features
from gqda._fit.selection.candidates import CLASS_VARIANCE_TARGET
from gqda._fit.selection.covariances import count_multiplications, find_exact_rank
from gqda._fit.selection.cross_validation import QUICK_FOLDS, Validation
from gqda._fit.selection.held_out import Split
from gqda._fit.selection.search import (
    CandidateSearch,
    Choice,
    FixedParams,
    Selection,
    add_negligible_loss,
    run_search,
    select_candidate,
    should_stop,
)
from gqda._types import Array

_RANKS = (0, 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_MIN_TRUNCATION_COST = 100_000  # multiplications a row, about 2 µs; a cheaper model stays exact
_MAX_COST_RATIO = 0.8  # of a lower rank to the exact model, for that rank to be tried
_RANK_VALIDATION_ROWS = 1200  # each fold costs a decomposition of every class
_SCREENING_ROWS = 300  # estimate a ratio of losses to within a factor of two, at less cost


class Dependence(NamedTuple):
    """The result of `choose_groups`."""

    selection: Selection
    detector: ClusterDetector | None  # None if the user gave groups
    calibration_groups: Array | None = None  # (n,): held out in calibration but not in the search


def choose_groups(data: TrainingSet, fixed_params: FixedParams) -> Dependence:
    """Run the search with the user's groups held out, or else with inferred groups or rows."""
    if data.groups is not None:
        return Dependence(run_search(data, data.groups, fixed_params), None)
    scale = compute_continuous_scale(data)
    detector = ClusterDetector(data, scale)
    series = SeriesDetector(data, scale)
    n_runs = series.count_independent_runs()
    if not n_runs:
        return _choose_clusters(data, detector, fixed_params)
    # Longer runs leave too few rows to choose a model by, but give an unbiased error rate.
    selection = run_search(data, series.split_into_runs(defaults.BLOCKS_PER_CLASS), fixed_params)
    longer_runs = series.split_into_runs(n_runs) if n_runs < defaults.BLOCKS_PER_CLASS else None
    return Dependence(selection, detector, longer_runs)


def _choose_clusters(
    data: TrainingSet, detector: ClusterDetector, fixed_params: FixedParams
) -> Dependence:
    """Run the search with single rows held out, or with clusters if the rows prove dependent.

    Clusters may be subjects, which do not recur in new rows, or the modes of a class, which do. If
    the clusters do not predict one another's class, a model can gain only in the second case, so it
    is chosen for modes. If they are also many and tight, it is calibrated for subjects.
    """
    are_near_copies = detector.cluster_size <= defaults.MAX_COPIES
    groups = detector.find_clusters() if are_near_copies and not data.has_ample_rows else None
    selection = run_search(data, groups, fixed_params)
    if not are_near_copies:
        clusters = detector.find_clusters()
        grouped = run_search(data, clusters, fixed_params)
        is_memorized = _compute_loss_ratio(grouped, selection) > defaults.INDEPENDENT_LOSS_RATIO
        if _is_informative(grouped) and (is_memorized or detector.are_clusters_tight):
            selection = grouped
        elif detector.are_clusters_tight:
            return Dependence(selection, detector, clusters)
    coarser_groups = _find_coarser_groups(selection, detector)
    if coarser_groups is not None:
        grouped = run_search(data, coarser_groups, fixed_params)
        if _is_informative(grouped):
            selection = grouped
    return Dependence(selection, detector)


def _compute_loss_ratio(grouped: Selection, ungrouped: Selection) -> float:
    """Compute the ratio of mean losses, `grouped` over `ungrouped`; for one class, of variances."""
    data = grouped.validation.data
    if data.n_classes == 1:
        return float(np.exp(2 * (grouped.mean_loss - ungrouped.mean_loss) / data.n_features))
    return grouped.mean_loss / max(ungrouped.mean_loss, 1e-300)


def _is_informative(selection: Selection) -> bool:
    """Return whether the groups of `selection` predict one another's class well enough to choose
    a model by."""
    data = selection.validation.data
    if data.n_classes == 1:
        return True
    assert data.groups is not None
    has_few_groups = len(np.unique(data.groups)) < (defaults.BLOCKS_PER_CLASS - 1) * data.n_classes
    max_relative_loss = 0.5 if has_few_groups else defaults.UNINFORMATIVE_LOSS
    return bool(selection.mean_loss < max_relative_loss * np.log(data.n_classes))


def _find_coarser_groups(selection: Selection, detector: ClusterDetector) -> Array | None:
    """Test whether the loss of `selection` is much higher with large clusters held out.

    If so, return the finest (n,) clusters that give most of that loss. Otherwise return None.
    """
    data = selection.validation.data
    threshold = defaults.DEPENDENT_LOSS_RATIO * (
        selection.mean_loss + defaults.DEPENDENT_LOSS_FLOOR
    )
    if not (detector.can_cluster and selection.validation.validation_set.can_calibrate):
        return None
    if threshold > defaults.UNINFORMATIVE_LOSS * np.log(data.n_classes):
        return None  # clusters with such a loss would be treated as modes

    # A class of a few rows suffers as much from losing any of them, so it is not clustered.
    is_large = np.bincount(data.codes) >= 2 * defaults.BLOCKS_PER_CLASS
    max_sizes = np.where(is_large, np.inf, 1)
    coarsest = cut_dendrograms(detector.build_dendrograms(QUICK_ROWS), max_sizes)
    can_screen = len(data.rows) > 2 * _SCREENING_ROWS
    if can_screen and _compute_grouped_loss(selection, coarsest, _SCREENING_ROWS) < threshold / 2:
        return None
    coarsest_loss = _compute_grouped_loss(selection, coarsest, defaults.SEARCH_ROWS)
    if coarsest_loss < threshold:
        return None
    dendrograms = detector.build_dendrograms()
    for size in list_doubling_sizes(dendrograms):
        if size > detector.cluster_size:
            groups = cut_dendrograms(dendrograms, np.where(is_large, size, 1.0))
            loss = _compute_grouped_loss(selection, groups, defaults.SEARCH_ROWS)
            if loss * defaults.INDEPENDENT_LOSS_RATIO > coarsest_loss:
                return groups
    return coarsest


def _compute_grouped_loss(selection: Selection, groups: Array, min_rows: int) -> float:
    """Compute the mean loss of `selection` on at least `min_rows` rows, with `groups` held out."""
    data = replace(selection.validation.data, groups=groups)
    validation = Validation(
        data, selection.validation.max_rows, min_rows=min_rows, ignores_design_effect=True
    ).with_folds(QUICK_FOLDS)
    scores = validation.compute_scores([selection.choice.candidate]).select(0)
    tail_family = selection.choice.tail_family
    loss = validation.validation_set.compute_loss(tail_family, scores, data.n_features, np.inf)
    return loss / validation.validation_set.size


def choose_features(selection: Selection, fixed_params: FixedParams) -> Selection:
    """Return `selection`, or a new one on fewer features.

    Those are the columns observed in several classes, or else the top-ranked ones, or else all but
    the uninformative binary ones.
    """
    data = selection.validation.data
    if not selection.validation.validation_set.can_calibrate:
        return selection
    incomparable_columns = features.find_incomparable_columns(data)
    if reduced := _search_without_columns(selection, incomparable_columns, fixed_params):
        return reduced
    if data.has_ample_rows:
        return selection
    if reduced := _search_top_features(selection, fixed_params):
        return reduced
    reduced = _search_without_columns(selection, features.find_weak_flags(data), fixed_params)
    max_loss = selection.choice.loss + defaults.PLAUSIBLE_NATS
    return reduced if reduced and reduced.choice.loss < max_loss else selection


def _search_top_features(selection: Selection, fixed_params: FixedParams) -> Selection | None:
    """Search on the best number of top-ranked features, which are ranked anew in each fold.

    Returns None unless that lowers the loss of `selection`.
    """
    counts = features.list_feature_counts(selection.validation.data)
    if not counts:
        return None
    validation = selection.validation.with_folds()
    splits = list(validation.iter_splits())
    rankings = [features.rank_features(split.data) for split in splits]

    def search_count(count: int, quick: bool) -> Choice:
        subsets = [
            Split(split.data.select_columns(np.sort(ranking[:count])), split.rows, leave_out=False)
            for split, ranking in zip(splits, rankings, strict=True)
        ]
        return CandidateSearch(subsets, validation.validation_set, fixed_params).run(quick)

    losses = {}
    for count in counts:
        losses[count] = search_count(count, quick=True).loss
        if should_stop(losses[count], min(losses.values())):
            break
    best_count = min(losses, key=losses.__getitem__)
    baseline_loss = selection.mean_loss * validation.validation_set.size
    if should_stop(losses[best_count], baseline_loss):
        return None
    choice = search_count(best_count, quick=False)
    if choice.loss > baseline_loss - defaults.PLAUSIBLE_NATS / 2:  # a margin for choosing the count
        return None

    def choose_columns(data: TrainingSet) -> Array:
        return np.sort(features.rank_features(data)[:best_count])

    return Selection(replace(validation, choose_columns=choose_columns), choice)


def _search_without_columns(
    selection: Selection, dropped_columns: Array, fixed_params: FixedParams
) -> Selection | None:
    """Repeat the search without `dropped_columns`. Returns None if those are none or all."""
    columns = np.delete(np.arange(selection.validation.data.n_features), dropped_columns)
    if not (len(dropped_columns) and len(columns)):
        return None
    validation = replace(selection.validation, choose_columns=lambda _: columns)
    return select_candidate(validation, fixed_params)


def choose_rank(selection: Selection, fixed_params: FixedParams) -> Selection:
    """Return the cheapest approximation of `selection` that adds a negligible held-out loss."""
    validation, choice = selection
    data = validation.final_data
    candidate = choice.candidate
    if candidate.target == CLASS_VARIANCE_TARGET or fixed_params.rank is not None:
        return selection
    exact_rank = find_exact_rank(data, candidate)
    exact_cost = count_multiplications(data, candidate, exact_rank)
    if exact_cost < _MIN_TRUNCATION_COST or not validation.validation_set.can_calibrate:
        return selection
    max_cost = _MAX_COST_RATIO * exact_cost
    ranks = [rank for rank in _RANKS if count_multiplications(data, candidate, rank) < max_cost]
    options = [choice]
    exact = choice
    if ranks:
        validation = replace(validation.with_folds(QUICK_FOLDS), min_rows=_RANK_VALIDATION_ROWS)
        candidates = [*(candidate._replace(rank=rank) for rank in ranks), candidate]
        scores = validation.compute_scores(candidates)
        *options, exact = (
            choice._replace(candidate=option, scores=scores.select(index))
            for index, option in enumerate(candidates)
        )
    if exact_rank == 0:
        # One shared covariance with Gaussian tails is linear in the row, and cheaper still.
        options.insert(0, options[0]._replace(tail_family="gaussian"))

    def compute_loss(option: Choice) -> float:
        return validation.validation_set.compute_loss(
            option.tail_family, option.scores, data.n_features, np.inf
        )

    max_loss = add_negligible_loss(compute_loss(exact))
    for option in options:
        if compute_loss(option) <= max_loss:
            return Selection(validation, option)
    return selection
