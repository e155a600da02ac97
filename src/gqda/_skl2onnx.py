"""skl2onnx's converter for `QDAClassifier`, registered on import."""

from contextlib import suppress
from typing import Any

import numpy as np
from skl2onnx import update_registered_converter
from skl2onnx.common.data_types import FloatTensorType, guess_numpy_type
from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes
from skl2onnx.common.utils_classifier import get_label_classes
from skl2onnx.helpers.integration import add_onnx_graph
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from gqda._backends import output_specs as specs
from gqda._backends.onnx.predictor import OnnxPredictor, convert_labels
from gqda.sklearn import QDAClassifier


def _calculate_shapes(operator: Any) -> None:
    """Set the types and shapes of the outputs of a `QDAClassifier` `operator`."""
    calculate_linear_classifier_output_shapes(operator)
    for consumer in operator.outputs[1].operators_inputs_:
        if consumer.type == "SklearnZipMap":  # ZipMap accepts only float32
            operator.outputs[1].type = FloatTensorType(operator.outputs[1].type.shape)
            consumer.outputs[1].type.element_type.value_type = FloatTensorType()


def _convert_classifier(scope: Any, operator: Any, container: Any) -> None:
    """Add the graph of a `QDAClassifier` `operator` to skl2onnx's `container`."""
    estimator = operator.raw_operator
    model = estimator.model_
    input_dtype = guess_numpy_type(operator.inputs[0].type)
    if input_dtype == np.float32:
        with suppress(ValueError):  # a model that is inaccurate in float32 stays in float64
            model = model.astype(np.float32)
    predictor = OnnxPredictor(model._parameters, input_dtype)
    xp = predictor.xp
    class_indices = np.searchsorted(estimator.classes_, model.classes)
    calibration = _find_calibration_method(scope, estimator)
    if not calibration and container.get_options(estimator, {"raw_scores": False})["raw_scores"]:
        values = _compute_decision_scores(estimator, predictor.compute(specs.SCORES))
    else:
        values = predictor.compute(specs.PROBABILITIES)
    if len(class_indices) < len(estimator.classes_):  # a class with no weight has probability 0
        values = values @ np.eye(len(estimator.classes_))[class_indices]
    if calibration:
        values = _compute_calibration_input(xp, values, len(estimator.classes_), calibration)
    classes = get_label_classes(scope, estimator)
    labels = convert_labels(classes.astype(np.int64) if classes.dtype.kind in "biuf" else classes)
    values = xp.astype(values, guess_numpy_type(operator.outputs[1].type))
    proto = predictor.build_model(labels[[*class_indices, -1]], values, container.target_opset)
    add_onnx_graph(scope, operator, container, proto)


def _find_calibration_method(scope: Any, estimator: QDAClassifier) -> str | None:
    """Return the `method` of any `CalibratedClassifierCV` in `scope` that wraps `estimator`."""
    for operator in scope.operators.values():
        for calibrated in getattr(operator.raw_operator, "calibrated_classifiers_", ()):
            wrapped = calibrated.estimator
            while isinstance(wrapped, FrozenEstimator | Pipeline):
                wrapped = wrapped[-1] if isinstance(wrapped, Pipeline) else wrapped.estimator
            if wrapped is estimator:
                return str(calibrated.method)
    return None


def _compute_calibration_input(xp: Any, probabilities: Any, n_classes: int, method: str) -> Any:
    """Return the input of scikit-learn's calibrators: the (n, K) `probabilities` or their logits.

    skl2onnx asks for decision scores instead, and passes them to the calibrators unchanged.
    """
    if method == "isotonic":
        return probabilities
    epsilon = float(np.finfo(np.float64).eps)
    logs = xp.log(xp.clip(probabilities, epsilon, None))
    if method == "temperature" and n_classes > 2:
        return logs
    logits = logs - xp.log(xp.clip(probabilities @ (1 - np.eye(n_classes)), epsilon, None))
    return logits / 2 if method == "temperature" else logits  # which takes (−s, s) for two classes


def _compute_decision_scores(estimator: QDAClassifier, scores: Any) -> Any:
    """Return `decision_function` from the (n, K) `scores`; for two classes, as (−value, value)."""
    if not estimator.priors_.all():
        raise ValueError("raw_scores cannot be exported while a class has a prior or weight of 0.")
    is_binary = len(estimator.classes_) == 2
    return scores @ np.array([[1.0, -1], [-1, 1]]) if is_binary else scores


update_registered_converter(
    QDAClassifier,
    "GqdaQDAClassifier",
    _calculate_shapes,
    _convert_classifier,
    options={
        "zipmap": [True, False, "columns"],
        "nocl": [True, False],
        "output_class_labels": [True, False],
        "raw_scores": [True, False],
    },
)
