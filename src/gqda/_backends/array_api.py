"""The array API back end: evaluating `_rules/outputs.py` on the device that holds the rows.

Rows are processed a block at a time. A row without a valid result is passed to the CPU back end,
which either scores it or raises the usual error.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gqda._backends import output_specs as specs
from gqda._backends.cpu.predictor import CpuPredictor
from gqda._backends.output_specs import OutputSpec
from gqda._backends.predictor import Cache, ScoringOptions
from gqda._input import ArrayAdapter, Table, as_table, get_array_adapter
from gqda._rules.adapted_rule import AdaptedRule, adapt_rule
from gqda._rules.array_api import gather
from gqda._rules.batch import Batch
from gqda._rules.posterior import append_sentinel_label
from gqda._rules.records import Record
from gqda._rules.tiles import get_rows_per_block, iter_slices
from gqda._types import Array


class ArrayApiPredictor:
    """The `Predictor` of any rule for the array that `adapter` wraps, and so for one call."""

    def __init__(self, cpu_predictor: CpuPredictor, adapter: ArrayAdapter) -> None:
        self._cpu_predictor = cpu_predictor
        self._parameters = cpu_predictor.parameters
        self._adapter = adapter

    def supports_output(self, output: OutputSpec) -> bool:
        """Return whether `output` has an array API implementation for this rule."""
        rule = self._parameters.rule
        return not output.needs_distances or rule.gaussian is rule

    def supports_dtype(self) -> bool:
        """Return whether the device can compute in the model's dtype."""
        with self._adapter.make_compute_context():
            return self._parameters.dtype in self._adapter.supported_dtypes

    def compute(self, output: OutputSpec, table: Table, options: ScoringOptions) -> Any:
        """Return `output` on the device, for the `table` that describes the library's array."""
        adapter = self._adapter
        classes = self._parameters.classes
        argument = output.prepare_argument(self._parameters, options.argument)
        if output.check_row_count:
            output.check_row_count(self._parameters, table.n_rows)
        if options.omit_missing and not adapter.has_values:
            table.read(0, 0)  # raises, to say that the values are needed
        if adapter.tracks_gradients and not self.supports_dtype():
            raise ValueError(
                "The model computes in float64, which X's library or device does not allow here. "
                'Use model.astype("float32"), or for JAX set jax_enable_x64.'
            )
        # Choose the result's dtypes first: `computing` may enable more than the caller has.
        dtype = adapter.get_device_dtype(
            np.dtype(np.intp if output.is_label else self._parameters.dtype)
        )
        has_device_labels = output.is_label and adapter.is_representable(classes)
        label_dtype = adapter.get_device_dtype(classes.dtype) if has_device_labels else None
        with adapter.make_compute_context():
            values = self._compute_blocks(output, table, options, argument, dtype)
            if output.is_label:
                return self._look_up_labels(values, label_dtype)
            return output.unpack(adapter.xp, values, self._log_priors) if output.unpack else values

    def _compute_blocks(
        self,
        output: OutputSpec,
        table: Table,
        options: ScoringOptions,
        argument: Any,
        dtype: np.dtype[Any],
    ) -> Any:
        """Return the values of `output.formula` in `dtype`, with the leading axes of `table`.

        While the array is being traced no error can be raised, so an invalid row gets NaN or −1.
        """
        adapter = self._adapter
        parameters = self._parameters
        xp = adapter.xp
        full_dtype = adapter.get_device_dtype(np.dtype(np.float64)).name
        if isinstance(argument, np.ndarray):
            argument_dtype = full_dtype if output.has_full_precision_argument else parameters.dtype
            argument = copy_to_device(adapter, argument, argument_dtype)
        entries_per_row = math.prod(output.get_row_shape(parameters, options.argument))
        step = get_rows_per_block(max(entries_per_row, parameters.rule.entries_per_row))

        def iter_blocks() -> Iterator[Any]:
            for block in iter_slices(table.n_rows, step) if table.n_rows else [slice(0, 0)]:
                batch = DeviceBatch(
                    xp=xp,
                    rows=adapter.slice_rows(block.start, block.stop),
                    rule=parameters.rule,
                    log_priors=self._log_priors,
                    dtype=parameters.dtype,
                    null_distribution=parameters.null_distribution,
                    argument=argument,
                    adapter=adapter,
                    cache=self._cpu_predictor.rule_cache,
                    full_dtype=full_dtype,
                )
                values, is_valid = _evaluate_output(output, batch)
                values = batch.cast(values, dtype.name)
                mask = is_valid[(..., *[None] * (values.ndim - 1))]
                if not adapter.has_values:
                    values = xp.where(mask, values, math.nan if dtype.kind == "f" else -1)
                elif not xp.all(is_valid):
                    invalid = np.flatnonzero(~adapter.to_host(is_valid))
                    rows = xp.take(batch.rows, adapter.from_host(invalid), axis=0)
                    rescored = np.zeros(tuple(values.shape), dtype)
                    indices = block.start + invalid
                    rescored[invalid] = self._score_on_cpu(output, rows, indices, table, options)
                    _require_no_gradient(values, table, int(indices[0]))
                    values = xp.where(mask, values, adapter.from_host(rescored))
                yield values

        values = adapter.concatenate_blocks(iter_blocks(), table.n_rows)
        return xp.reshape(values, (*table.row_shape, *values.shape[1:]))

    def _score_on_cpu(
        self, output: OutputSpec, rows: Any, indices: Array, table: Table, options: ScoringOptions
    ) -> Array:
        """Return `output` for the device's `rows`, which are those at `indices` in `table`."""
        subset = as_table(rows)._replace(
            row_formatter=lambda row: table.format_row(int(indices[row]))
        )
        return self._cpu_predictor.compute_array(output, subset, options)

    def _look_up_labels(self, class_indices: Any, dtype: np.dtype[Any] | None) -> Any:
        """Return the labels in `dtype` on the device, or as a NumPy array if `dtype` is None."""
        classes = self._parameters.classes
        if dtype is None:
            return classes[self._adapter.to_host(class_indices)]
        labels = self._load(
            "labels", dtype.name, lambda: append_sentinel_label(classes.astype(dtype))
        )
        return gather(self._adapter.xp, labels, class_indices)

    @cached_property
    def _log_priors(self) -> Any:
        return self._load("log priors", self._parameters.dtype, lambda: self._parameters.log_priors)

    def _load(self, name: str, dtype: str, build: Callable[[], Array]) -> Any:
        """Return the device's copy of an array that belongs to the model rather than its rule."""
        return load_on_device(self._cpu_predictor.model_cache, self._adapter, name, dtype, build)


