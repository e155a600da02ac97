"""`Statistics`: the public, mergeable summary of training rows, from which every method fits."""

from copy import copy
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gqda._backends.cpu.threads import choose_workers
from gqda._fit.aggregation import add_chunk, merge_summaries
from gqda._fit.options import FitConfig, Options
from gqda._fit.progress import show_progress
from gqda._fit.row_split import Chunk
from gqda._fit.sampling import DEFAULT_SAMPLE_SIZE
from gqda._fit.serialization import decode_state, encode_state
from gqda._fit.summary import SampleLimit, Summary
from gqda._input import (
    as_table,
    check_integer,
    check_nan_policy,
    check_priors,
    check_row_order,
    check_weights,
    encode_labels,
)
from gqda._input.groups import compute_group_keys
from gqda._model.model import Model
from gqda._model.parameters import Parameters
from gqda._rules.mixture import Mixture
from gqda._types import Array, Floats, Method, Names, NanPolicy, Priors, Rows

# The row limit of the extra samples that `gqda.fit` may take, within the default 256 MiB
_IN_MEMORY_ROWS = 1_000_000


class Statistics:
    """A summary of training rows, built chunk by chunk and merged with ``+``.

    Any chunking gives the same model as one `fit`, up to rounding. So does any order of the rows,
    unless neighbouring rows are correlated, as in a time series. With more than `sample_size` rows,
    `fit` can use more rows for a mixture's components, and more incomplete rows. The summary's size
    is bounded, however many rows it sees. One thread at a time may update it.

    Parameters
    ----------
    sample_size : int
        **The summary holds about this many raw training rows** (or two for each class, if that is
        more), from which auto and mixture fit, so protect it as you would the data. With more rows
        than that, it also holds up to `sample_size` rows that have missing or extreme values. Long
        rows are held only up to 256 MiB, or 256 MiB for each 50,000 of a larger `sample_size`. With
        0 it holds no rows, and fits only the other methods. A `Model` never holds them.

    Examples
    --------
    >>> case = gqda.datasets.make_case(1, n=100, p=5, rng=0)
    >>> first = gqda.Statistics().update(case.X[:150], case.y[:150])
    >>> second = gqda.Statistics().update(case.X[150:], case.y[150:])
    >>> (first + second).fit().counts
    array([100., 100.])
    """

    __module__ = "gqda"

    def __init__(self, sample_size: int = DEFAULT_SAMPLE_SIZE) -> None:
        self._sample_limit = SampleLimit(check_integer(sample_size, "sample_size", 0))
        self._summary: Summary | None = None

    def update(
        self,
        X: Rows,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        nan_policy: NanPolicy = "raise",
        workers: int | None = None,
    ) -> Self:
        """Add a chunk of rows, given as in `fit`, and return this object.

        A group may span chunks. A chunk that raises an error leaves the statistics unchanged.
        """
        may_have_missing = check_nan_policy(nan_policy)
        summary = self._summary
        table = as_table(X, schema=summary and summary.schema)
        check_row_order(X, y=y, sample_weight=sample_weight, groups=groups)
        labels = np.zeros(table.n_rows, np.intp) if y is None else y
        # Encoding a label is worth about 0.5 ns, net of the Python overhead of each shard.
        n_threads = choose_workers(workers, table.n_rows / 2)
        classes, codes = encode_labels(labels, table.n_rows, n_threads=n_threads)
        weights = check_weights(sample_weight, table.n_rows)
        chunk = Chunk(
            table,
            classes,
            codes,
            weights=None,
            groups=None if groups is None else compute_group_keys(groups, table.n_rows),
            has_labels=y is not None,
            may_have_missing=may_have_missing,
        )
        if weights is not None:
            chunk = chunk.with_weights(weights)
        if len(chunk.classes):
            self._add_chunk(chunk, workers)
        return self

    def _add_chunk(self, chunk: Chunk, workers: int | None) -> None:
        self._summary = add_chunk(self._summary, chunk, self._sample_limit, workers)

    def __add__(self, other: Statistics) -> Statistics:
        """Return new statistics of the rows of both, with the smaller `sample_size`."""
        if not isinstance(other, Statistics):
            return NotImplemented
        # The sample_size of an empty operand counts only if both are empty.
        operands = [operand for operand in (self, other) if operand._summary] or [self, other]
        merged = copy(min(operands, key=lambda operand: operand._sample_limit))
        if self._summary and other._summary:
            merged._summary = merge_summaries(self._summary, other._summary, merged._sample_limit)
        return merged

    def __radd__(self, other: int) -> Statistics:
        """Return a copy for ``0 + statistics``, so that the built-in `sum` works."""
        return copy(self) if other == 0 else NotImplemented

    def fit(
        self, method: Method = "auto", *, priors: Priors = None, **options: Unpack[Options]
    ) -> Model:
        """Fit a model to the rows seen so far. The arguments are those of `gqda.fit`."""
        config = FitConfig.from_arguments(method, options)
        if self._summary is None:
            raise ValueError(
                "There is nothing to fit: no rows were given, or sample_weight is all zero."
            )
        moments = self._summary.moments
        priors = check_priors(priors, moments.classes, moments.proportions)
        with show_progress(config.progress):
            return Model(self._fit_parameters(config)._replace(priors=priors))

    def _fit_parameters(self, config: FitConfig) -> Parameters:
        return config.fit(self._flush_summary())

    def _flush_summary(self) -> Summary:
        """Merge the buffered rows into the summary, and return it."""
        assert self._summary is not None
        summary = self._summary.flush()
        self._summary = summary
        return summary

    @property
    def sample_size(self) -> int:
        """The limit on the sampled rows, and separately on the incomplete or extreme rows."""
        return self._sample_limit.sample_size

    @property
    def classes(self) -> Array:
        """The sorted labels seen so far."""
        return self._summary.moments.classes.copy() if self._summary else np.empty(0)

    @property
    def counts(self) -> Floats:
        """Each class's effective size, as in `Model.counts`."""
        return self._summary.moments.counts if self._summary else np.empty(0)

    @property
    def feature_names(self) -> Names | None:
        """The column names, if any chunk had them."""
        return self._summary.schema.names if self._summary else None

    def __repr__(self) -> str:
        if self._summary is None:
            return f"<gqda.Statistics: empty, sample_size={self.sample_size}>"
        summary = self._flush_summary()
        samples = [summary.sample, summary.split and summary.split.irregular]
        return (
            f"<gqda.Statistics: {len(summary.moments.classes)} classes, "
            f"{summary.schema.n_features} features, "
            f"holding {sum(sample.n_rows for sample in samples if sample)} raw rows>"
        )

    def __copy__(self) -> Statistics:
        duplicate = Statistics()
        duplicate._sample_limit = self._sample_limit
        duplicate._summary = self._summary
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        return encode_state(self._sample_limit, self._summary and self._flush_summary())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sample_limit, self._summary = decode_state(state)


