"""A mixture's kernels and formulas, compared with weighted sums of SciPy's densities."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp, softmax
from support import references, rules
from support.varieties import get_scoring_methods

import gqda
from gqda._model import serialization

COMPONENT_COUNTS = [3, 1, 5, 2]
N_FEATURES = 7
PRIORS = np.array([0.4, 0.1, 0.2, 0.3])


class MixtureOracle:
    """A random mixture model, and a reference implementation of its outputs in SciPy."""

    def __init__(self, rng, variant, p=N_FEATURES, component_counts=COMPONENT_COUNTS):
        self.rule, self.matrices = rules.make_mixture(rng, p, component_counts, variant)
        priors = PRIORS if component_counts is COMPONENT_COUNTS else None
        self.model = rules.make_model(self.rule, priors)
        self.component_classes = np.arange(len(component_counts)).repeat(component_counts)
        self.log_weights = np.log(self.rule.weights[self.rule.weights > 0])

    def reduce_by_class(self, reduce, values):
        """Apply `reduce` to each class's entries of `values`, which has one per component."""
        classes = np.unique(self.component_classes)
        return np.array([reduce(values[self.component_classes == k]) for k in classes])

    def compute_expected_outputs(self, row):
        """Return the (K,) outputs for the (p,) `row` by method name, marginalizing over its NaN."""
        is_observed = ~np.isnan(row)
        n_observed = is_observed.sum()
        inverse_scales = self.rule.warp.inverse_scales
        is_warped = inverse_scales > 0
        scaled_row = (row - self.rule.warp.centers) * inverse_scales
        warped_row = np.where(is_warped, np.arcsinh(scaled_row), row)[is_observed]
        derivatives = np.where(is_warped, inverse_scales / np.hypot(1, scaled_row), 1)
        log_jacobian = np.log(derivatives[is_observed]).sum()
        means = self.rule.components.means[:, is_observed]
        matrices = self.matrices[:, is_observed][:, :, is_observed]
        adjustment = self.rule.components.adjustment

        def compute_log_densities(shape_scale):
            """Return each component's log density. `shape_scale` scales a t's shape matrix."""
            distributions = [
                stats.multivariate_t(mean, matrix * shape_scale, adjustment.degrees_of_freedom)
                if adjustment.degrees_of_freedom
                else stats.multivariate_normal(mean, matrix)
                for mean, matrix in zip(means, matrices, strict=True)
            ]
            return np.array([distribution.logpdf(warped_row) for distribution in distributions])

        biases = adjustment.biases * n_observed / len(row)
        component_scores = adjustment.temperature * compute_log_densities(shape_scale=1) + biases
        class_scores = self.reduce_by_class(logsumexp, self.log_weights + component_scores)
        distances = references.compute_distances(warped_row[None], means, matrices)[0]
        min_distances = self.reduce_by_class(min, distances)
        # With ν = 5, a t distribution has covariance Σ if its shape matrix is Σ·(ν − 2)/ν.
        log_densities = self.log_weights + compute_log_densities(shape_scale=3 / 5)
        log_priors = np.log(self.model.priors)
        return {
            "predict_proba": softmax(log_priors + self.rule.temperature * class_scores),
            "squared_mahalanobis": min_distances,
            "typicality": stats.chi2.sf(min_distances, n_observed),
            "log_density": log_jacobian + self.reduce_by_class(logsumexp, log_densities),
        }

    def assert_outputs_match(self, Z, dtype=np.float64, **options):
        """Assert that the model's outputs for `Z`, in `dtype` with `options`, match SciPy's."""
        expected_by_row = [self.compute_expected_outputs(row) for row in Z.astype(float)]
        model = self.model.astype(dtype)
        tolerance = 1e-9 if dtype == np.float64 else 2e-4
        for name in expected_by_row[0]:
            actual = getattr(model, name)(Z, **options)
            expected = [outputs[name] for outputs in expected_by_row]
            assert actual.dtype == dtype
            assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=name)
        scores = model.scores(Z, **options)
        assert_array_equal(model.predict(Z, **options), scores.argmax(1))
        explanation = model.explain(Z, **options)
        assert_allclose(explanation.scores, scores, rtol=tolerance, atol=tolerance)
        min_distances = [outputs["squared_mahalanobis"] for outputs in expected_by_row]
        assert_allclose(-2 * explanation.distance, min_distances, rtol=tolerance)


