"""The maintenance thread of one collection, its tasks, and the order in which they run."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from shardivf.common.executor import Future, ProgressMonitor, SerialExecutor, WriterExecutor
from shardivf.common.publisher import Publisher
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.build_spec import IndexBuildSpec
from shardivf.ivf.builder import IndexBuilder
from shardivf.ivf.calibration.calibrator import Calibrator
from shardivf.ivf.calibration.query_log import QueryLog
from shardivf.ivf.checkpoint import restore_index
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.ivf.parameters import TuningStage
from shardivf.ivf.shards.shard_set import ShardSet
from shardivf.maintenance import purge
from shardivf.maintenance.activity import ActivityTracker
from shardivf.maintenance.calibration import CalibrationTask
from shardivf.maintenance.checkpointing import CheckpointTask
from shardivf.maintenance.config import MaintenanceConfig
from shardivf.maintenance.log_compaction import LogCompactionTask
from shardivf.maintenance.parameter_tuning import TuningRestartTask, TuningTask
from shardivf.maintenance.rebalancing import (
    DriftCheckTask,
    OptionalRebalanceTask,
    ReassignmentTask,
    RebalanceExecutor,
    RequiredRebalanceTask,
    RouterTrainingTask,
)
from shardivf.maintenance.retraining import RebuildTask, RetrainingTask
from shardivf.maintenance.scheduler import MaintenanceScheduler, Schedule
from shardivf.maintenance.shard_balancing import ShardBalancingTask
from shardivf.maintenance.task import Priority
from shardivf.model.options import Options
from shardivf.storage.metadata_files import Checkpoint
from shardivf.storage.record_store import RecordStore

# How long a step of a purge sleeps if a reader has pinned the segment that it must drop.
PURGE_PIN_WAIT_SECONDS = 0.01


class MaintenanceService:
    """Runs maintenance in the background and on request. Any thread may call the public methods.

    The maintenance thread decides and measures. It hands every change to `writer`.

    Attributes:
        activity: Where the collection must record its searches and writes.
    """

    def __init__(
        self,
        store: RecordStore,
        index_set: IvfIndexSet,
        publisher: Publisher,
        writer: SerialExecutor,
        progress: ProgressMonitor,
        thread_pool: ThreadPool,
        query_log: QueryLog,
        config: MaintenanceConfig,
    ) -> None:
        self._store = store
        self._index_set = index_set
        self._publisher = publisher
        self._thread_pool = thread_pool
        self._query_log = query_log
        self._config = config
        self._writer = WriterExecutor(writer, progress)
        self._thread = SerialExecutor("shardivf-maintenance", self._run_background_step)
        self.activity = ActivityTracker(config.clock, self._thread.wake_thread)

        self._calibrator = Calibrator(store, index_set, self._writer, query_log, config.clock)
        self._calibration = CalibrationTask(store, index_set, self._calibrator)
        self._checkpoint = CheckpointTask(store, index_set, self._writer, self.activity, config)
        self._builder = IndexBuilder(
            store=store,
            index_set=index_set,
            writer=self._writer,
            progress=progress,
            thread_pool=thread_pool,
            throttle=self._writer.record_heartbeat,
            prepare_for_searches=self._calibration.prepare_for_searches,
            max_refined_row_count=config.max_refined_row_count,
        )
        self._rebuild = RebuildTask(self._builder, self._checkpoint)
        self._retraining = RetrainingTask(
            self._builder,
            self._calibration,
            self._checkpoint,
            self.activity,
            config,
            self._should_cancel_retraining,
        )
        self._rebalance_executor = RebalanceExecutor(
            store, publisher, self._writer, self._calibrator, self._checkpoint, config
        )
        self._shard_balancing = ShardBalancingTask(
            store, index_set, self._writer, query_log, config
        )
        self._log_compaction = LogCompactionTask(
            store, publisher, self._writer, self.activity, config, self._calibrator.update_addresses
        )
        self._scheduler = MaintenanceScheduler(
            self._create_schedule(), self.activity, publisher, thread_pool, config
        )

    def _create_schedule(self) -> Schedule:
        store = self._store
        index_set = self._index_set
        writer = self._writer
        executor = self._rebalance_executor
        calibration = self._calibration
        retraining = self._retraining

        def create_tuning_task(stage: TuningStage) -> TuningTask:
            return TuningTask(stage, store, index_set, writer, self._calibrator, retraining)

        required_rebalance = RequiredRebalanceTask(index_set, executor, calibration, retraining)
        drift_check = DriftCheckTask(index_set, executor, calibration, retraining)
        reassignment = ReassignmentTask(index_set, executor, self._config)
        router_training = RouterTrainingTask(store, index_set, writer, self._calibrator)
        return {
            Priority.WRITE_STALL: [
                self._rebuild,
                required_rebalance,
                drift_check,
                calibration,
                self._log_compaction,
                self._checkpoint,
            ],
            Priority.HIGH: [
                required_rebalance,
                drift_check,
                router_training,
                calibration,
                self._log_compaction,
                self._checkpoint,
            ],
            # Each stage of tuning follows the work that puts the previous stage into effect.
            Priority.LOW: [
                router_training,
                create_tuning_task(TuningStage.NLIST),
                calibration,
                TuningRestartTask(store, index_set, writer, retraining),
                retraining,
                OptionalRebalanceTask(index_set, executor),
                create_tuning_task(TuningStage.COPIES),
                reassignment,
                create_tuning_task(TuningStage.TERMINATION),
                self._shard_balancing,
                self._log_compaction,
                self._checkpoint,
            ],
            Priority.IDLE: [
                router_training,
                reassignment,
                calibration,
                self._shard_balancing,
                self._log_compaction,
                self._checkpoint,
            ],
        }

    @property
    def task_run_counts(self) -> Counter[str]:
        """A copy of how many times the scheduler has completed each task, by name."""
        return self._scheduler.task_run_counts.copy()

    @property
    def is_suspended(self) -> bool:
        """Whether the thread has no due task and no timer, and only waits for a request."""
        return self.activity.is_wakeup_requested and self._scheduler.is_suspended

    def start(self, checkpoint: Checkpoint | None) -> None:
        """Restore or build the first index, and start the thread. The writer must be running."""
        self._restore_checkpoint(checkpoint)
        # Opening waits only if the index is unusable. Any other backlog delays only writers.
        if self._rebuild.needs_rebuild():
            self._scheduler.run_write_stall_tasks()
        self._thread.start()

    def stop(self) -> None:
        """Cancel the running task, and wait for the thread. The writer must still be running."""
        self._writer.stop()
        self._thread.stop()

    def expect_bulk_load(self) -> None:
        """Pause background tasks, because further batches would outgrow any cells trained now."""
        self._scheduler.pause_background_tasks(self._config.bulk_load_pause_seconds)

    def get_write_stall(self) -> Future[None] | None:
        """Return the work that a writer must wait for, or None. This also ends a bulk load."""
        self._scheduler.resume_background_tasks()
        if not self._scheduler.has_write_stall():
            return None
        return self._thread.submit(self._scheduler.run_write_stall_tasks_or_defer)

    def get_backlog_seconds(self) -> float:
        """Return how long tasks above idle priority have been due without interruption."""
        return self._scheduler.get_backlog_seconds()

    def run_next_task(self) -> Future[bool]:
        """Run one task of any priority with all threads. The result is False if none was due."""
        return self._thread.submit(self._run_foreground_task)

    def compact_posting_lists(self) -> Future[None]:
        """Balance the shards, and remove all tombstones and fragmentation from their lists."""
        return self._thread.submit(self._compact_posting_lists)

    def run_purge_step(self, first_segment_number: int | None) -> Future[bool]:
        """Run one step of a purge that drops all segments before `first_segment_number`.

        The result is False after the last step.
        """
        return self._thread.submit(partial(self._run_purge_step, first_segment_number))

    def submit_reconfiguration(
        self, options: Options, create_shard_set: Callable[[], ShardSet | None]
    ) -> Future[None]:
        """Apply `options` between two tasks, and rebuild the index if they require that.

        `create_shard_set` returns the shards to move to, or None to keep the current ones.
        """
        return self._thread.submit(partial(self._apply_configuration, options, create_shard_set))

    def _run_background_step(self) -> float:
        return self._scheduler.run_background_step()

    def _should_cancel_retraining(self) -> bool:
        """Return whether a caller is waiting for this thread, or a bulk load is arriving."""
        return self._thread.has_queued_tasks or self._scheduler.is_paused

    def _restore_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        replayed = self._store.take_replayed_records()
        if checkpoint is None:
            return
        queries = checkpoint.queries
        if len(queries) and queries.shape[1] == self._store.settings.dim:
            # An earlier release stored them. The next calibration derives its budgets from them.
            self._query_log.record_queries(queries)
        if restored := restore_index(self._store, checkpoint, replayed):
            self._checkpoint.record_assigned_rows(restored.unassigned_row_count)
            self._builder.install_index(restored.spec, self._index_set.shard_set)

    def _run_foreground_task(self) -> bool:
        priority = self._scheduler.run_next_task(Priority.IDLE, is_foreground=True)
        if priority is None and not self._log_compaction.retry_failed_step():
            return False
        # The caller is about to request the next task. Without this pause, the background would
        # start that task first, on a single thread.
        self._scheduler.pause_background_tasks(self._config.idle_after_seconds)
        return True

    def _compact_posting_lists(self) -> None:
        self._shard_balancing.balance_completely(self._thread_pool)
        shard_set = self._index_set.shard_set
        self._writer.run(shard_set.begin_full_compaction)
        while self._writer.run(partial(shard_set.run_compaction_step, self._publisher)):
            pass

    def _run_purge_step(self, first_segment_number: int | None) -> bool:
        self._publisher.raise_if_unavailable()
        if self._log_compaction.is_blocked:
            time.sleep(PURGE_PIN_WAIT_SECONDS)
        if first_segment_number is not None and self._log_compaction.compact_segments_before(
            first_segment_number
        ):
            return True
        # Writing the manifest also removes the files that a failed write left behind.
        self._writer.run(self._store.log.write_manifest)
        purge.erase_derived_data(self._builder)
        self._checkpoint.save_checkpoint()
        return False

    def _apply_configuration(
        self, options: Options, create_shard_set: Callable[[], ShardSet | None]
    ) -> None:
        self._writer.run(partial(self._store.update_settings, options))
        if shard_set := create_shard_set():
            self._move_to_shards(shard_set)
        self._scheduler.run_write_stall_tasks()

    def _move_to_shards(self, shard_set: ShardSet) -> None:
        index_set = self._index_set

        def copy_index_or_switch_shards() -> IndexBuildSpec | None:
            if index_set.active is not None:
                return index_set.active.create_build_spec(self._store.table)
            index_set.activate_index(None, shard_set)
            return None

        try:
            # One task on the writer thread tests and switches, because the first write creates
            # an index in the current shards.
            if spec := self._writer.run(copy_index_or_switch_shards):
                self._builder.install_index(spec, shard_set)
        finally:
            if shard_set is not index_set.shard_set:
                shard_set.close()
