"""The rule with several Gaussian or Student components a class, on optionally warped features."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from gqda._rules.covariances import Float32Sensitivity
from gqda._rules.gaussian import Gaussian
from gqda._rules.records import (
    Record,
    require,
    require_equal,
    require_type,
    require_values,
    stored_as,
)
from gqda._rules.rule import Rule
from gqda._types import Array, Floats


@dataclass(frozen=True, eq=False)
class Warp(Record):
    """Maps a column x to asinh((x − center)·inverse_scale), or to x if its inverse scale is 0."""

    kind: ClassVar[str] = "warp"
    centers: Floats = field(metadata=stored_as("centres"))  # (p,)
    inverse_scales: Floats = field(metadata=stored_as("bends"))  # (p,)

    def apply(self, xp: Any, Z: Any) -> Any:
        """Return the warped (n, p) rows `Z`."""
        warped = xp.asinh((Z - self.centers) * self.inverse_scales)
        return xp.where(self.inverse_scales > 0, warped, Z)

    def invert(self, warped: Floats) -> Floats:
        """Return the (..., p) `warped` rows in their original units."""
        rows = warped.copy()
        mask = self.inverse_scales > 0
        rows[..., mask] = np.sinh(rows[..., mask]) / self.inverse_scales[mask] + self.centers[mask]
        return rows

    def select_columns(self, columns: Array) -> Warp:
        """Return the warp of the given `columns`."""
        return Warp(self.centers[columns], self.inverse_scales[columns])

    def compute_log_jacobians(self, warped: Floats) -> Floats:
        """Return the (n,) sums of log(inverse_scale/cosh w) over the observed `warped` values w."""
        mask = self.inverse_scales > 0
        magnitudes = np.abs(warped[:, mask])
        logs = (
            np.log(2 * self.inverse_scales[mask]) - magnitudes - np.log1p(np.exp(-2 * magnitudes))
        )
        log_jacobians: Floats = np.nansum(logs, axis=1)
        return log_jacobians


@dataclass(frozen=True, eq=False)
class Mixture(Rule):
    """score = log prior + temperature·log Σ weight·exp(component score), over a class's components.

    There are M components, and at most c in one class. `means` are those of the classes, in the
    original units.
    """

    kind: ClassVar[str] = "mixture"
    # A rule on the warped columns whose M "classes" are the components, ordered by class
    components: Gaussian = field(metadata=stored_as("components"))
    # (K, c): each row sums to 1, and is padded with zeros
    weights: Floats = field(metadata=stored_as("weights"))
    # (K, c): the component of each weight; the padding repeats the class's last component
    component_indices: Array = field(metadata=stored_as("members"))
    temperature: float = field(metadata=stored_as("temperature"))
    warp: Warp | None = field(metadata=stored_as("warp"))

    @classmethod
    def from_components(
        cls,
        means: Floats,
        components: Gaussian,
        component_classes: Array,
        weights: Floats,
        temperature: float,
        warp: Warp | None,
    ) -> Self:
        """Build a mixture from (M,) ascending `component_classes` and within-class `weights`."""
        counts = np.bincount(component_classes)
        indices = _build_component_indices(counts)
        is_component = np.arange(counts.max()) < counts[:, None]
        return cls(means, components, weights[indices] * is_component, indices, temperature, warp)

    @property
    def gaussian(self) -> Gaussian:
        return self.components

    @cached_property
    def component_offsets(self) -> Array:
        """The (K + 1,) offsets such that class k has the components offsets[k]:offsets[k + 1]."""
        return np.append(self.component_indices[:, 0], self.component_indices[-1, -1] + 1)

    @property
    def component_classes(self) -> Array:
        """The (M,) class index of each component."""
        return np.arange(len(self.means)).repeat(np.diff(self.component_offsets))

    @property
    def component_weights(self) -> Floats:
        """The (M,) weight of each component within its class."""
        return self.weights[self.weights > 0]

    @property
    def entries_per_row(self) -> int:
        return max(super().entries_per_row, math.prod(self.component_indices.shape))

    def label_components(self, classes: Array) -> Array:
        return classes[self.component_classes]

    def warp_rows(self, xp: Any, Z: Any) -> Any:
        return self.warp.apply(xp, Z) if self.warp else Z

    def group_by_class(self, xp: Any, values: Any) -> Any:
        """Rearrange the components' (n, M) `values` as (n, K, c)."""
        selected = xp.take(values, xp.reshape(self.component_indices, (-1,)), axis=1)
        return xp.reshape(selected, (-1, *self.component_indices.shape))

    def compute_log_sums(self, xp: Any, log_values: Any) -> Any:
        """Return the (n, K) values log Σ weight·exp(log_value), for (n, M) `log_values`."""
        grouped = self.group_by_class(xp, log_values)
        maxima = xp.max(grouped, axis=2)
        return maxima + xp.log(xp.sum(self.weights * xp.exp(grouped - maxima[..., None]), axis=2))

    def combine_scores(self, xp: Any, component_scores: Any) -> Any:
        """Return the (n, K) scores without their log priors, given (n, M) `component_scores`."""
        return self.temperature * self.compute_log_sums(xp, component_scores)

    def compute_scores(self, xp: Any, Z: Any, log_priors: Any) -> Any:
        component_scores = self.components.compute_scores(xp, self.warp_rows(xp, Z), 0.0)
        return log_priors + self.combine_scores(xp, component_scores)

    def combine_contributions(
        self, component_contributions: Iterator[Floats], get_baseline_scores: Callable[[], Floats]
    ) -> Iterator[Floats]:
        """Yield each class's (n, p) contributions, given those of each component in turn.

        At the baseline, component m has the proportion rₘ of its class's sum. If its score changes
        by Δₘ, the log of the sum changes by Δ, where exp Δ − 1 = Σ rₘ(exp Δₘ − 1). So with
        exprel(x) = (eˣ − 1)/x, Δ = Σ Δₘ·rₘ·exprel(Δₘ)/exprel(Δ), and each Δₘ is split as for one
        Gaussian.
        """
        from scipy.special import exprel, log_softmax, logsumexp  # slow to import

        def compute_log_exprel(x: Floats) -> Floats:
            logs: Floats = np.maximum(x, 0) + np.log(exprel(-np.abs(x)))
            return logs

        weighted_scores = np.log(self.component_weights) + get_baseline_scores()
        for start, stop in pairwise(self.component_offsets.tolist()):
            contributions = np.array([*islice(component_contributions, stop - start)])
            log_proportions = log_softmax(weighted_scores[start:stop])[:, None]
            changes = contributions.sum(2)
            class_change = logsumexp(log_proportions + changes, axis=0)
            factors = np.exp(
                log_proportions + compute_log_exprel(changes) - compute_log_exprel(class_change)
            )
            yield self.temperature * np.einsum("mn,mnj->nj", factors, contributions)

    def compute_covariances(self) -> NoReturn:
        raise ValueError(
            "This mixture has no covariance for each class: a class has several components, or its "
            'features are warped. Use log_density or typicality, or fit with method="auto".'
        )

    compute_covariance_log_dets = compute_covariances

    def estimate_float32_sensitivity(self) -> Float32Sensitivity:
        return self.components.estimate_float32_sensitivity()

    def shift_origin(self, origin: Floats) -> Self:
        warp = self.warp
        component_origin = origin
        if warp:
            component_origin = origin * (warp.inverse_scales == 0)
            warp = replace(warp, centers=warp.centers - origin)
        components = self.components.shift_origin(component_origin)
        return replace(self, means=self.means - origin, components=components, warp=warp)

    def adapt_to_dtype(self, dtype: str) -> Self:
        return replace(self, components=self.components.adapt_to_dtype(dtype))

    def validate(self) -> None:
        super().validate()
        n_classes, n_features = self.means.shape
        require_type("components", self.components, Gaussian)
        self.components.validate()
        weights = self.weights
        shape = (n_classes, weights.shape[-1])
        self.require_shapes(weights=shape)
        self.require_shapes(np.intp, component_indices=shape)
        sums = weights.sum(1)
        require_values("each class's sum of weights", sums, np.isclose(sums, 1), "1")
        counts = np.count_nonzero(weights, axis=1)
        is_padding = np.arange(shape[1]) >= counts[:, None]
        require_values(
            "weights", weights, is_padding | (weights > 0), "positive before the padding"
        )
        indices = _build_component_indices(counts)
        require_equal("the shape of members", shape, indices.shape)
        is_expected = self.component_indices == indices
        require_values("members", self.component_indices, is_expected, "numbered class by class")
        expected_shape = (int(counts.sum()), n_features)
        require_equal("the shape of components.means", self.components.means.shape, expected_shape)
        require(
            0 < self.temperature < np.inf,
            f"temperature must be finite and positive, got {self.temperature}",
        )
        if self.warp is not None:
            require_type("warp", self.warp, Warp)
            self.warp.require_shapes(centers=(n_features,), inverse_scales=(n_features,))
            inverse_scales = self.warp.inverse_scales
            require_values("bends", inverse_scales, inverse_scales >= 0, "non-negative")


def _build_component_indices(counts: Array) -> Array:
    """Return `Mixture.component_indices` for the (K,) component `counts`."""
    stops = np.cumsum(counts)[:, None]
    indices: Array = np.minimum(stops - counts[:, None] + np.arange(counts.max()), stops - 1)
    return indices
