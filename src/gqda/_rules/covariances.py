"""The interface of a Gaussian rule's class covariances, and the dense and diagonal types."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gqda._rules.array_api import concat, gather, gather_submatrices, prepend_ones
from gqda._rules.centers import assign_center_classes, iter_center_groups
from gqda._rules.factors import (
    SingularCovarianceError,
    compute_amplification,
    compute_whiteners,
    get_variances,
)
from gqda._rules.records import Record, require_values, stored_as
from gqda._rules.tiles import split_classes, split_panels
from gqda._types import Array, Floats

# About a center c, a whitened coordinate has an error of ε·|W||mean − c|. A class whose error would
# exceed this many ε is its own center. The limits are 2e-12 in float64 and 8e-6 in float32.
_MAX_DENSE_CANCELLATION = {"float64": 1e4, "float32": 64}


class ErrorScale(NamedTuple):
    """The location and scale of the rows, relative to which rounding errors are bounded."""

    center: Floats  # (p,)
    stds: Floats  # (p,): at least each class's standard deviation, and its |mean − center|
    amplifications: Floats  # (K,): see `compute_amplification`


class Float32Sensitivity(NamedTuple):
    """The quantities that decide whether each class can be scored in float32."""

    variances: Floats  # (K, any): the variances and scales that the kernel computes with
    amplifications: Floats  # (K,): a distance's relative error grows as ε·√amplification


class PrecisionDecomposition(NamedTuple):
    """scaleₖ·Σₖ⁻¹ = baseₖ⁻¹ − UᵀU − VₖᵀVₖ, the form that the missing-value kernel takes."""

    base: Covariances  # dense or diagonal
    base_precisions: Floats  # its inverses: (K or 1, p, p), or (K or 1, 1, p) if diagonal
    is_base_shared: bool  # whether one base matrix serves all classes
    shared_factors: Floats  # U, (s, p)
    class_factors: Floats  # V, (K, r, p)
    scales: Floats  # (K,)

    @classmethod
    def from_base(cls, base: Covariances, precisions: Floats) -> PrecisionDecomposition:
        """Return the decomposition of `base` that has no low-rank terms."""
        no_factors = np.empty((len(precisions), 0, precisions.shape[2]))
        return cls(base, precisions, False, no_factors[0], no_factors, np.ones(len(precisions)))


class Covariances(Record, ABC):
    """K positive definite matrices Σₖ of size (p, p).

    A subclass sets `kind` and implements the abstract methods. Every other method has a default
    that works through the full matrices, and may be overridden for speed. `kernels` is a build of
    the compiled scoring module.
    """

    # Mathematics

    @abstractmethod
    def compute_squared_distances(self, xp: Any, Z: Any, means: Any) -> Any:
        """Return the (n, K) values (z − meanₖ)ᵀ Σₖ⁻¹ (z − meanₖ), for the (n, p) rows `Z`."""

    @abstractmethod
    def solve(self, xp: Any, vectors: Any, k: int) -> Any:
        """Return Σₖ⁻¹u for each row u of the (n, p) `vectors`."""

    @abstractmethod
    def compute_log_dets(self, xp: Any) -> Any:
        """Return the (K,) values log|Σₖ|."""

    @abstractmethod
    def to_matrices(self) -> Floats:
        """Return the (K, p, p) matrices. The caller checks the size limit."""

    @abstractmethod
    def validate(self, n_classes: int, n_features: int) -> None:
        """Raise ValueError if a field has the wrong shape or is out of range."""

    @property
    def rank(self) -> int | None:
        """The number of class-specific directions, if the classes share a covariance."""
        return None

    def to_dense(self) -> Dense:
        """Return the same covariances as factored full matrices, or raise if one is singular."""
        matrices = np.ascontiguousarray(self.to_matrices())
        return Dense(matrices, *compute_whiteners(matrices, SingularCovarianceError))

    @cached_property
    def _dense(self) -> Dense:
        return self.to_dense()

    def multiply(self, vectors: Any, k: int) -> Any:
        """Return Σₖu for each row u of the (..., p) `vectors`."""
        return self._dense.multiply(vectors, k)

    def solve_submatrices(self, xp: Any, columns: Any, vectors: Any, k: int) -> tuple[Any, Any]:
        """Return S⁻¹ times the (n, q, c) `vectors`, and the (n,) values log|S|.

        S is the principal submatrix of Σₖ on each row of the (n, q) `columns`.
        """
        return self._dense.solve_submatrices(xp, columns, vectors, k)

    def compute_marginals(self, xp: Any, columns: Any, deviations: Any) -> tuple[Any, Any]:
        """Return the (n, K) squared distances and log-determinants on the (n, q) `columns`.

        `deviations` is (n, q, K): each row minus each class's mean, on those columns.
        """
        results = [
            self.solve_submatrices(xp, columns, deviations[..., k : k + 1], k)
            for k in range(deviations.shape[2])
        ]
        solutions = xp.stack([solution[..., 0] for solution, _ in results], axis=2)
        log_dets = xp.stack([log_det for _, log_det in results], axis=1)
        return xp.sum(deviations * solutions, axis=1), log_dets

    # Rounding errors

    def estimate_float32_sensitivity(self, means: Floats) -> Float32Sensitivity:
        """Return each class's sensitivity to float32 rounding, given the (K, p) `means`."""
        return self._dense.estimate_float32_sensitivity(means)

    def adapt_to_float32(self, means: Floats) -> Covariances:
        """Return the same covariances in the representation that is most accurate in float32."""
        return self

    def share_centers(self, means: Floats, dtype: str) -> Covariances:
        """Return a representation whose array API distances share centers, where `dtype` allows."""
        return self

    def compute_shared_error_scale(self, mean: Floats, scales: Floats) -> ErrorScale:
        """Return the error scale about a (1, p) `mean`, for one matrix B that K classes share.

        With v = (x − center)/stds, the term xᵀB⁻¹x/scaleₖ is at most amplificationₖ·‖v‖².
        """
        return self._dense.compute_shared_error_scale(mean, scales)

    # The CPU kernels

    def estimate_cost(self) -> float:
        """Return the multiplications that its kernel needs for one row; infinity if it has none."""
        return math.inf

    def to_dense_if_small(self, means: Floats, max_entries: int) -> Covariances:
        """Return `to_dense()`, or self if K·p² exceeds `max_entries` or a matrix is singular."""
        if means.size * means.shape[1] > max_entries:
            return self
        try:
            return self.to_dense()
        except SingularCovarianceError:
            return self

    def pack_distance_kernel(self, means: Floats, kernels: Any) -> Any:
        """Return the kernel that computes the squared distances to the (K, p) `means`."""
        return self._dense.pack_distance_kernel(means, kernels)

    def decompose_precisions(self) -> PrecisionDecomposition:
        """Return the inverse matrices, in the form that the missing-value kernel takes."""
        return self._dense.decompose_precisions()

    def get_marginal_matrices(self, is_small: bool) -> Floats | None:
        """Return the (K, p, p) matrices for the missing-value kernel to take submatrices of.

        None disables that algorithm. `is_small` says whether building them is affordable.
        """
        return self.to_matrices() if is_small else None


