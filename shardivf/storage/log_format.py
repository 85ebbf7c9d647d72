"""Encoding and decoding of log frames. docs/format.md specifies the format.

A frame holds one atomic batch, or one part of a large batch. It has a header, an id section (ids,
idempotency records, vector checksums and payload offsets) and a data section (vectors and
payloads). A *payload* is a record's string id or nil, followed by its metadata, both as msgpack.
`tag_addresses` defines the term *tagged address*.
"""

import itertools
import struct
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardivf.model.ids import EMPTY_IDS
from shardivf.model.limits import MAX_DIM, MAX_FRAME_COUNT
from shardivf.storage.idempotency import IDEMPOTENCY_RECORD
from shardivf_workers.kernels.runtime.array_types import Int64Array
from shardivf_workers.kernels.storage import checksums
from shardivf_workers.kernels.storage.checksums import PAYLOAD_PADDING_BYTES, PAYLOAD_PREFIX_BYTES

ID_BYTES = 8
FLOAT_BYTES = 4
CHECKSUM_BYTES = 4
PAYLOAD_OFFSET_BYTES = 4
# The size of a record in a frame, beyond its vector and its payload.
RECORD_OVERHEAD_BYTES = ID_BYTES + CHECKSUM_BYTES
# The size of a payload in a frame, beyond its msgpack bytes.
PAYLOAD_OVERHEAD_BYTES = PAYLOAD_OFFSET_BYTES + PAYLOAD_PREFIX_BYTES
# A nil string id and an empty metadata map.
EMPTY_PAYLOAD = b"\xc0\x80"
# The magic bytes and the fields of `FrameHeader`. The CRC-32 of these bytes completes the header.
HEADER_FIELDS = struct.Struct("<8sQQIIIIIIHHII")

_MAGIC = b"\xf7SIVFLOG"
_HEADER_BYTES = HEADER_FIELDS.size + CHECKSUM_BYTES
# Frames and their sections start at multiples of this.
_ALIGNMENT_BYTES = 64
# `find_next_header` examines this much of a segment at a time.
_SEARCH_CHUNK_BYTES = 1 << 20


class WriteBatch(NamedTuple):
    """Changes that are committed atomically. All ids are internal ids, and none occurs twice.

    Attributes:
        updated_ids: The records whose metadata is replaced and whose vectors stay.
        vectors: One row for each of `upserted_ids`.
        payloads: Empty, or one for each of `upserted_ids` and then of `updated_ids`.
        idempotency_records: Concatenated `IDEMPOTENCY_RECORD`s.
        source_frame_number: None for a user's write. A batch that only moves records in the log
            has the number of the last frame in which their vectors may have changed. Recovery
            keeps a record's checkpointed cells if that frame precedes the checkpoint.
    """

    deleted_ids: NDArray[np.int64] = EMPTY_IDS
    upserted_ids: NDArray[np.int64] = EMPTY_IDS
    updated_ids: NDArray[np.int64] = EMPTY_IDS
    vectors: NDArray[np.float32] = np.empty((0, 0), np.float32)
    payloads: tuple[bytes, ...] = ()
    has_string_ids: bool = False
    idempotency_records: bytes = b""
    source_frame_number: int | None = None

    @property
    def change_count(self) -> int:
        return len(self.deleted_ids) + len(self.upserted_ids) + len(self.updated_ids)

    @property
    def encoded_size_bytes(self) -> int:
        """The size of the upserted and updated records in a frame."""
        record_count = len(self.upserted_ids) + len(self.updated_ids)
        payload_bytes = sum(map(len, self.payloads)) + PAYLOAD_OVERHEAD_BYTES * len(self.payloads)
        return self.vectors.nbytes + RECORD_OVERHEAD_BYTES * record_count + payload_bytes

    def split_by_size(self, max_bytes: int) -> list[WriteBatch]:
        """Return parts that exceed `max_bytes` by at most one record.

        The first part has the deletes, and the last has the idempotency records.
        """
        upsert_count = len(self.upserted_ids)
        record_count = upsert_count + len(self.updated_ids)
        record_sizes = np.full(record_count, RECORD_OVERHEAD_BYTES)
        record_sizes[:upsert_count] += FLOAT_BYTES * self.vectors.shape[1]
        if self.payloads:
            record_sizes += _get_sizes(self.payloads) + PAYLOAD_OVERHEAD_BYTES
        part_indices = (np.cumsum(record_sizes) - record_sizes) // max_bytes
        boundaries = (np.flatnonzero(np.diff(part_indices)) + 1).tolist()
        parts = []
        for start, end in itertools.pairwise([0, *boundaries, record_count]):
            update_range = slice(max(start - upsert_count, 0), max(end - upsert_count, 0))
            part = self._replace(
                deleted_ids=self.deleted_ids if start == 0 else EMPTY_IDS,
                upserted_ids=self.upserted_ids[start:end],
                updated_ids=self.updated_ids[update_range],
                vectors=self.vectors[start:end],
                payloads=self.payloads[start:end],
                idempotency_records=self.idempotency_records if end == record_count else b"",
            )
            parts.append(part)
        return parts


