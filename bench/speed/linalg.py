"""Time gqda.linalg against NumPy, SciPy and scikit-learn.

sections:
  cholesky   stacks of small matrices, against NumPy
  distances  squared_mahalanobis, against SciPy's cdist
  prepared   PreparedFactors, against a Model and against squared_mahalanobis
  scatter    weighted means and covariances, against NumPy
  em         the EM of examples/gaussian_mixture.py, against scikit-learn's GaussianMixture

Every implementation gets the same data and number of threads, and its output is checked first.
A speedup is the peer's time over gqda's.
"""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.mixture import GaussianMixture

import gqda
from bench.benchmarks.synthetic import (
    make_covariances,
    make_distance_problem,
    make_gaussian_classes,
    make_soft_weights,
)
from bench.common import cli
from bench.common.peers.kernels import compute_weighted_moments
from bench.common.tables import format_ratio, format_time
from bench.common.timing import time_interleaved
from gqda import linalg

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gaussian_mixture.py"))
EM_STEP_COUNT = 5
ROUND_COUNT = 5
CHOLESKY_SIZES = [2, 4, 8, 16, 32, 50]
# (n_rows, n_features)
DISTANCE_SHAPES = [(100_000, 3), (10_000, 16), (1000, 64), (50, 256), (1000, 256)]
# (n_rows, n_features, n_classes)
PREPARED_SHAPES = [(1, 16, 3), (100, 16, 3), (1, 256, 16), (100, 256, 16), (10_000, 64, 8)]
SCATTER_SHAPES = [
    *[(100, 4, 3), (100_000, 2, 3), (100_000, 8, 4), (5000, 8, 300), (50_000, 23, 5)],
    *[(200, 64, 8), (20_000, 64, 8), (5000, 256, 4), (3000, 1024, 2)],
]
EM_SHAPES = [
    *[(100_000, 1, 2), (300, 2, 3), (50_000, 2, 3), (20_000, 4, 8), (20_000, 8, 5)],
    *[(5000, 8, 50), (20_000, 16, 5), (10_000, 32, 5), (1000, 64, 2), (10_000, 64, 2)],
    *[(10_000, 64, 8), (5000, 256, 3)],
]


def format_comparison(times):
    """Return the cells of gqda's time and of its speedup over the peer."""
    return {
        "gqda": format_time(times["gqda"]),
        "speedup": format_ratio(times["peer"] / times["gqda"]),
    }


