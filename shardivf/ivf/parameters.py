"""The parameters that an index has chosen, and the counters that make maintenance due."""

import enum
from dataclasses import dataclass

from shardivf.ivf import rebalance_policy
from shardivf.ivf.rebalance_policy import CellCountTarget

# The reassignment budget, in rows, that each inserted or deleted row adds. Rebalancing spends the
# budget and only writes refill it, so rebalancing always terminates.
REASSIGNMENTS_PER_WRITE = 16
# The upper limit of that budget, for each record in the index.
MAX_REASSIGNMENTS_PER_RECORD = 24
# Tuning restarts when the writes since the last tuning reach this fraction of the row count, as
# they do whenever the row count doubles.
RETUNING_WRITE_FRACTION = 0.5
# The index is rebuilt if its row count grows by this factor between two calibrations.
BULK_GROWTH_FACTOR = 4


class TuningStage(enum.IntEnum):
    """What the next tuning may change. Each stage waits for the previous one to take effect.

    The values are stored in checkpoints.
    """

    NLIST = 3  # `nlist_factor`, `copies` and the termination parameters.
    COPIES = 2  # `copies` and the termination parameters.
    TERMINATION = 1  # Only the termination parameters.
    DONE = 0


@dataclass(frozen=True)
class IndexParameters:
    """The shape of an index.

    Attributes:
        copies: The number of cells to which each record is assigned.
        fixed_nlist: The user's `nlist`, once the index has had enough records to train it.
        nlist_factor: The target `nlist`, divided by the square root of the row count.
    """

    copies: int = 1
    fixed_nlist: int | None = None
    nlist_factor: float = rebalance_policy.INITIAL_NLIST_FACTOR

    def get_cell_count_target(
        self, row_count: int, current_nlist: int, requested_nlist: int | None
    ) -> CellCountTarget:
        """Return how many cells to have. `requested_nlist` is the user's setting, if any."""
        if requested_nlist is not None and (
            row_count >= requested_nlist or self.fixed_nlist == requested_nlist
        ):
            return CellCountTarget(row_count, requested_nlist, is_fixed=True)
        cell_count = rebalance_policy.compute_cell_count(
            row_count, self.nlist_factor, current_nlist
        )
        return CellCountTarget(row_count, cell_count)

    def needs_rebuild(
        self,
        target: CellCountTarget,
        current_nlist: int,
        calibrated_row_count: int,
        has_splittable_cell: bool,
    ) -> bool:
        """Return whether so many cells must change that a rebuild is faster than rebalancing."""
        if target.is_fixed and (
            self.fixed_nlist != target.cell_count or current_nlist > target.cell_count
        ):
            return True
        if target.cell_count == 1:
            return current_nlist > 1
        if current_nlist == 1 and has_splittable_cell:
            return True
        return target.row_count >= max(BULK_GROWTH_FACTOR * calibrated_row_count, target.cell_count)


@dataclass
class MaintenanceCounters:
    """What has happened to an index since each kind of maintenance last ran.

    Only the `IvfIndex` that owns the counters changes them. Searches do not read them.

    Attributes:
        tuning_stage: What the next tuning may change.
        reassignment_budget: The number of rows that rebalancing may still reassign.
        writes_since_tuning: The drift score of the writes since `nlist_factor` was chosen.
        centroid_changes: The centroids added or removed since the routers were trained. A moved
            centroid counts as a fraction of one.
        created_cell_count: The cells that rebalancing has created since the last training.
        writes_until_retraining: The rows that must be written before retraining may run.
    """

    tuning_stage: TuningStage = TuningStage.NLIST
    reassignment_budget: int = 0
    writes_since_tuning: int = 0
    centroid_changes: float = 0.0
    created_cell_count: int = 0
    writes_until_retraining: int = 0

    def record_write(self, changed_row_count: int, drift_score: int, row_count: int) -> None:
        """Count a write that leaves `row_count` records. `WriteImpact` defines `drift_score`."""
        self.reassignment_budget = min(
            self.reassignment_budget + REASSIGNMENTS_PER_WRITE * changed_row_count,
            get_max_reassignment_budget(row_count),
        )
        self.writes_until_retraining = max(self.writes_until_retraining - changed_row_count, 0)
        self.writes_since_tuning += drift_score
        if self.writes_since_tuning >= RETUNING_WRITE_FRACTION * row_count:
            self.restart_tuning()

    def restart_tuning(self) -> None:
        self.tuning_stage = TuningStage.NLIST
        self.writes_since_tuning = 0


def get_max_reassignment_budget(row_count: int) -> int:
    return MAX_REASSIGNMENTS_PER_RECORD * (row_count + rebalance_policy.MIN_RECORDS_PER_CELL)
