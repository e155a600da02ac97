"""Input on array-api-strict's mock devices, which raise on any implicit conversion to NumPy."""

import pickle
import tracemalloc
from functools import partial

import array_api_strict as xp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from scipy.stats import chi2, multivariate_normal
from sklearn.datasets import load_digits, load_wine
from support import references, rules
from support.varieties import (
    GAUSSIANS,
    MIXTURES,
    PRIORS,
    SCREENINGS,
    assert_same_results,
    get_scoring_methods,
    make_rows,
    make_rule,
    shift_means,
)

import gqda
from gqda._input import ArrayAdapter
from gqda._rules import tiles

CPU = xp.Device("CPU_DEVICE")
DEVICE = xp.Device("device1")
SECOND_DEVICE = xp.Device("device2")
NO_FLOAT64_DEVICE = xp.Device("no_float64")
NO_X64_DEVICE = xp.Device("no_x64")
X, Y = load_wine(return_X_y=True)


def to_device(array, device=DEVICE):
    return xp.asarray(array, device=device)


def to_numpy(array, device=DEVICE):
    """Assert that `array` is on `device`, and convert it to NumPy."""
    assert array.device == device
    return np.from_dlpack(array, device="cpu")


@pytest.fixture
def transfers(monkeypatch):
    """The shapes of the arrays passed to `ArrayAdapter.from_host` and `to_host`, by method name."""
    shapes = {"from_host": [], "to_host": []}

    def record_transfer(self, array, *, name, original):
        shapes[name].append(array.shape)
        return original(self, array)

    for name in shapes:
        spy = partial(record_transfer, name=name, original=getattr(ArrayAdapter, name))
        monkeypatch.setattr(ArrayAdapter, name, lambda self, array, spy=spy: spy(self, array))
    return shapes


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ENTRIES", 7 * 128)


@pytest.fixture(scope="module")
def model():
    return gqda.fit(X, Y)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("rule_spec", GAUSSIANS + MIXTURES + SCREENINGS, ids=", ".join)
def test_scoring_methods_match_numpy_for_every_rule(rng, rule_spec, dtype, transfers):
    rule = make_rule(rng, *rule_spec)
    model = rules.make_model(rule, PRIORS).astype(dtype)
    Z = make_rows(rng, rule).astype(dtype)
    Z[::2, 0] = 0  # the constant column's value, in rules with excluded columns
    tolerance = 1e-9 if dtype == np.float64 else 2e-3
    for name, method in get_scoring_methods(model).items():
        transfers["to_host"].clear()
        actual = method(to_device(Z))
        runs_on_host = (model.screen_size and name == "explain") or (
            rule_spec in MIXTURES and not name.startswith(("predict", "scores", "costs"))
        )
        if not runs_on_host:
            assert transfers["to_host"] == [(30, 5)] * (name == "typicality"), name
        assert_same_results(actual, method(Z), to_numpy, tolerance)


@pytest.mark.parametrize("device", [CPU, DEVICE], ids=str)
@pytest.mark.parametrize("shape", [(13,), (0, 13), (1, 13), (3, 8, 13), (2, 0, 13)], ids=str)
def test_scoring_methods_match_numpy_for_any_batch_shape(model, small_tiles, shape, device):
    Z = X[: np.prod(shape[:-1], dtype=int)].reshape(shape)
    for method in get_scoring_methods(model).values():
        actual = method(to_device(Z, device))
        assert_same_results(actual, method(Z), partial(to_numpy, device=device))


def test_device_outputs_match_scipy(rng):
    means, matrices = references.make_gaussians(rng, 150, 3, condition=1.5)
    model = gqda.Model.from_parameters(means, matrices)
    Z = means[0] + rng.normal(size=(9, 150))
    class_parameters = zip(means, matrices, strict=True)
    log_densities = np.transpose(
        [multivariate_normal(mean, matrix).logpdf(Z) for mean, matrix in class_parameters]
    )
    distances = references.compute_distances(Z, means, matrices)
    assert_allclose(to_numpy(model.log_density(to_device(Z))), log_densities, rtol=1e-12)
    probabilities = to_numpy(model.predict_proba(to_device(Z)))
    assert_allclose(probabilities, softmax(log_densities, axis=1), rtol=0, atol=1e-11)
    assert_allclose(to_numpy(model.typicality(to_device(Z))), chi2.sf(distances, 150), rtol=1e-9)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_scoring_methods_match_numpy_with_constant_and_dependent_columns(dtype):
    X, y = load_digits(return_X_y=True)
    X = np.c_[X, X[:, 20] - X[:, 30] / 3] + 1000.1
    model = gqda.fit(X[:500], y[:500]).astype(dtype)
    assert len(model._parameters.rule.excluded_columns.dependent_columns)
    Z = X[500:540].copy()
    Z[0, 0] += 1
    Z[1, -1] += 1
    tolerance = 1e-8 if dtype == np.float64 else 2e-3
    for method in get_scoring_methods(model).values():
        assert_same_results(method(to_device(Z)), method(Z), to_numpy, tolerance)


