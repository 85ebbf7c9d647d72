"""The two tasks that train all centroids again: a blocking rebuild and a background retraining.

Splits leave pairs of centroids that a query must both probe. On the minilm-384 data set, trained
cells make a search 25% cheaper than cells from splits, and take half as long to create.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from shardivf.common.thread_pool import SINGLE_THREAD_POOL
from shardivf.ivf import rebalance_policy
from shardivf.ivf.builder import IndexBuilder
from shardivf.ivf.index import IvfIndex
from shardivf.maintenance.activity import ActivityTracker
from shardivf.maintenance.calibration import CalibrationTask
from shardivf.maintenance.checkpointing import CheckpointTask
from shardivf.maintenance.config import MaintenanceConfig
from shardivf.maintenance.index_task import IndexTask
from shardivf.maintenance.task import Priority, Task, TaskContext

# After a retraining succeeds or fails, this fraction of the rows must be written before the next.
RETRAINING_WRITE_FRACTION = 0.5
# A background retraining is cancelled if this fraction of the rows is written while it runs.
MAX_CONCURRENT_WRITE_FRACTION = 0.1


class _RetrainingCancelledError(Exception):
    pass


class RebuildTask(Task):
    """Builds a new index when there is none, or when the records or settings no longer fit it."""

    name = "rebuild"

    def __init__(self, builder: IndexBuilder, checkpoint_task: CheckpointTask) -> None:
        self._store = builder.store
        self._index_set = builder.index_set
        self._builder = builder
        self._checkpoint_task = checkpoint_task

    def is_due(self, context: TaskContext) -> bool:
        return self.needs_rebuild()

    def run(self, context: TaskContext) -> None:
        self._builder.install_index(self._builder.train_initial_spec(), self._index_set.shard_set)
        self._checkpoint_task.save_checkpoint()

    def needs_rebuild(self) -> bool:
        settings = self._store.settings
        index = self._index_set.active
        if index is None:
            return settings.centroids is not None or self._store.table.row_count > 0
        if settings.centroids is not index.fixed_centroids:
            return True
        if settings.codec_config != index.space.codec_options:
            return True
        if settings.fixed_copies and (
            settings.fixed_copies != index.copies or index.statistics.has_stale_copy_count.any()
        ):
            return True
        if index.fixed_centroids is not None:
            return False
        return index.parameters.needs_rebuild(
            self._index_set.get_cell_count_target(index),
            index.nlist,
            index.drift_monitor.calibrated_row_count,
            has_splittable_cell=bool(rebalance_policy.is_splittable(index.statistics).any()),
        )


class RetrainingTask(IndexTask):
    """Replaces an index whose cells mostly came from splits, or would have to.

    It can take minutes. So in the background it throttles itself, lets calibrations run, and is
    cancelled when many rows are written or `should_cancel` returns True.
    """

    name = "retraining"

    def __init__(
        self,
        builder: IndexBuilder,
        calibration_task: CalibrationTask,
        checkpoint_task: CheckpointTask,
        activity: ActivityTracker,
        config: MaintenanceConfig,
        should_cancel: Callable[[], bool],
    ) -> None:
        super().__init__(builder.index_set)
        self._store = builder.store
        self._writer = builder.writer
        self._builder = builder
        self._calibration_task = calibration_task
        self._checkpoint_task = checkpoint_task
        self._activity = activity
        self._config = config
        self._should_cancel = should_cancel
        self._written_row_count_at_start = 0
        self._resume_time = 0.0
        # After a failure, the `written_row_count` at which to retry. Reopening retries at once.
        self._retry_written_row_count = 0

    def needs_retraining(self, index: IvfIndex) -> bool:
        """Return whether retraining will be due once writes have stopped."""
        target = self._index_set.get_cell_count_target(index)
        if target.is_fixed or index.counters.writes_until_retraining:
            return False
        if self._activity.written_row_count < self._retry_written_row_count:
            return False
        if not index.can_rebalance(target) or not index.is_calibrated(target.row_count):
            return False
        missing_cell_count = rebalance_policy.count_missing_cells(index.statistics, target)
        split_cell_count = index.counters.created_cell_count + missing_cell_count
        return split_cell_count > self._config.retraining_split_ratio * target.cell_count

    def is_due_for_index(self, index: IvfIndex, context: TaskContext) -> bool:
        write_idle_time = self._activity.last_write_time + self._config.idle_after_seconds
        can_start = context.is_foreground or self._config.clock() >= write_idle_time
        return can_start and self.needs_retraining(index)

    def run_on_index(self, index: IvfIndex, context: TaskContext) -> None:
        builder = self._builder
        if not context.is_foreground:
            builder = replace(builder, thread_pool=SINGLE_THREAD_POOL, throttle=self.throttle_build)
        if self.retrain_index(index, builder):
            self._checkpoint_task.save_checkpoint()

    def retrain_index(self, index: IvfIndex, builder: IndexBuilder) -> bool:
        """Replace `index` with a retrained one, and return False if that was cancelled."""
        writes_until_retraining = int(RETRAINING_WRITE_FRACTION * self._store.table.row_count)
        self._written_row_count_at_start = self._activity.written_row_count
        self._resume_time = self._config.clock()
        try:
            spec = builder.retrain_spec(index, writes_until_retraining)
            builder.install_index(spec, self._index_set.shard_set)
        except _RetrainingCancelledError:
            return False
        except Exception:
            # Rebalancing is suspended while retraining is due, so it must not stay due.
            written_row_count = self._activity.written_row_count
            self._retry_written_row_count = written_row_count + writes_until_retraining
            raise
        return True

    def throttle_build(self) -> None:
        """Sleep in proportion to the work since the last call, while requests are arriving."""
        config = self._config
        work_seconds = config.clock() - self._resume_time
        throttle_end_time = self._resume_time + work_seconds / config.busy_cpu_fraction
        while True:
            self._raise_if_cancelled()
            self._resume_time = config.clock()
            idle_time = self._activity.last_request_time + config.idle_after_seconds
            if self._resume_time >= min(throttle_end_time, idle_time):
                return
            time.sleep(min(throttle_end_time - self._resume_time, config.poll_interval_seconds))

    def _raise_if_cancelled(self) -> None:
        """Raise if the retraining must stop. A calibration of high priority runs first."""
        written_count = self._activity.written_row_count - self._written_row_count_at_start
        if written_count > MAX_CONCURRENT_WRITE_FRACTION * self._store.table.row_count:
            raise _RetrainingCancelledError
        self._writer.record_heartbeat()
        context = TaskContext(Priority.HIGH, False, SINGLE_THREAD_POOL)
        if self._calibration_task.is_due(context):
            self._calibration_task.run(context)
        if self._should_cancel():
            raise _RetrainingCancelledError
