"""Maximum-likelihood class means and covariances from rows with missing values.

EM iterates on the sufficient statistics, accelerated by SQUAREM (Varadhan and Roland, 2008). A
class of more rows than features has a separate covariance, shrunk towards the pooled one. The
others share the pooled one. That gives L matrices, of which matrix 0 is the shared one.

Within this module rows are standardised, and centered on each class's observed mean.
"""

from typing import NamedTuple

import numpy as np

from gqda import _kernels
from gqda._fit.moments import CovarianceDetail, Moments, compute_moments
from gqda._fit.products import compute_gram
from gqda._fit.progress import refresh_progress
from gqda._fit.selection import defaults
from gqda._input import as_table
from gqda._runtime import hashing
from gqda._simd import conditional
from gqda._types import Array, Floats

_RIDGE = 1e-8  # in units of the variances, so that an exact relation has a precision matrix
_FLOPS_PER_CALL = 2e9  # of the kernel, between which Ctrl-C and the progress bar are served
_MAX_COVARIANCE_FLOPS = 2e10  # an E-step; past it, a subset of rows gives conditional covariances
_INITIAL_MAX_STEP = 4.0  # of SQUAREM's extrapolation; it quadruples each time it is reached


class ImputedRows(NamedTuple):
    """The result of EM, in the units of the data."""

    rows: Floats  # (n, p), with conditional means for the missing values
    # The terms that the missing values' conditional covariances add to the moments of `rows`
    variances: Floats  # (K, p)
    class_scatters: dict[int, Floats]  # (p, p), for each class with a separate covariance
    pooled_scatter: Floats  # (p, p): the other classes' term of the pooled covariance
    # The Gaussian of all classes together
    total_covariance: Floats  # (p, p)
    total_mean: Floats  # (p,)


def compute_conditional_means(
    deviations: Floats,
    missing_mask: Array,
    precisions: Floats,
    precision_indices: Array | None = None,
    weights: Floats | None = None,
) -> Floats:
    """Overwrite the cells of the (n, p) `deviations` in `missing_mask` with conditional means.

    Each row has mean 0, and the one of the (L, p, p) `precisions` at its `precision_indices`.
    Returns, for each precision, the sum of its rows' conditional covariances times `weights`.
    """
    n_rows, p = deviations.shape
    indices = np.zeros(n_rows, np.intp) if precision_indices is None else precision_indices
    weights = np.zeros(n_rows) if weights is None else weights
    mask_bytes = np.ascontiguousarray(missing_mask).view(np.uint8)
    order = np.lexsort((_hash_patterns(missing_mask), indices))
    counts = missing_mask.sum(1)[order].astype(float)
    n_calls = int((counts**3 + counts * p).sum() / _FLOPS_PER_CALL) + 1
    scatters = np.zeros(precisions.shape)
    for rows in np.array_split(order, n_calls):
        conditional.impute_deviations(
            deviations, mask_bytes, rows, indices, precisions, weights, scatters
        )
        refresh_progress()
    return scatters


def _hash_patterns(missing_mask: Array) -> Array:
    """Hash each row of the (n, p) `missing_mask`, so that sorting groups equal patterns."""
    packed = np.packbits(missing_mask, axis=1).astype(np.float32)
    hashes = np.empty(len(packed), np.uint64)
    hashing.hash_rows(packed, np.zeros_like(hashes), hashes)
    return hashes


def invert_covariances(covariances: Floats) -> Floats:
    """Invert an (L, p, p) stack of standardised `covariances`, after adding a small ridge."""
    factors = covariances + _RIDGE * np.eye(covariances.shape[1])
    if _kernels.factor_matrices(factors):
        raise ArithmeticError("a covariance is not positive definite")
    _kernels.invert_factors(factors)
    return np.array([compute_gram(factor.T) for factor in factors])


