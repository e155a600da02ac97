"""The means and covariances of `Model.from_parameters`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.containers import NAMES, REORDERED_NAMES
from support.entry_points import compute_reference_probabilities

import gqda


def test_means_frame_sets_feature_names():
    means = pd.DataFrame([[0, 0], [9, 0]], columns=["a", "b"])
    model = gqda.Model.from_parameters(means, [np.eye(2)] * 2)
    assert model.predict(means[["b", "a"]]).tolist() == [0, 1]


def test_labelled_covariances_are_reordered_like_means(frame, y):
    class_frames = [frame[y == k] for k in (0, 1)]
    covariances = [
        class_frames[0].cov().loc[REORDERED_NAMES, NAMES[::-1]],
        class_frames[1][REORDERED_NAMES].cov(),
    ]
    model = gqda.Model.from_parameters([rows.mean() for rows in class_frames], covariances)
    assert_allclose(
        model.predict_proba(frame[REORDERED_NAMES]),
        compute_reference_probabilities(frame, y),
        atol=1e-12,
    )
    with pytest.raises(ValueError, match="index of means names the classes in another order"):
        gqda.Model.from_parameters(frame.groupby(y).mean()[::-1], covariances)


@pytest.mark.parametrize(
    "matrix", [[[1, 0.5], [0, 1]], [[1, 2], [2, 1]], np.ones((2, 2)), np.full((2, 2), np.nan)]
)
def test_invalid_covariance_error_names_class(matrix):
    with pytest.raises(ValueError, match=r"class 'b'.*symmetric positive definite"):
        gqda.Model.from_parameters(np.zeros((2, 2)), [np.eye(2), matrix], classes=["a", "b"])
