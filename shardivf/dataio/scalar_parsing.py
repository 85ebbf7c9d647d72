"""Classification and parsing of the individual values of a table."""

import enum
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from shardivf.model.limits import MAX_ID


class ValueType(enum.Enum):
    """The type of a value, or the majority type of a column, for schema inference."""

    NUMBER_LIST = enum.auto()
    INTEGER = enum.auto()
    FLOAT = enum.auto()
    STRING = enum.auto()
    NULL = enum.auto()
    OTHER = enum.auto()


NUMBER_TYPES = (ValueType.INTEGER, ValueType.FLOAT)
# A vector is either one list or one number per dimension.
VECTOR_TYPES = (*NUMBER_TYPES, ValueType.NUMBER_LIST)
NULL_MARKERS = frozenset(["", "\\N", "NA", "N/A", "n/a", "#N/A", "NULL", "null"])
# float64 represents every integer below this limit exactly.
MAX_EXACT_FLOAT_INTEGER = 2**53

# Matches a number with a decimal point or a decimal comma.
NUMBER_PATTERN = r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# Numbers with thousands separators, keyed by the decimal separator.
GROUPED_NUMBER_REGEXES = {
    ".": re.compile(r"[+-]?[1-9][0-9]{0,2}([,\s][0-9]{3})+([.][0-9]+)?"),
    ",": re.compile(r"[+-]?[1-9][0-9]{0,2}([.\s][0-9]{3})+([,][0-9]+)?"),
}
_INTEGER_REGEX = re.compile(r"[+-]?(0|[1-9][0-9]*)")
_NUMBER_REGEX = re.compile(
    rf"""
    (?![+-]?0[0-9]) {NUMBER_PATTERN}  # 1.5 or -2e3, but not 007
    | [+-]? (?i:nan|inf(inity)?)      # NaN or -inf
    """,
    re.VERBOSE,
)
_NUMBER_LIST_REGEX = re.compile(
    rf"""
    # A list in brackets: [1, 2], {{1;2}} or (0.5 0.25).
    (?!\([0-9]+(?:\.[0-9]+)?\)$)    # Not (12), which is a label or a negative amount in accounting.
    [\[{{(] \s* {NUMBER_PATTERN}    # The opening bracket and the first number.
    (?:[\s,;][^\[\]{{}}()]*)?       # A separator and any text without brackets.
    [\]}})]
    |
    # A list without brackets, which starts with two decimal fractions: 0.5 0.25 1.
    (?:[+-]?[0-9]*\.[0-9]+(?:[eE][+-]?[0-9]+)?[\s,;]+){{2}}
    [-+.eE0-9\s,;]+
    """,
    re.VERBOSE,
)
# pandas, NumPy and R write integer ids in these float notations.
_FLOAT_FORMATTED_ID_REGEX = re.compile(
    r"""
    [0-9]{1,15} [.,] 0+                    # 12.0
    | [0-9] (\.[0-9]{15,})? e\+[01][0-9]   # 1e+05 or 1.200000000000000000e+01
    """,
    re.VERBOSE,
)
# Excel rounds long integers to this scientific notation.
_SPREADSHEET_ROUNDED_NUMBER_REGEX = re.compile(r"[0-9][.,][0-9]+E\+[0-9]+")
# The error values of Excel in any language, LibreOffice and Google Sheets, and a column overflow.
_SPREADSHEET_ERROR_REGEX = re.compile(
    r"#[¡¿]?[^\W\d][\w/.]*[!?]"
    r"|#(?:\w/\w|NV|GETTING_DATA|WAARDE|SAKNAS|PUUTTUU|YOK)"
    r"|#{3,}"
    r"|Err:[0-9]{3}"
)
_MAX_ID_DIGIT_COUNT = len(str(MAX_ID))
_VALUE_TYPES_BY_PYTHON_TYPE = {
    int: ValueType.INTEGER,
    float: ValueType.FLOAT,
    type(None): ValueType.NULL,
}


def is_null(text: str) -> bool:
    """Return whether stripped `text` is a null marker or a spreadsheet error value."""
    return text in NULL_MARKERS or is_spreadsheet_error(text)


