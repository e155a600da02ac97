"""Feature contributions in NumPy.

Unlike `_rules.outputs.compute_contributions`, this writes one class at a time into the result, so
that no temporary has K·p entries a row, and it supports mixtures.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from gqda._backends.cpu.batches import make_overflow_error
from gqda._input import Table
from gqda._rules.rule import Rule
from gqda._rules.tiles import iter_slices
from gqda._types import Array, Floats

_BLOCK_ENTRIES = 1 << 17  # of a block of rows: 1 MB


def compute_contributions(rule: Rule, table: Table, baseline: Floats, dtype: str) -> Array:
    """Return the (n, K, p) contributions relative to a (1, p) `baseline`, 0 in excluded columns."""
    assert rule.gaussian is not None
    excluded = rule.gaussian.excluded_columns
    columns = excluded.active_columns if excluded else slice(None)
    components = rule.gaussian.drop_excluded_columns()
    with np.errstate(all="ignore"):
        baseline = rule.warp_rows(np, baseline)[:, columns]

    @cache
    def get_baseline_scores() -> Floats:
        scores: Floats = components.compute_scores(np, baseline, 0.0)[0]
        return scores

    def iter_class_contributions(rows: Floats) -> Iterator[Floats]:
        rows = rule.warp_rows(np, rows)[:, columns]
        indices = range(len(components.means))
        by_component = (components.compute_contributions(np, rows, baseline, m) for m in indices)
        return rule.combine_contributions(by_component, get_baseline_scores)

    result = np.zeros((table.n_rows, *rule.means.shape), dtype)
    for block in iter_slices(table.n_rows, max(1, _BLOCK_ENTRIES // table.n_features)):
        remedy = "Contributions need every feature, so impute it."
        table.check_finite(block.start, block.stop, remedy=remedy)
        rows = table.read(block.start, block.stop).astype(np.float64)
        out = result[block]
        with np.errstate(all="ignore"):
            for k, contributions in enumerate(iter_class_contributions(rows)):
                out[:, k, columns] = contributions
        if not np.isfinite(out).all():
            raise make_overflow_error(
                table, block.start + int(np.isfinite(out).all((1, 2)).argmin())
            )
    return result
