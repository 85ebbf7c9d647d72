"""The centroids of an index, and the assignment and encoding of stored vectors by them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import concatenate_columns, grow_array
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.kmeans import CHUNK_ROWS, train_coarse_quantizer
from shardivf.ivf.router import CentroidDelta, CoarseQuantizer, Router
from shardivf.ivf.space import EncodedEntries, VectorSpace, encode_entries
from shardivf.storage.record_reader import read_vectors
from shardivf_workers import codecs
from shardivf_workers.kernels.index.assignment import Assignments
from shardivf_workers.kernels.runtime.array_types import (
    Float32Matrix,
    Int32Array,
    Int32Matrix,
    Int64Array,
)

# The fewest records that are worth assigning and encoding on a separate thread.
MIN_CHUNK_ROWS = CHUNK_ROWS // 8


class EncodedAssignments(NamedTuple):
    """The cells of a batch of records, and their entries, whose rows are not set yet."""

    assignments: Assignments
    entries: EncodedEntries


def concatenate_encoded_assignments(batches: Sequence[EncodedAssignments]) -> EncodedAssignments:
    """Concatenate `batches`, whose `vector_indices` must already refer to the combined batch."""
    if len(batches) == 1:
        return batches[0]
    return EncodedAssignments(
        concatenate_columns([batch.assignments for batch in batches]),
        concatenate_columns([batch.entries for batch in batches]),
    )


class Routers(NamedTuple):
    """Two routers over the same coarse clusters: one for records and one for queries.

    They are separate so that a rebalance can assign records by new centroids while searches still
    use the old ones.
    """

    coarse_quantizer: CoarseQuantizer
    assignment_router: Router
    search_router: Router


def create_routers(
    space: VectorSpace,
    centroids: Float32Matrix,
    thread_pool: ThreadPool,
    cells: Int32Array | None = None,
) -> Routers:
    """Index `centroids`, whose cell ids are `cells`, or consecutive from 0 if that is None."""
    coarse_quantizer = train_coarse_quantizer(space, centroids, thread_pool, cells)
    assignment_router = Router(coarse_quantizer, space.assignment_metric)
    search_router = Router(coarse_quantizer, space.metric)
    # The routers have their own copies of the centroids, so this memory can be freed.
    del coarse_quantizer.initial_members
    return Routers(coarse_quantizer, assignment_router, search_router)


class CellSet:
    """The centroids and residual origins of an index's cells.

    A cell's residual origin is its rotated centroid at creation. Entries are encoded against that
    origin, so the centroid can move later without invalidating them.

    The constructor centers the codec of `space` on the residual origins. `on_progress` is called
    before each chunk of records, possibly from a pool thread. Methods that take `addresses` read
    the records' vectors from the log, and raise `CorruptionError` if one fails its checksum.
    """

    def __init__(
        self,
        space: VectorSpace,
        centroids: Float32Matrix,
        thread_pool: ThreadPool,
        on_progress: Callable[[], None],
    ) -> None:
        self.space = space
        self.residual_origins = space.rotate_vectors(centroids)
        self.routers = create_routers(space, centroids, thread_pool)
        self._on_progress = on_progress
        space.codec_parameters = codecs.center_codec(space.codec_parameters, self.residual_origins)

    def stage_update(
        self,
        removed_cells: Int32Array,
        updated_cells: Int32Array,
        centroids: Float32Matrix,
        created_count: int,
    ) -> CentroidDelta:
        """Change the assignment router, and return the same change for the search router.

        `centroids` has one row per element of `updated_cells`. The last `created_count` of those
        are new cells, and get their residual origins here. The caller must either apply the result
        to the search router or pass it to `roll_back_update`.
        """
        coarse_quantizer, assignment_router, search_router = self.routers
        updated = coarse_quantizer.assign_centroids(updated_cells, centroids)
        created = slice(len(updated_cells) - created_count, None)
        cell_capacity = int(updated_cells.max(initial=-1)) + 1
        self.residual_origins = grow_array(self.residual_origins, cell_capacity)
        self.residual_origins[updated_cells[created]] = updated.rotated_vectors[created]
        assignment_router.apply_delta(assignment_router.prepare_delta(removed_cells, updated))
        return search_router.prepare_delta(removed_cells, updated)

    def roll_back_update(self, delta: CentroidDelta, created_cells: Int32Array) -> None:
        """Undo the `stage_update` call that returned `delta`, which must not have been applied."""
        coarse_quantizer, assignment_router, search_router = self.routers
        changed_cells = np.concatenate([delta.removed_cells, delta.updated.cells])
        restored_cells = np.setdiff1d(changed_cells, created_cells)
        restored = coarse_quantizer.assign_centroids(
            restored_cells, search_router.centroids[restored_cells]
        )
        assignment_router.apply_delta(assignment_router.prepare_delta(created_cells, restored))

    def assign_records(
        self, addresses: Int64Array, copies: int, thread_pool: ThreadPool
    ) -> Assignments:
        """Choose `copies` cells for each record."""

        def assign_chunk(
            chunk: slice, vectors: Float32Matrix, rotated_vectors: Float32Matrix
        ) -> Assignments:
            no_current_cells = np.empty((len(vectors), 0), np.int32)
            router = self.routers.assignment_router
            return router.assign_cells(vectors, rotated_vectors, copies, no_current_cells)

        return concatenate_columns(self._map_chunks(assign_chunk, addresses, thread_pool))

    def assign_and_encode(
        self,
        addresses: Int64Array,
        copies: int,
        thread_pool: ThreadPool,
        current_cells: Int32Matrix | None = None,
    ) -> EncodedAssignments:
        """Choose `copies` cells for each record, and encode the entries that it does not have yet.

        `current_cells[i]` lists the cells in which record i has an entry, padded with -1.
        """
        if current_cells is None:
            current_cells = np.empty((len(addresses), 0), np.int32)

        def process_chunk(
            chunk: slice, vectors: Float32Matrix, rotated_vectors: Float32Matrix
        ) -> EncodedAssignments:
            router = self.routers.assignment_router
            assignments = router.assign_cells(
                vectors, rotated_vectors, copies, current_cells[chunk]
            )
            new_cells = exclude_cells(assignments.cells, current_cells[chunk])
            return EncodedAssignments(
                assignments, self._encode_chunk(chunk, rotated_vectors, new_cells)
            )

        batches = self._map_chunks(process_chunk, addresses, thread_pool)
        return concatenate_encoded_assignments(batches)

    def encode_records(
        self, addresses: Int64Array, assigned_cells: Int32Matrix, thread_pool: ThreadPool
    ) -> EncodedEntries:
        """Encode record i once for each cell in `assigned_cells[i]` that is not -1."""

        def encode_chunk(
            chunk: slice, vectors: Float32Matrix, rotated_vectors: Float32Matrix
        ) -> EncodedEntries:
            return self._encode_chunk(chunk, rotated_vectors, assigned_cells[chunk])

        return concatenate_columns(self._map_chunks(encode_chunk, addresses, thread_pool))

    def _encode_chunk(
        self, chunk: slice, rotated_vectors: Float32Matrix, assigned_cells: Int32Matrix
    ) -> EncodedEntries:
        """Encode one chunk, with `vector_indices` that refer to the whole batch."""
        entries = encode_entries(
            self.space.codec_parameters, rotated_vectors, assigned_cells, self.residual_origins
        )
        entries.vector_indices[:] += chunk.start
        return entries

    def _map_chunks[Result](
        self,
        function: Callable[[slice, Float32Matrix, Float32Matrix], Result],
        addresses: Int64Array,
        thread_pool: ThreadPool,
    ) -> list[Result]:
        """Call `function(chunk, vectors, rotated_vectors)` in parallel on chunks of `addresses`."""

        def process_chunk(chunk: slice) -> Result:
            self._on_progress()
            vectors = read_vectors(addresses[chunk], self.space.dim)
            return function(chunk, vectors, self.space.rotate_vectors(vectors))

        return thread_pool.map_slices(process_chunk, len(addresses), MIN_CHUNK_ROWS, CHUNK_ROWS)


def exclude_cells(row_cells: Int32Matrix, excluded_cells: Int32Matrix) -> Int32Matrix:
    """Return `row_cells` with -1 for each cell that the same row of `excluded_cells` contains."""
    for excluded_column in excluded_cells.T:
        row_cells = np.where(row_cells == excluded_column[:, None], np.int32(-1), row_cells)
    return row_cells
