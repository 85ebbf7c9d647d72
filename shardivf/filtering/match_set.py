"""The set of rows that match one filter."""

import copy
from typing import Protocol

import numpy as np

from shardivf.common.arrays import grow_array
from shardivf.model.filters import Predicate
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import Bitmap, BoolArray, Int32Array

# A set with more than 1 / DENSE_RATIO of the rows is stored as a mask, and a smaller one as a list.
DENSE_RATIO = 32
# The estimated size of the Python objects of a match set.
OBJECT_OVERHEAD_BYTES = 600


class MaterializedView(Protocol):
    """Data that is derived from the records of a match set, and is updated together with it.

    Attributes:
        table: The table that it reads records from.
        seconds_per_row: The estimated cost of `apply_delta` per added row.
    """

    table: RowTable
    seconds_per_row: float

    @property
    def nbytes(self) -> int: ...

    def apply_delta(self, removed_rows: Int32Array, added_rows: Int32Array) -> None:
        """Apply a change of the match set. Both arrays ascend, and a rewritten row is in both."""


class MatchSet:
    """The rows of `table` that match `predicate`, as of `change_log_position`.

    Attributes:
        row_count: The number of matching rows.
        tested_row_count: The number of rows that the last full evaluation tested.
        view: A materialized view of the matching records, if one was attached.
        accumulated_savings: The search cost that a view would have saved. Searches add to it.
        is_view_due: Whether a search decided to build a view, which may have exceeded its budget.
    """

    def __init__(
        self, predicate: Predicate, rows: Int32Array, tested_row_count: int, table: RowTable
    ) -> None:
        self.predicate = predicate
        self.table = table
        self.change_log_position = table.change_log.position
        self.row_count = len(rows)
        self.tested_row_count = tested_row_count
        self.view: MaterializedView | None = None
        self.accumulated_savings = 0.0
        self.is_view_due = False
        # A sparse set has only `_rows`. A dense one has `_mask`, and caches the other two from it.
        self._rows: Int32Array | None = rows
        self._mask: BoolArray | None = None
        self._bitmap: Bitmap | None = None
        self._convert_to_mask_if_dense()

    @property
    def nbytes(self) -> int:
        """An upper bound on the memory used, which holds until the next update."""
        size_bytes = OBJECT_OVERHEAD_BYTES + 4 * self.row_count
        if self._mask is not None:
            size_bytes += len(self._mask) + self.table.row_limit // 8
        if self.view:
            size_bytes += self.view.nbytes
        return size_bytes

    @property
    def rows(self) -> Int32Array:
        """The matching rows in ascending order."""
        if self._rows is None:
            assert self._mask is not None
            self._rows = np.flatnonzero(self._mask).astype(np.int32)
        return self._rows

    @property
    def bitmap(self) -> Bitmap:
        """One bit per row, least significant first. A sparse set creates it at every access."""
        if self._mask is None:
            return np.packbits(self._create_mask(), bitorder="little")
        if self._bitmap is None:
            self._bitmap = np.packbits(self._mask, bitorder="little")
        return self._bitmap

    def contains_rows(self, rows: Int32Array) -> BoolArray:
        """Return whether each row matches, in the shape of `rows`.

        The set must not be empty. The result for a row of -1 is unspecified.
        """
        if self._mask is not None:
            return self._mask[rows]
        return self.rows.take(self.rows.searchsorted(rows), mode="clip") == rows

    def copy_for_table(self, table: RowTable) -> MatchSet:
        """Return an independent copy without a view, for a `table` with the same contents."""
        copied = copy.copy(self)
        copied.table = table
        copied.view = None
        copied.is_view_due = self.is_view_due and not self.view
        copied._mask = copy.copy(self._mask)
        return copied

    def apply_changes(self, changed_rows: Int32Array, matching_rows: Int32Array) -> None:
        """Bring the set and its view up to date with the table.

        `matching_rows` are those of `changed_rows` that match now. Both ascend, without repeats.
        """
        if self._mask is None:
            removed_rows = np.intersect1d(self.rows, changed_rows, assume_unique=True)
            unchanged_rows = np.setdiff1d(self.rows, removed_rows, assume_unique=True)
            self._rows = np.sort(np.concatenate([unchanged_rows, matching_rows]))
        else:
            self._mask = grow_array(self._mask, self.table.row_limit, 0)
            removed_rows = changed_rows[self._mask[changed_rows]]
            if len(removed_rows) or len(matching_rows):
                self._mask[removed_rows] = False
                self._mask[matching_rows] = True
                self._rows = None
                self._bitmap = None
        self.row_count += len(matching_rows) - len(removed_rows)
        self.change_log_position = self.table.change_log.position
        self._convert_to_mask_if_dense()
        if self.view and (len(removed_rows) or len(matching_rows)):
            self.view.apply_delta(removed_rows, matching_rows)

    def _create_mask(self) -> BoolArray:
        mask = np.zeros(self.table.row_limit, bool)
        mask[self.rows] = True
        return mask

    def _convert_to_mask_if_dense(self) -> None:
        if self._mask is None and self.row_count * DENSE_RATIO > self.table.row_limit:
            self._mask = self._create_mask()