def is_spreadsheet_error(text: str) -> bool:
    """Return whether stripped `text` is an error value, such as "#DIV/0!" or "Err:502".

    A value that starts with "#" must be uppercase, so that a tag such as "#sale!" is not an error.
    """
    if not _SPREADSHEET_ERROR_REGEX.fullmatch(text):
        return False
    return text == text.upper() or text.startswith("Err:")


def is_rounded_by_spreadsheet(text: str) -> bool:
    """Return whether `text` is a long integer that a spreadsheet rounded, as in 1.23457E+15."""
    return bool(_SPREADSHEET_ROUNDED_NUMBER_REGEX.fullmatch(text))


def classify_text(text: str) -> ValueType:
    """Return the type of an untyped text field. Digits with a leading zero are a string."""
    text = text.strip()
    if is_null(text):
        return ValueType.NULL
    if _NUMBER_REGEX.fullmatch(text):
        return ValueType.INTEGER if _INTEGER_REGEX.fullmatch(text) else ValueType.FLOAT
    return ValueType.NUMBER_LIST if _NUMBER_LIST_REGEX.fullmatch(text) else ValueType.STRING


def classify_value(value: Any) -> ValueType:
    """Return the type of a JSON or Arrow value. A string is never classified as a number."""
    if isinstance(value, list):
        return _classify_list(value)
    if isinstance(value, str):
        return (
            ValueType.NUMBER_LIST
            if _NUMBER_LIST_REGEX.fullmatch(value.strip())
            else ValueType.STRING
        )
    return _VALUE_TYPES_BY_PYTHON_TYPE.get(type(value), ValueType.OTHER)


def _classify_list(elements: list[Any]) -> ValueType:
    """Classify a list by its first non-null element, which can be a float written as text."""
    for element in elements:
        is_string = isinstance(element, str)
        if element is None or (is_string and element in NULL_MARKERS):
            continue
        is_float_text = is_string and classify_text(element) is ValueType.FLOAT
        if is_float_text or type(element) in (int, float):
            return ValueType.NUMBER_LIST
        break
    return ValueType.OTHER


def get_majority_type(value_types: Iterable[ValueType]) -> ValueType:
    """Return the most frequent non-null type. Integers count as floats if there is any float.

    With a majority vote, one invalid value causes an error about its row and does not change the
    type of its column. `STRING` loses ties.
    """
    counts = Counter(value_type for value_type in value_types if value_type is not ValueType.NULL)
    if counts[ValueType.FLOAT]:
        counts[ValueType.FLOAT] += counts.pop(ValueType.INTEGER, 0)
    return max(
        counts,
        key=lambda value_type: (counts[value_type], value_type is not ValueType.STRING),
        default=ValueType.NULL,
    )


def is_integer_id(text: str) -> bool:
    """Return whether `text` is the canonical decimal form of a valid integer id."""
    return (
        text.isascii()
        and text.isdigit()
        and len(text) <= _MAX_ID_DIGIT_COUNT
        and str(int(text)) == text
        and int(text) <= MAX_ID
    )


def parse_integer_id(text: str) -> int | None:
    """Return the id that `text` represents as an integer or as an exact float, or else None."""
    if is_integer_id(text):
        return int(text)
    if not _FLOAT_FORMATTED_ID_REGEX.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() and number < MAX_EXACT_FLOAT_INTEGER else None


def infer_decimal_separator(texts: list[str], delimiter: str) -> str:
    """Return "," if a number in `texts` has a decimal comma, and "." otherwise.

    The comma in a number such as 1,234 can be a thousands separator. It counts as a decimal comma
    only if `delimiter` is a semicolon and no number has a point.
    """
    numbers = [text for text in texts if _NUMBER_REGEX.fullmatch(text)]
    is_comma_expected = delimiter == ";" and not any("." in text for text in numbers)
    for text in numbers:
        if "," in text and (is_comma_expected or not GROUPED_NUMBER_REGEXES["."].fullmatch(text)):
            return ","
    return "."
