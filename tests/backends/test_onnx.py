"""Exported graphs, run by ONNX Runtime and compared with the CPU kernels and with SciPy."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from scipy.special import softmax
from scipy.stats import multivariate_normal
from skl2onnx import to_onnx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits, load_wine
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import references, rules
from support.varieties import (
    GAUSSIANS,
    MIXTURES,
    PRIORS,
    SCREENINGS,
    make_rows,
    make_rule,
    shift_means,
)

import gqda
import gqda.onnx
from gqda._backends.onnx import tracing
from gqda.sklearn import QDAClassifier

WINE_X, WINE_Y = load_wine(return_X_y=True)


def make_runner(graph):
    """Validate `graph`, and return a function from rows to its labels and probabilities."""
    onnx.checker.check_model(graph, full_check=True)
    onnxruntime = references.import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    return lambda Z: session.run(None, {"X": Z})


def export_to_runner(model, **options):
    return make_runner(gqda.onnx.export(model, **options))


def export_metadata(model):
    return {entry.key: json.loads(entry.value) for entry in gqda.onnx.export(model).metadata_props}


def assert_matches_model(run_graph, model, Z, tolerance=1e-9):
    """Assert that `run_graph` returns the labels and probabilities of `model` for `Z`."""
    labels, probabilities = run_graph(Z)
    assert_allclose(probabilities, model.predict_proba(Z), rtol=0, atol=tolerance, strict=True)
    assert_array_equal(labels, model.predict(Z), strict=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("rule_spec", GAUSSIANS + MIXTURES + SCREENINGS[:2], ids=", ".join)
def test_graph_matches_model_for_every_rule(rng, rule_spec, dtype):
    rule = make_rule(rng, *rule_spec)
    model = rules.make_model(rule, PRIORS).astype(dtype)
    Z = make_rows(rng, rule).astype(dtype)
    graph = gqda.onnx.export(model)
    assert {node.domain for node in graph.graph.node} == {""}
    assert [entry.domain for entry in graph.opset_import] == [""]
    assert [entry.name for entry in graph.graph.input] == ["X"]
    run_graph = make_runner(graph)
    for rows in (Z, Z[:1], Z[:0]):
        assert_matches_model(run_graph, model, rows, 1e-9 if dtype == np.float64 else 2e-4)
    assert not run_graph(Z)[1][:, 2].any()  # class 2 has a prior of 0

    p = Z.shape[1]
    for value in (np.nan, np.inf, -np.inf):
        # Row j < p has `value` in column j. Row p is valid.
        rows = np.where(np.eye(p + 1, p, dtype=bool), value, Z[0])
        labels, probabilities = run_graph(rows)
        assert np.isnan(probabilities[:p]).all()
        assert_array_equal(labels, [-1] * p + [model.predict(Z[0])])
    labels, probabilities = run_graph(np.full((1, p), np.finfo(dtype).max / 2, dtype))
    assert labels[0] == -1
    assert np.isnan(probabilities).all()


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("plugin", {}),
        ("generalized", {"correction": "exact"}),
        ("subgroup", {"screen_size": 4}),
        ("subgroup", {"screen_size": 13}),
        ("auto", {}),
        ("auto", {"rank": 2}),
    ],
)
def test_graph_matches_fitted_model(method, options):
    model = gqda.fit(WINE_X, WINE_Y, method, **options)
    assert_matches_model(export_to_runner(model), model, WINE_X)


def test_export_supports_excluded_columns_and_one_class():
    X, y = load_digits(return_X_y=True)
    model = gqda.fit(X[:600], y[:600])
    assert model._parameters.rule.excluded_columns
    assert_matches_model(export_to_runner(model), model, X)
    run_one_class_graph = export_to_runner(gqda.fit(WINE_X))
    labels, probabilities = run_one_class_graph(np.r_[WINE_X[:1], np.full((1, 13), np.nan)])
    assert_array_equal(probabilities, [[1], [np.nan]])
    assert_array_equal(labels, [0, -1])


@settings(max_examples=15)
@given(p=st.sampled_from([1, 2, 7, 130, 200]), n_classes=st.integers(2, 6), seed=st.integers(0, 99))
def test_graph_probabilities_match_scipy(p, n_classes, seed):
    rng = np.random.default_rng(seed)
    means, matrices = references.make_gaussians(rng, p, n_classes, condition=1.5)
    priors = rng.dirichlet(np.ones(n_classes))
    Z = means[0] + rng.normal(size=(9, p))
    class_parameters = zip(means, matrices, strict=True)
    log_densities = np.transpose(
        [multivariate_normal(mean, matrix).logpdf(Z) for mean, matrix in class_parameters]
    )
    _, actual = export_to_runner(gqda.Model.from_parameters(means, matrices, priors))(Z)
    assert_allclose(actual, softmax(log_densities + np.log(priors), axis=1), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kind", rules.COVARIANCES)
def test_graph_has_few_nodes_and_small_intermediates_for_many_classes(rng, kind):
    rule = rules.make_gaussian(rng, kind, 16, 300, rank=4)[0]
    model = rules.make_model(rule)
    graph = onnx.shape_inference.infer_shapes(gqda.onnx.export(model))
    assert sum(node.op_type != "Constant" for node in graph.graph.node) < 200
    shapes = [info.type.tensor_type.shape.dim for info in graph.graph.value_info]
    assert max(np.prod([axis.dim_value or 1 for axis in shape]) for shape in shapes) == 300
    assert_matches_model(make_runner(graph), model, make_rows(rng, rule))


@pytest.mark.parametrize("kind", rules.COVARIANCES)
def test_graph_keeps_precision_with_distant_classes_and_large_offset(rng, kind):
    rule = rules.make_gaussian(rng, kind, 12, 6)[0]
    separated_rule = shift_means(rule, np.array([0, 1e9, 0, 1e9, 1e9, -1e9])[:, None])
    model = rules.make_model(separated_rule)
    assert_matches_model(export_to_runner(model), model, make_rows(rng, separated_rule))
    shifted_rule = shift_means(rule, 1e5)
    model = rules.make_model(shifted_rule)
    Z = make_rows(rng, shifted_rule).astype(np.float32)
    _, actual = export_to_runner(model.astype(np.float32))(Z)
    assert_allclose(actual, model.predict_proba(Z), rtol=0, atol=2e-5)


def test_graph_returns_no_label_if_rounding_hides_score_difference():
    model = gqda.Model.from_parameters([[0.0], [1]], [[[1.0]], [[1]]])
    labels, probabilities = export_to_runner(model)(np.array([[1e8], [1e17]]))
    assert_array_equal(probabilities, [[0, 1], [np.nan, np.nan]])
    assert_array_equal(labels, [1, -1])


@pytest.mark.parametrize(
    ("classes", "no_label"),
    [
        (np.array([7, -1, 2**62]), -2),
        (np.array([3, 1, 2], np.int8), -1),
        (np.array([0, 255, 2], np.uint8), 254),
        (np.array([2**63, 1, 2], np.uint64), 2**64 - 1),
        (np.array([1.0, 2.0**53 - 1, 3]), np.nan),
        (np.array([1, 2, 3], np.float32), np.nan),
        (np.array([False, True]), False),
        (np.array(["é", "日本", "c"]), ""),
        (np.array(["", "b", "c"], object), "?"),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_graph_preserves_label_values_and_dtype(classes, no_label, dtype):
    Z = np.r_[10 * np.arange(len(classes)), np.nan].astype(dtype)[:, None]
    model = gqda.Model.from_parameters(Z[:-1], np.ones((len(classes), 1, 1)), classes=classes)
    labels, _ = export_to_runner(model.astype(dtype))(Z)
    metadata = export_metadata(model)
    assert labels.dtype == (object if classes.dtype.kind == "U" else classes.dtype)
    assert labels[:-1].tolist() == metadata["classes"] == classes.tolist()
    assert_array_equal(labels[-1], no_label)
    is_nan = no_label != no_label  # JSON has no NaN
    assert metadata["no_label"] == (None if is_nan else no_label)


def test_export_decodes_byte_labels_and_rejects_unsupported_labels():
    def export_with_classes(classes):
        model = gqda.Model.from_parameters([[0], [9]], np.ones((2, 1, 1)), classes=classes)
        return export_to_runner(model)

    labels, _ = export_with_classes([b"a", "é".encode()])(np.array([[9.0]]))
    assert labels.tolist() == ["é"]
    for classes, message in (
        ([b"a", b"\xff"], "UTF-8.*xff"),
        (np.array(["2020", "2021"], "M8[D]"), "no type for labels.*datetime64"),
        ([1, 2**70], "no type for labels.*64 bits"),
    ):
        with pytest.raises(ValueError, match=message):
            export_with_classes(classes)


def test_metadata_includes_feature_names_only_if_present():
    frame = pd.DataFrame(WINE_X[:, :3], columns=['a "b"', "ü, v", "c"])
    assert export_metadata(gqda.fit(frame, WINE_Y, "plugin"))["feature_names"] == list(frame)
    assert "feature_names" not in export_metadata(gqda.fit(WINE_X, WINE_Y, "plugin"))


@pytest.mark.parametrize("opset", [13, 17, 18, 22])
@pytest.mark.parametrize(
    "options", [{"method": "subgroup", "screen_size": 4}, {"rank": 2}], ids=str
)
def test_graph_matches_model_for_each_opset_and_runtime(opset, options):
    model = gqda.fit(WINE_X, WINE_Y, **options)
    graph = gqda.onnx.export(model, opset=opset)
    assert [entry.version for entry in graph.opset_import] == [opset]
    assert_matches_model(make_runner(graph), model, WINE_X)
    assert_matches_model(lambda Z: ReferenceEvaluator(graph).run(None, {"X": Z}), model, WINE_X)


def test_export_rejects_unsupported_models_and_opsets(monkeypatch):
    with pytest.raises(ValueError, match=r'"componentwise".*Cholesky factor for each row'):
        gqda.onnx.export(gqda.fit(WINE_X, WINE_Y, "componentwise"))
    with pytest.raises(TypeError, match="pass its model_"):
        gqda.onnx.export(QDAClassifier("plugin").fit(WINE_X, WINE_Y))
    model = gqda.fit(WINE_X, WINE_Y, "plugin")
    with pytest.raises(ValueError, match="opset must be at least 13"):
        gqda.onnx.export(model, opset=9)
    with pytest.raises(ValueError, match="opset must be at most"):
        gqda.onnx.export(model, opset=99)
    monkeypatch.setattr(tracing, "MAX_CONSTANT_BYTES", 3 * 13 * 13 * 8)
    with pytest.raises(ValueError, match=r"2 GB.*float32"):
        gqda.onnx.export(model)
    gqda.onnx.export(model.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(("classes", "opset"), [([4, 5, 6], None), (["a", "b", "c"], 13)])
def test_skl2onnx_converts_pipeline(dtype, zipmap, classes, opset):
    X = WINE_X.astype(dtype)
    y = np.array(classes)[WINE_Y]
    pipeline = make_pipeline(StandardScaler(), QDAClassifier()).fit(X, y)
    options = None if zipmap else {"zipmap": False}
    graph = to_onnx(pipeline, X[:1], options=options, target_opset=opset)
    labels, probabilities = make_runner(graph)(X)
    if zipmap:
        probabilities = np.array([[row[label] for label in classes] for row in probabilities])
    else:
        assert probabilities.dtype == dtype
    tolerance = 1e-9 if dtype == np.float64 and not zipmap else 1e-5
    assert_allclose(probabilities, pipeline.predict_proba(X), rtol=0, atol=tolerance)
    assert labels.tolist() == pipeline.predict(X).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_skl2onnx_converts_ill_conditioned_estimator_with_zero_weight_class(rng, dtype):
    y = np.arange(300) % 3
    column = rng.integers(10**5, size=300)
    X = np.c_[column, column + rng.integers(4 + 4 * y)].astype(dtype)
    estimator = QDAClassifier("plugin").fit(X, y + 5.0, sample_weight=y != 1)
    with pytest.raises(ValueError, match="ill-conditioned"):
        estimator.model_.astype(np.float32)
    graph = to_onnx(estimator, X[:1], options={"zipmap": False})
    labels, probabilities = make_runner(graph)(X)
    assert_allclose(probabilities, estimator.predict_proba(X), rtol=0, atol=1e-7)
    assert_array_equal(labels, estimator.predict(X))
    index_graph = to_onnx(estimator, X[:1], options={"zipmap": False, "nocl": True})
    class_indices, _ = make_runner(index_graph)(X)
    assert_array_equal(class_indices + 5, labels)
    with pytest.raises(ValueError, match="raw_scores"):
        to_onnx(estimator, X[:1], options={"raw_scores": True})


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_skl2onnx_converts_calibrated_estimator(n_classes, method, in_pipeline):
    X = WINE_X[:, :4].astype(np.float32)
    y = WINE_Y % n_classes
    estimator = QDAClassifier("plugin")
    if in_pipeline:
        estimator = make_pipeline(StandardScaler(), estimator)
    calibrated = CalibratedClassifierCV(estimator, method=method, cv=2).fit(X, y)
    _, actual = make_runner(to_onnx(calibrated, X[:1], options={"zipmap": False}))(X)
    assert_allclose(actual, calibrated.predict_proba(X), rtol=0, atol=1e-4)


def test_import_error_names_missing_extra():
    code = "import sys; sys.modules['ndonnx'] = None; import gqda; gqda.onnx"
    assert "gqda[onnx]" in references.run_python(code).stderr


def test_export_works_if_skl2onnx_import_fails(tmp_path):
    (tmp_path / "skl2onnx.py").write_text("from sklearn import a_name_that_was_removed")
    code = """
import gqda.onnx
model = gqda.Model.from_parameters([[0], [1]], [[[1]], [[2]]])
print(gqda.onnx.export(model).producer_name)"""
    assert references.run_python(code, cwd=tmp_path).stdout == "gqda\n"
