"""Candidate buffers and the deduplication of candidates.

A candidate is an entry whose distance bounds allow it to be among a query's nearest. Entries with
a lower bound within the query's distance limit are appended to a buffer. When the buffer reaches
a threshold, a bisection lowers the limit and drops the entries that exceed it. Unlike a heap,
this needs no data-dependent branch for each entry.
"""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.runtime.array_types import (
    Float32Array,
    Float32Matrix,
    Int32Array,
    Int32Matrix,
    Int64Array,
    to_uint32,
)
from shardivf_workers.kernels.runtime.jit import allocating_helper, helper, inline
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.scratch import allocate_array
from shardivf_workers.kernels.runtime.simd import (
    Lanes,
    broadcast,
    compare_less_equal,
    compress_store,
    count_set_bits,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    store,
)

# The candidate count of a query whose buffer could not be pruned enough to accept more entries.
OVERFLOWED = -1
# The iteration limit of `bound_kth_value`, which ties would otherwise keep from converging.
_MAX_BISECTION_STEP_COUNT = 24
# The maximum size of the deduplication hash set, per candidate. It keeps collisions rare.
_HASH_SLOTS_PER_ROW = 16
# 2**32 divided by the golden ratio, for multiplicative hashing.
_HASH_MULTIPLIER = 0x9E3779B1

# The rows, lower bounds and upper bounds of a sequence of candidates.
type CandidateColumns = tuple[Int32Array, Float32Array, Float32Array]


class CandidateBuffer(NamedTuple):
    """The candidates of a query batch; the first axis of each array is the query.

    A query's candidates are pruned to about `target_count`, and its distance limit is lowered,
    whenever its count reaches its prune threshold.
    """

    rows: Int32Matrix
    lower_bounds: Float32Matrix
    upper_bounds: Float32Matrix
    counts: Int64Array
    prune_thresholds: Int64Array
    distance_limits: Float32Array
    target_count: int


@allocating_helper
def create_candidate_buffer(
    scratch: Int64Array, query_count: int, capacity: int, target_count: int, max_distance: float
) -> CandidateBuffer:
    """Return an empty buffer that holds up to `capacity` candidates for each query."""
    # The padding absorbs the full-width SIMD stores at the end of a query's candidates.
    shape = (query_count, capacity + 2 * LANES)
    buffer = CandidateBuffer(
        rows=allocate_array(scratch, shape, np.int32),
        lower_bounds=allocate_array(scratch, shape, np.float32),
        upper_bounds=allocate_array(scratch, shape, np.float32),
        counts=allocate_array(scratch, query_count, np.int64),
        prune_thresholds=allocate_array(scratch, query_count, np.int64),
        distance_limits=allocate_array(scratch, query_count, np.float32),
        target_count=target_count,
    )
    for query_index in range(query_count):
        buffer.counts[query_index] = 0
        buffer.distance_limits[query_index] = max_distance
        buffer.prune_thresholds[query_index] = min(2 * target_count + LANES, capacity)
    return buffer


@inline
def _count_less_equal(values: Float32Array, value_count: int, limit: np.float32) -> int:
    match_count = 0
    for offset in range(0, value_count, LANES):
        match_count += count_set_bits(compare_less_equal(load(values, offset), limit))
    return match_count


@helper
def bound_kth_value(
    values: Float32Array, value_count: int, k: int, tolerance: int
) -> tuple[np.float32, np.float32]:
    """Return bounds (low, high) on the k-th smallest of `values[:value_count]`.

    Fewer than `k` values are <= low, and `k` or more are <= high. The bisection stops once those
    two counts differ by `tolerance` or less. The `LANES` elements after the values are overwritten.
    """
    store(values, value_count, broadcast(np.nan))
    minima = broadcast(np.inf)
    maxima = broadcast(-np.inf)
    for offset in range(0, value_count, LANES):
        minima = minimum(load(values, offset), minima)
        maxima = maximum(load(values, offset), maxima)
    low = reduce_min(minima)
    high = reduce_max(maxima)
    low_count = _count_less_equal(values, value_count, low)
    high_count = value_count
    if low_count >= k:
        return np.float32(-np.inf), low
    for _ in range(_MAX_BISECTION_STEP_COUNT):
        if high_count - low_count <= tolerance:
            break
        middle = np.float32(0.5) * (low + high)
        middle_count = _count_less_equal(values, value_count, middle)
        if middle_count >= k:
            high = middle
            high_count = middle_count
        else:
            low = middle
            low_count = middle_count
    return low, high


