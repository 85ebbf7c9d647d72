"""The column and the postings of one metadata field.

The column is read from the log when a filter first uses the field, and is then updated from the
table's change log. A *posting* is an int64 with a value's fingerprint in its high half and a row in
its low half, so a sorted run of postings is an index from values to rows.
"""

import copy
from collections.abc import Callable

import msgpack
import numpy as np

from shardivf.common.arrays import NO_ROWS, deduplicate_sorted, grow_array
from shardivf.common.read_budget import ReadBudget
from shardivf.model.filters import ID_FIELD
from shardivf.storage.record_reader import raise_if_corrupt
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import (
    BoolArray,
    Int32Array,
    Int64Array,
    ReadOnlyBytes,
)
from shardivf_workers.kernels.storage import checksums, columns
from shardivf_workers.kernels.storage.columns import Column

# Runs of postings are merged until each is more than this many times as long as the next.
RUN_SIZE_RATIO = 8
# The postings are rebuilt after this many were added, or as many as the last build made if more.
MIN_POSTINGS_BEFORE_REBUILD = 4096
# A field that more than 1 / DENSE_RATIO of the rows have gets a column element for every row.
DENSE_RATIO = 32
# The estimated size of the Python objects of a field index.
OBJECT_OVERHEAD_BYTES = 1000

# These are the estimated costs that are charged to the read budget.
SECONDS_PER_PAYLOAD = 1.5e-7
SECONDS_PER_PAYLOAD_BYTE = 1e-9
SECONDS_PER_EXPANDED_PAYLOAD_BYTE = 4e-9
SECONDS_PER_POSTING = 4e-8
SECONDS_PER_TEST = 1.5e-8
SECONDS_PER_COPIED_BYTE = 5e-10
SECONDS_PER_CALL = 2e-5

_POSTING_ROW_MASK = 0xFFFFFFFF
_SENTINEL_ROWS = np.array([np.iinfo(np.int32).max], np.int32)

# Takes a column, indices into it and an output array, and stores whether each value matches.
type ValueCondition = Callable[[Column, Int32Array, BoolArray], None]


