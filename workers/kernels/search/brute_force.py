"""Exact k-nearest-neighbor search over given rows, without quantized codes.

A batch first passes through a float32 prefilter, which multiplies `LANES` queries at a time. Even
with the worst-case rounding error allowed for, it rejects nearly every record; the others get an
exact float64 distance. The results therefore equal those of one query at a time.
"""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.quantization.encoding import COSINE, L2, compute_squared_norm
from shardivf_workers.kernels.runtime.array_types import (
    Float32Array,
    Float32Matrix,
    Float64Array,
    Float64Matrix,
    Int32Array,
    Int64Array,
    Int64Matrix,
    ReadOnlyVectors,
    to_uint32,
)
from shardivf_workers.kernels.runtime.jit import allocating_helper, helper, inline, kernel
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.simd import broadcast, load, prefetch, store, view_floats
from shardivf_workers.kernels.search.rerank import (
    PREFETCH_DISTANCE_VECTORS,
    Neighbors,
    RowColumns,
    compute_distance,
    convert_query,
    prefetch_vector,
    push_hit,
    sort_heap,
)
from shardivf_workers.kernels.storage.checksums import ADDRESS_MASK, is_vector_corrupt

# The approximate size of the chunk of records that the prefilter keeps in the L2 cache.
WORDS_PER_CHUNK = 1 << 15
# The number of records that are multiplied at a time. Their accumulators fill the AVX2 registers.
RECORDS_PER_TILE = 6
# A smaller batch skips the prefilter, because it would leave too many SIMD lanes idle.
MIN_PREFILTER_QUERY_COUNT = 4
# The relative error that each dimension can add to a float32 dot product.
FLOAT32_ROUNDING_ERROR = 2.0**-23
# A bound on the relative error of a squared norm in float64.
FLOAT64_ROUNDING_ERROR = 1e-11
# A bound on the absolute error that float32 underflow causes in a dot product.
UNDERFLOW_ERROR = 1e-33


class _QueryBatch(NamedTuple):
    """The queries, converted by `convert_query`, and a max-heap of hits for each."""

    metric: int
    queries: Float64Matrix
    max_distance: float
    heap_distances: Float64Matrix
    heap_ids: Int64Matrix


@inline
def _get_address_and_prefetch(columns: RowColumns, rows: Int32Array, index: int, dim: int) -> int:
    """Return the address of `rows[index]`, and prefetch the addresses and vectors of later rows."""
    last = len(rows) - 1
    prefetch(columns.addresses, rows[min(index + 4 * PREFETCH_DISTANCE_VECTORS, last)])
    prefetch_vector(columns.addresses[rows[min(index + PREFETCH_DISTANCE_VECTORS, last)]], dim)
    return columns.addresses[rows[index]]


@inline
def _push_row(columns: RowColumns, row: int, batch: _QueryBatch, query_index: int) -> None:
    """Compute the exact distance of `row` from one query, and push it to that query's heap."""
    vector = view_floats(columns.addresses[row] & ADDRESS_MASK, batch.queries.shape[1])
    distance = compute_distance(batch.metric, batch.queries[query_index], vector)
    if distance <= batch.heap_distances[query_index, 0]:
        push_hit(
            batch.heap_distances[query_index],
            batch.heap_ids[query_index],
            distance,
            columns.ids[row],
            batch.max_distance,
        )


@helper
def _search_without_prefilter(columns: RowColumns, rows: Int32Array, batch: _QueryBatch) -> int:
    query_count, dim = batch.queries.shape
    for i in range(len(rows)):
        address = _get_address_and_prefetch(columns, rows, i, dim)
        if is_vector_corrupt(address, dim):
            return address
        for query_index in range(query_count):
            _push_row(columns, rows[i], batch, query_index)
    return 0


@helper
def _compute_dot_products(
    unit_queries: Float32Array, addresses: Int64Array, products: Float32Matrix
) -> None:
    """Write the dot product of record i and the query in lane j to `products[i, j]`.

    `unit_queries` is a flattened (dim, LANES) matrix. `addresses` are untagged, and their number
    must be a multiple of `RECORDS_PER_TILE`.
    """
    dim = len(unit_queries) // LANES
    for tile_start in range(0, len(addresses), RECORDS_PER_TILE):
        vector0 = view_floats(addresses[tile_start], dim)
        vector1 = view_floats(addresses[tile_start + 1], dim)
        vector2 = view_floats(addresses[tile_start + 2], dim)
        vector3 = view_floats(addresses[tile_start + 3], dim)
        vector4 = view_floats(addresses[tile_start + 4], dim)
        vector5 = view_floats(addresses[tile_start + 5], dim)
        sums0 = sums1 = sums2 = sums3 = sums4 = sums5 = broadcast(0.0)
        for i in range(dim):
            components = load(unit_queries, i * LANES)
            dimension = to_uint32(i)
            sums0 = sums0 + components * vector0[dimension]
            sums1 = sums1 + components * vector1[dimension]
            sums2 = sums2 + components * vector2[dimension]
            sums3 = sums3 + components * vector3[dimension]
            sums4 = sums4 + components * vector4[dimension]
            sums5 = sums5 + components * vector5[dimension]
        for record, sums in enumerate((sums0, sums1, sums2, sums3, sums4, sums5)):
            store(products, (tile_start + record) * LANES, sums)


