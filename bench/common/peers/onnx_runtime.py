"""Classifiers run by ONNX Runtime."""

import onnxruntime
from skl2onnx import to_onnx


class OnnxClassifier:
    """An ONNX `graph` with input X and outputs label and probabilities, run on the CPU."""

    def __init__(self, graph, thread_count=1):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 3  # errors only
        self.session = onnxruntime.InferenceSession(
            graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    @classmethod
    def from_sklearn(cls, estimator, X, thread_count=1):
        """Convert a fitted `estimator` with skl2onnx, for rows of the dtype and width of X."""
        return cls(to_onnx(estimator, X[:1], options={"zipmap": False}), thread_count)

    def predict(self, X):
        return self.session.run(["label"], {"X": X})[0].ravel()

    def predict_proba(self, X):
        return self.session.run(["probabilities"], {"X": X})[0]

    def compute_outputs(self, X):
        """Return the labels and the probabilities, from one run of the graph."""
        return self.session.run(None, {"X": X})
