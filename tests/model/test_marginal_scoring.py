"""Scoring with nan_policy="omit", compared with models and covariances of the observed columns."""

import pickle
from dataclasses import replace
from pathlib import Path

import array_api_strict as xp
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax
from sklearn.datasets import load_wine
from sklearn.utils import get_tags
from support import rules

import gqda
import gqda.dask
from gqda._backends.cpu import marginal
from gqda._backends.cpu.batches import SCORES
from gqda._rules.covariances import Diagonal
from gqda._rules.gaussian import Gaussian
from gqda.sklearn import QDAClassifier

OMIT = {"nan_policy": "omit"}
SCORING_METHODS = (
    "predict",
    "predict_proba",
    "predict_log_proba",
    "scores",
    "squared_mahalanobis",
    "typicality",
    "log_density",
    "explain",
)


def insert_missing_values(rng, Z, missing_counts):
    """Return a copy of `Z` with NaN in `missing_counts[i]` random columns of row i."""
    permutations = rng.random(Z.shape).argsort(1)
    return np.where(permutations < np.reshape(missing_counts, (-1, 1)), np.nan, Z)


def compute_marginals(Z, means, covariances):
    """Return the (n, K) squared distances and log-determinants on each row's observed columns."""
    distances = np.zeros((len(Z), len(means)))
    log_dets = np.zeros_like(distances)
    for i, z in enumerate(Z):
        observed = np.flatnonzero(~np.isnan(z))
        submatrices = covariances[:, observed[:, None], observed]
        deviations = (z - means)[:, observed, None]
        distances[i] = (deviations * np.linalg.solve(submatrices, deviations)).sum((1, 2))
        log_dets[i] = np.linalg.slogdet(submatrices)[1]
    return distances, log_dets


def count_fallback_rows(model, Z):
    """Return the number of rows of `Z` that the kernel leaves to the reference implementation."""
    unscored_mask = np.isnan(Z).any(1).view(np.uint8)
    out = np.empty((len(Z), len(model.classes)))
    scorer = model._predictor.missing_value_scorer.kernel
    scorer.score(Z, SCORES, out, unscored_mask, model._parameters.log_priors)
    return int(unscored_mask.sum())


@pytest.fixture(params=[False, True], ids=["small_model", "large_model"])
def is_large_model(request, monkeypatch):
    """If true, the scorer keeps structured covariances and builds no dense ones, as for large p."""
    if request.param:
        monkeypatch.setattr(marginal, "MAX_DENSE_ENTRIES", 0)
        monkeypatch.setattr(
            marginal, "select_fastest_representation", lambda covariances, *_: covariances
        )
    return request.param


