"""The posting list scan: from queries and their probes to candidates with distance bounds.

The probes of a batch are grouped by cell, so that a list is read from memory once for all of its
queries. `scan_loop` contains the inner loops.
"""

import numpy as np

from shardivf_workers.kernels.runtime.array_types import (
    Bitmap,
    Float32Matrix,
    Int32Matrix,
    Int64Array,
    Int64Matrix,
)
from shardivf_workers.kernels.runtime.jit import allocating_helper, kernel
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.scratch import allocate_array, create_empty_scratch
from shardivf_workers.kernels.runtime.simd import broadcast, load, reduce_add
from shardivf_workers.kernels.search.candidates import (
    OVERFLOWED,
    CandidateBuffer,
    create_candidate_buffer,
    prune_candidates,
)
from shardivf_workers.kernels.search.scan_loop import ScanSchedule, create_group_state, scan_probes
from shardivf_workers.kernels.search.scan_types import (
    FULL_SCAN,
    NO_DISTANCE_BIAS,
    NOT_SCANNED,
    Candidates,
    DistanceBias,
    Probes,
    ScanParameters,
    ScanSubset,
)
from shardivf_workers.kernels.storage.list_layout import (
    EXTENT_SIZE,
    EXTENT_TOMBSTONE_COUNT,
    ListView,
)

# The minimum capacity of a query's candidate buffer beyond 4 * `candidate_count`. At k = 10, real
# data sets produce from tens to a few hundred candidates.
MIN_EXTRA_CAPACITY = 512
# A long scan gets one extra buffer slot per this many entries, because the wide bounds of an
# exhaustive scan produce thousands of candidates.
ENTRIES_PER_EXTRA_SLOT = 24
# Probes are grouped by cell only if there is more than one per this many cells. With fewer,
# grouping costs more than it saves.
MAX_CELLS_PER_GROUPED_PROBE = 8
# A result ends with the query at which its total candidate count reaches this limit.
MAX_CANDIDATE_COUNT = 1 << 22

# The rows of the int64 `summary` matrix of a scan, which has one column for each query.
CANDIDATE_COUNTS_ROW = 0
SCANNED_COUNTS_ROW = 1


@allocating_helper
def _schedule_probes(
    scratch: Int64Array, lists: ListView, probes: Probes, part_index: int, part_count: int
) -> ScanSchedule:
    """Order the probes of the lists that are in `lists` and in the given part of the cells.

    A counting sort groups the probes by cell, in two rounds. The first round has the nearest cell
    of each query, which gives it a tight distance limit for the second.
    """
    query_count = len(probes.offsets) - 1
    max_probe_count = probes.offsets[-1] - probes.offsets[0]
    list_offsets = lists.offsets
    cell_count = len(list_offsets)
    # A sort key is the cell in the first round, and the cell plus `cell_count` in the second.
    keys = allocate_array(scratch, max_probe_count, np.int64)
    query_indices = allocate_array(scratch, max_probe_count, np.int32)
    probe_count = 0
    for query_index in range(query_count):
        first_probe = probe_count
        for cell in probes.cells[probes.offsets[query_index] : probes.offsets[query_index + 1]]:
            if 0 <= cell < cell_count:
                keys[probe_count] = cell + (cell_count if probe_count > first_probe else 0)
                query_indices[probe_count] = query_index
                has_list = list_offsets[cell] >= 0
                is_in_part = part_count == 1 or cell % part_count == part_index
                probe_count += has_list & is_in_part

    schedule = ScanSchedule(
        list_offsets=allocate_array(scratch, probe_count, np.int64),
        query_indices=allocate_array(scratch, probe_count, np.int32),
    )
    should_group = query_count > 1 and probe_count * MAX_CELLS_PER_GROUPED_PROBE > cell_count
    bucket_offsets = allocate_array(scratch, 2 * cell_count + 1 if should_group else 1, np.int32)
    bucket_offsets[:] = 0
    if should_group:
        for i in range(probe_count):
            bucket_offsets[keys[i] + 1] += 1
        for bucket in range(2 * cell_count):
            bucket_offsets[bucket + 1] += bucket_offsets[bucket]
    for i in range(probe_count):
        key = keys[i]
        bucket = key if should_group else 0
        probed_cell = key - cell_count if key >= cell_count else key
        position = bucket_offsets[bucket]
        schedule.list_offsets[position] = list_offsets[probed_cell]
        schedule.query_indices[position] = query_indices[i]
        bucket_offsets[bucket] += 1
    return schedule


@allocating_helper
def _collect_candidates(
    scratch: Int64Array,
    lists: ListView,
    queries: Float32Matrix,
    schedule: ScanSchedule,
    parameters: ScanParameters,
    bias: DistanceBias,
    filter_bitmap: Bitmap,
    capacity: int,
) -> CandidateBuffer:
    """Scan `schedule` into a new buffer of `capacity` candidates per query, and prune it."""
    query_count = len(queries)
    query_norms = allocate_array(scratch, query_count, np.float32)
    for query_index in range(query_count):
        squares = broadcast(0.0)
        query_offset = query_index * queries.shape[1]
        for offset in range(query_offset, query_offset + lists.padded_dim, LANES):
            components = load(queries, offset)
            squares = squares + components * components
        query_norms[query_index] = np.sqrt(reduce_add(squares))

    group = create_group_state(scratch, lists, query_count, bias, filter_bitmap)
    buffer = create_candidate_buffer(
        scratch, query_count, capacity, parameters.candidate_count, parameters.max_distance
    )
    scan_probes(lists, queries, query_norms, schedule, parameters, group, buffer)
    for query_index in range(query_count):
        buffer.counts[query_index], _ = prune_candidates(
            buffer.rows,
            buffer.lower_bounds,
            buffer.upper_bounds,
            query_index,
            buffer.counts[query_index],
            parameters.candidate_count,
            buffer.distance_limits[query_index],
        )
    return buffer


