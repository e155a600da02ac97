"""Scoring rows that have missing values, by marginalizing over the missing features."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gqda._backends import output_specs as specs
from gqda._backends.cpu.batches import KERNEL_OUTPUTS
from gqda._backends.cpu.layout import MAX_DENSE_ENTRIES, select_fastest_representation
from gqda._backends.cpu.score_differences import has_linear_differences
from gqda._backends.output_specs import OutputSpec
from gqda._backends.predictor import ModelParameters
from gqda._rules.batch import Batch
from gqda._rules.covariances import Covariances
from gqda._rules.gaussian import Gaussian
from gqda._rules.rule import Rule
from gqda._rules.tiles import iter_slices
from gqda._runtime.dispatch import get_scoring_kernels
from gqda._types import Array, Floats

if TYPE_CHECKING:
    from gqda._simd.scoring import MarginalDistanceKernel, MarginalScorer

_MAX_REFERENCE_ENTRIES = 1 << 20  # in one array of the reference implementation: 8 MB


class MissingValueScorer:
    """Scores the rows of a Gaussian rule that hold NaN. Its kernel is packed on first use."""

    def __init__(self, rule: Gaussian) -> None:
        self.rule = rule

    def score(
        self,
        log_priors: Floats,
        output: OutputSpec,
        rows: Array,
        out: Array,
        unscored_mask: Array,
        log_dets: Floats | None = None,
    ) -> int:
        """Write `output` for the masked `rows` to `out`, and their log-determinants to `log_dets`.

        Returns the index of the first row that cannot be scored, or -1.
        """
        kernel_output = KERNEL_OUTPUTS[output]
        failed_row = self.kernel.score(
            rows, kernel_output, out, unscored_mask, log_priors, log_dets
        )
        # Rows that are still masked go to the reference implementation, which has no size limit.
        remaining = np.flatnonzero(unscored_mask[: failed_row if failed_row >= 0 else None])
        if not len(remaining):
            return failed_row
        rule = self.rule
        failed_rows = [failed_row] if failed_row >= 0 else []
        observed_mask = ~np.isnan(rule.select_active_columns(np, rows[remaining]))
        observed_counts = observed_mask.sum(1)
        n_directions = len(rule.means) * ((rule.covariances.rank or 0) + 1)
        for n_observed in np.unique(observed_counts).tolist():
            group = np.flatnonzero(observed_counts == n_observed)
            entries_per_row = (n_observed + 1) * (n_observed + n_directions)
            for block in iter_slices(len(group), max(1, _MAX_REFERENCE_ENTRIES // entries_per_row)):
                indices = remaining[group[block]]
                columns = np.nonzero(observed_mask[group[block]])[1].reshape(
                    len(indices), n_observed
                )
                subset = rows[indices]
                with np.errstate(all="ignore"):
                    distances, block_log_dets = rule.compute_marginals(np, subset, columns)
                    if output is specs.ACTIVE_DISTANCES:
                        out[indices] = distances
                    else:
                        statistics = rule.compute_statistics(
                            np, distances, block_log_dets, n_observed
                        )
                        scores = log_priors - statistics / 2
                        out[indices] = convert_scores(output, scores, subset, rule, log_priors)
                if log_dets is not None:
                    log_dets[indices] = block_log_dets
                failed_rows += indices[~np.isfinite(distances).all(1)].tolist()
        return min(failed_rows, default=-1)

    def marginalize(self, rows: Array, distances: Array) -> tuple[Floats, Floats, Array]:
        """Return float64 distances, log-determinants and observed counts: a `Marginalize`."""
        rule = self.rule
        distances = distances.astype(np.float64)
        log_dets = np.zeros(distances.shape) + rule.covariances.compute_log_dets(np)
        n_observed = rule.n_active - rule.select_active_columns(np, np.isnan(rows)).sum(1)
        is_incomplete = n_observed < rule.n_active
        if is_incomplete.any():
            log_priors = np.zeros(len(rule.means))  # unused for distances
            mask = is_incomplete.view(np.uint8)
            self.score(log_priors, specs.ACTIVE_DISTANCES, rows, distances, mask, log_dets)
        return distances, log_dets, n_observed

    def evaluate_formula(
        self,
        output: OutputSpec,
        parameters: ModelParameters,
        log_priors: Floats,
        argument: Any,
        rows: Array,
        distances: Array,
    ) -> Any:
        """Apply `output.formula` to `rows` that may hold NaN, given their active `distances`."""
        batch = Batch(
            xp=np,
            rows=rows,
            rule=self.rule,
            log_priors=log_priors,
            dtype=parameters.dtype,
            null_distribution=parameters.null_distribution,
            argument=argument,
            marginalize=self.marginalize,
        )
        return output.formula(batch, distances)

    @cached_property
    def kernel(self) -> MarginalScorer:
        """The compiled scorer, which leaves masked the rows that exceed its limits."""
        n_features = self.rule.means.shape[1]
        excluded = self.rule.excluded_columns
        active_columns = excluded.active_columns if excluded else np.arange(n_features)
        rule = self.rule.drop_excluded_columns()
        # Indexed by the number of missing features
        coefficients = [rule.compute_coefficients(np, q) for q in range(rule.n_active, -1, -1)]
        slopes, intercepts = -np.stack(coefficients, axis=1) / 2
        center = np.sort(rule.means, axis=0)[len(rule.means) // 2].copy()
        is_linear = has_linear_differences(rule)
        covariances = rule.covariances
        if not is_linear:
            covariances = select_fastest_representation(covariances, rule.means, len(rule.means))
        scorer: MarginalScorer = get_scoring_kernels(8).MarginalScorer(
            _pack_marginals(covariances, rule.means - center),
            center,
            active_columns,
            n_features,
            intercepts,
            slopes,
            rule.adjustment.temperature,
            rule.tail_scales,
            is_linear,
        )
        return scorer


def convert_scores(
    output: OutputSpec, scores: Floats, rows: Array, rule: Rule, log_priors: Floats
) -> Any:
    """Return `output`, which is SCORES or has that source, given the (n, K) `scores` of `rows`."""
    if output is specs.SCORES:
        return scores
    batch = Batch(xp=np, rows=rows, rule=rule, log_priors=log_priors, check_magnitude=False)
    return output.formula(batch, scores)


def _pack_marginals(covariances: Covariances, centered_means: Floats) -> MarginalDistanceKernel:
    """Pack `covariances` and the (K, p) `centered_means` for the missing-value kernel."""
    kernels = get_scoring_kernels(8)
    n_classes, n_features = centered_means.shape
    precisions = covariances.decompose_precisions()
    base = precisions.base
    shared_factors = precisions.shared_factors
    if precisions.is_base_shared:
        base_means = np.zeros((1, n_features))
        low_rank_products = centered_means @ shared_factors.T @ shared_factors
        precision_products = base.solve(np, centered_means, 0) - low_rank_products
    else:
        base_means = centered_means
        precision_products = np.concatenate(
            [base.solve(np, centered_means[k, None], k) for k in range(n_classes)]
        )
    directions = np.concatenate([precision_products[:, None], precisions.class_factors], axis=1)
    is_small = centered_means.size * n_features <= MAX_DENSE_ENTRIES
    matrices = covariances.get_marginal_matrices(is_small)
    marginals: MarginalDistanceKernel = kernels.MarginalDistanceKernel(
        base.pack_distance_kernel(base_means, kernels),
        precisions.base_precisions,
        centered_means,
        np.concatenate([shared_factors, directions.reshape(-1, n_features)]),
        len(shared_factors),
        precisions.scales,
        np.ascontiguousarray(covariances.compute_log_dets(np)),
        None if matrices is None else np.ascontiguousarray(matrices),
    )
    return marginals
