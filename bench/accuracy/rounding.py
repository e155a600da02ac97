"""Measure rounding errors against 60-digit arithmetic.

Each value is the maximum over several pairs of classes, close together and far apart, scored as a
batch and one row at a time. Set GQDA_KERNEL to measure another kernel.
"""

from typing import NamedTuple

import mpmath
import numpy as np

import gqda
from bench.common import cli
from bench.common.environment import configure_environment
from bench.common.tables import print_table

N_FEATURES = 16
N_ROWS = 12
DRAW_COUNT = 10  # at each separation
SEPARATIONS = [0.2, 1e6]
CONDITION_NUMBERS = [1e1, 1e3, 1e5, 1e6, 1e7, 1e9, 1e11, 1e12, 1e13]
DECIMAL_DIGITS = 60


class ExactOutputs(NamedTuple):
    distances: np.ndarray  # (n, 2)
    log_dets: np.ndarray  # (2,)
    probabilities: np.ndarray  # (n,), of class 1


def draw_problem(rng, condition_number, separation):
    """Return the means, (2, p), and covariances, (2, p, p), of two classes, and rows of class 0.

    The covariances are nearly equal, so that the probabilities are sensitive to rounding.
    """
    rotation = np.linalg.qr(rng.normal(size=(N_FEATURES, N_FEATURES))).Q
    stds = np.geomspace(1, condition_number**-0.5, N_FEATURES)
    stds = stds * rng.uniform(0.9, 1.1, (2, N_FEATURES))
    factors = rotation * stds[:, None]
    means = separation * rng.normal(size=(2, N_FEATURES)) @ factors[0].T
    covariances = factors @ factors.transpose(0, 2, 1)
    X = rng.normal(size=(N_ROWS, N_FEATURES)) @ factors[0].T + means[0]
    return means, (covariances + covariances.transpose(0, 2, 1)) / 2, X


@mpmath.workdps(DECIMAL_DIGITS)
def compute_exact_outputs(means, covariances, X):
    """Return the `ExactOutputs` of X under two classes with equal priors, rounded to float64."""
    distances = []
    log_dets = []
    for mean, covariance in zip(means, covariances, strict=True):
        matrix = mpmath.matrix(covariance.tolist())
        precision = matrix**-1
        deviations = [mpmath.matrix(row.tolist()) - mpmath.matrix(mean.tolist()) for row in X]
        distances.append([(deviation.T * precision * deviation)[0] for deviation in deviations])
        log_dets.append(mpmath.log(mpmath.det(matrix)))
    probabilities = [
        1 / (1 + mpmath.exp((distance_1 + log_dets[1] - distance_0 - log_dets[0]) / 2))
        for distance_0, distance_1 in zip(*distances, strict=True)
    ]
    return ExactOutputs(
        np.array(distances, float).T, np.array(log_dets, float), np.array(probabilities, float)
    )


def score_batch_and_rows(method, X):
    """Return the outputs, (2, n, K), of `method` on X as a batch and one row at a time."""
    return np.array([method(X), [method(row) for row in X]])


def compute_errors(model, X, expected):
    """Return the maximum errors of `model` on X against the `ExactOutputs` `expected`, by name."""
    distances = score_batch_and_rows(model.squared_mahalanobis, X)
    probabilities = score_batch_and_rows(model.predict_proba, X)[..., 1]
    return {
        "distance, relative": np.abs(distances / expected.distances - 1).max(),
        "log-det": np.abs(model.log_dets - expected.log_dets).max(),
        "probability": np.abs(probabilities - expected.probabilities).max(),
    }


def format_max_error(results, name):
    """Format the maximum of error `name` over `results`, which is empty if no model was built."""
    return f"{np.max([errors[name] for errors in results]):.0e}" if results else "rejected"


def measure_rounding():
    for condition_number in CONDITION_NUMBERS:
        rng = np.random.default_rng(0)
        results = {np.float64: [], np.float32: []}
        for separation in SEPARATIONS * DRAW_COUNT:
            means, covariances, X = draw_problem(rng, condition_number, separation)
            expected = compute_exact_outputs(means, covariances, X)
            for dtype, dtype_results in results.items():
                try:
                    model = gqda.Model.from_parameters(means, covariances).astype(dtype)
                except ValueError:  # too ill-conditioned for this dtype
                    continue
                dtype_results.append(compute_errors(model, X, expected))
        cells = {"condition number": f"{condition_number:.0e}"}
        for name in ("distance, relative", "log-det", "probability"):
            cells[name] = format_max_error(results[np.float64], name)
        for name in ("distance, relative", "probability"):
            cells[f"float32 {name}"] = format_max_error(results[np.float32], name)
        yield cells


def main():
    cli.make_parser(__doc__).parse_args()
    configure_environment()
    print_table(f"Maximum errors at p = {N_FEATURES}", measure_rounding())


if __name__ == "__main__":
    main()
