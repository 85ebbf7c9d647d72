"""A directory of Parquet parts, which is read as one table with its Hive partition columns."""

import bisect
import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardivf.common.optional_imports import import_optional
from shardivf.dataio.arrow_format import ArrowTableSource, read_parquet_batches
from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.part_schema import PartSchema, parse_partition_keys

_PARQUET_MAGIC = b"PAR1"
_PARQUET_SUFFIXES = (".parquet", ".pq")
_OTHER_DATA_SUFFIX_REGEX = re.compile(
    r"\.(csv|tsv|json|jsonl|ndjson|arrows?|feather|ipc|npy|npz|orc|avro)(\.gz)?$"
)
# Delta Lake and Hudi retain parts with deleted and replaced rows, which only their logs identify.
_TRANSACTION_LOG_NAMES = ("_delta_log", ".hoodie")


class _Part(NamedTuple):
    relative_path: Path
    row_count: int
    schema: PartSchema


class ParquetDirectorySource(ArrowTableSource):
    def open_file(self) -> None:
        """Do nothing, because each part is opened when it is read."""

    def read_part_schemas(self) -> None:
        self._parts = [self._read_footer(path) for path in _list_parts(Path(self.path))]
        if not self._parts:
            raise ParseError("the directory has no Parquet files")
        row_counts = [part.row_count for part in self._parts]
        self._part_start_rows = list(itertools.accumulate(row_counts[:-1], initial=0))
        self.row_count = sum(row_counts)
        self.apply_part_schemas(
            [part.schema for part in self._parts],
            [parse_partition_keys(part.relative_path) for part in self._parts],
        )

    def read_parts(self, max_row_count: int) -> Iterator[Iterator[Any]]:
        return (self._read_part(part, max_row_count) for part in self._parts)

    def format_location(self, row_index: int) -> str:
        part_index = bisect.bisect_right(self._part_start_rows, row_index) - 1
        part_row_index = row_index - self._part_start_rows[part_index]
        return f"{self._parts[part_index].relative_path}, row {part_row_index}"

    def get_fraction_read(self, read_row_count: int) -> float:
        return read_row_count / self.row_count if self.row_count else 1.0

    def _read_footer(self, relative_path: Path) -> _Part:
        parquet = import_optional("pyarrow.parquet")
        with (
            _translate_part_errors(relative_path),
            parquet.ParquetFile(self.path / relative_path) as file,
        ):
            row_count = file.metadata.num_rows
            schema = PartSchema.from_arrow(file.schema_arrow, row_count)
        return _Part(relative_path, row_count, schema)

    def _read_part(self, part: _Part, max_row_count: int) -> Iterator[Any]:
        with _translate_part_errors(part.relative_path):
            yield from read_parquet_batches(self.path / part.relative_path, max_row_count)


@contextlib.contextmanager
def _translate_part_errors(relative_path: Path) -> Iterator[None]:
    """Replace an I/O or pyarrow error with a `ParseError` that names the part."""
    pa = import_optional("pyarrow")
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        first_line = str(error).partition("\n")[0]
        raise ParseError(f"{relative_path} cannot be read as Parquet: {first_line}") from error


def _list_parts(root: Path, relative_directory: Path = Path()) -> Iterator[Path]:
    """Yield the relative paths of the Parquet files under `root`, with part-2 before part-10."""
    for name in sorted(os.listdir(root / relative_directory), key=_get_natural_sort_key):
        relative_path = relative_directory / name
        if name in _TRANSACTION_LOG_NAMES:
            raise ParseError(
                f"the directory has the transaction log {relative_path}, "
                "so its parts can hold deleted rows; export the table to plain Parquet"
            )
        if name.startswith((".", "_")) and "=" not in name:
            # The file is a marker, such as _SUCCESS, or a checksum.
            continue
        if (root / relative_path).is_dir():
            yield from _list_parts(root, relative_path)
        elif _is_parquet(root / relative_path):
            yield relative_path
        elif _OTHER_DATA_SUFFIX_REGEX.search(name.lower()):
            raise ParseError(
                f"{relative_path} is not a Parquet file; "
                "move it out of the directory, or list the files to load"
            )


def _is_parquet(path: Path) -> bool:
    """Check the suffix, or the magic bytes if there is none, as in parts from Hive and Trino."""
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return True
    if path.suffix or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC


def _get_natural_sort_key(name: str) -> list[str | int]:
    # The tokens with odd indices are the runs of digits.
    tokens = re.split("([0-9]+)", name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]
