"""`Statistics`: chunking, merging, and the bounded sample."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import references
from support.references import METHODS, get_method_options

import gqda


@pytest.fixture
def weighted_data(rng):
    """Rows, labels and weights: 5,000 distinct rows and 2,000 duplicates, sorted by class."""
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 4, 3), 5000)
    rows = np.r_[np.arange(5000), rng.integers(5000, size=2000)]
    rows = rows[np.argsort(-y[rows], kind="stable")]
    return X[rows], np.array(["a", "bb", "ccc"])[y[rows]], rng.integers(3, size=7000)


@pytest.mark.parametrize("method", METHODS)
def test_statistics_fit_is_invariant_to_chunking(weighted_data, rng, method):
    X, y, weights = weighted_data
    expected = gqda.fit(X, y, method, sample_weight=weights, **get_method_options(method))
    streamed = gqda.Statistics()
    for rows in np.split(np.arange(7000), [0, 1, 3, 3, 2500, 6990]):
        assert streamed.update(X[rows], y[rows].tolist(), weights[rows]) is streamed
    chunks = np.array_split(rng.permutation(7000), 9)
    shards = [gqda.Statistics().update(X[rows], y[rows], weights[rows]) for rows in chunks]
    for statistics in (
        streamed,
        sum(shards),
        sum(shards[5:]) + gqda.Statistics() + sum(shards[:5]),
    ):
        model = pickle.loads(pickle.dumps(statistics)).fit(method, **get_method_options(method))
        assert_array_equal(model.classes, expected.classes, strict=True)
        assert_allclose(model.counts, expected.counts)
        assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-9)


def test_statistics_add_does_not_mutate_operands(clean_data):
    X, y = clean_data
    a = gqda.Statistics().update(X[:150], y[:150])
    b = gqda.Statistics().update(X[150:], y[150:])
    original_pickle = pickle.dumps((a, b))
    (a + b).update(X, y).fit()
    (gqda.Statistics() + a).update(X, y)
    assert pickle.dumps((a, b)) == original_pickle


def test_statistics_failed_update_leaves_state_unchanged(clean_data):
    X, y = clean_data
    statistics = gqda.Statistics().update(X, y)
    original_pickle = pickle.dumps(statistics)
    for chunk in (
        (np.r_[X, [[0, np.nan, 0]]], np.r_[y, 5]),
        (X[:, :2], y),
        (X, y.astype(str)),
        (X, y, -np.ones(200)),
        (X * 1e200, y),
    ):
        with pytest.raises((ValueError, TypeError)):
            statistics.update(*chunk)
        assert pickle.dumps(statistics) == original_pickle


def test_statistics_pickle_size_is_bounded(rng):
    statistics = gqda.Statistics(sample_size=50)
    pickle_sizes = []
    for _ in range(20):
        statistics.update(rng.normal(size=(500, 3)), rng.integers(2, size=500))
        pickle_sizes.append(len(pickle.dumps(statistics)))
    assert max(pickle_sizes) < min(pickle_sizes) + 200
    assert "holding 50 raw rows" in repr(statistics)


def test_statistics_sample_retains_rare_class(rng):
    X = rng.normal(size=(50_000, 2))
    y = np.arange(50_000) < 30
    X[y] += 5
    statistics = gqda.Statistics(sample_size=100).update(X, y)
    model = statistics.fit(priors="uniform")
    assert model.predict([[5, 5], [0, 0]]).tolist() == [True, False]
    assert np.bincount(statistics.__getstate__()["sample"]["rows"]["codes"]).tolist() == [70, 30]


def test_statistics_without_sample_fits_only_fixed_rules(clean_data):
    X, y = clean_data
    moments_only = gqda.Statistics(sample_size=0).update(X, y)
    assert X[5].tobytes() not in pickle.dumps(moments_only)
    assert moments_only.fit("plugin").method == "plugin"
    for statistics in (moments_only, moments_only + gqda.Statistics().update(X, y)):
        with pytest.raises(ValueError, match="sample_size=0"):
            statistics.fit()


def test_statistics_matches_columns_by_name(clean_data):
    X, y = clean_data
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    head = frame[:120]
    tail = frame[120:][["c", "a", "b"]]
    expected = gqda.fit(frame, y).predict_proba(frame)
    first = gqda.Statistics().update(head, y[:120])
    merged = first + gqda.Statistics().update(tail, y[120:])
    for statistics in (merged, first.update(tail, y[120:])):
        assert_allclose(statistics.fit().predict_proba(frame), expected, atol=1e-9)


def test_statistics_constant_column_stays_constant_across_chunks(clean_data):
    X, y = clean_data
    statistics = gqda.Statistics()
    for rows in np.array_split(np.arange(200), 7):
        statistics.update(np.c_[X, np.full(200, 0.1)][rows], y[rows])
    with pytest.raises(gqda.SingularCovarianceError, match="constant in column 3"):
        statistics.fit("plugin")
