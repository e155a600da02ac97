"""Fixtures for the input tests."""

import numpy as np
import pandas as pd
import pytest
from support.containers import NAMES
from support.entry_points import FIT_FUNCTIONS
from support.references import METHODS, get_method_options

import gqda
from gqda._input import containers


@pytest.fixture
def frame(clean_data):
    return pd.DataFrame(np.round(4 * clean_data[0]) / 4, columns=NAMES)  # exact in every dtype


@pytest.fixture
def y(clean_data):
    return clean_data[1]


@pytest.fixture
def model(frame, y):
    return gqda.fit(frame, y, "plugin")


@pytest.fixture(params=["fast path", "Narwhals"])
def frame_reader(request, monkeypatch):
    """Run the test with and without the fast path for numeric frames."""
    if request.param == "Narwhals":
        monkeypatch.setattr(containers, "_has_fast_path", lambda dtypes: False)


@pytest.fixture(params=FIT_FUNCTIONS)
def interface(request):
    return request.param


@pytest.fixture(params=METHODS)
def method(request):
    return request.param


@pytest.fixture
def fit(interface, method):
    """A function of (X, y, **keywords), for each interface and method."""
    return lambda X, y, **keywords: FIT_FUNCTIONS[interface](
        X, y, method, **get_method_options(method), **keywords
    )


@pytest.fixture
def compute_expected(method):
    """A function that fits float64 arrays with `gqda.fit`, and returns the probabilities of Z."""

    def compute_probabilities(X, y, Z=None, **keywords):
        model = gqda.fit(np.array(X, float), y, method, **get_method_options(method), **keywords)
        return model.predict_proba(np.array(X if Z is None else Z, float))

    return compute_probabilities
