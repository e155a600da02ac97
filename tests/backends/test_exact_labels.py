"""`predict` returns the argmax of the float64 scores on every fast path."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import references, rules

import gqda
from gqda._backends.cpu import error_bounds, mixed_precision
from gqda._backends.cpu.batches import LABELS, SCORES
from gqda._runtime.dispatch import get_scoring_kernels

# (n_features, n_classes), by the code path that the float32 pass takes for them
MODEL_SHAPES = {
    "quadratic forms": (24, 3),
    "full distances": (20, 11),
    "pruning": (70, 5),
    "blocked summation": (200, 2),
}


def make_model_and_rows(
    rng, p, n_classes, condition=10, separation=1, degrees_of_freedom=None, n_rows=600
):
    """Return a dense model with random feature scales and offsets, and (n_rows, p) rows from it."""
    means, covariances = references.make_gaussians(rng, p, n_classes, condition, separation)
    covariances = (covariances + 9 * covariances[0]) / 10  # so that the classes overlap
    scales = 10 ** rng.uniform(-4, 4, p)
    offsets = 1e3 * rng.normal(size=p)
    means = (means + offsets) * scales
    covariances = covariances * scales * scales[:, None]
    rule = gqda.Model.from_parameters(means, covariances)._parameters.rule
    rule = rules.replace_adjustment(rule, degrees_of_freedom=degrees_of_freedom)
    model = rules.make_model(rule, priors=rng.uniform(1, 2, n_classes))
    return model, references.draw_rows(rng, means, covariances, n_rows)[0]


def bisect_to_boundaries(model, Z):
    """Bisect between consecutive rows of `Z` with different labels, to machine precision.

    Returns the midpoints of all steps in order, so the last rows are nearest to a boundary.
    """
    labels = model.scores(Z).argmax(1)
    pair_starts = np.flatnonzero(labels[1:] != labels[:-1])[:40]
    assert len(pair_starts) >= 4
    inside = Z[pair_starts]
    outside = Z[pair_starts + 1]
    steps = []
    for _ in range(56):
        midpoints = inside / 2 + outside / 2
        steps.append(midpoints)
        is_inside = (model.scores(midpoints).argmax(1) == labels[pair_starts])[:, None]
        inside = np.where(is_inside, midpoints, inside)
        outside = np.where(is_inside, outside, midpoints)
    return np.concatenate(steps)


def run_float32_pass(model, Z):
    """Return the float32 pass's (n,) labels for `Z`, and the mask of the rows that it decides."""
    scorer = model._predictor.float32_factory(model._parameters.log_priors)
    labels = np.empty(len(Z), np.intp)
    unscored_mask = np.zeros(len(Z), np.uint8)
    scorer.score(Z, LABELS, labels, unscored_mask)
    return labels, unscored_mask == 0


def assert_exact_labels(model, Z):
    """Assert that `predict` and the float32 pass give the argmax of the float64 scores of `Z`."""
    expected = model.scores(Z).argmax(1)
    assert_array_equal(model.predict(Z), expected)
    if model._predictor.float32_factory:  # run directly, since `predict` may skip this pass
        labels, is_decided = run_float32_pass(model, Z)
        assert_array_equal(labels[is_decided], expected[is_decided])


@pytest.mark.parametrize("code_path", MODEL_SHAPES)
@pytest.mark.parametrize("condition", [10, 1e4, 1e9])
@pytest.mark.parametrize("degrees_of_freedom", [None, 5.0])
def test_predict_is_exact_near_decision_boundary(
    kernel, rng, code_path, condition, degrees_of_freedom
):
    p, n_classes = MODEL_SHAPES[code_path]
    model, Z = make_model_and_rows(
        rng, p, n_classes, condition, separation=1e-3, degrees_of_freedom=degrees_of_freedom
    )
    near_ties = bisect_to_boundaries(model, Z)
    assert_exact_labels(model, near_ties)
    assert_exact_labels(model, np.asfortranarray(rng.permutation(np.r_[Z, near_ties[::20]])))
    for row in near_ties[-12:]:
        assert model.predict(row) == model.scores(row).argmax()


@pytest.mark.parametrize("code_path", MODEL_SHAPES)
@pytest.mark.parametrize("scale", [30, 1e4, 1e7, 1e25, 1e60])
def test_predict_is_exact_for_outliers(kernel, rng, code_path, scale):
    model, Z = make_model_and_rows(rng, *MODEL_SHAPES[code_path], n_rows=300)
    deviations = scale * Z.std(0) * rng.normal(size=Z.shape) * (rng.random(Z.shape) < 0.3)
    outliers = Z.mean(0) + deviations
    assert_exact_labels(model, np.r_[Z, Z, outliers])
    if scale < 1e20 and len(set(model.predict(outliers))) > 1:
        assert_exact_labels(model, bisect_to_boundaries(model, np.tile(outliers, (4, 1))))


@pytest.mark.parametrize("shared_kind", rules.SHARED)
@pytest.mark.parametrize("p", [30, 300])
@pytest.mark.parametrize("scale", [1, 1e7])
def test_linear_form_is_exact_near_decision_boundary(kernel, rng, shared_kind, p, scale):
    rule = rules.make_gaussian(rng, f"shared {shared_kind}", p, 5, rank=0)[0]
    model = rules.make_model(rules.make_linear(rule))
    Z = scale * rng.normal(size=(12, p)) + model.means[np.arange(12) % 5] * 5
    near_ties = bisect_to_boundaries(model, Z)
    assert rules.get_fast_paths(model, Z) == {"linear form"} or scale > 1
    assert rules.get_fast_paths(model, near_ties) == {"linear form", "near tie"}
    assert_exact_labels(model, near_ties)
    for row in near_ties[-100::5]:
        assert model.predict(row) == model.scores(row).argmax()


