"""Preparing a rule for evaluation in the array API at a given precision."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gqda._rules.records import Record
from gqda._rules.rule import Rule
from gqda._types import Floats


@dataclass(frozen=True, eq=False)
class AdaptedRule(Record):
    """A rule that takes rows relative to `origin`. It is never stored."""

    rule: Rule
    origin: Floats | None  # (p,), or None for no shift

    def shift_rows(self, Z: Any) -> Any:
        """Return the (n, p) rows `Z` relative to `origin`."""
        return Z if self.origin is None else Z - self.origin


def adapt_rule(rule: Rule, dtype: str) -> AdaptedRule:
    """Return the form of `rule` that is most accurate once its arrays are rounded to `dtype`."""
    rule = rule.adapt_to_dtype(dtype)
    if dtype == "float32":
        # An offset common to all means would cost them digits. So subtract it from the means in
        # float64, and from the rows, where the subtraction is exact. The origin is the point of the
        # means' bounding box nearest 0, so no mean grows.
        origin = np.clip(0, rule.means.min(0), rule.means.max(0)).astype(dtype).astype(np.float64)
        if origin.any() and (shifted := rule.shift_origin(origin)):
            return AdaptedRule(shifted, origin)
    return AdaptedRule(rule, None)
