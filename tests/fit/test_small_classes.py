"""Classes with few rows, in absolute terms or relative to the other classes."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support.interfaces import compute_error_rate
from support.training_data import (
    compute_false_alarm_rate,
    every_accumulator,
    make_spherical_classes,
    tuned_methods,
)

import gqda


@pytest.mark.parametrize(
    ("n_rare", "separation", "min_recall"), [(100, 20, 0.999), (1000, 7, 0.98)]
)
def test_rare_class_has_high_recall(rng, n_rare, separation, min_recall):
    means = np.array([[0, 0, 0], [separation, 0, 0]])
    model = gqda.fit(*make_spherical_classes(rng, means, [1_000_000 - n_rare, n_rare]))
    X_test, y_test = make_spherical_classes(rng, means, 5000)
    assert model.predict(X_test[y_test == 1]).mean() >= min_recall
    assert compute_error_rate(model.with_priors("uniform"), X_test, y_test) < 0.002


@every_accumulator
def test_rare_class_is_predicted_with_small_sample_size(rng, accumulate):
    means = np.array([[0, 0, 0], [20, 0, 0]])
    X, y = make_spherical_classes(rng, means, [100_000, 20])
    model = accumulate(X, y, sample_size=200).fit()
    assert compute_error_rate(model, *make_spherical_classes(rng, means, 1000)) == 0


@tuned_methods
@pytest.mark.parametrize("class_sizes", [[1], [2], [3], [5], [1, 20], [2, 20]], ids=str)
def test_few_shot_fit_matches_nearest_centroid_and_is_calibrated(rng, method, class_sizes):
    means = 0.3 * rng.normal(size=(40, 200))
    X, y = make_spherical_classes(rng, means, np.resize(class_sizes, 40))
    y_test = np.arange(2000) % 40
    X_test = means[y_test] + rng.normal(size=(len(y_test), 200))
    model = gqda.fit(X, y, method, priors="uniform")

    centroids = [X[y == label].mean(0) for label in range(40)]
    nearest_centroid_error = np.mean(cdist(X_test, centroids).argmin(1) != y_test)
    assert compute_error_rate(model, X_test, y_test) < nearest_centroid_error + 0.08

    empirical_prior_model = model.with_priors(None)
    confidence = empirical_prior_model.predict_proba(X_test).max(1)
    is_correct = empirical_prior_model.predict(X_test) == y_test
    assert np.average(confidence - is_correct, weights=np.bincount(y)[y_test]) < 0.15

    assert compute_false_alarm_rate(model, X_test, y_test) < 0.03
    assert model.typicality(X_test[:50] + 10).max() < 0.05
