"""Log compaction: the live records of the oldest segment are appended again, and it is dropped.

Only the oldest segment can be dropped, because any other may contain the delete of a record that
an older segment wrote.
"""

import logging
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.common.executor import WriterExecutor
from shardivf.common.publisher import Publisher
from shardivf.errors import StorageError
from shardivf.maintenance.activity import ActivityTracker
from shardivf.maintenance.config import MaintenanceConfig
from shardivf.maintenance.task import Priority, Task, TaskContext
from shardivf.storage.log import LogPin
from shardivf.storage.log_format import RECORD_OVERHEAD_BYTES
from shardivf.storage.log_segment import Segment
from shardivf.storage.record_store import RecordStore
from shardivf_workers.kernels.runtime.array_types import BoolArray, Int32Array, Int64Array
from shardivf_workers.kernels.storage.checksums import ADDRESS_MASK

# The size ratio that replaces the configured one while the disk is full. It is above the overhead
# of the frame headers in a compacted log.
FULL_DISK_SIZE_RATIO = 1.002
# While compaction is behind, a writer waits until this many bytes have moved for each it wrote.
MOVED_BYTES_PER_WRITTEN_BYTE = 8
# The largest number of rows that one step examines.
MAX_ROWS_PER_STEP = 1 << 14
# The delay before a step that failed is retried, unless the log is written first.
RETRY_SECONDS = 1.0
# Those retries stop this long after the last request, so that maintenance can be suspended.
RETRY_WINDOW_SECONDS = 60.0

_logger = logging.getLogger("shardivf")


class _MovedRecords(NamedTuple):
    rows: Int32Array
    old_addresses: Int64Array
    new_addresses: Int64Array


class _Failure(NamedTuple):
    """A step that raised a `StorageError` when the log had `written_bytes`."""

    message: str
    written_bytes: int
    retry_time: float


