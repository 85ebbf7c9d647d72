"""Building a whole index: on opening, after a bulk load, for retraining, and for new settings.

The maintenance thread trains and assigns from a copy of the vector addresses. That needs no lock,
because no other thread moves a vector. The posting lists are then filled in short steps on the
writer thread, next to the active lists, while writes and searches continue.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shardivf.common.executor import ProgressMonitor, WriterExecutor
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf import kmeans
from shardivf.ivf.assignment import CellSet
from shardivf.ivf.build_spec import CellCounters, IndexBuildSpec
from shardivf.ivf.calibration.drift_monitor import DriftMonitor
from shardivf.ivf.calibration.ground_truth import is_held_out
from shardivf.ivf.deltas import RoutingStatisticsDelta
from shardivf.ivf.index import IvfIndex
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.ivf.parameters import (
    IndexParameters,
    MaintenanceCounters,
    TuningStage,
    get_max_reassignment_budget,
)
from shardivf.ivf.rebalance_policy import CellCountTarget
from shardivf.ivf.rebalancer import MIN_RECORDS_TO_HOLD_OUT
from shardivf.ivf.shards.shard_set import ShardSet
from shardivf.storage.record_reader import read_vectors
from shardivf.storage.record_store import RecordStore
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Int64Array
from shardivf_workers.kernels.search.rerank import RowColumns

# When at most this many rows have no cells, they are assigned on the writer thread.
MAX_BLOCKING_ASSIGNMENT_COUNT = 4096
# The passes of assigning new rows in the background before the rest is assigned in that way.
MAX_ASSIGNMENT_PASS_COUNT = 4
# The rows that each thread assigns between two calls of the throttle.
ASSIGNMENT_ROWS_PER_THREAD = 8192


@dataclass(frozen=True)
class IndexBuilder:
    """Trains and installs indexes. Its public methods must run on the maintenance thread.

    Attributes:
        throttle: Called between units of work, and never on the writer thread. It may sleep, or
            raise to cancel the build.
        prepare_for_searches: Called with a filled index just before it becomes active.
        max_refined_row_count: Up to this row count, rebalancing recenters retrained cells again.
    """

    store: RecordStore
    index_set: IvfIndexSet
    writer: WriterExecutor
    progress: ProgressMonitor
    thread_pool: ThreadPool
    throttle: Callable[[], None]
    prepare_for_searches: Callable[[IvfIndex, ThreadPool], None]
    max_refined_row_count: int

    def train_initial_spec(self) -> IndexBuildSpec:
        """Return a spec with default parameters, and fixed or quickly trained centroids.

        The collection must have fixed centroids, a record or an active index.
        """
        records = self.writer.run(self._copy_live_records)
        parameters = IndexParameters(copies=self.store.settings.copies or 1)
        return self._train_spec(records, parameters, MaintenanceCounters(), is_retraining=False)

    def retrain_spec(self, index: IvfIndex, writes_until_retraining: int) -> IndexBuildSpec:
        """Return a spec with the tuned parameters of `index`, and fully trained centroids."""
        records = self.writer.run(self._copy_live_records)
        parameters = replace(index.parameters, fixed_nlist=None)
        counters = MaintenanceCounters(
            tuning_stage=max(index.counters.tuning_stage, TuningStage.COPIES),
            writes_since_tuning=index.counters.writes_since_tuning,
            writes_until_retraining=writes_until_retraining,
        )
        return self._train_spec(records, parameters, counters, is_retraining=True)

    def install_index(self, spec: IndexBuildSpec, shard_set: ShardSet) -> None:
        """Build the index of `spec` in `shard_set`, and make it the active one."""
        writer = self.writer
        table = self.store.table
        cell_set = self.index_set.create_cell_set(spec.centroids, self.thread_pool)
        self._assign_rows_in_background(spec, cell_set)
        try:
            index = writer.run(partial(self._create_pending_index, spec, cell_set, shard_set))
            if index is None:
                return
            for cells in writer.run(index.plan_fill_steps):
                self.throttle()
                writer.run(partial(index.fill_posting_lists, cells, table, self.thread_pool))
            writer.run(partial(index.apply_delta, RoutingStatisticsDelta()))
            self.prepare_for_searches(index, self.thread_pool)
            writer.run(partial(self.index_set.activate_index, index, shard_set))
        except BaseException:
            writer.run_cleanup(self.index_set.discard_pending_index)
            raise

    def _copy_live_records(self) -> RowColumns:
        table = self.store.table
        rows = table.get_live_rows()
        return RowColumns(table.columns.ids[rows], table.columns.addresses[rows])

    def _train_spec(
        self,
        records: RowColumns,
        parameters: IndexParameters,
        counters: MaintenanceCounters,
        is_retraining: bool,
    ) -> IndexBuildSpec:
        settings = self.store.settings
        active_index = self.index_set.active
        row_count = len(records.ids)
        counters = replace(counters, reassignment_budget=get_max_reassignment_budget(row_count))
        drift_monitor = DriftMonitor(calibrated_row_count=row_count)

        if settings.centroids is not None:
            centroids = self.index_set.create_space().normalize_for_clustering(settings.centroids)
            parameters = replace(parameters, fixed_nlist=len(centroids))
            return IndexBuildSpec(
                centroids, parameters, counters, drift_monitor, fixed_centroids=settings.centroids
            )

        current_nlist = active_index.nlist if active_index else 1
        target = parameters.get_cell_count_target(row_count, current_nlist, settings.nlist)
        if target.is_fixed:
            parameters = replace(parameters, fixed_nlist=target.cell_count)
        if not row_count:
            assert active_index is not None
            centroids = active_index.get_centroids()[:1]
            return IndexBuildSpec(centroids, parameters, counters, drift_monitor)

        centroids = self._train_centroids(records, target, is_retraining)
        # Training returns fewer centroids only if every record is a duplicate of one of them.
        has_only_duplicates = len(centroids) < target.cell_count
        is_final = has_only_duplicates or (is_retraining and row_count > self.max_refined_row_count)
        # A cell whose records all count as updated is recentered by rebalancing.
        update_count = 0 if is_final else target.records_per_cell
        cell_count = len(centroids)
        cell_counters = CellCounters(
            update_counts=np.full(cell_count, update_count, np.float32),
            verified_update_counts=np.full(cell_count, update_count, np.float32),
            reassignment_scores=np.zeros(cell_count, np.float32),
            has_stale_copy_count=np.zeros(cell_count, bool),
            split_failed=np.full(cell_count, has_only_duplicates),
        )
        return IndexBuildSpec(
            centroids, parameters, counters, drift_monitor, cell_counters=cell_counters
        )

    def _train_centroids(
        self, records: RowColumns, target: CellCountTarget, is_retraining: bool
    ) -> Float32Matrix:
        space = self.index_set.create_space()
        addresses = records.addresses
        if target.records_per_cell >= MIN_RECORDS_TO_HOLD_OUT:
            addresses = addresses[~is_held_out(records.ids, len(records.ids))]

        def read_samples(indices: np.ndarray) -> Float32Matrix:
            self.throttle()
            return read_vectors(addresses[indices], space.dim)

        if is_retraining:
            sample_count = kmeans.FULL_SAMPLES_PER_CELL
        else:
            sample_count = kmeans.QUICK_SAMPLES_PER_CELL
        return kmeans.train_centroids(
            space, read_samples, len(addresses), target.cell_count, self.thread_pool, sample_count
        )

    def _assign_rows_in_background(self, spec: IndexBuildSpec, cell_set: CellSet) -> None:
        """Assign rows, and then the rows written meanwhile, until few are left."""
        for _ in range(MAX_ASSIGNMENT_PASS_COUNT):
            rows = self.writer.run(partial(spec.update_rows, self.store.table))
            if len(rows) <= MAX_BLOCKING_ASSIGNMENT_COUNT:
                return
            rows_per_batch = ASSIGNMENT_ROWS_PER_THREAD * self.thread_pool.thread_count
            for row_batch in np.array_split(rows, len(rows) // rows_per_batch + 1):
                self.throttle()
                self._assign_rows(spec, cell_set, row_batch)

    def _assign_rows(self, spec: IndexBuildSpec, cell_set: CellSet, rows: Int64Array) -> None:
        if not len(rows):
            return
        copies = min(spec.parameters.copies, spec.row_cells.shape[1])
        assignments = cell_set.assign_records(spec.addresses[rows], copies, self.thread_pool)
        spec.row_cells[rows, :copies] = assignments.cells

    def _create_pending_index(
        self, spec: IndexBuildSpec, cell_set: CellSet, shard_set: ShardSet
    ) -> IvfIndex | None:
        """Return the index to fill, or None if it is already active. For the writer thread."""
        table = self.store.table
        self._assign_rows(spec, cell_set, spec.update_rows(table))
        index = self.index_set.create_pending_index(spec, cell_set, shard_set)
        if self.index_set.active or table.row_count:
            return index
        # The first write must not find a pending index without an active one, so an empty
        # collection gets its index within this one task.
        for cells in index.plan_fill_steps():
            index.fill_posting_lists(cells, table, self.thread_pool)
            self.progress.record_heartbeat()
        self.index_set.activate_index(index, shard_set)
        return None
