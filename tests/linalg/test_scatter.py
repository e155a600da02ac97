"""gqda.linalg.scatter, and the Gaussian mixture example that uses it."""

import runpy
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.mixture import GaussianMixture
from support import references

from gqda.linalg import scatter


def compute_numpy_moments(X, weights):
    X = np.asarray(X, float)
    weight_columns = np.asarray(weights, float).T
    means = [np.average(X, axis=0, weights=column) for column in weight_columns]
    covariances = [np.cov(X, rowvar=False, ddof=0, aweights=column) for column in weight_columns]
    return np.array(means), np.array([np.atleast_2d(matrix) for matrix in covariances])


def compute_exact_moments(X, row_weights):
    """Return the weighted mean and covariance, computed in rational arithmetic."""
    X = np.vectorize(Fraction, "O")(X)
    row_weights = np.vectorize(Fraction, "O")(row_weights)
    mean = row_weights @ X / row_weights.sum()
    covariance = (X - mean).T * row_weights @ (X - mean) / row_weights.sum()
    return mean.astype(float), covariance.astype(float)


def assert_moments_close(actual, expected, tolerance=1e-12):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        references.assert_close_with_dtype(actual_array, expected_array, tolerance, tolerance)


@given(
    st.sampled_from([2, 3, 7, 8, 9, 510, 511, 512, 1022, 4087, 4089]),
    st.integers(1, 40),
    st.integers(1, 5),
    st.sampled_from([0, 0.5, 0.99]),
    st.tuples(*[st.sampled_from(["f8", "f4"])] * 2),
    st.tuples(*[st.sampled_from([np.ascontiguousarray, np.asfortranarray, np.flip])] * 2),
)
def test_scatter_matches_numpy_for_any_shape_and_layout(
    kernel, n, p, n_components, zero_fraction, dtypes, layouts
):
    rng = np.random.default_rng([n, p])
    weights = rng.random((n, n_components)) * (rng.random((n, n_components)) >= zero_fraction)
    weights[rng.integers(n)] = 1
    X, weights = (
        apply_layout(values.astype(dtype))
        for values, dtype, apply_layout in zip(
            (rng.normal(size=(n, p)), weights), dtypes, layouts, strict=True
        )
    )
    dtype = np.result_type(*dtypes)
    means, covariances = scatter(X, weights)
    expected = [a.astype(dtype) for a in compute_numpy_moments(X, weights)]
    assert_moments_close((means, covariances), expected, 1e-12 if dtype == "f8" else 2e-7)
    assert_array_equal(covariances, covariances.swapaxes(1, 2))


@pytest.mark.parametrize("p", [65, 401])
def test_scatter_matches_numpy_with_many_features(kernel, rng, p):
    X = rng.normal(size=(600, p))
    weights = rng.random((600, 2))
    assert_moments_close(scatter(X, weights), compute_numpy_moments(X, weights))