def count_triangular_multiplications(n_features: int) -> float:
    """Return the cost of one dense squared distance: a triangular product and a sum of squares."""
    return n_features * (n_features + 3) / 2


@dataclass(frozen=True, eq=False)
class Dense(Covariances):
    """A full matrix for each class, with the inverse W of its Cholesky factor: Σ⁻¹ = WᵀW."""

    kind: ClassVar[str] = "dense"
    matrices: Floats = field(metadata=stored_as("matrices"))  # (K, p, p)
    whiteners: Floats = field(metadata=stored_as("whiteners"))  # (K, p, p), lower triangular
    log_determinants: Floats = field(metadata=stored_as("log_determinants"))  # (K,)

    def get_center_classes(self) -> list[int]:
        """Return, for each class, the class about whose mean its distance is expanded."""
        return list(range(self.whiteners.shape[0]))

    def compute_squared_distances(self, xp: Any, Z: Any, means: Any) -> Any:
        groups = [
            self._compute_group_distances(xp, Z, means, center_class, classes)
            for center_class, classes in iter_center_groups(self.get_center_classes())
        ]
        return concat(xp, groups, axis=0).T

    def _compute_group_distances(
        self, xp: Any, Z: Any, means: Any, center_class: slice, classes: slice
    ) -> Any:
        """Return the (len(classes), n) squared distances, expanded about one center."""
        # With the row x and the mean m both relative to the center, W(x − m) = [−Wm | W]·[1; x].
        center = means[center_class, :]
        augmented = prepend_ones(xp, Z - center)
        panel_sums = []
        for panel in split_panels(Z, classes):
            stop = panel.stop
            columns = augmented[:, : stop + 1] if stop < Z.shape[1] else augmented
            tile_sums = []
            for tile in split_classes(Z, classes, stop - panel.start):
                W = self.whiteners[tile, panel, :stop]
                m = (means[tile, :] - center)[:, :stop, None]
                affine_maps = xp.moveaxis(concat(xp, [-(W @ m), W], axis=2), 1, 2)
                tile_sums.append(xp.sum((columns @ affine_maps) ** 2, axis=2))
            panel_sums.append(concat(xp, tile_sums, axis=0))
        return sum(panel_sums[1:], panel_sums[0])

    def solve(self, xp: Any, vectors: Any, k: int) -> Any:
        return vectors @ self.whiteners[k, ...].T @ self.whiteners[k, ...]

    def compute_log_dets(self, xp: Any) -> Any:
        return self.log_determinants

    def to_matrices(self) -> Floats:
        return self.matrices

    def validate(self, n_classes: int, n_features: int) -> None:
        shape = (n_classes, n_features, n_features)
        self.require_shapes(matrices=shape, whiteners=shape, log_determinants=(n_classes,))
        variances = get_variances(self.matrices)
        require_values("the diagonal of matrices", variances, variances > 0, "positive")

    def to_dense(self) -> Dense:
        return self

    def multiply(self, vectors: Any, k: int) -> Any:
        return vectors @ self.matrices[k, ...]

    def solve_submatrices(self, xp: Any, columns: Any, vectors: Any, k: int) -> tuple[Any, Any]:
        submatrices = gather_submatrices(xp, self.matrices[k, ...], columns)
        return xp.linalg.solve(submatrices, vectors), xp.linalg.slogdet(submatrices)[1]

    def estimate_float32_sensitivity(self, means: Floats) -> Float32Sensitivity:
        variances = get_variances(self.matrices)
        return Float32Sensitivity(variances, compute_amplification(self.whiteners, variances))

    def share_centers(self, means: Floats, dtype: str) -> Covariances:
        def compute_cancellations(classes: Array, point: Floats) -> Floats:
            return np.array(
                [(abs(self.whiteners[k]) @ abs(means[k] - point[0])).max() for k in classes]
            )

        limits = np.full(len(means), _MAX_DENSE_CANCELLATION[dtype])
        center_classes = assign_center_classes(means, compute_cancellations, limits, max_searches=1)
        return CenteredDense(self.matrices, self.whiteners, self.log_determinants, center_classes)

    def compute_error_scale(self, means: Floats) -> ErrorScale:
        """Return the error scale about the midrange of the (K, p) `means`."""
        center = means.min(0) / 2 + means.max(0) / 2
        with np.errstate(over="ignore", invalid="ignore"):
            variances = (get_variances(self.matrices) + (means - center) ** 2).max(0)
            amplifications = compute_amplification(self.whiteners, variances)
            return ErrorScale(center, np.sqrt(variances), amplifications)

    def compute_shared_error_scale(self, mean: Floats, scales: Floats) -> ErrorScale:
        center, stds, amplifications = self.compute_error_scale(mean)
        return ErrorScale(center, stds, amplifications / scales)

    def estimate_cost(self) -> float:
        return len(self.matrices) * count_triangular_multiplications(self.matrices.shape[1])

    def pack_distance_kernel(self, means: Floats, kernels: Any) -> Any:
        return kernels.DenseDistanceKernel(
            np.ascontiguousarray(self.whiteners)[:, None], means, [0]
        )

    def decompose_precisions(self) -> PrecisionDecomposition:
        precisions = self.whiteners.swapaxes(1, 2) @ self.whiteners
        return PrecisionDecomposition.from_base(self, precisions)

    def get_marginal_matrices(self, is_small: bool) -> Floats | None:
        return self.matrices


