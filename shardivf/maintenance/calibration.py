"""The task that replaces a stale recall model."""

import math

from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.calibration.calibrator import Calibrator
from shardivf.ivf.calibration.drift_monitor import StalenessLimits
from shardivf.ivf.index import IvfIndex
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.maintenance.index_task import IndexTask
from shardivf.maintenance.task import Priority, TaskContext
from shardivf.storage.record_store import RecordStore
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Float64Array
from shardivf_workers.kernels.search.route import ProbeParameters

# A calibration is due at a priority when any of that priority's limits is exceeded.
STALENESS_LIMITS = {
    Priority.WRITE_STALL: StalenessLimits(
        drift_ratio=0.5,
        reassigned_ratio=math.inf,
        budget_multiplier=math.inf,
        allows_write_without_baseline=True,
    ),
    Priority.HIGH: StalenessLimits(drift_ratio=0.5, reassigned_ratio=3.0, budget_multiplier=2.0),
    Priority.LOW: StalenessLimits(drift_ratio=0.2, reassigned_ratio=1.5, budget_multiplier=1.5),
    Priority.IDLE: StalenessLimits(drift_ratio=0.02, reassigned_ratio=0.01, budget_multiplier=1.0),
}

_NEAREST_CELL_ONLY = ProbeParameters(initial_nprobe=2, max_nprobe=1)


class CalibrationTask(IndexTask):
    """Calibrates when the drift monitors report that the records or the queries have changed."""

    name = "calibration"

    def __init__(self, store: RecordStore, index_set: IvfIndexSet, calibrator: Calibrator) -> None:
        super().__init__(index_set)
        self._store = store
        self._calibrator = calibrator

    def is_stale(self, index: IvfIndex, priority: Priority) -> bool:
        """Return whether the changes to `index` exceed the limits of `priority`."""
        row_count = self._store.table.row_count
        return index.get_staleness_reason(row_count, STALENESS_LIMITS[priority]) is not None

    def is_due_for_index(self, index: IvfIndex, context: TaskContext) -> bool:
        if self.is_stale(index, context.priority):
            return True
        return context.priority == Priority.HIGH and self._review_queries(index, context)

    def run_on_index(self, index: IvfIndex, context: TaskContext) -> None:
        self._calibrator.calibrate_index(index, context.thread_pool)

    def get_next_check_time(self) -> float:
        return self._calibrator.query_drift_monitor.get_next_review_time()

    def prepare_for_searches(self, index: IvfIndex, thread_pool: ThreadPool) -> None:
        """Calibrate a new index if writers would otherwise have to wait for that."""
        if self.is_stale(index, Priority.WRITE_STALL):
            self._calibrator.calibrate_index(index, thread_pool)

    def _review_queries(self, index: IvfIndex, context: TaskContext) -> bool:
        if not index.is_calibrated(self._store.table.row_count):
            return False

        def get_centroid_distances(queries: Float32Matrix) -> Float64Array:
            return index.route_queries(queries, _NEAREST_CELL_ONLY).nearest_distances

        monitor = self._calibrator.query_drift_monitor
        return monitor.review_queries(get_centroid_distances, context.is_foreground)
