"""Predicates on user objects. None of them imports an optional dependency."""

import sys
from collections.abc import Collection
from typing import Any

import numpy as np


def is_instance_of(value: object, module_name: str, class_name: str) -> bool:
    """`isinstance` for a class given by name. False if its module has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_missing(value: object) -> bool:
    """Whether `value` is None, NaN, `np.ma.masked`, `pd.NA` or `pd.NaT`."""
    pandas = sys.modules.get("pandas")
    return (
        value is None
        or value is np.ma.masked
        or (pandas is not None and (value is pandas.NA or value is pandas.NaT))
        or (isinstance(value, float | np.floating) and bool(np.isnan(value)))
    )


def is_container(value: Any) -> bool:
    """Whether `value` is a record, or a sized object other than a string or a 0-D array."""
    if isinstance(value, np.void) or hasattr(value, "__dataclass_fields__"):
        return True
    is_sized = hasattr(value, "__len__") and not isinstance(value, str | bytes)
    return is_sized and getattr(value, "ndim", 1) > 0


def is_default_index(keys: Collection[object]) -> bool:
    """Whether `keys` are 0, 1, 2, ..., which pandas assigns to an unlabelled axis."""
    return list(keys) == list(range(len(keys)))
