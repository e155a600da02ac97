"""Exporting a model as an ONNX graph. Needs the extra ``onnx``.

If skl2onnx is installed, importing this module registers a converter for `QDAClassifier` with it.
"""

import json
import warnings
from importlib import import_module

from gqda._config import __version__
from gqda._extras import require_extra
from gqda._model.model import Model, check_model

require_extra("onnx", "ndonnx")

import onnx

from gqda._backends import output_specs as specs
from gqda._backends.onnx.predictor import OnnxPredictor, convert_labels
from gqda._backends.onnx.tracing import DEFAULT_OPSET

__all__ = ["export"]


def export(model: Model, *, opset: int = DEFAULT_OPSET) -> onnx.ModelProto:
    """The model as a graph of standard operators, which computes in `model.dtype`.

    Its input ``X`` is (n, p), for any n. Its outputs are ``label``, (n,), and ``probabilities``,
    (n, K). A row that holds NaN or infinity, or is too far from the classes to be scored, gets NaN
    probabilities and a sentinel label. The metadata hold ``classes``, the sentinel as ``no_label``,
    and any ``feature_names``, as JSON.

    Parameters
    ----------
    opset : int
        The version of ONNX's operators, from 13.

    Raises
    ------
    ValueError
        If the method is componentwise, the graph would exceed 2 GB, or ONNX has no type for the
        labels.

    Examples
    --------
    >>> model = gqda.Model.from_parameters([[0, 0], [0, 0]], [np.eye(2), 4 * np.eye(2)])
    >>> [output.name for output in gqda.onnx.export(model).graph.output]
    ['label', 'probabilities']
    """
    check_model(model)
    labels = convert_labels(model.classes)
    predictor = OnnxPredictor(model._parameters, model.dtype)
    proto = predictor.build_model(labels, predictor.compute(specs.PROBABILITIES), opset)
    proto.producer_name = "gqda"
    proto.producer_version = __version__
    proto.graph.name = "gqda"
    proto.doc_string = repr(model)
    *classes, sentinel = labels.tolist()
    metadata = {
        "classes": classes,
        "no_label": sentinel if sentinel == sentinel else None,  # JSON has no NaN
    }
    if model.feature_names:
        metadata["feature_names"] = model.feature_names
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
    return proto


def _register_converter() -> None:
    """Register `QDAClassifier` with skl2onnx, if that imports. `export` does not need it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # its warnings concern other converters
            import_module("skl2onnx")
    except Exception:  # absent, or incompatible with the installed scikit-learn or protobuf
        return
    import_module("gqda._skl2onnx")


_register_converter()
