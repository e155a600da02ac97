"""A package's typed use of gqda, which passes mypy --strict."""

from collections.abc import Iterable
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import gqda

type Floats = NDArray[np.float64]


def train_model(
    chunks: Iterable[tuple[Floats, NDArray[np.intp]]], method: gqda.Method
) -> gqda.Model:
    statistics = gqda.Statistics(sample_size=0)
    for X, y in chunks:
        statistics.update(X, y)
    return statistics.fit(method, correction="exact", priors="uniform")


def compute_outlier_scores(model: gqda.Model, X: Floats) -> Floats:
    factors = gqda.linalg.cholesky(model.covariances)
    distances = assert_type(gqda.linalg.squared_mahalanobis(X, model.means, factors), NDArray[Any])
    return distances.min(axis=1)


def export_graph(model: gqda.Model) -> None:
    print(gqda.onnx.export(model).producer_name)


case = gqda.datasets.make_case(2, n=100, p=10, rng=0)
model = assert_type(
    train_model([(case.X, case.y)], "generalized").with_priors({0: 1, 1: 3}), gqda.Model
)
assert_type(model.predict(case.X), NDArray[Any])
assert_type(gqda.linalg.log_det(np.eye(2)), NDArray[Any])
assert_type(model.explain(case.X).volume, Floats)
assert_type(gqda.fit(case.X, case.y).leave_one_out_error, float | None)
assert_type(gqda.theory.error_rates(case.means, case.covariances, 100).generalized, float)
print(compute_outlier_scores(model, case.X[:3]))
