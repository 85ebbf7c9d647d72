"""The true neighbors of the calibration queries, against which each later write is measured.

A few records can change the results of most queries, so the number of rows in a write does not
say how much it ages the recall model.
"""

from collections.abc import Callable

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.ivf.calibration.ground_truth import GroundTruth
from shardivf.ivf.calibration.recall_model import REFERENCE_K
from shardivf.ivf.kmeans import CHUNK_ROWS
from shardivf.ivf.space import VectorSpace
from shardivf.storage.record_reader import read_vectors
from shardivf_workers.kernels.index.ground_truth import (
    PackedCanaries,
    mark_near_canaries,
    mark_probed_neighbors,
)
from shardivf_workers.kernels.quantization import encoding
from shardivf_workers.kernels.runtime.array_types import (
    BoolMatrix,
    Float32Matrix,
    Float64Array,
    Int32Array,
    Int32Matrix,
    Int64Array,
)
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.search.scan_types import Probes

# The largest number of calibration queries that serve as canaries.
MAX_CANARY_COUNT = 128
# The fraction of their new neighbors that the canaries may miss without counting toward an alarm.
TOLERATED_MISS_FRACTION = 0.1
# An alarm is raised when the further misses exceed this fraction of all the canaries' neighbors.
ALARM_MISS_FRACTION = 0.01
# A bound on the float32 rounding error of a dot product, relative to a squared norm.
RELATIVE_ROUNDING_ERROR = 1e-5

# Returns the cells that a search would probe for each query, or None if it would scan all cells.
type ProbeSelector = Callable[[Float32Matrix], Probes | None]


