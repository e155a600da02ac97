"""The rules that use all features and need no tuning: plug-in and generalized."""

from collections.abc import Sequence

import numpy as np

from gqda._fit.moments import CovarianceDetail, Moments
from gqda._fit.summary import Summary
from gqda._input import format_columns
from gqda._model.parameters import Parameters, Tuning
from gqda._rules.adjustments import make_closed_form_adjustment
from gqda._rules.corrections import compute_correction, get_row_count_bound
from gqda._rules.covariances import Dense
from gqda._rules.factors import (
    ROUNDING_TOLERANCE,
    SingularCovarianceError,
    compute_whiteners,
    describe_dependence,
    make_singular_class_error,
)
from gqda._rules.gaussian import Gaussian
from gqda._rules.null_distributions import Hotelling, NullDistribution
from gqda._rules.rule import Rule
from gqda._types import Floats


def fit_closed_form(
    summary: Summary, method: str, correction: str | None = "asymptotic"
) -> Parameters:
    """Fit a Gaussian with the sample covariance to each class. Plug-in has no `correction`."""
    moments = summary.moments
    n_features = moments.n_features
    check_class_moments(moments, n_features, correction)
    covariances = compute_unbiased_covariances(summary)

    def make_error(class_index: int) -> SingularCovarianceError:
        covariance = covariances[class_index]
        return make_collinearity_error(moments, class_index, covariance, range(n_features))

    whiteners, log_dets = compute_whiteners(covariances, make_error)
    adjustment = make_closed_form_adjustment(moments.counts, correction)
    rule = Gaussian(moments.means, Dense(covariances, whiteners, log_dets), adjustment)
    return make_parameters(moments, method, rule, Hotelling(n_features, moments.counts))


def check_class_moments(moments: Moments, n_features: int, correction: str | None) -> None:
    """Raise SingularCovarianceError if a class has a constant column or too few rows.

    The rows must suffice for a covariance of `n_features` columns, with `correction`.
    """
    counts = moments.counts
    row_threshold = get_row_count_bound(n_features, correction)
    if counts.min() <= row_threshold:
        class_index = int(counts.argmin())
        cause = (
            f"it has too few rows ({counts[class_index]:g}), "
            f"and {n_features} features need more than {row_threshold}"
        )
        if counts[class_index] % 1:
            cause += " (with weights, its rows count as (Σw)²/Σw²)"
        raise make_singular_class_error(
            moments.classes, class_index, cause, "give that class more rows"
        )
    is_constant = np.sqrt(moments.variances) <= ROUNDING_TOLERANCE / 2 * np.abs(moments.means)
    if is_constant.any():
        class_index = int(is_constant.any(axis=1).argmax())
        columns = np.flatnonzero(is_constant[class_index])
        cause = f"it is constant in {format_columns(moments.names, columns)}"
        raise make_singular_class_error(
            moments.classes, class_index, cause, "drop the constant columns"
        )


def compute_correction_terms(
    counts: Floats, n_features: int, correction: str | None
) -> tuple[Floats, Floats]:
    """Return the (K,) scales and offsets of `correction`, for classes with `counts` rows."""
    terms = np.array(
        [compute_correction(count, n_features, correction) for count in counts.tolist()]
    )
    scales, offsets = terms.T.copy()
    return scales, offsets


def compute_unbiased_covariances(summary: Summary) -> Floats:
    """Return the (K, p, p) class covariances of `summary`, with the divisor n − 1."""
    counts = summary.moments.counts
    covariances = summary.get_moments(CovarianceDetail.CLASSES).covariances
    assert covariances is not None
    return covariances * (counts / (counts - 1))[:, None, None]


def make_collinearity_error(
    moments: Moments, class_index: int, covariance: Floats, columns: Sequence[int]
) -> SingularCovarianceError:
    """Return an error that names the collinear ones among `columns`.

    `covariance` is the singular covariance of those columns in the class `class_index`.
    """
    cause = f"within it, {describe_dependence(covariance, columns, moments.names)}"
    return make_singular_class_error(
        moments.classes, class_index, cause, "drop the redundant columns"
    )


def make_parameters(
    moments: Moments,
    method: str,
    rule: Rule,
    reference: NullDistribution | None = None,
    tuning: Tuning | None = None,
) -> Parameters:
    """Combine a fitted `rule` with the labels, column names and counts in `moments`.

    The priors start as the class proportions.
    """
    proportions = moments.proportions
    return Parameters(
        method,
        moments.classes,
        moments.names,
        proportions,
        proportions,
        moments.counts,
        rule,
        reference,
        tuning,
    )
