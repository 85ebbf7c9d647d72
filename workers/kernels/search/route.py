"""Routing: the selection of the cells that a query probes or that a record may be assigned to.

`centroid_ranking` orders the nearest cells, and the stop rule in this module decides how many of
them to take.
"""

import numpy as np

from shardivf_workers.kernels.quantization.encoding import IP, MIN_MAGNITUDE, compute_squared_norm
from shardivf_workers.kernels.runtime.array_types import (
    Float32Array,
    Float32Matrix,
    Int32Array,
    Int64Array,
    Int64Matrix,
    ReadOnlyVectors,
    to_int64,
)
from shardivf_workers.kernels.runtime.jit import allocating_helper, helper, kernel
from shardivf_workers.kernels.runtime.scratch import allocate_array, create_empty_scratch
from shardivf_workers.kernels.search.centroid_ranking import (
    CELLS_PER_COARSE_PROBE,
    QueryBatch,
    rank_cells,
)
from shardivf_workers.kernels.search.route_types import (
    CentroidIndex,
    ProbeParameters,
    RoutingStatistics,
)

__all__ = [
    "COMPARISON_COUNTS_ROW",
    "NEAREST_DISTANCES_ROW",
    "OFFSETS_ROW",
    "PROBE_COST_ENTRIES",
    "CentroidIndex",
    "ProbeParameters",
    "RoutingStatistics",
    "route_queries",
    "route_queries_with_scratch",
]

# The fixed cost of probing a list, as the number of entries that take as long to scan.
PROBE_COST_ENTRIES = 30
# If the stop rule needs more cells than were ranked, this many times more are ranked.
NPROBE_GROWTH_FACTOR = 4
# The budget multiplier for a query beyond `out_of_distribution_threshold`.
OUT_OF_DISTRIBUTION_BUDGET_FACTOR = 4
# The cap on the relative distance gap, so that a finite budget can reach distant clusters.
MAX_RELATIVE_GAP = 8.0
# The second-nearest cell is probed under any budget if its relative gap is within this value.
SECOND_PROBE_MAX_GAP = 1.0

# The rows of the int64 `summary` matrix that `route_queries` fills.
OFFSETS_ROW = 0
COMPARISON_COUNTS_ROW = 1
NEAREST_DISTANCES_ROW = 2


@helper
def _compute_nprobe(
    cells: Int32Array,
    distances: Float32Array,
    metric: int,
    distance_scale: float,
    statistics: RoutingStatistics,
    parameters: ProbeParameters,
) -> int:
    """Apply the stop rule of `parameters` to one query's ranked `cells`.

    Returns the number of cells to probe, or `len(cells) + 1` if more must be ranked to decide.
    """
    if not len(cells):
        return 1
    if not len(statistics.list_sizes):
        return min(len(cells), parameters.max_nprobe)

    nearest_distance = np.float64(distances[0])
    dispersion = statistics.cell_dispersions[cells[0]]
    if metric == IP:
        gap_scale = distance_scale * dispersion
    else:
        gap_scale = max(nearest_distance, 0) + dispersion / 4
    budget = parameters.budget
    if nearest_distance / distance_scale > parameters.out_of_distribution_threshold:
        budget *= OUT_OF_DISTRIBUTION_BUDGET_FACTOR
    # An integer power of a square root is much faster than a fractional power.
    doubled_exponent = to_int64(2 * parameters.gap_exponent)
    min_row_count = parameters.min_row_count

    cost = 0
    entry_count = 0
    max_list_size = 0
    for rank in range(len(cells) + 1):
        distance = distances[min(rank, len(cells) - 1)]
        # Either condition guarantees `min_row_count` distinct records.
        if max_list_size >= min_row_count or entry_count >= min_row_count * parameters.copies:
            if rank >= parameters.max_nprobe or distance > parameters.radius:
                return rank
            gap = min((distance - nearest_distance) / (gap_scale + MIN_MAGNITUDE), MAX_RELATIVE_GAP)
            exceeds_budget = (
                budget < np.inf and cost * np.sqrt(1 + gap) ** doubled_exponent > budget
            )
            if exceeds_budget and (rank > 1 or gap > SECOND_PROBE_MAX_GAP):
                return rank
        if rank < len(cells):
            list_size = statistics.list_sizes[cells[rank]]
            cost += min(list_size, statistics.list_size_cap) + PROBE_COST_ENTRIES
            entry_count += list_size
            max_list_size = max(max_list_size, list_size)
    return len(cells) + 1


