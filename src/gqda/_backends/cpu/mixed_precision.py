"""Float64 labels at float32 speed: a float32 pass decides all rows except near ties."""

from typing import TYPE_CHECKING

import numpy as np

from gqda._backends.cpu.batches import LABELS, find_unscored_rows
from gqda._backends.cpu.error_bounds import (
    MAX_STD,
    MIN_STD,
    bound_distance_errors,
    bound_float64_errors,
    get_kernel_scale,
)
from gqda._backends.cpu.packing import (
    allows_pruning,
    make_scorer_factory,
    prepare_rule,
    select_scorer_type,
)
from gqda._backends.cpu.predictor import ScorerFactory
from gqda._backends.cpu.score_differences import (
    allows_quadratic_differences,
    pack_quadratic_differences,
)
from gqda._rules.covariances import Dense
from gqda._rules.gaussian import Gaussian
from gqda._runtime.dispatch import get_scoring_kernels
from gqda._types import Array, Floats

if TYPE_CHECKING:
    from gqda._simd.scoring import Scorer

_MIN_MULTIPLICATIONS = 200  # for each row; with fewer, reading the row takes most of the time
# The float32 pass takes just over half the time, and near ties are rescored in smaller batches.
_MAX_NEAR_TIE_FRACTION = 1 / 3
# The calls that skip the pass after it exceeds that fraction, so that it wastes at most 3%
_SKIPPED_CALLS = 15


def pack_float32_pass(rule: Gaussian) -> ScorerFactory | None:
    """Pack a float32 scorer of labels that rejects near ties; None if unsafe or no faster."""
    kernels = get_scoring_kernels(4, rule.n_active)
    if kernels.CALLS_BLAS:
        return None
    prepared = prepare_rule(rule, get_scoring_kernels(8, rule.n_active))
    dense = prepared.covariances
    means = prepared.means
    n_features = means.shape[1]
    if not isinstance(dense, Dense) or means.size * n_features / 2 < _MIN_MULTIPLICATIONS:
        return None
    scale = dense.compute_error_scale(means)
    stds = scale.stds[scale.stds != 0]
    is_in_range = MIN_STD < stds.min() <= stds.max() < MAX_STD
    if not (is_in_range and bound_float64_errors(scale).max() * n_features < 1):
        return None
    if allows_quadratic_differences(prepared, kernels) and not allows_pruning(prepared):
        create = pack_quadratic_differences(prepared, dense, scale, kernels, rejects_near_ties=True)
        return make_scorer_factory(rule, create, kernels)
    whiteners = np.ascontiguousarray(dense.whiteners)
    distance_kernel = kernels.DenseDistanceKernel(
        whiteners[:, None], means, [0], *get_kernel_scale(scale)
    )
    bounds = bound_distance_errors(whiteners, means, scale, kernels)
    slopes = -rule.scales / 2
    max_log_slope = 0 if rule.tail_scales is None else -slopes.min()
    scorer_type = select_scorer_type(prepared, kernels)

    def create_scorer(intercepts: Floats) -> Scorer:
        packed_bounds = bounds.pack(kernels, n_features, intercepts, max_log_slope)
        scorer: Scorer = scorer_type(
            distance_kernel, intercepts - intercepts.max(), slopes, rule.tail_scales, packed_bounds
        )
        return scorer

    return make_scorer_factory(rule, create_scorer, kernels)


class MixedPrecisionScorer:
    """A `BatchScorer` of labels, which rescores in float64 the rows that float32 cannot decide."""

    def __init__(self, float32_scorer: Scorer, float64_scorer: Scorer) -> None:
        self._float32_scorer = float32_scorer
        self._float64_scorer = float64_scorer
        self.calls_to_skip = 0
        self.n_classes = float32_scorer.n_classes
        self.calls_blas = False
        self.estimate_row_nanoseconds = float32_scorer.estimate_row_nanoseconds

    def get_min_efficient_rows(self, output: int) -> int:
        """Return a row count at which a few percent of near ties fill a tile."""
        return 8 * self._float32_scorer.get_min_efficient_rows(output)

    def score(
        self,
        X: Array,
        output: int,
        out: Array,
        unscored_mask: Array | None = None,
        n_threads: int = 1,
    ) -> int:
        """Write the class indices of the rows `X` to `out`, exactly as the float64 scorer would."""
        if self.calls_to_skip > 0:  # threads may race on this counter, as no label depends on it
            self.calls_to_skip -= 1
            return self._float64_scorer.score(X, LABELS, out, unscored_mask, n_threads)
        near_tie_mask = np.zeros(len(X), np.uint8)
        self._float32_scorer.score(X, LABELS, out, near_tie_mask, n_threads)
        n_near_ties = np.count_nonzero(near_tie_mask)
        if n_near_ties > _MAX_NEAR_TIE_FRACTION * len(X):
            self.calls_to_skip = _SKIPPED_CALLS
            return self._float64_scorer.score(X, LABELS, out, unscored_mask, n_threads)
        if not n_near_ties:
            return -1
        return self._rescore_near_ties(X, find_unscored_rows(near_tie_mask), out, unscored_mask)

    def _rescore_near_ties(
        self, X: Array, indices: Array, out: Array, unscored_mask: Array | None
    ) -> int:
        """Score the rows of `X` at `indices` in float64. Returns as `score` does."""
        labels = np.empty(len(indices), np.intp)
        subset_mask = None if unscored_mask is None else np.zeros(len(indices), np.uint8)
        failed_row = self._float64_scorer.score(X[indices], LABELS, labels, subset_mask)
        out[indices] = labels
        if unscored_mask is not None:
            unscored_mask[indices] = subset_mask
        return failed_row if failed_row < 0 else int(indices[failed_row])
