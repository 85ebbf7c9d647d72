"""Ranking of the cells nearest to a query, through a two-level centroid index.

The cell centroids are assigned to coarse clusters, quantized and scanned in the same way as
records. An exact distance is computed only where the bounds cannot decide a centroid's rank.
"""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.quantization.encoding import IP
from shardivf_workers.kernels.runtime.array_types import (
    Float32Array,
    Float32Matrix,
    Float64Array,
    Int32Array,
    Int64Array,
    ReadOnlyVectors,
    to_int64,
)
from shardivf_workers.kernels.runtime.jit import allocating_helper, helper
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.scratch import allocate_array
from shardivf_workers.kernels.search.candidates import (
    append_distinct_candidates,
    bound_kth_value,
    get_row_set_capacity,
    reset_row_set,
)
from shardivf_workers.kernels.search.rerank import compute_distance, convert_query
from shardivf_workers.kernels.search.route_types import (
    CentroidIndex,
    ProbeParameters,
    RoutingStatistics,
)
from shardivf_workers.kernels.search.scan import (
    CANDIDATE_COUNTS_ROW,
    SCANNED_COUNTS_ROW,
    scan_lists_with_scratch,
)
from shardivf_workers.kernels.search.scan_types import (
    NOT_SCANNED,
    DistanceBias,
    Probes,
    ScanParameters,
    ScanSubset,
)
from shardivf_workers.kernels.search.sorting import (
    allocate_key_buffer,
    decode_distance,
    decode_index,
    encode_key,
    sort_keys,
)

# The number of queries that are scanned together. Their candidate buffers fit the L2 cache.
QUERIES_PER_CHUNK = 256
# If the bounds on a distance are wider than this fraction of it, the exact distance is computed.
MAX_RELATIVE_BOUND_WIDTH = np.float32(0.25)
# One additional coarse cluster is searched per this many cells to rank.
CELLS_PER_COARSE_PROBE = 16
# The half-width of the bounds on the distance of a coarse centroid, in standard deviations.
COARSE_SIGMAS = 2.0

# The first two fields are replaced for each search.
_COARSE_PARAMETERS = ProbeParameters(initial_nprobe=0, max_nprobe=0, sigmas=COARSE_SIGMAS)


class QueryBatch(NamedTuple):
    """The queries to route, before and after rotation.

    `distance_scales` holds the norm of each query under ip, where distances are proportional to
    it, and 1 under the other metrics.
    """

    vectors: ReadOnlyVectors
    rotated_queries: Float32Matrix
    distance_scales: Float32Array


class RankedCells(NamedTuple):
    """The cells of query i are `cells[offsets[i] : offsets[i + 1]]`, by ascending `distances`."""

    offsets: Int64Array
    cells: Int32Array
    distances: Float32Array


class _QueryScratch(NamedTuple):
    """The working memory for the candidate centroids of one query."""

    cells: Int32Array
    lower_bounds: Float32Array
    upper_bounds: Float32Array
    keys: Int64Array
    query_float64: Float64Array