class MissingDataEM:
    """EM on the (n, p) `rows`, which are sorted by class `codes` and hold NaN for missing values.

    `complete` holds the moments of any further rows, for all K classes. Its weights and the (n,)
    `weights` together sum to 1. `sizes` are the classes' numbers of rows, and the (p,) `scale` is a
    positive unit for each column.
    """

    def __init__(
        self,
        rows: Floats,
        codes: Array,
        weights: Floats,
        sizes: Floats,
        scale: Floats,
        complete: Moments | None = None,
    ) -> None:
        self._codes = codes
        self._weights = weights
        self._sizes = sizes
        self._scale = scale
        self._missing_mask = missing_mask = np.isnan(rows)
        n_classes = len(sizes)
        p = rows.shape[1]
        complete_weights = complete.weights if complete else np.zeros(n_classes)
        self._class_weights = np.bincount(codes, weights, n_classes) + complete_weights
        self._missing_weights = self._sum_by_class(missing_mask)
        observed_weights = self._sum_by_class(~missing_mask) + complete_weights[:, None]
        self._is_unobserved = observed_weights == 0

        sums = self._sum_by_class(np.where(missing_mask, 0, rows))
        if complete:
            sums += complete_weights[:, None] * complete.means
        overall_means = sums.sum(0) / observed_weights.sum(0)
        observed_means = sums / np.maximum(observed_weights, 1e-300)
        self._centers = np.where(self._is_unobserved, overall_means, observed_means)
        self._deviations = np.where(missing_mask, 0, (rows - self._centers[codes]) / scale)

        is_separate = (sizes > p) & self._missing_weights.any(1)
        is_separate &= complete is None or complete.covariances is not None
        self._separate_classes = np.flatnonzero(is_separate)
        self._matrix_indices = np.cumsum(is_separate) * is_separate
        self._complete_sums = np.zeros((n_classes, p))
        self._complete_products = np.zeros((len(self._separate_classes) + 1, p, p))
        self._conditional_scatters = np.zeros_like(self._complete_products)
        if complete:
            self._set_complete_statistics(complete)

    def run(self, max_cycles: int) -> ImputedRows:
        """Iterate until the means and variances converge, for at most `max_cycles` of SQUAREM."""
        self._initialize_scatters()
        statistics = self._compute_statistics()
        max_step = _INITIAL_MAX_STEP
        for _ in range(max_cycles):
            first = self._run_step(statistics)
            if self._measure_change(statistics, first) < defaults.EM_TOLERANCE / max_step:
                break
            second = self._run_step(first)
            change = first - statistics
            curvature = second - 2 * first + statistics
            step = min(np.sqrt(change @ change / max(curvature @ curvature, 1e-300)), max_step)
            if step == max_step:
                max_step *= 4
            step = max(step, 1)
            previous = statistics
            try:
                statistics = self._run_step(previous + 2 * step * change + step**2 * curvature)
            except ArithmeticError:  # the extrapolated covariance is not positive definite
                statistics = self._run_step(second)
                max_step = _INITIAL_MAX_STEP
            if self._measure_change(previous, statistics) < defaults.EM_TOLERANCE:
                break
        return self._make_result()

    def _sum_by_class(self, values: Array) -> Floats:
        """Compute the (K, p) weighted sums of the (n, p) `values`."""
        classes, starts = np.unique(self._codes, return_index=True)
        sums = np.zeros((len(self._sizes), values.shape[1]))
        sums[classes] = np.add.reduceat(values * self._weights[:, None], starts)
        return sums

    def _sum_missing_weights(self) -> Floats:
        """Compute the (L, p) total weight of the missing values under each matrix."""
        sums = np.zeros(self._complete_products.shape[:2])
        np.add.at(sums, self._matrix_indices, self._missing_weights)
        return sums

    def _sum_outer_products(self, vectors: Floats, weights: Floats) -> Floats:
        """Compute the (L, p, p) sums of weight·vvᵀ over each matrix's classes' (K, p) `vectors`."""
        weighted = vectors * np.sqrt(weights)[:, None]
        separate = weighted[self._separate_classes]
        shared_sum = compute_gram(weighted[self._matrix_indices == 0].T)
        return np.concatenate([shared_sum[None], separate[:, :, None] * separate[:, None, :]])

    def _set_complete_statistics(self, complete: Moments) -> None:
        """Convert the moments `complete` to sufficient statistics, which no iteration changes."""
        offsets = (complete.means - self._centers) / self._scale
        self._complete_sums = complete.weights[:, None] * offsets
        products = self._complete_products
        if complete.covariances is None:
            products[0] = complete.weights.sum() * np.asarray(complete.pooled)
        else:
            separate = self._separate_classes
            shared_weights = complete.weights * (self._matrix_indices == 0)
            products[0] = np.einsum("k,kij->ij", shared_weights, complete.covariances)
            products[1:] = complete.covariances[separate] * complete.weights[separate, None, None]
        products /= np.outer(self._scale, self._scale)
        products += self._sum_outer_products(offsets, complete.weights)

    def _initialize_scatters(self) -> None:
        """Give each missing value its column's observed variance as its conditional variance."""
        variances = self._sum_by_class(self._deviations**2).sum(0)
        variances += np.einsum("sjj->j", self._complete_products)
        variances /= 1 - self._missing_weights.sum(0)
        self._conditional_scatters = np.zeros_like(self._complete_products)
        diagonals = np.einsum("sjj->sj", self._conditional_scatters)
        np.add.at(diagonals, self._matrix_indices, self._missing_weights * variances)

    def _compute_statistics(self) -> Floats:
        """Compute Σ w·u for each class and Σ w·E[uuᵀ] for each matrix, as one vector."""
        matrices, codes = np.unique(self._matrix_indices[self._codes], return_inverse=True)
        table = as_table(self._deviations)
        codes = codes.astype(np.intc)
        moments = compute_moments(table, matrices, codes, self._weights, CovarianceDetail.CLASSES)
        assert moments.covariances is not None
        outer_means = moments.means[:, :, None] * moments.means[:, None, :]
        products = self._complete_products + self._conditional_scatters
        products[matrices] += (moments.covariances + outer_means) * moments.weights[:, None, None]
        return np.append(self._sum_by_class(self._deviations) + self._complete_sums, products)

    def _unpack_statistics(self, statistics: Floats) -> tuple[Floats, Floats]:
        """Convert `statistics` to the (K, p) means, and the (L, p, p) scatters about them."""
        sums, products = np.split(statistics, [self._centers.size])
        means = sums.reshape(self._centers.shape) / self._class_weights[:, None]
        products = products.reshape(self._complete_products.shape)
        return means, products - self._sum_outer_products(means, self._class_weights)

    def _measure_change(self, old_statistics: Floats, new_statistics: Floats) -> float:
        """Compute the largest change of a column's means or variance, in standard errors."""
        old_means, old_scatters = self._unpack_statistics(old_statistics)
        new_means, new_scatters = self._unpack_statistics(new_statistics)
        old_variances = np.einsum("sjj->j", old_scatters) + _RIDGE
        new_variances = np.einsum("sjj->j", new_scatters) + _RIDGE
        mean_changes = self._sizes @ (new_means - old_means) ** 2 / (old_variances * len(old_means))
        variance_changes = self._sizes.sum() / 2 * (new_variances / old_variances - 1) ** 2
        return float(np.sqrt(max(mean_changes.max(), variance_changes.max())))

    def _compute_shrinkage(self, n_rows: Floats | float) -> Floats:
        """Compute the weight of the shrinkage target in a covariance of `n_rows` rows."""
        ratio = np.asarray(n_rows) / (defaults.EM_ROWS_PER_FEATURE * len(self._scale))
        return np.asarray(1 / (1 + ratio**2))

    def _compute_pooled_covariance(self, scatters: Floats) -> Floats:
        """Sum the (L, p, p) `scatters`, and shrink the sum towards its diagonal."""
        pooled = scatters.sum(0)
        shrinkage = self._compute_shrinkage(self._sizes.sum())
        return np.asarray((1 - shrinkage) * pooled + shrinkage * np.diag(np.diag(pooled)))

    def _run_step(self, statistics: Floats) -> Floats:
        """Run one M-step from `statistics` and one E-step, and return the new statistics."""
        self._run_e_step(*self._run_m_step(statistics))
        return self._compute_statistics()

    def _run_m_step(self, statistics: Floats) -> tuple[Floats, Floats]:
        """Estimate the (K, p) means and (L, p, p) precision matrices from `statistics`."""
        means, covariances = self._unpack_statistics(statistics)
        pooled = self._compute_pooled_covariance(covariances)
        separate = self._separate_classes
        # The data cannot tell how a class's unobserved columns depend on its others.
        is_unidentified = self._is_unobserved.any(1)
        shrinkage = np.where(is_unidentified, 1, self._compute_shrinkage(self._sizes))[separate]
        covariances[1:] *= ((1 - shrinkage) / self._class_weights[separate])[:, None, None]
        covariances[1:] += shrinkage[:, None, None] * pooled
        covariances[0] = pooled
        precisions = invert_covariances(covariances)
        if is_unidentified.any():
            self._regress_unobserved_means(means, precisions[:1])
        return means, precisions

    def _run_e_step(self, means: Floats, precisions: Floats) -> None:
        """Update the missing values, and their conditional scatters, under these parameters."""
        missing_counts = self._missing_mask.sum(1).astype(float)
        stride = int((missing_counts**3).sum() / _MAX_COVARIANCE_FLOPS) + 1
        weights = self._weights * (np.arange(len(missing_counts)) % stride == 0)
        row_matrices = self._matrix_indices[self._codes]
        deviations = self._deviations - means[self._codes]
        scatters = compute_conditional_means(
            deviations, self._missing_mask, precisions, row_matrices, weights
        )
        if stride > 1:  # rescale to each column's full weight of missing values
            sampled = np.zeros(scatters.shape[:2])
            np.add.at(sampled, row_matrices[::stride], (self._missing_mask.T * weights).T[::stride])
            ratios = self._sum_missing_weights() / np.maximum(sampled, 1e-300)
            factors = np.sqrt(ratios) * (sampled > 0)
            scatters *= factors[:, :, None] * factors[:, None, :]
        np.add(deviations, means[self._codes], out=self._deviations, where=self._missing_mask)
        self._conditional_scatters = scatters

    def _regress_unobserved_means(self, means: Floats, precision: Floats) -> None:
        """Overwrite a class's `means` in the columns that it lacks with the least informative ones.

        Those are the conditional means at its observed means, about the other classes' average,
        under the (1, p, p) `precision`.
        """
        origins = self._centers / self._scale
        uncentered = means + origins
        is_complete = ~self._is_unobserved.any(1, keepdims=True)
        is_used = is_complete if is_complete.any() else ~self._is_unobserved
        weights = self._class_weights[:, None] * is_used
        average = (weights * uncentered).sum(0) / weights.sum(0)
        offsets = uncentered - average
        compute_conditional_means(offsets, self._is_unobserved, precision)
        np.copyto(means, offsets + average - origins, where=self._is_unobserved)

    def _compute_total_moments(self) -> tuple[Floats, Floats]:
        """Compute the standardised mean and covariance of all classes together."""
        means, scatters = self._unpack_statistics(self._compute_statistics())
        means += self._centers / self._scale
        total_mean = self._class_weights @ means
        between = compute_gram((means - total_mean).T * np.sqrt(self._class_weights))
        return total_mean, self._compute_pooled_covariance(scatters) + between

    def _make_result(self) -> ImputedRows:
        """Convert the current state to the units of the data."""
        total_mean, total_covariance = self._compute_total_moments()
        scale_products = np.outer(self._scale, self._scale)
        scatters = self._conditional_scatters * scale_products
        missing_weights = np.maximum(self._sum_missing_weights(), 1e-300)
        cell_variances = np.einsum("sjj->sj", scatters) / missing_weights
        variances = cell_variances[self._matrix_indices] * self._missing_weights
        separate = self._separate_classes
        class_scatters = scatters[1:] / self._class_weights[separate, None, None]
        return ImputedRows(
            rows=self._deviations * self._scale + self._centers[self._codes],
            variances=variances / self._class_weights[:, None],
            class_scatters=dict(zip(separate.tolist(), class_scatters, strict=True)),
            pooled_scatter=scatters[0],
            total_covariance=total_covariance * scale_products,
            total_mean=total_mean * self._scale,
        )
