"""Columns whose cells are vectors give the result of the stacked array."""

import array

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gqda
from gqda._input import as_table
from gqda.sklearn import QDAClassifier

WIDTH = 4


def to_arrow(cells, arrow_type=None):
    return pa.array(cells, arrow_type or pa.list_(pa.float64()))


def to_fixed_size(cells):
    return to_arrow(cells, pa.list_(pa.float32(), WIDTH))


def to_objects(cells, convert):
    return pd.Series([None if cell is None else convert(cell) for cell in cells], dtype=object)


# Each creates a column from a list of lists, in which None is a null cell.
VARIABLE_LENGTH_CONVERTERS = {
    "pandas, arrays": lambda cells: to_objects(cells, np.array),
    "pandas, lists": lambda cells: to_objects(cells, list),
    "pandas, array.array": lambda cells: to_objects(cells, lambda cell: array.array("d", cell)),
    "pandas, Arrow": lambda cells: to_arrow(cells).to_pandas(types_mapper=pd.ArrowDtype),
    "NumPy objects": lambda cells: to_objects(cells, np.array).to_numpy(),
    "Arrow list": to_arrow,
    "Arrow large list": lambda cells: to_arrow(cells, pa.large_list(pa.float32())),
    "Arrow, chunked and sliced": lambda cells: pa.chunked_array(
        [to_arrow([[9.0], *cells[:7]])[1:], to_arrow(cells[7:])]
    ),
    "polars List": lambda cells: pl.Series(cells, dtype=pl.List(pl.Float64)),
}
COLUMN_CONVERTERS = VARIABLE_LENGTH_CONVERTERS | {
    "Arrow FixedSizeList": to_fixed_size,
    "Arrow FixedShapeTensor": lambda cells: pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.float32(), [WIDTH]), to_fixed_size(cells)
    ),
    "polars Array": lambda cells: pl.Series(cells, dtype=pl.Array(pl.Float32, WIDTH)),
}


def make_frame(kind, column, age):
    constructor = {"Arrow": pa.table, "polars": pl.DataFrame}.get(
        kind.split()[0].strip(","), pd.DataFrame
    )
    return constructor({"age": age, "embedding": column})


@pytest.fixture
def data(rng):
    y = np.arange(120) % 2
    X = np.round(8 * rng.normal(size=(120, 1 + WIDTH)) * (1 + y[:, None])) / 8  # exact in float32
    return X, y


def fit_with_each_interface(X, y):
    yield gqda.fit(X, y, "plugin")
    yield (gqda.Statistics().update(X, y) + gqda.Statistics()).fit("plugin")
    yield QDAClassifier("plugin").fit(X, y)
    yield QDAClassifier("plugin").partial_fit(X, y)


@pytest.mark.parametrize("kind", COLUMN_CONVERTERS)
def test_vector_column_has_one_row_per_cell(kind, data):
    X = data[0][:, 1:]
    y = data[1]
    column = COLUMN_CONVERTERS[kind](X.tolist())
    reference = gqda.fit(X, y, "plugin")
    for fitted in fit_with_each_interface(column, y):
        assert_allclose(fitted.predict_proba(column), reference.predict_proba(X))
    square = COLUMN_CONVERTERS[kind](X[:WIDTH].tolist())  # whose transpose has the same shape
    assert_allclose(reference.typicality(square), reference.typicality(X[:WIDTH]))
    assert_array_equal(as_table(column).read(5, 60), X[5:60])
    assert reference.predict_proba(column[:0]).shape == (0, 2)


@pytest.mark.parametrize("kind", COLUMN_CONVERTERS)
def test_frame_expands_vector_column_into_features(kind, data):
    X, y = data
    frame = make_frame(kind, COLUMN_CONVERTERS[kind](X[:, 1:].tolist()), X[:, 0])
    reference = gqda.fit(X, y, "plugin")
    for fitted in fit_with_each_interface(frame, y):
        assert_allclose(fitted.predict_proba(frame), reference.predict_proba(X))
    model = gqda.fit(frame, y, "plugin")
    assert model.feature_names == ("age", *(f"embedding[{j}]" for j in range(WIDTH)))
    for fitted in (model, reference):
        assert fitted.predict(frame[:0]).shape == (0,)


