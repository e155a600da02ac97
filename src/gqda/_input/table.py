"""`Table`: one interface to the rows of any container, read in blocks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gqda._input.column_names import find_column_order
from gqda._input.conversion import as_float_array
from gqda._input.formatting import format_columns
from gqda._input.limits import check_feature_count
from gqda._types import Array, Names

IMPUTE_REMEDY = "Drop or impute such values."
OMIT_REMEDY = 'Pass nan_policy="omit" to use the features that a row has.'
_SELECT_BLOCK_ENTRIES = 1 << 19  # read at once by `select_columns`

# (start, stop) -> those rows, as a 2-D native float32 or float64 array with NaN for missing values
type BlockReader = Callable[[int, int], Array]


class Table(NamedTuple):
    """A lazy (n_rows, n_features) view of an input, whose leading axes are flattened into rows.

    Attributes
    ----------
    read : callable
        ``read(start, stop)`` returns those rows as native float32 or float64, with NaN for
        missing values.
    names : tuple or None
        The column names.
    leading_shape : tuple or None
        The input's shape without its last axis: () for one 1-D row, and None for a 2-D input.
    copies_on_read : bool
        Whether `read` allocates its result, so that blocks must be small.
    requires_names : bool
        Whether the columns are the keys of a mapping, and so cannot be matched by position.
    has_default_names : bool
        Whether `names` is the 0, 1, 2, ... of an unlabelled series.
    has_record_rows : bool
        Whether each row is a record, in which an absent field is a missing value.
    sparse_rows : CSR matrix or None
        The same rows, if the input is sparse.
    row_formatter : callable or None
        Overrides `format_row`, for rows that were selected from a larger table.
    """

    read: BlockReader
    n_rows: int
    n_features: int
    names: Names | None = None
    leading_shape: tuple[int, ...] | None = None
    copies_on_read: bool = True
    requires_names: bool = False
    has_default_names: bool = False
    has_record_rows: bool = False
    sparse_rows: Any = None
    row_formatter: Callable[[int], str] | None = None

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The input's shape without its last axis, which is (n_rows,) for a 2-D input."""
        return (self.n_rows,) if self.leading_shape is None else self.leading_shape

    def restore_shape(self, values: Array) -> Any:
        """Reshape `values` from (n_rows, ...) to (*row_shape, ...)."""
        if self.leading_shape is None:
            return values
        if not self.leading_shape:
            return values[0]
        return values.reshape(self.leading_shape + values.shape[1:])

    def align_columns(self, names: Names | None, n_features: int) -> Table:
        """Return this table with its columns in the order of `names`, or raise ValueError.

        If `names` or `self.names` is None, the `n_features` columns are matched by position.
        """
        if self.requires_names and names is None:
            raise ValueError(
                "X gives its values by name, but there are no feature names to match them to. "
                "Fit on named columns, or pass the values as a list, in the order of training."
            )
        actual_names = self.names
        if self.has_default_names and set(actual_names or ()) != set(names or ()):
            actual_names = None
        is_positional = actual_names is None or names is None
        if self.leading_shape == () and is_positional and self.n_features != n_features:
            self.read(0, 1)  # a TypeError for non-numeric values takes precedence
            raise ValueError(
                f"X has {self.n_features} features, but {n_features} were expected. "
                "A 1-D X is one row; several rows must be 2-D."
            )
        if (
            self.has_record_rows
            and actual_names is not None
            and names
            and set(actual_names) < set(names)
        ):
            return self._add_missing_columns(names)
        order = find_column_order(actual_names, self.n_features, names, n_features)
        if order is None:
            return self
        return self._replace(
            read=lambda start, stop: self.read(start, stop)[:, order],
            names=names,
            copies_on_read=True,
        )

    def select_columns(self, columns: Array) -> Table:
        """Return the table of the columns at the indices `columns`."""
        names = self.names and tuple(self.names[index] for index in columns)
        # Dense rows are read at their full width before the selection.
        block_rows = max(1, _SELECT_BLOCK_ENTRIES // self.n_features)
        sparse_rows = None if self.sparse_rows is None else self.sparse_rows[:, columns]

        def read_block(start: int, stop: int) -> Array:
            if sparse_rows is not None:
                return as_float_array(sparse_rows[start:stop].toarray(), "X")
            offsets = range(start, max(stop, start + 1), block_rows)
            blocks = (self.read(offset, min(offset + block_rows, stop)) for offset in offsets)
            return np.concatenate([block.take(columns, axis=1) for block in blocks])

        return self._replace(
            read=read_block,
            n_features=len(columns),
            names=names,
            copies_on_read=True,
            sparse_rows=sparse_rows,
        )

    def _add_missing_columns(self, names: Names) -> Table:
        """Return the table with the columns `names`, a superset of its own. New ones hold NaN."""
        index_by_name = {name: index for index, name in enumerate(names)}
        present_columns = [index_by_name[name] for name in self.names or ()]

        def read_block(start: int, stop: int) -> Array:
            block = np.full((stop - start, len(names)), np.nan)
            block[:, present_columns] = self.read(start, stop)
            return block

        return self._replace(
            read=read_block, n_features=len(names), names=names, copies_on_read=True
        )

    def format_row(self, row: int) -> str:
        """Format the flat index `row` as "row 7", or as "row (3, 4)" for an N-D input."""
        if self.row_formatter:
            return self.row_formatter(row)
        if self.leading_shape:
            return f"row {tuple(map(int, np.unravel_index(row, self.leading_shape)))}"
        return f"row {row}"

    def check_finite(
        self,
        start: int,
        stop: int,
        weights: Array | None = None,
        *,
        allow_nan: bool = False,
        remedy: str = OMIT_REMEDY,
    ) -> None:
        """Raise ValueError for the first infinity, or NaN unless `allow_nan`, in rows start:stop.

        Rows whose entry in `weights`, of shape (stop − start,), is 0 are skipped. `remedy` ends
        the message for NaN.
        """
        block = self.read(start, stop)
        invalid_mask = np.isinf(block) if allow_nan else ~np.isfinite(block)
        if weights is not None:
            invalid_mask[weights == 0] = False
        if not invalid_mask.any():
            return
        row, column = divmod(int(invalid_mask.argmax()), self.n_features)
        location = f"{self.format_row(start + row)}, {format_columns(self.names, [column])}"
        if np.isnan(block[row, column]):
            raise ValueError(f"X holds a missing value (NaN) at {location}. {remedy}")
        raise ValueError(f"X holds infinity at {location}. {IMPUTE_REMEDY}")


def make_table(
    read: BlockReader,
    shape: tuple[int, ...],
    names: Names | None = None,
    copies_on_read: bool = True,
) -> Table:
    """Create the table for an input of `shape`, whose last axis holds the features."""
    n_features = shape[-1]
    check_feature_count(n_features)
    leading_shape = None if len(shape) == 2 else shape[:-1]
    return Table(read, math.prod(shape[:-1]), n_features, names, leading_shape, copies_on_read)
