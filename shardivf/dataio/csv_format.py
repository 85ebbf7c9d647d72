"""Delimited text, such as CSV and TSV.

The standard `csv` module parses the sample and finds line numbers. pyarrow parses the records.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from shardivf.common.optional_imports import import_optional
from shardivf.dataio.columns import Column
from shardivf.dataio.csv_dialect import (
    NumberedRow,
    has_unbalanced_quote,
    read_nonblank_rows,
    sample_file,
)
from shardivf.dataio.csv_header import TYPE_SAMPLE_ROW_COUNT, Row, find_data_start
from shardivf.dataio.csv_metadata import MetadataColumn, PaddingRemover, make_names_unique
from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.row_metadata import build_metadata_from_columns
from shardivf.dataio.scalar_parsing import (
    VECTOR_TYPES,
    ValueType,
    classify_text,
    get_majority_type,
    infer_decimal_separator,
    is_rounded_by_spreadsheet,
    is_spreadsheet_error,
    parse_integer_id,
)
from shardivf.dataio.schema_inference import RowNumberValidator, infer_column_mapping
from shardivf.dataio.source import RowBatch, TextSource, get_text_batch_size
from shardivf.dataio.text_types import FieldParser, infer_field_parser, parse_text_field
from shardivf.dataio.vector_conversion import convert_arrow_vectors
from shardivf.model.formatting import format_value

# The relative and absolute tolerance for recognizing a row as the sum of the earlier rows.
_TOTALS_TOLERANCE = 1e-3


class CsvSource(TextSource):
    # pyarrow reads ahead on another thread, so `read_batches` opens this second handle for it.
    # The first handle remains available for other passes over the file.
    _arrow_file: Any = None

    def infer_schema(self) -> None:
        sample = sample_file(self)
        if not sample.rows:
            self.row_count = 0
            return
        self._dialect = sample.dialect
        self._column_count = sample.column_count
        rows = [row.fields for row in sample.rows]
        record_index, has_header = find_data_start(rows, self._column_count, self.options.header)
        # The preamble consists of the titles and the header.
        self._preamble_line_count = sample.rows[record_index - 1].line_number if record_index else 0
        names = self._get_column_names(rows[record_index - 1] if has_header else None)
        records = [row for row in rows[record_index:] if len(row) == self._column_count]
        if records:
            self._infer_columns(names, records, has_header)
        elif len(rows) > 1:
            raise ParseError("the first rows have no vectors: no numbers and no lists of numbers")
        else:
            self.row_count = 0

    def read_batches(self) -> Generator[RowBatch]:
        if self.row_count == 0:
            return
        mapping = self.mapping
        start_row = 0
        dim = None
        vector_sum = np.zeros(1)
        self._arrow_file = import_optional("pyarrow").OSFile(self.path)
        with self._translate_column_count_errors(), self._arrow_file:
            for raw_batch in self._parse_batches(self._arrow_file):
                batch = self._remove_blank_rows(raw_batch)
                if not len(batch):
                    continue
                vectors = convert_arrow_vectors(
                    batch, mapping.vector_indices, dim, start_row, self._decimal_separator
                )
                ids = None
                if mapping.id_index is not None:
                    ids = self._parse_ids(batch.column(mapping.id_index).to_pylist(), start_row)
                vector_sum = vector_sum + vectors.sum(axis=0, dtype=np.float64)
                if _has_totals_row(batch, vectors[-1], vector_sum):
                    raise ParseError(
                        "this is a spreadsheet's row of totals; remove it",
                        start_row + len(vectors) - 1,
                    )
                if mapping.row_number_index is not None:
                    row_numbers = batch.column(mapping.row_number_index).to_pylist()
                    self._row_number_validator.validate_values(row_numbers, start_row)
                yield RowBatch(ids, vectors, self._parse_metadata(batch, start_row))
                start_row += len(vectors)
                dim = vectors.shape[1]

    def format_location(self, row_index: int) -> str:
        row = next(itertools.islice(self._read_record_rows(), row_index, None))
        return f"line {row.line_number}"

    def get_fraction_read(self, read_row_count: int) -> float:
        if self._arrow_file is None:
            return 0.0
        if self._arrow_file.closed:
            return 1.0
        return self._arrow_file.tell() / self.size_bytes

    def _get_column_names(self, header_row: Row | None) -> list[str]:
        if header_row is None:
            return [str(number) for number in range(1, self._column_count + 1)]
        if len(header_row) > self._column_count:
            raise ParseError(
                f"the header has {len(header_row):,} columns, "
                f"but the other rows have {self._column_count:,}"
            )
        # R omits the header of the first column, which holds its row names.
        return [""] * (self._column_count - len(header_row)) + header_row

    def _infer_columns(self, names: list[str], records: list[Row], has_header: bool) -> None:
        """Set the column mapping and the conversion of each column from the sampled `records`."""
        samples = [[text.strip() for text in fields] for fields in zip(*records, strict=True)]
        columns = [
            Column.from_sample(name, _infer_value_type(sample), sample)
            for name, sample in zip(names, samples, strict=True)
        ]
        mapping = infer_column_mapping(columns, self.options, has_header)
        self.apply_mapping(mapping)
        self._has_integer_ids = (
            mapping.id_index is not None
            and not self.options.string_ids
            and all(
                parse_integer_id(text) is not None for text in samples[mapping.id_index] if text
            )
        )
        if mapping.row_number_index is not None:
            self._row_number_validator = RowNumberValidator(columns[mapping.row_number_index].name)
        self._decimal_separator = self._infer_decimal_separator(samples)
        # Only pandas and R leave the first column name empty, and they never pad a field.
        is_data_frame = not names[0] and all(name == name.strip() for name in names)
        self._padding_remover = PaddingRemover(self, self._dialect, is_enabled=not is_data_frame)
        self._metadata_columns = self._create_metadata_columns(columns, samples, has_header)

    def _infer_decimal_separator(self, samples: list[list[str]]) -> str:
        """Return the separator of the dimensions if they have one, or else that of the metadata."""
        texts = [
            text
            for index in self.mapping.vector_indices
            for text in samples[index][:TYPE_SAMPLE_ROW_COUNT]
        ]
        has_separator = any(
            classify_text(text) is ValueType.FLOAT and re.search("[.,]", text) for text in texts
        )
        if not has_separator:
            texts = [text for index in self.mapping.metadata_indices for text in samples[index]]
        return infer_decimal_separator(texts, self._dialect.delimiter)

    def _create_metadata_columns(
        self, columns: list[Column], samples: list[list[str]], has_header: bool
    ) -> dict[int, MetadataColumn]:
        """Return the converter of each metadata column, keyed by column index."""
        indices = self.mapping.metadata_indices
        field_names = [
            columns[index].name if has_header and columns[index].name else f"column {index + 1}"
            for index in indices
        ]
        metadata_columns = {}
        for index, field_name in zip(indices, make_names_unique(field_names), strict=True):
            infer_parser = functools.partial(
                self._infer_field_parser, index, columns[index].name, samples[index]
            )
            metadata_columns[index] = MetadataColumn(field_name, infer_parser)
            if any(samples[index]):
                # An ambiguous type is reported before any record is returned.
                metadata_columns[index].resolve_parser()
        return metadata_columns

    def _infer_field_parser(self, column_index: int, name: str, sample: list[str]) -> FieldParser:
        if self.options.is_text_column(name):
            return parse_text_field
        scan_column = functools.partial(self._scan_column, column_index)
        return infer_field_parser(
            sample, scan_column, self._decimal_separator, self.options.date_order
        )

    def _scan_column(self, column_index: int) -> Iterator[str]:
        """Yield the stripped fields of one column, independently of `read_batches`."""
        pa = import_optional("pyarrow")
        with self._translate_column_count_errors(), pa.OSFile(self.path) as file:
            for batch in self._parse_batches(file, [column_index]):
                yield from map(str.strip, batch.column(0).to_pylist())

    def _read_record_rows(self) -> Iterator[NumberedRow]:
        rows = read_nonblank_rows(self, self._dialect)
        return (row for row in rows if row.line_number > self._preamble_line_count)

    @contextlib.contextmanager
    def _translate_column_count_errors(self) -> Iterator[None]:
        """Replace a pyarrow error with a `ParseError` if a row has the wrong number of columns."""
        pa = import_optional("pyarrow")
        try:
            yield
        except pa.ArrowInvalid:
            for row_index, row in enumerate(self._read_record_rows()):
                if len(row.fields) != self._column_count:
                    raise ParseError(
                        f"the row has {len(row.fields):,} columns, "
                        f"but the other rows have {self._column_count:,}",
                        row_index,
                    ) from None
            raise

    def _parse_batches(self, file: Any, column_indices: Sequence[int] = ()) -> Iterator[Any]:
        """Yield Arrow batches of strings with the columns `column_indices`, or with all columns."""
        pa = import_optional("pyarrow")
        arrow_csv = import_optional("pyarrow.csv")
        column_names = [str(index) for index in range(self._column_count)]
        blank_characters = f'{self._dialect.delimiter}" \t\x1a'
        read_options = arrow_csv.ReadOptions(
            block_size=get_text_batch_size(),
            skip_rows=self._preamble_line_count,
            column_names=column_names,
            # pyarrow skips a UTF-8 byte-order mark itself, which is faster than transcoding.
            encoding=self.detect_encoding().removesuffix("-sig"),
        )
        parse_options = arrow_csv.ParseOptions(
            delimiter=self._dialect.delimiter,
            quote_char='"' if self._dialect.has_quoting else False,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(blank_characters) else "skip",
        )
        convert_options = arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(column_names, pa.string()),
            include_columns=[column_names[index] for index in column_indices],
        )
        stream = pa.CompressedInputStream(file, "gzip") if self.is_gzipped else file
        yield from arrow_csv.open_csv(stream, read_options, parse_options, convert_options)

    def _remove_blank_rows(self, batch: Any) -> Any:
        pc = import_optional("pyarrow.compute")
        # Only rows with a blank first vector field need the slower check of all fields.
        first_fields = pc.utf8_trim_whitespace(batch.column(self.mapping.vector_indices[0]))
        is_blank = np.asarray(pc.equal(first_fields, "")).copy()
        for index in np.flatnonzero(is_blank).tolist():
            is_blank[index] = not any(column[index].as_py().strip() for column in batch.columns)
        return batch.filter(~is_blank) if is_blank.any() else batch

    def _parse_ids(self, fields: list[str], start_row: int) -> list[Any]:
        ids: list[Any]
        if self._has_integer_ids:
            texts = list(map(str.strip, fields))
            ids = list(map(parse_integer_id, texts))
        else:
            texts = list(map(self._padding_remover.remove_padding, fields))
            ids = texts
        for row_index, (text, record_id) in enumerate(zip(texts, ids, strict=True), start_row):
            if not text.strip():
                raise ParseError("the id is missing", row_index)
            # The substring tests spare almost all ids the regular expressions.
            if not self.options.string_ids and (text[0] == "#" or "E+" in text):
                _reject_corrupt_spreadsheet_id(text, row_index)
            if record_id is None:
                raise ParseError(
                    f"the id {format_value(text)} is not an integer like the earlier ids; "
                    "correct it, or load all rows into a new index with --string-ids",
                    row_index,
                )
        return ids

    def _parse_metadata(self, batch: Any, start_row: int) -> list[dict[str, Any]] | None:
        names = []
        value_columns = []
        for column_index, column in self._metadata_columns.items():
            texts = batch.column(column_index).to_pylist()
            for row_index, text in enumerate(texts, start_row):
                if "\n" in text and self._has_merged_rows(text):
                    raise ParseError(
                        "a field begins with a quote that is not closed in its row; "
                        "save the file with standard CSV quoting",
                        row_index,
                    )
            names.append(column.name)
            value_columns.append(column.convert_fields(texts, start_row, self._padding_remover))
        metadata = build_metadata_from_columns(names, value_columns, start_row)
        return metadata if any(metadata) else None

    def _has_merged_rows(self, field: str) -> bool:
        """Return whether an unclosed quote has made the next record a part of multiline `field`."""
        delimiter = self._dialect.delimiter
        if has_unbalanced_quote(field, delimiter, self._column_count):
            return True
        second_line_fields = field.split("\n", 2)[1].split(delimiter)
        vector_indices = self.mapping.vector_indices
        if len(vector_indices) < 2 or len(second_line_fields) != self._column_count:
            return False
        return all(
            classify_text(second_line_fields[index]) in VECTOR_TYPES for index in vector_indices
        )


def _infer_value_type(sample: list[str]) -> ValueType:
    """Return the majority type. One float, or one code such as 007, overrides integers."""
    value_type = get_majority_type(map(classify_text, sample[:TYPE_SAMPLE_ROW_COUNT]))
    if value_type is not ValueType.INTEGER:
        return value_type
    if ValueType.FLOAT in map(classify_text, sample):
        return ValueType.FLOAT
    if any(text.isdigit() and text.startswith("0") and text != "0" for text in sample):
        return ValueType.STRING
    return ValueType.INTEGER


def _reject_corrupt_spreadsheet_id(text: str, row_index: int) -> None:
    if text.startswith("#") and is_spreadsheet_error(text):
        raise ParseError(
            f"the id {text} is a spreadsheet error; correct it, or pass --string-ids", row_index
        )
    if is_rounded_by_spreadsheet(text):
        raise ParseError(
            f"the id {text} was rounded by a spreadsheet; save that column as text", row_index
        )


def _has_totals_row(batch: Any, last_vector: np.ndarray, vector_sum: np.ndarray) -> bool:
    """Return whether the last row of `batch` is labeled as a total and sums all earlier vectors.

    `vector_sum` includes `last_vector`.
    """
    if not np.allclose(vector_sum, 2 * last_vector, _TOTALS_TOLERANCE, _TOTALS_TOLERANCE):
        return False
    return any(column[-1].as_py().strip().lower().endswith("total") for column in batch.columns)
