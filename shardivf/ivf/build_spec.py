"""Everything from which an `IvfIndex` is created, except for its posting lists."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import grow_array
from shardivf.ivf.calibration.drift_monitor import DriftMonitor
from shardivf.ivf.calibration.recall_model import RecallModel
from shardivf.ivf.parameters import IndexParameters, MaintenanceCounters
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import (
    BoolArray,
    Float32Array,
    Float32Matrix,
    Int32Matrix,
    Int64Array,
)


class CellCounters(NamedTuple):
    """The columns of `CellStatistics` that cannot be recomputed from the records."""

    update_counts: Float32Array
    verified_update_counts: Float32Array
    reassignment_scores: Float32Array
    has_stale_copy_count: BoolArray
    split_failed: BoolArray


@dataclass
class IndexBuildSpec:
    """The input of a build, from training, from a checkpoint or from another index.

    Attributes:
        counters: May be shared with the active index, so that writes during the build are
            counted. The new index makes its own copy.
        drift_monitor: Shared and copied in the same way.
        fixed_centroids: The user's centroids, if `centroids` was derived from them.
        cell_counters: None if all are zero.
        row_cells: The known cells of each row, as indices into `centroids`, or -1.
        addresses: The vector address of each row for which `row_cells` was computed.
    """

    centroids: Float32Matrix
    parameters: IndexParameters
    counters: MaintenanceCounters = field(default_factory=MaintenanceCounters)
    drift_monitor: DriftMonitor = field(default_factory=DriftMonitor)
    fixed_centroids: Float32Matrix | None = None
    recall_model: RecallModel | None = None
    cell_counters: CellCounters | None = None
    row_cells: Int32Matrix = field(default_factory=lambda: np.empty((0, 1), np.int32))
    addresses: Int64Array = field(default_factory=lambda: np.empty(0, np.int64))

    def update_rows(self, table: RowTable) -> Int64Array:
        """Discard the cells of rows that have changed, and return the live rows without cells.

        This must run on the writer thread.
        """
        ids, addresses = table.columns
        row_limit = len(ids)
        if not len(self.row_cells):
            self.row_cells = np.empty((0, self.parameters.copies), np.int32)
        has_changed = grow_array(self.addresses, row_limit)[:row_limit] != addresses
        self.row_cells = grow_array(self.row_cells, row_limit)[:row_limit]
        self.row_cells[(ids < 0) | has_changed] = -1
        self.addresses = addresses.copy()
        return np.flatnonzero((ids >= 0) & (self.row_cells[:, 0] < 0))
