"""The rule with one Gaussian or Student density a class: plug-in, generalized, optimal and auto."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from gqda._rules.adjustments import Adjustment
from gqda._rules.array_api import compute_nan_guard, gather, get_dtype_and_device
from gqda._rules.covariances import Covariances, Float32Sensitivity
from gqda._rules.excluded_columns import ExcludedColumns
from gqda._rules.records import require_type, stored_as
from gqda._rules.rule import Rule
from gqda._types import Floats


@dataclass(frozen=True, eq=False)
class Gaussian(Rule):
    """score = log prior − T/2, where `adjustment` defines T from the squared distance D.

    `covariances` and D are those of the active columns: all that are not excluded.
    """

    kind: ClassVar[str] = "gaussian"
    covariances: Covariances = field(metadata=stored_as("covariances"))
    adjustment: Adjustment = field(metadata=stored_as("adjustment"))
    excluded_columns: ExcludedColumns | None = field(default=None, metadata=stored_as("set_aside"))

    @property
    def gaussian(self) -> Self:
        return self

    @property
    def n_active(self) -> int:
        """The number of active columns."""
        excluded = self.excluded_columns
        return int(excluded.active_columns.shape[0] if excluded else self.means.shape[1])

    @property
    def tail_scales(self) -> Floats | None:
        """The (K,) divisors of D in h(D), or None for Gaussian tails."""
        return self.adjustment.tail_scales

    @property
    def scales(self) -> Floats:
        """The (K,) coefficients of h(D) in T, for a complete row."""
        scales: Floats = self.compute_coefficients(np, self.n_active)[0]
        return scales

    def compute_coefficients(self, xp: Any, n_observed: int) -> tuple[Any, Any]:
        """Return the (K,) scales and offsets of T, for `n_observed` observed active columns."""
        scales, offsets = self.adjustment.compute_coefficients(xp, n_observed, self.n_active)
        options = get_dtype_and_device(self.means)
        return xp.asarray(scales, **options), xp.asarray(offsets, **options)

    def select_active_columns(self, xp: Any, rows: Any) -> Any:
        """Return the active columns of the (n, p) `rows`."""
        excluded = self.excluded_columns
        return xp.take(rows, excluded.active_columns, axis=1) if excluded else rows

    def drop_excluded_columns(self) -> Self:
        """Return the rule for rows that hold only the active columns."""
        means = np.ascontiguousarray(self.select_active_columns(np, self.means))
        return replace(self, means=means, excluded_columns=None)

    def compute_squared_distances(self, xp: Any, Z: Any) -> Any:
        """Return the (n, K) squared distances D of the (n, p) rows `Z`, on the active columns."""
        rows = self.select_active_columns(xp, Z)
        means = self.select_active_columns(xp, self.means)
        return self.covariances.compute_squared_distances(xp, rows, means)

    def compute_marginals(self, xp: Any, Z: Any, observed: Any) -> tuple[Any, Any]:
        """Return the (n, K) squared distances and log-determinants on each row's observed columns.

        `observed` is (n, q), and holds indices into the active columns.
        """
        rows = self.select_active_columns(xp, Z)
        means = self.select_active_columns(xp, self.means)
        values = xp.take_along_axis(rows, observed, axis=1)[..., None]
        deviations = values - gather(xp, means.T, observed)
        return self.covariances.compute_marginals(xp, observed, deviations)

    def compute_statistics(self, xp: Any, distances: Any, log_dets: Any, n_observed: int) -> Any:
        """Return the (n, K) statistics T, for rows with `n_observed` observed active columns."""
        scales, offsets = self.compute_coefficients(xp, n_observed)
        transformed = self._transform_distances(xp, distances)
        return scales * transformed + self.adjustment.temperature * log_dets + offsets

    def _transform_distances(self, xp: Any, distances: Any) -> Any:
        """Return h(D)."""
        return distances if self.tail_scales is None else xp.log1p(distances / self.tail_scales)

    def compute_intercepts(self, xp: Any) -> Any:
        """Return the (K,) values of −T/2 for a complete row at distance 0."""
        log_dets = self.covariances.compute_log_dets(xp)
        return -self.compute_statistics(xp, xp.zeros_like(log_dets), log_dets, self.n_active) / 2

    def compute_distance_terms(self, xp: Any, distances: Any) -> Any:
        """Return −T/2 minus the intercepts, for the (n, K) `distances` of complete rows."""
        scales = self.compute_coefficients(xp, self.n_active)[0]
        return -scales / 2 * self._transform_distances(xp, distances)

    def compute_scores(self, xp: Any, Z: Any, log_priors: Any) -> Any:
        intercepts = log_priors + self.compute_intercepts(xp)
        scores = intercepts + self.compute_distance_terms(xp, self.compute_squared_distances(xp, Z))
        # A non-finite value in an excluded column must reach the scores too.
        return scores + compute_nan_guard(xp, Z) if self.excluded_columns else scores

    def compute_contributions(self, xp: Any, Z: Any, baseline: Any, k: int) -> Any:
        """Return each column's (n, p) contribution to class k's score at `Z` minus at `baseline`.

        `baseline` is (1, p), and no column may be excluded. The contributions are the Shapley
        values of D, multiplied by the change in score over the change in D.
        """
        deviations = Z - self.means[k, :]
        baseline_deviation = baseline - self.means[k, :]
        products = self.covariances.solve(xp, deviations, k)
        baseline_product = self.covariances.solve(xp, baseline_deviation, k)
        shapley_values = (Z - baseline) * (products + baseline_product)
        slope = -self.compute_coefficients(xp, self.n_active)[0][k] / 2
        if self.tail_scales is None:
            return slope * shapley_values
        tail_scale = self.tail_scales[k]
        denominator = tail_scale + xp.sum(baseline_deviation * baseline_product)
        ratios = (tail_scale + xp.sum(deviations * products, axis=1, keepdims=True)) / denominator
        # log(ratio)/(ratio − 1) is accurate even near 1, as both terms have the same rounded ratio.
        is_one = ratios == 1
        ones = xp.ones_like(ratios)
        secants = xp.where(is_one, ones, xp.log(ratios) / xp.where(is_one, ones, ratios - 1))
        return slope * secants / denominator * shapley_values

    def compute_covariances(self) -> Floats:
        matrices = self.covariances.to_matrices()
        excluded = self.excluded_columns
        return excluded.embed_covariances(matrices) if excluded else matrices

    def compute_covariance_log_dets(self) -> Floats:
        log_dets: Floats = self.covariances.compute_log_dets(np)
        excluded = self.excluded_columns
        return log_dets + excluded.compute_log_det(np) if excluded else log_dets

    def estimate_float32_sensitivity(self) -> Float32Sensitivity:
        means = self.drop_excluded_columns().means
        return self.covariances.adapt_to_float32(means).estimate_float32_sensitivity(means)

    def shift_origin(self, origin: Floats) -> Self:
        excluded = self.excluded_columns
        if excluded:
            values = excluded.constant_values - origin[excluded.constant_columns]
            excluded = replace(excluded, constant_values=values)
        return replace(self, means=self.means - origin, excluded_columns=excluded)

    def adapt_to_dtype(self, dtype: str) -> Self:
        means = self.drop_excluded_columns().means
        covariances = self.covariances
        if dtype == "float32":
            covariances = covariances.adapt_to_float32(means)
        return replace(self, covariances=covariances.share_centers(means, dtype))

    def validate(self) -> None:
        super().validate()
        if self.excluded_columns is not None:
            require_type("set_aside", self.excluded_columns, ExcludedColumns)
            self.excluded_columns.validate(self.means.shape[1])
        require_type("covariances", self.covariances, Covariances)
        self.covariances.validate(len(self.means), self.n_active)
        require_type("adjustment", self.adjustment, Adjustment)
        self.adjustment.validate(len(self.means), self.n_active)
