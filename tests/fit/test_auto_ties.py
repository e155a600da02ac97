"""Auto on discrete data, whose equal rows are independent, and on duplicated rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import references
from support.interfaces import compute_error_rate, take_true_class

import gqda


def make_binary_data(rng, n, p=3):
    y = rng.random(n) < 0.1
    return rng.random((n, p)) < np.where(y, 0.9, 0.03)[:, None], y


def make_one_hot_data(rng, n):
    levels = rng.integers(20, size=n)
    return np.eye(20)[levels], levels < 4


def make_ordinal_data(rng, n):
    levels = rng.choice(4, n, p=[0.5, 0.4, 0.07, 0.03])
    return levels[:, None], levels > 1


def make_zero_inflated_data(rng, n, in_both_classes=True):
    y = rng.random(n) < 0.4
    X = rng.normal(size=(n, 5)) + y[:, None]
    X[(rng.random(n) < 0.6) & (in_both_classes | ~y)] = 0
    return X, y


DATASETS = {
    "one binary feature": lambda rng, n: make_binary_data(rng, n, 1),
    "three binary features": make_binary_data,
    "twenty binary features": lambda rng, n: make_binary_data(rng, n, 20),
    "one-hot": make_one_hot_data,
    "ordinal": make_ordinal_data,
    "zeros in both classes": make_zero_inflated_data,
    "zeros in one class": lambda rng, n: make_zero_inflated_data(rng, n, in_both_classes=False),
}


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("n", [1000, 100_000])
def test_auto_holds_out_tied_rows_individually(rng, dataset, n):
    X, y = DATASETS[dataset](rng, n)
    Z, y_true = DATASETS[dataset](rng, 20_000)
    model = gqda.fit(X, y)
    lda = LinearDiscriminantAnalysis("lsqr", 0.01).fit(X, y)
    error_rate = compute_error_rate(model, Z, y_true)
    assert error_rate < 1 - lda.score(Z, y_true) + 0.015
    assert model.leave_one_out_error == pytest.approx(error_rate, abs=0.04)
    p_values = take_true_class(model.typicality(Z), y_true.astype(int))
    assert np.mean(p_values < 0.05) < 0.08


@pytest.mark.parametrize("dataset", DATASETS)
def test_auto_frequency_weights_equal_tied_rows(rng, dataset):
    X, y = DATASETS[dataset](rng, 1000)
    distinct_rows, counts = np.unique(np.c_[X, y], axis=0, return_counts=True)
    expected = gqda.fit(X, y).predict_proba(X)
    for weights in (counts, counts / 7e170):
        model = gqda.fit(distinct_rows[:, :-1], distinct_rows[:, -1], sample_weight=weights)
        assert_allclose(model.predict_proba(X), expected, atol=1e-6)
    assert_allclose(gqda.fit(X.repeat(5, 0), y.repeat(5)).predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize("is_binary", [False, True])
def test_auto_holds_out_duplicates_together(rng, is_binary):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 30, 2), 80)
    X = X > 0 if is_binary else X
    bootstrap = rng.integers(80, size=80)
    oversampled = np.r_[np.flatnonzero(y == 0), rng.choice(np.flatnonzero(y == 1)[:10], 400)]
    for rows in (bootstrap, oversampled):
        model = gqda.fit(X[rows], y[rows])
        assert model.shrinkage > 0.1 or model.pooling > 0.5
        assert model.leave_one_out_error > 0.01
