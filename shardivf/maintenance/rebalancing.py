"""The tasks that change a few cells at a time, and the one that trains the routers after them."""

from abc import abstractmethod
from functools import partial

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.common.executor import WriterExecutor
from shardivf.common.publisher import Publisher
from shardivf.common.thread_pool import ThreadPool
from shardivf.errors import CorruptionError
from shardivf.ivf import rebalance_policy
from shardivf.ivf.assignment import create_routers
from shardivf.ivf.calibration.calibrator import Calibrator
from shardivf.ivf.deltas import DriftCheckDelta, RouterDelta
from shardivf.ivf.index import IvfIndex
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.ivf.parameters import get_max_reassignment_budget
from shardivf.ivf.rebalance_policy import CellCountTarget, RebalancePlan
from shardivf.ivf.rebalancer import CentroidUpdate, Rebalancer
from shardivf.maintenance.calibration import CalibrationTask
from shardivf.maintenance.checkpointing import CheckpointTask
from shardivf.maintenance.config import MaintenanceConfig
from shardivf.maintenance.index_task import IndexTask, get_step_row_count
from shardivf.maintenance.retraining import RetrainingTask
from shardivf.maintenance.task import Priority, TaskContext
from shardivf.storage.record_store import RecordStore

# A drift check is due when this fraction of the records is in cells with many unverified updates.
DRIFT_CHECK_ROW_FRACTIONS = {Priority.WRITE_STALL: 0.2, Priority.HIGH: 0.05}
# The reassignment score above which a cell is reassigned at low priority.
LOW_PRIORITY_MIN_SCORE = 1.0
# The same at idle priority, above `max_refined_row_count`. In a smaller index, it is zero.
IDLE_PRIORITY_MIN_SCORE = 0.2
# The fraction of the reassignment budget that refinement may spend. Most data converges within
# it, and some never does.
REFINEMENT_BUDGET_FRACTION = 0.5
# The routers are trained again when this fraction of the centroids has changed,
ROUTER_TRAINING_FRACTIONS = {Priority.HIGH: 0.6, Priority.LOW: 0.6, Priority.IDLE: 0.05}
# plus this many centroids.
TOLERATED_CENTROID_CHANGE_COUNT = 2


class RebalanceExecutor:
    """Executes the plans of all the rebalancing tasks."""

    def __init__(
        self,
        store: RecordStore,
        publisher: Publisher,
        writer: WriterExecutor,
        calibrator: Calibrator,
        checkpoint_task: CheckpointTask,
        config: MaintenanceConfig,
    ) -> None:
        self._store = store
        self._publisher = publisher
        self._writer = writer
        self._calibrator = calibrator
        self._checkpoint_task = checkpoint_task
        self._config = config

    def execute_plan(
        self, index: IvfIndex, plan: RebalancePlan, is_nlist_fixed: bool, thread_pool: ThreadPool
    ) -> None:
        """Apply `plan` on the writer thread, and then validate recall if that is due."""
        initial_budget = index.counters.reassignment_budget
        self._writer.run(partial(self.apply_plan, index, plan, is_nlist_fixed, thread_pool))
        self._calibrator.validate_model_if_due(index, thread_pool)
        spent_budget = max(initial_budget - index.counters.reassignment_budget, 0)
        self._checkpoint_task.record_assigned_rows(spent_budget)

    def apply_plan(
        self, index: IvfIndex, plan: RebalancePlan, is_nlist_fixed: bool, thread_pool: ThreadPool
    ) -> None:
        """Compute and apply the deltas of `plan`. This must run on the writer thread."""
        rebalancer = Rebalancer(index, self._store.table, thread_pool)
        if len(plan.drift_check_cells):
            drifted_cells = rebalancer.detect_centroid_drift(plan.drift_check_cells)
            index.apply_delta(DriftCheckDelta(plan.drift_check_cells, centered_cells=NO_ROWS))
            plan = RebalancePlan(recenter_cells=drifted_cells)
        elif len(plan.recenter_cells) and not self._should_refine(index):
            drifted_cells = rebalancer.detect_centroid_drift(plan.recenter_cells)
            centered_cells = np.setdiff1d(plan.recenter_cells, drifted_cells)
            index.apply_delta(DriftCheckDelta(plan.recenter_cells, centered_cells))
            plan = plan._replace(recenter_cells=drifted_cells)
        if plan.is_empty:
            return
        update = rebalancer.compute_centroid_update(plan, is_nlist_fixed)
        index.apply_delta(rebalancer.compute_attempt_delta(plan, update))
        self._apply_centroid_update(index, rebalancer, update)

    def _apply_centroid_update(
        self, index: IvfIndex, rebalancer: Rebalancer, update: CentroidUpdate
    ) -> None:
        with self._publisher.fail_stop_on_error():
            staged = index.stage_centroids(
                update.removed_cells,
                update.moved_cells,
                update.moved_centroids,
                update.child_centroids,
            )
            try:
                delta = rebalancer.compute_rebalance_delta(update, staged)
            except CorruptionError as error:
                index.roll_back_centroids(staged)
                corruption = error
            else:
                index.apply_delta(delta)
                return
        # This is raised outside the block, so that one corrupt record does not stop the index.
        raise corruption

    def _should_refine(self, index: IvfIndex) -> bool:
        """Return whether to recenter cells even for a shift that may be sampling noise.

        That reduces the entries that a search scans by about 10%, but converges slowly.
        """
        row_count = self._store.table.row_count
        if row_count > self._config.max_refined_row_count:
            return False
        reserved_budget = (1 - REFINEMENT_BUDGET_FRACTION) * get_max_reassignment_budget(row_count)
        return index.counters.reassignment_budget > reserved_budget