class FieldIndex:
    """The values of the field `name`. It is not thread-safe, and an interrupt leaves it valid.

    The table must not change during a call. A dense column is indexed by row. A sparse column has
    an element for each of `_sparse_rows`, the last of which is a sentinel with a missing value.
    """

    def __init__(self, table: RowTable, name: str) -> None:
        self.table = table
        self.change_log_position = -1
        self._is_nested_path = "." in name
        self._packed_path = _pack_path(name)
        self._column = _create_empty_column(1)
        self._sparse_rows: Int32Array | None = _SENTINEL_ROWS  # None if the column is dense.
        # Whether a fork may read the dense column, which must then be copied before a change.
        self._is_shared = False
        # They are built on demand. Stale postings remain, and only add candidate rows.
        self._posting_runs: list[Int64Array] = []
        self._postings_until_rebuild = 0

    @property
    def nbytes(self) -> int:
        size_bytes = OBJECT_OVERHEAD_BYTES + self._packed_path.nbytes
        size_bytes += self._column.fingerprints.nbytes + self._column.values.nbytes
        size_bytes += sum([run.nbytes for run in self._posting_runs])
        if self._sparse_rows is not None:
            size_bytes += self._sparse_rows.nbytes
        return size_bytes

    def copy_for_table(self, table: RowTable) -> FieldIndex:
        """Return a copy-on-write copy, for a `table` with the same contents."""
        self._is_shared = True
        copied = copy.copy(self)
        copied.table = table
        return copied

    def apply_changes(self, budget: ReadBudget) -> None:
        """Read the rows that changed since `change_log_position`, or all if those are unknown."""
        table = self.table
        if self.change_log_position == table.change_log.position:
            return
        changed_rows = table.change_log.get_changes_since(self.change_log_position)
        row_count = table.row_limit if changed_rows is None else len(changed_rows)
        mean_payload_bytes = table.payload_bytes / max(table.row_count, 1)
        seconds_per_row = SECONDS_PER_PAYLOAD + SECONDS_PER_PAYLOAD_BYTE * mean_payload_bytes
        budget.charge_seconds(SECONDS_PER_CALL + row_count * seconds_per_row)
        if changed_rows is None:
            self._replace_column(_create_empty_column(1), _SENTINEL_ROWS)
            self._posting_runs = []
            rows = np.arange(table.row_limit, dtype=np.int32)
        else:
            rows = deduplicate_sorted(np.sort(changed_rows))
        payload_addresses = table.payload_addresses[rows]
        raise_if_corrupt(checksums.find_corrupt_payload(payload_addresses))
        changes = Column(np.empty(len(rows), np.int32), np.empty(len(rows), np.int64))
        columns.fill_column(changes, table.columns.ids[rows], payload_addresses, self._packed_path)
        if self._sparse_rows is None:
            self._update_dense_column(rows, changes, budget)
        else:
            self._update_sparse_column(self._sparse_rows, rows, changes)
        if self._posting_runs:
            self._add_postings(self._create_postings(changes, rows))
        self.change_log_position = table.change_log.position

    def has_values(self, rows: Int32Array) -> BoolArray:
        """Return whether each row has the field."""
        return self._column.fingerprints[self._find_indices(rows)] != 0

    def evaluate_condition(
        self, rows: Int32Array, condition: ValueCondition, budget: ReadBudget
    ) -> BoolArray:
        """Return whether `condition` holds for each row's value, or any of its values at a path."""
        indices = self._find_indices(rows)
        is_match = np.empty(len(rows), bool)
        condition(self._column, indices, is_match)
        if not self._is_nested_path:
            return is_match
        multivalued = np.flatnonzero(self._column.fingerprints[indices] == columns.MULTIPLE_VALUES)
        if len(multivalued):
            # The column holds the payload address of a row that has multiple values.
            payload_addresses = self._column.values[indices[multivalued]]
            payload_bytes = checksums.get_payload_sizes(payload_addresses).sum()
            budget.charge_seconds(
                len(payload_addresses) * SECONDS_PER_PAYLOAD
                + payload_bytes * SECONDS_PER_EXPANDED_PAYLOAD_BYTE
            )
            path_values, payload_indices = self._read_path_values(payload_addresses)
            is_value_match = np.empty(len(payload_indices), bool)
            condition(path_values, np.arange(len(payload_indices), dtype=np.int32), is_value_match)
            is_match[multivalued[payload_indices[is_value_match]]] = True
        return is_match

    def estimate_cardinality(self, operands: ReadOnlyBytes, budget: ReadBudget) -> int:
        """Return the number of postings for the values in the msgpack array `operands`.

        It is an upper bound, usually a tight one, on the number of rows with any of those values.
        """
        if not self._posting_runs:
            self._build_postings(budget)
        return sum([columns.find_posted_rows(run, operands, NO_ROWS) for run in self._posting_runs])

    def get_candidate_rows(self, operands: ReadOnlyBytes, posting_count: int) -> Int32Array:
        """Return the unsorted rows of the postings that `estimate_cardinality` counted."""
        rows = np.empty(posting_count, np.int32)
        filled_count = 0
        for run in self._posting_runs:
            filled_count += columns.find_posted_rows(run, operands, rows[filled_count:])
        return rows

    def _replace_column(self, column: Column, sparse_rows: Int32Array | None) -> None:
        # No call may separate these assignments, or Ctrl-C could leave them inconsistent.
        self._column = column
        self._sparse_rows = sparse_rows

    def _update_dense_column(self, rows: Int32Array, changes: Column, budget: ReadBudget) -> None:
        if self._is_shared:
            budget.charge_seconds(self.nbytes * SECONDS_PER_COPIED_BYTE)
            self._column = Column(self._column.fingerprints.copy(), self._column.values.copy())
            self._is_shared = False
        row_limit = self.table.row_limit
        self._column = Column(*(grow_array(array, row_limit, 0) for array in self._column))
        self._column.fingerprints[rows] = changes.fingerprints
        self._column.values[rows] = changes.values

    def _update_sparse_column(
        self, old_rows: Int32Array, rows: Int32Array, changes: Column
    ) -> None:
        """Replace the values of the ascending `rows`, and make the column dense if it is due."""
        indices = old_rows.searchsorted(rows)
        replaced_indices = indices[old_rows[indices] == rows]
        is_present = changes.fingerprints != 0
        present_count = np.count_nonzero(is_present)
        if not present_count and not len(replaced_indices):
            return
        old_column = self._column
        if (len(old_rows) + present_count) * DENSE_RATIO > self.table.row_limit:
            column = _create_empty_column(self.table.row_limit)
            column.fingerprints[old_rows[:-1]] = old_column.fingerprints[:-1]
            column.values[old_rows[:-1]] = old_column.values[:-1]
            column.fingerprints[rows] = changes.fingerprints
            column.values[rows] = changes.values
            self._replace_column(column, None)
            self._is_shared = False
            return
        insertion_indices = np.delete(old_rows, replaced_indices).searchsorted(rows[is_present])

        def merge_arrays(old_array: np.ndarray, new_array: np.ndarray) -> np.ndarray:
            retained = np.delete(old_array, replaced_indices)
            return np.insert(retained, insertion_indices, new_array[is_present])

        fingerprints = merge_arrays(old_column.fingerprints, changes.fingerprints)
        values = merge_arrays(old_column.values, changes.values)
        self._replace_column(Column(fingerprints, values), merge_arrays(old_rows, rows))

    def _find_indices(self, rows: Int32Array) -> Int32Array:
        """Return each row's index in the column."""
        sparse_rows = self._sparse_rows
        if sparse_rows is None:
            return rows
        sentinel_index = len(sparse_rows) - 1
        if len(rows) * DENSE_RATIO > self.table.row_limit:
            indices_by_row = np.full(self.table.row_limit, sentinel_index, np.int32)
            indices_by_row[sparse_rows[:-1]] = np.arange(sentinel_index)
            return indices_by_row[rows]
        indices = sparse_rows.searchsorted(rows).astype(np.int32)
        indices[sparse_rows[indices] != rows] = sentinel_index
        return indices

    def _read_path_values(self, payload_addresses: Int64Array) -> tuple[Column, Int64Array]:
        """Return all values at the path in these payloads, and the index of each one's payload."""
        triples = columns.read_path_values(payload_addresses, self._packed_path).reshape(-1, 3)
        payload_indices, fingerprints, values = triples.T
        return Column(fingerprints.astype(np.int32), values.copy()), payload_indices

    def _create_postings(self, column: Column, rows: Int32Array) -> Int64Array:
        """Return the unsorted postings of `rows`, for each of which `column` has an element."""
        postings = _create_value_postings(column, rows)
        if not self._is_nested_path:
            return postings
        multivalued = np.flatnonzero(column.fingerprints == columns.MULTIPLE_VALUES)
        if not len(multivalued):
            return postings
        path_values, payload_indices = self._read_path_values(column.values[multivalued])
        path_postings = _create_value_postings(path_values, rows[multivalued[payload_indices]])
        return np.concatenate([postings, path_postings])

    def _build_postings(self, budget: ReadBudget) -> None:
        column_length = len(self._column.fingerprints)
        budget.charge_seconds(column_length * SECONDS_PER_POSTING)
        rows = self._sparse_rows
        if rows is None:
            rows = np.arange(column_length, dtype=np.int32)
        run = np.sort(self._create_postings(self._column, rows))
        self._postings_until_rebuild = max(len(run), MIN_POSTINGS_BEFORE_REBUILD)
        self._posting_runs = [run]

    def _add_postings(self, postings: Int64Array) -> None:
        """Add `postings` as a run, or discard all runs if a rebuild is due."""
        if not len(postings):
            return
        self._postings_until_rebuild -= len(postings)
        if self._postings_until_rebuild <= 0:
            self._posting_runs = []
            return
        runs = self._posting_runs.copy()  # A fork may share the list.
        new_run = np.sort(postings)
        while runs and len(runs[-1]) <= RUN_SIZE_RATIO * len(new_run):
            new_run = np.sort(np.concatenate([runs.pop(), new_run]), kind="stable")
        self._posting_runs = [*runs, deduplicate_sorted(new_run)]


def _pack_path(name: str) -> ReadOnlyBytes:
    """Encode a field name for the kernels, which take no bytes to mean the record's id.

    Any other name becomes a msgpack array of the name, followed by its components if it has dots.
    """
    if name == ID_FIELD:
        return np.frombuffer(b"", np.uint8)
    path = [name, *name.split(".")] if "." in name else [name]
    return np.frombuffer(msgpack.packb(path), np.uint8)


def _create_empty_column(length: int) -> Column:
    """Return a column of missing values."""
    return Column(np.zeros(length, np.int32), np.zeros(length, np.int64))


def _create_value_postings(column: Column, rows: Int32Array) -> Int64Array:
    """Return the postings of the values in `column`, where element `i` belongs to `rows[i]`."""
    postings = columns.build_postings(column, np.arange(len(rows), dtype=np.int32))
    return (postings & ~_POSTING_ROW_MASK) | rows[postings & _POSTING_ROW_MASK]
