"""Fitting the subgroup and component-wise screenings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import references, rules

import gqda

each_screening = pytest.mark.parametrize("method", ["subgroup", "componentwise"])


@each_screening
@pytest.mark.parametrize("correction", ["asymptotic", "exact"])
@pytest.mark.parametrize(("p", "n_classes", "screen_size"), [(11, 2, 4), (12, 4, 3), (40, 3, 9)])
def test_screening_scores_match_reference(rng, method, correction, p, n_classes, screen_size):
    X, y = references.draw_rows(
        rng, *references.make_gaussians(rng, p, n_classes), 25 * n_classes + 1
    )
    priors = np.arange(1, n_classes + 1)
    Z = rng.normal(size=(10, p))
    model = gqda.fit(X, y, method, priors=priors, screen_size=screen_size, correction=correction)
    expected = references.compute_screening_scores(Z, X, y, method, screen_size, correction, priors)
    assert_allclose(model.scores(Z), expected, atol=1e-9)
    assert_array_equal(model.predict(Z), expected.argmax(1))


@each_screening
@pytest.mark.parametrize("n_classes", [2, 4])
def test_screening_of_all_features_equals_generalized_rule(kernel, rng, method, n_classes):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 30, n_classes), 40 * n_classes)
    Z = rng.normal(size=(50, 30)) / 2
    expected = gqda.fit(X, y, "generalized").predict_proba(Z)
    assert_allclose(gqda.fit(X, y, method, screen_size=30).predict_proba(Z), expected, atol=1e-10)


@each_screening
def test_screening_explain_reports_selected_features(rng, method):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 14, 3), 120)
    model = gqda.fit(X, y, method, screen_size=4)
    explanation = model.explain(X[:10])
    for i, k in np.ndindex(10, 3):
        class_rows = X[y == k]
        competitor_rows = X[y == explanation.rivals[i, k]]
        difference, features = references.screen_features(
            X[i], class_rows, competitor_rows, method, 4, "asymptotic"
        )
        assert explanation.features[i, k].tolist() == features
        assert explanation.scores[i, k] == pytest.approx(min(difference / 2, 0))
        if difference < 0:
            log_dets = [
                np.linalg.slogdet(np.cov(rows[:, features].T))[1]
                for rows in (class_rows, competitor_rows)
            ]
            assert explanation.volume[i, k] == pytest.approx((log_dets[1] - log_dets[0]) / 2)
    assert "on features: " in str(explanation)


def test_screening_breaks_ties_by_lowest_index(kernel):
    # Every column has the same moments, so equal entries of a row tie exactly.
    signs = np.array([[1, 1, 1, 1, 1], [1, -1, 1, -1, 1], [1, 1, -1, -1, 1], [1, -1, -1, 1, 1]])
    block = np.r_[signs, signs * [-1, -1, -1, -1, 1]]
    X = np.r_[block, -block]
    model = gqda.fit(np.r_[X, 2 * X], np.repeat([0, 1], 16), "componentwise", screen_size=3)
    features = model.explain([[0, 0, 0, 0, 0], [3, 3, 3, 3, 9], [0, 3, 3, 3, 3]]).features[:, 0]
    assert features.tolist() == [[0, 1, 2], [0, 1, 4], [1, 2, 3]]


@each_screening
def test_screening_ignores_class_with_zero_prior(rng, method):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 9, 3), 120)
    scores = gqda.fit(X, y, method, priors=[1, 0, 1], screen_size=3).scores(X)
    two_class_scores = gqda.fit(X[y != 1], y[y != 1], method, screen_size=3).scores(X)
    assert_allclose(scores[:, [0, 2]], two_class_scores)
    assert (scores[:, 1] == -np.inf).all()


@each_screening
@pytest.mark.parametrize(("n", "p", "screen_size"), [(200, 100, 30), (200, 5, 5), (21, 400, 10)])
def test_screening_default_screen_size(method, n, p, screen_size):
    case = gqda.datasets.make_case(5, (n, 2 * n), p, rng=0)
    model = gqda.fit(case.X, case.y, method)
    assert model.screen_size == screen_size
    assert np.isfinite(model.log_dets).all() == (n > p)


@each_screening
def test_screening_raises_on_distance_methods(clean_data, method):
    model = gqda.fit(*clean_data, method)
    for score_method in (model.squared_mahalanobis, model.typicality):
        with pytest.raises(ValueError, match="screening"):
            score_method(clean_data[0])


def test_screening_raises_on_singular_subset_of_wide_data(kernel, rng):
    X = rng.normal(size=(30, 40))
    y = np.arange(30) % 2
    X_collinear = X.copy()
    X_collinear[y == 1, 31] = 2 * X[y == 1, 7]
    with pytest.raises(gqda.SingularCovarianceError, match=r"class 1.*column 31.*column 7"):
        gqda.fit(X_collinear, y, "componentwise")
    X[y == 1, 2] = X[y == 1, 0] + X[y == 1, 1]
    model = gqda.fit(X, y, "componentwise", screen_size=3)
    Z = np.zeros((20, 40))
    Z[:, 10:13] = 30
    Z[13, :3] = 1000
    with pytest.raises(gqda.SingularCovarianceError, match=r"class 1.*row 13.*column 2 is"):
        model.predict(Z)


@each_screening
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("n_classes", [3, 9, 17, 70])
def test_screening_early_stop_preserves_labels(kernel, rng, method, dtype, n_classes):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 9, n_classes), 20 * n_classes)
    priors = np.arange(n_classes) % 3  # every third prior is 0, starting with the first
    model = gqda.fit(X, y, method, screen_size=3, priors=priors).astype(dtype)
    for Z in (X[:1], X[:59]):
        assert_array_equal(model.predict(Z), model.scores(Z).argmax(1))
    if n_classes > 16:  # more classes than any kernel has vector lanes
        expected_paths = {"early stop"}
        if method == "componentwise" and kernel != "blas":
            expected_paths.add("interleaved matrices")
        assert rules.get_fast_paths(model, X[:59]) == expected_paths
    X[33, 8] = np.nan
    with pytest.raises(ValueError, match="row 33, column 8"):
        model.predict(X)
