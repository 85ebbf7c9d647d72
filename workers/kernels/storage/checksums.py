"""Checksums of single vectors and payloads, which detect corruption when a record is read.

docs/format.md defines them. A *tagged address* holds the memory address of a vector in its low
bits, and the low bits of its checksum above them. A payload is a record's string id (or nil)
followed by its metadata, in msgpack. Its address has no tag, because its size and checksum are in
a prefix directly before it.
"""

import numpy as np

from shardivf_workers.kernels.runtime.array_types import (
    BoolArray,
    Int64Array,
    ReadOnlyBytes,
    to_int64,
)
from shardivf_workers.kernels.runtime.jit import helper, inline, kernel
from shardivf_workers.kernels.runtime.simd import view_bytes, view_words
from shardivf_workers.kernels.storage.msgpack_values import (
    NULL,
    OBJECT,
    STRING,
    read_header,
    skip_header,
)

# The two fields of a tagged address.
ADDRESS_BITS = 48
ADDRESS_MASK = (1 << ADDRESS_BITS) - 1
TAG_BITS = 15
TAG_MASK = (1 << TAG_BITS) - 1
# The moduli of the low `TAG_BITS` bits of a vector checksum, and of its remaining bits.
TAG_PRIME = 32_749
UPPER_CHECKSUM_PRIME = 131_071

# A payload prefix is a little-endian integer: the size in `SIZE_BITS` bits, the size modulo
# `SIZE_PRIME` in 7 bits, and the checksum in 32 bits.
PAYLOAD_PREFIX_BYTES = 8
SIZE_BITS = 25
SIZE_PRIME = 127
# Validation of a malformed payload may read this far past its end.
PAYLOAD_PADDING_BYTES = 8


@helper
def _sum_vector_words(address: int, dim: int) -> int:
    words = view_words(address & ADDRESS_MASK, dim)
    word_sum = 0
    for i in range(dim):
        word_sum += to_int64(words[i])
    return word_sum


@inline
def is_vector_corrupt(tagged_address: int, dim: int) -> bool:
    """Return whether the checksum of the vector differs from the tag of its address."""
    return _sum_vector_words(tagged_address, dim) % TAG_PRIME != tagged_address >> ADDRESS_BITS


@kernel
def compute_vector_checksums(addresses: Int64Array, dim: int) -> Int64Array:
    """Return the 32-bit checksum of the vector at each of `addresses`, which may be untagged."""
    checksums = np.empty(len(addresses), np.int64)
    for i in range(len(addresses)):
        word_sum = _sum_vector_words(addresses[i], dim)
        checksums[i] = (word_sum % UPPER_CHECKSUM_PRIME) << TAG_BITS | word_sum % TAG_PRIME
    return checksums


@helper
def _compute_prefix(payload_address: int, size_bytes: int) -> int:
    payload = view_bytes(payload_address, size_bytes)
    checksum = 0
    for i in range(size_bytes):
        checksum += to_int64(payload[i]) * (i + 1)
    return checksum << 32 | (size_bytes % SIZE_PRIME) << SIZE_BITS | size_bytes


@inline
def _read_prefix(payload_address: int) -> int:
    prefix = 0
    prefix_bytes = view_bytes(payload_address - PAYLOAD_PREFIX_BYTES, PAYLOAD_PREFIX_BYTES)
    for i in range(PAYLOAD_PREFIX_BYTES):
        prefix |= to_int64(prefix_bytes[i]) << (8 * i)
    return prefix


@inline
def _read_payload_size(payload_address: int) -> int:
    """Return the size in bytes that the prefix stores, or 0 if that field is corrupt."""
    size_word = _read_prefix(payload_address) & 0xFFFFFFFF
    size_bytes = size_word & ((1 << SIZE_BITS) - 1)
    return size_bytes if size_bytes % SIZE_PRIME == size_word >> SIZE_BITS else 0


@inline
def _has_valid_checksum(address: int, size_bytes: int) -> bool:
    return size_bytes > 0 and _compute_prefix(address, size_bytes) == _read_prefix(address)