class BatchAddresses(NamedTuple):
    """The memory addresses at which one `WriteBatch` was appended to the mapped log.

    The arrays are in the order of the batch, and differ in length if it has `updated_ids`.

    Attributes:
        vectors: The tagged address of each upserted vector.
        payloads: The address of each payload, or a 0 for each vector if the batch has no payloads.
    """

    vectors: Int64Array
    payloads: Int64Array


class FrameOffsets(NamedTuple):
    """The byte offset in its segment of each part of a frame, and of the frame's end.

    The *payload index* is the array that holds the offset of each payload.
    """

    ids_offset: int
    idempotency_records_offset: int
    vector_checksums_offset: int
    payload_index_offset: int
    vectors_offset: int
    payloads_offset: int
    end_offset: int


class FrameHeader(NamedTuple):
    """The header of a frame. It is stored by position, so the field order must not change.

    Attributes:
        number: The frame's sequence number in the log.
        source_frame_number: `WriteBatch.source_frame_number` for moved records, and otherwise
            `number`.
        offset: The frame's byte offset in its segment.
        payload_bytes: The total size of the payloads with their prefixes.
        id_section_checksum: The CRC-32 of the id section.
        data_checksum: The CRC-32 of the data section.
    """

    number: int = 0
    source_frame_number: int = 0
    offset: int = 0
    payload_bytes: int = 0
    delete_count: int = 0
    upsert_count: int = 0
    update_count: int = 0
    idempotency_record_count: int = 0
    dim: int = 0
    has_string_ids: int = 0
    id_section_checksum: int = 0
    data_checksum: int = 0

    def compute_offsets(self) -> FrameOffsets:
        id_count = self.delete_count + self.upsert_count + self.update_count
        payload_count = 0
        padded_payload_bytes = 0
        if self.payload_bytes:
            payload_count = self.upsert_count + self.update_count
            padded_payload_bytes = self.payload_bytes + PAYLOAD_PADDING_BYTES
        idempotency_bytes = IDEMPOTENCY_RECORD.size * self.idempotency_record_count
        ids_offset = self.offset + _HEADER_BYTES
        idempotency_records_offset = ids_offset + ID_BYTES * id_count
        vector_checksums_offset = idempotency_records_offset + idempotency_bytes
        payload_index_offset = vector_checksums_offset + CHECKSUM_BYTES * self.upsert_count
        vectors_offset = _align_offset(payload_index_offset + PAYLOAD_OFFSET_BYTES * payload_count)
        payloads_offset = vectors_offset + FLOAT_BYTES * self.dim * self.upsert_count
        end_offset = _align_offset(payloads_offset + padded_payload_bytes)
        return FrameOffsets(
            ids_offset,
            idempotency_records_offset,
            vector_checksums_offset,
            payload_index_offset,
            vectors_offset,
            payloads_offset,
            end_offset,
        )

    def is_valid(self) -> bool:
        """Return whether the fields are within their limits and consistent with each other."""
        return (
            self.source_frame_number <= self.number < MAX_FRAME_COUNT
            and self.has_string_ids <= 1
            and self.dim <= MAX_DIM
            and (self.dim > 0 or not self.upsert_count)
            and (self.payload_bytes > 0 or not self.update_count)
        )


def _align_offset(offset: int) -> int:
    """Round `offset` up to a multiple of `_ALIGNMENT_BYTES`."""
    padding_bytes = -offset % _ALIGNMENT_BYTES
    return offset + padding_bytes


def _get_sizes(payloads: tuple[bytes, ...]) -> Int64Array:
    return np.fromiter(map(len, payloads), np.int64, len(payloads))


def tag_addresses(addresses: Int64Array, vector_checksums: Int64Array) -> Int64Array:
    """Return *tagged addresses*, whose unused high bits hold the low bits of a vector's checksum.

    A reader can then verify a vector from its address alone.
    """
    tags = vector_checksums & checksums.TAG_MASK
    return addresses | (tags << checksums.ADDRESS_BITS)


