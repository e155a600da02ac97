"""`Model.log_density`, compared with SciPy's multivariate normal and t distributions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import rules

import gqda


def compute_scipy_log_densities(model, Z):
    """Return SciPy's (..., K) log densities of the (..., p) rows `Z` under `model`'s classes."""
    df = model.degrees_of_freedom
    distributions = (
        stats.multivariate_t(mean, covariance * (df - 2) / df, df)
        if df
        else stats.multivariate_normal(mean, covariance)
        for mean, covariance in zip(model.means, model.covariances, strict=True)
    )
    return np.stack([distribution.logpdf(Z) for distribution in distributions], axis=-1)


def test_log_density_matches_scipy(calibrated_model, rng):
    Z = rng.normal(size=(4, 5, 8))
    expected = compute_scipy_log_densities(calibrated_model, Z)
    assert_allclose(calibrated_model.log_density(Z), expected, rtol=1e-11)
    assert_allclose(calibrated_model.log_density(Z[0, 0]), expected[0, 0], rtol=1e-11)
    float32_log_densities = calibrated_model.astype(np.float32).log_density(Z)
    assert float32_log_densities.dtype == np.float32
    assert_allclose(float32_log_densities, expected, rtol=1e-4)


@pytest.mark.parametrize("method", ["auto", "plugin", "generalized"])
def test_log_density_of_fitted_model_matches_scipy(rng, method):
    y = np.arange(600) % 2
    X = rng.normal(size=(600, 6)) / np.sqrt(rng.chisquare(3, (600, 1)) / 3) + y[:, None]
    model = gqda.fit(X, y, method)
    assert model.degrees_of_freedom == (5 if method == "auto" else None)
    assert_allclose(model.log_density(X), compute_scipy_log_densities(model, X), rtol=1e-11)


def test_log_density_with_missing_values_matches_marginal_t(rng):
    rule, _ = rules.make_gaussian(rng, "dense", p=5, n_classes=2)
    model = rules.make_model(rules.replace_adjustment(rule, degrees_of_freedom=5.0))
    z = [0.3, np.nan, -1, np.nan, 2]
    shape_matrix = model.covariances[1, ::2, ::2] * 0.6  # (df − 2) / df
    marginal_t = stats.multivariate_t(model.means[1, ::2], shape_matrix, df=5)
    assert_allclose(model.log_density(z, nan_policy="omit")[1], marginal_t.logpdf(z[::2]))


def test_log_density_rejects_screening_model(clean_data):
    X, y = clean_data
    model = gqda.fit(X, y, "subgroup", screen_size=2)
    assert model.degrees_of_freedom is None
    with pytest.raises(ValueError, match=r"log_density needs.*screening"):
        model.log_density(X)
