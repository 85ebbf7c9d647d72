"""The index that serves searches and the one being built, which both receive every write."""

from typing import NamedTuple

import numpy as np

from shardivf.common.executor import ProgressMonitor
from shardivf.common.publisher import Publisher
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.assignment import CellSet, EncodedAssignments
from shardivf.ivf.build_spec import IndexBuildSpec
from shardivf.ivf.calibration.drift_monitor import WriteImpact
from shardivf.ivf.calibration.recall_model import REFERENCE_K, VALIDATION_RECALL
from shardivf.ivf.deltas import WriteDelta
from shardivf.ivf.index import IvfIndex
from shardivf.ivf.parameters import IndexParameters
from shardivf.ivf.rebalance_policy import CellCountTarget
from shardivf.ivf.shards.shard_set import ShardSet
from shardivf.ivf.space import VectorSpace
from shardivf.storage.record_reader import read_vectors
from shardivf.storage.record_store import RecordStore
from shardivf_workers.kernels.runtime.array_types import Float32Matrix, Int32Array, Int64Array
from shardivf_workers.kernels.search.scan_types import Probes


class _PreparedIndexWrite(NamedTuple):
    target_index: IvfIndex
    encoded: EncodedAssignments
    impact: WriteImpact


class PreparedWrite(NamedTuple):
    """A write whose vectors are assigned and encoded.

    Attributes:
        deleted_rows: The rows of the deleted ids.
        old_rows: Those rows, followed by the rows of the records that are replaced.
    """

    deleted_rows: Int32Array
    old_rows: Int32Array
    index_writes: list[_PreparedIndexWrite]


