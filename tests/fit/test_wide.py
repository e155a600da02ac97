"""Structured covariances from `fit`, and data with more features than rows."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import references
from support.interfaces import (
    assert_same_model,
    compute_error_rate,
    every_interface,
    merge_chunk_statistics,
    other_interfaces,
    take_true_class,
    update_in_chunks,
)

import gqda
from gqda._fit import summary

SCREENINGS = "subgroup", "componentwise"
each_wide_method = pytest.mark.parametrize("method", ["auto", *SCREENINGS])


def make_factor_classes(rng, n_rows, p, n_classes=3):
    """Return X, y and 600 test rows and labels, from a three-factor model for each class."""
    y = np.arange(n_rows + 600) % n_classes
    directions = rng.normal(size=(n_classes, 3, p)) * 3 / np.sqrt(p)
    X = np.einsum("ir,irj->ij", rng.normal(size=(len(y), 3)), directions[y])
    X += rng.normal(size=X.shape) + rng.normal(size=(n_classes, p))[y] * 3 / np.sqrt(p)
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def make_sparse_signal(rng, n_rows, p, shift=0.0, scale=1.0):
    """Return rows and labels of two classes that differ only in the first ten features."""
    X = rng.normal(size=(n_rows, p))
    y = np.arange(n_rows) % 2
    X[y == 1, :10] = X[y == 1, :10] * scale + shift
    return X, y


@pytest.fixture(
    scope="module",
    params=[(n, p, rank) for n, p in [(300, 20), (45, 30), (45, 120)] for rank in (0, 3, 17, None)],
    ids=str,
)
def factor_fit(request):
    """A model of each data shape and rank, with test rows and labels."""
    n, p, rank = request.param
    X, y, Z, y_true = make_factor_classes(np.random.default_rng(0), n, p)
    return gqda.fit(X, y, rank=rank), Z, y_true


@every_interface
@pytest.mark.parametrize("rank", [0, 1, 4])
def test_fit_respects_fixed_rank(rng, fit, rank):
    X, y, Z, y_true = make_factor_classes(rng, 300, 20)
    model = fit(X, y, rank=rank)
    assert model.rank == rank
    assert compute_error_rate(model, Z, y_true) < 0.2
    # All but 2·rank generalized eigenvalues of two classes equal the ratio of their scales.
    ratios = np.linalg.eigvals(np.linalg.solve(*model.covariances[:2])).real
    assert np.isclose(ratios, np.median(ratios), rtol=1e-6).sum() >= 20 - 2 * rank


@pytest.mark.parametrize("p", [30, 120])
def test_fit_rank_above_class_size_has_no_effect(rng, p):
    X, y, Z, _ = make_factor_classes(rng, 45, p)
    sufficient_rank_model, excess_rank_model = (gqda.fit(X, y, rank=rank) for rank in (15, 25))
    assert excess_rank_model.rank <= 25
    assert_same_model(excess_rank_model, sufficient_rank_model, Z)


@pytest.mark.parametrize(("n", "p"), [(300, 20), (45, 120)])
@pytest.mark.parametrize("excess", [0, 1000])
def test_fit_rank_of_n_features_or_more_is_dense(rng, n, p, excess):
    assert gqda.fit(*make_factor_classes(rng, n, p)[:2], rank=p + excess).rank is None


@pytest.mark.parametrize("rank", [-1, 1.5, "3"])
def test_fit_raises_on_invalid_rank(clean_data, rank):
    with pytest.raises((TypeError, ValueError), match="rank"):
        gqda.fit(*clean_data, rank=rank)


@pytest.mark.parametrize("method", references.FIXED_METHODS)
def test_fixed_rules_reject_rank(clean_data, method):
    assert gqda.fit(*clean_data, method).rank is None
    with pytest.raises(ValueError, match="rank does not apply"):
        gqda.fit(*clean_data, method, rank=1)


def test_auto_selects_low_rank_without_accuracy_loss(rng):
    X, y, Z, y_true = make_factor_classes(rng, 2000, 100, 40)
    model = gqda.fit(X, y)
    assert model.rank < 20
    dense_error_rate = compute_error_rate(gqda.fit(X, y, rank=100), Z, y_true)
    assert compute_error_rate(model, Z, y_true) < dense_error_rate + 0.015


def test_structured_model_matches_dense_reference(factor_fit):
    model, Z, _ = factor_fit
    expected = references.compute_distances(Z, model.means, model.covariances)
    assert_allclose(model.squared_mahalanobis(Z), expected, rtol=1e-8)
    assert_allclose(model.log_dets, np.linalg.slogdet(model.covariances)[1], atol=1e-8)
    assert_allclose(model.explain(Z).scores, model.scores(Z), atol=1e-8)
    assert_array_equal(model.predict(Z), model.scores(Z).argmax(1))


def test_structured_model_round_trips_save_and_pickle(factor_fit, tmp_path):
    model, Z, _ = factor_fit
    model.save(tmp_path / "model.npz")
    for restored in (gqda.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert restored.rank == model.rank
        assert_array_equal(restored.scores(Z), model.scores(Z))
        assert_array_equal(restored.typicality(Z), model.typicality(Z))


def test_structured_model_float32_matches_float64(factor_fit):
    model, Z, _ = factor_fit
    probabilities = model.astype(np.float32).predict_proba(Z.astype(np.float32))
    assert probabilities.dtype == np.float32
    assert_allclose(probabilities, model.predict_proba(Z), atol=1e-3)


@pytest.mark.parametrize("method", SCREENINGS)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_wide_screening_matches_dense_reference(rng, method, n_classes):
    X, y, Z, _ = make_factor_classes(rng, 14 * n_classes, 61, n_classes)
    model = gqda.fit(X, y, method, screen_size=4)
    priors = np.ones(n_classes)
    expected = references.compute_screening_scores(Z[:6], X, y, method, 4, "asymptotic", priors)
    assert_allclose(model.scores(Z[:6]), expected, atol=1e-9)
    assert_allclose(model.covariances, [np.cov(X[y == k].T) for k in model.classes], atol=1e-12)


@other_interfaces
@each_wide_method
def test_wide_fit_is_equal_across_interfaces(rng, fit, method):
    X, y, Z, _ = make_factor_classes(rng, 60, 200)
    assert_same_model(fit(X, y, method=method), gqda.fit(X, y, method), Z)


@each_wide_method
def test_wide_fit_is_invariant_to_chunking_and_order(rng, method):
    X, y, Z, _ = make_factor_classes(rng, 60, 200)
    order = rng.permutation(60)
    expected = gqda.fit(X, y, method)
    for compute_statistics in (update_in_chunks, merge_chunk_statistics):
        assert_same_model(
            compute_statistics(X[order], y[order], n_chunks=60).fit(method), expected, Z
        )


@every_interface
@each_wide_method
def test_wide_fit_allocates_no_square_matrix(rng, fit, method):
    p = 5000
    X, y = make_sparse_signal(rng, 30, p, shift=3)
    tracemalloc.start()
    try:
        pickle.loads(pickle.dumps(fit(X, y, method=method))).predict_proba(X)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * p * p / 4


@each_wide_method
def test_wide_covariances_raise_above_size_limit(rng, method):
    X, y = make_sparse_signal(rng, 20, 40_000, shift=10)
    model = gqda.fit(X, y, method)
    with pytest.raises(ValueError, match=r"40,?000"):
        model.covariances  # noqa: B018
    assert compute_error_rate(model, X, y) == 0


@pytest.mark.parametrize(
    ("n", "difference"), [(80, {"shift": 1.2}), (160, {"scale": 3})], ids=["means", "variances"]
)
def test_auto_selects_informative_features(rng, n, difference):
    (X, y), (Z, y_true) = (make_sparse_signal(rng, rows, 2000, **difference) for rows in (n, 1000))
    model = gqda.fit(X, y)
    oracle = gqda.fit(X[:, :10], y)
    assert (
        compute_error_rate(model, Z, y_true) < compute_error_rate(oracle, Z[:, :10], y_true) + 0.05
    )
    assert model.leave_one_out_error == pytest.approx(
        compute_error_rate(model, Z, y_true), abs=0.08
    )


def test_auto_unselected_feature_affects_only_typicality(rng):
    (X, y), (Z, y_true) = (make_sparse_signal(rng, rows, 2000, shift=1.5) for rows in (80, 1000))
    model = gqda.fit(X, y)
    Z_outlier = Z.copy()
    mean_differences = np.abs(X[::2].mean(0) - X[1::2].mean(0))
    std_ratios = X[::2].std(0) / X[1::2].std(0)
    Z_outlier[:, np.argmin(mean_differences + np.abs(np.log(std_ratios)))] = 1000
    assert_allclose(model.predict_proba(Z_outlier), model.predict_proba(Z), atol=1e-12)
    assert model.typicality(Z_outlier).max() < 0.01
    assert np.mean(take_true_class(model.typicality(Z), y_true) < 0.01) < 0.03


@pytest.mark.parametrize(("n", "p"), [(40, 2000), (300, 100)])
def test_auto_estimates_chance_error_on_noise(rng, n, p):
    models = [gqda.fit(*make_sparse_signal(rng, n, p)) for _ in range(8)]
    Z = rng.normal(size=(200, p))
    assert np.mean([model.leave_one_out_error for model in models]) > 0.4
    assert np.mean([model.predict_proba(Z).max(1) for model in models]) < 0.65


@pytest.mark.parametrize("max_entries", [3 * 20**2 - 1, 20**2 - 1], ids=["pooled", "variances"])
def test_statistics_without_class_covariances_is_invariant_to_chunking(
    rng, monkeypatch, max_entries
):
    monkeypatch.setattr(summary, "_MAX_COVARIANCE_ENTRIES", max_entries)
    X, y, Z, y_true = make_factor_classes(rng, 3000, 20)
    single_chunk = update_in_chunks(X, y, n_chunks=1, sample_size=300)
    order = np.argsort(y, kind="stable")
    with pytest.raises(ValueError, match="no covariance for each class"):
        single_chunk.fit("plugin")
    expected = single_chunk.fit()
    plugin_error_rate = compute_error_rate(gqda.fit(X, y, "plugin"), Z, y_true)
    assert compute_error_rate(expected, Z, y_true) < plugin_error_rate + 0.03
    for compute_statistics in (update_in_chunks, merge_chunk_statistics):
        for n_chunks in (2, 40):
            model = compute_statistics(X[order], y[order], n_chunks=n_chunks, sample_size=300).fit()
            assert_same_model(model, expected, Z)
