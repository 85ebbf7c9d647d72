"""Last-writer-wins resolution of the log's frames to the records that are live at its end.

The resulting vector addresses are *tagged addresses*: see `log_format.tag_addresses`.
"""

from typing import NamedTuple

import numpy as np

from shardivf.model.ids import find_last_occurrences
from shardivf.storage.log_format import (
    CHECKSUM_BYTES,
    FLOAT_BYTES,
    ID_BYTES,
    PAYLOAD_OFFSET_BYTES,
    FrameHeader,
    FrameOffsets,
    tag_addresses,
)
from shardivf.storage.record_reader import StoredRecords
from shardivf_workers.kernels.runtime.array_types import BoolArray, Int64Array
from shardivf_workers.kernels.storage import checksums

# The base address of a run of deleted ids.
_DELETED_ADDRESS = 0
# The number of integers that `_IdOccurrences` stores for each run.
_FIELDS_PER_RUN = 5


class ReplayedRecords(NamedTuple):
    """The live records, in the order in which they were written.

    Attributes:
        records: Their pointers. A corrupt payload has the address 0.
        source_frame_numbers: For each record, a frame number after which its vector did not change.
        vector_checksums: The stored checksum of each vector.
        is_readable: Whether its id is valid, its vector is within the file, and its payload intact.
    """

    records: StoredRecords
    source_frame_numbers: Int64Array
    vector_checksums: Int64Array
    is_readable: BoolArray


class _LastOccurrences(NamedTuple):
    """Columns that describe the last occurrence of each id. See `_IdOccurrences.add_run`."""

    ids: Int64Array
    indices_in_run: Int64Array
    values: Int64Array
    base_addresses: Int64Array
    end_addresses: Int64Array
    frame_numbers: Int64Array
    source_frame_numbers: Int64Array


class _IdOccurrences:
    """All occurrences of ids, in log order. A *run* is consecutive ids from one frame."""

    def __init__(self) -> None:
        self._ids = bytearray()
        self._values = bytearray()
        self._run_fields: list[int] = []

    def add_run(
        self,
        ids: memoryview,
        values: memoryview | bytes,
        base_address: int,
        end_address: int,
        header: FrameHeader,
    ) -> None:
        """Append int64 `ids`, with one uint32 in `values` for each.

        The run's vectors or payloads start at `base_address`. Its frame ends at `end_address`.
        """
        self._ids += ids
        self._values += values
        run_length = len(ids) // ID_BYTES
        self._run_fields += (
            run_length,
            base_address,
            end_address,
            header.number,
            header.source_frame_number,
        )

    def find_last_occurrences(self) -> _LastOccurrences:
        ids = np.frombuffer(self._ids, "<i8")
        runs = np.array(self._run_fields, np.int64).reshape(-1, _FIELDS_PER_RUN)
        run_lengths, base_addresses, end_addresses, frame_numbers, source_frame_numbers = runs.T
        run_ends = np.cumsum(run_lengths)
        run_starts = run_ends - run_lengths
        indices = find_last_occurrences(ids)
        run_indices = np.searchsorted(run_ends, indices, side="right")
        return _LastOccurrences(
            ids=ids[indices],
            indices_in_run=indices - run_starts[run_indices],
            values=np.frombuffer(self._values, "<u4")[indices].astype(np.int64),
            base_addresses=base_addresses[run_indices],
            end_addresses=end_addresses[run_indices],
            frame_numbers=frame_numbers[run_indices],
            source_frame_numbers=source_frame_numbers[run_indices],
        )