@allocating_helper
def scan_lists_with_scratch(
    scratch: Int64Array,
    lists: ListView,
    queries: Float32Matrix,
    probes: Probes,
    parameters: ScanParameters,
    bias: DistanceBias,
    subset: ScanSubset,
    summary: Int64Matrix,
) -> Int32Matrix:
    """The form of `scan_lists` that other kernels call; it allocates from `scratch`.

    Returns a matrix of three rows, with one column for each candidate: the candidate's row, and
    the float32 bit patterns of its lower and upper bounds. Trailing columns may be unused.
    `summary` receives each query's candidate count, or `NOT_SCANNED`, and its scanned entry count.
    """
    query_count = len(queries)
    words = lists.words
    counts = summary[CANDIDATE_COUNTS_ROW]
    scanned_counts = summary[SCANNED_COUNTS_ROW]
    filter_bitmap, part_index, part_count = subset
    schedule = _schedule_probes(scratch, lists, probes, part_index, part_count)
    scanned_counts[:] = 0
    for i in range(len(schedule.list_offsets)):
        list_offset = schedule.list_offsets[i]
        live_count = words[list_offset + EXTENT_SIZE] - words[list_offset + EXTENT_TOMBSTONE_COUNT]
        scanned_counts[schedule.query_indices[i]] += live_count
    extra_slot_count = min(scanned_counts.sum() // ENTRIES_PER_EXTRA_SLOT, MAX_CANDIDATE_COUNT)
    extra_capacity = max(MIN_EXTRA_CAPACITY, extra_slot_count // max(query_count, 1))
    capacity = 4 * parameters.candidate_count + extra_capacity
    batch_buffer = _collect_candidates(
        scratch, lists, queries, schedule, parameters, bias, filter_bitmap, capacity
    )

    counts[:] = NOT_SCANNED
    result_capacity = 0
    included_count = 0
    while included_count < query_count and result_capacity < MAX_CANDIDATE_COUNT:
        if batch_buffer.counts[included_count] == OVERFLOWED:
            result_capacity += scanned_counts[included_count]
        else:
            result_capacity += batch_buffer.counts[included_count]
        included_count += 1

    result = allocate_array(scratch, (3, result_capacity), np.int32)
    result_offset = 0
    for query_index in range(included_count):
        buffer = batch_buffer
        buffer_row = query_index
        if batch_buffer.counts[query_index] == OVERFLOWED:
            # Near-duplicates defeat pruning. Scan this query again, with capacity for every entry.
            query_probes = Probes(probes.offsets[query_index : query_index + 2], probes.cells)
            query_slice = slice(query_index, query_index + 1)
            buffer = _collect_candidates(
                scratch,
                lists,
                queries[query_slice],
                _schedule_probes(scratch, lists, query_probes, part_index, part_count),
                parameters,
                DistanceBias(bias.row_factors, bias.query_factors[query_slice]),
                filter_bitmap,
                2 * scanned_counts[query_index],
            )
            buffer_row = 0
        counts[query_index] = buffer.counts[buffer_row]
        for i in range(counts[query_index]):
            column = result_offset + i
            result[0, column] = buffer.rows[buffer_row, i]
            result[1, column] = np.float32(buffer.lower_bounds[buffer_row, i]).view(np.int32)
            result[2, column] = np.float32(buffer.upper_bounds[buffer_row, i]).view(np.int32)
        result_offset += counts[query_index]
    return result


@kernel
def _scan_lists_kernel(
    lists: ListView,
    queries: Float32Matrix,
    probes: Probes,
    parameters: ScanParameters,
    bias: DistanceBias,
    subset: ScanSubset,
    summary: Int64Matrix,
) -> Int32Matrix:
    scratch = create_empty_scratch()
    return scan_lists_with_scratch(
        scratch, lists, queries, probes, parameters, bias, subset, summary
    )


def scan_lists(
    lists: ListView,
    queries: Float32Matrix,
    probes: Probes,
    parameters: ScanParameters,
    bias: DistanceBias = NO_DISTANCE_BIAS,
    subset: ScanSubset = FULL_SCAN,
) -> Candidates:
    """Scan the probed cells that have a list in `lists`, and return each query's candidates.

    `queries` must come from `codecs.prepare_queries`. If the candidates exceed
    `MAX_CANDIDATE_COUNT`, the result covers only a prefix of `queries`.
    """
    summary = np.empty((2, len(queries)), np.int64)
    result = _scan_lists_kernel(lists, queries, probes, parameters, bias, subset, summary)
    counts = summary[CANDIDATE_COUNTS_ROW]
    scanned_counts = summary[SCANNED_COUNTS_ROW]
    if counts[-1] == NOT_SCANNED:
        included_count = np.argmin(counts)
        counts = counts[:included_count]
        scanned_counts = scanned_counts[:included_count]
    # For a single query, indexing is faster than a NumPy reduction.
    end = counts[0] if len(queries) == 1 else counts.sum()
    bounds = result.view(np.float32)
    return Candidates(counts, scanned_counts, result[0, :end], bounds[1, :end], bounds[2, :end])
