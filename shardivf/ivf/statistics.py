"""Per-cell counters, which routing and the maintenance policies read."""

from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import grow_array
from shardivf_workers.kernels.quantization.encoding import COSINE, IP
from shardivf_workers.kernels.runtime.array_types import (
    BoolArray,
    Float32Array,
    Float64Array,
    Int32Array,
    Int32Matrix,
    Int64Array,
)
from shardivf_workers.kernels.search.route import RoutingStatistics

# A cell's dispersion is estimated as if it had this many more records of the typical dispersion.
DISPERSION_PRIOR_RECORD_COUNT = 2
# A list is charged to the probe budget as at most this multiple of the mean list size, so that a
# list of duplicates cannot exhaust a query's budget.
LIST_SIZE_CAP_RATIO = 4


class CellStatistics(NamedTuple):
    """Columns indexed by cell id. The ids of removed cells are reused.

    Only `IvfIndex` may call the mutating methods, and only on the writer thread. A `row_cells`
    argument has one row per record: its cells, nearest first, padded with -1.

    Attributes:
        is_active: Whether the cell id is in use.
        has_posting_list: Whether the cell's list exists, so that every write must update it.
        shard_ids: The shard that holds the list.
        entry_counts: The number of records that are assigned to the cell, counting all copies.
        record_counts: The number of records whose nearest cell this is.
        update_counts: The weighted number of records added or removed since the last recentering.
        verified_update_counts: The part of `update_counts` that a drift check found not to have
            moved the cell's mean.
        reassignment_scores: How much the neighboring centroids have moved since the cell's records
            were assigned. It starts at 0 and can exceed 1.
        has_stale_copy_count: Whether the records were assigned before `copies` last changed.
        split_failed: Whether the last attempt to split the cell failed.
        radii: An upper bound on the distance of any entry from the residual origin.
        squared_residual_sums: The sum of the squared residual norms of the records that were
            assigned since the last recentering.
        residual_counts: The number of terms in `squared_residual_sums`.
    """

    is_active: BoolArray
    has_posting_list: BoolArray
    shard_ids: Int32Array
    entry_counts: Int64Array
    record_counts: Int64Array
    update_counts: Float32Array
    verified_update_counts: Float32Array
    reassignment_scores: Float32Array
    has_stale_copy_count: BoolArray
    split_failed: BoolArray
    radii: Float32Array
    squared_residual_sums: Float64Array
    residual_counts: Float64Array

    @classmethod
    def from_row_cells(cls, row_cells: Int32Matrix, cell_count: int) -> CellStatistics:
        """Return statistics for `cell_count` active cells that contain the given records."""
        statistics = cls(
            is_active=np.ones(cell_count, np.bool_),
            has_posting_list=np.zeros(cell_count, np.bool_),
            shard_ids=np.zeros(cell_count, np.int32),
            entry_counts=np.zeros(cell_count, np.int64),
            record_counts=np.zeros(cell_count, np.int64),
            update_counts=np.zeros(cell_count, np.float32),
            verified_update_counts=np.zeros(cell_count, np.float32),
            reassignment_scores=np.zeros(cell_count, np.float32),
            has_stale_copy_count=np.zeros(cell_count, np.bool_),
            split_failed=np.zeros(cell_count, np.bool_),
            radii=np.zeros(cell_count, np.float32),
            squared_residual_sums=np.zeros(cell_count, np.float64),
            residual_counts=np.zeros(cell_count, np.float64),
        )
        statistics.add_records(row_cells)
        return statistics

    def allocate_cell_ids(self, cell_count: int) -> tuple[CellStatistics, Int32Array]:
        """Return statistics with capacity for `cell_count` more cells, and that many free cell ids.

        The columns are copied only if they must grow. The ids are not marked as active.
        """
        cell_capacity = int(self.is_active.sum()) + cell_count
        statistics = CellStatistics(*(grow_array(column, cell_capacity, 0) for column in self))
        free_cell_ids = np.flatnonzero(~statistics.is_active)[:cell_count].astype(np.int32)
        return statistics, free_cell_ids

    def add_records(self, row_cells: Int32Matrix) -> None:
        np.add.at(self.entry_counts, row_cells[row_cells >= 0], 1)
        np.add.at(self.record_counts, row_cells[row_cells[:, 0] >= 0, 0], 1)

    def remove_records(self, row_cells: Int32Matrix) -> None:
        np.add.at(self.entry_counts, row_cells[row_cells >= 0], -1)
        np.add.at(self.record_counts, row_cells[row_cells[:, 0] >= 0, 0], -1)

    def record_updates(self, cells: Int32Array, weight: float) -> None:
        """Add `weight` to `update_counts` once for each occurrence of a cell in `cells`."""
        np.add.at(self.update_counts, cells, np.float32(weight))

    def record_recentering(self, cells: Int32Array) -> None:
        """Record that the centroids of `cells` match their records, which permits another split."""
        self.update_counts[cells] = 0
        self.verified_update_counts[cells] = 0
        self.split_failed[cells] = False

    def record_reassignment(self, cells: Int32Array) -> None:
        """Record that the records of `cells` are assigned by the current centroids and `copies`."""
        self.reassignment_scores[cells] = 0
        self.has_stale_copy_count[cells] = False

    def record_residuals(self, cells: Int32Array, squared_residuals: Float32Array) -> None:
        """Add `squared_residuals[i]` to the dispersion estimate of `cells[i]`."""
        np.add.at(self.squared_residual_sums, cells, squared_residuals.astype(np.float64))
        np.add.at(self.residual_counts, cells, 1.0)

    def remove_cells(self, cells: Int32Array) -> None:
        """Clear all columns of `cells`, which frees their ids."""
        for column in self:
            column[cells] = 0

    def compute_routing_statistics(self, metric: int) -> RoutingStatistics:
        """Return the router's inputs. Their `list_sizes` is `entry_counts` itself, not a copy."""
        has_residuals = self.residual_counts > 0
        variances = self.squared_residual_sums[has_residuals] / self.residual_counts[has_residuals]
        typical_variance = float(np.median(variances[variances > 0])) if variances.any() else 0.0
        smoothed_sums = (
            self.squared_residual_sums + DISPERSION_PRIOR_RECORD_COUNT * typical_variance
        )
        smoothed_variances = smoothed_sums / (self.residual_counts + DISPERSION_PRIOR_RECORD_COUNT)
        mean_list_size = int(self.entry_counts.sum() // self.is_active.sum() + 1)
        return RoutingStatistics(
            list_sizes=self.entry_counts,
            cell_dispersions=_convert_to_dispersion(smoothed_variances, metric).astype(np.float32),
            typical_dispersion=float(_convert_to_dispersion(np.array(typical_variance), metric)),
            list_size_cap=LIST_SIZE_CAP_RATIO * mean_list_size,
        )


def _convert_to_dispersion(variances: Float64Array, metric: int) -> Float64Array:
    """Convert mean squared residuals to distances of `metric`; for `ip`, from a unit query."""
    if metric == IP:
        return np.sqrt(variances)
    if metric == COSINE:
        return 0.5 * variances
    return variances
