"""Summarising wide data on its active columns: those with at least one nonzero value.

Hashed text has a few thousand of those among 2¹⁸ columns, and the others would exhaust the
sample's memory.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gqda._fit.blocks import iter_blocks
from gqda._fit.moments import pad_columns
from gqda._input import Table
from gqda._model.parameters import Parameters
from gqda._rules.excluded_columns import ExcludedColumns
from gqda._rules.gaussian import Gaussian
from gqda._rules.mixture import Mixture, Warp
from gqda._types import Array, Floats, Names


class ActiveColumns(NamedTuple):
    """The columns that a summary holds, among the `n_features` of the input."""

    indices: Array  # ascending, and fewer than n_features
    n_features: int
    names: Names | None  # of all columns


def find_active_columns(table: Table, is_active: Array) -> Array:
    """Return the union of the (p,) mask `is_active` and the nonzero columns of `table`."""
    is_active = is_active.copy()
    if table.sparse_rows is not None:
        is_active[table.sparse_rows.indices[table.sparse_rows.data != 0]] = True
        return is_active
    for _, rows in iter_blocks(table):
        is_active |= rows.any(axis=0)
        if is_active.all():
            break
    return is_active


def embed_parameters(parameters: Parameters, active: ActiveColumns) -> Parameters:
    """Extend `parameters`, fitted on the `active` columns, to all columns.

    The rule excludes the inactive columns, as constants of value 0.
    """

    def pad_values(values: Floats) -> Floats:
        return pad_columns(values, active.indices, active.n_features)

    rule = parameters.rule
    gaussian = rule.components if isinstance(rule, Mixture) else rule
    assert isinstance(gaussian, Gaussian)
    excluded = _embed_excluded_columns(gaussian.excluded_columns, active)
    gaussian = replace(gaussian, means=pad_values(gaussian.means), excluded_columns=excluded)
    if isinstance(rule, Mixture):
        warp = rule.warp and Warp(
            pad_values(rule.warp.centers), pad_values(rule.warp.inverse_scales)
        )
        rule = replace(rule, means=pad_values(rule.means), components=gaussian, warp=warp)
    else:
        rule = gaussian
    return parameters._replace(rule=rule, names=active.names)


def _embed_excluded_columns(
    excluded: ExcludedColumns | None, active: ActiveColumns
) -> ExcludedColumns:
    """Reindex `excluded` from the `active` columns to all, and add the inactive ones to it."""
    indices = active.indices
    if excluded is None:
        no_columns = np.empty(0, np.intp)
        no_values = np.empty(0)
        no_slopes = np.empty((len(indices), 0))
        all_columns = np.arange(len(indices))
        excluded = ExcludedColumns(
            all_columns, no_columns, no_slopes, no_values, no_columns, no_values, 0
        )
    inactive = np.setdiff1d(np.arange(active.n_features), indices, assume_unique=True)
    return replace(
        excluded,
        active_columns=indices[excluded.active_columns],
        dependent_columns=indices[excluded.dependent_columns],
        constant_columns=np.append(indices[excluded.constant_columns], inactive),
        constant_values=np.append(excluded.constant_values, np.zeros(len(inactive))),
    )
