"""Each class's weight, effective size, mean and covariance: computed in one pass, and mergeable."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gqda import _kernels
from gqda._fit.accumulation import accumulate_moments
from gqda._fit.blocks import iter_blocks
from gqda._input import Table, check_covariance_size, format_columns
from gqda._rules.factors import get_variances
from gqda._types import Array, Floats, Names

# The limits on a column's range, within which its square neither overflows nor underflows
_MAX_RANGE = 1e140
_MIN_RANGE = 1e-140


class CovarianceDetail(IntEnum):
    """Which second moments are stored. Each value can be derived from the next."""

    VARIANCES = 0  # each class's variances
    POOLED = 1  # those, and the weighted mean of the classes' covariances
    CLASSES = 2  # each class's covariance


class Moments(NamedTuple):
    """The moments of K classes in p columns, for rows with sample weights w.

    Only `weights` depends on the scale of w, so no square of that scale can overflow.
    """

    classes: Array  # (K,): the sorted labels
    names: Names | None  # of the columns
    weights: Floats  # (K,): Σw
    sizes: Floats  # (K,): the effective sample sizes, (Σw)² / Σw²
    means: Floats  # (K, p)
    variances: Floats  # (K, p), with divisor Σw, as are the covariances
    low: Floats  # (p,): each column's minimum
    high: Floats  # (p,): each column's maximum
    pooled: Floats | None = None  # (p, p), at CovarianceDetail.POOLED only
    covariances: Floats | None = None  # (K, p, p), at CovarianceDetail.CLASSES
    has_missing: bool = False  # if so, the means and second moments are not valid
    has_labels: bool = True  # if not, all rows are of one class, 0

    @property
    def n_features(self) -> int:
        return len(self.low)

    @property
    def detail(self) -> CovarianceDetail:
        if self.covariances is not None:
            return CovarianceDetail.CLASSES
        return CovarianceDetail.VARIANCES if self.pooled is None else CovarianceDetail.POOLED

    @property
    def proportions(self) -> Floats:
        """(K,): each class's fraction of the total weight."""
        relative_weights = self.weights / self.weights.max()
        proportions: Floats = relative_weights / relative_weights.sum()
        return proportions

    @property
    def counts(self) -> Floats:
        """(K,): `sizes`, made integers where they differ from one only by rounding error."""
        rounded = np.rint(self.sizes)
        return np.where(np.abs(self.sizes - rounded) <= 1e-10 * rounded, rounded, self.sizes)

    def reduce_detail(self, detail: CovarianceDetail) -> Moments:
        """Return these moments with at most `detail`."""
        if detail >= self.detail:
            return self
        pooled = None
        if detail == CovarianceDetail.POOLED and self.covariances is not None:
            pooled = np.einsum("k,kij->ij", self.proportions, self.covariances)
        return self._replace(pooled=pooled, covariances=None)

    def select_columns(self, columns: Array) -> Moments:
        """Return the moments of the columns with the indices `columns`, in that order."""

        def take_submatrices(matrices: Floats | None) -> Floats | None:
            if matrices is None:
                return None
            return matrices.take(columns, axis=-1).take(columns, axis=-2)

        return self._replace(
            names=self.names and tuple(self.names[column] for column in columns),
            means=self.means.take(columns, axis=1),
            variances=self.variances.take(columns, axis=1),
            low=self.low[columns],
            high=self.high[columns],
            pooled=take_submatrices(self.pooled),
            covariances=take_submatrices(self.covariances),
        )

    def embed_columns(self, indices: Array, n_features: int, names: Names | None) -> Moments:
        """Return the moments of `n_features` columns: these at `indices`, and zeros elsewhere."""

        def pad_values(values: Floats) -> Floats:
            return pad_columns(values, indices, n_features)

        def pad_matrices(matrices: Floats | None) -> Floats | None:
            return None if matrices is None else pad_values(pad_values(matrices).swapaxes(-1, -2))

        return self._replace(
            names=names,
            means=pad_values(self.means),
            variances=pad_values(self.variances),
            low=pad_values(self.low),
            high=pad_values(self.high),
            pooled=pad_matrices(self.pooled),
            covariances=pad_matrices(self.covariances),
        )

    def embed_classes(self, classes: Array, indices: Array) -> Moments:
        """Return the moments of `classes`: these at `indices`, and with weight 0 elsewhere."""
        if len(classes) == len(self.classes):
            return self

        def pad_values(values: Floats) -> Floats:
            return _pad_classes(values, indices, len(classes))

        return self._replace(
            classes=classes,
            weights=pad_values(self.weights),
            sizes=pad_values(self.sizes),
            means=pad_values(self.means),
            variances=pad_values(self.variances),
            covariances=None if self.covariances is None else pad_values(self.covariances),
        )


