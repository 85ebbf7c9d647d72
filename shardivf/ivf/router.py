"""Routing from a vector to its nearest cells, through a two-level index of the centroids.

Centroids are quantized and assigned to coarse clusters in the same way as records are assigned to
cells. Routing scans the coarse centroids, and then the centroid lists of the nearest clusters.
"""

from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import NO_ROWS, grow_array
from shardivf.ivf.space import EncodedEntries, VectorSpace, encode_entries, get_centroid_bits
from shardivf_workers.arena import PrivateArena
from shardivf_workers.kernels.index.assignment import Assignments, assign_cells
from shardivf_workers.kernels.quantization.encoding import CodecParameters
from shardivf_workers.kernels.runtime.array_types import (
    Float32Matrix,
    Float64Array,
    Int32Array,
    Int32Matrix,
    Int64Array,
    Int64Matrix,
    ReadOnlyVectors,
)
from shardivf_workers.kernels.search.route import (
    COMPARISON_COUNTS_ROW,
    NEAREST_DISTANCES_ROW,
    OFFSETS_ROW,
    CentroidIndex,
    ProbeParameters,
    RoutingStatistics,
    route_queries,
)
from shardivf_workers.kernels.search.scan_types import Probes
from shardivf_workers.posting_lists import PostingLists

# The number of coarse clusters that each centroid is assigned to.
COARSE_COPIES = 3
# The SOAR rule chooses a vector's additional cells among this many of its nearest cells.
SOAR_CANDIDATE_COUNT = 12
# The width of the distance error bounds during assignment, in standard deviations.
ASSIGNMENT_SIGMAS = 4.0
# With these statistics, routing ignores list sizes and returns `initial_nprobe` cells per vector.
EMPTY_ROUTING_STATISTICS = RoutingStatistics(np.empty(0, np.int64), np.empty(0, np.float32), 0.0, 0)


def _create_assignment_parameters(cell_count: int) -> ProbeParameters:
    """Return parameters that select the nearest `cell_count` cells, the first of them exactly."""
    return ProbeParameters(
        initial_nprobe=cell_count, max_nprobe=cell_count, exact_nprobe=1, sigmas=ASSIGNMENT_SIGMAS
    )


_NEAREST_CELL_PARAMETERS = _create_assignment_parameters(1)
_TWO_NEAREST_CELLS_PARAMETERS = _create_assignment_parameters(2)
_SOAR_PARAMETERS = _create_assignment_parameters(SOAR_CANDIDATE_COUNT)


class RoutingResult(NamedTuple):
    """The output of `route_queries` for n vectors.

    Attributes:
        cells: The selected cells of all vectors, concatenated.
        query_columns: The kernel's summary, shape (3, n + 1), which the properties decode.
    """

    cells: Int32Array
    query_columns: Int64Matrix

    @property
    def probes(self) -> Probes:
        return Probes(self.query_columns[OFFSETS_ROW], self.cells)

    @property
    def comparison_counts(self) -> Int64Array:
        """The number of centroids that each vector was compared with."""
        return self.query_columns[COMPARISON_COUNTS_ROW, :-1]

    @property
    def nearest_distances(self) -> Float64Array:
        """The distance from each vector to its nearest cell."""
        return self.query_columns[NEAREST_DISTANCES_ROW, :-1].view(np.float64)


class CentroidBatch(NamedTuple):
    """Centroids with their cell ids, rotated forms and coarse clusters, one row per centroid."""

    cells: Int32Array
    centroids: Float32Matrix
    rotated_vectors: Float32Matrix
    coarse_clusters: Int32Matrix


class CentroidDelta(NamedTuple):
    """A change to one `QuantizedCentroids`, encoded in advance so that applying it is fast.

    Attributes:
        removed_cells: The cells whose centroids are removed.
        updated: The centroids that are added or moved.
        entries: The list entries of `updated`.
        centroids: The centroid matrix to use afterward, with capacity for every updated cell.
    """

    removed_cells: Int32Array
    updated: CentroidBatch
    entries: EncodedEntries
    centroids: Float32Matrix


