"""The CPU predictors of the screening rules."""

from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
from scipy.linalg import eigvalsh

from gqda._backends import output_specs as specs
from gqda._backends.cpu import batches
from gqda._backends.cpu.batches import raise_row_error, run_in_chunks
from gqda._backends.cpu.layout import MAX_DENSE_ENTRIES
from gqda._backends.cpu.predictor import CpuPredictor, ScorerFactory
from gqda._backends.output_specs import OutputSpec
from gqda._backends.predictor import ScoringOptions
from gqda._input import IMPUTE_REMEDY, Table
from gqda._rules.factors import (
    SINGULAR_EIGENVALUE,
    compute_correlation,
    describe_dependence,
    make_singular_class_error,
)
from gqda._rules.screening import Componentwise, Screening, Subgroup
from gqda._runtime.dispatch import get_scoring_kernels
from gqda._types import Array, Floats, NanPolicy

if TYPE_CHECKING:
    from gqda._simd.scoring import ScreeningScorer

# Full matrices score up to 7 times as fast as loadings of a large rank, and equally fast at rank
# 100. So they are built if they are small, or at most this many times the size of the loadings.
_MAX_SIZE_RATIO = 4
_FLOAT32_SINGULAR_EIGENVALUE = 1e-5


class ScreeningPredictor(CpuPredictor):
    """A screening rule has no distances and no marginals, and has its own explanation."""

    def _raise_unsupported(self, name: str) -> NoReturn:
        raise ValueError(
            f"{name} needs a factor of each full covariance, which the screening method "
            f'"{self.parameters.method}" does not have. Use explain(), or fit with method="auto".'
        )

    def check_output(self, output: OutputSpec) -> None:
        if output.needs_distances and output is not specs.SCORE_TERMS:
            self._raise_unsupported(output.name)

    def validate_nan_policy(self, nan_policy: NanPolicy) -> bool:
        if super().validate_nan_policy(nan_policy):
            self._raise_unsupported('nan_policy="omit"')
        return False

    def _make_missing_value_fallback(self, output: OutputSpec) -> NoReturn:
        self._raise_unsupported('nan_policy="omit"')

    def _make_distance_step(self, output: OutputSpec, argument: Any) -> NoReturn:
        self._raise_unsupported(output.name)

    def compute(self, output: OutputSpec, table: Table, options: ScoringOptions) -> Any:
        if output is specs.SCORE_TERMS:
            return tuple(
                map(table.restore_shape, self._compute_score_terms(table, options.workers))
            )
        return super().compute(output, table, options)

    def _compute_score_terms(self, table: Table, workers: int | None) -> tuple[Array, ...]:
        """Return the four (n, K) terms of each smallest margin, its competitor and features."""
        competitors, features = self._allocate_comparisons(table.n_rows)
        terms = np.zeros((4, *competitors.shape))
        log_priors = self.log_priors
        has_prior = np.isfinite(log_priors)

        def explain_chunk(start: int, stop: int, n_threads: int) -> None:
            chunk = slice(start, stop)
            scores, differences, failed_row = self._trace_comparisons(
                table.read(start, stop), competitors[chunk], features[chunk], n_threads
            )
            if failed_row >= 0:
                raise_row_error(table, start + failed_row, self._diagnose_row)
            is_behind = (scores < 0) & has_prior  # the terms of the best class are all 0
            log_prior, volume, distance, correction = terms[:, chunk]
            log_prior[:, ~has_prior] = -np.inf
            with np.errstate(invalid="ignore"):
                np.copyto(log_prior, log_priors - log_priors[competitors[chunk]], where=is_behind)
                np.copyto(distance, differences[..., 0] / 2, where=is_behind)
                np.copyto(volume, differences[..., 1] / 2, where=is_behind)
                np.copyto(correction, scores - (log_prior + volume + distance), where=is_behind)

        bytes_per_row = 8 * (table.copies_on_read * table.n_features + 6 * len(log_priors))
        run_in_chunks(
            explain_chunk, self.scorer, batches.SCORES, table.n_rows, bytes_per_row, workers
        )
        return *terms, competitors, features

    def _allocate_comparisons(self, n_rows: int) -> tuple[Array, Array]:
        """Return empty arrays for the (n, K) competing classes and (n, K, screen_size) features."""
        shape = (n_rows, len(self.log_priors))
        screen_size = cast(Screening, self.parameters.rule).screen_size
        return np.empty(shape, np.intp), np.empty((*shape, screen_size), np.intp)

    def _trace_comparisons(
        self, rows: Array, competitors: Array, features: Array, n_threads: int = 1
    ) -> tuple[Array, Floats, int]:
        """Score `rows`, and write each class's decisive comparison to `competitors` and `features`.

        Returns the (n, K) scores, the (n, K, 2) differences in squared distance and in
        log-determinant, and the index of the first row that failed, or -1.
        """
        scores = np.empty(competitors.shape, self.parameters.dtype)
        differences = np.empty((*competitors.shape, 2))
        scorer = cast("ScreeningScorer", self.scorer)
        failed_row = scorer.score_with_trace(
            rows, scores, competitors, differences, features, n_threads
        )
        return scores, differences, failed_row

    def _diagnose_row(self, table: Table, row: int) -> None:
        """Raise if `row` has a missing value, or selects features whose covariance is singular."""
        remedy = f'{IMPUTE_REMEDY} Only the methods that do not screen take nan_policy="omit".'
        table.check_finite(row, row + 1, remedy=remedy)
        parameters = self.parameters
        scatters = cast(Screening, parameters.rule).scatters
        competitors, features = self._allocate_comparisons(1)
        _, differences, _ = self._trace_comparisons(table.read(row, row + 1), competitors, features)
        for k in np.flatnonzero(np.isnan(differences[0, :, 1])):
            pair = [int(k), int(competitors[0, k])]
            selected = features[0, k]
            matrices = [
                scatters.compute_submatrices(np, index, selected[None])[0] for index in pair
            ]
            side = int(np.argmin([eigvalsh(compute_correlation(matrix))[0] for matrix in matrices]))
            cause = describe_dependence(matrices[side], selected.tolist(), parameters.names)
            raise make_singular_class_error(
                parameters.classes,
                pair[side],
                f"on the features chosen for {table.format_row(row)}, "
                f"in {parameters.dtype}, {cause}",
                "drop the redundant columns",
            )


