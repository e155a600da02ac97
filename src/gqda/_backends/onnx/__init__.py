"""The ONNX back end: tracing `_rules/outputs.py` into a graph. Needs the extra ``onnx``."""
