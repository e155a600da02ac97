"""Coordinates in which the shared covariance B is diagonal, and the classes' principal axes.

The notation is that of `candidates`.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gqda._fit.preprocessing.training_set import TrainingSet, make_slices
from gqda._fit.products import compute_eigenpairs, compute_gram, multiply
from gqda._fit.selection.candidates import MIN_RELATIVE_VARIANCE, compute_target_variances
from gqda._types import Array, Floats

# Relative to the largest eigenvalue. An axis from a Gram matrix has an error of ε over this ratio.
_MIN_EIGENVALUE_RATIO = 1e-10
# Column blocks are sized for at most this many rows, so that their products run at full speed.
_MAX_BLOCK_SIZING_ROWS = 256


class PrincipalAxes(NamedTuple):
    """The eigenpairs of all classes' Sₖ after whitening by B: d in all, in D coordinates."""

    vectors: Floats  # (d, D): of length 1, or 0 where the variance is negligible
    variances: Floats  # (d,), descending within each class
    offsets: Array  # (K + 1,): class k has the axes from offsets[k] to offsets[k + 1]

    @property
    def counts(self) -> Array:
        """(K,): each class's number of axes."""
        counts: Array = self.offsets[1:] - self.offsets[:-1]
        return counts

    def sum_by_class(self, values: Floats) -> Floats:
        """Sum the (G, d) `values` over each class's axes, giving (G, K)."""
        if not values.shape[1]:
            return np.zeros((len(values), len(self.offsets) - 1))
        cumulative = np.zeros((len(values), values.shape[1] + 1))
        np.cumsum(values, axis=1, out=cumulative[:, 1:])
        return cumulative[:, self.offsets[1:]] - cumulative[:, self.offsets[:-1]]

    def compute_eigenvalues(
        self, class_weights: Floats, floors: Floats, ranks: list[int | None], n_features: int
    ) -> tuple[Floats, Floats]:
        """Compute the eigenvalues of G candidates' Σₖ: (G, d) along the axes, and (G, K) in all
        other directions.

        The (G, K) `class_weights` are 1 − w, and `floors` are w·c. The axes beyond a candidate's
        entry in `ranks` share one mean eigenvalue with all other directions, as in the modified
        quadratic discriminant of Kimura and others (1987).
        """
        if not len(self.variances):
            return np.empty((len(class_weights), 0)), floors
        axis_classes = np.arange(len(self.counts)).repeat(self.counts)
        floors = floors.copy()
        eigenvalues = class_weights[:, axis_classes] * self.variances + floors[:, axis_classes]
        for g, rank in enumerate(ranks):
            if rank is None:
                continue
            is_truncated = np.arange(len(axis_classes)) - self.offsets[axis_classes] >= rank
            truncated_variances = self.sum_by_class((self.variances * is_truncated)[None])[0]
            floors[g] += class_weights[g] * truncated_variances / max(n_features - rank, 1)
            eigenvalues[g] = np.maximum(eigenvalues[g] * ~is_truncated, floors[g, axis_classes])
        return np.ascontiguousarray(eigenvalues), floors


