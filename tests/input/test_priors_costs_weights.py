"""The arguments priors, costs and sample_weight."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support.containers import SINGLE_RECORD_CONVERTERS
from support.entry_points import COSTS

import gqda


def test_priors_are_normalized_and_matched_to_classes(fit, compute_expected, clean_data):
    X, y = clean_data
    expected = compute_expected(X, y, priors=[0.25, 0.75])
    assert_allclose(fit(X, y, priors=[2, 6]).predict_proba(X), expected, atol=1e-9)
    by_label = pd.Series({1: 6, 0: 2})
    assert_allclose(fit(X, y, priors=by_label).predict_proba(X), expected, atol=1e-9)
    by_position = fit(X, y + 5, priors=pd.Series([2, 6]))
    assert_allclose(by_position.predict_proba(X), expected, atol=1e-9)
    assert (fit(X, y, priors=[0, 1]).predict(X) == 1).all()


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_priors_match_dates_in_any_unit(frame, y, unit):
    days = np.array(["2020-01-01", "2021-01-01"], "M8[D]")
    model = gqda.fit(frame, days.astype(f"M8[{unit}]")[y], "plugin")
    for keys in (model.classes, days, days.tolist(), pd.to_datetime(days)):
        priors = {keys[1]: 3, keys[0]: 1}
        assert_allclose(model.with_priors(priors).priors, [0.25, 0.75])
        assert_allclose(model.with_priors(pd.Series(priors)).priors, [0.25, 0.75])
    assert_allclose(model.with_priors(pd.Series([1, 3])).priors, [0.25, 0.75])
    with pytest.raises(ValueError, match="one entry for each class"):
        model.with_priors({days[0]: 1, datetime.datetime(2021, 1, 1, 12): 1})


def test_priors_and_costs_match_by_label(frame, y):
    model = gqda.fit(frame, np.array(["p", "q"])[y], "plugin")
    for convert in SINGLE_RECORD_CONVERTERS.values():
        assert_allclose(model.with_priors(convert({"q": 3, "p": 1})).priors, [0.25, 0.75])
    costs = pd.DataFrame(COSTS, ["p", "q"], ["p", "q"]).iloc[::-1, ::-1]
    assert_array_equal(model.predict(frame, xr.DataArray(costs)), model.predict(frame, COSTS))
    with pytest.raises(ValueError, match="costs names the classes in another order"):
        model.predict(frame, pl.from_pandas(costs))


def test_cost_frame_is_reordered_by_label(clean_data):
    X, y = clean_data
    model = gqda.fit(X, np.array(["a", "b"])[y])
    expected = model.predict(X, costs=[[0, 1], [50, 0]])
    for costs in (
        pd.DataFrame([[50, 0], [0, 1]], index=["b", "a"], columns=["a", "b"]),
        pd.DataFrame([[0, 50], [1, 0]], index=["b", "a"], columns=["b", "a"]),
        pd.DataFrame([[0, 1], [50, 0]]),
    ):
        assert_array_equal(model.predict(X, costs=costs), expected)
    with pytest.raises(ValueError, match=r"costs.*entries for 'a', 'c'"):
        model.predict(X, costs=pd.DataFrame(np.eye(2), index=["a", "c"]))


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ([[0, -1], [1, 0]], "negative"),
        ([[0, np.nan], [1, 0]], "NaN"),
        (np.zeros((2, 2)), "zero"),
        ([1, 2], "shape"),
    ],
)
def test_invalid_costs_raise(clean_data, costs, message):
    with pytest.raises(ValueError, match=f"costs.*{message}"):
        gqda.fit(*clean_data, "plugin").predict(clean_data[0], costs=costs)


@pytest.mark.parametrize("factor", [1, 1e-170, 1e170])
def test_weights_are_scale_invariant_and_zero_drops_row(
    fit, compute_expected, clean_data, rng, factor, interface
):
    X, y = clean_data
    weights = rng.uniform(0.5, 2, 200)
    padded = np.r_[np.full((70, 3), 1e9), X], np.r_[np.arange(70) % 3, y]
    model = fit(*padded, sample_weight=np.r_[np.zeros(70), weights] * factor)
    expected = compute_expected(X, y, sample_weight=weights)
    if interface == "sklearn":  # the estimator keeps a class with zero weight
        expected = np.c_[expected, np.zeros(200)]
    assert_allclose(model.predict_proba(X), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("priors", [-1, 2], "negative"),
        ("priors", [np.nan, 1], "NaN"),
        ("priors", [0, 0], "all zero"),
        ("priors", [1, 1, 1], "shape"),
        ("priors", {0: 1, 2: 1}, "each class"),
        ("priors", "equal", "uniform"),
        ("sample_weight", -np.ones(200), "negative"),
        ("sample_weight", np.full(200, np.nan), "NaN"),
        ("sample_weight", np.zeros(200), "all zero"),
        ("sample_weight", np.ones(199), "199"),
        ("sample_weight", np.full(200, 1e308), "Scale it down"),
    ],
)
def test_invalid_priors_and_weights_raise(fit, clean_data, argument, value, message):
    with pytest.raises(ValueError, match=f"{argument}.*{message}"):
        fit(*clean_data, **{argument: value})