def pad_columns(values: Floats, indices: Array, n_features: int) -> Floats:
    """Return a (..., n_features) array with `values` at `indices` of its last axis, else 0."""
    padded = np.zeros((*values.shape[:-1], n_features))
    padded[..., indices] = values
    return padded


def _pad_classes(values: Floats, indices: Array, n_classes: int) -> Floats:
    """Return an (n_classes, ...) array with `values` at `indices` of its first axis, else 0."""
    padded = np.zeros((n_classes, *values.shape[1:]))
    padded[indices] = values
    return padded


def compute_moments(
    table: Table,
    classes: Array,
    codes: NDArray[np.intc],
    weights: Floats | None,
    detail: CovarianceDetail,
    workers: int | None = 1,
) -> Moments:
    """Compute the moments of the rows of `table` at `detail`, on up to `workers` threads.

    The (n,) `codes` index `classes`, each of which must have a positive sum of the (n,) `weights`.
    """
    n_classes = len(classes)
    full_scatter = detail == CovarianceDetail.CLASSES
    if full_scatter:
        check_covariance_size(n_classes, table.n_features)
    weight_scales = np.ones(n_classes)
    if weights is not None:
        weight_scales[:] = 0
        np.maximum.at(weight_scales, codes, weights)
    weight_sums, squared_weight_sums, means, scatters, low, high = accumulate_moments(
        table, codes, weights, weight_scales, full_scatter, workers
    )
    if full_scatter:
        _kernels.normalize_scatters(scatters, weight_sums)  # in place
        variances = get_variances(scatters).copy()
    else:
        variances = scatters / weight_sums[:, None]
    with np.errstate(over="ignore"):
        sizes = weight_sums * (weight_sums / squared_weight_sums)
        class_weights = weight_sums * weight_scales
    moments = Moments(classes, table.names, class_weights, sizes, means, variances, low, high)
    _check_overflow(moments)
    if detail == CovarianceDetail.POOLED:
        return moments._replace(pooled=_compute_pooled_covariance(table, codes, weights, moments))
    return moments._replace(covariances=scatters) if full_scatter else moments


def find_ranges_if_missing(table: Table, weights: Floats | None) -> tuple[Floats, Floats] | None:
    """Return the (p,) minima and maxima of `table`, ignoring NaN; or None if it has no NaN.

    Rows whose entry in the (n,) `weights` is 0 are skipped.
    """
    low = np.full(table.n_features, np.inf)
    high = np.full(table.n_features, -np.inf)
    has_missing = False
    for block, rows in iter_blocks(table):
        if weights is not None:
            rows = rows[weights[block] > 0]
        has_missing |= bool(np.isnan(rows).any())
        low = np.fmin(low, np.fmin.reduce(rows, initial=np.inf))
        high = np.fmax(high, np.fmax.reduce(rows, initial=-np.inf))
    return (low, high) if has_missing else None


def _compute_pooled_covariance(
    table: Table, codes: Array, weights: Floats | None, moments: Moments
) -> Floats:
    """Return the (p, p) covariance of the rows of `table` about the class means in `moments`."""
    scatter = np.zeros((table.n_features, table.n_features))
    weight_scale = moments.weights.max()
    gram_factor = 1 / weight_scale if weights is None else 1
    for block, rows in iter_blocks(table):
        residuals = rows - moments.means[codes[block]]
        if weights is not None:
            residuals[weights[block] == 0] = 0  # such a row may hold NaN or infinity
            residuals *= np.sqrt(weights[block, None] / weight_scale)
        _kernels.add_gram(gram_factor, np.ascontiguousarray(residuals), scatter)
    _kernels.normalize_scatters(scatter[None], (moments.weights / weight_scale).sum(keepdims=True))
    return scatter