@allocating_helper
def route_queries_with_scratch(
    scratch: Int64Array,
    coarse_index: CentroidIndex,
    cell_index: CentroidIndex,
    vectors: ReadOnlyVectors,
    rotated_vectors: Float32Matrix,
    statistics: RoutingStatistics,
    parameters: ProbeParameters,
    summary: Int64Matrix,
) -> Int32Array:
    """The form of `route_queries` that other kernels call; it allocates from `scratch`."""
    query_count = len(vectors)
    metric = cell_index.lists.metric
    offsets = summary[OFFSETS_ROW]
    comparison_counts = summary[COMPARISON_COUNTS_ROW]
    offsets[0] = 0
    comparison_counts[:] = 0
    scales = allocate_array(scratch, query_count, np.float32)
    for query_index in range(query_count):
        if metric == IP:
            query_norm = np.sqrt(compute_squared_norm(vectors[query_index]))
            scales[query_index] = max(query_norm, MIN_MAGNITUDE)
        else:
            scales[query_index] = 1
    batch = QueryBatch(vectors, rotated_vectors, scales)
    batch_ranking = rank_cells(
        scratch, coarse_index, cell_index, batch, statistics, parameters, comparison_counts
    )

    # A ranking of this many cells searches every coarse cluster and keeps every centroid.
    exhaustive_count = max(
        cell_index.centroid_count * cell_index.copies,
        CELLS_PER_COARSE_PROBE * coarse_index.centroid_count,
    )
    probed_cells = allocate_array(scratch, len(batch_ranking.cells), np.int32)
    for query_index in range(query_count):
        ranking = batch_ranking
        ranking_index = query_index
        requested_count = parameters.initial_nprobe
        scale = scales[query_index]
        while True:
            start = ranking.offsets[ranking_index]
            end = ranking.offsets[ranking_index + 1]
            cells = ranking.cells[start:end]
            distances = ranking.distances[start:end]
            nprobe = _compute_nprobe(cells, distances, metric, scale, statistics, parameters)
            is_exhaustive = (
                len(cells) == cell_index.centroid_count or requested_count >= exhaustive_count
            )
            if nprobe <= len(cells) or is_exhaustive:
                break
            # Rank more cells, for this query alone.
            requested_count *= NPROBE_GROWTH_FACTOR
            # Numba supports neither `_replace` nor a starred expression among other arguments.
            fields = (requested_count,) + parameters[1:]  # noqa: RUF005
            query_slice = slice(query_index, query_index + 1)
            ranking = rank_cells(
                scratch,
                coarse_index,
                cell_index,
                QueryBatch(vectors[query_slice], rotated_vectors[query_slice], scales[query_slice]),
                statistics,
                ProbeParameters(*fields),
                comparison_counts[query_slice],
            )
            ranking_index = 0

        nprobe = min(nprobe, len(cells))
        write_offset = offsets[query_index]
        if write_offset + nprobe > len(probed_cells):
            grown_cells = allocate_array(scratch, 2 * (write_offset + nprobe), np.int32)
            for i in range(write_offset):
                grown_cells[i] = probed_cells[i]
            probed_cells = grown_cells
        for i in range(nprobe):
            probed_cells[write_offset + i] = cells[i]
        offsets[query_index + 1] = write_offset + nprobe
        nearest_distance = np.float64(distances[0] / scale)
        summary[NEAREST_DISTANCES_ROW, query_index] = nearest_distance.view(np.int64)
    return probed_cells[: offsets[query_count]]


@kernel
def route_queries(
    coarse_index: CentroidIndex,
    cell_index: CentroidIndex,
    vectors: ReadOnlyVectors,
    rotated_vectors: Float32Matrix,
    statistics: RoutingStatistics,
    parameters: ProbeParameters,
    summary: Int64Matrix,
) -> Int32Array:
    """Return the cells that each of `vectors` probes, concatenated in query order.

    `rotated_vectors` holds the same vectors after rotation. If `statistics.list_sizes` is empty,
    each vector gets up to `parameters.initial_nprobe` cells.

    `summary` has the shape (3, len(vectors) + 1). Its rows receive the offsets of each vector's
    cells, the number of centroids compared, and the float64 bit pattern of the distance to the
    nearest centroid. Under ip, that distance is for a vector of unit length.
    """
    scratch = create_empty_scratch()
    return route_queries_with_scratch(
        scratch, coarse_index, cell_index, vectors, rotated_vectors, statistics, parameters, summary
    )
