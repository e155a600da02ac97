"""Fitting with method="auto": accuracy, calibration and fixed options."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets
from sklearn.model_selection import train_test_split
from support import references
from support.interfaces import compute_error_rate, compute_log_loss, take_true_class

import gqda


@pytest.mark.parametrize(
    ("load_dataset", "max_error", "max_loss"),
    [
        (datasets.load_breast_cancer, 0.05, 0.15),
        (datasets.load_digits, 0.02, 0.07),
        (datasets.load_wine, 0.03, 0.08),
    ],
)
def test_auto_is_accurate_and_calibrated_on_real_data(load_dataset, max_error, max_loss):
    X, y = load_dataset(return_X_y=True)
    results = []
    for seed in range(16):
        X_train, Z, y_train, y_true = train_test_split(
            X, y, test_size=0.3, stratify=y, random_state=seed
        )
        model = gqda.fit(X_train, y_train)
        loss = compute_log_loss(model, Z, y_true)
        false_alarm_rate = np.mean(take_true_class(model.typicality(Z), y_true) < 0.05)
        error_rate = compute_error_rate(model, Z, y_true)
        results.append([error_rate, loss, model.leave_one_out_error, false_alarm_rate])
    test_error, loss, estimated_error, false_alarm_rate = np.mean(results, 0)
    assert test_error < max_error
    assert loss < max_loss
    assert estimated_error == pytest.approx(test_error, abs=0.02)
    assert false_alarm_rate == pytest.approx(0.05, abs=0.025)


@pytest.mark.parametrize("case_number", range(1, 8))
def test_auto_is_near_optimal_on_simulated_cases(case_number):
    results = []
    for seed in range(3):
        case = gqda.datasets.make_case(case_number, 200, 160, rng=seed)
        Z, y_true = case.sample(1500, rng=9 + seed)
        mixing = np.random.default_rng(seed).normal(size=(160, 160))
        optimal_model = gqda.Model.from_parameters(case.means, case.covariances)
        optimal_error = compute_error_rate(optimal_model, Z, y_true)
        generalized_error = compute_error_rate(gqda.fit(case.X, case.y, "generalized"), Z, y_true)
        mixed_error = compute_error_rate(gqda.fit(case.X @ mixing, case.y), Z @ mixing, y_true)
        auto_error = compute_error_rate(gqda.fit(case.X, case.y), Z, y_true)
        results.append([auto_error - optimal_error, mixed_error - generalized_error])
    assert (np.mean(results, 0) < [0.02, 0]).all()


def test_auto_covariances_match_distances_and_log_dets(rng):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 6, 3), 200)
    X = np.c_[X[:, :2], np.full(200, 7), X[:, 0] - X[:, 1], X[:, 2:]]
    model = gqda.fit(X, y)
    assert_allclose(
        model.squared_mahalanobis(X),
        references.compute_distances(X, model.means, model.covariances),
    )
    assert_allclose(model.log_dets, np.linalg.slogdet(model.covariances)[1])


def test_auto_respects_fixed_shrinkage_and_pooling(clean_data):
    X, y = clean_data
    assert gqda.fit(X, y, shrinkage=0.123).shrinkage == 0.123
    assert gqda.fit(X, y, pooling=0.456).pooling == 0.456
    unregularized = gqda.fit(X, y, shrinkage=0, pooling=0)
    ratios = unregularized.covariances[1] / np.cov(X[100:].T, ddof=0)
    assert_allclose(ratios, ratios[0, 0])
    assert 1 < ratios[0, 0] < 1.1  # new rows lie a little farther out than the training rows
    with pytest.raises(gqda.SingularCovarianceError, match="Raise shrinkage"):
        gqda.fit(np.c_[X, np.arange(200) > 190], y, shrinkage=0, pooling=0)


def test_auto_integer_weights_equal_repeated_rows(clean_data, rng):
    X, y = clean_data
    weights = rng.integers(4, size=200)
    repeated = gqda.fit(X.repeat(weights, 0), y.repeat(weights))
    weighted = gqda.fit(X, y, sample_weight=weights)
    assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X))


def test_auto_priors_shift_log_odds(clean_data):
    X, y = clean_data
    log_odds = [
        np.diff(gqda.fit(X[60:], y[60:], priors=priors).scores(X)) for priors in ([1, 1], [1, 9])
    ]
    assert_allclose(log_odds[1] - log_odds[0], np.log(9))


def test_auto_typicality_decreases_strictly_with_distance(clean_data):
    X, y = clean_data
    p_values = gqda.fit(X[92:], y[92:]).typicality(np.geomspace(3, 1e4, 20)[:, None] * [-1, 1, -1])
    assert (np.diff(p_values, axis=0) < 0).all()
    assert p_values[-1].max() < 1e-9


def test_auto_fits_many_classes(rng):
    means = 3 * rng.normal(size=(300, 8))
    X, y = references.draw_rows(rng, means, np.tile(np.eye(8), (300, 1, 1)), 6000)
    model = gqda.fit(X[:3000], y[:3000])
    error_rate = compute_error_rate(model, X[3000:], y[3000:])
    assert error_rate < 0.06
    assert model.leave_one_out_error == pytest.approx(error_rate, abs=0.02)


@pytest.mark.parametrize(("n_classes", "n", "p"), [(40, 5, 8), (10, 3, 4), (10, 8, 12), (8, 6, 90)])
def test_auto_fits_classes_with_fewer_rows_than_features(rng, n_classes, n, p):
    """Holding out a row lowers its class's rank, which must not leak the row's label."""
    results = []
    for _ in range(10):
        means = 5 / np.sqrt(p) * rng.normal(size=(n_classes, p))
        covariances = np.tile(np.eye(p), (n_classes, 1, 1))
        X, y = references.draw_rows(rng, means, covariances, n * n_classes)
        Z, y_true = references.draw_rows(rng, means, covariances, 2000)
        sample_means = np.array([X[y == k].mean(0) for k in range(n_classes)])
        distances = references.compute_distances(Z, sample_means, covariances)
        nearest_mean_error = np.mean(distances.argmin(1) != y_true)
        model = gqda.fit(X, y)
        results.append(
            [compute_error_rate(model, Z, y_true), nearest_mean_error, model.leave_one_out_error]
        )
    test_error, nearest_mean_error, estimated_error = np.mean(results, 0)
    # The nearest mean is the optimal rule for these classes.
    assert test_error < nearest_mean_error + 0.04
    assert estimated_error == pytest.approx(test_error, abs=0.06)


def test_auto_model_contains_no_training_rows(clean_data):
    X, y = clean_data
    assert X[17].tobytes() in pickle.dumps(gqda.Statistics().update(X, y))
    pickled_model = pickle.dumps(gqda.fit(X, y))
    assert not any(value.tobytes() in pickled_model for value in X.flat)


def test_auto_progress_prints_without_changing_model(clean_data, capsys):
    X, y = clean_data
    expected = gqda.fit(X, y)
    assert capsys.readouterr() == ("", "")
    assert_array_equal(gqda.fit(X, y, progress=True).scores(X), expected.scores(X))
    assert capsys.readouterr().err.endswith("100%\n")


def test_auto_memory_is_below_rows_times_classes(rng):
    y = np.arange(30_000) % 3000
    X = 30 * rng.normal(size=(3000, 3))[y] + rng.normal(size=(30_000, 3))
    tracemalloc.start()
    gqda.fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 30_000 * 3000
