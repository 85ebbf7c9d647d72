"""Type inference for a metadata column that a file stores as text."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardivf.dataio import dates
from shardivf.dataio.parse_errors import FieldError
from shardivf.dataio.scalar_parsing import (
    GROUPED_NUMBER_REGEXES,
    NULL_MARKERS,
    NUMBER_PATTERN,
    is_null,
)
from shardivf.dataio.source import SAMPLE_ROW_COUNT
from shardivf.model.formatting import format_value

# A parser returns the value of a stripped field, None for a missing value, or KEEP_TEXT.
type FieldParser = Callable[[str], Any]
# A scanner yields all stripped fields of a column, which takes an additional pass over the file.
type ColumnScanner = Callable[[], Iterable[str]]
# This result tells the caller to store the field as text, exactly as it is in the file.
KEEP_TEXT = object()

# These are missing values only in a column of numbers, booleans or dates.
_PUNCTUATION_PLACEHOLDERS = ("-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", ".")
_WORD_PLACEHOLDERS = ("na", "n/a", "n.a.", "<na>", "nan", "nat", "none", "null", "nil")
_PLACEHOLDERS = frozenset(_PUNCTUATION_PLACEHOLDERS + _WORD_PLACEHOLDERS)
_BOOLEANS = {"true": True, "false": False}
_INTEGER_REGEX = re.compile(r"[+-]?(?:0|[1-9][0-9]{0,19})")
_FLOAT_REGEX = re.compile(
    rf"(?![+-]?0[0-9]|[+-]?[0-9]+$){NUMBER_PATTERN}|[+-]?(?i:nan|inf(?:inity)?)"
)
_CURRENCY_SYMBOL_REGEX = re.compile(r"^([-+(]?)[$€£¥₹] ?|\s?[$€£¥₹](?=\)?$)")
_ACCOUNTING_NEGATIVE_REGEX = re.compile(r"\(([0-9][0-9., ]*)\)|([0-9][0-9., ]*)-")
# Matches a full-width digit or sign in the first two characters.
_FULL_WIDTH_PREFIX_REGEX = re.compile(r"(?s:.)?[\uff01-\uff19]")
_ZERO_PADDED_DIGITS_REGEX = re.compile(r"0[0-9]+")
_ALPHANUMERIC_CODE_REGEX = re.compile(r"[^\s0-9]*[0-9]\S*")
# Matches two integers whose comma cannot be a thousands separator, as in 3,4.
_INTEGER_PAIR_REGEX = re.compile(r"[0-9]+,(?:[0-9]{1,2}|[0-9]{4,})")
_NUMBER_WITH_UNIT_REGEX = re.compile(r"[+-]?[0-9][0-9.,]*(?P<unit>\s?%|\s[^\s0-9]{1,5})")
_DECIMAL_FRACTION_REGEX = re.compile(r"[0-9][.,][0-9]")
# A column without floats is numeric if at least this fraction of its values are integers.
_MIN_INTEGER_FRACTION = 0.9
# A column with floats is numeric if more than this fraction of its values are numbers.
_MIN_NUMBER_FRACTION = 0.5
# The number of converted dates that each column caches.
_DATE_CACHE_ENTRY_COUNT = 4096


def infer_field_parser(
    sample: Sequence[str],
    scan_column: ColumnScanner,
    decimal_separator: str,
    date_order: str | None,
) -> FieldParser:
    """Return the parser of a column whose first stripped fields are `sample`.

    `scan_column` is called only if `sample` does not determine the type. Raises `FieldError` if
    the whole column does not determine it either.
    """
    texts = [text for text in sample if not _is_missing(text)]
    if not texts:
        non_missing_texts = itertools.filterfalse(_is_missing, scan_column())
        texts = list(itertools.islice(non_missing_texts, SAMPLE_ROW_COUNT))
    if not texts:
        return _parse_placeholder_field
    if all(text.lower() in _BOOLEANS for text in texts):
        return _parse_boolean_field
    _reject_decimals_with_unit(texts)
    if number_parser := _infer_number_parser(texts, decimal_separator):
        return number_parser
    if date_parser := infer_date_parser(texts, scan_column, date_order):
        return date_parser
    return parse_text_field


def infer_date_parser(
    sample: Sequence[str], scan_column: ColumnScanner, date_order: str | None
) -> FieldParser | None:
    """Return a parser if the majority of `sample` are dates, and None otherwise.

    `scan_column` is called only if `date_order` is None and the order in `sample` is ambiguous.
    """
    texts = [text for text in sample if not _is_missing(text)]
    if 2 * sum(map(dates.is_date, texts)) <= len(texts):
        return None
    try:
        order = date_order or dates.infer_date_order(texts)
    except FieldError:
        order = dates.infer_date_order(scan_column())

    @functools.lru_cache(_DATE_CACHE_ENTRY_COUNT)
    def parse_date_field(text: str) -> Any:
        if iso_text := dates.convert_date(text, order):
            return iso_text
        return None if _is_missing(text) else KEEP_TEXT

    return parse_date_field


def parse_text_field(text: str) -> Any:
    """Treat only PostgreSQL's null marker as missing, because NA can be a country code."""
    return None if text == "\\N" else KEEP_TEXT


