"""Re-ranking: exact distances, in float64 from the stored float32 vectors, and top-k selection.

A function that reads stored vectors verifies their checksums. It returns 0 on success; otherwise
it stops at the first corrupt vector and returns that vector's address. The addresses are
tagged addresses, which `storage.checksums` defines and `log_format.tag_addresses` creates.
"""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.quantization.encoding import COSINE, IP, get_normalization_factor
from shardivf_workers.kernels.runtime.array_types import (
    BoolMatrix,
    Float32Array,
    Float32Matrix,
    Float64Array,
    Int32Array,
    Int64Array,
    Int64Matrix,
    ReadOnlyVectors,
    to_int64,
)
from shardivf_workers.kernels.runtime.jit import allocating_helper, helper, inline, kernel
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.scratch import allocate_array, create_empty_scratch
from shardivf_workers.kernels.runtime.simd import prefetch, view_floats
from shardivf_workers.kernels.search.candidates import (
    append_distinct_candidates,
    create_candidate_buffer,
    get_row_set_capacity,
    prune_candidates,
    reset_row_set,
)
from shardivf_workers.kernels.search.sorting import (
    allocate_key_buffer,
    decode_index,
    encode_key,
    sort_keys,
)
from shardivf_workers.kernels.storage.checksums import ADDRESS_MASK, is_vector_corrupt

# The number of vectors that are prefetched ahead of the one being compared.
PREFETCH_DISTANCE_VECTORS = 3
# A cosine distance up to this value is float64 rounding error, and is reported as 0.
COSINE_ZERO_TOLERANCE = 1e-14


class RowColumns(NamedTuple):
    """For each row: its record's id, or -1 if the row is free, and its vector's tagged address."""

    ids: Int64Array
    addresses: Int64Array


class Neighbors(NamedTuple):
    """The results of a query batch. `ids` and `distances` have the shape (query count, k).

    Query i has `counts[i]` hits in ascending (distance, id) order, padded with -1 and infinity.
    """

    ids: Int64Matrix
    distances: Float32Matrix
    counts: Int64Array


class MergedCandidates(NamedTuple):
    """The concatenated candidates of several scans of one query batch.

    The candidates of scan s for query q are those from `offsets[s, q]` to `offsets[s, q + 1]`.
    """

    offsets: Int64Matrix
    rows: Int32Array
    lower_bounds: Float32Array
    upper_bounds: Float32Array


@helper
def convert_query(metric: int, vector: Float32Array, query_float64: Float64Array) -> None:
    """Write `vector` to `query_float64`, normalized to unit length under the cosine metric."""
    factor = get_normalization_factor(metric, vector)
    for i in range(len(query_float64)):
        query_float64[i] = vector[i] * factor


@helper
def compute_distance(metric: int, query: Float64Array, vector: Float32Array) -> float:
    """Return the exact distance of `vector` from `query`, which must come from `convert_query`."""
    dot_product = 0.0
    sum_of_squares = 0.0
    if metric == IP:
        for i in range(len(query)):
            dot_product += query[i] * np.float64(vector[i])
        return -dot_product
    if metric == COSINE:
        for i in range(len(query)):
            component = np.float64(vector[i])
            dot_product += query[i] * component
            sum_of_squares += component * component
        distance = 1 - dot_product / np.sqrt(sum_of_squares)
        return distance if distance > COSINE_ZERO_TOLERANCE else 0.0
    for i in range(len(query)):
        difference = query[i] - np.float64(vector[i])
        sum_of_squares += difference * difference
    return sum_of_squares


@inline
def prefetch_vector(address: int, dim: int) -> None:
    """Prefetch every cache line of the vector at the tagged `address`, which may be unaligned."""
    vector = view_floats(address & ADDRESS_MASK, dim)
    for offset in range(0, dim + LANES - 1, LANES):
        prefetch(vector, offset)


@inline
def _is_farther(distance: float, hit_id: int, other_distance: float, other_id: int) -> bool:
    """Return whether the first hit sorts after the second in (distance, id) order."""
    return distance > other_distance or (distance == other_distance and hit_id > other_id)


