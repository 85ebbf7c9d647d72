"""The records of one open index: its settings, its log and its row table."""

import contextlib

from msgspec.structs import replace

from shardivf.common.publisher import Publisher
from shardivf.errors import StorageError, UnavailableError
from shardivf.model.options import Options
from shardivf.storage.directory import DataDirectory
from shardivf.storage.log import Log
from shardivf.storage.log_format import BatchAddresses, WriteBatch
from shardivf.storage.metadata_files import (
    CHECKPOINT_FILE,
    MANIFEST_FILE,
    SETTINGS_FILE,
    Manifest,
    has_index,
    load_manifest,
    load_settings,
    save_metadata_file,
)
from shardivf.storage.replay_state import ReplayedRecords
from shardivf.storage.row_table import RowTable
from shardivf.storage.settings import Settings
from shardivf.storage.space_reserve import RESERVE_FILE
from shardivf_workers.kernels.runtime.array_types import Int32Array


class RecordStore:
    """Opens or creates the records in a locked directory, which the caller continues to own.

    Only the writer thread may call the methods that change the log, the table or the settings.
    """

    def __init__(
        self, directory: DataDirectory, options: Options, publisher: Publisher, min_frame_count: int
    ) -> None:
        """Replay the log, apply `options` to the stored settings, and fill the row table.

        `min_frame_count` is the frame count of the checkpoint, or 0. No file changes until the log
        has been verified and `options` have been accepted.

        Raises:
            CorruptionError: A file is corrupt, or the log has fewer than `min_frame_count` frames.
            InvalidInputError: `options` conflict with the stored settings.
            StorageError: The directory contains unrelated files, or cannot be read or written.
        """
        self.directory = directory
        self._publisher = publisher
        is_new = not has_index(directory)
        if is_new:
            stored_settings = Settings(options.metric or "l2")
            manifest = Manifest(stored_settings.metric)
        else:
            stored_settings = load_settings(directory)
            manifest = load_manifest(directory)
        self.log = Log(directory, manifest)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.log.close)
            replayed = self.log.replay_frames(min_frame_count)
            if self.log.dim is not None:
                stored_settings = replace(stored_settings, dim=self.log.dim)
            self.settings = stored_settings.apply_options(options)
            self.log.prepare_for_appends()
            if is_new:
                save_metadata_file(directory, manifest)  # `has_index` relies on this being first.
            if is_new or self.settings is not stored_settings:
                save_metadata_file(directory, self.settings)
            self.log.run_with_reserved_space(directory.write_owner_file)
            self.table = RowTable()
            self.table.has_string_ids = self.log.has_string_ids
            self.table.put_records(*replayed.records)
            cleanup.pop_all()
        self._replayed_records: ReplayedRecords | None = replayed

    def take_replayed_records(self) -> ReplayedRecords:
        """Return the records that were live at opening, of which record `i` has row `i`.

        The store releases them, so this may be called only once.
        """
        replayed = self._replayed_records
        assert replayed is not None, "take_replayed_records was already called"
        self._replayed_records = None
        return replayed

    def append(self, batch: WriteBatch) -> BatchAddresses:
        """Commit `batch` to the log. The caller must then apply it to the table and publish it."""
        previous_frame_count = self.log.frame_count
        try:
            return self.log.append(batch, self.table.row_count)
        except Exception as error:
            # An error such as MemoryError can follow the commit, and leave the table out of date.
            if self.log.frame_count > previous_frame_count:
                self._publisher.mark_failed(error)
            raise

    def move_records(self, rows: Int32Array, batch: WriteBatch) -> BatchAddresses:
        """Append `batch`, a copy of the records in `rows`, and publish their new addresses."""
        addresses = self.append(batch)
        with self._publisher.publish_change():
            self.table.move_records(rows, addresses.vectors, addresses.payloads)
        return addresses

    def update_settings(self, options: Options) -> bool:
        """Apply `options` to the stored and published settings. Return whether they changed."""
        settings = self.settings.apply_options(options)
        if settings is self.settings:
            return False
        save_metadata_file(self.directory, settings)
        with self._publisher.exclude_readers():
            self.settings = settings
        return True

    def fix_dimension(self) -> None:
        """Set `settings.dim` after the first upsert. It is not saved, because the log has it."""
        self.settings = replace(self.settings, dim=self.log.dim)

    def get_disk_bytes(self) -> int:
        """Return the total size of the log, the metadata files and the reserve."""
        file_names = (SETTINGS_FILE, MANIFEST_FILE, CHECKPOINT_FILE, RESERVE_FILE)
        return self.log.size_bytes + sum(map(self.directory.get_file_size, file_names))

    def write_manifest_if_possible(self) -> None:
        """Update the manifest, ignoring errors: committed writes are durable without it."""
        with contextlib.suppress(StorageError, UnavailableError):
            self.log.write_manifest()

    def close(self) -> None:
        """Close and unmap the log. No thread may read records afterward."""
        self.log.close()

    def release_memory(self) -> None:
        """Free the table of a closed index, whose handles may still be referenced."""
        self.table = RowTable()
        self._replayed_records = None

    def release_after_fork(self) -> None:
        """Close a forked child's descriptor of the log, without changing any file."""
        self.log.release_after_fork()
