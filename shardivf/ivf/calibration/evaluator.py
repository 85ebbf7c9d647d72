"""Measurement of recall by routing alone: a neighbor is found if one of its cells is probed."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import concatenate_columns
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf import kmeans
from shardivf.ivf.calibration.ground_truth import NEIGHBORS_PER_LEVEL
from shardivf.ivf.calibration.miss_rates import (
    LEVELS_BY_K,
    compute_mean_miss_rates,
    compute_miss_rate_bounds,
    compute_miss_rates,
    count_neighbors_by_k,
)
from shardivf.ivf.calibration.recall_model import (
    CALIBRATED_KS,
    MAX_QUERY_BUDGET_RATIO,
    MISS_RATE_EPSILON,
    REFERENCE_K,
    RecallModel,
    TerminationParameters,
    create_probe_parameters,
    interpolate_at_miss_rate,
)
from shardivf.ivf.calibration.termination_tuning import minimize_cost
from shardivf.ivf.cost_model import SearchCost
from shardivf.ivf.router import Router
from shardivf_workers.kernels.index.ground_truth import mark_probed_neighbors
from shardivf_workers.kernels.runtime.array_types import (
    BoolArray,
    BoolMatrix,
    Float32Matrix,
    Float64Array,
    Float64Matrix,
    Int32Matrix,
    Int32Tensor,
    Int64Array,
)
from shardivf_workers.kernels.search.route import (
    PROBE_COST_ENTRIES,
    ProbeParameters,
    RoutingStatistics,
)

# With fewer sample queries, no miss rates are measured.
MIN_QUERY_COUNT = 32
# The number of queries on which parameters are tuned.
TUNING_QUERY_COUNT = 768
# Costs are compared at a recall target of at most this value.
MAX_TUNING_RECALL = 0.99
# One query in this many is evaluated at every budget, and the others only while they have misses.
ALWAYS_EVALUATED_STRIDE = 8
# Above this `initial_nprobe`, only a miss at sampling level 0 keeps one of the others evaluated.
EXPENSIVE_NPROBE = 192
# Budgets stop growing at this fraction of all entries, where a full scan is about as fast.
MAX_SCANNED_FRACTION = 0.6
# They also stop when the miss rate bound is below this for every k up to `MAX_CONVERGENCE_K`.
CONVERGED_MISS_RATE = 0.004
MAX_CONVERGENCE_K = 1024

_REFERENCE_K_INDEX = CALIBRATED_KS.index(REFERENCE_K)


class EvaluationResult(NamedTuple):
    """The routing outcome of each query. `is_found` has one column per neighbor."""

    is_found: BoolMatrix
    entry_counts: Int64Array
    probe_counts: Int64Array
    centroid_counts: Int64Array
    nearest_distances: Float64Array


class _BudgetMeasurement(NamedTuple):
    """The mean cost at one budget, and the miss rates by query and k."""

    budget: float
    initial_nprobe: int
    cost: SearchCost
    miss_rates: Float64Matrix


@dataclass(frozen=True)
class RecallEvaluator:
    """Routes sample queries with known neighbors. The router must not change during a call.

    Attributes:
        neighbor_cells: The cells of each query's neighbors, padded with -1. The shape is
            (query_count, neighbor_count, copies), and the neighbors are ordered by sampling level.
        is_user_query: Whether each query came from a search, and is not a held-out record.
        on_progress: Called before each chunk of queries, possibly from a pool thread.
    """

    router: Router
    routing_statistics: RoutingStatistics
    queries: Float32Matrix
    rotated_queries: Float32Matrix
    neighbor_cells: Int32Tensor
    is_user_query: BoolArray
    thread_pool: ThreadPool
    on_progress: Callable[[], None]

    @property
    def nlist(self) -> int:
        return self.router.level.centroid_count

    @property
    def _entry_count(self) -> float:
        return float(self.routing_statistics.list_sizes.sum())

    def evaluate_probes(self, parameters: ProbeParameters) -> EvaluationResult:
        """Route every query with `parameters`, and determine which neighbors it would find."""
        list_sizes = self.routing_statistics.list_sizes

        def evaluate_chunk(chunk: slice) -> EvaluationResult:
            self.on_progress()
            routing = self.router.route_vectors(
                self.queries[chunk],
                self.rotated_queries[chunk],
                self.routing_statistics,
                parameters,
            )
            probes = routing.probes
            neighbor_cells = self.neighbor_cells[chunk]
            is_found = np.empty(neighbor_cells.shape[:2], bool)
            mark_probed_neighbors(probes, len(list_sizes), neighbor_cells, is_found)
            return EvaluationResult(
                is_found=is_found,
                entry_counts=np.add.reduceat(list_sizes[probes.cells], probes.offsets[:-1]),
                probe_counts=np.diff(probes.offsets),
                centroid_counts=routing.comparison_counts,
                nearest_distances=routing.nearest_distances,
            )

        results = self.thread_pool.map_slices(
            evaluate_chunk, len(self.queries), min_size=32, max_size=256
        )
        return concatenate_columns(results)

    def fit_recall_model(self, termination: TerminationParameters, recall: float) -> RecallModel:
        """Measure miss rates at growing budgets, and at the budget for the default `recall`."""
        mean_list_size = self._entry_count / self.nlist
        model = RecallModel(termination, math.inf, mean_list_size, [], [], [], [])
        if len(self.queries) < MIN_QUERY_COUNT:
            return model
        threshold = self._measure_out_of_distribution_threshold(termination)
        model = model._replace(out_of_distribution_threshold=threshold)
        record_bounds = []
        for measurement in self._sweep_budgets(termination, threshold, ALWAYS_EVALUATED_STRIDE):
            miss_rates = measurement.miss_rates
            record_bounds.append(compute_miss_rate_bounds(miss_rates[~self.is_user_query]).tolist())
            self._insert_budget(model, measurement.budget, measurement.initial_nprobe, miss_rates)
            bounds = model.miss_rate_bounds[-1][: CALIBRATED_KS.index(MAX_CONVERGENCE_K) + 1]
            if max(bounds) < CONVERGED_MISS_RATE:
                break
        budget = model.get_budget(REFERENCE_K, recall)
        if self.is_user_query.any():
            record_model = model._replace(miss_rate_bounds=record_bounds)
            record_budget = record_model.get_budget(REFERENCE_K, recall)
            ratio = budget / record_budget if record_budget < math.inf else 1.0
            model = model._replace(query_budget_ratio=min(max(ratio, 1.0), MAX_QUERY_BUDGET_RATIO))
        # The number of coarse clusters searched is an integer, so the miss rate is not smooth
        # between budgets. The interpolated budget is therefore measured too.
        if budget < math.inf and budget not in model.budgets:
            parameters = model.get_probe_parameters(budget, mean_list_size, self.nlist)
            has_neighbor = self.neighbor_cells[:, :, 0] >= 0
            is_missed = has_neighbor & ~self.evaluate_probes(parameters).is_found
            miss_rates = compute_miss_rates(is_missed, count_neighbors_by_k(has_neighbor))
            self._insert_budget(model, budget, parameters.initial_nprobe, miss_rates)
        return model

    def _insert_budget(
        self, model: RecallModel, budget: float, initial_nprobe: int, miss_rates: Float64Matrix
    ) -> None:
        """Insert one measurement into the lists of `model`.

        The bounds cover both records and users' queries. The mean is that of users' queries if
        there are any.
        """
        record_rates = miss_rates[~self.is_user_query]
        user_rates = miss_rates[self.is_user_query]
        mean_rates = compute_mean_miss_rates(user_rates if len(user_rates) else record_rates)
        group_bounds = [
            compute_miss_rate_bounds(rates) for rates in (record_rates, user_rates) if len(rates)
        ]
        index = bisect.bisect(model.budgets, budget)
        model.budgets.insert(index, budget)
        model.initial_nprobes.insert(index, initial_nprobe)
        model.miss_rates.insert(index, float(mean_rates[_REFERENCE_K_INDEX]))
        model.miss_rate_bounds.insert(index, np.max(group_bounds, axis=0).tolist())

    def tune_termination(
        self, termination: TerminationParameters, recall: float
    ) -> TerminationParameters:
        """Return the parameters near `termination` that reach `recall` at the lowest cost."""
        evaluator = self.create_tuning_subset()

        def measure_total_cost(candidate: TerminationParameters) -> float:
            return evaluator.measure_cost(candidate, recall).total

        has_coarse_clusters = self.nlist > kmeans.MAX_FLAT_CELL_COUNT
        return minimize_cost(measure_total_cost, termination, has_coarse_clusters)

    def get_tuning_indices(self) -> Int64Array:
        """Return the indices of up to `TUNING_QUERY_COUNT` queries, with users' queries first."""
        return np.argsort(~self.is_user_query, kind="stable")[:TUNING_QUERY_COUNT]

    def create_tuning_subset(self) -> RecallEvaluator:
        """Return an evaluator of the tuning queries, with only their level-0 neighbors."""
        neighbor_cells = self.neighbor_cells[:, :NEIGHBORS_PER_LEVEL]
        return self._select_queries(self.get_tuning_indices(), neighbor_cells)

    def _select_queries(
        self, query_indices: Int64Array, neighbor_cells: Int32Tensor
    ) -> RecallEvaluator:
        return replace(
            self,
            queries=self.queries[query_indices],
            rotated_queries=self.rotated_queries[query_indices],
            neighbor_cells=np.ascontiguousarray(neighbor_cells[query_indices]),
            is_user_query=self.is_user_query[query_indices],
        )

    def measure_cost(self, termination: TerminationParameters, recall: float) -> SearchCost:
        """Return the mean cost of reaching `recall` at `REFERENCE_K`.

        If no budget reaches it, the result is a penalty that grows with the last miss rate.
        """
        max_miss_rate = 1 - min(recall, MAX_TUNING_RECALL)
        miss_rate = 1.0
        miss_rates = []
        costs = []
        for measurement in self._sweep_budgets(termination, math.inf, always_evaluated_stride=1):
            mean_rates = compute_mean_miss_rates(measurement.miss_rates)
            miss_rate = mean_rates[_REFERENCE_K_INDEX] + MISS_RATE_EPSILON
            miss_rates.append(miss_rate)
            costs.append(measurement.cost)
            if miss_rate <= max_miss_rate:
                # Each component is interpolated logarithmically, and so must be positive.
                cost_components = np.array(costs).T + 1e-9
                return SearchCost._make(
                    interpolate_at_miss_rate(np.array(miss_rates), values, max_miss_rate)
                    for values in cost_components
                )
        entry_count = self._entry_count * MAX_SCANNED_FRACTION * (1 + miss_rate)
        return SearchCost(entry_count, self.nlist, self.nlist)

    def measure_costs_by_copies(
        self,
        termination: TerminationParameters,
        recall: float,
        neighbor_cells: Int32Tensor,
        sampled_row_cells: Int32Matrix,
        record_counts: Int64Array,
    ) -> list[SearchCost]:
        """Return the costs with 1, 2, ... copies, ending at the first that exceeds the previous.

        `neighbor_cells` and `sampled_row_cells` hold the cells that the neighbors and some random
        records would have with the maximum number of copies. List sizes are extrapolated from the
        latter and from `record_counts`, the number of records whose nearest cell each cell is.
        """
        costs = []
        for copies in range(1, neighbor_cells.shape[2] + 1):
            extra_cells = sampled_row_cells[:, 1:copies]
            sampled_sizes = np.bincount(extra_cells[extra_cells >= 0], minlength=len(record_counts))
            list_sizes = record_counts + sampled_sizes * record_counts.sum() // len(extra_cells)
            current = self.routing_statistics
            list_size_cap = current.list_size_cap * list_sizes.sum() // current.list_sizes.sum()
            statistics = current._replace(list_sizes=list_sizes, list_size_cap=int(list_size_cap))
            evaluator = replace(
                self,
                routing_statistics=statistics,
                neighbor_cells=np.ascontiguousarray(neighbor_cells[:, :, :copies]),
            )
            costs.append(evaluator.measure_cost(termination, recall))
            if copies > 1 and costs[-1].total > costs[-2].total:
                break
        return costs

    def _measure_out_of_distribution_threshold(self, termination: TerminationParameters) -> float:
        """Return the 99th percentile of the queries' distances to their nearest cells."""
        parameters = create_probe_parameters(
            termination, math.inf, budget=0.0, initial_nprobe=2, nlist=self.nlist
        )
        return float(np.quantile(self.evaluate_probes(parameters).nearest_distances, 0.99))

    def _sweep_budgets(
        self,
        termination: TerminationParameters,
        out_of_distribution_threshold: float,
        always_evaluated_stride: int,
    ) -> Iterator[_BudgetMeasurement]:
        """Measure at growing budgets, from the cost of one cell up to `MAX_SCANNED_FRACTION`.

        A query that has found all its neighbors is assumed to find them at larger budgets too.
        Costs come from every `always_evaluated_stride`-th query, which is an unbiased sample.
        """
        entry_count = self._entry_count
        has_neighbor = self.neighbor_cells[:, :, 0] >= 0
        neighbor_counts = count_neighbors_by_k(has_neighbor)
        is_missed = has_neighbor.copy()
        is_always_evaluated = np.arange(len(has_neighbor)) % always_evaluated_stride == 0
        budget = entry_count / self.nlist + PROBE_COST_ENTRIES
        initial_nprobe = 4
        scanned_count = 0.0
        is_expensive = False
        # The second condition ends the sweep if some cells are unreachable at any budget.
        while scanned_count < MAX_SCANNED_FRACTION * entry_count and budget < 1e12 * entry_count:
            if initial_nprobe > EXPENSIVE_NPROBE:
                is_expensive = True
            relevant_misses = is_missed[:, :NEIGHBORS_PER_LEVEL] if is_expensive else is_missed
            query_indices = np.flatnonzero(is_always_evaluated | relevant_misses.any(axis=1))
            parameters = create_probe_parameters(
                termination, out_of_distribution_threshold, budget, initial_nprobe, self.nlist
            )
            evaluator = self._select_queries(query_indices, self.neighbor_cells)
            result = evaluator.evaluate_probes(parameters)
            is_missed[query_indices] = has_neighbor[query_indices] & ~result.is_found
            miss_rates = compute_miss_rates(is_missed, neighbor_counts)
            if is_expensive:
                # The misses of skipped queries at the higher sampling levels are out of date.
                miss_rates[np.ix_(~is_always_evaluated, LEVELS_BY_K > 0)] = np.nan
            is_cost_sample = is_always_evaluated[query_indices]
            probe_counts = result.probe_counts[is_cost_sample]
            cost = SearchCost(
                entry_count=float(result.entry_counts[is_cost_sample].mean()),
                probe_count=float(probe_counts.mean()),
                centroid_count=float(result.centroid_counts[is_cost_sample].mean()),
            )
            yield _BudgetMeasurement(budget, initial_nprobe, cost, miss_rates)
            # The budget grows faster while it has little effect on the scanned entries.
            budget *= 2 if cost.entry_count > 1.2 * scanned_count else 4
            # The first routing pass at the next budget should suffice for most queries.
            initial_nprobe = min(math.ceil(1.6 * np.quantile(probe_counts, 0.85)) + 3, self.nlist)
            scanned_count = cost.entry_count