class IvfIndexSet:
    """The IVF indexes of one collection. Methods that change them must run on the writer thread.

    Attributes:
        active: The index that searches use. None until there is a record or a fixed centroid.
        pending: The index that is being filled to replace it, if any.
        shard_set: The shards that hold the posting lists of the active index.
    """

    def __init__(
        self,
        store: RecordStore,
        publisher: Publisher,
        shard_set: ShardSet,
        thread_pool: ThreadPool,
        progress: ProgressMonitor,
    ) -> None:
        self.active: IvfIndex | None = None
        self.pending: IvfIndex | None = None
        self.shard_set = shard_set
        self._store = store
        self._publisher = publisher
        self._thread_pool = thread_pool
        self._progress = progress

    def get_cell_count_target(self, index: IvfIndex) -> CellCountTarget:
        """Return how many cells `index` should have for the current records and settings."""
        return index.parameters.get_cell_count_target(
            self._store.table.row_count, index.nlist, self._store.settings.nlist
        )

    def create_space(self, high_precision: bool = False) -> VectorSpace:
        settings = self._store.settings
        assert settings.dim is not None
        codec, code_size = settings.codec_config
        return VectorSpace(settings.dim, settings.metric, codec, code_size, high_precision)

    def create_cell_set(self, centroids: Float32Matrix, thread_pool: ThreadPool) -> CellSet:
        # A single cell is searched with wide error bounds, and with the default precision half of
        # its records would have to be re-ranked.
        space = self.create_space(high_precision=len(centroids) == 1)
        return CellSet(space, centroids, thread_pool, self._progress.record_heartbeat)

    def prepare_write(
        self, deleted_ids: Int64Array, upserted_ids: Int64Array, addresses: Int64Array
    ) -> PreparedWrite:
        """Do the work of a write that needs no lock. The row table must not have changed yet.

        `addresses` has the address in the log of the vector of each of `upserted_ids`.
        """
        table = self._store.table
        deleted_rows = table.find_rows_by_internal_id(deleted_ids)
        replaced_rows = table.find_rows_by_internal_id(upserted_ids)
        old_rows = np.concatenate([deleted_rows, replaced_rows[replaced_rows >= 0]])
        indexes = self._get_indexes()
        if not indexes:
            indexes = [self._create_first_index(addresses)]
        index_writes = [self._prepare_index_write(index, old_rows, addresses) for index in indexes]
        return PreparedWrite(deleted_rows, old_rows, index_writes)

    def apply_write(self, prepared: PreparedWrite, rows: Int32Array) -> None:
        """Apply a write to every index. `rows` has the row of each upserted id.

        The caller must be inside `Publisher.publish_change`, and must have changed the row table.
        """
        row_count = self._store.table.row_count
        for index, encoded, impact in prepared.index_writes:
            encoded.entries.set_rows(rows)
            index.apply_delta(WriteDelta(prepared.old_rows, rows, encoded, impact, row_count))
        if self.active is None:
            self.active = prepared.index_writes[0].target_index

    def create_pending_index(
        self, spec: IndexBuildSpec, cell_set: CellSet, shard_set: ShardSet
    ) -> IvfIndex:
        """Create an index in the arenas that the active one does not use, and send it writes."""
        buffer_index = 1 - self.active.buffer_index if self.active else 0
        self.pending = IvfIndex(spec, cell_set, shard_set, buffer_index, self._publisher)
        return self.pending

    def discard_pending_index(self) -> None:
        pending = self.pending
        self.pending = None
        if pending:
            pending.shard_set.clear_buffer(pending.buffer_index)

    def activate_index(self, index: IvfIndex | None, shard_set: ShardSet) -> None:
        """Make `index` serve searches from `shard_set`, and free the previous posting lists."""
        previous_index = self.active
        previous_shard_set = self.shard_set
        with self._publisher.exclude_readers():
            self.active = index
            self.pending = None
            self.shard_set = shard_set
        if previous_shard_set is not shard_set:
            previous_shard_set.close()
        elif previous_index:
            shard_set.clear_buffer(previous_index.buffer_index)

    def replace_failed_workers(self) -> None:
        self.shard_set.replace_failed_workers(self._publisher, self._restore_shard)

    def run_compaction_step(self) -> bool:
        """Compact some posting lists if any need it, and return whether more of them do."""
        shard_set = self.shard_set
        return shard_set.needs_compaction and shard_set.run_compaction_step(self._publisher)

    def release_memory(self) -> None:
        """Drop the indexes of a closed collection, whose handles may outlive it."""
        self.active = None
        self.pending = None

    def _get_indexes(self) -> list[IvfIndex]:
        return [index for index in (self.active, self.pending) if index]

    def _create_first_index(self, addresses: Int64Array) -> IvfIndex:
        """Return an empty index with one cell, whose centroid is the first of the vectors."""
        self._store.fix_dimension()
        space = self.create_space(high_precision=True)
        centroids = space.normalize_for_clustering(read_vectors(addresses[:1], space.dim))
        cell_set = CellSet(space, centroids, self._thread_pool, self._progress.record_heartbeat)
        copies = self._store.settings.copies or 1
        spec = IndexBuildSpec(
            centroids, IndexParameters(copies), row_cells=np.empty((0, copies), np.int32)
        )
        index = IvfIndex(spec, cell_set, self.shard_set, 0, self._publisher)
        index.fill_posting_lists(index.active_cells, self._store.table, self._thread_pool)
        return index

    def _prepare_index_write(
        self, index: IvfIndex, old_rows: Int32Array, addresses: Int64Array
    ) -> _PreparedIndexWrite:
        row_count = self._store.table.row_count

        def select_probes(queries: Float32Matrix) -> Probes | None:
            parameters = index.get_probe_parameters(row_count, REFERENCE_K, VALIDATION_RECALL)
            if parameters is None:
                return None
            return index.route_queries(queries, parameters).probes

        encoded = index.cell_set.assign_and_encode(addresses, index.copies, self._thread_pool)
        row_cells = encoded.assignments.cells
        impact = index.drift_monitor.measure_write(
            index.space.metric, old_rows, addresses, row_cells, row_count, select_probes
        )
        return _PreparedIndexWrite(index, encoded, impact)

    def _restore_shard(self, shard_id: int, force_rebuild: bool) -> None:
        """Give a restarted worker its posting lists, from shared memory or from the log."""
        for index in self._get_indexes():
            if index.shard_set is not self.shard_set:
                continue
            if index.attach_worker(shard_id, force_rebuild):
                continue
            for cells in index.plan_fill_steps(shard_id):
                index.fill_posting_lists(cells, self._store.table, self._thread_pool)
                self._progress.record_heartbeat()