def merge_moments(
    a: Moments, b: Moments, classes: Array, indices_a: Array, indices_b: Array
) -> Moments:
    """Return the moments of the rows of `a` and `b` together, at the lower of their details.

    `indices_a` and `indices_b` are the indices of their classes in the union, `classes`. For a
    class with the fractions f and g of its weight in `a` and `b`, and means that differ by d, the
    covariance is f·cov(a) + g·cov(b) + f·g·ddᵀ.
    """
    detail = min(a.detail, b.detail)
    a = a.reduce_detail(detail)
    b = b.reduce_detail(detail)
    n_classes = len(classes)
    # Start from the moments of `a`, and update the classes that `b` has.
    weights, sizes, means, variances = (
        _pad_classes(values, indices_a, n_classes)
        for values in (a.weights, a.sizes, a.means, a.variances)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        total_weights = weights[indices_b] + b.weights
        fractions_a = weights[indices_b] / total_weights
        fractions_b = b.weights / total_weights
        weights[indices_b] = total_weights
        sizes_a = np.maximum(sizes[indices_b], 1)
        sizes[indices_b] = 1 / (fractions_a**2 / sizes_a + fractions_b**2 / b.sizes)
        # Update the mean that has more weight, which keeps a constant column's mean exact.
        differences = b.means - means[indices_b]
        means[indices_b] = np.where(
            (fractions_a > fractions_b)[:, None],
            means[indices_b] + fractions_b[:, None] * differences,
            b.means - fractions_a[:, None] * differences,
        )
        differences *= np.sqrt(fractions_a * fractions_b)[:, None]
        variances[indices_b] = (
            fractions_a[:, None] * variances[indices_b]
            + fractions_b[:, None] * b.variances
            + differences**2
        )
    if a.has_labels != b.has_labels:
        raise ValueError(
            "y must be given for all of the rows or for none, but it is None for only some chunks."
        )
    merged = Moments(
        classes=classes,
        names=b.names if a.names is None else a.names,
        weights=weights,
        sizes=sizes,
        means=means,
        variances=variances,
        low=np.minimum(a.low, b.low),
        high=np.maximum(a.high, b.high),
        has_missing=a.has_missing or b.has_missing,
        has_labels=a.has_labels,
    )
    _check_overflow(merged)
    if a.covariances is not None and b.covariances is not None:
        check_covariance_size(n_classes, a.n_features)
        covariances = _pad_classes(a.covariances, indices_a, n_classes)
        _kernels.merge_covariances(
            covariances, indices_b, fractions_a, b.covariances, fractions_b, differences
        )
        return merged._replace(covariances=covariances)
    if a.pooled is not None and b.pooled is not None:
        proportions = merged.proportions[indices_b]
        total_fraction_b = proportions @ fractions_b
        pooled = (1 - total_fraction_b) * a.pooled + total_fraction_b * b.pooled
        _kernels.add_gram(1, differences * np.sqrt(proportions)[:, None], pooled)
        _kernels.normalize_scatters(pooled[None], np.ones(1))  # copies one triangle to the other
        return merged._replace(pooled=pooled)
    return merged


def _check_overflow(moments: Moments) -> None:
    """Raise ValueError if the weights or the variances of `moments` overflow, or nearly do."""
    if not np.isfinite(moments.weights).all():
        raise ValueError(
            "The sum of sample_weight overflows float64, whose maximum is 1.8e308. Scale it down."
        )
    is_too_wide = ~(moments.high / 2 - moments.low / 2 < _MAX_RANGE / 2)
    is_too_wide |= ~np.isfinite(moments.variances).all(axis=0)
    if is_too_wide.any():
        raise ValueError(
            f"The values in {format_columns(moments.names, np.flatnonzero(is_too_wide))} of X span "
            "1e140 or more, so their squares would overflow. Check them, or rescale the column."
        )


def check_fittable(moments: Moments) -> None:
    """Raise ValueError if `moments` have only one label, or a column whose variance underflows."""
    if len(moments.classes) < 2 and moments.has_labels:
        raise ValueError(
            "y must have at least 2 classes, but the rows of positive weight have only "
            f"one class: {moments.classes.tolist()[0]!r}. For a one-class model that detects "
            "novel rows, omit y: gqda.fit(X)."
        )
    ranges = moments.high - moments.low
    is_too_narrow = (ranges > 0) & (ranges < _MIN_RANGE)
    if is_too_narrow.any():
        raise ValueError(
            f"The values in {format_columns(moments.names, np.flatnonzero(is_too_narrow))} of X "
            "span less than 1e-140, so their squares would underflow. Rescale the column."
        )
