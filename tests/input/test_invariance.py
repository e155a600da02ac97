"""Invariance to the scale, offset and row order of X, for every method and interface."""

import numpy as np
from numpy.testing import assert_allclose
from sklearn import datasets
from support.entry_points import get_core_model


def test_fit_is_invariant_to_column_scale(fit, compute_expected, clean_data):
    for X, y, scales in (
        (*clean_data, [1e-8, 1, 1e8]),
        (*datasets.load_iris(return_X_y=True), 0.01),
        (*datasets.load_breast_cancer(return_X_y=True), np.geomspace(1e-5, 1e5, 30)),
    ):
        assert_allclose(
            fit(X * scales, y).predict_proba(X * scales), compute_expected(X, y), atol=1e-6
        )


def test_fit_is_invariant_to_offset(fit, compute_expected, clean_data):
    X, y = clean_data
    assert_allclose(fit(X + 1e9, y).predict_proba(X + 1e9), compute_expected(X, y), atol=1e-5)


def test_float32_with_large_offset_keeps_precision(fit, compute_expected, rng):
    y = np.repeat([0, 1], 100_000)
    X = (rng.normal(size=(200_000, 3)) * (1 + y[:, None]) + 1e4).astype(np.float32)
    model = fit(X, y)
    assert_allclose(model.predict_proba(X[:99]), compute_expected(X, y, X[:99]), atol=1e-9)
    assert_allclose(get_core_model(model).means[1], X[100_000:].mean(0, dtype=float), rtol=1e-13)


def test_fit_is_invariant_to_row_order(fit, compute_expected, clean_data, rng):
    X, y = clean_data
    order = rng.permutation(200)
    assert_allclose(fit(X[order], y[order]).predict_proba(X), compute_expected(X, y), atol=1e-9)
