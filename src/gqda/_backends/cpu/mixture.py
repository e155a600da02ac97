"""The CPU predictor of a mixture, which wraps the scorer of its components."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gqda._backends import output_specs as specs
from gqda._backends.cpu.batches import (
    KERNEL_OUTPUTS,
    Fallback,
    Postprocess,
    find_unscored_rows,
    score_rows,
)
from gqda._backends.cpu.distance_outputs import pack_fused_scorer
from gqda._backends.cpu.marginal import MissingValueScorer, convert_scores
from gqda._backends.cpu.packing import pack_gaussian
from gqda._backends.cpu.predictor import CpuPredictor, ScorerFactory
from gqda._backends.output_specs import OutputSpec
from gqda._rules.mixture import Mixture
from gqda._rules.tiles import split_evenly
from gqda._runtime.dispatch import get_defining_module
from gqda._types import Array, Floats

if TYPE_CHECKING:
    from gqda._simd.scoring import Scorer

# The kernel's codes for reducing the components' values to their class's
_REDUCE_MIN = -1
_REDUCE_LOG_SUM = 0
_REDUCE_MAX = 1
_KERNEL_REDUCTIONS = {
    specs.SQUARED_MAHALANOBIS: _REDUCE_MIN,
    specs.TYPICALITY: _REDUCE_MAX,
    specs.LOG_DENSITY: _REDUCE_LOG_SUM,
}

_BLOCK_ENTRIES = 1 << 17  # of a block's rows × components: 1 MB
_MIN_BLOCK_ROWS = 64


class MixturePredictor(CpuPredictor):
    """Computes each output for the components, and reduces it to the classes."""

    @cached_property
    def _packed(self) -> PackedMixture:
        rule = self.parameters.rule
        assert isinstance(rule, Mixture)
        return self.rule_cache.get_or_build("mixture", lambda: PackedMixture(rule, self.itemsize))

    def _pack_rule(self) -> ScorerFactory:
        return self._packed.create_scorer

    def _pack_fused_scorer(self, output: OutputSpec) -> Scorer | None:
        if output not in _KERNEL_REDUCTIONS:
            return None
        packed = self._packed
        null_distribution = self.parameters.null_distribution
        scorer = pack_fused_scorer(
            output, packed.rule.components, null_distribution, packed.component_scorer
        )
        if scorer is None:
            return None
        zeros = np.zeros(len(packed.rule.means))
        return packed.wrap_scorer(scorer, zeros, 1, _KERNEL_REDUCTIONS[output])

    def _make_missing_value_fallback(self, output: OutputSpec) -> Fallback:
        return partial(self._packed.score_unscored_rows, self.log_priors, output)

    def _make_distance_step(self, output: OutputSpec, argument: Any) -> Postprocess:
        packed = self._packed
        reduce_components = output.reduce_components
        if reduce_components is None:
            raise ValueError(f'{output.name} is not defined for method="mixture".')

        def compute_block(rows: Array) -> Any:
            warped = packed.warp_rows(rows)
            distances, _ = packed.score_components(warped, specs.ACTIVE_DISTANCES)
            values = packed.missing_value_scorer.evaluate_formula(
                output, self.parameters, packed.zero_log_priors, argument, warped, distances
            )
            return reduce_components(packed.rule, warped, distances, values)

        def compute_blocks(rows: Array, class_distances: Array) -> Array:
            blocks = packed.split_rows(len(rows))
            return np.concatenate([compute_block(rows[block]) for block in blocks])

        return compute_blocks


class PackedMixture:
    """The kernels of a mixture's M components, which do not depend on the priors."""

    def __init__(self, rule: Mixture, itemsize: int) -> None:
        self.rule = rule
        self.missing_value_scorer = MissingValueScorer(rule.components)
        self.zero_log_priors = np.zeros(len(rule.components.means))
        self.component_scorer = pack_gaussian(rule.components, itemsize)(self.zero_log_priors)
        self._itemsize = itemsize

    def create_scorer(self, log_priors: Floats) -> Scorer:
        """Return the scorer of the classes, whose distances are those of the nearest components."""
        temperature = self.rule.temperature
        return self.wrap_scorer(self.component_scorer, log_priors, temperature, _REDUCE_MIN)

    def wrap_scorer(
        self, scorer: Scorer, log_priors: Floats, temperature: float, reduction: int
    ) -> Scorer:
        """Wrap a `scorer` of the components in the warp and the `reduction` of its distances."""
        rule = self.rule
        kernels = get_defining_module(scorer)
        wrapped: Scorer = kernels.MixtureScorer(
            scorer,
            rule.component_offsets,
            rule.component_weights,
            log_priors,
            temperature,
            reduction,
        )
        if warp := rule.warp:
            adds_jacobian = reduction == _REDUCE_LOG_SUM
            wrapped = kernels.WarpScorer(wrapped, warp.centers, warp.inverse_scales, adds_jacobian)
        return wrapped

    def split_rows(self, n_rows: int) -> list[slice]:
        """Split `n_rows` into blocks whose values for all components fit in cache."""
        max_rows = max(_BLOCK_ENTRIES // self.rule.component_indices.size, _MIN_BLOCK_ROWS)
        return split_evenly(slice(0, n_rows), max_rows) if n_rows else []

    def warp_rows(self, rows: Array) -> Floats:
        """Return the (n, p) `rows` in the components' coordinates, in float64."""
        with np.errstate(all="ignore"):
            warped: Floats = self.rule.warp_rows(np, rows.astype(np.float64))
        return warped

    def score_components(self, warped: Floats, output: OutputSpec) -> tuple[Floats, int]:
        """Return the (n, M) distances or scores of the `warped` rows, omitting missing values.

        Also returns the index of the first row that cannot be scored, or -1.
        """
        values = np.empty((len(warped), len(self.zero_log_priors)))
        fallback = partial(self.missing_value_scorer.score, self.zero_log_priors, output)
        failed_row = score_rows(
            self._float64_scorer, KERNEL_OUTPUTS[output], fallback, warped, values
        )
        return values, failed_row

    @cached_property
    def _float64_scorer(self) -> Scorer:
        if self._itemsize == 8:
            return self.component_scorer
        return pack_gaussian(self.rule.components, 8)(self.zero_log_priors)

    def score_unscored_rows(
        self, log_priors: Floats, output: OutputSpec, rows: Array, out: Array, unscored_mask: Array
    ) -> int:
        """Write `output` for the masked `rows` to `out`, omitting missing values. A `Fallback`."""
        rule = self.rule
        is_distance = output is specs.ACTIVE_DISTANCES
        unscored = find_unscored_rows(unscored_mask)
        for block in self.split_rows(len(unscored)):
            indices = unscored[block]
            warped = self.warp_rows(rows[indices])
            values, failed_row = self.score_components(
                warped, output if is_distance else specs.SCORES
            )
            if failed_row >= 0:
                return int(indices[failed_row])
            if is_distance:
                out[indices] = rule.group_by_class(np, values).min(2)
            else:
                scores = log_priors + rule.combine_scores(np, values)
                out[indices] = convert_scores(output, scores, warped, rule, log_priors)
        return -1
