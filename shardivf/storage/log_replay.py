"""Reads and verifies the entire log, without modifying any file."""

import contextlib
import itertools
import os
import zlib
from collections.abc import Callable
from typing import NoReturn

from shardivf.common.filesystem import Directory, translate_storage_errors
from shardivf.errors import CorruptionError, CorruptionSite
from shardivf.storage.idempotency import IdempotencyTable
from shardivf.storage.log_format import FrameHeader, FrameOffsets, find_next_header, read_header
from shardivf.storage.log_segment import (
    Segment,
    get_segment_capacity,
    get_segment_name,
    parse_segment_numbers,
)
from shardivf.storage.metadata_files import Manifest, ManifestEntry
from shardivf.storage.replay_state import ReplayedRecords, ReplayState


def _raise_corruption_error(site: CorruptionSite) -> NoReturn:
    raise CorruptionError.from_site(*site)


class LogReplay:
    """One pass over the log: call `map_segments`, and then `read_records`.

    `report_corruption` raises by default. If it returns, the replay continues at the next valid
    frame. The segments stay mapped until `close`.

    Attributes:
        frame_count: The number of the next frame.
        last_frame_offset: The offset of the last frame in the last segment, or 0 if it has none.
        is_certain: False once a frame is lost with its ids, so that its changes are unknown.
    """

    def __init__(
        self,
        directory: Directory,
        manifest: Manifest,
        report_corruption: Callable[[CorruptionSite], None] = _raise_corruption_error,
    ) -> None:
        self._directory = directory
        self._manifest = manifest
        self._report_corruption = report_corruption
        self._state = ReplayState()
        self.segments: list[Segment] = []
        self.dim = manifest.dim
        self.has_string_ids = manifest.has_string_ids
        self.frame_count = manifest.segments[0].first_frame if manifest.segments else 0
        self.idempotency_table = IdempotencyTable(self.frame_count)
        self.last_frame_offset = 0
        self.is_certain = True

    def map_segments(self) -> None:
        """Map the segments of the manifest. Another process may then safely compact the log."""
        directory = self._directory
        entries = self._manifest.segments
        last_number = entries[-1].segment_number if entries else -1
        for entry in entries:
            path = directory.get_path(get_segment_name(entry.segment_number))
            with translate_storage_errors(f"read {path}"):
                self._map_segment(entry, is_last=entry.segment_number == last_number)
        with translate_storage_errors(f"read {directory.path}"):
            for number in parse_segment_numbers(directory.list_names()):
                if number > last_number and directory.get_file_size(get_segment_name(number)):
                    self._report_lost_segment(number, "is newer than the manifest")

    def read_records(self, min_frame_count: int) -> ReplayedRecords:
        """Verify all frames, and return the live records.

        The log is known to have had `min_frame_count` frames. An incomplete last frame that neither
        that count nor the manifest covers is a torn write, and is ignored.
        """
        entries = self._manifest.segments
        end_frames = {
            entry.segment_number: next_entry.first_frame
            for entry, next_entry in itertools.pairwise(entries)
        }
        committed_frame_count = max(min_frame_count, self._manifest.frame_count)
        for segment in self.segments:
            self._read_segment(segment, committed_frame_count, end_frames.get(segment.number))
        if min_frame_count and not entries:
            self._report_lost_segment(0, "is missing")
        return self._state.resolve_live_records(self.dim or 0, bool(self.has_string_ids))

    def close(self) -> None:
        while self.segments:
            self.segments.pop().mapping.close()

    def _report_lost_segment(self, segment_number: int, problem: str) -> None:
        self.is_certain = False
        path = self._directory.get_path(get_segment_name(segment_number))
        self._report_corruption(CorruptionSite(path, 0, problem))

    def _map_segment(self, entry: ManifestEntry, is_last: bool) -> None:
        try:
            file = self._directory.open_file(get_segment_name(entry.segment_number), os.O_RDONLY)
        except FileNotFoundError:
            self._report_lost_segment(entry.segment_number, "is missing")
            return
        with contextlib.closing(file):
            file_size = file.get_size()
            capacity = 1  # A mapping cannot be empty.
            if is_last:
                log_bytes = sum(segment.size_bytes for segment in self.segments)
                capacity = get_segment_capacity(log_bytes)
            mapping = file.map(max(file_size, capacity))
            self.segments.append(
                Segment(entry.segment_number, entry.first_frame, mapping, file_size)
            )

    def _read_segment(self, segment: Segment, min_frame_count: int, end_frame: int | None) -> None:
        """Read the frames of `segment`, and reduce its `size_bytes` to the end of the last one.

        `end_frame` is the first frame of the next segment, or None for the last segment. Bytes from
        that frame on are left over from a failed write.
        """
        data = segment.mapping.get_view(segment.size_bytes)
        offset = 0
        self.frame_count = segment.first_frame
        self.last_frame_offset = 0
        while end_frame is None or self.frame_count < end_frame:
            header = read_header(data, offset)
            if header and not self._is_expected(header):
                header = None
            if header:
                offsets = header.compute_offsets()
                if _is_frame_intact(data, header, offsets):
                    self._add_frame(header, offsets, data, segment)
                    self.last_frame_offset = offset
                    offset = offsets.end_offset
                    continue
            next_header = self._skip_invalid_frame(
                segment, offset, header, min_frame_count, end_frame
            )
            if next_header is None:
                break
            offset = next_header.offset
            self.frame_count = next_header.number
        segment.size_bytes = offset

    def _skip_invalid_frame(
        self,
        segment: Segment,
        offset: int,
        header: FrameHeader | None,
        min_frame_count: int,
        end_frame: int | None,
    ) -> FrameHeader | None:
        """Report the frame at `offset` unless the log ends there, and return the next valid header.

        `header` is that frame's header, or None if it is invalid too.
        """
        data = segment.mapping.get_view(segment.size_bytes)
        offsets = header.compute_offsets() if header else None
        search_offset = offsets.end_offset if offsets else offset
        next_header = find_next_header(data, search_offset, self.frame_count + 1)
        if end_frame is None and self.frame_count >= min_frame_count and next_header is None:
            return None  # This is the end of the file, or a torn write that was never acknowledged.

        is_truncated = offset >= len(data) or search_offset > len(data)
        problem = "is truncated" if is_truncated else "is corrupt"
        self._report_corruption(CorruptionSite(segment.mapping.path, offset, problem))
        if header and offsets and _is_id_section_intact(data, header, offsets):
            # The ids are known, and the checksum of each record decides whether it is salvaged.
            self._add_frame(header, offsets, data, segment)

        if next_header:
            expected_frame_count = next_header.number
        elif end_frame is not None:
            expected_frame_count = end_frame
        else:
            expected_frame_count = max(min_frame_count, self.frame_count)
        if self.frame_count != expected_frame_count:
            self.is_certain = False
        return next_header

    def _is_expected(self, header: FrameHeader) -> bool:
        """Return whether `header` has the next frame number, and the log's `dim` and id type."""
        if header.number != self.frame_count:
            return False
        if not header.upsert_count:
            return True
        has_same_dim = self.dim in (None, header.dim)
        return has_same_dim and self.has_string_ids in (None, bool(header.has_string_ids))

    def _add_frame(
        self, header: FrameHeader, offsets: FrameOffsets, data: memoryview, segment: Segment
    ) -> None:
        self._state.add_frame(header, offsets, data, segment.mapping.address)
        if header.idempotency_record_count:
            packed_records = data[
                offsets.idempotency_records_offset : offsets.vector_checksums_offset
            ]
            self.idempotency_table.add_records(header.number, packed_records)
        if header.upsert_count:
            self.dim = header.dim
            self.has_string_ids = bool(header.has_string_ids)
        self.frame_count += 1


def _is_id_section_intact(data: memoryview, header: FrameHeader, offsets: FrameOffsets) -> bool:
    return (
        offsets.vectors_offset <= len(data)
        and zlib.crc32(data[offsets.ids_offset : offsets.vectors_offset])
        == header.id_section_checksum
    )


def _is_frame_intact(data: memoryview, header: FrameHeader, offsets: FrameOffsets) -> bool:
    return (
        _is_id_section_intact(data, header, offsets)
        and offsets.end_offset <= len(data)
        and zlib.crc32(data[offsets.vectors_offset : offsets.end_offset]) == header.data_checksum
    )
