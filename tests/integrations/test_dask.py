"""`gqda.dask`, on the local schedulers and on a local cluster."""

import warnings

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support import references
from support.references import METHODS, get_method_options

import gqda
import gqda.dask


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "processes": True, "host": "127.0.0.1"}
    with (
        LocalCluster(**settings, dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def data(rng):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 5, 3), 3000)
    order = np.argsort(y)
    return X[order], np.array(["a", "b", "c"])[y[order]], rng.uniform(size=3000)


@pytest.mark.parametrize("method", METHODS)
def test_arrays_on_cluster_match_in_memory_fit(client, data, method):
    X, y, weights = data
    collection = da.from_array(X, chunks=(170, 2))
    model = gqda.dask.fit(
        collection,
        da.from_array(y, 999),
        method,
        sample_weight=weights,
        **get_method_options(method),
    )
    expected = gqda.fit(X, y, method, sample_weight=weights, **get_method_options(method))
    probabilities = gqda.dask.predict_proba(model, collection)
    labels = gqda.dask.predict(model, collection)
    assert (probabilities.shape, labels.shape, labels.dtype) == ((3000, 3), (3000,), y.dtype)
    assert_allclose(probabilities.compute(), expected.predict_proba(X), atol=1e-9)
    assert_array_equal(labels.compute(), expected.predict(X))


def test_frames_on_cluster_match_in_memory_fit(client, data):
    X, y, weights = data
    names = list("vwxyz")
    frame = pd.DataFrame(X, np.arange(3000) * 2, names).assign(label=y, weight=weights)
    collection = dd.from_pandas(frame, npartitions=7)
    collection = collection[collection.label != "a"]
    frame = frame[frame.label != "a"]  # leaves empty partitions
    model = gqda.dask.fit(collection[names], collection.label, sample_weight=collection.weight)
    expected = gqda.fit(frame[names], frame.label, sample_weight=frame.weight)
    probabilities = gqda.dask.predict_proba(model, collection[names[::-1]]).compute()
    assert probabilities.columns.tolist() == ["b", "c"]
    assert_allclose(probabilities, expected.predict_proba(frame[names]), atol=1e-9)
    labels = gqda.dask.predict(model, collection[names]).compute()
    assert_array_equal(labels.index, frame.index)
    assert labels.tolist() == expected.predict(frame[names]).tolist()
    unknown_lengths = collection[names].to_dask_array()
    known_lengths = da.from_array(X[1000:], (300, 5))
    for rows, column in (
        (unknown_lengths, collection.label),
        (unknown_lengths, y[1000:]),
        (known_lengths, collection.label),
    ):
        assert_allclose(
            gqda.dask.fit(rows, column, sample_weight=weights[1000:]).means, expected.means
        )
    unknown_lengths_model = gqda.dask.fit(
        unknown_lengths, collection.label.map_partitions(np.asarray), "plugin"
    )
    assert_array_equal(unknown_lengths_model.counts, [1000, 1000])


def test_fit_tasks_are_idempotent(data):
    """A scheduler that runs every task twice gets the same model."""
    import dask.local

    def run_tasks_twice(graph, keys, **keywords):
        def submit(function, *arguments):
            function(*arguments)
            return dask.local.synchronous_executor.submit(function, *arguments)

        return dask.local.get_async(submit, 1, graph, keys)

    X, y, _ = data
    with dask.config.set(scheduler=run_tasks_twice):
        model = gqda.dask.fit(da.from_array(X, (100, 5)), y)
    assert_array_equal(model.counts, [1000] * 3)


def test_scoring_is_lazy_and_errors_name_the_partition(data):
    X, y, _ = data
    model = gqda.fit(X, y, "plugin")
    X[1005, 2] = np.nan
    collection = gqda.dask.predict(model, da.from_array(X, (500, 5)))
    with pytest.raises(ValueError, match=r"partition 2: .*row 5, column 2"):
        collection.compute(scheduler="sync")


def test_fit_rejects_local_array_and_mismatched_partitions(data):
    X, y, _ = data
    with pytest.raises(TypeError, match="Dask array or data frame"):
        gqda.dask.fit(X, y)
    frame = dd.from_pandas(pd.DataFrame(X), npartitions=3)
    with pytest.raises(ValueError, match="partitioned like X"):
        gqda.dask.fit(frame, dd.from_pandas(pd.Series(y), npartitions=4))


