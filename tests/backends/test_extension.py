"""A new type of covariance and a new output work on every back end with no edit to the package."""

import io
import pickle
from dataclasses import dataclass, field, replace

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from scipy.stats import chi2, entropy, multivariate_normal
from support import rules

import gqda
from gqda._backends import output_specs
from gqda._backends.cpu import layout, marginal
from gqda._backends.dispatch import compute_output
from gqda._backends.output_specs import OutputSpec
from gqda._model import serialization
from gqda._rules import outputs
from gqda._rules.adjustments import Calibrated
from gqda._rules.covariances import Covariances
from gqda._rules.gaussian import Gaussian
from gqda._rules.records import require_values, stored_as

DEVICE = array_api_strict.Device("device1")
N_FEATURES = 12
PRIORS = np.array([0.5, 0.2, 0.3])
VARIANCES = np.array([0.5, 1.0, 2.0])
LOADINGS = np.array([0.0, 0.3, 1.5])
MATRICES = VARIANCES[:, None, None] * np.eye(N_FEATURES) + LOADINGS[:, None, None]
PRECISIONS = [(np.float64, 1e-10), (np.float32, 1e-3)]


@dataclass(frozen=True, eq=False)
class CompoundSymmetric(Covariances):
    """Σₖ = varianceₖ·I + loadingₖ·11ᵀ. It implements only the abstract methods."""

    kind = "compound symmetric"
    variances: np.ndarray = field(metadata=stored_as("a"))
    loadings: np.ndarray = field(metadata=stored_as("b"))
    n_features: int = field(metadata=stored_as("p"))

    def compute_squared_distances(self, xp, Z, means):
        deviations = [Z - means[k, :] for k in range(means.shape[0])]
        distances = [xp.sum(u * self.solve(xp, u, k), axis=1) for k, u in enumerate(deviations)]
        return xp.stack(distances, axis=1)

    def solve(self, xp, vectors, k):
        weight = self.loadings[k] / (self.variances[k] + self.n_features * self.loadings[k])
        return (vectors - weight * xp.sum(vectors, axis=1, keepdims=True)) / self.variances[k]

    def compute_log_dets(self, xp):
        largest_eigenvalues = self.variances + self.n_features * self.loadings
        return (self.n_features - 1) * xp.log(self.variances) + xp.log(largest_eigenvalues)

    def to_matrices(self):
        return (
            self.variances[:, None, None] * np.eye(self.n_features) + self.loadings[:, None, None]
        )

    def validate(self, n_classes, n_features):
        self.require_shapes(variances=(n_classes,), loadings=(n_classes,))
        require_values("a", self.variances, self.variances > 0, "positive")


ENTROPY = OutputSpec(
    name="entropy",
    source=output_specs.LOG_PROBABILITIES,
    formula=lambda batch, logs: -batch.xp.sum(batch.xp.exp(logs) * logs, axis=1),
    get_row_shape=lambda parameters, argument: (),
)
SCALED_DISTANCES = OutputSpec(
    name="scaled_distances",
    source=output_specs.ACTIVE_DISTANCES,
    formula=lambda batch, distances: batch.argument * batch.xp.sqrt(distances),
    reduce_components=outputs.reduce_by_min,
)


@pytest.fixture
def means(rng):
    return rng.normal(size=(3, N_FEATURES)) / 2


@pytest.fixture
def rule(means):
    covariances = CompoundSymmetric(VARIANCES, LOADINGS, N_FEATURES)
    return Gaussian(means, covariances, Calibrated.make_identity(3))


@pytest.fixture(params=["complete", "missing"])
def rows_and_policy(request, rng):
    Z = rng.normal(size=(40, N_FEATURES))
    if request.param == "complete":
        return Z, "raise"
    Z[::2][rng.random((20, N_FEATURES)) < 0.3] = np.nan
    return Z, "omit"


@pytest.fixture(params=["cpu", "array_api"])
def call_on_backend(request):
    """Return ``call(function, Z)``, which passes `Z` to one back end and returns a NumPy array."""

    def call(function, Z):
        if request.param == "cpu":
            return function(Z)
        result = function(array_api_strict.asarray(Z, device=DEVICE))
        assert result.device == DEVICE
        return np.from_dlpack(result, device="cpu")

    return call


