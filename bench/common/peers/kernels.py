"""Optimized NumPy and SciPy implementations of the computations in gqda's kernels."""

import numpy as np
from scipy.linalg import blas, solve_triangular

import gqda


def compute_weighted_moments(X, weights):
    """Return the means, (K, p), and covariances, (K, p, p), of X, (n, p), under `weights`, (n, K).

    Both operands of each product are scaled by √weights, so that NumPy calls syrk.
    """
    totals = weights.sum(axis=0)
    means = weights.T @ X / totals[:, None]
    scaled_deviations = (
        (X - mean) * roots[:, None] for mean, roots in zip(means, np.sqrt(weights.T), strict=True)
    )
    return means, np.array([rows.T @ rows for rows in scaled_deviations]) / totals[:, None, None]


class BlockedTrmm:
    """The distances of `model`, by trmm on cache-sized blocks, with each factor inverted once."""

    def __init__(self, model, dtype):
        n_features = model.means.shape[1]
        self.means = model.means.astype(dtype)
        self.whiteners = [
            np.asfortranarray(solve_triangular(factor, np.eye(n_features), lower=True), dtype)
            for factor in np.linalg.cholesky(model.covariances)
        ]
        self.trmm = blas.get_blas_funcs("trmm", dtype=dtype)
        self.block_size = max(512, 32768 // n_features)

    def compute_distances(self, X):
        """Return the squared Mahalanobis distances, (n, K), of X, (n, p)."""
        distances = np.empty((len(X), len(self.means)), X.dtype)
        for start in range(0, len(X), self.block_size):
            block = slice(start, start + self.block_size)
            rows = X[block]
            for k, (mean, whitener) in enumerate(zip(self.means, self.whiteners, strict=True)):
                whitened = self.trmm(1.0, whitener, (rows - mean).T, lower=1, overwrite_b=1)
                distances[block, k] = np.einsum("ij,ij->j", whitened, whitened)
        return distances


class NumpyScreening:
    """A two-class subgroup or componentwise `model` with equal priors, in batched NumPy.

    The rule's statistic is T₁ − T₀, where Tₖ = scale · distance + log det + offset is the
    bias-corrected discriminant of class k on the screened features.
    """

    def __init__(self, model):
        n_features = model.means.shape[1]
        size = model.screen_size
        self.model = model
        self.screen_size = size
        self.corrections = [gqda.theory.correction(count, size) for count in model.counts]
        self.groups = [slice(stop - size, stop) for stop in range(size, n_features + 1, size)]
        if n_features % size:
            self.groups.append(slice(n_features - size, n_features))
        factors = np.linalg.cholesky(
            [[matrix[group, group] for group in self.groups] for matrix in model.covariances]
        )
        self.whiteners = np.linalg.inv(factors).transpose(0, 1, 3, 2).copy()
        self.log_dets = 2 * np.log(np.diagonal(factors, axis1=2, axis2=3)).sum(axis=2)

    def compute_statistics(self, X):
        """Return T₁ − T₀, (n,), for X, (n, p)."""
        if self.model.method == "subgroup":
            screen_block = self._screen_subgroups
            block_size = 512
        else:
            screen_block = self._screen_components
            block_size = max(16, 2**19 // self.screen_size**2)
        starts = range(0, len(X), block_size)
        return np.concatenate([screen_block(X[start : start + block_size]) for start in starts])

    def _screen_subgroups(self, X):
        """Return each row's statistic on the feature group in which its magnitude is largest."""
        discriminants = np.empty((2, len(self.groups), len(X)))
        for k, (scale, offset) in enumerate(self.corrections):
            for index, group in enumerate(self.groups):
                whitened = (X[:, group] - self.model.means[k, group]) @ self.whiteners[k, index]
                distances = np.einsum("ij,ij->i", whitened, whitened)
                discriminants[k, index] = scale * distances + self.log_dets[k, index] + offset
        statistics = discriminants[1] - discriminants[0]
        return statistics[np.abs(statistics).argmax(axis=0), np.arange(len(X))]

    def _screen_components(self, X):
        """Return each row's statistic on the features with its largest univariate statistics."""
        model = self.model
        size = self.screen_size
        deviations = X - model.means[:, None]
        univariate = []
        for k, count in enumerate(model.counts):
            scale, offset = gqda.theory.correction(count, 1)
            variances = np.diag(model.covariances[k])
            constants = np.log(variances) + offset
            univariate.append(deviations[k] ** 2 * (scale / variances) + constants)
        magnitudes = np.abs(univariate[1] - univariate[0])
        features = np.sort(np.argpartition(-magnitudes, size - 1)[:, :size])
        flat_indices = features[:, :, None] * X.shape[1] + features[:, None, :]
        discriminants = []
        for k, (scale, offset) in enumerate(self.corrections):
            factors = np.linalg.cholesky(model.covariances[k].take(flat_indices))
            whitened = np.take_along_axis(deviations[k], features, axis=1)
            for j in range(size):  # forward substitution, vectorized over the rows
                whitened[:, j] -= np.einsum("ij,ij->i", factors[:, j, :j], whitened[:, :j])
                whitened[:, j] /= factors[:, j, j]
            log_dets = 2 * np.log(np.diagonal(factors, axis1=1, axis2=2)).sum(axis=1)
            distances = np.einsum("ij,ij->i", whitened, whitened)
            discriminants.append(scale * distances + log_dets + offset)
        return discriminants[1] - discriminants[0]
