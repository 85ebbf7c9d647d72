"""The exact neighbors of sample queries, updated incrementally as records are written.

Neighbors are kept at several *sampling levels*. Level t contains one record in SAMPLING_RATIO ** t,
so its j nearest records are a sample of the nearest j * SAMPLING_RATIO ** t of all records. That
allows recall at large k to be measured with a few neighbors per query.
"""

import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardivf.common.arrays import concatenate_columns, grow_array
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.kmeans import CHUNK_ROWS
from shardivf.ivf.router import QuantizedCentroids
from shardivf.ivf.space import VectorSpace
from shardivf.storage.record_reader import read_vectors
from shardivf_workers.kernels.index.ground_truth import NeighborHeaps, update_neighbor_heaps
from shardivf_workers.kernels.runtime.array_types import (
    BoolArray,
    Float32Matrix,
    Int32Array,
    Int64Array,
    Int64Tensor,
)
from shardivf_workers.kernels.search.scan import scan_lists
from shardivf_workers.kernels.search.scan_types import DistanceBias, Probes, ScanParameters

# With this many queries, the mean recall at k = 10 has a standard error of about 0.003.
SAMPLE_QUERY_COUNT = 1024
# The maximum fraction of the records that are held out as sample queries.
MAX_HELD_OUT_FRACTION = 1 / 8
# The number of sampling levels.
LEVEL_COUNT = 4
# The ratio between the numbers of records in consecutive levels.
SAMPLING_RATIO = 8
# The number of neighbors that evaluation uses from each level.
NEIGHBORS_PER_LEVEL = 16
# The number of neighbors stored per level. The surplus lets some be deleted without a full scan.
HEAP_CAPACITY = 28
# The width of the lower distance bound when a record is compared with the quantized queries, in
# standard deviations.
LOWER_BOUND_SIGMAS = 3.5


class _RowChunk(NamedTuple):
    """Rows that belong to all levels from 0 to `sampling_level`, and to no higher one."""

    sampling_level: int
    rows: Int32Array


