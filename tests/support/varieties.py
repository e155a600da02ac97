"""Every variant of every rule, for the tests of the array API and ONNX back ends."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.testing import assert_allclose

from gqda import Explanation
from gqda._rules.structured import MAX_FLOAT64_CANCELLATION, find_center_classes
from support import rules

P = 40
PRIORS = [3, 1, 0, 2, 1]
GAUSSIANS = [
    (kind, variant)
    for kind in rules.COVARIANCES
    for variant in ("plain", "rank 0", "distant means", "heavy tails", "excluded columns")
    if variant != "rank 0" or kind.startswith("shared")
]
SCREENINGS = [
    (method, scatters)
    for method in ("subgroup", "componentwise")
    for scatters in ("full", "factored")
]
MIXTURES = [("mixture", variant) for variant in ("plain", "heavy tails", "excluded columns")]


def make_rule(rng, kind, variant):
    """Return a rule of 5 classes, for an entry of GAUSSIANS, SCREENINGS or MIXTURES."""
    if kind == "mixture":
        return rules.make_mixture(rng, P, [2, 1, 4, 3, 1], variant)[0]
    if (kind, variant) in SCREENINGS:
        return rules.make_screening(rng, kind, P, 5, 6, 9, factored=variant == "factored")
    separation = 1e5 if variant == "distant means" else 1
    rank = 0 if variant == "rank 0" else 3
    rule = rules.make_gaussian(rng, kind, P, 5, rank, separation=separation)[0]
    rule = rules.replace_adjustment(
        rule, weights=rng.uniform(0.5, 1, 5), biases=rng.normal(size=5), temperature=0.8
    )
    if variant == "heavy tails":
        return rules.replace_adjustment(rule, degrees_of_freedom=9.0)
    if variant == "excluded columns":
        return rules.add_excluded_columns(rng, rule, range(1, 2 * P, 2), 2 * P)
    return rule


def make_rows(rng, rule):
    """Return 30 rows near the class means of `rule`."""
    n_classes, n_features = rule.means.shape
    return rule.means[np.arange(30) % n_classes] + rng.normal(size=(30, n_features))


def get_scoring_methods(model, **options):
    """Return each scoring method that `model` supports with `options`, as a function of rows."""
    names = ["predict", "predict_proba", "predict_log_proba", "scores", "explain"]
    if not model.screen_size:
        names += ["squared_mahalanobis", "typicality", "log_density"]
    methods = {name: partial(getattr(model, name), **options) for name in names}
    costs = np.random.default_rng(0).uniform(size=2 * model.priors.shape)
    methods["costs"] = partial(model.predict, costs=costs, **options)
    if not (options or model.screen_size):
        methods["contributions"] = model.contributions
    return methods


def assert_same_results(actual, expected, to_numpy, tolerance=1e-9):
    """Assert that the `actual` result in another array library matches NumPy's `expected` one."""
    if isinstance(expected, Explanation):
        for name in ("log_prior", "volume", "distance", "correction", "rivals", "features"):
            expected_term = getattr(expected, name)
            if expected_term is not None:
                # The correction is a difference, and has the rounding error of the distance.
                scale = 1 + abs(expected.distance) if name == "correction" else 1
                actual_term = to_numpy(getattr(actual, name))
                assert_allclose(
                    actual_term / scale, expected_term / scale, tolerance, tolerance, err_msg=name
                )
        return
    actual = to_numpy(actual)
    assert actual.shape == np.shape(expected)
    assert actual.dtype.kind == expected.dtype.kind
    assert_allclose(actual, expected, tolerance, tolerance)


def shift_means(rule, shifts):
    """Return `rule` with `shifts` added to its means, and its center classes chosen again."""
    means = rule.means + shifts
    covariances = rule.covariances
    if covariances.rank is not None:
        center_classes = find_center_classes(
            covariances.shared, covariances.scales, means, MAX_FLOAT64_CANCELLATION
        )
        covariances = replace(covariances, center_classes=center_classes)
    return replace(rule, means=means, covariances=covariances)
