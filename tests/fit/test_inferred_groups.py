"""Detection of dependent rows without `groups`: repeated measures and time series."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import linkage
from scipy.signal import lfilter
from support import references
from support.interfaces import (
    compute_error_rate,
    compute_log_loss,
    every_interface,
    make_repeated_measures,
)
from support.training_data import (
    compute_false_alarm_rate,
    evaluate_models,
    every_accumulator,
    make_spherical_classes,
    tuned_methods,
)

import gqda
from gqda._fit.preprocessing.clusters import Dendrogram, cut_dendrograms


def assert_models_generalize(models, X_test, y_test, max_error):
    """Check the test error, its estimate and the false alarm rate, each averaged over `models`."""
    test_error, estimated_error = evaluate_models(models, X_test, y_test)
    assert test_error < max_error
    assert estimated_error == pytest.approx(test_error, abs=0.1)
    assert np.mean([compute_false_alarm_rate(model, X_test, y_test) for model in models]) < 0.1


# Repeated measures


@every_interface
def test_group_detection_finds_repeated_measures(rng, fit):
    X_test, y_test, _ = make_repeated_measures(rng, 3000, 1)
    datasets = [make_repeated_measures(rng) for _ in range(4)]
    models = [fit(X, y) for X, y, _ in datasets]
    assert_models_generalize(models, X_test, y_test, max_error=0.17)


@tuned_methods
@pytest.mark.parametrize("class_shift", [0.0, 0.7])
def test_group_detection_matches_explicit_groups(rng, method, class_shift):
    subjects = rng.permutation(36 * 40) % 36
    centres = rng.normal(size=(36, 8)) + class_shift * (np.arange(36) % 3)[:, None]
    X = centres[subjects] + 0.05 * rng.normal(size=(len(subjects), 8))
    y = subjects % 3
    y_test = np.arange(3000) % 3
    X_test = rng.normal(size=(3000, 8)) + class_shift * y_test[:, None]
    model = gqda.fit(X, y, method)
    grouped_log_loss = compute_log_loss(gqda.fit(X, y, method, groups=subjects), X_test, y_test)
    assert compute_log_loss(model, X_test, y_test) < grouped_log_loss + 0.1
    assert model.leave_one_out_error > compute_error_rate(model, X_test, y_test) - 0.15
    assert compute_false_alarm_rate(model, X_test, y_test) < 0.03


@pytest.mark.parametrize("noise_std", [0.05, 0.3])
def test_group_detection_finds_few_subjects_in_one_class(rng, noise_std):
    subjects = rng.permutation(360) % 12
    X = rng.normal(size=(12, 20))[subjects] + noise_std * rng.normal(size=(360, 20))
    X_test = np.hypot(1, noise_std) * rng.normal(size=(2000, 20))
    assert np.mean(gqda.fit(X).typicality(X_test) < 0.01) < 0.03


def test_one_class_mixture_treats_few_clusters_as_modes(rng):
    centres = rng.normal(size=(12, 6))
    X = centres[rng.permutation(1200) % 12] + 0.05 * rng.normal(size=(1200, 6))
    model = gqda.fit(X, method="mixture")
    assert np.mean(model.typicality(rng.normal(size=(500, 6))) < 0.01) > 0.9


def test_cut_dendrograms_does_not_split_group_with_closer_pair(rng):
    subjects = np.arange(12).repeat(3)
    noise = rng.normal(size=(36, 8)) * np.tile([1e-4, 1e-4, 0.05], 12)[:, None]
    linkage_matrix = linkage(rng.normal(size=(12, 8))[subjects] + noise, "ward")
    groups = cut_dendrograms([Dendrogram(linkage_matrix, np.arange(36))], np.array([3.0]))
    assert_array_equal(groups, groups[::3].repeat(3))
    assert len(np.unique(groups)) == 12


# Time series


def make_autoregressive_series(rng, correlation, n_rows=6000, n_features=15):
    """Return rows and labels of a unit-variance AR(1) series whose class changes every 300 rows."""
    noise = rng.normal(size=(n_rows, n_features))
    noise[1:] *= np.sqrt(1 - correlation**2)
    y = np.arange(n_rows) // 300 % 2
    return lfilter([1], [1, -correlation], noise, axis=0) + 0.2 * y[:, None], y


def make_rolling_means(rng, n_windows, stride):
    """Return rows and labels: every `stride`-th of `n_windows` 20-row means in each class."""
    noise = rng.normal(size=(2, n_windows + 19, 30))
    means = np.lib.stride_tricks.sliding_window_view(noise, 20, 1)[:, ::stride].mean(-1)
    y = np.arange(2).repeat(means.shape[1])
    return np.sqrt(20) * means.reshape(-1, 30) + 0.5 * y[:, None], y


def test_series_detection_finds_rolling_means(rng):
    X_test, y_test = make_rolling_means(rng, n_windows=30_000, stride=20)
    models = [gqda.fit(*make_rolling_means(rng, n_windows=400, stride=1)) for _ in range(20)]
    assert_models_generalize(models, X_test, y_test, max_error=0.17)


@tuned_methods
@pytest.mark.parametrize("correlation", [0.5, 0.9, 0.99])
def test_series_detection_finds_autocorrelation(rng, method, correlation):
    X_test, y_test = make_autoregressive_series(rng, correlation=0)
    models = [gqda.fit(*make_autoregressive_series(rng, correlation), method) for _ in range(3)]
    test_error, estimated_error = evaluate_models(models, X_test, y_test)
    assert test_error - estimated_error < 0.1
    assert np.mean([compute_false_alarm_rate(model, X_test, y_test) for model in models]) < 0.03


def test_series_detection_covers_wide_data(rng):
    y = np.arange(600) // 100 % 2
    X = lfilter([np.sqrt(1 - 0.95**2)], [1, -0.95], rng.normal(size=(600, 700)), axis=0)
    assert gqda.fit(X, y).leave_one_out_error > 0.4  # the labels carry no information


@every_accumulator
def test_series_detection_keeps_row_order_across_chunks(rng, accumulate):
    X, y = make_autoregressive_series(rng, correlation=0.99)
    X_test, y_test = make_autoregressive_series(rng, correlation=0)
    model = accumulate(X, y, sample_size=2000).fit()
    assert compute_error_rate(model, X_test, y_test) < model.leave_one_out_error + 0.1


# Independent rows


@pytest.mark.parametrize("n_sorted_runs", [1, 4])
def test_series_detection_ignores_sorting_by_column(rng, n_sorted_runs):
    y = np.arange(1000) % 2
    X = rng.normal(size=(1000, 1)) + 0.3 * rng.normal(size=(1000, 5)) + 0.5 * y[:, None]
    order = np.lexsort((X[:, 2], rng.integers(n_sorted_runs, size=1000)))
    assert_allclose(gqda.fit(X[order], y[order]).scores(X), gqda.fit(X, y).scores(X))


def make_gaussian_sampler(rng, n_features, n_classes, separation):
    """Return a function from a row count to rows and labels of random Gaussian classes."""
    parameters = references.make_gaussians(rng, n_features, n_classes, separation=separation)
    return partial(references.draw_rows, rng, *parameters)


def make_multimodal_sampler(rng):
    """Return a function from a row count to rows and labels of three classes of four modes."""
    centres = 2 * rng.normal(size=(12, 8))

    def draw_rows(n_rows):
        X, modes = make_spherical_classes(rng, centres, n_rows // 12)
        return X, modes % 3

    return draw_rows


def make_categorical_sampler(rng):
    """Return a function from a row count to rows and labels of five one-hot encoded variables."""
    probabilities = rng.dirichlet(np.ones(4), (3, 5))  # (class, variable, level)

    def draw_rows(n_rows):
        y = np.arange(n_rows) % 3
        levels = (rng.random((n_rows, 5, 1)) > probabilities[y].cumsum(2)[..., :3]).sum(2)
        return np.eye(4)[levels].reshape(n_rows, -1), y

    return draw_rows


@pytest.mark.parametrize(
    ("make_sampler", "n_rows"),
    [
        (partial(make_gaussian_sampler, n_features=10, n_classes=3, separation=1.5), 36),
        (partial(make_gaussian_sampler, n_features=12, n_classes=60, separation=2.5), 900),
        (make_multimodal_sampler, 600),
        (make_categorical_sampler, 600),
    ],
    ids=["small classes", "many classes", "many modes", "categories"],
)
def test_group_detection_ignores_independent_rows(rng, make_sampler, n_rows):
    results = []
    for _ in range(3 if n_rows > 100 else 12):
        draw_rows = make_sampler(rng)
        X, y = draw_rows(n_rows)
        test_set = draw_rows(3000)
        model = gqda.fit(X, y)
        ungrouped_model = gqda.fit(X, y, groups=np.arange(n_rows))
        results.append(
            [
                compute_error_rate(ungrouped_model, *test_set),
                compute_error_rate(model, *test_set),
                model.leave_one_out_error,
            ]
        )
    ungrouped_error, test_error, estimated_error = np.mean(results, 0)
    assert test_error < ungrouped_error + 0.01
    assert estimated_error == pytest.approx(test_error, abs=0.03 if n_rows > 100 else 0.06)


@pytest.mark.parametrize("n_modes", [4, 10])
def test_group_detection_preserves_accuracy_on_multimodal_classes(rng, n_modes):
    centres = rng.normal(size=(2, n_modes, 30))
    y = np.arange(4000) % 2
    X = centres[y, rng.integers(n_modes, size=4000)] + 0.4 * rng.normal(size=(4000, 30))
    assert compute_error_rate(gqda.fit(X[:1000], y[:1000]), X[1000:], y[1000:]) < 0.01
