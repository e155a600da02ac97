# Declares every build: fitting_blas, fitting_avx2 and so on.

import numpy as np
from numpy.typing import NDArray

from gqda._types import Array, Floats

SOFT_CHUNK_ROWS: int

def gram_calls_blas(n_features: int) -> bool: ...
def accumulate_scatters(
    X: Array,
    class_indices: NDArray[np.intc],
    weights: Floats | None,
    total_weights: Floats,
    total_squared_weights: Floats,
    means: Floats,
    scatters: Floats,
    minima: Floats,
    maxima: Floats,
) -> None: ...
def accumulate_variances(
    X: Array,
    class_indices: NDArray[np.intc],
    weights: Floats | None,
    total_weights: Floats,
    total_squared_weights: Floats,
    means: Floats,
    scatters: Floats,
    minima: Floats,
    maxima: Floats,
) -> None: ...
def estimate_soft_row_nanoseconds(p: int) -> float: ...
def make_soft_accumulators(n_shards: int, n_components: int, p: int) -> Floats: ...
def accumulate_soft_moments(X: Array, weights: Array, accumulators: Floats) -> None: ...
def finalize_soft_moments(accumulators: Floats, means: Array, covariances: Array) -> int: ...
def compute_leave_one_out(
    projected_residuals: Floats,
    projected_shifts: Floats,
    axis_weights: Floats,
    cross_products: Floats,
    squared_shifts: Floats,
    axis_bounds: Array,
    class_terms: Floats,
    row_terms: Floats,
    row_labels: Array,
    class_labels: Array,
    distances: Floats,
    log_dets: Floats,
) -> None: ...

class Calibrator:
    def __init__(
        self, class_indices: Array, weights: Floats, log_priors: Floats, offset_std: float
    ) -> None: ...
    @property
    def temperature(self) -> float: ...
    @property
    def offsets(self) -> Floats: ...
    def fit(
        self,
        distances: Floats,
        log_dets: Floats,
        scales: Floats,
        intercepts: Floats,
        degrees_of_freedom: float,
        tolerance: float,
        incumbent_loss: float,
    ) -> float: ...
