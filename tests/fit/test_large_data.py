"""Fitting to more rows than `sample_size`: rows outside the sample must still contribute."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import StandardScaler
from support import references
from support.interfaces import compute_error_rate, compute_log_loss, update_in_chunks
from support.training_data import (
    every_accumulator,
    fit_pickled_stream,
    ignore_outlier_warning,
    make_two_class_test_set,
    make_two_classes,
)

import gqda
from gqda._fit import options

# Accuracy


def test_auto_matches_plugin_with_thousand_classes(rng):
    parameters = references.make_gaussians(rng, 6, 1000, separation=4)
    X, y = references.draw_rows(rng, *parameters, 200_000)
    test_set = references.draw_rows(rng, *parameters, 20_000)
    plugin_error = compute_error_rate(gqda.fit(X, y, "plugin"), *test_set)
    assert compute_error_rate(gqda.fit(X, y), *test_set) < plugin_error + 0.003


def test_auto_matches_plugin_on_well_separated_large_classes(rng):
    parameters = references.make_gaussians(rng, 8, 2, condition=100, separation=1.5)
    X, y = references.draw_rows(rng, *parameters, 200_000)
    test_set = references.draw_rows(rng, *parameters, 1_000_000)
    plugin_error = compute_error_rate(gqda.fit(X, y, "plugin"), *test_set)
    assert 0 < compute_error_rate(gqda.fit(X, y), *test_set) < 1.1 * plugin_error


def test_in_memory_mixture_uses_more_rows_than_default_sample(rng, monkeypatch):
    def draw_checkerboard(n_rows):
        X = rng.uniform(0, 4, (n_rows, 2))
        return X, X.astype(int).sum(1) % 2

    limit = options.SampleLimit(500)
    method = options._METHODS["mixture"]._replace(sample_limit=limit)
    monkeypatch.setitem(options._METHODS, "mixture", method)
    X, y = draw_checkerboard(20_000)
    test_set = draw_checkerboard(5000)
    streamed_error = compute_error_rate(gqda.Statistics(500).update(X, y).fit("mixture"), *test_set)
    assert compute_error_rate(gqda.fit(X, y, "mixture"), *test_set) < streamed_error - 0.05


def test_sample_size_of_one_is_equivalent_to_two(clean_data):
    X_test, y_test = make_two_class_test_set()
    model = update_in_chunks(*clean_data, sample_size=1).fit()
    expected_model = update_in_chunks(*clean_data, sample_size=2).fit()
    assert_allclose(model.predict_proba(X_test), expected_model.predict_proba(X_test))
    assert compute_error_rate(model, X_test, y_test) < 0.2


@pytest.mark.parametrize(("n_rows", "tolerance"), [(6000, 1e-6), (120_000, 0.03)])
@pytest.mark.parametrize("change", ["units", "order", "merged frames"])
def test_fit_is_invariant_to_units_and_column_order(rng, change, n_rows, tolerance):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 5, 3), n_rows)
    X *= np.sqrt(6 / rng.chisquare(6, (n_rows, 1)))
    expected = gqda.fit(X, y).predict_proba(X[:2000])
    if change == "merged frames":
        X = pd.DataFrame(X, columns=list("abcde"))
        midpoint = n_rows // 2
        first_shard = gqda.Statistics().update(X[:midpoint][list("dbeac")], y[:midpoint])
        second_shard = gqda.Statistics().update(X[midpoint:], y[midpoint:])
        model = (first_shard + second_shard).fit()
    else:
        X = X * [1e-3, 1, 7, 1e4, 0.3] + 5 if change == "units" else X[:, ::-1]
        model = gqda.fit(X, y)
    assert_allclose(model.predict_proba(X[:2000]), expected, atol=tolerance)


# Missing values and outliers outside the sample


@pytest.fixture(scope="module")
def many_class_data():
    """X, y, X_test and the test error for 200 classes of 100 rows.

    A sample of 1,000 rows holds five of each class.
    """
    rng = np.random.default_rng(0)
    means = rng.normal(size=(200, 12))
    y = rng.permutation(20_000) % 200
    X, X_test = means[y] + rng.normal(size=(2, 20_000, 12))
    return X, y, X_test, compute_error_rate(fit_pickled_stream(X, y, sample_size=1000), X_test, y)


@ignore_outlier_warning
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("value", [np.nan, -9999])
@pytest.mark.parametrize("n_invalid", [1, 200, 6000])
def test_streaming_fit_discards_only_invalid_cells(rng, many_class_data, merge, value, n_invalid):
    X, y, X_test, clean_error = many_class_data
    X = X.copy()
    X[rng.permutation(len(X))[:n_invalid], rng.integers(12, size=n_invalid)] = value
    model = fit_pickled_stream(X, y, sample_size=1000, merge=merge)
    test_error = compute_error_rate(model, X_test, y)
    assert test_error < clean_error + (0.003 if n_invalid < 1000 else 0.02)
    assert model.leave_one_out_error == pytest.approx(test_error, abs=0.05)


def test_in_memory_fit_uses_every_incomplete_row(rng):
    means = rng.normal(size=(2000, 4))
    y = np.arange(120_000) % 2000
    X = means[y] + rng.normal(size=(120_000, 4))
    X[np.arange(120_000), rng.integers(4, size=120_000)] = np.nan
    model = gqda.fit(X, y, nan_policy="omit")
    # The sample alone, with 25 rows per class, would give a deviation of 0.18.
    assert np.std(model.means - np.nanmean(X.reshape(60, 2000, 4), 0)) < 0.03


# Rows with many duplicates


def make_zero_inflated_classes(rng, n_rows):
    """Return rows and labels of two classes, with each row set to zero with probability 0.6."""
    X, y = make_two_classes(rng, n_rows // 2)
    X[rng.random(n_rows) < 0.6] = 0
    return X, y


@pytest.mark.parametrize("sample_size", [50_000, 1000])
def test_zero_rows_are_treated_like_other_duplicates(rng, sample_size):
    X, y = make_zero_inflated_classes(rng, 100_000)
    X_test, y_test = make_zero_inflated_classes(rng, 20_000)
    expected = compute_log_loss(gqda.fit(X, y), X_test, y_test)
    scaler = StandardScaler().fit(X)
    scaled_model = update_in_chunks(scaler.transform(X), y, sample_size=sample_size).fit()
    actual = compute_log_loss(scaled_model, scaler.transform(X_test), y_test)
    assert actual == pytest.approx(expected, abs=0.02)


@every_accumulator
def test_frequent_row_keeps_its_multiplicity_when_rows_exceed_sample(rng, accumulate):
    X, y = make_two_classes(rng, 10_000)
    frequent_row = [0.3, -0.2, 0.7]
    X[rng.random(len(X)) < np.where(y == 0, 0.6, 0.2)] = frequent_row
    expected = gqda.fit(X, y).predict_proba(frequent_row)
    model = accumulate(X, y, sample_size=500).fit()
    assert model.predict_proba(frequent_row) == pytest.approx(expected, abs=0.05)
    assert model.leave_one_out_error == pytest.approx(compute_error_rate(model, X, y), abs=0.05)


def test_frequent_row_late_in_stream_is_invariant_to_chunking(rng):
    X, y = make_two_classes(rng, 10_000)
    X[15_000:][rng.random(5000) < 0.3] = 2
    single_chunk_model = update_in_chunks(X, y, n_chunks=1, sample_size=2000).fit()
    model = update_in_chunks(X, y, n_chunks=600, sample_size=2000).fit()
    expected = single_chunk_model.predict_proba(X[:99])
    assert_allclose(model.predict_proba(X[:99]), expected, atol=1e-9)