@pytest.mark.parametrize("correction", [None, "asymptotic", "exact"])
def test_omit_matches_closed_form_refit_on_observed_columns(kernel, rng, correction):
    y = np.repeat([0, 1, 2], [20, 35, 60])
    X = rng.normal(size=(115, 7)) @ rng.normal(size=(7, 7)) * (1 + y[:, None] / 3) + y[:, None]
    if correction:
        options = {"method": "generalized", "correction": correction}
    else:
        options = {"method": "plugin"}
    model = gqda.fit(X, y, **options)
    Z = insert_missing_values(rng, X[::6], missing_counts=np.arange(20) % 7)
    for name in ("scores", "predict_proba", "typicality", "log_density"):
        for z, actual in zip(Z, getattr(model, name)(Z, **OMIT), strict=True):
            observed_mask = ~np.isnan(z)
            refitted = gqda.fit(X[:, observed_mask], y, **options)
            expected = getattr(refitted, name)(z[observed_mask])
            assert_allclose(actual, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("kind", rules.COVARIANCES)
@pytest.mark.parametrize(
    ("p", "n_classes", "rank", "df"), [(1, 2, 1, None), (13, 2, 0, None), (41, 9, 3, 5.0)]
)
def test_omit_matches_reference_for_every_missing_count(
    kernel, rng, is_large_model, kind, p, n_classes, rank, df
):
    rule, covariances = rules.make_gaussian(rng, kind, p, n_classes, rank)
    weights = rng.uniform(0.5, 2, n_classes)
    biases = rng.normal(size=n_classes)
    if kind.startswith("shared") and not rank:
        weights = rules.make_linear(rule).adjustment.weights
    rule = rules.replace_adjustment(
        rule, weights=weights, biases=biases, temperature=0.7, degrees_of_freedom=df
    )
    model = rules.make_model(rule, priors=rng.uniform(1, 2, n_classes))
    missing_counts = rng.permutation(np.r_[np.arange(p + 1), np.ones(110, int)])
    Z = insert_missing_values(rng, rng.normal(size=(len(missing_counts), p)), missing_counts)

    n_observed = p - missing_counts[:, None]
    distances, log_dets = compute_marginals(Z, rule.means, covariances)
    distance_terms = weights * distances
    if df:
        distance_terms = (n_observed + df) * np.log1p(distance_terms / df)
    scores = np.log(model.priors) + biases * n_observed / p
    scores -= 0.35 * (distance_terms + log_dets - n_observed * np.log(weights))  # temperature / 2

    assert count_fallback_rows(model, Z) <= int(is_large_model)
    assert_allclose(model.squared_mahalanobis(Z, **OMIT), distances, rtol=1e-10, atol=1e-10)
    assert_allclose(model.scores(Z, **OMIT), scores, rtol=1e-10, atol=1e-10)
    assert_allclose(model.scores(Z[0], **OMIT), scores[0], rtol=1e-10, atol=1e-10)
    assert_allclose(model.predict_proba(Z, **OMIT), softmax(scores, axis=1), rtol=0, atol=1e-10)
    assert_array_equal(model.predict(Z, **OMIT), scores.argmax(1))
    explanation = model.explain(Z, **OMIT)
    assert_allclose(explanation.volume, -log_dets / 2, rtol=1e-10, atol=1e-10)
    assert_allclose(explanation.scores, scores, rtol=1e-10, atol=1e-10)
    float32_scores = model.astype(np.float32).scores(np.asfortranarray(Z, np.float32), **OMIT)
    assert float32_scores.dtype == np.float32
    assert_allclose(float32_scores, scores, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", rules.COVARIANCES)
@pytest.mark.parametrize("rank", [0, 3])
def test_compute_marginals_on_device_matches_reference(rng, kind, rank):
    rule, covariances = rules.make_gaussian(rng, kind, p=9, n_classes=4, rank=rank)
    Z = insert_missing_values(rng, rng.normal(size=(6, 9)), missing_counts=4)
    observed_columns = np.nonzero(~np.isnan(Z))[1].reshape(6, 5)
    device = xp.Device("device1")
    device_rule = rule.map_arrays(lambda array: xp.asarray(array, device=device))
    device_results = device_rule.compute_marginals(
        xp, xp.asarray(Z, device=device), xp.asarray(observed_columns, device=device)
    )
    actual = [np.from_dlpack(array.to_device(xp.Device("CPU_DEVICE"))) for array in device_results]
    assert_allclose(actual, compute_marginals(Z, rule.means, covariances), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("kind", ["dense", "shared dense", "shared low rank"])
def test_omit_is_accurate_for_ill_conditioned_covariances(kernel, rng, is_large_model, kind):
    # Imputing a value that the other columns determine makes the distance up to 1e10 times too
    # large, so subtracting its term afterwards would cause cancellation.
    rule, covariances = rules.make_gaussian(
        rng, kind, p=12, n_classes=3, condition=1e10, max_ratio=1e3
    )
    rows = rule.means[0] + rng.normal(size=(60, 12)) @ np.linalg.cholesky(covariances[0]).T
    Z = insert_missing_values(rng, rows, missing_counts=np.arange(60) % 12 + 1)
    model = rules.make_model(rule)
    distances, log_dets = compute_marginals(Z, rule.means, covariances)
    expected = -(distances + log_dets) / 2
    actual = model.scores(Z, **OMIT) - np.log(model.priors)
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    well_conditioned = np.isnan(Z).sum(1) >= 8  # rows with submatrices of at most 4 × 4
    assert_allclose(actual[well_conditioned], expected[well_conditioned], rtol=1e-8, atol=1e-8)
    assert_allclose(model.predict_proba(Z, **OMIT), softmax(actual, axis=1), rtol=0, atol=1e-9)
    assert_array_equal(model.predict(Z, **OMIT), actual.argmax(1))


def test_omit_is_accurate_when_near_duplicate_column_is_missing(kernel, rng):
    independent = rng.normal(size=(200, 6))
    X = np.c_[independent, independent[:, 0] + 1e-5 * rng.normal(size=200)]
    y = np.arange(200) % 2
    Z = np.c_[independent[:9], np.full(9, np.nan)]
    expected = gqda.fit(independent, y, "plugin").squared_mahalanobis(independent[:9])
    assert_allclose(gqda.fit(X, y, "plugin").squared_mahalanobis(Z, **OMIT), expected, rtol=1e-9)


def test_omit_falls_back_when_missing_count_exceeds_kernel_limit(rng):
    p = 4000
    diagonal = Diagonal(rng.uniform(1, 2, (1, p)))
    axes = np.linalg.qr(rng.normal(size=(p, 4)))[0].T.reshape(2, 2, p)
    template, _ = rules.make_gaussian(rng, "shared diagonal", p=4, n_classes=2, rank=2)
    directions = axes / np.sqrt(diagonal.variances)
    ratios = np.array([[9.0, 3], [5, 2]])
    structured = replace(
        template.covariances, shared=diagonal, directions=directions, ratios=ratios
    )
    rule = Gaussian(rng.normal(size=(2, p)) / 30, structured, template.adjustment)
    model = rules.make_model(rule)
    Z = insert_missing_values(rng, rng.normal(size=(3, p)), missing_counts=[p - 50, p - 1, p])
    assert count_fallback_rows(model, Z) == 2
    for z, actual in zip(Z[:2], model.log_density(Z, **OMIT)[:2], strict=True):
        observed_mask = ~np.isnan(z)
        for k in range(2):
            loadings = np.sqrt((ratios[k, :, None] - 1) * diagonal.variances) * axes[k]
            loadings = loadings[:, observed_mask]
            submatrix = np.diag(diagonal.variances[0, observed_mask]) + loadings.T @ loadings
            covariance = structured.scales[k] * submatrix
            normal = stats.multivariate_normal(rule.means[k, observed_mask], covariance)
            assert_allclose(actual[k], normal.logpdf(z[observed_mask]))
    Z[1, np.flatnonzero(~np.isnan(Z[1]))] = np.inf
    with pytest.raises(ValueError, match="infinity at row 1"):
        model.predict(Z, **OMIT)


@pytest.mark.parametrize(("p", "n_classes"), [(8, 2), (64, 5)], ids=["score_difference", "pruning"])
def test_omit_result_is_independent_of_other_rows_in_batch(kernel, rng, p, n_classes):
    rule, _ = rules.make_gaussian(rng, "dense", p, n_classes)
    model = rules.make_model(rule)
    rows = rng.normal(size=(3000, p))
    missing_counts = np.r_[rng.integers(0, 3, 1500), np.ones(1000, int), np.zeros(500, int)]
    Z = insert_missing_values(rng, rows, missing_counts)
    is_complete = missing_counts == 0
    atol = 1e-12 if kernel == "blas" else 0
    for predict in (model.predict, model.predict_proba):
        actual = predict(Z, workers=1, **OMIT)
        assert_allclose(actual[is_complete], predict(rows)[is_complete], rtol=0, atol=atol)
        expected = predict(Z[~is_complete], workers=2, **OMIT)
        assert_allclose(actual[~is_complete], expected, rtol=0, atol=atol)


def test_omit_matches_reference_with_excluded_columns(kernel, rng):
    active_columns = [1, 2, 5, 8]
    rule, _ = rules.make_gaussian(rng, "dense", p=4, n_classes=3)
    rule = rules.add_excluded_columns(rng, rule, active_columns, n_features=9)
    # The regressors of column 3 are columns 1 and 2, and that of column 4 is column 5.
    coefficients = rule.excluded_columns.coefficients * [[1, 0], [1, 0], [0, 1], [0, 0]]
    excluded_columns = replace(rule.excluded_columns, coefficients=coefficients)
    rule = replace(rule, excluded_columns=excluded_columns)
    model = rules.make_model(rule)
    Z = insert_missing_values(rng, rng.normal(size=(60, 9)), missing_counts=np.arange(60) % 10)
    Z[:, 0] *= 0  # the constant column is 0 or NaN

    # A dependent column is ignored if any of its regressors is missing.
    effective_rows = Z.copy()
    effective_rows[np.isnan(Z[:, [1, 2]]).any(1), 3] = np.nan
    effective_rows[np.isnan(Z[:, 5]), 4] = np.nan
    distances, log_dets = compute_marginals(effective_rows, rule.means, model.covariances)
    assert_allclose(model.squared_mahalanobis(Z, **OMIT), distances, rtol=1e-10, atol=1e-10)
    log_normalizers = (~np.isnan(effective_rows)).sum(1, keepdims=True) * np.log(2 * np.pi)
    log_densities = -(distances + log_dets + log_normalizers) / 2
    assert_allclose(model.log_density(Z, **OMIT), log_densities, rtol=0, atol=1e-9)
    active_model = rules.make_model(rule.drop_excluded_columns())
    active_scores = active_model.scores(Z[:, active_columns], **OMIT)
    assert_allclose(model.scores(Z, **OMIT), active_scores, rtol=0, atol=1e-12)
    assert (model.typicality(Z, **OMIT)[9::10] == 1).all()  # the rows with no observed value
    Z[7, 6] = np.inf
    with pytest.raises(ValueError, match="infinity at row 7, column 6"):
        model.predict(Z, **OMIT)


@pytest.mark.parametrize("method", ["auto", "plugin", "generalized"])
def test_omit_returns_priors_when_all_values_are_missing(clean_data, method):
    model = gqda.fit(*clean_data, method, priors=[1, 3])
    row = [None] * 3
    assert_allclose(model.predict_proba(row, **OMIT), [0.25, 0.75], rtol=1e-14)
    assert_array_equal(model.typicality(row, **OMIT), [1, 1])
    assert_array_equal(model.log_density(row, **OMIT), [0, 0])
    assert model.predict(row, **OMIT) == 1
    assert model.predict(row, [[0, 9], [1, 0]], **OMIT) == 0
    assert_array_equal(model.with_priors([1, 0]).predict_proba(row, **OMIT), [1, 0])


def test_omit_has_lower_error_than_mean_imputation_and_calibrated_typicality(rng):
    X, y = load_wine(return_X_y=True)
    model = gqda.fit(X[::2], y[::2])
    Z = insert_missing_values(rng, X[1::2].repeat(20, axis=0), missing_counts=6)
    y_true = y[1::2].repeat(20)
    imputed = np.where(np.isnan(Z), X[::2].mean(0), Z)
    assert (model.predict(Z, **OMIT) != y_true).mean() < (model.predict(imputed) != y_true).mean()

    X = rng.normal(size=(8000, 12)) @ rng.normal(size=(12, 12))
    y = np.arange(8000) % 2
    model = gqda.fit(X[:4000], y[:4000])
    for n_missing in (3, 11):
        Z = insert_missing_values(rng, X[4000:], n_missing)
        typicalities = model.typicality(Z, **OMIT)[:, 0]
        rejection_rates = [(typicalities < 0.05).mean(), (typicalities < 0.5).mean()]
        assert_allclose(rejection_rates, [0.05, 0.5], rtol=0.25)


@pytest.mark.parametrize("name", SCORING_METHODS)
def test_nan_policy_rejects_invalid_rows_values_and_models(kernel, clean_data, name):
    X, y = clean_data
    score_rows = getattr(gqda.fit(X, y, "plugin"), name)
    with pytest.raises(ValueError, match=r'row 1, column 2.*nan_policy="omit"'):
        score_rows([[0, 0, 0], [0, 0, np.nan]])
    for row in ([np.nan, np.inf, 0], [np.nan, -np.inf, np.nan], [0, np.inf, 0]):
        with pytest.raises(ValueError, match="infinity at row 1, column 1"):
            score_rows([[np.nan, 0, 0], row, row], **OMIT)
    with pytest.raises(ValueError, match="too far from the classes at row 0"):
        score_rows([[np.nan, 1e200, 0]], **OMIT)
    with pytest.raises(ValueError, match="nan_policy must be one of"):
        score_rows(X, nan_policy="propagate")
    for method in ("subgroup", "componentwise"):
        screening_model = gqda.fit(X, y, method, screen_size=2)
        with pytest.raises(ValueError, match="screening method"):
            getattr(screening_model, name)(X, **OMIT)


def test_omit_is_consistent_across_containers_dask_and_sklearn(rng, clean_data):
    X, y = clean_data
    model = gqda.fit(X, y)
    Z = insert_missing_values(rng, X[::10], missing_counts=np.arange(20) % 4)
    expected = model.predict_proba(Z, **OMIT)
    missing_mask = np.isnan(Z)
    containers = (
        np.ma.array(np.where(missing_mask, np.inf, Z), mask=missing_mask),
        np.where(missing_mask, None, Z).tolist(),
        pd.DataFrame(Z).astype("Float64"),
    )
    for rows in containers:
        assert_allclose(model.predict_proba(rows, **OMIT), expected)
    assert_allclose(model.predict_proba(Z.reshape(4, 5, 3), **OMIT), expected.reshape(4, 5, 2))
    assert model.explain(Z[:0], **OMIT).scores.shape == (0, 2)

    dask_rows = da.from_array(Z, chunks=7)
    assert_allclose(gqda.dask.predict_proba(model, dask_rows, **OMIT).compute(), expected)
    assert_array_equal(gqda.dask.predict(model, dask_rows, **OMIT).compute(), expected.argmax(1))

    estimator = QDAClassifier(**OMIT).fit(X, y)
    assert get_tags(estimator).input_tags.allow_nan
    assert_allclose(estimator.predict_proba(Z), expected)
    assert_array_equal(estimator.predict(Z), expected.argmax(1))


@pytest.mark.parametrize(
    "name",
    [
        "auto",
        pytest.param("awkward", id="constant_and_collinear_columns"),
        "single_rows",
        "generalized",
        "plugin",
    ],
)
def test_omit_matches_reference_for_version_1_models(rng, name):
    path = Path(__file__).parents[1] / "saved" / "v1" / "pickles" / f"model_{name}.pickle"
    model = pickle.loads(path.read_bytes()).astype(np.float64)
    p = model.means.shape[1]
    assert_allclose(model.predict_proba(np.full(p, np.nan), **OMIT), model.priors)
    rows = model.means.repeat(p, axis=0)
    Z = insert_missing_values(rng, rows, missing_counts=np.arange(3 * p) % p)
    distances, _ = compute_marginals(Z, model.means, model.covariances)
    assert_allclose(model.squared_mahalanobis(Z, **OMIT), distances, rtol=1e-6, atol=1e-6)
