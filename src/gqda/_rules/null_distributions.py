"""The distribution of the squared distance from a class to a new row of that class."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from gqda._rules.records import Record, require, require_equal, require_values, stored_as
from gqda._types import Array, Floats

_MAX_TABLES = 1000  # each takes about 10 kB, and half a millisecond to build


class NullDistribution(Record, ABC):
    """The distribution of each class's squared distances, which gives its p-values."""

    @abstractmethod
    def compute_survival(self, distances: Array) -> Array:
        """Return the (n, K) p-values of the (n, K) squared `distances`."""

    @abstractmethod
    def validate(self, n_classes: int) -> None:
        """Raise ValueError if a field has the wrong shape or is out of range."""

    def compute_marginal_survival(self, distances: Array, n_missing: Array, p: int) -> Array:
        """Return the p-values of rows in which (n, 1) `n_missing` < `p` features are missing.

        Each distance is mapped to the same χ² quantile on p features. By Wilson and Hilferty,
        (χ²/q)^⅓ is nearly normal, with mean 1 − 2/(9q) and variance 2/(9q).
        """
        q = p - n_missing
        roots = 1 - 2 / (9 * p) + (np.cbrt(distances / q) - 1 + 2 / (9 * q)) * np.sqrt(q / p)
        return self.compute_survival(p * roots**3)

    def pack_survival(self, n_classes: int, packer: Any) -> Any:
        """Return `compute_survival` as a kernel built by the CPU back end's `SurvivalPacker`.

        None means that there is no kernel, and `compute_survival` itself is used.
        """
        return None

    def select_classes(self, classes: Array) -> Self:
        """Return the distribution for the class indices `classes`, which may repeat."""
        return self


@dataclass(frozen=True, eq=False)
class ChiSquared(NullDistribution):
    """The distribution for Gaussians with known parameters."""

    kind: ClassVar[str] = "chi-squared"
    n_features: int = field(metadata=stored_as("n_features"))

    def compute_survival(self, distances: Array) -> Array:
        return self.compute_marginal_survival(distances, np.array(0), self.n_features)

    def compute_marginal_survival(self, distances: Array, n_missing: Array, p: int) -> Array:
        from scipy.special import chdtrc  # slow to import

        return chdtrc(np.maximum(self.n_features - n_missing, 1), distances)

    def pack_survival(self, n_classes: int, packer: Any) -> Any:
        return packer.pack_smooth(self.compute_survival, np.zeros(n_classes, np.intp))

    def validate(self, n_classes: int) -> None:
        require(self.n_features > 0, f"n_features must be positive, got {self.n_features}")


@dataclass(frozen=True, eq=False)
class Hotelling(NullDistribution):
    """The distribution for Gaussians whose parameters were estimated from `counts` rows."""

    kind: ClassVar[str] = "hotelling"
    n_features: int = field(metadata=stored_as("n_features"))
    counts: Floats = field(metadata=stored_as("counts"))  # (K,)

    def compute_survival(self, distances: Array) -> Array:
        return self.compute_marginal_survival(distances, np.array(0), self.n_features)

    def compute_marginal_survival(self, distances: Array, n_missing: Array, p: int) -> Array:
        from scipy.special import fdtrc  # slow to import

        n = self.counts
        q = self.n_features - n_missing
        p_values: Array = fdtrc(q, n - q, distances * (n * (n - q) / ((n * n - 1) * q)))
        return p_values

    def pack_survival(self, n_classes: int, packer: Any) -> Any:
        counts, table_indices = np.unique(self.counts, return_inverse=True)
        if len(counts) > _MAX_TABLES:
            return None
        return packer.pack_smooth(replace(self, counts=counts).compute_survival, table_indices)

    def select_classes(self, classes: Array) -> Self:
        return replace(self, counts=self.counts[classes])

    def validate(self, n_classes: int) -> None:
        self.require_shapes(counts=(n_classes,))
        require(self.n_features > 0, f"n_features must be positive, got {self.n_features}")
        is_valid = self.counts > self.n_features
        require_values("counts", self.counts, is_valid, f"above n_features={self.n_features}")


