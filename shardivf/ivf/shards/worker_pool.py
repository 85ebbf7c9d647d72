"""Shards in worker processes: scatter-gather requests, failure detection and replacement."""

import logging
import math
import mmap
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardivf.common.locks import Lock
from shardivf.common.owner_file import SocketDirectory
from shardivf.common.publisher import Publisher
from shardivf.common.thread_pool import ThreadPool
from shardivf.errors import Error, UnavailableError, translate_resource_error
from shardivf.ivf.shards.shard_set import (
    ArgumentsByShard,
    RestoreCallback,
    ScanRequest,
    ShardSet,
    WorkerStatus,
)
from shardivf.ivf.shards.worker_process import (
    WorkerProcess,
    WorkerTimeoutError,
    WorkerUnavailableError,
)
from shardivf_workers.arena import map_arenas
from shardivf_workers.kernels.quantization.encoding import CodecParameters
from shardivf_workers.kernels.runtime.array_types import Int32Array
from shardivf_workers.kernels.search.scan_types import Candidates
from shardivf_workers.kernels.storage.list_layout import ListView
from shardivf_workers.posting_lists import create_list_view
from shardivf_workers.query_buffer import SharedQueryBuffer
from shardivf_workers.serialization import ERROR_KEY, encode_message
from shardivf_workers.shard import Operation
from shardivf_workers.shared_memory import create_shared_memory
from shardivf_workers.sockets import create_context

# A worker is considered hung after max(timeout, MIN_WORKER_TIMEOUT_SECONDS) without a response.
MIN_WORKER_TIMEOUT_SECONDS = 10.0
# The time within which a new worker must load its kernels and respond to a ping.
START_TIMEOUT_SECONDS = 120.0
# Creating the pool fails if a worker fails to start this many times.
MAX_START_ATTEMPT_COUNT = 4
# The unit of the exponential backoff between restarts of a worker.
BASE_RESTART_DELAY_SECONDS = 0.1
# The limit of that backoff.
MAX_RESTART_DELAY_SECONDS = 10.0
# Failures count as consecutive until a worker runs for this long, or responds to a scan.
STABLE_AFTER_SECONDS = 30.0
# After this many consecutive failures, a worker's shared memory may be the cause, so its lists are
# rebuilt from the log.
FAILURES_BEFORE_REBUILD = 3
# A scan with at least this many probes per worker is sent to all workers, since it almost certainly
# needs all of them.
BROADCAST_PROBES_PER_WORKER = 16
# The maximum number of concurrent scans. Each uses one socket, and so two descriptors, per worker.
SCAN_SLOT_COUNT = 16
# The interval at which a search polls for a free scan slot.
SCAN_SLOT_POLL_SECONDS = 0.002

_logger = logging.getLogger("shardivf")


@dataclass
class _Worker:
    """The current process of one shard, and the shard's failure history.

    Attributes:
        has_failed: Whether the process missed a request. It is sent no further ones.
        is_serving: Whether the process holds all of the shard's lists, so that it can scan them.
        restart_time: The `time.monotonic()` of the last restart.
        last_error: Why the previous process ended, or its replacement failed.
    """

    process: WorkerProcess
    has_failed: bool = False
    is_serving: bool = True
    restart_count: int = 0
    consecutive_failures: int = 0
    restart_time: float = -math.inf
    last_error: str = ""

    @property
    def earliest_restart_time(self) -> float:
        backoff_factor: int = 2 ** min(self.consecutive_failures, 10) - 1
        delay_seconds = min(BASE_RESTART_DELAY_SECONDS * backoff_factor, MAX_RESTART_DELAY_SECONDS)
        return self.restart_time + delay_seconds

    def mark_failed(self) -> None:
        self.has_failed = True
        self.is_serving = False

    @contextmanager
    def catch_failure(self) -> Iterator[None]:
        """Suppress `WorkerUnavailableError`, and mark the worker as failed if it occurs."""
        try:
            yield
        except WorkerUnavailableError:
            self.mark_failed()


