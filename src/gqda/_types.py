"""Type aliases shared by the package."""

import os
from collections.abc import Hashable, Mapping
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]
type Floats = NDArray[np.float64]
type Names = tuple[Hashable, ...]  # column or feature names
type Method = Literal["auto", "mixture", "plugin", "generalized", "subgroup", "componentwise"]
type Correction = Literal["asymptotic", "exact"]
type NanPolicy = Literal["raise", "omit"]
type Outliers = Literal["auto", "keep"]
type Priors = ArrayLike | Mapping[Any, float] | Literal["uniform"] | None
type File = str | bytes | os.PathLike[str] | os.PathLike[bytes] | IO[bytes]
# Any accepted X. Arrays, frames, sparse matrices and records have no common base type.
type Rows = Any