def hash_ids(ids: Int64Array) -> NDArray[np.uint64]:
    """Return a deterministic, uniformly distributed hash of each id (SplitMix64)."""
    hashes = ids.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    hashes = (hashes ^ (hashes >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ (hashes >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return hashes ^ (hashes >> np.uint64(31))


def is_held_out(ids: Int64Array, row_count: int) -> BoolArray:
    """Return whether each record serves as a sample query in an index of `row_count` records.

    Centroids are not fitted to these records, since that would overestimate their recall.
    """
    held_out_fraction = min(MAX_HELD_OUT_FRACTION, SAMPLE_QUERY_COUNT / max(row_count, 1))
    return hash_ids(ids) < np.uint64(2**64 * held_out_fraction)


class GroundTruth:
    """The neighbors of a set of queries, for use by the maintenance thread.

    Attributes:
        heaps: The queries, and a max-heap of neighbors for each query and level.
        addresses: The vector address of each row at the last update, or -1 for a free row. A row
            whose address differs at the next update is treated as a new record.
    """

    def __init__(self, space: VectorSpace, on_progress: Callable[[], None]) -> None:
        self._space = space
        self._on_progress = on_progress
        self.heaps = _create_heaps(np.empty((0, space.dim), np.float32), np.empty(0, np.int64))
        self.addresses = np.empty(0, np.int64)

    def update_neighbors(
        self,
        queries: Float32Matrix,
        source_rows: Int64Array,
        ids: Int64Array,
        addresses: Int64Array,
        thread_pool: ThreadPool,
    ) -> None:
        """Compute the neighbors of `queries` among the current records.

        `source_rows[i]` is the row that query i was taken from, or -1 for a user's query. `ids` and
        `addresses` are indexed by row, and a negative id marks a free row. A query of the previous
        update is compared only with the changed records, unless it lost too many neighbors.
        """
        is_live = ids >= 0
        addresses = np.where(is_live, addresses, -1)
        is_changed = addresses != grow_array(self.addresses, len(addresses))[: len(addresses)]
        previous_heaps, is_reusable = _remove_changed_rows(self.heaps, is_changed)
        previous_indices = _find_queries(previous_heaps, is_reusable, queries, source_rows)
        is_new = previous_indices < 0
        reused_heaps = _select_heaps(previous_heaps, previous_indices[~is_new])
        new_heaps = _create_heaps(queries[is_new], source_rows[is_new])
        changed_rows = np.flatnonzero(is_changed & is_live)
        self._push_rows(reused_heaps, changed_rows, ids, addresses, thread_pool)
        self._push_rows(new_heaps, np.flatnonzero(is_live), ids, addresses, thread_pool)
        # The concatenation has the reused queries first. This permutation restores their order.
        query_order = np.argsort(np.argsort(is_new, kind="stable"))
        self.heaps = _select_heaps(concatenate_columns([reused_heaps, new_heaps]), query_order)
        self.addresses = addresses

    def get_neighbors(self) -> Int64Tensor:
        """Return the neighbors' rows, nearest first and padded with -1.

        The shape is (query_count, LEVEL_COUNT, NEIGHBORS_PER_LEVEL).
        """
        distances = np.where(self.heaps.rows >= 0, self.heaps.distances, np.inf)
        order = np.argsort(distances, axis=2, kind="stable")
        return np.take_along_axis(self.heaps.rows, order[:, :, :NEIGHBORS_PER_LEVEL], axis=2)

    def _push_rows(
        self,
        heaps: NeighborHeaps,
        rows: Int64Array,
        ids: Int64Array,
        addresses: Int64Array,
        thread_pool: ThreadPool,
    ) -> None:
        """Push each of `rows` into the heaps of the queries that it is a neighbor of.

        The roles of a search are reversed: the queries are quantized into one list, and each record
        scans it. A bias subtracts each query's largest neighbor distance, so a scan with a
        `max_distance` of 0 selects the queries whose heaps the record may enter.
        """
        query_count = len(heaps.queries)
        if not len(rows) or not query_count:
            return
        space = self._space
        heap_lock = threading.Lock()
        query_list = QuantizedCentroids.create_flat(space, space.metric, heaps.queries).level.lists
        parameters = ScanParameters(
            candidate_count=query_count + 1,
            max_distance=0.0,
            lower_sigmas=LOWER_BOUND_SIGMAS,
            upper_sigmas=0.0,
        )

        def push_chunk(chunk: _RowChunk) -> None:
            self._on_progress()
            row_count = len(chunk.rows)
            vectors = read_vectors(addresses[chunk.rows], space.dim)
            max_distances = heaps.distances[:, : chunk.sampling_level + 1, 0].max(axis=1)
            # The margin covers the rounding to float32.
            thresholds = (max_distances + 1e-5 * abs(max_distances)).astype(np.float32)
            bias = DistanceBias(thresholds, np.full(row_count, -1, np.float32))
            probes = Probes(np.arange(row_count + 1), np.zeros(row_count, np.int32))
            rotated_vectors = space.rotate_vectors(vectors)
            candidates = scan_lists(query_list, rotated_vectors, probes, parameters, bias)
            with heap_lock:
                update_neighbor_heaps(
                    heaps, space.metric, vectors, chunk.rows, chunk.sampling_level, candidates
                )

        thread_pool.map(push_chunk, _split_by_level(rows.astype(np.int32), hash_ids(ids[rows])))


def _split_by_level(rows: Int32Array, id_hashes: NDArray[np.uint64]) -> list[_RowChunk]:
    """Split `rows` into chunks of one sampling level each, with the sparsest level first.

    Each level starts with small chunks, because every row is a candidate for every query until the
    level's heaps are full.
    """
    row_levels = sum(
        id_hashes % np.uint64(SAMPLING_RATIO**level) == 0 for level in range(1, LEVEL_COUNT)
    )
    chunks = []
    for level in reversed(range(LEVEL_COUNT)):
        level_rows = rows[row_levels == level]
        offsets = [0, HEAP_CAPACITY, 2 * HEAP_CAPACITY, 4 * HEAP_CAPACITY]
        offsets.extend(range(8 * HEAP_CAPACITY, len(level_rows) + CHUNK_ROWS, CHUNK_ROWS))
        for start, end in itertools.pairwise(offsets):
            if start < len(level_rows):
                chunks.append(_RowChunk(level, level_rows[start:end]))
    return chunks


def _create_heaps(queries: Float32Matrix, source_rows: Int64Array) -> NeighborHeaps:
    shape = (len(source_rows), LEVEL_COUNT, HEAP_CAPACITY)
    return NeighborHeaps(queries, source_rows, np.full(shape, np.inf), np.full(shape, -1, np.int64))


def _select_heaps(heaps: NeighborHeaps, query_indices: Int64Array) -> NeighborHeaps:
    return NeighborHeaps._make(column[query_indices] for column in heaps)


def _find_queries(
    heaps: NeighborHeaps, is_reusable: BoolArray, queries: Float32Matrix, source_rows: Int64Array
) -> Int64Array:
    """Return the index of each query among the reusable queries of `heaps`, or -1."""
    indices_by_query = {
        (int(heaps.source_rows[index]), heaps.queries[index].tobytes()): index
        for index in np.flatnonzero(is_reusable)
    }
    indices = [
        indices_by_query.get((source_row, query.tobytes()), -1)
        for source_row, query in zip(source_rows.tolist(), queries, strict=True)
    ]
    return np.array(indices, np.int64)


def _remove_changed_rows(
    heaps: NeighborHeaps, is_changed: BoolArray
) -> tuple[NeighborHeaps, BoolArray]:
    """Return `heaps` without the changed rows, and whether each query has enough neighbors left.

    A removed neighbor becomes row -1 at the heap's largest distance, not at infinity: unchanged
    records beyond that distance are unknown, so no new record beyond it may enter the heap.
    """
    # The appended element makes row -1 count as removed.
    is_removed = np.append(is_changed, True)[heaps.rows]
    max_distances = heaps.distances[:, :, :1]
    distances = np.where(is_removed, max_distances, heaps.distances)
    rows = np.where(is_removed, -1, heaps.rows)
    has_enough_neighbors = (~is_removed).sum(axis=2) >= NEIGHBORS_PER_LEVEL
    # A heap that was never full contains every record of its level.
    has_all_records = np.isinf(max_distances[:, :, 0])
    is_reusable = (has_enough_neighbors | has_all_records).all(axis=1)
    # An array in descending order is a valid max-heap.
    order = np.argsort(-distances, axis=2)
    sorted_heaps = heaps._replace(
        distances=np.take_along_axis(distances, order, axis=2),
        rows=np.take_along_axis(rows, order, axis=2),
    )
    return sorted_heaps, is_reusable
