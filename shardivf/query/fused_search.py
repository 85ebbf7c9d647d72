"""The fused executor, which routes, scans and re-ranks one query in one kernel call.

It runs on the caller's thread, and reads the workers' posting lists from shared memory, because a
round trip to them takes several times as long as the scan. That is safe under the read lock,
since workers change their lists only under the write lock.
"""

from collections.abc import Callable

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.common.read_budget import ReadBudget
from shardivf.ivf.index import IvfIndex
from shardivf.query.plans import SearchPlan
from shardivf.query.result_buffer import SearchResults, allocate_results
from shardivf.query.view import CollectionView
from shardivf.storage.record_reader import raise_if_corrupt
from shardivf_workers.kernels.runtime.array_types import ReadOnlyVectors
from shardivf_workers.kernels.search.fused import FusedSearch, FusedSearchArguments
from shardivf_workers.kernels.search.route import ProbeParameters
from shardivf_workers.kernels.search.scan_types import Probes
from shardivf_workers.kernels.storage.list_layout import ListView

# Gets the index of a first query, and the probes and results of it and the following queries.
# It is called on any thread, and in any order.
type ProbeCallback = Callable[[int, Probes, SearchResults], None]

# The kernel's argument when it does not route.
_UNUSED_PROBE_PARAMETERS = ProbeParameters(1, 1)


def prepare_fused_search(
    view: CollectionView, plan: SearchPlan, budget: ReadBudget
) -> FusedSearch | None:
    """Set and return `plan.fused_search`. Return None while a worker is being replaced."""
    index = view.ivf_index
    scan = plan.scan
    assert index is not None
    assert scan is not None
    if scan.partial_index:
        codec_parameters = scan.partial_index.codec_parameters
        lists: ListView | None = scan.partial_index.lists
        residual_origins = index.residual_origins[:0]  # Without them, no list is pruned.
    else:
        codec_parameters = index.space.codec_parameters
        lists = view.plan_cache.get_or_create(None, "lists", lambda: _get_lists(index, budget))
        residual_origins = index.residual_origins
    if lists is None:
        return None
    arguments = FusedSearchArguments(
        rotation_signs=index.space.rotation_signs,
        coarse_index=index.search_router.coarse_level,
        cell_index=index.search_router.level,
        statistics=index.routing_statistics,
        probe_parameters=scan.probe_parameters or _UNUSED_PROBE_PARAMETERS,
        fixed_cells=NO_ROWS if scan.probe_parameters else scan.cells,
        residual_origins=residual_origins,
        cell_radii=index.statistics.radii,
        codec_parameters=codec_parameters,
        lists=lists,
        scan_parameters=scan.scan_parameters,
        filter_bitmap=scan.filter_bitmap,
        columns=view.table.columns,
        max_distance=plan.max_distance,
    )
    plan.fused_search = FusedSearch(arguments)
    return plan.fused_search


def _get_lists(index: IvfIndex, budget: ReadBudget) -> ListView | None:
    if index.shard_set.has_workers:
        budget.raise_unless_may_wait()
    codec_parameters = index.space.codec_parameters
    return index.shard_set.get_lists(index.buffer_index, codec_parameters, budget.timeout)


def search_fused(
    fused_search: FusedSearch, queries: ReadOnlyVectors, k: int, on_probed: ProbeCallback | None
) -> SearchResults:
    """Return each query's `k` nearest records, searching for one query at a time."""
    if len(queries) > 1:
        results = allocate_results(len(queries), k)
        for query_index in range(len(queries)):
            query_slice = slice(query_index, query_index + 1)
            query_results = results.select_queries(query_slice)
            _search_query(fused_search, queries[query_slice], query_results, query_index, on_probed)
        return results
    results = allocate_results(1, k)
    _search_query(fused_search, queries, results, 0, on_probed)
    return results


def _search_query(
    fused_search: FusedSearch,
    query: ReadOnlyVectors,
    results: SearchResults,
    query_index: int,
    on_probed: ProbeCallback | None,
) -> None:
    probed_cells = NO_ROWS
    if on_probed:
        probed_cells = np.empty(len(fused_search.arguments.statistics.list_sizes), np.int32)
    probe_count = fused_search.run(query, *results, probed_cells)
    if probe_count < 0:  # The kernel reports a corrupt vector as its negated address.
        raise_if_corrupt(-probe_count)
    if on_probed:
        probes = Probes(np.array([0, probe_count]), probed_cells[:probe_count])
        on_probed(query_index, probes, results)
