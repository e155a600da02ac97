"""Fitting to data that is augmented with near-duplicate or interpolated (SMOTE) rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer
from support import references
from support.interfaces import compute_error_rate, compute_log_loss
from support.training_data import (
    compute_false_alarm_rate,
    fit_pickled_stream,
    split_dataset,
    tuned_methods,
)

import gqda


def interpolate_each_row(rng, X, y):
    """Return a random point between each row and one of its five nearest same-class neighbours."""
    distances = np.where(y[:, None] == y, cdist(X, X), np.inf)
    neighbours = distances.argsort(1)[np.arange(len(X)), rng.integers(1, 6, len(X))]
    return X + rng.random((len(X), 1)) * (X[neighbours] - X)


def balance_with_smote(rng, X, y, n_minority):
    """Keep `n_minority` rows of class 0, and oversample them to the size of class 1.

    Returns the rows, their labels and the number of original rows, which come first.
    """
    minority = X[y == 0][:n_minority]
    majority = X[y == 1]
    n_synthetic = len(majority) - n_minority
    neighbours = cdist(minority, minority).argsort(1)[:, 1:6]
    starts = rng.integers(n_minority, size=n_synthetic)
    ends = neighbours[starts, rng.integers(5, size=n_synthetic)]
    fractions = rng.random((n_synthetic, 1))
    synthetic = minority[starts] + fractions * (minority[ends] - minority[starts])
    labels = np.repeat([1, 0], len(majority))
    return np.r_[majority, minority, synthetic], labels, len(majority) + n_minority


@pytest.mark.parametrize(
    ("make_duplicates", "tolerance"),
    [
        (lambda rng, X, y: X.astype(np.float32), 0.02),
        (lambda rng, X, y: X + 0.01 * X.std(0) * rng.normal(size=X.shape), 0.02),
        (interpolate_each_row, 0.03),
    ],
    ids=["float32", "jitter", "smote"],
)
def test_near_duplicates_do_not_increase_error(rng, make_duplicates, tolerance):
    results = []
    for _ in range(6):
        parameters = references.make_gaussians(rng, 25, 4, condition=4, separation=1.6)
        X, y = references.draw_rows(rng, *parameters, 84)
        test_set = references.draw_rows(rng, *parameters, 2000)
        model = gqda.fit(np.r_[X, make_duplicates(rng, X, y)], np.r_[y, y])
        results.append(
            [
                compute_error_rate(gqda.fit(X, y), *test_set),
                compute_error_rate(model, *test_set),
                model.leave_one_out_error,
            ]
        )
    original_error, augmented_error, estimated_error = np.mean(results, 0)
    assert augmented_error < original_error + tolerance
    assert estimated_error == pytest.approx(augmented_error, abs=0.1)


@tuned_methods
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_smote_is_equivalent_to_balanced_weights(rng, method, dtype):
    X, y, X_test, y_test = split_dataset(load_breast_cancer)
    X_balanced, y_balanced, n_original = balance_with_smote(rng, X, y, n_minority=20)
    X_balanced = X_balanced.astype(dtype)
    X_original = X_balanced[:n_original]
    y_original = y_balanced[:n_original]
    weights = np.where(y_original, 1, y_original.sum() / 20)
    weighted_model = gqda.fit(X_original, y_original, method, sample_weight=weights)
    model = gqda.fit(X_balanced, y_balanced, method)
    test_error = compute_error_rate(model, X_test, y_test)
    log_loss = compute_log_loss(model, X_test, y_test)
    assert test_error < compute_error_rate(weighted_model, X_test, y_test) + 0.012
    assert log_loss < compute_log_loss(weighted_model, X_test, y_test) + 0.03
    if dtype == np.float64:  # rounding to float32 moves a few rows off their segments
        expected = weighted_model.predict_proba(X_test)
        assert_allclose(model.predict_proba(X_test), expected, atol=1e-9)
    if method == "auto":  # on 20 rows, weights can change the warp that a mixture selects
        uniform_model = gqda.fit(X_original, y_original, priors="uniform")
        assert test_error < compute_error_rate(uniform_model, X_test, y_test) + 0.012
        assert log_loss < compute_log_loss(uniform_model, X_test, y_test) + 0.03


@pytest.mark.parametrize("n_minority", [10, 20])
def test_smote_is_detected_when_rows_exceed_sample(rng, n_minority):
    X, y, X_test, y_test = split_dataset(load_breast_cancer)
    X_balanced, y_balanced, n_original = balance_with_smote(rng, X, y, n_minority)
    uniform_model = gqda.fit(X_balanced[:n_original], y_balanced[:n_original], priors="uniform")
    uniform_error = compute_error_rate(uniform_model, X_test, y_test)
    model = fit_pickled_stream(X_balanced, y_balanced, sample_size=len(y_balanced) // 2)
    assert compute_error_rate(model, X_test, y_test) < uniform_error + 0.05
    assert compute_false_alarm_rate(model, X_test, y_test) < 0.05


@pytest.mark.parametrize("n_features", [2, 3, 9])
def test_interpolation_detection_keeps_rows_on_integer_grid(rng, n_features):
    y = np.arange(4000) % 2
    X = np.round(3 * rng.normal(size=(4000, n_features))) + y[:, None]
    assert_allclose(gqda.fit(X, y).means, [X[::2].mean(0), X[1::2].mean(0)], atol=1e-9)
