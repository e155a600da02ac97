"""Single records, and records with absent fields."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.containers import SINGLE_RECORD_CONVERTERS
from support.entry_points import get_scoring_methods

import gqda
from gqda.sklearn import QDAClassifier


@pytest.mark.parametrize("kind", SINGLE_RECORD_CONVERTERS)
def test_single_record_matches_1d_array(kind, frame, y, model):
    convert = SINGLE_RECORD_CONVERTERS[kind]
    row = {"c": 0.5, "a": 2, "b": -1.0}
    for method in get_scoring_methods(model):
        assert_allclose(method(convert(row)), method(np.array([2, -1, 0.5])), atol=1e-12)
        assert np.shape(method(convert(row))) == np.shape(method(np.zeros(3)))
    with pytest.raises(ValueError, match=r"NaN.*column 'b'"):
        model.predict(convert(row | {"b": None}))
    with pytest.raises(ValueError, match="missing: 'b'; unexpected: 'd'"):
        model.predict(convert({"c": 0, "a": 0, "d": 0}))
    with pytest.raises(TypeError, match=r"Column 'b' of X.*text.*Encode"):
        model.predict(convert(row | {"b": "1.5"}))
    with pytest.raises(ValueError, match="2D array"):
        QDAClassifier("plugin").fit(frame, y).predict(convert(row))


@pytest.mark.parametrize("kind", ["dict", "mapping", "named tuple", "dataclass", "series"])
def test_absent_field_is_missing_value(kind, frame, y, model):
    record = SINGLE_RECORD_CONVERTERS[kind]({"c": 0.5, "a": 2.0})
    expected = model.predict_proba([2.0, np.nan, 0.5], nan_policy="omit")
    assert_allclose(model.predict_proba(record, nan_policy="omit"), expected)
    assert_allclose(model.predict_proba([record] * 2, nan_policy="omit"), [expected] * 2)
    with pytest.raises(ValueError, match=r"missing value.*column 'b'.*omit"):
        model.predict(record)
    with pytest.raises(ValueError, match="missing: 'b'; unexpected: 'B'"):
        model.predict(
            SINGLE_RECORD_CONVERTERS[kind]({"c": 0.5, "a": 2.0, "B": 1.0}), nan_policy="omit"
        )
    estimator = QDAClassifier(nan_policy="omit").fit(frame, y)
    assert_allclose(
        estimator.predict_proba([record]), estimator.predict_proba([{"a": 2, "b": None, "c": 0.5}])
    )
    statistics = gqda.Statistics().update(frame, y).update([record], [0], nan_policy="omit")
    assert_array_equal(statistics.counts, [101, 100])


def test_empty_record_predicts_priors_but_frame_requires_all_columns(frame, model):
    assert_allclose(model.predict_proba({}, nan_policy="omit"), model.priors)
    assert_allclose(model.predict_proba([{}], nan_policy="omit"), [model.priors])
    for Z in (frame[["a", "c"]], dict(frame[["a", "c"]].items())):
        with pytest.raises(ValueError, match="missing: 'b'"):
            model.predict(Z, nan_policy="omit")


def test_series_with_default_index_matches_by_position(frame, model):
    rows = frame.to_numpy()
    assert_array_equal(model.scores(list(map(pd.Series, rows))), model.scores(rows))
    assert_array_equal(model.scores(rows.view(np.matrix)), model.scores(rows))
