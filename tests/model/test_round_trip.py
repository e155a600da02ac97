"""A model that is saved and loaded, or pickled and unpickled, gives bit-identical results."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support import references
from support.references import METHODS, get_method_options

import gqda

MODEL_PROPERTIES = {name for name, value in vars(gqda.Model).items() if isinstance(value, property)}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_round_trip_preserves_outputs_and_properties(tmp_path, rng, method, dtype, n_classes):
    means, covariances = references.make_gaussians(rng, p=9, n_classes=n_classes)
    X, y = references.draw_rows(rng, means, covariances, n_rows=150)
    frame = pd.DataFrame(X, columns=["é", 1, 2.5, ("a", 1), "$x$", "", "\n", "\0", -3])
    priors = range(1, n_classes + 1)
    model = gqda.fit(frame, y, method, priors=priors, **get_method_options(method)).astype(dtype)
    model.save(tmp_path / "model")
    assert os.listdir(tmp_path) == ["model"]
    property_names = MODEL_PROPERTIES - {"feature_names"}
    if not references.has_covariances(model):
        property_names -= {"covariances", "log_dets"}
    for restored in (gqda.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(restored.predict_proba(frame), model.predict_proba(frame), strict=True)
        assert_array_equal(restored.with_priors(None).scores(X), model.with_priors(None).scores(X))
        assert restored.feature_names == tuple(frame.columns)
        for name in property_names:
            assert_array_equal(getattr(restored, name), getattr(model, name))


def test_round_trip_preserves_typicality_with_one_row_per_class(tmp_path):
    model = gqda.fit([[0.0, 1], [3, 5]], [0, 1])
    model.save(tmp_path / "model.npz")
    restored = gqda.load(tmp_path / "model.npz")
    assert_array_equal(restored.typicality([1, 1]), model.typicality([1, 1]))


def test_round_trip_is_independent_of_blas_thread_count(kernel, tmp_path, rng):
    if kernel == "blas":
        pytest.skip("the blas kernel's scores may depend on the BLAS thread count")
    means, covariances = references.make_gaussians(rng, p=301, n_classes=2)
    X, y = references.draw_rows(rng, means, covariances, n_rows=1500)
    model = gqda.fit(X, y, "generalized")
    model.save(tmp_path / "model.npz")
    np.savez(tmp_path / "data.npz", X=X, expected=model.predict_log_proba(X))
    code = """
import gqda, numpy as np
data = np.load("data.npz")
actual = gqda.load("model.npz").predict_log_proba(data["X"])
print(np.array_equal(actual, data["expected"]))
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "GQDA_KERNEL": kernel}
    result = references.run_python(code, cwd=tmp_path, env=environment)
    assert result.stdout == "True\n"
