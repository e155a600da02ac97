"""Adapters for torch, JAX, CuPy and array API arrays: their device, dtypes and host transfers.

None of these libraries is imported here. If an array of one exists, it is in `sys.modules`.
"""

import math
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from gqda._extras import require_extra
from gqda._types import Array

_DLPACK_CPU = 1  # DLPack's kDLCPU device type
_ARRAY_API_METHODS = ("__array_namespace__", "__dlpack__", "to_device")


class ArrayAdapter:
    """The namespace and device of one array. This base class uses only the array API standard."""

    tracks_gradients = False  # if true, results must be computed by the array's own library
    has_values = True  # false for an array that is being traced

    def __init__(self, array: Any) -> None:
        self.array = array

    @cached_property
    def xp(self) -> Any:
        """The array API namespace."""
        return self.array.__array_namespace__()

    @property
    def device(self) -> Any:
        """The device on which results are placed."""
        return self.array.device

    @property
    def is_on_cpu(self) -> bool:
        """Whether the array is read as host memory."""
        is_default = self.device == self.xp.__array_namespace_info__().default_device()
        return bool(is_default and self.array.__dlpack_device__()[0] == _DLPACK_CPU)

    @property
    def supported_dtypes(self) -> Collection[str]:
        """The names of the dtypes that the device supports."""
        names: Collection[str] = self.xp.__array_namespace_info__().dtypes(device=self.device)
        return names

    def get_device_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the numeric `dtype` if the device supports it, or else its widest float or int."""
        fallbacks = ("float64", "float32") if dtype.kind == "f" else ("int64", "int32")
        supported = self.supported_dtypes
        return np.dtype(next(name for name in (dtype.name, *fallbacks) if name in supported))

    def is_representable(self, values: Array) -> bool:
        """Whether `values` is numeric, and converts to a dtype of the device without loss."""
        if values.dtype.kind not in "biuf":
            return False
        with np.errstate(over="ignore"):
            converted = values.astype(self.get_device_dtype(values.dtype))
        return bool(converted.tolist() == values.tolist())

    def get_numpy_view(self) -> Array | None:
        """Return the array as a NumPy array, or None if that needs a copy."""
        return np.from_dlpack(self.array) if self.is_on_cpu else None

    def to_host(self, array: Any) -> Array:
        """Transfer `array`, which is on the device, to a NumPy array."""
        return np.from_dlpack(array, device="cpu")

    def from_host(self, array: Array) -> Any:
        """Transfer the numeric NumPy `array` to the device, in the dtype of `get_device_dtype`.

        The result may share memory with `array`, so the caller must not use `array` again.
        """
        return self._to_device(array.astype(self.get_device_dtype(array.dtype), copy=False))

    def _to_device(self, array: Array) -> Any:
        return self.xp.asarray(array, device=self.device)

    def make_compute_context(self) -> AbstractContextManager[object]:
        """Return a context for computing on the device, with matrix products in full precision."""
        return np.errstate(all="ignore")  # the library may be implemented on NumPy

    def make_cache_context(self) -> AbstractContextManager[object]:
        """Return a context for creating arrays that are cached beyond the current call."""
        return self.make_compute_context()

    def slice_rows(self, start: int, stop: int) -> Any:
        """Return rows start:stop of the (..., p) array, with its leading axes flattened.

        Copies at most those rows.
        """
        array = self.array
        *leading_shape, n_features = array.shape
        if len(leading_shape) < 2:
            return (array if leading_shape else array[None, :])[start:stop, :]
        if stop - start == math.prod(leading_shape):
            return self._reshape_array(array, (stop - start, n_features))
        row_indices = np.unravel_index(np.arange(start, stop)[:, None], leading_shape)
        return array[tuple(map(self.from_host, (*row_indices, np.arange(n_features))))]

    def _reshape_array(self, array: Any, shape: tuple[int, ...]) -> Any:
        return self.xp.reshape(array, shape)

    def concatenate_blocks(self, blocks: Iterable[Any], n_rows: int) -> Any:
        """Concatenate one or more `blocks` into a contiguous array of shape (n_rows, ...)."""
        out = None
        start = 0
        for block in blocks:
            if out is None:
                shape = (n_rows, *block.shape[1:])
                out = self.xp.empty(shape, dtype=block.dtype, device=self.device)
            stop = start + block.shape[0]
            out[start:stop, ...] = block
            start = stop
        return out


class _CompatAdapter(ArrayAdapter):
    """For a library that conforms to the standard only through array-api-compat."""

    @cached_property
    def xp(self) -> Any:
        compat = require_extra("arrays", "array_api_compat", "Scoring on a GPU or with gradients")
        return compat.array_namespace(self.array)

    def _reshape_array(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array.reshape(shape)  # avoids `xp`, so reading rows needs no array-api-compat


class _TorchAdapter(_CompatAdapter):
    _CPU_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")

    def __init__(self, array: Any) -> None:
        self.array = array
        self._torch = sys.modules["torch"]
        self.tracks_gradients = array.requires_grad and self._torch.is_grad_enabled()
        if array.layout != self._torch.strided:
            raise TypeError(
                f"A sparse tensor cannot be read: its layout is {array.layout}, not torch.strided. "
                "Pass its to_dense(), or a SciPy matrix."
            )

    @property
    def is_on_cpu(self) -> bool:
        return bool(self.array.is_cpu)

    @property
    def supported_dtypes(self) -> Collection[str]:
        return self._CPU_DTYPES if self.is_on_cpu else super().supported_dtypes

    def get_numpy_view(self) -> Array | None:
        if self.is_on_cpu and not self._is_low_precision(self.array):
            return self.to_host(self.array)
        return None

    def to_host(self, array: Any) -> Array:
        if self._is_low_precision(array):
            array = array.float()  # NumPy has no bfloat16 or float8
        host_array: Array = array.numpy(force=True)
        return host_array

    def _is_low_precision(self, array: Any) -> bool:
        """Whether `array` holds floats of fewer than 32 bits."""
        return bool(array.is_floating_point() and array.itemsize < 4)

    def _to_device(self, array: Array) -> Any:
        return self._torch.from_numpy(array).to(self.device)

    def make_compute_context(self) -> Any:
        return self._torch.autocast(self.device.type, enabled=False)

    def make_cache_context(self) -> Any:
        # Autograd could not later use a tensor that was created in inference mode.
        return self._torch.inference_mode(False)


class _CuPyAdapter(_CompatAdapter):
    is_on_cpu = False

    def to_host(self, array: Any) -> Array:
        host_array: Array = array.get()
        return host_array

    def make_compute_context(self) -> Any:
        return self.device  # CuPy computes on the current device, which this context sets


class _JaxAdapter(ArrayAdapter):
    def __init__(self, array: Any) -> None:
        self.array = array
        self._jax = sys.modules["jax"]

    @property
    def device(self) -> Any:
        if len(self.array.devices()) == 1:
            return next(iter(self.array.devices()))
        sharding = self.array.sharding  # a result keeps the sharding of the leading axes
        return sharding.update(spec=self._jax.P(*sharding.spec[: self.array.ndim - 1]))

    @property
    def is_on_cpu(self) -> bool:
        # An array that is sharded over several devices is gathered on the host.
        return len(self.array.devices()) > 1 or self.device.platform == "cpu"

    def get_numpy_view(self) -> Array | None:
        return self.to_host(self.array) if self.is_on_cpu else None

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)

    def _to_device(self, array: Array) -> Any:
        return self._jax.device_put(array, self.device)

    @contextmanager
    def make_compute_context(self) -> Iterator[None]:
        with self._jax.enable_x64(True), self._jax.default_matmul_precision("highest"):
            yield

    def concatenate_blocks(self, blocks: Iterable[Any], n_rows: int) -> Any:
        return self.xp.concat(list(blocks))  # JAX arrays are immutable


class _JaxTracerAdapter(_JaxAdapter):
    """For an array inside jit, grad or vmap."""

    tracks_gradients = True
    has_values = False
    is_on_cpu = False
    device = None

    def to_host(self, array: Any) -> Array:
        raise TypeError(
            "This call needs the values of an array that JAX is tracing. Call it outside jit, grad "
            "and vmap, or through jax.pure_callback."
        )

    def make_compute_context(self) -> Any:
        return self._jax.default_matmul_precision("highest")  # x64 cannot change within a trace

    def make_cache_context(self) -> Any:
        return self._jax.ensure_compile_time_eval()


def get_array_adapter(value: object) -> ArrayAdapter | None:
    """Return an adapter if `value` is an array of a library other than NumPy, or else None."""
    value_type: type = type(value)
    adapter_class = _get_adapter_class(value_type)
    return adapter_class(value) if adapter_class else None


@lru_cache(maxsize=256)
def _get_adapter_class(value_type: type) -> type[ArrayAdapter] | None:
    for module_name, class_name, adapter_class in (
        ("torch", "Tensor", _TorchAdapter),
        ("cupy", "ndarray", _CuPyAdapter),
        ("jax.core", "Tracer", _JaxTracerAdapter),
        ("jax", "Array", _JaxAdapter),
    ):
        if issubclass(value_type, getattr(sys.modules.get(module_name), class_name, ())):
            return adapter_class
    is_array_api = all(hasattr(value_type, method) for method in _ARRAY_API_METHODS)
    is_numpy = issubclass(value_type, np.ndarray | np.generic)
    return ArrayAdapter if is_array_api and not is_numpy else None
