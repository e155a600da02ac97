"""Errors for missing values, overflow, wrong shapes and wrong types."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.containers import NAMES
from support.entry_points import to_dask

import gqda
import gqda.dask
from gqda.sklearn import QDAClassifier


def inject_value(X, value, dtype=float):
    """Return a copy of `X` with `value` at [42, 1] and [43, 0]."""
    X = X.astype(dtype)
    X[[42, 43], [1, 0]] = value
    return X


MISSING_VALUE_CASES = {
    "NaN": lambda X: inject_value(X, np.nan),
    "infinity": lambda X: inject_value(X, -np.inf, np.float32),
    "None": lambda X: inject_value(X, None, object),
    "masked": lambda X: np.ma.masked_equal(inject_value(X, 99), 99),
    "pd.NA": lambda X: pd.DataFrame(inject_value(X, np.nan)).astype("Float64"),
    "null": lambda X: pl.DataFrame(inject_value(X, np.nan), NAMES).fill_nan(None),
}


@pytest.mark.parametrize("kind", MISSING_VALUE_CASES)
def test_non_finite_error_names_row_and_column(fit, clean_data, kind):
    X, y = clean_data
    invalid = MISSING_VALUE_CASES[kind](X)
    message = r"(NaN\)|infinity) at row 42, column (1|'b')"
    with pytest.raises(ValueError, match=message):
        fit(invalid, y)
    model = fit(pl.DataFrame(X, NAMES) if kind == "null" else X, y)
    with pytest.raises(ValueError, match=message):
        model.predict(invalid)


def test_distance_overflow_error_names_row(fit, clean_data):
    model = fit(*clean_data)
    assert model.predict(np.array([[1e6, 1e6, 1e6]])) == 1
    for magnitude in (1e200, -1e308):
        with pytest.raises(ValueError, match="too far from the classes at row 42"):
            model.predict_proba(inject_value(clean_data[0], magnitude))


@pytest.mark.parametrize("p", [1, 8])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_distant_row_does_not_default_to_first_class(kernel, rng, method, p, dtype):
    """With equal covariances, the score difference is lost to rounding long before overflow."""
    block = rng.integers(-8, 9, (64, p))
    model = gqda.fit(np.r_[block, block + 16, block - 16], np.repeat([0, 1, 2], 64), method)
    for magnitude in np.geomspace(1e3, 1e300, 100):
        try:
            row = np.full(p, magnitude)
            label = model.astype(dtype).predict(row)
        except ValueError as error:
            label = str(error)
        assert label != 0 or (method == "auto" and model._parameters.rule.tail_scales is not None)


def test_invalid_shapes_and_types_raise(fit, clean_data):
    X, y = clean_data
    for rows, labels, message in (
        (X, 0 * y, "one class"),
        (X, y[:-1], "199.*200"),
        (X[:, 0], y, "2-?D"),
        (X, np.c_[y, y], r"shape.*2\)"),
        (X.astype(str), y, "text|strings"),
        (X + 1j, y, "(?i)complex"),
        (pd.DataFrame(X).assign(note="1.5").rename(columns=str), y, "'note'.*text"),
        (X, X[:, 0], "continuous"),
        (X, [0] * 100 + ["a"] * 100, "mixes"),
        (X * [1, 1e150, 1], y, "column 1.*overflow"),
        (X * [1, 1e-170, 1], y, "column 1.*underflow"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            fit(rows, labels)
    with pytest.raises(ValueError, match=r"2 features.*3"):
        fit(X, y).predict(X[:, :2])


def test_common_mistakes_have_specific_errors(clean_data):
    X, y = clean_data
    estimator = QDAClassifier().fit(X, y)
    with pytest.raises(TypeError, match="pass its model_"):
        gqda.dask.predict(estimator, to_dask(X))
    with pytest.raises(ValueError, match="no feature names to match"):
        estimator.model_.predict([dict(zip(NAMES, X[0], strict=True))])
    with pytest.raises(ValueError, match="1-D X is one row"):
        gqda.fit(X[:, :1], y).predict(X[:, 0])
    with pytest.raises(ValueError, match="with weights"):
        gqda.fit(X, y, "plugin", sample_weight=np.r_[1000, np.ones(199)])
    with pytest.raises(ValueError, match="factors is upper triangular"):
        gqda.linalg.squared_mahalanobis(X, X[0], np.linalg.cholesky(np.cov(X.T)).T)
