"""Verification of an index's files, and salvage of its intact records.

It takes no lock and does not modify the index, so it can run while the index is served.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from shardivf.common.filesystem import Directory, translate_storage_errors
from shardivf.errors import CorruptionError, CorruptionSite, StorageError, UnavailableError
from shardivf.storage.log_format import FrameHeader, find_next_header
from shardivf.storage.log_replay import LogReplay
from shardivf.storage.log_segment import get_segment_name, parse_segment_numbers
from shardivf.storage.metadata_files import (
    CHECKPOINT_FILE,
    Checkpoint,
    Manifest,
    ManifestEntry,
    has_index,
    load_manifest,
    load_settings,
)
from shardivf.storage.record_reader import StoredRecords, read_string_ids
from shardivf.storage.replay_state import ReplayedRecords
from shardivf.storage.settings import Settings
from shardivf.storage.snapshot import raise_if_exists, write_index_copy
from shardivf_workers.kernels.runtime.array_types import BoolArray
from shardivf_workers.kernels.storage.checksums import compute_vector_checksums

# How many times verification starts over because another process changed the list of segments.
MAX_ATTEMPT_COUNT = 100

# Loads and fully validates the checkpoint, or raises `CorruptionError`.
type CheckpointLoader = Callable[[Directory], Checkpoint]


@dataclass
class VerificationReport:
    """The result of `verify_index`.

    Attributes:
        corruption_sites: The corruption that prevents opening the index.
        notices: Sentences about problems that lose no record.
        intact_count: The number of records that pass their checksums.
        lost_ids: The ids of the other records, with None for an unreadable string id.
        is_certain: False if writes were lost together with their ids. Records may then be missing
            or stale, and deleted ones may reappear.
    """

    corruption_sites: list[CorruptionSite] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    intact_count: int = 0
    lost_ids: list[Any] = field(default_factory=list)
    is_certain: bool = True

    def to_json(self) -> dict[str, Any]:
        """Return the output of `shardivf check --json`, whose keys are a public interface."""
        sites = [
            {"path": site.path, "offset": site.offset, "fault": site.problem}
            for site in self.corruption_sites
        ]
        return {
            "faults": sites,
            "notices": self.notices,
            "whole": self.intact_count,
            "lost_ids": self.lost_ids,
            "is_certain": self.is_certain,
        }


def verify_index(
    path: str, load_checkpoint: CheckpointLoader, salvage_path: str | None = None
) -> VerificationReport:
    """Verify the index at `path`, and copy its intact records to `salvage_path` if that is given.

    Raises:
        InvalidInputError: `salvage_path` exists.
        StorageError: `path` contains no index or cannot be read, or the salvage cannot be written.
        UnavailableError: The segments changed during each of `MAX_ATTEMPT_COUNT` attempts.
    """
    if salvage_path:
        raise_if_exists(salvage_path)
    with translate_storage_errors(f"open the directory {path}"):
        directory = Directory(path)
    with contextlib.closing(directory):
        if not has_index(directory):
            raise StorageError(f"{path} contains no shardivf index")
        for _ in range(MAX_ATTEMPT_COUNT):
            with contextlib.closing(_Verifier(directory, load_checkpoint)) as verifier:
                if not verifier.try_map_segments():
                    continue
                intact_records = verifier.verify_records()
                if salvage_path:
                    verifier.salvage_records(intact_records, salvage_path)
                return verifier.report
    raise UnavailableError(
        f"the segments of {path} change too quickly to be checked; check a snapshot of it"
    )


class _Verifier:
    """One attempt at verification. The constructor verifies the metadata files."""

    def __init__(self, directory: Directory, load_checkpoint: CheckpointLoader) -> None:
        self.report = VerificationReport()
        self._directory = directory
        settings = self._load_or_report(load_settings)
        # The checkpoint is read before the manifest, so it cannot be newer than the replayed log.
        self._min_frame_count = self._read_checkpoint_frame_count(load_checkpoint)
        self._stored_manifest = self._load_or_report(load_manifest)
        self._settings = settings if settings is not None else self._reconstruct_settings()
        manifest = self._stored_manifest
        if manifest is None:
            manifest = self._reconstruct_manifest()
        self._replay = LogReplay(directory, manifest, self.report.corruption_sites.append)

    def try_map_segments(self) -> bool:
        """Map the segments, and return False if the manifest has since listed different ones."""
        self._replay.map_segments()
        if self._stored_manifest is None:
            return True
        return load_manifest(self._directory).segments == self._stored_manifest.segments

    def verify_records(self) -> StoredRecords:
        """Replay the log, complete `report`, and return the intact records."""
        report = self.report
        replayed = self._replay.read_records(self._min_frame_count)
        is_intact = self._verify_vectors(replayed)
        lost_records = replayed.records.select_records(~is_intact)
        report.intact_count = int(is_intact.sum())
        report.is_certain = self._replay.is_certain
        if self._replay.has_string_ids:
            report.lost_ids = read_string_ids(lost_records.payload_addresses).tolist()
        else:
            report.lost_ids = lost_records.ids.tolist()
        if report.lost_ids and not report.corruption_sites:
            site = CorruptionSite(self._directory.path, 0, "contains invalid records")
            report.corruption_sites.append(site)
        return replayed.records.select_records(is_intact)

    def salvage_records(self, records: StoredRecords, salvage_path: str) -> None:
        settings = replace(self._settings, dim=self._replay.dim or self._settings.dim)
        dim = settings.dim or 0
        has_string_ids = self._replay.has_string_ids
        batches = (
            chunk.read_batch(dim, bool(has_string_ids), source_frame_number=0)
            for chunk in records.sort_by_address().iterate_chunks(dim)
        )
        write_index_copy(salvage_path, settings, has_string_ids, batches)

    def close(self) -> None:
        self._replay.close()

    def _load_or_report[Content](self, load_file: Callable[[Directory], Content]) -> Content | None:
        try:
            return load_file(self._directory)
        except CorruptionError as error:
            self.report.corruption_sites.append(error.site)
            return None

    def _read_checkpoint_frame_count(self, load_checkpoint: CheckpointLoader) -> int:
        try:
            return load_checkpoint(self._directory).frame_count
        except CorruptionError:
            if self._directory.get_file_size(CHECKPOINT_FILE):
                self.report.notices.append("The checkpoint is corrupt. The next open rebuilds it.")
            return 0

    def _reconstruct_settings(self) -> Settings:
        if self._stored_manifest is not None:
            return Settings(self._stored_manifest.metric)
        self.report.notices.append(
            "The metric is unknown because the settings and the manifest are both corrupt. "
            "A salvaged index uses l2."
        )
        return Settings("l2")

    def _reconstruct_manifest(self) -> Manifest:
        """Return a manifest that lists every segment file with a valid frame header."""
        entries = []
        with translate_storage_errors(f"read {self._directory.path}"):
            for segment_number in parse_segment_numbers(self._directory.list_names()):
                if header := self._find_first_header(segment_number):
                    # If that header is not at the start, at least one corrupt frame precedes it.
                    first_frame = header.number - 1 if header.offset else header.number
                    entries.append(ManifestEntry(segment_number, first_frame))
        return Manifest(self._settings.metric, segments=entries)

    def _find_first_header(self, segment_number: int) -> FrameHeader | None:
        name = get_segment_name(segment_number)
        with contextlib.closing(self._directory.open_file(name, os.O_RDONLY)) as file:
            file_size = file.get_size()
            # The extra byte is for an empty file, since a mapping cannot be empty.
            with contextlib.closing(file.map(file_size + 1)) as mapping:
                return find_next_header(mapping.get_view(file_size), 0, 0)

    def _verify_vectors(self, replayed: ReplayedRecords) -> BoolArray:
        """Return whether each record is readable and its vector matches the full checksum."""
        is_readable = replayed.is_readable
        addresses = replayed.records.addresses[is_readable]
        actual_checksums = compute_vector_checksums(addresses, self._replay.dim or 0)
        is_intact = is_readable.copy()
        is_intact[is_readable] = actual_checksums == replayed.vector_checksums[is_readable]
        return is_intact
