"""The table of outputs.

A new output needs a function in `_rules/outputs.py`, an `OutputSpec` here, and a method of `Model`.
Every back end can then compute it: the CPU back end runs the kernel of the nearest source that has
one, and applies the remaining formulas to each chunk.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gqda._backends.predictor import ModelParameters
from gqda._input import Schema, as_table, check_costs
from gqda._rules import outputs
from gqda._rules.mixture import Mixture
from gqda._types import Array, Floats, Rows

_MAX_CONTRIBUTION_ENTRIES = 10**9  # 8 GB


def _get_per_class_shape(parameters: ModelParameters, argument: Any) -> tuple[int, ...]:
    return (len(parameters.classes),)


def _get_scalar_shape(parameters: ModelParameters, argument: Any) -> tuple[int, ...]:
    return ()


@dataclass(frozen=True, eq=False, kw_only=True)
class OutputSpec:
    """The definition, shape, dtype and requirements of one output.

    Attributes
    ----------
    name : str
        The name of the public method, for error messages.
    formula : callable
        ``formula(batch, source_values)``, or ``formula(batch)`` if there is no `source`.
    source : OutputSpec, optional
        The output from which this one is computed.
    get_row_shape : callable
        From the parameters and the user's argument to the shape for one row; (K,) by default.
    is_label : bool
        Whether `formula` returns class indices, which the back end replaces by labels. Any other
        output has the model's dtype.
    cpu_dtype : str, optional
        Overrides that dtype on the CPU back end.
    has_full_precision_argument : bool
        Whether the argument stays in float64 on a device, whatever the model's dtype.
    validate_argument : callable, optional
        From the parameters and the user's argument to `Batch.argument`.
    check_row_count : callable, optional
        Raises, given the parameters and a row count, if the result would be too large.
    reduce_components : callable, optional
        If `source` is ACTIVE_DISTANCES, `formula` gives a mixture's values for each component, and
        this reduces them to classes. Without it, mixtures do not have the output.
    unpack : callable, optional
        ``unpack(xp, values, log_priors)`` splits the final array into a tuple of arrays.
    """

    name: str
    formula: Callable[..., Any]
    source: OutputSpec | None = None
    get_row_shape: Callable[[ModelParameters, Any], tuple[int, ...]] = _get_per_class_shape
    is_label: bool = False
    cpu_dtype: str | None = None
    has_full_precision_argument: bool = False
    validate_argument: Callable[[ModelParameters, Any], Any] | None = None
    check_row_count: Callable[[ModelParameters, int], None] | None = None
    reduce_components: Callable[[Mixture, Floats, Floats, Array], Any] | None = None
    unpack: Callable[[Any, Any, Any], tuple[Any, ...]] | None = None

    @property
    def needs_distances(self) -> bool:
        """Whether the output needs a Gaussian rule's distances, rather than any rule's scores."""
        return self.source.needs_distances if self.source else self is not SCORES

    def prepare_argument(self, parameters: ModelParameters, argument: Any) -> Any:
        """Return the user's `argument` as `formula` takes it."""
        return self.validate_argument(parameters, argument) if self.validate_argument else argument


def _validate_baseline(parameters: ModelParameters, baseline: Rows) -> Floats:
    """Return `baseline` as a (1, p) float64 array, or the training mean if it is None."""
    means = parameters.rule.means
    if baseline is None:
        training_mean: Floats = parameters.default_priors[None] @ means
        return training_mean
    try:
        table = as_table(baseline, any_shape=True, schema=Schema(parameters.names, means.shape[1]))
        if table.n_rows != 1:
            raise ValueError(f"X must be one row, but it has {table.n_rows}.")
        table.check_finite(0, 1, remedy="Give a value for every feature.")
    except ValueError as error:
        raise ValueError(f"With the baseline as X: {error}") from None
    return table.read(0, 1).astype(np.float64)


def _check_contributions_size(parameters: ModelParameters, n_rows: int) -> None:
    """Raise ValueError if the (n_rows, K, p) contributions exceed the size limit."""
    n_classes, n_features = parameters.rule.means.shape
    n_entries = n_rows * n_classes * n_features
    if n_entries > _MAX_CONTRIBUTION_ENTRIES:
        raise ValueError(
            f"The contributions would be too large: {n_rows:,} rows, {n_classes:,} classes and "
            f"{n_features:,} features need {n_entries:,} numbers, and the size limit is "
            f"{_MAX_CONTRIBUTION_ENTRIES:,}. Pass fewer rows at a time."
        )


SCORES = OutputSpec(name="scores", formula=outputs.compute_scores)
PROBABILITIES = OutputSpec(
    name="predict_proba", formula=outputs.compute_probabilities, source=SCORES
)
LOG_PROBABILITIES = OutputSpec(
    name="predict_log_proba", formula=outputs.compute_log_probabilities, source=SCORES
)
LABELS = OutputSpec(
    name="predict",
    formula=outputs.find_max_score_classes,
    source=SCORES,
    get_row_shape=_get_scalar_shape,
    is_label=True,
)
MIN_COST_LABELS = OutputSpec(
    name="predict",
    formula=outputs.find_min_cost_classes,
    source=PROBABILITIES,
    get_row_shape=_get_scalar_shape,
    is_label=True,
    validate_argument=lambda parameters, costs: check_costs(costs, parameters.classes),
)

ACTIVE_DISTANCES = OutputSpec(name="squared_mahalanobis", formula=outputs.compute_active_distances)
SQUARED_MAHALANOBIS = OutputSpec(
    name="squared_mahalanobis",
    formula=outputs.compute_squared_mahalanobis,
    source=ACTIVE_DISTANCES,
    reduce_components=outputs.reduce_by_min,
)
TYPICALITY = OutputSpec(
    name="typicality",
    formula=outputs.compute_typicality,
    source=ACTIVE_DISTANCES,
    # A class's components share a null distribution, so this is the nearest component's p-value.
    reduce_components=outputs.reduce_by_max,
)
LOG_DENSITY = OutputSpec(
    name="log_density",
    formula=outputs.compute_log_density,
    source=ACTIVE_DISTANCES,
    reduce_components=outputs.reduce_log_densities,
)
# The arrays of an `Explanation`. A screening rule has its own, with two more arrays.
SCORE_TERMS = OutputSpec(
    name="explain",
    formula=outputs.compute_score_terms,
    source=ACTIVE_DISTANCES,
    get_row_shape=lambda parameters, _: (3, len(parameters.classes)),
    cpu_dtype="float64",
    reduce_components=outputs.reduce_score_terms,
    unpack=outputs.unpack_score_terms,
)
CONTRIBUTIONS = OutputSpec(
    name="contributions",
    formula=outputs.compute_contributions,
    get_row_shape=lambda parameters, _: parameters.rule.means.shape,
    has_full_precision_argument=True,
    validate_argument=_validate_baseline,
    check_row_count=_check_contributions_size,
)
