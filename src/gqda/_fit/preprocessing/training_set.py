"""The training data of auto and mixture: distinct weighted rows, and their classes' moments."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from gqda._fit.moments import CovarianceDetail, Moments, compute_moments
from gqda._fit.products import compute_gram, factor_covariance
from gqda._fit.selection import defaults
from gqda._input import as_table
from gqda._rules.factors import ROUNDING_TOLERANCE
from gqda._types import Array, Floats

# A column that is constant within classes gets this fraction of its squared range as variance.
_MIN_VARIANCE = 1e-6
_ROW_FIELDS = (
    *("rows", "codes", "fractions", "influences", "observation_counts", "groups"),
    *("input_indices", "validation_rows", "validation_factors"),
)
_BLOCK_CELLS = 1 << 18  # 2 MB, which stays in cache


def make_slices(count: int, length: int) -> list[slice]:
    """Split `count` rows or columns of `length` elements into blocks that fit in cache."""
    step = max(1, _BLOCK_CELLS // length)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def compute_row_medians(values: Floats) -> Floats:
    """Compute `np.nanmedian(values, axis=1)` by sorting, which is several times as fast."""
    ordered = np.sort(values)
    rows = np.arange(len(values))
    has_missing = np.isnan(ordered[:, -1]).any()
    counts = values.shape[1] - (np.isnan(ordered).sum(1) if has_missing else 0)
    medians: Floats = ordered[rows, (counts - 1) // 2] / 2 + ordered[rows, counts // 2] / 2
    return medians


def encode_pairs(labels: Array, codes: Array) -> Array:
    """Number the distinct pairs of the (n,) `labels` and class `codes` consecutively from 0."""
    keys = np.unique(labels, return_inverse=True)[1] * (codes.max() + 1) + codes
    pair_codes: Array = np.unique(keys, return_inverse=True)[1]
    return pair_codes


class Imputation(NamedTuple):
    """Which values were imputed, and what their uncertainty adds to the second moments."""

    missing_mask: Array  # (n, p)
    is_scored: Array  # (n,): the rows complete enough to compare candidates on
    variances: Floats  # (K, p)
    class_scatters: Mapping[int, Floats] = MappingProxyType({})  # (p, p), for some large classes
    pooled_scatter: Floats | None = None  # (p, p): the other classes' term of the pooled covariance

    def select_columns(self, columns: Array) -> Imputation:
        block = np.ix_(columns, columns)
        return Imputation(
            self.missing_mask[:, columns],
            self.is_scored,
            self.variances[:, columns],
            {k: scatter[block] for k, scatter in self.class_scatters.items()},
            None if self.pooled_scatter is None else self.pooled_scatter[block],
        )

    def add_to_moments(self, moments: Moments) -> Moments:
        """Add that uncertainty to the `moments` of the imputed rows. Overwrites their matrices."""
        assert self.pooled_scatter is not None
        if moments.pooled is not None:
            np.add(moments.pooled, self.pooled_scatter, out=moments.pooled)
            for k, scatter in self.class_scatters.items():
                np.add(moments.pooled, moments.proportions[k] * scatter, out=moments.pooled)
        if moments.covariances is not None:
            pooled_stds = np.sqrt(np.diagonal(self.pooled_scatter))
            for k in np.flatnonzero(self.variances.any(1)).tolist():
                std_ratios = np.sqrt(self.variances[k]) / np.where(pooled_stds > 0, pooled_stds, 1)
                rescaled = self.pooled_scatter * np.outer(std_ratios, std_ratios)
                moments.covariances[k] += self.class_scatters.get(k, rescaled)
        return moments._replace(variances=moments.variances + self.variances)


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """n distinct rows of K classes. They may be a sample of the rows that `moments` cover."""

    rows: Floats  # (n, p), sorted by class
    codes: Array  # (n,): class indices
    fractions: Floats  # (n,): weights that sum to 1 in each class; 0 for a held-out row
    influences: Floats  # (n,): the weights in `moments`, which are lower if those cover more rows
    observation_counts: Floats  # (n,): 1, except for rows that tie by chance; see `multiplicity`
    groups: Array | None  # (n,): the rows of one group are not independent
    moments: Moments
    input_indices: Array | None = None  # (n,): each row's index in the user's data
    validation_rows: Floats | None = (
        None  # (n, p): the values to score when held out, if not `rows`
    )
    validation_factors: Floats | None = None  # (n,): multiply `fractions` when rows are scored
    default_priors: Floats | None = None  # (K,), which may differ from `proportions`
    imputation: Imputation | None = None
    class_ranks: Array | None = None  # (K,): an order that does not depend on the labels
    is_unverifiable: Array | bool = False  # (K,): validation would overrate the class's covariance
    has_outliers: bool = False
    for_mixture: bool = False  # if so, the user expects the classes to have modes
    parent: TrainingSet | None = None  # the full set, if this is the training set of a fold

    def reweight(self, weights: Floats) -> TrainingSet:
        """Return a copy with the (n,) relative `weights`, and the moments of these rows alone.

        The class proportions are unchanged.
        """
        fractions = weights / np.bincount(self.codes, weights)[self.codes]
        old = self.moments
        codes = self.codes.astype(np.intc)
        new = compute_moments(
            as_table(self.rows), old.classes, codes, fractions, CovarianceDetail.VARIANCES
        )
        variances = new.variances + self.imputation.variances if self.imputation else new.variances
        moments = new._replace(
            names=old.names, weights=old.weights, sizes=old.sizes, variances=variances
        )
        return replace(self, fractions=fractions, moments=moments, influences=fractions)

    def select_rows(self, rows: Array) -> TrainingSet:
        """Index the rows by `rows`, without updating the moments. `imputation` must be None."""
        fields = {name: getattr(self, name) for name in _ROW_FIELDS}.items()
        return replace(self, **{name: value[rows] for name, value in fields if value is not None})

    def select_columns(self, columns: Array) -> TrainingSet:
        """Keep only `columns`, which are ascending indices."""
        if len(columns) == self.n_features:
            return self
        validation_rows = self.validation_rows
        return replace(
            self,
            rows=self.rows.take(columns, 1),
            moments=self.moments.select_columns(columns),
            validation_rows=None if validation_rows is None else validation_rows.take(columns, 1),
            imputation=self.imputation and self.imputation.select_columns(columns),
        )

    # Sizes and weights

    @property
    def n_features(self) -> int:
        return self.moments.n_features

    @property
    def n_classes(self) -> int:
        return len(self.moments.classes)

    @cached_property
    def proportions(self) -> Floats:
        """(K,): each class's weight in the pooled covariance. They sum to 1."""
        return self.moments.proportions

    @cached_property
    def weights(self) -> Floats:
        """(n,): row weights that sum to 1 over all classes."""
        weights: Floats = self.fractions * self.proportions[self.codes]
        return weights

    @cached_property
    def validation_fractions(self) -> Floats:
        """(n,): each row's weight within its class when it is scored."""
        if self.validation_factors is None:
            return self.fractions
        weights: Floats = self.fractions * self.validation_factors
        return weights / np.bincount(self.codes, weights)[self.codes]

    @cached_property
    def class_slices(self) -> list[slice]:
        """Each class's slice of the rows."""
        offsets = np.searchsorted(self.codes, np.arange(self.n_classes + 1)).tolist()
        return [slice(start, stop) for start, stop in pairwise(offsets)]

    @property
    def class_starts(self) -> list[int]:
        """The index of each class's first row, as `reduceat` takes them."""
        return [class_slice.start for class_slice in self.class_slices]

    @cached_property
    def effective_sizes(self) -> Floats:
        """(K,): each class's effective number of observations."""
        squares = self.validation_fractions**2 / self.observation_counts
        sizes: Floats = 1 / np.bincount(self.codes, squares)
        return sizes

    @cached_property
    def n_seen(self) -> float:
        """The approximate number of distinct rows that the moments cover."""
        return float((self.fractions / self.influences).sum())

    @cached_property
    def is_wide(self) -> bool:
        """Whether there are fewer rows than features, and the moments hold no covariance."""
        return not self.moments.detail and int(np.count_nonzero(self.fractions)) < self.n_features

    @cached_property
    def has_ample_rows(self) -> bool:
        """Whether most rows are in classes too large to be affected by near copies or noise."""
        median_class_size = np.median(np.bincount(self.codes)[self.codes])
        return bool(median_class_size > defaults.AMPLE_ROWS_PER_FEATURE * self.n_features)

    @property
    def has_class_covariances(self) -> bool:
        """Whether the moments hold each class's covariance, from more rows than these."""
        return self.moments.covariances is not None

    @cached_property
    def uses_shared_covariance(self) -> Array:
        """(K,): the classes that are fully pooled, being too small or unverifiable."""
        if self.parent:
            return self.parent.uses_shared_covariance
        counts = np.bincount(self.codes, self.observation_counts * (self.fractions > 0))
        is_fully_sampled = np.bincount(self.codes, self.influences) > 1 - 1e-9
        is_too_small: Array = (counts < defaults.MIN_EVIDENCE_ROWS - 0.5) & is_fully_sampled
        return is_too_small | self.is_unverifiable

    @cached_property
    def can_hold_out(self) -> Array:
        """(n,): the rows that are not their class's only observation."""
        return self.fractions / self.observation_counts < 1 - 1e-6

    # Means

    @cached_property
    def mean_variances(self) -> Floats:
        """(K,): the variance of each class's mean, relative to that of a row: about 1/n."""
        squares = self.fractions * self.influences / self.observation_counts
        variances: Floats = np.bincount(self.codes, squares)
        return variances

    @cached_property
    def centered_means(self) -> Floats:
        """(K, p): the class means less their median, which limits cancellation in ‖x − μ‖²."""
        means = self.moments.means
        centered: Floats = means - np.sort(means, axis=0)[len(means) // 2]
        return centered

    def compute_residuals(self, rows: Array | slice = slice(None)) -> Floats:
        """Return a new array of the rows at the index `rows`, less their class means."""
        residuals: Floats = self.moments.means[self.codes[rows]]
        return np.subtract(self.rows[rows], residuals, out=residuals)

    # Variances and covariances

    @cached_property
    def ranges(self) -> Floats:
        """(p,): each column's maximum less its minimum, or 1 if it is constant."""
        ranges = self.moments.high - self.moments.low
        return np.where(ranges > 0, ranges, 1)

    @cached_property
    def varies_within_class(self) -> Array:
        """(p,): the columns that vary within some class by more than rounding error."""
        tolerances = ROUNDING_TOLERANCE * np.maximum(
            np.abs(self.moments.means).max(0), 10 * self.ranges
        )
        variances = np.einsum("k,kj->j", self.proportions, self.moments.variances)
        varies: Array = np.sqrt(variances) > tolerances
        return varies

    @cached_property
    def pooled_variances(self) -> Floats:
        """(p,): the within-class variances, with a floor that makes all positive."""
        variances = np.einsum("k,kj->j", self.proportions, self.moments.variances)
        return np.where(self.varies_within_class, variances, _MIN_VARIANCE * self.ranges**2)

    @cached_property
    def pooled_covariance(self) -> Floats:
        """(p, p): the within-class covariance."""
        pooled = self.moments.reduce_detail(CovarianceDetail.POOLED).pooled
        if pooled is not None:
            return pooled
        factors, offsets = self.stack_factors()
        factors *= np.sqrt(self.proportions).repeat(np.diff(offsets))[:, None]
        pooled = compute_gram(factors.T)
        if self.imputation and self.imputation.pooled_scatter is not None:
            pooled += self.imputation.pooled_scatter
        return pooled

    def compute_factor(self, k: int) -> Floats:
        """Compute an (m, p) matrix F, with m ≤ p, for which FᵀF is class `k`'s covariance."""
        if k in self._factor_cache:
            return self._factor_cache[k]
        if self.moments.covariances is not None:
            covariance = self.moments.covariances[k]
        else:
            class_slice = self.class_slices[k]
            rows = class_slice.start + np.flatnonzero(self.fractions[class_slice])
            factor = self.compute_residuals(rows)
            factor *= np.sqrt(self.fractions[rows, None])
            imputed_scatter = self.imputation.class_scatters.get(k) if self.imputation else None
            if len(factor) <= self.n_features and imputed_scatter is None:
                return factor
            covariance = compute_gram(factor.T)
            if imputed_scatter is not None:
                covariance = covariance + imputed_scatter
        self._factor_cache[k] = factor_covariance(covariance)
        return self._factor_cache[k]

    def stack_factors(self) -> tuple[Floats, Array]:
        """Concatenate all classes' factors. Also returns their (K + 1,) row offsets."""
        factors = [self.compute_factor(k) for k in range(self.n_classes)]
        return np.concatenate(factors), np.cumsum([0, *map(len, factors)])

    @cached_property
    def level_cache(self) -> dict[str, tuple[Floats, Floats]]:
        """The class levels by target, which `selection.candidates` computes."""
        return {}

    @cached_property
    def _factor_cache(self) -> dict[int, Floats]:
        return {}
