"""Columns that hold one metadata field of every record, and the filter predicates on them.

A payload is a record's string id (or nil) followed by its metadata, in msgpack. `operands` is a
msgpack array of scalars. Types and values are those of `msgpack_values.read_value`.

A fingerprint has the type of a value in its low `TYPE_BITS` bits and, for a scalar, 27 bits of its
hash above them. The fingerprint of a missing value is 0.
"""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.runtime.array_types import (
    BoolArray,
    Int32Array,
    Int64Array,
    Int64Matrix,
    ReadOnlyBytes,
    to_int64,
)
from shardivf_workers.kernels.runtime.jit import helper, inline, kernel
from shardivf_workers.kernels.runtime.simd import prefetch, view_bytes
from shardivf_workers.kernels.storage.msgpack_values import (
    INTEGER,
    LIST,
    MISSING,
    OBJECT,
    STRING,
    compare_scalars,
    compare_strings,
    hash_string,
    mix_bits,
    read_header,
    read_value,
    skip_value,
)

# The two fields of a fingerprint.
TYPE_BITS = 4
TYPE_MASK = (1 << TYPE_BITS) - 1
_HASH_MASK = 0x7FFFFFF0
# The type of a field whose path leads through a list to several values. The column then stores
# the address of the payload as the value.
MULTIPLE_VALUES = OBJECT + 1
# The depth of the traversal stack, which is one more than the nesting limit of metadata.
MAX_LIST_DEPTH = 65
# `fill_column` prefetches the payload this many rows ahead.
PREFETCH_DISTANCE_ROWS = 8

# The columns of the traversal stack, which has a row for each list that is being traversed.
_REMAINING_ELEMENTS = 0
_NEXT_ELEMENT = 1
_NEXT_SEGMENT = 2
_REMAINING_SEGMENTS = 3
_STACK_COLUMN_COUNT = 4


class Column(NamedTuple):
    """The fingerprint and the value of one field, indexed by row."""

    fingerprints: Int32Array
    values: Int64Array


@inline
def _compute_fingerprint(value_type: int, value: int) -> int:
    if value_type == MISSING or value_type >= LIST:
        return value_type
    value_hash = mix_bits(hash_string(value) if value_type == STRING else value)
    return (value_hash >> 33) & _HASH_MASK | value_type


@helper
def _find_key(object_address: int, name_address: int) -> int:
    """Return the address of the value whose key equals the string at `name_address`.

    Returns 0 if the key is missing or the value at `object_address` is not an object.
    """
    value_type, key_count, key_address = read_header(object_address)
    for _ in range(key_count if value_type == OBJECT else 0):
        value_address = skip_value(key_address)
        is_string = read_header(key_address)[0] == STRING
        if is_string and compare_strings(key_address, name_address) == 0:
            return value_address
        key_address = skip_value(value_address)
    return 0


@helper
def _find_values(
    payload_address: int, path_address: int, stack: Int64Matrix, value_addresses: Int64Array
) -> int:
    """Return how many values the payload has at a path, and store as many addresses as fit.

    The path is a msgpack array: the field's name and then, if that has dots, its segments. A
    top-level key that equals the whole name takes precedence over the segments.
    """
    _, name_count, name_address = read_header(path_address)
    metadata_address = skip_value(payload_address)
    address = _find_key(metadata_address, name_address)
    if address or name_count == 1:
        if len(value_addresses):
            value_addresses[0] = address
        return to_int64(address != 0)
    value_count = 0
    depth = 0
    stack[0, _REMAINING_ELEMENTS] = 1
    stack[0, _NEXT_ELEMENT] = metadata_address
    stack[0, _NEXT_SEGMENT] = skip_value(name_address)
    stack[0, _REMAINING_SEGMENTS] = name_count - 1
    while depth >= 0:
        if not stack[depth, _REMAINING_ELEMENTS]:
            depth -= 1
            continue
        address = stack[depth, _NEXT_ELEMENT]
        segment_address = stack[depth, _NEXT_SEGMENT]
        segment_count = stack[depth, _REMAINING_SEGMENTS]
        stack[depth, _REMAINING_ELEMENTS] -= 1
        if stack[depth, _REMAINING_ELEMENTS]:
            stack[depth, _NEXT_ELEMENT] = skip_value(address)
        while address and segment_count and read_header(address)[0] != LIST:
            address = _find_key(address, segment_address)
            segment_address = skip_value(segment_address)
            segment_count -= 1
        if address and not segment_count:
            if value_count < len(value_addresses):
                value_addresses[value_count] = address
            value_count += 1
        elif address and depth + 1 < len(stack):
            depth += 1
            _, element_count, element_address = read_header(address)
            stack[depth, _REMAINING_ELEMENTS] = element_count
            stack[depth, _NEXT_ELEMENT] = element_address
            stack[depth, _NEXT_SEGMENT] = segment_address
            stack[depth, _REMAINING_SEGMENTS] = segment_count
    return value_count


