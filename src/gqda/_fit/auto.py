"""method="auto": shrunk covariances, chosen and calibrated on held-out rows.

Read the modules in this order:

    preprocessing/  pipeline: the rows to learn from; columns: those to exclude
    selection/      candidates, basis, held_out: the covariances, and their held-out scores
                    cross_validation, calibration: which rows are scored, and the loss
                    search, features, stages: the choice among the candidates
                    covariances, null_distribution, rule: the chosen candidate as a model
                    defaults: every statistical threshold
"""

from gqda._fit.closed_form import make_parameters
from gqda._fit.preprocessing.columns import find_excluded_columns
from gqda._fit.preprocessing.pipeline import prepare_training_sets
from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.progress import set_progress
from gqda._fit.selection.rule import build_calibrated_rule
from gqda._fit.selection.search import FixedParams, Selection
from gqda._fit.selection.stages import Dependence, choose_features, choose_groups, choose_rank
from gqda._fit.summary import Summary
from gqda._model.parameters import Parameters
from gqda._rules.excluded_columns import ExcludedColumns


def fit_auto(
    summary: Summary,
    shrinkage: float | None = None,
    pooling: float | None = None,
    rank: int | None = None,
    outliers: str = "auto",
) -> Parameters:
    """Fit method="auto" to `summary`. The options are those of `gqda.fit`."""
    fixed_params = FixedParams(shrinkage, pooling, rank)
    training_sets = prepare_training_sets(summary, outliers)
    data, excluded, dependence = search_training_sets(training_sets, fixed_params)
    set_progress(0.6)
    selection = choose_features(dependence.selection, fixed_params)
    set_progress(0.7)
    selection, is_dense = finalize_selection(selection, dependence, fixed_params)
    rule, reference, tuning = build_calibrated_rule(data, excluded, selection, is_dense)
    return make_parameters(summary.moments, "auto", rule, reference, tuning)


def search_training_sets(
    training_sets: list[TrainingSet], fixed_params: FixedParams
) -> tuple[TrainingSet, ExcludedColumns, Dependence]:
    """Search the candidates on each of `training_sets`.

    Returns the training set of lowest held-out loss, its excluded columns and its search result.
    """
    set_progress(0.1)
    results = []
    for data in training_sets:
        excluded = find_excluded_columns(data)
        dependence = choose_groups(data.select_columns(excluded.active_columns), fixed_params)
        results.append((data, excluded, dependence))
    return min(results, key=lambda result: result[2].selection.mean_loss)


def finalize_selection(
    selection: Selection, dependence: Dependence, fixed_params: FixedParams
) -> tuple[Selection, bool]:
    """Choose the rank of `selection`, and rescore it with the calibration groups of `dependence`.

    Also returns whether the covariances must be dense, because the user gave a rank of p or more.
    """
    selection = choose_rank(selection, fixed_params).with_groups(dependence.calibration_groups)
    set_progress(0.85)
    is_dense = fixed_params.rank is not None and selection.choice.candidate.rank is None
    return selection, is_dense
