"""The changes that `IvfIndex.apply_delta` accepts.

Every `EncodedEntries` in a delta must already contain its row numbers.
"""

from dataclasses import dataclass

from shardivf.ivf.assignment import EncodedAssignments, Routers
from shardivf.ivf.calibration.drift_monitor import DriftMonitor, WriteImpact
from shardivf.ivf.calibration.recall_model import RecallModel
from shardivf.ivf.calibration.sample_query_results import SampleQueryResults
from shardivf.ivf.parameters import IndexParameters, TuningStage
from shardivf.ivf.router import CentroidDelta
from shardivf.ivf.space import EncodedEntries
from shardivf_workers.kernels.runtime.array_types import (
    BoolArray,
    Float32Array,
    Int32Array,
    Int32Matrix,
)
from shardivf_workers.kernels.search.route import RoutingStatistics


@dataclass(frozen=True)
class WriteDelta:
    """Deletes the entries of `old_rows` and adds those of `rows`, leaving `row_count` records."""

    old_rows: Int32Array
    rows: Int32Array
    encoded: EncodedAssignments
    impact: WriteImpact
    row_count: int


@dataclass(frozen=True)
class FillDelta:
    """Creates the posting lists of `cells`. `entry_rows` has the row of each of `entries`."""

    cells: Int32Array
    entries: EncodedEntries
    entry_rows: Int32Array


@dataclass(frozen=True)
class RoutingStatisticsDelta:
    """Recomputes the routing statistics, whose dispersions are known once the lists are filled."""


@dataclass(frozen=True)
class DriftCheckDelta:
    """Records that the means of `checked_cells` were compared with their centroids.

    `centered_cells` are those that count as recentered, because their mean has not moved.
    """

    checked_cells: Int32Array
    centered_cells: Int32Array


@dataclass(frozen=True)
class RebalanceAttemptDelta:
    """Charges a rebalance to the budget and resets the counters that made it due.

    It is applied before the `RebalanceDelta`, so that a rebalance that fails is not repeated.
    """

    charged_row_count: int
    recentered_cells: Int32Array
    reassigned_cells: Int32Array
    failed_split_cells: Int32Array


@dataclass(frozen=True)
class CreatedCells:
    """The new cells of a rebalance, with their initial statistics.

    Attributes:
        is_dominant: Whether the cell received nearly all the records of its parent.
        split_failed: Whether it is a dominant cell that has siblings.
    """

    cells: Int32Array
    shard_ids: Int32Array
    is_dominant: BoolArray
    split_failed: BoolArray


@dataclass(frozen=True)
class RebalanceDelta:
    """Publishes staged centroids, and moves `rows` to their new cells.

    Attributes:
        centroid_delta: The change to the search router, including the removed cells.
        encoded: The new cells of `rows`, and the entries that they do not have yet.
        vacated_cells: For each of `rows`, the remaining cells that it leaves, or -1.
        updated_cells: A cell for each record that joins or leaves it as its nearest cell.
        reassigned_cells: The cells whose residual statistics start again from zero.
        residual_cells: The cell of each of `squared_residuals`.
        neighbor_cells: A cell for each changed centroid that it borders.
        centroid_changes: The increment of `MaintenanceCounters.centroid_changes`.
        affected_fraction: The increment of `DriftMonitor.unvalidated_fraction`.
    """

    centroid_delta: CentroidDelta
    created: CreatedCells
    rows: Int32Array
    encoded: EncodedAssignments
    vacated_cells: Int32Matrix
    updated_cells: Int32Array
    reassigned_cells: Int32Array
    residual_cells: Int32Array
    squared_residuals: Float32Array
    neighbor_cells: Int32Array
    centroid_changes: float
    affected_fraction: float


@dataclass(frozen=True)
class ShardMoveDelta:
    """Moves the posting lists of `cells`, which hold `entries`, to the shards `shard_ids`."""

    cells: Int32Array
    shard_ids: Int32Array
    entries: EncodedEntries


@dataclass(frozen=True)
class RouterDelta:
    """Replaces the routers with ones trained on the current centroids."""

    routers: Routers
    row_count: int


@dataclass(frozen=True)
class CalibrationDelta:
    """Installs a new recall model. `DriftMonitor.record_calibration` defines the last fields."""

    recall_model: RecallModel
    routing_statistics: RoutingStatistics
    baseline: SampleQueryResults
    row_count: int
    drift_counters: DriftMonitor


@dataclass(frozen=True)
class ValidationDelta:
    """Records the factor by which the budgets must grow to keep the calibrated recall."""

    budget_multiplier: float


@dataclass(frozen=True)
class TuningDelta:
    """Installs the `parameters` that the tuning `stage` chose for `row_count` records.

    `considered_write_count` is subtracted from `MaintenanceCounters.writes_since_tuning`.
    """

    parameters: IndexParameters
    stage: TuningStage
    row_count: int
    considered_write_count: int


@dataclass(frozen=True)
class TuningRestartDelta:
    """Makes every stage of tuning due again."""


type IndexDelta = (
    WriteDelta
    | FillDelta
    | RoutingStatisticsDelta
    | DriftCheckDelta
    | RebalanceAttemptDelta
    | RebalanceDelta
    | ShardMoveDelta
    | RouterDelta
    | CalibrationDelta
    | ValidationDelta
    | TuningDelta
    | TuningRestartDelta
)