@helper
def _compute_sort_keys(
    index: CentroidIndex,
    vector: Float32Array,
    distance_scale: float,
    statistics: RoutingStatistics,
    parameters: ProbeParameters,
    workspace: _QueryScratch,
    candidate_count: int,
) -> None:
    """Write a sort key for each candidate in `workspace`, from its estimated or exact distance."""
    cells = workspace.cells
    lower_bounds = workspace.lower_bounds
    upper_bounds = workspace.upper_bounds
    metric = index.lists.metric
    exact_nprobe = parameters.exact_nprobe

    # A centroid is certainly among the `exact_nprobe` nearest if its upper bound is within
    # `accept_threshold`, and certainly not if its lower bound exceeds `reject_threshold`.
    accept_threshold = np.float32(np.inf)
    reject_threshold = np.float32(np.inf)
    if 0 < exact_nprobe < candidate_count:
        accept_threshold, _ = bound_kth_value(lower_bounds, candidate_count, exact_nprobe + 1, 1)
        _, reject_threshold = bound_kth_value(upper_bounds, candidate_count, exact_nprobe, 1)

    is_query_converted = False
    for i in range(candidate_count):
        lower_bound = lower_bounds[i]
        upper_bound = upper_bounds[i]
        distance = min(np.float32(0.5) * (lower_bound + upper_bound), upper_bound)
        magnitude = distance_scale * statistics.typical_dispersion if metric == IP else distance
        needs_exact_distance = (
            (not exact_nprobe and upper_bound - lower_bound > MAX_RELATIVE_BOUND_WIDTH * magnitude)
            or (upper_bound > accept_threshold and lower_bound <= reject_threshold)
            or lower_bound <= parameters.radius < upper_bound
        )
        if needs_exact_distance:
            if not is_query_converted:
                convert_query(metric, vector, workspace.query_float64)
                is_query_converted = True
            distance_bias = 0.0
            if parameters.spread_weight:
                dispersion = statistics.cell_dispersions[cells[i]]
                distance_bias = parameters.spread_weight * distance_scale * dispersion
            centroid = index.centroids[cells[i]]
            exact_distance = compute_distance(metric, workspace.query_float64, centroid)
            distance = np.float32(exact_distance + distance_bias)
        # Ties are broken by cell, so that assignment and search agree on them.
        workspace.keys[i] = encode_key(distance, cells[i])


@helper
def _append_ranked_cells(
    keys: Int64Array, key_count: int, max_cell_count: int, ranked: RankedCells, query_index: int
) -> None:
    """Sort `keys`, and write the first `max_cell_count` as the cells of query `query_index`."""
    sorted_offset = sort_keys(keys, key_count)
    start = ranked.offsets[query_index]
    cell_count = min(key_count, max_cell_count)
    for rank in range(cell_count):
        key = keys[sorted_offset + rank]
        ranked.cells[start + rank] = decode_index(key)
        ranked.distances[start + rank] = decode_distance(key)
    ranked.offsets[query_index + 1] = start + cell_count


@allocating_helper
def _rank_centroids(
    scratch: Int64Array,
    index: CentroidIndex,
    batch: QueryBatch,
    probes: Probes,
    statistics: RoutingStatistics,
    parameters: ProbeParameters,
    comparison_counts: Int64Array,
) -> RankedCells:
    """Return each query's `initial_nprobe` nearest centroids in the lists of `index` it probes.

    The number of centroids that each query scans is added to `comparison_counts`.
    """
    query_count, dim = batch.vectors.shape
    nprobe = parameters.initial_nprobe
    ranked = RankedCells(
        offsets=allocate_array(scratch, query_count + 1, np.int64),
        cells=allocate_array(scratch, query_count * nprobe, np.int32),
        distances=allocate_array(scratch, query_count * nprobe, np.float32),
    )
    ranked.offsets[0] = 0
    bias_factor_count = query_count if parameters.spread_weight else 0
    bias_factors = allocate_array(scratch, bias_factor_count, np.float32)
    for i in range(len(bias_factors)):
        bias_factors[i] = parameters.spread_weight * batch.distance_scales[i]

    # A scan rarely meets every copy of a centroid, so only an exact ranking allows for all of them.
    is_exact = parameters.exact_nprobe == nprobe or parameters.radius < np.inf
    copies = index.copies if is_exact else min(index.copies, 2)
    scan_parameters = ScanParameters(nprobe * copies, np.inf, parameters.sigmas, parameters.sigmas)
    # `to_int64` keeps Numba from compiling a second scan, specialized for literal arguments.
    zero = to_int64(0)
    full_scan = ScanSubset(allocate_array(scratch, zero, np.uint8), zero, to_int64(1))

    query_index = 0
    while query_index < query_count:
        chunk_end = min(query_index + QUERIES_PER_CHUNK, query_count)
        summary = allocate_array(scratch, (2, chunk_end - query_index), np.int64)
        result = scan_lists_with_scratch(
            scratch,
            index.lists,
            batch.rotated_queries[query_index:chunk_end],
            Probes(probes.offsets[query_index : chunk_end + 1], probes.cells),
            scan_parameters,
            DistanceBias(statistics.cell_dispersions, bias_factors[query_index:chunk_end]),
            full_scan,
            summary,
        )
        source = (result[0], result[1].view(np.float32), result[2].view(np.float32))
        max_count = zero
        for candidate_count in summary[CANDIDATE_COUNTS_ROW]:
            max_count = max(max_count, candidate_count)
        bounds = allocate_array(scratch, (2, max_count + LANES), np.float32)
        row_set_buffer = allocate_array(scratch, get_row_set_capacity(max_count), np.int32)
        workspace = _QueryScratch(
            cells=allocate_array(scratch, max_count, np.int32),
            lower_bounds=bounds[0],
            upper_bounds=bounds[1],
            keys=allocate_key_buffer(scratch, max_count),
            query_float64=allocate_array(scratch, dim, np.float64),
        )
        target = (workspace.cells, workspace.lower_bounds, workspace.upper_bounds)

        start = zero
        for member in range(summary.shape[1]):
            candidate_count = summary[CANDIDATE_COUNTS_ROW, member]
            if candidate_count == NOT_SCANNED:
                break  # The next chunk starts with this query.
            end = start + candidate_count
            row_set = row_set_buffer[: reset_row_set(row_set_buffer, candidate_count)]
            cell_count = append_distinct_candidates(source, start, end, row_set, target, zero)
            vector = batch.vectors[query_index]
            scale = batch.distance_scales[query_index]
            _compute_sort_keys(index, vector, scale, statistics, parameters, workspace, cell_count)
            _append_ranked_cells(workspace.keys, cell_count, nprobe, ranked, query_index)
            comparison_counts[query_index] += summary[SCANNED_COUNTS_ROW, member]
            query_index += 1
            start = end
    return ranked


