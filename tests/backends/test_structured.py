"""The kernels for structured and diagonal covariances, excluded columns and factored scatters."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax
from support import references, rules

import gqda
from gqda._backends.cpu import layout, screening
from gqda._backends.cpu.batches import PROBABILITIES, SCORES
from gqda._rules.adjustments import Calibrated
from gqda._rules.covariances import Dense, Diagonal
from gqda._rules.gaussian import Gaussian
from gqda._rules.structured import Structured, find_center_classes

NON_DENSE_KINDS = rules.COVARIANCES[1:]
STRUCTURED_KINDS = rules.COVARIANCES[2:]
PRECISIONS = [(np.float64, 1e-12), (np.float32, 3e-5)]


@pytest.fixture
def no_dense_packing(monkeypatch):
    """Disable dense packing of small models, so that the kernel of their covariance type runs."""
    monkeypatch.setattr(layout, "MAX_DENSE_ENTRIES", 0)
    monkeypatch.setattr(screening, "MAX_DENSE_ENTRIES", 0)
    monkeypatch.setattr(screening, "_MAX_SIZE_RATIO", 0)
    monkeypatch.setattr("gqda._rules.structured._MAX_FLOAT32_DENSE_ENTRIES", 0)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", NON_DENSE_KINDS)
def test_scores_match_reference_at_tile_and_depth_block_boundaries(
    kernel, no_dense_packing, rng, kind
):
    for p in [1, 2, 3, 7, 8, 9, 16, 17, 33, 128, 129, 256, 257, 515]:
        rule, matrices = rules.make_gaussian(rng, kind, p, 3, condition=2, max_ratio=4)
        Z = references.draw_rows(rng, rule.means, matrices, 401)[0].astype(np.float32)
        expected = references.compute_optimal_scores(Z, rule.means, matrices)
        for dtype, tolerance in PRECISIONS:
            model = rules.make_model(rule).astype(dtype)
            for n_rows in [1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 25, 33, 48, 49, 96, 97, 193, 401]:
                rows = np.array(Z[:n_rows], dtype, order="CF"[n_rows % 2])
                assert np.abs(model.scores(rows) - expected[:n_rows]).max() < tolerance * p


@pytest.mark.parametrize(
    ("n_classes", "rank"), [(2, 0), (8, 0), (9, 1), (2, 12), (384, 0), (385, 0), (97, 4), (400, 3)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_predictions_match_reference_at_panel_boundaries(
    kernel, no_dense_packing, rng, n_classes, rank, dtype, tolerance
):
    rule, matrices = rules.make_gaussian(rng, "shared dense", 12, n_classes, rank)
    Z = references.draw_rows(rng, rule.means, matrices, 101)[0]
    model = rules.make_model(rule).astype(dtype)
    scores = references.compute_optimal_scores(Z, rule.means, matrices)
    for n_rows in (1, 3, 101):
        rows = Z[:n_rows]
        expected = log_softmax(scores[:n_rows], axis=1)
        actual = model.predict_log_proba(rows)
        assert_allclose(actual, expected, rtol=tolerance, atol=10 * tolerance)
        assert_array_equal(model.predict(rows), model.scores(rows).argmax(1))


@pytest.mark.parametrize("kind", STRUCTURED_KINDS)
@pytest.mark.parametrize(
    ("condition", "max_ratio"), [(1e2, 1e2), (1e10, 10), (10, 1e8), (1e4, 1e4)]
)
@pytest.mark.parametrize("separation", [1, 2e3, 1e9])
def test_structured_distances_match_mpmath_within_documented_bound(
    kernel, no_dense_packing, rng, kind, condition, max_ratio, separation
):
    # The bound is in docs/contributing.md. Only a dense shared covariance's condition enters it.
    p = 9
    rule, matrices = rules.make_gaussian(
        rng, kind, p, 4, rank=3, condition=condition, separation=separation, max_ratio=max_ratio
    )
    structured = rule.covariances
    model = rules.make_model(rule)
    Z = references.draw_rows(rng, rule.means, matrices, 8)[0]
    shared_matrix = structured.shared.to_matrices()[0]
    effective_condition = condition if kind == "shared dense" else 1
    for k, center_class in enumerate(structured.center_classes):
        expected = references.compute_exact_distances(Z, rule.means[k], matrices[k])[0]
        center_distances = references.compute_distances(
            [*Z, rule.means[k]], rule.means[center_class, None], shared_matrix[None]
        )
        row_distances = center_distances[:-1, 0]
        mean_distance = center_distances[-1, 0]
        term_magnitudes = (row_distances + mean_distance) / structured.scales[k]
        bounds = 1e-14 * term_magnitudes + 1e-15 * effective_condition * max_ratio * expected
        assert (np.abs(model.squared_mahalanobis(Z)[:, k] - expected) < bounds).all()
        assert abs(model.squared_mahalanobis(Z[0])[k] - expected[0]) < bounds[0]
        assert mean_distance <= 1e6 * p * structured.scales[k]


@pytest.mark.parametrize("kind", NON_DENSE_KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
@pytest.mark.parametrize("separation", [10, 1e3, 1e7])
def test_distances_keep_precision_for_distant_clusters_of_classes(
    kernel, no_dense_packing, rng, kind, dtype, tolerance, separation
):
    rule, matrices = rules.make_gaussian(rng, kind, 20, 9)
    means = rule.means + separation * rng.normal(size=(3, 20))[np.arange(9) % 3]
    rule = replace(rule, means=means)
    if kind != "diagonal":
        structured = rule.covariances
        center_classes = find_center_classes(structured.shared, structured.scales, means, 1e5)
        rule = replace(rule, covariances=replace(structured, center_classes=center_classes))
    Z = references.draw_rows(rng, means, matrices, 50)[0]
    model = rules.make_model(rule).astype(dtype)
    expected = references.compute_distances(Z, means, matrices)
    for n_rows in (2, 50):
        assert_allclose(model.squared_mahalanobis(Z[:n_rows]), expected[:n_rows], rtol=tolerance)


@pytest.mark.parametrize("kind", NON_DENSE_KINDS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_distances_are_non_negative(kernel, no_dense_packing, rng, kind, dtype):
    rule = rules.make_gaussian(rng, kind, 20, 40, separation=10)[0]
    distances = rules.make_model(rule).astype(dtype).squared_mahalanobis(rule.means)
    assert distances.min() >= 0
    assert distances.diagonal().max() < 1e4 * np.finfo(dtype).eps


def iter_rule_variants(rng):
    """Yield rules of 300 features: non-dense, linear, and dense with excluded columns."""
    for kind in NON_DENSE_KINDS:
        yield rules.make_gaussian(rng, kind, 300, 4)[0]
    yield rules.make_linear(rules.make_gaussian(rng, "shared diagonal", 300, 4, rank=0)[0])
    for excluded in ([0, 150, 299], [0, *range(100, 200), 299], np.arange(300) % 10 != 1):
        active_columns = np.delete(np.arange(300), excluded)
        rule = rules.make_gaussian(rng, "dense", len(active_columns), 4)[0]
        yield rules.add_excluded_columns(rng, rule, active_columns, 300)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_scoring_rejects_non_finite_values_and_overflow(kernel, rng, dtype):
    Z = rng.normal(size=(130, 300))
    for rule in iter_rule_variants(rng):
        model = rules.make_model(rule).astype(dtype)
        for value, column in [(np.nan, 0), (np.inf, 150), (-np.inf, 299), (np.inf, 11)]:
            for n_rows, order, input_dtype in [(130, "C", "f8"), (130, "F", "f4"), (2, "C", "f4")]:
                invalid_rows = np.array(Z[:n_rows], input_dtype, order=order)
                invalid_rows[n_rows - 1, column] = value
                for method in (model.predict, model.predict_proba, model.squared_mahalanobis):
                    with pytest.raises(ValueError, match=f"row {n_rows - 1}, column {column}"):
                        method(invalid_rows)
        with pytest.raises(ValueError, match="too far"):
            model.scores(Z * 1e200)


def test_scoring_is_independent_of_strides_workers_and_other_rows(kernel, rng):
    Z = rng.normal(size=(2500, 300))
    strided_rows = np.zeros((5000, 600))[::-2, ::-2]
    strided_rows[...] = Z
    for rule in iter_rule_variants(rng):
        model = rules.make_model(rule)
        expected = model.predict_log_proba(Z, workers=1)
        atol = 1e-11 if kernel == "blas" else 0  # BLAS's rounding depends on the block shape
        for rows in (Z, np.asfortranarray(Z), strided_rows):
            assert_allclose(model.predict_log_proba(rows, workers=3), expected, rtol=0, atol=atol)
        assert_allclose(model.predict_log_proba(Z[5:9]), expected[5:9], rtol=0, atol=atol)


@given(
    kind=st.sampled_from(NON_DENSE_KINDS),
    p=st.integers(1, 40),
    n_classes=st.integers(2, 12),
    rank=st.integers(0, 12),
    n_rows=st.integers(1, 60),
    seed=st.integers(0, 2**32),
)
def test_non_dense_model_matches_dense_model_for_any_shape(
    no_dense_packing, kind, p, n_classes, rank, n_rows, seed
):
    rng = np.random.default_rng(seed)
    rule, matrices = rules.make_gaussian(rng, kind, p, n_classes, rank)
    priors = rng.uniform(size=n_classes)
    Z = rng.normal(size=(n_rows, p))
    model = rules.make_model(rule, priors)
    dense_model = gqda.Model.from_parameters(rule.means, matrices, priors)
    assert_allclose(model.covariances, matrices, atol=1e-12)
    assert_allclose(model.log_dets, dense_model.log_dets, atol=1e-11)
    assert_allclose(model.scores(Z), dense_model.scores(Z), rtol=1e-11, atol=1e-11)
    assert_allclose(model.typicality(Z), dense_model.typicality(Z), atol=1e-6)


# The linear form


@pytest.mark.parametrize("kind", STRUCTURED_KINDS)
@pytest.mark.parametrize("n_classes", [2, 11])
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_linear_form_matches_full_scores(kernel, rng, kind, n_classes, dtype, tolerance):
    rule, matrices = rules.make_gaussian(rng, kind, 30, n_classes, rank=0)
    model = rules.make_model(rules.make_linear(rule), priors=np.arange(n_classes) + 1.0)
    Z = references.draw_rows(rng, rule.means, matrices, 100)[0]
    scores = model.scores(Z)
    model = model.astype(dtype)
    for n_rows in (1, 100):
        rows = Z[:n_rows]
        rowwise = {"rowwise"} if n_rows <= 3 and kernel != "blas" else set()
        assert rules.get_fast_paths(model, rows, PROBABILITIES) == {"linear form"} | rowwise
        expected = softmax(scores[:n_rows], axis=1)
        assert_allclose(model.predict_proba(rows), expected, rtol=0, atol=tolerance)
        assert_array_equal(model.predict(rows), scores[:n_rows].argmax(1))
    assert not rules.get_fast_paths(model, Z, SCORES)


def test_linear_form_requires_equal_slopes_gaussian_tails_one_center_and_rank_0(rng):
    rule = rules.make_linear(rules.make_gaussian(rng, "shared dense", 30, 5, rank=0)[0])
    Z = rng.normal(size=(9, 30))
    for ineligible_rule in (
        rules.replace_adjustment(rule, weights=rule.scales * [1, 1, 1, 1, 1 + 1e-12]),
        rules.replace_adjustment(rule, degrees_of_freedom=9.0),
        replace(rule, covariances=replace(rule.covariances, center_classes=[0, 0, 0, 3, 3])),
        rules.make_linear(rules.make_gaussian(rng, "shared dense", 30, 5, rank=1)[0]),
    ):
        assert not rules.get_fast_paths(rules.make_model(ineligible_rule), Z)


def test_linear_form_is_correct_or_raises_for_extreme_values(kernel):
    model = gqda.Model.from_parameters([[0, 0], [1, 0], [0, 1]], [np.eye(2)] * 3)
    assert_array_equal(model.predict([[1e100, 9e99], [9e99, 1e100], [-1e100, -1e100]]), [1, 2, 0])
    with pytest.raises(ValueError, match="too far"):
        model.predict([[1e100, 1e100]])


def test_from_parameters_shares_identical_covariances(rng):
    means, covariances = references.make_gaussians(rng, 30, 6)
    covariances[:] = covariances[0]
    model = gqda.Model.from_parameters(means, covariances)
    Z = rng.normal(size=(50, 30))
    assert model.rank == 0
    assert rules.get_fast_paths(model, Z) == {"linear form"}
    assert_array_equal(model.covariances, covariances)
    expected = references.compute_optimal_scores(Z, means, covariances)
    assert_allclose(model.scores(Z), expected, rtol=1e-13)
    covariances[5, 0, 0] += 1e-9
    assert gqda.Model.from_parameters(means, covariances).rank is None


# Selection of the representation


@pytest.mark.parametrize(
    ("kind", "p", "n_classes", "rank", "is_dense"),
    [
        ("shared dense", 4, 3, 2, True),
        ("shared dense", 60, 5, 40, True),
        ("shared dense", 60, 5, 4, False),
        ("shared low rank", 200, 2, 4, False),
    ],
)
def test_layout_selects_fastest_representation(rng, kind, p, n_classes, rank, is_dense):
    rule = rules.make_gaussian(rng, kind, p, n_classes, rank)[0]
    selected = layout.select_fastest_representation(rule.covariances, rule.means, n_classes)
    assert isinstance(selected, Dense) == is_dense
    assert rules.make_model(rule).rank == rank


def test_two_class_structured_model_uses_quadratic_form(kernel, rng):
    rule, matrices = rules.make_gaussian(rng, "shared dense", 40, 2, rank=10)
    model = rules.make_model(rule)
    Z = rng.normal(size=(9, 40))
    assert rules.get_fast_paths(model, Z) == (set() if kernel == "blas" else {"quadratic forms"})
    expected = log_softmax(references.compute_optimal_scores(Z, rule.means, matrices), axis=1)
    assert_allclose(model.predict_log_proba(Z), expected, atol=1e-10)


def test_astype_float32_packs_densely_or_raises_if_cancellation_is_large(rng, monkeypatch):
    rule, matrices = rules.make_gaussian(rng, "shared diagonal", 40, 5, max_ratio=1e5)
    Z = references.draw_rows(rng, rule.means, matrices, 100)[0]
    model = rules.make_model(rule)
    expected = references.compute_distances(Z, rule.means, matrices)
    assert_allclose(model.astype(np.float32).squared_mahalanobis(Z), expected, rtol=1e-4)
    monkeypatch.setattr("gqda._rules.structured._MAX_FLOAT32_DENSE_ENTRIES", 0)
    with pytest.raises(ValueError, match="too ill-conditioned for float32"):
        model.astype(np.float32)


@pytest.mark.parametrize("scale", [1e-35, 1e35])
def test_astype_float32_rejects_extreme_scales(rng, scale):
    rule = rules.make_gaussian(rng, "shared diagonal", 40, 5, rank=0)[0]
    structured = replace(rule.covariances, scales=scale * rule.covariances.scales)
    for covariances in (structured, Diagonal(np.full((5, 40), scale))):
        with pytest.raises(ValueError, match="too large or too small"):
            rules.make_model(replace(rule, covariances=covariances)).astype(np.float32)


# Excluded columns


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("active_columns", "n_features"),
    [([4], 9), ([*range(1, 32), *range(34, 70)], 71), (range(0, 130, 2), 130), ([3, 4, 900], 999)],
)
@pytest.mark.parametrize("kind", ["dense", "shared dense"])
def test_scores_ignore_excluded_columns(kernel, rng, dtype, active_columns, n_features, kind):
    rule = rules.make_gaussian(rng, kind, len(active_columns), 3)[0]
    active_model = rules.make_model(rule).astype(dtype)
    full_rule = rules.add_excluded_columns(rng, rule, active_columns, n_features)
    full_model = rules.make_model(full_rule).astype(dtype)
    for input_dtype in (np.float64, np.float32):
        Z = np.full((250, n_features), np.finfo(input_dtype).max)
        Z[:, active_columns] = rng.normal(size=(250, len(active_columns)))
        for rows in (Z, np.asfortranarray(Z), Z[::-3], Z[:1], np.asfortranarray(Z)[:3]):
            zero_filled_rows = np.where(np.abs(rows) < 10, rows, 0)
            assert_array_equal(full_model.scores(rows), full_model.scores(zero_filled_rows))
            expected = active_model.scores(rows[:, active_columns])
            assert_allclose(full_model.scores(rows), expected, rtol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("n_classes", "fast_path"), [(2, "quadratic forms"), (9, "pruning")])
@pytest.mark.parametrize("p", [80, 200])  # zero-padded weights, and copied active columns
def test_fast_paths_support_excluded_columns(kernel, rng, n_classes, fast_path, p):
    rule, matrices = rules.make_gaussian(rng, "dense", 77, n_classes, condition=3, separation=12)
    active_columns = np.delete(np.arange(80), [0, 40, 41])
    Z = np.zeros((900, p))
    Z[:, active_columns] = references.draw_rows(rng, rule.means, matrices, 900)[0]
    model = rules.make_model(rules.add_excluded_columns(rng, rule, active_columns, p))
    copies_columns = type(model._predictor.scorer).__name__ == "ColumnSubsetScorer"
    assert copies_columns == (p == 200 or kernel == "blas")
    for rows in (Z, np.asfortranarray(Z)):
        assert rules.get_fast_paths(model, rows) == (set() if kernel == "blas" else {fast_path})
        assert_array_equal(model.predict(rows), model.scores(rows).argmax(1))
        invalid_rows = rows.copy("K")
        invalid_rows[800, 40] = np.inf
        with pytest.raises(ValueError, match="row 800, column 40"):
            model.predict(invalid_rows)


def test_squared_mahalanobis_includes_excluded_columns(rng):
    rule = rules.make_gaussian(rng, "shared dense", 6, 3)[0]
    rule = rules.add_excluded_columns(rng, rule, range(2, 8), 11)
    model = rules.make_model(rule)
    Z = rng.normal(size=(20, 11))
    Z[:, 0] = 0  # the constant column's value
    expected = references.compute_distances(Z, rule.means, model.covariances)
    assert_allclose(model.squared_mahalanobis(Z), expected)


# Factored scatters


@pytest.mark.parametrize(("screen_size", "rank"), [(1, 3), (3, 8), (4, 17), (9, 16), (14, 33)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-3)])
def test_factored_scatters_match_dense_scatters(
    kernel, rng, monkeypatch, screen_size, rank, dtype, tolerance
):
    rule = rules.make_screening(rng, "componentwise", 50, 3, screen_size, rank)
    Z = rng.normal(size=(37, 50))
    dense_model = rules.make_model(rule).astype(dtype)
    monkeypatch.setattr(screening, "MAX_DENSE_ENTRIES", 0)
    monkeypatch.setattr(screening, "_MAX_SIZE_RATIO", 0)
    monkeypatch.setattr(type(rule.scatters), "to_matrices", None)
    factored_model = rules.make_model(rule).astype(dtype)
    for rows in (Z, Z[:1]):
        actual = factored_model.scores(rows)
        assert_allclose(actual, dense_model.scores(rows), rtol=tolerance, atol=tolerance)
    assert_array_equal(factored_model.explain(Z).features, dense_model.explain(Z).features)


def test_factored_scatters_raise_for_singular_submatrix(no_dense_packing, rng):
    rule = rules.make_screening(rng, "componentwise", 50, 2, size=6, rank=4)
    with pytest.raises(gqda.SingularCovarianceError, match="features chosen for row 0"):
        rules.make_model(rule).predict(rng.normal(size=(5, 50)))


# Memory use


def iter_wide_rules(rng, p):
    """Yield two-class rules of `p` features, each of a type that stores no (p, p) matrix."""

    def make_structured(shared, n_classes, rank):
        basis = np.linalg.qr(rng.normal(size=(p, n_classes * rank)))[0]
        directions = basis.T.reshape(n_classes, rank, p)
        ratios = np.full((n_classes, rank), 9.0)
        return Structured(shared, np.ones(n_classes), directions, ratios, [0] * n_classes)

    means = rng.normal(size=(2, p)) / 50
    adjustment = Calibrated.make_identity(2)
    low_rank = make_structured(Diagonal(np.ones((1, p))), n_classes=1, rank=8)
    yield Gaussian(means, make_structured(low_rank, n_classes=2, rank=4), adjustment)
    yield Gaussian(means, Diagonal(rng.uniform(0.9, 1.1, (2, p))), adjustment)
    dense_rule = rules.make_gaussian(rng, "dense", 30, 2)[0]
    yield rules.add_excluded_columns(rng, dense_rule, range(0, 30_000, 1000), p)
    for method in ("subgroup", "componentwise"):
        yield rules.make_screening(rng, method, p, 2, size=6, rank=20)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
def test_peak_memory_is_bounded_for_many_features(kernel, rng, dtype, tolerance):
    Z = rng.normal(size=(60, 50_000))
    for rule in iter_wide_rules(rng, 50_000):

        def check_scores(rule=rule):
            model = rules.make_model(rule).astype(dtype)
            scores = model.scores(Z, workers=1)
            expected = rule.compute_scores(np, Z[:3], np.log(model.priors))
            assert_allclose(scores[:3], expected, rtol=tolerance, atol=tolerance)

        assert measure_peak_bytes(check_scores) < 40e6


@pytest.mark.parametrize("separation", [1, 1e9])
def test_peak_memory_is_bounded_for_many_classes(rng, separation):
    n_classes = 50_000
    p = 4
    means = separation * rng.normal(size=(n_classes, p))
    ones = np.ones(n_classes)
    shared = Diagonal(np.ones((1, p)))
    directions = np.empty((n_classes, 0, p))
    ratios = np.empty((n_classes, 0))
    center_classes = find_center_classes(shared, ones, means, 1e6)
    structured = Structured(shared, ones, directions, ratios, center_classes)
    Z = means[:100] + 0.5
    nearest_classes = [((means - row) ** 2).sum(1).argmin() for row in Z]

    def check_labels():
        model = rules.make_model(Gaussian(means, structured, Calibrated(ones, 0 * ones)))
        assert_array_equal(model.predict(Z, workers=1), nearest_classes)

    assert measure_peak_bytes(check_labels) < 60e6
