"""The limits on classes, features and array sizes."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import gqda


@pytest.mark.parametrize("method", ["plugin", "generalized"])
def test_covariance_size_limit_raises(fit, interface):
    # Statistics stores these 4 rows as its sample, and allocates no covariance.
    cause = "too few rows" if interface == "statistics" else "size limit"
    with pytest.raises(ValueError, match=cause):
        fit(np.zeros((4, 200_000), np.float32), [0, 0, 1, 1])


def test_class_count_limit_raises():
    with pytest.raises(ValueError, match="more than 50,000 classes"):
        gqda.fit(np.zeros((60_000, 1)), np.arange(60_000))


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_size_limits_raise_before_large_allocation(layout):
    def make_matrix(n_rows, n_features):
        return sparse.eye_array(n_rows, n_features, format=layout)

    tracemalloc.start()
    with pytest.raises(ValueError, match=r"100,000,000 features.*limit is 10,000,000"):
        gqda.fit(make_matrix(4, 10**8), [0, 0, 1, 1])
    with pytest.raises(ValueError, match=r"K·p = 1,000,000,000.*limit is 250,000,000"):
        gqda.fit(make_matrix(1000, 10**6), np.arange(1000))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5e6
