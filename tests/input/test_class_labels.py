"""Class and group labels of every dtype and container."""

import enum
import io

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support.containers import round_trip_parquet, to_arrow
from support.entry_points import get_core_model

import gqda
import gqda.dask
from gqda.sklearn import QDAClassifier

LABELS_BY_DTYPE = {
    "strings": np.array(["no", "yes"]),
    "bytes": np.array([b"\xff", b"\xffyes"]),
    "objects": np.array(["né", "sí"], dtype=object),
    "bools": np.array([False, True]),
    "non-consecutive": np.array([-7, 100], dtype=np.int8),
    "uint64": np.array([2**64 - 2, 2**64 - 1], dtype=np.uint64),
    "integer-valued floats": np.array([-1.0, 3.0]),
}


@pytest.mark.parametrize("kind", LABELS_BY_DTYPE)
def test_label_dtype_survives_predict_and_save(fit, compute_expected, clean_data, kind, tmp_path):
    X, y = clean_data
    labels = LABELS_BY_DTYPE[kind]
    model = fit(X, labels[y])
    expected_labels = labels[compute_expected(X, y).argmax(1)]
    assert_array_equal(model.predict(X), expected_labels, strict=True)
    get_core_model(model).save(tmp_path / "model.npz")
    assert_array_equal(gqda.load(tmp_path / "model.npz").predict(X), expected_labels, strict=True)


@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_fit_accepts_label_containers(fit, compute_expected, clean_data):
    X, y = clean_data
    string_labels = np.array(["b", "c"])[y]
    expected_labels = np.array(["b", "c"])[compute_expected(X, y).argmax(1)].tolist()
    for labels in (
        pd.Series(pd.Categorical(string_labels, ["unused", "c", "b"])),
        pd.Series(string_labels, dtype="string[pyarrow]"),
        pl.Series(string_labels),
        string_labels[:, None],
        string_labels.tolist(),
    ):
        assert fit(X, labels).predict(X).tolist() == expected_labels


COLUMN_CONVERTERS = {
    "list": lambda series: to_arrow(series.to_frame()).column(0).to_pylist(),
    "pandas, categorical": lambda series: series.astype("category"),
    "pandas, Arrow categorical": lambda series: (
        to_arrow(series.astype("category").to_frame()).to_pandas(types_mapper=pd.ArrowDtype).v
    ),
    "polars": pl.from_pandas,
    "Arrow": pa.Array.from_pandas,
    "Arrow categorical": lambda series: pa.Array.from_pandas(series).dictionary_encode(),
    "Arrow categorical, chunked": lambda series: to_arrow(
        series.astype("category").to_frame()
    ).column(0),
    "Parquet": lambda series: round_trip_parquet(
        to_arrow(series.astype("category").to_frame())
    ).column(0),
    "DataArray": xr.DataArray,
    "DataArray, chunked": lambda series: xr.DataArray(series.to_numpy()).chunk(150),
}


@pytest.mark.parametrize("kind", COLUMN_CONVERTERS)
def test_labels_and_weights_in_every_column_container(kind, frame, y):
    convert = COLUMN_CONVERTERS[kind]
    null_mask = np.arange(200) == 9
    string_labels = pd.Series(np.array(["p", "q"])[y], name="v")
    weights = pd.Series(1.0 + y, name="v")
    for fit in (
        lambda y, weights: gqda.fit(frame, y, "plugin", sample_weight=weights),
        lambda y, weights: QDAClassifier("plugin").fit(frame, y, weights).model_,
        lambda y, weights: gqda.dask.fit(
            dd.from_pandas(frame, 3), y, "plugin", sample_weight=weights
        ),
    ):
        fitted = fit(convert(string_labels), convert(weights))
        assert fitted.classes.tolist() == ["p", "q"]
        assert_allclose(fitted.priors, [1 / 3, 2 / 3])
        with pytest.raises(ValueError, match=r"missing label.*row 9"):
            fit(convert(string_labels.mask(null_mask)), None)
        with pytest.raises(ValueError, match=r"sample_weight.*\[9\] is NaN"):
            fit(string_labels, convert(weights.mask(null_mask)))


def test_null_in_label_frame_raises(frame, y):
    labels = pd.DataFrame({"v": pd.Categorical.from_codes(np.r_[y[:-1], -1], ["p", "q"])})
    with pytest.raises(ValueError, match=r"missing label.*row 199"):
        gqda.fit(frame, round_trip_parquet(to_arrow(labels)))


def test_missing_label_error_names_row(fit, clean_data, interface):
    X, y = clean_data
    string_labels = np.array(["a", "b"], dtype=object)[y]
    null_mask = np.arange(200) == 9
    for labels in (
        np.where(null_mask, np.nan, y),
        np.where(null_mask, None, string_labels),
        np.where(null_mask, np.nan, string_labels).tolist(),
        pd.Series(y, dtype="Int64").mask(null_mask),
        pd.Series(string_labels, dtype="string").mask(null_mask),
        np.ma.array(y, mask=null_mask),
    ):
        with pytest.raises(ValueError, match=r"missing label.*row 9"):
            fit(X, labels)


Colour = enum.Enum("Colour", {"RED": "red", "GREEN": "green", "BLUE": "blue"}, type=str)


@pytest.mark.parametrize(
    "labels",
    [
        list(Colour),
        [1, 2**63 + 1, 2**63 + 2],
        [np.int64(-1), np.uint64(2**63 + 1), np.uint64(2**63 + 2)],
        [1.0, 2**53, 2**53 + 1],
        ["a", "a\0", "b"],
    ],
    ids=str,
)
def test_dtype_promotion_keeps_labels_distinct(labels):
    X = np.arange(30.0)[:, None] + np.repeat([[0], [100], [200]], 10, 0)
    y = []
    for label in labels:
        y += [label] * 10
    gqda.fit(X, y).save(file := io.BytesIO())
    for fitted in (
        gqda.fit(X, y, priors=dict.fromkeys(labels, 1)),
        gqda.load(file),
        gqda.Statistics().update(X[:10], y[:10]).update(X[10:], y[10:]).fit(),
        gqda.dask.fit(da.from_array(X, 10), y),
        QDAClassifier().fit(X, y, 2),
        QDAClassifier().partial_fit(X, y, classes=labels),
    ):
        assert fitted.predict(X).tolist() == y


def test_fit_accepts_int128_labels_and_weights(frame, y):
    labels = pl.Series([2**100 * int(label) for label in y], dtype=pl.Int128)
    weights = pl.Series(1 + y).cast(pl.Int128)
    model = gqda.fit(frame, labels, "plugin", sample_weight=weights)
    assert model.classes.tolist() == [0, 2**100]
    assert_allclose(model.priors, [1 / 3, 2 / 3])


@pytest.mark.parametrize("unit", ["D", "s", "us"])
def test_date_groups_are_independent_of_unit(frame, y, unit):
    groups = np.arange(200) // 5
    dates = np.datetime64("9999-12-31") - groups * np.timedelta64(10_000, "D")
    statistics = gqda.Statistics().update(frame[:102], y[:102], groups=dates[:102])
    statistics.update(frame[102:], y[102:], groups=pd.Series(dates[102:].astype(f"M8[{unit}]")))
    assert_allclose(statistics.fit().scores(frame), gqda.fit(frame, y, groups=groups).scores(frame))
    dates[7] = "NaT"
    with pytest.raises(ValueError, match=r"groups has a missing label.*row 7"):
        gqda.fit(frame, y, groups=dates)
