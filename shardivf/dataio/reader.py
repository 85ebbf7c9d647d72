"""`shardivf.read`, which selects a parser by file extension and validates its output."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np

from shardivf.dataio.arrow_format import ArrowIpcSource, ParquetSource
from shardivf.dataio.csv_format import CsvSource
from shardivf.dataio.dates import DATE_ORDERS
from shardivf.dataio.jsonl_format import JsonLinesSource
from shardivf.dataio.matrix_formats import BinSource, Hdf5Source, NpySource, NpzSource, VecsSource
from shardivf.dataio.parquet_directory import ParquetDirectorySource
from shardivf.dataio.parse_errors import ParseError, describe_library_error
from shardivf.dataio.source import ReadOptions, RowBatch, Source, TextSource
from shardivf.dataio.word2vec_format import Word2VecSource
from shardivf.errors import Error, InvalidInputError, translate_resource_error
from shardivf.model.formatting import format_value
from shardivf.model.ids import IdArray, validate_ids
from shardivf.model.limits import MAX_ID
from shardivf.model.options import validate_path
from shardivf.model.results import Records
from shardivf.model.validation import METRICS, validate_integer, validate_vectors

_EXTENSIONS_BY_SOURCE_TYPE: dict[type[Source], tuple[str, ...]] = {
    NpySource: ("npy",),
    NpzSource: ("npz",),
    VecsSource: ("fvecs", "bvecs", "ivecs"),
    BinSource: ("fbin", "u8bin", "i8bin"),
    Hdf5Source: ("hdf5", "h5"),
    ParquetSource: ("parquet", "pq"),
    ArrowIpcSource: ("arrow", "arrows", "feather", "ipc"),
    JsonLinesSource: ("jsonl", "ndjson", "json"),
    CsvSource: ("csv", "tsv", "tab"),
    Word2VecSource: ("txt", "vec"),
}
_SOURCE_TYPES_BY_EXTENSION = {
    extension: source_type
    for source_type, extensions in _EXTENSIONS_BY_SOURCE_TYPE.items()
    for extension in extensions
}
_METRICS_BY_ALIAS = {
    "l2": "l2",
    "euclidean": "l2",
    "sqeuclidean": "l2",
    "cosine": "cosine",
    "angular": "cosine",
    "normalized": "cosine",
    "ip": "ip",
    "dot": "ip",
    "dot_product": "ip",
    "inner_product": "ip",
}
# Matches the reference to a row of a batch in the validation errors of `shardivf.model`.
_ROW_REFERENCE_REGEX = re.compile(
    r"(?P<preposition> in )?row (?P<row_index>\d+)(?: of (?P<argument>vectors|queries|metadata))?"
)


def read(
    path: str | os.PathLike[str],
    *,
    ids: str | Literal[False] | None = None,
    vectors: str | Sequence[str] | None = None,
    header: bool | None = None,
    string_ids: bool = False,
    encoding: str | None = None,
    queries: bool = False,
    first_id: int = 0,
    skip: int = 0,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    text_columns: str | Sequence[str] | bool | None = None,
    metric: str | None = None,
) -> Reader:
    """Open a file of vectors for reading in batches: `for records in shardivf.read(path)`.

    `ids`, `vectors` and `header` are inferred from the first rows, and are required only if the
    file is ambiguous. The columns of a file without a header are named "1", "2" and so on.

    Args:
        path: A file, whose extension determines its format, or a directory of Parquet parts,
            which is read as one table with its partition columns.
        ids: The name of the id column or array, or False if the file has no ids.
        vectors: The name of the vector column or array. For a table with one column per
            dimension, the column names as a list, as "A,B,C" or as the range "FIRST:LAST".
        header: Whether delimited text has a header row.
        string_ids: If True, ids are returned as strings even if they are integers.
        encoding: The encoding of a text file that is not UTF-8 and has no byte-order mark.
        queries: If True, the "test" array of an ann-benchmarks file is read instead of "train".
        first_id: The id of row 0 if the file has no ids. Later rows are numbered consecutively.
        skip: The number of rows to omit at the start of the file.
        date_order: The order of day, month and year in ambiguous dates such as 01/02/2016.
        text_columns: The metadata columns that remain text even if they look like numbers or
            dates, as a list or as "A,B,C". True selects all columns.
        metric: The value of `Reader.metric`, which overrides the metric that the file declares.

    Returns:
        A `Reader`, which yields `Records`.

    Raises:
        InvalidInputError: An option is invalid, or the file is missing, malformed or ambiguous,
            or it declares an unsupported metric and `metric` is None. Errors in later rows are
            raised during iteration. Messages use the command-line names of options.
        Error: The format requires an optional dependency that is not installed.
    """
    first_id = validate_integer("first_id", first_id, 0, MAX_ID)
    skip = validate_integer("skip", skip, 0)
    _validate_optional_choice("date_order", date_order, DATE_ORDERS)
    _validate_optional_choice("metric", metric, METRICS)
    options = ReadOptions(
        ids=ids,
        vectors=vectors,
        header=header,
        string_ids=string_ids,
        encoding=encoding,
        queries=queries,
        date_order=date_order,
        text_columns=_parse_column_names(text_columns),
        is_all_text=text_columns is True,
    )
    return Reader(validate_path(path), options, first_id, skip, metric)


def _validate_optional_choice(name: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InvalidInputError(
            f"{name} must be one of {', '.join(choices)}, not {format_value(value)}"
        )


def _parse_column_names(text_columns: str | Sequence[str] | bool | None) -> list[str]:
    if text_columns is None or isinstance(text_columns, bool):
        return []
    if isinstance(text_columns, str):
        return text_columns.split(",")
    return [str(name) for name in text_columns]


class Reader:
    """A single-use iterable over the `Records` of a file. `shardivf.read` creates it.

    The file is closed when the iteration ends or fails, when a `with` block exits, or by `close`.

    Attributes:
        path: The absolute path of the file.
        has_ids: Whether the file supplies ids. If False, rows are numbered from `first_id`.
        first_id: The id of row 0 if the file has no ids. It can be assigned before iteration.
        layout: A description of the columns or arrays that supply the ids, the vectors and the
            metadata, or "" if the format has no such choice.
        total: The number of rows in the file, or None if the format does not store it.
        metric: The `metric` option, or else the metric that the file declares, or else None.
        declares_metric: Whether the file declares a metric, supported or not.
        rows_read: The number of rows consumed, including skipped rows and the latest batch.
    """

    def __init__(
        self,
        path: str,
        options: ReadOptions,
        first_id: int,
        skip_row_count: int,
        metric: str | None,
    ) -> None:
        self.path = path
        self.first_id = first_id
        self.rows_read = 0
        self._options = options
        self._skip_row_count = skip_row_count
        self._batch_start_row = 0
        self._exit_stack = contextlib.ExitStack()
        self._duplicate_detector = _DuplicateIdDetector()
        with self._close_and_translate_on_error():
            self._open_source()
            self.metric: str | None = metric or self._resolve_declared_metric()
        self.has_ids: bool = self._source.has_ids
        self.total: int | None = self._source.row_count
        self.declares_metric: bool = self._source.metric is not None
        self.layout: str = self._source.mapping_description

    @property
    def share_read(self) -> float:
        """The fraction of the file consumed, from 0 to 1: by rows if `total` is set, else bytes."""
        return min(self._source.get_fraction_read(self.rows_read), 1)

    def __iter__(self) -> Iterator[Records]:
        """Yield the records in batches, in file order. `metadata` is None if a batch has none.

        Raises:
            InvalidInputError: A row is invalid. The message has the path and the line or row.
        """
        with (
            self,
            self._close_and_translate_on_error(),
            contextlib.closing(self._source.read_batches()) as batches,
        ):
            for batch in batches:
                row_count = len(batch.vectors)
                skipped_row_count = min(max(self._skip_row_count - self.rows_read, 0), row_count)
                self._batch_start_row = self.rows_read + skipped_row_count
                self.rows_read += row_count
                if skipped_row_count < row_count:
                    yield self._create_records(batch.skip_rows(skipped_row_count))

    def locate_error(self, error: InvalidInputError, row_offset: int = 0) -> Exception:
        """Rewrite an error about a row of the latest batch to name the file and the line or row.

        Args:
            error: The error that an index method raised for rows of the latest batch.
            row_offset: The index in that batch of the first row passed to the method.

        Returns:
            The exception to raise. Its message is unchanged if `error` refers to no row.
        """
        return self._translate_error(self._convert_to_parse_error(error, row_offset))

    def close(self) -> None:
        """Close the file. Further calls have no effect."""
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _open_source(self) -> None:
        # A missing file is reported before an unsupported extension.
        os.stat(self.path)
        self._load_source(_select_source_type(self.path))
        if isinstance(self._source, Word2VecSource) and not self._source.matches_format:
            self._load_source(CsvSource)

    def _load_source(self, source_type: type[Source]) -> None:
        # `_translate_error` needs `_source` to locate a row that `infer_schema` rejects.
        self._source = source_type(self.path, self._options, self._exit_stack)
        self._source.infer_schema()

    def _resolve_declared_metric(self) -> str | None:
        declared_metric = self._source.metric
        if declared_metric is None:
            return None
        metric = _METRICS_BY_ALIAS.get(str(declared_metric).strip().lower())
        if metric is None and not self._options.queries:
            raise ParseError(
                f"the declared metric {format_value(declared_metric)} is not supported; "
                f"to override it, pass --metric with one of {', '.join(METRICS)}"
            )
        return metric

    def _create_records(self, batch: RowBatch) -> Records:
        raw_ids = batch.ids
        if raw_ids is None:
            raw_ids = range(self.first_id + self._batch_start_row, self.first_id + self.rows_read)
        try:
            vectors = validate_vectors(batch.vectors, "l2", "vectors")
            ids = validate_ids(raw_ids)
        except InvalidInputError as error:
            raise self._convert_to_parse_error(error) from None
        if self._source.is_id_inferred:
            self._duplicate_detector.add_ids(ids, self._batch_start_row)
        if self._options.string_ids and not ids.dtype.hasobject:
            ids = np.fromiter(map(str, ids.tolist()), object, len(ids))
        return Records(ids, vectors, batch.metadata)

    def _convert_to_parse_error(self, error: InvalidInputError, row_offset: int = 0) -> Exception:
        """Return `error` as a `ParseError` with a file row index, or unchanged if it has no row."""
        match = _ROW_REFERENCE_REGEX.search(str(error))
        if match is None:
            return error
        if match["preposition"]:
            subject = ""
        elif match["argument"] == "metadata":
            subject = "the metadata"
        else:
            subject = "the vector"
        message = _ROW_REFERENCE_REGEX.sub(subject, str(error), count=1)
        message = message.replace("like the id in row 0", "like the earlier ids")
        return ParseError(message, self._batch_start_row + row_offset + int(match["row_index"]))

    @contextlib.contextmanager
    def _close_and_translate_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The file is closed afterward, because finding a line number reads it again.
            with self._exit_stack:
                raise self._translate_error(error) from error

    def _translate_error(self, error: Exception) -> Exception:
        """Return the public exception for `error`, or `error` itself if it is unexpected."""
        if isinstance(error, ParseError):
            location = self.path
            if error.row_index is not None:
                location += f", {self._source.format_location(error.row_index)}"
            first_line = str(error).partition("\n")[0]
            return InvalidInputError(f"{location}: {first_line}")
        if resource_error := translate_resource_error(error):
            return resource_error
        if isinstance(error, Error):
            # The caller sets `error` as the cause, so the result must be a new object.
            return type(error)(str(error))
        if message := describe_library_error(error):
            return InvalidInputError(f"{self.path}: {message}")
        return error


def _select_source_type(path: str) -> type[Source]:
    file_name = Path(path).name.lower()
    extension = file_name.removesuffix(".gz").rpartition(".")[2]
    source_type = _SOURCE_TYPES_BY_EXTENSION.get(extension)
    if source_type in (None, ParquetSource) and os.path.isdir(path):
        return ParquetDirectorySource
    is_gzipped = file_name.endswith(".gz")
    if source_type is None or (is_gzipped and not issubclass(source_type, TextSource)):
        extensions = " ".join(f".{extension}" for extension in _SOURCE_TYPES_BY_EXTENSION)
        raise ParseError(
            f"the file name must end in one of {extensions}; the last eight may be followed by .gz"
        )
    return source_type


class _DuplicateIdDetector:
    """Rejects duplicates in an inferred id column, at a cost of 8 bytes per row.

    Such a column can be a document id that several chunks share, and the chunks would then
    replace each other.
    """

    def __init__(self) -> None:
        # A key is an integer id or the hash of a string id.
        self._sorted_keys = np.empty(0, np.int64)

    def add_ids(self, ids: IdArray, start_row: int) -> None:
        """Record `ids`, which begin at `start_row`. Raises `ParseError` at the first duplicate."""
        keys = np.fromiter(map(hash, ids), np.int64, len(ids)) if ids.dtype.hasobject else ids
        unique_keys, first_indices = np.unique(keys, return_index=True)
        insertion_indices = self._sorted_keys.searchsorted(unique_keys)
        is_new = self._sorted_keys.searchsorted(unique_keys, "right") == insertion_indices
        duplicate_indices = np.setdiff1d(np.arange(len(ids)), first_indices[is_new])
        if len(duplicate_indices):
            raise ParseError(
                "the inferred id column has a duplicate value; pass --ids NAME or --no-ids",
                start_row + int(duplicate_indices[0]),
            )
        self._sorted_keys = np.insert(self._sorted_keys, insertion_indices, unique_keys)
