"""How a Gaussian rule combines a squared distance D and a log-determinant into its statistic T.

For a row in which q of the p features are observed, with D and Σ restricted to those,

    T = scale(q)·h(D) + temperature·log|Σ| + offset(q)

h(D) is D for Gaussian tails, and log(1 + D/tail_scale) for those of Student's t.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from gqda._rules.corrections import CORRECTIONS, compute_correction, get_row_count_bound
from gqda._rules.records import Record, require, require_equal, require_values, stored_as
from gqda._types import Floats


class Adjustment(Record, ABC):
    """The coefficients of T for K classes."""

    temperature: float
    degrees_of_freedom: float | None  # of Student's t; None for Gaussian tails

    @property
    def tail_scales(self) -> Floats | None:
        """The (K,) divisors of D in h(D), or None for Gaussian tails."""
        return None

    @abstractmethod
    def compute_coefficients(self, xp: Any, n_observed: int, n_features: int) -> tuple[Any, Any]:
        """Return the K scales and offsets, as arrays or lists. Offsets are 0 if n_observed is."""

    @abstractmethod
    def validate(self, n_classes: int, n_features: int) -> None:
        """Raise ValueError if a field has the wrong shape or is out of range."""


@dataclass(frozen=True, eq=False)
class Calibrated(Adjustment):
    """T = −2·(temperature·log f + bias·q/p), up to a term common to all classes.

    f is the Gaussian or Student density with shape matrix Σ/weight. The biases are fitted on
    complete rows, so they are scaled by the observed fraction q/p.
    """

    kind: ClassVar[str] = "calibrated"
    weights: Floats = field(metadata=stored_as("weights"))  # (K,)
    biases: Floats = field(metadata=stored_as("biases"))  # (K,)
    temperature: float = field(default=1.0, metadata=stored_as("temperature"))
    degrees_of_freedom: float | None = field(default=None, metadata=stored_as("degrees_of_freedom"))

    @classmethod
    def make_identity(cls, n_classes: int) -> Self:
        """Return the adjustment with T = D + log|Σ|."""
        return cls(weights=np.ones(n_classes), biases=np.zeros(n_classes))

    @property
    def tail_scales(self) -> Floats | None:
        return None if self.degrees_of_freedom is None else self.degrees_of_freedom / self.weights

    def compute_coefficients(self, xp: Any, n_observed: int, n_features: int) -> tuple[Any, Any]:
        scales = self.weights
        if self.degrees_of_freedom is not None:
            scales = (n_observed + self.degrees_of_freedom) * xp.ones_like(self.weights)
        per_feature = self.temperature * xp.log(self.weights) + 2 / n_features * self.biases
        return self.temperature * scales, -n_observed * per_feature

    def validate(self, n_classes: int, n_features: int) -> None:
        self.require_shapes(weights=(n_classes,), biases=(n_classes,))
        require_values("weights", self.weights, self.weights > 0, "positive")
        require(
            0 <= self.temperature < np.inf,
            f"temperature must be finite and non-negative, got {self.temperature}",
        )
        require(
            self.degrees_of_freedom is None or 2 < self.degrees_of_freedom < np.inf,
            f"degrees_of_freedom must be finite and above 2, got {self.degrees_of_freedom}",
        )


@dataclass(frozen=True, eq=False)
class Corrected(Adjustment):
    """The generalized rule's correction for estimating q features from `counts` rows a class."""

    kind: ClassVar[str] = "corrected"
    counts: list[float] = field(metadata=stored_as("counts"))
    correction: str = field(metadata=stored_as("correction"))

    temperature = 1.0
    degrees_of_freedom = None

    def compute_coefficients(self, xp: Any, n_observed: int, n_features: int) -> tuple[Any, Any]:
        pairs = [compute_correction(n, n_observed, self.correction) for n in self.counts]
        return [scale for scale, _ in pairs], [offset for _, offset in pairs]

    def validate(self, n_classes: int, n_features: int) -> None:
        require(
            self.correction in CORRECTIONS,
            f"correction must be one of {CORRECTIONS}, got {self.correction!r}",
        )
        require_equal("the length of counts", len(self.counts), n_classes)
        bound = get_row_count_bound(n_features, self.correction)
        is_valid = [bound < n < np.inf for n in self.counts]
        require_values("counts", self.counts, is_valid, f"finite and above {bound}")


def make_closed_form_adjustment(counts: Floats, correction: str | None) -> Adjustment:
    """Return the generalized rule's adjustment, or the plug-in rule's if `correction` is None."""
    if correction:
        return Corrected(counts.tolist(), correction)
    return Calibrated.make_identity(len(counts))
