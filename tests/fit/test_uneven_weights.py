"""Fitting with values of `sample_weight` that span orders of magnitude."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits
from support.interfaces import compute_error_rate
from support.training_data import compute_false_alarm_rate, split_dataset

import gqda


def test_decaying_weights_keep_false_alarm_rate_low():
    X, y, X_test, y_test = split_dataset(load_digits)
    model = gqda.fit(X, y, sample_weight=0.5 ** np.linspace(0, 20, len(y)))
    assert compute_false_alarm_rate(model, X_test, y_test) < 0.03


@pytest.mark.parametrize("row_index", range(4))
def test_single_large_weight_does_not_increase_error(row_index):
    X, y, X_test, y_test = split_dataset(load_breast_cancer)
    model = gqda.fit(X, y, sample_weight=np.where(np.arange(len(y)) == row_index, 1e4, 1))
    unweighted_error = compute_error_rate(gqda.fit(X, y), X_test, y_test)
    assert compute_error_rate(model, X_test, y_test) < unweighted_error + 0.025