@kernel
def write_payloads(payloads: ReadOnlyBytes, sizes: Int64Array, target_address: int) -> None:
    """Copy the concatenated `payloads` to `target_address`, with a prefix before each."""
    source_offset = 0
    for size_bytes in sizes:
        target = view_bytes(target_address, PAYLOAD_PREFIX_BYTES + size_bytes)
        payload_address = target_address + PAYLOAD_PREFIX_BYTES
        for i in range(size_bytes):
            target[PAYLOAD_PREFIX_BYTES + i] = payloads[source_offset + i]
        prefix = _compute_prefix(payload_address, size_bytes)
        for i in range(PAYLOAD_PREFIX_BYTES):
            target[i] = (prefix >> (8 * i)) & 0xFF
        source_offset += size_bytes
        target_address = payload_address + size_bytes


@kernel
def get_payload_sizes(payload_addresses: Int64Array) -> Int64Array:
    """Return the size of each payload in bytes, or 0 if its address is 0 or its size is corrupt."""
    sizes = np.empty(len(payload_addresses), np.int64)
    for i in range(len(payload_addresses)):
        sizes[i] = _read_payload_size(payload_addresses[i]) if payload_addresses[i] else 0
    return sizes


@kernel
def find_corrupt_payload(payload_addresses: Int64Array) -> int:
    """Return the address of the first payload that fails its checksum, or 0 if there is none."""
    for address in payload_addresses:
        if address and not _has_valid_checksum(address, _read_payload_size(address)):
            return address
    return 0


@helper
def _skip_untrusted_value(address: int, end_address: int) -> int:
    """Return the end of the msgpack value at `address`.

    The result exceeds `end_address` if the value is truncated or uses an unsupported format.
    """
    remaining_count = 1
    while remaining_count and address < end_address:
        format_byte = view_bytes(address, 1)[0]
        # Payloads never contain the reserved byte 0xC1, binary data, extensions or float32.
        if format_byte == 0xC1 or 0xC4 <= format_byte <= 0xCA or 0xD4 <= format_byte <= 0xD8:
            break
        address, child_count = skip_header(address)
        remaining_count += child_count - 1
    return end_address + 1 if remaining_count else address


@helper
def _is_well_formed(payload_address: int, end_address: int, has_string_ids: bool) -> bool:
    """Return whether the payload is exactly an id of the right type and a map with string keys."""
    metadata_address = _skip_untrusted_value(payload_address, end_address)
    if (
        metadata_address >= end_address
        or read_header(payload_address)[0] != (STRING if has_string_ids else NULL)
        or _skip_untrusted_value(metadata_address, end_address) != end_address
    ):
        return False
    value_type, key_count, key_address = read_header(metadata_address)
    if value_type != OBJECT:
        return False
    for _ in range(key_count):
        if read_header(key_address)[0] != STRING:
            return False
        value_address = _skip_untrusted_value(key_address, end_address)
        key_address = _skip_untrusted_value(value_address, end_address)
    return True


@kernel
def validate_payloads(
    payload_addresses: Int64Array,
    end_addresses: Int64Array,
    has_string_ids: bool,
    is_valid: BoolArray,
) -> None:
    """Set `is_valid[i]` to whether other kernels can read payload `i` without bounds checks.

    The payload must end by `end_addresses[i]`, and memory must be readable from its prefix to
    `PAYLOAD_PADDING_BYTES` past that address. The address 0 means that a record has no payload,
    which is valid only with integer ids.
    """
    for i in range(len(payload_addresses)):
        address = payload_addresses[i]
        is_valid[i] = address == 0 and not has_string_ids
        size_bytes = _read_payload_size(address) if 0 < address < end_addresses[i] else 0
        if 0 < size_bytes <= end_addresses[i] - address:
            is_valid[i] = _has_valid_checksum(address, size_bytes) and _is_well_formed(
                address, address + size_bytes, has_string_ids
            )
