"""The tasks that choose `nlist_factor`, `copies` and the termination parameters."""

from dataclasses import replace
from functools import partial

import numpy as np

from shardivf.common.executor import WriterExecutor
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf import cost_model, rebalance_policy
from shardivf.ivf.calibration.calibrator import CalibrationSample, Calibrator
from shardivf.ivf.calibration.evaluator import MIN_QUERY_COUNT
from shardivf.ivf.calibration.ground_truth import NEIGHBORS_PER_LEVEL
from shardivf.ivf.calibration.recall_model import REFERENCE_K
from shardivf.ivf.cost_model import SearchCost
from shardivf.ivf.deltas import TuningDelta, TuningRestartDelta
from shardivf.ivf.index import IvfIndex
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.ivf.parameters import IndexParameters, TuningStage
from shardivf.maintenance.index_task import IndexTask
from shardivf.maintenance.retraining import RetrainingTask
from shardivf.maintenance.task import TaskContext
from shardivf.model.limits import MAX_COPIES
from shardivf.storage.record_store import RecordStore

# The number of random rows from which the list sizes with more copies are estimated.
SAMPLED_ROW_COUNT = 16_384
# Before a retraining, tuning restarts if `writes_since_tuning` exceeds this fraction of the rows.
MAX_UNTUNED_WRITE_FRACTION = 0.1


class TuningTask(IndexTask):
    """Calibrates, and tunes the parameters of one `TuningStage`."""

    name = "tuning"

    def __init__(
        self,
        stage: TuningStage,
        store: RecordStore,
        index_set: IvfIndexSet,
        writer: WriterExecutor,
        calibrator: Calibrator,
        retraining_task: RetrainingTask,
    ) -> None:
        super().__init__(index_set)
        self._stage = stage
        self._store = store
        self._writer = writer
        self._calibrator = calibrator
        self._retraining_task = retraining_task

    def is_due_for_index(self, index: IvfIndex, context: TaskContext) -> bool:
        is_current_stage = index.counters.tuning_stage == self._stage
        return is_current_stage and index.is_calibrated(self._store.table.row_count)

    def run_on_index(self, index: IvfIndex, context: TaskContext) -> None:
        is_retraining_due = self._retraining_task.needs_retraining(index)
        considered_write_count = 0
        if self._stage == TuningStage.NLIST:
            considered_write_count = index.counters.writes_since_tuning
        sample = self._calibrator.calibrate_index(index, context.thread_pool, tune_termination=True)

        parameters = index.parameters
        if self._can_choose_parameters(sample):
            costs = self._measure_costs_by_copies(index, sample, context.thread_pool)
            parameters = self._choose_parameters(index, costs, sample.row_count, is_retraining_due)
        delta = TuningDelta(parameters, self._stage, sample.row_count, considered_write_count)
        self._writer.run(partial(index.apply_delta, delta))

    def _can_choose_parameters(self, sample: CalibrationSample) -> bool:
        if self._stage == TuningStage.TERMINATION or self._store.settings.nlist is not None:
            return False
        return (
            len(sample.evaluator.queries) >= MIN_QUERY_COUNT
            and sample.row_count >= rebalance_policy.SMALL_INDEX_ROW_COUNT
            and bool(sample.evaluator.routing_statistics.list_sizes.any())
        )

    def _choose_parameters(
        self, index: IvfIndex, costs: list[SearchCost], row_count: int, is_retraining_due: bool
    ) -> IndexParameters:
        """`costs[i]` is the cost of a search in the current cells with `i + 1` copies."""
        fixed_copies = self._store.settings.fixed_copies
        current = index.parameters
        nlist_factor = current.nlist_factor
        if self._stage == TuningStage.NLIST:
            copies = fixed_copies or cost_model.choose_copies(costs, current.copies)
            cost = costs[min(copies, len(costs)) - 1]
            nlist_factor = cost_model.choose_nlist_factor(
                cost, row_count, index.nlist, nlist_factor, is_retraining_due
            )
        if fixed_copies:
            return replace(current, nlist_factor=nlist_factor)

        if nlist_factor != current.nlist_factor:
            # If this estimate for the new cells is right, the records are reassigned only once.
            costs = [
                cost_model.estimate_cost(cost, row_count, index.nlist, nlist_factor)
                for cost in costs
            ]
        copies = cost_model.choose_copies(costs, current.copies)
        return replace(current, copies=copies, nlist_factor=nlist_factor)

    def _measure_costs_by_copies(
        self, index: IvfIndex, sample: CalibrationSample, thread_pool: ThreadPool
    ) -> list[SearchCost]:
        assert index.recall_model is not None
        query_indices = sample.evaluator.get_tuning_indices()
        neighbor_rows = sample.neighbor_rows[query_indices, :NEIGHBORS_PER_LEVEL].copy()
        neighbor_rows[:, REFERENCE_K:] = -1
        live_rows = np.flatnonzero(sample.addresses >= 0)
        sampled_rows = np.random.default_rng(0).permutation(live_rows)[:SAMPLED_ROW_COUNT]

        rows = np.union1d(sampled_rows, neighbor_rows[neighbor_rows >= 0])
        assignments = index.cell_set.assign_records(sample.addresses[rows], MAX_COPIES, thread_pool)
        neighbor_cells = assignments.cells[np.searchsorted(rows, neighbor_rows)]
        neighbor_cells[neighbor_rows < 0] = -1
        return sample.evaluator.create_tuning_subset().measure_costs_by_copies(
            index.recall_model.termination,
            self._store.settings.recall,
            neighbor_cells,
            assignments.cells[np.searchsorted(rows, sampled_rows)],
            index.statistics.record_counts.copy(),
        )


class TuningRestartTask(IndexTask):
    """Restarts tuning before a retraining, so that it does not train an outdated `nlist`."""

    name = "tuning_restart"

    def __init__(
        self,
        store: RecordStore,
        index_set: IvfIndexSet,
        writer: WriterExecutor,
        retraining_task: RetrainingTask,
    ) -> None:
        super().__init__(index_set)
        self._store = store
        self._writer = writer
        self._retraining_task = retraining_task

    def is_due_for_index(self, index: IvfIndex, context: TaskContext) -> bool:
        max_write_count = MAX_UNTUNED_WRITE_FRACTION * self._store.table.row_count
        is_outdated = index.counters.writes_since_tuning > max_write_count
        return is_outdated and self._retraining_task.is_due_for_index(index, context)

    def run_on_index(self, index: IvfIndex, context: TaskContext) -> None:
        self._writer.run(partial(index.apply_delta, TuningRestartDelta()))
