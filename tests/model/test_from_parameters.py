"""Models from `Model.from_parameters`, compared with analytic values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gqda

IDENTITY = np.eye(2)


@pytest.mark.parametrize(
    ("means", "covariances", "z", "expected"),
    [
        (np.zeros((2, 2)), [[[4, 1], [1, 2]], 2 * IDENTITY], [0, 0], -np.log([7, 4]) / 2),
        ([[2.1**0.5, 0], [8**0.5, 0]], [IDENTITY, 4 * IDENTITY], [0, 0], [-1.05, -1 - np.log(4)]),
        (np.zeros((2, 2)), [np.diag([9, 1 / 9]), IDENTITY], [3, 0], [-0.5, -4.5]),
    ],
    ids=["log_det_only", "distance_and_log_det", "distance_only"],
)
def test_scores_match_analytic_values(means, covariances, z, expected):
    model = gqda.Model.from_parameters(means, covariances)
    assert_allclose(model.scores(z) + np.log(2), expected)  # `expected` omits the log prior
    assert model.predict(z) == np.argmax(expected)


def test_typicality_equals_chi_squared_survival_function():
    model = gqda.Model.from_parameters(np.zeros((2, 2)), [IDENTITY, 4 * IDENTITY])
    assert_allclose(model.typicality([2, 0]), np.exp([-2, -0.5]))


@pytest.mark.parametrize("n_rows", [1, 50])
@pytest.mark.parametrize("p", [2, 12])
def test_predict_returns_first_class_on_tie(kernel, n_rows, p):
    model = gqda.Model.from_parameters([[1] * p, [-1] * p], [np.eye(p)] * 2, classes=["z", "a"])
    assert set(model.predict(np.zeros((n_rows, p)))) == {"z"}


def test_from_parameters_copies_arguments():
    means = np.zeros((2, 2))
    covariances = np.array([IDENTITY, 2 * IDENTITY])
    model = gqda.Model.from_parameters(means, covariances)
    means += 1
    covariances *= 3
    assert_array_equal(model.squared_mahalanobis([2, 0]).round(12), [4, 2])