class Basis(ABC):
    """D coordinates in which the target T is the identity, and B is diagonal."""

    pooled_variances: Floats  # (D,): the diagonal of S
    means: Floats  # (K, D): the centered class means

    def __init__(self, data: TrainingSet, target: str) -> None:
        self.data = data
        self.scale = compute_target_variances(data, target) ** -0.5
        self._target_log_det = -2 * np.log(self.scale).sum()

    @abstractmethod
    def compute_residuals(self, row_indices: Array) -> Floats:
        """Compute the (n, D) coordinates of the rows at `row_indices`, less their class means."""

    @abstractmethod
    def compute_factors(self) -> list[Floats]:
        """Compute, for each class, a matrix F of D columns with FᵀF = Sₖ."""

    @abstractmethod
    def map_to_features(self, vectors: Floats) -> Floats:
        """Map (m, D) `vectors` to (m, p) ones, whose products with a row equal the products of
        `vectors` with the row's coordinates."""

    def compute_whitening(self, rho: float) -> tuple[Floats, float]:
        """Compute the (D,) factors on the coordinates that make B the identity, and log|B|."""
        floor = max(rho, MIN_RELATIVE_VARIANCE)
        variances = (1 - rho) * self.pooled_variances + floor
        log_det = np.log(variances / floor).sum() + self.data.n_features * np.log(floor)
        return variances**-0.5, log_det + self._target_log_det

    def compute_axes(self, rho: float, class_mask: Array) -> PrincipalAxes:
        """Compute the principal axes of the classes in the (K,) `class_mask`. Others get none."""
        n_coordinates = self.means.shape[1]
        if not class_mask.any():
            offsets = np.zeros(len(class_mask) + 1, np.intp)
            return PrincipalAxes(np.empty((0, n_coordinates)), np.empty(0), offsets)
        whitening, _ = self.compute_whitening(rho)
        factors = self.compute_factors()
        counts = np.array([len(factor) for factor in factors]) * class_mask
        offsets = np.append(0, np.cumsum(counts))
        vectors = np.empty((offsets[-1], n_coordinates))
        variances = np.empty(offsets[-1])
        for k in np.flatnonzero(counts).tolist():
            class_axes = slice(offsets[k], offsets[k + 1])
            variances[class_axes], vectors[class_axes] = self._decompose(factors[k] * whitening)
        return PrincipalAxes(vectors, variances, offsets)

    def _decompose(self, factor: Floats) -> tuple[Floats, Floats]:
        """Compute the (m,) eigenvalues and (m, D) eigenvectors of FᵀF, for the (m, D) `factor`."""
        if len(factor) == self.data.n_features:
            values, vectors = compute_eigenpairs(compute_gram(factor.T))
            return values, vectors.T
        values, vectors = compute_eigenpairs(compute_gram(factor))  # FFᵀ has the same eigenvalues
        is_nonzero = values > _MIN_EIGENVALUE_RATIO * values[0]
        coefficients = vectors * (is_nonzero / np.sqrt(values + ~is_nonzero))
        return values * is_nonzero, multiply(coefficients.T, factor)


class FeatureBasis(Basis):
    """The features themselves, scaled by T. Valid only for ρ = 1, where B = T."""

    def __init__(self, data: TrainingSet, target: str) -> None:
        super().__init__(data, target)
        self.pooled_variances = np.zeros(data.n_features)
        self.means = data.centered_means * self.scale

    def compute_residuals(self, row_indices: Array) -> Floats:
        return self.data.compute_residuals(row_indices) * self.scale

    def compute_factors(self) -> list[Floats]:
        return [self.data.compute_factor(k) * self.scale for k in range(self.data.n_classes)]

    def map_to_features(self, vectors: Floats) -> Floats:
        return vectors * self.scale


class PooledEigenbasis(Basis):
    """The eigenvectors of the pooled covariance. Valid for every ρ."""

    def __init__(self, data: TrainingSet, target: str) -> None:
        super().__init__(data, target)
        pooled = data.pooled_covariance * self.scale * self.scale[:, None]
        self.pooled_variances, vectors = compute_eigenpairs(pooled)
        self._rotation = vectors * self.scale[:, None]
        self.means = multiply(data.centered_means, self._rotation)

    def compute_residuals(self, row_indices: Array) -> Floats:
        return multiply(self.data.compute_residuals(row_indices), self._rotation)

    def compute_factors(self) -> list[Floats]:
        return self._factors

    @cached_property
    def _factors(self) -> list[Floats]:
        factors, offsets = self.data.stack_factors()
        return np.split(multiply(factors, self._rotation), offsets[1:-1])

    def map_to_features(self, vectors: Floats) -> Floats:
        return multiply(vectors, self._rotation.T)


