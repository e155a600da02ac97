"""Models built directly from rule records, with independently computed covariance matrices."""

from dataclasses import replace

import numpy as np

import gqda
from gqda._backends.cpu.batches import LABELS
from gqda._model.parameters import Parameters
from gqda._rules.adjustments import Calibrated
from gqda._rules.corrections import compute_univariate_terms
from gqda._rules.covariances import Dense, Diagonal
from gqda._rules.excluded_columns import ExcludedColumns
from gqda._rules.factors import compute_whiteners
from gqda._rules.gaussian import Gaussian
from gqda._rules.mixture import Mixture, Warp
from gqda._rules.null_distributions import ChiSquared
from gqda._rules.scatters import FactoredScatters, FullScatters
from gqda._rules.screening import Componentwise, Subgroup, compute_group_starts
from gqda._rules.structured import MAX_FLOAT64_CANCELLATION, Structured, find_center_classes
from support import references

SHARED = ("dense", "diagonal", "low rank")  # the types of a structured covariance's shared matrix
COVARIANCES = ("dense", "diagonal", *(f"shared {kind}" for kind in SHARED))


def make_model(rule, priors=None):
    """Return a model of `rule`, with the classes 0 to K − 1."""
    n_classes, n_features = rule.means.shape
    uniform = np.full(n_classes, 1 / n_classes)
    is_screening = rule.gaussian is None
    parameters = Parameters(
        method=rule.kind if is_screening else "optimal",
        classes=np.arange(n_classes),
        names=None,
        priors=uniform,
        default_priors=uniform,
        counts=None,
        rule=rule,
        null_distribution=None if is_screening else ChiSquared(n_features),
    )
    return gqda.Model(parameters).with_priors(priors)


def get_fast_paths(model, Z, output=LABELS):
    """Return the names of the fast paths that the kernel takes for the rows `Z`."""
    if output == LABELS:
        out = np.empty(len(Z), np.intp)
    else:
        out = np.empty((len(Z), len(model.classes)), model.dtype)
    return model._predictor.scorer.get_fast_paths(Z, output, out)


def _make_dense(matrices):
    return Dense(matrices, *compute_whiteners(matrices, np.linalg.LinAlgError, strict=False))


def _make_shared(rng, kind, p, condition):
    """Return a shared covariance B of a `kind` in SHARED, and a factor F with B = FFᵀ."""
    if kind == "dense":
        matrix = references.make_covariance(rng, p, condition)
        return _make_dense(matrix[None]), np.linalg.cholesky(matrix)
    variances = rng.permutation(np.geomspace(1, 1 / condition, p))
    diagonal = Diagonal(variances[None])
    factor = np.diag(np.sqrt(variances))
    if kind == "diagonal":
        return diagonal, factor
    low_rank, factors = _make_structured(rng, diagonal, factor, np.zeros((1, p)), min(5, p), 20)
    return low_rank, factors[0]


