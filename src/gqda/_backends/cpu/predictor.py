"""The part of the CPU back end that all rules share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from gqda._backends import output_specs as specs
from gqda._backends.cpu import batches
from gqda._backends.cpu.batches import (
    KERNEL_OUTPUTS,
    BatchScorer,
    Fallback,
    Postprocess,
    make_postprocess_fallback,
    score_table,
)
from gqda._backends.cpu.contributions import compute_contributions
from gqda._backends.output_specs import OutputSpec
from gqda._backends.predictor import Cache, ModelParameters, ScoringOptions
from gqda._input import Schema, Table, as_table, check_costs, check_nan_policy, is_default_index
from gqda._rules.batch import Batch
from gqda._runtime.literals import read_literal_rows
from gqda._types import Array, Floats, NanPolicy, Rows

if TYPE_CHECKING:
    from gqda._simd.scoring import Scorer

type ScorerFactory = Callable[[Floats], Scorer]  # from (K,) log priors to a scorer, cheaply

_MIN_ROWS_FOR_LABEL_SCORER = 16  # fewer do not fill a float32 vector


class DirectScorer(Protocol):
    """The one-step path of a kernel's scorer. It returns None for input that it cannot take."""

    def score_small_batch(self, X: object, output: int, classes: Array | None = None, /) -> Any: ...


class Pipeline(NamedTuple):
    """The steps that compute one output for a chunk of rows."""

    scorer: BatchScorer
    kernel_output: int
    fallback: Fallback | None = None  # for the rows that the scorer rejects
    postprocess: Postprocess | None = None
    copies_rows: bool = False  # whether a step may copy the chunk's rows

    def append_step(self, step: Postprocess) -> Pipeline:
        """Return the pipeline that also applies `step` to this one's result."""
        previous = self.postprocess
        if previous is None:
            return self._replace(postprocess=step, copies_rows=True)
        return self._replace(postprocess=lambda rows, values: step(rows, previous(rows, values)))