@dataclass(eq=False, kw_only=True)
class DeviceBatch(Batch):
    """A `Batch` on a device, to which each parameter is copied only once."""

    adapter: ArrayAdapter
    cache: Cache
    full_dtype: str  # the widest float dtype of the device

    def cast(self, array: Any, dtype: str) -> Any:
        """Return `array` in the dtype of this name."""
        return self.xp.astype(array, getattr(self.xp, dtype), copy=False)

    def _get_dtype(self, full_precision: bool) -> str:
        return self.full_dtype if full_precision else self.dtype

    @property
    def full_precision_rows(self) -> Any:
        return self.cast(self.rows, self.full_dtype)

    def load_parameter(
        self, name: str, build: Callable[[], Any], full_precision: bool = False
    ) -> Any:
        dtype = self._get_dtype(full_precision)
        return load_on_device(self.cache, self.adapter, name, dtype, build)

    def load_rule(self, full_precision: bool = False) -> AdaptedRule:
        dtype = self._get_dtype(full_precision)
        adapted: AdaptedRule = self.load_parameter(
            "rule", lambda: adapt_rule(self.rule, dtype), full_precision
        )
        return adapted

    def prepare_rows(self, rows: Any, adapted: AdaptedRule, full_precision: bool = False) -> Any:
        dtype = self._get_dtype(full_precision)
        if rows.dtype != self.xp.float64:  # float64 rows are shifted before they are rounded
            rows = self.cast(rows, dtype)
        return self.cast(adapted.shift_rows(rows), dtype)

    def apply_on_host(self, function: Callable[[Array], Array], values: Any) -> Any:
        """Copy `values` to the host and back. A non-finite value gives NaN, to mark its row."""
        host_values = self.adapter.to_host(values).astype(float)
        results = np.where(np.isfinite(host_values), function(host_values), np.nan)
        return self.adapter.from_host(results)


def _evaluate_output(output: OutputSpec, batch: DeviceBatch) -> tuple[Any, Any]:
    """Return the values of `output` for `batch`, and an (n,) mask of the rows that are valid."""
    xp = batch.xp
    if output is specs.SCORES:
        scores = output.formula(batch)
        is_expected = xp.isfinite(scores) | xp.isinf(batch.log_priors)
        return scores, batch.get_posterior(scores).is_valid & xp.all(is_expected, axis=1)
    if output.source is None:
        values = output.formula(batch)
    elif output.source is specs.ACTIVE_DISTANCES:
        values = output.formula(batch, output.source.formula(batch))
    else:
        source_values, is_valid = _evaluate_output(output.source, batch)
        return output.formula(batch, source_values), is_valid
    values = batch.cast(values, batch.dtype)
    return values, xp.all(xp.isfinite(values), axis=tuple(range(1, values.ndim)))


def _require_no_gradient(values: Any, table: Table, row: int) -> None:
    """Raise ValueError if `values` need gradients, which `row` lacks after CPU scoring."""
    adapter = get_array_adapter(values)
    if adapter and adapter.tracks_gradients:
        raise ValueError(
            f"X has no gradient at {table.format_row(row)}, which has a missing value or is "
            "too far from the classes to be scored on the device. Detach X to score it."
        )


def load_on_device(
    cache: Cache, adapter: ArrayAdapter, name: str, dtype: str, build: Callable[[], Any]
) -> Any:
    """Return the cached copy of ``build()`` on the device of `adapter`, with floats in `dtype`."""

    def build_on_device() -> Any:
        with adapter.make_cache_context():
            return copy_to_device(adapter, build(), dtype)

    # CuPy's devices are not hashable, and JAX's dtypes depend on a global flag.
    key = (adapter.xp.__name__, repr(adapter.device), tuple(adapter.supported_dtypes), name, dtype)
    return cache.get_or_build(key, build_on_device)


def copy_to_device(adapter: ArrayAdapter, value: Record | Array, dtype: str) -> Any:
    """Return a copy of an array or record on the device of `adapter`, with floats in `dtype`."""
    if isinstance(value, Record):
        return value.map_arrays(lambda array: copy_to_device(adapter, array, dtype))
    return adapter.from_host(np.array(value, dtype if value.dtype.kind == "f" else None))
