"""The CPU predictor of a Gaussian rule."""

import math
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gqda._backends import output_specs as specs
from gqda._backends.cpu import batches
from gqda._backends.cpu.batches import BatchScorer, Fallback, Postprocess
from gqda._backends.cpu.distance_outputs import pack_fused_scorer
from gqda._backends.cpu.marginal import MissingValueScorer
from gqda._backends.cpu.mixed_precision import MixedPrecisionScorer, pack_float32_pass
from gqda._backends.cpu.packing import pack_gaussian
from gqda._backends.cpu.predictor import CpuPredictor, DirectScorer, ScorerFactory
from gqda._backends.output_specs import OutputSpec
from gqda._backends.predictor import ScoringOptions
from gqda._input import Table
from gqda._rules.gaussian import Gaussian
from gqda._types import Array, Floats

if TYPE_CHECKING:
    from gqda._simd.scoring import Scorer


class GaussianPredictor(CpuPredictor):
    """Adds fused distance outputs, missing values and the mixed-precision pass for labels."""

    @property
    def rule(self) -> Gaussian:
        assert isinstance(self.parameters.rule, Gaussian)
        return self.parameters.rule

    @cached_property
    def missing_value_scorer(self) -> MissingValueScorer:
        return self.rule_cache.get_or_build("missing values", lambda: MissingValueScorer(self.rule))

    @property
    def float32_factory(self) -> ScorerFactory | None:
        """The factory of the float32 pass for labels, or None if the model does not use one."""
        if self.itemsize == 4:
            return None
        return self.rule_cache.get_or_build("float32 pass", lambda: pack_float32_pass(self.rule))

    @cached_property
    def label_scorer(self) -> BatchScorer:
        factory = self.float32_factory
        return (
            MixedPrecisionScorer(factory(self.log_priors), self.scorer) if factory else self.scorer
        )

    @cached_property
    def _term_scorer(self) -> CompleteRowTermScorer:
        return CompleteRowTermScorer(self.rule, self.scorer, self.log_priors)

    def _pack_rule(self) -> ScorerFactory:
        return pack_gaussian(self.rule, self.itemsize)

    def _pack_fused_scorer(self, output: OutputSpec) -> Scorer | None:
        return pack_fused_scorer(output, self.rule, self.parameters.null_distribution, self.scorer)

    def _make_missing_value_fallback(self, output: OutputSpec) -> Fallback:
        return partial(self.missing_value_scorer.score, self.log_priors, output)

    def _make_distance_step(self, output: OutputSpec, argument: Any) -> Postprocess:
        evaluate = self.missing_value_scorer.evaluate_formula
        return partial(evaluate, output, self.parameters, self.log_priors, argument)

    def select_direct_kernel(
        self, output: OutputSpec, omit_missing: bool, argument: Any
    ) -> tuple[DirectScorer, int] | None:
        if output is specs.SCORE_TERMS and not omit_missing:
            return self._term_scorer, batches.DISTANCES
        return CpuPredictor.select_direct_kernel(self, output, omit_missing, argument)

    def compute(self, output: OutputSpec, table: Table, options: ScoringOptions) -> Any:
        if output is specs.SCORE_TERMS and not options.omit_missing:
            distances = super().compute(specs.ACTIVE_DISTANCES, table, options)
            return self._term_scorer.split_distances(distances)
        return super().compute(output, table, options)


class CompleteRowTermScorer:
    """A fast path to SCORE_TERMS for rows with no missing value, whose volumes are all equal."""

    def __init__(self, rule: Gaussian, scorer: Scorer, log_priors: Floats) -> None:
        self._rule = rule
        self._scorer = scorer
        self._log_priors = log_priors
        self._volumes = -rule.covariances.compute_log_dets(np) / 2
        self._intercept_corrections = rule.compute_intercepts(np) - self._volumes

    def score_small_batch(self, X: object, output: int, classes: Array | None = None, /) -> Any:
        """Return the terms for the rows `X`, or None if the scorer's one-step path rejects them."""
        distances = self._scorer.score_small_batch(X, output)
        return None if distances is None else self.split_distances(distances)

    def split_distances(self, distances: Array) -> tuple[Floats, ...]:
        """Return the log prior, volume, distance and correction. May overwrite `distances`."""
        distance = distances.astype(np.float64, copy=False)
        correction = self._rule.compute_distance_terms(np, distance)
        distance *= -0.5
        correction -= distance
        correction += self._intercept_corrections
        log_prior = _repeat_for_rows(self._log_priors, distance.shape)
        return log_prior, _repeat_for_rows(self._volumes, distance.shape), distance, correction


def _repeat_for_rows(values: Floats, shape: tuple[int, ...]) -> Floats:
    """Expand (K,) `values` to `shape`. Several times as fast as broadcasting along a short axis."""
    return values[None].repeat(math.prod(shape[:-1]), 0).reshape(shape)
