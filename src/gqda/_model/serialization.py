"""A model as versioned, named arrays, for files and pickles. See docs/file-format.md."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gqda._input import check_choice, check_class_count, encode_labels
from gqda._model import migration
from gqda._model.parameters import TUNED_METHODS, Parameters, Tuning
from gqda._rules.adjustments import Calibrated, Corrected
from gqda._rules.covariances import Dense, Diagonal
from gqda._rules.excluded_columns import ExcludedColumns
from gqda._rules.gaussian import Gaussian
from gqda._rules.mixture import Mixture, Warp
from gqda._rules.null_distributions import ChiSquared, Empirical, Hotelling, NullDistribution
from gqda._rules.records import (
    Record,
    deserialize_record,
    require,
    require_equal,
    require_type,
    require_values,
    to_native_array,
)
from gqda._rules.rule import Rule
from gqda._rules.scatters import FactoredScatters, FullScatters
from gqda._rules.screening import Componentwise, Subgroup
from gqda._rules.structured import Structured
from gqda._types import Array, Names

FORMAT_VERSION = 2

# The record types of released files. They load whatever has been imported, as under lazy imports.
RELEASED_RECORD_TYPES: tuple[type[Record], ...] = (
    *(Gaussian, Mixture, Subgroup, Componentwise),
    *(Dense, Diagonal, Structured, FullScatters, FactoredScatters),
    *(Calibrated, Corrected, ExcludedColumns, Warp),
    *(ChiSquared, Hotelling, Empirical, Tuning),
)
_METHODS = (*TUNED_METHODS, "plugin", "generalized", "optimal", "subgroup", "componentwise")
# The stored key of each (K,) array of `Parameters`
_ARRAY_KEYS = {"priors": "priors", "default_priors": "shares", "counts": "counts"}
# The header key of each record of `Parameters`, and the prefix of its arrays
_RECORD_KEYS = {
    "rule": ("rule", ""),
    "null_distribution": ("reference", "reference."),
    "tuning": ("tuning", "tuning."),
}


def serialize_parameters(parameters: Parameters) -> dict[str, Array]:
    """Return the entries of the model file for `parameters`."""
    header = {"method": parameters.method, "dtype": parameters.dtype}
    header |= encode_names(parameters.classes, parameters.names)
    arrays = {}
    for name, key in _ARRAY_KEYS.items():
        if getattr(parameters, name) is not None:
            arrays[key] = np.asarray(getattr(parameters, name), "<f8")
    for name, (key, prefix) in _RECORD_KEYS.items():
        record = getattr(parameters, name)
        header[key] = record and record.serialize(arrays, prefix)
    text = json.dumps(header, default=np.generic.item)
    arrays["header"] = np.frombuffer(text.encode("ascii"), np.uint8)
    version = np.array(FORMAT_VERSION, "<i8")
    return {"format_version": version, **arrays, "sha256": compute_checksum(arrays)}


def deserialize_parameters(entries: Mapping[str, Array]) -> Parameters:
    """Return the validated parameters in the `entries` of a model file of any released version."""
    arrays = dict(entries)
    version = check_version(arrays.pop("format_version").item())
    if not np.array_equal(arrays.pop("sha256"), compute_checksum(arrays)):
        raise ValueError("its checksum does not match, so it was altered or damaged")
    header = json.loads(arrays["header"].tobytes())
    if version == 1:
        header, arrays = migration.upgrade_model(header, arrays)
    values: dict[str, Any] = {"counts": None}
    values |= {
        name: to_native_array(arrays[key]) for name, key in _ARRAY_KEYS.items() if key in arrays
    }
    record_types = find_record_types()
    for name, (key, prefix) in _RECORD_KEYS.items():
        values[name] = header[key] and deserialize_record(header[key], arrays, prefix, record_types)
    parameters = Parameters(
        header["method"], *decode_names(header), dtype=header["dtype"], **values
    )
    _validate_parameters(parameters)
    return parameters


def find_record_types() -> dict[str, type[Record]]:
    """Return the class of each kind: the released ones, and any other subclass that is defined."""
    defined = (cls for cls in _iter_subclasses(Record) if "kind" in vars(cls))
    return {cls.kind: cls for cls in (*defined, *RELEASED_RECORD_TYPES)}


def _iter_subclasses(base: type[Record]) -> Iterator[type[Record]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def check_version(version: object, latest: int = FORMAT_VERSION) -> object:
    """Return `version`, or raise ValueError unless it is from 1 to `latest`."""
    if version not in range(1, latest + 1):
        raise ValueError(
            f"its format version is {version}, and this gqda reads up to version "
            f"{latest}; a later version needs a later gqda"
        )
    return version


def compute_checksum(arrays: Mapping[str, Array]) -> Array:
    """Return the (32,) SHA-256 of the names, dtypes, shapes and contents of `arrays`."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = np.ascontiguousarray(arrays[name])
        digest.update(f"{name} {array.dtype.str} {list(array.shape)}\n".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def encode_names(classes: Array, names: Names | None) -> dict[str, Any]:
    """Return the header entries for the labels `classes` and the feature `names`."""
    kind = classes.dtype.kind
    values = (classes.astype(np.int64) if kind in "mM" else classes).tolist()
    if isinstance(values[0], bytes):
        kind = "S"
        values = [value.decode("latin-1") for value in values]
    dtype = kind if kind in "USO" else classes.dtype.name
    return {"classes": values, "class_dtype": dtype, "feature_names": names}


def decode_names(header: Mapping[str, Any]) -> tuple[Array, Names | None]:
    """Return the labels and the feature names that `encode_names` put in `header`."""
    values = header["classes"]
    dtype = np.dtype(header["class_dtype"])
    require(dtype.itemsize <= 8, f"class_dtype must have at most 8 bytes, got {dtype}")
    if dtype.kind == "S":
        values = [value.encode("latin-1") for value in values]
    return np.array(values, dtype), _convert_lists_to_tuples(header["feature_names"])


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _validate_parameters(parameters: Parameters) -> None:
    """Raise unless the loaded `parameters` have consistent types, shapes and ranges."""
    check_choice(parameters.method, "method", _METHODS)
    check_choice(parameters.dtype, "dtype", ("float64", "float32"))
    rule = parameters.rule
    require_type("rule", rule, Rule)
    rule.validate()
    n_classes, n_features = rule.means.shape
    check_class_count(n_classes)
    require_equal("the shape of classes", parameters.classes.shape, (n_classes,))
    n_distinct = len(encode_labels(parameters.classes, n_classes)[0])
    require_equal("the number of distinct classes", n_distinct, n_classes)
    if parameters.names is not None:
        require_equal("the length of feature_names", len(parameters.names), n_features)
        require_equal(
            "the number of distinct feature_names", len(set(parameters.names)), n_features
        )
    for key, priors in (("priors", parameters.priors), ("shares", parameters.default_priors)):
        require_equal(f"the shape of {key}", priors.shape, (n_classes,))
        require_values(key, priors, priors >= 0, "non-negative")
        require(abs(priors.sum() - 1) < 1e-9, f"{key} must sum to 1, got {priors.sum()}")
    if parameters.counts is not None:
        require_equal("the shape of counts", parameters.counts.shape, (n_classes,))
        require_values("counts", parameters.counts, parameters.counts > 0, "positive")
    null_distribution = parameters.null_distribution
    require_type("reference", null_distribution, NullDistribution if rule.gaussian else type(None))
    if rule.gaussian and null_distribution:
        null_distribution.validate(len(rule.gaussian.means))
    is_tuned = parameters.method in TUNED_METHODS
    require_type("tuning", parameters.tuning, Tuning if is_tuned else type(None))
    if parameters.tuning:
        parameters.tuning.validate(n_classes)
