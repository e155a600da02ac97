"""The interface of a classification rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from gqda._rules.covariances import Float32Sensitivity
from gqda._rules.records import Record, require, stored_as
from gqda._types import Array, Floats

if TYPE_CHECKING:
    from gqda._rules.gaussian import Gaussian


@dataclass(frozen=True, eq=False)
class Rule(Record, ABC):
    """A function from a row to K class scores.

    `compute_scores` is the reference implementation, which the CPU kernels reproduce.
    """

    means: Floats = field(metadata=stored_as("means"))  # (K, p)

    @abstractmethod
    def compute_scores(self, xp: Any, Z: Any, log_priors: Any) -> Any:
        """Return the (n, K) scores of the (n, p) rows `Z`. A non-finite row has no finite score."""

    @abstractmethod
    def compute_covariances(self) -> Floats:
        """Return the (K, p, p) class covariances. The caller checks the size limit."""

    @abstractmethod
    def compute_covariance_log_dets(self) -> Floats:
        """Return the (K,) log-determinants of those matrices, with -inf for a singular one."""

    @abstractmethod
    def estimate_float32_sensitivity(self) -> Float32Sensitivity:
        """Return the sensitivity to float32 rounding of each class or mixture component."""

    @property
    def gaussian(self) -> Gaussian | None:
        """The Gaussian rule that gives this rule's distances, or None if it has no distances."""
        return None

    def label_components(self, classes: Array) -> Array:
        """Return the label of each component, given the (K,) `classes`."""
        return classes

    def warp_rows(self, xp: Any, Z: Any) -> Any:
        """Return the (n, p) rows `Z` in the coordinates of `gaussian`."""
        return Z

    def combine_contributions(
        self, component_contributions: Iterator[Floats], get_baseline_scores: Callable[[], Floats]
    ) -> Iterator[Floats]:
        """Yield each class's (n, p) contributions, given those of each component in turn.

        `get_baseline_scores` returns the components' scores at the baseline.
        """
        return component_contributions

    @property
    def entries_per_row(self) -> int:
        """The approximate entries for each row in the largest untiled array of `compute_scores`."""
        return int(max(self.means.shape))

    def shift_origin(self, origin: Floats) -> Self | None:
        """Return the rule that scores z − origin as this one scores z, or None if there is none."""
        return None

    def adapt_to_dtype(self, dtype: str) -> Self:
        """Return the equivalent rule whose array API scores are most accurate in `dtype`."""
        return self

    def validate(self) -> None:
        """Raise ValueError if a field has the wrong shape or is out of range."""
        require(
            self.means.ndim == 2 and self.means.size,
            f"the shape of means must be (K, p) with no empty axis, got {self.means.shape}",
        )
        self.require_shapes(means=self.means.shape)
