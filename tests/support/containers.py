"""Converters from pandas frames and NumPy arrays to every supported container."""

import collections
import ctypes
import dataclasses
import decimal
import io
import multiprocessing
import sqlite3
import sys
import types
from contextlib import closing

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
import xarray as xr
from scipy import sparse

NAMES = ["a", "b", "c"]
REORDERED_NAMES = ["c", "a", "b"]


class SparkRow(tuple):
    """A stand-in for `pyspark.sql.Row`."""

    def __new__(cls, **fields):
        row = super().__new__(cls, fields.values())
        row.__fields__ = list(fields)
        return row


def to_dicts(frame):
    return to_arrow(frame).to_pylist()


def to_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)  # NaN becomes null


def round_trip_parquet(table):
    pq.write_table(table, file := io.BytesIO())
    return pq.read_table(file)


def make_record_converter(make_class):
    def convert(frame):
        record_class = make_class("Row", list(frame))
        return [record_class(**row) for row in to_dicts(frame)]

    return convert


def to_database_rows(frame):
    with closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("rows", database, index=False)
        database.row_factory = sqlite3.Row
        return database.execute("select * from rows").fetchall()


def to_data_array(frame):
    return xr.DataArray(frame.to_numpy(), {"band": list(frame)}, ["row", "band"])


def to_decimal(value):
    return None if np.isnan(value) else decimal.Decimal(f"{value:.2f}")


def with_explicit_byte_order(X):
    """View `X` with a dtype that states the native byte order as "<" or ">", not "="."""
    return X.view(X.dtype.newbyteorder("<" if sys.byteorder == "little" else ">"))


def make_unaligned(X):
    unaligned_copy = np.zeros(X.nbytes + 1, np.uint8)[1:].view(X.dtype).reshape(X.shape)
    unaligned_copy[...] = X
    return unaligned_copy


def round_trip_matlab(X):
    scipy.io.savemat(file := io.BytesIO(), {"X": X})
    return scipy.io.loadmat(file)["X"]


def mask_nan(X):
    return np.ma.array(np.nan_to_num(X), mask=np.isnan(X))


# Each converts a pandas frame, and replaces NaN with the container's own null.
FRAME_CONVERTERS = {
    "pandas": lambda frame: frame,
    "pandas, nullable": lambda frame: frame.astype({"a": "Float32", "b": "Float64"}),
    "pandas, Arrow": lambda frame: frame.astype("float64[pyarrow]"),
    "pandas, objects": lambda frame: frame.astype(object).where(frame.notna(), None),
    "pandas, sparse": lambda frame: frame.astype({"b": "Sparse[float]"}),
    "pandas, categorical": lambda frame: frame.astype({"b": "category"}),
    "pandas, Arrow categorical": lambda frame: to_arrow(frame.astype({"b": "category"})).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "polars": lambda frame: pl.from_pandas(frame),
    "polars, decimal": lambda frame: pl.from_pandas(frame).cast({"b": pl.Decimal(9, 2)}),
    "Arrow": to_arrow,
    "Arrow, chunked": lambda frame: pa.concat_tables([to_arrow(frame[:1]), to_arrow(frame[1:])]),
    "Arrow, categorical": lambda frame: to_arrow(frame.astype({"b": "category"})),
    "Arrow, decimal": lambda frame: to_arrow(frame.assign(b=frame.b.map(to_decimal))),
}


RECORD_CONVERTERS = {
    "polars struct": lambda frame: pl.from_pandas(frame).to_struct(),
    "Arrow batch": lambda frame: to_arrow(frame).to_batches()[0],
    "Arrow stream": lambda frame: to_arrow(frame).to_reader(30),
    "Arrow struct": lambda frame: to_arrow(frame).to_struct_array().chunk(0),
    "Arrow struct, chunked": lambda frame: to_arrow(frame).to_struct_array(30),
    "dicts": to_dicts,
    "dicts, each in its own order": lambda frame: [
        dict(sorted(row.items(), reverse=i % 2)) if i else row
        for i, row in enumerate(to_dicts(frame))
    ],
    "dicts with no key for null": lambda frame: [
        {name: value for name, value in row.items() if value is not None} for row in to_dicts(frame)
    ],
    "mappings": lambda frame: tuple(map(types.MappingProxyType, to_dicts(frame))),
    "dict of lists": lambda frame: to_arrow(frame).to_pydict(),
    "dict of series": lambda frame: dict(frame.items()),
    "dict of Arrow categoricals": lambda frame: dict(
        zip(frame, to_arrow(frame.astype("category")).columns, strict=True)
    ),
    "series": lambda frame: [row for _, row in frame.iterrows()],
    "named tuples": make_record_converter(collections.namedtuple),
    "deque": lambda frame: collections.deque(frame.itertuples(index=False)),
    "dataclasses": make_record_converter(dataclasses.make_dataclass),
    "Spark rows": lambda frame: [SparkRow(**row) for row in to_dicts(frame)],
    "database rows": to_database_rows,
    "structured": lambda frame: np.asarray(frame.to_records(index=False)),
    "structured, masked": lambda frame: np.ma.array(
        frame.fillna(0).to_records(index=False), mask=frame.isna().to_records(index=False).tolist()
    ),
    "structured rows": lambda frame: list(frame.to_records(index=False)),
    "DataArray": to_data_array,
    "DataArray rows": lambda frame: list(to_data_array(frame)),
    "Dataset": lambda frame: frame.to_xarray(),
}


NAMED_CONVERTERS = FRAME_CONVERTERS | RECORD_CONVERTERS


# Each converts a NumPy array.
UNNAMED_CONVERTERS = {
    "loadmat": round_trip_matlab,
    "explicit byte order, float32": lambda X: with_explicit_byte_order(X.astype(np.float32)),
    "explicit byte order, unaligned": lambda X: with_explicit_byte_order(make_unaligned(X)),
    "ctypes": lambda X: (ctypes.c_double * 3 * len(X)).from_buffer_copy(X.tobytes()),
    "RawArray": lambda X: np.asarray(multiprocessing.RawArray("d", X.ravel())).reshape(X.shape),
    "masked rows": lambda X: [X[0].tolist(), *mask_nan(X[1:])],
    "bare DataArray": xr.DataArray,
    "Dask array": da.from_array,
    "polars series of arrays": pl.Series,
    "csr_matrix": sparse.csr_matrix,
    **{
        kind: lambda X, kind=kind: sparse.csr_array(X).asformat(kind)
        for kind in ("csr", "csc", "coo", "lil", "dok", "bsr")
    },
}


ALL_CONVERTERS = NAMED_CONVERTERS | {
    kind: lambda frame, convert=convert: convert(np.ascontiguousarray(frame[NAMES]))
    for kind, convert in UNNAMED_CONVERTERS.items()
}


# Each converts a dict of scalars.
SINGLE_RECORD_CONVERTERS = {
    "dict": dict,
    "mapping": types.MappingProxyType,
    "named tuple": lambda row: collections.namedtuple("Row", row)(**row),
    "dataclass": lambda row: dataclasses.make_dataclass("Row", row)(**row),
    "Spark row": lambda row: SparkRow(**row),
    "series": pd.Series,
    "structured": lambda row: pd.DataFrame([row]).to_records(index=False)[0],
    "DataArray": lambda row: xr.DataArray(pd.Series(row)),
    "Dataset": xr.Dataset,
}
