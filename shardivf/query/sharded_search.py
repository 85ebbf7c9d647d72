"""The sharded executor, which routes a batch, has each shard scan its lists, and re-ranks.

A shard reads each list once for all the queries that probe it. It is a worker process, or this
process itself for an index without workers.
"""

import math
from typing import NamedTuple

import numpy as np

from shardivf.common.read_budget import ReadBudget
from shardivf.common.thread_pool import SINGLE_THREAD_POOL, ThreadPool
from shardivf.ivf.index import IvfIndex
from shardivf.ivf.router import RoutingResult
from shardivf.ivf.shards.shard_set import ScanRequest
from shardivf.query.cost_estimates import estimate_probe_count
from shardivf.query.fused_search import ProbeCallback
from shardivf.query.plans import ScanPlan, SearchPlan
from shardivf.query.result_buffer import SearchResults, allocate_results
from shardivf.query.view import CollectionView
from shardivf.storage.record_reader import raise_if_corrupt
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Int64Array, ReadOnlyVectors
from shardivf_workers.kernels.search.probe_pruning import prune_unreachable_probes
from shardivf_workers.kernels.search.rerank import MergedCandidates, rerank_candidates
from shardivf_workers.kernels.search.route import ProbeParameters
from shardivf_workers.kernels.search.scan_types import Candidates, Probes, ScanSubset

# The (query, cell) pairs of one scan request, which bounds its memory.
MAX_PROBES_PER_SCAN = 1 << 20
# Fewer queries than this are routed or re-ranked before another thread wakes.
MIN_QUERIES_PER_THREAD = 8
# With this many queries for each thread, a thread runs all stages for its own slice.
MIN_QUERIES_PER_PIPELINE = 128


class RoutedBatch(NamedTuple):
    """Queries with the cells that each will probe."""

    rotated_queries: Float32Matrix
    probes: Probes
    comparison_counts: Int64Array  # The centroids that each query was compared with.


