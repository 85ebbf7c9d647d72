"""Moving posting lists between workers, so that they hold and scan similar numbers of entries."""

import math
from typing import NamedTuple

import numpy as np

from shardivf.common.executor import WriterExecutor
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.calibration.ground_truth import SAMPLE_QUERY_COUNT
from shardivf.ivf.calibration.query_log import QueryLog
from shardivf.ivf.calibration.recall_model import REFERENCE_K
from shardivf.ivf.index import IvfIndex
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.ivf.rebalancer import Rebalancer
from shardivf.maintenance.config import MaintenanceConfig
from shardivf.maintenance.index_task import MAX_STEP_ROWS, IndexTask, get_step_row_count
from shardivf.maintenance.task import Priority, TaskContext
from shardivf.storage.record_store import RecordStore
from shardivf_workers.kernels.runtime.array_types import Int64Array

# The fraction by which the load of a shard may exceed the mean.
MAX_SHARD_IMBALANCE = {Priority.LOW: 0.1, Priority.IDLE: 0.02}
# One step moves this many entries for each row that a step of rebalancing would assign.
MOVED_ENTRIES_PER_STEP_ROW = 4
# With fewer recent queries, all cells count as probed equally often.
MIN_RECENT_QUERY_COUNT = SAMPLE_QUERY_COUNT // 4


class _LoadVersion(NamedTuple):
    """The shards' loads cannot change unless one of these values does."""

    index_version: int
    query_count: int


class ShardBalancingTask(IndexTask):
    """Checks the shards' loads at intervals, but only if they can have changed."""

    name = "shard_balancing"

    def __init__(
        self,
        store: RecordStore,
        index_set: IvfIndexSet,
        writer: WriterExecutor,
        query_log: QueryLog,
        config: MaintenanceConfig,
    ) -> None:
        super().__init__(index_set)
        self._store = store
        self._writer = writer
        self._query_log = query_log
        self._config = config
        self._balanced_version: _LoadVersion | None = None
        self._next_check_time = -math.inf

    def is_due_for_index(self, index: IvfIndex, context: TaskContext) -> bool:
        return self._may_be_unbalanced(index) and self._config.clock() >= self._next_check_time

    def run_on_index(self, index: IvfIndex, context: TaskContext) -> None:
        tolerance = MAX_SHARD_IMBALANCE[
            Priority.IDLE if context.is_foreground else context.priority
        ]
        self._move_cells(index, tolerance, get_step_row_count(index, context), context.thread_pool)

    def get_next_check_time(self) -> float:
        index = self._index_set.active
        if index is None or not self._may_be_unbalanced(index):
            return math.inf
        return self._next_check_time

    def balance_completely(self, thread_pool: ThreadPool) -> None:
        """Move cells until the loads are within the smallest tolerance."""
        index = self._index_set.active
        if index is None or index.shard_set.shard_count == 1:
            return
        tolerance = MAX_SHARD_IMBALANCE[Priority.IDLE]
        while self._move_cells(index, tolerance, MAX_STEP_ROWS, thread_pool):
            pass

    def _get_load_version(self, index: IvfIndex) -> _LoadVersion:
        return _LoadVersion(index.version, self._query_log.query_count)

    def _may_be_unbalanced(self, index: IvfIndex) -> bool:
        has_several_shards = index.shard_set.shard_count > 1
        return has_several_shards and self._get_load_version(index) != self._balanced_version

    def _move_cells(
        self, index: IvfIndex, tolerance: float, step_row_count: int, thread_pool: ThreadPool
    ) -> bool:
        """Run one step, and return whether it moved any cell."""
        load_version = self._get_load_version(index)
        probe_counts = self._estimate_probe_counts(index)
        entry_budget = MOVED_ENTRIES_PER_STEP_ROW * step_row_count

        def apply_moves() -> bool:
            rebalancer = Rebalancer(index, self._store.table, thread_pool)
            delta = rebalancer.compute_shard_move_delta(probe_counts, tolerance, entry_budget)
            if delta is not None:
                index.apply_delta(delta)
            return delta is not None

        if self._writer.run(apply_moves):
            return True
        self._balanced_version = load_version
        self._next_check_time = self._config.clock() + self._config.shard_balancing_interval_seconds
        return False

    def _estimate_probe_counts(self, index: IvfIndex) -> Int64Array:
        """Return how often the recent queries would probe each cell with default options."""
        queries = self._query_log.get_latest_queries()
        cell_capacity = len(index.statistics.is_active)
        parameters = index.get_probe_parameters(
            self._store.table.row_count, REFERENCE_K, self._store.settings.recall
        )
        if parameters is None or len(queries) < MIN_RECENT_QUERY_COUNT:
            return np.ones(cell_capacity, np.int64)
        return np.bincount(index.route_queries(queries, parameters).cells, minlength=cell_capacity)
