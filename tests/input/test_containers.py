"""Every container at every entry point: columns match by name, and nulls are missing values."""

import decimal
import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.containers import (
    ALL_CONVERTERS,
    FRAME_CONVERTERS,
    NAMED_CONVERTERS,
    NAMES,
    REORDERED_NAMES,
    UNNAMED_CONVERTERS,
)
from support.entry_points import (
    compute_reference_probabilities,
    get_scoring_methods,
    make_fit_functions,
)

import gqda
import gqda.dask
from gqda._input import containers
from gqda.sklearn import QDAClassifier


@pytest.mark.parametrize("kind", ALL_CONVERTERS)
def test_container_at_every_entry_point(kind, frame, y, model, frame_reader):
    convert = ALL_CONVERTERS[kind]
    expected = compute_reference_probabilities(frame, y)
    rows = frame.to_numpy()
    incomplete = frame.mask(np.outer(np.arange(200) == 42, [False, True, False]))
    missing_message = r"missing value \(NaN\) at row 42, column " + (
        "'b'" if kind in NAMED_CONVERTERS else "1"
    )
    for fit in make_fit_functions(frame, y):
        fitted = fit(convert(frame[REORDERED_NAMES]))
        assert kind in UNNAMED_CONVERTERS or sorted(fitted.feature_names) == NAMES
        assert_allclose(fitted.predict_proba(frame), expected, atol=1e-12)
        with pytest.raises(ValueError, match=missing_message):
            fit(convert(incomplete[REORDERED_NAMES]))
    for method in get_scoring_methods(model):
        assert_allclose(method(convert(frame[REORDERED_NAMES])), method(rows), atol=1e-12)
        with pytest.raises(ValueError, match=missing_message):
            method(convert(incomplete[REORDERED_NAMES]))

    estimator = QDAClassifier("plugin").fit(convert(frame), y)
    assert list(getattr(estimator, "feature_names_in_", [])) == NAMES * (kind in NAMED_CONVERTERS)
    assert_allclose(estimator.predict_proba(convert(frame)), expected, atol=1e-12)
    with pytest.raises(ValueError, match=missing_message):
        estimator.predict(convert(incomplete))
    if kind in FRAME_CONVERTERS:
        with pytest.raises(ValueError, match="same order"):
            estimator.predict(convert(frame[REORDERED_NAMES]))
    else:
        assert_allclose(
            estimator.predict_proba(convert(frame[REORDERED_NAMES])), expected, atol=1e-12
        )

    means = frame[REORDERED_NAMES][:2]
    parametric_model = gqda.Model.from_parameters(convert(means), [np.eye(3)] * 2)
    assert parametric_model.feature_names == (
        tuple(REORDERED_NAMES) if kind in NAMED_CONVERTERS else None
    )
    assert_allclose(np.diag(parametric_model.squared_mahalanobis(frame[:2])), 0)

    if kind.startswith("pandas") and kind != "pandas, objects":  # Dask converts objects to strings
        dask_X = dd.from_pandas(convert(frame[REORDERED_NAMES]), 3)
        assert_allclose(
            gqda.dask.fit(dask_X, y, "plugin").predict_proba(frame), expected, atol=1e-12
        )
        assert_allclose(gqda.dask.predict_proba(model, dask_X).compute(), expected, atol=1e-12)
        with pytest.raises(ValueError, match=missing_message):
            gqda.dask.predict(model, dd.from_pandas(convert(incomplete), 3)).compute()


@pytest.mark.parametrize("kind", [*FRAME_CONVERTERS, "structured", "Arrow struct, chunked", "csc"])
def test_table_reads_row_range(kind, frame, frame_reader):
    table = containers.as_table(ALL_CONVERTERS[kind](frame))
    assert_array_equal(table.read(25, 70), frame[25:70])


@pytest.mark.parametrize("kind", ["pandas", "polars", "Arrow", "dicts", "polars struct", "series"])
@pytest.mark.parametrize("dtype", ["string", "category"])
def test_text_column_error_names_column_and_remedy(kind, dtype, frame, y):
    X = NAMED_CONVERTERS[kind](frame.assign(b=pd.Series(["1", "2"] * 100, dtype=dtype)))
    for fit in make_fit_functions(frame, y):
        with pytest.raises(TypeError, match=r"Column 'b' of X.*text.*OneHotEncoder"):
            fit(X)


@pytest.mark.parametrize("kind", ["pandas", "polars", "Arrow"])
def test_frame_rejects_dates_and_matrices_and_accepts_nullable_columns(
    kind, frame, y, frame_reader
):
    with pytest.raises(TypeError, match=r"Column 'b' of X.*dates"):
        gqda.fit(NAMED_CONVERTERS[kind](frame.assign(b=pd.Timestamp("2020-01-01"))), y)
    with pytest.raises(TypeError, match="Column 'b' of X"):
        gqda.fit(NAMED_CONVERTERS[kind](frame.assign(b=[[[1.0, 2.0]]] * 200)), y)
    for dtype in ("boolean", "Int8"):
        flags = pd.Series(frame.b > 0, dtype=dtype)
        fitted = gqda.fit(NAMED_CONVERTERS[kind](frame.assign(b=flags)), y, "plugin")
        assert_allclose(fitted.means[:, 1], (frame.b > 0).groupby(y).mean())
        with pytest.raises(ValueError, match=r"NaN.* row 7, column 'b'"):
            fitted.predict(NAMED_CONVERTERS[kind](frame.assign(b=flags.mask(flags.index == 7))))


def test_all_null_categorical_is_missing(model):
    nulls = pa.array([None], pa.float64()).dictionary_encode()
    with pytest.raises(ValueError, match=r"NaN.* row 0, column 'b'"):
        model.predict(pa.table({"a": [0], "b": nulls, "c": [0]}))


def test_decimal_and_categorical_columns_are_numeric(clean_data):
    X = clean_data[0].round(1)
    y = clean_data[1]
    frame = pd.DataFrame(
        {
            "a": [decimal.Decimal(str(v)) for v in X[:, 0]],
            "b": pd.Categorical(X[:, 1]),
            "c": X[:, 2],
        }
    )
    original = frame.copy()
    assert_allclose(gqda.fit(frame, y).predict_proba(frame), gqda.fit(X, y).predict_proba(X))
    pd.testing.assert_frame_equal(frame, original)


def test_narwhals_is_not_imported_without_a_frame():
    code = """
import sys, gqda
rows = [{"a": a} for a in (0, 1, 5, 7)]
model = gqda.fit(rows, list("ppqq"), "plugin", sample_weight=(1, 1, 1, 1))
print(model.predict({"a": 6}), model.predict([[0]]), "narwhals" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "q ['p'] False\n"