class RowSpaceBasis(Basis):
    """For wide data: the pooled eigenvectors in the row space, found with no p × p matrix.

    In its orthogonal complement, S and every Sₖ are 0. A few more coordinates hold the components
    there of the class means and of the held-out rows.
    """

    def __init__(self, data: TrainingSet, target: str) -> None:
        super().__init__(data, target)
        n_rows = len(data.rows)
        gram = self._compute_joint_gram()
        # S = RᵀR for the weighted residuals R, whose Gram matrix has the same eigenvalues.
        weights = np.sqrt(data.weights)
        variances, vectors = compute_eigenpairs(gram[:n_rows, :n_rows] * weights * weights[:, None])
        is_nonzero = variances > MIN_RELATIVE_VARIANCE * variances[0]
        variances = variances[is_nonzero]
        # Each eigenvector of S, as a linear combination of the residuals
        self._coefficients = vectors[:, is_nonzero] * weights[:, None] / np.sqrt(variances)
        row_space = multiply(gram[:, :n_rows], self._coefficients)
        complement = self._compute_complement(gram, row_space)
        self.pooled_variances = np.append(variances, np.zeros(complement.shape[1]))
        self._residuals, self.means = np.split(np.c_[row_space, complement], [n_rows])

    def _compute_joint_gram(self) -> Floats:
        """Compute the (n + K, n + K) Gram matrix of the scaled residuals and class means."""
        means = self.data.centered_means
        size = len(self.data.rows) + len(means)
        gram = np.zeros((size, size))
        for columns in self._list_column_blocks():
            residuals = self._compute_scaled_residuals(columns)
            scaled_means = means[:, columns] * self.scale[columns]
            gram += compute_gram(np.concatenate([residuals, scaled_means]))
        return gram

    def _compute_complement(self, gram: Floats, row_space: Floats) -> Floats:
        """Compute the coordinates outside the row space of the n + K vectors in `gram`, given
        their `row_space` coordinates. Only held-out rows and class means have any."""
        indices = np.flatnonzero(np.append(self.data.fractions == 0, np.ones(self.data.n_classes)))
        # Normalised, so that the rounding error of a distant mean does not dominate the others.
        norms = np.sqrt(np.diagonal(gram)[indices] + np.finfo(float).tiny)
        remainder = gram[np.ix_(indices, indices)] - compute_gram(row_space[indices])
        values, vectors = compute_eigenpairs(remainder / norms / norms[:, None])
        coordinates = np.zeros((len(row_space), len(indices)))
        coordinates[indices] = vectors * np.sqrt(values) * norms[:, None]
        return coordinates

    def _list_column_blocks(self) -> list[slice]:
        return make_slices(self.data.n_features, min(len(self.data.rows), _MAX_BLOCK_SIZING_ROWS))

    def _compute_scaled_residuals(self, columns: slice) -> Floats:
        """Compute all rows' residuals in `columns`, scaled by T."""
        data = self.data
        residuals: Floats = data.rows[:, columns] - data.moments.means[data.codes, columns]
        residuals *= self.scale[columns]
        return residuals

    def compute_residuals(self, row_indices: Array) -> Floats:
        residuals: Floats = self._residuals[row_indices]
        return residuals

    def compute_factors(self) -> list[Floats]:
        fractions = self.data.fractions
        weighted = self._residuals * np.sqrt(fractions[:, None])
        return [weighted[rows][fractions[rows] > 0] for rows in self.data.class_slices]

    def map_to_features(self, vectors: Floats) -> Floats:
        """As in `Basis`, for `vectors` in the row space."""
        coefficients = multiply(vectors[:, : self._coefficients.shape[1]], self._coefficients.T)
        mapped = np.empty((len(vectors), self.data.n_features))
        for columns in self._list_column_blocks():
            residuals = self._compute_scaled_residuals(columns)
            mapped[:, columns] = multiply(coefficients, residuals) * self.scale[columns]
        return mapped


def get_basis_type(data: TrainingSet, rho: float) -> type[Basis]:
    """Return the cheapest kind of basis that is valid for `data` at ρ = `rho`."""
    if data.is_wide:
        return RowSpaceBasis
    return FeatureBasis if rho == 1 else PooledEigenbasis
