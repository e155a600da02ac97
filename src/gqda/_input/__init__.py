"""Validation and conversion of user input.

`as_table` is the entry point for X. It returns a `Table`, which reads any container in blocks of
rows.

- Readers: `containers` chooses among `arrays`, `frames`, `records` and `vector_columns`.
- Matching: `schema`, `column_names` and `indexes`.
- Other arguments: `labels`, `groups`, `arguments`, `class_arguments` and `gaussians`.
- Arrays of torch, JAX, CuPy and other array API libraries: `array_adapters`.
- Shared by these: `conversion`, `predicates`, `formatting` and `limits`.
"""

from gqda._input.arguments import (
    as_real_array,
    check_choice,
    check_flag,
    check_fraction,
    check_integer,
    check_nan_policy,
    check_weights,
)
from gqda._input.array_adapters import ArrayAdapter, get_array_adapter
from gqda._input.arrays import as_array
from gqda._input.class_arguments import check_class_order, check_costs, check_priors
from gqda._input.column_names import find_column_order
from gqda._input.containers import as_table, make_container_table
from gqda._input.formatting import format_columns, format_label
from gqda._input.gaussians import as_named_array, check_gaussians
from gqda._input.indexes import check_row_order, get_axis_labels, is_reordered
from gqda._input.labels import as_labels, encode_labels, merge_classes
from gqda._input.limits import check_class_count, check_covariance_size, check_means_size
from gqda._input.predicates import is_default_index, is_instance_of
from gqda._input.schema import Schema
from gqda._input.table import IMPUTE_REMEDY, Table

__all__ = [
    "IMPUTE_REMEDY",
    "ArrayAdapter",
    "Schema",
    "Table",
    "as_array",
    "as_labels",
    "as_named_array",
    "as_real_array",
    "as_table",
    "check_choice",
    "check_class_count",
    "check_class_order",
    "check_costs",
    "check_covariance_size",
    "check_flag",
    "check_fraction",
    "check_gaussians",
    "check_integer",
    "check_means_size",
    "check_nan_policy",
    "check_priors",
    "check_row_order",
    "check_weights",
    "encode_labels",
    "find_column_order",
    "format_columns",
    "format_label",
    "get_array_adapter",
    "get_axis_labels",
    "is_default_index",
    "is_instance_of",
    "is_reordered",
    "make_container_table",
    "merge_classes",
]
