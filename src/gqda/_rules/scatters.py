"""The classes' sample covariances, of which a screening rule uses only small submatrices."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from gqda._rules.array_api import gather, gather_submatrices
from gqda._rules.factors import SingularCovarianceError, compute_whiteners, get_variances
from gqda._rules.records import Record, require_values, stored_as
from gqda._types import Floats


class Scatters(Record, ABC):
    """K positive semidefinite matrices of size (p, p)."""

    @property
    @abstractmethod
    def stored_array(self) -> Floats:
        """The (K, p, p) matrices or their (K, p, r) factors. The kernel accepts either."""

    @abstractmethod
    def compute_submatrices(self, xp: Any, k: int, columns: Any) -> Any:
        """Return the (n, q, q) principal submatrices of matrix `k` on the (n, q) `columns`."""

    @abstractmethod
    def multiply(self, k: int, vector: Floats) -> Floats:
        """Return matrix `k` times the (p,) `vector`."""

    @abstractmethod
    def compute_variances(self) -> Floats:
        """Return the (K, p) diagonals."""

    @abstractmethod
    def to_matrices(self) -> Floats:
        """Return the (K, p, p) matrices. The caller checks the size limit."""

    @abstractmethod
    def compute_log_dets(self) -> Floats:
        """Return the (K,) log-determinants, with -inf for a singular matrix."""

    def validate(self, n_classes: int, n_features: int) -> None:
        """Raise ValueError if a field has the wrong shape or is out of range."""
        variances = self.compute_variances()
        require_values("the variances of scatters", variances, variances > 0, "positive")


@dataclass(frozen=True, eq=False)
class FullScatters(Scatters):
    """The matrices, stored in full."""

    kind: ClassVar[str] = "full scatters"
    matrices: Floats = field(metadata=stored_as("matrices"))  # (K, p, p)

    @property
    def stored_array(self) -> Floats:
        return self.matrices

    def compute_submatrices(self, xp: Any, k: int, columns: Any) -> Any:
        return gather_submatrices(xp, self.matrices[k, ...], columns)

    def multiply(self, k: int, vector: Floats) -> Floats:
        product: Floats = np.dot(self.matrices[k], vector)
        return product

    def compute_variances(self) -> Floats:
        return get_variances(self.matrices)

    def to_matrices(self) -> Floats:
        return self.matrices

    def compute_log_dets(self) -> Floats:
        log_dets = np.full(len(self.matrices), -np.inf)
        for k, matrix in enumerate(self.matrices):
            with suppress(SingularCovarianceError):
                log_dets[k] = compute_whiteners(matrix[None], SingularCovarianceError)[1][0]
        return log_dets

    def validate(self, n_classes: int, n_features: int) -> None:
        self.require_shapes(matrices=(n_classes, n_features, n_features))
        super().validate(n_classes, n_features)


@dataclass(frozen=True, eq=False)
class FactoredScatters(Scatters):
    """S = UUᵀ, where U holds the scaled principal axes. For classes of fewer rows than features."""

    kind: ClassVar[str] = "factored scatters"
    # U: (K, p, r) with r < p; zero-padded where a class has fewer than r axes
    loadings: Floats = field(metadata=stored_as("loadings"))

    @property
    def stored_array(self) -> Floats:
        return self.loadings

    def compute_submatrices(self, xp: Any, k: int, columns: Any) -> Any:
        selected = gather(xp, self.loadings[k, ...], columns)
        return selected @ xp.moveaxis(selected, 1, 2)

    def multiply(self, k: int, vector: Floats) -> Floats:
        product: Floats = np.dot(self.loadings[k], vector @ self.loadings[k])
        return product

    def compute_variances(self) -> Floats:
        variances: Floats = np.einsum("kjr,kjr->kj", self.loadings, self.loadings)
        return variances

    def to_matrices(self) -> Floats:
        matrices: Floats = self.loadings @ self.loadings.transpose(0, 2, 1)
        return matrices

    def compute_log_dets(self) -> Floats:
        return np.full(len(self.loadings), -np.inf)

    def validate(self, n_classes: int, n_features: int) -> None:
        rank = min(self.loadings.shape[-1], n_features - 1)
        self.require_shapes(loadings=(n_classes, n_features, rank))
        super().validate(n_classes, n_features)