class ReplayState:
    """Accumulates frames in log order.

    The last delete or upsert of an id decides whether it is live. A live record has the last
    payload that is no older than that upsert.
    """

    def __init__(self) -> None:
        # The ids of deletes and upserts. The values are vector checksums.
        self._record_occurrences = _IdOccurrences()
        # The ids of payloads. The values are offsets among the payloads of the frame.
        self._payload_occurrences = _IdOccurrences()

    def add_frame(
        self,
        header: FrameHeader,
        offsets: FrameOffsets,
        segment_data: memoryview,
        segment_address: int,
    ) -> None:
        """Add a frame. Its id section must be intact, but its data section may be truncated."""
        upserted_ids_offset = offsets.ids_offset + ID_BYTES * header.delete_count
        updated_ids_offset = upserted_ids_offset + ID_BYTES * header.upsert_count
        end_address = segment_address + min(offsets.end_offset, len(segment_data))
        if header.delete_count:
            self._record_occurrences.add_run(
                segment_data[offsets.ids_offset : upserted_ids_offset],
                bytes(CHECKSUM_BYTES * header.delete_count),
                _DELETED_ADDRESS,
                end_address,
                header,
            )
        self._record_occurrences.add_run(
            segment_data[upserted_ids_offset:updated_ids_offset],
            segment_data[offsets.vector_checksums_offset : offsets.payload_index_offset],
            segment_address + offsets.vectors_offset,
            end_address,
            header,
        )
        if header.payload_bytes:
            payload_count = header.upsert_count + header.update_count
            payload_offsets_end = (
                offsets.payload_index_offset + PAYLOAD_OFFSET_BYTES * payload_count
            )
            self._payload_occurrences.add_run(
                segment_data[upserted_ids_offset : offsets.idempotency_records_offset],
                segment_data[offsets.payload_index_offset : payload_offsets_end],
                segment_address + offsets.payloads_offset,
                end_address,
                header,
            )

    def resolve_live_records(self, dim: int, has_string_ids: bool) -> ReplayedRecords:
        occurrences = self._record_occurrences.find_last_occurrences()
        is_live = occurrences.base_addresses != _DELETED_ADDRESS
        upserts = _LastOccurrences._make(column[is_live] for column in occurrences)
        vector_bytes = FLOAT_BYTES * dim
        vector_addresses = upserts.base_addresses + vector_bytes * upserts.indices_in_run
        vector_checksums = upserts.values
        is_vector_in_file = vector_addresses + vector_bytes <= upserts.end_addresses

        payload_addresses, payload_limits = self._locate_payloads(upserts)
        is_payload_intact = np.empty(len(payload_addresses), bool)
        checksums.validate_payloads(
            payload_addresses, payload_limits, has_string_ids, is_payload_intact
        )
        payload_addresses[~is_payload_intact] = 0

        tagged_addresses = tag_addresses(vector_addresses, vector_checksums)
        return ReplayedRecords(
            records=StoredRecords(upserts.ids, tagged_addresses, payload_addresses),
            source_frame_numbers=upserts.source_frame_numbers,
            vector_checksums=vector_checksums,
            is_readable=(upserts.ids >= 0) & is_vector_in_file & is_payload_intact,
        )

    def _locate_payloads(self, upserts: _LastOccurrences) -> tuple[Int64Array, Int64Array]:
        """Return each upsert's current payload address or 0, and the address it must end by."""
        payloads = self._payload_occurrences.find_last_occurrences()
        addresses = np.zeros_like(upserts.ids)
        end_addresses = np.zeros_like(upserts.ids)
        if len(payloads.ids):
            _, upsert_indices, payload_indices = np.intersect1d(
                upserts.ids, payloads.ids, assume_unique=True, return_indices=True
            )
            prefix_addresses = (payloads.base_addresses + payloads.values)[payload_indices]
            payload_frames = payloads.frame_numbers[payload_indices]
            is_current = payload_frames >= upserts.frame_numbers[upsert_indices]
            addresses[upsert_indices] = np.where(
                is_current, prefix_addresses + checksums.PAYLOAD_PREFIX_BYTES, 0
            )
            end_addresses[upsert_indices] = payloads.end_addresses[payload_indices]
        return addresses, end_addresses - checksums.PAYLOAD_PADDING_BYTES