def get_parallelism(view: CollectionView, scan: ScanPlan, query_count: int) -> int:
    """Return the number of cores that share the scan of a batch."""
    assert view.ivf_index is not None
    core_count = min(view.thread_pool.thread_count, max(query_count // MIN_QUERIES_PER_THREAD, 1))
    if _uses_workers(view.ivf_index, scan):
        return min(core_count, view.ivf_index.shard_set.shard_count)
    return core_count


def _uses_workers(index: IvfIndex, scan: ScanPlan) -> bool:
    return index.shard_set.has_workers and not scan.partial_index


def search_shards(
    view: CollectionView,
    plan: SearchPlan,
    queries: ReadOnlyVectors,
    budget: ReadBudget,
    on_probed: ProbeCallback | None,
) -> SearchResults:
    """Return each query's `plan.fetch_count` nearest records in the cells that it probes."""
    index = view.ivf_index
    scan = plan.scan
    assert index is not None
    assert scan is not None
    uses_workers = _uses_workers(index, scan)
    if uses_workers:
        budget.raise_unless_may_wait()
    results = allocate_results(len(queries), plan.fetch_count)
    max_batch_size = MAX_PROBES_PER_SCAN // estimate_probe_count(scan) + 1

    # With workers, slices would gain less by overlapping than they lose by sharing fewer lists.
    is_large_batch = len(queries) >= MIN_QUERIES_PER_PIPELINE * view.thread_pool.thread_count
    has_pipeline_per_thread = is_large_batch and not uses_workers
    slice_pool = view.thread_pool if has_pipeline_per_thread else SINGLE_THREAD_POOL
    stage_pool = SINGLE_THREAD_POOL if has_pipeline_per_thread else view.thread_pool

    def search_slice(query_slice: slice) -> None:
        start = query_slice.start
        while start < query_slice.stop:
            batch = slice(start, min(start + max_batch_size, query_slice.stop))
            routed = route_batch(index, scan, queries[batch], stage_pool)
            shard_candidates = _scan_lists(index, scan, routed, stage_pool, budget.timeout)
            # A shard that reaches its candidate limit scans only the first queries.
            end = start + min(len(candidates.counts) for candidates in shard_candidates)
            batch_results = results.select_queries(slice(start, end))
            _rerank_candidates(
                view, plan, queries[start:end], shard_candidates, batch_results, stage_pool
            )
            if on_probed:
                on_probed(start, routed.probes, batch_results)
            start = end

    slice_pool.map_slices(search_slice, len(queries), MIN_QUERIES_PER_PIPELINE, len(queries))
    return results


def route_batch(
    index: IvfIndex, scan: ScanPlan, queries: ReadOnlyVectors, thread_pool: ThreadPool
) -> RoutedBatch:
    """Choose each query's cells, leaving out those that are beyond the scan's `max_distance`."""
    query_count = len(queries)
    if scan.probe_parameters is None:
        offsets = np.arange(query_count + 1) * len(scan.cells)
        probes = Probes(offsets, np.tile(scan.cells, query_count))
        rotated_queries = index.space.rotate_vectors(queries)
        routed = RoutedBatch(rotated_queries, probes, np.zeros(query_count, np.int64))
    else:
        routed = _route_on_threads(index, scan.probe_parameters, queries, thread_pool)
    max_distance = scan.scan_parameters.max_distance
    if max_distance < math.inf and not scan.partial_index:
        prune_unreachable_probes(
            index.space.metric,
            routed.rotated_queries,
            index.residual_origins,
            index.statistics.radii,
            max_distance,
            routed.probes,
        )
    return routed


def _route_on_threads(
    index: IvfIndex, parameters: ProbeParameters, queries: ReadOnlyVectors, thread_pool: ThreadPool
) -> RoutedBatch:
    rotated_queries = np.empty((len(queries), index.space.padded_dim), np.float32)

    def route_slice(query_slice: slice) -> RoutingResult:
        index.space.rotate_vectors(queries[query_slice], rotated_queries[query_slice])
        return index.search_router.route_vectors(
            queries[query_slice], rotated_queries[query_slice], index.routing_statistics, parameters
        )

    parts = thread_pool.map_slices(route_slice, len(queries), MIN_QUERIES_PER_THREAD, len(queries))
    if len(parts) == 1:
        return RoutedBatch(rotated_queries, parts[0].probes, parts[0].comparison_counts)
    probe_counts = [np.diff(part.probes.offsets) for part in parts]
    offsets = np.cumsum(np.concatenate([[0], *probe_counts]))
    probes = Probes(offsets, np.concatenate([part.cells for part in parts]))
    return RoutedBatch(
        rotated_queries, probes, np.concatenate([part.comparison_counts for part in parts])
    )


def _scan_lists(
    index: IvfIndex, scan: ScanPlan, routed: RoutedBatch, thread_pool: ThreadPool, timeout: float
) -> list[Candidates]:
    """Return the candidates of each shard or thread that took part."""
    if scan.partial_index:
        return scan.partial_index.scan_lists(
            routed.rotated_queries, routed.probes, scan.scan_parameters, thread_pool
        )
    request = ScanRequest(
        index.buffer_index,
        routed.rotated_queries,
        routed.probes,
        scan.scan_parameters,
        ScanSubset(scan.filter_bitmap),
    )
    return index.shard_set.scan_lists(request, index.statistics.shard_ids, thread_pool, timeout)


def _rerank_candidates(
    view: CollectionView,
    plan: SearchPlan,
    queries: ReadOnlyVectors,
    shard_candidates: list[Candidates],
    results: SearchResults,
    thread_pool: ThreadPool,
) -> None:
    """Fill `results` with the nearest candidates, by their exact distances."""
    assert view.ivf_index is not None
    query_count = len(queries)
    for candidates in shard_candidates:
        results.scanned[:] += candidates.scanned_counts[:query_count]
    merged = merge_candidates(shard_candidates, query_count)
    metric = view.ivf_index.space.metric
    neighbors = results.neighbors

    def rerank_slice(query_slice: slice) -> None:
        corrupt_address = rerank_candidates(
            view.table.columns,
            metric,
            queries,
            merged,
            plan.max_distance,
            neighbors,
            query_slice.start,
            query_slice.stop,
        )
        raise_if_corrupt(corrupt_address)

    thread_pool.map_slices(rerank_slice, query_count, MIN_QUERIES_PER_THREAD, query_count)


def merge_candidates(shard_candidates: list[Candidates], query_count: int) -> MergedCandidates:
    """Concatenate the shards' candidates, with offsets for the first `query_count` queries."""
    offsets = np.empty((len(shard_candidates), query_count + 1), np.int64)
    start = 0
    for shard_offsets, candidates in zip(offsets, shard_candidates, strict=True):
        shard_offsets[0] = start
        shard_offsets[1:] = candidates.counts[:query_count]
        start += len(candidates.rows)
    offsets = offsets.cumsum(axis=1)
    if len(shard_candidates) == 1:
        (only,) = shard_candidates
        return MergedCandidates(offsets, only.rows, only.lower_bounds, only.upper_bounds)
    return MergedCandidates(
        offsets,
        np.concatenate([candidates.rows for candidates in shard_candidates]),
        np.concatenate([candidates.lower_bounds for candidates in shard_candidates]),
        np.concatenate([candidates.upper_bounds for candidates in shard_candidates]),
    )