@allocating_helper
def rank_cells(
    scratch: Int64Array,
    coarse_index: CentroidIndex,
    cell_index: CentroidIndex,
    batch: QueryBatch,
    statistics: RoutingStatistics,
    parameters: ProbeParameters,
    comparison_counts: Int64Array,
) -> RankedCells:
    """Return up to `parameters.initial_nprobe` cells for each query, from its coarse clusters.

    The number of centroids that each query scans, on both levels, is added to `comparison_counts`.
    """
    query_count = len(batch.vectors)
    cluster_count = coarse_index.centroid_count
    nprobe = parameters.initial_nprobe
    unclamped_coarse_nprobe = (
        parameters.coarse_probe_factor * np.sqrt(nprobe + 8.0) + nprobe / CELLS_PER_COARSE_PROBE
    )
    coarse_nprobe = int(min(unclamped_coarse_nprobe, cluster_count))

    # Each query starts with either every list of `cell_index` or the only list of `coarse_index`.
    probes_per_query = cluster_count if coarse_nprobe == cluster_count else 1
    probes = Probes(
        offsets=allocate_array(scratch, query_count + 1, np.int64),
        cells=allocate_array(scratch, query_count * probes_per_query, np.int32),
    )
    for query_index in range(query_count + 1):
        probes.offsets[query_index] = query_index * probes_per_query
    for i in range(query_count * probes_per_query):
        probes.cells[i] = i % probes_per_query
    if coarse_nprobe < cluster_count:
        # Numba supports neither `_replace` nor a starred expression among other arguments.
        fields = (coarse_nprobe, coarse_nprobe) + _COARSE_PARAMETERS[2:]  # noqa: RUF005
        coarse_parameters = ProbeParameters(*fields)
        clusters = _rank_centroids(
            scratch, coarse_index, batch, probes, statistics, coarse_parameters, comparison_counts
        )
        probes = Probes(clusters.offsets, clusters.cells)
    return _rank_centroids(
        scratch, cell_index, batch, probes, statistics, parameters, comparison_counts
    )
