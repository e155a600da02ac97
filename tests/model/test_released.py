"""Files and pickles from released versions load and give their recorded outputs.

Never regenerate tests/saved. Its file names and JSON keys keep their released spelling.
"""

import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.references import FIXED_METHODS, run_python

import gqda

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
V1_DIRECTORY = SAVED_DIRECTORY / "v1"
V2_DIRECTORY = SAVED_DIRECTORY / "v2"


def read_expected(directory):
    """Return the inputs and outputs that were recorded with the files in `directory`."""
    return json.loads((directory / "expected.json").read_text())


EXPECTED_V1_FILES = read_expected(V1_DIRECTORY)
EXPECTED_V1_PICKLES = read_expected(V1_DIRECTORY / "pickles")
EXPECTED_V2 = read_expected(V2_DIRECTORY)
EXPECTED_V2_OBJECTS = read_expected(V2_DIRECTORY / "objects")
CLASSES = ["ash", "birch", "cedar"]
FEATURE_NAMES = ("a", "b", "c", "d")
ROWS = pd.DataFrame(EXPECTED_V1_PICKLES["rows"], columns=FEATURE_NAMES)


# Version 1


def get_chunk(name):
    """Return the recorded rows and labels of the chunk `name`: "training" or "more"."""
    rows, labels = EXPECTED_V1_PICKLES[name]
    return pd.DataFrame(rows, columns=FEATURE_NAMES), labels


def compute_statistics_of_both_chunks():
    return gqda.Statistics().update(*get_chunk("training")).update(*get_chunk("more"))


def load_v1_pickle_and_copy(name):
    """Return the object in the version 1 pickle `name`, and a copy made by pickling it again."""
    restored = pickle.loads((V1_DIRECTORY / "pickles" / f"{name}.pickle").read_bytes())
    return restored, pickle.loads(pickle.dumps(restored))


def list_v1_pickles(prefix):
    return [name for name in EXPECTED_V1_PICKLES if name.startswith(prefix)]


@pytest.mark.parametrize("method", ["auto", *FIXED_METHODS, "optimal"])
def test_v1_model_file_matches_recorded_outputs(kernel, method):
    expected = EXPECTED_V1_FILES
    model = gqda.load(V1_DIRECTORY / f"{method}.npz")
    assert model.method == method
    assert model.classes.tolist() == CLASSES
    assert_allclose(model.scores(expected["rows"]), expected["scores"][method], atol=1e-10)
    if method == "auto":
        assert_allclose(model.typicality(expected["rows"]), expected["typicality"], atol=1e-10)
        assert model.feature_names == FEATURE_NAMES


@pytest.mark.parametrize("name", list_v1_pickles("model"))
def test_v1_model_pickle_matches_recorded_outputs(name):
    rows = ROWS
    if name == "model_awkward":  # fitted with a constant and a collinear column
        rows = ROWS.assign(constant=7.0, total=ROWS.a + ROWS.b)
    for model in load_v1_pickle_and_copy(name):
        tolerance = 1e-9 if model.dtype == np.float64 else 1e-5
        for attribute_name, expected in EXPECTED_V1_PICKLES[name].items():
            attribute = getattr(model, attribute_name)
            actual = attribute(rows) if callable(attribute) else attribute
            assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", list_v1_pickles("estimator"))
def test_v1_estimator_pickle_predicts_and_resumes_partial_fit(name):
    for estimator in load_v1_pickle_and_copy(name):
        # This pickle holds statistics but no model, so the current version of auto fits one.
        tolerance = 0.1 if name == "estimator_unbuilt_auto" else 1e-9
        expected = EXPECTED_V1_PICKLES[name]["predict_proba"]
        assert_allclose(estimator.predict_proba(ROWS), expected, atol=tolerance)
        assert estimator.feature_names_in_.tolist() == list(FEATURE_NAMES)
        if name == "estimator_fit":
            assert estimator.get_params()["pooling"] == estimator.model_.pooling == 0.3
            continue
        assert estimator.classes_.tolist() == [*CLASSES, "oak"]
        probabilities = estimator.partial_fit(*get_chunk("more")).predict_proba(ROWS)
        refitted = compute_statistics_of_both_chunks().fit(estimator.method)
        assert_allclose(probabilities[:, :3], refitted.predict_proba(ROWS))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("statistics_whole", id="complete_sample"),
        pytest.param("statistics_sampled", id="subsample"),
        pytest.param("statistics_bare", id="no_sample"),
    ],
)
def test_v1_statistics_pickle_fits_and_resumes_update(name):
    expected = EXPECTED_V1_PICKLES[name]
    recomputed = compute_statistics_of_both_chunks()
    for statistics in load_v1_pickle_and_copy(name):
        assert statistics.classes.tolist() == CLASSES
        assert statistics.feature_names == FEATURE_NAMES
        assert statistics.sample_size == expected["sample_size"]
        assert f"holding {min(statistics.sample_size, 150)} raw rows" in repr(statistics)
        assert_array_equal(statistics.counts, expected["counts"])
        assert_allclose(statistics.fit("plugin").scores(ROWS), expected["plugin"])
        if name != "statistics_bare":
            # The current version of auto fits the stored sample, so the match is approximate.
            assert_allclose(statistics.fit().predict_proba(ROWS), expected["auto"], atol=0.15)
        statistics.update(*get_chunk("more"))
        methods = ("plugin", "auto") if name == "statistics_whole" else ("plugin",)
        for method in methods:
            actual = statistics.fit(method).scores(ROWS)
            assert_allclose(actual, recomputed.fit(method).scores(ROWS))


