"""Kernels that post-process search results, each in one call from Python.

Results are matrices with a row for each query, padded with id -1 and an infinite distance. The
kernels take plain arrays, because a named tuple adds microseconds to a call. `id_slots` and
`row_ids` are the row table's hash table and its id column.
"""

import numpy as np

from shardivf_workers.kernels.runtime.array_types import (
    Bitmap,
    Float32Array,
    Float32Matrix,
    Int32Array,
    Int64Array,
    Int64Matrix,
    ReadOnlyIds,
)
from shardivf_workers.kernels.runtime.jit import helper, kernel
from shardivf_workers.kernels.storage.checksums import get_payload_sizes
from shardivf_workers.kernels.storage.hash_table import find_rows


@helper
def _pad_hits(ids: Int64Array, distances: Float32Array, hit_count: int) -> None:
    for index in range(hit_count, len(ids)):
        ids[index] = -1
        distances[index] = np.inf


@helper
def _contains_id(sorted_ids: ReadOnlyIds, start: int, end: int, id: int) -> bool:
    """Return whether `sorted_ids[start:end]` contains `id`."""
    while start < end:
        middle = (start + end) // 2
        if sorted_ids[middle] == id:
            return True
        if sorted_ids[middle] < id:
            start = middle + 1
        else:
            end = middle
    return False


@kernel
def keep_matching_hits(
    ids: Int64Matrix,
    distances: Float32Matrix,
    counts: Int64Array,
    id_slots: Int32Array,
    row_ids: Int64Array,
    bitmap: Bitmap,
    k: int,
) -> int:
    """Keep, in place, each query's first `k` hits whose rows are set in `bitmap`.

    Returns the number of queries that are left with fewer than `k` hits.
    """
    rows = np.empty(ids.shape[1], np.int32)
    underfilled_count = 0
    for query in range(len(counts)):
        find_rows(id_slots, row_ids, ids[query][: counts[query]], rows)
        kept_count = 0
        for hit in range(counts[query]):
            if kept_count < k and bitmap[rows[hit] >> 3] >> (rows[hit] & 7) & 1:
                ids[query, kept_count] = ids[query, hit]
                distances[query, kept_count] = distances[query, hit]
                kept_count += 1
        _pad_hits(ids[query], distances[query], kept_count)
        counts[query] = kept_count
        underfilled_count += kept_count < k
    return underfilled_count


@kernel
def remove_excluded_hits(
    ids: Int64Matrix,
    distances: Float32Matrix,
    counts: Int64Array,
    excluded_ids: ReadOnlyIds,
    id_ranges: Int64Matrix,
    k: int,
    fetched_count: int,
    needs_more_hits: Int64Array,
) -> int:
    """Keep, in place, each query's first `k` hits that are not excluded.

    Row i of `id_ranges` is the start and end of query i's ascending ids in `excluded_ids`. If it
    has no rows, every query excludes all of them. `needs_more_hits` gets 1 for each query that had
    all `fetched_count` hits and keeps fewer than `k`, and otherwise 0. Returns their number.
    """
    underfilled_count = 0
    for query in range(len(counts)):
        start = id_ranges[query, 0] if len(id_ranges) else 0
        end = id_ranges[query, 1] if len(id_ranges) else len(excluded_ids)
        kept_count = 0
        for hit in range(counts[query]):
            if kept_count < k and not _contains_id(excluded_ids, start, end, ids[query, hit]):
                ids[query, kept_count] = ids[query, hit]
                distances[query, kept_count] = distances[query, hit]
                kept_count += 1
        _pad_hits(ids[query], distances[query], kept_count)
        needs_more_hits[query] = kept_count < k and counts[query] >= fetched_count
        underfilled_count += needs_more_hits[query]
        counts[query] = kept_count
    return underfilled_count


@kernel
def find_hit_payloads(
    ids: Int64Matrix, id_slots: Int32Array, row_ids: Int64Array, payload_addresses: Int64Array
) -> Int64Array:
    """Return the payload address of each hit, without padding, and then their total size."""
    flat_ids = ids.ravel()
    hit_ids = flat_ids[flat_ids >= 0]
    rows = np.empty(len(hit_ids), np.int32)
    find_rows(id_slots, row_ids, hit_ids, rows)
    addresses = np.zeros(len(rows) + 1, np.int64)
    for hit in range(len(rows)):
        addresses[hit] = payload_addresses[rows[hit]]
    total_bytes = 0
    for size_bytes in get_payload_sizes(addresses):
        total_bytes += size_bytes
    addresses[len(rows)] = total_bytes
    return addresses