class SampleQueryResults:
    """What the sample queries found at one calibration. Only the writer thread may use it.

    A short vector, or under inner product a long one, can become the neighbor of every query from
    a cell that few of them probe. Each new record is therefore compared with some canary queries.
    """

    def __init__(self, space: VectorSpace, ground_truth: GroundTruth) -> None:
        self._space = space
        self._excess_miss_fraction = 0.0
        # Sorted, with one element for each query of which the row is a neighbor.
        self._neighbor_rows = NO_ROWS
        # One matrix row for each user query. A neighbor that has been deleted is -1.
        self._user_query_neighbors = np.empty((0, REFERENCE_K), np.int64)
        self._canary_queries = np.empty((0, space.dim), np.float32)

        heaps = ground_truth.heaps
        if not len(heaps.queries):
            return
        neighbors = ground_truth.get_neighbors()[:, 0, :REFERENCE_K]
        self._neighbor_rows = np.sort(neighbors[neighbors >= 0]).astype(np.int32)
        self._user_query_neighbors = neighbors[heaps.source_rows < 0]

        stride = len(heaps.queries) // MAX_CANARY_COUNT + 1
        self._canary_queries = heaps.queries[::stride]
        kth_distances = np.sort(heaps.distances[::stride, 0], axis=1)[:, REFERENCE_K - 1]
        self._packed_canaries = pack_canaries(
            space.metric,
            space.normalize_for_clustering(self._canary_queries),
            np.nan_to_num(kth_distances, posinf=0),
        )

    def get_neighbor_fraction(self, rows: Int32Array) -> float:
        """Return the fraction of all the sample queries' neighbors that are among `rows`."""
        return float(self._count_occurrences(rows).sum()) / max(len(self._neighbor_rows), 1)

    def record_deletions(self, rows: Int32Array) -> float:
        """Return the fraction of the user queries that lose their last neighbor with `rows`.

        The next neighbors of such a query are far from it, and harder to find.
        """
        deleted_neighbors = rows[self._count_occurrences(rows) > 0]
        neighbors = self._user_query_neighbors
        if not len(deleted_neighbors) or not len(neighbors):
            return 0.0
        is_deleted = np.isin(neighbors, deleted_neighbors)
        neighbors[is_deleted] = -1
        return float((is_deleted.any(axis=1) & (neighbors < 0).all(axis=1)).mean())

    def check_insertions(
        self, addresses: Int64Array, row_cells: Int32Matrix, select_probes: ProbeSelector
    ) -> bool:
        """Count the new neighbors that the canaries miss, and return whether that is an alarm.

        `addresses` and `row_cells` are the vectors and the cells of the new records.
        """
        canary_count = len(self._canary_queries)
        if not canary_count:
            return False
        for start in range(0, len(addresses), CHUNK_ROWS):
            is_neighbor = self._find_new_neighbors(addresses[start : start + CHUNK_ROWS])
            has_new_neighbor = is_neighbor.any(axis=1)
            if not has_new_neighbor.any():
                continue
            probes = select_probes(self._canary_queries[has_new_neighbor])
            if probes is None:
                continue

            record_indices = np.flatnonzero(is_neighbor.any(axis=0))
            is_neighbor = is_neighbor[has_new_neighbor][:, record_indices]
            neighbor_cells = np.repeat(
                row_cells[None, start + record_indices], len(is_neighbor), axis=0
            )
            cell_capacity = int(max(row_cells.max(), probes.cells.max())) + 1
            is_probed = np.empty(is_neighbor.shape, bool)
            mark_probed_neighbors(probes, cell_capacity, neighbor_cells, is_probed)

            miss_count = (is_neighbor & ~is_probed).sum()
            excess_miss_count = miss_count - TOLERATED_MISS_FRACTION * is_neighbor.sum()
            self._excess_miss_fraction = max(
                self._excess_miss_fraction + excess_miss_count / (canary_count * REFERENCE_K), 0
            )
            if self._excess_miss_fraction > ALARM_MISS_FRACTION:
                self._excess_miss_fraction = 0.0
                return True
        return False

    def _count_occurrences(self, rows: Int32Array) -> Int64Array:
        """Return, for each of `rows`, the number of sample queries of which it is a neighbor."""
        neighbor_rows = self._neighbor_rows
        return neighbor_rows.searchsorted(rows, "right") - neighbor_rows.searchsorted(rows)

    def _find_new_neighbors(self, addresses: Int64Array) -> BoolMatrix:
        """Return whether each record is a neighbor of each canary, shaped (canaries, records)."""
        vectors = read_vectors(addresses, self._space.dim)
        masks = np.empty((len(vectors), len(self._packed_canaries.blocks)), np.int64)
        mark_near_canaries(self._packed_canaries, self._space.metric, vectors, masks)
        # Each mask has one bit for each of the 16 canaries of a block.
        bits = np.unpackbits(masks.astype("<u2").view(np.uint8), axis=1, bitorder="little")
        return bits.view(bool)[:, : len(self._canary_queries)].T


def pack_canaries(
    metric: int, queries: Float32Matrix, kth_distances: Float64Array
) -> PackedCanaries:
    """Lay out `queries` for `mark_near_canaries`.

    A record that passes the threshold of query `i` is nearer to it than `kth_distances[i]`, in
    spite of rounding.
    """
    if metric == encoding.IP:
        origin = np.zeros(queries.shape[1], np.float32)
        norm_coefficient = RELATIVE_ROUNDING_ERROR
    else:
        origin = queries.mean(axis=0)
        norm_coefficient = RELATIVE_ROUNDING_ERROR + 0.5
    centered = queries - origin
    squared_norms = np.einsum("ij,ij->i", centered, centered)
    distance_divisor = 2 if metric == encoding.L2 else 1
    thresholds = norm_coefficient * squared_norms - kth_distances / distance_divisor

    padding = -len(queries) % LANES
    padded = np.pad(centered, ((0, padding), (0, 0)))
    blocks = padded.reshape(-1, LANES, queries.shape[1]).transpose(0, 2, 1)
    return PackedCanaries(
        origin,
        np.ascontiguousarray(blocks).reshape(len(blocks), -1),
        np.pad(thresholds, (0, padding)).astype(np.float32),
        norm_coefficient,
    )
