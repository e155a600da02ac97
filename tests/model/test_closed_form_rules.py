"""The plugin and generalized rules, compared with SciPy, NumPy and reference implementations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import log_softmax, softmax
from support import references

import gqda


def test_plugin_matches_scipy_gaussian_density(three_class_data):
    X, y = three_class_data
    priors = np.array([0.2, 0.5, 0.3])
    model = gqda.fit(X, y, "plugin", priors=priors)
    normals = [stats.multivariate_normal(X[y == k].mean(0), np.cov(X[y == k].T)) for k in range(3)]
    log_joint = np.transpose([normal.logpdf(X) for normal in normals]) + np.log(priors)
    # A score omits the normalizing constant −(p / 2)·log(2π).
    assert_allclose(model.scores(X), log_joint + 2.5 * np.log(2 * np.pi), atol=1e-11)
    assert_allclose(model.predict_proba(X), softmax(log_joint, axis=1), rtol=1e-10)
    assert_allclose(model.predict_log_proba(X), log_softmax(log_joint, axis=1), atol=1e-11)
    assert_array_equal(model.predict(X), log_joint.argmax(1))
    assert_allclose(model.means, [normal.mean for normal in normals])
    assert_allclose(model.covariances, [normal.cov for normal in normals])
    assert_allclose(model.log_dets, np.linalg.slogdet(model.covariances)[1])
    assert_array_equal(model.counts, [67, 67, 66])


@pytest.mark.parametrize("correction", ["asymptotic", "exact"])
def test_generalized_scores_match_reference(three_class_data, correction):
    X, y = three_class_data
    Z = X[:20]
    statistics = np.array(
        [[references.compute_statistic(z, X[y == k], correction) for k in range(3)] for z in Z]
    )
    model = gqda.fit(X, y, "generalized", correction=correction)
    assert_allclose(model.scores(Z), np.log(np.bincount(y) / 200) - statistics / 2)


def test_generalized_has_lower_error_rate_than_plugin_on_case_1():
    error_rates = []
    for seed in range(20):
        case = gqda.datasets.make_case(1, 200, 160, rng=seed)
        Z, y_true = case.sample(200, rng=100 + seed)
        models = [gqda.fit(case.X, case.y, method) for method in ("plugin", "generalized")]
        error_rates.append([np.mean(model.predict(Z) != y_true) for model in models])
    assert_allclose(np.mean(error_rates, axis=0), [0.486, 0.266], atol=0.02)


def test_sample_weight_matches_numpy_analytic_weights(three_class_data, rng):
    X, y = three_class_data
    weights = rng.exponential(size=len(y))
    model = gqda.fit(X, y, "generalized", sample_weight=weights)
    for k in range(3):
        class_rows = X[y == k]
        class_weights = weights[y == k]
        assert_allclose(model.covariances[k], np.cov(class_rows.T, aweights=class_weights))
        assert_allclose(model.means[k], np.average(class_rows, axis=0, weights=class_weights))
        assert_allclose(model.counts[k], class_weights.sum() ** 2 / (class_weights**2).sum())
        assert_allclose(model.priors[k], class_weights.sum() / weights.sum())


def test_typicality_is_uniform_for_gaussian_rows(rng):
    typicalities = []
    for _ in range(400):
        model = gqda.fit(rng.normal(size=(24, 6)), np.arange(24) % 2, "generalized")
        typicalities.extend(model.typicality(rng.normal(size=6)))
    assert stats.kstest(typicalities, "uniform").pvalue > 0.01
