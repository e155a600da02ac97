"""Fitting with method="mixture"."""

import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits, load_wine, make_moons
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import check_estimator
from support.interfaces import (
    assert_same_model,
    compute_error_rate,
    compute_log_loss,
    make_repeated_measures,
    other_interfaces,
    take_true_class,
)
from support.references import import_onnxruntime

import gqda
import gqda.onnx
import gqda.plot
from gqda.sklearn import QDAClassifier

MODE_ANGLE = 2 * np.pi / 9  # between neighbouring modes in make_skewed_modes


def fit_mixture(X, y=None, **options):
    return gqda.fit(X, y, "mixture", **options)


def make_checkerboard(rng, n, side=4):
    X = rng.uniform(0, side, (n, 2))
    return X, X.astype(int).sum(1) % 2


def make_skewed_modes(rng, n):
    """Return rows and labels: three classes of three modes on a ring, in log-normal columns."""
    modes = np.arange(n) % 9
    X = rng.normal(size=(n, 4)) * 0.4
    X[:, :2] += 2 * np.c_[np.cos(modes * MODE_ANGLE), np.sin(modes * MODE_ANGLE)]
    return np.exp(X), modes % 3


def make_bimodal_rows(rng, n, p):
    """Return standard normal rows, shifted by ±6 in column 0."""
    X = rng.normal(size=(n, p))
    X[:, 0] += np.where(np.arange(n) % 2, 6, -6)
    return X


@pytest.fixture(scope="module")
def skewed_fit():
    """A mixture fitted to skewed modes, its training rows and labels, and test ones."""
    rng = np.random.default_rng(0)
    X, y = make_skewed_modes(rng, 600)
    Z, y_true = make_skewed_modes(rng, 6000)
    return fit_mixture(X, y), X, y, Z, y_true


def test_mixture_approaches_bayes_error(skewed_fit):
    model, X, y, Z, y_true = skewed_fit
    angles = np.arctan2(*np.log(Z[:, 1::-1]).T)
    bayes_error_rate = np.mean(np.rint(angles / MODE_ANGLE) % 3 != y_true)
    error_rate = compute_error_rate(model, Z, y_true)
    auto_error_rate = compute_error_rate(gqda.fit(X, y), Z, y_true)
    assert error_rate < bayes_error_rate + 0.03 < auto_error_rate - 0.05
    assert model.warp
    assert (model.components > 1).all()
    assert model.leave_one_out_error == pytest.approx(error_rate, abs=0.03)
    assert_allclose(model.means, [X[y == k].mean(0) for k in range(3)])
    assert f"{model.components.sum()} components, warp=True" in repr(model)


def test_mixture_probabilities_and_typicality_are_calibrated(skewed_fit):
    model, _, _, Z, y_true = skewed_fit
    accuracy = 1 - compute_error_rate(model, Z, y_true)
    assert model.predict_proba(Z).max(1).mean() == pytest.approx(accuracy, abs=0.03)
    p_values = take_true_class(model.typicality(Z), y_true)
    assert np.mean(p_values < 0.05) == pytest.approx(0.05, abs=0.025)


def test_mixture_fits_checkerboard(rng):
    model = fit_mixture(*make_checkerboard(rng, 2000))
    assert compute_error_rate(model, *make_checkerboard(rng, 4000)) < 0.08


def test_mixture_equals_auto_on_gaussian_classes(rng):
    y = np.arange(600) % 2
    X = rng.normal(size=(600, 6)) * (1 + y[:, None] / 2) + y[:, None] / 2
    model = fit_mixture(X, y)
    auto = gqda.fit(X, y)
    assert (model.method, model.components.tolist(), model.warp) == ("mixture", [1, 1], False)
    assert_array_equal(model.scores(X), auto.scores(X))
    assert_array_equal(model.covariances, auto.covariances)
    assert auto.components.tolist() == [1, 1]


@pytest.mark.parametrize("warp", [False, True])
@pytest.mark.parametrize("components", [1, 3, 5, 1000])
def test_mixture_respects_fixed_components_and_warp(rng, components, warp):
    X, y = make_moons((200, 20), noise=0.1, random_state=0)
    model = fit_mixture(X, y, components=components, warp=warp)
    assert model.warp == warp
    assert model.components[1] == min(components, 2)  # each needs 8 of the 20 rows
    assert model.components[0] == components or 12 < model.components[0] <= 25


