"""The append-only log: a sequence of frames in memory-mapped segment files.

It is the authoritative copy of all records, and reads take vectors and payloads directly from it.
"""

import contextlib
import errno
import shutil
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from shardivf.common.arrays import concatenate_columns
from shardivf.common.filesystem import NO_SPACE_ERRNOS, Directory, File, translate_storage_errors
from shardivf.errors import StorageError
from shardivf.storage import log_segment
from shardivf.storage.idempotency import IdempotencyTable
from shardivf.storage.log_format import (
    FLOAT_BYTES,
    ID_BYTES,
    RECORD_OVERHEAD_BYTES,
    BatchAddresses,
    FrameBuffer,
    WriteBatch,
)
from shardivf.storage.log_replay import LogReplay
from shardivf.storage.log_segment import Segment, get_segment_name
from shardivf.storage.metadata_files import (
    MANIFEST_FILE,
    Manifest,
    ManifestEntry,
    encode_metadata_file,
)
from shardivf.storage.record_reader import raise_if_corrupt
from shardivf.storage.replay_state import ReplayedRecords
from shardivf.storage.space_reserve import HEADROOM_BYTES, SpaceReserve
from shardivf.storage.split_batch import SplitBatch

# The space that is reserved for deletes in addition to one id per record.
MIN_RESERVE_BYTES = 256 << 10


class LogPin:
    """While it is in `Log.pins`, the addresses that were live when it was added stay readable."""


