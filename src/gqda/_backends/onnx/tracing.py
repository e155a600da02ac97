"""An array namespace that records operations as an ONNX graph, through ndonnx.

Parameters remain NumPy arrays, so operations that do not involve the rows are evaluated while
tracing, in float64. Only the operands of operations on the rows become constants of the graph.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import ndonnx
import numpy as np
import onnx
import spox.opset.ai.onnx.v21 as op
from numpy.typing import DTypeLike

from gqda._types import Array

DEFAULT_OPSET = 21  # that of ndonnx
# A protocol buffer holds less than 2 GB, and the nodes need some of that.
MAX_CONSTANT_BYTES = 2**31 - 2**25


class UnsupportedOperationError(Exception):
    """An operation has no ONNX graph. The message gives the cause and the remedy."""


def _make_method(function: Callable[..., Any]) -> Callable[..., TracedArray]:
    """Return a method of `TracedArray` that records `function`."""
    return lambda self, *others: self.tracer.apply(function, self, *others)


def _make_binary_methods(function: Callable[..., Any]) -> tuple[Callable[..., TracedArray], ...]:
    """Return the methods for the binary operator `function` and for its reflection."""
    return _make_method(function), _make_method(lambda x, y: function(y, x))


def _apply_operator(
    function: Callable[..., Any], *arrays: ndonnx.Array, **attributes: Any
) -> ndonnx.Array:
    """Apply one ONNX operator. ndonnx would wrap some in a branch and 12 nodes, for empty axes."""
    return ndonnx.asarray(function(*(array.unwrap_spox() for array in arrays), **attributes))


def _apply_reduction(
    function: Callable[..., Any], x: ndonnx.Array, axis: Any, keepdims: bool = False
) -> ndonnx.Array:
    """Apply the ONNX reduction `function` to `x` along `axis`."""
    axes = ndonnx.asarray(np.array(axis, np.int64, ndmin=1))
    return _apply_operator(function, x, axes, keepdims=keepdims)


def _compute_asinh(x: ndonnx.Array) -> ndonnx.Array:
    # ONNX Runtime has no float64 Asinh. Past 1e9, x² + 1 rounds to x², and may overflow.
    magnitude = ndonnx.abs(x)
    return ndonnx.sign(x) * ndonnx.log(
        magnitude + ndonnx.where(magnitude < 1e9, (x * x + 1) ** 0.5, magnitude)
    )


def _prepend_ones(x: ndonnx.Array) -> ndonnx.Array:
    pads = ndonnx.asarray([0, 1, 0, 0])
    return _apply_operator(op.pad, x, pads, ndonnx.asarray(1, dtype=x.dtype))


def _reshape(x: ndonnx.Array, shape: tuple[int, ...]) -> ndonnx.Array:
    return _apply_operator(op.reshape, x, ndonnx.asarray(np.array(shape, np.int64)))


# The functions of the namespace that replace those of ndonnx
_OVERRIDES: dict[str, Callable[..., ndonnx.Array]] = {
    "asinh": _compute_asinh,
    "log1p": lambda x: ndonnx.log(x + 1),  # as in the kernels: a score needs no relative accuracy
    "max": partial(_apply_reduction, op.reduce_max),
    "min": partial(_apply_reduction, op.reduce_min),
    "prepend_ones": _prepend_ones,
    "reshape": _reshape,
}


class TracedArray:
    """An array that depends on the graph's input."""

    __array_ufunc__ = None  # so that NumPy defers mixed operations to this class

    def __init__(self, tracer: Tracer, array: ndonnx.Array) -> None:
        self.tracer = tracer
        self.array = array
        self.shape = array.shape
        self.ndim = array.ndim
        self.dtype = array.dtype.unwrap_numpy()
        self.square_of: TracedArray | None = None  # x, if this array is x**2

    __add__, __radd__ = _make_binary_methods(operator.add)
    __sub__, __rsub__ = _make_binary_methods(operator.sub)
    __mul__, __rmul__ = _make_binary_methods(operator.mul)
    __truediv__, __rtruediv__ = _make_binary_methods(operator.truediv)
    __matmul__, __rmatmul__ = _make_binary_methods(partial(_apply_operator, op.matmul))
    __and__, __rand__ = _make_binary_methods(operator.and_)
    __or__, __ror__ = _make_binary_methods(operator.or_)
    __lt__, __gt__ = _make_binary_methods(operator.lt)
    __le__, __ge__ = _make_binary_methods(operator.le)
    __eq__ = _make_method(operator.eq)  # type: ignore[assignment]
    __ne__ = _make_method(operator.ne)  # type: ignore[assignment]
    __neg__ = _make_method(operator.neg)
    __invert__ = _make_method(operator.invert)
    __getitem__ = _make_method(operator.getitem)
    T = property(_make_method(operator.attrgetter("T")))

    def __pow__(self, exponent: float) -> TracedArray:
        power = self.tracer.apply(operator.pow, self, exponent)
        power.square_of = self if exponent == 2 else None
        return power

    def __bool__(self) -> bool:
        raise TypeError("A traced array has no truth value: a graph cannot branch on its input.")


