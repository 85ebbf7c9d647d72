"""Checksummed reads of vectors and payloads from the mapped log.

The caller must keep the segments mapped, by holding the read lock or a `LogPin`. Every read raises
`CorruptionError` if a checksum does not match. Vector addresses are *tagged addresses*: see
`log_format.tag_addresses`.
"""

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np

from shardivf.common.arrays import ObjectArray
from shardivf.common.filesystem import FileMapping
from shardivf.errors import CorruptionError
from shardivf.storage.log_format import (
    EMPTY_PAYLOAD,
    FLOAT_BYTES,
    RECORD_OVERHEAD_BYTES,
    WriteBatch,
)
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Int64Array
from shardivf_workers.kernels.search.rerank import gather_vectors
from shardivf_workers.kernels.storage import checksums
from shardivf_workers.kernels.storage.msgpack_values import copy_values

# The limit for one call of msgpack, which holds the GIL until it returns.
PAYLOADS_PER_DECODE = 2048
# The size of the records that are copied in one step, which takes a few milliseconds.
CHUNK_BYTES = 1 << 21

# The indices of the two msgpack values in a payload.
_STRING_ID_INDEX = 0
_METADATA_INDEX = 1
# The msgpack bytes that stand for those values in a record that has no payload.
_DEFAULT_STRING_ID, _DEFAULT_METADATA = EMPTY_PAYLOAD


def raise_if_corrupt(address: int) -> None:
    """Raise `CorruptionError` for the vector or payload at `address`, unless it is 0.

    The kernels return the address of the data that failed its checksum, or 0 if none did.
    """
    if address:
        path, offset = FileMapping.locate_address(address & checksums.ADDRESS_MASK)
        raise CorruptionError.from_site(path, offset, "is corrupt")


def read_vectors(addresses: Int64Array, dim: int) -> Float32Matrix:
    """Return copies of the vectors at the tagged `addresses`."""
    vectors = np.empty((len(addresses), dim), np.float32)
    raise_if_corrupt(gather_vectors(addresses, vectors))
    return vectors


def read_string_ids(payload_addresses: Int64Array) -> ObjectArray:
    """Return an object array of strings, with None where the address is 0."""
    return _read_payload_values(payload_addresses, _STRING_ID_INDEX, _DEFAULT_STRING_ID)


def read_metadata(payload_addresses: Int64Array) -> ObjectArray:
    """Return an object array of new dicts, with an empty one where the address is 0."""
    return _read_payload_values(payload_addresses, _METADATA_INDEX, _DEFAULT_METADATA)


def _read_payload_values(addresses: Int64Array, value_index: int, default_byte: int) -> ObjectArray:
    if len(addresses) > PAYLOADS_PER_DECODE:
        chunks = np.array_split(addresses, len(addresses) // PAYLOADS_PER_DECODE + 1)
        return np.concatenate(
            [_read_payload_values(chunk, value_index, default_byte) for chunk in chunks]
        )
    raise_if_corrupt(checksums.find_corrupt_payload(addresses))
    packed_values = copy_values(addresses, value_index, default_byte)
    return np.fromiter(msgpack.unpackb(packed_values), object, len(addresses))


class StoredRecords(NamedTuple):
    """Records in the mapped log, identified by id and address, from which they can be read.

    Unlike `BatchAddresses`, the records may come from any frames, and each array has one element
    for each record.

    Attributes:
        ids: The internal ids.
        addresses: The tagged addresses of the vectors.
        payload_addresses: The addresses of the payloads, with 0 for a record that has none.
    """

    ids: Int64Array
    addresses: Int64Array
    payload_addresses: Int64Array

    def select_records(self, indices: Any) -> StoredRecords:
        """Return the records at `indices`, which is a slice, a mask or an integer array."""
        return StoredRecords(*(column[indices] for column in self))

    def sort_by_address(self) -> StoredRecords:
        """Return the records in an order that reads each segment sequentially."""
        return self.select_records(np.argsort(self.addresses & checksums.ADDRESS_MASK))

    def get_chunk_length(self, dim: int) -> int:
        """Return how many leading records fit in `CHUNK_BYTES`, but 1 if the first does not."""
        fixed_bytes = FLOAT_BYTES * dim + RECORD_OVERHEAD_BYTES
        max_length = CHUNK_BYTES // fixed_bytes
        payload_sizes = checksums.get_payload_sizes(self.payload_addresses[:max_length])
        length = np.cumsum(payload_sizes + fixed_bytes).searchsorted(CHUNK_BYTES, "right")
        return min(max(int(length), 1), len(self.ids))

    def iterate_chunks(self, dim: int) -> Iterator[StoredRecords]:
        remaining = self
        while length := remaining.get_chunk_length(dim):
            yield remaining.select_records(slice(length))
            remaining = remaining.select_records(slice(length, None))

    def read_batch(self, dim: int, has_string_ids: bool, source_frame_number: int) -> WriteBatch:
        """Return a batch that writes these records again, unchanged."""
        payloads = self._read_payloads() if self.payload_addresses.any() else ()
        return WriteBatch(
            upserted_ids=self.ids,
            vectors=read_vectors(self.addresses, dim),
            payloads=payloads,
            has_string_ids=has_string_ids,
            source_frame_number=source_frame_number,
        )

    def _read_payloads(self) -> tuple[bytes, ...]:
        raise_if_corrupt(checksums.find_corrupt_payload(self.payload_addresses))
        sizes = checksums.get_payload_sizes(self.payload_addresses)
        return tuple(
            ctypes.string_at(address, size) if address else EMPTY_PAYLOAD
            for address, size in zip(self.payload_addresses.tolist(), sizes.tolist(), strict=True)
        )
