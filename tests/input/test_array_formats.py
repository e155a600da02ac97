"""Dtypes, memory layouts and leading axes of X."""

import dask.array as da
import jax
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support.containers import NAMES, REORDERED_NAMES, mask_nan, with_explicit_byte_order
from support.entry_points import (
    compute_reference_probabilities,
    get_core_model,
    get_scoring_methods,
)
from support.references import METHODS, get_method_options

import gqda
import gqda.dask
from gqda.sklearn import QDAClassifier


def make_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


ARRAY_CONVERTERS = {
    "uint8": lambda X: (10 * X + 100).astype(np.uint8),
    "int64": lambda X: (1000 * X).astype(np.int64),
    "bool": lambda X: X > 0.5,
    "float16": lambda X: X.astype(np.float16),
    "long double": lambda X: X.astype(np.longdouble),
    "list": lambda X: X.tolist(),
    "objects": lambda X: X.astype(object),
    "Fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda X: X.astype(">f8"),
    "read-only": make_read_only,
    "nothing masked": lambda X: np.ma.array(X, mask=False),
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES),
    "pandas, integer names": lambda X: pd.DataFrame(X, columns=[7, 3, 5]),
    "pandas, mixed": lambda X: pd.DataFrame(
        {"a": X[:, 0].astype("f"), "b": X[:, 1] > 0, "c": (9 * X[:, 2]).astype(int)}
    ),
    "pandas, nullable": lambda X: pd.DataFrame((9 * X).round(), columns=NAMES).astype(
        {"a": "Int64", "b": "Float32"}
    ),
    "pandas, Arrow": lambda X: pd.DataFrame(X, columns=NAMES).astype("float64[pyarrow]"),
    "polars": lambda X: pl.DataFrame(X, NAMES),
    "polars, mixed": lambda X: pl.DataFrame(
        {"a": X[:, 0], "b": X[:, 1] > 0, "c": (9 * X[:, 2]).astype(int)}
    ),
    "Arrow": lambda X: pa.table(dict(zip(NAMES, X.T, strict=True))),
}


@pytest.mark.parametrize("kind", ARRAY_CONVERTERS)
def test_dtype_and_layout_match_float64_array(fit, compute_expected, clean_data, kind):
    X = ARRAY_CONVERTERS[kind](clean_data[0])
    y = clean_data[1]
    values = np.array(X, dtype=float)
    assert_allclose(fit(X, y).predict_proba(X), compute_expected(values, y), atol=1e-9)
    assert_array_equal(np.array(X, dtype=float), values)


def test_memmap_matches_array(fit, compute_expected, clean_data, tmp_path):
    np.save(tmp_path / "X.npy", clean_data[0])
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_allclose(
        fit(X, clean_data[1]).predict_proba(X), compute_expected(*clean_data), atol=1e-9
    )


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


DTYPE_CONVERTERS = {
    "bfloat16": lambda X: X.astype(ml_dtypes.bfloat16),
    "bfloat16, list of rows": lambda X: list(X.astype(ml_dtypes.bfloat16)),
    "bfloat16, JAX": lambda X: jax.numpy.asarray(X, "bfloat16"),
    "bfloat16, Dask": lambda X: da.from_array(X.astype(ml_dtypes.bfloat16), 64),
    "bfloat16, series": lambda X: pd.Series(list(X.astype(ml_dtypes.bfloat16))),
    "float8": lambda X: X.astype(ml_dtypes.float8_e4m3fn),
    "Int128": lambda X: pl.from_numpy(X).cast(pl.Int128),
    "Int128, arrays": lambda X: pl.Series(X).cast(pl.Array(pl.Int128, 3)),
    "Decimal": lambda X: pl.from_numpy(X).cast(pl.Decimal(20, 3)),
    "DLPack": DLPackOnly,
}


@pytest.mark.parametrize("kind", DTYPE_CONVERTERS)
def test_extension_dtypes_match_reference(kind, frame, y):
    X = frame.round().to_numpy()  # small integers are exact in every such type
    rows = DTYPE_CONVERTERS[kind](X)
    expected = compute_reference_probabilities(frame.round(), y)
    for fitted in (
        gqda.fit(rows, y, "plugin"),
        gqda.Statistics().update(rows, y).fit("plugin"),
        QDAClassifier("plugin").fit(rows, y),
    ):
        assert_allclose(fitted.predict_proba(rows), expected, atol=1e-6)