@helper
def _replace_heap_root(
    distances: Float64Array, ids: Int64Array, heap_size: int, distance: float, hit_id: int
) -> None:
    """Replace the root of a max-heap of `heap_size` hits, and sift the new hit down."""
    parent = 0
    while 2 * parent + 1 < heap_size:
        child = 2 * parent + 1
        if child + 1 < heap_size:
            child += _is_farther(distances[child + 1], ids[child + 1], distances[child], ids[child])
        if not _is_farther(distances[child], ids[child], distance, hit_id):
            break
        distances[parent] = distances[child]
        ids[parent] = ids[child]
        parent = child
    distances[parent] = distance
    ids[parent] = hit_id


@inline
def push_hit(
    distances: Float64Array, ids: Int64Array, distance: float, hit_id: int, max_distance: float
) -> None:
    """Insert a hit into a max-heap if it is within `max_distance` and nearer than the root.

    `max_distance` is inclusive, and applies to the float32 distance that callers receive.
    """
    if np.float32(distance) <= max_distance and _is_farther(distances[0], ids[0], distance, hit_id):
        _replace_heap_root(distances, ids, len(ids), distance, hit_id)


@helper
def sort_heap(distances: Float64Array, neighbors: Neighbors, query_index: int) -> None:
    """Sort the max-heap (`distances`, `neighbors.ids[query_index]`) into `neighbors`."""
    ids = neighbors.ids[query_index]
    hit_count = 0
    for last in range(len(ids) - 1, -1, -1):
        root_distance = distances[0]
        root_id = ids[0]
        _replace_heap_root(distances, ids, last, distances[last], ids[last])
        neighbors.distances[query_index, last] = root_distance
        ids[last] = root_id
        hit_count += root_id >= 0
    neighbors.counts[query_index] = hit_count


@helper
def _rerank_query(
    columns: RowColumns,
    metric: int,
    query: Float64Array,
    sorted_keys: Int64Array,
    rows: Int32Array,
    lower_bounds: Float32Array,
    max_distance: float,
    heap_distances: Float64Array,
    heap_ids: Int64Array,
) -> int:
    """Push candidates to the heap by ascending lower bound, until that exceeds the k-th distance.

    Each of `sorted_keys` holds an index into `rows` and `lower_bounds`.
    """
    dim = len(query)
    for i in range(-PREFETCH_DISTANCE_VECTORS, len(sorted_keys)):
        if i + PREFETCH_DISTANCE_VECTORS < len(sorted_keys):
            prefetch_index = decode_index(sorted_keys[i + PREFETCH_DISTANCE_VECTORS])
            if lower_bounds[prefetch_index] <= heap_distances[0]:
                prefetch_vector(columns.addresses[rows[prefetch_index]], dim)
        if i >= 0:
            index = decode_index(sorted_keys[i])
            if lower_bounds[index] > heap_distances[0]:
                break
            address = columns.addresses[rows[index]]
            distance = compute_distance(metric, query, view_floats(address & ADDRESS_MASK, dim))
            push_hit(heap_distances, heap_ids, distance, columns.ids[rows[index]], max_distance)
            if is_vector_corrupt(address, dim):
                return address
    return 0


