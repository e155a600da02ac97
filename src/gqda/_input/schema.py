"""The features that a model or a stream expects, and the feature names of a vector column."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import NamedTuple

from gqda._types import Names

_VECTOR_FEATURE_PATTERN = re.compile(r"(.*)\[\d+\]", re.DOTALL)


class Schema(NamedTuple):
    """The expected feature names, or None if features match by position, and their count."""

    names: Names | None
    n_features: int

    @property
    def vector_widths(self) -> Mapping[str, int]:
        """The number of features of each vector column, by column name."""
        return count_vector_features(self.names or ())


@lru_cache(maxsize=32)
def expand_vector_name(name: Hashable, width: int) -> Names:
    """Return the `width` feature names of the vector column `name`: name[0], name[1], ..."""
    return tuple(f"{name}[{index}]" for index in range(width))


@lru_cache(maxsize=32)
def count_vector_features(names: Names) -> Mapping[str, int]:
    """Invert `expand_vector_name`: map each vector column in the features `names` to its width."""
    matches = (_VECTOR_FEATURE_PATTERN.fullmatch(name) for name in names if isinstance(name, str))
    widths = Counter(match[1] for match in matches if match)
    return {column: width for column, width in widths.items() if column not in names}
