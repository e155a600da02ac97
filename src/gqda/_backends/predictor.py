"""The interface between a model and a back end."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gqda._rules.null_distributions import NullDistribution
from gqda._rules.rule import Rule
from gqda._types import Array, Floats, Names

if TYPE_CHECKING:
    from gqda._backends.output_specs import OutputSpec


class ModelParameters(Protocol):
    """The attributes of `_model.parameters.Parameters` that back ends read."""

    @property
    def method(self) -> str: ...
    @property
    def classes(self) -> Array: ...
    @property
    def names(self) -> Names | None: ...
    @property
    def log_priors(self) -> Floats: ...
    @property
    def default_priors(self) -> Floats: ...
    @property
    def rule(self) -> Rule: ...
    @property
    def null_distribution(self) -> NullDistribution | None: ...
    @property
    def dtype(self) -> str: ...


class ScoringOptions(NamedTuple):
    """The arguments of one scoring call, other than the rows."""

    omit_missing: bool = False  # nan_policy="omit"
    workers: int | None = None
    argument: Any = None  # the output's own argument, such as costs, as the user passed it


class Predictor[TableT](Protocol):
    """One model's rule, prepared for one back end."""

    def compute(self, output: OutputSpec, table: TableT, options: ScoringOptions) -> Any:
        """Return `output` for the rows of `table`, with the leading axes of the user's input."""


class Cache:
    """Values that are built on first use. Threads may race, and build equal values twice."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get_or_build[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Return the value for `key`, calling `build` if there is none yet."""
        if key not in self._values:
            self._values[key] = build()
        value: T = self._values[key]
        return value
