"""Routing, scanning and re-ranking of one query in a single kernel call.

Each kernel call from Python costs microseconds, which is significant for one query. The posting
lists must be mapped in this process.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.quantization import product
from shardivf_workers.kernels.quantization.encoding import PQ_BITS, CodecParameters, rotate_vectors
from shardivf_workers.kernels.runtime.array_types import (
    Bitmap,
    Float32Array,
    Float32Matrix,
    Int32Array,
    Int64Array,
    Int64Matrix,
    ReadOnlyVectors,
    to_int64,
)
from shardivf_workers.kernels.runtime.jit import kernel
from shardivf_workers.kernels.runtime.packed_arguments import create_packing_intrinsics
from shardivf_workers.kernels.runtime.scratch import allocate_array, create_scratch
from shardivf_workers.kernels.search.probe_pruning import prune_unreachable_probes
from shardivf_workers.kernels.search.rerank import (
    MergedCandidates,
    Neighbors,
    RowColumns,
    rerank_candidates_with_scratch,
)
from shardivf_workers.kernels.search.route import (
    OFFSETS_ROW,
    CentroidIndex,
    ProbeParameters,
    RoutingStatistics,
    route_queries_with_scratch,
)
from shardivf_workers.kernels.search.scan import (
    CANDIDATE_COUNTS_ROW,
    SCANNED_COUNTS_ROW,
    scan_lists_with_scratch,
)
from shardivf_workers.kernels.search.scan_types import (
    DistanceBias,
    Probes,
    ScanParameters,
    ScanSubset,
)
from shardivf_workers.kernels.storage.list_layout import ListView

# The size of the scratch block of one search, which suffices at k = 10. From 128 KiB, glibc may
# serve each allocation with a new mapping.
SCRATCH_BYTES = 120 << 10


class FusedSearchArguments(NamedTuple):
    """The arguments of a search that do not depend on the query.

    If `fixed_cells` is not empty, those cells are probed and routing is skipped. If
    `residual_origins` is empty, no probe is pruned by `max_distance`.
    """

    rotation_signs: Float32Matrix
    coarse_index: CentroidIndex
    cell_index: CentroidIndex
    statistics: RoutingStatistics
    probe_parameters: ProbeParameters
    fixed_cells: Int32Array
    residual_origins: Float32Matrix
    cell_radii: Float32Array
    codec_parameters: CodecParameters
    lists: ListView
    scan_parameters: ScanParameters
    filter_bitmap: Bitmap
    columns: RowColumns
    max_distance: float


_get_packed_word_count, _pack, _unpack = create_packing_intrinsics(FusedSearchArguments)


@kernel
def _pack_arguments(arguments: FusedSearchArguments) -> Int64Array:
    packed_arguments = np.empty(_get_packed_word_count(), np.int64)
    _pack(packed_arguments, arguments)
    return packed_arguments


@kernel
def _search_query(
    packed_arguments: Int64Array,
    query: ReadOnlyVectors,
    ids: Int64Matrix,
    distances: Float32Matrix,
    hit_counts: Int64Array,
    scanned_counts: Int64Array,
    probed_cells: Int32Array,
) -> int:
    arguments = _unpack(packed_arguments)
    lists = arguments.lists
    # `to_int64` keeps Numba from compiling further copies of the callees for literal arguments.
    zero = to_int64(0)
    one = to_int64(1)
    two = to_int64(2)
    scratch_block = np.empty(SCRATCH_BYTES // 8, np.int64)
    scratch = create_scratch(scratch_block)

    # Route.
    rotated_query = allocate_array(scratch, (one, lists.padded_dim), np.float32)
    rotate_vectors(query, arguments.rotation_signs, lists.metric, rotated_query)
    route_summary = allocate_array(scratch, (to_int64(3), two), np.int64)
    if len(arguments.fixed_cells):
        cells = arguments.fixed_cells.copy()
        route_summary[OFFSETS_ROW, 0] = 0
        route_summary[OFFSETS_ROW, 1] = len(cells)
    else:
        cells = route_queries_with_scratch(
            scratch,
            arguments.coarse_index,
            arguments.cell_index,
            query,
            rotated_query,
            arguments.statistics,
            arguments.probe_parameters,
            route_summary,
        )
    probes = Probes(route_summary[OFFSETS_ROW], cells)
    if arguments.max_distance < np.inf and len(arguments.residual_origins):
        prune_unreachable_probes(
            lists.metric,
            rotated_query,
            arguments.residual_origins,
            arguments.cell_radii,
            arguments.scan_parameters.max_distance,
            probes,
        )

    # Scan.
    scan_summary = allocate_array(scratch, (two, one), np.int64)
    no_factors = rotated_query[0, :0]
    prepared_query = rotated_query
    if lists.bits == PQ_BITS:
        prepared_query = product.append_lookup_tables(arguments.codec_parameters, rotated_query)
    result = scan_lists_with_scratch(
        scratch,
        lists,
        prepared_query,
        probes,
        arguments.scan_parameters,
        DistanceBias(no_factors, no_factors),
        ScanSubset(arguments.filter_bitmap, zero, one),
        scan_summary,
    )
    scanned_counts[0] = scan_summary[SCANNED_COUNTS_ROW, 0]

    # Re-rank.
    offsets = allocate_array(scratch, (one, two), np.int64)
    offsets[0, 0] = 0
    offsets[0, 1] = scan_summary[CANDIDATE_COUNTS_ROW, 0]
    corrupt_address = rerank_candidates_with_scratch(
        scratch,
        arguments.columns,
        lists.metric,
        query,
        MergedCandidates(
            offsets, result[0], result[1].view(np.float32), result[2].view(np.float32)
        ),
        arguments.max_distance,
        Neighbors(ids, distances, hit_counts),
        zero,
        one,
    )
    probe_count = min(route_summary[OFFSETS_ROW, 1], len(probed_cells))
    for probe in range(probe_count):
        probed_cells[probe] = cells[probe]
    # Numba frees an array after its last use, so this write keeps the scratch memory alive.
    scratch_block[0] = 0
    return -corrupt_address if corrupt_address else probe_count


class FusedSearch:
    """A prepared single-query search, valid while the index that `arguments` refer to is unchanged.

    Threads may share an instance.

    Attributes:
        arguments: Keeps alive the arrays whose addresses the packed arguments contain.
        run: `run(query, ids, distances, hit_counts, scanned_counts, probed_cells)` searches for
            `query`, of shape (1, dim), and fills the other arrays. It returns the number of cells
            that it wrote to `probed_cells`, which may be empty, or the negated address of a
            corrupt vector. Returning an array would cost microseconds.
    """

    def __init__(self, arguments: FusedSearchArguments) -> None:
        self.arguments = arguments
        packed_arguments = _pack_arguments(arguments)
        self.run: Callable[..., int] = functools.partial(_search_query, packed_arguments)