@pytest.fixture
def shuffled_data(data):
    X, y, weights = data
    frame = pd.DataFrame(X, columns=list("vwxyz")).assign(label=y, weight=weights)
    frame = frame.sample(2000, random_state=0)
    return frame[list("vwxyz")], frame.label, frame.weight


@pytest.mark.parametrize("sort", [True, False])
def test_fit_aligns_local_series_by_index(shuffled_data, sort):
    X, y, weights = shuffled_data
    model = gqda.dask.fit(dd.from_pandas(X, 3, sort=sort), y, "plugin", sample_weight=weights[::-1])
    for mean, label in zip(model.means, "abc", strict=True):
        assert_allclose(mean, np.average(X[y == label], 0, weights[y == label]))


def test_fit_rejects_unalignable_labels(shuffled_data):
    X, y, _ = shuffled_data
    duplicate_index = X.index % 100
    for rows, labels in (
        (X, y.reset_index(drop=True)),
        (X, dd.from_pandas(y.reset_index(drop=True), 3)),
        (X, y.to_numpy()),
        (X[:-1], y[1:]),
        (X.set_axis(duplicate_index), y.set_axis(duplicate_index)),
    ):
        with pytest.raises(ValueError, match=r"y cannot be matched.*one pandas frame"):
            gqda.dask.fit(dd.from_pandas(rows, 3), labels)


def test_fit_aligns_by_position_when_partition_indexes_restart(shuffled_data, tmp_path):
    X, y, _ = shuffled_data
    dd.from_pandas(X, 3, sort=False).to_parquet(tmp_path, write_index=False)
    model = gqda.dask.fit(dd.read_parquet(tmp_path), y.reset_index(drop=True), "plugin")
    assert_allclose(model.means, X.groupby(y).mean())


@pytest.mark.parametrize("dtype", ["U", "S", "O"])
def test_string_predictions_write_to_parquet(shuffled_data, tmp_path, dtype):
    X, y, _ = shuffled_data
    model = gqda.fit(X, np.array(y.tolist(), dtype), "plugin")
    labels = gqda.dask.predict(model, dd.from_pandas(X, 3, sort=False))
    labels.to_frame("label").to_parquet(tmp_path)
    assert pd.read_parquet(tmp_path).label.tolist() == model.predict(X).tolist()


def test_fit_and_predict_accept_sparse_blocks(data):
    X, y, _ = data
    collection = da.from_array(X, (500, 5)).map_blocks(sparse.csr_matrix)
    model = gqda.dask.fit(collection, y, "plugin")
    assert_allclose(model.means, pd.DataFrame(X).groupby(y).mean())
    assert_array_equal(gqda.dask.predict(model, collection).compute(), model.predict(X))


@pytest.mark.parametrize("as_arrays", [(True, True), (True, False), (False, True), (False, False)])
def test_fit_reads_only_used_parquet_columns(data, tmp_path, monkeypatch, as_arrays):
    X, y, _ = data
    names = list("vwxyz")
    unused = dict.fromkeys(["unused_a", "unused_b", "unused_c", "unused_d", "unused_e"], 0.0)
    frame = pd.DataFrame(X, columns=names).assign(label=y, **unused)
    dd.from_pandas(frame, 12).to_parquet(tmp_path, write_index=False)
    collection = dd.read_parquet(tmp_path)
    columns_read = set()
    read_table = ArrowDatasetEngine._read_table

    def record_columns(*arguments, **keywords):
        table = read_table(*arguments, **keywords)
        columns_read.update(table.column_names)
        return table

    monkeypatch.setattr(ArrowDatasetEngine, "_read_table", record_columns)
    rows = collection[names].values if as_arrays[0] else collection[names]
    with warnings.catch_warnings(action="ignore"):  # Dask warns about arrays of strings
        labels = collection.label.values if as_arrays[1] else collection.label
    with dask.config.set(scheduler="synchronous"):  # in this process, which holds the patch
        model = gqda.dask.fit(rows, labels, "plugin")
    assert_allclose(model.means, frame[names].groupby(y).mean())
    assert columns_read == {*names, "label"}
