"""Computes the deltas that split, merge, recenter, reassign and move cells. It applies nothing."""

import math
from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf import kmeans
from shardivf.ivf.assignment import (
    EncodedAssignments,
    concatenate_encoded_assignments,
    exclude_cells,
)
from shardivf.ivf.calibration.ground_truth import is_held_out
from shardivf.ivf.deltas import CreatedCells, RebalanceAttemptDelta, RebalanceDelta, ShardMoveDelta
from shardivf.ivf.index import StagedCentroids
from shardivf.ivf.index_reader import IvfIndexReader
from shardivf.ivf.reassignment import find_reassignment_candidates
from shardivf.ivf.rebalance_policy import RebalancePlan
from shardivf.ivf.shards import placement
from shardivf.storage.record_reader import read_vectors
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import (
    Float32Matrix,
    Int32Array,
    Int32Matrix,
    Int64Array,
)

# The largest number of records that are sampled for each child of a split.
MAX_SAMPLES_PER_CHILD = 256
# The largest number of records that are sampled to compute the mean of a cell.
MAX_SAMPLES_PER_MEAN = 1024
# In a smaller cell, the centroid is fitted to the calibration's held-out records too.
MIN_RECORDS_TO_HOLD_OUT = 8
# A list is encoded again when the squared distance from its residual origin to its centroid
# exceeds this fraction of its mean squared residual, because its codes then lose precision.
MAX_ORIGIN_SHIFT_RATIO = 0.5
# The squared shift of a mean that sampling noise explains, relative to the mean squared residual.
# It is divided by the number of records.
SAMPLING_SHIFT_RATIO = 1.5
# A further squared shift, in the same unit, that is too small to affect searches.
TOLERATED_SHIFT_RATIO = 0.004
# A rebalance is charged at least this many rows, which take as long as its fixed overhead.
MIN_CHARGED_ROWS = 64
# A split has failed if one child receives more than this fraction of the records.
MAX_SPLIT_IMBALANCE = 0.9
# How much a moved centroid counts toward validation and router training, relative to a new one.
RECENTERING_WEIGHT = 0.05


class CentroidUpdate(NamedTuple):
    """The new centroids of one rebalance.

    Attributes:
        removed_cells: The cells that are merged, split, or replaced in order to be encoded again.
        moved_cells: The cells that keep their lists and get `moved_centroids`.
        parent_cells: For each of `child_centroids`, the removed cell that it comes from.
        failed_split_cells: The cells whose records could not be divided.
        reassigned_cells: The cells all of whose records are assigned again.
        rows: The rows that have an entry in a removed cell, or whose nearest cell is reassigned.
    """

    removed_cells: Int32Array
    moved_cells: Int32Array
    moved_centroids: Float32Matrix
    parent_cells: Int32Array
    child_centroids: Float32Matrix
    failed_split_cells: Int32Array
    reassigned_cells: Int32Array
    rows: Int32Array


class _TrainingRows(NamedTuple):
    """The rows to which centroids are fitted, sorted by their nearest cell."""

    rows: Int32Array
    nearest_cells: Int32Array

    def sample_cell(self, cell: int, max_count: int) -> Int32Array:
        start, end = self.nearest_cells.searchsorted((cell, cell + 1))
        stride = max(math.ceil((end - start) / max_count), 1)
        return self.rows[start:end:stride]


