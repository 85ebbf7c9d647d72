"""The search path, from a request to its response.

`find_neighbors` groups the queries by filter. `widening` then runs rounds until every query is
complete: for each, `planner` makes a plan and `plan_execution` runs it.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from shardivf.common.read_budget import ReadBudget
from shardivf.errors import InvalidInputError
from shardivf.model import limits
from shardivf.model.requests import RangeSearchRequest, SearchRequest
from shardivf.model.responses import RangeSearchResponse, SearchResponse
from shardivf.model.validation import validate_dimension
from shardivf.query.cost_estimates import estimate_decoding_seconds
from shardivf.query.excluded_ids import ExcludedIds, resolve_exclusions
from shardivf.query.result_buffer import (
    SearchResults,
    allocate_results,
    resize_results,
    store_results,
)
from shardivf.query.table_snapshot_search import search_table_snapshot
from shardivf.query.view import CollectionView
from shardivf.query.widening import search_with_widening
from shardivf.storage.record_reader import read_metadata, read_string_ids
from shardivf_workers.kernels.runtime.array_types import Int64Matrix
from shardivf_workers.kernels.search.result_filters import find_hit_payloads


def execute_search(
    view: CollectionView, request: SearchRequest, budget: ReadBudget
) -> SearchResponse:
    results = find_neighbors(view, request, budget)
    if not (request.with_metadata or view.table.has_string_ids):
        return tuple.__new__(SearchResponse, (*results, None))  # Faster than the constructor.
    ids, distances, counts, scanned = results
    payloads = _read_payloads(view, ids, request.with_metadata, budget)
    if payloads.string_ids is not None:
        string_ids = np.empty(ids.shape, object)
        string_ids[ids >= 0] = payloads.string_ids
        ids = string_ids
    metadata = None
    if payloads.metadata is not None:
        metadata = _split_by_query(payloads.metadata, counts.tolist(), request.k)
    return SearchResponse(ids, distances, counts, scanned, metadata)


def execute_range_search(
    view: CollectionView, request: RangeSearchRequest, budget: ReadBudget
) -> RangeSearchResponse:
    limit = request.k
    results = find_neighbors(view, request, budget)
    is_truncated = results.counts > limit
    if results.ids.shape[1] > limit:
        results = resize_results(results, limit)
    is_hit = results.ids >= 0
    ids = results.ids[is_hit]
    metadata = None
    if request.with_metadata or view.table.has_string_ids:
        payloads = _read_payloads(view, results.ids, request.with_metadata, budget)
        metadata = payloads.metadata
        if payloads.string_ids is not None:
            ids = payloads.string_ids
    return RangeSearchResponse(
        ids, results.distances[is_hit], results.counts, is_truncated, results.scanned, metadata
    )


def find_neighbors(
    view: CollectionView, request: SearchRequest, budget: ReadBudget, samples_queries: bool = True
) -> SearchResults:
    """Return each query's hits by their internal ids. See `search_with_widening` for the shape."""
    query_count, dim = request.queries.shape
    if dim != view.settings.dim:
        validate_dimension(dim, view.settings.dim, "queries")
    excluded = None
    if request.exclude is not None:
        excluded = resolve_exclusions(view.table, request.exclude, budget)
    if not query_count:
        return allocate_results(0, request.k)
    search = search_with_widening if view.run_on_live_view is None else search_table_snapshot
    filters = request.where
    if filters is None:
        return search(view, request, None, excluded, budget, samples_queries)

    def search_group(
        where: bytes | None, group_request: SearchRequest, group_excluded: ExcludedIds | None
    ) -> SearchResults:
        match_set = None if where is None else view.filter_cache.get_match_set(where, budget)
        return search(view, group_request, match_set, group_excluded, budget, samples_queries)

    if len(filters) == 1:
        return search_group(filters[0], request, excluded)
    query_indices_by_filter: dict[bytes | None, list[int]] = defaultdict(list)
    for query_index, where in enumerate(filters):
        query_indices_by_filter[where].append(query_index)
    results = allocate_results(query_count, 0)
    for where, indices in query_indices_by_filter.items():
        # A slice avoids copies in the common case of a different filter for each query.
        group = slice(indices[0], indices[0] + 1) if len(indices) == 1 else np.array(indices)
        group_request = request._replace(queries=request.queries[group])
        group_excluded = excluded.select_queries(group) if excluded else None
        results = store_results(results, group, search_group(where, group_request, group_excluded))
    return results


class _HitPayloads(NamedTuple):
    """The stored values of all hits, query after query and without padding."""

    string_ids: np.ndarray | None
    metadata: list[dict[str, Any]] | None


def _read_payloads(
    view: CollectionView, ids: Int64Matrix, with_metadata: bool, budget: ReadBudget
) -> _HitPayloads:
    table = view.table
    addresses_and_size = find_hit_payloads(
        ids, table.id_slots, table.columns.ids, table.payload_addresses
    )
    addresses = addresses_and_size[:-1]
    size_bytes = addresses_and_size.item(-1) if with_metadata else 0
    budget.charge_seconds(estimate_decoding_seconds(len(addresses), size_bytes), is_per_query=True)
    if size_bytes > limits.MAX_RESPONSE_METADATA_BYTES:
        raise InvalidInputError(
            f"the hits have {size_bytes >> 20:,} MiB of metadata, but a response holds "
            f"{limits.MAX_RESPONSE_METADATA_BYTES >> 20} MiB; request fewer hits at a time"
        )
    return _HitPayloads(
        read_string_ids(addresses) if table.has_string_ids else None,
        read_metadata(addresses).tolist() if with_metadata else None,
    )


def _split_by_query(values: list[Any], counts: list[int], k: int) -> list[list[Any]]:
    """Return a list of `k` elements for each query, padded with None."""
    rows = []
    start = 0
    for count in counts:
        rows.append(values[start : start + count] + [None] * (k - count))
        start += count
    return rows
