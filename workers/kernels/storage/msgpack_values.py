"""Reads JSON values directly from msgpack in memory.

No function checks bounds, so the bytes must have been packed by shardivf from validated input.

A decoded value is a pair of integers (type, value). Equal numbers decode to the same pair, whether
they were packed as integers or as floats.
"""

import numpy as np

from shardivf_workers.kernels.runtime.array_types import Int64Array, ReadOnlyBytes, to_int64
from shardivf_workers.kernels.runtime.jit import helper, inline, kernel
from shardivf_workers.kernels.runtime.simd import view_bytes

# The types of a decoded value. Code relies on their order.
MISSING = 0
NULL = 1
BOOLEAN = 2
INTEGER = 3
LARGE_INTEGER = 4  # An integer from 2^63 to 2^64 - 1. The value is that integer minus 2^64.
FLOAT = 5  # The value is the bit pattern of a float64.
STRING = 6  # For this type and the following ones, the value is the address of the msgpack header.
LIST = 7
OBJECT = 8

# The result of `compare_scalars` for values whose types have no common order.
UNORDERED = 2

# The format byte of a msgpack array whose length follows in 4 bytes, and the size of that header.
_ARRAY32_FORMAT = 0xDD
_ARRAY32_HEADER_BYTES = 5


@inline
def _read_big_endian(address: int, size_bytes: int) -> int:
    number = 0
    for byte in view_bytes(address, size_bytes):
        number = number << 8 | to_int64(byte)
    return number


@helper
def read_header(address: int) -> tuple[int, int, int]:
    """Return (type, number, end address) for the msgpack header at `address`.

    `number` is the value of a scalar, or the count of the bytes, elements or keys that follow.
    """
    format_byte = _read_big_endian(address, 1)
    next_address = address + 1
    if format_byte < 0x80 or format_byte >= 0xE0:  # Positive or negative fixint.
        return INTEGER, format_byte - 256 * (format_byte >= 0xE0), next_address
    if format_byte < 0xA0:  # Fixmap or fixarray.
        return OBJECT if format_byte < 0x90 else LIST, format_byte & 15, next_address
    if format_byte < 0xC0:  # Fixstr.
        return STRING, format_byte & 31, next_address
    if format_byte < 0xC4:  # Nil, false or true.
        return NULL if format_byte == 0xC0 else BOOLEAN, format_byte & 1, next_address
    if format_byte == 0xCB:  # Float 64.
        return FLOAT, _read_big_endian(next_address, 8), next_address + 8

    if format_byte < 0xD4:  # Uint or int, 8 to 64 bits.
        size_bytes = 1 << (format_byte & 3)
    elif format_byte < 0xDC:  # Str 8, 16 or 32.
        size_bytes = 1 << (format_byte - 0xD9)
    else:  # Array or map, 16 or 32.
        size_bytes = 2 << (format_byte & 1)
    number = _read_big_endian(next_address, size_bytes)
    end_address = next_address + size_bytes
    if format_byte < 0xD0:
        return LARGE_INTEGER if number < 0 else INTEGER, number, end_address
    if format_byte < 0xD4:
        sign_extension_bits = 64 - 8 * size_bytes
        return INTEGER, (number << sign_extension_bits) >> sign_extension_bits, end_address
    if format_byte < 0xDC:
        return STRING, number, end_address
    return LIST if format_byte < 0xDE else OBJECT, number, end_address


@inline
def skip_header(address: int) -> tuple[int, int]:
    """Return the address of the next header, and the number of values nested directly in this one.

    The bytes of a string are skipped too. Each key of an object counts as two values.
    """
    value_type, length, end_address = read_header(address)
    string_bytes = length * (value_type == STRING)
    child_count = length * ((value_type == LIST) + 2 * (value_type == OBJECT))
    return end_address + string_bytes, child_count


@helper
def skip_value(address: int) -> int:
    """Return the end address of the value at `address`, including everything nested in it."""
    remaining_count = 1
    while remaining_count:
        address, child_count = skip_header(address)
        remaining_count += child_count - 1
    return address