@dataclass(frozen=True, eq=False)
class CenteredDense(Dense):
    """Dense covariances whose nearby classes share a center. It is never stored."""

    center_classes: list[int]

    def get_center_classes(self) -> list[int]:
        return self.center_classes


@dataclass(frozen=True, eq=False)
class Diagonal(Covariances):
    """A diagonal matrix for each class: independent features."""

    kind: ClassVar[str] = "diagonal"
    variances: Floats = field(metadata=stored_as("variances"))  # (K, p)

    def compute_squared_distances(self, xp: Any, Z: Any, means: Any) -> Any:
        tile_sums = []
        for tile in split_classes(Z, slice(0, means.shape[0]), Z.shape[1]):
            whitened = (Z - means[tile, None, :]) * self.variances[tile, None, :] ** -0.5
            tile_sums.append(xp.sum(whitened**2, axis=2))
        return concat(xp, tile_sums, axis=0).T

    def solve(self, xp: Any, vectors: Any, k: int) -> Any:
        return vectors / self.variances[k, :]

    def compute_log_dets(self, xp: Any) -> Any:
        return xp.sum(xp.log(self.variances), axis=1)

    def to_matrices(self) -> Floats:
        return self.variances[:, :, None] * np.eye(self.variances.shape[1])

    def validate(self, n_classes: int, n_features: int) -> None:
        self.require_shapes(variances=(n_classes, n_features))
        require_values("variances", self.variances, self.variances > 0, "positive")

    def multiply(self, vectors: Any, k: int) -> Any:
        return vectors * self.variances[k, :]

    def solve_submatrices(self, xp: Any, columns: Any, vectors: Any, k: int) -> tuple[Any, Any]:
        variances = gather(xp, self.variances[k, :], columns)
        return vectors / variances[..., None], xp.sum(xp.log(variances), axis=1)

    def estimate_float32_sensitivity(self, means: Floats) -> Float32Sensitivity:
        return Float32Sensitivity(self.variances, np.full(len(means), float(means.shape[1])))

    def compute_shared_error_scale(self, mean: Floats, scales: Floats) -> ErrorScale:
        return ErrorScale(mean[0], np.sqrt(self.variances[0]), 1 / scales)

    def estimate_cost(self) -> float:
        return 2.0 * self.variances.size

    def pack_distance_kernel(self, means: Floats, kernels: Any) -> Any:
        return kernels.DiagonalDistanceKernel(self.variances, means)

    def decompose_precisions(self) -> PrecisionDecomposition:
        return PrecisionDecomposition.from_base(self, 1 / self.variances[:, None])

    def get_marginal_matrices(self, is_small: bool) -> Floats | None:
        return None
