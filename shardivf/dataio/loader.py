"""Resumable loading of files into an index."""

from collections.abc import Callable
from dataclasses import dataclass

from shardivf.client.handles import Index, upsert_load_batch
from shardivf.dataio.reader import Reader
from shardivf.errors import InvalidInputError

# This lower bound on the fraction read prevents a division by zero in the row count estimate.
_MIN_FRACTION_READ = 1e-6


@dataclass
class LoadProgress:
    """The committed progress of a load of several files, from which a failed load can resume.

    Attributes:
        record_count: The number of records written, from all files.
        completed_file_count: The number of files that are completely loaded.
        file_row_count: The number of rows of the current file that were written or skipped.
        first_id: The id of row 0 of the current file, or None if that file has ids.
    """

    record_count: int = 0
    completed_file_count: int = 0
    file_row_count: int = 0
    first_id: int | None = None


def load_file(
    index: Index,
    reader: Reader,
    progress: LoadProgress,
    remaining_file_count: int,
    report_progress: Callable[[int, float], None],
) -> None:
    """Upsert all records of `reader` into `index`, and update `progress` after each batch.

    Each write includes an estimate of the number of rows that follow it, so that the index trains
    its cells once, at the end. The estimate assumes that the `remaining_file_count` later files
    have the size of this one. `report_progress` receives the rows read and the fraction read.
    """
    progress.first_id = None if reader.has_ids else reader.first_id
    for records in reader:
        estimated_row_count = reader.rows_read / max(reader.share_read, _MIN_FRACTION_READ)
        remaining_row_count = round(
            estimated_row_count - reader.rows_read + remaining_file_count * estimated_row_count
        )
        try:
            upsert_load_batch(index, records, progress.record_count, remaining_row_count)
        except InvalidInputError as error:
            raise reader.locate_error(error) from None
        progress.record_count += len(records)
        progress.file_row_count = reader.rows_read
        report_progress(reader.rows_read, reader.share_read)
    progress.completed_file_count += 1
    progress.file_row_count = 0
    progress.first_id = None