class WorkerPool(ShardSet):
    """One worker process per shard. The arenas belong to this process, and outlive the workers.

    The constructor returns when every worker responds, and raises `UnavailableError` if one cannot
    be started.
    """

    has_workers = True

    def __init__(self, worker_count: int, sockets: SocketDirectory, timeout: float) -> None:
        super().__init__(worker_count)
        self._sockets = sockets
        self._timeout_seconds = max(timeout, MIN_WORKER_TIMEOUT_SECONDS)
        self._is_interrupted = False
        # These are locks because Ctrl-C can leave a semaphore permanently decremented.
        self._scan_slots = [Lock() for _ in range(SCAN_SLOT_COUNT)]
        self._workers: list[_Worker] = []
        self._query_buffer_descriptor: int | None = None
        self._query_buffer: SharedQueryBuffer | None = None
        # One read-only mapping of all shards' arenas per buffer index.
        self._mapped_arenas: dict[int, Int32Array] = {}
        with ExitStack() as cleanup_on_error:
            cleanup_on_error.callback(self.release_after_fork)
            self._query_buffer_descriptor = create_shared_memory()
            self._query_buffer = SharedQueryBuffer(self._query_buffer_descriptor)
            self._context = create_context()
            cleanup_on_error.callback(self.close)
            for shard_id in range(worker_count):
                self._workers.append(_Worker(self._start_process(shard_id)))
            self._wait_for_startup()
            cleanup_on_error.pop_all()

    def _wait_for_startup(self) -> None:
        all_shards = dict.fromkeys(range(self.shard_count), ())
        for attempt in range(1, MAX_START_ATTEMPT_COUNT + 1):
            self._call_workers(Operation.PING, all_shards, START_TIMEOUT_SECONDS)
            for shard_id, worker in enumerate(self._workers):
                if not worker.has_failed:
                    continue
                exit_description = worker.process.kill()
                if attempt == MAX_START_ATTEMPT_COUNT:
                    raise UnavailableError(f"cannot start the workers: {exit_description}")
                _logger.warning("starting a replacement worker because %s", exit_description)
                worker.process.close()
                self._workers[shard_id] = _Worker(
                    self._start_process(shard_id), restart_count=worker.restart_count + 1
                )

    def _start_process(self, shard_id: int) -> WorkerProcess:
        assert self._query_buffer_descriptor is not None
        memory_descriptors = [self._query_buffer_descriptor, *self.arena_descriptors[shard_id]]
        try:
            socket_path = self._sockets.get_socket_path(secrets.token_hex(4))
            return WorkerProcess(self._context, socket_path, memory_descriptors)
        except OSError as error:
            if resource_error := translate_resource_error(error):
                raise resource_error from error
            raise UnavailableError(f"cannot start a worker process: {error}") from error

    def scan_lists(
        self, request: ScanRequest, shard_ids: Int32Array, thread_pool: ThreadPool, timeout: float
    ) -> list[Candidates]:
        buffer_index, rotated_queries, probes, parameters, subset = request
        workers = self._workers
        probe_count = probes.offsets[-1]
        if probe_count < BROADCAST_PROBES_PER_WORKER * self.shard_count:
            # A request with no probes goes to shard 0, so that the result is never an empty list.
            probed_shard_ids = set(shard_ids[probes.cells[:probe_count]].tolist()) or {0}
            workers = [workers[shard_id] for shard_id in probed_shard_ids]
        for worker in workers:
            if not worker.is_serving:
                raise WorkerUnavailableError(
                    worker.last_error or f"worker process {worker.process.pid} is being replaced"
                )
        scan_slot = self._wait_for_scan_slot(timeout)
        with scan_slot:
            assert self._query_buffer is not None
            queries = self._query_buffer.write_queries(
                self._scan_slots.index(scan_slot), rotated_queries
            )
            arguments = (buffer_index, queries, probes, parameters, subset)
            message = encode_message((Operation.SCAN, arguments))
            responses = self._send_read_request(workers, message, timeout)
        for worker in workers:
            worker.consecutive_failures = 0
            worker.last_error = ""
        return [Candidates._make(response) for response in responses]

    def get_lists(
        self, buffer_index: int, codec_parameters: CodecParameters, timeout: float
    ) -> ListView | None:
        """Return a view of the workers' shared memory, or None while a worker is being replaced.

        Reading it is safe because a serving worker changes its lists only under the write lock.
        """
        if not all(worker.is_serving for worker in self._workers):
            return None
        message = encode_message((Operation.GET_LIST_OFFSETS, (buffer_index,)))
        with self._wait_for_scan_slot(timeout):
            responses = self._send_read_request(self._workers, message, timeout)
        words = self._map_buffer(buffer_index)
        words_per_shard = len(words) // self.shard_count
        cell_capacity = max(int(cells.max(initial=0)) for cells, _ in responses) + 1
        list_offsets = np.full(cell_capacity, -1)
        for shard_id, (cells, shard_offsets) in enumerate(responses):
            list_offsets[cells] = shard_id * words_per_shard + shard_offsets
        return create_list_view(words, list_offsets, codec_parameters)

    def _map_buffer(self, buffer_index: int) -> Int32Array:
        """Return the arenas of all shards at equal strides, mapping them again if one has grown."""
        descriptors = [arenas[buffer_index] for arenas in self.arena_descriptors]
        stride_bytes = max(os.fstat(descriptor).st_size for descriptor in descriptors)
        words = self._mapped_arenas.get(buffer_index)
        if words is None or words.nbytes < stride_bytes * self.shard_count:
            words = map_arenas(descriptors, stride_bytes, mmap.PROT_READ)
            self._mapped_arenas[buffer_index] = words
        return words

    def _wait_for_scan_slot(self, timeout: float) -> Lock:
        """Return a slot that was free when it was tested. The caller must acquire it."""
        deadline = time.monotonic() + timeout
        while True:
            for scan_slot in self._scan_slots:
                if not scan_slot.locked():
                    return scan_slot
            if time.monotonic() > deadline:
                raise WorkerTimeoutError(f"the workers did not respond within {timeout:g} s")
            time.sleep(SCAN_SLOT_POLL_SECONDS)

    @staticmethod
    def _send_read_request(workers: list[_Worker], message: bytes, timeout: float) -> list[Any]:
        """Send `message` to `workers` and return all responses, or raise `WorkerUnavailableError`.

        No worker is marked as failed, since `timeout` is that of one search.
        """
        pending_requests = []
        try:
            for worker in workers:
                pending_requests.append((worker.process, worker.process.send_request(message)))
            responses = []
            while pending_requests:
                process, pooled_socket = pending_requests.pop(0)
                responses.append(process.receive_response(pooled_socket, timeout))
            return responses
        finally:
            for _, pooled_socket in pending_requests:
                pooled_socket.close()

    def _call_shards(self, operation: Operation, arguments: ArgumentsByShard) -> list[Any]:
        return self._call_workers(operation, arguments, self._timeout_seconds)

    def _call_workers(
        self, operation: Operation, arguments: ArgumentsByShard, timeout: float
    ) -> list[Any]:
        """Do `_call_shards`, and mark each worker that exits or exceeds `timeout` as failed.

        Raises `UnavailableError` if a worker responds with an error.
        """
        pending_requests = []
        for shard_id, shard_arguments in arguments.items():
            worker = self._workers[shard_id]
            if not worker.has_failed:
                message = encode_message((operation, shard_arguments))
                with worker.catch_failure():
                    pending_requests.append((worker, worker.process.send_request(message)))
        responses = []
        for worker, pooled_socket in pending_requests:
            with worker.catch_failure():
                responses.append(worker.process.receive_response(pooled_socket, timeout))
        for response in responses:
            if isinstance(response, dict):
                raise UnavailableError(response[ERROR_KEY])
        return responses

    def replace_failed_workers(self, publisher: Publisher, restore: RestoreCallback) -> None:
        for shard_id, worker in enumerate(self._workers):
            is_healthy = worker.is_serving and worker.process.is_alive()
            if not is_healthy and time.monotonic() >= worker.earliest_restart_time:
                self._replace_worker(shard_id, publisher, restore)

    def _replace_worker(
        self, shard_id: int, publisher: Publisher, restore: RestoreCallback
    ) -> None:
        """Make one attempt to replace a worker. If it fails, the worker stays out of service."""
        worker = self._workers[shard_id]
        worker.mark_failed()
        if self._is_interrupted:
            return
        worker.last_error = worker.process.kill()
        _logger.warning("starting a replacement worker because %s", worker.last_error)
        now = time.monotonic()
        was_stable = now > worker.restart_time + STABLE_AFTER_SECONDS
        worker.consecutive_failures = 1 if was_stable else worker.consecutive_failures + 1
        worker.restart_time = now
        try:
            replacement = self._start_process(shard_id)
            # Searches may still be using the sockets of the old process.
            with publisher.exclude_readers():
                worker.process.close()
                worker.process = replacement
                worker.has_failed = False
                worker.restart_count += 1
            self._call_workers(Operation.PING, {shard_id: ()}, START_TIMEOUT_SECONDS)
            if not worker.has_failed:
                force_rebuild = worker.consecutive_failures >= FAILURES_BEFORE_REBUILD
                restore(shard_id, force_rebuild)
        except Error as error:
            worker.last_error = str(error)
            _logger.warning("cannot replace a worker, and will retry: %s", error)
            return
        if worker.has_failed:
            worker.last_error = replacement.kill()
        # The old process may have failed before it could report that its lists need compaction.
        self.needs_compaction = True
        with publisher.exclude_readers():
            worker.is_serving = not worker.has_failed

    def get_worker_statuses(self) -> list[WorkerStatus]:
        return [WorkerStatus(worker.process.pid, worker.restart_count) for worker in self._workers]

    def interrupt_waits(self) -> None:
        self._is_interrupted = True
        for worker in self._workers:
            worker.process.kill()

    def close(self) -> None:
        for worker in self._workers:
            worker.process.close()
        self._context.destroy()
        super().close()

    def release_after_fork(self) -> None:
        for worker in self._workers:
            worker.process.release_after_fork()
        self._mapped_arenas = {}
        self._query_buffer = None
        descriptor = self._query_buffer_descriptor
        self._query_buffer_descriptor = None
        if descriptor is not None:
            os.close(descriptor)
        super().release_after_fork()
