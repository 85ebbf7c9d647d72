"""The state of an IVF index, and the operations that only read it."""

import math
from typing import NamedTuple

import numpy as np

from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf import rebalance_policy
from shardivf.ivf.assignment import CellSet
from shardivf.ivf.build_spec import CellCounters, IndexBuildSpec
from shardivf.ivf.calibration.drift_monitor import DriftMonitor, StalenessLimits, StalenessReason
from shardivf.ivf.calibration.recall_model import RecallModel
from shardivf.ivf.parameters import IndexParameters, MaintenanceCounters
from shardivf.ivf.rebalance_policy import CellCountTarget
from shardivf.ivf.router import Router, RoutingResult
from shardivf.ivf.shards.shard_set import ShardSet
from shardivf.ivf.space import EncodedEntries, VectorSpace
from shardivf.ivf.statistics import CellStatistics
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import (
    BoolArray,
    Float32Matrix,
    Int32Array,
    Int32Matrix,
)
from shardivf_workers.kernels.search.route import ProbeParameters, RoutingStatistics

# The vector components that one step of filling encodes, which takes about ten milliseconds.
FILL_STEP_WORDS = 1 << 21
# A limit on the number of those steps, because each one reads all of `row_cells`.
MAX_FILL_STEP_COUNT = 64


class _CachedValue(NamedTuple):
    version: int
    value: float