@pytest.mark.parametrize("code_path", MODEL_SHAPES)
@pytest.mark.parametrize("degrees_of_freedom", [None, 5.0])
def test_float32_pass_decides_most_rows_but_no_near_ties(
    kernel, rng, code_path, degrees_of_freedom
):
    p, n_classes = MODEL_SHAPES[code_path]
    model, Z = make_model_and_rows(rng, p, n_classes, degrees_of_freedom=degrees_of_freedom)
    if kernel == "blas":  # the error bound needs the summation order, which BLAS does not specify
        assert model._predictor.float32_factory is None
        return
    _, is_decided = run_float32_pass(model, Z)
    assert is_decided.mean() > 0.97
    _, is_decided = run_float32_pass(model, bisect_to_boundaries(model, Z)[-100:])
    assert not is_decided.any()


@pytest.mark.parametrize("p", [7, 40, 129, 300])
@pytest.mark.parametrize("condition", [1, 1e3, 1e6])
def test_distance_error_bound_covers_float32_errors(kernel, rng, p, condition):
    if kernel == "blas":
        pytest.skip("the blas kernel has no float32 pass")
    means, covariances = references.make_gaussians(rng, p, 3, condition, separation=5)
    model = gqda.Model.from_parameters(means, covariances)
    kernels = get_scoring_kernels(4)
    dense = model._parameters.rule.covariances
    error_scale = dense.compute_error_scale(means)
    Z = references.draw_rows(rng, means, covariances, 500)[0]
    # The worst case for rounding is a row whose terms in one whitened output all have one sign.
    signs = np.sign(dense.whiteners[0, rng.integers(p, size=500)])
    Z = np.r_[Z, error_scale.center + error_scale.stds * signs * rng.lognormal(0, 2, (500, 1))]
    distance_kernel = kernels.DenseDistanceKernel(
        dense.whiteners[:, None], means, [0], *error_bounds.get_kernel_scale(error_scale)
    )
    scores = np.empty((len(Z), 3), np.float32)
    kernels.GaussianScorer(distance_kernel, np.zeros(3), -np.ones(3)).score(Z, SCORES, scores)
    actual = -scores
    expected = model.squared_mahalanobis(Z)
    bounds = error_bounds.bound_distance_errors(dense.whiteners, means, error_scale, kernels)
    squared_radii = (((Z - error_scale.center) / error_scale.stds) ** 2).sum(1, keepdims=True) + p
    max_errors = bounds.relative * actual + bounds.absolute * squared_radii
    error_ratios = np.abs(actual - expected) / max_errors
    assert 0.01 / p < error_ratios.max() < 1  # rounding errors mostly cancel, more so for large p


def test_spectral_norm_bound_is_valid_and_tight(rng):
    for p in (1, 5, 60):
        matrix = np.tril(rng.lognormal(0, 2, (p, p)))
        column = rng.lognormal(size=p)
        matrix[:, 0] = 0
        norm = np.linalg.norm(np.c_[matrix, column / np.sqrt(p)], 2)
        assert norm * (1 - 1e-12) <= error_bounds._bound_spectral_norm(matrix, column) < 1.2 * norm
    assert error_bounds._bound_spectral_norm(np.zeros((3, 3)), np.zeros(3)) == 0


@pytest.mark.parametrize("scale", [1e-100, 1e-9, 1e9, 1e100])
def test_predict_is_exact_at_extreme_feature_scales(rng, scale):
    means, covariances = references.make_gaussians(rng, 24, 3)
    model = gqda.Model.from_parameters(means * scale, covariances * scale**2)
    Z = references.draw_rows(rng, means, covariances, 500)[0] * scale
    assert_exact_labels(model, np.r_[Z, bisect_to_boundaries(model, Z)[::10]])


@pytest.mark.parametrize("n_features", [26, 90])  # zero-padded weights, and copied active columns
def test_predict_is_exact_with_excluded_columns_and_missing_values(kernel, rng, n_features):
    rule = rules.make_gaussian(rng, "dense", 24, 4)[0]
    rule = rules.add_excluded_columns(rng, rule, range(1, 25), n_features)
    model = rules.make_model(rule, priors=[1, 2, 0, 1])
    Z = rng.normal(size=(900, n_features)) / 2
    Z[::50, 0] = 1e200
    assert_exact_labels(model, Z)
    Z[5::9, 3] = np.nan
    expected = model.scores(Z, nan_policy="omit").argmax(1)
    assert_array_equal(model.predict(Z, nan_policy="omit"), expected)
    with pytest.raises(ValueError, match="row 5, column 3"):
        model.predict(Z)


def test_predict_skips_float32_pass_after_high_fallback_rate(rng):
    model, Z = make_model_and_rows(rng, 24, 3)
    if not model._predictor.float32_factory:
        pytest.skip("needs the vector kernels")
    near_ties = np.tile(bisect_to_boundaries(model, Z)[-10:], (900, 1))
    Z = np.tile(Z, (15, 1))
    model.predict(Z)
    assert model._predictor.label_scorer.calls_to_skip == 0
    model.predict(near_ties)
    assert model._predictor.label_scorer.calls_to_skip == mixed_precision._SKIPPED_CALLS
    for _ in range(mixed_precision._SKIPPED_CALLS + 1):
        assert_array_equal(model.predict(Z), model.scores(Z).argmax(1))
    assert model._predictor.label_scorer.calls_to_skip == 0
