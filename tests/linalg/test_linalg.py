"""gqda.linalg: Cholesky factors, log-determinants and Mahalanobis distances."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import cho_factor
from support import references

import gqda
from gqda import linalg


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(), (1,), (19,), (2, 9)])
@pytest.mark.parametrize("p", [1, 5, 70])
def test_cholesky_and_log_det_match_numpy(kernel, rng, dtype, order, shape, p):
    rows = rng.normal(size=(*shape, p, 3 * p + 3))
    matrices = (rows @ rows.swapaxes(-1, -2)).astype(dtype)
    a = np.array(matrices + np.triu(np.full((p, p), np.nan), 1), dtype, order=order)
    tolerance = 200 * np.finfo(dtype).eps
    original = a.copy()
    factor = linalg.cholesky(a)
    assert_array_equal(a, original)
    references.assert_close_with_dtype(factor, np.linalg.cholesky(matrices), atol=tolerance)
    assert not np.triu(factor, 1).any()
    references.assert_close_with_dtype(
        linalg.log_det(factor), np.linalg.slogdet(matrices)[1], tolerance, tolerance
    )
    assert linalg.cholesky(a, overwrite_a=True) is a
    assert_allclose(a, factor, atol=tolerance)


@pytest.mark.parametrize("order", "CF")
def test_cholesky_overwrite_allocates_no_matrix(rng, order):
    a = np.array(references.make_covariance(rng, 400), order=order)
    tracemalloc.start()
    linalg.cholesky(a, overwrite_a=True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < a.nbytes / 10


@pytest.mark.parametrize("p", [4, 80])
@pytest.mark.parametrize("value", [-1, 0, np.nan, np.inf])
def test_cholesky_error_reports_matrix_and_row(kernel, p, value):
    stack = np.tile(np.eye(p), (30, 1, 1))
    stack[[21, 25], 2, 2] = value
    with pytest.raises(gqda.SingularCovarianceError, match=r"a\[21\] .* at row 2"):
        linalg.cholesky(stack)


@pytest.mark.parametrize("n", [2, 50])
def test_squared_mahalanobis_output_shapes_and_dtypes(kernel, rng, n):
    means, covariances = references.make_gaussians(rng, 10, 3)
    Z = rng.normal(size=(n, 10))
    factors = np.linalg.cholesky(covariances)
    expected = references.compute_distances(Z, means, covariances)
    nan_padded_factors = factors + np.triu(np.full((10, 10), np.nan), 1)
    assert_allclose(linalg.squared_mahalanobis(Z, means, nan_padded_factors), expected)
    references.assert_close_with_dtype(
        linalg.squared_mahalanobis(Z, means[1], factors[1]), expected[:, 1]
    )
    references.assert_close_with_dtype(
        linalg.squared_mahalanobis(Z[0], means, factors), expected[0]
    )
    references.assert_close_with_dtype(
        linalg.squared_mahalanobis(Z[0], means[1], factors[1]), expected[0, 1]
    )
    float32_result = linalg.squared_mahalanobis(*(a.astype("f") for a in (Z, means, factors)))
    references.assert_close_with_dtype(float32_result, expected.astype("f"), rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
@pytest.mark.parametrize("p", [1, 10, 70])
def test_prepared_factors_match_reference_and_survive_pickling(kernel, rng, dtype, tolerance, p):
    means, covariances = references.make_gaussians(rng, p, 3)
    Z = rng.normal(size=(60, p))
    factors = np.linalg.cholesky(covariances)
    expected = references.compute_distances(Z, means, covariances).astype(dtype)
    stacked_prepared = linalg.PreparedFactors(means, factors, dtype)
    single_prepared = linalg.PreparedFactors(means[1], factors[1].astype(dtype))
    means[:] = factors[:] = np.nan  # each has its own copy
    for prepared, expected_distances in [
        (stacked_prepared, expected),
        (single_prepared, expected[:, 1]),
    ]:
        unpickled = pickle.loads(pickle.dumps(prepared))
        for row_index in (0, slice(0), slice(2), slice(None), np.arange(60).reshape(3, 20)):
            for X in (Z[row_index], Z[row_index].astype(dtype), Z[row_index].astype(object)):
                result = prepared.squared_mahalanobis(X)
                references.assert_close_with_dtype(
                    result, expected_distances[row_index], tolerance, tolerance
                )
                assert isinstance(result, np.ndarray) == bool(result.ndim)
                assert_array_equal(unpickled.squared_mahalanobis(X, workers=2), result)
        out = np.empty_like(expected_distances, order="F")
        assert prepared.squared_mahalanobis(Z, out) is out
        assert_allclose(out, expected_distances, tolerance, tolerance)


def test_prepared_factors_match_columns_by_name():
    prepared = linalg.PreparedFactors(pd.DataFrame({"a": [1], "b": [0]}), [np.diag([1, 2])])
    unpickled = pickle.loads(pickle.dumps(prepared))
    assert unpickled.squared_mahalanobis(pd.DataFrame({"b": [6], "a": [2]})).tolist() == [[10]]
    assert repr(unpickled) == "<gqda.linalg.PreparedFactors of shape (1, 2, 2), float64>"


def test_prepared_factors_pickle_state_keeps_released_order():
    prepared = linalg.PreparedFactors(pd.DataFrame({"a": [1.0]}), [[[2.0]]], np.float32)
    means, factors, feature_names, dtype = prepared.__getstate__()
    assert (means.tolist(), factors.tolist()) == ([[1]], [[[2]]])
    assert (feature_names, dtype) == (("a",), np.float32)


FACTOR_CONSUMERS = {
    "few rows": lambda factors: linalg.squared_mahalanobis(np.ones(20), np.zeros((3, 20)), factors),
    "many rows": lambda factors: linalg.squared_mahalanobis(np.eye(20), np.zeros((3, 20)), factors),
    "prepared": lambda factors: linalg.PreparedFactors(np.zeros((3, 20)), factors),
    "log_det": linalg.log_det,
    "volume": lambda factors: linalg.log_ellipsoid_volume(factors, 1),
}


@pytest.mark.parametrize("consume_factors", FACTOR_CONSUMERS.values(), ids=FACTOR_CONSUMERS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("order", "CF")
def test_factor_validation_rejects_non_triangular_matrix(rng, consume_factors, dtype, order):
    covariances = np.array(references.make_gaussians(rng, 20, 3)[1], dtype, order=order)
    with pytest.raises(ValueError, match=r"lower triangular.*linalg\.cholesky\(covariance\)"):
        consume_factors(covariances)
    factors = np.array(np.linalg.cholesky(covariances), order=order)
    for row, column in zip(*np.triu_indices(20, 1), strict=True):
        factors[2, row, column] = -1e-30
        with pytest.raises(ValueError, match=rf"\[2\] contains .* at row {row}, column {column}\."):
            consume_factors(factors)
        factors[2, row, column] = -0.0
    consume_factors(factors)


def test_factor_validation_suggests_tril_for_cho_factor_output(rng):
    covariance = references.make_covariance(rng, 5)
    Z = rng.normal(size=(9, 5))
    factor = np.tril(cho_factor(covariance, lower=True)[0])
    with pytest.raises(ValueError, match=r"cho_factor\(lower=True\), pass np\.tril"):
        linalg.squared_mahalanobis(Z, Z[0], factor + np.triu(covariance, 1))
    expected = references.compute_distances(Z, Z[:1], [covariance])[:, 0]
    assert_allclose(linalg.squared_mahalanobis(Z, Z[0], factor), expected, atol=1e-12)
    assert_allclose(linalg.log_det(factor.T), np.linalg.slogdet(covariance)[1])


def test_log_ellipsoid_volume_matches_closed_form():
    volume = np.exp(linalg.log_ellipsoid_volume([np.diag([1.0, 2, 3]), np.eye(3)], 4))
    assert_allclose(volume, 4 / 3 * np.pi * 8 * np.array([6, 1]))


IDENTITY = np.eye(2)
X_ONES = np.ones((5, 2))
PREPARED_IDENTITY = linalg.PreparedFactors([0, 0], IDENTITY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.cholesky(np.ones((2, 3))), "square"),
        (lambda: linalg.cholesky(IDENTITY + 0j), "complex"),
        (lambda: linalg.cholesky(IDENTITY.astype(int), overwrite_a=True), "writable, native"),
        (lambda: linalg.cholesky(np.broadcast_to(IDENTITY, (2, 2)), overwrite_a=True), "writable"),
        (lambda: linalg.cholesky([[1.0]], overwrite_a=True), "got a list"),
        (lambda: linalg.log_det(np.zeros((2, 2))), "diagonal is zero"),
        (lambda: linalg.log_ellipsoid_volume(IDENTITY, -1), "c must not be negative"),
        (lambda: linalg.squared_mahalanobis(X_ONES, [0, 0, 0], IDENTITY), "means and factors"),
        (lambda: linalg.squared_mahalanobis(X_ONES.T, [0, 0], IDENTITY), "5 features"),
        (lambda: linalg.squared_mahalanobis(X_ONES * np.nan, [0, 0], IDENTITY), "row 0, column 0"),
        (lambda: linalg.squared_mahalanobis(X_ONES, [0, 0], [[1, 0], [np.nan, 1]]), "factors must"),
        (
            lambda: linalg.squared_mahalanobis(X_ONES, [0, 0], IDENTITY, np.empty(4)),
            "out must be float64",
        ),
        (
            lambda: linalg.squared_mahalanobis(X_ONES, [0, 0], IDENTITY, X_ONES[:, 0]),
            "share memory",
        ),
        (lambda: linalg.PreparedFactors([0, 0], [[1, 0], [np.inf, 1]]), "inf at row 1, column 0"),
        (lambda: linalg.PreparedFactors([0, 0], [[1, 1], [0, 1]]), "factors is upper triangular"),
        (lambda: linalg.PreparedFactors([0, np.nan], IDENTITY), "means must be finite"),
        (lambda: linalg.PreparedFactors([0, 0], IDENTITY, int), "dtype must be float32 or float64"),
        (lambda: PREPARED_IDENTITY.squared_mahalanobis(X_ONES.T), "5 features"),
        (lambda: PREPARED_IDENTITY.squared_mahalanobis(X_ONES * np.nan), "row 0, column 0"),
        (lambda: PREPARED_IDENTITY.squared_mahalanobis(X_ONES * 1e200), "too far"),
        (lambda: PREPARED_IDENTITY.squared_mahalanobis(X_ONES, workers=0), "workers"),
    ],
)
def test_linalg_rejects_invalid_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