@pytest.mark.parametrize("variant", ["plain", "heavy tails"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_mixture_matches_scipy_for_complete_and_incomplete_rows(kernel, rng, variant, dtype):
    oracle = MixtureOracle(rng, variant)
    Z = 2 * rng.normal(size=(13, N_FEATURES))
    oracle.assert_outputs_match(Z, dtype)
    oracle.assert_outputs_match(Z[:1], dtype)
    Z[::2][rng.random((7, N_FEATURES)) < 0.3] = np.nan
    oracle.assert_outputs_match(Z, dtype, nan_policy="omit")
    all_missing_row = np.full(N_FEATURES, np.nan)
    assert_allclose(oracle.model.predict_proba(all_missing_row, nan_policy="omit"), PRIORS)


@settings(max_examples=15)
@given(
    p=st.integers(1, 20),
    component_counts=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    n_rows=st.integers(1, 26),
    order=st.sampled_from(["C", "F"]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_mixture_matches_scipy_for_any_shape_and_layout(
    kernel, p, component_counts, n_rows, order, dtype
):
    rng = np.random.default_rng(p + n_rows)
    oracle = MixtureOracle(rng, "heavy tails", p, component_counts)
    Z = rng.normal(size=(n_rows, p)).astype(dtype, order)
    oracle.assert_outputs_match(Z[:: -1 if n_rows % 2 else 1])


def test_mixture_matches_scipy_for_extreme_values(kernel, rng):
    oracle = MixtureOracle(rng, "heavy tails")
    Z = np.zeros((4, N_FEATURES))
    Z[:, 0] = [1e8, -1e12, 1e200, -1e300]  # column 0 is warped
    oracle.assert_outputs_match(Z)


def test_float32_mixture_keeps_precision_with_large_offset(kernel, rng):
    rule = MixtureOracle(rng, "heavy tails").rule
    Z = rng.normal(size=(40, N_FEATURES))
    shifted_rule = rule.shift_origin(np.full(N_FEATURES, -1e8))
    actual = rules.make_model(shifted_rule).astype(np.float32).predict_proba(Z + 1e8)
    assert_allclose(actual, rules.make_model(rule).predict_proba(Z), rtol=0, atol=1e-5)


@pytest.mark.parametrize("variant", ["plain", "heavy tails", "excluded columns"])
def test_mixture_outputs_are_independent_of_workers_and_batch_size(rng, variant):
    model = rules.make_model(rules.make_mixture(rng, N_FEATURES, [40, 1, 30], variant)[0])
    Z = rng.normal(size=(6001, model.means.shape[1]))
    Z[::7, 1] = np.nan
    for name, method in get_scoring_methods(model, nan_policy="omit").items():
        serial = method(Z, workers=1)
        parallel = method(Z, workers=3)
        small_batch = method(Z[-8:])
        if name == "explain":
            serial = serial.correction
            parallel = parallel.correction
            small_batch = small_batch.correction
        assert_array_equal(serial, parallel, err_msg=name)
        assert_allclose(serial[-8:], small_batch, rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("variant", ["heavy tails", "excluded columns"])
@pytest.mark.parametrize("column", [0, 1])
def test_mixture_rejects_non_finite_values(kernel, rng, variant, column):
    model = rules.make_model(rules.make_mixture(rng, N_FEATURES, COMPONENT_COUNTS, variant)[0])
    Z = rng.normal(size=(30, model.means.shape[1]))
    for value, options, message in (
        (np.nan, {}, "missing value"),
        (np.inf, {}, "infinity"),
        (-np.inf, {"nan_policy": "omit"}, "infinity"),
    ):
        Z[17, column] = value
        for method in get_scoring_methods(model, **options).values():
            with pytest.raises(ValueError, match=f"{message}.* row 17, column {column}"):
                method(Z)


def test_mixture_predict_minimizes_expected_cost(kernel, rng):
    model = MixtureOracle(rng, "heavy tails").model
    Z = rng.normal(size=(50, N_FEATURES))
    costs = rng.random((4, 4))
    Z[::3, 2] = np.nan
    expected = (model.predict_proba(Z, nan_policy="omit") @ costs).argmin(1)
    assert_array_equal(model.predict(Z, costs, nan_policy="omit"), expected)


@pytest.mark.parametrize("variant", ["plain", "heavy tails", "excluded columns"])
def test_contributions_sum_to_score_difference(rng, variant):
    model = rules.make_model(rules.make_mixture(rng, N_FEATURES, COMPONENT_COUNTS, variant)[0])
    Z = rng.normal(size=(20, model.means.shape[1])) * np.geomspace(1e-9, 100, 20)[:, None]
    Z[5:, 3] = Z[0, 3]
    contributions = model.contributions(Z, Z[0])
    expected = model.scores(Z) - model.scores(Z[0])
    assert_allclose(contributions.sum(2), expected, rtol=1e-9, atol=1e-11)
    assert not contributions[0].any()
    assert not contributions[5:, :, 3].any()  # in these rows, feature 3 equals Z[0, 3]


def test_contributions_match_finite_differences_for_small_steps(rng):
    model = MixtureOracle(rng, "heavy tails").model
    row = rng.normal(size=N_FEATURES)
    steps = 1e-6 * rng.normal(size=N_FEATURES)
    differences = model.scores(row + np.diag(steps)) - model.scores(row)
    assert_allclose(model.contributions(row + steps, row), differences.T, rtol=1e-3, atol=1e-11)


# Each maps a valid rule to invalid values for its fields.
CORRUPTIONS = {
    "shifted indices": lambda rule: {"component_indices": rule.component_indices + 1},
    "reversed indices": lambda rule: {"component_indices": rule.component_indices[::-1].copy()},
    "reversed weights": lambda rule: {"weights": rule.weights[:, ::-1].copy()},
    "unnormalized weights": lambda rule: {"weights": 2 * rule.weights},
    "zero temperature": lambda rule: {"temperature": 0.0},
    "wrong components type": lambda rule: {"components": rule.warp},
    "negative inverse scales": lambda rule: {
        "warp": replace(rule.warp, inverse_scales=-rule.warp.inverse_scales)
    },
    "truncated centers": lambda rule: {"warp": replace(rule.warp, centers=rule.warp.centers[1:])},
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_load_rejects_inconsistent_mixture(rng, corruption, tmp_path):
    oracle = MixtureOracle(rng, "plain")
    corrupted_rule = replace(oracle.rule, **CORRUPTIONS[corruption](oracle.rule))
    parameters = oracle.model._parameters._replace(rule=corrupted_rule)
    np.savez(tmp_path / "model.npz", **serialization.serialize_parameters(parameters))
    with pytest.raises(ValueError, match="inconsistent"):
        gqda.load(tmp_path / "model.npz")