class QuantizedCentroids:
    """One routing level: centroids stored as posting list entries, whose rows are cell ids.

    There is one list per row of `residual_origins`. `level` is the kernels' view of the lists.
    """

    def __init__(
        self,
        space: VectorSpace,
        metric: int,
        residual_origins: Float32Matrix,
        members: CentroidBatch,
    ) -> None:
        list_count = len(residual_origins)
        copies = members.coarse_clusters.shape[1]
        self.codec_parameters = CodecParameters(
            metric, space.padded_dim, get_centroid_bits(space.dim)
        )
        self._residual_origins = residual_origins
        # The lists that hold each cell's centroid, or -1 for an unused cell id.
        self._clusters_by_cell = np.empty((0, copies), np.int32)
        self._lists = PostingLists(PrivateArena(), self.codec_parameters)
        list_sizes = np.bincount(members.coarse_clusters.ravel(), minlength=list_count)
        list_ids = np.arange(list_count, dtype=np.int32)
        self._lists.create_lists(list_ids, residual_origins, list_sizes)
        no_centroids = np.empty((0, space.dim), np.float32)
        self.level = CentroidIndex(self._lists.view, no_centroids, 0, copies)
        self.apply_delta(self.prepare_delta(NO_ROWS, members))

    @classmethod
    def create_flat(
        cls, space: VectorSpace, metric: int, centroids: Float32Matrix
    ) -> QuantizedCentroids:
        """Store all `centroids` in one list, with cell ids that are consecutive from 0."""
        rotated_vectors = space.rotate_vectors(centroids)
        cells = np.arange(len(centroids), dtype=np.int32)
        coarse_clusters = np.zeros((len(centroids), 1), np.int32)
        members = CentroidBatch(cells, centroids, rotated_vectors, coarse_clusters)
        return cls(space, metric, rotated_vectors.mean(axis=0, keepdims=True), members)

    @property
    def centroids(self) -> Float32Matrix:
        """The centroids, indexed by cell id. The rows of unused ids are undefined."""
        return self.level.centroids

    def prepare_delta(self, removed_cells: Int32Array, updated: CentroidBatch) -> CentroidDelta:
        """Encode a change for `apply_delta`. This modifies nothing that routing reads."""
        entries = encode_entries(
            self.codec_parameters,
            updated.rotated_vectors,
            updated.coarse_clusters,
            self._residual_origins,
        )
        entries.set_rows(updated.cells)
        centroids = grow_array(self.level.centroids, int(updated.cells.max(initial=-1)) + 1)
        self._clusters_by_cell = grow_array(self._clusters_by_cell, len(centroids))
        return CentroidDelta(removed_cells, updated, entries, centroids)

    def apply_delta(self, delta: CentroidDelta) -> None:
        """Apply a result of `prepare_delta`. No other thread may be routing with this level."""
        updated = delta.updated
        copies = self.level.copies
        changed_cells = np.concatenate([delta.removed_cells, updated.cells])
        obsolete_cells = changed_cells[self._clusters_by_cell[changed_cells, 0] >= 0]
        self._lists.delete_entries(
            self._clusters_by_cell[obsolete_cells].ravel(), np.repeat(obsolete_cells, copies)
        )
        self._lists.append_entries(delta.entries.cells, delta.entries.words)
        self._lists.run_compaction_step()
        self._clusters_by_cell[obsolete_cells] = -1
        self._clusters_by_cell[updated.cells] = updated.coarse_clusters
        delta.centroids[updated.cells] = updated.centroids
        centroid_count = self.level.centroid_count - len(obsolete_cells) + len(updated.cells)
        self.level = CentroidIndex(self._lists.view, delta.centroids, centroid_count, copies)


def _route_vectors(
    coarse_level: CentroidIndex,
    cell_level: CentroidIndex,
    vectors: ReadOnlyVectors,
    rotated_vectors: Float32Matrix,
    statistics: RoutingStatistics,
    parameters: ProbeParameters,
) -> RoutingResult:
    query_columns = np.empty((3, len(vectors) + 1), np.int64)
    cells = route_queries(
        coarse_level, cell_level, vectors, rotated_vectors, statistics, parameters, query_columns
    )
    return RoutingResult(cells, query_columns)


def _compute_assignments(
    coarse_level: CentroidIndex,
    cell_level: CentroidIndex,
    vectors: ReadOnlyVectors,
    rotated_vectors: Float32Matrix,
    copies: int,
    current_cells: Int32Matrix,
) -> Assignments:
    parameters = _SOAR_PARAMETERS if copies > 1 else _TWO_NEAREST_CELLS_PARAMETERS
    nearest_cells = _route_vectors(
        coarse_level, cell_level, vectors, rotated_vectors, EMPTY_ROUTING_STATISTICS, parameters
    ).probes
    vector_count = len(vectors)
    assignments = Assignments(
        cells=np.empty((vector_count, copies), np.int32),
        second_nearest_cells=np.empty(vector_count, np.int32),
        squared_residuals=np.empty(vector_count, np.float32),
    )
    metric = cell_level.lists.metric
    assign_cells(metric, vectors, cell_level.centroids, nearest_cells, current_cells, assignments)
    return assignments


