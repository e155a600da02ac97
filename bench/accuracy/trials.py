"""Fitting and evaluating disturbed data sets, for `robustness` and `ablation`."""

import warnings
import zlib
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

import gqda
from bench.accuracy.disturbances import DISTURBANCES
from bench.common.datasets import MAX_SMALL_ROWS, Split, load_dataset, make_splits
from bench.common.metrics import (
    compute_error_and_log_loss,
    compute_false_alarm_rate,
    compute_one_class_auc,
)

DEVELOPMENT_SETS = [
    "breast_cancer",
    "cells",
    "digits",
    "ionosphere",
    "letter",
    "segment",
    "sonar",
    "vehicle",
]
METRIC_NAMES = ["error", "log loss", "optimism", "false alarms"]
MAX_TRAINING_ROWS = 3000
MAX_TEST_ROWS = 2000
FALSE_ALARM_LEVEL = 0.01
STREAM_CHUNK_COUNT = 7


@cache
def load_truncated_splits(data_directory, dataset_name):
    """Return three splits of a small data set or one of a large one, truncated to fit quickly."""
    X, y = load_dataset(data_directory, dataset_name)
    return [
        Split(
            split.X_train[:MAX_TRAINING_ROWS],
            split.y_train[:MAX_TRAINING_ROWS],
            split.X_test[:MAX_TEST_ROWS],
            split.y_test[:MAX_TEST_ROWS],
        )
        for split in make_splits(X, y, split_count=3 if len(X) <= MAX_SMALL_ROWS else 1)
    ]


def generate_trials(disturbance_name, parameter, data_directory, dataset_name):
    """Yield a `Trial` for each split of a data set, seeded by the names and by `parameter`."""
    seed = zlib.crc32(f"{disturbance_name} {parameter} {dataset_name}".encode())
    rng = np.random.default_rng(seed)
    for split in load_truncated_splits(data_directory, dataset_name):
        yield DISTURBANCES[disturbance_name].apply(rng, split, parameter)


def fit_model(arguments, method="auto", sample_size=None):
    """Return the model for the `gqda.fit` `arguments`, fitted on one BLAS thread without warnings.

    `method` applies unless `arguments` has its own; "one-class" fits auto to class 0. If
    `sample_size` is given, the rows are streamed through a `Statistics` with that sample size.
    """
    if method == "one-class":
        arguments = _select_class_zero(arguments)
        method = "auto"
    arguments = {"method": method} | arguments
    with warnings.catch_warnings(action="ignore", category=UserWarning), threadpool_limits(1):
        if sample_size is None:
            return gqda.fit(**arguments)
        return _fit_stream(sample_size, **arguments)


def _select_class_zero(arguments):
    """Return the `gqda.fit` `arguments` restricted to the rows of class 0, without labels."""
    is_member = arguments["y"] == 0
    row_argument_names = {"X", "sample_weight", "groups"} & arguments.keys()
    selected = {name: arguments[name][is_member] for name in row_argument_names}
    return arguments | selected | {"y": None, "priors": None}


def _fit_stream(
    sample_size, X, y, method, sample_weight=None, groups=None, nan_policy="raise", **options
):
    """Fit as `gqda.fit` does, but from `STREAM_CHUNK_COUNT` chunks."""
    arrays = {"X": X, "y": y, "sample_weight": sample_weight, "groups": groups}
    statistics = gqda.Statistics(sample_size)
    for rows in np.array_split(np.arange(len(X)), STREAM_CHUNK_COUNT):
        chunk = {name: values[rows] for name, values in arrays.items() if values is not None}
        statistics.update(**chunk, nan_policy=nan_policy)
    return statistics.fit(method, **options)


def evaluate_model(model, X_test, y_test):
    """Return an array of the metrics in `METRIC_NAMES`.

    The error of a one-class model is 1 − AUC. The rows of a class that `model` lacks count as
    correctly classified.
    """
    if len(model.classes) == 1:
        is_member = y_test == 0
        auc = compute_one_class_auc(model, X_test, is_member)
        p_values = model.typicality(X_test)[is_member, 0]
        return np.array([1 - auc, 0, 0, np.mean(p_values < FALSE_ALARM_LEVEL)])
    is_known = np.isin(y_test, model.classes)
    X_test = X_test[is_known]
    y_test = y_test[is_known]
    # leave_one_out_error assumes the training class proportions and the default priors.
    default_model = model.with_priors(None)
    row_weights = default_model.priors[y_test] / np.bincount(y_test)[y_test]
    optimism = row_weights @ (default_model.predict(X_test) != y_test) - model.leave_one_out_error
    error, log_loss = is_known.mean() * np.array(compute_error_and_log_loss(model, X_test, y_test))
    false_alarm_rate = compute_false_alarm_rate(model, X_test, y_test, FALSE_ALARM_LEVEL)
    return np.array([error, log_loss, optimism, false_alarm_rate])