class CpuPredictor(ABC):
    """The `Predictor` that runs the compiled kernels. Each kind of rule has a subclass.

    Attributes
    ----------
    rule_cache : Cache
        Holds what does not depend on the priors. `Model.with_priors` shares it.
    model_cache : Cache
        Holds the rest.
    scorer : Scorer
        Computes each output of KERNEL_OUTPUTS.
    labels : ndarray or None
        The classes, or None if they equal their indices.
    direct_kernels : dict
        The scorer and kernel output with which a small array is scored in one step, by output.
    """

    def __init__(self, parameters: ModelParameters, rule_cache: Cache) -> None:
        self.parameters = parameters
        self.rule_cache = rule_cache
        self.model_cache = Cache()
        self.n_features: int = parameters.rule.means.shape[1]
        self.feature_names = parameters.names
        self.log_priors = parameters.log_priors
        self.itemsize = np.dtype(parameters.dtype).itemsize
        self.scorer = rule_cache.get_or_build("scorer factory", self._pack_rule)(self.log_priors)
        classes = parameters.classes
        are_indices = classes.dtype == np.intp and is_default_index(classes.tolist())
        self.labels = None if are_indices else classes
        self.direct_kernels: dict[OutputSpec, tuple[DirectScorer, int]] = {
            output: (self.scorer, kernel_output) for output, kernel_output in KERNEL_OUTPUTS.items()
        }

    # Specific to the rule

    @abstractmethod
    def _pack_rule(self) -> ScorerFactory:
        """Do all the packing that does not depend on the priors."""

    @abstractmethod
    def _make_missing_value_fallback(self, output: OutputSpec) -> Fallback:
        """Return the fallback that computes an output of KERNEL_OUTPUTS for rows with NaN."""

    @abstractmethod
    def _make_distance_step(self, output: OutputSpec, argument: Any) -> Postprocess:
        """Return the step from the scorer's distances to `output`."""

    def _pack_fused_scorer(self, output: OutputSpec) -> Scorer | None:
        """Return a scorer whose distance output is `output`, or None if there is no such kernel."""
        return None

    def check_output(self, output: OutputSpec) -> None:  # noqa: B027
        """Raise ValueError if the rule does not have `output`."""

    def validate_nan_policy(self, nan_policy: NanPolicy) -> bool:
        """Return whether to omit missing values. Raises if the policy is unknown or unsupported."""
        return check_nan_policy(nan_policy)

    def _diagnose_row(self, table: Table, row: int) -> None:  # noqa: B027
        """Raise an error specific to the rule, if one explains why `row` could not be scored."""

    @property
    def label_scorer(self) -> BatchScorer:
        """The fastest scorer of LABELS for large tables."""
        return self.scorer

    # The one-step path

    def select_direct_kernel(
        self, output: OutputSpec, omit_missing: bool, argument: Any
    ) -> tuple[DirectScorer, int] | None:
        """Return the entry that `direct_kernels` lacks for `output`, or None if there is none."""
        if output is specs.MIN_COST_LABELS:
            return self._pack_cost_scorer(argument), batches.LABELS
        self.check_output(output)
        scorer = self._get_fused_scorer(output)
        if scorer is None:
            return None
        self.direct_kernels[output] = (scorer, batches.DISTANCES)
        return self.direct_kernels[output]

    def _get_fused_scorer(self, output: OutputSpec) -> Scorer | None:
        return self.rule_cache.get_or_build(output, lambda: self._pack_fused_scorer(output))

    def _pack_cost_scorer(self, costs: Any) -> Scorer:
        """Return the scorer whose labels minimize the expected `costs`, as the user passed them."""
        classes = self.parameters.classes
        scorer = (  # the fastest conversion that succeeds
            self.scorer.with_costs(costs)
            or self.scorer.with_costs(read_literal_rows(costs, len(classes)))
            or self.scorer.with_costs(check_costs(costs, classes))
        )
        assert scorer is not None
        return scorer

    # The general path

    def make_table(self, Z: Rows) -> Table:
        """Return the rows `Z` as a table with the model's columns."""
        return as_table(Z, any_shape=True, schema=Schema(self.feature_names, self.n_features))

    def compute(self, output: OutputSpec, table: Table, options: ScoringOptions) -> Any:
        """Return `output` for the rows of `table`, with the leading axes of the user's input."""
        labels = self.labels if output.is_label else None
        values = table.restore_shape(self.compute_array(output, table, options, labels))
        return output.unpack(np, values, self.log_priors) if output.unpack else values

    def compute_array(
        self, output: OutputSpec, table: Table, options: ScoringOptions, labels: Array | None = None
    ) -> Array:
        """Return the values of `output.formula` for all rows of `table`, along one leading axis.

        If `labels` is given, the values are indices that are looked up in it.
        """
        parameters = self.parameters
        if output.check_row_count:
            output.check_row_count(parameters, table.n_rows)
        if output is specs.CONTRIBUTIONS:  # has no kernel
            baseline = output.prepare_argument(parameters, options.argument)
            return compute_contributions(parameters.rule, table, baseline, parameters.dtype)
        scorer, kernel_output, fallback, postprocess, copies_rows = self.build_pipeline(
            output, options
        )
        if output is specs.LABELS and table.n_rows >= _MIN_ROWS_FOR_LABEL_SCORER:
            scorer = self.label_scorer
        dtype: Any = np.intp if output.is_label else output.cpu_dtype or parameters.dtype
        if labels is not None:
            dtype = labels.dtype
            postprocess = _append_label_lookup(postprocess, labels)
        return score_table(
            scorer,
            table,
            kernel_output,
            np.intp if kernel_output == batches.LABELS else parameters.dtype,
            options.workers,
            self._diagnose_row,
            out=np.empty(
                (table.n_rows, *output.get_row_shape(parameters, options.argument)), dtype
            ),
            postprocess=postprocess,
            fallback=fallback,
            copies_rows=copies_rows,
            omit_missing=options.omit_missing,
        )

    def build_pipeline(self, output: OutputSpec, options: ScoringOptions) -> Pipeline:
        """Return the steps for `output`: its kernel if it has one, with its formula as fallback."""
        if output in KERNEL_OUTPUTS:
            fallback = self._make_missing_value_fallback(output) if options.omit_missing else None
            return Pipeline(self.scorer, KERNEL_OUTPUTS[output], fallback)
        fused_scorer: Scorer | None
        if output is specs.MIN_COST_LABELS:
            fused_scorer = self._pack_cost_scorer(options.argument)
            kernel_output = batches.LABELS
            if not options.omit_missing:  # the formula would reject the same rows
                return Pipeline(fused_scorer, kernel_output)
        else:
            fused_scorer = self._get_fused_scorer(output)
            kernel_output = batches.DISTANCES
        assert output.source is not None
        step = self.make_formula_step(output, options.argument)
        unfused = self.build_pipeline(output.source, options)
        if fused_scorer is None:
            return unfused.append_step(step)
        assert unfused.postprocess is None
        fallback = make_postprocess_fallback(
            unfused.scorer, unfused.kernel_output, self.parameters.dtype, unfused.fallback, step
        )
        return Pipeline(fused_scorer, kernel_output, fallback, copies_rows=options.omit_missing)

    def make_formula_step(self, output: OutputSpec, argument: Any = None) -> Postprocess:
        """Return the step that applies `output.formula` to the values of `output.source`."""
        parameters = self.parameters
        argument = output.prepare_argument(parameters, argument)
        if output.source is specs.ACTIVE_DISTANCES:
            return self._make_distance_step(output, argument)

        def apply_formula(rows: Array, values: Array) -> Any:
            batch = Batch(
                xp=np,
                rows=rows,
                rule=parameters.rule,
                log_priors=self.log_priors,
                dtype=parameters.dtype,
                null_distribution=parameters.null_distribution,
                argument=argument,
                check_magnitude=False,
            )
            return output.formula(batch, values)

        return apply_formula


def _append_label_lookup(postprocess: Postprocess | None, labels: Array) -> Postprocess:
    """Return the step that applies `postprocess`, if any, and looks up the result in `labels`."""
    if postprocess is None:
        return lambda rows, indices: labels.take(indices)
    return lambda rows, values: labels.take(postprocess(rows, values))