@dataclass(frozen=True, eq=False)
class Empirical(NullDistribution):
    """T interpolation tables of held-out distances, which classes may share.

    Class k looks up v = (D/scaleₖ)^powerₖ in its table. Past the last knot, the p-value is
    proportional to v^−tail_index.
    """

    kind: ClassVar[str] = "empirical"
    table_indices: Array = field(metadata=stored_as("tables"))  # (K,)
    scales: Floats = field(metadata=stored_as("units"))  # (K,)
    powers: Floats = field(metadata=stored_as("powers"))  # (K,)
    # (T + 1,): table t is knots[offsets[t] : offsets[t + 1]]
    table_offsets: Array = field(metadata=stored_as("bounds"))
    knots: Floats = field(metadata=stored_as("distances"))  # ascending within each table
    survivals: Floats = field(metadata=stored_as("survivals"))  # the p-value at each knot
    tail_indices: Floats = field(metadata=stored_as("tail_indices"))  # (T,)

    def _get_tables(self) -> list[tuple[Floats, Floats, float]]:
        """Return the knots, p-values and tail index of each table."""
        intervals = pairwise(self.table_offsets)
        return [
            (self.knots[start:stop], self.survivals[start:stop], tail_index)
            for (start, stop), tail_index in zip(intervals, self.tail_indices, strict=True)
        ]

    def compute_survival(self, distances: Array) -> Array:
        with np.errstate(over="ignore"):
            result: Floats = (np.maximum(distances, 0) / self.scales) ** self.powers
        for index, (knots, survivals, tail_index) in enumerate(self._get_tables()):
            classes = self.table_indices == index
            values = result[:, classes]
            interpolated = np.interp(values, np.append(0, knots), np.append(1, survivals))
            last_knot = max(knots[-1], np.finfo(float).tiny)
            tail_factors = (last_knot / np.maximum(values, last_knot)) ** tail_index
            result[:, classes] = interpolated * tail_factors
        return result

    def pack_survival(self, n_classes: int, packer: Any) -> Any:
        tables = self._get_tables()
        return packer.pack_piecewise(tables, self.table_indices, self.scales, self.powers)

    def select_classes(self, classes: Array) -> Self:
        return replace(
            self,
            table_indices=self.table_indices[classes],
            scales=self.scales[classes],
            powers=self.powers[classes],
        )

    def validate(self, n_classes: int) -> None:
        n_tables = len(self.tail_indices)
        n_knots = self.knots.size
        self.require_shapes(np.intp, table_indices=(n_classes,), table_offsets=(n_tables + 1,))
        self.require_shapes(scales=(n_classes,), powers=(n_classes,), tail_indices=(n_tables,))
        self.require_shapes(knots=(n_knots,), survivals=(n_knots,))
        is_index = (self.table_indices >= 0) & (self.table_indices < n_tables)
        require_values("tables", self.table_indices, is_index, f"indices below {n_tables}")
        require_values("units", self.scales, self.scales > 0, "positive")
        require_values("powers", self.powers, self.powers > 0, "positive")
        offsets = self.table_offsets
        require_values("bounds", offsets[1:], np.diff(offsets) > 0, "ascending")
        require_equal("bounds[0]", offsets[0], 0)
        require_equal("bounds[-1]", offsets[-1], n_knots)


def estimate_tail_index(distances: Floats) -> float:
    """Return Hill's estimate from the largest √m of m ascending `distances`, clipped to [2, 50]."""
    logs = np.log(np.maximum(distances[-int(np.sqrt(len(distances))) - 2 :], 1e-300))
    return float(1 / np.clip((logs - logs[0]).sum() / max(len(logs) - 1, 1), 0.02, 0.5))