class IvfIndexReader:
    """The read-only half of `IvfIndex`. A search must hold the read lock while it uses one.

    A cell id stays the same while the cell exists, and is reused after the cell is removed.

    Attributes:
        version: Changes with everything that a search can observe. No two indexes share a value.
        cell_set: The centroids, the routers and the encoder.
        active_cells: The ids of the existing cells, in ascending order.
        row_cells: For each row, its cells, with the nearest first and padded with -1.
        fixed_centroids: The user's centroids, if the cells were created from them.
        recall_model: None until the first calibration.
        buffer_index: Which of each shard's two arenas holds the posting lists.
    """

    version: int
    space: VectorSpace
    cell_set: CellSet
    active_cells: Int32Array
    row_cells: Int32Matrix
    statistics: CellStatistics
    routing_statistics: RoutingStatistics
    fixed_centroids: Float32Matrix | None
    parameters: IndexParameters
    counters: MaintenanceCounters
    recall_model: RecallModel | None
    drift_monitor: DriftMonitor
    shard_set: ShardSet
    buffer_index: int

    _mean_list_size = _CachedValue(version=-1, value=0.0)

    @property
    def nlist(self) -> int:
        return len(self.active_cells)

    @property
    def copies(self) -> int:
        return self.parameters.copies

    @property
    def max_copies(self) -> int:
        """An upper bound on the entries of one record. It can exceed `copies` after a tuning."""
        return min(self.row_cells.shape[1], self.nlist)

    @property
    def search_router(self) -> Router:
        return self.cell_set.routers.search_router

    @property
    def residual_origins(self) -> Float32Matrix:
        return self.cell_set.residual_origins

    @property
    def mean_list_size(self) -> float:
        version = self.version
        cached = self._mean_list_size
        if cached.version != version:
            cached = _CachedValue(version, int(self.statistics.entry_counts.sum()) / self.nlist)
            self._mean_list_size = cached
        return cached.value

    def get_centroids(self) -> Float32Matrix:
        """Return a copy of the centroids of `active_cells`."""
        return self.search_router.centroids[self.active_cells]

    def get_centroid_indices(self, cells: Int32Array) -> Int32Array:
        """Convert cell ids to indices into the result of `get_centroids`. -1 stays -1."""
        indices = np.cumsum(self.statistics.is_active, dtype=np.int32) - 1
        return np.append(indices, np.int32(-1))[cells]

    def create_cell_mask(self, cells: Int32Array) -> BoolArray:
        """Return a mask by cell id that is True for `cells`. Indexing it with -1 gives False."""
        mask = np.zeros(len(self.statistics.is_active) + 1, bool)
        mask[cells] = True
        return mask

    def route_queries(
        self, queries: Float32Matrix, probe_parameters: ProbeParameters
    ) -> RoutingResult:
        rotated_queries = self.space.rotate_vectors(queries)
        return self.search_router.route_vectors(
            queries, rotated_queries, self.routing_statistics, probe_parameters
        )

    def is_calibrated(self, row_count: int) -> bool:
        """Return whether the index should use a recall model. A small one is scanned entirely."""
        return self.nlist > 1 and row_count >= rebalance_policy.SMALL_INDEX_ROW_COUNT

    def get_recall_budget(self, row_count: int, k: int, recall: float) -> float:
        """Return the probe budget that reaches `recall`, or infinity for a scan of all cells."""
        if self.recall_model is None or not self.is_calibrated(row_count):
            return math.inf
        margin = self.drift_monitor.get_budget_margin(row_count)
        return self.recall_model.get_budget(k, recall) * margin

    def get_probe_parameters(self, row_count: int, k: int, recall: float) -> ProbeParameters | None:
        """Return the parameters that reach `recall`, or None for a scan of all cells."""
        budget = self.get_recall_budget(row_count, k, recall)
        if self.recall_model is None or budget == math.inf:
            return None
        return self.recall_model.get_probe_parameters(budget, self.mean_list_size, self.nlist)

    def get_staleness_reason(
        self, row_count: int, limits: StalenessLimits
    ) -> StalenessReason | None:
        """Return why the index needs a calibration, or None if it does not."""
        if not self.is_calibrated(row_count):
            return None
        return self.drift_monitor.get_staleness_reason(
            self.recall_model, row_count, self.copies, limits
        )

    def can_rebalance(self, target: CellCountTarget) -> bool:
        """Return whether maintenance may add, remove or move centroids."""
        return (
            self.fixed_centroids is None
            and self.counters.reassignment_budget > 0
            and target.row_count >= target.cell_count
        )

    def get_rows(self, cells: Int32Array) -> Int32Array:
        """Return the rows with an entry in any of `cells`, in ascending order.

        This must run on the writer thread. It raises `WorkerUnavailableError` if a shard is down.
        """
        return self.shard_set.get_rows(self.buffer_index, cells, self.statistics.shard_ids)

    def encode_entries(
        self, cells: Int32Array, rows: Int32Array, table: RowTable, thread_pool: ThreadPool
    ) -> EncodedEntries:
        """Return the entries that `rows` have in `cells`, encoded from the vectors in the log."""
        row_cells = self.row_cells[rows]
        row_cells = np.where(self.create_cell_mask(cells)[row_cells], row_cells, -1)
        addresses = table.columns.addresses[rows]
        entries = self.cell_set.encode_records(addresses, row_cells, thread_pool)
        entries.set_rows(rows)
        return entries

    def plan_fill_steps(self, shard_id: int | None = None) -> list[Int32Array]:
        """Return groups of cells, each for one call of `IvfIndex.fill_posting_lists`.

        They are the cells whose lists `shard_id` held, or by default those that have no list.
        """
        statistics = self.statistics
        if shard_id is None:
            needs_fill = ~statistics.has_posting_list
        else:
            needs_fill = statistics.has_posting_list & (statistics.shard_ids == shard_id)
        cells = np.flatnonzero(needs_fill).astype(np.int32)
        if not len(cells):
            return []
        cumulative_words = np.cumsum(statistics.entry_counts[cells] + 1) * self.space.padded_dim
        words_per_step = max(FILL_STEP_WORDS, int(cumulative_words[-1]) // MAX_FILL_STEP_COUNT)
        step_numbers = cumulative_words // words_per_step
        return np.split(cells, np.flatnonzero(np.diff(step_numbers)) + 1)

    def create_build_spec(self, table: RowTable) -> IndexBuildSpec:
        """Return a spec that reproduces this index.

        This must run on the writer thread, or after that thread has stopped.
        """
        statistics = self.statistics
        cells = self.active_cells
        cell_counters = CellCounters(
            update_counts=statistics.update_counts[cells],
            verified_update_counts=statistics.verified_update_counts[cells],
            reassignment_scores=statistics.reassignment_scores[cells],
            has_stale_copy_count=statistics.has_stale_copy_count[cells],
            split_failed=statistics.split_failed[cells],
        )
        return IndexBuildSpec(
            centroids=self.get_centroids(),
            parameters=self.parameters,
            counters=self.counters,
            drift_monitor=self.drift_monitor,
            fixed_centroids=self.fixed_centroids,
            recall_model=self.recall_model,
            cell_counters=cell_counters,
            row_cells=self.get_centroid_indices(self.row_cells),
            addresses=table.columns.addresses.copy(),
        )