@pytest.mark.parametrize(
    ("n", "p", "n_components"), [(400_000, 3, 2), (30_000, 30, 3), (9000, 5, 99)]
)
def test_scatter_is_independent_of_thread_count(rng, n, p, n_components):
    X = rng.normal(size=(n, p)) + np.arange(n)[:, None] / n
    weights = rng.random((n, n_components))
    weights[: n // 2, 0] = 0  # so that some shards have zero total weight
    serial = scatter(X, weights, workers=1)
    assert_moments_close(serial, compute_numpy_moments(X, weights))
    for workers in (None, 2, 7):
        assert_moments_close(scatter(X, weights, workers=workers), serial, 0)


@pytest.mark.parametrize("n_repeats", [1, 300])  # merges of blocks only, and of shards too
def test_scatter_keeps_precision_with_large_offset(kernel, rng, n_repeats):
    X = rng.normal(size=(1200, 3)) + np.array([1e12, -1e6, 0])
    row_weights = rng.random(1200)
    X[:600] = X[:600] * 1e3  # a distant cluster comes first
    row_weights[:600] = row_weights[:600] * 1e-60
    mean, covariance = scatter(X.repeat(n_repeats, 0), row_weights.repeat(n_repeats))
    exact_mean, exact_covariance = compute_exact_moments(X, row_weights)
    assert_allclose(mean, exact_mean, rtol=3e-16, atol=1e-15)
    assert_allclose(covariance, exact_covariance, rtol=0, atol=1e-14)


def test_scatter_gives_constant_column_zero_variance(kernel, rng):
    X = np.c_[rng.normal(size=5000), np.full(5000, 0.1)]
    means, covariances = scatter(X, rng.random((5000, 2)))
    assert (means[:, 1] == 0.1).all()
    assert not covariances[:, 1].any()


@pytest.mark.parametrize("scale", [2.0**-1060, 1e-300, 1e300])
def test_scatter_is_invariant_to_weight_scale(kernel, rng, scale):
    X = 1e-20 * rng.normal(size=(2000, 3))
    weights = rng.integers(1, 9, (2000, 2))
    assert_allclose(
        scatter(X, weights * scale)[1], compute_numpy_moments(X, weights)[1], rtol=0, atol=1e-54
    )


def test_scatter_ignores_rows_with_zero_weight(kernel, rng):
    X = rng.normal(size=(50, 3))
    weights = rng.random((50, 2))
    X[[0, 49]] = [np.nan, np.inf, 1e300]
    weights[[0, 49]] = 0
    assert_moments_close(scatter(X, weights), compute_numpy_moments(X[1:-1], weights[1:-1]))
    assert_moments_close(scatter(X, np.arange(50) == 7), (X[7], np.zeros((3, 3))), 0)


@pytest.mark.parametrize("convert", [pd.DataFrame, sparse.csr_array, np.ndarray.tolist])
def test_scatter_accepts_dataframe_sparse_and_list(rng, convert):
    X = rng.integers(9, size=(60, 4))
    weights = pd.DataFrame(rng.random((60, 3)) < 0.5)
    assert_moments_close(scatter(convert(X), weights), compute_numpy_moments(X, weights))


def test_scatter_converts_input_in_blocks(rng):
    X = rng.integers(256, size=(500_000, 40), dtype=np.uint8)
    weights = np.ones(500_000)
    tracemalloc.start()
    scatter(X, weights, workers=2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.nbytes  # an eighth of the rows in float64


VALID_X = np.arange(8.0).reshape(4, 2)
UNIT_WEIGHTS = np.ones((4, 2))


def replace_entry(array, index, value):
    """Return a copy of `array` with `value` at `index`."""
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("X", "weights", "message"),
    [
        (VALID_X, UNIT_WEIGHTS.T, r"\(4, 2\) and \(2, 4\)"),
        (VALID_X, 1.0, "must have shapes"),
        (VALID_X, UNIT_WEIGHTS[:, :0], "at least 1"),
        (VALID_X[:0], UNIT_WEIGHTS[:0], "at least 1"),
        (VALID_X[0], UNIT_WEIGHTS, "X must be 2-D"),
        (VALID_X, UNIT_WEIGHTS + 0j, "complex"),
        (
            VALID_X,
            replace_entry(UNIT_WEIGHTS, (2, 1), -1e-9),
            r"negative, but entry \[2, 1\] is -1e-09",
        ),
        (VALID_X, [1, -1, 0, 0], r"negative, but entry \[1\]"),
        (VALID_X, -UNIT_WEIGHTS, "negative"),
        (
            VALID_X,
            replace_entry(UNIT_WEIGHTS, (2, 1), np.nan),
            r"finite, but entry \[2, 1\] is NaN",
        ),
        (VALID_X, replace_entry(UNIT_WEIGHTS, (3, 0), np.inf), r"entry \[3, 0\] is inf"),
        (VALID_X, UNIT_WEIGHTS * [1, 0], r"weights\[:, 1\] is all zero"),
        (VALID_X, UNIT_WEIGHTS * 1e308, "adds up to more"),
        (
            replace_entry(VALID_X, (2, 1), np.nan),
            UNIT_WEIGHTS,
            r"\(NaN\) at row 2, column 1\. Drop or impute",
        ),
        (replace_entry(VALID_X, (0, 0), -np.inf), UNIT_WEIGHTS, "infinity at row 0, column 0"),
        (VALID_X * 1e160, UNIT_WEIGHTS, "overflows"),
        (VALID_X.astype("f") * 1e30, UNIT_WEIGHTS.astype("f"), "overflows"),
        (
            pd.DataFrame(VALID_X),
            pd.DataFrame(UNIT_WEIGHTS)[::-1],
            "weights has the index of X in another",
        ),
        (np.ones((4, 40_000)), UNIT_WEIGHTS, "size limit"),
    ],
)
def test_scatter_rejects_invalid_input(kernel, X, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        scatter(X, weights)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("p", "n_components"), [(1, 2), (2, 3), (13, 5), (64, 3)])
@pytest.mark.parametrize("separation", [2, 100])  # the second gives responsibilities of 0
def test_gaussian_mixture_example_matches_sklearn_steps(rng, p, n_components, separation):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gaussian_mixture.py"))
    means, covariances = references.make_gaussians(rng, p, n_components, separation=separation)
    X = references.draw_rows(rng, means, covariances, 1500)[0]
    mixture = example["Mixture"](
        rng.dirichlet(np.full(n_components, 9)), means + 0.1, 2 * covariances
    )
    sklearn_mixture = GaussianMixture(
        n_components,
        max_iter=1,
        warm_start=True,
        weights_init=mixture.weights,
        means_init=mixture.means,
        precisions_init=np.linalg.inv(mixture.covariances),
    )
    for _ in range(3):
        mixture, log_likelihood = example["run_em_step"](X, mixture)
        sklearn_mixture.fit(X)
        assert_moments_close(
            mixture,
            (sklearn_mixture.weights_, sklearn_mixture.means_, sklearn_mixture.covariances_),
            1e-10,
        )
        assert_allclose(log_likelihood, sklearn_mixture.lower_bound_, rtol=1e-11)
