"""gqda.cython_linalg, called through the function pointers that a cimport resolves.

ctypes calls them without the GIL, and needs no compiler. .ci/run builds a real package on them.
"""

import ctypes
import math
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import references

import gqda
from gqda import cython_linalg
from gqda._runtime import dispatch

# Compiled packages rely on these. Add to them, but change none.
STATUS_NAMES = (
    "OK BAD_SIZE NO_MEMORY NOT_POSITIVE_DEFINITE NOT_TRIANGULAR NOT_FINITE NOT_PREPARED BAD_WEIGHTS"
)
(
    OK,
    BAD_SIZE,
    NO_MEMORY,
    NOT_POSITIVE_DEFINITE,
    NOT_TRIANGULAR,
    NOT_FINITE,
    NOT_PREPARED,
    BAD_WEIGHTS,
) = range(8)
# T is the floating type, N is Py_ssize_t, and H is the struct Prepared.
SIGNATURES = {
    "check": "int (int)",
    "release": "void (H *)",
    "cholesky": "int (T *, N, N, N *)",
    "log_det": "int (T const *, N, N, T *)",
    "squared_mahalanobis": "int (T const *, T const *, T const *, N, N, N, T *)",
    "prepare": "int (T const *, T const *, N, N, H **)",
    "prepared_mahalanobis": "int (H const *, T const *, N, T *)",
    "scatter": "int (T const *, T const *, N, N, N, T *, T *)",
}
TOLERANCES = {"float64": 1e-10, "float32": 2e-4}

get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def load_function(name, dtype, prototype=ctypes.CFUNCTYPE):
    """Wrap the exported function `name`. Like a cimport, this fails if its signature differs."""
    template = SIGNATURES[name]
    is_float32 = dtype == "float32"
    c_types = {
        "T": "float" if is_float32 else "double",
        "N": "Py_ssize_t",
        "H": "struct __pyx_t_4gqda_13cython_linalg_Prepared",
    }
    symbol = f"__pyx_fuse_{1 - is_float32}{name}" if "T" in template else name
    signature = template.translate(str.maketrans(c_types)).encode()
    address = get_capsule_pointer(cython_linalg.__pyx_capi__[symbol], signature)
    scalar_types = {"N": ctypes.c_ssize_t, "int": ctypes.c_int, "void": None}
    return_type, *argument_types = (
        ctypes.c_void_p if "*" in type_name else scalar_types[type_name]
        for type_name in re.split(r" \(|, ", template[:-1])
    )
    function = prototype(return_type, *argument_types)(address)
    return lambda *arguments: function(
        *(value.ctypes.data if isinstance(value, np.ndarray) else value for value in arguments)
    )


class CythonApi:
    """The exported functions for one dtype, as attributes, and factories for their arguments."""

    def __init__(self, dtype):
        self.dtype = dtype
        self.tolerance = TOLERANCES[dtype]
        vars(self).update({name: load_function(name, dtype) for name in SIGNATURES})

    def convert_arrays(self, *values):
        return [np.array(value, self.dtype, order="C") for value in values]

    def make_nan_array(self, *shape):
        return np.full(shape, np.nan, self.dtype)

    def make_problem(self, rng, n, n_classes, p):
        """Return X (n, p), means (n_classes, p) and factors (n_classes, p, p)."""
        means, covariances = references.make_gaussians(rng, p, n_classes)
        return self.convert_arrays(rng.normal(size=(n, p)), means, np.linalg.cholesky(covariances))


@pytest.fixture(params=TOLERANCES)
def api(request, kernel, monkeypatch):
    cython_linalg._load_function_tables()
    yield CythonApi(request.param)
    monkeypatch.undo()
    cython_linalg._load_function_tables()


def test_pxd_is_self_contained_and_declares_fixed_abi():
    text = resources.files("gqda").joinpath("cython_linalg.pxd").read_text("utf-8")
    assert re.findall(r"(?m)^(?:from|cimport|include) .*", text) == ["from cython cimport floating"]
    assert re.findall(r"(?m)^    ([A-Z_]+) = (\d)", text) == [
        (name, str(value)) for value, name in enumerate(STATUS_NAMES.split())
    ]
    assert set(re.findall(r"(?m)^cdef \w+ (\w+)\(", text)) == set(SIGNATURES)


@pytest.mark.parametrize(("n_matrices", "p"), [(0, 3), (1, 1), (37, 5), (2, 30), (3, 70)])
def test_cholesky_and_log_det_match_numpy(api, rng, n_matrices, p):
    matrices = np.reshape(
        [references.make_covariance(rng, p) for _ in range(n_matrices)], (n_matrices, p, p)
    )
    (a,) = api.convert_arrays(matrices + np.triu(np.full((p, p), np.nan), 1))
    out = api.make_nan_array(n_matrices)
    failed = np.zeros(1, np.intp)
    assert (api.cholesky(a, n_matrices, p, failed), failed[0]) == (OK, -1)
    assert_allclose(a, np.linalg.cholesky(matrices), atol=api.tolerance)
    assert api.log_det(a, n_matrices, p, out) == OK
    assert_allclose(out, np.linalg.slogdet(matrices)[1], atol=api.tolerance)


