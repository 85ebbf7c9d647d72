"""Saving a checkpoint when the next open would otherwise have many rows to assign."""

import math
from functools import partial

from shardivf.common.executor import WriterExecutor
from shardivf.ivf import rebalance_policy
from shardivf.ivf.checkpoint import create_checkpoint, save_checkpoint
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.maintenance.activity import ActivityTracker
from shardivf.maintenance.config import MaintenanceConfig
from shardivf.maintenance.task import Priority, Task, TaskContext
from shardivf.storage.record_store import RecordStore

# The number of rows that maintenance assigns which count as one written row.
ASSIGNED_ROWS_PER_WRITE = {
    Priority.WRITE_STALL: math.inf,
    Priority.HIGH: 16,
    Priority.LOW: 16,
    Priority.IDLE: 2.5,
}
# This many times `SMALL_INDEX_ROW_COUNT` is added to the row count, so small indexes are rarely
# saved.
ROW_COUNT_OFFSET_FACTOR = 4


class CheckpointTask(Task):
    name = "checkpoint"

    def __init__(
        self,
        store: RecordStore,
        index_set: IvfIndexSet,
        writer: WriterExecutor,
        activity: ActivityTracker,
        config: MaintenanceConfig,
    ) -> None:
        self._store = store
        self._index_set = index_set
        self._writer = writer
        self._activity = activity
        self._write_ratios = config.checkpoint_write_ratios
        self._assigned_row_count = 0
        self._written_row_count_at_save = 0

    def record_assigned_rows(self, row_count: int) -> None:
        """Count rows that maintenance assigned, whose cells the last checkpoint does not have."""
        self._assigned_row_count += row_count

    def is_due(self, context: TaskContext) -> bool:
        written_count = self._activity.written_row_count - self._written_row_count_at_save
        assigned_count = self._assigned_row_count / ASSIGNED_ROWS_PER_WRITE[context.priority]
        row_count_offset = ROW_COUNT_OFFSET_FACTOR * rebalance_policy.SMALL_INDEX_ROW_COUNT
        row_count = self._store.table.row_count + row_count_offset
        return written_count + assigned_count > self._write_ratios[context.priority] * row_count

    def run(self, context: TaskContext) -> None:
        self.save_checkpoint()

    def save_checkpoint(self) -> None:
        self._assigned_row_count = 0
        self._written_row_count_at_save = self._activity.written_row_count
        checkpoint = self._writer.run(partial(create_checkpoint, self._store, self._index_set))
        save_checkpoint(self._store.directory, checkpoint)