@helper
def _push_prefiltered_rows(
    columns: RowColumns,
    rows: Int32Array,
    record_norms: Float64Array,
    products: Float32Matrix,
    batch: _QueryBatch,
    first_query: int,
    query_norms: Float64Array,
) -> None:
    """Push each of `rows` to the heaps of those queries for which `products` cannot exclude it.

    `products[i, j]` is the dot product of `rows[i]` and query `first_query + j` at unit length.
    """
    metric = batch.metric
    relative_error = FLOAT32_ROUNDING_ERROR * (batch.queries.shape[1] + 1)
    max_distance = (
        batch.max_distance + FLOAT32_ROUNDING_ERROR * abs(batch.max_distance) + UNDERFLOW_ERROR
    )
    for lane in range(len(query_norms)):
        query_index = first_query + lane
        query_norm = query_norms[lane]
        distance_limit = min(batch.heap_distances[query_index, 0], max_distance)
        for i in range(len(rows)):
            record_norm = record_norms[i]
            max_product = query_norm * (
                products[i, to_uint32(lane)] + relative_error * record_norm + UNDERFLOW_ERROR
            )
            if metric == L2:
                squared_norms = query_norm * query_norm + record_norm * record_norm
                min_distance = squared_norms * (1 - FLOAT64_ROUNDING_ERROR) - 2 * max_product
                is_candidate = min_distance <= distance_limit
            elif metric == COSINE:
                is_candidate = record_norm - max_product <= distance_limit * record_norm
            else:
                is_candidate = -max_product <= distance_limit
            if is_candidate:
                _push_row(columns, rows[i], batch, query_index)
                distance_limit = min(batch.heap_distances[query_index, 0], max_distance)


@inline
def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@allocating_helper
def _search_with_prefilter(columns: RowColumns, rows: Int32Array, batch: _QueryBatch) -> int:
    query_count, dim = batch.queries.shape
    # Each row holds `LANES` queries at unit length, transposed so that each query has one lane.
    unit_queries = np.zeros((_divide_rounding_up(query_count, LANES), dim * LANES), np.float32)
    query_norms = np.empty(query_count)
    for query_index in range(query_count):
        query_norm = np.sqrt(compute_squared_norm(batch.queries[query_index]))
        query_norms[query_index] = query_norm
        if query_norm:
            for i in range(dim):
                component = batch.queries[query_index, i] / query_norm
                unit_queries[query_index // LANES, i * LANES + query_index % LANES] = component

    tiles_per_chunk = WORDS_PER_CHUNK // (RECORDS_PER_TILE * (dim + LANES)) + 1
    chunk_size = RECORDS_PER_TILE * tiles_per_chunk
    addresses = np.empty(chunk_size, np.int64)
    record_norms = np.empty(chunk_size)
    products = np.empty((chunk_size, LANES), np.float32)
    for chunk_start in range(0, len(rows), chunk_size):
        chunk_rows = rows[chunk_start : chunk_start + chunk_size]
        for i in range(len(chunk_rows)):
            address = _get_address_and_prefetch(columns, rows, chunk_start + i, dim)
            if is_vector_corrupt(address, dim):
                return address
            addresses[i] = address & ADDRESS_MASK
            record_norms[i] = np.sqrt(compute_squared_norm(view_floats(addresses[i], dim)))
        # Pad the last tile with a valid address.
        addresses[len(chunk_rows) :] = addresses[0]
        padded_count = _divide_rounding_up(len(chunk_rows), RECORDS_PER_TILE) * RECORDS_PER_TILE
        for first_query in range(0, query_count, LANES):
            lane_queries = unit_queries[first_query // LANES]
            lane_norms = query_norms[first_query : first_query + LANES]
            _compute_dot_products(lane_queries, addresses[:padded_count], products)
            _push_prefiltered_rows(
                columns, chunk_rows, record_norms, products, batch, first_query, lane_norms
            )
    return 0


@kernel
def search_brute_force(
    columns: RowColumns,
    rows: Int32Array,
    metric: int,
    queries: ReadOnlyVectors,
    max_distance: float,
    neighbors: Neighbors,
    first_query: int,
    end_query: int,
) -> int:
    """Fill `neighbors` for `queries[first_query:end_query]` from `rows`, which must be live.

    Returns 0, or the address of a corrupt vector.
    """
    query_count = end_query - first_query
    k = neighbors.ids.shape[1]
    batch = _QueryBatch(
        metric=metric,
        queries=np.empty((query_count, queries.shape[1])),
        max_distance=max_distance,
        heap_distances=np.empty((query_count, k)),
        heap_ids=neighbors.ids[first_query:end_query],
    )
    for query_index in range(query_count):
        convert_query(metric, queries[first_query + query_index], batch.queries[query_index])
        batch.heap_distances[query_index] = np.inf
        batch.heap_ids[query_index] = -1
    if query_count >= MIN_PREFILTER_QUERY_COUNT and len(rows) > 2 * k:
        corrupt_address = _search_with_prefilter(columns, rows, batch)
    else:
        corrupt_address = _search_without_prefilter(columns, rows, batch)
    for query_index in range(query_count):
        sort_heap(batch.heap_distances[query_index], neighbors, first_query + query_index)
    return corrupt_address