def _is_missing(text: str) -> bool:
    return is_null(text) or text.lower() in _PLACEHOLDERS


def _parse_placeholder_field(text: str) -> Any:
    """Parse a field of a column that has only nulls and placeholders. Placeholders remain text."""
    return None if text in NULL_MARKERS or text.lower() == "nan" else KEEP_TEXT


def _parse_boolean_field(text: str) -> Any:
    return None if _is_missing(text) else _BOOLEANS.get(text.lower(), KEEP_TEXT)


def _parse_numeric_field(text: str, decimal_separator: str) -> Any:
    number = _parse_number(text, decimal_separator)
    if number is not None:
        return number
    if _ZERO_PADDED_DIGITS_REGEX.fullmatch(text):
        raise FieldError(
            f"{format_value(text)} has a leading zero, but the first rows hold numbers",
            "correct it",
        )
    return None if _is_missing(text) else KEEP_TEXT


def _parse_number(text: str, decimal_separator: str) -> int | float | None:
    """Return the number that `text` represents, or None.

    Digits with a leading zero and integers that need more than 64 bits are not numbers.
    """
    if _INTEGER_REGEX.fullmatch(text):
        integer = int(text)
        return integer if -(2**63) <= integer < 2**64 else None
    if GROUPED_NUMBER_REGEXES[decimal_separator].fullmatch(text):
        ungrouped_text = re.sub(rf"[^-+0-9{decimal_separator}]", "", text)
        return _parse_number(ungrouped_text, decimal_separator)
    if _FLOAT_REGEX.fullmatch(text):
        return float(text.replace(",", "."))
    normalized_text = _normalize_number_text(text)
    if normalized_text == text:
        return None
    return _parse_number(normalized_text, decimal_separator)


def _normalize_number_text(text: str) -> str:
    """Convert Unicode signs and digits to ASCII, and remove currency and accounting notation."""
    normalized_text = text.replace("\N{MINUS SIGN}", "-")
    if _FULL_WIDTH_PREFIX_REGEX.match(text):
        normalized_text = unicodedata.normalize("NFKC", normalized_text)
    if len(_CURRENCY_SYMBOL_REGEX.findall(text)) == 1:
        normalized_text = _CURRENCY_SYMBOL_REGEX.sub(r"\1", normalized_text)
    if match := _ACCOUNTING_NEGATIVE_REGEX.fullmatch(normalized_text):
        normalized_text = f"-{match[1] or match[2]}"
    return normalized_text


def _has_decimal_point(text: str) -> bool:
    """Return whether `text` is a float whose point cannot be a thousands separator."""
    return (
        "." in text
        and bool(_FLOAT_REGEX.fullmatch(text))
        and not GROUPED_NUMBER_REGEXES[","].fullmatch(text)
    )


def _is_label_or_open_range(text: str) -> bool:
    """Return whether `text` has the form (1) or 2019-, which is not necessarily negative."""
    return bool(_ACCOUNTING_NEGATIVE_REGEX.fullmatch(text)) and text.strip("()-").isdigit()


def _infer_number_parser(texts: Sequence[str], decimal_separator: str) -> FieldParser | None:
    """Return a parser if `texts` are numbers, apart from a minority of words such as "unknown"."""
    if any(map(_has_decimal_point, texts)):
        decimal_separator = "."
    numbers = [_parse_number(text, decimal_separator) for text in texts]
    words = [text for text, number in zip(texts, numbers, strict=True) if number is None]
    if any(map(_ALPHANUMERIC_CODE_REGEX.fullmatch, words)):
        return None
    if decimal_separator == "." and any(map(_INTEGER_PAIR_REGEX.fullmatch, texts)):
        return None
    if all(map(_is_label_or_open_range, texts)):
        return None
    number_fraction = 1 - len(words) / len(texts)
    has_floats = any(isinstance(number, float) for number in numbers)
    if number_fraction >= _MIN_INTEGER_FRACTION or (
        has_floats and number_fraction > _MIN_NUMBER_FRACTION
    ):
        return functools.partial(_parse_numeric_field, decimal_separator=decimal_separator)
    return None


def _reject_decimals_with_unit(texts: Sequence[str]) -> None:
    """Raise `FieldError` for decimals that share one unit: as text they would sort incorrectly."""
    units = set()
    for text in texts:
        match = _NUMBER_WITH_UNIT_REGEX.fullmatch(text)
        if match is None:
            return
        units.add(match["unit"])
    if len(units) == 1 and any(map(_DECIMAL_FRACTION_REGEX.search, texts)):
        raise FieldError(
            f"the numbers have a unit, as in {format_value(texts[0])}", "remove the unit"
        )
