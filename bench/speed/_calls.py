"""The estimators and method calls that `overhead` and `threads` both measure."""

from functools import partial

import numpy as np
import pandas

from bench.benchmarks.synthetic import add_heavy_tails, make_feature_names, make_problem
from gqda.sklearn import QDAClassifier

FIT_METHODS = ["plugin", "auto"]
SCORING_METHODS = [
    "predict",
    "scores",
    "squared_mahalanobis",
    "typicality",
    "log_density",
    "explain",
    "contributions",
]


def make_frame(X):
    """Return X, (n, p), as a pandas frame with the columns of `make_feature_names`."""
    return pandas.DataFrame(X, columns=make_feature_names(X.shape[1]))


def fit_named_estimator(method, n_features, n_classes, n_test_rows):
    """Return a `QDAClassifier` fitted to a frame of heavy-tailed rows, and an array X_test."""
    X, y, X_test = make_problem(n_features, n_classes, n_test_rows)
    return QDAClassifier(method).fit(make_frame(add_heavy_tails(X)), y), X_test


def bind_scoring_methods(model, X_test):
    """Return `SCORING_METHODS` of `model`, and `predict` with costs, bound to X_test, by name."""
    costs = 1 + np.add.outer(model.classes, model.classes) % 3 - np.eye(len(model.classes))
    functions = {name: partial(getattr(model, name), X_test) for name in SCORING_METHODS}
    return {"costs": partial(model.predict, X_test, costs)} | functions
