"""Running one plan on one of the three executors, and applying its probe check."""

import numpy as np

from shardivf.common.read_budget import ReadBudget
from shardivf.query.cost_estimates import SECONDS_PER_ROUND
from shardivf.query.exact_search import search_exact
from shardivf.query.fused_search import ProbeCallback, prepare_fused_search, search_fused
from shardivf.query.plans import ProbeCheck, SearchPlan
from shardivf.query.result_buffer import SearchResults
from shardivf.query.sharded_search import get_parallelism, search_shards
from shardivf.query.view import CollectionView
from shardivf_workers.kernels.runtime.array_types import Int64Array, ReadOnlyVectors
from shardivf_workers.kernels.search.probe_convergence import compute_next_nprobes
from shardivf_workers.kernels.search.result_filters import keep_matching_hits
from shardivf_workers.kernels.search.scan_types import Probes


def execute_plan(
    view: CollectionView,
    plan: SearchPlan,
    queries: ReadOnlyVectors,
    budget: ReadBudget,
    on_probed: ProbeCallback | None = None,
) -> SearchResults:
    """Return `plan.fetch_count` columns of hits, without applying the plan's check."""
    if plan.scan is None:
        return search_exact(view, plan, queries, budget)
    query_count = len(queries)
    if query_count <= plan.max_fused_queries:
        fused_search = plan.fused_search or prepare_fused_search(view, plan, budget)
        if fused_search:
            budget.charge_seconds(SECONDS_PER_ROUND + query_count * plan.seconds_per_query, True)
            return search_fused(fused_search, queries, plan.fetch_count, on_probed)
    seconds = query_count * plan.seconds_per_query / get_parallelism(view, plan.scan, query_count)
    budget.charge_seconds(SECONDS_PER_ROUND + seconds, is_per_query=True)
    return search_shards(view, plan, queries, budget, on_probed)


def execute_and_check_plan(
    view: CollectionView, plan: SearchPlan, queries: ReadOnlyVectors, budget: ReadBudget
) -> tuple[SearchResults, Int64Array | None]:
    """Execute a plan that has a probe check.

    Returns the results and the next nprobe of each query, which is 0 for a query that passed. The
    second is None if all passed.
    """
    if plan.check is ProbeCheck.CONVERGENCE:
        return _execute_with_convergence_check(view, plan, queries, budget)
    results = execute_plan(view, plan, queries, budget)
    if plan.check is ProbeCheck.SELECTIVITY:
        assert plan.match_bitmap is not None
        failed_count = keep_matching_hits(
            results.ids,
            results.distances,
            results.counts,
            view.table.id_slots,
            view.table.columns.ids,
            plan.match_bitmap,
            plan.required_hit_count,
        )
    else:
        failed_count = int(np.count_nonzero(results.counts < plan.required_hit_count))
    if not failed_count:
        return results, None
    return results, np.where(results.counts < plan.required_hit_count, plan.retry_nprobe, 0)


def _execute_with_convergence_check(
    view: CollectionView, plan: SearchPlan, queries: ReadOnlyVectors, budget: ReadBudget
) -> tuple[SearchResults, Int64Array | None]:
    index = view.ivf_index
    convergence = plan.convergence
    assert index is not None
    assert convergence is not None
    next_nprobes = np.empty(len(queries), np.int64)

    def check_convergence(first_query: int, probes: Probes, results: SearchResults) -> None:
        hit_rows = view.table.find_rows_by_internal_id(results.ids)
        next_nprobes[first_query : first_query + len(hit_rows)] = compute_next_nprobes(
            probes, len(index.statistics.is_active), index.row_cells, hit_rows, convergence
        )

    results = execute_plan(view, plan, queries, budget, check_convergence)
    return results, next_nprobes if np.count_nonzero(next_nprobes) else None
