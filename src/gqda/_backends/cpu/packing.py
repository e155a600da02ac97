"""Packing a Gaussian rule for the kernels."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gqda._backends.cpu.layout import pad_excluded_columns, select_fastest_representation
from gqda._backends.cpu.predictor import ScorerFactory
from gqda._backends.cpu.score_differences import (
    allows_quadratic_differences,
    has_linear_differences,
    pack_score_differences,
)
from gqda._rules.covariances import Dense
from gqda._rules.gaussian import Gaussian
from gqda._runtime.dispatch import get_scoring_kernels
from gqda._types import Floats

if TYPE_CHECKING:
    from gqda._simd.scoring import Scorer

_PRUNING_MIN_CLASSES = 4
_PRUNING_MIN_FEATURES = 64


def pack_gaussian(rule: Gaussian, itemsize: int) -> ScorerFactory:
    """Do the packing of `rule` that no prior affects, for floats of `itemsize` bytes."""
    kernels = get_scoring_kernels(itemsize, rule.n_active)
    prepared = prepare_rule(rule, kernels)
    distance_kernel = prepared.covariances.pack_distance_kernel(prepared.means, kernels)
    scorer_type = select_scorer_type(prepared, kernels)
    create_difference_scorer = pack_score_differences(prepared, kernels)
    slopes = -rule.scales / 2

    def create_scorer(intercepts: Floats) -> Scorer:
        scorer: Scorer = scorer_type(distance_kernel, intercepts, slopes, rule.tail_scales)
        if create_difference_scorer:
            scorer = kernels.ScoreDifferenceScorer(scorer, create_difference_scorer(intercepts))
        return scorer

    return make_scorer_factory(rule, create_scorer, kernels)


def prepare_rule(rule: Gaussian, kernels: Any) -> Gaussian:
    """Return `rule` on the columns that the kernel reads, in its fastest accurate form."""
    prepared = rule.drop_excluded_columns()
    is_float32 = kernels.DTYPE.itemsize == 4
    if is_float32:
        prepared = replace(
            prepared, covariances=prepared.covariances.adapt_to_float32(prepared.means)
        )
    if has_linear_differences(prepared):
        return prepared
    n_products = len(rule.means) - allows_quadratic_differences(prepared, kernels)
    covariances = select_fastest_representation(prepared.covariances, prepared.means, n_products)
    prepared = replace(prepared, covariances=covariances)
    # Do not pad where a finite value could overflow float32, or where BLAS could skip the zeros.
    if rule.excluded_columns is None or is_float32 or kernels.CALLS_BLAS:
        return prepared
    active_columns = rule.excluded_columns.active_columns
    return pad_excluded_columns(prepared, active_columns, rule.means.shape[1], n_products)


def allows_pruning(prepared: Gaussian) -> bool:
    """Return whether to stop a class's distance early once it can no longer give the label."""
    n_classes, n_features = prepared.means.shape
    is_large = n_classes >= _PRUNING_MIN_CLASSES and n_features >= _PRUNING_MIN_FEATURES
    return is_large and isinstance(prepared.covariances, Dense)


def select_scorer_type(prepared: Gaussian, kernels: Any) -> Any:
    """Return the class in `kernels` that turns the distances of `prepared` into outputs."""
    return kernels.PruningScorer if allows_pruning(prepared) else kernels.GaussianScorer


def make_scorer_factory(
    rule: Gaussian, create_scorer: ScorerFactory, kernels: Any
) -> ScorerFactory:
    """Return the function from log priors to a scorer of all the columns of `rule`.

    `create_scorer` takes the (K,) scores at distance 0, and may read only the active columns.
    """
    n_features = rule.means.shape[1]
    intercepts = rule.compute_intercepts(np)

    def create_for_priors(log_priors: Floats) -> Scorer:
        scorer = create_scorer(log_priors + intercepts)
        if rule.excluded_columns and scorer.n_features < n_features:
            scorer = kernels.ColumnSubsetScorer(
                scorer, rule.excluded_columns.active_columns, n_features
            )
        return scorer

    return create_for_priors
