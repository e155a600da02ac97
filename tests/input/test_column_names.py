"""Matching of columns by name."""

import dask.dataframe as dd
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.containers import NAMES, REORDERED_NAMES, to_data_array, to_dicts
from support.entry_points import get_core_model

import gqda


def test_predict_matches_reordered_columns(fit, compute_expected, clean_data, interface):
    frame = pd.DataFrame(clean_data[0], columns=NAMES)
    model = fit(frame, clean_data[1])
    assert get_core_model(model).feature_names == ("a", "b", "c")
    if interface == "sklearn":
        with pytest.raises(ValueError, match="same order"):
            model.predict(frame[["c", "a", "b"]])
    else:
        assert_allclose(
            model.predict_proba(frame[["c", "a", "b"]]), compute_expected(*clean_data), atol=1e-9
        )
    with pytest.raises(ValueError, match=r"(?s)missing.*\bb\b"):
        model.predict(frame[["a", "c"]])
    with pytest.raises(ValueError, match="extra"):
        model.predict(frame.assign(extra=1.0))


def test_model_matches_integer_and_string_names(clean_data):
    X, y = clean_data
    frame = pd.DataFrame(X, columns=[7, 3, 5])
    model = gqda.fit(frame, y)
    assert model.feature_names == (7, 3, 5)
    assert_array_equal(model.scores(frame[[3, 5, 7]]), model.scores(X))
    assert_allclose(model.scores(frame[[3, 5, 7]].iloc[9]), model.scores(X[9]))
    assert_allclose(model.scores(pd.Series(X[9])), model.scores(X[9]))
    reversed_frame = pd.DataFrame(X, columns=[2, 1, 0])
    assert_allclose(gqda.fit(reversed_frame, y).scores(pd.Series(X[9, ::-1])), model.scores(X[9]))
    named_model = gqda.fit(pl.DataFrame(X, NAMES), y)
    for reordered in (
        pl.DataFrame(X, NAMES)[["c", "a", "b"]],
        pa.table(dict(zip(NAMES, X.T, strict=True))).select([2, 0, 1]),
    ):
        assert_array_equal(named_model.scores(reordered), model.scores(X))
    with pytest.raises(ValueError, match=r"missing value.*column 3"):
        model.predict(frame[[7, 5]].iloc[9])
    with pytest.raises(ValueError, match="repeated column names: 3"):
        model.predict(frame[[7, 3, 3, 5]])


def test_unmatchable_names_raise(frame, y, model):
    class UnknownFrame:
        columns = REORDERED_NAMES

        def __array__(self, dtype=None, copy=None):
            return frame[REORDERED_NAMES].to_numpy()

    square = to_data_array(frame[:3])
    for Z, message in (
        (dd.from_pandas(frame, 2), "lazy.*gqda.dask"),
        (pl.from_pandas(frame).lazy(), "lazy.*collect"),
        (UnknownFrame(), "cannot read by name"),
        (iter(to_dicts(frame)), "must be an array or a data frame"),
        (square.T, "missing: 'a', 'b', 'c'"),
        ([frame.iloc[0], [0, 0, 0]], "Some rows of X have names"),
        ([frame.iloc[0], pd.Series([0, 0, 0])], "unexpected: 0, 1, 2"),
        ({"a": frame.a, "b": frame.b[::-1], "c": frame.c}, "another order"),
        ({"a": frame.a, "b": 0, "c": frame.c}, "one shape"),
        (pa.table([[0]] * 4, [*NAMES, "b"]), "repeated column names: 'b'"),
        ([pd.Series([0] * 4, [*NAMES, "b"])], "repeated column names: 'b'"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            model.predict(Z)
    with pytest.raises(ValueError, match="no feature names"):
        gqda.fit(frame.to_numpy(), y, "plugin").predict({"a": 0, "b": 0, "c": 0})
    with pytest.raises(TypeError, match="y is lazy"):
        gqda.fit(frame, dd.from_pandas(pd.Series(y), 2))
