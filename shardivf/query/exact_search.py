"""The exact executor, which compares float32 vectors and reads no posting list."""

from shardivf.common.read_budget import ReadBudget
from shardivf.query.cost_estimates import estimate_exact_seconds
from shardivf.query.plans import SearchPlan
from shardivf.query.result_buffer import SearchResults, allocate_results
from shardivf.query.view import CollectionView
from shardivf.storage.record_reader import raise_if_corrupt
from shardivf_workers.kernels.quantization.encoding import METRICS
from shardivf_workers.kernels.runtime.array_types import ReadOnlyVectors
from shardivf_workers.kernels.search.brute_force import search_brute_force

# Fewer comparisons than this finish before another thread wakes.
MIN_COMPARISONS_PER_THREAD = 2048
# The queries of one kernel call, which then stay in the processor's cache.
MAX_QUERIES_PER_CALL = 128


def search_exact(
    view: CollectionView, plan: SearchPlan, queries: ReadOnlyVectors, budget: ReadBudget
) -> SearchResults:
    """Return each query's `plan.fetch_count` nearest records among `plan.rows`."""
    query_count, dim = queries.shape
    row_count = view.table.row_count if plan.rows is None else len(plan.rows)
    budget.charge_seconds(estimate_exact_seconds(row_count, query_count, dim, plan.fetch_count))
    results = allocate_results(query_count, plan.fetch_count)
    if not row_count:
        return results
    results.scanned[:] = row_count
    rows = view.table.get_live_rows() if plan.rows is None else plan.rows
    metric = METRICS[view.settings.metric]
    neighbors = results.neighbors

    def search_slice(query_slice: slice) -> None:
        corrupt_address = search_brute_force(
            view.table.columns,
            rows,
            metric,
            queries,
            plan.max_distance,
            neighbors,
            query_slice.start,
            query_slice.stop,
        )
        raise_if_corrupt(corrupt_address)

    min_slice_size = MIN_COMPARISONS_PER_THREAD // row_count + 1
    view.thread_pool.map_slices(search_slice, query_count, min_slice_size, MAX_QUERIES_PER_CALL)
    return results
