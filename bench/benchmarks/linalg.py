"""asv: gqda.linalg, on one thread unless stated. A shape is (rows, features, classes)."""

import numpy as np

from gqda import linalg

from .synthetic import (
    make_covariances,
    make_distance_problem,
    make_gaussian_classes,
    make_soft_weights,
)


class Factors:
    params = ([4, 16, 50],)
    param_names = ("features",)

    def setup(self, n_features):
        self.covariances = make_covariances(400_000 // n_features**2, n_features)
        self.factors = linalg.cholesky(self.covariances)

    def time_cholesky(self, n_features):
        linalg.cholesky(self.covariances)

    def time_log_det(self, n_features):
        linalg.log_det(self.factors)


class Distances:
    params = ([(1, 16, 3), (100, 256, 16), (10_000, 4, 1), (10_000, 16, 1), (10_000, 64, 8)],)
    param_names = ("shape",)

    def setup(self, shape):
        self.X, self.means, covariances = make_distance_problem(*shape)
        self.factors = linalg.cholesky(covariances)
        self.prepared = linalg.PreparedFactors(self.means, self.factors)

    def time_squared_mahalanobis(self, shape):
        linalg.squared_mahalanobis(self.X, self.means, self.factors, workers=1)

    def time_prepare(self, shape):
        linalg.PreparedFactors(self.means, self.factors)

    def time_prepared(self, shape):
        self.prepared.squared_mahalanobis(self.X, workers=1)


class Scatter:
    params = ([(100_000, 2, 3), (50_000, 23, 5), (5000, 256, 4)], ["soft", "hard"], [1, 2])
    param_names = ("shape", "weights", "workers")

    def setup(self, shape, weight_type, workers):
        n_rows, _, n_classes = shape
        self.X, y = make_gaussian_classes(*shape)
        if weight_type == "soft":
            self.weights = make_soft_weights(n_rows, n_classes)
        else:
            self.weights = np.eye(n_classes)[y]

    def time_scatter(self, shape, weight_type, workers):
        linalg.scatter(self.X, self.weights, workers=workers)
