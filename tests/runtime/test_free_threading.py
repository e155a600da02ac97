"""Thread safety without the GIL. .ci/free-threaded runs these on a free-threaded Python."""

import pickle
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import references
from support.references import METHODS, get_method_options

import gqda
from gqda._runtime import thread_pool

N_THREADS = 8


def test_importing_compiled_modules_keeps_gil_state():
    """Every compiled module imports, and none enables the GIL on a free-threaded build."""
    code = """
import importlib, pkgutil, sys, gqda
from gqda._runtime.dispatch import AVAILABLE_KERNELS
unsupported_suffixes = tuple({"avx2", "avx512"} - set(AVAILABLE_KERNELS))
names = [
    module.name
    for package in (gqda._simd, gqda._runtime)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    if not module.name.endswith(unsupported_suffixes)
]
for name in [*names, "gqda._kernels", "gqda.cython_linalg", "gqda.sklearn"]:
    importlib.import_module(name)
assert sum(name.startswith("gqda._simd.") for name in names) > 5, names
assert "gqda._runtime.thread_pool" in names, names
print(sys._is_gil_enabled())
"""
    is_gil_expected = not sysconfig.get_config_var("Py_GIL_DISABLED")
    result = references.run_python(code)
    assert (result.stdout, result.stderr) == (f"{is_gil_expected}\n", "")


def assert_concurrent_results_equal(compute_results, expected):
    """Call `compute_results` from threads that start together, to race on lazy initialization."""
    barrier = threading.Barrier(N_THREADS)

    def run_after_barrier(_):
        barrier.wait()
        return compute_results()

    with ThreadPoolExecutor(N_THREADS) as executor:
        for results in executor.map(run_after_barrier, range(N_THREADS)):
            for result, expected_result in zip(results, expected, strict=True):
                assert_array_equal(result, expected_result)


@pytest.mark.parametrize("method", METHODS)
def test_concurrent_fits_match_serial_fit(rng, method):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 6, 3), 600)
    labels = np.array(["a", "b", "c"], object)[y]

    def compute_results():
        return [gqda.fit(X, labels, method, **get_method_options(method)).predict_proba(X)]

    assert_concurrent_results_equal(compute_results, compute_results())


@pytest.mark.parametrize("rank", [2, 30])
def test_lazy_initialization_of_shared_model_is_thread_safe(rng, rank):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 30, 4), 2000)
    X_missing = np.where(rng.random(X.shape) < 0.05, np.nan, X)
    pickled_model = pickle.dumps(gqda.fit(X, y, rank=rank))

    def compute_results(model):
        return [
            model.predict_proba(X_missing, nan_policy="omit"),
            model.predict(X),
            model.typicality(X),
            model.log_density(X),
            model.contributions(X[:9]),
            model.covariances,
        ]

    expected = compute_results(pickle.loads(pickled_model))
    for model in map(pickle.loads, [pickled_model] * 3):
        assert_concurrent_results_equal(lambda model=model: compute_results(model), expected)


def test_concurrent_run_chunks_calls_share_workers():
    def compute_results():
        completed = []
        thread_pool.run_chunks(completed.append, 50, 3)
        return [sorted(completed)]

    for _ in range(20):
        thread_pool.shutdown_pool()
        assert_concurrent_results_equal(compute_results, [np.arange(50)])
        assert sum(thread.name == "gqda" for thread in threading.enumerate()) == 2


def test_concurrent_parallel_linalg_calls_match_serial_results(rng):
    means, covariances = references.make_gaussians(rng, 16, 4)
    X = rng.normal(size=(40_000, 16))
    weights = rng.random((40_000, 4))
    prepared = gqda.linalg.PreparedFactors(means, np.linalg.cholesky(covariances))

    def compute_results(workers=3):
        return [
            gqda.linalg.cholesky(covariances),
            *(prepared.squared_mahalanobis(rows, workers=workers) for rows in (X[0], X)),
            *gqda.linalg.scatter(X, weights, workers=workers),
        ]

    for _ in range(5):
        assert_concurrent_results_equal(compute_results, compute_results(workers=1))
