"""The kernels that compute a Gaussian rule's distance-based outputs in the same pass."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gqda._backends import output_specs as specs
from gqda._backends.cpu.survival_tables import SurvivalPacker
from gqda._backends.output_specs import OutputSpec
from gqda._rules.gaussian import Gaussian
from gqda._rules.null_distributions import NullDistribution
from gqda._rules.outputs import compute_complete_density_terms
from gqda._runtime.dispatch import get_defining_module

if TYPE_CHECKING:
    from gqda._simd.scoring import Scorer

type _Packer = Callable[[Gaussian, NullDistribution, Scorer], Scorer | None]


def pack_fused_scorer(
    output: OutputSpec, rule: Gaussian, null_distribution: NullDistribution | None, scorer: Scorer
) -> Scorer | None:
    """Wrap the `scorer` of `rule` to give `output` as its distances; None if it has no kernel."""
    if output not in _PACKERS:
        return None
    assert null_distribution is not None
    return _PACKERS[output](rule, null_distribution, scorer)


def _pack_squared_mahalanobis(rule: Gaussian, _: NullDistribution, scorer: Scorer) -> Scorer:
    return _wrap_scorer(rule, scorer, transform=None) if rule.excluded_columns else scorer


def _pack_typicality(
    rule: Gaussian, null_distribution: NullDistribution, scorer: Scorer
) -> Scorer | None:
    transform = null_distribution.pack_survival(
        len(rule.means), SurvivalPacker(get_defining_module(scorer))
    )
    if transform is None:
        return None
    return _wrap_scorer(rule, scorer, transform, caps_violations=True)


def _pack_log_density(rule: Gaussian, _: NullDistribution, scorer: Scorer) -> Scorer:
    intercepts, slope, tail_scale = compute_complete_density_terms(rule)
    ones = np.ones(len(intercepts))
    kernels = get_defining_module(scorer)
    transform = kernels.ScoreTransform(intercepts, slope * ones, tail_scale and tail_scale * ones)
    return _wrap_scorer(rule, scorer, transform, includes_constants=True)


_PACKERS: dict[OutputSpec, _Packer] = {
    specs.SQUARED_MAHALANOBIS: _pack_squared_mahalanobis,
    specs.TYPICALITY: _pack_typicality,
    specs.LOG_DENSITY: _pack_log_density,
}


def _wrap_scorer(
    rule: Gaussian,
    scorer: Scorer,
    transform: Any,
    caps_violations: bool = False,
    includes_constants: bool = False,
) -> Scorer:
    """Return the scorer that applies `transform` to the squared distances on all columns.

    With `caps_violations`, a row that differs in a constant column gets at most the violation rate.
    With `includes_constants`, those columns enter the distance, with a variance of 1.
    """
    kernels = get_defining_module(scorer)
    excluded = rule.excluded_columns
    residuals = None
    if excluded:
        constant_columns = excluded.constant_columns
        center = rule.means[0].copy()
        center[constant_columns] = excluded.constant_values
        regressors = excluded.find_regressors()
        included = constant_columns if includes_constants else constant_columns[:0]
        checked = slice(None if caps_violations else 0)
        mean_residuals = excluded.compute_residuals(np, rule.means - rule.means[0]).T
        residuals = kernels.ExcludedColumnResiduals(
            center,
            excluded.active_columns[regressors],
            excluded.coefficients[regressors],
            np.append(excluded.dependent_columns, included),
            np.append(excluded.noise_variances**-0.5, np.ones(len(included))),
            np.concatenate([mean_residuals, np.zeros((len(included), len(rule.means)))]),
            constant_columns[checked],
            excluded.compute_tolerances(np)[checked],
        )
    violation_rate = excluded.violation_rate if excluded else 1
    wrapped: Scorer = kernels.DistanceOutputScorer(scorer, residuals, transform, violation_rate)
    return wrapped
