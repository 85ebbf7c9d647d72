"""Kernels for recall calibration: exact neighbors of sample queries, and which are probed."""

from typing import NamedTuple

import numpy as np

from shardivf_workers.kernels.quantization.encoding import (
    MIN_MAGNITUDE,
    compute_squared_norm,
    get_normalization_factor,
)
from shardivf_workers.kernels.runtime.array_types import (
    BoolMatrix,
    Float32Array,
    Float32Matrix,
    Float64Tensor,
    Int32Array,
    Int32Tensor,
    Int64Array,
    Int64Matrix,
    Int64Tensor,
    ReadOnlyVectors,
)
from shardivf_workers.kernels.runtime.jit import helper, kernel
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.runtime.simd import compare_less_equal, load
from shardivf_workers.kernels.search.rerank import compute_distance, convert_query, push_hit
from shardivf_workers.kernels.search.scan_types import Candidates, Probes

# The number of vectors that `mark_near_canaries` multiplies at a time, one for each accumulator.
_VECTORS_PER_TILE = 4


class NeighborHeaps(NamedTuple):
    """A max-heap of the nearest rows for each sample query and sampling level.

    `distances` and `rows` have the shape (query count, level count, heap size). `source_rows` has
    the row that each query was sampled from, or -1 for a user's query. A sampled query excludes
    its source record and exact duplicates of it, which would be trivial to find.
    """

    queries: Float32Matrix
    source_rows: Int64Array
    distances: Float64Tensor
    rows: Int64Tensor


class PackedCanaries(NamedTuple):
    """Canary queries in the layout of `mark_near_canaries`.

    Each row of `blocks` holds `LANES` canaries relative to `origin`, as a flattened (dim, LANES)
    matrix. `thresholds` has one element for each canary, including those that pad the last block.
    """

    origin: Float32Array
    blocks: Float32Matrix
    thresholds: Float32Array
    norm_coefficient: float


@helper
def _is_different(left: Float32Array, right: Float32Array) -> bool:
    equal_count = 0
    while equal_count < len(left) and left[equal_count] == right[equal_count]:
        equal_count += 1
    return equal_count < len(left)


@kernel
def update_neighbor_heaps(
    heaps: NeighborHeaps,
    metric: int,
    vectors: ReadOnlyVectors,
    rows: Int32Array,
    sampling_level: int,
    candidates: Candidates,
) -> None:
    """Push the records (`vectors`, `rows`) to the heaps of levels 0 to `sampling_level`.

    `candidates` comes from a scan with reversed roles, in which each record scanned the sample
    queries. `candidates.rows` therefore holds query indices.
    """
    vector_float64 = np.empty(vectors.shape[1], np.float64)
    end = 0
    for i in range(len(candidates.counts)):
        start = end
        end += candidates.counts[i]
        if start < end:
            convert_query(metric, vectors[i], vector_float64)
        for query_index in candidates.rows[start:end]:
            query = heaps.queries[query_index]
            if heaps.source_rows[query_index] < 0 or _is_different(vectors[i], query):
                distance = compute_distance(metric, vector_float64, query)
                for level in range(sampling_level + 1):
                    heap_distances = heaps.distances[query_index, level]
                    heap_rows = heaps.rows[query_index, level]
                    push_hit(heap_distances, heap_rows, distance, rows[i], np.inf)


@kernel
def mark_near_canaries(
    canaries: PackedCanaries, metric: int, vectors: ReadOnlyVectors, near_masks: Int64Matrix
) -> None:
    """Set bit j of `near_masks[i, block]` if vector i is near the canary in lane j of `block`.

    With both relative to `canaries.origin`, a vector is near a canary if their dot product exceeds
    `threshold + norm_coefficient * (squared norm of the vector)`. BLAS could compute the products,
    but its threads keep spinning after the call.
    """
    dim = vectors.shape[1]
    last_index = len(vectors) - 1
    # The vectors are negated, so that each accumulator ends as its threshold minus a dot product.
    negated = np.empty((_VECTORS_PER_TILE, dim), np.float32)
    norm_terms = np.empty(_VECTORS_PER_TILE, np.float32)
    for tile_start in range(0, len(vectors), _VECTORS_PER_TILE):
        for i in range(_VECTORS_PER_TILE):
            vector = vectors[min(tile_start + i, last_index)]
            factor = get_normalization_factor(metric, vector)
            for j in range(dim):
                negated[i, j] = canaries.origin[j] - np.float32(vector[j] * factor)
            norm_terms[i] = canaries.norm_coefficient * compute_squared_norm(negated[i])
        for block in range(len(canaries.blocks)):
            sums0 = sums1 = sums2 = sums3 = load(canaries.thresholds, block * LANES)
            for j in range(dim):
                components = load(canaries.blocks, (block * dim + j) * LANES)
                sums0 = sums0 + components * negated[0, j]
                sums1 = sums1 + components * negated[1, j]
                sums2 = sums2 + components * negated[2, j]
                sums3 = sums3 + components * negated[3, j]
            for i, sums in enumerate((sums0, sums1, sums2, sums3)):
                lane_mask = compare_less_equal(sums, -norm_terms[i] - MIN_MAGNITUDE)
                near_masks[min(tile_start + i, last_index), block] = lane_mask


@kernel
def mark_probed_neighbors(
    probes: Probes, cell_capacity: int, neighbor_cells: Int32Tensor, probed_mask: BoolMatrix
) -> None:
    """Set `probed_mask[query, neighbor]` to whether the query probes any cell of that neighbor.

    `neighbor_cells[query, neighbor]` has the neighbor's cells, padded with -1. Every cell id is
    below `cell_capacity`.
    """
    # Element `cell + 1` holds the stamp of the last query that probed the cell, or 0.
    cell_stamps = np.zeros(cell_capacity + 1, np.int32)
    for query_index in range(len(neighbor_cells)):
        stamp = query_index + 1
        for cell in probes.cells[probes.offsets[query_index] : probes.offsets[query_index + 1]]:
            cell_stamps[cell + 1] = stamp
        for neighbor in range(neighbor_cells.shape[1]):
            is_probed = False
            for cell in neighbor_cells[query_index, neighbor]:
                is_probed |= cell_stamps[cell + 1] == stamp
            probed_mask[query_index, neighbor] = is_probed
