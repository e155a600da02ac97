"""The `groups` parameter: rows with the same group label are held out together."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.interfaces import (
    assert_same_model,
    compute_error_rate,
    fit_with_dask,
    fit_with_estimator,
    fit_with_partial_fit,
    make_repeated_measures,
    merge_chunk_statistics,
    other_interfaces,
    update_in_chunks,
)
from support.references import FIXED_METHODS
from support.training_data import compute_false_alarm_rate, evaluate_models

import gqda
import gqda.dask
from gqda.sklearn import QDAClassifier


@pytest.fixture(scope="module")
def grouped_data():
    """X, y and groups, shuffled so that every group spans every chunk."""
    rng = np.random.default_rng(0)
    order = rng.permutation(240)
    return [array[order] for array in make_repeated_measures(rng, 24, 10, 8)]


@pytest.fixture(scope="module")
def expected_model(grouped_data):
    """The in-memory fit to `grouped_data`, checked to differ from a fit with independent rows."""
    X, y, groups = grouped_data
    model = gqda.fit(X, y, groups=groups)
    ungrouped_model = gqda.fit(X, y, groups=np.arange(len(y)))
    assert model.leave_one_out_error > ungrouped_model.leave_one_out_error + 0.05
    return model


# Accuracy


def test_grouped_fit_generalizes_to_unseen_groups(rng):
    X_test, y_test, _ = make_repeated_measures(rng, 3000, 1)
    datasets = [make_repeated_measures(rng) for _ in range(6)]
    models = [gqda.fit(X, y, groups=groups) for X, y, groups in datasets]
    test_error, estimated_error = evaluate_models(models, X_test, y_test)
    assert test_error < 0.17
    assert estimated_error == pytest.approx(test_error, abs=0.06)
    assert np.mean([compute_false_alarm_rate(model, X_test, y_test) for model in models]) < 0.03


@pytest.mark.parametrize("n_groups", [1, 2, 3, 50, 6000])
def test_grouped_fit_accepts_any_number_of_groups_spanning_classes(rng, n_groups):
    y = np.arange(6000) % 3
    X = rng.normal(size=(6000, 4)) + y[:, None]
    model = gqda.fit(X, y, groups=rng.permutation(6000) % n_groups)
    training_error = compute_error_rate(model, X, y)
    assert training_error < compute_error_rate(gqda.fit(X, y, "plugin"), X, y) + 0.01
    assert model.leave_one_out_error == pytest.approx(training_error, abs=0.03)


def test_grouped_fit_estimates_error_when_group_effects_span_classes(rng):
    def draw_groups(n_groups):
        groups = np.arange(n_groups).repeat(30)
        y = np.arange(30 * n_groups) % 3
        # One offset for each group and class, plus one that the classes of a group share.
        offsets = rng.normal(size=(n_groups, 3, 15)) + rng.normal(size=(n_groups, 1, 15))
        return offsets[groups, y] + y[:, None] + rng.normal(0, 0.3, (len(y), 15)), y, groups

    X_test, y_test, _ = draw_groups(300)
    datasets = [draw_groups(12) for _ in range(5)]
    models = [gqda.fit(X, y, groups=groups) for X, y, groups in datasets]
    test_error, estimated_error = evaluate_models(models, X_test, y_test)
    assert estimated_error == pytest.approx(test_error, abs=0.08)


@pytest.mark.parametrize("n_single_group_classes", [1, 3])
def test_grouped_fit_predicts_class_with_single_group(rng, n_single_group_classes):
    y = np.arange(300) % 3
    X = rng.normal(size=(300, 4)) + 3 * y[:, None]
    groups = np.where(y < n_single_group_classes, y, 3 + np.arange(300) // 30)
    model = gqda.fit(X, y, groups=groups)
    assert compute_error_rate(model, X, y) < 0.02
    assert np.median(model.predict_proba(X).max(1)) > 0.9


# Invariance


@other_interfaces
def test_grouped_fit_is_invariant_to_interface(grouped_data, expected_model, fit):
    X, y, groups = grouped_data
    assert_same_model(fit(X, y, groups), expected_model, X)


def test_grouped_fit_is_invariant_to_chunking_when_rows_exceed_sample(grouped_data):
    X, y, groups = grouped_data
    single_chunk_model = update_in_chunks(X, y, groups, n_chunks=1, sample_size=100).fit()
    for accumulate in (update_in_chunks, merge_chunk_statistics):
        model = accumulate(X, y, groups, n_chunks=7, sample_size=100).fit()
        assert_same_model(model, single_chunk_model, X)


RELABELLINGS = {
    "reversed": lambda groups: 100 - groups,
    "permuted": lambda groups: np.random.default_rng(0).permutation(24)[groups],
    "negative": lambda groups: -groups,
    "above int64": lambda groups: groups.astype(np.uint64) + np.uint64(2**63),
    "floats": lambda groups: groups / 7,
    "strings": lambda groups: np.array([f"mouse {label}" for label in groups]),
    "bytes": lambda groups: groups.astype("S"),
    "dates": lambda groups: np.datetime64("2020-01-01") + groups.astype("m8[D]"),
    "list": lambda groups: groups.tolist(),
    "categorical": lambda groups: pd.Series(groups.astype(str), dtype="category"),
}


@pytest.mark.parametrize("kind", RELABELLINGS)
def test_grouped_fit_is_invariant_to_relabelling(grouped_data, expected_model, kind):
    X, y, groups = grouped_data
    assert_same_model(gqda.fit(X, y, groups=RELABELLINGS[kind](groups)), expected_model, X)


@pytest.mark.parametrize("shape", [(200, 3, 8), (30, 3, 300)], ids=["many groups", "wide"])
def test_grouped_fit_is_invariant_to_relabelling_at_other_shapes(rng, shape):
    X, y, groups = make_repeated_measures(rng, *shape)
    assert_same_model(gqda.fit(X, y, groups=groups), gqda.fit(X, y, groups=groups.astype(str)), X)


def test_grouped_fit_treats_integer_weights_as_repeated_rows(rng, grouped_data):
    X, y, groups = grouped_data
    weights = rng.integers(0, 4, len(y))
    indices = np.arange(len(y)).repeat(weights)
    weighted_model = gqda.fit(X, y, sample_weight=weights, groups=groups)
    repeated_model = gqda.fit(X[indices], y[indices], groups=groups[indices])
    assert_same_model(weighted_model, repeated_model, X)


def test_group_labels_may_change_dtype_between_chunks(grouped_data, expected_model):
    X, y, groups = grouped_data
    statistics = gqda.Statistics().update(X[:99], y[:99], groups=groups[:99].astype(np.int8))
    statistics.update(X[99:], y[99:], groups=groups[99:].astype(float))
    assert_same_model(statistics.fit(), expected_model, X)


# Validation


@pytest.mark.parametrize("first_has_groups", [True, False])
def test_statistics_rejects_groups_for_only_some_chunks(grouped_data, first_has_groups):
    X, y, groups = grouped_data
    first_groups = groups if first_has_groups else None
    second_groups = None if first_has_groups else groups
    statistics = gqda.Statistics().update(X, y, groups=first_groups)
    with pytest.raises(ValueError, match=r"groups.*all of the rows"):
        statistics.update(X, y, groups=second_groups)
    with pytest.raises(ValueError, match=r"groups.*all of the rows"):
        statistics + gqda.Statistics().update(X, y, groups=second_groups)
    assert statistics.counts.sum() == len(y)


MISSING_LABEL_ENCODINGS = {
    "nan": lambda groups, mask: np.where(mask, np.nan, groups),
    "none": lambda groups, mask: np.where(mask, None, groups.astype(str)),
    "nat": lambda groups, mask: np.where(mask, np.datetime64("NaT", "D"), groups.astype("M8[D]")),
    "pandas": lambda groups, mask: pd.Series(groups, dtype="Int64").mask(mask),
    "categorical": lambda groups, mask: pd.Series(groups.astype(str), dtype="category").mask(mask),
    "masked": np.ma.masked_array,
}


@pytest.mark.parametrize("kind", MISSING_LABEL_ENCODINGS)
def test_fit_rejects_missing_group_label(grouped_data, kind):
    X, y, groups = grouped_data
    missing_mask = np.arange(len(y)) == 5
    with pytest.raises(ValueError, match=r"groups.*(missing|masked)"):
        gqda.fit(X, y, groups=MISSING_LABEL_ENCODINGS[kind](groups, missing_mask))


def test_fit_rejects_groups_misaligned_with_rows(grouped_data):
    X, y, groups = grouped_data
    with pytest.raises(ValueError, match="groups"):
        gqda.fit(X, y, groups=groups[1:])
    with pytest.raises(ValueError, match="groups"):
        gqda.fit(pd.DataFrame(X), y, groups=pd.Series(groups)[::-1])


@pytest.mark.parametrize("fit", [gqda.fit, fit_with_dask, fit_with_estimator, fit_with_partial_fit])
@pytest.mark.parametrize("method", FIXED_METHODS)
def test_fixed_methods_reject_groups(grouped_data, fit, method):
    X, y, groups = grouped_data
    with pytest.raises(ValueError, match="groups does not apply"):
        fit(X, y, groups=groups, method=method)


# Integrations


def test_dask_fit_accepts_groups_as_dataframe_column(grouped_data, expected_model):
    X, y, groups = grouped_data
    pandas_frame = pd.DataFrame(X).rename(columns=str).assign(y=y, mouse=groups.astype(str))
    frame = dd.from_pandas(pandas_frame, 4)
    model = gqda.dask.fit(frame.drop(columns=["y", "mouse"]), frame.y, groups=frame.mouse)
    assert_same_model(model, expected_model, X)


def test_estimator_receives_groups_through_metadata_routing(grouped_data, expected_model):
    X, y, groups = grouped_data
    cv = StratifiedGroupKFold(2)
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = QDAClassifier().set_fit_request(groups=True)
        pipeline = make_pipeline(FunctionTransformer(), estimator).fit(X, y, groups=groups)
        search = GridSearchCV(estimator, {"rank": [None]}, cv=cv).fit(X, y, groups=groups)
        cv_results = cross_validate(
            estimator, X, y, cv=cv, params={"groups": groups}, return_estimator=True
        )
    assert_same_model(pipeline[-1].model_, expected_model, X)
    assert_same_model(search.best_estimator_.model_, expected_model, X)
    for fitted, (train, _) in zip(cv_results["estimator"], cv.split(X, y, groups), strict=True):
        assert_same_model(fitted.model_, gqda.fit(X[train], y[train], groups=groups[train]), X)
