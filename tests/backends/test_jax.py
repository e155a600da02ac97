"""JAX input on the CPU: concrete arrays, tracers, and arrays mocked as an accelerator's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine
from support import references, rules
from support.varieties import (
    PRIORS,
    SCREENINGS,
    assert_same_results,
    get_scoring_methods,
    make_rows,
    make_rule,
)

import gqda
import gqda.plot
from gqda._input import array_adapters
from gqda._rules import tiles
from gqda.sklearn import QDAClassifier

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
X, Y = load_wine(return_X_y=True)
X = X.astype(np.float32)


@pytest.fixture(scope="module")
def model():
    return gqda.fit(X, Y + 5)


@pytest.fixture
def enable_x64():
    with jax.enable_x64(True):
        yield


def to_numpy(array):
    """Assert that `array` is a JAX array, and convert it to NumPy."""
    assert isinstance(array, jax.Array)
    return np.asarray(array)


@pytest.mark.parametrize("rows", [X, X[0], X[:24].reshape(2, 12, 13)], ids=["2-D", "1-D", "3-D"])
def test_concrete_cpu_input_uses_cpu_kernels(model, enable_x64, rows):
    for method in get_scoring_methods(model).values():
        assert_same_results(method(jnp.asarray(rows)), method(rows), to_numpy, tolerance=0)


@pytest.mark.parametrize("mock_accelerator", [False, True])
def test_float64_model_keeps_precision_without_x64(model, monkeypatch, mock_accelerator):
    monkeypatch.setattr(array_adapters._JaxAdapter, "is_on_cpu", not mock_accelerator)
    monkeypatch.setattr(tiles, "TILE_ENTRIES", 89 * 128)
    device = jax.devices()[1]
    rows = X.copy()
    rows[100, 3] = np.nan
    Z = jax.device_put(rows, device)
    with jax.default_matmul_precision("bfloat16"):
        scores = model.scores(Z, nan_policy="omit")
        labels = model.predict(Z, nan_policy="omit")
    assert scores.device == labels.device == device
    expected_scores = model.scores(rows, nan_policy="omit").astype(np.float32)
    assert_array_equal(to_numpy(scores), expected_scores, strict=True)
    expected_labels = model.predict(rows, nan_policy="omit").astype(np.int32)
    assert_array_equal(to_numpy(labels), expected_labels, strict=True)
    with pytest.raises(ValueError, match=r"NaN.*row 100, column 3"):
        model.predict(Z)


def test_scores_accepts_bfloat16_input(model):
    Z = jnp.asarray(X[:24].reshape(2, 12, 13), jnp.bfloat16)
    assert_allclose(to_numpy(model.scores(Z)), model.scores(np.asarray(Z, np.float32)), rtol=1e-6)


def test_outputs_keep_input_sharding(model):
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    Z = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows", None)))
    for method in (model.predict, model.predict_proba):
        actual = method(Z)
        assert [len(shard.data) for shard in actual.addressable_shards] == [89, 89]
        assert_same_results(actual, method(X), to_numpy, tolerance=1e-6)


@pytest.mark.parametrize(
    "rule_spec",
    [("dense", "heavy tails"), ("shared low rank", "excluded columns"), *SCREENINGS[1:3]],
    ids=", ".join,
)
def test_jit_matches_numpy_and_marks_invalid_rows(rng, enable_x64, rule_spec):
    rule = make_rule(rng, *rule_spec)
    model = rules.make_model(rule, PRIORS)
    Z = make_rows(rng, rule)
    invalid_row = Z[:1].copy()
    invalid_row[0, 0] = np.nan
    methods = get_scoring_methods(model)
    names = ["costs", "scores"]
    if not model.screen_size:
        names += ["log_density", "contributions"]
    for name in names:
        actual = jax.jit(methods[name])(np.r_[Z, invalid_row])
        assert_same_results(actual[:-1], methods[name](Z), to_numpy)
        assert (actual[-1] == -1) if name == "costs" else jnp.isnan(actual[-1]).all()


def test_float32_model_supports_jit_and_vmap_at_highest_precision(model):
    float32_model = model.astype(np.float32)
    assert_array_equal(jax.jit(float32_model.predict)(X), model.predict(X))
    probabilities = jax.jit(jax.vmap(float32_model.predict_proba))(X)
    assert_allclose(probabilities, model.predict_proba(X), rtol=0, atol=1e-5)
    jaxpr = str(jax.make_jaxpr(float32_model.scores)(X))
    assert jaxpr.count("dot_general") == jaxpr.count("precision=(Precision.HIGHEST") > 0


def test_gaussian_gradient_matches_closed_form(rng, enable_x64):
    means, matrices = references.make_gaussians(rng, 7, 3, condition=10)
    model = gqda.Model.from_parameters(means, matrices)
    row = rng.normal(size=7)
    expected = np.linalg.solve(matrices, (means - row)[..., None])[..., 0]
    for method in (model.log_density, model.scores):
        assert_allclose(jax.jit(jax.jacrev(method))(row), expected, rtol=1e-10)


def test_jit_raises_for_untraceable_calls(model):
    with pytest.raises(ValueError, match=r"astype.*jax_enable_x64"):
        jax.jit(model.predict)(X)
    float32_model = model.astype(np.float32)
    string_label_model = gqda.fit(X, np.array(list("abc"))[Y], "plugin").astype(np.float32)
    for method in (
        float32_model.typicality,
        string_label_model.predict,
        lambda Z: float32_model.scores(Z, nan_policy="omit"),
    ):
        with pytest.raises(TypeError, match="JAX is tracing"):
            jax.jit(method)(X)


def test_fit_estimator_and_plots_convert_input_to_numpy(model):
    Z = jnp.asarray(X)
    assert_array_equal(gqda.fit(Z, jnp.asarray(Y + 5)).scores(X), model.scores(X))
    assert type(QDAClassifier("plugin").fit(Z, Y).predict_proba(Z)) is np.ndarray
    for plot in (gqda.plot.explanation, gqda.plot.contributions):
        axes = Figure().subplots(2)
        actual_widths = [bar.get_width() for bar in plot(model, Z[0], ax=axes[0]).patches]
        expected_widths = [bar.get_width() for bar in plot(model, X[0], ax=axes[1]).patches]
        assert actual_widths == pytest.approx(expected_widths)
