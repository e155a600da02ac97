"""The state of a model, which every fitting method produces and a file stores."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from gqda._input import check_fraction
from gqda._rules.null_distributions import NullDistribution
from gqda._rules.records import Record, stored_as
from gqda._rules.rule import Rule
from gqda._types import Array, Floats, Names

TUNED_METHODS = ("auto", "mixture")


@dataclass(frozen=True, eq=False)
class Tuning(Record):
    """The hyperparameters that one of TUNED_METHODS selected, and its held-out error rate."""

    kind: ClassVar[str] = "tuning"
    shrinkage: float = field(metadata=stored_as("shrinkage"))
    pooling: float = field(metadata=stored_as("pooling"))
    target: str = field(metadata=stored_as("target"))
    leave_one_out_error: float = field(metadata=stored_as("leave_one_out_error"))
    class_shrinkages: Floats = field(metadata=stored_as("class_shrinkages"))  # (K,)

    def validate(self, n_classes: int) -> None:
        """Raise if a field has the wrong type or shape, or is out of range."""
        check_fraction(self.shrinkage, "shrinkage")
        check_fraction(self.pooling, "pooling")
        check_fraction(self.leave_one_out_error, "leave_one_out_error")
        self.require_shapes(class_shrinkages=(n_classes,))


class Parameters(NamedTuple):
    """Everything that defines a model. `serialization.py` gives the stored key of each field."""

    method: str
    classes: Array  # (K,) labels
    names: Names | None  # of the features
    priors: Floats  # (K,)
    default_priors: Floats  # (K,): the class proportions in training
    counts: Floats | None  # (K,) effective row counts; None if the Gaussians were given
    rule: Rule
    null_distribution: NullDistribution | None  # by component; None for a screening rule
    tuning: Tuning | None = None
    dtype: str = "float64"

    @property
    def log_priors(self) -> Floats:
        """The (K,) log priors, with -inf for a prior of 0."""
        with np.errstate(divide="ignore"):
            return np.log(self.priors)
