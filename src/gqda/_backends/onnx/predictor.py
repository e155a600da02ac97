"""A model's outputs as an ONNX graph, and its labels as ONNX types."""

from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from gqda._backends import output_specs as specs
from gqda._backends.onnx.tracing import TracedArray, Tracer, UnsupportedOperationError
from gqda._backends.output_specs import OutputSpec
from gqda._backends.predictor import ModelParameters, ScoringOptions
from gqda._input import check_integer, format_label
from gqda._rules.batch import Batch
from gqda._rules.posterior import append_sentinel_label
from gqda._types import Array

_MIN_OPSET = 13  # before it, Squeeze and related operators had other inputs


class OnnxPredictor:
    """The `Predictor` that records outputs in one graph, whose input has `input_dtype`.

    Its rows are the graph's input, so `compute` takes no table.
    """

    def __init__(self, parameters: ModelParameters, input_dtype: DTypeLike) -> None:
        self.xp = Tracer(parameters.rule.means.shape[1], input_dtype, parameters.dtype)
        self._method = parameters.method
        self._values: dict[OutputSpec, Any] = {}
        self._batch = Batch(
            xp=self.xp,
            rows=self.xp.rows,
            rule=parameters.rule,
            log_priors=parameters.log_priors,
            dtype=parameters.dtype,
            null_distribution=parameters.null_distribution,
        )

    def compute(
        self, output: OutputSpec, table: None = None, options: ScoringOptions | None = None
    ) -> Any:
        """Return the traced values of an `output` that takes no argument. Labels are indices."""
        if output not in self._values:
            sources = [self.compute(output.source)] if output.source else []
            try:
                self._values[output] = output.formula(self._batch, *sources)
            except UnsupportedOperationError as error:
                raise ValueError(
                    f'This "{self._method}" model cannot be exported: {error}'
                ) from None
        return self._values[output]

    def build_model(self, labels: Array, probabilities: TracedArray, opset: int) -> onnx.ModelProto:
        """Return the graph from ``X`` to ``label`` and `probabilities`.

        `labels` holds the K + 1 labels from `convert_labels`.
        """
        max_opset = onnx.defs.onnx_opset_version()
        if check_integer(opset, "opset", _MIN_OPSET) > max_opset:
            raise ValueError(
                f"opset must be at most {max_opset}, the latest that onnx supports, not {opset}."
            )
        is_valid = self._batch.get_posterior(self.compute(specs.SCORES)).is_valid
        indices = self.xp.where(is_valid, self.compute(specs.LABELS), len(labels) - 1)
        outputs = {"label": self.xp.look_up(labels, indices), "probabilities": probabilities}
        return self.xp.build_model("X", outputs, opset)


def convert_labels(classes: Array) -> Array:
    """Return the (K,) `classes` in an ONNX type, followed by the label of an invalid row."""
    values = classes.tolist()
    if isinstance(values[0], str | bytes):
        strings = [_decode_label(classes, k, value) for k, value in enumerate(values)]
        sentinel = next("?" * length for length in count() if "?" * length not in strings)
        return np.array([*strings, sentinel], object)
    if classes.dtype.kind not in "biuf":
        raise ValueError(
            f"ONNX has no type for labels such as {format_label(classes, 0)}, of dtype "
            f"{classes.dtype}. Fit on strings, or on integers of at most 64 bits."
        )
    return append_sentinel_label(classes)


def _decode_label(classes: Array, k: int, value: str | bytes) -> str:
    """Return `value`, the label ``classes[k]``, as a string. Raises unless it is valid UTF-8."""
    try:
        return (value if isinstance(value, bytes) else value.encode()).decode()
    except UnicodeError:
        raise ValueError(
            f"ONNX's strings are UTF-8, which the label of {format_label(classes, k)} is not."
        ) from None