@pytest.mark.parametrize("kind", COLUMN_CONVERTERS)
def test_null_cell_is_vector_of_missing_values(kind, data):
    X, y = data
    cells = X[:, 1:].tolist()
    model = gqda.fit(X, y, "plugin")
    cells[0] = cells[9] = None
    X[[0, 9], 1:] = np.nan
    frame = make_frame(kind, COLUMN_CONVERTERS[kind](cells), X[:, 0])
    assert_allclose(model.scores(frame, nan_policy="omit"), model.scores(X, nan_policy="omit"))
    with pytest.raises(ValueError, match=r"missing value.*row 0, column 'embedding\[0\]'"):
        model.predict(frame)


@pytest.mark.parametrize("kind", [*VARIABLE_LENGTH_CONVERTERS, "list"])
def test_unequal_length_error_names_row(kind, data):
    X, y = data
    cells = X.tolist()
    cells[31].append(cells[32].pop())  # the total length is unchanged
    with pytest.raises(ValueError, match=r"row 31 has (length )?6.* row 0 has (length )?5"):
        gqda.fit(VARIABLE_LENGTH_CONVERTERS.get(kind, list)(cells), y)


@pytest.mark.parametrize("scalar_row", [0, 59])
@pytest.mark.parametrize("container", ["series", "object array", "frame"])
def test_scalar_cell_error_names_row(data, container, scalar_row):
    X, y = data
    cells = to_objects(X.tolist(), np.array)
    cells[scalar_row] = 0.5
    cells[7] = None
    rows = {"series": cells, "object array": cells.to_numpy(), "frame": cells.to_frame("v")}
    subject = "Column 'v' of X" if container == "frame" else "X"
    message = (
        rf"^{subject} must not mix vectors and scalars, but row {scalar_row} holds the scalar 0\.5 "
        rf"and row {int(scalar_row == 0)} holds a vector of length 5"
    )
    for fit in (gqda.fit, QDAClassifier().fit):
        with pytest.raises(ValueError, match=message):
            fit(rows[container], y)
    with pytest.raises(ValueError, match=message):
        gqda.fit(X, y, "plugin").predict(rows[container])


def test_vector_in_series_of_features_is_reported_as_column(data):
    X, y = data
    model = gqda.fit(pd.DataFrame(X[:, :2], columns=["a", "b"]), y, "plugin")
    with pytest.raises(ValueError, match=r"columns of X .* 'a' has \(\) and 'b' has \(2,\)"):
        model.predict(pd.Series({"a": 1.0, "b": [2.0, 3.0]}))


ALL_NULL_MESSAGE = r"Column 'embedding' was read as scalars.*all null in the first chunk.*of NaN"


@pytest.mark.parametrize("has_null_cell", [False, True])
@pytest.mark.parametrize("convert", [pd.DataFrame, list], ids=["frame", "records"])
def test_all_null_first_chunk_error_names_cause_and_remedy(data, convert, has_null_cell):
    X, y = data
    null_chunk = convert([{"age": age, "embedding": None} for age in X[:, 0]])
    records = [{"age": row[0], "embedding": row[1:]} for row in X.tolist()]
    if has_null_cell:
        records[3]["embedding"] = None
    chunk = convert(records)
    null_statistics = gqda.Statistics().update(null_chunk, y, nan_policy="omit")
    with pytest.raises(ValueError, match=ALL_NULL_MESSAGE):
        null_statistics.update(chunk, y, nan_policy="omit")
    estimator = QDAClassifier(nan_policy="omit").partial_fit(null_chunk, y)
    with pytest.raises(ValueError, match=ALL_NULL_MESSAGE):
        estimator.partial_fit(chunk, y)
    statistics = gqda.Statistics().update(chunk, y, nan_policy="omit")
    for operands in ([null_statistics, statistics], [statistics, null_statistics]):
        with pytest.raises(ValueError, match=ALL_NULL_MESSAGE):
            sum(operands)