def test_cpu_device_input_uses_cpu_kernels(model):
    for method in get_scoring_methods(model).values():
        actual = method(to_device(X, CPU))
        assert_same_results(actual, method(X), partial(to_numpy, device=CPU), tolerance=0)


def test_parameters_are_transferred_once_per_device(transfers):
    model = gqda.fit(X, Y, "plugin")
    for device in (DEVICE, SECOND_DEVICE):
        model.predict(to_device(X, device))
        assert (3, 13, 13) in transfers["from_host"]
        transfers["from_host"].clear()
        for method in (model.predict, model.predict_proba, model.squared_mahalanobis):
            assert method(to_device(X, device)).device == device
        assert not transfers["from_host"]
    reweighted_model = model.with_priors([0, 1, 9])
    actual = to_numpy(reweighted_model.predict_proba(to_device(X)))
    assert_allclose(actual, reweighted_model.predict_proba(X), rtol=0, atol=1e-11)
    assert transfers["from_host"] == [(3,)]
    assert pickle.dumps(model) == pickle.dumps(gqda.fit(X, Y, "plugin"))


@pytest.mark.parametrize(
    "rule_spec", [GAUSSIANS[0], GAUSSIANS[-1], *SCREENINGS[::2]], ids=", ".join
)
def test_predict_peak_memory_is_bounded_by_tile_size(rng, monkeypatch, rule_spec):
    monkeypatch.setattr(tiles, "TILE_ENTRIES", 1 << 15)
    model = rules.make_model(make_rule(rng, *rule_spec))
    Z = to_device(rng.normal(size=(100, 70, model.means.shape[1])).swapaxes(0, 1))
    model.predict(Z[0, ...])
    tracemalloc.start()
    model.predict(Z)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 8 * tiles.TILE_ENTRIES  # less than one copy of Z


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize(
    "rule_spec", [GAUSSIANS[0], GAUSSIANS[-1], *SCREENINGS[::2]], ids=", ".join
)
def test_invalid_rows_raise_same_error_as_numpy_input(rng, small_tiles, rule_spec, value):
    rule = make_rule(rng, *rule_spec)
    model = rules.make_model(rule, PRIORS)
    Z = make_rows(rng, rule).reshape(3, 10, -1)
    Z[2, 4:6, 1 if value == 1e300 else 0] = value
    for method in get_scoring_methods(model).values():
        with pytest.raises(ValueError, match=r"row \(2, 4\)") as numpy_error:
            method(Z)
        with pytest.raises(ValueError, match="row") as device_error:
            method(to_device(Z))
        assert str(device_error.value) == str(numpy_error.value)


def test_singular_covariance_error_names_row(rng):
    X = rng.normal(size=(12, 9))
    X[:, 2] = X[:, 0] + X[:, 1]
    model = gqda.fit(X, np.arange(12) % 2, "componentwise", screen_size=3)
    Z = np.zeros((3, 9))
    Z[:2, 5:8] = 1e3
    Z[2, :3] = 1e3
    with pytest.raises(gqda.SingularCovarianceError, match="chosen for row 2"):
        model.predict(to_device(Z))


def test_omit_policy_transfers_only_incomplete_rows_to_host(rng, transfers):
    model = gqda.fit(X, np.array([7, 3, 5])[Y])
    Z = X.copy()
    Z[[3, 100], 2] = np.nan
    Z[150] = np.nan
    for name, method in get_scoring_methods(model, nan_policy="omit").items():
        transfers["to_host"].clear()
        assert_same_results(method(to_device(Z)), method(Z), to_numpy)
        assert [shape for shape in transfers["to_host"] if shape[1:] == (13,)] == [(3, 13)], name


