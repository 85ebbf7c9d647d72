"""Detection of the delimiter and the quoting of delimited text, with the standard `csv` module."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from shardivf.dataio.csv_header import MAX_EXAMPLE_RECORD_COUNT, Row
from shardivf.dataio.scalar_parsing import VECTOR_TYPES, classify_text
from shardivf.dataio.source import SAMPLE_CHARACTER_COUNT, SAMPLE_ROW_COUNT, TextSource

# Among delimiters with equal scores, the first is selected.
_DELIMITERS = ("\t", ";", "|", ",", " ")
# This many rows determine the delimiter.
_DELIMITER_SAMPLE_ROW_COUNT = 20
# A sample is not limited by its character count until it has more rows than this.
_MIN_SAMPLE_ROW_COUNT = 10
# This limit selects a space as the delimiter only if no other delimiter produces any number.
_MAX_SPACE_NUMERIC_FRACTION = 1e-9
# The `csv` module's field size limit is raised to this value, because a field can hold a vector.
_MAX_FIELD_CHARACTER_COUNT = 1 << 26


class NumberedRow(NamedTuple):
    # A row with a quoted line break has the number of its last line.
    line_number: int
    fields: Row


class Dialect(NamedTuple):
    delimiter: str
    has_quoting: bool = True


class CsvSample(NamedTuple):
    """The dialect of a file, its first nonblank rows, and their most frequent field count."""

    dialect: Dialect
    rows: list[NumberedRow]
    column_count: int


class _DelimiterScore(NamedTuple):
    # The fraction of the characters that belong to numbers or to lists of numbers.
    numeric_fraction: float
    column_count: int


def sample_file(source: TextSource) -> CsvSample:
    """Detect the dialect of `source` and parse its first rows."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_CHARACTER_COUNT))
    delimiter = max(_DELIMITERS, key=lambda delimiter: _score_delimiter(source, delimiter))
    dialect = Dialect(delimiter)
    rows = _read_first_rows(source, dialect, SAMPLE_ROW_COUNT)
    column_count = _get_majority_column_count(rows)
    fields = (text for row in rows for text in row.fields)
    if any(has_unbalanced_quote(text, delimiter, column_count) for text in fields):
        dialect = Dialect(delimiter, has_quoting=False)
        rows = _read_first_rows(source, dialect, SAMPLE_ROW_COUNT)
    return CsvSample(dialect, rows, column_count)


def read_nonblank_rows(source: TextSource, dialect: Dialect) -> Iterator[NumberedRow]:
    with source.open_text(newline="") as file:
        reader = csv.reader(
            file,
            delimiter=dialect.delimiter,
            quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
        )
        for fields in reader:
            if any(map(str.strip, fields)):
                yield NumberedRow(reader.line_num, fields)


def has_unbalanced_quote(field: str, delimiter: str, column_count: int) -> bool:
    """Return whether a literal quote has merged parts of two tab-separated rows into `field`.

    PostgreSQL's text format, for example, does not escape quotes.
    """
    return (
        delimiter == "\t"
        and column_count > 1
        and "\n" in field
        and field.count(delimiter) >= column_count - 1
    )


def _read_first_rows(source: TextSource, dialect: Dialect, max_row_count: int) -> list[NumberedRow]:
    rows = []
    character_count = 0
    for row in itertools.islice(read_nonblank_rows(source, dialect), max_row_count):
        rows.append(row)
        character_count += sum(map(len, row.fields))
        if character_count > SAMPLE_CHARACTER_COUNT and len(rows) > _MIN_SAMPLE_ROW_COUNT:
            break
    return rows


def _score_delimiter(source: TextSource, delimiter: str) -> _DelimiterScore:
    """Measure how well `delimiter` splits the first rows into numbers. Higher is better."""
    rows = _read_first_rows(source, Dialect(delimiter), _DELIMITER_SAMPLE_ROW_COUNT)
    column_count = _get_majority_column_count(rows)
    full_rows = [row.fields for row in rows if len(row.fields) == column_count]
    fields = [text for row in full_rows[-MAX_EXAMPLE_RECORD_COUNT:] for text in row]
    # The length of a field includes one character for its delimiter.
    numeric_length = sum(len(text) + 1 for text in fields if classify_text(text) in VECTOR_TYPES)
    total_length = sum(len(text) + 1 for text in fields)
    numeric_fraction = numeric_length / max(total_length, 1)
    if delimiter == " ":
        return _DelimiterScore(min(numeric_fraction, _MAX_SPACE_NUMERIC_FRACTION), 0)
    return _DelimiterScore(numeric_fraction, column_count)


def _get_majority_column_count(rows: list[NumberedRow]) -> int:
    """Return the most frequent field count, or 0. Later rows win ties, since titles come first."""
    frequencies = Counter(len(row.fields) for row in reversed(rows))
    return max(frequencies, key=lambda column_count: frequencies[column_count], default=0)
