"""One open index: its components, their lifetime, and the dispatch of requests to them."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from shardivf.collection.backup import write_snapshot
from shardivf.collection.housekeeping import WriterHousekeeping
from shardivf.collection.queued_write import QueuedWrite
from shardivf.collection.read_runner import WORKER_RETRY_SECONDS, ReadRunner
from shardivf.collection.reader import READ_FUNCTIONS
from shardivf.collection.stats import collect_stats
from shardivf.collection.writer import BatchWriter
from shardivf.common.executor import CLOSED_MESSAGE, Future, ProgressMonitor, SerialExecutor
from shardivf.common.publisher import Publisher
from shardivf.common.thread_pool import ThreadPool
from shardivf.errors import UnavailableError
from shardivf.filtering.cache import FilterCache
from shardivf.ivf import checkpoint as checkpoints
from shardivf.ivf.calibration.query_log import QueryLog
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.ivf.parameters import BULK_GROWTH_FACTOR
from shardivf.ivf.shards.shard_set import LocalShardSet, ShardSet
from shardivf.ivf.shards.worker_pool import WorkerPool
from shardivf.ivf.shards.worker_process import WorkerUnavailableError
from shardivf.maintenance import config
from shardivf.maintenance.service import MaintenanceService
from shardivf.model import requests
from shardivf.model.options import Options, get_usable_cpu_count
from shardivf.model.responses import SearchResponse, StatsResponse, TuneResponse
from shardivf.query.plan_cache import PlanCache
from shardivf.query.tuning import measure_recall_curve
from shardivf.query.view import CollectionView
from shardivf.storage.directory import DataDirectory
from shardivf.storage.record_store import RecordStore
from shardivf_workers.kernels.runtime.jit import load_kernels

# `optimize` returns early once others have written this fraction of the records, plus this many
# rows, because maintenance might otherwise never finish.
MAX_OPTIMIZE_WRITE_FRACTION = 0.25
MIN_OPTIMIZE_WRITE_ROWS = 1000
# Starting workers sends no heartbeats, so a reconfiguration gets at least this timeout.
MIN_RECONFIGURE_TIMEOUT_SECONDS = 60.0


class Collection:
    """An open index. Any number of threads may call `execute`.

    Reads run on the caller's thread, against an immutable `view`. One writer thread makes every
    change, and a maintenance thread decides which background changes it should make.
    """

    def __init__(self, directory: DataDirectory, options: Options, timeout: float) -> None:
        load_kernels()
        self._timeout = timeout
        self._progress = ProgressMonitor()
        self._writer_thread = SerialExecutor("shardivf-writer", self._run_housekeeping)
        self.publisher = Publisher()
        self.query_log = QueryLog()
        self.thread_pool = ThreadPool(options.threads or get_usable_cpu_count())
        checkpoint = checkpoints.load_checkpoint_if_valid(directory)
        min_frame_count = checkpoint.frame_count if checkpoint else 0
        self.store = RecordStore(directory, options, self.publisher, min_frame_count)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.store.close)
            checkpoints.erase_stored_queries(directory, checkpoint)
            self._create_components(self._create_shard_set(options.workers))
            cleanup.callback(self._stop)
            self._writer_thread.start()
            self.maintenance.start(checkpoint)
            cleanup.pop_all()

    def _create_components(self, shard_set: ShardSet) -> None:
        store = self.store
        publisher = self.publisher
        maintenance_config = config.get_default_config()
        self.filter_cache = FilterCache(store.table)
        self.index_set = IvfIndexSet(store, publisher, shard_set, self.thread_pool, self._progress)
        self.maintenance = MaintenanceService(
            store,
            self.index_set,
            publisher,
            self._writer_thread,
            self._progress,
            self.thread_pool,
            self.query_log,
            maintenance_config,
        )
        activity = self.maintenance.activity
        self.writer = BatchWriter(
            store,
            self.filter_cache,
            self.index_set,
            publisher,
            self._writer_thread,
            self._progress,
            activity,
        )
        self._housekeeping = WriterHousekeeping(
            store, self.index_set, publisher, activity, maintenance_config
        )
        repair_workers = partial(self._writer_thread.submit, self._housekeeping.repair_workers)
        self.reads = ReadRunner(self._create_view(), publisher, store.log.pins, repair_workers)
        publisher.on_publish = self._refresh_view

    def _create_shard_set(self, worker_count: int) -> ShardSet:
        if worker_count:
            return WorkerPool(worker_count, self.store.directory.sockets, self._timeout)
        return LocalShardSet()

    def _create_view(self) -> CollectionView:
        return CollectionView(
            self.store.settings,
            self.store.table,
            self.filter_cache,
            self.index_set.active,
            self.thread_pool,
            self.query_log,
            PlanCache(),
        )

    def _refresh_view(self) -> None:
        self.reads.view = self._create_view()

    def _run_housekeeping(self) -> float:
        return self._housekeeping.run_due_work()

    @property
    def view(self) -> CollectionView:
        return self.reads.view

    @property
    def worker_count(self) -> int:
        return len(self.index_set.shard_set.get_worker_statuses())

    def execute(
        self,
        request: requests.Request,
        timeout: float,
        idempotency_key: requests.IdempotencyKey | None,
    ) -> Any:
        """Return the response to a validated request. `timeout` limits waits without progress."""
        if self.publisher.unavailable_reason:
            self.publisher.raise_if_unavailable()
        read = READ_FUNCTIONS.get(type(request))
        if read:
            response = self.reads.run(read, request, timeout)
            if isinstance(request, requests.SearchRequest):
                # This follows the search, so that the woken scheduler finds its logged queries.
                self.maintenance.activity.record_search()
            return response
        if isinstance(request, requests.WriteRequest):
            return self.submit_write(request, idempotency_key).wait(timeout)
        return _OPERATIONS[type(request)](self, request, timeout)

    def try_execute_inline(self, request: requests.SearchRequest) -> SearchResponse | None:
        """Return the response if the search is short and needs no wait, and otherwise None."""
        response = self.reads.try_run_inline(READ_FUNCTIONS[type(request)], request)
        self.maintenance.activity.record_search()
        return response

    def submit_write(
        self, request: requests.WriteRequest, idempotency_key: requests.IdempotencyKey | None
    ) -> QueuedWrite:
        """Fix the write's position in the commit order. This never blocks."""
        self.publisher.raise_if_unavailable()
        self.maintenance.activity.record_write()
        is_bulk_load = _is_unfinished_bulk_load(request, self.store.table.row_count)
        if is_bulk_load:
            self.maintenance.expect_bulk_load()
        result = self.writer.submit(request, idempotency_key)
        get_write_stall = None if is_bulk_load else self.maintenance.get_write_stall
        return QueuedWrite(result, self._progress, get_write_stall)

    def _get_stats(self, request: requests.GetStatsRequest, timeout: float) -> StatsResponse:
        def read_stats(view: CollectionView, *_: object) -> StatsResponse:
            return collect_stats(
                view,
                self.index_set.shard_set,
                self.store.get_disk_bytes(),
                self.maintenance.get_backlog_seconds(),
            )

        return self.reads.run(read_stats, request, timeout)

    def _measure_recall_curve(self, request: requests.TuneRequest, timeout: float) -> TuneResponse:
        return measure_recall_curve(partial(self.reads.run, timeout=timeout), request)

    def _write_snapshot(self, request: requests.SnapshotRequest, timeout: float) -> None:
        write_snapshot(
            os.fsdecode(request.path),
            self.store,
            self.index_set,
            partial(self._run_on_writer, timeout=timeout),
            partial(self.reads.run, timeout=timeout),
        )

    def _optimize_index(self, _: requests.OptimizeRequest, timeout: float) -> None:
        activity = self.maintenance.activity
        max_concurrent_rows = MAX_OPTIMIZE_WRITE_FRACTION * self.store.table.row_count
        max_written_count = (
            activity.written_row_count + max_concurrent_rows + MIN_OPTIMIZE_WRITE_ROWS
        )
        deadline = math.inf  # Set while a worker is unavailable.
        while True:
            try:
                while activity.written_row_count < max_written_count:
                    if not self._wait_for_result(self.maintenance.run_next_task(), timeout):
                        break
                    deadline = math.inf
                self._wait_for_result(self.maintenance.compact_posting_lists(), timeout)
                return
            except WorkerUnavailableError as error:
                deadline = min(deadline, time.monotonic() + timeout)
                if time.monotonic() > deadline:
                    message = f"no worker was ready within {timeout:g} s; {error}"
                    raise UnavailableError(message) from None
                time.sleep(WORKER_RETRY_SECONDS)

    def _purge_records(self, _: requests.PurgeRequest, timeout: float) -> None:
        def start_segment() -> int | None:
            log = self.store.log
            if not log.segments:
                return None
            log.start_new_segment()
            return log.segments[-1].number

        first_segment_number = self._run_on_writer(start_segment, timeout)
        while self._wait_for_result(self.maintenance.run_purge_step(first_segment_number), timeout):
            pass

    def _resize_workers(self, request: requests.ResizeRequest, timeout: float) -> None:
        self._apply_configuration(Options(), request.workers, timeout)

    def apply_options(self, options: Options, timeout: float) -> None:
        """Apply the options of another `open`. `workers=0`, the default, keeps the workers."""
        if options.threads:
            self.thread_pool.thread_count = options.threads
        settings = self.store.settings
        changes_workers = options.workers not in (0, self.worker_count)
        if changes_workers or settings.apply_options(options) is not settings:
            self._apply_configuration(options, options.workers or None, timeout)

    def _apply_configuration(
        self, options: Options, worker_count: int | None, timeout: float
    ) -> None:
        def create_shard_set() -> ShardSet | None:
            if worker_count is None or worker_count == self.worker_count:
                return None
            return self._create_shard_set(worker_count)

        future = self.maintenance.submit_reconfiguration(options, create_shard_set)
        self._wait_for_result(future, max(timeout, MIN_RECONFIGURE_TIMEOUT_SECONDS))

    def _run_on_writer[Result](self, task: Callable[[], Result], timeout: float) -> Result:
        def run_if_available() -> Result:
            self.publisher.raise_if_unavailable()
            return task()

        return self._wait_for_result(self._writer_thread.submit(run_if_available), timeout)

    def _wait_for_result[Result](self, future: Future[Result], timeout: float) -> Result:
        if not self._progress.wait_for(future, timeout):
            raise UnavailableError(f"the index made no progress for {timeout:g} s")
        return future.get_result()

    def close(self) -> None:
        """Stop all threads and save a checkpoint. After a failure, it may be called twice."""
        with contextlib.closing(self.store):
            self._stop()
            if not self.publisher.needs_recovery:
                self.store.write_manifest_if_possible()
                checkpoint = checkpoints.create_checkpoint(self.store, self.index_set)
                checkpoints.save_checkpoint(self.store.directory, checkpoint)
            self._release_memory()

    def _stop(self) -> None:
        """Stop the threads even under Ctrl-C, since they read the log until they exit."""
        try:
            self._stop_threads()
        except KeyboardInterrupt, SystemExit:
            self._stop()
            raise

    def _stop_threads(self) -> None:
        publisher = self.publisher
        publisher.unavailable_reason = publisher.unavailable_reason or CLOSED_MESSAGE
        self.index_set.shard_set.interrupt_waits()
        self.maintenance.stop()
        self._writer_thread.stop()
        with self.reads.table_snapshot_lock.lock_for_writing(), publisher.lock.lock_for_writing():
            self.index_set.shard_set.close()
            self.thread_pool.close()

    def _release_memory(self) -> None:
        """Free the large arrays, since the handles of a closed index may live on."""
        self.index_set.release_memory()
        self.store.release_memory()
        self.filter_cache.clear(self.store.table)
        self.query_log.clear()
        self._refresh_view()

    def release_after_fork(self) -> None:
        """In a forked child: drop everything that would keep the parent's resources alive."""
        self.publisher.needs_recovery = False
        self.publisher.unavailable_reason = (
            f"this handle was opened in process {os.getppid()} and cannot be used after fork; "
            "to share an index, run `shardivf serve` and use shardivf.connect"
        )
        self._refresh_view()  # The old view's plans refer to the workers' shared memory.
        self.index_set.shard_set.release_after_fork()
        self.store.release_after_fork()


def _is_unfinished_bulk_load(request: requests.WriteRequest, row_count: int) -> bool:
    """Return whether more batches follow, of a write so large that it will cause a rebuild."""
    if not isinstance(request, requests.UpsertRequest) or not request.remaining_row_count:
        return False
    final_row_count = row_count + len(request.ids) + request.remaining_row_count
    return final_row_count >= BULK_GROWTH_FACTOR * (row_count - request.first_row)


# The requests that are neither writes nor in `READ_FUNCTIONS`.
_OPERATIONS: dict[type, Callable[[Collection, Any, float], Any]] = {
    requests.GetStatsRequest: Collection._get_stats,
    requests.TuneRequest: Collection._measure_recall_curve,
    requests.SnapshotRequest: Collection._write_snapshot,
    requests.OptimizeRequest: Collection._optimize_index,
    requests.PurgeRequest: Collection._purge_records,
    requests.ResizeRequest: Collection._resize_workers,
}
