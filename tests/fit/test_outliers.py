"""Outlier detection: invalid values are dropped, and valid extreme values are kept."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from support import references
from support.interfaces import (
    compute_error_rate,
    compute_log_loss,
    every_interface,
    update_in_chunks,
)
from support.training_data import (
    every_accumulator,
    ignore_outlier_warning,
    make_two_class_test_set,
    make_two_classes,
    split_dataset,
    tuned_methods,
)

import gqda


def fit_expecting_warning(fit, *arguments, match="outlier"):
    """Return `fit(*arguments)`, asserting that it warns once, with a message matching `match`."""
    with pytest.warns(UserWarning, match=match) as record:
        model = fit(*arguments)
    assert len(record) == 1
    return model


# Invalid values


@every_interface
@pytest.mark.parametrize("value", [1e9, -3.4e38, -9999])
def test_outlier_row_does_not_increase_error(clean_data, fit, value):
    X, y = clean_data
    test_set = make_two_class_test_set()
    clean_error = compute_error_rate(gqda.fit(X, y), *test_set)
    X[0] = value
    model = fit_expecting_warning(fit, X, y)
    assert compute_error_rate(model, *test_set) < clean_error + 0.005


def test_outlier_row_does_not_increase_error_with_many_classes(rng):
    parameters = references.make_gaussians(rng, 16, 26, separation=2)
    X, y = references.draw_rows(rng, *parameters, 5200)
    test_set = references.draw_rows(rng, *parameters, 5200)
    clean_error = compute_error_rate(gqda.fit(X, y), *test_set)
    X[0] = 1e9
    model = fit_expecting_warning(gqda.fit, X, y)
    assert compute_error_rate(model, *test_set) < clean_error + 0.005


def test_outlier_row_does_not_inflate_typicality(rng):
    X, y = load_wine(return_X_y=True)
    anomalies = X + 100 * X.std(0) * rng.choice([-1, 1], X.shape)
    X[0] = -9999
    model = fit_expecting_warning(gqda.fit, X, y)
    assert model.typicality(anomalies).max() < 0.01


@ignore_outlier_warning
def test_outlier_row_of_zeros_does_not_inflate_typicality(rng):
    X, y = make_two_classes(rng, 50_000)
    X += 50
    X[0] = 0
    assert gqda.fit(X, y).typicality([100.0, 50, 50])[0] < 1e-9


@every_accumulator
@pytest.mark.parametrize("index", [np.s_[7], np.s_[7, 1]], ids=["row", "cell"])
@pytest.mark.parametrize("value", [1e9, -9999])
def test_outlier_outside_sample_is_dropped(rng, accumulate, index, value):
    X, y = make_two_classes(rng, 20_000)
    X_test, y_test = make_two_class_test_set()
    clean_error = compute_error_rate(accumulate(X, y, sample_size=1000).fit(), X_test, y_test)
    X[index] = value
    model = fit_expecting_warning(accumulate(X, y, sample_size=1000).fit)
    assert compute_error_rate(model, X_test, y_test) < clean_error + 0.005
    assert_allclose(model.means, [[0] * 3, [1.5] * 3], atol=0.3)
    assert model.typicality(X_test + 100).max() < 0.01


@pytest.mark.parametrize("scope", ["cells", "rows"])
@pytest.mark.parametrize("load_dataset", [load_digits, load_breast_cancer])
def test_sentinels_are_dropped_from_real_datasets(rng, load_dataset, scope):
    X, y, X_test, y_test = split_dataset(load_dataset)
    clean_error = compute_error_rate(gqda.fit(X, y), X_test, y_test)
    sentinel_mask = rng.random(X.shape) < 0.002 if scope == "cells" else rng.random(len(X)) < 0.02
    X[sentinel_mask] = -9999
    model = fit_expecting_warning(gqda.fit, X, y)
    # The tolerance is two of the 171 test rows of the breast cancer dataset.
    assert compute_error_rate(model, X_test, y_test) < clean_error + 0.012


@ignore_outlier_warning
@pytest.mark.parametrize("fraction", [0.001, 0.03, 0.15, 0.3])
def test_sentinels_are_dropped_at_any_rate(rng, fraction):
    y = np.arange(2000) % 2
    X, X_test = np.outer(y, [3, 0]) + rng.normal(size=(2, 2000, 2))
    clean_error = compute_error_rate(gqda.fit(X, y), X_test, y)
    X[rng.permutation(2000)[: round(fraction * 2000)], 0] = -9999
    assert compute_error_rate(gqda.fit(X, y), X_test, y) < clean_error + 0.005


def test_sentinels_in_one_class_leave_column_informative(rng):
    y = np.arange(3000) % 3
    X, X_test = np.outer(y, [3, 0, 0]) + rng.normal(size=(2, 3000, 3))
    clean_error = compute_error_rate(gqda.fit(X, y), X_test, y)
    X[(y == 1) & (rng.random(3000) < 0.05), 0] = -9999
    assert compute_error_rate(gqda.fit(X, y), X_test, y) < clean_error + 0.03


# The warning and the `outliers` option


def test_outlier_warning_reports_count_value_and_column(clean_data):
    X, y = clean_data
    X[[3, 50, 170], 1] = -9999
    frame = pd.DataFrame(X, columns=["width", "depth", "mass"])
    with pytest.warns(UserWarning, match=r"holds 3 outliers.*-9999.*depth") as record:
        gqda.fit(frame, y)
    assert [warning.filename for warning in record] == [__file__]


def test_outlier_warning_counts_duplicate_rows(clean_data):
    X, y = clean_data
    X[:4] = -9999
    fit_expecting_warning(gqda.fit, X, y, match=r"holds (at least )?12 outliers")


@pytest.mark.parametrize("method", references.FIXED_METHODS)
def test_fixed_methods_keep_outliers(clean_data, method):
    X, y = clean_data
    X[0, 1] = -9999
    model = gqda.fit(X, y, method, **references.get_method_options(method))
    assert_allclose(model.means, [X[:100].mean(0), X[100:].mean(0)])
    assert_allclose(model.covariances, [np.cov(X[:100].T), np.cov(X[100:].T)])


@every_interface
@tuned_methods
def test_outliers_option_keep_uses_every_value(clean_data, fit, method):
    X, y = clean_data
    X[0, 1] = -9999
    model = fit(X, y, method=method, outliers="keep")
    assert_allclose(model.means, [X[:100].mean(0), X[100:].mean(0)])


def test_outliers_option_is_validated(clean_data):
    assert gqda.fit(*clean_data, "plugin", outliers="keep").method == "plugin"
    with pytest.raises(ValueError, match="outliers must be one of 'auto', 'keep', not 'drop'"):
        gqda.fit(*clean_data, outliers="drop")


# Valid non-Gaussian data


def make_one_hot(rng, y, n_levels=12):
    """Return one-hot rows with geometric level frequencies, reversed where `y` is 1."""
    levels = np.minimum(rng.geometric(0.35, len(y)) - 1, n_levels - 1)
    return np.eye(n_levels)[np.where(y == 1, n_levels - 1 - levels, levels)]


VALID_DATA_GENERATORS = {
    "student": lambda rng, y: rng.standard_t(3, (len(y), 12)) + y[:, None],
    "log-normal": lambda rng, y: rng.lognormal(y[:, None], 1, (len(y), 12)),
    "sparse": lambda rng, y: (
        rng.exponential(1 + y[:, None], (len(y), 12)) * (rng.random((len(y), 12)) < 0.03)
    ),
    "counts": lambda rng, y: rng.poisson(0.05 + 0.1 * y[:, None], (len(y), 12)),
    "one-hot": make_one_hot,
    "noisy one-hot": lambda rng, y: make_one_hot(rng, y) + rng.normal(0, 0.01, (len(y), 12)),
    "unequal scales": lambda rng, y: rng.normal(size=(len(y), 12)) * 1000.0 ** y[:, None],
}


@pytest.mark.parametrize("n_rows", [200, 3000])
@pytest.mark.parametrize("distribution", VALID_DATA_GENERATORS)
def test_outlier_detection_keeps_valid_data(rng, distribution, n_rows):
    y = np.arange(n_rows) % 2
    X = VALID_DATA_GENERATORS[distribution](rng, y)
    assert_allclose(gqda.fit(X, y).means, [X[::2].mean(0), X[1::2].mean(0)], atol=1e-9)


@pytest.mark.parametrize("distribution", VALID_DATA_GENERATORS)
def test_outlier_detection_does_not_warn_on_valid_data_exceeding_sample(rng, distribution):
    y = np.arange(30_000) % 2
    X = VALID_DATA_GENERATORS[distribution](rng, y)
    model = update_in_chunks(X, y, sample_size=2000).fit()
    assert compute_error_rate(model, X, y) < 0.49


@ignore_outlier_warning
def test_outlier_detection_rarely_drops_pareto_tails(rng):
    y = np.arange(100_000) % 2
    n_exact_fits = 0
    for _ in range(10):
        X = rng.pareto(1.16, (100_000, 5)) * (1 + y[:, None])
        means = update_in_chunks(X, y, sample_size=5000).fit().means
        n_exact_fits += np.allclose(means, [X[::2].mean(0), X[1::2].mean(0)])
    assert n_exact_fits >= 9  # the gap test has a significance level of 1%


# Extreme values that carry information


@pytest.mark.parametrize("kind", ["shifted rows", "numeric code"])
def test_outlier_detection_keeps_distant_subpopulation(rng, kind):
    y = np.arange(5000) % 5
    X = rng.normal(size=(5000, 6)) + 3 * np.eye(6)[y]
    is_distant = (y == 1) & (rng.random(5000) < 0.3)
    if kind == "shifted rows":
        X[is_distant] += 30
    else:
        X[is_distant, 2] = 999
    model = gqda.fit(X[:1000], y[:1000])
    assert np.mean(model.predict(X[is_distant]) == 1) > 0.99


@tuned_methods
def test_outlier_detection_keeps_small_distant_mode(rng, method):
    X, X_test = rng.normal(size=(2, 2000, 3)) + 100 * np.outer(np.arange(2000) < 100, [0, 1, 0])
    model = gqda.fit(X, method=method)
    assert np.mean(model.typicality(X_test[:100]) < 0.01) < 0.25


@tuned_methods
@pytest.mark.parametrize("n_rows", [1000, 20_000])
def test_outlier_detection_keeps_saturated_values_of_fault_class(rng, method, n_rows):
    def draw_readings():
        X = rng.normal(size=(n_rows, 20))
        is_fault = np.arange(n_rows) % 50 == 0
        X[is_fault, rng.integers(20, size=is_fault.sum())] = 1023
        return X, is_fault

    model = gqda.fit(*draw_readings(), method)
    X_test, is_fault = draw_readings()
    assert model.predict(X_test[is_fault]).mean() >= (1 if n_rows > 1000 else 0.6)
    assert model.predict(X_test[~is_fault]).mean() < 0.001


@every_interface
@pytest.mark.parametrize("kind", ["amount", "all columns", "varied"])
def test_outlier_detection_keeps_extreme_values_of_fraud_class(rng, fit, kind):
    def draw_transactions():
        y = np.arange(10_000) % 50 == 0
        X = rng.normal(size=(10_000, 6)) + y[:, None]
        is_extreme = y & (rng.random(10_000) < 0.08)
        X[:, 0] = 50 + 10 * X[:, 0]
        if kind == "varied":
            X[is_extreme] += 1000 * rng.normal(size=(is_extreme.sum(), 6))
        else:
            X[is_extreme, : 1 if kind == "amount" else 6] = 5000
        return X, y, is_extreme

    X, y, _ = draw_transactions()
    model = fit(X, y)
    X_test, y_test, is_extreme = draw_transactions()
    assert model.predict(X_test[is_extreme]).all()
    assert compute_error_rate(model, X_test, y_test) < y_test.mean()


def test_outlier_detection_keeps_rare_target_encoded_levels(rng):
    positive_rates = np.r_[rng.uniform(0.045, 0.055, 20), 0.5, 0.7, 0.9]
    levels = rng.choice(23, (2, 10_000), p=np.r_[[0.97 / 20] * 20, [0.01] * 3])
    X, X_test = positive_rates[levels, None]
    y, y_test = (rng.random(levels.shape) < positive_rates[levels]).astype(int)
    priors = np.bincount(y) / len(y)
    prior_log_loss = -np.log(priors[y_test]).mean()
    assert compute_log_loss(gqda.fit(X, y), X_test, y_test) < prior_log_loss - 0.02