def test_mixture_respects_fixed_rank(rng):
    X, y = load_digits(return_X_y=True)
    model = fit_mixture(X[::2], y[::2], components=2, warp=False, rank=6)
    assert model.rank == 6
    assert compute_error_rate(model, X[1::2], y[1::2]) < 0.04
    assert fit_mixture(X[:300], y[:300] % 2, components=2, warp=False, rank=64).rank is None


def test_mixture_raises_on_invalid_options_and_attributes(skewed_fit):
    model, X, y, *_ = skewed_fit
    for method, options, error_type, message in [
        ("auto", {"components": 2}, ValueError, 'only to "mixture"'),
        ("plugin", {"warp": False}, ValueError, 'only to "mixture"'),
        ("mixture", {"shrinkage": 0.1}, ValueError, 'only to "auto"'),
        ("mixture", {"components": 0}, ValueError, "components"),
        ("mixture", {"components": 2.5}, TypeError, "components"),
        ("mixture", {"warp": "no"}, TypeError, "warp must be True, False or None"),
    ]:
        with pytest.raises(error_type, match=message):
            gqda.fit(X, y, method, **options)
    with pytest.raises(ValueError, match="sample_size=0"):
        gqda.Statistics(0).update(X, y).fit("mixture")
    for name in ("covariances", "log_dets"):
        with pytest.raises(ValueError, match="no covariance for each class"):
            getattr(model, name)


@pytest.mark.parametrize("is_rounded", [False, True])
def test_mixture_is_invariant_to_units_and_order(rng, skewed_fit, is_rounded):
    _, X, y, Z, _ = skewed_fit
    X = (3 * X).round() if is_rounded else X  # with many ties
    order = rng.permutation(len(X))
    columns = [2, 0, 3, 1]

    def convert_units(rows):
        return (rows * [1e-7, -3.1, 1e9, 0.7] + [1e-5, 100, 0, -8])[:, columns]

    converted_model = fit_mixture(convert_units(X[order]), 2 - y[order])
    actual = converted_model.predict_proba(convert_units(Z))[:, ::-1]
    assert_allclose(actual, fit_mixture(X, y).predict_proba(Z), rtol=0, atol=1e-6)


@other_interfaces
def test_mixture_is_equal_across_interfaces(skewed_fit, fit):
    model, X, y, Z, _ = skewed_fit
    assert_same_model(fit(X, y, method="mixture"), model, Z)


def test_mixture_integer_weights_equal_repeated_rows(rng, skewed_fit):
    _, X, y, Z, _ = skewed_fit
    weights = rng.integers(0, 4, len(y))
    repeated = fit_mixture(X.repeat(weights, 0), y.repeat(weights))
    assert_same_model(fit_mixture(X, y, sample_weight=weights), repeated, Z)


def test_mixture_typicality_is_calibrated_on_discrete_data(skewed_fit):
    _, X, y, Z, y_true = skewed_fit
    model = fit_mixture(np.log(X).round(), y, components=4)
    assert np.mean(take_true_class(model.typicality(np.log(Z).round()), y_true) < 0.05) < 0.1


def test_mixture_fits_stream_larger_than_sample(rng, skewed_fit):
    model, _, _, Z, y_true = skewed_fit
    streamed = gqda.Statistics(600).update(*make_skewed_modes(rng, 20_000)).fit("mixture")
    assert compute_error_rate(streamed, Z, y_true) < compute_error_rate(model, Z, y_true) + 0.02


def test_mixture_priors_shift_log_odds(skewed_fit):
    model, X, y, Z, _ = skewed_fit
    reweighted = model.with_priors([6, 3, 1])
    assert_allclose(
        reweighted.scores(Z) - model.scores(Z), np.log([[1.8, 0.9, 0.3]]).repeat(len(Z), 0)
    )
    assert_array_equal(fit_mixture(X, y, priors=[6, 3, 1]).scores(Z), reweighted.scores(Z))


@pytest.mark.parametrize("has_groups", [True, False])
def test_mixture_does_not_overfit_groups(rng, has_groups):
    X, y, groups = make_repeated_measures(rng)
    Z, y_true, _ = make_repeated_measures(rng, 2000, 1)
    model = fit_mixture(X, y, groups=groups if has_groups else None)
    auto_loss = compute_log_loss(gqda.fit(X, y, groups=groups), Z, y_true)
    assert compute_log_loss(model, Z, y_true) < auto_loss + 0.05