def test_explicit_byte_order_in_every_argument(kernel, frame, y, model):
    X = frame.to_numpy()
    factors = np.linalg.cholesky(model.covariances)
    explicit = [
        with_explicit_byte_order(array.copy())
        for array in (X, model.means, factors, np.empty((200, 2)))
    ]
    assert_allclose(gqda.linalg.squared_mahalanobis(*explicit), model.squared_mahalanobis(X))
    assert_allclose(
        gqda.linalg.cholesky(with_explicit_byte_order(model.covariances.copy()), True), factors
    )
    assert_allclose(gqda.linalg.log_det(explicit[2]), model.log_dets)
    weighted = gqda.fit(
        explicit[0],
        with_explicit_byte_order(y * 1.0),
        sample_weight=with_explicit_byte_order(np.ones(200)),
    )
    assert_allclose(weighted.predict_proba(explicit[0][0]), gqda.fit(X, y).predict_proba(X[0]))


@pytest.mark.parametrize("method", METHODS)
def test_outputs_keep_leading_axes(frame, y, method):
    model = gqda.fit(frame, y, method, **get_method_options(method))
    cube = np.ascontiguousarray(frame).reshape(10, 20, 3)
    bands = {name: cube[..., NAMES.index(name)] for name in REORDERED_NAMES}
    dataset = xr.Dataset({name: (("y", "x"), band) for name, band in bands.items()})
    named_inputs = (
        bands,
        dataset.assign(a=dataset.a.T),
        dataset.to_dataarray("band").transpose(..., "band"),
        np.rec.fromarrays(list(bands.values()), names=REORDERED_NAMES),
        [frame[REORDERED_NAMES if i % 2 else NAMES][20 * i : 20 * i + 20] for i in range(10)],
        [list(frame[REORDERED_NAMES][20 * i : 20 * i + 20].itertuples(False)) for i in range(10)],
    )
    for score in get_scoring_methods(model):
        flat = score(frame)
        expected = flat.reshape(10, 20, *flat.shape[1:])
        for Z in (cube, cube.tolist(), np.asfortranarray(cube), mask_nan(cube), *named_inputs):
            assert_allclose(score(Z), expected, atol=1e-12)
        assert_allclose(score(cube[None, 2:9, ::3]), expected[None, 2:9, ::3], atol=1e-12)
        assert score(cube[:, :0]).shape == expected[:, :0].shape
    assert repr(model.explain(cube)).startswith(f"row 0, 0\n{model.explain(cube[0, 0])}")
    dask_X = da.from_array(cube, (4, 7, 2))
    assert_array_equal(gqda.dask.predict(model, dask_X).compute(), model.predict(cube))
    assert_allclose(gqda.dask.predict_proba(model, dask_X).compute(), model.predict_proba(cube))
    cube[3, 4, 1] = np.nan
    with pytest.raises(ValueError, match=r"row \(3, 4\), column 1"):
        model.predict(cube)
    with pytest.raises(ValueError, match="2-D"):
        gqda.fit(cube, y)


def test_squared_mahalanobis_writes_3d_input_to_strided_out(rng):
    cube = rng.normal(size=(4, 5, 3))
    out = np.empty((5, 4)).T
    assert gqda.linalg.squared_mahalanobis(cube, np.zeros(3), np.eye(3), out) is out
    assert_allclose(out, (cube**2).sum(-1))


def test_predict_on_zero_rows(fit, clean_data, interface):
    model = fit(*clean_data)
    empty = clean_data[0][:0]
    if interface == "sklearn":
        with pytest.raises(ValueError, match="0 sample"):
            model.predict(empty)
    else:
        assert model.predict(empty).shape == (0,)
        assert model.predict_proba(empty).shape == (0, 2)
    assert get_core_model(model).explain(pd.DataFrame(empty)).distance.shape == (0, 2)