class Rebalancer:
    """Computes changes to one index. It must run on the writer thread, and needs no lock."""

    def __init__(self, index: IvfIndexReader, table: RowTable, thread_pool: ThreadPool) -> None:
        self._index = index
        self._table = table
        self._thread_pool = thread_pool

    def detect_centroid_drift(self, cells: Int32Array) -> Int32Array:
        """Return those of `cells` whose mean is farther from the centroid than noise explains."""
        statistics = self._index.statistics
        training_rows = self._select_training_rows(self._index.get_rows(cells))
        shifts = self._compute_means(cells, training_rows) - self._get_centroids(cells)
        squared_shifts = (shifts.astype(np.float64) ** 2).sum(axis=1)
        max_ratios = SAMPLING_SHIFT_RATIO / (statistics.record_counts[cells] + 1)
        max_ratios += TOLERATED_SHIFT_RATIO
        limits = max_ratios * statistics.squared_residual_sums[cells]
        return cells[squared_shifts * statistics.residual_counts[cells] > limits]

    def compute_centroid_update(self, plan: RebalancePlan, is_nlist_fixed: bool) -> CentroidUpdate:
        """Return the centroids that result from `plan`."""
        index = self._index
        recenter_cells = plan.recenter_cells
        reassigned_cells = np.concatenate([recenter_cells, plan.reassign_cells])
        member_rows = index.get_rows(
            np.concatenate([plan.split_cells, plan.merge_cells, reassigned_cells])
        )
        training_rows = self._select_training_rows(member_rows)

        # A cell that must be encoded again is replaced with a single child.
        means = self._compute_means(recenter_cells, training_rows)
        needs_reencoding = self._is_far_from_origin(recenter_cells, means)
        parent_groups = [recenter_cells[needs_reencoding]]
        child_groups = [means[needs_reencoding]]

        failed_split_cells = []
        splits = zip(plan.split_cells.tolist(), plan.child_counts.tolist(), strict=True)
        for cell, child_count in splits:
            children = self._split_cell(cell, child_count, training_rows)
            if len(children) > 1:
                parent_groups.append(np.full(len(children), cell, np.int32))
                child_groups.append(children)
            else:
                failed_split_cells.append(cell)

        merge_cells = plan.merge_cells
        if is_nlist_fixed:
            # Each successful split adds one cell, and each merge removes one.
            merge_cells = merge_cells[: len(plan.split_cells) - len(failed_split_cells)]
        parent_cells = np.concatenate(parent_groups)
        removed_cells = np.union1d(merge_cells, parent_cells)

        member_cells = index.row_cells[member_rows]
        is_affected = index.create_cell_mask(removed_cells)[member_cells].any(axis=1)
        is_affected |= index.create_cell_mask(reassigned_cells)[member_cells[:, 0]]
        return CentroidUpdate(
            removed_cells=removed_cells,
            moved_cells=recenter_cells[~needs_reencoding],
            moved_centroids=means[~needs_reencoding],
            parent_cells=parent_cells,
            child_centroids=np.vstack(child_groups),
            failed_split_cells=np.array(failed_split_cells, np.int32),
            reassigned_cells=reassigned_cells,
            rows=member_rows[is_affected],
        )

    def compute_attempt_delta(
        self, plan: RebalancePlan, update: CentroidUpdate
    ) -> RebalanceAttemptDelta:
        return RebalanceAttemptDelta(
            charged_row_count=max(len(update.rows), MIN_CHARGED_ROWS),
            recentered_cells=plan.recenter_cells,
            reassigned_cells=update.reassigned_cells,
            failed_split_cells=update.failed_split_cells,
        )

    def compute_rebalance_delta(
        self, update: CentroidUpdate, staged: StagedCentroids
    ) -> RebalanceDelta:
        """Assign the affected rows to the centroids of `update`, which must be `staged`.

        Raises `CorruptionError` if one of their vectors is corrupt.
        """
        index = self._index
        rows = update.rows
        encoded = self._assign_rows(rows, update.removed_cells)
        changed_cells = np.concatenate([update.moved_cells, staged.created_cells])
        candidates = find_reassignment_candidates(
            index,
            self._table,
            encoded.assignments,
            changed_cells,
            update.reassigned_cells,
            self._thread_pool,
        )
        extra_rows = np.setdiff1d(candidates.rows, rows, assume_unique=True)
        if len(extra_rows):
            extra_encoded = self._assign_rows(extra_rows, update.removed_cells)
            extra_encoded.entries.vector_indices[:] += len(rows)
            encoded = concatenate_encoded_assignments([encoded, extra_encoded])
            rows = np.concatenate([rows, extra_rows])
        encoded.entries.set_rows(rows)

        old_cells = index.row_cells[rows, 0]
        new_cells = encoded.assignments.cells[:, 0]
        has_moved = old_cells != new_cells
        has_new_residual = has_moved | index.create_cell_mask(update.reassigned_cells)[new_cells]
        was_recentered = index.create_cell_mask(update.moved_cells)[old_cells]
        moved_fraction = self._get_affected_fraction(rows[has_moved])
        recentered_fraction = self._get_affected_fraction(rows[was_recentered])
        replaced_centroid_count = len(staged.created_cells) + len(update.removed_cells)
        remaining_cells = self._get_remaining_cells(rows, update.removed_cells)
        return RebalanceDelta(
            centroid_delta=staged.centroid_delta,
            created=self._describe_created_cells(update, staged.created_cells, new_cells),
            rows=rows,
            encoded=encoded,
            vacated_cells=exclude_cells(remaining_cells, encoded.assignments.cells),
            updated_cells=np.concatenate([old_cells[has_moved], new_cells[has_moved]]),
            reassigned_cells=update.reassigned_cells,
            residual_cells=new_cells[has_new_residual],
            squared_residuals=encoded.assignments.squared_residuals[has_new_residual],
            neighbor_cells=candidates.neighbor_cells,
            centroid_changes=replaced_centroid_count + RECENTERING_WEIGHT * len(update.moved_cells),
            affected_fraction=moved_fraction + RECENTERING_WEIGHT * recentered_fraction,
        )

    def compute_shard_move_delta(
        self, probe_counts: Int64Array, tolerance: float, entry_budget: int
    ) -> ShardMoveDelta | None:
        """Return the moves that make the shards' loads more even, or None if there are none.

        `placement.balance_shards` defines the parameters.
        """
        index = self._index
        statistics = index.statistics
        shard_ids = placement.balance_shards(
            statistics.entry_counts,
            probe_counts,
            statistics.shard_ids,
            index.shard_set.shard_count,
            tolerance,
            entry_budget,
        )
        cells = np.flatnonzero(shard_ids != statistics.shard_ids).astype(np.int32)
        if not len(cells):
            return None
        entries = index.encode_entries(cells, index.get_rows(cells), self._table, self._thread_pool)
        return ShardMoveDelta(cells, shard_ids[cells], entries)

    def _select_training_rows(self, rows: Int32Array) -> _TrainingRows:
        table = self._table
        nearest_cells = self._index.row_cells[rows, 0]
        cell_sizes = self._index.statistics.record_counts[nearest_cells]
        is_selected = ~is_held_out(table.columns.ids[rows], table.row_count)
        is_selected |= cell_sizes < MIN_RECORDS_TO_HOLD_OUT
        order = np.argsort(nearest_cells[is_selected], kind="stable")
        return _TrainingRows(rows[is_selected][order], nearest_cells[is_selected][order])

    def _get_centroids(self, cells: Int32Array) -> Float32Matrix:
        return self._index.cell_set.routers.assignment_router.centroids[cells]

    def _read_vectors(self, rows: Int32Array) -> Float32Matrix:
        return read_vectors(self._table.columns.addresses[rows], self._index.space.dim)

    def _compute_means(self, cells: Int32Array, training_rows: _TrainingRows) -> Float32Matrix:
        samples = [training_rows.sample_cell(cell, MAX_SAMPLES_PER_MEAN) for cell in cells.tolist()]
        sample_sizes = [len(sample) for sample in samples]
        labels = np.repeat(np.arange(len(cells), dtype=np.int32), sample_sizes)
        vectors = self._read_vectors(np.concatenate([NO_ROWS, *samples]))
        return kmeans.compute_cell_means(
            self._index.space, vectors, labels, self._get_centroids(cells)
        )

    def _is_far_from_origin(self, cells: Int32Array, centroids: Float32Matrix) -> np.ndarray:
        """Return whether each of `centroids` is too far from the residual origin of its cell."""
        index = self._index
        shifts = index.space.rotate_vectors(centroids) - index.residual_origins[cells]
        squared_shifts = (shifts.astype(np.float64) ** 2).sum(axis=1)
        limits = MAX_ORIGIN_SHIFT_RATIO * index.statistics.squared_residual_sums[cells]
        return squared_shifts * index.statistics.residual_counts[cells] > limits

    def _split_cell(
        self, cell: int, child_count: int, training_rows: _TrainingRows
    ) -> Float32Matrix:
        """Return at most `child_count` centroids for the records of `cell`."""
        space = self._index.space
        sample = training_rows.sample_cell(cell, MAX_SAMPLES_PER_CHILD * child_count)
        if not len(sample):
            return np.empty((0, space.dim), np.float32)
        return kmeans.run_bisecting_kmeans(space, self._read_vectors(sample), child_count)

    def _get_remaining_cells(self, rows: Int32Array, removed_cells: Int32Array) -> Int32Matrix:
        """Return the current cells of `rows`, with -1 in place of `removed_cells`."""
        row_cells = self._index.row_cells[rows]
        is_removed = self._index.create_cell_mask(removed_cells)[row_cells]
        return np.where(is_removed, np.int32(-1), row_cells)

    def _assign_rows(self, rows: Int32Array, removed_cells: Int32Array) -> EncodedAssignments:
        return self._index.cell_set.assign_and_encode(
            self._table.columns.addresses[rows],
            self._index.copies,
            self._thread_pool,
            self._get_remaining_cells(rows, removed_cells),
        )

    def _get_affected_fraction(self, rows: Int32Array) -> float:
        return self._index.drift_monitor.get_affected_fraction(rows, self._table.row_count)

    def _describe_created_cells(
        self, update: CentroidUpdate, created_cells: Int32Array, new_cells: Int32Array
    ) -> CreatedCells:
        """`new_cells` has the new nearest cell of each reassigned row."""
        index = self._index
        statistics = index.statistics
        parent_cells = update.parent_cells
        sizes = np.bincount(new_cells, minlength=len(statistics.is_active))[created_cells]
        is_dominant = sizes > MAX_SPLIT_IMBALANCE * statistics.record_counts[parent_cells]
        has_sibling = np.bincount(parent_cells)[parent_cells] > 1

        is_removed = index.create_cell_mask(update.removed_cells)[:-1]
        shard_loads = np.bincount(
            statistics.shard_ids,
            weights=np.where(is_removed, 0, statistics.entry_counts),
            minlength=index.shard_set.shard_count,
        )
        shard_ids = placement.assign_shards(sizes * index.copies, shard_loads)
        return CreatedCells(created_cells, shard_ids, is_dominant, is_dominant & has_sibling)
