"""Immutable trees of arrays and scalars, and their conversion to and from named arrays.

A record's `kind` and the `stored_as` key of each field are part of the file format. The names of
classes and fields are not.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from gqda._types import Array


def stored_as(key: str) -> dict[str, str]:
    """Return the metadata of a dataclass field that is stored under `key`."""
    return {"key": key}


@dataclass(frozen=True, eq=False)
class Record:
    """A frozen dataclass whose fields are read-only arrays, records or JSON values."""

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        for value in self._get_field_values().values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def _get_field_values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def get_stored_keys(cls) -> dict[str, str]:
        """Return the stored key of each field, by field name."""
        return {field.name: field.metadata["key"] for field in fields(cls)}

    def map_arrays(self, convert: Callable[[Array], Any]) -> Self:
        """Return a copy with `convert` applied to every array, in nested records too."""
        converted = {}
        for name, value in self._get_field_values().items():
            if isinstance(value, np.ndarray):
                converted[name] = convert(value)
            elif isinstance(value, Record):
                converted[name] = value.map_arrays(convert)
        return replace(self, **converted)

    def serialize(self, arrays: dict[str, Array], prefix: str = "") -> dict[str, Any]:
        """Add each array to `arrays` under its dotted path, and return the JSON header."""
        header: dict[str, Any] = {"kind": self.kind}
        for name, key in self.get_stored_keys().items():
            value = getattr(self, name)
            if isinstance(value, np.ndarray):
                dtype = "<f8" if value.dtype.kind == "f" else "<i8"
                arrays[prefix + key] = np.ascontiguousarray(value, dtype)
            elif isinstance(value, Record):
                header[key] = value.serialize(arrays, f"{prefix}{key}.")
            else:
                header[key] = value
        return header

    def require_shapes(self, dtype: type = np.float64, /, **shapes: tuple[int, ...]) -> None:
        """Raise ValueError unless each named field is a finite `dtype` array of the given shape.

        The kernels have no bounds checks, and rely on this.
        """
        for name, shape in shapes.items():
            value = getattr(self, name)
            key = self.get_stored_keys()[name]
            require_equal(f"the shape of {key}", np.shape(value), shape)
            require_equal(f"the dtype of {key}", value.dtype, np.dtype(dtype))
            require_values(key, value, np.isfinite(value), "finite")


def deserialize_record(
    header: Mapping[str, Any],
    arrays: Mapping[str, Array],
    prefix: str,
    record_types: Mapping[str, type[Record]],
) -> Any:
    """Invert `Record.serialize`, given the class of each kind. The result is not validated."""
    kind = header["kind"]
    require(kind in record_types, f"kind must be one of {sorted(record_types)}, got {kind!r}")
    values: dict[str, Any] = {}
    for name, key in record_types[kind].get_stored_keys().items():
        if key not in header:
            values[name] = to_native_array(arrays[prefix + key])
        elif isinstance(header[key], dict):
            values[name] = deserialize_record(header[key], arrays, f"{prefix}{key}.", record_types)
        else:
            values[name] = header[key]
    return record_types[kind](**values)


def to_native_array(array: Array) -> Array:
    """Convert a stored array to aligned, C-contiguous float64 or intp, as the kernels require."""
    return np.require(array, np.float64 if array.dtype.kind == "f" else np.intp, ["C", "A"])


def require(condition: object, message: str) -> None:
    """Raise ValueError with `message`, which describes stored parameters, unless `condition`."""
    if not condition:
        raise ValueError(f"inconsistent parameters: {message}")


def require_equal(name: str, actual: object, expected: object) -> None:
    """Raise ValueError unless the stored value `name` equals `expected`."""
    if actual != expected:
        require(False, f"{name} must be {expected}, got {actual}")


def require_type(name: str, value: object, expected: type) -> None:
    """Raise ValueError unless the stored value `name` is an instance of `expected`."""
    if not isinstance(value, expected):
        require(False, f"{name} must be of type {expected.__name__}, got {type(value).__name__}")


def require_values(name: str, values: Any, is_valid: Any, expected: str) -> None:
    """Raise ValueError with the first of `values` at which the mask `is_valid` is false."""
    if not np.all(is_valid):
        invalid = np.asarray(values).flat[np.argmin(is_valid)]
        require(False, f"{name} must be {expected}, got {invalid}")
