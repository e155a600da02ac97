"""Every public way to fit, behind one signature, and the metrics that the fitting tests share."""

import dask
import dask.array as da
import numpy as np
import pytest

import gqda
import gqda.dask
from gqda.sklearn import QDAClassifier


def iter_chunks(X, y, groups, n_chunks):
    """Yield the arguments of `Statistics.update` for `n_chunks` consecutive chunks of rows."""
    for rows in np.array_split(np.arange(len(y)), n_chunks):
        yield {"X": X[rows], "y": y[rows], "groups": None if groups is None else groups[rows]}


def update_in_chunks(X, y, groups=None, n_chunks=3, **keywords):
    """Return one `Statistics(**keywords)`, updated with each chunk in turn."""
    statistics = gqda.Statistics(**keywords)
    for chunk in iter_chunks(X, y, groups, n_chunks):
        statistics.update(**chunk)
    return statistics


def merge_chunk_statistics(X, y, groups=None, n_chunks=3, **keywords):
    """Return the sum, in reverse order, of one `Statistics(**keywords)` for each chunk."""
    shards = [
        gqda.Statistics(**keywords).update(**chunk) for chunk in iter_chunks(X, y, groups, n_chunks)
    ]
    return sum(reversed(shards))


def fit_in_chunks(X, y, groups=None, **options):
    return update_in_chunks(X, y, groups).fit(**options)


def fit_by_merging(X, y, groups=None, **options):
    return merge_chunk_statistics(X, y, groups).fit(**options)


def fit_with_dask(X, y, groups=None, **options):
    with dask.config.set(scheduler="synchronous"):
        dask_array = da.from_array(X, chunks=(len(y) // 5 + 1, -1))
        return gqda.dask.fit(dask_array, y, groups=groups, **options)


def fit_with_estimator(X, y, groups=None, **options):
    return QDAClassifier(**options).fit(X, y, groups=groups).model_


def fit_with_partial_fit(X, y, groups=None, **options):
    estimator = QDAClassifier(**options)
    for chunk in iter_chunks(X, y, groups, n_chunks=3):
        estimator.partial_fit(**chunk)
    return estimator.model_


OTHER_INTERFACES = (
    fit_in_chunks,
    fit_by_merging,
    fit_with_dask,
    fit_with_estimator,
    fit_with_partial_fit,
)
other_interfaces = pytest.mark.parametrize("fit", OTHER_INTERFACES)
every_interface = pytest.mark.parametrize("fit", [gqda.fit, *OTHER_INTERFACES])


def compute_error_rate(model, Z, y_true):
    return np.mean(model.predict(Z) != y_true)


def take_true_class(values, y_true):
    """Return each row's entry of the (n, K) `values` for its class in `y_true`."""
    return values[np.arange(len(y_true)), y_true]


def compute_log_loss(model, Z, y_true):
    return -take_true_class(model.predict_log_proba(Z), y_true).mean()


def assert_same_model(actual, expected, Z):
    np.testing.assert_allclose(actual.predict_proba(Z), expected.predict_proba(Z), atol=1e-6)
    assert actual.leave_one_out_error == pytest.approx(expected.leave_one_out_error, abs=1e-9)


def make_repeated_measures(rng, n_groups=40, n_rows=20, p=30):
    """Return rows, labels and groups: `n_rows` rows of N(centre, 0.3²·I) for each group.

    The centres are N(0.5·label, I).
    """
    groups = np.arange(n_groups).repeat(n_rows)
    centres = rng.normal(size=(n_groups, p)) + 0.5 * (np.arange(n_groups) % 2)[:, None]
    return centres[groups] + 0.3 * rng.normal(size=(len(groups), p)), groups % 2, groups
