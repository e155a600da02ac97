"""The shape checks of the compiled helpers, which run without bounds checks."""

import re

import numpy as np
import pytest

from gqda import _kernels
from gqda._runtime import hashing, literals


def make_valid_arguments(function):
    """Return arrays that `function` accepts, by parameter name, in the order of its signature."""
    identities = np.tile(np.eye(3), (2, 1, 1))
    return {
        _kernels.factor_matrices: {"matrices": identities},
        _kernels.find_invalid_factor: {"factors": identities},
        _kernels.invert_factors: {"factors": identities},
        _kernels.compute_log_dets: {"diagonals": np.ones((2, 3)), "out": np.zeros(2)},
        _kernels.add_gram: {"alpha": 1.0, "a": np.ones((4, 3)), "out": np.zeros((3, 3))},
        _kernels.normalize_scatters: {"scatters": identities, "divisors": np.ones(2)},
        _kernels.solve_mahalanobis: {
            "X": np.ones((4, 3)),
            "means": np.zeros((2, 3)),
            "factors": identities,
            "out": np.zeros((4, 2)),
        },
        _kernels.merge_covariances: {
            "target": identities.copy(),
            "target_indices": np.arange(2, dtype=np.intc),
            "target_weights": np.ones(2),
            "source": identities,
            "source_weights": np.ones(2),
            "mean_shifts": np.zeros((2, 3)),
        },
    }[function]


@pytest.mark.parametrize(
    ("function", "parameter", "axes"),
    [
        (_kernels.factor_matrices, "matrices", [2]),
        (_kernels.find_invalid_factor, "factors", [2]),
        (_kernels.invert_factors, "factors", [2]),
        (_kernels.compute_log_dets, "out", [0]),
        (_kernels.add_gram, "out", [0, 1]),
        (_kernels.normalize_scatters, "scatters", [2]),
        (_kernels.normalize_scatters, "divisors", [0]),
        (_kernels.solve_mahalanobis, "means", [1]),
        (_kernels.solve_mahalanobis, "factors", [0, 1, 2]),
        (_kernels.solve_mahalanobis, "out", [0, 1]),
        (_kernels.merge_covariances, "target", [2]),
        (_kernels.merge_covariances, "target_indices", [0]),
        (_kernels.merge_covariances, "target_weights", [0]),
        (_kernels.merge_covariances, "source", [1, 2]),
        (_kernels.merge_covariances, "source_weights", [0]),
        (_kernels.merge_covariances, "mean_shifts", [0, 1]),
    ],
)
def test_kernel_error_reports_mismatched_dimension(function, parameter, axes):
    function(*make_valid_arguments(function).values())
    for axis in axes:
        arguments = make_valid_arguments(function)
        size = arguments[parameter].shape[axis]
        arguments[parameter] = np.ascontiguousarray(np.delete(arguments[parameter], 0, axis))
        prefix = re.escape(f"{parameter}.shape[{axis}] is {size - 1}, expected ")
        with pytest.raises(ValueError, match=f"^{prefix}.*={size}$"):
            function(*arguments.values())


def test_input_helper_errors_report_mismatched_length():
    hashes = np.zeros(3, np.uint64)
    codes = np.zeros(2, np.intc)
    with pytest.raises(ValueError, match="seeds has length 2, expected n_rows=3"):
        hashing.hash_rows(np.ones((3, 1)), hashes[:2], hashes)
    with pytest.raises(ValueError, match="out has length 2, expected n_rows=3"):
        hashing.hash_rows(np.ones((3, 1)), hashes, hashes[:2])
    with pytest.raises(ValueError, match="codes has length 2, expected n_rows=3"):
        hashing.encode_words(np.zeros((3, 1), np.uint32), codes, 10)
    with pytest.raises(ValueError, match="codes has length 2, expected n_rows=3"):
        hashing.encode_objects(["a", "b", "c"], codes, 10)
    with pytest.raises(ValueError, match="feature_names has length 1, expected n_features=2"):
        literals.read_literal_rows([1, 2], 2, ("a",))
