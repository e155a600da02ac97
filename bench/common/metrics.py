"""Test-set metrics. X_test has shape (n, p), and y_test, (n,), holds class indices."""

import numpy as np
from sklearn.metrics import roc_auc_score

MIN_PROBABILITY = 1e-15  # keeps the log loss finite


def select_true_class(values, y_test):
    """Return the entry of each row of `values`, (n, K), for its true class."""
    return values[np.arange(len(y_test)), y_test]


def compute_error_and_log_loss(model, X_test, y_test):
    """Return the error rate and the mean log loss of `model.predict_proba`."""
    probabilities = model.predict_proba(X_test)
    true_probabilities = select_true_class(probabilities, y_test)
    log_loss = -np.log(np.maximum(true_probabilities, MIN_PROBABILITY)).mean()
    return np.mean(probabilities.argmax(axis=1) != y_test), log_loss


def compute_false_alarm_rate(model, X_test, y_test, level):
    """Return the fraction of rows whose typicality in their true class is below `level`."""
    return np.mean(select_true_class(model.typicality(X_test), y_test) < level)


def compute_one_class_auc(model, X_test, is_member):
    """Return the ROC AUC of a one-class `model`'s typicality for the mask `is_member`, (n,)."""
    return roc_auc_score(is_member, model.typicality(X_test)[:, 0])
