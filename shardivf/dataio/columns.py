"""Summaries of a table's sampled columns, and lookup of columns by name."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.scalar_parsing import NUMBER_TYPES, ValueType
from shardivf.model.formatting import format_value

# A column with this name supplies the ids even if its values repeat.
EXACT_ID_NAME_REGEX = re.compile(r"_?ids?", re.IGNORECASE)
# A column with one of these names supplies the ids only if its sampled values are distinct.
ID_LIKE_NAME_REGEX = re.compile(
    r"(?i:uuid|guid|docid|rowid|key|pk|word|token|.*[\s_.-]id|id[\s_.-].*)|.*[a-z](Id|ID)"
)
# pandas and R save the index of a data frame under these names, which include the empty name.
FRAME_INDEX_NAME_REGEX = re.compile(r"|unnamed: 0[.0-9]*|__index_level_0__|index", re.IGNORECASE)
# A message abbreviates a list of more column names than this.
_MAX_LISTED_NAME_COUNT = 6


class Column(NamedTuple):
    """The properties of a column's sampled values that schema inference uses."""

    name: str
    value_type: ValueType
    # The next two fields are computed only for integers, strings and row number sequences.
    is_distinct: bool = False
    has_multiple_values: bool = False
    # True if the values are consecutive integers that start at 0 or 1.
    is_row_number: bool = False
    # True also for integers that are formatted as floats, as `numpy.savetxt` writes them.
    has_integer_values: bool = False

    @classmethod
    def from_sample(cls, name: str, value_type: ValueType, sample: Sequence[Any]) -> Column:
        """Summarize the non-empty `sample`, whose majority type is `value_type`."""
        is_integer_type = value_type is ValueType.INTEGER
        has_integer_values = is_integer_type or (
            value_type is ValueType.FLOAT and _has_nonconstant_integers(sample)
        )
        column = cls(name.strip(), value_type, has_integer_values=has_integer_values)
        if _is_row_number_sequence(sample):
            return column._replace(
                is_distinct=True,
                has_multiple_values=len(sample) > 1,
                is_row_number=is_integer_type or len(sample) > 2,
            )
        if value_type not in (ValueType.INTEGER, ValueType.STRING):
            return column
        distinct_count = len(set(map(str, sample)))
        return column._replace(
            is_distinct=distinct_count == len(sample), has_multiple_values=distinct_count > 1
        )

    @property
    def is_numeric(self) -> bool:
        return self.value_type in NUMBER_TYPES


def _is_row_number_sequence(sample: Sequence[Any]) -> bool:
    try:
        start = float(sample[0])
        return start in (0, 1) and all(
            float(value) == start + offset for offset, value in enumerate(sample)
        )
    except ValueError, TypeError, OverflowError:
        return False


def _has_nonconstant_integers(sample: Sequence[Any]) -> bool:
    try:
        return (
            len(sample) > 2
            and all(float(value).is_integer() for value in sample)
            and len(set(sample)) > 1
        )
    except ValueError, TypeError, OverflowError:
        return False


def format_column_names(columns: Iterable[Column]) -> str:
    """Return the quoted names of `columns` for a message, abbreviated if there are many."""
    names = [format_value(column.name) for column in columns]
    if len(names) > _MAX_LISTED_NAME_COUNT:
        names = [*names[: _MAX_LISTED_NAME_COUNT - 2], "...", names[-1]]
    return " ".join(names)


def find_column_index(columns: list[Column], name: str) -> int:
    """Return the index of the column `name`. Letter case matters only if there is an exact match.

    Raises `ParseError` if there is no such column.
    """
    names = [column.name for column in columns]
    if name in names:
        return names.index(name)
    casefolded_names = [column.name.casefold() for column in columns]
    casefolded_name = name.strip().casefold()
    if casefolded_name not in casefolded_names:
        raise ParseError(
            f"the file has no column {format_value(name)}, only {format_column_names(columns)}"
        )
    return casefolded_names.index(casefolded_name)


def find_column_indices(columns: list[Column], selection: str | Sequence[str]) -> list[int]:
    """Return the indices for `selection`: a list of names, one name, "A,B,C" or "FIRST:LAST"."""
    if not isinstance(selection, str):
        return [find_column_index(columns, name) for name in selection]
    if any(column.name == selection for column in columns):
        return [find_column_index(columns, selection)]
    if ":" not in selection:
        return find_column_indices(columns, selection.split(","))
    first_index, last_index = find_column_indices(columns, selection.split(":", 1))
    return list(range(first_index, last_index + 1))
