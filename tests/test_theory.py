"""gqda.theory and gqda.datasets: correction constants, simulated cases and error rates."""

import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gqda
from gqda.datasets import make_case


@pytest.mark.parametrize(
    ("n", "p", "asymptotic", "exact"),
    [
        (200, 100, (0.5, 30.685281944005467), (0.49246231155778897, 30.72835062241245)),
        (100, 80, (0.2, 47.81124175131799), (0.18181818181818182, 48.658638984477946)),
    ],
)
def test_correction_matches_reference_values(n, p, asymptotic, exact):
    assert_allclose(gqda.theory.correction(n, p, "asymptotic"), asymptotic, rtol=1e-13)
    assert_allclose(gqda.theory.correction(n, p, "exact"), exact, rtol=1e-13)


def test_correction_rejects_too_few_rows():
    with pytest.raises(ValueError, match="above 12"):
        gqda.theory.correction(12, 10, "exact")


def test_exact_correction_is_unbiased(rng):
    y = np.arange(32) % 2
    statistics = []
    for _ in range(1000):
        model = gqda.fit(rng.normal(size=(32, 6)), y, "generalized", correction="exact")
        statistics.append(-2 * (model.scores(rng.normal(size=(20, 6))) + np.log(2)).mean())
    assert np.mean(statistics) == pytest.approx(6, abs=0.2)  # E χ²₆ + log|I|


@pytest.mark.parametrize("case_number", range(1, 8))
def test_make_case_has_documented_moments(case_number):
    case = make_case(case_number, (20_000, 40_000), 16, mean_shift=0.6, rng=case_number)
    assert_array_equal(np.bincount(case.y), [20_000, 40_000])
    for k in range(2):
        assert_allclose(case.X[case.y == k].mean(0), case.means[k], atol=0.05)
        assert_allclose(np.cov(case.X[case.y == k].T), case.covariances[k], atol=0.3)
    eigenvalue_ranges = {1: (2, 2), 2: (3, 3), 3: (1.5, 2.5), 4: (2.5, 3.5), 6: (1, 5)}
    min_eigenvalue, max_eigenvalue = eigenvalue_ranges.get(case_number, (1, 4))
    eigenvalues = np.linalg.eigvalsh(case.covariances[1])
    assert min_eigenvalue <= eigenvalues[0] < min_eigenvalue + 0.3
    assert max_eigenvalue - 0.3 < eigenvalues[-1] <= max_eigenvalue
    if case_number >= 5:
        high_variance_features = np.flatnonzero(np.diag(case.covariances[1]) > 1)
        assert len(high_variance_features) == 12
        assert (high_variance_features.max() == 11) == (case_number < 7)


@pytest.mark.parametrize("case_number", [3, 5])  # a dense and a diagonal covariance
def test_case_pickles_every_field_under_released_keys(case_number):
    case = make_case(case_number, 4, 9, rng=0)
    assert list(case.__getstate__()) == ["X", "y", "means", "covariances", "distribution", "_root"]
    restored = pickle.loads(pickle.dumps(case))
    for field in dataclasses.fields(case):
        assert_array_equal(getattr(restored, field.name), getattr(case, field.name))


# By (case, p): the errors of optimal, plugin, generalized, subgroup and componentwise at n = 200,
# from an independent NumPy implementation
EXPECTED_ERRORS = {
    (1, 100): [0.060, 0.397, 0.195, 0.126, 0.257],
    (2, 160): [0.006, 0.494, 0.101, 0.027, 0.281],
    (3, 100): [0.060, 0.401, 0.185, 0.123, 0.262],
    (4, 100): [0.010, 0.348, 0.046, 0.030, 0.171],
    (5, 160): [0.028, 0.362, 0.274, 0.067, 0.071],
    (6, 100): [0.021, 0.244, 0.102, 0.041, 0.039],
    (7, 160): [0.028, 0.362, 0.272, 0.107, 0.073],
}


def simulate_errors(case_number, n, p, methods, distribution="t"):
    """Return the last case drawn, and the mean test errors of the optimal rule and `methods`."""
    rng = np.random.default_rng(case_number)
    errors = []
    for _ in range(30):
        case = make_case(case_number, n, p, distribution=distribution, rng=rng)
        X_test, y_test = case.sample(200, rng)
        models = [gqda.Model.from_parameters(case.means, case.covariances)]
        models += [gqda.fit(case.X, case.y, method) for method in methods]
        errors.append([np.mean(model.predict(X_test) != y_test) for model in models])
    return case, np.mean(errors, 0)


@pytest.mark.parametrize(("case_number", "p"), EXPECTED_ERRORS)
def test_simulated_errors_match_reference_values(case_number, p):
    methods = ["plugin", "generalized", "subgroup", "componentwise"]
    _, errors = simulate_errors(case_number, 200, p, methods)
    assert_allclose(errors, EXPECTED_ERRORS[case_number, p], atol=0.025)


@pytest.mark.parametrize("case_number", range(1, 8))
def test_error_rates_match_simulation(case_number):
    case, errors = simulate_errors(case_number, (150, 200), 100, ["generalized"], "normal")
    assert_allclose(
        gqda.theory.error_rates(case.means, case.covariances, (150, 200)), errors, atol=0.02
    )


def test_error_rates_match_closed_form_for_mean_shift():
    covariances = [np.eye(4), np.eye(4)]
    rates = gqda.theory.error_rates([[0, 0, 0, 0], [2, 0, 0, 0]], covariances, 10**9)
    assert_allclose(rates, 0.158655, atol=1e-5)  # Φ(−1)
    assert_allclose(gqda.theory.error_rates(np.zeros((2, 4)), covariances, 10), 0.5)