class Log:
    """The log of one index. Only one thread may call its methods.

    The data at an address that it returns does not change until that segment is dropped.

    Attributes:
        frame_count: The number of frames ever committed, which is the next frame number.
        size_bytes: The total size of the committed frames in `segments`.
        written_bytes: The bytes appended since opening, not counting moved records.
        is_disk_full: Whether the disk was found full, and no upsert or update succeeded since.
    """

    def __init__(self, directory: Directory, manifest: Manifest) -> None:
        self.segments: list[Segment] = []
        self.frame_count = 0
        self.size_bytes = 0
        self.written_bytes = 0
        self.dim = manifest.dim
        self.has_string_ids = manifest.has_string_ids
        self.idempotency_table = IdempotencyTable(0)
        self.is_disk_full = False
        self.pins = weakref.WeakSet[LogPin]()
        self._directory = directory
        self._stored_manifest = manifest
        self._reserve = SpaceReserve(directory)
        # The file of the last segment, or None if the next append must start a new segment.
        self._active_file: File | None = None
        # Whether the stored manifest is known to list the current segments.
        self._is_segment_list_stored = False
        # Whether a write that was reported as failed may be on the disk.
        self._has_indeterminate_write = False
        # Their files are removed once the stored manifest no longer lists them.
        self._obsolete_segments: list[Segment] = []
        self._last_replayed_frame_offset = 0

    @property
    def is_manifest_current(self) -> bool:
        """Whether the manifest counts every frame, so corruption cannot pass for a torn write."""
        return (
            self._stored_manifest.frame_count == self.frame_count
            and not self._has_indeterminate_write
            and not self._obsolete_segments
        )

    def replay_frames(self, min_frame_count: int) -> ReplayedRecords:
        """Verify and read the log, which must have `min_frame_count` frames. No file changes."""
        replay = LogReplay(self._directory, self._stored_manifest)
        self.segments = replay.segments  # If the replay fails, `close` unmaps them.
        replay.map_segments()
        replayed = replay.read_records(min_frame_count)
        unreadable_addresses = replayed.records.addresses[~replayed.is_readable]
        if len(unreadable_addresses):
            raise_if_corrupt(int(unreadable_addresses[0]))
        self.frame_count = replay.frame_count
        self.size_bytes = sum(segment.size_bytes for segment in self.segments)
        self.dim = replay.dim
        self.has_string_ids = replay.has_string_ids
        self.idempotency_table = replay.idempotency_table
        self._last_replayed_frame_offset = replay.last_frame_offset
        return replayed

    def prepare_for_appends(self) -> None:
        """Prepare for appends after `replay_frames`, by repairing what a crash left behind."""
        with self._translate_errors():
            # An interrupted compaction leaves segment files that the manifest does not list.
            file_numbers = set(log_segment.parse_segment_numbers(self._directory.list_names()))
            for number in file_numbers - {segment.number for segment in self.segments}:
                self._directory.remove_file(get_segment_name(number))
            if self.segments:
                self._reopen_last_segment()
        # A split batch that was never committed leaves segments with bytes and no frames.
        empty_segments = [segment for segment in self.segments[:-1] if not segment.size_bytes]
        self._obsolete_segments += empty_segments
        self.segments = [segment for segment in self.segments if segment not in empty_segments]

    def append(self, batch: WriteBatch, live_record_count: int = 0) -> BatchAddresses:
        """Write `batch` durably and atomically, and return the addresses of its records.

        On a full disk, deletes and moved records use the reserve. Moved records leave enough of it
        to delete `live_record_count` records.
        """
        frames = self._encode_frames(batch)
        frame_sizes = [len(frame.data) for frame in frames]
        if len(frames) == 1:
            write = partial(self._write_frame, frames[0])
        else:
            write = partial(self._write_split_batch, frames)
        try:
            with self._translate_errors():
                if batch.source_frame_number is not None:
                    retained_bytes = 2 * HEADROOM_BYTES + ID_BYTES * live_record_count
                    self._reserve.retry_with_reserved_space(write, frame_sizes[0], retained_bytes)
                elif len(batch.deleted_ids) == batch.change_count:
                    self._reserve.retry_with_reserved_space(write, frame_sizes[0], HEADROOM_BYTES)
                    self.is_disk_full = self.is_disk_full or self._is_free_space_low()
                else:
                    self._write_outside_reserve(write, frame_sizes)
        except StorageError as error:
            if self._has_indeterminate_write:
                raise StorageError(
                    f"{error}; after a crash, this write may still be applied atomically"
                ) from error
            raise
        self.idempotency_table.add_records(self.frame_count - 1, batch.idempotency_records)
        if batch.source_frame_number is None:
            self.written_bytes += sum(frame_sizes)
        if len(batch.upserted_ids):
            self.dim = batch.vectors.shape[1]
            self.has_string_ids = batch.has_string_ids
        return self._get_appended_addresses(frames)

    def run_with_reserved_space(self, operation: Callable[[], None]) -> None:
        """Run a small write that must succeed even on a full disk."""
        with self._translate_errors():
            self._reserve.retry_with_reserved_space(operation)

    def write_manifest(self) -> None:
        """Bring the stored manifest up to date."""
        if not self.is_manifest_current:
            self.run_with_reserved_space(self._store_frame_boundaries)

    def start_new_segment(self) -> None:
        """Append to a new segment from now on."""
        self._close_active_file()
        self.run_with_reserved_space(self._store_frame_boundaries)

    def drop_oldest_segment(self) -> None:
        """Remove the oldest segment. It must not be the last one, and must have no readers."""
        self.size_bytes -= self.segments[0].size_bytes
        self._obsolete_segments.append(self.segments.pop(0))
        self.write_manifest()
        with contextlib.suppress(OSError):
            self._resize_reserve()

    def release_after_fork(self) -> None:
        """Close a forked child's descriptor. The child does not inherit the mappings."""
        self._close_active_file()

    def close(self) -> None:
        self._close_active_file()
        for segments in (self.segments, self._obsolete_segments):
            while segments:
                segments.pop().mapping.close()

    def _translate_errors(self) -> contextlib.AbstractContextManager[None]:
        return translate_storage_errors(f"write to {self._directory.path}")

    def _reopen_last_segment(self) -> None:
        segment = self.segments[-1]
        self._active_file = self._directory.open_file(get_segment_name(segment.number))
        self._is_segment_list_stored = True
        self._active_file.truncate(segment.size_bytes)  # This removes a torn frame.
        if not self.is_manifest_current:
            # The last frame may be only in the page cache, and marked as clean if its sync failed.
            offset = self._last_replayed_frame_offset
            frame_data = bytes(segment.mapping.get_view(segment.size_bytes)[offset:])
            rewrite_frame = partial(self._active_file.write, offset, frame_data)
            self._reserve.retry_with_reserved_space(rewrite_frame, len(frame_data))
        self._active_file.sync()

    def _encode_frames(self, batch: WriteBatch) -> list[FrameBuffer]:
        batch_bytes = batch.encoded_size_bytes
        max_frame_bytes = log_segment.get_max_frame_bytes(self.size_bytes + batch_bytes)
        if batch.source_frame_number is None and batch_bytes > max_frame_bytes:
            return [FrameBuffer(part) for part in batch.split_by_size(max_frame_bytes)]
        return [FrameBuffer(batch)]

    def _get_appended_addresses(self, frames: list[FrameBuffer]) -> BatchAddresses:
        if len(frames) == 1:
            segment = self.segments[-1]
            frame_offset = segment.size_bytes - len(frames[0].data)
            return frames[0].get_addresses(segment.mapping.address + frame_offset)
        segments = self.segments[-1 - len(frames) : -1]
        parts = [
            frame.get_addresses(segment.mapping.address)
            for frame, segment in zip(frames, segments, strict=True)
        ]
        return concatenate_columns(parts)

    def _is_free_space_low(self) -> bool:
        try:
            return shutil.disk_usage(self._directory.path).free < log_segment.MIN_SEGMENT_BYTES
        except OSError:
            return False

    def _resize_reserve(self, frame_sizes: Sequence[int] = ()) -> None:
        """Reserve space to delete every record and compact any segment, after these new frames."""
        min_record_bytes = FLOAT_BYTES * (self.dim or 1) + RECORD_OVERHEAD_BYTES
        delete_bytes = MIN_RESERVE_BYTES + ID_BYTES * self.size_bytes // min_record_bytes
        segment_sizes = [0, *frame_sizes, *(segment.size_bytes for segment in self.segments)]
        if len(frame_sizes) == 1 and self._fits_last_segment(frame_sizes[0]):
            segment_sizes[-1] += frame_sizes[0]
        log_bytes = self.size_bytes + sum(frame_sizes)
        typical_size = min(log_bytes // log_segment.SEGMENTS_PER_LOG, log_segment.MAX_SEGMENT_BYTES)
        self._reserve.ensure_size(delete_bytes + max(typical_size, *segment_sizes))

    def _write_outside_reserve(self, write: Callable[[], None], frame_sizes: list[int]) -> None:
        try:
            self._resize_reserve(frame_sizes)
            write()
            self.is_disk_full = False
        except OSError as error:
            self.is_disk_full = error.errno in NO_SPACE_ERRNOS
            raise

    def _fits_last_segment(self, frame_size: int) -> bool:
        if self._active_file is None:
            return False
        segment = self.segments[-1]
        return segment.size_bytes + frame_size <= segment.mapping.size_bytes

    def _write_frame(self, frame: FrameBuffer) -> None:
        frame_size = len(frame.data)
        if not self._fits_last_segment(frame_size):
            self._create_last_segment(self._get_next_segment_number(), frame_size)
        if not self._is_segment_list_stored:
            self._store_segment_list()
        assert self._active_file is not None
        segment = self.segments[-1]
        frame.write_header(self.frame_count, segment.size_bytes)
        is_written = False
        try:
            self._active_file.write(segment.size_bytes, frame.data)
            is_written = True
            self._active_file.sync()
        except Exception as error:
            self._roll_back_frame(error, is_written)
            raise
        segment.size_bytes += frame_size
        self.size_bytes += frame_size
        self.frame_count += 1

    def _roll_back_frame(self, error: Exception, is_written: bool) -> None:
        """Undo a frame whose sync failed if `is_written`, and otherwise whose write failed.

        The segment stays in use only after a write that found the disk full. After a failed sync,
        a later sync of the same file could report success although pages were lost.
        """
        assert self._active_file is not None
        is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        with contextlib.suppress(OSError):
            self._active_file.truncate(self.segments[-1].size_bytes)
            if is_disk_full and not is_written:
                return
        self._close_active_file()
        self._has_indeterminate_write = is_written
        with contextlib.suppress(OSError):
            self._reserve.retry_with_reserved_space(self._store_frame_boundaries)

    def _write_split_batch(self, frames: list[FrameBuffer]) -> None:
        """Commit `frames` atomically, in the steps that the module `split_batch` describes."""
        batch = SplitBatch(frames, self.frame_count)
        first_number = self._get_next_segment_number()
        last_number = first_number + len(frames)
        may_be_committed = False
        try:
            with contextlib.ExitStack() as open_files:
                batch.create_segments(self._directory, first_number, open_files)
                self._create_last_segment(last_number)
                self.segments[-1:-1] = batch.segments
                self._store_segment_list()
                batch.write_frames()
            entries = _get_manifest_entries(self.segments[: -1 - len(frames)])
            entries += batch.get_manifest_entries()
            entries.append(ManifestEntry(last_number, batch.end_frame))
            may_be_committed = True
            self._replace_manifest(entries, batch.end_frame)
        except Exception:
            self._roll_back_split_batch(batch.segments, may_be_committed)
            raise
        batch.mark_committed()
        self.segments[-1].first_frame = batch.end_frame
        self.size_bytes += sum(segment.size_bytes for segment in batch.segments)
        self.frame_count = batch.end_frame

    def _roll_back_split_batch(self, new_segments: list[Segment], may_be_committed: bool) -> None:
        if not new_segments or new_segments[0] not in self.segments:
            # The files are empty and unlisted, and the next segments replace them.
            for segment in new_segments:
                segment.mapping.close()
            return
        del self.segments[-1 - len(new_segments) : -1]
        self._obsolete_segments += new_segments
        self._is_segment_list_stored = False
        self._has_indeterminate_write |= may_be_committed
        with contextlib.suppress(OSError):
            self._reserve.retry_with_reserved_space(self._store_segment_list)

    def _get_next_segment_number(self) -> int:
        return self.segments[-1].number + 1 if self.segments else 0

    def _create_last_segment(self, number: int, min_capacity_bytes: int = 0) -> None:
        """Make a new segment the target of appends. It replaces the last one if that is empty."""
        capacity = max(min_capacity_bytes, log_segment.get_segment_capacity(self.size_bytes))
        with contextlib.ExitStack() as cleanup:
            file = self._directory.create_file(get_segment_name(number))
            cleanup.callback(file.close)
            self._directory.sync()
            segment = Segment(number, self.frame_count, file.map(capacity))
            cleanup.pop_all()
        self._close_active_file()
        if self.segments and not self.segments[-1].size_bytes:
            self._obsolete_segments.append(self.segments.pop())
        self.segments.append(segment)
        self._active_file = file
        self._is_segment_list_stored = False

    def _close_active_file(self) -> None:
        file = self._active_file
        self._active_file = None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()

    def _store_frame_boundaries(self) -> None:
        """Write a manifest that says where the valid frames of every closed segment end."""
        if self._active_file is None:
            self._create_last_segment(self._get_next_segment_number())
        self._store_segment_list()

    def _store_segment_list(self) -> None:
        """Write a manifest of `segments`, and then remove the obsolete segments."""
        self._replace_manifest(_get_manifest_entries(self.segments), self.frame_count)
        while self._obsolete_segments:
            self._directory.remove_file(get_segment_name(self._obsolete_segments[-1].number))
            self._obsolete_segments.pop().mapping.close()

    def _replace_manifest(self, entries: list[ManifestEntry], frame_count: int) -> None:
        metric = self._stored_manifest.metric
        manifest = Manifest(metric, self.dim, self.has_string_ids, frame_count, entries)
        self._directory.replace_file(MANIFEST_FILE, encode_metadata_file(manifest))
        self._stored_manifest = manifest
        self._is_segment_list_stored = True
        self._has_indeterminate_write = False


def _get_manifest_entries(segments: list[Segment]) -> list[ManifestEntry]:
    return [ManifestEntry(segment.number, segment.first_frame) for segment in segments]
