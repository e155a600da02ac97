"""Building a candidate's covariances, in the representation that is cheapest to score."""

from functools import partial

import numpy as np

from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.products import compute_gram
from gqda._fit.selection.basis import Basis, get_basis_type
from gqda._fit.selection.candidates import (
    CLASS_VARIANCE_TARGET,
    Candidate,
    compute_blend,
    compute_class_variances,
    compute_target_variances,
)
from gqda._input import check_covariance_size, format_label
from gqda._rules.covariances import Covariances, Dense, Diagonal
from gqda._rules.factors import SingularCovarianceError, compute_whiteners
from gqda._rules.structured import MAX_FLOAT64_CANCELLATION, Structured, find_center_classes
from gqda._types import Floats

_MIN_SHRINKAGE = 1e-6  # below this, which only a user can request, a covariance may be singular


def count_multiplications(data: TrainingSet, candidate: Candidate, rank: int | None) -> float:
    """Count the multiplications to score one row at `rank`, or for None with dense covariances."""
    p = data.n_features
    if rank is None:
        return data.n_classes * p * p / 2
    shared_rank = len(data.rows) if data.is_wide else p / 2
    return p * (shared_rank * (candidate.shared_shrinkage < 1) + 1 + data.n_classes * (rank + 1))


def find_exact_rank(data: TrainingSet, candidate: Candidate) -> int | None:
    """Find the lowest rank that represents `candidate` exactly.

    Returns None if dense covariances are cheaper, or are needed to detect a singular one.
    """
    if candidate.shrinkage < _MIN_SHRINKAGE:
        return None
    has_class_term = compute_blend(data, [candidate]).shared_weights[0] < 1
    # About their sample mean, n rows have rank n − 1.
    class_ranks = np.bincount(data.codes) - (data.moments.pooled is None)
    if data.has_class_covariances:
        class_ranks[:] = data.n_features
    rank = int(min((class_ranks * has_class_term).max(), data.n_features))
    dense_cost = count_multiplications(data, candidate, None)
    is_cheaper = count_multiplications(data, candidate, rank) < dense_cost
    return rank if is_cheaper or rank == 0 or data.is_wide else None


def build_covariances(
    data: TrainingSet, candidate: Candidate, scales: Floats, force_dense: bool
) -> Covariances:
    """Build the covariances of `candidate`, multiplied by the (K,) `scales`.

    If `force_dense`, a candidate with no rank is dense even where a low-rank form is cheaper.
    """
    if candidate.target == CLASS_VARIANCE_TARGET:
        variances, _ = compute_class_variances(data)
        return Diagonal(variances * scales[:, None])
    rank = candidate.rank
    if rank is None and not force_dense:
        rank = find_exact_rank(data, candidate)
    if rank is None:
        return _build_dense(data, candidate, scales)
    return _build_structured(data, candidate, scales, rank)


def _build_dense(data: TrainingSet, candidate: Candidate, scales: Floats) -> Dense:
    """Build each class's p × p covariance, multiplied by its entry in `scales`."""
    check_covariance_size(data.n_classes, data.n_features, "Leave rank and shrinkage to be chosen.")
    (weights,), _, (levels,) = compute_blend(data, [candidate])
    matrices = np.multiply.outer(scales * weights * levels, _compute_shared_matrix(data, candidate))
    for k in np.flatnonzero(weights < 1).tolist():
        matrices[k] += scales[k] * (1 - weights[k]) * compute_gram(data.compute_factor(k).T)
    return _factor_matrices(data, candidate, matrices)


def _build_structured(
    data: TrainingSet, candidate: Candidate, scales: Floats, rank: int
) -> Structured:
    """Build each class's covariance as a multiple of the shared one, plus a term of this `rank`."""
    rho = candidate.shared_shrinkage
    weights, _, levels = compute_blend(data, [candidate])
    basis = get_basis_type(data, rho)(data, candidate.target)
    axes = basis.compute_axes(rho, weights[0] < 1)
    whitening, _ = basis.compute_whitening(rho)
    (eigenvalues,), (floors,) = axes.compute_eigenvalues(
        1 - weights, weights * levels, [rank], data.n_features
    )
    if floors.min() <= 0 or (data.is_wide and not rho):
        raise _make_singular_error(data, candidate, int(floors.argmin()))

    ratios = np.ones((data.n_classes, rank))
    vectors = np.zeros((data.n_classes, rank, len(whitening)))
    for k, n_axes in enumerate(np.minimum(axes.counts, rank)):
        leading = slice(axes.offsets[k], axes.offsets[k] + n_axes)
        ratios[k, :n_axes] = eigenvalues[leading] / floors[k]
        vectors[k, :n_axes] = axes.vectors[leading] * whitening * (ratios[k, :n_axes, None] > 1)
    directions = basis.map_to_features(vectors.reshape(-1, len(whitening)))
    directions = directions.reshape(data.n_classes, rank, data.n_features)
    shared = _build_shared(data, candidate, basis)
    scales = scales * floors
    center_classes = find_center_classes(
        shared, scales, data.moments.means, MAX_FLOAT64_CANCELLATION
    )
    return Structured(shared, scales, directions, ratios, center_classes)


def _build_shared(data: TrainingSet, candidate: Candidate, basis: Basis) -> Covariances:
    """Build the shared covariance: diagonal, dense, or for wide data diagonal plus low rank."""
    rho = candidate.shared_shrinkage
    diagonal = Diagonal(rho * compute_target_variances(data, candidate.target)[None])
    if rho == 1:
        return diagonal
    if not data.is_wide:
        return _factor_matrices(data, candidate, _compute_shared_matrix(data, candidate)[None])
    in_row_space = basis.pooled_variances > 0
    directions = basis.map_to_features(np.eye(len(in_row_space))[in_row_space] / np.sqrt(rho))
    ratios = 1 + (1 - rho) / rho * basis.pooled_variances[in_row_space]
    return Structured(diagonal, np.ones(1), directions[None], ratios[None], [0])


def _compute_shared_matrix(data: TrainingSet, candidate: Candidate) -> Floats:
    """Compute the shared covariance as a (p, p) matrix."""
    rho = candidate.shared_shrinkage
    matrix = np.diag(rho * compute_target_variances(data, candidate.target))
    return matrix if rho == 1 else matrix + (1 - rho) * data.pooled_covariance


def _factor_matrices(data: TrainingSet, candidate: Candidate, matrices: Floats) -> Dense:
    """Factor a stack of (p, p) `matrices`, raising SingularCovarianceError if one is singular."""
    make_error = partial(_make_singular_error, data, candidate)
    may_be_singular = candidate.shrinkage < _MIN_SHRINKAGE
    return Dense(matrices, *compute_whiteners(matrices, make_error, strict=may_be_singular))


def _make_singular_error(
    data: TrainingSet, candidate: Candidate, class_index: int
) -> SingularCovarianceError:
    return SingularCovarianceError(
        f"The covariance of {format_label(data.moments.classes, class_index)} is singular at "
        f"shrinkage={candidate.shrinkage:g}. Raise shrinkage, or leave it to be chosen."
    )
