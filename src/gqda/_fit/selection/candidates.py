"""The family of covariances that auto chooses from.

With Sₖ a class's covariance, S the pooled one and T a diagonal target of the same mean variance,

    Σₖ = (1 − w)·Sₖ + w·cₖ·B,        B = (1 − ρ)·S + ρ·T.

B is the *shared covariance*. The user's shrinkage γ and pooling λ give w = γ + (1 − γ)λ and
ρ = γ/w. The *level* cₖ is the class's mean variance over the pooled one, itself pooled by λ. After
whitening by B, one eigendecomposition of each Sₖ serves every w and every rank.
"""

from typing import NamedTuple

import numpy as np

from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._types import Floats

SHARED_TARGETS = ("ranges", "pooled variances")
CLASS_VARIANCE_TARGET = "class variances"  # only at γ = 1, λ = 0: Σₖ is the diagonal of Sₖ

MIN_RELATIVE_VARIANCE = 1e-12  # of a mean or largest variance; a smaller one is rounding error
_CLASS_VARIANCE_FLOOR = 1e-3  # the multiple of the pooled variances that is added to a class's


class Candidate(NamedTuple):
    """The hyperparameters of one member of the family."""

    target: str
    shared_shrinkage: float  # ρ
    shrinkage: float  # γ
    pooling: float  # λ
    rank: int | None = None  # the eigenvalues of each Sₖ to keep; the others get their mean

    @classmethod
    def from_shrinkage(cls, target: str, shrinkage: float, pooling: float) -> Candidate:
        """Return the candidate with γ = `shrinkage` and λ = `pooling`."""
        rho = shrinkage / (shrinkage + (1 - shrinkage) * pooling) if pooling else 1.0
        return cls(target, rho, float(shrinkage), float(pooling))

    @classmethod
    def from_shared_weight(cls, target: str, rho: float, weight: float) -> Candidate:
        """Return the candidate with ρ = `rho` and w = `weight`."""
        pooling = weight * (1 - rho) / (1 - weight * rho) if rho < 1 else 0.0
        return cls(target, rho, weight * rho, pooling)


class Blend(NamedTuple):
    """The (G, K) coefficients of Σₖ, for G candidates and K classes."""

    shared_weights: Floats  # w
    poolings: Floats  # λ, which is 1 for a class that uses the shared covariance
    levels: Floats  # c


def compute_blend(data: TrainingSet, candidates: list[Candidate]) -> Blend:
    """Compute the coefficients of `candidates`, which must have the same target."""
    shrinkages = np.array([[candidate.shrinkage] for candidate in candidates])
    poolings = np.array([[candidate.pooling] for candidate in candidates])
    poolings = np.where(data.uses_shared_covariance, 1, poolings)
    levels = (1 - poolings) * compute_relative_levels(data, candidates[0].target) + poolings
    shared_weights = np.where(poolings == 1, 1, shrinkages + (1 - shrinkages) * poolings)
    return Blend(shared_weights, poolings, np.maximum(levels, MIN_RELATIVE_VARIANCE))


def compute_relative_levels(data: TrainingSet, target: str) -> Floats:
    """Compute each class's mean variance over the pooled one, (K,), in the units of `target`."""
    _, levels = _get_class_levels(data, target)
    return levels / float(data.proportions @ levels)


def compute_target_variances(data: TrainingSet, target: str) -> Floats:
    """Compute the (p,) diagonal of T."""
    unit_variances, levels = _get_class_levels(data, target)
    return unit_variances * float(data.proportions @ levels)


def compute_class_variances(data: TrainingSet) -> tuple[Floats, Floats]:
    """Compute the (K, p) variances of CLASS_VARIANCE_TARGET, and the (p,) floor added to them."""
    floor = _CLASS_VARIANCE_FLOOR * data.pooled_variances
    return data.moments.variances + floor, floor


def _get_class_levels(data: TrainingSet, target: str) -> tuple[Floats, Floats]:
    """Return the result of `_compute_class_levels`, which is cached on `data`."""
    if target not in data.level_cache:
        data.level_cache[target] = _compute_class_levels(data, target)
    return data.level_cache[target]


def _compute_class_levels(data: TrainingSet, target: str) -> tuple[Floats, Floats]:
    """Compute the (p,) unnormalised diagonal of `target`, and the (K,) mean ratios of each class's
    variances to it."""
    if not data.varies_within_class.any():  # no variance to match: a range is 4 standard deviations
        return data.ranges**2, np.full(data.n_classes, 1 / 16)
    unit_variances = data.ranges**2 if target == "ranges" else data.pooled_variances
    if data.n_classes == 1:
        # No other class widens a column's range, and that of a sparse column is underestimated.
        unit_variances = unit_variances * (data.ranges**2 / data.pooled_variances)
    column_weights = 1 / (unit_variances * data.n_features)
    return unit_variances, np.einsum("kj,j->k", data.moments.variances, column_weights)