def test_v1_empty_statistics_pickle_accepts_update():
    for statistics in load_v1_pickle_and_copy("statistics_empty"):
        assert statistics.sample_size == 77
        assert_array_equal(statistics.update(*get_chunk("more")).counts, [10, 10, 10])


# Version 2


def load_v2_pickle(name):
    """Return the object in the pickle `name`, and assert that it pickles with public names only."""
    restored = pickle.loads((V2_DIRECTORY / f"{name}.pickle").read_bytes())
    assert b"gqda._" not in pickle.dumps(restored)  # so that any private class may change
    return restored


@pytest.mark.parametrize("name", EXPECTED_V2["models"])
def test_v2_model_file_matches_recorded_outputs(kernel, name):
    model = gqda.load(V2_DIRECTORY / f"{name}.npz")
    tolerance = 1e-9 if model.dtype == np.float64 else 1e-4
    for method_name, expected in EXPECTED_V2["models"][name].items():
        actual = getattr(model, method_name)(EXPECTED_V2["rows"])
        assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", EXPECTED_V2["pickles"])
def test_v2_pickle_matches_recorded_probabilities(name):
    restored = load_v2_pickle(name)
    if name.startswith("statistics"):
        assert restored.fit().classes.tolist() == CLASSES
        restored = restored.fit("plugin")
    actual = restored.predict_proba(EXPECTED_V2["rows"])
    assert_allclose(actual, EXPECTED_V2["pickles"][name], atol=1e-9)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_v2_prepared_factors_pickle_matches_recorded_distances(kernel, dtype):
    factors = load_v2_pickle(f"objects/prepared_{dtype}")
    distances = factors.squared_mahalanobis(ROWS[list(FEATURE_NAMES[::-1])])
    assert distances.dtype == dtype
    tolerance = 1e-9 if dtype == "float64" else 1e-4
    assert_allclose(distances, EXPECTED_V2_OBJECTS[f"prepared_{dtype}"], rtol=tolerance)


@pytest.mark.parametrize("method", ["auto", "subgroup"])
def test_v2_explanation_pickle_matches_recorded_text_and_arrays(method):
    explanation = load_v2_pickle(f"objects/explanation_{method}")
    expected = EXPECTED_V2_OBJECTS[f"explanation_{method}"]
    assert repr(explanation[0]) == expected["text"]
    assert explanation.feature_names == FEATURE_NAMES
    for name, values in expected["arrays"].items():
        assert_array_equal(getattr(explanation, name), values)


def test_v2_case_pickle_matches_recorded_attributes_and_sample():
    case = load_v2_pickle("objects/case")
    expected = EXPECTED_V2_OBJECTS["case"]
    for name in ("X", "y", "means", "covariances", "distribution"):
        assert_array_equal(getattr(case, name), expected[name])
    assert_allclose(case.sample(3, rng=1)[0], expected["sample"])


# Lazy imports

requires_lazy_imports = pytest.mark.skipif(
    sys.version_info < (3, 15), reason="lazy imports need Python 3.15"
)


@requires_lazy_imports
@pytest.mark.parametrize("name", ["v1/auto.npz", "v2/mixture.npz", "v2/componentwise.npz"])
def test_load_succeeds_under_lazy_imports(name):
    code = "import sys, gqda; model = gqda.load(sys.argv[1]); print(model.predict(model.means))"
    path = SAVED_DIRECTORY / name
    result = run_python(code, path, env=os.environ | {"PYTHON_LAZY_IMPORTS": "all"})
    model = gqda.load(path)
    assert (result.stderr, result.stdout) == ("", f"{model.predict(model.means)}\n")


@requires_lazy_imports
def test_unpickle_succeeds_under_lazy_imports():
    code = "import sys, pickle; print(pickle.load(open(sys.argv[1], 'rb')).fit().classes.tolist())"
    path = V1_DIRECTORY / "pickles" / "statistics_sampled.pickle"
    result = run_python(code, path, env=os.environ | {"PYTHON_LAZY_IMPORTS": "all"})
    assert (result.stderr, result.stdout) == ("", f"{CLASSES}\n")