def test_mixture_does_not_overfit_near_duplicates(rng, skewed_fit):
    model, X, y, Z, y_true = skewed_fit
    near_duplicates = X * (1 + 0.003 * rng.normal(size=X.shape))
    duplicated_model = fit_mixture(np.r_[X, near_duplicates], np.r_[y, y])
    error_rate = compute_error_rate(duplicated_model, Z, y_true)
    assert duplicated_model.leave_one_out_error == pytest.approx(error_rate, abs=0.03)
    assert compute_log_loss(duplicated_model, Z, y_true) < compute_log_loss(model, Z, y_true) + 0.08


def test_mixture_tolerates_missing_values_and_outliers(rng, skewed_fit):
    model, X, y, Z, y_true = skewed_fit
    X_missing = np.where(rng.random(X.shape) < 0.15, np.nan, X)
    X_outliers = np.where(rng.random(X.shape) < 0.005, -9999, X)
    missing_model = fit_mixture(X_missing, y, nan_policy="omit")
    with pytest.warns(UserWarning, match="outlier"):
        outlier_model = fit_mixture(X_outliers, y)
    baseline_error_rate = compute_error_rate(model, Z, y_true)
    assert compute_error_rate(missing_model, Z, y_true) < baseline_error_rate + 0.03
    assert compute_error_rate(outlier_model, Z, y_true) < baseline_error_rate + 0.02


def test_mixture_redundant_columns_affect_only_typicality(skewed_fit):
    _, X, y, Z, y_true = skewed_fit

    def add_redundant_columns(rows):
        return np.c_[rows, np.full(len(rows), 0.1), rows[:, 0] + rows[:, 2]]

    model = fit_mixture(add_redundant_columns(X), y, warp=True)
    rows = add_redundant_columns(Z)
    assert (model.components > 1).all()
    assert np.mean(take_true_class(model.typicality(rows.astype(np.float32)), y_true) < 0.05) < 0.08
    for column in (4, 5):
        violating_rows = rows[:50] + np.eye(6)[column]
        assert_allclose(model.predict_proba(violating_rows), model.predict_proba(rows[:50]))
        assert model.typicality(violating_rows).max() < 1e-3


def test_mixture_selects_informative_features(rng):
    def make_rows(n):
        X = rng.normal(size=(n, 300))
        y = np.arange(n) % 2
        X[:, :4] += np.where(y, rng.choice([-3, 3], n), 0)[:, None]
        return X, y

    model = fit_mixture(*make_rows(200), components=2)
    Z, y_true = make_rows(1000)
    assert compute_error_rate(model, Z, y_true) < 0.05
    assert np.mean(take_true_class(model.typicality(Z), y_true) < 0.05) < 0.1


@pytest.mark.parametrize("p", [1, 2, 10])
@pytest.mark.parametrize("is_one_class", [True, False])
def test_mixture_typicality_is_low_between_modes(rng, p, is_one_class):
    X = make_bimodal_rows(rng, 600, p)
    if is_one_class:
        model = fit_mixture(X)
    else:
        # The second class is so far away that no label is uncertain.
        model = fit_mixture(np.r_[X, rng.normal(60, 1, (600, p))], np.repeat([0, 1], 600))
    gap_rows = rng.normal(size=(200, p)) * (np.arange(p) > 0)
    assert np.median(model.typicality(gap_rows)[:, 0]) < 0.01
    assert np.mean(model.typicality(make_bimodal_rows(rng, 4000, p))[:, 0] < 0.05) < 0.08


def test_mixture_log_density_matches_true_density(rng):
    model = fit_mixture(make_bimodal_rows(rng, 2000, 3))
    Z = make_bimodal_rows(rng, 1000, 3)
    log_densities = [multivariate_normal([mean, 0, 0]).logpdf(Z) for mean in (-6, 6)]
    assert model.components.tolist() == [2]
    assert np.abs(model.log_density(Z)[:, 0] - logsumexp(log_densities, 0, b=0.5)).mean() < 0.12


def test_mixture_density_integrates_to_one(skewed_fit):
    _, X, y, *_ = skewed_fit
    model = fit_mixture(X[:, :2], y, warp=True, components=3)
    coordinates = np.linspace(-13, 13, 801)
    grid = np.stack(np.meshgrid(coordinates, coordinates), -1)
    cell_areas = np.cosh(grid).prod(-1, keepdims=True) * (coordinates[1] - coordinates[0]) ** 2
    masses = np.exp(model.log_density(np.sinh(grid))) * cell_areas
    assert_allclose(masses.sum((0, 1)), 1, atol=0.01)


