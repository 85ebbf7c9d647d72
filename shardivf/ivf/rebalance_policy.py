"""Pure functions that decide how many cells an index needs, and which cells to change next.

The `plan_*` functions return the next step, or None if there is nothing to do. Their `work_budget`
is the approximate number of entries or records that the step may process.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardivf.common.arrays import NO_ROWS
from shardivf.ivf.statistics import CellStatistics
from shardivf_workers.kernels.runtime.array_types import BoolArray, Int32Array, Int64Array

# A smaller index has one cell. Scanning this many entries costs about as much as a call's overhead.
SMALL_INDEX_ROW_COUNT = 4096
# The minimum mean cell size. In a smaller cell, starting the scan costs more than its entries.
MIN_RECORDS_PER_CELL = 24
# The minimum of the nlist factor, which is nlist / sqrt(row_count).
MIN_NLIST_FACTOR = 2.0
# The nlist factor until parameter tuning chooses one.
INITIAL_NLIST_FACTOR = 4.0
# The maximum nlist factor.
MAX_NLIST_FACTOR = 26.0
# The cell count may differ from its target by this fraction, unless the user fixed `nlist`.
CELL_COUNT_TOLERANCE = 0.1

# The following ratios compare a cell's size with the typical size. k-means itself produces cells of
# up to three or four times the mean.

# A cell with fewer records is merged into its neighbors.
MERGE_RECORD_RATIO = 1 / 8
# A cell with more records is split, if it has changed since it was centered.
SPLIT_RECORD_RATIO = 2.5
# The same limit for entries, which include additional copies.
SPLIT_ENTRY_RATIO = 3.3
# Both limits for a cell that has not changed. Splitting it earlier is slow and saves no entries.
UNCHANGED_SPLIT_RATIO = 3.8
# Records beyond this ratio count toward the backlog that stalls writes.
WRITE_STALL_RATIO = 4.0
# With a fixed `nlist`, a cell above this ratio is a candidate for a split.
EXCHANGE_SPLIT_RATIO = 1.5
# With a fixed `nlist`, a cell below this ratio is a candidate for the matching merge.
EXCHANGE_MERGE_RATIO = 0.75

# The maximum number of cells that one split creates.
MAX_SPLIT_CHILDREN = 64
# A cell is recentered when its update count exceeds this fraction of its records.
RECENTER_UPDATE_FRACTION = 0.1
# Above this fraction, recentering is urgent if a drift check finds that the mean has moved.
DRIFT_CHECK_UPDATE_FRACTION = 0.2
# The weight of a written record in a cell's update count. A record that rebalancing moves has
# weight 1, because it lies on the cell's boundary and shifts the mean more.
WRITE_UPDATE_WEIGHT = 0.5
# The fixed amount that each selected cell is charged to `work_budget`.
WORK_PER_CELL = 8


class RebalancePlan(NamedTuple):
    """The cells that one rebalancing step changes.

    Attributes:
        split_cells: Cells to split.
        child_counts: The number of cells to create from each of `split_cells`.
        merge_cells: Cells to remove, whose records are assigned to other cells.
        recenter_cells: Cells whose centroids move to the mean of their records.
        reassign_cells: Cells whose records are assigned again.
        drift_check_cells: Cells to recenter only if their mean has moved significantly.
    """

    split_cells: Int32Array = NO_ROWS
    child_counts: Int32Array = NO_ROWS
    merge_cells: Int32Array = NO_ROWS
    recenter_cells: Int32Array = NO_ROWS
    reassign_cells: Int32Array = NO_ROWS
    drift_check_cells: Int32Array = NO_ROWS

    @property
    def is_empty(self) -> bool:
        return not any(len(column) for column in self)


class CellCountTarget(NamedTuple):
    """The desired `cell_count` for `row_count` records. `is_fixed` means that the user set it."""

    row_count: int
    cell_count: int
    is_fixed: bool = False

    @property
    def records_per_cell(self) -> float:
        return self.row_count / self.cell_count

    @property
    def tolerance(self) -> float:
        """The number of cells by which the index may differ from `cell_count`."""
        return 0 if self.is_fixed else CELL_COUNT_TOLERANCE * self.cell_count


def compute_cell_count(row_count: int, nlist_factor: float, current_nlist: int) -> int:
    """Return the desired number of cells, which is about `nlist_factor * sqrt(row_count)`.

    A small index has one cell. For hysteresis, an index that already has several returns to one
    only below half of `SMALL_INDEX_ROW_COUNT`.
    """
    min_row_count = SMALL_INDEX_ROW_COUNT if current_nlist == 1 else SMALL_INDEX_ROW_COUNT // 2
    if row_count < min_row_count:
        return 1
    cell_count = min(nlist_factor * math.sqrt(row_count), row_count / MIN_RECORDS_PER_CELL)
    return max(2, round(cell_count))


def needs_recentering(statistics: CellStatistics) -> BoolArray:
    """Return, for each cell, whether enough of its records changed to move its mean."""
    max_update_counts = np.maximum(RECENTER_UPDATE_FRACTION * statistics.record_counts, 1)
    return statistics.update_counts > max_update_counts


def is_splittable(statistics: CellStatistics) -> BoolArray:
    """Return, for each cell, whether a split may succeed. A failed one is retried after updates."""
    may_succeed = ~statistics.split_failed | needs_recentering(statistics)
    return (statistics.record_counts > 1) & may_succeed


def has_split_backlog(statistics: CellStatistics, target: CellCountTarget) -> bool:
    """Return whether so many records are in oversized cells that writes must wait for splits."""
    max_cell_size = WRITE_STALL_RATIO * _get_typical_cell_size(statistics, target)
    excess_counts = np.maximum(statistics.record_counts - max_cell_size, 0)
    max_excess_count = target.row_count / 50 + SMALL_INDEX_ROW_COUNT / 4
    return bool(excess_counts[is_splittable(statistics)].sum() > max_excess_count)


def count_missing_cells(statistics: CellStatistics, target: CellCountTarget) -> int:
    """Return the number of cells that splits must add, or 0 if none is needed or possible."""
    missing_count = target.cell_count - int(statistics.is_active.sum())
    if missing_count <= target.tolerance:
        return 0
    is_large = statistics.record_counts > target.records_per_cell
    return missing_count if (is_large & is_splittable(statistics)).any() else 0


def plan_required_rebalance(
    statistics: CellStatistics, target: CellCountTarget, work_budget: int
) -> RebalancePlan | None:
    """Plan to split oversized cells or, if there are none, to merge nearly empty ones."""
    if target.is_fixed:
        return _discard_if_empty(_plan_exchange(statistics, target, work_budget))
    if target.cell_count == 1:
        return None
    plan = _plan_splits(statistics, target, _is_oversized(statistics, target), work_budget)
    if not plan.is_empty:
        return plan
    cell_count = int(statistics.is_active.sum())
    mean_cell_size = min(target.records_per_cell, target.row_count / cell_count)
    is_nearly_empty = statistics.record_counts < MERGE_RECORD_RATIO * mean_cell_size
    return _discard_if_empty(_plan_merges(statistics, is_nearly_empty, work_budget, cell_count - 1))


def plan_optional_rebalance(
    statistics: CellStatistics, target: CellCountTarget, work_budget: int
) -> RebalancePlan | None:
    """Plan to move the cell count toward `target` or, failing that, to recenter updated cells."""
    plan = _plan_cell_count_change(statistics, target, work_budget)
    if not plan.is_empty:
        return plan
    record_counts = statistics.record_counts
    is_candidate = needs_recentering(statistics) & (record_counts > 0)
    update_fractions = statistics.update_counts / (record_counts + 1)
    cells = _select_cells(is_candidate, -update_fractions, record_counts, work_budget)
    return _discard_if_empty(RebalancePlan(recenter_cells=cells))


def plan_drift_check(
    statistics: CellStatistics, target: CellCountTarget, work_budget: int, min_row_fraction: float
) -> RebalancePlan | None:
    """Plan to check heavily updated cells, if they hold over `min_row_fraction` of the records."""
    if target.cell_count == 1:
        return None
    record_counts = statistics.record_counts
    unverified_counts = statistics.update_counts - statistics.verified_update_counts
    update_fractions = unverified_counts / (record_counts + 1)
    is_candidate = (update_fractions > DRIFT_CHECK_UPDATE_FRACTION) & (record_counts > 0)
    min_record_count = min_row_fraction * target.row_count + SMALL_INDEX_ROW_COUNT / 4
    if record_counts[is_candidate].sum() <= min_record_count:
        return None
    cells = _select_cells(is_candidate, -update_fractions, record_counts, work_budget)
    return RebalancePlan(drift_check_cells=cells)


def plan_reassignment(
    statistics: CellStatistics, min_score: float, work_budget: int
) -> RebalancePlan | None:
    """Plan to reassign the cells that have a stale copy count or a score above `min_score`.

    Cells with a stale copy count come first. Within each group, a higher score comes first.
    """
    scores = statistics.reassignment_scores
    is_stale = statistics.has_stale_copy_count
    priorities = scores.astype(np.float64)
    priorities[is_stale] += priorities.max() + 1
    is_candidate = is_stale | (scores > min_score)
    cells = _select_cells(is_candidate, -priorities, statistics.record_counts, work_budget)
    return _discard_if_empty(RebalancePlan(reassign_cells=cells))


def _discard_if_empty(plan: RebalancePlan) -> RebalancePlan | None:
    return None if plan.is_empty else plan


def _get_typical_cell_size(statistics: CellStatistics, target: CellCountTarget) -> float:
    """Return the target cell size, or the current mean while splits are still adding cells."""
    min_cell_count = compute_cell_count(target.row_count, MIN_NLIST_FACTOR, current_nlist=2)
    cell_count = max(int(statistics.is_active.sum()), min_cell_count)
    return max(target.records_per_cell, target.row_count / cell_count, 1)


def _is_oversized(statistics: CellStatistics, target: CellCountTarget) -> BoolArray:
    """Return, for each cell, whether it has too many records or too many entries."""
    typical_size = _get_typical_cell_size(statistics, target)
    mean_list_size = statistics.entry_counts.sum() / int(statistics.is_active.sum())
    has_changed = needs_recentering(statistics)
    record_ratios = np.where(has_changed, SPLIT_RECORD_RATIO, UNCHANGED_SPLIT_RATIO)
    entry_ratios = np.where(has_changed, SPLIT_ENTRY_RATIO, UNCHANGED_SPLIT_RATIO)
    has_excess_records = statistics.record_counts > record_ratios * typical_size
    has_excess_entries = statistics.entry_counts > entry_ratios * max(mean_list_size, typical_size)
    has_records_to_split = statistics.record_counts > typical_size / 2
    return has_excess_records | (has_excess_entries & has_records_to_split)


def _select_cells(
    is_candidate: BoolArray, sort_keys: NDArray[np.generic], costs: Int64Array, work_budget: int
) -> Int32Array:
    """Return candidates by ascending `sort_keys`, up to the first that exhausts `work_budget`."""
    cells = np.flatnonzero(is_candidate)
    max_cell_count = work_budget // WORK_PER_CELL
    if len(cells) > max_cell_count:
        cells = cells[np.argpartition(sort_keys[cells], max_cell_count)[: max_cell_count + 1]]
    cells = cells[np.argsort(sort_keys[cells], kind="stable")]
    cumulative_costs = np.cumsum(costs[cells] + WORK_PER_CELL)
    selected_count = np.searchsorted(cumulative_costs, work_budget) + 1
    return cells[:selected_count].astype(np.int32)


def _plan_splits(
    statistics: CellStatistics, target: CellCountTarget, is_candidate: BoolArray, work_budget: int
) -> RebalancePlan:
    """Plan to split the largest candidates into cells of the target size."""
    cells = _select_cells(
        is_candidate & is_splittable(statistics),
        -statistics.record_counts,
        statistics.entry_counts,
        work_budget,
    )
    child_counts = np.round(statistics.record_counts[cells] / max(target.records_per_cell, 1))
    child_counts = np.clip(child_counts, 2, MAX_SPLIT_CHILDREN)
    return RebalancePlan(split_cells=cells, child_counts=child_counts.astype(np.int32))


def _plan_merges(
    statistics: CellStatistics, is_candidate: BoolArray, work_budget: int, max_cell_count: int
) -> RebalancePlan:
    """Plan to merge up to `max_cell_count` of the smallest candidates."""
    cells = _select_cells(
        is_candidate & statistics.is_active,
        statistics.record_counts,
        statistics.entry_counts,
        work_budget,
    )
    return RebalancePlan(merge_cells=cells[:max_cell_count])


def _plan_exchange(
    statistics: CellStatistics, target: CellCountTarget, work_budget: int
) -> RebalancePlan:
    """Plan to bisect the largest cells and merge as many of the smallest, which keeps `nlist`."""
    record_counts = statistics.record_counts
    target_size = target.records_per_cell
    is_large = record_counts > EXCHANGE_SPLIT_RATIO * target_size
    is_small = record_counts < EXCHANGE_MERGE_RATIO * target_size
    large_cells = _plan_splits(statistics, target, is_large, work_budget).split_cells
    small_cells = _plan_merges(statistics, is_small, work_budget, len(large_cells)).merge_cells
    large_cells = large_cells[: len(small_cells)]
    # A pair is exchanged only if one of its cells is outside the limits.
    is_oversized = record_counts[large_cells] > SPLIT_RECORD_RATIO * target_size
    is_nearly_empty = record_counts[small_cells] < MERGE_RECORD_RATIO * target_size
    is_exchanged = is_oversized | is_nearly_empty
    return RebalancePlan(
        split_cells=large_cells[is_exchanged],
        child_counts=np.full(is_exchanged.sum(), 2, np.int32),
        merge_cells=small_cells[is_exchanged],
    )


def _plan_cell_count_change(
    statistics: CellStatistics, target: CellCountTarget, work_budget: int
) -> RebalancePlan:
    """Plan splits or merges that move the cell count toward `target`, and never past it."""
    if missing_count := count_missing_cells(statistics, target):
        is_large = statistics.record_counts > target.records_per_cell
        plan = _plan_splits(statistics, target, is_large, work_budget)
        cumulative_added_counts = np.minimum(np.cumsum(plan.child_counts - 1), missing_count)
        added_counts = np.diff(cumulative_added_counts, prepend=0).astype(np.int32)
        is_split = added_counts > 0
        return RebalancePlan(plan.split_cells[is_split], added_counts[is_split] + 1)
    excess_count = int(statistics.is_active.sum()) - target.cell_count
    if excess_count > target.tolerance:
        return _plan_merges(statistics, statistics.is_active, work_budget, excess_count)
    return RebalancePlan()
