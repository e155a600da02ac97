"""The pickled state of a `Statistics`: a versioned dictionary of plain arrays.

Every key in this module is part of the stored format, and must never change.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gqda._fit.active_columns import ActiveColumns
from gqda._fit.moments import Moments
from gqda._fit.row_split import RowSplit
from gqda._fit.sampling import Sample, SampleRows, make_empty_sample
from gqda._fit.summary import SampleLimit, Summary
from gqda._model import migration, serialization

STATISTICS_VERSION = 3

# The stored key of each field of a named tuple, in the order of the fields
_LIMIT_KEYS = ("sample_size", "only_while_wide", "irregular_size")
_MOMENT_KEYS = (
    "classes",
    "names",
    "weights",
    "sizes",
    "means",
    "variances",
    "low",
    "high",
    "pooled",
    "covariances",
    "has_holes",  # the field has_missing
    "has_labels",
)
_ROW_KEYS = ("values", "codes", "weights", "groups", "hashes", "positions")
_ACTIVE_KEYS = ("indices", "n_features", "names")


def _encode_fields(fields: tuple[Any, ...], keys: tuple[str, ...]) -> dict[str, Any]:
    """Return the values of the named tuple `fields` under their stored `keys`."""
    return dict(zip(keys, fields, strict=True))


def _decode_fields[T](
    tuple_type: Callable[..., T], keys: tuple[str, ...], stored: dict[str, Any]
) -> T:
    """Build a `tuple_type` from `stored`. A key that an older version lacks gets its default."""
    field_keys = zip(tuple_type._fields, keys, strict=True)  # type: ignore[attr-defined]
    return tuple_type(**{field: stored[key] for field, key in field_keys if key in stored})


def _encode_sample(sample: Sample) -> dict[str, Any]:
    return {
        "size": sample.size,
        "has_groups": sample.has_groups,
        "quota": sample.quota,
        "rows": _encode_fields(sample.rows, _ROW_KEYS),
    }


def _decode_sample(stored: dict[str, Any], default_size: int) -> Sample:
    """Invert `_encode_sample`. Older versions stored no size, and get `default_size`."""
    # Before version 3 the order of the rows was not stored. Equal positions mean "unknown order".
    row_defaults = {"positions": np.zeros(len(stored["rows"]["codes"]), np.int64)}
    rows = _decode_fields(SampleRows, _ROW_KEYS, row_defaults | stored["rows"])
    sample = Sample(stored.get("size", default_size), stored["has_groups"], rows, stored["quota"])
    return sample.map_values(np.asarray)  # rehashes, since version 1 had another hash function


def encode_state(limit: SampleLimit, summary: Summary | None) -> dict[str, Any]:
    """Return the state of a `Statistics` with `limit` and `summary`, which must be flushed."""
    state = {"format_version": STATISTICS_VERSION, "budget": _encode_fields(limit, _LIMIT_KEYS)}
    if summary is None:
        return state
    state["moments"] = _encode_fields(summary.moments, _MOMENT_KEYS)
    state["n_rows"] = summary.n_rows
    if summary.sample:
        state["sample"] = _encode_sample(summary.sample)
    if summary.split:
        regular, irregular, limits = summary.split
        state["split"] = {
            "regular": regular and _encode_fields(regular, _MOMENT_KEYS),
            "irregular": _encode_sample(irregular),
            "limits": limits,
        }
    if summary.active:
        state["active"] = _encode_fields(summary.active, _ACTIVE_KEYS)
    return state


def decode_state(state: dict[str, Any]) -> tuple[SampleLimit, Summary | None]:
    """Invert `encode_state`, for a `state` of any version up to STATISTICS_VERSION."""
    version = serialization.check_version(state.get("format_version", 1), STATISTICS_VERSION)
    if version == 1:
        state = migration.upgrade_statistics(state)
    limit = _decode_fields(SampleLimit, _LIMIT_KEYS, state["budget"])
    if "moments" not in state:
        return limit, None
    moments = _decode_fields(Moments, _MOMENT_KEYS, state["moments"])
    sample = _decode_sample(state["sample"], limit.sample_size) if "sample" in state else None
    split = None
    if state.get("split"):
        split = _decode_split(state["split"])
    elif sample and version != STATISTICS_VERSION:
        split = _infer_split(moments, sample)
    active = None
    if "active" in state:
        active = _decode_fields(ActiveColumns, _ACTIVE_KEYS, state["active"])
    return limit, Summary(moments, sample, split, active, state.get("n_rows", 1))


def _decode_split(stored: dict[str, Any]) -> RowSplit:
    regular = stored["regular"] and _decode_fields(Moments, _MOMENT_KEYS, stored["regular"])
    return RowSplit(regular, _decode_sample(stored["irregular"], default_size=0), stored["limits"])


def _infer_split(moments: Moments, sample: Sample) -> RowSplit | None:
    """Return a split for a version that stored none, or None if the summary needs none.

    All rows count as regular or, if any has a missing value, all as irregular.
    """
    limits = np.zeros((2, moments.n_features))
    if moments.has_missing:
        return None if sample.is_complete else RowSplit(None, sample, limits)
    irregular = make_empty_sample(sample.size, has_groups=False, n_features=moments.n_features)
    return RowSplit(moments, irregular, limits) if moments.detail else None
