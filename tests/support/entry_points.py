"""The public entry points that read X, behind common signatures, for the tests of input."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal

import gqda
import gqda.dask
from gqda.sklearn import QDAClassifier
from support.containers import NAMES
from support.references import has_covariances

COSTS = [[0, 1], [5, 0]]


def fit_with_statistics(X, y, method, sample_weight=None, **keywords):
    statistics = gqda.Statistics().update(X, y, sample_weight) + gqda.Statistics()
    return statistics.fit(method, **keywords)


def fit_with_sklearn(X, y, method, sample_weight=None, **keywords):
    return QDAClassifier(method, **keywords).fit(X, y, sample_weight)


def to_dask(X):
    """Convert `X` to a Dask collection, or skip the test if Dask has none for its type."""
    if isinstance(X, pd.DataFrame) and X.columns.is_unique:
        return dd.from_pandas(X, chunksize=max(70, len(X) // 3))
    if not isinstance(X, np.ndarray):
        pytest.skip("Dask has no such collection")
    return da.from_array(X, chunks=(max(70, len(X) // 3), *[2] * (X.ndim - 1)), asarray=False)


class DaskClassifier:
    """`gqda.dask` behind the interface of a fitted estimator."""

    def __init__(self, X, y, method, **keywords):
        self.model_ = gqda.dask.fit(to_dask(X), y, method, **keywords)

    def predict(self, Z):
        return np.asarray(gqda.dask.predict(self.model_, to_dask(Z)).compute(scheduler="sync"))

    def predict_proba(self, Z):
        return np.asarray(
            gqda.dask.predict_proba(self.model_, to_dask(Z)).compute(scheduler="sync")
        )


# Each maps (X, y, method, **keywords) to an object with `predict` and `predict_proba`.
FIT_FUNCTIONS = {
    "core": gqda.fit,
    "statistics": fit_with_statistics,
    "sklearn": fit_with_sklearn,
    "dask": DaskClassifier,
}


def get_core_model(fitted):
    """Return the `gqda.Model` of a result of FIT_FUNCTIONS."""
    return getattr(fitted, "model_", fitted)


def make_fit_functions(frame, y):
    """Return functions from X to a model. The second reads `frame` first, with tiny weights."""
    return [
        lambda X: gqda.fit(X, y, "plugin"),
        lambda X: (
            gqda.Statistics().update(frame, y, np.full(200, 1e-30)).update(X, y).fit("plugin")
        ),
        lambda X: QDAClassifier("plugin").fit(X, y).model_,
        lambda X: QDAClassifier("plugin").partial_fit(X, y).model_,
    ]


def get_scoring_methods(model):
    """Return every function from rows to an array that `model` supports."""
    methods = [model.predict, model.predict_proba, model.predict_log_proba, model.scores]
    methods += [lambda Z: model.predict(Z, COSTS), lambda Z: model.explain(Z).distance]
    if model.screen_size:
        return [*methods, lambda Z: model.explain(Z).features]
    if has_covariances(model):
        means = pd.DataFrame(model.means, columns=NAMES)
        factors = np.linalg.cholesky(model.covariances)
        methods.append(lambda Z: gqda.linalg.squared_mahalanobis(Z, means, factors))
    return [*methods, model.squared_mahalanobis, model.typicality]


def compute_reference_probabilities(frame, y):
    """Compute plug-in QDA probabilities with SciPy, for classes 0 and 1 with equal priors."""
    class_frames = [frame[y == k] for k in (0, 1)]
    log_densities = [
        multivariate_normal(rows.mean(), rows.cov()).logpdf(frame) for rows in class_frames
    ]
    return softmax(np.transpose(log_densities), 1)
