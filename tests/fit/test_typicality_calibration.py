"""Calibration of the default method's typicality and covariances on test rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.interfaces import take_true_class
from support.training_data import compute_false_alarm_rate, make_two_classes

import gqda


@pytest.mark.parametrize(
    ("class_size", "other_class_size", "transform"),
    [
        (class_size, other_class_size, transform)
        for class_size in (5, 10, 20, 200)
        for other_class_size in (class_size, 1000)
        for transform in (np.asarray, np.exp)
    ],
)
def test_typicality_has_low_false_alarm_rate(rng, class_size, other_class_size, transform):
    y = np.repeat([0, 1], [other_class_size, class_size])
    false_alarm_rates = []
    for _ in range(12):
        X = np.r_[rng.normal(size=(other_class_size, 8)), rng.normal(1, 1, (class_size, 8))]
        model = gqda.fit(transform(X), y)
        X_test = transform(rng.normal(1, 1, (1000, 8)))
        false_alarm_rates.append(compute_false_alarm_rate(model, X_test, np.full(1000, 1)))
    assert np.mean(false_alarm_rates) < 0.03


def test_typicality_is_calibrated_for_small_high_variance_class(rng):
    y = np.repeat([0, 1], [1000, 10])
    false_alarm_rates = []
    for _ in range(10):
        X = np.r_[rng.normal(size=(1000, 20)), rng.normal(2, 2, (10, 20))]
        model = gqda.fit(X, y)
        anomalies = rng.normal(2, 40, (100, 20))
        assert model.typicality(anomalies).max() < 0.01
        X_test = rng.normal(2, 2, (1000, 20))
        false_alarm_rates.append(compute_false_alarm_rate(model, X_test, np.full(1000, 1)))
    assert np.mean(false_alarm_rates) < 0.02


@pytest.mark.parametrize("n_classes", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_typicality_detects_shift_in_low_variance_direction(n_classes, seed):
    rng = np.random.default_rng(seed)
    y = np.arange(1000) % n_classes
    factors = rng.normal(size=(2, 1000, 3)) + y[:, None]
    X, X_test = factors @ rng.normal(size=(3, 10)) + 0.003 * rng.normal(size=(2, 1000, 10))
    model = gqda.fit(X, y if n_classes > 1 else None)
    assert compute_false_alarm_rate(model, X_test, y) < 0.03
    detection_rate = compute_false_alarm_rate(model, X_test + 0.03 * np.eye(10)[0], y)
    assert detection_rate > 0.9


@pytest.mark.parametrize("n_features", [2, 10])
def test_covariances_give_chi_squared_distances(rng, n_features):
    model = gqda.fit(*make_two_classes(rng, 1000, n_features))
    X_test, y_test = make_two_classes(rng, 5000, n_features)
    variances = np.diagonal(model.covariances, axis1=1, axis2=2)
    assert_allclose(variances, [[1] * n_features, [4] * n_features], rtol=0.15)
    distances = take_true_class(model.squared_mahalanobis(X_test), y_test).reshape(2, -1)
    assert_allclose(distances.mean(1), n_features, rtol=0.08)
    assert_allclose((distances < stats.chi2.ppf(0.95, n_features)).mean(1), 0.95, atol=0.02)
