"""The interface to the shards that hold an index's posting lists, and its in-process form."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.common.publisher import Publisher
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.shards.worker_process import WorkerUnavailableError
from shardivf_workers.kernels.quantization.encoding import CodecParameters
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Int32Array
from shardivf_workers.kernels.search.scan_types import (
    Candidates,
    Probes,
    ScanParameters,
    ScanSubset,
)
from shardivf_workers.kernels.storage.list_layout import ListView
from shardivf_workers.shard import BUFFER_INDICES, ListUpdate, Operation, Shard
from shardivf_workers.shared_memory import create_shared_memory

# Fewer probes than this are scanned in less time than another thread takes to wake.
MIN_PROBES_PER_THREAD = 256
# No arena has this update count, so a shard that expects it discards its lists.
_IMPOSSIBLE_UPDATE_COUNT = -1

# Called as `restore(shard_id, force_rebuild)` to give a replacement worker its lists. With
# `force_rebuild`, it must encode them from the log and not reuse the shard's memory.
type RestoreCallback = Callable[[int, bool], None]
# The positional arguments of a `Shard` operation, by shard id.
type ArgumentsByShard = Mapping[int, tuple[Any, ...]]


class ScanRequest(NamedTuple):
    """The arguments of `Shard.scan`."""

    buffer_index: int
    rotated_queries: Float32Matrix
    probes: Probes
    parameters: ScanParameters
    subset: ScanSubset


class WorkerStatus(NamedTuple):
    """The current process of one shard, and how many processes it has replaced."""

    pid: int
    restart_count: int


class ShardSet(ABC):
    """The shards of one collection, and the shared memory that holds their lists.

    Each shard has two buffers (arenas), so that a new index can be built in one while searches use
    the other. Searches call `scan_lists` and `get_lists` under the read lock. The other methods are
    for the writer thread unless they say otherwise, and those that change the active buffer's lists
    require the write lock. They skip a failed worker, whose replacement is restored later.

    Attributes:
        has_workers: Whether the shards are in worker processes.
        arena_descriptors: The arenas' file descriptors, indexed by shard id and buffer index.
        needs_compaction: Whether `run_compaction_step` has work to do.
    """

    has_workers: ClassVar[bool]

    def __init__(self, shard_count: int) -> None:
        self.shard_count = shard_count
        self.needs_compaction = False
        self.arena_descriptors: list[list[int]] = [[] for _ in range(shard_count)]
        try:
            for descriptors in self.arena_descriptors:
                for _ in BUFFER_INDICES:
                    descriptors.append(create_shared_memory())
        except OSError:
            self._close_arenas()
            raise

    @abstractmethod
    def scan_lists(
        self, request: ScanRequest, shard_ids: Int32Array, thread_pool: ThreadPool, timeout: float
    ) -> list[Candidates]:
        """Scan the probed cells, and return one set of candidates per shard or thread.

        `shard_ids` is indexed by cell id. The result is never partial: this raises
        `WorkerUnavailableError` if a cell cannot be scanned within `timeout` seconds.
        """

    @abstractmethod
    def get_lists(
        self, buffer_index: int, codec_parameters: CodecParameters, timeout: float
    ) -> ListView | None:
        """Return a view of all lists in the buffer, so that this process can scan them itself.

        The view is valid until the write lock is next acquired. The result is None while a worker
        is being replaced.
        """

    @abstractmethod
    def _call_shards(self, operation: Operation, arguments: ArgumentsByShard) -> list[Any]:
        """Run `operation` on each shard in `arguments`, and return the results that arrive.

        A failed worker contributes no result and raises no error.
        """

    def _broadcast_operation(self, operation: Operation, *arguments: Any) -> list[Any]:
        return self._call_shards(operation, dict.fromkeys(range(self.shard_count), arguments))

    def create_buffer(self, buffer_index: int, codec_parameters: CodecParameters) -> None:
        """Initialize the buffer of every shard, with no lists."""
        self._broadcast_operation(
            Operation.ATTACH_BUFFER, buffer_index, codec_parameters, _IMPOSSIBLE_UPDATE_COUNT
        )

    def attach_buffer(
        self,
        shard_id: int,
        buffer_index: int,
        codec_parameters: CodecParameters,
        expected_change_count: int | None,
    ) -> bool:
        """Make a replacement worker reuse the lists in the buffer, and return whether it did.

        It does so only if exactly `expected_change_count` updates were completely applied to them.
        Otherwise, and always if that is None, the buffer is emptied and must be filled again.
        """
        if expected_change_count is None:
            expected_change_count = _IMPOSSIBLE_UPDATE_COUNT
        arguments = (buffer_index, codec_parameters, expected_change_count)
        return any(self._call_shards(Operation.ATTACH_BUFFER, {shard_id: arguments}))

    def clear_buffer(self, buffer_index: int) -> None:
        """Free the memory of the buffer in every shard."""
        self._broadcast_operation(Operation.CLEAR_BUFFER, buffer_index)

    def apply_changes(self, buffer_index: int, changes: Mapping[int, ListUpdate]) -> None:
        """Apply one update to each shard whose id is a key of `changes`."""
        arguments = {shard_id: (buffer_index, *update) for shard_id, update in changes.items()}
        if any(self._call_shards(Operation.APPLY_UPDATE, arguments)):
            self.needs_compaction = True

    def get_rows(self, buffer_index: int, cells: Int32Array, shard_ids: Int32Array) -> Int32Array:
        """Return the distinct rows that have an entry in any of `cells`, in ascending order.

        `shard_ids` is indexed by cell id. Raises `WorkerUnavailableError` if a needed worker fails.
        """
        cell_shard_ids = shard_ids[cells]
        arguments = {
            shard_id: (buffer_index, cells[cell_shard_ids == shard_id])
            for shard_id in set(cell_shard_ids.tolist())
        }
        shard_rows = self._call_shards(Operation.GET_ROWS, arguments)
        if len(shard_rows) < len(arguments):
            raise WorkerUnavailableError("a worker process is being replaced")
        return np.unique(np.concatenate([NO_ROWS, *shard_rows]))

    def begin_full_compaction(self) -> None:
        """Make the following compaction steps remove all tombstones and unused space."""
        self._broadcast_operation(Operation.START_FULL_COMPACTION)

    def run_compaction_step(self, publisher: Publisher) -> bool:
        """Acquire the write lock, compact for a few milliseconds, and return `needs_compaction`."""
        with publisher.exclude_readers():
            self.needs_compaction = any(self._broadcast_operation(Operation.RUN_COMPACTION_STEP))
        return self.needs_compaction

    @abstractmethod
    def replace_failed_workers(self, publisher: Publisher, restore: RestoreCallback) -> None:
        """Replace each failed worker whose restart delay is over. This acquires the write lock."""

    @abstractmethod
    def get_worker_statuses(self) -> list[WorkerStatus]:
        """Return the status of each worker, indexed by shard id. Any thread may call this."""

    def check_health(self) -> None:
        """Ping every shard, so that a worker that has stopped responding is marked as failed."""
        self._broadcast_operation(Operation.PING)

    @abstractmethod
    def interrupt_waits(self) -> None:
        """End every wait for a shard, in preparation for `close`. Any thread may call this."""

    def close(self) -> None:
        """Stop the shards and release their memory. No other call may be in progress."""
        self.release_after_fork()

    def release_after_fork(self) -> None:
        """Close this process's descriptors and mappings, without affecting other processes."""
        self._close_arenas()

    def _close_arenas(self) -> None:
        while self.arena_descriptors:
            for descriptor in self.arena_descriptors.pop():
                os.close(descriptor)