@kernel
def fill_column(
    column: Column, ids: Int64Array, payload_addresses: Int64Array, path: ReadOnlyBytes
) -> None:
    """Store each record's value at `path` (see `_find_values`), or its id if `path` is empty."""
    stack = np.empty((MAX_LIST_DEPTH, _STACK_COLUMN_COUNT), np.int64)
    value_addresses = np.empty(1, np.int64)
    path_address = to_int64(path.ctypes.data)
    for i in range(len(payload_addresses)):
        prefetch_index = min(i + PREFETCH_DISTANCE_ROWS, len(payload_addresses) - 1)
        prefetch(view_bytes(payload_addresses[prefetch_index], 1), 0)
        payload_address = payload_addresses[i]
        value = payload_address
        if len(path):
            value_count = 0
            if payload_address:
                value_count = _find_values(payload_address, path_address, stack, value_addresses)
            if value_count == 1:
                value_type, value = read_value(value_addresses[0])
            else:
                value_type = MULTIPLE_VALUES if value_count else MISSING
        elif payload_address and read_header(payload_address)[0] == STRING:
            value_type = STRING
        else:
            value_type = INTEGER
            value = ids[i]
        column.fingerprints[i] = _compute_fingerprint(value_type, value)
        column.values[i] = value


@kernel
def read_path_values(payload_addresses: Int64Array, path: ReadOnlyBytes) -> Int64Array:
    """Return (payload index, fingerprint, value) for each value at `path`, as one flat array."""
    stack = np.empty((MAX_LIST_DEPTH, _STACK_COLUMN_COUNT), np.int64)
    path_address = to_int64(path.ctypes.data)
    total_count = 0
    for payload_address in payload_addresses:
        total_count += _find_values(payload_address, path_address, stack, payload_addresses[:0])
    value_addresses = np.empty(total_count, np.int64)
    triples = np.empty(3 * total_count, np.int64)
    offset = 0
    for i in range(len(payload_addresses)):
        value_count = _find_values(payload_addresses[i], path_address, stack, value_addresses)
        for address in value_addresses[:value_count]:
            value_type, value = read_value(address)
            triples[offset] = i
            triples[offset + 1] = _compute_fingerprint(value_type, value)
            triples[offset + 2] = value
            offset += 3
    return triples


@kernel
def build_postings(column: Column, rows: Int32Array) -> Int64Array:
    """Return `fingerprint << 32 | row` for each value of `rows`, or for each element of a list."""
    max_posting_count = 0
    for row in rows:
        is_list = column.fingerprints[row] == LIST
        max_posting_count += read_header(column.values[row])[1] if is_list else 1
    postings = np.empty(max_posting_count, np.int64)
    posting_count = 0
    for row in rows:
        if column.fingerprints[row] == LIST:
            _, element_count, address = read_header(column.values[row])
            for _ in range(element_count):
                value_type, value = read_value(address)
                postings[posting_count] = _compute_fingerprint(value_type, value) << 32 | row
                posting_count += 1
                address = skip_value(address)
        elif column.fingerprints[row]:
            postings[posting_count] = to_int64(column.fingerprints[row]) << 32 | row
            posting_count += 1
    return postings[:posting_count]


