"""The steps of a mixture's fit: auto's search, then the choice of warp and component count."""

import numpy as np

from gqda._fit.auto import finalize_selection, search_training_sets
from gqda._fit.closed_form import make_parameters
from gqda._fit.mixture.rule import build_mixture_rule
from gqda._fit.mixture.selection import MixtureSearch, choose_mixture
from gqda._fit.mixture.warps import apply_warp, choose_warp
from gqda._fit.preprocessing.pipeline import prepare_training_sets
from gqda._fit.selection.search import FixedParams, run_search
from gqda._fit.selection.stages import Dependence, choose_features
from gqda._fit.summary import Summary
from gqda._model.parameters import Parameters
from gqda._rules.mixture import Mixture
from gqda._types import Array


def fit_mixture(
    summary: Summary,
    components: int | None = None,
    warp: bool | None = None,
    rank: int | None = None,
    outliers: str = "auto",
    first_pass: Mixture | None = None,
) -> Parameters:
    """Fit a mixture to `summary`. The options are those of `gqda.fit`.

    `first_pass` is a mixture that was fitted to a smaller sample of the same rows. It decides
    whether to warp, and its component count is the smallest one above 1 to try.
    """
    min_components = 2
    if first_pass:
        min_components = int(np.diff(first_pass.component_offsets).max())
        if warp is None:
            warp = first_pass.warp is not None
    fixed_params = FixedParams(rank=rank)
    training_sets = prepare_training_sets(summary, outliers, for_mixture=True, warns=not first_pass)
    data, excluded, dependence = search_training_sets(training_sets, fixed_params)
    class_means = data.moments.means
    groups = _choose_validation_groups(dependence)

    column_warp = None
    if warp is not False:
        # A warp would break the linear relations that determine the excluded columns.
        columns = np.delete(excluded.active_columns, excluded.find_regressors())
        column_warp = choose_warp(data, columns, is_forced=bool(warp))

    searches = []
    if not (warp and column_warp):
        selection = choose_features(dependence.selection, fixed_params)
        searches.append(MixtureSearch(selection, groups, None, fixed_params))
    if column_warp:
        warped_data = apply_warp(data, column_warp)
        auto_groups = dependence.selection.validation.data.groups
        selection = run_search(
            warped_data.select_columns(excluded.active_columns), auto_groups, fixed_params
        )
        selection = choose_features(selection, fixed_params)
        active_warp = column_warp.select_columns(excluded.active_columns)
        searches.append(MixtureSearch(selection, groups, active_warp, fixed_params))

    best = choose_mixture(searches, components, min_components)
    if best.warp:
        data = warped_data
    else:
        column_warp = None
    selection, is_dense = finalize_selection(best.selection, dependence, fixed_params)
    fitted = build_mixture_rule(data, excluded, selection, is_dense, class_means, column_warp)
    return make_parameters(summary.moments, "mixture", *fitted)


def _choose_validation_groups(dependence: Dependence) -> Array | None:
    """Return the (n,) groups to hold out when comparing mixtures, or None for single rows.

    They are auto's groups or, if it used none, any tight clusters: small components can memorise
    near-duplicate rows, even where the rows are too many for one Gaussian to do so.
    """
    selection, detector, calibration_groups = dependence
    groups = selection.validation.data.groups
    if detector and groups is None and calibration_groups is None and detector.are_clusters_tight:
        return detector.find_clusters()
    return groups