def _make_structured(rng, shared, shared_factor, means, rank, max_ratio):
    """Return covariances with up to `rank` directions a class, and their (K, p, p) factors."""
    n_classes, p = means.shape
    scales = rng.uniform(0.8, 1.25, n_classes)
    ratios = -np.sort(-(max_ratio ** rng.uniform(0.1, 1, (n_classes, rank))))
    axes = np.linalg.qr(rng.normal(size=(n_classes, p, rank)))[0].transpose(0, 2, 1)
    ratios[1::3, rank // 2 :] = 1  # some classes have fewer directions
    axes[1::3, rank // 2 :] = 0
    stretches = np.eye(p) + axes.transpose(0, 2, 1) @ ((np.sqrt(ratios) - 1)[..., None] * axes)
    center_classes = find_center_classes(shared, scales, means, MAX_FLOAT64_CANCELLATION)
    directions = axes @ np.linalg.inv(shared_factor)
    structured = Structured(shared, scales, directions, ratios, center_classes)
    return structured, np.sqrt(scales)[:, None, None] * (shared_factor @ stretches)


def make_gaussian(rng, kind, p, n_classes, rank=3, condition=10.0, separation=1.0, max_ratio=30.0):
    """Return a rule with a `kind` in COVARIANCES, and independently built (K, p, p) matrices."""
    means = separation * rng.normal(size=(n_classes, p)) / np.sqrt(p)
    if kind == "dense":
        matrices = references.make_gaussians(rng, p, n_classes, condition)[1]
        covariances = _make_dense(matrices)
    elif kind == "diagonal":
        covariances = Diagonal(condition ** -rng.uniform(size=(n_classes, p)))
        matrices = np.array([np.diag(variances) for variances in covariances.variances])
    else:
        shared, factor = _make_shared(rng, kind.removeprefix("shared "), p, condition)
        means = means @ factor.T
        covariances, factors = _make_structured(rng, shared, factor, means, min(rank, p), max_ratio)
        matrices = factors @ factors.transpose(0, 2, 1)
    return Gaussian(means, covariances, Calibrated.make_identity(n_classes)), matrices


def replace_adjustment(rule, **fields):
    """Return `rule` with the given `fields` of its adjustment replaced."""
    return replace(rule, adjustment=replace(rule.adjustment, **fields))


def make_linear(rule):
    """Return a structured `rule` of rank 0 with weights that make its score differences linear."""
    return replace_adjustment(rule, weights=0.7 * rule.covariances.scales)


def add_excluded_columns(rng, rule, active_columns, n_features):
    """Embed `rule` in `n_features` columns. The first excluded column is the constant 0."""
    active_columns = np.array(active_columns, np.intp)
    other_columns = np.delete(np.arange(n_features, dtype=np.intp), active_columns)
    constant_columns = other_columns[:1]
    dependent_columns = other_columns[1:]
    means = np.zeros((len(rule.means), n_features))
    means[:, active_columns] = rule.means
    excluded = ExcludedColumns(
        active_columns=active_columns,
        dependent_columns=dependent_columns,
        coefficients=rng.normal(size=(len(active_columns), min(2, len(dependent_columns)))),
        noise_variances=rng.uniform(1, 2, len(dependent_columns)),
        constant_columns=constant_columns,
        constant_values=np.zeros(len(constant_columns)),
        violation_rate=0.01,
    )
    return replace(rule, means=means, excluded_columns=excluded)


def make_mixture(rng, p, counts, variant):
    """Return a mixture with `counts` components a class, and their active columns' matrices."""
    component_classes = np.arange(len(counts)).repeat(counts)
    kind = "dense" if variant == "plain" else "shared dense"
    components, matrices = make_gaussian(rng, kind, p, len(component_classes))
    biases = rng.normal(size=len(counts))[component_classes]
    components = replace_adjustment(components, biases=biases, temperature=0.4)
    warp = Warp(rng.normal(size=p), rng.uniform(0.5, 2, p) * (np.arange(p) % 3 != 1))
    if variant == "heavy tails":
        components = replace_adjustment(components, degrees_of_freedom=5.0)
    if variant == "excluded columns":
        components = add_excluded_columns(rng, components, range(1, 2 * p, 2), 2 * p)
        warp = None
    weights = np.concatenate([rng.dirichlet(np.full(count, 3)) for count in counts])
    means = components.means[np.cumsum(counts) - 1]
    return Mixture.from_components(
        means, components, component_classes, weights, 1.5, warp
    ), matrices


def make_screening(rng, method, p, n_classes, size, rank, factored=True):
    """Return a screening rule of `method` that selects `size` features, with scatters of `rank`."""
    loadings = rng.normal(size=(n_classes, p, rank)) / np.sqrt(rank)
    scatters = FactoredScatters(loadings)
    if not factored:
        scatters = FullScatters(scatters.to_matrices())
    means = rng.normal(size=(n_classes, p)) / 3
    scales = rng.uniform(0.5, 1, n_classes)
    common_fields = (means, scales, rng.normal(size=n_classes), scatters, size)
    if method == "componentwise":
        counts = np.full(n_classes, rank + 1.0)
        terms = compute_univariate_terms(scatters.compute_variances(), counts, "exact")
        return Componentwise(*common_fields, *terms)
    groups = loadings[:, np.add.outer(compute_group_starts(p, size), np.arange(size))]
    blocks = _make_dense((groups @ groups.swapaxes(2, 3)).reshape(-1, size, size))
    whiteners = blocks.whiteners.reshape(n_classes, -1, size, size)
    return Subgroup(*common_fields, whiteners, blocks.log_determinants.reshape(n_classes, -1))
