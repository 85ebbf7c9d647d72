"""Calibration: measuring the probe budget that reaches each recall target.

A *calibration* updates the exact neighbors of the sample queries and fits a new recall model. A
*validation* is cheaper: it keeps both, routes the queries again after rebalancing, and changes only
the budget multiplier. `recall_model` defines the probe budget and its factors.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import find_unique_rows
from shardivf.common.executor import WriterExecutor
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.calibration.drift_monitor import DriftMonitor, QueryDriftMonitor
from shardivf.ivf.calibration.evaluator import MIN_QUERY_COUNT, RecallEvaluator
from shardivf.ivf.calibration.ground_truth import (
    NEIGHBORS_PER_LEVEL,
    SAMPLE_QUERY_COUNT,
    GroundTruth,
    is_held_out,
)
from shardivf.ivf.calibration.query_log import QueryLog
from shardivf.ivf.calibration.recall_model import (
    REFERENCE_K,
    VALIDATION_RECALL,
    RecallModel,
    compute_budget_margin,
    get_initial_termination,
)
from shardivf.ivf.calibration.sample_query_results import SampleQueryResults
from shardivf.ivf.calibration.validation import ValidationSet
from shardivf.ivf.deltas import CalibrationDelta, ValidationDelta
from shardivf.ivf.index import IvfIndex
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.storage.record_reader import read_vectors
from shardivf.storage.record_store import RecordStore
from shardivf_workers.kernels.runtime.array_types import (
    Float32Matrix,
    Int32Array,
    Int32Tensor,
    Int64Array,
    Int64Matrix,
)
from shardivf_workers.kernels.search.rerank import RowColumns
from shardivf_workers.kernels.search.route import RoutingStatistics

# The limit on the drift margin of an inherited query budget ratio, which can otherwise be infinite.
MAX_INHERITED_MARGIN = 32.0
# About `SAMPLE_QUERY_COUNT` records are held out. This limits their number if the ids are skewed.
MAX_HELD_OUT_COUNT = 2 * SAMPLE_QUERY_COUNT


class HeldOutRecords(NamedTuple):
    vectors: Float32Matrix
    rows: Int64Array


class SampleQueries(NamedTuple):
    """The queries of one calibration, and the row of each, which is -1 for a user query."""

    vectors: Float32Matrix
    source_rows: Int64Array


class CalibrationSample(NamedTuple):
    """The input of one calibration.

    Attributes:
        neighbor_rows: The rows of each query's exact neighbors, in the order of
            `evaluator.neighbor_cells`. A neighbor that is missing or has changed is -1.
        addresses: The vector address of each row, or -1 if the row was free.
        drift_counters: The result of `DriftMonitor.copy_counters` at the time of the sample.
        row_count: The number of records at that time.
    """

    evaluator: RecallEvaluator
    neighbor_rows: Int64Matrix
    addresses: Int64Array
    drift_counters: DriftMonitor
    row_count: int


class Calibrator:
    """Calibrates and validates the indexes of one collection, on the maintenance thread.

    The ground truth is kept between calibrations, and only updated for the changed records.
    """

    def __init__(
        self,
        store: RecordStore,
        index_set: IvfIndexSet,
        writer: WriterExecutor,
        query_log: QueryLog,
        clock: Callable[[], float],
    ) -> None:
        self.query_drift_monitor = QueryDriftMonitor(query_log, clock)
        self._store = store
        self._index_set = index_set
        self._writer = writer
        self._query_log = query_log
        self._clock = clock
        self._ground_truth: GroundTruth | None = None
        self._validation_set: ValidationSet | None = None

    def calibrate_index(
        self, index: IvfIndex, thread_pool: ThreadPool, tune_termination: bool = False
    ) -> CalibrationSample:
        """Give `index` a new recall model, and return the sample on which it was measured."""
        start_time = self._clock()
        if self._ground_truth is None:
            self._ground_truth = GroundTruth(index.space, self._writer.record_heartbeat)
        sample = self._create_sample(index, self._ground_truth, thread_pool)
        recall_model = self._fit_recall_model(index, sample, tune_termination)
        baseline = SampleQueryResults(index.space, self._ground_truth)
        self._validation_set = _create_validation_set(recall_model, sample)
        delta = CalibrationDelta(
            recall_model=recall_model,
            routing_statistics=sample.evaluator.routing_statistics,
            baseline=baseline,
            row_count=sample.row_count,
            drift_counters=sample.drift_counters,
        )
        self._writer.run(partial(index.apply_delta, delta))
        self.query_drift_monitor.record_calibration(start_time)
        return sample

    def validate_model_if_due(self, index: IvfIndex, thread_pool: ThreadPool) -> None:
        """Adjust the budget multiplier of `index` if rebalancing has changed enough of it."""
        if not index.drift_monitor.needs_validation:
            return
        validation_set = self._validation_set
        budget_multiplier = 1.0
        if validation_set and validation_set.recall_model is index.recall_model:
            rows = validation_set.neighbor_rows
            addresses = validation_set.neighbor_addresses
            neighbor_cells = self._writer.run(partial(self._get_cells, index, rows, addresses))
            budget_multiplier = validation_set.measure_budget_multiplier(
                index, neighbor_cells, thread_pool
            )
        elif index.recall_model and _has_finite_budget(index.recall_model):
            # The model came from a checkpoint, which has no validation set.
            self.calibrate_index(index, thread_pool)
        self._writer.run(partial(index.apply_delta, ValidationDelta(budget_multiplier)))

    def update_addresses(
        self, rows: Int32Array, old_addresses: Int64Array, new_addresses: Int64Array
    ) -> None:
        """Record that the vectors of `rows` have moved in the log, and have not changed.

        This must run on the maintenance thread, because the state that it changes has no lock.
        """
        if not len(rows):
            return
        if self._ground_truth:
            known_addresses = self._ground_truth.addresses
            is_known = rows < len(known_addresses)
            known_rows = rows[is_known]
            is_current = known_addresses[known_rows] == old_addresses[is_known]
            known_addresses[known_rows[is_current]] = new_addresses[is_known][is_current]
        if self._validation_set:
            self._validation_set.update_addresses(old_addresses, new_addresses)

    def _fit_recall_model(
        self, index: IvfIndex, sample: CalibrationSample, tune_termination: bool
    ) -> RecallModel:
        evaluator = sample.evaluator
        recall = self._store.settings.recall
        if index.recall_model:
            termination = index.recall_model.termination
        else:
            termination = get_initial_termination(index.space.metric)
        if tune_termination and len(evaluator.queries) >= MIN_QUERY_COUNT:
            termination = evaluator.tune_termination(termination, recall)
        recall_model = evaluator.fit_recall_model(termination, recall)
        if evaluator.is_user_query.any():
            return recall_model
        return self._inherit_query_budget(recall_model, sample.row_count)

    def _inherit_query_budget(self, recall_model: RecallModel, row_count: int) -> RecallModel:
        """Scale a model that was measured without user queries by the last `query_budget_ratio`.

        User queries are not stored, so after reopening only that ratio says what budget they need.
        Writes since it was measured may have deleted their neighbors, so the drift margin applies.
        The margins multiply until new queries are measured, which costs speed and not recall.
        """
        active_index = self._index_set.active
        if active_index is None or active_index.recall_model is None:
            return recall_model
        query_budget_ratio = active_index.recall_model.query_budget_ratio
        if query_budget_ratio is None:
            return recall_model
        drift_ratio = active_index.drift_monitor.get_drift_ratio(row_count)
        budget_margin = compute_budget_margin(
            budget_multiplier=1.0, drift_ratio=drift_ratio, unvalidated_fraction=0.0
        )
        budget_margin = min(budget_margin, MAX_INHERITED_MARGIN)
        return recall_model.scale_for_queries(query_budget_ratio * budget_margin)

    def _create_sample(
        self, index: IvfIndex, ground_truth: GroundTruth, thread_pool: ThreadPool
    ) -> CalibrationSample:
        space = index.space
        columns, drift_counters = self._writer.run(
            partial(self._copy_columns_and_drift_counters, index)
        )
        ids, addresses = columns
        queries, source_rows = self._collect_queries(ids, addresses, space.dim)
        ground_truth.update_neighbors(queries, source_rows, ids, addresses, thread_pool)
        neighbors_per_query = ground_truth.heaps.rows.shape[1] * NEIGHBORS_PER_LEVEL
        neighbor_rows = ground_truth.get_neighbors().reshape(len(queries), neighbors_per_query)

        def get_cells_and_statistics() -> tuple[Int32Tensor, RoutingStatistics]:
            cells = self._get_cells(index, neighbor_rows, addresses[neighbor_rows])
            return cells, index.statistics.compute_routing_statistics(space.metric)

        neighbor_cells, statistics = self._writer.run(get_cells_and_statistics)
        is_missing = neighbor_cells[:, :, 0] < 0
        neighbor_rows[is_missing] = -1
        evaluator = RecallEvaluator(
            router=index.search_router,
            routing_statistics=statistics._replace(list_sizes=statistics.list_sizes.copy()),
            queries=queries,
            rotated_queries=space.rotate_vectors(queries),
            neighbor_cells=neighbor_cells,
            is_user_query=source_rows < 0,
            thread_pool=thread_pool,
            on_progress=self._writer.record_heartbeat,
        )
        row_count = int((ids >= 0).sum())
        return CalibrationSample(
            evaluator, neighbor_rows, ground_truth.addresses, drift_counters, row_count
        )

    def _copy_columns_and_drift_counters(self, index: IvfIndex) -> tuple[RowColumns, DriftMonitor]:
        """Return copies that describe the same state. This must run on the writer thread."""
        columns = self._store.table.columns
        copied_columns = RowColumns(columns.ids.copy(), columns.addresses.copy())
        return copied_columns, index.drift_monitor.copy_counters()

    def _collect_queries(self, ids: Int64Array, addresses: Int64Array, dim: int) -> SampleQueries:
        """Return the held-out records, followed by the user queries if there are enough."""
        held_out = sample_held_out_records(ids, addresses, dim)
        user_queries = self._query_log.capture_calibration_queries()
        if len(user_queries) < MIN_QUERY_COUNT:
            user_queries = held_out.vectors[:0]
        return SampleQueries(
            vectors=np.vstack([held_out.vectors, user_queries]),
            source_rows=np.concatenate([held_out.rows, np.full(len(user_queries), -1)]),
        )

    def _get_cells(self, index: IvfIndex, rows: Int64Matrix, addresses: Int64Matrix) -> Int32Tensor:
        """Return the cells of each of `rows`, with -1 for a row that has changed or is -1.

        `addresses` has the shape of `rows`, and holds their vector addresses at the time of the
        sample. A row has changed if it is free or has another address. This must run on the writer
        thread.
        """
        columns = self._store.table.columns
        is_unchanged = (columns.addresses[rows] == addresses) & (columns.ids[rows] >= 0)
        is_unchanged &= rows >= 0
        return np.where(is_unchanged[:, :, None], index.row_cells[rows], np.int32(-1))


def sample_held_out_records(ids: Int64Array, addresses: Int64Array, dim: int) -> HeldOutRecords:
    """Return the records that serve as sample queries, without duplicate vectors."""
    is_live = ids >= 0
    is_sampled = is_live & is_held_out(ids, int(is_live.sum()))
    rows = np.flatnonzero(is_sampled)[:MAX_HELD_OUT_COUNT]
    vectors = read_vectors(addresses[rows], dim)
    unique_indices = find_unique_rows(vectors)
    return HeldOutRecords(vectors[unique_indices], rows[unique_indices])


def _has_finite_budget(recall_model: RecallModel) -> bool:
    return recall_model.get_budget(REFERENCE_K, VALIDATION_RECALL) < math.inf


def _create_validation_set(
    recall_model: RecallModel, sample: CalibrationSample
) -> ValidationSet | None:
    if not _has_finite_budget(recall_model):
        return None
    rows = sample.neighbor_rows[sample.evaluator.get_tuning_indices(), :REFERENCE_K]
    evaluator = sample.evaluator.create_tuning_subset()
    return ValidationSet(recall_model, evaluator, rows, sample.addresses[rows])