def compute_expected_outputs(Z, means):
    """Return the result of each scoring method from SciPy, on each row's observed features."""
    distances = np.empty((len(Z), 3))
    log_densities = np.empty((len(Z), 3))
    for i, k in np.ndindex(distances.shape):
        observed = ~np.isnan(Z[i])
        matrix = MATRICES[k][np.ix_(observed, observed)]
        deviation = Z[i, observed] - means[k, observed]
        distances[i, k] = deviation @ np.linalg.solve(matrix, deviation)
        log_densities[i, k] = multivariate_normal.logpdf(deviation, cov=matrix)
    probabilities = softmax(np.log(PRIORS) + log_densities, axis=1)
    return {
        "predict": probabilities.argmax(1),
        "predict_proba": probabilities,
        "squared_mahalanobis": distances,
        "log_density": log_densities,
        "typicality": chi2.sf(distances, (~np.isnan(Z)).sum(1, keepdims=True)),
    }


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("max_dense_entries", [layout.MAX_DENSE_ENTRIES, 0])
def test_new_covariance_matches_scipy(
    monkeypatch, rule, rows_and_policy, call_on_backend, max_dense_entries, dtype, tolerance
):
    monkeypatch.setattr(layout, "MAX_DENSE_ENTRIES", max_dense_entries)
    monkeypatch.setattr(marginal, "MAX_DENSE_ENTRIES", max_dense_entries)
    model = rules.make_model(rule, PRIORS).astype(dtype)
    Z, nan_policy = rows_and_policy
    for name, expected in compute_expected_outputs(Z, rule.means).items():
        actual = call_on_backend(
            lambda rows, name=name: getattr(model, name)(rows, nan_policy=nan_policy), Z
        )
        assert_allclose(actual, expected, tolerance, tolerance, err_msg=name)


def test_new_covariance_reference_marginals_match_numpy(rule, rng):
    Z = rng.normal(size=(4, N_FEATURES))
    columns = np.array([1, 4, 7])
    distances, log_dets = rule.compute_marginals(np, Z, np.tile(columns, (4, 1)))
    matrices = MATRICES[:, columns[:, None], columns]
    deviations = (Z[:, None] - rule.means)[..., columns]
    expected = np.einsum("nki,kij,nkj->nk", deviations, np.linalg.inv(matrices), deviations)
    assert_allclose(distances, expected, 1e-12)
    assert_allclose(log_dets[0], np.linalg.slogdet(matrices)[1], 1e-12)


def test_new_covariance_is_rejected_in_float32_if_ill_conditioned(rule):
    covariances = replace(rule.covariances, variances=VARIANCES * 1e-8)
    with pytest.raises(ValueError, match="class 1 is too ill-conditioned for float32"):
        rules.make_model(replace(rule, covariances=covariances)).astype(np.float32)


def test_new_covariance_round_trips_under_its_stored_keys(rule, rng):
    model = rules.make_model(rule, PRIORS)
    file = io.BytesIO()
    model.save(file)
    assert_array_equal(np.load(io.BytesIO(file.getvalue()))["covariances.a"], VARIANCES)
    Z = rng.normal(size=(5, N_FEATURES))
    for loaded in (gqda.load(file), pickle.loads(pickle.dumps(model))):
        assert type(loaded._parameters.rule.covariances) is CompoundSymmetric
        assert_array_equal(loaded.scores(Z), model.scores(Z))
        assert_array_equal(loaded.covariances, MATRICES)


def test_released_record_types_lists_every_stored_type_in_the_package():
    defined = serialization.find_record_types().values()
    in_package = {cls for cls in defined if cls.__module__.startswith("gqda.")}
    assert in_package == set(serialization.RELEASED_RECORD_TYPES)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_new_outputs_match_scipy(means, rows_and_policy, call_on_backend, dtype, tolerance):
    predictor = gqda.Model.from_parameters(means, MATRICES, PRIORS).astype(dtype)._predictor
    Z, nan_policy = rows_and_policy
    expected = compute_expected_outputs(Z, means)
    entropies = call_on_backend(
        lambda rows: compute_output(predictor, ENTROPY, rows, nan_policy), Z
    )
    assert entropies.dtype == dtype
    assert_allclose(entropies, entropy(expected["predict_proba"], axis=1), tolerance, tolerance)
    distances = call_on_backend(
        lambda rows: compute_output(predictor, SCALED_DISTANCES, rows, nan_policy, argument=3.0), Z
    )
    assert_allclose(distances, 3 * np.sqrt(expected["squared_mahalanobis"]), tolerance)


def test_new_outputs_support_mixtures(rng, call_on_backend):
    model = rules.make_model(rules.make_mixture(rng, N_FEATURES, [2, 1, 3], "plain")[0])
    Z = rng.normal(size=(2, 5, N_FEATURES))
    entropies = call_on_backend(lambda rows: compute_output(model._predictor, ENTROPY, rows), Z)
    assert_allclose(entropies, entropy(model.predict_proba(Z), axis=-1), 1e-10, 1e-10)
    distances = call_on_backend(
        lambda rows: compute_output(model._predictor, SCALED_DISTANCES, rows, argument=1.0), Z
    )
    assert_allclose(distances**2, model.squared_mahalanobis(Z), 1e-10)


def test_new_outputs_support_screening_unless_they_need_distances(rng, call_on_backend):
    model = rules.make_model(rules.make_screening(rng, "subgroup", N_FEATURES, 3, 4, 6))
    Z = rng.normal(size=(5, N_FEATURES))
    entropies = call_on_backend(lambda rows: compute_output(model._predictor, ENTROPY, rows), Z)
    assert_allclose(entropies, entropy(model.predict_proba(Z), axis=1), 1e-10, 1e-10)
    with pytest.raises(ValueError, match=r"scaled_distances needs.*screening"):
        call_on_backend(lambda rows: compute_output(model._predictor, SCALED_DISTANCES, rows), Z)
