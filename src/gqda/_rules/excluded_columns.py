"""Columns that do not discriminate between classes, but count for typicality and density."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from gqda._rules.array_api import concat
from gqda._rules.records import Record, require, require_values, stored_as
from gqda._types import Array, Floats


@dataclass(frozen=True, eq=False)
class ExcludedColumns(Record):
    """A partition of the p columns into m active, a dependent and c constant ones.

    A rule scores the active columns; the others have the same conditional distribution in every
    class. Relative to its class's mean, a dependent column is a linear combination of the active
    ones plus noise. `coefficients` gives that combination for the first d, and for the rest it is
    0. A constant column does not enter a distance, and is given a variance of 1 in a density.
    """

    kind: ClassVar[str] = "set aside"
    active_columns: Array = field(metadata=stored_as("kept"))  # (m,), ascending
    dependent_columns: Array = field(metadata=stored_as("dependent"))  # (a,)
    coefficients: Floats = field(metadata=stored_as("slopes"))  # (m, d), with d ≤ a
    noise_variances: Floats = field(metadata=stored_as("noise"))  # (a,)
    constant_columns: Array = field(metadata=stored_as("constant"))  # (c,)
    constant_values: Floats = field(metadata=stored_as("values"))  # (c,)
    # The maximum typicality of a row that differs from `constant_values`
    violation_rate: float = field(metadata=stored_as("stray_rate"))

    @property
    def n_features(self) -> int:
        """The number of columns of all three types, p."""
        return len(self.active_columns) + len(self.dependent_columns) + len(self.constant_columns)

    def compute_squared_distances(self, xp: Any, Z: Any, means: Any, omit: bool = False) -> Any:
        """Return the (n, K) terms that the dependent columns of `Z` add to the squared distances.

        With `omit`, only the residuals of `compute_observed_mask` count.
        """
        deviations = Z - means[0, :]
        mean_residuals = self.compute_residuals(xp, means - means[0, :])
        if omit:
            imputed = xp.where(xp.isnan(Z), xp.zeros_like(deviations), deviations)
            observed_mask = self.compute_observed_mask(xp, Z)
            residuals = self.compute_residuals(xp, imputed)
            zeros = xp.zeros_like(residuals)
            residuals = xp.where(observed_mask, residuals, zeros)
            mean_norms = xp.where(observed_mask, zeros + 1, zeros) @ (mean_residuals**2).T
        else:
            residuals = self.compute_residuals(xp, deviations)
            mean_norms = xp.sum(mean_residuals**2, axis=1)
        norms = xp.sum(residuals**2, axis=1, keepdims=True) + mean_norms
        return xp.abs(norms - 2 * (residuals @ mean_residuals.T))

    def compute_observed_mask(self, xp: Any, Z: Any) -> Any:
        """Return an (n, a) mask: whether a dependent column and all its regressors are observed."""
        is_missing = xp.where(xp.isnan(Z), xp.ones_like(Z), xp.zeros_like(Z))
        n_missing = xp.take(is_missing, self.dependent_columns, axis=1)
        is_regressor = xp.abs(xp.sign(self.coefficients))
        n_derived = self.coefficients.shape[1]
        n_missing[:, :n_derived] += xp.take(is_missing, self.active_columns, axis=1) @ is_regressor
        return n_missing == 0

    def compute_residuals(self, xp: Any, deviations: Any) -> Any:
        """Return the (n, a) standardized regression residuals of the (n, p) `deviations`."""
        dependent = xp.take(deviations, self.dependent_columns, axis=1)
        predictions = xp.take(deviations, self.active_columns, axis=1) @ self.coefficients
        n_derived = self.coefficients.shape[1]
        blocks = [dependent[:, :n_derived] - predictions]
        if n_derived < dependent.shape[1]:
            blocks.append(dependent[:, n_derived:])
        return concat(xp, blocks, axis=1) / xp.sqrt(self.noise_variances)

    def compute_active_indices(self) -> Array:
        """Return the (p,) index of each column in `active_columns`, or m if it is excluded."""
        n_active = len(self.active_columns)
        indices = np.full(self.n_features, n_active)
        indices[self.active_columns] = np.arange(n_active)
        return indices

    def find_regressors(self) -> Array:
        """Return the indices in `active_columns` of the columns with a nonzero coefficient."""
        return np.flatnonzero(self.coefficients.any(1))

    def compute_constant_deviations(self, xp: Any, Z: Any) -> Any:
        """Return the (n, c) differences between the constant columns of `Z` and their values."""
        return xp.take(Z, self.constant_columns, axis=1) - self.constant_values

    def find_violations(self, xp: Any, Z: Any) -> Any:
        """Return an (n,) mask: whether a constant column differs by more than its tolerance."""
        deviations = xp.abs(self.compute_constant_deviations(xp, Z))
        return xp.any(deviations > self.compute_tolerances(xp), axis=1)

    def compute_tolerances(self, xp: Any) -> Any:
        """Return (c,) bounds on the change in `constant_values` from rounding to float32."""
        return 2**-23 * xp.abs(self.constant_values)

    def compute_log_det(self, xp: Any) -> Any:
        """Return the term that the excluded columns add to every class's log-determinant."""
        return xp.sum(xp.log(self.noise_variances))

    def embed_covariances(self, matrices: Floats) -> Floats:
        """Extend (K, m, m) covariances of the active columns to (K, p, p)."""
        active = self.active_columns
        derived = self.dependent_columns[: self.coefficients.shape[1]]
        embedded = np.zeros((len(matrices), self.n_features, self.n_features))
        for target, matrix in zip(embedded, matrices, strict=True):
            cross_covariance = matrix @ self.coefficients
            derived_covariance = self.coefficients.T @ cross_covariance
            target[np.ix_(active, active)] = matrix
            target[np.ix_(active, derived)] = cross_covariance
            target[np.ix_(derived, active)] = cross_covariance.T
            target[np.ix_(derived, derived)] = (derived_covariance + derived_covariance.T) / 2
        embedded[:, self.dependent_columns, self.dependent_columns] += self.noise_variances
        embedded[:, self.constant_columns, self.constant_columns] = 1
        return embedded

    def validate(self, n_features: int) -> None:
        """Raise ValueError if a field has the wrong shape or is out of range."""
        active = self.active_columns
        n_dependent = len(self.dependent_columns)
        n_constant = len(self.constant_columns)
        self.require_shapes(
            np.intp,
            active_columns=(len(active),),
            dependent_columns=(n_dependent,),
            constant_columns=(n_constant,),
        )
        self.require_shapes(
            coefficients=(len(active), min(self.coefficients.shape[-1], n_dependent)),
            noise_variances=(n_dependent,),
            constant_values=(n_constant,),
        )
        columns = np.sort(np.concatenate([active, self.dependent_columns, self.constant_columns]))
        require(len(active), "kept must list at least 1 column, got 0")
        require(
            np.array_equal(columns, np.arange(n_features)),
            f"kept, dependent and constant must partition the {n_features} columns",
        )
        require_values("kept", active[1:], np.diff(active) > 0, "ascending")
        require_values("noise", self.noise_variances, self.noise_variances > 0, "positive")
        require(
            0 <= self.violation_rate <= 1,
            f"stray_rate must be from 0 to 1, got {self.violation_rate}",
        )
