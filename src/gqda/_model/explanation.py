"""The result of `Model.explain`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from gqda._input import as_array, get_array_adapter
from gqda._types import Array, Floats, Names

TERM_NAMES = ("log_prior", "volume", "distance", "correction")
_ROW_ARRAYS = (*TERM_NAMES, "rivals", "features")  # the attributes with an entry for each row
_PICKLE_KEYS = ("classes", *_ROW_ARRAYS, "feature_names")  # each is also its attribute's name
_MAX_PRINTED_ROWS = 5


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """The terms of each class's score. Prints as a table; ``explanation[i]`` is that of row i.

    The four terms have the shape of `Model.scores`, such as (n, K), and sum to it. For a screening
    rule, column k is class k's term minus that of its strongest competitor, and so all zero for the
    predicted class.

    Attributes
    ----------
    classes : ndarray, shape (K,)
    log_prior : ndarray
        log π.
    volume : ndarray
        −½ log|S|.
    distance : ndarray
        −½ of the squared Mahalanobis distance.
    correction : ndarray
        The remainder: the correction for the dimension or, for auto, the calibration and tail
        shape. A mixture's volume and distance are those of its nearest component, and the other
        components count here.
    rivals : ndarray of int, shape (n, K), or None
        For a screening rule, the index in `classes` of the class against which each class has its
        smallest margin.
    features : ndarray of int, shape (n, K, screen_size), or None
        For a screening rule, the columns on which those two classes were compared.
    feature_names : tuple or None
    """

    classes: Array
    log_prior: Floats
    volume: Floats
    distance: Floats
    correction: Floats
    rivals: Array | None = None
    features: Array | None = None
    feature_names: Names | None = None

    __module__ = "gqda"

    @property
    def scores(self) -> Floats:
        """The sum of the four terms."""
        return self.log_prior + self.volume + (self.distance + self.correction)

    def __getitem__(self, rows: Any) -> Explanation:
        if self.distance.ndim == 1:
            raise TypeError("This explanation is of one row already.")
        return self._map_row_arrays(lambda values: values[rows])

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _PICKLE_KEYS}

    def __repr__(self) -> str:
        if get_array_adapter(self.distance):
            return repr(self._map_row_arrays(lambda values: as_array(values, "the explanation")))
        if self.distance.ndim == 1:
            return self._format_table()
        leading_shape = self.distance.shape[:-1]
        tables = [
            f"row {', '.join(map(str, index))}\n{self[index]._format_table()}"
            for index in islice(np.ndindex(leading_shape), _MAX_PRINTED_ROWS)
        ]
        n_omitted = math.prod(leading_shape) - _MAX_PRINTED_ROWS
        if n_omitted > 0:
            tables.append(f"... and {n_omitted} more rows")
        return "\n\n".join(tables) or "no rows"

    def _map_row_arrays(self, function: Callable[[Array], Array]) -> Explanation:
        """Return a copy with `function` applied to each array that has an entry for each row."""
        arrays = {name: getattr(self, name) for name in _ROW_ARRAYS}
        mapped: dict[str, Any] = {
            name: function(array) for name, array in arrays.items() if array is not None
        }
        return replace(self, **mapped)

    def _format_table(self) -> str:
        """Return the text table of an explanation of one row."""
        labels = [_format_name(label) for label in self.classes.tolist()]
        columns = [["class", *labels]]
        for name in (*TERM_NAMES, "scores"):
            columns.append([name, *(f"{value + 0.0:.3f}" for value in getattr(self, name))])
        columns[-1][0] = "score"
        widths = [max(map(len, column)) for column in columns]
        lines = [
            "  ".join(map(str.rjust, row, widths, strict=True))
            for row in zip(*columns, strict=True)
        ]
        best = int(self.scores.argmax())
        lines[best + 1] += "  <- best"
        if self.rivals is not None and self.features is not None:
            names = self.feature_names
            features = [_format_name(j if names is None else names[j]) for j in self.features[best]]
            competitor = labels[self.rivals[best]]
            lines.append(f"{labels[best]} against {competitor}, on features: {', '.join(features)}")
        return "\n".join(lines)


def _format_name(value: object) -> str:
    """Return ``str(value)``, or its repr if that has unprintable characters."""
    return str(value) if str(value).isprintable() else repr(value)