@allocating_helper
def rerank_candidates_with_scratch(
    scratch: Int64Array,
    columns: RowColumns,
    metric: int,
    queries: ReadOnlyVectors,
    candidates: MergedCandidates,
    max_distance: float,
    neighbors: Neighbors,
    first_query: int,
    end_query: int,
) -> int:
    """The form of `rerank_candidates` that other kernels call; it allocates from `scratch`."""
    k = neighbors.ids.shape[1]
    offsets = candidates.offsets
    candidate_counts = allocate_array(scratch, end_query - first_query, np.int64)
    max_candidate_count = 0
    for query_index in range(first_query, end_query):
        candidate_count = 0
        for scan in range(len(offsets)):
            candidate_count += offsets[scan, query_index + 1] - offsets[scan, query_index]
        candidate_counts[query_index - first_query] = candidate_count
        max_candidate_count = max(max_candidate_count, candidate_count)

    buffer = create_candidate_buffer(scratch, to_int64(1), max_candidate_count, k, max_distance)
    keys = allocate_key_buffer(scratch, max_candidate_count)
    row_set_buffer = allocate_array(scratch, get_row_set_capacity(max_candidate_count), np.int32)
    query = allocate_array(scratch, queries.shape[1], np.float64)
    heap_distances = allocate_array(scratch, k, np.float64)
    rows = buffer.rows[0]
    lower_bounds = buffer.lower_bounds[0]
    source = (candidates.rows, candidates.lower_bounds, candidates.upper_bounds)
    target = (rows, lower_bounds, buffer.upper_bounds[0])
    no_limit = np.float32(np.inf)
    for query_index in range(first_query, end_query):
        slot_count = reset_row_set(row_set_buffer, candidate_counts[query_index - first_query])
        row_set = row_set_buffer[:slot_count]
        row_count = to_int64(0)
        for scan_offsets in offsets:
            start = scan_offsets[query_index]
            end = scan_offsets[query_index + 1]
            row_count = append_distinct_candidates(source, start, end, row_set, target, row_count)
        row_count, _ = prune_candidates(
            buffer.rows, buffer.lower_bounds, buffer.upper_bounds, 0, row_count, k, no_limit
        )
        for i in range(row_count):
            keys[i] = encode_key(lower_bounds[i], i)
            prefetch(columns.addresses, rows[i])
            prefetch(columns.ids, rows[i])
        sorted_offset = sort_keys(keys, row_count)

        convert_query(metric, queries[query_index], query)
        heap_distances[:] = np.inf
        neighbors.ids[query_index] = -1
        corrupt_address = _rerank_query(
            columns,
            metric,
            query,
            keys[sorted_offset : sorted_offset + row_count],
            rows,
            lower_bounds,
            max_distance,
            heap_distances,
            neighbors.ids[query_index],
        )
        if corrupt_address:
            return corrupt_address
        sort_heap(heap_distances, neighbors, query_index)
    return 0


@kernel
def rerank_candidates(
    columns: RowColumns,
    metric: int,
    queries: ReadOnlyVectors,
    candidates: MergedCandidates,
    max_distance: float,
    neighbors: Neighbors,
    first_query: int,
    end_query: int,
) -> int:
    """Fill `neighbors` for `queries[first_query:end_query]` from their `candidates`.

    A row may occur more than once among a query's candidates. Returns 0, or the address of a
    corrupt vector.
    """
    return rerank_candidates_with_scratch(
        create_empty_scratch(),
        columns,
        metric,
        queries,
        candidates,
        max_distance,
        neighbors,
        first_query,
        end_query,
    )


@kernel
def copy_selected_neighbors(
    source: Neighbors, selected_mask: BoolMatrix, target: Neighbors
) -> None:
    """Fill `target` with each query's first hits in `source` that are set in `selected_mask`.

    The padding of `source` is never copied, whatever its value in the mask.
    """
    for query_index in range(len(selected_mask)):
        target.ids[query_index] = -1
        target.distances[query_index] = np.inf
        hit_count = 0
        for rank in range(source.counts[query_index]):
            if selected_mask[query_index, rank] and hit_count < target.ids.shape[1]:
                target.ids[query_index, hit_count] = source.ids[query_index, rank]
                target.distances[query_index, hit_count] = source.distances[query_index, rank]
                hit_count += 1
        target.counts[query_index] = hit_count


@kernel
def gather_vectors(addresses: Int64Array, vectors: Float32Matrix) -> int:
    """Copy the stored vectors at the tagged `addresses` to `vectors`.

    Returns 0, or the address of a corrupt vector.
    """
    dim = vectors.shape[1]
    for i in range(len(addresses)):
        prefetch_vector(addresses[min(i + PREFETCH_DISTANCE_VECTORS, len(addresses) - 1)], dim)
        source = view_floats(addresses[i] & ADDRESS_MASK, dim)
        target = vectors[i]
        for j in range(dim):
            target[j] = source[j]
        if is_vector_corrupt(addresses[i], dim):
            return addresses[i]
    return 0
