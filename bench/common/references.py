"""Textbook QDA in NumPy, against which outputs are checked before they are timed."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import softmax

import gqda

CHECKED_ROW_COUNT = 200


def compute_reference_probabilities(X, y, X_test, ddof):
    """Fit plug-in QDA to X and y, and return the probabilities of the rows of X_test to check.

    Each covariance is divided by its class size less `ddof`: 1 in gqda, 0 in scikit-learn. The
    result has K columns and at most `CHECKED_ROW_COUNT` rows.
    """
    scores = []
    for label in np.unique(y):
        class_rows = X[y == label]
        covariance = np.atleast_2d(np.cov(class_rows.T, ddof=ddof))
        deviations = X_test[:CHECKED_ROW_COUNT] - class_rows.mean(axis=0)
        distances = (deviations * np.linalg.solve(covariance, deviations.T).T).sum(axis=1)
        log_det = np.linalg.slogdet(covariance).logabsdet
        scores.append(np.log(len(class_rows)) - (log_det + distances) / 2)
    return softmax(np.transpose(scores), axis=1)


def check_predictions(classifier, X_test, expected):
    """Assert that `classifier` agrees with `expected`, the first probabilities of X_test."""
    rows = X_test[: len(expected)]
    tolerance = 1e-6 if X_test.dtype == np.float64 else 2e-2
    assert_allclose(classifier.predict_proba(rows), expected, atol=tolerance)
    # Labels are compared by their probabilities, so that either class of a near tie passes.
    label_probabilities = expected[np.arange(len(rows)), classifier.predict(rows)]
    assert_allclose(label_probabilities, expected.max(axis=1), atol=2 * tolerance)


def fit_checked_plugin(X, y, X_test):
    """Return gqda's plug-in model of X and y, after checking its predictions on X_test."""
    model = gqda.fit(X, y, "plugin")
    check_predictions(model, X_test, compute_reference_probabilities(X, y, X_test, ddof=1))
    return model
