"""The requests that need only a view. Each runs on the caller's thread."""

import numpy as np

from shardivf.common.read_budget import ReadBudget
from shardivf.filtering.field_index import SECONDS_PER_COPIED_BYTE
from shardivf.model import limits, requests
from shardivf.model.ids import IdArray
from shardivf.model.responses import DescribeResponse, GetResponse
from shardivf.query.cost_estimates import SECONDS_PER_ID_LOOKUP, estimate_decoding_seconds
from shardivf.query.executor import execute_range_search, execute_search
from shardivf.query.explain import explain_search
from shardivf.query.view import CollectionView, ReadFunction
from shardivf.storage.record_reader import read_vectors
from shardivf_workers.kernels.runtime.array_types import Float32Matrix
from shardivf_workers.kernels.storage.checksums import get_payload_sizes

# A `get` whose records are larger processes only its first ids, and the client asks again.
MAX_GET_BYTES = 2 * limits.MAX_BATCH_BYTES


def get_records(
    view: CollectionView, request: requests.GetRequest, budget: ReadBudget
) -> GetResponse:
    table = view.table
    dim = view.settings.dim or 0
    budget.charge_seconds(len(request.ids) * SECONDS_PER_ID_LOOKUP)
    rows = table.find_rows_by_user_id(request.ids)
    exists = rows >= 0
    rows = rows[exists]

    vector_bytes = 4 * dim if request.with_vectors else 0
    record_sizes = get_payload_sizes(table.payload_addresses[rows]) + vector_bytes
    total_bytes = int(record_sizes.sum())
    processed_id_count = len(request.ids)
    if total_bytes > MAX_GET_BYTES:
        end_offsets = record_sizes.cumsum()
        record_count = int(end_offsets.searchsorted(MAX_GET_BYTES, "right"))
        processed_id_count = int(np.flatnonzero(exists)[record_count])
        total_bytes = int(end_offsets[record_count - 1])
        rows = rows[:record_count]

    copied_bytes = vector_bytes * len(rows)
    decoded_bytes = total_bytes - copied_bytes if request.with_metadata else 0
    budget.charge_seconds(
        copied_bytes * SECONDS_PER_COPIED_BYTE + estimate_decoding_seconds(len(rows), decoded_bytes)
    )
    if request.where:
        rows = view.filter_cache.filter_rows(request.where, rows, budget)
    return GetResponse(
        table.get_user_ids(rows),
        read_vectors(table.columns.addresses[rows], dim) if request.with_vectors else None,
        table.read_metadata(rows).tolist() if request.with_metadata else None,
        processed_id_count,
    )


def describe_index(view: CollectionView, *_: object) -> DescribeResponse:
    return DescribeResponse(view.settings.metric, view.settings.dim)


def count_records(view: CollectionView, request: requests.CountRequest, budget: ReadBudget) -> int:
    if request.where:
        return view.filter_cache.get_match_set(request.where, budget).row_count
    return view.table.row_count


def list_ids(view: CollectionView, request: requests.ListIdsRequest, budget: ReadBudget) -> IdArray:
    """Return the matching ids: integers in ascending order, and strings in insertion order."""
    table = view.table
    match_set = view.filter_cache.get_match_set(request.where, budget) if request.where else None
    row_count = match_set.row_count if match_set else table.row_count
    budget.charge_seconds(estimate_decoding_seconds(row_count, 0))
    rows = match_set.rows if match_set else table.get_live_rows()
    return table.get_user_ids(rows[np.argsort(table.columns.ids[rows])])


def get_centroids(view: CollectionView, *_: object) -> Float32Matrix:
    index = view.ivf_index
    if index is None:
        return np.empty((0, view.settings.dim or 0), np.float32)
    if index.fixed_centroids is not None:
        return index.fixed_centroids.copy()  # As the user gave them, not normalized.
    return index.get_centroids()


READ_FUNCTIONS: dict[type, ReadFunction] = {
    requests.SearchRequest: execute_search,
    requests.RangeSearchRequest: execute_range_search,
    requests.ExplainRequest: explain_search,
    requests.GetRequest: get_records,
    requests.DescribeRequest: describe_index,
    requests.CountRequest: count_records,
    requests.ListIdsRequest: list_ids,
    requests.GetCentroidsRequest: get_centroids,
}
