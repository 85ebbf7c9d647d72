"""The IVF index: its cells, the cells of each row, its recall model and its posting lists."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, assert_never

import numpy as np

from shardivf.common.arrays import NO_ROWS, grow_array
from shardivf.common.publisher import Publisher
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf import deltas, rebalance_policy
from shardivf.ivf.assignment import CellSet
from shardivf.ivf.build_spec import IndexBuildSpec
from shardivf.ivf.index_reader import IvfIndexReader
from shardivf.ivf.parameters import TuningStage, get_max_reassignment_budget
from shardivf.ivf.posting_lists import NO_ROW_CELLS, ShardedPostingLists, ShardUpdates
from shardivf.ivf.router import CentroidDelta
from shardivf.ivf.shards import placement
from shardivf.ivf.shards.shard_set import ShardSet
from shardivf.ivf.space import EncodedEntries
from shardivf.ivf.statistics import CellStatistics
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Int32Array, Int32Matrix

# The increase of a cell's reassignment score for each changed centroid that it borders.
SCORE_PER_NEIGHBOR_CHANGE = 1 / 48

# All indexes draw from one sequence, so a version also identifies its index.
_versions = itertools.count()


class StagedCentroids(NamedTuple):
    """Centroids that the assignment router uses and the search router does not have yet."""

    centroid_delta: CentroidDelta
    created_cells: Int32Array


class IvfIndex(IvfIndexReader):
    """The only class that changes an index. Its methods must run on the writer thread.

    `apply_delta` takes the write lock for the part of a delta that searches can observe, and
    assigns a new `version`. There are three exceptions to the locking:

    - The caller holds the lock for a `WriteDelta`, because it also changes the row table.
    - A `FillDelta` needs no lock, because no search reads the lists that it creates.
    - An array may be replaced with a larger copy at any time.
    """

    def __init__(
        self,
        spec: IndexBuildSpec,
        cell_set: CellSet,
        shard_set: ShardSet,
        buffer_index: int,
        publisher: Publisher,
    ) -> None:
        """Create an index without posting lists. It takes ownership of `spec.row_cells`."""
        cell_count = len(spec.centroids)
        statistics = CellStatistics.from_row_cells(spec.row_cells, cell_count)
        statistics.shard_ids[:] = placement.assign_shards(
            statistics.entry_counts, np.zeros(shard_set.shard_count)
        )
        if cell_counters := spec.cell_counters:
            statistics.update_counts[:] = cell_counters.update_counts
            statistics.verified_update_counts[:] = cell_counters.verified_update_counts
            statistics.reassignment_scores[:] = cell_counters.reassignment_scores
            statistics.has_stale_copy_count[:] = cell_counters.has_stale_copy_count
            statistics.split_failed[:] = cell_counters.split_failed

        self.version = next(_versions)
        self.space = cell_set.space
        self.cell_set = cell_set
        self.active_cells = np.arange(cell_count, dtype=np.int32)
        self.row_cells = spec.row_cells
        self.statistics = statistics
        self.routing_statistics = statistics.compute_routing_statistics(self.space.metric)
        self.fixed_centroids = spec.fixed_centroids
        self.parameters = spec.parameters
        self.counters = replace(spec.counters)
        self.recall_model = spec.recall_model
        self.drift_monitor = spec.drift_monitor.copy_counters()
        self.shard_set = shard_set
        self.buffer_index = buffer_index
        self._posting_lists = ShardedPostingLists(shard_set, buffer_index, cell_set)
        self._publisher = publisher

    def apply_delta(self, delta: deltas.IndexDelta) -> None:
        match delta:
            case deltas.WriteDelta():
                self._apply_write(delta)
            case deltas.FillDelta():
                self._apply_fill(delta)
            case deltas.RoutingStatisticsDelta():
                routing_statistics = self.statistics.compute_routing_statistics(self.space.metric)
                with self._publish_change():
                    self.routing_statistics = routing_statistics
            case deltas.DriftCheckDelta():
                self._apply_drift_check(delta)
            case deltas.RebalanceAttemptDelta():
                self._apply_rebalance_attempt(delta)
            case deltas.RebalanceDelta():
                self._apply_rebalance(delta)
            case deltas.ShardMoveDelta():
                self._apply_shard_move(delta)
            case deltas.RouterDelta():
                self._apply_routers(delta)
            case deltas.CalibrationDelta():
                self._apply_calibration(delta)
            case deltas.ValidationDelta():
                with self._publish_change():
                    self.drift_monitor.record_validation(delta.budget_multiplier)
            case deltas.TuningDelta():
                self._apply_tuning(delta)
            case deltas.TuningRestartDelta():
                self.counters.restart_tuning()
            case _:
                assert_never(delta)

    def fill_posting_lists(
        self, cells: Int32Array, table: RowTable, thread_pool: ThreadPool
    ) -> None:
        """Create the posting lists of `cells` from the vectors in the log."""
        entry_indices = np.flatnonzero(self.create_cell_mask(cells)[self.row_cells])
        rows = np.unique(entry_indices // self.row_cells.shape[1]).astype(np.int32)
        entries = self.encode_entries(cells, rows, table, thread_pool)
        self.apply_delta(deltas.FillDelta(cells, entries, rows[entries.vector_indices]))

    def attach_worker(self, shard_id: int, force_rebuild: bool) -> bool:
        """Give a restarted worker its lists, and return False if they must be filled again."""
        return self._posting_lists.attach_worker(shard_id, force_rebuild)

    def stage_centroids(
        self,
        removed_cells: Int32Array,
        moved_cells: Int32Array,
        moved_centroids: Float32Matrix,
        new_centroids: Float32Matrix,
    ) -> StagedCentroids:
        """Change the assignment router, which searches do not use.

        Before any other change, the caller must either apply a `RebalanceDelta` that contains the
        result or pass it to `roll_back_centroids`.
        """
        self.statistics, created_cells = self.statistics.allocate_cell_ids(len(new_centroids))
        centroid_delta = self.cell_set.stage_update(
            removed_cells,
            np.concatenate([moved_cells, created_cells]),
            np.vstack([moved_centroids, new_centroids]),
            len(created_cells),
        )
        return StagedCentroids(centroid_delta, created_cells)

    def roll_back_centroids(self, staged: StagedCentroids) -> None:
        self.cell_set.roll_back_update(staged.centroid_delta, staged.created_cells)
        # Staging may have copied the columns of `statistics`, of which searches hold one.
        self.apply_delta(deltas.RoutingStatisticsDelta())

    @contextlib.contextmanager
    def _publish_change(self) -> Iterator[None]:
        with self._publisher.publish_change():
            yield
            self.version = next(_versions)

    def _apply_write(self, delta: deltas.WriteDelta) -> None:
        assignments = delta.encoded.assignments
        old_row_cells = self.row_cells[delta.old_rows]
        self.row_cells = grow_array(self.row_cells, int(delta.rows.max(initial=-1)) + 1)
        self._set_row_cells(delta.old_rows, old_row_cells[:, :0])
        self._set_row_cells(delta.rows, assignments.cells)

        nearest_cells = assignments.cells[:, 0]
        updated_cells = np.concatenate([old_row_cells[:, 0], nearest_cells])
        self.statistics.record_updates(updated_cells, rebalance_policy.WRITE_UPDATE_WEIGHT)
        self.statistics.record_residuals(nearest_cells, assignments.squared_residuals)

        changed_row_count = len(delta.old_rows) + len(delta.rows)
        self.drift_monitor.record_write(delta.impact)
        self.counters.record_write(changed_row_count, delta.impact.drift_score, delta.row_count)
        if delta.impact.invalidation:
            self.counters.restart_tuning()

        updates = self._prepare_list_updates(
            delta.encoded.entries, NO_ROWS, delta.old_rows, old_row_cells
        )
        self._posting_lists.send_changes(updates)
        self.version = next(_versions)

    def _apply_fill(self, delta: deltas.FillDelta) -> None:
        statistics = self.statistics
        entries = delta.entries
        is_first_fill = not statistics.has_posting_list[delta.cells].any()
        if is_first_fill:
            is_nearest = entries.cells == self.row_cells[delta.entry_rows, 0]
            self._reset_residuals(delta.cells)
            squared_residuals = entries.residual_norms[is_nearest] ** 2
            statistics.record_residuals(entries.cells[is_nearest], squared_residuals)
        self._posting_lists.send_changes(self._prepare_list_updates(entries, delta.cells))
        self.version = next(_versions)

    def _apply_drift_check(self, delta: deltas.DriftCheckDelta) -> None:
        statistics = self.statistics
        checked_cells = delta.checked_cells
        statistics.verified_update_counts[checked_cells] = statistics.update_counts[checked_cells]
        statistics.record_recentering(delta.centered_cells)

    def _apply_rebalance_attempt(self, delta: deltas.RebalanceAttemptDelta) -> None:
        remaining_budget = self.counters.reassignment_budget - delta.charged_row_count
        self.counters.reassignment_budget = max(remaining_budget, 0)
        statistics = self.statistics
        statistics.split_failed[delta.failed_split_cells] = True
        statistics.update_counts[delta.failed_split_cells] = 0
        statistics.verified_update_counts[delta.failed_split_cells] = 0
        statistics.record_recentering(delta.recentered_cells)
        statistics.record_reassignment(delta.reassigned_cells)

    def _apply_rebalance(self, delta: deltas.RebalanceDelta) -> None:
        statistics = self.statistics
        created = delta.created
        removed_cells = delta.centroid_delta.removed_cells
        entries = delta.encoded.entries

        # No search depends on these values, so they change before the lock is taken.
        score_increment = np.float32(SCORE_PER_NEIGHBOR_CHANGE)
        np.add.at(statistics.reassignment_scores, delta.neighbor_cells, score_increment)
        statistics.record_updates(delta.updated_cells, 1.0)
        self._reset_residuals(delta.reassigned_cells)
        statistics.record_residuals(delta.residual_cells, delta.squared_residuals)
        statistics.update_counts[created.cells[created.is_dominant]] = 0
        statistics.split_failed[created.cells] = created.split_failed
        statistics.shard_ids[created.cells] = created.shard_ids
        self.counters.created_cell_count += len(created.cells)
        self.counters.centroid_changes += delta.centroid_changes

        updates = self._prepare_list_updates(
            entries, created.cells, delta.rows, delta.vacated_cells
        )
        self._posting_lists.add_dropped_lists(
            updates, removed_cells, statistics.shard_ids[removed_cells]
        )
        routing_statistics = statistics.compute_routing_statistics(self.space.metric)

        with self._publish_change():
            self._set_row_cells(delta.rows, delta.encoded.assignments.cells)
            statistics.remove_cells(removed_cells)
            statistics.is_active[created.cells] = True
            self.active_cells = np.flatnonzero(statistics.is_active).astype(np.int32)
            self.routing_statistics = routing_statistics
            self.search_router.apply_delta(delta.centroid_delta)
            self.drift_monitor.record_rebalance(len(entries.cells), delta.affected_fraction)
            self._posting_lists.send_changes(updates)

    def _apply_shard_move(self, delta: deltas.ShardMoveDelta) -> None:
        previous_shard_ids = self.statistics.shard_ids[delta.cells]
        with self._publish_change():
            self.statistics.shard_ids[delta.cells] = delta.shard_ids
            updates = self._prepare_list_updates(delta.entries, delta.cells)
            self._posting_lists.add_dropped_lists(updates, delta.cells, previous_shard_ids)
            self._posting_lists.send_changes(updates)

    def _apply_routers(self, delta: deltas.RouterDelta) -> None:
        with self._publish_change():
            self.cell_set.routers = delta.routers
            self.counters.centroid_changes = 0.0
            self.drift_monitor.record_router_training(delta.row_count)

    def _apply_calibration(self, delta: deltas.CalibrationDelta) -> None:
        with self._publish_change():
            self.recall_model = delta.recall_model
            # The delta has a copy of the list sizes, but routing must see every later write.
            self.routing_statistics = delta.routing_statistics._replace(
                list_sizes=self.statistics.entry_counts
            )
            self.drift_monitor.record_calibration(
                delta.baseline, delta.row_count, delta.drift_counters
            )

    def _apply_tuning(self, delta: deltas.TuningDelta) -> None:
        counters = self.counters
        has_new_factor = delta.parameters.nlist_factor != self.parameters.nlist_factor
        has_new_copies = delta.parameters.copies != self.parameters.copies
        # The stages differ if a write restarted tuning while this stage ran.
        if counters.tuning_stage == delta.stage:
            if has_new_factor:
                counters.tuning_stage = TuningStage.COPIES
            elif has_new_copies:
                counters.tuning_stage = TuningStage.TERMINATION
            else:
                counters.tuning_stage = TuningStage.DONE
        remaining_write_count = counters.writes_since_tuning - delta.considered_write_count
        counters.writes_since_tuning = max(remaining_write_count, 0)
        if not has_new_factor and not has_new_copies:
            return

        row_cells = self.row_cells
        missing_column_count = delta.parameters.copies - row_cells.shape[1]
        if missing_column_count > 0:
            row_cells = np.pad(row_cells, ((0, 0), (0, missing_column_count)), constant_values=-1)
        counters.reassignment_budget = get_max_reassignment_budget(delta.row_count)
        if has_new_copies:
            self.statistics.has_stale_copy_count[self.active_cells] = True
        with self._publish_change():
            self.row_cells = row_cells
            self.parameters = delta.parameters

    def _set_row_cells(self, rows: Int32Array, row_cells: Int32Matrix) -> None:
        """Assign `rows` to `row_cells`, which may have fewer columns than `self.row_cells`."""
        if not len(rows):
            return
        column_count = row_cells.shape[1]
        self.statistics.remove_records(self.row_cells[rows])
        self.row_cells[rows, :column_count] = row_cells
        self.row_cells[rows, column_count:] = -1
        self.statistics.add_records(self.row_cells[rows])

    def _reset_residuals(self, cells: Int32Array) -> None:
        self.statistics.squared_residual_sums[cells] = 0
        self.statistics.residual_counts[cells] = 0

    def _prepare_list_updates(
        self,
        entries: EncodedEntries,
        created_cells: Int32Array,
        deleted_rows: Int32Array = NO_ROWS,
        deleted_row_cells: Int32Matrix = NO_ROW_CELLS,
    ) -> ShardUpdates:
        """Record the new lists and the new radii, and return the update for each shard.

        A radius only grows, which is safe for concurrent searches: they prune fewer cells.
        """
        self.statistics.has_posting_list[created_cells] = True
        np.maximum.at(self.statistics.radii, entries.cells, entries.residual_norms)
        return self._posting_lists.split_changes(
            self.statistics, entries, created_cells, deleted_rows, deleted_row_cells
        )
