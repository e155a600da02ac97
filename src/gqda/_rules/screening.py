"""The rules that select a few features for each row and pair of classes, and compare on those."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from gqda._rules.array_api import concat, get_dtype_and_device
from gqda._rules.covariances import Float32Sensitivity
from gqda._rules.factors import SingularCovarianceError, compute_amplification, compute_whiteners
from gqda._rules.posterior import get_max_score_magnitude
from gqda._rules.records import require, require_type, require_values, stored_as
from gqda._rules.rule import Rule
from gqda._rules.scatters import Scatters
from gqda._rules.tiles import split_classes
from gqda._types import Floats


def compute_group_starts(n_features: int, group_size: int) -> list[int]:
    """Return the first feature of each consecutive group. The last two groups may overlap."""
    return [min(start, n_features - group_size) for start in range(0, n_features, group_size)]


@dataclass(frozen=True, eq=False)
class Screening(Rule):
    """With G = T_b − T_a on the selected features, a's margin over b is G/2 + log(π_a/π_b).

    T = scale·D + log|Σ| + offset, where D is a squared distance. A class's score is its smallest
    margin, or 0 if that is positive. No class is compared against a class of prior 0.
    """

    scales: Floats = field(metadata=stored_as("scales"))  # (K,)
    offsets: Floats = field(metadata=stored_as("offsets"))  # (K,)
    scatters: Scatters = field(metadata=stored_as("scatters"))
    screen_size: int = field(metadata=stored_as("screen_size"))

    @abstractmethod
    def compute_candidate_statistics(self, xp: Any, Z: Any) -> Any:
        """Return the (n, K, n_candidates) statistics T on each candidate group or feature."""

    @abstractmethod
    def compute_gains(self, xp: Any, Z: Any, a: int, differences: Any) -> Any:
        """Return the (n, K − a − 1) values G of class `a` against each later class.

        `differences` holds the candidate statistics of those classes minus those of `a`.
        """

    def compute_scores(self, xp: Any, Z: Any, log_priors: Any) -> Any:
        # score = log π_a + min over b of (G/2 − log π_b), where G = 0 for b = a.
        statistics = self.compute_candidate_statistics(xp, Z)
        final_minima = []
        running_minima = xp.zeros_like(Z[:, :1]) - log_priors  # of classes a and later
        for a in range(self.means.shape[0] - 1):
            differences = statistics[:, a + 1 :, :] - statistics[:, a : a + 1, :]
            half_gains = self.compute_gains(xp, Z, a, differences) / 2
            later_minimum = xp.min(half_gains - log_priors[a + 1 :], axis=1, keepdims=True)
            final_minima.append(xp.minimum(running_minima[:, :1], later_minimum))
            running_minima = xp.minimum(running_minima[:, 1:], -half_gains - log_priors[a])
        is_valid = xp.sum(statistics, axis=(1, 2))[:, None] < get_max_score_magnitude(xp, Z.dtype)
        scores = log_priors + concat(xp, [*final_minima, running_minima], axis=1)
        return xp.where(is_valid, scores, math.nan)

    def compute_covariances(self) -> Floats:
        return self.scatters.to_matrices()

    def compute_covariance_log_dets(self) -> Floats:
        return self.scatters.compute_log_dets()

    def shift_origin(self, origin: Floats) -> Self:
        return replace(self, means=self.means - origin)

    def validate(self) -> None:
        super().validate()
        n_classes, n_features = self.means.shape
        self.require_shapes(scales=(n_classes,), offsets=(n_classes,))
        require_values("scales", self.scales, self.scales >= 0, "non-negative")
        require_type("scatters", self.scatters, Scatters)
        self.scatters.validate(n_classes, n_features)
        require(
            type(self.screen_size) is int and 0 < self.screen_size <= n_features,
            f"screen_size must be an integer from 1 to {n_features}, got {self.screen_size!r}",
        )


@dataclass(frozen=True, eq=False)
class Subgroup(Screening):
    """Selects the group of q = screen_size consecutive features with the largest |G|."""

    kind: ClassVar[str] = "subgroup"
    # (K, n_groups, q, q): the inverses of the groups' lower Cholesky factors
    whiteners: Floats = field(metadata=stored_as("whiteners"))
    log_dets: Floats = field(metadata=stored_as("log_dets"))  # (K, n_groups)

    @property
    def group_starts(self) -> list[int]:
        """The first feature of each group."""
        return compute_group_starts(self.means.shape[1], self.screen_size)

    @property
    def entries_per_row(self) -> int:
        return max(super().entries_per_row, len(self.group_starts) * int(self.means.shape[0]))

    def compute_candidate_statistics(self, xp: Any, Z: Any) -> Any:
        rows = self._split_into_groups(xp, Z)
        means = self._split_into_groups(xp, self.means)
        tile_distances = []
        for tile in split_classes(Z, slice(0, self.means.shape[0]), Z.shape[1]):
            deviations = rows - xp.moveaxis(means[:, tile, None, :], 0, 1)  # (tile, n_groups, n, q)
            whitened = deviations @ xp.moveaxis(self.whiteners[tile, ...], 2, 3)
            tile_distances.append(xp.sum(whitened**2, axis=3))
        distances = xp.moveaxis(concat(xp, tile_distances, axis=0), 2, 0)
        return self.scales[:, None] * distances + (self.log_dets + self.offsets[:, None])

    def _split_into_groups(self, xp: Any, rows: Any) -> Any:
        """Rearrange the (n, p) `rows` as (n_groups, n, q)."""
        p = rows.shape[1]
        q = self.screen_size
        if p % q:
            rows = concat(xp, [rows[:, : p - p % q], rows[:, p - q :]], axis=1)
        return xp.moveaxis(xp.reshape(rows, (-1, len(self.group_starts), q)), 0, 1)

    def compute_gains(self, xp: Any, Z: Any, a: int, differences: Any) -> Any:
        selected = xp.argmax(xp.abs(differences), axis=2, keepdims=True)
        return xp.squeeze(xp.take_along_axis(differences, selected, axis=2), axis=2)

    def estimate_float32_sensitivity(self) -> Float32Sensitivity:
        variances = self.scatters.compute_variances()
        groups = np.add.outer(self.group_starts, np.arange(self.screen_size))
        amplifications = compute_amplification(self.whiteners, variances[:, groups])
        return Float32Sensitivity(variances, amplifications.max(1))

    def validate(self) -> None:
        super().validate()
        shape = (len(self.means), len(self.group_starts))
        self.require_shapes(whiteners=(*shape, self.screen_size, self.screen_size), log_dets=shape)


@dataclass(frozen=True, eq=False)
class Componentwise(Screening):
    """Selects the features with the largest univariate |G|, and computes G on them jointly."""

    kind: ClassVar[str] = "componentwise"
    # Both (K, p). On one feature, T = weight·(z − mean)² + offset.
    feature_weights: Floats = field(metadata=stored_as("weights"))
    feature_offsets: Floats = field(metadata=stored_as("volumes"))

    @property
    def entries_per_row(self) -> int:
        n_classes, n_features = self.means.shape
        return int(n_features * max(n_classes, self.screen_size))

    def compute_candidate_statistics(self, xp: Any, Z: Any) -> Any:
        return self.feature_weights * (Z[:, None, :] - self.means) ** 2 + self.feature_offsets

    def compute_gains(self, xp: Any, Z: Any, a: int, differences: Any) -> Any:
        gains = []
        for b in range(a + 1, self.means.shape[0]):
            order = xp.argsort(-xp.abs(differences[:, b - a - 1, :]), axis=1, stable=True)
            selected = order[:, : self.screen_size]
            statistics_b = self._compute_joint_statistics(xp, Z, b, selected)
            gains.append(statistics_b - self._compute_joint_statistics(xp, Z, a, selected))
        return xp.stack(gains, axis=1)

    def _compute_joint_statistics(self, xp: Any, Z: Any, k: int, selected: Any) -> Any:
        """Return class k's (n,) statistics T on the (n, q) `selected` features; NaN if singular."""
        linalg = xp.linalg
        epsilon = float(xp.finfo(Z.dtype).eps)
        # Some libraries raise on an exactly zero pivot, so scale the diagonal up by a few ε.
        ridge = 1 + 4 * epsilon * xp.eye(self.screen_size, **get_dtype_and_device(Z))
        submatrices = self.scatters.compute_submatrices(xp, k, selected) * ridge
        inverses = linalg.inv(submatrices)
        deviations = xp.take_along_axis(Z - self.means[k, :], selected, axis=1)[:, :, None]
        distances = xp.sum(deviations * (inverses @ deviations), axis=(1, 2))
        statistics = self.scales[k] * distances + linalg.slogdet(submatrices)[1] + self.offsets[k]
        # S ∘ S⁻¹ has a large entry only if the features are nearly linearly dependent.
        is_regular = xp.max(xp.abs(submatrices * inverses), axis=(1, 2)) < epsilon ** (-2 / 3)
        return xp.where(is_regular, statistics, math.nan)

    def estimate_float32_sensitivity(self) -> Float32Sensitivity:
        # This rule factors in float32, which loses twice as many digits. If a class's full matrix
        # is singular, nothing is known until a row selects its features.
        variances = self.scatters.compute_variances()
        amplifications = np.zeros(len(self.means))
        for k in np.flatnonzero(np.isfinite(self.scatters.compute_log_dets())):
            matrix = self.scatters.to_matrices()[k, None]
            whitener = compute_whiteners(matrix, SingularCovarianceError)[0][0]
            amplifications[k] = (100 * (whitener**2).sum(0) * variances[k]).max()
        return Float32Sensitivity(variances, amplifications)

    def validate(self) -> None:
        super().validate()
        self.require_shapes(feature_weights=self.means.shape, feature_offsets=self.means.shape)
