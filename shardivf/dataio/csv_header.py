"""Detection of the title rows, the header and the first record of delimited text."""

import re
from typing import NamedTuple

from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.scalar_parsing import (
    VECTOR_TYPES,
    ValueType,
    classify_text,
    get_majority_type,
    is_null,
)
from shardivf.model.formatting import format_value

# This many rows determine the majority type of a column.
TYPE_SAMPLE_ROW_COUNT = 50
# At most this many rows at the end of a sample serve as examples of records.
MAX_EXAMPLE_RECORD_COUNT = 5

type Row = list[str]


class DataStart(NamedTuple):
    """The index of the first record, and whether the row before it is a header."""

    record_index: int
    has_header: bool


def find_data_start(rows: list[Row], column_count: int, header: bool | None) -> DataStart:
    """Find the first record in the sampled `rows`. Earlier rows are titles or the header.

    `header` is the read option of that name. `record_index` is `len(rows)` if there is no record.
    Raises `ParseError` if the first rows are ambiguous.
    """
    classifier = _RowClassifier(rows, column_count)
    record_index = next(
        (index for index, row in enumerate(rows) if classifier.is_record(row)), len(rows)
    )
    leading_rows = rows[:record_index]
    previous_row = leading_rows[-1] if leading_rows else []
    header_indices = [index for index, row in enumerate(leading_rows) if classifier.is_header(row)]
    if len(header_indices) > 1 and column_count > 2:
        raise ParseError(
            "the file has two header rows, or a first record with no numbers; remove one of them"
        )
    if not header_indices and column_count > 2 and len(previous_row) == column_count - 1:
        # R omits the header of the column that holds its row names.
        header_indices = [record_index - 1]

    if record_index == len(rows):
        return DataStart(record_index, has_header=False)
    if header_indices:
        if header is False:
            return DataStart(header_indices[0], has_header=False)
        return DataStart(header_indices[-1] + 1, has_header=True)
    type_sample = rows[record_index : record_index + TYPE_SAMPLE_ROW_COUNT]
    if header is None and _has_numbered_header(type_sample):
        return DataStart(record_index + 1, has_header=True)

    is_previous_row_full = len(previous_row) == column_count
    if header:
        # The header is the previous row, unless that row is a title with only its first field set.
        if is_previous_row_full and any(previous_row[1:]):
            return DataStart(record_index, has_header=True)
        return DataStart(record_index + 1, has_header=True)
    if is_previous_row_full:
        raise ParseError(
            "the file has no header, and the row that begins with "
            f"{format_value(previous_row[0])} has no vector; "
            "complete that record, or remove the row if it is a title"
        )
    return DataStart(record_index, has_header=False)


class _RowClassifier:
    """Classifies a row by comparing it with the last rows of the sample, which are records."""

    def __init__(self, rows: list[Row], column_count: int) -> None:
        self._column_count = column_count
        full_rows = [row for row in rows if len(row) == column_count]
        example_count = min((len(full_rows) + 1) // 2, MAX_EXAMPLE_RECORD_COUNT)
        records = full_rows[-example_count:]
        # The data columns are those in which records have numbers or lists of numbers.
        self._data_indices = []
        self._list_indices = []
        for index in range(column_count):
            value_type = get_majority_type(classify_text(row[index]) for row in records)
            if value_type in VECTOR_TYPES:
                self._data_indices.append(index)
            if value_type is ValueType.NUMBER_LIST:
                self._list_indices.append(index)
        self._id_patterns = {_mask_digits(row[0]) for row in records if re.search("[0-9]", row[0])}

    def is_record(self, row: Row) -> bool:
        if len(row) < self._column_count and _mask_digits(row[0]) in self._id_patterns:
            # The row is a truncated record, whose id resembles those of the other records.
            return True
        if len(row) == 1 and self._column_count > 1:
            return False
        value_types = self._classify_data_fields(row)
        list_fields = self._get_list_fields(row)
        has_opening_bracket = any(text.startswith(("[", "{")) for text in list_fields)
        if ValueType.NUMBER_LIST in value_types or has_opening_bracket:
            return True
        if list_fields and all(text == "0" for text in list_fields):
            # The row is a header: pandas writes 0 as the name of an unnamed column.
            return False
        if not value_types:
            is_full = len(row) == self._column_count
            return is_full and any(row[index].strip() for index in self._data_indices)
        number_count = sum(value_type in VECTOR_TYPES for value_type in value_types)
        is_only_list_invalid = bool(list_fields) and 0 < number_count == len(self._data_indices) - 1
        return number_count > len(value_types) / 2 or is_only_list_invalid

    def is_header(self, row: Row) -> bool:
        """Return whether `row`, which precedes the first record, names the columns."""
        # A title has text only in its first field.
        name_fields = row[1:] if len(row) > 1 else row
        if len(row) != self._column_count or not any(name_fields):
            return False
        has_list_column_name = not all(map(is_null, self._get_list_fields(row)))
        data_name_count = len(self._classify_data_fields(row))
        return has_list_column_name or data_name_count > len(self._data_indices) / 2

    def _classify_data_fields(self, row: Row) -> list[ValueType]:
        """Return the non-null types in the data columns, or in all fields of an irregular row."""
        is_full = len(row) == self._column_count
        texts = [row[index] for index in self._data_indices] if is_full else row
        value_types = map(classify_text, texts)
        return [value_type for value_type in value_types if value_type is not ValueType.NULL]

    def _get_list_fields(self, row: Row) -> list[str]:
        if len(row) != self._column_count:
            return []
        return [row[index].strip() for index in self._list_indices]


def _mask_digits(text: str) -> str:
    return re.sub("[0-9]+", "0", text.strip())


def _has_numbered_header(rows: list[Row]) -> bool:
    """Return whether `rows[0]` holds default column names: 0, 1, 2 in pandas and 1, 2, 3 in R.

    Raises `ParseError` if that row is equally plausible as a record.
    """
    first_row = [text.strip() for text in rows[0]]
    data_indices = [
        index for index, text in enumerate(first_row) if classify_text(text) in VECTOR_TYPES
    ]
    names = [first_row[index] for index in data_indices]
    if len(names) < 2 or names[0] not in ("0", "1"):
        return False
    first_number = int(names[0])
    if names != [str(first_number + offset) for offset in range(len(names))]:
        return False
    later_types = {
        classify_text(row[index]) for row in rows[1:] for index in data_indices if index < len(row)
    }
    is_zero_based = first_number == 0
    has_only_floats_below = later_types == {ValueType.FLOAT}
    if first_row[0].lower() in ("", "id") or (is_zero_based and has_only_floats_below):
        return True
    if is_zero_based or has_only_floats_below:
        raise ParseError(
            "the first row has consecutive integers, so it may be a header or a record; "
            "pass --header or --no-header"
        )
    return False
