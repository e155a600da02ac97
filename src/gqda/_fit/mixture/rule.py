"""Building the calibrated `Mixture` rule of a selected model."""

import numpy as np

from gqda._fit.mixture.components import Components
from gqda._fit.mixture.validation import MixtureValidation
from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.selection import defaults
from gqda._fit.selection.rule import (
    build_calibrated_rule,
    build_scaled_classes,
    calibrate_selection,
    make_tuning,
)
from gqda._fit.selection.search import Selection
from gqda._model.parameters import Tuning
from gqda._rules.excluded_columns import ExcludedColumns
from gqda._rules.gaussian import Gaussian
from gqda._rules.mixture import Mixture, Warp
from gqda._rules.null_distributions import NullDistribution
from gqda._rules.rule import Rule
from gqda._types import Floats


def build_mixture_rule(
    data: TrainingSet,
    excluded: ExcludedColumns,
    selection: Selection,
    is_dense: bool,
    class_means: Floats,
    warp: Warp | None,
) -> tuple[Rule, NullDistribution, Tuning]:
    """Return the rule for `selection`, the null distribution of its distances, and its tuning.

    `data` has all p columns, after `warp`. The (K, p) `class_means` are in the user's units. With
    no warp and one component for each class, the rule is auto's `Gaussian`.
    """
    n_classes = len(class_means)
    if not isinstance(selection.validation, MixtureValidation):
        rule, reference, tuning = build_calibrated_rule(data, excluded, selection, is_dense)
        if not warp:
            return rule, reference, tuning
        mixture = Mixture.from_components(
            class_means, rule, np.arange(n_classes), np.ones(n_classes), 1.0, warp
        )
        return mixture, reference, tuning

    calibration, scales, excluded, reference = calibrate_selection(excluded, selection)
    components = selection.validation.final_components
    class_indices = components.class_indices
    n_components = len(class_indices)

    # The calibrated temperature is split in two: `power` applies to each component's score, and
    # `temperature` to the logarithm of their weighted sum.
    power = defaults.MIXTURE_POWER if n_classes > 1 else 1.0
    temperature = float(calibration.temperature / power)
    component_calibration = calibration._replace(
        temperature=power,
        offsets=calibration.offsets[class_indices] / temperature,
        scales=np.ones(n_components),
    )
    candidate = selection.choice.candidate
    covariances, adjustment = build_scaled_classes(
        components.data, candidate, component_calibration, scales[class_indices], is_dense
    )
    rule = Gaussian(
        _embed_component_means(components, data, excluded),
        covariances,
        adjustment,
        excluded if components.data.n_features < data.n_features else None,
    )
    return (
        Mixture.from_components(
            class_means, rule, class_indices, components.proportions, temperature, warp
        ),
        reference.select_classes(class_indices),
        make_tuning(candidate, calibration),
    )


def _embed_component_means(
    components: Components, data: TrainingSet, excluded: ExcludedColumns
) -> Floats:
    """Return the (M, p) means of `components` on all columns of `data`.

    In an `excluded` column a component has its class's mean, plus the offset that the column's
    linear relation to the other columns predicts.
    """
    active_means = components.data.moments.means
    means: Floats = data.moments.means[components.class_indices]
    derived_columns = excluded.dependent_columns[: excluded.coefficients.shape[1]]
    means[:, derived_columns] += (
        active_means - means[:, excluded.active_columns]
    ) @ excluded.coefficients
    means[:, excluded.active_columns] = active_means
    return means
