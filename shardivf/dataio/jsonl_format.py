"""JSON Lines, and JSON files that consist of one array."""

import contextlib
import functools
import itertools
import json
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from shardivf.dataio.columns import EXACT_ID_NAME_REGEX, Column
from shardivf.dataio.parse_errors import FieldError, ParseError
from shardivf.dataio.row_metadata import build_metadata_from_rows
from shardivf.dataio.scalar_parsing import (
    MAX_EXACT_FLOAT_INTEGER,
    classify_value,
    get_majority_type,
)
from shardivf.dataio.schema_inference import RowNumberValidator, infer_column_mapping
from shardivf.dataio.source import (
    METRIC_KEY,
    SAMPLE_CHARACTER_COUNT,
    SAMPLE_ROW_COUNT,
    RowBatch,
    TextSource,
    batch_lines,
    get_text_batch_size,
)
from shardivf.dataio.text_types import FieldParser, infer_date_parser
from shardivf.dataio.vector_columns import is_additional_dimension
from shardivf.dataio.vector_conversion import convert_python_vectors
from shardivf.model.formatting import format_value

# This many characters of each of the first two lines determine whether the file is one array.
_PREFIX_CHARACTER_COUNT = 1000

type JsonRecord = dict[str, Any]


class JsonLinesSource(TextSource):
    """One object or one vector per line, or one array of them, which is loaded into memory."""

    def infer_schema(self) -> None:
        self._top_level_array = self._load_top_level_array()
        if self._top_level_array is not None:
            self.row_count = len(self._top_level_array)
        sample = next(self._read_records(SAMPLE_CHARACTER_COUNT, SAMPLE_ROW_COUNT), [])
        if not sample:
            return
        if len(sample) == 1 and all(isinstance(value, dict) for value in sample[0].values()):
            raise ParseError(
                "the file has one object per column, which is the default of pandas; "
                "save it with orient='records'"
            )
        self.metric = sample[0].get(METRIC_KEY)
        keys = list(dict.fromkeys(key for record in sample for key in record if key != METRIC_KEY))
        mapping = infer_column_mapping([_describe_key(sample, key) for key in keys], self.options)
        self.apply_mapping(mapping)
        self._sampled_keys = keys
        self._vector_keys = [keys[index] for index in mapping.vector_indices]
        self._id_key = None if mapping.id_index is None else keys[mapping.id_index]
        self._non_metadata_keys = set(keys) - {keys[index] for index in mapping.metadata_indices}
        if mapping.row_number_index is not None:
            self._row_number_validator = RowNumberValidator(keys[mapping.row_number_index])
        # The value is None for a key whose strings are not dates.
        self._date_parsers: dict[str, FieldParser | None] = {}
        self._infer_date_parsers(sample)

    def read_batches(self) -> Generator[RowBatch]:
        start_row = 0
        dim = None
        for records in self._read_records(get_text_batch_size()):
            self._remove_metric_and_validate_keys(records, start_row)
            if self.mapping.row_number_index is not None:
                row_number_key = self._sampled_keys[self.mapping.row_number_index]
                row_numbers = [record.get(row_number_key) for record in records]
                self._row_number_validator.validate_values(row_numbers, start_row)
            vectors = self._pop_vectors(records, dim, start_row)
            ids = None
            if self._id_key is not None:
                ids = [_normalize_id(record.pop(self._id_key, None)) for record in records]
            yield RowBatch(ids, vectors, self._build_metadata(records, start_row))
            start_row += len(records)
            dim = vectors.shape[1]

    def format_location(self, row_index: int) -> str:
        if self._top_level_array is None:
            return self.format_line_location(row_index)
        return super().format_location(row_index)

    def _load_top_level_array(self) -> list[Any] | None:
        """Return the content if the file is one array of records, and None for JSON Lines."""
        first_lines = itertools.islice(self.read_nonblank_lines(), 2)
        prefix = "".join(line[:_PREFIX_CHARACTER_COUNT] for line in first_lines)
        compact_prefix = "".join(prefix.split())
        if compact_prefix.startswith(("[{", "[[")) or compact_prefix == "[]":
            with self.open_text() as file:
                return json.load(file)
        return None

    def _read_records(
        self, target_character_count: int, max_row_count: int | None = None
    ) -> Iterator[list[JsonRecord]]:
        """Yield batches of records from the start. The limits are those of `batch_lines`."""
        row_indices = itertools.count()
        if self._top_level_array is not None:
            batch_row_count = max_row_count or SAMPLE_ROW_COUNT
            for values in itertools.batched(self._top_level_array, batch_row_count, strict=False):
                yield [_convert_to_record(value, next(row_indices)) for value in values]
            return
        for lines in batch_lines(self.read_nonblank_lines(), target_character_count, max_row_count):
            yield [_parse_line(line, next(row_indices)) for line in lines]

    def _remove_metric_and_validate_keys(self, records: list[JsonRecord], start_row: int) -> None:
        """Raise `ParseError` for a metric, id or dimension that the sampled records do not have."""
        validated_keys = {*self._sampled_keys, METRIC_KEY}
        for row_index, record in enumerate(records, start_row):
            metric = record.pop(METRIC_KEY, self.metric)
            if metric != self.metric:
                raise ParseError(
                    f"the metric {format_value(metric)} differs from that of the first record",
                    row_index,
                )
            for key in record.keys() - validated_keys:
                self._validate_new_key(key, row_index)
                validated_keys.add(key)

    def _validate_new_key(self, key: str, row_index: int) -> None:
        if not self.has_ids and self.options.ids is None and EXACT_ID_NAME_REGEX.fullmatch(key):
            raise ParseError(
                f"the record has the key {format_value(key)}, but the earlier records have no ids; "
                "pass --no-ids",
                row_index,
            )
        if self.options.vectors is None and is_additional_dimension(key, self._vector_keys):
            raise ParseError(
                f"the record has the dimension {format_value(key)}, which the earlier records lack",
                row_index,
            )

    def _pop_vectors(
        self, records: list[JsonRecord], expected_dim: int | None, start_row: int
    ) -> np.ndarray:
        keys = self._vector_keys
        if len(keys) == 1:
            vectors = [_split_vector_text(record.pop(keys[0], None)) for record in records]
        else:
            vectors = [[record.pop(key, None) for key in keys] for record in records]
        return convert_python_vectors(vectors, expected_dim, start_row)

    def _build_metadata(
        self, records: list[JsonRecord], start_row: int
    ) -> list[dict[str, Any]] | None:
        self._convert_dates(records, start_row)
        excluded_keys = self._non_metadata_keys
        rows = (
            [(key, value) for key, value in record.items() if key not in excluded_keys]
            for record in records
        )
        metadata = build_metadata_from_rows(rows, start_row)
        return metadata if any(metadata) else None

    def _convert_dates(self, records: list[JsonRecord], start_row: int) -> None:
        """Replace the dates in `records` with ISO text. Other strings are unchanged."""
        self._infer_date_parsers(records)
        for key, parse_date in self._date_parsers.items():
            if parse_date is None:
                continue
            for row_index, record in enumerate(records, start_row):
                text = record.get(key)
                if not isinstance(text, str):
                    continue
                try:
                    value = parse_date(text.strip())
                except FieldError as error:
                    raise error.to_parse_error(key, row_index) from None
                if isinstance(value, str):
                    record[key] = value

    def _infer_date_parsers(self, records: list[JsonRecord]) -> None:
        """Decide whether each metadata key that has its first strings in `records` holds dates."""
        all_keys = set[str]().union(*records)
        for key in sorted(all_keys - {self._id_key, *self._vector_keys, *self._date_parsers}):
            if self.options.is_text_column(key):
                self._date_parsers[key] = None
                continue
            texts = list(itertools.islice(_select_strings(records, key), SAMPLE_ROW_COUNT))
            if not texts:
                continue
            scan_column = functools.partial(self._scan_column, key)
            try:
                parser = infer_date_parser(texts, scan_column, self.options.date_order)
            except FieldError as error:
                raise error.to_parse_error(key) from None
            self._date_parsers[key] = parser

    def _scan_column(self, key: str) -> Iterator[str]:
        """Yield the strings under `key` in all records, independently of `read_batches`."""
        with contextlib.ExitStack() as exit_stack:
            second_source = JsonLinesSource(self.path, self.options, exit_stack)
            second_source._top_level_array = self._top_level_array
            for records in second_source._read_records(SAMPLE_CHARACTER_COUNT):
                yield from _select_strings(records, key)


