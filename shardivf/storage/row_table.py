"""The in-memory table of live records: from id to row, and from row to addresses in the log.

Every record has an integer *internal id*. With integer ids, that is the user's id. With string ids,
it is a sequence number, and the string is the first value in the record's payload.

A *table snapshot* is a copy-on-write copy of the table, on which a long read runs. It is unrelated
to `Index.snapshot`, which writes a backup. For *tagged address*, see `log_format.tag_addresses`.
"""

import copy
import weakref

import msgpack
import numpy as np

from shardivf.common.arrays import NO_ROWS, ObjectArray, grow_array
from shardivf.errors import InvalidInputError
from shardivf.model.formatting import format_value
from shardivf.model.ids import IdArray
from shardivf.storage.log_format import PAYLOAD_OVERHEAD_BYTES
from shardivf.storage.record_reader import (
    StoredRecords,
    raise_if_corrupt,
    read_metadata,
    read_string_ids,
)
from shardivf_workers.kernels.runtime.array_types import Int32Array, Int64Array, ReadOnlyIds
from shardivf_workers.kernels.search.rerank import RowColumns
from shardivf_workers.kernels.storage import checksums, hash_table

# The change log's capacity is the row count divided by this.
CHANGE_LOG_CAPACITY_DIVISOR = 4
# The change log's capacity is at least this.
MIN_CHANGE_LOG_ROWS = 1 << 16
# The size of an empty hash table. It must be a power of two.
_INITIAL_SLOT_COUNT = 16
# A hash table has at least this many slots for each row.
_MIN_SLOTS_PER_ROW = 2
# The value of a hash table slot that holds no row.
_EMPTY_SLOT = -1
# The internal id of a free row.
_FREE_ROW_ID = -1
# The payload address of a record that has no payload.
_NO_PAYLOAD_ADDRESS = 0


class ChangeLog:
    """The most recently changed rows, from which derived data is updated incrementally.

    Attributes:
        position: The number of rows ever appended.
    """

    def __init__(self) -> None:
        self.position = 0
        self._first_position = 0  # The position of `_rows[0]`.
        self._rows = NO_ROWS

    def append(self, rows: Int32Array, capacity: int) -> None:
        """Append `rows`. If that would exceed `capacity`, first evict down to half of it."""
        length = self.position - self._first_position
        if length + len(rows) > capacity:
            retained_length = min(length, max(capacity // 2 - len(rows), 0))
            self._rows[:retained_length] = self._rows[length - retained_length : length]
            length = retained_length
        self.position += len(rows)
        if len(rows) <= capacity:
            self._rows = grow_array(self._rows, length + len(rows))
            self._rows[length : length + len(rows)] = rows
            length += len(rows)
        self._first_position = self.position - length

    def get_changes_since(self, position: int) -> Int32Array | None:
        """Return the rows appended since `position`, with repeats, or None if any was evicted.

        The result is a view that the next `append` may overwrite.
        """
        if position < self._first_position:
            return None
        return self._rows[position - self._first_position : self.position - self._first_position]


class RowTable:
    """The live records. A record keeps its row until it is deleted, and then the row is reused.

    Only the writer thread may modify the table, under the write lock. A modification may replace
    any of the arrays. Only `copy_arrays_if_shared` is exempt from the write lock.

    Attributes:
        row_count: The number of live records.
        columns: The internal id (-1 if the row is free) and tagged vector address of each row.
        payload_addresses: The address of each row's payload, or 0.
        payload_bytes: The size of the live payloads in the log.
        has_string_ids: Whether the ids are strings, or None before the first upsert. The table's
            owner copies it from the log, before it calls `put_records`.
        id_slots: The slots of the hash table from internal id to row. `columns.ids` has its keys.
        changed_rows: In a table snapshot, the rows that its source table has since written or
            removed.
    """

    def __init__(self) -> None:
        self.row_count = 0
        self.payload_bytes = 0
        self.has_string_ids: bool | None = None
        self.change_log = ChangeLog()
        self.changed_rows: list[Int32Array] = []
        # These four arrays are indexed by row, and may have spare capacity beyond `row_limit`.
        self._ids = np.empty(0, np.int64)
        self._addresses = np.empty(0, np.int64)
        self.payload_addresses = np.empty(0, np.int64)
        self._string_id_hashes = np.empty(0, np.int64)
        self.columns = RowColumns(self._ids, self._addresses)
        self.id_slots = _create_slots(_INITIAL_SLOT_COUNT)
        self._string_id_slots = _create_slots(_INITIAL_SLOT_COUNT)
        # A stack with `row_limit - row_count` elements.
        self._free_rows = np.empty(0, np.int32)
        self._next_internal_id = 0
        self._table_snapshots = weakref.WeakSet[RowTable]()

    @property
    def row_limit(self) -> int:
        """The exclusive upper bound of the rows, live or free."""
        return len(self.columns.ids)

    @property
    def nbytes(self) -> int:
        arrays = (
            self._ids,
            self._addresses,
            self.payload_addresses,
            self._string_id_hashes,
            self._free_rows,
            self.id_slots,
            self._string_id_slots,
        )
        return sum(array.nbytes for array in arrays)

    def get_live_rows(self) -> Int32Array:
        return np.flatnonzero(self.columns.ids >= 0).astype(np.int32)

    def find_rows_by_internal_id(self, internal_ids: ReadOnlyIds) -> Int32Array:
        """Return the row of each internal id or -1, in the shape of `internal_ids`."""
        rows = np.empty(internal_ids.shape, np.int32)
        hash_table.find_rows(self.id_slots, self._ids, internal_ids.ravel(), rows.ravel())
        return rows

    def find_rows_by_user_id(self, user_ids: IdArray) -> Int32Array:
        """Return the row of each integer or string id, or -1.

        Raises `InvalidInputError` if the ids are not of this index's type.
        """
        are_strings = user_ids.dtype.hasobject
        if len(user_ids) and self.has_string_ids not in (None, are_strings):
            id_type = "strings" if self.has_string_ids else "integers"
            raise InvalidInputError(
                f"the id in row 0 is {format_value(user_ids[0])}, "
                f"but this index's ids are {id_type}"
            )
        if not are_strings:
            return self.find_rows_by_internal_id(user_ids)
        rows = np.empty(len(user_ids), np.int32)
        packed_ids = np.frombuffer(msgpack.packb(user_ids.tolist()), np.uint8)
        # A payload whose hash matches and whose string id does not is a collision, or is corrupt.
        mismatch_address = hash_table.find_rows_by_string_id(
            self._string_id_slots, self._string_id_hashes, self.payload_addresses, packed_ids, rows
        )
        if mismatch_address:
            raise_if_corrupt(checksums.find_corrupt_payload(np.array([mismatch_address])))
        return rows

    def get_user_ids(self, rows: Int32Array) -> IdArray:
        if self.has_string_ids:
            return read_string_ids(self.payload_addresses[rows])
        return self._ids[rows]

    def read_metadata(self, rows: Int32Array) -> ObjectArray:
        """Return an object array with a new dict for each row."""
        return read_metadata(self.payload_addresses[rows])

    def get_stored_records(self, rows: Int32Array) -> StoredRecords:
        return StoredRecords(self._ids[rows], self._addresses[rows], self.payload_addresses[rows])

    def allocate_internal_ids(self, rows: Int32Array) -> Int64Array:
        """Return the internal id of each row, and a new unused id for each row that is -1."""
        is_new = rows < 0
        new_count = int(is_new.sum())
        internal_ids = np.empty(len(rows), np.int64)
        internal_ids[~is_new] = self._ids[rows[~is_new]]
        internal_ids[is_new] = self._next_internal_id + np.arange(new_count)
        self._next_internal_id += new_count
        return internal_ids

    def put_records(
        self, ids: Int64Array, addresses: Int64Array, payload_addresses: Int64Array
    ) -> Int32Array:
        """Insert or replace the records with the distinct internal `ids`, and return their rows."""
        if not len(ids):
            return np.empty(0, np.int32)
        self.copy_arrays_if_shared()
        rows = self.find_rows_by_internal_id(ids)
        new_indices = np.flatnonzero(rows < 0)
        new_rows = self._allocate_rows(len(new_indices))
        rows[new_indices] = new_rows
        self._ids[rows] = ids
        self._addresses[rows] = addresses
        self.row_count += len(new_rows)
        self.set_payloads(rows, payload_addresses)
        self._notify_table_snapshots(rows)
        self.id_slots = _insert_rows(self.id_slots, self._ids, new_rows, self.row_count)
        if self.has_string_ids:
            self._next_internal_id = max(self._next_internal_id, int(ids.max(initial=-1)) + 1)
            self._string_id_hashes = grow_array(self._string_id_hashes, self.row_limit)
            hash_table.hash_string_ids(self._string_id_hashes, self.payload_addresses, new_rows)
            self._string_id_slots = _insert_rows(
                self._string_id_slots, self._string_id_hashes, new_rows, self.row_count
            )
        return rows

    def move_records(
        self, rows: Int32Array, addresses: Int64Array, payload_addresses: Int64Array
    ) -> None:
        """Point `rows` at unchanged copies of their records.

        Rows with payloads enter the change log, because field indexes point into payloads.
        """
        self.copy_arrays_if_shared()
        self._addresses[rows] = addresses
        has_payload = payload_addresses != _NO_PAYLOAD_ADDRESS
        self.set_payloads(rows[has_payload], payload_addresses[has_payload])

    def set_payloads(self, rows: Int32Array, payload_addresses: Int64Array) -> None:
        """Replace the payloads of `rows`, and append the rows to the change log."""
        self.copy_arrays_if_shared()
        added_bytes = _sum_payload_bytes(payload_addresses)
        removed_bytes = _sum_payload_bytes(self.payload_addresses[rows])
        self.payload_bytes += added_bytes - removed_bytes
        self.payload_addresses[rows] = payload_addresses
        capacity = max(self.row_count // CHANGE_LOG_CAPACITY_DIVISOR, MIN_CHANGE_LOG_ROWS)
        self.change_log.append(rows, capacity)

    def remove_rows(self, rows: Int32Array) -> None:
        """Delete the records in `rows`, which must be live and distinct."""
        if not len(rows):
            return
        self.copy_arrays_if_shared()
        self._notify_table_snapshots(rows)
        hash_table.remove_rows(self.id_slots, self._ids, rows)
        if self.has_string_ids:
            hash_table.remove_rows(self._string_id_slots, self._string_id_hashes, rows)
        self._ids[rows] = _FREE_ROW_ID
        self.set_payloads(rows, np.zeros(len(rows), np.int64))  # 0 is `_NO_PAYLOAD_ADDRESS`.
        free_count = self.row_limit - self.row_count
        self._free_rows = grow_array(self._free_rows, free_count + len(rows))
        self._free_rows[free_count : free_count + len(rows)] = rows
        self.row_count -= len(rows)

    def create_table_snapshot(self) -> RowTable:
        """Return a read-only copy-on-write table that later changes do not affect.

        The caller must pin the log for as long as it reads records through the table snapshot.
        """
        table_snapshot = copy.copy(self)
        table_snapshot.changed_rows = []
        self._table_snapshots.add(table_snapshot)
        return table_snapshot

    def release_table_snapshot(self, table_snapshot: RowTable) -> None:
        self._table_snapshots.discard(table_snapshot)

    def copy_arrays_if_shared(self) -> None:
        """Copy the arrays if a table snapshot shares them.

        The contents stay the same, so the writer may call this before it takes the write lock.
        """
        if not self._table_snapshots:
            return
        if not any(map(self._shares_arrays_with, self._table_snapshots)):
            return
        self._ids = self._ids.copy()
        self._addresses = self._addresses.copy()
        self.columns = RowColumns(self._ids[: self.row_limit], self._addresses[: self.row_limit])
        self.payload_addresses = self.payload_addresses.copy()
        self._string_id_hashes = self._string_id_hashes.copy()
        self.id_slots = self.id_slots.copy()
        self._string_id_slots = self._string_id_slots.copy()
        # This must be last: a concurrent table snapshot with the new change log has all the new
        # arrays.
        self.change_log = copy.deepcopy(self.change_log)

    def _shares_arrays_with(self, table_snapshot: RowTable) -> bool:
        """Return whether the arrays have not been copied since `table_snapshot` was created.

        Only `copy_arrays_if_shared` replaces `change_log`, so its identity marks the sharing.
        """
        return table_snapshot.change_log is self.change_log

    def _notify_table_snapshots(self, changed_rows: Int32Array) -> None:
        if self._table_snapshots and len(changed_rows):
            for table_snapshot in self._table_snapshots:
                table_snapshot.changed_rows.append(changed_rows)

    def _allocate_rows(self, requested_count: int) -> Int32Array:
        """Return unused rows, free ones first. The caller must add them to `row_count`."""
        old_limit = self.row_limit
        free_count = old_limit - self.row_count
        reused_count = min(requested_count, free_count)
        new_limit = old_limit + requested_count - reused_count
        self._ids = grow_array(self._ids, new_limit)
        self._addresses = grow_array(self._addresses, new_limit)
        self.payload_addresses = grow_array(self.payload_addresses, new_limit, _NO_PAYLOAD_ADDRESS)
        self.columns = RowColumns(self._ids[:new_limit], self._addresses[:new_limit])
        reused_rows = self._free_rows[free_count - reused_count : free_count]
        return np.concatenate([reused_rows, np.arange(old_limit, new_limit, dtype=np.int32)])


def _sum_payload_bytes(payload_addresses: Int64Array) -> int:
    """Return the size that these payloads take in the log."""
    payload_count = int(np.count_nonzero(payload_addresses))
    if not payload_count:
        return 0
    overhead_bytes = PAYLOAD_OVERHEAD_BYTES * payload_count
    return int(checksums.get_payload_sizes(payload_addresses).sum()) + overhead_bytes


def _create_slots(slot_count: int) -> Int32Array:
    return np.full(slot_count, _EMPTY_SLOT, np.int32)


def _insert_rows(
    slots: Int32Array, keys: Int64Array, rows: Int32Array, total_row_count: int
) -> Int32Array:
    """Insert `rows` into a hash table whose keys are `keys[row]`, and return its slots.

    The table is rebuilt with more slots if `total_row_count`, which includes `rows`, would fill
    more than half of them.
    """
    min_slot_count = _MIN_SLOTS_PER_ROW * total_row_count
    if min_slot_count > len(slots):
        rows = np.concatenate([slots[slots >= 0], rows])
        slots = _create_slots(1 << min_slot_count.bit_length())
    hash_table.insert_rows(slots, keys, rows)
    return slots
