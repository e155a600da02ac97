# Declares every build: scoring_float64_blas, scoring_float32_avx2 and so on.

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from gqda._types import Array, Floats

DTYPE: np.dtype[Any]
CALLS_BLAS: bool
SUM_BLOCK_SIZE: int
PANEL_SIZE: int

class Output(IntEnum):
    DISTANCES = 0
    SCORES = 1
    LOG_PROBABILITIES = 2
    PROBABILITIES = 3
    LABELS = 4

def cholesky(stack: Array, out: Array) -> tuple[int, int] | None: ...

class DistanceKernel: ...

class DenseDistanceKernel(DistanceKernel):
    def __init__(
        self,
        matrices: Floats,
        means: Floats,
        group_starts: Sequence[int],
        center: Floats | None = None,
        stds: Floats | None = None,
        linear: Floats | None = None,
    ) -> None: ...

class DiagonalDistanceKernel(DistanceKernel):
    def __init__(self, variances: Floats, means: Floats) -> None: ...

class LowRankDistanceKernel(DistanceKernel):
    def __init__(
        self,
        shared: DistanceKernel | None,
        means: Floats,
        center_classes: Sequence[int],
        scales: Floats,
        precision_products: Floats,
        directions: Floats,
        ratios: Floats,
        stds: Floats | None = None,
    ) -> None: ...

class DistanceTransform: ...

class ScoreTransform(DistanceTransform):
    def __init__(
        self, intercepts: Floats, slopes: Floats, degrees_of_freedom: Floats | None = None
    ) -> None: ...

class PiecewiseTransform(DistanceTransform): ...

class LogSplineTransform(PiecewiseTransform):
    def __init__(
        self, table_indices: Array, scales: Floats, shifts: Floats, tables: Floats
    ) -> None: ...

class KnotTransform(PiecewiseTransform):
    def __init__(
        self,
        table_indices: Array,
        scales: Floats,
        shifts: Floats,
        tables: Floats,
        knots: Floats,
        search_starts: Array,
        search_length: int,
    ) -> None: ...

class ExcludedColumnResiduals:
    def __init__(
        self,
        center: Floats,
        predictor_columns: Array,
        slopes: Floats,
        residual_columns: Array,
        weights: Floats,
        offsets: Floats,
        constant_columns: Array,
        tolerances: Floats,
    ) -> None: ...

class RoundingErrorBound:
    def __init__(
        self,
        relative: Floats,
        absolute: Floats,
        n_features: int,
        score_error: float,
        max_squared_radius: float,
    ) -> None: ...

class Scorer:
    @property
    def n_classes(self) -> int: ...
    @property
    def n_features(self) -> int: ...
    @property
    def calls_blas(self) -> bool: ...
    def estimate_row_nanoseconds(self, output: int) -> float: ...
    def get_min_efficient_rows(self, output: int) -> int: ...
    def score(
        self,
        X: Array,
        output: int,
        out: Array,
        unscored_mask: Array | None = None,
        n_threads: int = 1,
    ) -> int: ...
    def with_costs(self, costs: object) -> Scorer | None: ...
    def get_fast_paths(self, X: Array, output: int, out: Array) -> set[str]: ...
    def score_small_batch(self, X: object, output: int, classes: Array | None = None) -> Any: ...

class GaussianScorer(Scorer):
    def __init__(
        self,
        kernel: DistanceKernel,
        intercepts: Floats,
        slopes: Floats,
        degrees_of_freedom: Floats | None = None,
        error_bound: RoundingErrorBound | None = None,
    ) -> None: ...

class PruningScorer(GaussianScorer): ...

class ScoreDifferenceScorer(Scorer):
    def __init__(self, full: GaussianScorer, form: GaussianScorer) -> None: ...

class WrapperScorer(Scorer): ...

class DistanceOutputScorer(WrapperScorer):
    def __init__(
        self,
        inner: Scorer,
        residuals: ExcludedColumnResiduals | None,
        transform: DistanceTransform | None,
        violation_limit: float,
    ) -> None: ...

class ColumnSubsetScorer(WrapperScorer):
    def __init__(self, inner: Scorer, active_columns: Array, n_features: int) -> None: ...

class WarpScorer(WrapperScorer):
    def __init__(
        self, inner: Scorer, centers: Floats, inverse_scales: Floats, adds_jacobian: bool
    ) -> None: ...

class MixtureScorer(WrapperScorer):
    def __init__(
        self,
        inner: Scorer,
        bounds: Array,
        weights: Floats,
        intercepts: Floats,
        temperature: float,
        reduction: int,
    ) -> None: ...

class ScreeningScorer(Scorer):
    def score_with_trace(
        self,
        X: Array,
        scores: Array,
        competitors: Array,
        differences: Floats,
        features: Array,
        n_threads: int = 1,
    ) -> int: ...

class SubgroupScorer(ScreeningScorer):
    def __init__(
        self,
        kernel: DenseDistanceKernel,
        log_dets: Floats,
        log_priors: Floats,
        scales: Floats,
        offsets: Floats,
    ) -> None: ...

class ComponentwiseScorer(ScreeningScorer):
    def __init__(
        self,
        means: Floats,
        scatters: Floats,
        weights: Floats,
        intercepts: Floats,
        screen_size: int,
        log_priors: Floats,
        scales: Floats,
        offsets: Floats,
        tolerance: float,
    ) -> None: ...

# Only the float64 builds have these two classes.

class MarginalDistanceKernel:
    def __init__(
        self,
        base: DistanceKernel,
        precisions: Floats,
        shifts: Floats,
        directions: Floats,
        n_shared: int,
        scales: Floats,
        log_dets: Floats,
        covariances: Floats | None,
    ) -> None: ...

class MarginalScorer:
    def __init__(
        self,
        kernel: MarginalDistanceKernel,
        center: Floats,
        active_columns: Array,
        n_features: int,
        intercepts: Floats,
        slopes: Floats,
        temperature: float,
        degrees_of_freedom: Floats | None,
        is_linear: bool,
    ) -> None: ...
    def score(
        self,
        X: Array,
        output: int,
        out: Array,
        unscored_mask: Array,
        log_priors: Floats,
        log_dets: Floats | None = None,
    ) -> int: ...