@pytest.mark.parametrize("remedy", ["vectors of NaN", "fixed-size dtype"])
def test_remedies_for_all_null_first_chunk_work(data, remedy):
    X, y = data
    if remedy == "vectors of NaN":
        null_cells = [np.full(WIDTH, np.nan)] * len(y)
    else:
        dtype = pd.ArrowDtype(pa.list_(pa.float64(), WIDTH))
        null_cells = pd.Series([None] * len(y), dtype=dtype)
    statistics = gqda.Statistics()
    for cells in (null_cells, list(X[:, 1:])):
        statistics.update(pd.DataFrame({"age": X[:, 0], "embedding": cells}), y, nan_policy="omit")
    assert statistics.feature_names == ("age", *(f"embedding[{j}]" for j in range(WIDTH)))
    assert_array_equal(statistics.counts, [120, 120])


def test_all_null_variable_length_column_error_names_remedy():
    with pytest.raises(ValueError, match=r"holds no vector.*fixed-size dtype"):
        gqda.Statistics().update(pa.table({"v": to_arrow([None] * 4)}), nan_policy="omit")


def test_records_expand_vector_field(data):
    X, y = data
    records = [{"age": row[0], "embedding": row[1:]} for row in X.tolist()]
    structured = np.array(
        [(row[0], row[1:]) for row in X], [("age", float), ("embedding", float, WIDTH)]
    )
    frame = pd.DataFrame(records)
    columns = {"age": X[:, 0], "embedding": X[:, 1:]}
    expected = gqda.fit(X, y, "plugin").predict_proba(X)
    for rows in (records, structured, columns, pd.Series(records), pl.Series(records)):
        model = gqda.fit(rows, y, "plugin")
        assert_allclose(model.predict_proba(rows), expected)
    for row in (records[3], structured[3], frame.iloc[3]):
        assert_allclose(model.predict_proba(row), expected[3])
    marginal = model.predict_proba([X[3, 0], *[np.nan] * WIDTH], nan_policy="omit")
    for row in ({"age": X[3, 0]}, {"age": X[3, 0], "embedding": None}):
        assert_allclose(model.predict_proba(row, nan_policy="omit"), marginal)
        assert_allclose(model.predict_proba([row], nan_policy="omit"), [marginal])
    vector_model = gqda.fit(frame[["embedding"]], y, "plugin")
    assert_allclose(vector_model.scores({"embedding": X[3, 1:]}), vector_model.scores(X[3, 1:]))


@pytest.mark.parametrize("short_first", [False, True])
def test_short_vector_raises_under_omit(data, short_first):
    X, y = data
    model = gqda.fit({"embedding": X}, y, "plugin")
    records = [{"embedding": X[0].tolist()}] * (not short_first) + [{"embedding": [0.0] * 3}]
    for Z in (records, records[-1]):
        with pytest.raises(ValueError, match=r"embedding.* length 3"):
            model.predict(Z, nan_policy="omit")


@pytest.mark.parametrize("kind", ["pandas, lists", "Arrow list", "polars List"])
def test_text_vectors_raise(kind):
    cells = [["1", "2"]] * 4
    constructor = {"pandas, lists": pd.Series, "Arrow list": pa.array, "polars List": pl.Series}[
        kind
    ]
    with pytest.raises(TypeError, match="text"):
        gqda.fit(constructor(cells), [0, 0, 1, 1])


@pytest.mark.parametrize("columns", ["embedding", ["age", "embedding"]])
def test_dask_reads_vector_column_from_parquet(data, tmp_path, columns):
    X, y = data
    table = pa.table({"age": X[:, 0], "embedding": X[:, 1:].tolist(), "label": y})
    for index, (start, stop) in enumerate([(0, 0), (0, 50), (50, 120)]):
        pq.write_table(table[start:stop], tmp_path / f"{index}.parquet")
    dask_frame = dd.read_parquet(tmp_path)
    X = X[:, columns == "embedding" :]
    model = gqda.dask.fit(dask_frame[columns], dask_frame.label, "plugin")
    expected = gqda.fit(X, y, "plugin").predict_proba(X)
    assert_allclose(gqda.dask.predict_proba(model, dask_frame[columns]).compute(), expected)
