"""Models of one class, and the novelty score."""

import io
import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.covariance import LedoitWolf
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from support import references

import gqda
import gqda.dask


def make_rows(rng, n, covariance, degrees_of_freedom=None):
    """Return `n` rows of mean 1: normal, or Student's t with `degrees_of_freedom`."""
    X = rng.multivariate_normal(np.ones(len(covariance)), covariance, n)
    if degrees_of_freedom is None:
        return X
    return 1 + (X - 1) * np.sqrt(degrees_of_freedom / rng.chisquare(degrees_of_freedom, (n, 1)))


def test_one_class_supports_model_methods(kernel, rng):
    covariance = references.make_covariance(rng, 6)
    X = make_rows(rng, 4000, covariance)
    model = gqda.fit(X)
    file = io.BytesIO()
    assert_allclose(model.covariances[0], covariance, atol=0.05)
    assert (model.classes.tolist(), model.leave_one_out_error) == ([0], 0)
    assert_array_equal(model.predict(X[:70]), 0)
    assert_array_equal(model.predict_proba(X[:70]), np.ones((70, 1)))
    assert_allclose(model.explain(X[:9]).scores, model.scores(X[:9]))
    assert_allclose(model.astype("float32").typicality(X[:9]), model.typicality(X[:9]), atol=1e-4)
    model.save(file)
    file.seek(0)
    for restored in (gqda.load(file), pickle.loads(pickle.dumps(model))):
        assert_array_equal(restored.typicality(X[:9]), model.typicality(X[:9]))


@pytest.mark.parametrize(("n", "p"), [(10, 3), (40, 20), (30, 300), (1000, 10)])
@pytest.mark.parametrize("degrees_of_freedom", [None, 4])
def test_one_class_detects_novel_rows_with_few_false_alarms(rng, n, p, degrees_of_freedom):
    covariance = references.make_covariance(rng, p)
    false_alarm_rates = []
    for _ in range(20):
        model = gqda.fit(make_rows(rng, n, covariance, degrees_of_freedom))
        false_alarm_rates.append(
            np.mean(model.typicality(make_rows(rng, 300, covariance, degrees_of_freedom)) < 0.01)
        )
        assert model.typicality(np.full(p, 1000.0)) < 0.001
    assert np.mean(false_alarm_rates) < 0.03


def test_one_class_is_invariant_to_chunks_weights_and_units(rng):
    X = make_rows(rng, 300, references.make_covariance(rng, 5))
    weights = rng.integers(1, 4, 300)
    expected = gqda.fit(X, sample_weight=weights).typicality(X)
    units = np.geomspace(1e-9, 1e9, 5)
    shards = [
        gqda.Statistics().update(X[rows], None, weights[rows])
        for rows in np.array_split(np.arange(300), 4)
    ]
    for model in (
        sum(shards).fit(),
        gqda.fit(X.repeat(weights, 0)),
        gqda.dask.fit(da.from_array(X, 70), sample_weight=weights),
    ):
        assert_allclose(model.typicality(X), expected, atol=1e-8)
    assert_allclose(
        gqda.fit(X * units, sample_weight=weights).typicality(X * units), expected, atol=1e-8
    )


def test_one_class_detects_novelty_despite_outliers_and_missing_values(rng):
    X = make_rows(rng, 500, references.make_covariance(rng, 6))
    X[:10] = -9999
    X[rng.random(X.shape) < 0.05] = np.nan
    with pytest.warns(UserWarning, match="outliers"):
        model = gqda.fit(X, nan_policy="omit")
    assert model.typicality(np.full(6, 12.0)) < 1e-4
    assert model.typicality(np.ones(6)) > 0.9


def test_one_class_auc_on_digits_matches_ledoit_wolf():
    X, y = load_digits(return_X_y=True)
    aucs = []
    for k in range(10):
        X_train = X[::2][y[::2] == k]
        Z = X[1::2]
        is_novel = y[1::2] != k
        novelty_scores = (
            -gqda.fit(X_train).typicality(Z)[:, 0],
            LedoitWolf().fit(X_train).mahalanobis(Z),
        )
        aucs.append([roc_auc_score(is_novel, score) for score in novelty_scores])
    gqda_auc, ledoit_wolf_auc = np.mean(aucs, 0)
    assert gqda_auc > ledoit_wolf_auc - 0.005  # Ledoit-Wolf benefits from equal pixel units


def test_max_typicality_auc_matches_min_distance_auc(rng):
    means = rng.normal(size=(60, 40)) * 0.45
    X, y = references.draw_rows(rng, means[:40], np.tile(np.eye(40), (40, 1, 1)), 600)
    Z, y_true = references.draw_rows(rng, means, np.tile(np.eye(40), (60, 1, 1)), 3000)
    model = gqda.fit(X, y)
    scores = -model.typicality(Z).max(1), model.squared_mahalanobis(Z).min(1)
    typicality_auc, distance_auc = (roc_auc_score(y_true >= 40, score) for score in scores)
    assert typicality_auc > distance_auc - 0.01


def test_one_class_from_parameters_and_plugin_match_closed_form(rng):
    model = gqda.Model.from_parameters([[0, 0]], [np.eye(2)])
    assert_allclose(model.typicality([3, 4]), stats.chi2(2).sf([25]))
    X = rng.normal(size=(50, 3))
    assert_allclose(gqda.fit(X, method="plugin").covariances, [np.cov(X.T)])


@pytest.mark.parametrize("X", [[[1.0, 2.0]], [[1.0, 2.0], [2.0, 0.0]], [[1.0, 2.0]] * 9])
def test_one_class_fits_one_or_two_distinct_rows(X):
    assert 0 <= gqda.fit(X).typicality([50.0, 50.0])[0] < 0.5


def test_one_class_raises_on_invalid_labels_or_method(clean_data):
    X, y = clean_data
    with pytest.raises(ValueError, match=r"one class: 0.*gqda\.fit\(X\)"):
        gqda.fit(X, 0 * y)
    with pytest.raises(ValueError, match="y must be given for all"):
        gqda.Statistics().update(X, y).update(X)
    with pytest.raises(ValueError, match="needs y"):
        gqda.fit(X, method="subgroup")
