"""Erasing the data that the checkpoint derives from deleted records.

A centroid can equal the vector of a record, as it does in a cell with one record, so all centroids
are computed again.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shardivf.common.executor import WriterExecutor
from shardivf.common.filesystem import TEMPORARY_SUFFIX, translate_storage_errors
from shardivf.ivf import kmeans
from shardivf.ivf.build_spec import IndexBuildSpec
from shardivf.ivf.builder import IndexBuilder
from shardivf.ivf.calibration.ground_truth import is_held_out
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.ivf.rebalancer import MIN_RECORDS_TO_HOLD_OUT
from shardivf.ivf.space import VectorSpace
from shardivf.storage.metadata_files import CHECKPOINT_FILE
from shardivf.storage.record_reader import read_vectors
from shardivf.storage.row_table import RowTable
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Int64Array

# The largest number of records from which the mean of one cell is computed.
MAX_SAMPLES_PER_CELL = 256


class _IndexCopy(NamedTuple):
    spec: IndexBuildSpec
    space: VectorSpace
    ids: Int64Array


def erase_derived_data(builder: IndexBuilder) -> None:
    """Remove the checkpoint, and derive the centroids from live records alone.

    This must run on the maintenance thread.
    """
    directory = builder.store.directory
    with translate_storage_errors(f"remove {directory.get_path(CHECKPOINT_FILE)}"):
        directory.remove_file(CHECKPOINT_FILE)
        directory.remove_file(CHECKPOINT_FILE + TEMPORARY_SUFFIX)
        # This also makes the removal of the log's segments durable.
        directory.sync()

    index_set = builder.index_set
    index_copy = builder.writer.run(partial(_copy_or_drop_index, index_set, builder.store.table))
    if index_copy is not None:
        centroids = _compute_centroids(index_copy, builder.writer)
        spec = replace(index_copy.spec, centroids=centroids, recall_model=None)
        builder.install_index(spec, index_set.shard_set)


def _copy_or_drop_index(index_set: IvfIndexSet, table: RowTable) -> _IndexCopy | None:
    """Return a copy of the index if it needs new centroids. An index with no record is dropped."""
    index = index_set.active
    if index is None or index.fixed_centroids is not None:
        return None
    if not table.row_count:
        index_set.activate_index(None, index_set.shard_set)
        return None
    return _IndexCopy(index.create_build_spec(table), index.space, table.columns.ids.copy())


def _compute_centroids(index_copy: _IndexCopy, writer: WriterExecutor) -> Float32Matrix:
    """Return the mean of each cell, or a random live vector for a cell without records."""
    spec, space, ids = index_copy
    cell_count = len(spec.centroids)
    rows = np.flatnonzero(ids >= 0)
    random_generator = np.random.default_rng(0)
    fallback_rows = random_generator.choice(rows, cell_count, replace=len(rows) < cell_count)
    fallback_vectors = read_vectors(spec.addresses[fallback_rows], space.dim)
    centroids = space.normalize_for_clustering(fallback_vectors)

    cells = spec.row_cells[rows, 0]
    is_small_cell = np.bincount(cells, minlength=cell_count) < MIN_RECORDS_TO_HOLD_OUT
    rows = rows[~is_held_out(ids[rows], len(rows)) | is_small_cell[cells]]
    rows = rows[np.argsort(spec.row_cells[rows, 0], kind="stable")]
    offsets = spec.row_cells[rows, 0].searchsorted(np.arange(cell_count + 1))
    for cell in range(cell_count):
        writer.record_heartbeat()
        cell_rows = rows[offsets[cell] : offsets[cell + 1]]
        sampled_rows = cell_rows[:: len(cell_rows) // MAX_SAMPLES_PER_CELL + 1]
        vectors = read_vectors(spec.addresses[sampled_rows], space.dim)
        labels = np.zeros(len(vectors), np.int32)
        centroids[cell] = kmeans.compute_cell_means(
            space, vectors, labels, centroids[cell : cell + 1]
        )
    return centroids
