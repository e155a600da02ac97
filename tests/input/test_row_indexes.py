"""Arguments whose pandas or xarray indexes order the rows differently."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import gqda


def test_fit_rejects_reordered_index_and_ignores_unrelated_index(frame, y, model):
    labels = pd.Series(y)
    shuffled = frame.sample(frac=1, random_state=0)
    duplicate_index = np.r_[:100, :100]
    for X, y_argument in (
        (shuffled[:-1], labels[:-1]),
        (frame.set_axis(duplicate_index).sort_index(), labels.set_axis(duplicate_index)),
        (xr.DataArray(shuffled), xr.DataArray(labels)),
        (dict(shuffled.items()), labels),
    ):
        with pytest.raises(ValueError, match="y has the index of X in another order"):
            gqda.fit(X, y_argument)
    with pytest.raises(ValueError, match="sample_weight has the index of y in another order"):
        gqda.fit(frame.to_numpy(), labels, sample_weight=labels[::-1] + 1)
    multi_index = pd.MultiIndex.from_product([range(20), range(10)])
    for X, y_argument in (
        (frame.set_axis(multi_index), labels),
        (frame, labels.set_axis(multi_index)),
        (frame.set_axis(duplicate_index), labels),
        (frame.set_axis(pd.date_range("2020", periods=200)), labels),
    ):
        assert_allclose(gqda.fit(X, y_argument, "plugin").means, model.means)


def test_fit_rejects_reversed_index_and_accepts_reset_index(clean_data):
    X = pd.DataFrame(clean_data[0])
    y = pd.Series(clean_data[1])
    with pytest.raises(ValueError, match="y has the index of X in another order"):
        gqda.fit(X[::-1], y)
    with pytest.raises(ValueError, match="sample_weight has the index of X in another order"):
        gqda.fit(X, y, sample_weight=y[::-1] + 1)
    assert_allclose(gqda.fit(X[50:], y[50:].reset_index(drop=True)).counts, [50, 100])