class Tracer:
    """The namespace of one graph. Its input has `input_dtype`, and `rows` is that in `dtype`."""

    def __init__(self, n_features: int, input_dtype: DTypeLike, dtype: DTypeLike) -> None:
        self._input = _create_input(("rows", n_features), input_dtype)
        # Each constant is an input until the graph is built, or every node using it would copy it.
        self._constants: list[tuple[ndonnx.Array, Array]] = []
        self._constant_bytes = 0
        self.rows = self.astype(TracedArray(self, self._input), dtype)

    def __getattr__(self, name: str) -> Any:
        """Return the array API function `name`, which uses NumPy if no argument is traced."""

        def dispatch(*arguments: Any, **options: Any) -> Any:
            operands = [x for item in arguments for x in (item if type(item) is list else [item])]
            if not any(isinstance(operand, TracedArray) for operand in operands):
                return getattr(np, name)(*arguments, **options)
            return self.apply(_OVERRIDES.get(name) or getattr(ndonnx, name), *arguments, **options)

        return dispatch

    @property
    def linalg(self) -> Any:
        raise UnsupportedOperationError(
            "it needs a Cholesky factor for each row, and ONNX has no such operator. "
            'Fit with method="subgroup" or "auto".'
        )

    def astype(self, x: Any, dtype: DTypeLike, copy: bool = True) -> Any:
        if not isinstance(x, TracedArray):
            return x.astype(dtype, copy=copy)
        return x if x.dtype == dtype else self.apply(ndonnx.astype, x, _convert_dtype(dtype))

    def sum(self, x: Any, **options: Any) -> Any:
        if not isinstance(x, TracedArray):
            return np.sum(x, **options)
        if x.square_of is None:
            return self.apply(ndonnx.sum, x, **options)
        # One pass instead of two
        return self.apply(_apply_reduction, op.reduce_sum_square, x.square_of, **options)

    def look_up(self, values: Array, indices: TracedArray) -> TracedArray:
        """Return ``values[indices]``, in the dtype of `values`."""
        return self.apply(ndonnx.take, self._convert_operand(values, keep_dtype=True), indices)

    def apply(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> TracedArray:
        """Record a `function` of ndonnx arrays."""
        return TracedArray(self, function(*map(self._convert_operand, arguments), **options))

    def _convert_operand(self, value: Any, keep_dtype: bool = False) -> Any:
        """Return `value` as ndonnx takes it. A NumPy array becomes a constant of the graph."""
        if isinstance(value, TracedArray):
            return value.array
        if type(value) is list:
            return [self._convert_operand(item) for item in value]
        if not isinstance(value, np.ndarray | np.generic):
            return value
        values = np.asarray(value)
        if values.dtype.kind == "f" and not keep_dtype:
            values = values.astype(self.rows.dtype, copy=False)
        self._constant_bytes += values.nbytes
        if self._constant_bytes > MAX_CONSTANT_BYTES:
            raise UnsupportedOperationError(
                "its graph would exceed ONNX's size limit of 2 GB. A float32 model takes half as "
                'much, and method="auto" with a small rank far less.'
            )
        placeholder = _create_input(values.shape, values.dtype)
        self._constants.append((placeholder, values))
        return placeholder

    def build_model(
        self, input_name: str, outputs: dict[str, TracedArray], opset: int
    ) -> onnx.ModelProto:
        """Return the graph from the rows, called `input_name`, to the named `outputs`."""
        inputs = {input_name: self._input}
        constants = {}
        for index, (placeholder, values) in enumerate(self._constants):
            inputs[f"constant_{index}"] = placeholder
            constants[f"constant_{index}"] = values
        model = ndonnx.build(
            inputs, {name: x.array for name, x in outputs.items()}, drop_unused=True
        )
        _convert_opset(model, opset)
        graph = model.graph
        del model.metadata_props[:]  # ndonnx's list of the inputs
        for index in reversed(range(len(graph.input))):
            name = graph.input[index].name
            if name != input_name:
                graph.initializer.append(onnx.numpy_helper.from_array(constants[name], name))
                del graph.input[index]
        return model


def _convert_opset(model: onnx.ModelProto, opset: int) -> None:
    """Convert `model` to `opset` in place. ONNX's own converter fails at the first Identity."""
    nodes = model.graph.node
    producers = {node.output[0]: node for node in nodes}
    for node in nodes:
        supported = onnx.defs.get_schema(node.op_type, opset).attributes
        attributes = [attribute for attribute in node.attribute if attribute.name in supported]
        if "axes" in supported:  # an attribute of most reductions until opset 18, then an input
            axes = onnx.numpy_helper.to_array(producers[node.input.pop()].attribute[0].t)
            attributes.append(onnx.helper.make_attribute("axes", axes.tolist()))
        del node.attribute[:]
        node.attribute.extend(attributes)
    used = {name for node in nodes for name in node.input}
    unused = [node for node in nodes if node.op_type == "Constant" and node.output[0] not in used]
    for node in unused:
        nodes.remove(node)
    model.opset_import[0].version = opset
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)


def _convert_dtype(dtype: DTypeLike) -> Any:
    """Return the ndonnx dtype for a NumPy `dtype`, where object stands for strings."""
    return ndonnx.from_numpy_dtype(np.dtype(str if np.dtype(dtype) == object else dtype))


def _create_input(shape: tuple[int | str, ...], dtype: DTypeLike) -> ndonnx.Array:
    return ndonnx.argument(shape=shape, dtype=_convert_dtype(dtype))
