"""Data generators and helpers for the tests of fitting to imperfect training data.

Those tests check a few cases of each disturbance; bench.accuracy.robustness covers the parameter
ranges on real datasets. Any unexpected warning fails a test.
"""

import pickle

import numpy as np
import pytest
from sklearn.model_selection import train_test_split

import gqda
from support.interfaces import (
    compute_error_rate,
    merge_chunk_statistics,
    take_true_class,
    update_in_chunks,
)

tuned_methods = pytest.mark.parametrize("method", ["auto", "mixture"])
every_accumulator = pytest.mark.parametrize(
    "accumulate", [update_in_chunks, merge_chunk_statistics]
)
ignore_outlier_warning = pytest.mark.filterwarnings("ignore:X holds .* outlier")


def make_two_classes(rng, rows_per_class=100, n_features=3):
    """Return rows and labels: class 0 from N(0, I), followed by class 1 from N(1.5, 4I)."""
    shape = (rows_per_class, n_features)
    X = np.r_[rng.normal(size=shape), rng.normal(1.5, 2, shape)]
    return X, np.repeat([0, 1], rows_per_class)


def make_two_class_test_set():
    """Return 10,000 rows and labels from `make_two_classes`, independent of the `rng` fixture."""
    return make_two_classes(np.random.default_rng(1), rows_per_class=5000)


def make_spherical_classes(rng, means, class_sizes):
    """Return rows and labels: `class_sizes[k]` rows of N(means[k], I) for each class k.

    `means` has shape (K, p). A scalar `class_sizes` applies to every class.
    """
    y = np.arange(len(means)).repeat(class_sizes)
    return means[y] + rng.normal(size=(len(y), means.shape[1])), y


def split_dataset(load_dataset):
    """Return X, y, X_test and y_test: a stratified 70/30 split of a scikit-learn dataset."""
    X, y = load_dataset(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
    return X, y, X_test, y_test


def compute_false_alarm_rate(model, X_test, y_test):
    """Return the fraction of `X_test` whose typicality for its true class is below 0.01."""
    return np.mean(take_true_class(model.typicality(X_test), y_test) < 0.01)


def evaluate_models(models, X_test, y_test):
    """Return the mean test error of `models`, and the mean of their leave-one-out estimates."""
    test_errors = [compute_error_rate(model, X_test, y_test) for model in models]
    return np.mean(test_errors), np.mean([model.leave_one_out_error for model in models])


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def fit_pickled_stream(X, y, sample_size, merge=False):
    """Fit to five chunks under nan_policy="omit", pickling the statistics before the fit.

    With `merge`, each chunk has its own `Statistics`, and the fit uses their sum.
    """
    chunks = [(X[indices], y[indices]) for indices in np.array_split(np.arange(len(y)), 5)]
    if merge:
        shards = [
            gqda.Statistics(sample_size).update(*chunk, nan_policy="omit") for chunk in chunks
        ]
        return sum(copy_by_pickling(shards)).fit()
    statistics = gqda.Statistics(sample_size)
    for chunk in chunks:
        statistics.update(*chunk, nan_policy="omit")
    return copy_by_pickling(statistics).fit()
