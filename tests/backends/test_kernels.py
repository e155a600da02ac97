"""Every kernel variant and fast path, at sizes on and around the tile boundaries."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax
from support import references, rules

import gqda
from gqda._backends.cpu.batches import PROBABILITIES, SCORES
from gqda._runtime import dispatch

SMALL_TILE_BOUNDARIES = [*range(1, 10), 11, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33]
ROW_COUNTS = [*SMALL_TILE_BOUNDARIES, 47, 48, 49, 97, 193, 511]
FEATURE_COUNTS = [*SMALL_TILE_BOUNDARIES, 65, 130]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 3e-5)])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_scores_match_reference_at_tile_boundaries(kernel, rng, dtype, tolerance, n_classes):
    for p in FEATURE_COUNTS:
        means, covariances = references.make_gaussians(rng, p, n_classes, condition=2)
        model = gqda.Model.from_parameters(means, covariances).astype(dtype)
        Z = references.draw_rows(rng, means, covariances, max(ROW_COUNTS))[0].astype(dtype)
        scores = references.compute_optimal_scores(Z, means, covariances)
        for n_rows in ROW_COUNTS:
            rows = np.array(Z[:n_rows], order="CF"[n_rows % 2])
            expected = scores[:n_rows]
            assert np.abs(model.scores(rows) - expected).max() < tolerance * p
            assert np.abs(model.predict_proba(rows) - softmax(expected, axis=1)).max() < tolerance


@pytest.mark.parametrize("n_classes", [2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 300])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-4)])
def test_predictions_match_reference_for_any_class_count(kernel, rng, n_classes, dtype, tolerance):
    means, covariances = references.make_gaussians(rng, 3, n_classes)
    model = gqda.Model.from_parameters(means, covariances).astype(dtype)
    Z = rng.normal(size=(101, 3))
    scores = references.compute_optimal_scores(Z, means, covariances)
    assert_allclose(model.predict_log_proba(Z), log_softmax(scores, axis=1), atol=tolerance)
    assert_array_equal(model.predict(Z), scores.argmax(1))


def test_moments_match_numpy_at_tile_boundaries(kernel, rng):
    for p in [*FEATURE_COUNTS, 401]:
        n_rows = 3 * p + 900
        X = rng.normal(5, 1, (n_rows, p))
        y = rng.integers(2, size=n_rows)
        weights = rng.uniform(0.5, 1, n_rows)
        model = gqda.fit(np.array(X, order="CF"[p % 2]), y, "plugin", sample_weight=weights)
        for k in range(2):
            expected_covariance = np.atleast_2d(np.cov(X[y == k].T, aweights=weights[y == k]))
            assert np.abs(model.covariances[k] - expected_covariance).max() < 1e-13
            expected_mean = np.average(X[y == k], axis=0, weights=weights[y == k])
            assert_allclose(model.means[k], expected_mean, rtol=1e-13)


def test_softmax_matches_scipy_over_full_range(kernel):
    # The log odds are exactly 2Z, so this measures the error of the kernels' exp and log.
    model = gqda.Model.from_parameters([[-1.0], [1.0]], np.ones((2, 1, 1)))
    Z = np.arange(-400, 400, 1 / 16)[:, None]
    logits = np.c_[-Z, Z]
    assert_allclose(model.predict_proba(Z), softmax(logits, axis=1), rtol=2e-11, atol=1e-306)
    is_near_zero = np.abs(Z[:, 0]) < 2
    Z = Z[is_near_zero]
    logits = logits[is_near_zero]
    assert_allclose(model.predict_proba(Z), softmax(logits, axis=1), rtol=4e-15)
    assert_allclose(model.predict_log_proba(Z), log_softmax(logits, axis=1), atol=2e-15)


@pytest.mark.parametrize("condition", [1e2, 1e6, 1e10])
@pytest.mark.parametrize("separation", [1, 1e4, 1e9])
def test_dense_distances_match_mpmath(kernel, rng, condition, separation):
    means, covariances = references.make_gaussians(rng, 9, 3, condition, separation)
    model = gqda.Model.from_parameters(means, covariances)
    Z = references.draw_rows(rng, means, covariances, 6)[0]
    tolerance = 1e-15 * condition + 1e-12
    for k in range(3):
        expected, log_det = references.compute_exact_distances(Z, means[k], covariances[k])
        assert_allclose(model.squared_mahalanobis(Z)[:, k], expected, rtol=tolerance)
        assert_allclose(model.squared_mahalanobis(Z[:1])[:, k], expected[:1], rtol=tolerance)
        assert_allclose(model.log_dets[k], log_det, rtol=0, atol=tolerance)


@pytest.mark.parametrize("condition", [1, 1e2, 1e4, 1e6, 1e10])
@pytest.mark.parametrize("separation", [0.1, 100, 1e7])
def test_quadratic_form_matches_two_class_scores(kernel, rng, condition, separation):
    # Nearly equal classes are the worst case: two large distances with a small difference.
    covariance = references.make_covariance(rng, 40, condition)
    direction = rng.normal(size=40)
    means = 1e3 + np.outer([0, separation], np.linalg.cholesky(covariance) @ direction / 6)
    model = gqda.Model.from_parameters(means, [covariance, 1.1 * covariance], priors=[1, 3])
    Z = references.draw_rows(rng, means, model.covariances, 100)[0]
    for rows in (Z, Z[:2]):
        expected = log_softmax(model.scores(rows), axis=1)
        assert_allclose(model.predict_log_proba(rows), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("p", "condition", "separation", "is_eligible"),
    [
        (40, 1e4, 0.1, True),
        (13, 1, 100, True),
        (5, 1, 1, False),
        (40, 1e10, 1, False),
        (40, 1, 1e7, False),
    ],
)
def test_quadratic_form_requires_enough_features_and_good_conditioning(
    kernel, rng, p, condition, separation, is_eligible
):
    model = gqda.Model.from_parameters(*references.make_gaussians(rng, p, 2, condition, separation))
    quadratic_forms = {"quadratic forms"} if is_eligible and kernel != "blas" else set()
    for rows in (rng.normal(size=(100, p)), rng.normal(size=(2, p))):
        rowwise = {"rowwise"} if len(rows) <= 3 and kernel != "blas" else set()
        assert rules.get_fast_paths(model, rows) == quadratic_forms | rowwise
        assert rules.get_fast_paths(model, rows, PROBABILITIES) == quadratic_forms | rowwise
        assert rules.get_fast_paths(model, rows, SCORES) == rowwise


@pytest.mark.parametrize("kind", rules.COVARIANCES)
def test_rowwise_path_scores_up_to_three_rows(kernel, rng, kind):
    # The rowwise and tiled paths sum in different orders, so the last bits identify the path.
    if kernel == "blas":
        pytest.skip("the blas kernel has no rowwise path")
    model = rules.make_model(rules.make_gaussian(rng, kind, 90, 20)[0])
    Z = rng.normal(size=(30, 90))
    tiled_scores = model.scores(Z)
    rowwise_scores = np.array([model.scores(row) for row in Z])
    assert_array_equal(model.scores(Z[:3]), rowwise_scores[:3])
    assert_array_equal(model.scores(Z[:4]), tiled_scores[:4])
    assert (rowwise_scores[:3] != tiled_scores[:3]).any()
    assert_allclose(rowwise_scores, tiled_scores, rtol=1e-13, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("separation", [1, 6, 12, 40, 1e5])
def test_pruning_preserves_labels(kernel, rng, dtype, separation):
    means, covariances = references.make_gaussians(rng, 77, 9, 3, separation)
    means[5] = means[2]  # classes 2 and 5 tie exactly
    covariances[5] = covariances[2]
    means[:, :20] = 0  # so that partial distances over the first features misrank the classes
    Z, y = references.draw_rows(rng, means, covariances, 1700)
    optimal_model = gqda.Model.from_parameters(means, covariances, priors=[1] * 8 + [0])
    heavy_tailed_rows = means[y] + (Z - means[y]) * rng.lognormal(0, 0.5, (1700, 1))
    fitted_model = gqda.fit(heavy_tailed_rows, y)
    student_rule = rules.replace_adjustment(
        optimal_model._parameters.rule, degrees_of_freedom=300.0
    )
    for model in (
        optimal_model.astype(dtype),
        fitted_model.astype(dtype),
        rules.make_model(student_rule).astype(dtype),
    ):
        for rows in (Z, np.asfortranarray(Z, np.float32), Z[:65], Z[::-1, ::1]):
            assert_array_equal(model.predict(rows), model.scores(rows).argmax(1))
        if separation == 1e5 and model.rank is None:
            assert rules.get_fast_paths(model, Z) == (set() if kernel == "blas" else {"pruning"})
        assert "pruning" not in rules.get_fast_paths(model, Z[:63])
        invalid_rows = Z.copy()
        invalid_rows[900, 76] = np.nan
        with pytest.raises(ValueError, match="row 900, column 76"):
            model.predict(invalid_rows)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_pruning_preserves_labels_of_overlapping_classes(kernel, rng, dtype):
    # Pairs of classes are far enough apart to prune. Within a pair, only features 70 to 76 differ.
    means, covariances = references.make_gaussians(rng, 77, 10, condition=3, separation=15)
    means[1::2, :70] = means[::2, :70]
    covariances[1::2] = covariances[::2]
    means[:, 70:] /= 20
    model = gqda.Model.from_parameters(means, covariances).astype(dtype)
    Z, y = references.draw_rows(rng, means, covariances, 1700)
    assert rules.get_fast_paths(model, Z) == (set() if kernel == "blas" else {"pruning"})
    assert_array_equal(model.predict(Z), model.scores(Z).argmax(1))
    assert 0.1 < (model.predict(Z) != y).mean() < 0.5


def test_auto_fit_agrees_across_kernels(kernel, clean_data, monkeypatch):
    X, y = clean_data
    probabilities = gqda.fit(X, y).predict_proba(X)
    monkeypatch.setattr(dispatch, "ACTIVE_KERNEL", "blas")
    assert_allclose(probabilities, gqda.fit(X, y).predict_proba(X), atol=1e-9)


@pytest.mark.skipif("baseline" not in dispatch.AVAILABLE_KERNELS, reason="needs the vector kernels")
@pytest.mark.parametrize("kind", rules.COVARIANCES)
@pytest.mark.parametrize(
    ("p", "forced_kernel", "expected_kernel"),
    [(64, None, "baseline"), (65, None, "blas"), (65, "baseline", "baseline")],
)
def test_baseline_kernel_switches_to_blas_above_64_features(
    rng, monkeypatch, kind, p, forced_kernel, expected_kernel
):
    monkeypatch.setattr(dispatch, "ACTIVE_KERNEL", "baseline")
    monkeypatch.setattr(dispatch, "_FORCED_KERNEL", forced_kernel)
    rule, matrices = rules.make_gaussian(rng, kind, p, 3)
    Z = rng.normal(size=(40, 100))  # the threshold applies to the p active columns, not all 100
    model = rules.make_model(rules.add_excluded_columns(rng, rule, range(p), 100))
    module_name = type(model._predictor.scorer).__module__
    assert module_name == f"gqda._simd.scoring_float64_{expected_kernel}"
    expected_scores = references.compute_optimal_scores(Z[:, :p], rule.means, matrices)
    assert_allclose(model.scores(Z), expected_scores, rtol=1e-12)


def test_environment_variable_selects_kernel():
    def run_show_config(kernel_name):
        code = "import gqda; gqda.show_config()"
        return references.run_python(code, env=os.environ | {"GQDA_KERNEL": kernel_name})

    assert "vector kernel: blas" in run_show_config("blas").stdout
    assert f"vector kernel: {dispatch.AVAILABLE_KERNELS[0]}" in run_show_config("").stdout
    assert "GQDA_KERNEL is 'sse9'" in run_show_config("sse9").stderr