def measure_cholesky(options):
    for size in CHOLESKY_SIZES:
        covariances = make_covariances(400_000 // size**2, size)
        functions = {
            "gqda": partial(linalg.cholesky, covariances),
            "peer": partial(np.linalg.cholesky, covariances),
        }
        assert_allclose(functions["gqda"](), functions["peer"](), atol=1e-9)
        times = time_interleaved(functions, ROUND_COUNT, options.threads)
        yield {"matrices": f"{len(covariances):,} of {size} × {size}", **format_comparison(times)}


def measure_distances(options):
    for n_rows, n_features in DISTANCE_SHAPES:
        X, _ = make_gaussian_classes(n_rows, n_features, 2)
        covariance = make_covariances(1, n_features)[0]
        factor = np.linalg.cholesky(covariance)
        functions = {
            "gqda": partial(linalg.squared_mahalanobis, X, X[0], factor, workers=options.threads),
            "peer": partial(cdist, X, X[:1], "mahalanobis", VI=np.linalg.inv(covariance)),
        }
        assert_allclose(functions["gqda"](), functions["peer"]()[:, 0] ** 2, atol=1e-9)
        times = time_interleaved(functions, ROUND_COUNT, options.threads)
        yield {"n": f"{n_rows:,}", "p": n_features, **format_comparison(times)}


def measure_prepared(options):
    workers = options.threads
    for n_rows, n_features, n_classes in PREPARED_SHAPES:
        X, means, covariances = make_distance_problem(n_rows, n_features, n_classes)
        model = gqda.Model.from_parameters(means, covariances)
        factors = linalg.cholesky(covariances)
        prepare_factors = partial(linalg.PreparedFactors, means, factors)
        functions = {
            "prepared": partial(prepare_factors().squared_mahalanobis, X, workers=workers),
            "model": partial(model.squared_mahalanobis, X, workers=workers),
            "unprepared": partial(linalg.squared_mahalanobis, X, means, factors, workers=workers),
        }
        for function in functions.values():
            assert_allclose(function(), model.squared_mahalanobis(X), rtol=1e-9)
        functions["preparation"] = prepare_factors
        times = time_interleaved(functions, ROUND_COUNT, options.threads)
        yield {
            "n": f"{n_rows:,}",
            "p": n_features,
            "K": n_classes,
            "prepared": format_time(times["prepared"]),
            "over a Model": format_ratio(times["model"] / times["prepared"]),
            "over unprepared": format_ratio(times["unprepared"] / times["prepared"]),
            "preparation": format_time(times["preparation"]),
        }


def measure_scatter(options):
    for n_rows, n_features, n_classes in SCATTER_SHAPES:
        X, y = make_gaussian_classes(n_rows, n_features, n_classes)
        weights = make_soft_weights(n_rows, n_classes)
        functions = {
            "gqda": partial(linalg.scatter, X, weights, workers=options.threads),
            "peer": partial(compute_weighted_moments, X, weights),
            "one-hot": partial(linalg.scatter, X, np.eye(n_classes)[y], workers=options.threads),
        }
        for actual, expected in zip(functions["gqda"](), functions["peer"](), strict=True):
            assert_allclose(actual, expected, atol=1e-9)
        times = time_interleaved(functions, ROUND_COUNT, options.threads)
        yield {
            "n": f"{n_rows:,}",
            "p": n_features,
            "K": n_classes,
            **format_comparison(times),
            "gqda, one-hot weights": format_time(times["one-hot"]),
        }


def run_example_em(X, mixture, workers):
    """Return the example's mixture after `EM_STEP_COUNT` steps from `mixture`."""
    for _ in range(EM_STEP_COUNT):
        mixture, _ = EXAMPLE["run_em_step"](X, mixture, workers)
    EXAMPLE["run_e_step"](X, mixture, workers)  # GaussianMixture.fit ends with an E-step too
    return mixture


def measure_em(options):
    for n_rows, n_features, n_classes in EM_SHAPES:
        # The classes overlap, so that no responsibility is 0.
        X, y = make_gaussian_classes(n_rows, n_features, n_classes)
        initial = EXAMPLE["run_m_step"](X, np.eye(n_classes)[y])
        peer = GaussianMixture(
            n_classes,
            tol=0,
            max_iter=EM_STEP_COUNT,
            weights_init=initial.weights,
            means_init=initial.means,
            precisions_init=np.linalg.inv(initial.covariances),
        )
        functions = {
            "gqda": partial(run_example_em, X, initial, options.threads),
            "peer": partial(peer.fit, X),
        }
        actual = functions["gqda"]().covariances
        assert_allclose(actual, functions["peer"]().covariances_, atol=1e-9)
        times = time_interleaved(functions, round_count=2, thread_count=options.threads)
        yield {
            "n": f"{n_rows:,}",
            "p": n_features,
            "K": n_classes,
            "gqda, per step": format_time(times["gqda"] / EM_STEP_COUNT),
            "speedup": format_ratio(times["peer"] / times["gqda"]),
        }


SECTIONS = {
    "cholesky": measure_cholesky,
    "distances": measure_distances,
    "prepared": measure_prepared,
    "scatter": measure_scatter,
    "em": measure_em,
}


def main():
    parser = cli.make_parser(__doc__, SECTIONS)
    cli.add_threads_option(parser)
    cli.run_sections(SECTIONS, parser.parse_args())


if __name__ == "__main__":
    main()