@pytest.mark.parametrize("p", [4, 80])
@pytest.mark.parametrize("value", [-1, 0, np.nan, np.inf])
def test_cholesky_reports_first_failed_matrix(api, p, value):
    (a,) = api.convert_arrays(np.tile(np.eye(p), (30, 1, 1)))
    failed = np.zeros(1, np.intp)
    a[[21, 25], 2, 2] = value
    assert api.cholesky(a.copy(), 30, p, None) == NOT_POSITIVE_DEFINITE
    assert (api.cholesky(a, 30, p, failed), failed[0]) == (NOT_POSITIVE_DEFINITE, 21)


@given(st.sampled_from([0, 1, 3, 4, 17, 49, 500]), st.integers(1, 18), st.integers(1, 70))
def test_direct_and_prepared_distances_match_reference(api, n, n_classes, p):
    X, means, factors = api.make_problem(np.random.default_rng([n, p]), n, n_classes, p)
    means[0] += 1e4 * (n % 2)  # too distant to be centered with the other classes
    expected = references.compute_distances(
        X, means, factors.astype(float) @ factors.swapaxes(1, 2)
    )
    direct_result = api.make_nan_array(n, n_classes)
    prepared_result = api.make_nan_array(n, n_classes)
    handle = ctypes.c_void_p()
    assert api.squared_mahalanobis(X, means, factors, n, n_classes, p, direct_result) == OK
    assert api.prepare(means, factors, n_classes, p, ctypes.byref(handle)) == OK
    means[:] = factors[:] = np.nan  # the handle has its own copy
    assert api.prepared_mahalanobis(handle, X, n, prepared_result) == OK
    api.release(handle)
    assert_allclose([direct_result, prepared_result], [expected] * 2, api.tolerance, api.tolerance)


def test_squared_mahalanobis_matches_python_api_at_baseline_feature_limit(rng, monkeypatch):
    api = CythonApi("float64")
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "ACTIVE_KERNEL", dispatch.AVAILABLE_KERNELS[-2:][0])
        patch.setattr(dispatch, "_FORCED_KERNEL", None)
        cython_linalg._load_function_tables()
        for p in (64, 65):
            problem = api.make_problem(rng, 100, 2, p)
            out = api.make_nan_array(100, 2)
            assert api.squared_mahalanobis(*problem, 100, 2, p, out) == OK
            assert_array_equal(out, gqda.linalg.squared_mahalanobis(*problem))
    cython_linalg._load_function_tables()


@pytest.mark.parametrize("n", [3, 100])  # by triangular solves, and by inverting the factors
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_squared_mahalanobis_isolates_non_finite_row(api, rng, n, value):
    X, means, factors = api.make_problem(rng, n, 2, 10)
    expected = api.make_nan_array(n, 2)
    out = api.make_nan_array(n, 2)
    api.squared_mahalanobis(X, means, factors, n, 2, 10, expected)
    X[1, 9] = value
    assert api.squared_mahalanobis(X, means, factors, n, 2, 10, out) == NOT_FINITE
    assert not np.isfinite(out[1]).any()
    assert_array_equal(np.delete(out, 1, 0), np.delete(expected, 1, 0))


@pytest.mark.parametrize(
    ("index", "value", "status"),
    [
        ((1, 2, 19), 1e-30, NOT_TRIANGULAR),
        ((1, 5, 5), 0, NOT_POSITIVE_DEFINITE),
        ((0, 5, 5), np.inf, NOT_POSITIVE_DEFINITE),
        ((1, 19, 2), np.nan, NOT_FINITE),
    ],
)
def test_invalid_factors_return_error_status(api, rng, index, value, status):
    X, means, factors = api.make_problem(rng, 50, 2, 20)
    handle = ctypes.c_void_p(1)
    factors[index] = value
    assert api.log_det(factors, 2, 20, api.make_nan_array(2)) == status
    assert api.prepare(means, factors, 2, 20, ctypes.byref(handle)) == status
    assert handle.value is None
    for n in (1, 50):
        out = api.make_nan_array(n, 2)
        assert api.squared_mahalanobis(X, means, factors, n, 2, 20, out) == status


def test_invalid_means_handles_and_sizes_return_error_status(api, rng):
    X, means, factors = api.make_problem(rng, 9, 2, 4)
    out = api.make_nan_array(9, 2)
    handle = ctypes.c_void_p()
    for n in (1, 9):
        assert api.squared_mahalanobis(X, means * np.nan, factors, n, 2, 4, out) == NOT_FINITE
    assert api.prepare(means, factors, 2, 4, ctypes.byref(handle)) == OK
    other_dtype_api = CythonApi("float32" if api.dtype == "float64" else "float64")
    assert other_dtype_api.prepared_mahalanobis(handle, X, 1, out) == NOT_PREPARED
    assert api.prepared_mahalanobis(None, X, 1, out) == NOT_PREPARED
    assert api.prepared_mahalanobis(handle, X, -1, out) == BAD_SIZE
    api.release(handle)
    api.release(None)
    overflowing_sizes = [(2, sys.maxsize), (sys.maxsize, 4), (2**40, 2**20)]
    for n_matrices, p in [(-1, 4), (2, 0), (2, -4), *overflowing_sizes]:
        assert api.cholesky(factors, n_matrices, p, None) == BAD_SIZE
        assert api.log_det(factors, n_matrices, p, out) == BAD_SIZE
        assert api.prepare(means, factors, n_matrices, p, ctypes.byref(handle)) == BAD_SIZE
        assert api.squared_mahalanobis(X, means, factors, 9, n_matrices, p, out) == BAD_SIZE
        assert api.scatter(X, out, 9, n_matrices, p, means, factors) == BAD_SIZE
    assert api.prepare(means, factors, 0, 4, ctypes.byref(handle)) == BAD_SIZE


