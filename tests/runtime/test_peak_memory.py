"""Peak memory use on large input."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support import references
from support.references import METHODS, get_method_options

import gqda


@pytest.mark.parametrize("method", METHODS)
def test_fit_and_predict_convert_large_input_in_blocks(rng, method):
    X = rng.integers(256, size=(1_000_000, 40), dtype=np.uint8)  # 320 MB as float64
    frame = pd.DataFrame(X)
    y = np.arange(1_000_000) % 2
    tracemalloc.start()
    model = gqda.fit(X, y, method, **get_method_options(method))
    model.predict(X, costs=[[0, 1], [2, 0]])
    model.predict(frame.iloc[:, ::-1])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The tuned methods also keep a sample of 50,000 rows.
    assert peak_bytes < (32e6 if method in references.FIXED_METHODS else 200e6)