class SubgroupPredictor(ScreeningPredictor):
    """The predictor of a `Subgroup` rule."""

    def _pack_rule(self) -> ScorerFactory:
        rule = cast(Subgroup, self.parameters.rule)
        kernels = get_scoring_kernels(self.itemsize, rule.screen_size)
        distance_kernel = kernels.DenseDistanceKernel(rule.whiteners, rule.means, rule.group_starts)
        return lambda log_priors: kernels.SubgroupScorer(
            distance_kernel, rule.log_dets, log_priors, rule.scales, rule.offsets
        )


class ComponentwisePredictor(ScreeningPredictor):
    """The predictor of a `Componentwise` rule."""

    def _pack_rule(self) -> ScorerFactory:
        rule = cast(Componentwise, self.parameters.rule)
        itemsize = self.itemsize
        stored = rule.scatters.stored_array
        n_dense_entries = rule.means.size * rule.means.shape[1]
        if n_dense_entries > max(MAX_DENSE_ENTRIES, _MAX_SIZE_RATIO * stored.size):
            scatters = np.ascontiguousarray(stored)
        else:
            scatters = rule.scatters.to_matrices()
        tolerance = SINGULAR_EIGENVALUE if itemsize == 8 else _FLOAT32_SINGULAR_EIGENVALUE
        return lambda log_priors: get_scoring_kernels(itemsize).ComponentwiseScorer(
            rule.means,
            scatters,
            rule.feature_weights,
            rule.feature_offsets,
            rule.screen_size,
            log_priors,
            rule.scales,
            rule.offsets,
            tolerance,
        )