class FrameBuffer:
    """A batch encoded as a frame in `data`, which is complete after `write_header`.

    The constructor copies the batch into `data` and computes the checksums from `data`. They
    therefore match the written bytes even if another thread modifies the caller's arrays.
    """

    def __init__(self, batch: WriteBatch) -> None:
        upsert_count = len(batch.upserted_ids)
        dim = batch.vectors.shape[1] if upsert_count else 0
        payload_sizes = _get_sizes(batch.payloads)
        payload_ends = np.cumsum(payload_sizes + PAYLOAD_PREFIX_BYTES)
        payload_starts = payload_ends - payload_sizes  # Each is just after its prefix.
        header = FrameHeader(
            payload_bytes=int(payload_ends[-1]) if batch.payloads else 0,
            delete_count=len(batch.deleted_ids),
            upsert_count=upsert_count,
            update_count=len(batch.updated_ids),
            idempotency_record_count=len(batch.idempotency_records) // IDEMPOTENCY_RECORD.size,
            dim=dim,
            has_string_ids=batch.has_string_ids,
        )
        offsets = header.compute_offsets()
        data = np.zeros(offsets.end_offset, np.uint8)
        data_address = data.ctypes.data

        ids = np.concatenate((batch.deleted_ids, batch.upserted_ids, batch.updated_ids))
        data[offsets.ids_offset : offsets.idempotency_records_offset].view("<i8")[:] = ids
        idempotency_records = np.frombuffer(batch.idempotency_records, np.uint8)
        data[offsets.idempotency_records_offset : offsets.vector_checksums_offset] = (
            idempotency_records
        )

        data[offsets.vectors_offset : offsets.payloads_offset].view("<f4")[:] = (
            batch.vectors.reshape(-1)
        )
        vector_offsets = offsets.vectors_offset + FLOAT_BYTES * dim * np.arange(upsert_count)
        vector_checksums = checksums.compute_vector_checksums(data_address + vector_offsets, dim)
        checksum_bytes = data[offsets.vector_checksums_offset : offsets.payload_index_offset]
        checksum_bytes.view("<u4")[:] = vector_checksums

        if batch.payloads:
            prefix_starts = payload_starts - PAYLOAD_PREFIX_BYTES
            data[offsets.payload_index_offset :].view("<u4")[: len(prefix_starts)] = prefix_starts
            packed_payloads = np.frombuffer(b"".join(batch.payloads), np.uint8)
            checksums.write_payloads(
                packed_payloads, payload_sizes, data_address + offsets.payloads_offset
            )

        self.data = data
        self._header = header
        self._source_frame_number = batch.source_frame_number
        id_section = data[offsets.ids_offset : offsets.vectors_offset]
        self._id_section_checksum = zlib.crc32(id_section.data)
        self._data_checksum = zlib.crc32(data[offsets.vectors_offset :].data)
        self._tagged_vector_offsets = tag_addresses(vector_offsets, vector_checksums)
        self._payload_offsets = offsets.payloads_offset + payload_starts

    def write_header(self, frame_number: int, offset: int) -> None:
        """Complete `data` for byte `offset` of a segment. A retry may call this again."""
        source_frame_number = self._source_frame_number
        if source_frame_number is None:
            source_frame_number = frame_number
        header = self._header._replace(
            number=frame_number,
            source_frame_number=source_frame_number,
            offset=offset,
            id_section_checksum=self._id_section_checksum,
            data_checksum=self._data_checksum,
        )
        fields = HEADER_FIELDS.pack(_MAGIC, *header)
        checksum = zlib.crc32(fields).to_bytes(CHECKSUM_BYTES, "little")
        self.data[:_HEADER_BYTES] = np.frombuffer(fields + checksum, np.uint8)

    def get_addresses(self, frame_address: int) -> BatchAddresses:
        """Return the addresses of the records, given that the frame is at `frame_address`."""
        vector_addresses = frame_address + self._tagged_vector_offsets
        if len(self._payload_offsets):
            return BatchAddresses(vector_addresses, frame_address + self._payload_offsets)
        return BatchAddresses(vector_addresses, np.zeros_like(vector_addresses))


def read_header(segment_data: memoryview, offset: int) -> FrameHeader | None:
    """Return the header at `offset`, or None if it is truncated, corrupt or invalid."""
    data = segment_data[offset : offset + _HEADER_BYTES]
    if len(data) < _HEADER_BYTES:
        return None
    stored_checksum = int.from_bytes(data[HEADER_FIELDS.size :], "little")
    if zlib.crc32(data[: HEADER_FIELDS.size]) != stored_checksum:
        return None
    magic, *fields = HEADER_FIELDS.unpack_from(data)
    header = FrameHeader(*fields)
    if magic != _MAGIC or header.offset != offset or not header.is_valid():
        return None
    return header


def find_next_header(
    segment_data: memoryview, start_offset: int, min_frame_number: int
) -> FrameHeader | None:
    """Return the first valid header whose `number` is at least `min_frame_number`, or None.

    The search starts at `start_offset`, which must be a multiple of `_ALIGNMENT_BYTES` (64). It
    examines only the offsets that are such multiples, because frames start nowhere else.
    """
    word_bytes = len(_MAGIC)
    magic_word = int.from_bytes(_MAGIC, "little")
    end_offset = len(segment_data) // word_bytes * word_bytes
    for chunk_start in range(start_offset, len(segment_data), _SEARCH_CHUNK_BYTES):
        chunk_end = min(chunk_start + _SEARCH_CHUNK_BYTES, end_offset)
        words = np.frombuffer(segment_data[chunk_start:chunk_end], "<u8")
        aligned_words = words[:: _ALIGNMENT_BYTES // word_bytes]
        magic_indices = np.flatnonzero(aligned_words == magic_word)
        candidate_offsets = chunk_start + _ALIGNMENT_BYTES * magic_indices
        for offset in candidate_offsets.tolist():
            header = read_header(segment_data, offset)
            if header and header.number >= min_frame_number:
                return header
    return None