class _RebalanceTask(IndexTask):
    """A task that is due when its policy returns a plan."""

    name = "rebalance"

    def __init__(self, index_set: IvfIndexSet, executor: RebalanceExecutor) -> None:
        super().__init__(index_set)
        self._executor = executor

    @abstractmethod
    def create_plan(
        self, index: IvfIndex, target: CellCountTarget, context: TaskContext
    ) -> RebalancePlan | None: ...

    def is_due_for_index(self, index: IvfIndex, context: TaskContext) -> bool:
        target = self._index_set.get_cell_count_target(index)
        return self.create_plan(index, target, context) is not None

    def run_on_index(self, index: IvfIndex, context: TaskContext) -> None:
        target = self._index_set.get_cell_count_target(index)
        plan = self.create_plan(index, target, context)
        # A write since `is_due` can have left nothing to do.
        if plan is not None:
            self._executor.execute_plan(index, plan, target.is_fixed, context.thread_pool)


class _UrgentRebalanceTask(_RebalanceTask):
    """A task of priority `WRITE_STALL` or `HIGH`."""

    def __init__(
        self,
        index_set: IvfIndexSet,
        executor: RebalanceExecutor,
        calibration_task: CalibrationTask,
        retraining_task: RetrainingTask,
    ) -> None:
        super().__init__(index_set, executor)
        self._calibration_task = calibration_task
        self._retraining_task = retraining_task

    def is_due_for_index(self, index: IvfIndex, context: TaskContext) -> bool:
        # Unless writers are waiting, a calibration goes first, and so does a retraining, which
        # would discard the rebalanced cells.
        if context.priority == Priority.HIGH and (
            self._calibration_task.is_stale(index, Priority.HIGH)
            or self._retraining_task.is_due_for_index(index, context)
        ):
            return False
        return super().is_due_for_index(index, context)


class RequiredRebalanceTask(_UrgentRebalanceTask):
    """Splits oversized cells and merges nearly empty ones."""

    def create_plan(
        self, index: IvfIndex, target: CellCountTarget, context: TaskContext
    ) -> RebalancePlan | None:
        if not index.can_rebalance(target):
            return None
        is_write_stall = context.priority == Priority.WRITE_STALL
        if is_write_stall and not rebalance_policy.has_split_backlog(index.statistics, target):
            return None
        row_count = get_step_row_count(index, context)
        return rebalance_policy.plan_required_rebalance(index.statistics, target, row_count)


class DriftCheckTask(_UrgentRebalanceTask):
    """Recenters those of the frequently updated cells whose mean has moved."""

    def create_plan(
        self, index: IvfIndex, target: CellCountTarget, context: TaskContext
    ) -> RebalancePlan | None:
        if not index.can_rebalance(target):
            return None
        return rebalance_policy.plan_drift_check(
            index.statistics,
            target,
            get_step_row_count(index, context),
            DRIFT_CHECK_ROW_FRACTIONS[context.priority],
        )


class OptionalRebalanceTask(_RebalanceTask):
    """Moves the cell count toward its target, and recenters updated cells."""

    def create_plan(
        self, index: IvfIndex, target: CellCountTarget, context: TaskContext
    ) -> RebalancePlan | None:
        if not index.can_rebalance(target):
            return None
        row_count = get_step_row_count(index, context)
        return rebalance_policy.plan_optional_rebalance(index.statistics, target, row_count)


class ReassignmentTask(_RebalanceTask):
    """Assigns the records of a cell again after its neighbors or `copies` have changed."""

    def __init__(
        self, index_set: IvfIndexSet, executor: RebalanceExecutor, config: MaintenanceConfig
    ) -> None:
        super().__init__(index_set, executor)
        self._config = config

    def create_plan(
        self, index: IvfIndex, target: CellCountTarget, context: TaskContext
    ) -> RebalancePlan | None:
        if context.priority == Priority.LOW:
            min_score = LOW_PRIORITY_MIN_SCORE
        elif target.row_count > self._config.max_refined_row_count:
            min_score = IDLE_PRIORITY_MIN_SCORE
        else:
            min_score = 0.0
        row_count = get_step_row_count(index, context)
        return rebalance_policy.plan_reassignment(index.statistics, min_score, row_count)


class RouterTrainingTask(IndexTask):
    """Trains the coarse level of the routers again after many centroids have changed."""

    name = "router_training"

    def __init__(
        self,
        store: RecordStore,
        index_set: IvfIndexSet,
        writer: WriterExecutor,
        calibrator: Calibrator,
    ) -> None:
        super().__init__(index_set)
        self._store = store
        self._writer = writer
        self._calibrator = calibrator

    def is_due_for_index(self, index: IvfIndex, context: TaskContext) -> bool:
        max_changes = ROUTER_TRAINING_FRACTIONS[context.priority] * index.nlist
        return index.counters.centroid_changes > max_changes + TOLERATED_CENTROID_CHANGE_COUNT

    def run_on_index(self, index: IvfIndex, context: TaskContext) -> None:
        routers = create_routers(
            index.space, index.get_centroids(), context.thread_pool, index.active_cells
        )
        self._writer.run(
            partial(index.apply_delta, RouterDelta(routers, self._store.table.row_count))
        )
        self._calibrator.validate_model_if_due(index, context.thread_pool)
