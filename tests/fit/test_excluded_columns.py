"""Constant, nearly constant, collinear, indicator and all-zero columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_breast_cancer
from support.interfaces import (
    compute_error_rate,
    every_interface,
    take_true_class,
    update_in_chunks,
)
from support.training_data import (
    compute_false_alarm_rate,
    copy_by_pickling,
    make_two_class_test_set,
    split_dataset,
    tuned_methods,
)

import gqda


def make_single_nonzero_column(n_rows, value):
    """Return an (n_rows, 1) array with `value` in row 0 and zeros elsewhere."""
    return np.eye(n_rows, 1) * value


# Constant and collinear columns


@every_interface
def test_constant_column_affects_only_typicality(clean_data, fit):
    X, y = clean_data
    X_test, y_test = make_two_class_test_set()
    model = fit(np.c_[X, np.full(200, 7.0)], y)
    X_valid = np.c_[X_test, np.full(len(X_test), 7.0)]
    X_violating = np.c_[X_test, np.full(len(X_test), 1e6)]
    assert_array_equal(model.predict(X_violating), model.predict(X_valid))
    assert model.typicality(X_violating).max() < 0.01
    assert np.median(take_true_class(model.typicality(X_valid), y_test)) > 0.3


@every_interface
def test_single_nonzero_column_does_not_increase_error(clean_data, fit):
    X, y = clean_data
    X_test, y_test = make_two_class_test_set()
    model = fit(np.c_[X, make_single_nonzero_column(200, 1e-7)], y)
    test_error = compute_error_rate(model, np.c_[X_test, np.full(len(X_test), 1e-7)], y_test)
    assert test_error < compute_error_rate(gqda.fit(X, y), X_test, y_test) + 0.005


@every_interface
@pytest.mark.parametrize("n_extra_columns", [0, 1])
def test_collinear_column_violation_affects_only_typicality(rng, clean_data, fit, n_extra_columns):
    X, y = clean_data
    X_test, y_test = make_two_class_test_set()
    extra_columns = make_single_nonzero_column(200, 1)[:, :n_extra_columns]
    model = fit(np.c_[X, X.sum(1), extra_columns], y)
    X_valid = np.c_[X_test, X_test.sum(1), np.zeros((len(X_test), n_extra_columns))]
    X_violating = X_valid.copy()
    X_violating[:, 3] += rng.normal(0, 0.1, len(X_test))
    baseline_error = compute_error_rate(gqda.fit(X, y), X_test, y_test)
    assert compute_error_rate(model, X_violating, y_test) < baseline_error + 0.005
    assert np.median(model.typicality(X_violating).max(1)) < 0.01
    assert model.typicality(X_valid + np.eye(1, 4 + n_extra_columns, 3)).max() < 1e-6
    assert compute_false_alarm_rate(model, X_valid, y_test) < 0.03


# Indicator columns


@pytest.mark.parametrize(("n_rows", "max_error"), [(150, 0.15), (300, 0.1)])
def test_indicator_columns_with_weak_signal_are_kept(rng, n_rows, max_error):
    y = np.arange(5000) % 2
    X = rng.random((5000, 300)) < np.where(np.arange(300) % 2 == y[:, None], 0.02, 0.002)
    model = gqda.fit(X[:n_rows], y[:n_rows])
    assert compute_error_rate(model, X[n_rows:], y[n_rows:]) < max_error


def test_indicator_column_that_is_constant_in_sample_is_kept(rng):
    y = np.arange(40_000) % 2
    X = np.c_[rng.normal(size=(40_000, 2)), np.zeros(40_000)]
    X[1:33:2, 2] = 1
    model = update_in_chunks(X, y, sample_size=2000).fit(pooling=0)
    assert model.covariances[:, 2, 2].max() < 0.01  # a constant column would get variance 1


def test_indicator_columns_with_only_interaction_effect_are_kept(rng):
    indicators = rng.integers(2, size=(200, 2))
    X = np.c_[indicators, rng.normal(size=(200, 3))]
    y = indicators[:, 0] ^ indicators[:, 1]
    assert compute_error_rate(gqda.fit(X, y), X, y) == 0


def test_indicator_columns_of_noise_do_not_change_probabilities(rng):
    def append_indicators(X):
        levels = rng.choice(5, len(X), p=[0.6, 0.34, *[0.02] * 3])
        return np.c_[X, np.eye(5)[levels]]

    X, y, X_test, _ = split_dataset(load_breast_cancer)
    model = gqda.fit(append_indicators(X), y)
    expected = gqda.fit(X, y).predict_proba(X_test)
    assert_allclose(model.predict_proba(append_indicators(X_test)), expected, atol=1e-6)


# All-zero columns


@tuned_methods
def test_zero_columns_do_not_change_probabilities(rng, method):
    y = np.arange(300) % 2
    counts = rng.poisson(0.2 + 0.2 * (np.arange(40) % 2 == y[:, None]))
    active_columns = np.r_[0, np.sort(rng.choice(np.arange(1, 2**18), 39, replace=False))]
    rows, columns = counts.nonzero()
    X_hashed = sparse.csr_array(
        (counts[rows, columns], (rows, active_columns[columns])), shape=(300, 2**18)
    )
    expected = gqda.fit(counts, y, method).predict_proba(counts[:5])
    first_shard = gqda.Statistics().update(X_hashed[:2], y[:2])
    second_shard = gqda.Statistics().update(X_hashed[2:], y[2:])
    for model in (
        gqda.fit(X_hashed, y, method),
        copy_by_pickling(first_shard + second_shard).fit(method),
        first_shard.update(X_hashed[2:], y[2:]).fit(method),
    ):
        assert_allclose(model.predict_proba(X_hashed[:5]), expected, atol=1e-6)
    with pytest.raises(gqda.SingularCovarianceError):
        first_shard.fit("plugin")


def test_merge_aligns_named_column_that_is_zero_in_first_shard(rng):
    y = np.arange(600) % 2
    X = pd.DataFrame(np.zeros((600, 700)), columns=[f"c{index}" for index in range(700)])
    X[["c0", "c5"]] = rng.normal(size=(600, 2)) + y[:, None]
    X.loc[300:, "c9"] = rng.normal(size=300) + 2 * y[300:]
    for sample_size in (50_000, 60_000):
        first_shard = gqda.Statistics(sample_size).update(X[:300], y[:300])
        second_shard = gqda.Statistics(sample_size).update(X[300:].iloc[:, ::-1], y[300:])
        model = (first_shard + second_shard).fit()
        assert model.feature_names == tuple(X)
        assert_allclose(model.means, X.groupby(y).mean(), atol=1e-12)
