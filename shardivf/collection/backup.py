"""`snapshot()`: copying the index to a new directory, while writes and searches go on."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardivf.ivf.checkpoint import create_checkpoint
from shardivf.ivf.index_set import IvfIndexSet
from shardivf.query.view import RunRead
from shardivf.storage.log import LogPin
from shardivf.storage.log_format import WriteBatch
from shardivf.storage.metadata_files import Checkpoint
from shardivf.storage.record_reader import StoredRecords
from shardivf.storage.record_store import RecordStore
from shardivf.storage.settings import Settings
from shardivf.storage.snapshot import raise_if_exists, write_index_copy


class _IndexContents(NamedTuple):
    """The index at one moment. The records are readable for as long as the log is pinned."""

    settings: Settings
    has_string_ids: bool | None
    records: StoredRecords
    checkpoint: Checkpoint | None


def write_snapshot(
    path: str,
    store: RecordStore,
    index_set: IvfIndexSet,
    run_on_writer: Callable[[Callable[[], Any]], Any],
    run_read: RunRead,
) -> None:
    """Write the snapshot on the calling thread. `path` must not exist."""
    raise_if_exists(path)
    pin = LogPin()

    def capture_contents() -> _IndexContents:
        store.log.pins.add(pin)
        table = store.table
        checkpoint = None
        # The centroid of a single cell is the first vector written, which may have been deleted.
        if index_set.active and index_set.active.nlist > 1 and table.row_count:
            checkpoint = create_checkpoint(store, index_set)
        records = table.get_stored_records(table.get_live_rows())
        return _IndexContents(store.settings, table.has_string_ids, records, checkpoint)

    try:
        contents: _IndexContents = run_on_writer(capture_contents)
        batches = _read_batches(contents, run_read)
        write_index_copy(
            path, contents.settings, contents.has_string_ids, batches, contents.checkpoint
        )
    finally:
        store.log.pins.discard(pin)


def _read_batches(contents: _IndexContents, run_read: RunRead) -> Iterator[WriteBatch]:
    """Yield the records in chunks. Each is read under the read lock, so that the log is open."""
    dim = contents.settings.dim or 0
    chunks = contents.records.sort_by_address().iterate_chunks(dim)

    def read_next_batch(*_: object) -> WriteBatch | None:
        chunk = next(chunks, None)
        return None if chunk is None else chunk.read_batch(dim, bool(contents.has_string_ids), 0)

    while batch := run_read(read_next_batch, None):
        yield batch