class LocalShardSet(ShardSet):
    """A single shard in this process, for an index with `workers=0`."""

    has_workers = False

    def __init__(self) -> None:
        super().__init__(1)
        self._shard = Shard(self.arena_descriptors[0])

    def scan_lists(
        self, request: ScanRequest, shard_ids: Int32Array, thread_pool: ThreadPool, timeout: float
    ) -> list[Candidates]:
        shard = self._shard
        useful_thread_count = len(request.probes.cells) // MIN_PROBES_PER_THREAD
        part_count = min(thread_pool.thread_count, useful_thread_count)
        if len(request.rotated_queries) < 2 or part_count < 2:
            return [shard.scan(*request)]

        def scan_part(part_index: int) -> Candidates:
            subset = ScanSubset(request.subset.filter_bitmap, part_index, part_count)
            return shard.scan(*request._replace(subset=subset))

        return thread_pool.map(scan_part, range(part_count))

    def get_lists(
        self, buffer_index: int, codec_parameters: CodecParameters, timeout: float
    ) -> ListView:
        return self._shard.get_list_view(buffer_index)

    def _call_shards(self, operation: Operation, arguments: ArgumentsByShard) -> list[Any]:
        return [self._shard.execute(operation, values) for values in arguments.values()]

    def replace_failed_workers(self, publisher: Publisher, restore: RestoreCallback) -> None:
        """Do nothing, since there are no workers."""

    def get_worker_statuses(self) -> list[WorkerStatus]:
        return []

    def interrupt_waits(self) -> None:
        """Do nothing, since calls to an in-process shard never wait."""

    def release_after_fork(self) -> None:
        # Dropping the shard unmaps its arenas.
        self._shard = Shard(())
        super().release_after_fork()
