"""A covariance B shared by all classes, plus a low-rank term for each class.

Class k has r directions, the rows of Pₖ, which are orthonormal in B's metric: PₖBPₖᵀ = I. Along
direction i its variance is ratioₖᵢ times that of scaleₖ·B, and along all others that of scaleₖ·B:

    Σₖ   = scaleₖ · (B + BPₖᵀ diag(ratioₖ − 1) PₖB)
    Σₖ⁻¹ = (B⁻¹ − Pₖᵀ diag(1 − 1/ratioₖ) Pₖ) / scaleₖ

B is dense, diagonal, or itself structured, which gives a diagonal plus a low-rank matrix.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gqda._rules.array_api import concat, gather, get_dtype_and_device, prepend_ones
from gqda._rules.centers import assign_center_classes, iter_center_groups
from gqda._rules.covariances import (
    Covariances,
    ErrorScale,
    Float32Sensitivity,
    PrecisionDecomposition,
)
from gqda._rules.records import require_equal, require_type, require_values, stored_as
from gqda._rules.tiles import split_classes
from gqda._types import Array, Floats

# Expanding a distance about a center c has an error of ε·‖mean − c‖², in the metric of scale·B.
# With that norm at most this many times p, the error is 2e-10 of a typical distance in float64,
MAX_FLOAT64_CANCELLATION = 1e6
# and about 2e-6 in float32.
_MAX_FLOAT32_CANCELLATION = 30
# The largest amplification that float32 scoring accepts. See `Float32Sensitivity`.
MAX_FLOAT32_AMPLIFICATION = 1e7
# 512 MB. Larger full matrices would defeat the purpose of float32.
_MAX_FLOAT32_DENSE_ENTRIES = 1 << 26
# Each search for a center is a pass over the classes, so this keeps the time linear in K.
_MAX_CENTER_SEARCHES = 64

# The costs of the kernel's other steps, in multiplications
_CENTER_COST = 100  # starting on a center
_LOAD_COST = 8  # reading one feature relative to it
_PROJECTION_COST = 10  # adding a projection to its class's distance


@dataclass(frozen=True, eq=False)
class Structured(Covariances):
    """The covariances of this module's docstring."""

    kind: ClassVar[str] = "structured"
    shared: Covariances = field(metadata=stored_as("shared"))  # B, as a single class
    scales: Floats = field(metadata=stored_as("scales"))  # (K,)
    # (K, r, p), by descending ratio; zero-padded where a class has fewer than r
    directions: Floats = field(metadata=stored_as("directions"))
    ratios: Floats = field(metadata=stored_as("ratios"))  # (K, r), at least 1
    # For each class, the class about whose mean its distance is expanded
    center_classes: list[int] = field(metadata=stored_as("anchors"))

    @property
    def rank(self) -> int:
        return int(self.ratios.shape[1])

    @cached_property
    def loadings(self) -> Any:
        """The (K, r, p) matrices Lₖ in Σₖ = scaleₖ · (B + LₖᵀLₖ)."""
        return (self.ratios[..., None] - 1) ** 0.5 * self.shared.multiply(self.directions, 0)

    # Mathematics

    def compute_squared_distances(self, xp: Any, Z: Any, means: Any) -> Any:
        groups = [
            self._compute_group_distances(xp, Z, means, center_class, classes)
            for center_class, classes in iter_center_groups(self.center_classes)
        ]
        return concat(xp, groups, axis=1) / self.scales

    def _compute_group_distances(
        self, xp: Any, Z: Any, means: Any, center_class: slice, classes: slice
    ) -> Any:
        """Return the (n, len(classes)) unscaled squared distances, expanded about one center."""
        # With the row x and the mean m both relative to the center, the deviation is u = x − m.
        center = means[center_class, :]
        augmented = prepend_ones(xp, Z - center)
        m = means[classes, :] - center
        precision_products = self.shared.solve(xp, m, 0)
        mean_norms = xp.sum(m * precision_products, axis=1, keepdims=True)
        affine_terms = concat(xp, [mean_norms, -2 * precision_products], axis=1)
        row_norms = self.shared.compute_squared_distances(xp, Z, center)
        shared_distances = row_norms + augmented @ affine_terms.T  # uᵀB⁻¹u
        if not self.rank:
            return shared_distances
        reductions = []
        for tile in split_classes(Z, classes, self.rank):
            P = xp.sqrt(1 - 1 / self.ratios[tile, :, None]) * self.directions[tile, ...]
            affine_maps = concat(xp, [-(P @ (means[tile, :] - center)[..., None]), P], axis=2)
            projections = augmented @ xp.reshape(affine_maps, (-1, affine_maps.shape[2])).T
            projections = xp.reshape(projections, (-1, *affine_maps.shape[:2]))
            reductions.append(xp.sum(projections**2, axis=2))
        return shared_distances - concat(xp, reductions, axis=1)

    def solve(self, xp: Any, vectors: Any, k: int) -> Any:
        directions = self.directions[k, ...]
        projections = (vectors @ directions.T) * (1 - 1 / self.ratios[k, :])
        return (self.shared.solve(xp, vectors, 0) - projections @ directions) / self.scales[k]

    def compute_log_dets(self, xp: Any) -> Any:
        n_features = self.directions.shape[2]
        class_terms = n_features * xp.log(self.scales) + xp.sum(xp.log(self.ratios), axis=1)
        return self.shared.compute_log_dets(xp) + class_terms

    def to_matrices(self) -> Floats:
        shared = self.shared.to_matrices()[0]
        matrices = np.empty((len(self.scales), *shared.shape))
        for k, scale in enumerate(self.scales):
            matrices[k] = scale * (shared + self.loadings[k].T @ self.loadings[k])
        return matrices

    def validate(self, n_classes: int, n_features: int) -> None:
        require_type("shared", self.shared, Covariances)
        self.shared.validate(1, n_features)
        self.require_shapes(
            scales=(n_classes,),
            directions=(n_classes, self.rank, n_features),
            ratios=(n_classes, self.rank),
        )
        require_values("scales", self.scales, self.scales > 0, "positive")
        require_values("ratios", self.ratios, self.ratios >= 1, "at least 1")
        require_equal("the length of anchors", len(self.center_classes), n_classes)
        is_index = [type(k) is int and 0 <= k < n_classes for k in self.center_classes]
        require_values("anchors", self.center_classes, is_index, f"indices below {n_classes}")

    def multiply(self, vectors: Any, k: int) -> Any:
        loadings = self.loadings[k, ...]
        return self.scales[k] * (self.shared.multiply(vectors, 0) + vectors @ loadings.T @ loadings)

    def solve_submatrices(self, xp: Any, columns: Any, vectors: Any, k: int) -> tuple[Any, Any]:
        solutions, log_dets = self._solve_by_woodbury(
            xp, columns, vectors[:, :, None, :], slice(k, k + 1)
        )
        return solutions[:, :, 0, :], log_dets[:, 0]

    def compute_marginals(self, xp: Any, columns: Any, deviations: Any) -> tuple[Any, Any]:
        solutions, log_dets = self._solve_by_woodbury(
            xp, columns, deviations[..., None], slice(None)
        )
        return xp.sum(deviations * solutions[..., 0], axis=1), log_dets

    def _solve_by_woodbury(
        self, xp: Any, columns: Any, vectors: Any, classes: slice
    ) -> tuple[Any, Any]:
        """Do `solve_submatrices` for (n, q, K, c) `vectors`, factoring B once for all `classes`.

        (B + LᵀL)⁻¹ = B⁻¹ − B⁻¹Lᵀ C⁻¹ LB⁻¹, with the capacitance matrix C = I + LB⁻¹Lᵀ.
        """
        n, q, n_classes, c = vectors.shape
        r = self.rank
        scales = self.scales[classes]
        loadings = gather(xp, xp.moveaxis(self.loadings[classes, ...], 2, 0), columns)
        right_sides = concat(xp, [loadings, vectors], axis=3)
        right_sides = xp.reshape(right_sides, (n, q, n_classes * (r + c)))
        solutions, log_dets = self.shared.solve_submatrices(xp, columns, right_sides, 0)
        solutions = xp.moveaxis(xp.reshape(solutions, (n, q, n_classes, r + c)), 1, 2)
        products = xp.moveaxis(loadings, 1, 3) @ solutions
        capacitances = products[..., :r] + xp.eye(r, **get_dtype_and_device(solutions))
        updates = solutions[..., :r] @ xp.linalg.solve(capacitances, products[..., r:])
        log_dets = log_dets[:, None] + xp.linalg.slogdet(capacitances)[1] + q * xp.log(scales)
        return xp.moveaxis(solutions[..., r:] - updates, 1, 2) / scales[:, None], log_dets

    # Rounding errors

    def estimate_float32_sensitivity(self, means: Floats) -> Float32Sensitivity:
        n_classes, n_features = means.shape
        scales = self.scales
        variances, shared_amplification = self.shared.estimate_float32_sensitivity(means[:1])
        offsets = means - means[self.center_classes]
        origin = np.zeros((1, n_features))
        center_distances = self.shared.compute_squared_distances(np, offsets, origin)[:, 0] / scales
        # The terms of a typical distance, and so their errors, are this many times its size.
        cancellation = 1 + (center_distances + (self.ratios - 1).sum(1)) / n_features
        # The kernel computes with B's variances, each class's scale, and their products.
        extremes = np.broadcast_to([variances.min(), variances.max()], (n_classes, 2))
        return Float32Sensitivity(
            variances=np.c_[extremes, scales, scales[:, None] * extremes],
            amplifications=shared_amplification * cancellation**2,
        )

    def adapt_to_float32(self, means: Floats) -> Covariances:
        """Choose nearer centers, and convert to dense if the error would still be too large."""
        shared_amplification = self.shared.estimate_float32_sensitivity(means[:1]).amplifications[0]
        # The centers may use half of the cancellation that B's own amplification leaves available.
        available = np.sqrt(MAX_FLOAT32_AMPLIFICATION / shared_amplification)
        max_cancellation = min(_MAX_FLOAT32_CANCELLATION, available / 2)
        center_classes = find_center_classes(self.shared, self.scales, means, max_cancellation)
        recentered = replace(self, center_classes=center_classes)
        amplifications = recentered.estimate_float32_sensitivity(means).amplifications
        if (amplifications < MAX_FLOAT32_AMPLIFICATION).all():
            return recentered
        return recentered.to_dense_if_small(means, _MAX_FLOAT32_DENSE_ENTRIES)

    def compute_shared_error_scale(self, mean: Floats, scales: Floats) -> ErrorScale:
        # The directions can only reduce a distance.
        return self.shared.compute_shared_error_scale(mean, scales * self.scales[0])

    # The CPU kernels

    def estimate_cost(self) -> float:
        n_classes, _, n_features = self.directions.shape
        n_centers = len(set(self.center_classes))
        n_projections = n_classes + int(np.count_nonzero(self.ratios > 1))
        center_cost = _CENTER_COST + self.shared.estimate_cost() + _LOAD_COST * n_features
        return float(n_centers * center_cost + n_projections * (n_features + _PROJECTION_COST))

    def pack_distance_kernel(self, means: Floats, kernels: Any) -> Any:
        shared_kernel = self.shared.pack_distance_kernel(means[:1], kernels)
        return self.pack_expansion(means, kernels, shared_kernel)

    def pack_expansion(
        self, means: Floats, kernels: Any, shared_kernel: Any, stds: Floats | None = None
    ) -> Any:
        """Return the kernel for the distances expanded about each class's center.

        If `shared_kernel` is None, the shared term xᵀB⁻¹x is left out. `stds` are those of the
        `ErrorScale`.
        """
        precision_products = self.shared.solve(np, means - means[self.center_classes], 0)
        arrays = (self.scales, precision_products, self.directions, self.ratios)
        return kernels.LowRankDistanceKernel(
            shared_kernel, means, self.center_classes, *map(np.ascontiguousarray, arrays), stds
        )

    def decompose_precisions(self) -> PrecisionDecomposition:
        inner = self.shared.decompose_precisions()
        scale = inner.scales[0]
        class_factors = np.sqrt(scale * (1 - 1 / self.ratios))[..., None] * self.directions
        return inner._replace(
            is_base_shared=True,
            shared_factors=np.concatenate([inner.shared_factors, inner.class_factors[0]]),
            class_factors=class_factors[:, (self.ratios > 1).any(0)],
            scales=scale * self.scales,
        )


def find_center_classes(
    shared: Covariances, scales: Floats, means: Floats, max_cancellation: float
) -> list[int]:
    """Return the `center_classes` of a `Structured` with these `shared` and `scales`.

    The squared distance from each of the (K, p) `means` to its center is at most
    max_cancellation·p, in the metric of scale·B.
    """

    def compute_distances(classes: Array, point: Floats) -> Floats:
        distances: Floats = shared.compute_squared_distances(np, means[classes], point)[:, 0]
        return distances

    with np.errstate(over="ignore"):
        max_distances = max_cancellation * means.shape[1] * scales
    return assign_center_classes(means, compute_distances, max_distances, _MAX_CENTER_SEARCHES)
