"""`QDAClassifier`: scikit-learn's conventions, meta-estimators, `partial_fit` and pickling."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris, load_wine
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from support.references import METHODS, get_method_options

import gqda
from gqda.sklearn import QDAClassifier


@estimator_checks.parametrize_with_checks([QDAClassifier()])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_estimator_passes_column_name_check():
    estimator_checks.check_dataframe_column_names_consistency("QDAClassifier", QDAClassifier())


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(StandardScaler(), QDAClassifier()),
        GridSearchCV(QDAClassifier(), {"method": METHODS}, cv=3, error_score="raise"),
        CalibratedClassifierCV(QDAClassifier(), cv=3),
        BaggingClassifier(QDAClassifier(), n_estimators=4, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_meta_estimators_are_accurate(estimator):
    assert (
        cross_val_score(estimator, *load_wine(return_X_y=True, as_frame=True), cv=3).mean() > 0.94
    )


def test_plugin_matches_sklearn_qda():
    X, y = load_iris(return_X_y=True)
    sklearn_qda = QuadraticDiscriminantAnalysis(store_covariance=True).fit(X, y)
    estimator = QDAClassifier("plugin").fit(X, y)
    assert_allclose(estimator.means_, sklearn_qda.means_)
    assert_allclose(estimator.priors_, sklearn_qda.priors_)
    assert_array_equal(estimator.predict(X), sklearn_qda.predict(X))
    converted = gqda.Model.from_parameters(
        sklearn_qda.means_, sklearn_qda.covariance_, sklearn_qda.priors_
    )
    assert_allclose(converted.scores(X), sklearn_qda.decision_function(X))


def test_binary_decision_function_is_score_difference(clean_data):
    X, y = clean_data
    estimator = QDAClassifier().fit(X, y)
    assert_allclose(estimator.decision_function(X), np.diff(estimator.model_.scores(X))[:, 0])


@pytest.mark.parametrize("method", METHODS)
def test_partial_fit_equals_fit(method):
    X, y = load_iris(return_X_y=True)
    estimator = QDAClassifier(method, **get_method_options(method))
    for rows in np.array_split(np.arange(150), 6):
        estimator = pickle.loads(pickle.dumps(estimator.partial_fit(X[rows], y[rows])))
        if rows[0] == 75:
            assert estimator.predict_proba(X).shape == (150, 2)
    expected = QDAClassifier(method, **get_method_options(method)).fit(X, y)
    assert_allclose(estimator.predict_proba(X), expected.predict_proba(X), atol=1e-9)


def test_partial_fit_uses_declared_classes(clean_data):
    X, y = clean_data
    estimator = QDAClassifier(priors=[1, 5, 3]).partial_fit(X, 2 * y, classes=[0, 1, 2])
    expected = gqda.fit(X, y, priors=[1, 3]).predict_proba(X)
    assert_allclose(estimator.predict_proba(X), np.insert(expected, 1, 0, axis=1))
    assert_array_equal(estimator.decision_function(X).argmax(1), estimator.predict(X))
    with pytest.raises(ValueError, match=r"not in classes: \[3\]"):
        estimator.partial_fit(X, 3 * y)
    assert_array_equal(estimator.model_.counts, [100, 100])


def test_pickled_fit_omits_rows_and_rejects_partial_fit(clean_data):
    X, y = clean_data
    estimator = QDAClassifier().partial_fit(X, y).fit(X, y)
    pickled = pickle.dumps(estimator)
    assert X[17].tobytes() not in pickled
    with pytest.raises(ValueError, match="cannot continue from a fit that was pickled"):
        pickle.loads(pickled).partial_fit(X, y)
    assert_array_equal(estimator.partial_fit(X, y).model_.counts, [200, 200])


@pytest.mark.parametrize("fit_method", ["fit", "partial_fit"])
def test_pickle_keeps_released_keys(clean_data, fit_method):
    estimator = getattr(QDAClassifier("plugin"), fit_method)(*clean_data)
    private_keys = {key for key in estimator.__getstate__() if key.startswith("_")}
    released_keys = {"_model", "_statistics", "_options", "_declared", "_weighted", "_streams"}
    assert private_keys == released_keys
    assert vars(pickle.loads(pickle.dumps(estimator))).keys() == vars(estimator).keys()


@pytest.mark.parametrize("method", METHODS)
def test_partial_fit_continues_from_fit(method):
    X, y = load_iris(return_X_y=True)
    estimator = QDAClassifier(method, **get_method_options(method))
    expected = estimator.fit(X, y).predict_proba(X)
    estimator.fit(X[:80], y[:80]).partial_fit(X[80:120], y[80:120]).partial_fit(X[120:], y[120:])
    assert_allclose(estimator.predict_proba(X), expected, atol=1e-9)


def test_failed_fit_leaves_estimator_unchanged(clean_data):
    X, y = clean_data
    estimator = QDAClassifier("plugin")
    with pytest.raises(gqda.SingularCovarianceError):
        estimator.fit(0 * X, y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    expected = estimator.fit(X, y).predict_proba(X)
    with pytest.raises(gqda.SingularCovarianceError):
        estimator.fit(pd.DataFrame({"a": np.ones(200)}), y)
    assert_array_equal(estimator.predict_proba(X), expected)


@pytest.fixture
def wine():
    X, y = load_wine(return_X_y=True)
    return X[:, :4], y


def test_zero_weight_class_keeps_output_column(wine):
    X, y = wine
    estimator = QDAClassifier("plugin", priors=[9, 1, 3]).fit(X, y, y != 0)
    expected_model = gqda.fit(X[y != 0], y[y != 0], "plugin", priors=[1, 3])
    assert estimator.classes_.tolist() == [0, 1, 2]
    assert_allclose(
        estimator.predict_proba(X), np.insert(expected_model.predict_proba(X), 0, 0, axis=1)
    )
    assert_allclose(softmax(estimator.decision_function(X), 1), estimator.predict_proba(X))
    assert np.isfinite(estimator.decision_function(X)).all()
    assert_allclose(estimator.priors_, [0, 0.25, 0.75])
    assert_allclose(estimator.means_, [[np.nan] * 4, *expected_model.means])
    incremental = QDAClassifier("plugin", priors=[9, 1, 3])
    for k in range(3):
        incremental.partial_fit(X[y == k], y[y == k], sample_weight=min(k, 1))
    assert_allclose(incremental.predict_proba(X), estimator.predict_proba(X))


@pytest.mark.parametrize("method", METHODS)
def test_single_weighted_class_has_probability_one(clean_data, method):
    X, y = clean_data
    for estimator in (
        QDAClassifier(method).fit(X, y, 1 - y),
        QDAClassifier(method).partial_fit(X[:1], [0], classes=[0, 1]),
    ):
        assert "classes_" in dir(estimator)
        assert not hasattr(estimator, "model_")
        assert "QDAClassifier" in estimator._repr_html_()
        estimator = pickle.loads(pickle.dumps(estimator))
        assert estimator.predict_proba(X[:2]).tolist() == [[1, 0]] * 2
        assert estimator.predict_log_proba(X[:2]).tolist() == [[0, -np.inf]] * 2
        assert estimator.predict(X).tolist() == [0] * 200
        assert expit(estimator.decision_function(X)).tolist() == [0] * 200
        with pytest.raises(ValueError, match=r"NaN.*row 0, column 2"):
            estimator.predict([[0, 0, np.nan]])
        with pytest.raises(ValueError, match="2 features"):
            estimator.predict([[0, 0]])


def test_display_works_with_too_few_rows(clean_data):
    estimator = QDAClassifier("plugin").partial_fit(clean_data[0][:2], [0, 1])
    assert "classes_" in dir(estimator)
    assert "QDAClassifier" in estimator._repr_html_()
    with pytest.raises(gqda.SingularCovarianceError, match="too few rows"):
        estimator.predict(clean_data[0])


def test_set_params_takes_effect_at_next_partial_fit(clean_data):
    X, y = clean_data
    used, unused = (QDAClassifier("plugin").partial_fit(X, y) for _ in range(2))
    expected = used.predict_proba(X)
    for estimator in used, unused:
        assert_array_equal(estimator.set_params(priors=[1, 9]).predict_proba(X), expected)
        assert_allclose(estimator.partial_fit(X, y).priors_, [0.1, 0.9])


ENSEMBLES = {
    "soft voting": VotingClassifier(
        [("a", QDAClassifier()), ("b", QDAClassifier())], voting="soft"
    ),
    "bagging": BaggingClassifier(QDAClassifier(), n_estimators=6, random_state=0),
    "stacking": StackingClassifier([("a", QDAClassifier())], cv=3),
    "sigmoid": CalibratedClassifierCV(QDAClassifier(), cv=3),
    "isotonic": CalibratedClassifierCV(QDAClassifier(), method="isotonic", cv=3),
}


@pytest.mark.parametrize("case", ["rare", "zero weight"])
@pytest.mark.parametrize("name", [*ENSEMBLES, "cross_val_predict"])
def test_ensembles_handle_rare_or_zero_weight_class(rng, name, case):
    codes = np.repeat([0, 1, 2], [3 if case == "rare" else 60, 60, 60])
    X = rng.normal(size=(len(codes), 2)) + 9 * codes[:, None]
    y = np.array(["a", "b", "c"])[codes]
    weights = {"sample_weight": 1.0 * (codes > 0)} if case == "zero weight" else {}
    if name in ENSEMBLES:
        ensemble = clone(ENSEMBLES[name]).fit(X, y, **weights)
        probabilities = ensemble.predict_proba(X)
        assert_array_equal(ensemble.predict(X[codes > 0]), y[codes > 0])
    else:
        probabilities = cross_val_predict(
            QDAClassifier(), X, y, cv=3, params=weights, method="predict_proba"
        )
    assert probabilities.shape == (len(y), 3)
    assert probabilities[np.arange(len(y)), codes][codes > 0].mean() > 0.8
    assert case == "rare" or probabilities[codes > 0, 0].max() < 0.1


def test_bagging_handles_samples_with_absent_classes(rng):
    codes = np.repeat([0, 1, 2], [1, 1, 30])
    X = rng.normal(size=(32, 2)) + 9 * codes[:, None]
    bagging = BaggingClassifier(QDAClassifier(), n_estimators=20, random_state=0).fit(X, codes)
    assert any(not hasattr(member, "model_") for member in bagging.estimators_)
    assert (bagging.predict(X[2:]) == 2).all()


def test_dir_and_display_build_no_covariance(rng):
    X = rng.normal(size=(100, 2000))
    y = np.arange(100) % 5
    estimator = QDAClassifier(shrinkage=1).fit(X, y)
    estimator._repr_html_()  # triggers its imports before memory is traced
    tracemalloc.start()
    names = dir(estimator)
    html = estimator._repr_html_()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "means_" in names
    assert "means_" in html
    assert peak_bytes < 8 * 2000**2 / 4