class InMemoryStatistics(Statistics):
    """The statistics of one chunk that stays in memory until the fit, which may read it again."""

    def __init__(self, config: FitConfig) -> None:
        super().__init__()
        self._sample_limit = config.sample_limit._replace(irregular_size=_IN_MEMORY_ROWS)
        self._chunk: Chunk | None = None
        self._workers: int | None = None

    def _add_chunk(self, chunk: Chunk, workers: int | None) -> None:
        super()._add_chunk(chunk, workers)
        self._chunk = chunk
        self._workers = workers

    def _fit_parameters(self, config: FitConfig) -> Parameters:
        """Fit `config`. If the result has several components in a class, refit on a larger sample.

        Auto's moments cover all rows, but components are fitted to the sample alone.
        """
        parameters = super()._fit_parameters(config)
        rule = parameters.rule
        if not (isinstance(rule, Mixture) and len(rule.component_classes) > len(rule.means)):
            return parameters
        summary = self._flush_summary()
        if self._chunk is None or summary.sample is None or summary.sample.is_complete:
            return parameters
        size = self._sample_limit.get_enlarged_size(_IN_MEMORY_ROWS, summary.moments.n_features)
        if size <= summary.sample.size:
            return parameters
        larger_summary = add_chunk(None, self._chunk, SampleLimit(size), self._workers).flush()
        return config.fit(larger_summary, first_pass=rule)


def make_statistics(config: FitConfig) -> Statistics:
    """Return empty statistics that hold only the sample that `config` needs."""
    statistics = Statistics()
    statistics._sample_limit = config.sample_limit
    return statistics