class CoarseQuantizer:
    """The clustering of the centroids. With a single coarse cluster, routing is a flat scan.

    Attributes:
        centroids: The centroids of the coarse clusters.
        copies: The number of coarse clusters that each cell's centroid is assigned to.
        residual_origins: The rotated vector that each cluster's entries are encoded against.
        initial_members: The cells' centroids at training time, which a new `Router` starts with.
    """

    def __init__(
        self,
        space: VectorSpace,
        coarse_centroids: Float32Matrix,
        cells: Int32Array,
        cell_centroids: Float32Matrix,
    ) -> None:
        self.space = space
        self.centroids = coarse_centroids
        self.copies = min(COARSE_COPIES, len(coarse_centroids))
        self._level = QuantizedCentroids.create_flat(
            space, space.assignment_metric, coarse_centroids
        ).level
        self.initial_members = self.assign_centroids(cells, cell_centroids)
        if len(coarse_centroids) > 1:
            self.residual_origins = space.rotate_vectors(coarse_centroids)
        else:
            self.residual_origins = self.initial_members.rotated_vectors.mean(axis=0, keepdims=True)

    def assign_centroids(self, cells: Int32Array, centroids: Float32Matrix) -> CentroidBatch:
        """Assign the `centroids` of `cells` to coarse clusters."""
        rotated_vectors = self.space.rotate_vectors(centroids)
        if len(self.centroids) == 1:
            return CentroidBatch(
                cells, centroids, rotated_vectors, np.zeros((len(cells), 1), np.int32)
            )
        # An upper level with one centroid makes the kernel scan the single list of `_level`.
        root_level = self._level._replace(centroid_count=1)
        no_current_clusters = np.empty((len(cells), 0), np.int32)
        assignments = _compute_assignments(
            root_level, self._level, centroids, rotated_vectors, self.copies, no_current_clusters
        )
        return CentroidBatch(cells, centroids, rotated_vectors, assignments.cells)


class Router(QuantizedCentroids):
    """Ranks the cells for a vector by `metric`, using `coarse_level` and then `level`.

    Threads may route concurrently with each other, but not with `apply_delta`. The methods take
    both `vectors` and `rotated_vectors`.
    """

    def __init__(self, coarse_quantizer: CoarseQuantizer, metric: int) -> None:
        space = coarse_quantizer.space
        super().__init__(
            space, metric, coarse_quantizer.residual_origins, coarse_quantizer.initial_members
        )
        self.coarse_level = QuantizedCentroids.create_flat(
            space, metric, coarse_quantizer.centroids
        ).level

    @property
    def code_bytes(self) -> int:
        """The size of the entries of both levels."""
        cell_entry_count = self.level.centroid_count * self.level.copies
        entry_count = cell_entry_count + self.coarse_level.centroid_count
        return 4 * self.codec_parameters.entry_words * entry_count

    def route_vectors(
        self,
        vectors: ReadOnlyVectors,
        rotated_vectors: Float32Matrix,
        statistics: RoutingStatistics,
        parameters: ProbeParameters,
    ) -> RoutingResult:
        """Select the cells that each vector probes under `parameters`."""
        return _route_vectors(
            self.coarse_level, self.level, vectors, rotated_vectors, statistics, parameters
        )

    def find_nearest_cells(
        self, vectors: ReadOnlyVectors, rotated_vectors: Float32Matrix
    ) -> Int32Array:
        """Return the nearest cell of each vector."""
        return self.route_vectors(
            vectors, rotated_vectors, EMPTY_ROUTING_STATISTICS, _NEAREST_CELL_PARAMETERS
        ).cells

    def assign_cells(
        self,
        vectors: ReadOnlyVectors,
        rotated_vectors: Float32Matrix,
        copies: int,
        current_cells: Int32Matrix,
    ) -> Assignments:
        """Choose `copies` cells for each vector.

        The cells in `current_cells[i]` are candidates for vector i even if routing misses them.
        """
        return _compute_assignments(
            self.coarse_level, self.level, vectors, rotated_vectors, copies, current_cells
        )
