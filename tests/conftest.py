"""Fixtures and Hypothesis settings for all tests."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gqda._runtime import dispatch

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(params=dispatch.AVAILABLE_KERNELS)
def kernel(request, monkeypatch):
    """Run the test on each kernel variant that this CPU has."""
    monkeypatch.setattr(dispatch, "ACTIVE_KERNEL", request.param)
    monkeypatch.setattr(dispatch, "_FORCED_KERNEL", request.param)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def clean_data(rng):
    """Rows and labels: 100 rows of N(0, I), then 100 of N(1.5, 4I), in three features."""
    X = np.r_[rng.normal(size=(100, 3)), rng.normal(1.5, 2, size=(100, 3))]
    return X, np.repeat([0, 1], 100)
