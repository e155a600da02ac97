"""The held-out scores that auto compares and calibrates, against refits in plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax
from support import references

import gqda
from gqda._fit.preprocessing.pipeline import prepare_training_sets
from gqda._fit.selection.candidates import CLASS_VARIANCE_TARGET, SHARED_TARGETS, Candidate
from gqda._fit.selection.covariances import build_covariances
from gqda._fit.selection.cross_validation import Validation
from gqda._runtime import dispatch

N_ROWS = 22
N_CLASSES = 3
ALL_ROWS = np.ones(N_ROWS, bool)

feature_counts = pytest.mark.parametrize("p", [4, 12, 30], ids=["tall", "small classes", "wide"])
targets = pytest.mark.parametrize("target", SHARED_TARGETS)
blends = pytest.mark.parametrize(("shrinkage", "pooling"), [(1e-3, 0), (0.2, 0.4), (0.1, 1)])


def make_training_set(rng, p, has_groups=False):
    """Draw distinct weighted rows. Four occur twice, and must be held out with their copies."""
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, p, N_CLASSES), N_ROWS)
    indices = np.r_[:N_ROWS, :4]
    X = X[indices] * np.arange(1, p + 1)
    weights = rng.uniform(0.5, 2, len(indices))
    groups = indices // 2 if has_groups else None
    statistics = gqda.Statistics().update(X, y[indices], weights, groups=groups)
    (data,) = prepare_training_sets(statistics._flush_summary())
    assert len(data.rows) == N_ROWS
    return data


def compute_class_moments(data, mask, renormalize=True):
    """Compute the class means and covariances of the rows in `mask`.

    Unless `renormalize`, the covariances keep the divisors of all rows.
    """
    means = []
    covariances = []
    for k in range(N_CLASSES):
        rows = data.rows[mask & (data.codes == k)]
        weights = data.fractions[mask & (data.codes == k)]
        means.append(np.average(rows, 0, weights))
        residuals = rows - means[k]
        divisor = weights.sum() if renormalize else 1
        covariances.append(residuals.T * weights @ residuals / divisor)
    return np.array(means), np.array(covariances)


def compute_target_and_levels(data, mask, target, pooling):
    """Compute the (p, p) diagonal target and the (K,) class levels of the rows in `mask`."""
    variances = np.diagonal(compute_class_moments(data, mask)[1], axis1=1, axis2=2)
    if target == "ranges":
        diagonal = np.ptp(data.rows[mask], axis=0) ** 2
    else:
        diagonal = data.proportions @ variances
    levels = (variances / diagonal).mean(1)
    mean_level = data.proportions @ levels
    return np.diag(diagonal * mean_level), (1 - pooling) * levels / mean_level + pooling


def shrink_covariance(data, S, T, level, k, shrinkage, pooling):
    """Compute Σₖ, as the manual states it, from the covariances `S` and the target `T`.

    Also returns its shared term.
    """
    pooled = np.tensordot(data.proportions, S, 1)
    shared = level * ((1 - shrinkage) * pooling * pooled + shrinkage * T)
    return (1 - shrinkage) * (1 - pooling) * S[k] + shared, shared


def truncate_covariance(covariance, shared, rank):
    """Average all but `rank` eigenvalues of `covariance` relative to `shared`; none for None."""
    if rank is None:
        return covariance
    factor = np.linalg.cholesky(shared)
    values, vectors = np.linalg.eigh(np.linalg.solve(factor, np.linalg.solve(factor, covariance).T))
    values[: len(values) - rank] = values[: len(values) - rank].mean()
    return (factor @ vectors * values) @ (factor @ vectors).T


def compute_inflation(data, mask, k):
    """Compute 1 + the variance of class k's mean over the rows in `mask`, relative to a row's."""
    weights = data.fractions[mask & (data.codes == k)]
    return 1 + (weights**2).sum() / weights.sum() ** 2


def compute_squared_distance(row, mean, covariance):
    return (row - mean) @ np.linalg.solve(covariance, row - mean)


@feature_counts
@targets
@pytest.mark.parametrize("pooling", [0, 0.3, 1])
@pytest.mark.parametrize("shrinkage", [1e-6, 0.3, 1])
def test_leave_one_out_scores_match_refit(kernel, rng, p, target, pooling, shrinkage):
    data = make_training_set(rng, p)
    candidate = Candidate.from_shrinkage(target, shrinkage, pooling)
    scores = Validation(data, N_ROWS).compute_scores([candidate]).select(0)
    T, levels = compute_target_and_levels(data, ALL_ROWS, target, pooling)
    _, full_S = compute_class_moments(data, ALL_ROWS)
    for i, k in np.ndindex(N_ROWS, N_CLASSES):
        mask = np.arange(N_ROWS) != i
        means, S = compute_class_moments(data, mask, renormalize=False)
        full, shared = shrink_covariance(data, full_S, T, levels[k], k, shrinkage, pooling)
        downdated, _ = shrink_covariance(data, S, T, levels[k], k, shrinkage, pooling)
        distance = compute_squared_distance(data.rows[i], means[k], downdated)
        log_det = np.linalg.slogdet(full)[1]
        log_det += np.exp(np.linalg.slogdet(downdated)[1] - log_det) - 1  # to first order
        if k == data.codes[i]:  # the row leaves the level too, which scales the shared term
            level = np.mean(np.diag(compute_class_moments(data, mask)[1][k]) / np.diag(T))
            shared_fraction = np.trace(np.linalg.solve(full, shared)) / p
            scale = (((1 - pooling) * level + pooling) / levels[k]) ** shared_fraction
            distance /= scale
            log_det += p * np.log(scale)
        distance /= compute_inflation(data, mask, k)
        assert scores.distances[k, i] == pytest.approx(distance, rel=1e-6)
        assert scores.log_dets[k, i] == pytest.approx(log_det, abs=1e-6)


@feature_counts
@targets
@blends
@pytest.mark.parametrize("rank", [None, 0, 2])
def test_grouped_fold_scores_match_refit(kernel, rng, p, target, shrinkage, pooling, rank):
    data = make_training_set(rng, p, has_groups=True)
    validation = Validation(data, N_ROWS).with_folds(4)
    for group in np.unique(data.groups):
        assert len(set(validation.folds[data.groups == group])) == 1
    candidate = Candidate.from_shrinkage(target, shrinkage, pooling)._replace(rank=rank)
    scores = validation.compute_scores([candidate]).select(0)
    log_dets, level_terms = np.empty((2, N_CLASSES, N_ROWS))
    for i, k in np.ndindex(N_ROWS, N_CLASSES):
        mask = validation.folds != validation.folds[i]
        means, S = compute_class_moments(data, mask)
        T, levels = compute_target_and_levels(data, mask, target, pooling)
        covariance, shared = shrink_covariance(data, S, T, levels[k], k, shrinkage, pooling)
        covariance = truncate_covariance(covariance, shared, rank)
        ratios = np.linalg.eigvals(np.linalg.solve(shared, covariance)).real
        floor = 1 if rank is None else ratios.min()
        level_terms[k, i] = (floor / ratios).sum() * np.log(levels[k])
        log_dets[k, i] = np.linalg.slogdet(covariance)[1]
        distance = compute_squared_distance(data.rows[i], means[k], covariance)
        distance /= compute_inflation(data, mask, k)
        assert scores.distances[k, i] == pytest.approx(distance, rel=1e-6)
    expected = (log_dets - level_terms).mean(1, keepdims=True) + level_terms
    assert_allclose(scores.log_dets, expected, atol=1e-6)
    true_distances = validation.compute_scores([candidate], true_class_only=True).distances[0, 0]
    assert_allclose(true_distances, scores.distances[data.codes, np.arange(N_ROWS)])


@feature_counts
@targets
@blends
@pytest.mark.parametrize(
    ("rank", "force_dense"), [(None, True), (None, False), (0, False), (3, False)]
)
def test_build_covariances_matches_candidate(rng, p, target, shrinkage, pooling, rank, force_dense):
    data = make_training_set(rng, p)
    scales = np.array([1.0, 2, 3])
    _, S = compute_class_moments(data, ALL_ROWS)
    T, levels = compute_target_and_levels(data, ALL_ROWS, target, pooling)
    candidate = Candidate.from_shrinkage(target, shrinkage, pooling)._replace(rank=rank)
    actual = build_covariances(data, candidate, scales, force_dense)
    for k, matrix in enumerate(actual.to_matrices()):
        covariance, shared = shrink_covariance(data, S, T, levels[k], k, shrinkage, pooling)
        covariance = truncate_covariance(covariance, shared, rank)
        assert_allclose(matrix, scales[k] * covariance, atol=1e-8 * covariance.max())
    assert_allclose(
        actual.compute_log_dets(np), np.linalg.slogdet(actual.to_matrices())[1], atol=1e-7
    )


def test_class_variance_scores_match_refit(rng):
    data = make_training_set(rng, 5)
    candidate = Candidate.from_shrinkage(CLASS_VARIANCE_TARGET, 1, 0)
    scores = Validation(data, N_ROWS).compute_scores([candidate]).select(0)
    _, full_S = compute_class_moments(data, ALL_ROWS)
    floor = 1e-3 * np.diag(np.tensordot(data.proportions, full_S, 1))
    for i, k in np.ndindex(N_ROWS, N_CLASSES):
        mask = np.arange(N_ROWS) != i
        means, S = compute_class_moments(data, mask, renormalize=False)
        variances = np.diag(S[k]) + floor
        distance = ((data.rows[i] - means[k]) ** 2 / variances).sum()
        assert scores.distances[k, i] == pytest.approx(distance / compute_inflation(data, mask, k))
        assert scores.log_dets[k, i] == pytest.approx(np.log(variances).sum())


def test_scores_are_independent_of_tile_size(rng, monkeypatch):
    validation = Validation(make_training_set(rng, 12), N_ROWS)
    candidates = [Candidate.from_shrinkage("ranges", 0.1, 0.3)]
    expected = validation.compute_scores(candidates)
    for name in ("_TILE_ROWS", "_TILE_AXES"):
        monkeypatch.setattr(f"gqda._fit.selection.held_out.{name}", 5)
    assert_allclose(validation.compute_scores(candidates), expected)


@pytest.mark.parametrize("degrees_of_freedom", [0, 5])
def test_calibrator_finds_posterior_mode(kernel, rng, degrees_of_freedom):
    n_rows = 61
    log_priors = np.log([0.2, 0.3, 0.5])
    codes = rng.integers(3, size=n_rows)
    weights = rng.uniform(0.5, 2, n_rows)
    true_class = np.arange(n_rows), codes
    distances = rng.chisquare(5, (3, n_rows))
    distances.T[true_class] /= 3
    log_dets = rng.normal(size=(3, n_rows))
    scales = np.array([1.0, 2, 3])
    log_det_offsets = np.array([0.5, 0, -1])
    transformed = np.log1p(distances.T / degrees_of_freedom) if degrees_of_freedom else distances.T
    scores = -(scales * transformed + log_dets.T + log_det_offsets) / 2

    # The rate of the temperature's gamma prior, from the harmonic mean of the margins
    best_other_scores = np.where(np.eye(3)[codes], -np.inf, scores).max(1)
    reciprocals = 1 / (np.abs(scores[true_class] - best_other_scores) + 1)
    margin = 1 / np.average(reciprocals, weights=weights)
    variation = np.average(reciprocals**2, weights=weights) * margin**2 - 1
    rate = 0.3 * max(margin * min((variation / 0.1) ** 2, 1), 1)

    def compute_log_loss(x):  # x holds three offsets and the temperature
        return -weights @ log_softmax(x[3] * scores + x[:3] + log_priors, 1)[true_class]

    def compute_objective(x):
        return compute_log_loss(x) + x[:3] @ x[:3] / 18 + rate * x[3] - 0.1 * np.log(x[3])

    bounds = [(None, None)] * 3 + [(0.01, None)]
    mode = minimize(compute_objective, [0, 0, 0, 1], bounds=bounds, tol=1e-14).x
    calibrator = dispatch.get_fitting_kernels().Calibrator(codes, weights, log_priors, 3.0)
    for _ in range(2):  # a cold start, then a warm one
        loss = calibrator.fit(
            distances, log_dets, scales, log_det_offsets, degrees_of_freedom, 1e-14, np.inf
        )
        assert_allclose([*calibrator.offsets, calibrator.temperature], mode, atol=1e-4)
        assert loss == pytest.approx(compute_log_loss(mode), abs=1e-4)
