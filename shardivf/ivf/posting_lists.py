"""The posting lists of one index, which are spread over the shards of a `ShardSet`."""

import numpy as np

from shardivf.common.arrays import NO_ROWS
from shardivf.ivf.assignment import CellSet
from shardivf.ivf.shards.shard_set import ShardSet
from shardivf.ivf.space import EncodedEntries
from shardivf.ivf.statistics import CellStatistics
from shardivf_workers.kernels.runtime.array_types import Int32Array, Int32Matrix
from shardivf_workers.shard import ListUpdate

NO_ROW_CELLS = np.empty((0, 1), np.int32)

# The update for each shard id. A shard without changes has no key.
type ShardUpdates = dict[int, ListUpdate]


class ShardedPostingLists:
    """Splits changes by shard and sends them. Only the writer thread may use it."""

    def __init__(self, shard_set: ShardSet, buffer_index: int, cell_set: CellSet) -> None:
        self._shard_set = shard_set
        self._buffer_index = buffer_index
        self._cell_set = cell_set
        # The updates sent to each shard. A restarted worker compares this with its own count.
        self._update_counts = [0] * shard_set.shard_count
        shard_set.create_buffer(buffer_index, cell_set.space.codec_parameters)

    def split_changes(
        self,
        statistics: CellStatistics,
        entries: EncodedEntries,
        created_cells: Int32Array = NO_ROWS,
        deleted_rows: Int32Array = NO_ROWS,
        deleted_row_cells: Int32Matrix = NO_ROW_CELLS,
    ) -> ShardUpdates:
        """Return the updates that create lists, delete entries and append `entries`.

        `deleted_row_cells` has, for each of `deleted_rows`, the cells to delete it from, or -1.
        Cells that have no posting list yet are left out.
        """

        def get_shard_ids(cells: Int32Array) -> Int32Array:
            return np.where(statistics.has_posting_list[cells], statistics.shard_ids[cells], -1)

        has_entry = deleted_row_cells >= 0
        deleted_cells = deleted_row_cells[has_entry]
        deleted_entry_rows = deleted_rows[np.nonzero(has_entry)[0]]
        created_shard_ids = get_shard_ids(created_cells)
        deleted_shard_ids = get_shard_ids(deleted_cells)
        appended_shard_ids = get_shard_ids(entries.cells)

        updates = {}
        for shard_id in range(self._shard_set.shard_count):
            is_created = created_shard_ids == shard_id
            is_deleted = deleted_shard_ids == shard_id
            is_appended = appended_shard_ids == shard_id
            if not (is_created.any() or is_deleted.any() or is_appended.any()):
                continue
            # A slice avoids copying the codes when they all go to one shard.
            appended = slice(None) if is_appended.all() else is_appended
            updates[shard_id] = ListUpdate(
                NO_ROWS,
                created_cells[is_created],
                self._cell_set.residual_origins[created_cells[is_created]],
                deleted_cells[is_deleted],
                deleted_entry_rows[is_deleted],
                entries.cells[appended],
                entries.words[appended],
            )
        return updates

    def add_dropped_lists(
        self, updates: ShardUpdates, cells: Int32Array, shard_ids: Int32Array
    ) -> None:
        """Extend `updates` so that the list of `cells[i]` is dropped from `shard_ids[i]`."""
        no_origins = self._cell_set.residual_origins[:0]
        empty = ListUpdate(NO_ROWS, NO_ROWS, no_origins, NO_ROWS, NO_ROWS, NO_ROWS, NO_ROW_CELLS)
        for shard_id in set(shard_ids.tolist()):
            update = updates.get(shard_id, empty)
            updates[shard_id] = update._replace(dropped_cells=cells[shard_ids == shard_id])

    def send_changes(self, updates: ShardUpdates) -> None:
        for shard_id in updates:
            self._update_counts[shard_id] += 1
        self._shard_set.apply_changes(self._buffer_index, updates)

    def attach_worker(self, shard_id: int, force_rebuild: bool) -> bool:
        """Give a restarted worker the lists in its shard's memory, unless `force_rebuild`.

        Return False if the lists were discarded, and must be filled again.
        """
        expected_count = None if force_rebuild else self._update_counts[shard_id]
        is_intact = self._shard_set.attach_buffer(
            shard_id, self._buffer_index, self._cell_set.space.codec_parameters, expected_count
        )
        if not is_intact:
            self._update_counts[shard_id] = 0
        return is_intact
