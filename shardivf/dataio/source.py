"""Base classes of the file formats, and the types that they exchange with `Reader`."""

import contextlib
import gzip
import io
import itertools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple, cast

from numpy.typing import NDArray

from shardivf.dataio.parse_errors import ParseError

# The target size of the float32 vectors in one batch.
BATCH_BYTES = 16 << 20
# Schema inference samples at most this many rows from the start of a file.
SAMPLE_ROW_COUNT = 1000
# The sample of a text file also ends after about this many characters.
SAMPLE_CHARACTER_COUNT = 1 << 20
# An export stores its metric under this key, in the Parquet schema or in each JSON object.
METRIC_KEY = "shardivf.metric"

_FLOAT32_BYTES = 4
# A batch of text is this many times smaller than `BATCH_BYTES`.
_TEXT_BATCH_DIVISOR = 4


def get_batch_row_count(dim: int) -> int:
    """Return the number of float32 vectors of dimension `dim` in one batch."""
    return max(BATCH_BYTES // (_FLOAT32_BYTES * max(dim, 1)), 1)


def get_text_batch_size() -> int:
    """Return the size of one batch of text, in bytes or characters."""
    return BATCH_BYTES // _TEXT_BATCH_DIVISOR


@dataclass(frozen=True)
class ReadOptions:
    """The options of `shardivf.read` that control how a file is parsed."""

    ids: str | Literal[False] | None = None
    vectors: str | Sequence[str] | None = None
    header: bool | None = None
    string_ids: bool = False
    encoding: str | None = None
    queries: bool = False
    date_order: str | None = None
    text_columns: Sequence[str] = ()
    is_all_text: bool = False

    def is_text_column(self, name: str) -> bool:
        """Return whether type inference is disabled for the metadata column `name`."""
        text_names = (column.strip().casefold() for column in self.text_columns)
        return self.is_all_text or name.casefold() in text_names


class ColumnMapping(NamedTuple):
    """The indices of a table's id, vector and metadata columns."""

    id_index: int | None
    # This is either one column of lists, or one column per dimension.
    vector_indices: list[int]
    metadata_indices: list[int]
    # This is the value of `Reader.layout`.
    description: str
    # True if the id column was selected only because its sampled values are distinct.
    is_id_inferred: bool
    # A pandas index that would supply the ids, except that it only numbers the sampled rows.
    row_number_index: int | None


class RowBatch(NamedTuple):
    """Consecutive rows of a file, before validation. `ids` is None if the file has no ids."""

    ids: Any
    vectors: NDArray[Any]
    metadata: list[dict[str, Any]] | None = None

    def skip_rows(self, row_count: int) -> RowBatch:
        """Return the batch without its first `row_count` rows."""
        return RowBatch(
            None if self.ids is None else self.ids[row_count:],
            self.vectors[row_count:],
            None if self.metadata is None else self.metadata[row_count:],
        )


class Source(ABC):
    """The parser of one open file. The caller runs `infer_schema` and then `read_batches`.

    Files that a source opens are registered with `exit_stack`, which the caller closes.

    Attributes:
        has_ids: Whether the file supplies ids.
        is_id_inferred: See `ColumnMapping.is_id_inferred`.
        row_count: The number of rows, or None if it is unknown until the file has been read.
        metric: The declared metric as it is written in the file, or None.
        mapping_description: The selected columns or arrays, or "" if the format has no choice.
    """

    def __init__(self, path: str, options: ReadOptions, exit_stack: contextlib.ExitStack) -> None:
        self.path = path
        self.options = options
        self.exit_stack = exit_stack
        self.is_gzipped = path.lower().endswith(".gz")
        self.has_ids = False
        self.is_id_inferred = False
        self.row_count: int | None = None
        self.metric: str | None = None
        self.mapping_description = ""
        self.open_file()

    def open_file(self) -> None:
        """Open `path` and set `size_bytes`. Raises `ParseError` if the file is empty."""
        self._file = self.exit_stack.enter_context(open(self.path, "rb"))  # noqa: SIM115
        self.size_bytes = os.fstat(self._file.fileno()).st_size
        if not self.size_bytes:
            raise ParseError("the file is empty")

    @abstractmethod
    def infer_schema(self) -> None:
        """Read the header or a sample of the file, and set the public attributes."""

    @abstractmethod
    def read_batches(self) -> Generator[RowBatch]:
        """Yield all rows of the file in order."""

    def apply_mapping(self, mapping: ColumnMapping) -> None:
        """Store the `mapping` of a tabular file, and set the attributes that it determines."""
        self.mapping = mapping
        self.has_ids = mapping.id_index is not None
        self.is_id_inferred = mapping.is_id_inferred
        self.mapping_description = mapping.description

    def format_location(self, row_index: int) -> str:
        """Return the location of a row for an error message, such as "row 7" or "line 9"."""
        return f"row {row_index}"

    def rewind_stream(self) -> IO[bytes]:
        """Return the decompressed content from its start. This invalidates earlier streams."""
        self._file.seek(0)
        if self.is_gzipped:
            return cast(IO[bytes], gzip.GzipFile(fileobj=self._file))
        return self._file

    def get_fraction_read(self, read_row_count: int) -> float:
        """Return the fraction of the file consumed after `read_row_count` rows were yielded."""
        if self.row_count:
            return read_row_count / self.row_count
        if self._file.closed:
            return 1.0
        return self._file.tell() / self.size_bytes


class TextSource(Source):
    """The parser of a text file, which may be compressed with gzip."""

    def open_file(self) -> None:
        super().open_file()
        if next(self.read_nonblank_lines(), None) is None:
            raise ParseError("the file is empty")

    def detect_encoding(self) -> str:
        """Return the `encoding` option, or the encoding of the byte-order mark, or UTF-8."""
        return self.options.encoding or json.detect_encoding(self.rewind_stream().read(4))

    @contextlib.contextmanager
    def open_text(self, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
        """Return the decoded content from its start. The underlying file stays open on exit."""
        encoding = self.detect_encoding()
        wrapper = io.TextIOWrapper(self.rewind_stream(), encoding, newline=newline)
        try:
            yield wrapper
        finally:
            # `detach` raises ValueError if the underlying file is already closed.
            with contextlib.suppress(ValueError):
                wrapper.detach()

    def read_nonblank_lines(self) -> Iterator[str]:
        with self.open_text() as file:
            yield from (line for line in file if not line.isspace())

    def format_line_location(self, nonblank_line_index: int) -> str:
        """Return "line N" for a line that `read_nonblank_lines` yields. N counts all lines."""
        with self.open_text() as file:
            line_numbers = (number for number, line in enumerate(file, 1) if not line.isspace())
            return f"line {next(itertools.islice(line_numbers, nonblank_line_index, None))}"


def batch_lines(
    lines: Iterator[str], target_character_count: int, max_line_count: int | None = None
) -> Iterator[list[str]]:
    """Group `lines` into batches. A batch ends when it reaches either limit."""
    batch = []
    character_count = 0
    for line in lines:
        batch.append(line)
        character_count += len(line)
        if character_count >= target_character_count or len(batch) == max_line_count:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch
