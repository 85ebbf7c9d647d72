"""A hash table from record ids to rows, with linear probing.

Each element of `slots` is a row, or -1 if it is empty. Its length must be a power of two, and at
least one slot must be empty. `keys[row]` is the integer id of the row or the hash of its string id.
"""

from shardivf_workers.kernels.runtime.array_types import (
    Int32Array,
    Int64Array,
    ReadOnlyBytes,
    ReadOnlyIds,
    to_int64,
)
from shardivf_workers.kernels.runtime.jit import inline, kernel
from shardivf_workers.kernels.storage.msgpack_values import (
    compare_strings,
    hash_string,
    mix_bits,
    read_header,
    skip_value,
)


@inline
def _get_initial_slot(key: int, slot_count: int) -> int:
    return (mix_bits(key) >> 32) & (slot_count - 1)


@inline
def _find_slot(slots: Int32Array, key: int, row: int) -> int:
    """Return the first slot in the probe sequence of `key` that holds `row`, which may be -1."""
    slot = _get_initial_slot(key, len(slots))
    while slots[slot] != row:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def find_rows(slots: Int32Array, keys: Int64Array, ids: ReadOnlyIds, rows: Int32Array) -> None:
    """Set `rows[i]` to the row of the integer id `ids[i]`, or to -1 if it is absent."""
    for i in range(len(ids)):
        slot = _get_initial_slot(ids[i], len(slots))
        while slots[slot] >= 0 and keys[slots[slot]] != ids[i]:
            slot = (slot + 1) & (len(slots) - 1)
        rows[i] = slots[slot]


@kernel
def find_rows_by_string_id(
    slots: Int32Array,
    keys: Int64Array,
    payload_addresses: Int64Array,
    packed_ids: ReadOnlyBytes,
    rows: Int32Array,
) -> int:
    """Set `rows[i]` to the row of string `i` of the msgpack array `packed_ids`, or to -1.

    Returns the address of a payload whose row has the hash of a requested id but whose string id
    differs, because that payload may be corrupt. Returns 0 if there is none.
    """
    _, _, id_address = read_header(to_int64(packed_ids.ctypes.data))
    mismatched_address = 0
    for i in range(len(rows)):
        key = hash_string(id_address)
        slot = _get_initial_slot(key, len(slots))
        while slots[slot] >= 0:
            if keys[slots[slot]] == key:
                payload_address = payload_addresses[slots[slot]]
                if compare_strings(id_address, payload_address) == 0:
                    break
                mismatched_address = payload_address
            slot = (slot + 1) & (len(slots) - 1)
        rows[i] = slots[slot]
        id_address = skip_value(id_address)
    return mismatched_address


@kernel
def hash_string_ids(keys: Int64Array, payload_addresses: Int64Array, rows: Int32Array) -> None:
    """Set `keys[row]` to the hash of the string id in the payload of each of `rows`."""
    for row in rows:
        keys[row] = hash_string(payload_addresses[row])


@kernel
def insert_rows(slots: Int32Array, keys: Int64Array, rows: Int32Array) -> None:
    """Insert `rows`, none of which may be in the table."""
    for row in rows:
        slots[_find_slot(slots, keys[row], -1)] = row


@kernel
def remove_rows(slots: Int32Array, keys: Int64Array, rows: Int32Array) -> None:
    """Remove `rows`, all of which must be in the table, by backward-shift deletion."""
    slot_mask = len(slots) - 1
    for row in rows:
        empty_slot = _find_slot(slots, keys[row], row)
        slot = (empty_slot + 1) & slot_mask
        while slots[slot] >= 0:
            probe_distance = (slot - _get_initial_slot(keys[slots[slot]], len(slots))) & slot_mask
            # Move the row if the empty slot would interrupt its probe sequence.
            if probe_distance >= (slot - empty_slot) & slot_mask:
                slots[empty_slot] = slots[slot]
                empty_slot = slot
            slot = (slot + 1) & slot_mask
        slots[empty_slot] = -1