def test_scoring_methods_reject_invalid_arguments(model):
    for call, error_type, message in (
        (lambda: model.predict(to_device(X[:, :5])), ValueError, "5 features, but 13"),
        (lambda: model.predict(to_device(X[0, :5])), ValueError, "A 1-D X is one row"),
        (lambda: model.predict(to_device(1.0)), TypeError, "must be an array"),
        (lambda: model.predict(to_device(X + 0j)), TypeError, "complex numbers"),
        (lambda: model.predict(to_device(X), np.eye(2)), ValueError, "costs"),
        (lambda: model.explain(to_device(X), workers=0), ValueError, "workers"),
        (lambda: model.explain(to_device(X), nan_policy="drop"), ValueError, "nan_policy"),
        (lambda: model.contributions(to_device(X), to_device(X[:2])), ValueError, "one row"),
        (lambda: gqda.fit(X, Y, "subgroup").typicality(to_device(X)), ValueError, "screening"),
    ):
        with pytest.raises(error_type, match=message):
            call()


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8, bool])
def test_float64_model_promotes_input_to_float64(model, dtype):
    Z = (X % 256).astype(dtype)
    assert_allclose(to_numpy(model.scores(to_device(Z))), model.scores(Z), rtol=1e-12, strict=True)


@pytest.mark.parametrize("kind", rules.COVARIANCES)
def test_float32_model_keeps_precision_with_large_offset(rng, kind):
    rule = shift_means(rules.make_gaussian(rng, kind, 12, 6)[0], 1e5)
    model = rules.make_model(rule)
    Z = make_rows(rng, rule)
    actual = to_numpy(model.astype(np.float32).predict_proba(to_device(Z)))
    assert_allclose(actual, model.predict_proba(Z), rtol=0, atol=2e-5)


def test_scoring_methods_support_device_without_float64(model, transfers):
    Z = X.astype(np.float32)
    device_rows = to_device(Z, NO_FLOAT64_DEVICE)
    from_device = partial(to_numpy, device=NO_FLOAT64_DEVICE)
    float32_model = model.astype(np.float32)
    actual = from_device(float32_model.predict_proba(device_rows))
    assert not transfers["to_host"]
    assert_allclose(actual, model.predict_proba(Z), rtol=0, atol=1e-5)
    # A float64 model still computes in float64: only its results are rounded to float32.
    actual = from_device(model.predict_proba(device_rows))
    assert_array_equal(actual, model.predict_proba(Z).astype(np.float32), strict=True)
    for method in get_scoring_methods(float32_model).values():
        assert_same_results(method(device_rows), method(Z), from_device, tolerance=2e-3)


# A dtype of None means that the device cannot represent the labels.
@pytest.mark.parametrize(
    ("classes", "x64_dtype", "no_x64_dtype"),
    [
        (np.array([7, -1]), np.int64, np.int32),
        (np.array([2**40, 1]), np.int64, None),
        (np.array([3, 200], np.uint8), np.uint8, np.uint8),
        (np.array([2.0, 1.0]), np.float64, np.float32),
        (np.array([2.0**40 + 1, 1.0]), np.float64, None),
        (np.array([True, False]), bool, bool),
        (np.array(["b", "a"]), None, None),
        (np.array(["2021", "2020"], "M8[D]"), None, None),
    ],
    ids=str,
)
def test_predict_returns_numpy_labels_if_device_cannot_represent_them(
    classes, x64_dtype, no_x64_dtype
):
    model = gqda.Model.from_parameters([[0], [9]], np.ones((2, 1, 1)), [1, 2], classes)
    Z = np.array([[0], [9], [np.nan], [1]], np.float32)
    for device, device_dtype in ((DEVICE, x64_dtype), (NO_X64_DEVICE, no_x64_dtype)):
        labels = model.predict(to_device(Z, device), nan_policy="omit")
        actual = to_numpy(labels, device) if device_dtype else labels
        expected = classes[[0, 1, 1, 0]].astype(device_dtype or classes.dtype)
        assert_array_equal(actual, expected, strict=True)


def test_training_data_and_method_arguments_accept_device_arrays(model):
    weights = 1 + Y / 2
    costs = 1 - np.eye(3)
    device_model = gqda.fit(
        to_device(X),
        to_device(Y),
        "plugin",
        sample_weight=to_device(weights),
        priors=to_device([1, 2, 3]),
    )
    numpy_model = gqda.fit(X, Y, "plugin", sample_weight=weights, priors=[1, 2, 3])
    assert_allclose(device_model.scores(X), numpy_model.scores(X), rtol=1e-10)
    labels = to_numpy(model.predict(to_device(X), to_device(costs)))
    assert_array_equal(labels, model.predict(X, costs))
    contributions = to_numpy(model.contributions(to_device(X), to_device(X[5])))
    assert_allclose(contributions, model.contributions(X, X[5]), rtol=1e-9, atol=1e-9)


def test_explanation_repr_matches_numpy_input(model):
    assert repr(model.explain(to_device(X))) == repr(model.explain(X))
