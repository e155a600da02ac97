"""Slow reference implementations that share no code with gqda, and generators of test data."""

import importlib
import subprocess
import sys

import mpmath
import numpy as np
import pytest
from scipy.special import digamma

FIXED_METHODS = ("plugin", "generalized", "subgroup", "componentwise")
METHODS = ("auto", "mixture", *FIXED_METHODS)


def get_method_options(method):
    """Return options under which a screening selects a proper subset of three features."""
    return {"screen_size": 2} if method in ("subgroup", "componentwise") else {}


def has_covariances(model):
    """Return whether `model` has `covariances` and `log_dets`: no warp, one component a class."""
    return not model.warp and bool(model.components.max() == 1)


def assert_close_with_dtype(actual, expected, rtol=1e-7, atol=0):
    """Assert that the arrays have close values, and equal shapes and dtypes."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol, atol)


def run_python(code, *arguments, **keywords):
    """Run `code` in a new interpreter with `arguments`. `keywords` go to `subprocess.run`."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)


def import_onnxruntime():
    """Import onnxruntime, or skip the test on Python 3.15, for which it has no build."""
    if sys.version_info >= (3, 15):
        return pytest.importorskip("onnxruntime")
    return importlib.import_module("onnxruntime")


def make_covariance(rng, p, condition=10.0):
    """Return a random (p, p) covariance with eigenvalues from 1 down to 1 / `condition`."""
    rotation = np.linalg.qr(rng.normal(size=(p, p)))[0]
    matrix = (rotation * np.geomspace(1, 1 / condition, p)) @ rotation.T
    return (matrix + matrix.T) / 2


def make_gaussians(rng, p, n_classes, condition=10.0, separation=1.0):
    """Return random (K, p) means of norm about `separation`, and (K, p, p) covariances."""
    means = separation * rng.normal(size=(n_classes, p)) / np.sqrt(p)
    return means, np.array([make_covariance(rng, p, condition) for _ in means])


def draw_rows(rng, means, covariances, n_rows):
    """Return `n_rows` shuffled rows and labels from balanced Gaussian classes."""
    y = rng.permutation(np.arange(n_rows) % len(means))
    X = rng.normal(size=(n_rows, means.shape[1]))
    for k, factor in enumerate(np.linalg.cholesky(covariances)):
        X[y == k] = X[y == k] @ factor.T + means[k]
    return X, y


def compute_distances(Z, means, covariances):
    """Return the (n, K) squared Mahalanobis distances of the rows of `Z`."""
    deviations = np.asarray(Z, dtype=float) - np.asarray(means)[:, None]
    solved = np.linalg.solve(covariances, deviations.transpose(0, 2, 1))
    return np.einsum("kij,kji->ik", deviations, solved)


def compute_optimal_scores(Z, means, covariances):
    """Return the (n, K) scores of the Bayes rule with uniform priors."""
    log_dets = np.linalg.slogdet(covariances)[1]
    return -(compute_distances(Z, means, covariances) + log_dets) / 2 - np.log(len(means))


def compute_exact_distances(Z, mean, matrix):
    """Return the squared Mahalanobis distances of `Z` and log|matrix|, computed in 60 digits."""
    with mpmath.workdps(60):
        exact = mpmath.matrix(matrix.tolist())
        inverse = exact**-1
        rows = [mpmath.matrix(z.tolist()) - mpmath.matrix(mean.tolist()) for z in Z]
        values = [float((row.T * inverse * row)[0]) for row in rows]
        return np.array(values), float(mpmath.log(mpmath.det(exact)))


def compute_statistic(z, rows, correction):
    """Return T = scale·D + log|S| + offset for the row `z` and one class's training `rows`."""
    n, p = rows.shape
    covariance = np.atleast_2d(np.cov(rows.T))
    deviation = z - rows.mean(0)
    if correction == "asymptotic":
        scale = 1 - p / n
        offset = p + (n - p) * np.log(1 - p / n)
    else:
        scale = (n - p - 2) / (n - 1)
        offset = -p / n - sum(digamma((n - i) / 2) for i in range(1, p + 1))
        offset -= p * np.log(2 / (n - 1))
    return (
        scale * deviation @ np.linalg.solve(covariance, deviation)
        + np.linalg.slogdet(covariance)[1]
        + offset
    )


def screen_features(z, rows_a, rows_b, method, size, correction):
    """Return T_b − T_a on the `size` features that `method` selects for `z`, and the features."""
    p = len(z)

    def compute_difference(columns):
        statistics = [
            compute_statistic(z[columns], rows[:, columns], correction) for rows in (rows_a, rows_b)
        ]
        return statistics[1] - statistics[0]

    if method == "componentwise":
        features = sorted(sorted(range(p), key=lambda j: -abs(compute_difference([j])))[:size])
    else:
        groups = [list(range(g * size, (g + 1) * size)) for g in range(p // size)]
        groups += [list(range(p - size, p))] if p % size else []
        features = max(groups, key=lambda group: abs(compute_difference(group)))
    return compute_difference(features), features


def compute_screening_scores(Z, X, y, method, size, correction, priors):
    """Return the (n, K) scores of `Z`: each class's smallest pairwise margin, at most 0."""
    class_rows = [X[y == label] for label in np.unique(y)]
    scores = np.zeros((len(Z), len(class_rows)))
    for i, z in enumerate(Z):
        for a in range(len(class_rows)):
            for b in range(a):
                difference = screen_features(
                    z, class_rows[a], class_rows[b], method, size, correction
                )[0]
                margin = difference / 2 + np.log(priors[a] / priors[b])
                scores[i, a] = min(scores[i, a], margin)
                scores[i, b] = min(scores[i, b], -margin)
    return scores
