"""Each rule's array API reference implementation on a mock device, and its serialization."""

import pickle

import array_api_strict as xp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import references, rules
from support.varieties import GAUSSIANS, MIXTURES, PRIORS, SCREENINGS, make_rows, make_rule

import gqda

DEVICE = xp.Device("device1")  # raises on any implicit conversion to NumPy


def to_device(array):
    return xp.asarray(array, device=DEVICE)


def to_numpy(array):
    """Assert that `array` is on DEVICE, and convert it to NumPy."""
    assert array.device == DEVICE
    return np.from_dlpack(array.to_device(xp.Device("CPU_DEVICE")))


@pytest.fixture(params=GAUSSIANS + MIXTURES + SCREENINGS, ids=", ".join)
def rule(request, rng):
    return make_rule(rng, *request.param)


@pytest.fixture
def Z(rule, rng):
    return make_rows(rng, rule)


def test_kernel_scores_match_reference_implementation(kernel, rule, Z):
    model = rules.make_model(rule, PRIORS)
    log_priors = to_device(model._parameters.log_priors)
    expected = to_numpy(rule.map_arrays(to_device).compute_scores(xp, to_device(Z), log_priors))
    assert_allclose(model.scores(Z), expected, rtol=1e-11, atol=1e-11)
    assert_allclose(model.scores(Z[0]), expected[0], rtol=1e-11, atol=1e-11)
    assert_allclose(model.explain(Z).scores, expected, rtol=1e-11, atol=1e-11)
    assert_array_equal(model.predict(Z), expected.argmax(1))
    assert_allclose(model.astype(np.float32).scores(Z), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", rules.COVARIANCES)
def test_covariance_methods_match_dense_matrices(rng, kind):
    rule, matrices = rules.make_gaussian(rng, kind, 12, 4)
    covariances = rule.covariances.map_arrays(to_device)
    Z = rng.normal(size=(7, 12))
    distances = covariances.compute_squared_distances(xp, to_device(Z), to_device(rule.means))
    expected_distances = references.compute_distances(Z, rule.means, matrices)
    assert_allclose(to_numpy(distances), expected_distances, rtol=1e-12)
    log_dets = to_numpy(covariances.compute_log_dets(xp))
    assert_allclose(log_dets, np.linalg.slogdet(matrices)[1], rtol=0, atol=1e-12)
    assert_allclose(rule.covariances.to_matrices(), matrices, rtol=0, atol=1e-13)
    for k, matrix in enumerate(matrices):
        solutions = to_numpy(covariances.solve(xp, to_device(Z), k))
        assert_allclose(solutions @ matrix, Z, rtol=0, atol=1e-12)


def test_excluded_column_terms_match_full_matrices(rng):
    rule = rules.make_gaussian(rng, "dense", 4, 3)[0]
    rule = rules.add_excluded_columns(rng, rule, [1, 2, 5, 8], 9)
    Z = rng.normal(size=(6, 9))
    Z[:3, 0] = 0  # column 0 is the constant 0, which the other rows violate
    matrices = rule.compute_covariances()
    device_rule = rule.map_arrays(to_device)
    device_rows = to_device(Z)
    excluded = device_rule.excluded_columns
    excluded_distances = excluded.compute_squared_distances(xp, device_rows, device_rule.means)
    active_distances = device_rule.compute_squared_distances(xp, device_rows)
    distances = to_numpy(active_distances + excluded_distances)
    expected_distances = references.compute_distances(Z[:3], rule.means, matrices)
    assert_allclose(distances[:3], expected_distances, rtol=1e-11)
    assert_array_equal(to_numpy(excluded.find_violations(xp, device_rows)), np.arange(6) >= 3)
    log_dets = rule.compute_covariance_log_dets()
    assert_allclose(log_dets, np.linalg.slogdet(matrices)[1], rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_save_and_pickle_round_trips_are_exact(rule, Z, dtype, tmp_path):
    model = rules.make_model(rule, PRIORS).astype(dtype)
    model.save(tmp_path / "model")
    for restored in (gqda.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert repr(restored) == repr(model)
        if rule.kind != "mixture":
            assert_array_equal(restored.covariances, model.covariances)
        for rows in (Z, Z[0]):
            assert_array_equal(restored.scores(rows), model.scores(rows), strict=True)
            assert_array_equal(restored.predict_proba(rows), model.predict_proba(rows), strict=True)