@helper
def prune_candidates(
    rows: Int32Matrix,
    lower_bounds: Float32Matrix,
    upper_bounds: Float32Matrix,
    query_index: int,
    candidate_count: int,
    target_count: int,
    distance_limit: np.float32,
) -> tuple[int, np.float32]:
    """Drop the candidates of one query that cannot be among its `target_count` nearest.

    `distance_limit` is lowered to about the `target_count`-th smallest upper bound, and candidates
    with a greater lower bound are removed. Returns the new candidate count and distance limit.
    """
    if candidate_count < target_count:
        return candidate_count, distance_limit
    tolerance = 1 + target_count // 8
    _, kth_upper_bound = bound_kth_value(
        upper_bounds[query_index], candidate_count, target_count, tolerance
    )
    distance_limit = min(distance_limit, kth_upper_bound)
    start = query_index * rows.shape[1]
    write_offset = start
    store(lower_bounds, start + candidate_count, broadcast(np.nan))
    for read_offset in range(start, start + candidate_count, LANES):
        bounds = load(lower_bounds, read_offset)
        lane_mask = compare_less_equal(bounds, distance_limit)
        compress_store(upper_bounds, write_offset, load(upper_bounds, read_offset), lane_mask)
        compress_store(rows, write_offset, load(rows, read_offset), lane_mask)
        compress_store(lower_bounds, write_offset, bounds, lane_mask)
        write_offset += count_set_bits(lane_mask)
    return write_offset - start, distance_limit


@inline
def push_candidates(
    buffer: CandidateBuffer,
    query_index: int,
    lane_mask: int,
    rows: Lanes,
    lower_bounds: Lanes,
    upper_bounds: Lanes,
) -> np.float32:
    """Append the lanes set in `lane_mask` to a query's candidates and return its distance limit.

    If pruning leaves the buffer more than three quarters full, the query's count becomes
    `OVERFLOWED` and its limit NaN, so that no further entry qualifies.
    """
    candidate_count = buffer.counts[query_index]
    stride = buffer.rows.shape[1]
    write_offset = query_index * stride + candidate_count
    compress_store(buffer.rows, write_offset, rows, lane_mask)
    compress_store(buffer.lower_bounds, write_offset, lower_bounds, lane_mask)
    compress_store(buffer.upper_bounds, write_offset, upper_bounds, lane_mask)
    candidate_count += count_set_bits(lane_mask)
    if candidate_count >= buffer.prune_thresholds[query_index]:
        capacity = stride - 2 * LANES
        candidate_count, distance_limit = prune_candidates(
            buffer.rows,
            buffer.lower_bounds,
            buffer.upper_bounds,
            query_index,
            candidate_count,
            buffer.target_count,
            buffer.distance_limits[query_index],
        )
        buffer.prune_thresholds[query_index] = min(2 * candidate_count + LANES, capacity)
        if 4 * candidate_count > 3 * capacity:
            candidate_count = OVERFLOWED
            distance_limit = np.float32(np.nan)
        buffer.distance_limits[query_index] = distance_limit
    buffer.counts[query_index] = candidate_count
    return buffer.distance_limits[query_index]


@inline
def get_row_set_capacity(row_count: int) -> int:
    """Return the length of the buffer that `reset_row_set` needs for `row_count` rows."""
    return _HASH_SLOTS_PER_ROW * row_count + 1


@inline
def reset_row_set(buffer: Int32Array, row_count: int) -> int:
    """Initialize a prefix of `buffer` as an empty hash set for `row_count` rows.

    Returns the length of that prefix, which is a power of two.
    """
    slot_count = 1
    while 2 * slot_count < _HASH_SLOTS_PER_ROW * row_count:
        slot_count *= 2
    buffer[:slot_count] = -1
    return slot_count


@inline
def _insert_row(row_set: Int32Array, row: int) -> bool:
    """Insert `row` into a hash set with linear probing, and return whether it was absent."""
    slot_mask = len(row_set) - 1
    slot = ((row * _HASH_MULTIPLIER) >> 15) & slot_mask
    # The product is zero if the slot is empty (-1) or holds `row`. Two separate comparisons would
    # cause branch mispredictions.
    while (row_set[to_uint32(slot)] + 1) * (row_set[to_uint32(slot)] - row):
        slot = (slot + 1) & slot_mask
    was_absent = row_set[to_uint32(slot)] < 0
    row_set[to_uint32(slot)] = row
    return was_absent


@inline
def append_distinct_candidates(
    source: CandidateColumns,
    start: int,
    end: int,
    row_set: Int32Array,
    target: CandidateColumns,
    target_count: int,
) -> int:
    """Append the candidates `start` to `end` of `source` whose rows are not yet in `row_set`.

    A row occurs once for each probed cell that it is assigned to. `target` already holds
    `target_count` candidates; returns its new count.
    """
    source_rows, source_lower_bounds, source_upper_bounds = source
    target_rows, target_lower_bounds, target_upper_bounds = target
    for i in range(start, end):
        # Writing unconditionally avoids a branch: the next candidate overwrites a duplicate.
        target_rows[target_count] = source_rows[i]
        target_lower_bounds[target_count] = source_lower_bounds[i]
        target_upper_bounds[target_count] = source_upper_bounds[i]
        target_count += _insert_row(row_set, source_rows[i])
    return target_count
