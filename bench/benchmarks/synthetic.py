"""Seeded synthetic data, for asv and for `bench.speed`."""

import numpy as np


def make_gaussian_classes(n_rows, n_features, n_classes, separation=1.0, seed=0):
    """Return X, (n_rows, n_features), and y, (n_rows,), of shuffled classes of equal size.

    The features are correlated. The means are about `separation` apart and the variances are
    similar, so that by default the classes overlap for any `n_features`.
    """
    rng = np.random.default_rng(seed)
    scale = np.sqrt(n_features)
    y = rng.permutation(np.arange(n_rows) % n_classes)
    stds = 1 + rng.uniform(-0.5, 0.5, (n_classes, n_features)) / scale
    means = separation * rng.normal(size=(n_classes, n_features)) / scale
    X = rng.normal(size=(n_rows, n_features)) * stds[y] + means[y]
    X += 0.5 * np.roll(X, 1, axis=1)
    return X, y


def make_problem(n_features, n_classes, n_test_rows=None, separation=1.0):
    """Return X and y, with enough rows for every method and peer, and X_test.

    `n_test_rows` defaults to `choose_batch_size`.
    """
    if n_test_rows is None:
        n_test_rows = choose_batch_size(n_features, n_classes)
    n_train_rows = n_classes * (3 * n_features + 40)
    X, y = make_gaussian_classes(n_train_rows + n_test_rows, n_features, n_classes, separation)
    return X[:n_train_rows], y[:n_train_rows], X[n_train_rows:]


def choose_batch_size(n_features, n_classes):
    """Return a number of rows that the peers score in some tens of milliseconds."""
    return int(np.clip(1e9 / (n_classes * (n_features + 24) ** 2), 2000, 200_000))


def add_heavy_tails(X):
    """Return X with each row scaled at random, from a Gaussian to a multivariate t(5) sample."""
    return X * np.sqrt(5 / np.random.default_rng(0).chisquare(5, (len(X), 1)))


def add_missing_values(X, missing_count):
    """Return a copy of X with NaN in `missing_count` random columns of each row."""
    permutations = np.random.default_rng(0).random(X.shape).argsort(axis=1)
    return np.where(permutations < missing_count, np.nan, X)


def make_covariances(matrix_count, n_features):
    """Return random positive definite matrices, (matrix_count, n_features, n_features)."""
    factors = np.random.default_rng(0).normal(size=(matrix_count, n_features, 2 * n_features + 2))
    return factors @ factors.transpose(0, 2, 1)


def make_distance_problem(n_rows, n_features, n_classes):
    """Return X, (n_rows, n_features), and the means and covariances of `n_classes` Gaussians."""
    rows, _ = make_gaussian_classes(n_rows + n_classes, n_features, 2)
    return rows[:n_rows], rows[n_rows:], make_covariances(n_classes, n_features)


def make_soft_weights(n_rows, n_classes):
    """Return positive weights, (n_rows, n_classes), each row of which sums to 1."""
    return np.random.default_rng(0).dirichlet(np.ones(n_classes), n_rows)


def make_feature_names(n_features):
    return [f"x{index}" for index in range(n_features)]