def test_allocation_failure_returns_no_memory(api):
    # These sizes need petabytes, which are requested before any argument is read
    assert api.prepare(None, None, 2**30, 2**11, ctypes.byref(ctypes.c_void_p())) == NO_MEMORY
    assert api.scatter(None, None, 1, 2**30, 2**11, None, None) == NO_MEMORY


@pytest.mark.parametrize(("n", "n_classes", "p"), [(2, 1, 1), (5000, 3, 7), (100, 2, 40)])
def test_scatter_matches_numpy_and_rejects_invalid_input(api, rng, n, n_classes, p):
    X, weights = api.convert_arrays(rng.normal(size=(n, p)), rng.random((n, n_classes)))
    means = api.make_nan_array(n_classes, p)
    covariances = api.make_nan_array(n_classes, p, p)
    arguments = X, weights, n, n_classes, p, means, covariances
    assert api.scatter(*arguments) == OK
    for k, class_weights in enumerate(weights.T.astype(float)):
        assert_allclose(means[k], np.average(X, 0, class_weights), atol=api.tolerance)
        assert_allclose(
            covariances[k], np.cov(X.T, ddof=0, aweights=class_weights), atol=api.tolerance
        )
    X[1, 0] = np.nan
    assert api.scatter(*arguments) == NOT_FINITE
    X[1, 0] = 0
    for value in (-1, np.nan, np.inf, 0):
        weights[:, -1] = 0
        weights[1, -1] = value
        assert api.scatter(*arguments) == BAD_WEIGHTS


def test_check_raises_exception_for_each_error_status():
    check = load_function("check", None, ctypes.PYFUNCTYPE)
    assert check(OK) == 0
    error_types = {NO_MEMORY: MemoryError, NOT_POSITIVE_DEFINITE: gqda.SingularCovarianceError}
    messages = set()
    for status in range(1, 9):
        with pytest.raises(error_types.get(status, ValueError)) as error_info:
            check(status)
        messages.add(str(error_info.value))
    assert [message for message in messages if "status must be" in message] == [
        "status must be one of [0, 1, 2, 3, 4, 5, 6, 7], got 8."
    ]


def test_prepared_mahalanobis_is_thread_safe(api, rng):
    X, means, factors = api.make_problem(rng, 3000, 4, 20)
    handle = ctypes.c_void_p()
    api.prepare(means, factors, 4, 20, ctypes.byref(handle))

    def compute_batch_distances(n):
        out = api.make_nan_array(n, 4)
        assert api.prepared_mahalanobis(handle, X, n, out) == OK
        return out

    batch_sizes = [1, 50, 3000] * 20
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(compute_batch_distances, batch_sizes))
        for n, result in zip(batch_sizes, results, strict=True):
            assert_array_equal(result, compute_batch_distances(n))
    api.release(handle)


@pytest.mark.parametrize("name", ["cholesky", "squared_mahalanobis", "scatter"])
def test_kernel_completes_while_another_thread_holds_gil(rng, name):
    api = CythonApi("float64")
    n = 2000
    p = 60
    X, means, factors = api.make_problem(rng, n, 8, p)
    out = api.make_nan_array(n, 8)
    stack = np.tile(np.eye(p) + np.triu(api.make_nan_array(p, p), 1), (200, 1, 1))
    covariances = api.make_nan_array(8, p, p)
    # The last output element is NaN until the kernel overwrites it.
    arguments, last_element = {
        "cholesky": ((stack, 200, p, None), stack[-1, 0, -1:]),
        "squared_mahalanobis": ((X, means, factors, n, 8, p, out), out[-1, -1:]),
        "scatter": ((X, np.ones((n, 8)), n, 8, p, means, covariances), covariances[-1, -1, -1:]),
    }[name]
    last_element = memoryview(last_element)
    thread = threading.Thread(target=getattr(api, name), args=arguments)
    switch_interval = sys.getswitchinterval()
    deadline = time.time() + 60
    sys.setswitchinterval(1000)  # so that no other thread can acquire the GIL during the loop
    try:
        thread.start()
        while math.isnan(last_element[0]) and time.time() < deadline:
            pass
        has_completed = not math.isnan(last_element[0])
    finally:
        sys.setswitchinterval(switch_interval)
    thread.join()
    assert has_completed
