"""Finding the records of other cells that a change of centroids may attract."""

import contextlib
from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf import kmeans
from shardivf.ivf.index_reader import IvfIndexReader
from shardivf.ivf.shards.worker_process import WorkerUnavailableError
from shardivf.storage.record_reader import read_vectors
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.index.assignment import Assignments
from shardivf_workers.kernels.index.kmeans import mark_reassignment_candidates
from shardivf_workers.kernels.runtime.array_types import Int32Array, Int64Array

# A neighbor is examined if it is the second nearest cell for this fraction of a cell's records.
MIN_BOUNDARY_FRACTION = 1 / 16
# A neighbor with more records is not examined. It is split or reassigned later instead.
MAX_NEIGHBOR_RECORD_COUNT = 4096
# All records are examined if comparing them with the changed centroids reads at most this many
# vector components.
MAX_EXHAUSTIVE_WORDS = 1 << 22


class ReassignmentCandidates(NamedTuple):
    """The result of `find_reassignment_candidates`.

    Attributes:
        rows: The examined rows that are at least as near to a changed centroid as to their own.
        neighbor_cells: A cell for each changed centroid that it borders, examined or not.
    """

    rows: Int32Array
    neighbor_cells: Int32Array


class _Comparisons(NamedTuple):
    """`rows[i]` is to be compared with the centroids of `changed_cells[starts[i]:ends[i]]`."""

    rows: Int32Array
    changed_cells: Int32Array
    starts: Int64Array
    ends: Int64Array
    neighbor_cells: Int32Array


def find_reassignment_candidates(
    index: IvfIndexReader,
    table: RowTable,
    assignments: Assignments,
    changed_cells: Int32Array,
    reassigned_cells: Int32Array,
    thread_pool: ThreadPool,
) -> ReassignmentCandidates:
    """Find the rows that may now belong to `changed_cells`, whose centroids must be staged.

    `assignments` are those of the records that the rebalance has already assigned again, which
    include all the records of `reassigned_cells`. This must run on the writer thread.
    """
    space = index.space
    if table.row_count * len(changed_cells) * space.padded_dim <= MAX_EXHAUSTIVE_WORDS:
        comparisons = _select_all_rows(table, changed_cells)
    else:
        comparisons = _select_neighbor_rows(index, assignments, changed_cells, reassigned_cells)

    has_comparison = comparisons.starts < comparisons.ends
    own_cells = index.row_cells[comparisons.rows, 0]
    spans = np.column_stack([own_cells, comparisons.starts, comparisons.ends])
    spans = spans.astype(np.int64)[has_comparison]
    rows = comparisons.rows[has_comparison]
    addresses = table.columns.addresses[rows]
    centroids = index.cell_set.routers.assignment_router.centroids
    is_candidate = np.empty(len(rows), bool)

    def mark_chunk(chunk: slice) -> None:
        mark_reassignment_candidates(
            space.assignment_metric,
            read_vectors(addresses[chunk], space.dim),
            centroids,
            spans[chunk],
            comparisons.changed_cells,
            is_candidate[chunk],
        )

    chunk_rows = kmeans.CHUNK_ROWS // 2
    thread_pool.map_slices(mark_chunk, len(rows), chunk_rows, chunk_rows)
    return ReassignmentCandidates(rows[is_candidate], comparisons.neighbor_cells)


def _select_all_rows(table: RowTable, changed_cells: Int32Array) -> _Comparisons:
    rows = table.get_live_rows()
    starts = np.zeros(len(rows), np.int64)
    ends = np.full(len(rows), len(changed_cells))
    return _Comparisons(rows, changed_cells, starts, ends, neighbor_cells=NO_ROWS)


def _select_neighbor_rows(
    index: IvfIndexReader,
    assignments: Assignments,
    changed_cells: Int32Array,
    reassigned_cells: Int32Array,
) -> _Comparisons:
    """Select the rows of the cells that share a long boundary with a changed cell."""
    statistics = index.statistics
    cell_capacity = len(statistics.is_active)
    nearest_cells = assignments.cells[:, 0]
    second_cells = assignments.second_nearest_cells
    is_on_boundary = (
        index.create_cell_mask(changed_cells)[nearest_cells]
        & statistics.is_active[second_cells]
        & ~index.create_cell_mask(reassigned_cells)[second_cells]
    )

    # Count the records on each boundary. The pairs of cells come out sorted by neighbor.
    pair_keys = second_cells.astype(np.int64) * cell_capacity + nearest_cells
    pair_keys, boundary_sizes = np.unique(pair_keys[is_on_boundary], return_counts=True)
    neighbor_cells = (pair_keys // cell_capacity).astype(np.int32)
    bordered_cells = (pair_keys % cell_capacity).astype(np.int32)
    cell_sizes = np.bincount(nearest_cells, minlength=cell_capacity)
    is_examined = boundary_sizes >= MIN_BOUNDARY_FRACTION * cell_sizes[bordered_cells]
    is_examined &= statistics.record_counts[neighbor_cells] <= MAX_NEIGHBOR_RECORD_COUNT
    examined_cells = neighbor_cells[is_examined]

    rows = NO_ROWS
    # If a shard is down, the neighbors' reassignment scores get their rows reassigned later.
    with contextlib.suppress(WorkerUnavailableError):
        rows = index.get_rows(np.unique(examined_cells))
    own_cells = index.row_cells[rows, 0]
    starts = np.searchsorted(examined_cells, own_cells)
    ends = np.searchsorted(examined_cells, own_cells, side="right")
    return _Comparisons(rows, bordered_cells[is_examined], starts, ends, neighbor_cells)