def test_mixture_detects_novel_digits_better_than_auto():
    X, y = load_digits(return_X_y=True)
    X_train = X[::2][y[::2] < 6]
    X_test = X[1::2]
    is_inlier = y[1::2] < 6
    mixture_auc = roc_auc_score(is_inlier, fit_mixture(X_train).typicality(X_test)[:, 0])
    auto_auc = roc_auc_score(is_inlier, gqda.fit(X_train).typicality(X_test)[:, 0])
    assert mixture_auc > max(auto_auc + 0.02, 0.9)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([1, 2, 3, 17, 40]), min_size=1, max_size=3),
    st.sampled_from([1, 3, 60]),
    st.sampled_from(["continuous", "binary", "constant", "missing"]),
    st.sampled_from([{}, {"components": 3, "warp": True}]),
)
def test_mixture_fits_degenerate_data(sizes, p, kind, options):
    rng = np.random.default_rng(sum(sizes) + p)
    y = np.repeat(np.arange(len(sizes)), sizes)
    X = rng.normal(size=(len(y), p)) + y[:, None]
    if kind == "missing":
        X[1:][rng.random(X[1:].shape) < 0.3] = np.nan
    X = {"binary": 1.0 * (X > 1), "constant": np.ones_like(X)}.get(kind, X)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*outlier")
        model = fit_mixture(X, y if len(sizes) > 1 else None, nan_policy="omit", **options)
    model = pickle.loads(pickle.dumps(model))
    assert_allclose(model.predict_proba(X, nan_policy="omit").sum(1), 1)
    assert np.isfinite(model.log_density(X, nan_policy="omit")).all()
    assert 0 <= model.typicality(X, nan_policy="omit").min() <= 1


def test_mixture_supports_save_and_float32(skewed_fit, tmp_path):
    model, _, _, Z, _ = skewed_fit
    model.save(tmp_path / "model")
    assert_array_equal(gqda.load(tmp_path / "model").typicality(Z), model.typicality(Z))
    assert_allclose(
        model.astype(np.float32).predict_proba(Z), model.predict_proba(Z), rtol=0, atol=1e-4
    )


def test_mixture_onnx_export_matches_predict_proba(skewed_fit):
    model, _, _, Z, _ = skewed_fit
    session = import_onnxruntime().InferenceSession(gqda.onnx.export(model).SerializeToString())
    assert_allclose(session.run(None, {"X": Z})[1], model.predict_proba(Z), rtol=0, atol=1e-9)


def test_mixture_estimator_passes_sklearn_checks(skewed_fit):
    _, X, y, *_ = skewed_fit
    check_estimator(QDAClassifier("mixture"), on_skip=None)
    estimator = QDAClassifier("mixture", components=2, warp=False).fit(X, y)
    assert estimator.model_.components.tolist() == [2, 2, 2]
    assert not hasattr(estimator, "covariance_")


@pytest.mark.parametrize("warp", [False, True])
def test_mixture_plots_match_model(warp):
    X, y = load_wine(return_X_y=True)
    X = X[:, [0, 6]]
    model = fit_mixture(X, y, components=2, warp=warp)
    axes = Figure().subplots(3)
    outlines = gqda.plot.decision_regions(model, X, y, resolution=20, ax=axes[0]).patches
    assert len(outlines) == 6
    is_inside = np.any(
        [outline.contains_points(axes[0].transData.transform(X)) for outline in outlines], 0
    )
    assert 0.9 < is_inside.mean() < 1
    assert gqda.plot.explanation(model, X[0], ax=axes[1]).get_title() == "Why 0 won"
    bars = gqda.plot.contributions(model, X[0], ax=axes[2]).patches
    margin = np.diff(np.sort(model.scores(X[0])))[-1]
    assert sum(bar.get_width() for bar in bars) == pytest.approx(margin)


def test_mixture_progress_increases_to_100_percent(skewed_fit, capsys):
    _, X, y, *_ = skewed_fit
    fit_mixture(X, y, progress=True)
    percentages = [int(line[-4:-1]) for line in capsys.readouterr().err.strip().split("\r")]
    assert percentages == sorted(percentages)
    assert (percentages[0], percentages[-1]) == (0, 100)
    assert len(set(percentages)) > 10