class LogCompactionTask(Task):
    """Keeps the log within `config.log_size_limits`.

    `on_move` is called with rows, and with the old and the new addresses of their vectors.
    """

    name = "log_compaction"

    def __init__(
        self,
        store: RecordStore,
        publisher: Publisher,
        writer: WriterExecutor,
        activity: ActivityTracker,
        config: MaintenanceConfig,
        on_move: Callable[[Int32Array, Int64Array, Int64Array], None],
    ) -> None:
        self._store = store
        self._publisher = publisher
        self._writer = writer
        self._activity = activity
        self._config = config
        self._on_move = on_move
        # The segment being compacted, and the rows that may still be in it, in log order.
        self._segment: Segment | None = None
        self._remaining_rows = NO_ROWS
        # The pins that existed when the segment became empty. Later pins cannot refer to it.
        self._blocking_pins: weakref.WeakSet[LogPin] | None = None
        # The part of `log.written_bytes` for which enough bytes have been moved.
        self._covered_bytes = 0.0
        self._failure: _Failure | None = None

    @property
    def is_blocked(self) -> bool:
        """Whether a backup or a long read may still read the segment that is to be dropped."""
        return any(pin in self._store.log.pins for pin in self._blocking_pins or ())

    def is_due(self, context: TaskContext) -> bool:
        if self.is_blocked or self._is_waiting_to_retry():
            return False
        exceeds_limit = self._exceeds_size_limit(context.priority)
        if context.priority != Priority.WRITE_STALL:
            return exceeds_limit

        # A writer waits only in proportion to its own bytes, so the one that follows a mass delete
        # does not wait for the whole compaction.
        written_bytes = self._store.log.written_bytes
        if not exceeds_limit:
            self._covered_bytes = written_bytes
            return False
        extra_bytes = self._config.log_size_limits[Priority.WRITE_STALL].extra_bytes
        return written_bytes > self._covered_bytes + extra_bytes / MOVED_BYTES_PER_WRITTEN_BYTE

    def run(self, context: TaskContext) -> None:
        try:
            self._run_step()
        except StorageError as error:
            if self._failure is None or str(error) != self._failure.message:
                _logger.warning("the log cannot be compacted for now: %s", error)
            retry_time = self._config.clock() + RETRY_SECONDS
            self._failure = _Failure(str(error), self._store.log.written_bytes, retry_time)

    def get_next_check_time(self) -> float:
        if self.is_blocked:
            # Releasing a pin sends no signal, so poll until the read that holds it has ended.
            return self._config.clock() + self._config.poll_interval_seconds
        last_retry_time = self._activity.last_request_time + RETRY_WINDOW_SECONDS
        if self._failure and self._failure.retry_time < last_retry_time:
            return self._failure.retry_time
        return math.inf

    def compact_segments_before(self, segment_number: int) -> bool:
        """Run one step, or return False if no segment older than `segment_number` is left."""
        oldest_number = self._writer.run(lambda: self._store.log.segments[0].number)
        if oldest_number >= segment_number:
            return False
        self._run_step(is_forced=True)
        return True

    def retry_failed_step(self) -> bool:
        """Repeat a step that failed and is still needed, and return whether there was one.

        Unlike `run`, this raises the error if the step fails again.
        """
        if self._failure is None or self.is_blocked or not self._exceeds_size_limit(Priority.IDLE):
            return False
        self._run_step()
        self._failure = None
        return True

    def _is_waiting_to_retry(self) -> bool:
        failure = self._failure
        if failure is None or failure.written_bytes != self._store.log.written_bytes:
            return False
        return self._config.clock() < failure.retry_time

    def _exceeds_size_limit(self, priority: Priority) -> bool:
        log = self._store.log
        table = self._store.table
        ratio, extra_bytes = self._config.log_size_limits[priority]
        if log.is_disk_full and priority != Priority.WRITE_STALL:
            ratio = FULL_DISK_SIZE_RATIO
        vector_bytes = 4 * (log.dim or 0)
        live_bytes = table.row_count * (vector_bytes + RECORD_OVERHEAD_BYTES) + table.payload_bytes
        return log.size_bytes > ratio * live_bytes + extra_bytes

    def _run_step(self, is_forced: bool = False) -> None:
        """Move some records, or drop the empty segment. `is_forced` ignores the size limits."""
        if self._segment is None:
            self._start_segment(is_forced)
        if self._segment is None:
            return
        if len(self._remaining_rows):
            moved = self._writer.run(partial(self._move_records, self._segment))
            self._on_move(moved.rows, moved.old_addresses, moved.new_addresses)
        else:
            self._writer.run(self._drop_segment)

    def _start_segment(self, is_forced: bool) -> None:
        segment = self._writer.run(partial(self._select_segment, is_forced))
        if segment is None:
            return
        # The table can change during this read. That is safe, because a row can leave the segment
        # but cannot enter it.
        offsets = _get_offsets(self._store.table.columns.addresses, segment)
        rows = np.flatnonzero(_is_in_segment(offsets, segment)).astype(np.int32)
        self._remaining_rows = rows[np.argsort(offsets[rows])]
        self._segment = segment

    def _select_segment(self, is_forced: bool) -> Segment | None:
        """Return the oldest segment, which receives no more writes. For the writer thread."""
        # The excess may have been a write that was in the log and not yet in the table.
        if not is_forced and not self._exceeds_size_limit(Priority.IDLE):
            return None
        log = self._store.log
        if len(log.segments) == 1:
            log.start_new_segment()
        return log.segments[0]

    def _move_records(self, segment: Segment) -> _MovedRecords:
        """Append one chunk of the live records of `segment` again. For the writer thread."""
        log = self._store.log
        dim = log.dim or 0
        rows = self._remaining_rows[:MAX_ROWS_PER_STEP]
        records = self._store.table.get_stored_records(rows)
        is_in_segment = _is_in_segment(_get_offsets(records.addresses, segment), segment)
        live_indices = np.flatnonzero(is_in_segment & (records.ids >= 0))
        moved_indices = live_indices[: records.select_records(live_indices).get_chunk_length(dim)]
        moved_rows = rows[moved_indices]
        records = records.select_records(moved_indices)

        initial_size_bytes = log.size_bytes
        new_addresses = records.addresses[:0]
        if len(moved_rows):
            source_frame_number = log.segments[1].first_frame - 1
            batch = records.read_batch(dim, bool(log.has_string_ids), source_frame_number)
            new_addresses = self._store.move_records(moved_rows, batch).vectors

        has_moved_all = len(moved_indices) == len(live_indices)
        finished_count = len(rows) if has_moved_all else moved_indices[-1] + 1
        self._remaining_rows = self._remaining_rows[finished_count:]
        covered_bytes = (log.size_bytes - initial_size_bytes) / MOVED_BYTES_PER_WRITTEN_BYTE
        self._covered_bytes = min(self._covered_bytes + covered_bytes, log.written_bytes)
        return _MovedRecords(moved_rows, records.addresses, new_addresses)

    def _drop_segment(self) -> None:
        """Drop the empty segment unless it is pinned. For the writer thread.

        A search without a pin that could read it ended before its last record was moved or deleted.
        """
        if self._blocking_pins is None:
            self._blocking_pins = self._store.log.pins.copy()
        if self.is_blocked:
            return
        self._publisher.raise_if_unavailable()
        self._segment = None
        self._blocking_pins = None
        self._failure = None
        self._store.log.drop_oldest_segment()


def _get_offsets(addresses: Int64Array, segment: Segment) -> Int64Array:
    return (addresses & ADDRESS_MASK) - segment.mapping.address


def _is_in_segment(offsets: Int64Array, segment: Segment) -> BoolArray:
    return (offsets >= 0) & (offsets < segment.size_bytes)
