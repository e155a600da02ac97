"""Fitting to rows with missing values, under nan_policy="omit"."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import references
from support.interfaces import compute_error_rate, compute_log_loss
from support.training_data import compute_false_alarm_rate, copy_by_pickling, fit_pickled_stream

import gqda
import gqda.dask
from gqda._fit.preprocessing.em import MissingDataEM, compute_conditional_means


def add_missing_values(rng, X):
    """Return a copy of `X` in which each value is NaN with probability 0.2."""
    return np.where(rng.random(X.shape) < 0.2, np.nan, X)


@pytest.fixture
def correlated_data(rng):
    """X, y, X_test and y_test of classes that differ mostly in their low-variance directions."""
    parameters = references.make_gaussians(rng, 8, 3, condition=300, separation=0.3)
    X, y = references.draw_rows(rng, *parameters, 1500)
    X_test, y_test = references.draw_rows(rng, *parameters, 5000)
    return X, y, X_test, y_test


# Accuracy


def test_omit_approaches_complete_fit_and_outperforms_median_imputation(rng, correlated_data):
    X, y, X_test, y_test = correlated_data
    X_missing = add_missing_values(rng, X)
    X_imputed = np.where(np.isnan(X_missing), np.nanmedian(X_missing, 0), X_missing)
    model = gqda.fit(X_missing, y, nan_policy="omit")
    complete_error = compute_error_rate(gqda.fit(X, y), X_test, y_test)
    imputed_log_loss = compute_log_loss(gqda.fit(X_imputed, y), X_test, y_test)
    assert compute_error_rate(model, X_test, y_test) < complete_error + 0.01
    assert compute_log_loss(model, X_test, y_test) < imputed_log_loss / 1.5
    assert_array_equal(model.counts, [500] * 3)


def test_omit_fits_without_any_complete_row(rng, correlated_data):
    X, y, X_test, y_test = correlated_data
    X_missing = X.copy()
    X_missing[np.arange(len(X)), rng.integers(8, size=len(X))] = np.nan
    model = gqda.fit(X_missing, y, nan_policy="omit")
    complete_error = compute_error_rate(gqda.fit(X, y), X_test, y_test)
    assert compute_error_rate(model, X_test, y_test) < complete_error + 0.01


def test_omit_is_unbiased_when_missing_at_random(rng):
    """Complete rows alone would have a mean of −0.7 in the second column, and half its variance."""
    y = np.arange(8000) % 2
    X = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 8000) + np.outer(y, [0, 2])
    X[X[:, 0] > 0.5, 1] = np.nan
    model = gqda.fit(X, y, nan_policy="omit", shrinkage=1e-6, pooling=0)
    assert_allclose(model.means, [[0, 0], [0, 2]], atol=0.06)
    assert_allclose(model.covariances, [[[1, 0.9], [0.9, 1]]] * 2, atol=0.1)


@pytest.mark.parametrize("sample_size", [50_000, 1000])
def test_omit_matches_maximum_likelihood_when_missing_at_random(rng, sample_size):
    X = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 3000)
    is_observed = X[:, 0] <= 0
    # With this monotone pattern the likelihood factors into column 0 and a regression on it.
    slope, intercept = np.polyfit(*X[is_observed].T, 1)
    residual_variance = np.var(X[is_observed, 1] - slope * X[is_observed, 0])
    expected_mean = intercept + slope * X[:, 0].mean()
    expected_variance = residual_variance + slope**2 * X[:, 0].var()
    X[~is_observed, 1] = np.nan
    model = gqda.Statistics(sample_size).update(X, nan_policy="omit").fit()
    assert model.means[0, 1] == pytest.approx(expected_mean, abs=0.03)
    variance_ratio = model.covariances[0, 1, 1] / model.covariances[0, 0, 0]
    assert variance_ratio == pytest.approx(expected_variance / X[:, 0].var(), rel=0.06)


@pytest.mark.parametrize("n_features", [10, 60, 400])
def test_imputation_does_not_leak_labels_into_error_estimate(rng, n_features):
    y = np.arange(120) % 2
    estimated_errors = []
    for _ in range(8):
        X = add_missing_values(rng, rng.normal(size=(120, n_features)))
        estimated_errors.append(gqda.fit(X, y, nan_policy="omit").leave_one_out_error)
    assert np.mean(estimated_errors) > 0.38


# Degenerate patterns of missing values


@pytest.mark.parametrize("sample_size", [200, 2000])
@pytest.mark.parametrize("n_observed", [1, 2, 4])
def test_omit_ignores_almost_entirely_missing_column(rng, sample_size, n_observed):
    y = np.arange(2000) % 2
    X = rng.normal(size=(2000, 4)) + y[:, None]
    X_complete = X.copy()
    X[n_observed:, 3] = np.nan
    model = fit_pickled_stream(X, y, sample_size)
    # The Bayes error of three columns is 0.19.
    assert compute_error_rate(model, X_complete, y) < 0.23
    assert compute_false_alarm_rate(model, X_complete, y) < 0.03


@pytest.mark.parametrize("n_classes", [2, 3])
def test_omit_estimates_error_when_one_class_lacks_columns(rng, n_classes):
    mixing_matrix = rng.normal(size=(12, 12))
    y = np.arange(3000) % n_classes
    X, X_test = (rng.normal(size=(2, 3000, 12)) + 0.5 * y[:, None]) @ mixing_matrix
    error_without_columns = compute_error_rate(gqda.fit(X[:, 4:], y), X_test[:, 4:], y)
    X[y == 0, :4] = np.nan
    model = gqda.fit(X, y, nan_policy="omit")
    test_error = compute_error_rate(model, X_test, y)
    assert test_error < error_without_columns + 0.03
    # With a third class the columns stay active, and class 0's means in them are extrapolated.
    tolerance = 0.03 if n_classes == 2 else 0.08
    assert model.leave_one_out_error > test_error - tolerance


def test_omit_handles_combined_degenerate_patterns(rng, clean_data):
    X, y = clean_data
    X_missing = np.c_[
        add_missing_values(rng, X),
        add_missing_values(rng, np.full((200, 1), 0.1)),  # a constant column
        rng.normal(size=200),
    ]
    X_missing[7] = np.nan  # a row with no observed value
    X_missing[y == 1, 4] = np.nan  # a column that one class lacks
    X_missing[9, 0] = -9999
    with pytest.warns(UserWarning, match="1 outlier, such as -9999"):
        model = gqda.fit(X_missing, y, nan_policy="omit")
    X_test = np.c_[X, np.full(200, 0.1), rng.normal(size=200)]
    assert compute_error_rate(model, X_test, y) < compute_error_rate(gqda.fit(X, y), X, y) + 0.04
    assert np.median(model.typicality(X_test).max(1)) > 0.2


# Invariance and validation


@pytest.mark.parametrize("sample_size", [50_000, 600])
def test_omit_is_invariant_to_chunking(rng, correlated_data, sample_size):
    X, y, X_test, y_test = correlated_data
    X = np.r_[X[:900], add_missing_values(rng, X[900:])]  # the first chunks are complete

    def accumulate_chunks(*chunks):
        statistics = gqda.Statistics(sample_size)
        for indices in chunks:
            statistics.update(X[indices], y[indices], nan_policy="omit")
        return copy_by_pickling(statistics)

    expected_model = accumulate_chunks(slice(None)).fit()
    expected = expected_model.predict_proba(X_test)
    chunks = np.array_split(np.arange(1500), 7)
    for statistics in (
        accumulate_chunks(*chunks),
        accumulate_chunks(*chunks[::-1]),
        sum(map(accumulate_chunks, chunks)),
    ):
        assert_allclose(statistics.fit().predict_proba(X_test), expected, atol=1e-8)
    assert compute_error_rate(expected_model, X_test, y_test) < 0.05


def test_omit_is_invariant_to_container_units_and_column_order(rng, correlated_data):
    X, y, X_test, _ = correlated_data
    X = add_missing_values(rng, X)
    expected = gqda.fit(X, y, nan_policy="omit").predict_proba(X_test)
    for fit, container in (
        (gqda.dask.fit, da.from_array(X, (400, 8))),
        (gqda.fit, pd.DataFrame(X).astype("Float64")),
        (gqda.fit, np.ma.array(np.nan_to_num(X, nan=9), mask=np.isnan(X))),
        (gqda.fit, -np.where(np.isnan(X), X, -X)),  # NaN with its sign bit set
    ):
        model = fit(container, y, nan_policy="omit")
        assert_allclose(model.predict_proba(X_test), expected, atol=1e-8)
    scales = np.geomspace(1e-6, 1e6, 8)
    scaled_model = gqda.fit((X * scales)[:, ::-1], y, nan_policy="omit")
    assert_allclose(scaled_model.predict_proba((X_test * scales)[:, ::-1]), expected, atol=1e-6)


def test_omit_has_no_effect_on_complete_rows(clean_data):
    X, y = clean_data
    assert_array_equal(gqda.fit(X, y, nan_policy="omit").scores(X), gqda.fit(X, y).scores(X))


def test_fit_rejects_unsupported_missing_values(rng, clean_data):
    X, y = clean_data
    X_missing = add_missing_values(rng, X)
    with pytest.raises(ValueError, match=r'missing value.*nan_policy="omit"'):
        gqda.fit(X_missing, y)
    with pytest.raises(ValueError, match="infinity at row 200, column 1"):
        gqda.fit(np.r_[X_missing, [[np.nan, np.inf, 0]]], np.r_[y, 0], nan_policy="omit")
    with pytest.raises(ValueError, match="no value at all in column 3"):
        gqda.fit(np.c_[X, np.full(200, np.nan)], y, nan_policy="omit")
    with pytest.raises(ValueError, match="sample_size above 0"):
        gqda.Statistics(0).update(X_missing, y, nan_policy="omit")
    with pytest.raises(ValueError, match="nan_policy must be one of"):
        gqda.fit(X_missing, y, nan_policy="propagate")
    for method in references.FIXED_METHODS:
        with pytest.raises(ValueError, match='Only method="auto" and "mixture" fit'):
            gqda.fit(X_missing, y, method, nan_policy="omit")
        with pytest.raises(ValueError, match='Only method="auto" and "mixture" fit'):
            gqda.Statistics().update(X_missing, y, nan_policy="omit").fit(method)


# The EM algorithm


def test_conditional_means_match_linear_regression(rng):
    covariance = np.cov(rng.normal(size=(6, 10)))
    X = rng.normal(size=(40, 6))
    missing_mask = rng.random((40, 6)) < 0.4
    weights = rng.random(40)
    X_imputed = X.copy()
    scatter = compute_conditional_means(
        X_imputed, missing_mask, np.linalg.inv(covariance)[None], None, weights
    )
    expected_scatter = np.zeros((6, 6))
    for row, imputed_row, missing, weight in zip(X, X_imputed, missing_mask, weights, strict=True):
        observed = ~missing
        cross_covariance = covariance[np.ix_(observed, missing)]
        slopes = np.linalg.solve(covariance[np.ix_(observed, observed)], cross_covariance)
        assert_allclose(imputed_row[missing], row[observed] @ slopes, atol=1e-12)
        assert_array_equal(imputed_row[observed], row[observed])
        block = np.ix_(missing, missing)
        expected_scatter[block] += weight * (covariance[block] - cross_covariance.T @ slopes)
    assert_allclose(scatter[0], expected_scatter, atol=1e-12)


def test_em_approximates_conditional_covariances_from_row_subset(rng, monkeypatch):
    X = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 12)) + rng.normal(size=(2000, 12))
    X[rng.random(X.shape) < 0.3] = np.nan
    arguments = X, np.zeros(2000, np.intp), np.full(2000, 1 / 2000), np.array([2000.0]), np.ones(12)
    exact = MissingDataEM(*arguments).run(20)
    monkeypatch.setattr("gqda._fit.preprocessing.em._MAX_COVARIANCE_FLOPS", 3e4)
    approximate = MissingDataEM(*arguments).run(20)
    assert not np.array_equal(approximate.variances, exact.variances)
    assert_allclose(approximate.total_covariance, exact.total_covariance, atol=0.06)