def _describe_key(sample: list[JsonRecord], key: str) -> Column:
    values = [record.get(key) for record in sample]
    return Column.from_sample(key, get_majority_type(map(classify_value, values)), values)


def _select_strings(records: list[JsonRecord], key: str) -> Iterator[str]:
    """Yield the stripped, non-empty strings under `key`."""
    values = (record.get(key) for record in records)
    return filter(None, (value.strip() for value in values if isinstance(value, str)))


def _parse_line(line: str, row_index: int) -> JsonRecord:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise ParseError(f"the line is not one JSON value: {reason}", row_index) from None
    return _convert_to_record(value, row_index)


def _convert_to_record(value: Any, row_index: int) -> JsonRecord:
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        return {"vector": value}
    raise ParseError(f"the record is {format_value(value)}, not an object or a vector", row_index)


def _normalize_id(value: Any) -> Any:
    """Convert an id such as 1.0 to an integer. Any other `value` is returned unchanged."""
    if type(value) is float and value.is_integer() and value < MAX_EXACT_FLOAT_INTEGER:
        return int(value)
    return value


def _split_vector_text(value: Any) -> Any:
    """Split a vector that is a string, as PostgreSQL writes it. Other values are unchanged."""
    if isinstance(value, str):
        return value.strip("[]{}() ").replace(",", " ").split()
    return value
