"""Evaluating a rule's outputs: on the CPU kernels, on an array API device, or as an ONNX graph.

`dispatch.compute_output` is the entry point, `predictor.Predictor` the interface of a back end,
and `output_specs` the table of outputs.
"""