@helper
def _find_lower_bound(postings: Int64Array, key: int) -> int:
    """Return the index of the first of the sorted `postings` that is >= `key`."""
    low = 0
    high = len(postings)
    while low < high:
        middle = (low + high) // 2
        if postings[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def find_posted_rows(postings: Int64Array, operands: ReadOnlyBytes, rows: Int32Array) -> int:
    """Return how many of the sorted `postings` have the fingerprint of an operand.

    `rows` receives as many of their rows as fit.
    """
    _, operand_count, address = read_header(to_int64(operands.ctypes.data))
    match_count = 0
    for _ in range(operand_count):
        value_type, value = read_value(address)
        fingerprint = _compute_fingerprint(value_type, value)
        address = skip_value(address)
        start = _find_lower_bound(postings, fingerprint << 32)
        end = _find_lower_bound(postings, (fingerprint + 1) << 32)
        for i in range(min(end - start, len(rows) - match_count)):
            rows[match_count + i] = postings[start + i] & 0xFFFFFFFF
        match_count += end - start
    return match_count


@inline
def _find_slot(hash_set: Column, fingerprint: int, value: int) -> int:
    """Return the slot of `hash_set` that holds the scalar, or the empty slot where it belongs."""
    value_type = fingerprint & TYPE_MASK
    slot_mask = len(hash_set.fingerprints) - 1
    slot = (fingerprint >> TYPE_BITS) & slot_mask
    while hash_set.fingerprints[slot] and (
        hash_set.fingerprints[slot] != fingerprint
        or compare_scalars(value_type, value, value_type, hash_set.values[slot])
    ):
        slot = (slot + 1) & slot_mask
    return slot


@helper
def _contains_any_element(hash_set: Column, list_address: int) -> bool:
    _, element_count, address = read_header(list_address)
    for _ in range(element_count):
        value_type, value = read_value(address)
        slot = _find_slot(hash_set, _compute_fingerprint(value_type, value), value)
        if hash_set.fingerprints[slot]:
            return True
        address = skip_value(address)
    return False


@kernel
def evaluate_membership(
    column: Column, rows: Int32Array, operands: ReadOnlyBytes, is_match: BoolArray
) -> None:
    """Set `is_match[i]` to whether the value of `rows[i]`, or an element of it, is an operand."""
    _, operand_count, address = read_header(to_int64(operands.ctypes.data))
    slot_count = 64
    while slot_count < 4 * operand_count:
        slot_count *= 2
    hash_set = Column(np.zeros(slot_count, np.int32), np.empty(slot_count, np.int64))
    for _ in range(operand_count):
        value_type, value = read_value(address)
        fingerprint = _compute_fingerprint(value_type, value)
        address = skip_value(address)
        slot = _find_slot(hash_set, fingerprint, value)
        hash_set.fingerprints[slot] = fingerprint
        hash_set.values[slot] = value
    for i in range(len(rows)):
        fingerprint = to_int64(column.fingerprints[rows[i]])
        value = column.values[rows[i]]
        if fingerprint == LIST:
            is_match[i] = _contains_any_element(hash_set, value)
        else:
            is_match[i] = hash_set.fingerprints[_find_slot(hash_set, fingerprint, value)] != 0


@kernel
def evaluate_comparison(
    column: Column,
    rows: Int32Array,
    operands: ReadOnlyBytes,
    min_sign: int,
    max_sign: int,
    is_match: BoolArray,
) -> None:
    """Compare the value of each of `rows` with the single operand, using `compare_scalars`.

    `is_match[i]` is set to whether the result is between `min_sign` and `max_sign`, inclusive.
    """
    _, _, operand_address = read_header(to_int64(operands.ctypes.data))
    operand_type, operand = read_value(operand_address)
    for i in range(len(rows)):
        value_type = to_int64(column.fingerprints[rows[i]]) & TYPE_MASK
        sign = compare_scalars(value_type, column.values[rows[i]], operand_type, operand)
        is_match[i] = (min_sign <= sign) & (sign <= max_sign)