@inline
def _to_float(value_type: int, value: int) -> float:
    if value_type == FLOAT:
        return np.int64(value).view(np.float64)
    return np.float64(value) + 2.0**64 * (value_type == LARGE_INTEGER)


@helper
def read_value(address: int) -> tuple[int, int]:
    """Return (type, value) for `address`. A float that equals a 64-bit integer becomes one."""
    value_type, number, _ = read_header(address)
    if value_type == FLOAT:
        float_value = _to_float(value_type, number)
        if float_value == np.floor(float_value) and -(2.0**63) <= float_value < 2.0**64:
            if float_value < 2.0**63:
                return INTEGER, to_int64(float_value)
            return LARGE_INTEGER, to_int64(float_value - 2.0**64)
    return value_type, address if value_type >= STRING else number


@inline
def mix_bits(number: int) -> int:
    """Return a 64-bit hash of `number`, whose high bits are the best distributed."""
    mixed = np.uint64(number) * np.uint64(0x9E3779B97F4A7C15)
    return to_int64((mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93))


@helper
def hash_string(address: int) -> int:
    """Return an FNV-1a hash of the msgpack string at `address`."""
    _, size_bytes, data_address = read_header(address)
    string_hash = 0x4BF29CE484222325
    for byte in view_bytes(data_address, size_bytes):
        string_hash = (string_hash ^ to_int64(byte)) * 0x100000001B3
    return string_hash


@inline
def _compare_numbers(left: float, right: float) -> int:
    return to_int64(left > right) - to_int64(left < right)


@helper
def compare_strings(left_address: int, right_address: int) -> int:
    """Return -1, 0 or 1 for two msgpack strings. The byte order of UTF-8 is code point order."""
    _, left_size, left_data_address = read_header(left_address)
    _, right_size, right_data_address = read_header(right_address)
    left = view_bytes(left_data_address, left_size)
    right = view_bytes(right_data_address, right_size)
    for i in range(min(len(left), len(right))):
        if left[i] != right[i]:
            return _compare_numbers(left[i], right[i])
    return _compare_numbers(len(left), len(right))


@inline
def compare_scalars(left_type: int, left: int, right_type: int, right: int) -> int:
    """Return -1, 0 or 1 if `left` is less than, equal to or greater than `right`.

    Returns `UNORDERED` if the types differ and are not both numeric.
    """
    if left_type == right_type and left_type != FLOAT:
        if left_type == STRING:
            return compare_strings(left, right)
        return _compare_numbers(left, right)
    if INTEGER <= left_type <= FLOAT and INTEGER <= right_type <= FLOAT:
        sign = _compare_numbers(_to_float(left_type, left), _to_float(right_type, right))
        # Values of different types round to the same float only at 2^63 and 2^64, where the
        # ranges of the types meet. There the order of the types is the order of the values.
        return sign if sign else _compare_numbers(left_type, right_type)
    return UNORDERED


@kernel
def copy_values(addresses: Int64Array, skip_count: int, default_byte: int) -> ReadOnlyBytes:
    """Return a msgpack array of the value that follows `skip_count` others at each address.

    The element for the address 0 is the one-byte value `default_byte`.
    """
    spans = np.zeros((len(addresses), 2), np.int64)  # Each row is (address, size in bytes).
    packed_bytes = _ARRAY32_HEADER_BYTES
    for i in range(len(addresses)):
        address = addresses[i]
        if address:
            for _ in range(skip_count):
                address = skip_value(address)
            spans[i, 0] = address
            spans[i, 1] = skip_value(address) - address
        packed_bytes += max(spans[i, 1], 1)
    packed = np.empty(packed_bytes, np.uint8)
    packed[0] = _ARRAY32_FORMAT
    for byte_index in range(4):
        packed[1 + byte_index] = (len(addresses) >> (24 - 8 * byte_index)) & 0xFF
    offset = _ARRAY32_HEADER_BYTES
    for i in range(len(addresses)):
        source = view_bytes(spans[i, 0], spans[i, 1])
        packed[offset] = default_byte
        for byte_index in range(len(source)):
            packed[offset + byte_index] = source[byte_index]
        offset += max(len(source), 1)
    return packed
