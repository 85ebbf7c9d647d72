"""Conversion of the date formats of text files to ISO 8601 text."""

import datetime
import itertools
import re
from collections.abc import Iterable

from shardivf.dataio.parse_errors import FieldError
from shardivf.model.formatting import format_value
from shardivf.model.values import ConversionError, convert_value

DATE_ORDERS = ("dmy", "mdy", "ymd")
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTH_NUMBERS = {"sept": 9} | {
    month_name: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for month_name in (name, name[:3])
}
_DATE_TIME_REGEX = re.compile(
    r"""
    # The lookahead excludes version numbers, such as 3.11.12.
    (?![0-9]{1,2}\.[0-9]\.[0-9]{2}$ | [0-9]\.[0-9]{2}\.[0-9]{2}$)
    (?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\ )?
    (?P<first>[0-9]{4}|[0-9]{1,2}|[a-z]{3,9}) (?:[-/]|\.?\ |\.)
    (?P<second>[0-9]{1,2}|[a-z]{3,9}) (?:[-/]|[.,]?\ |\.)
    (?P<third>[0-9]{4}|[0-9]{1,2})
    (?:
        (?:T|,?\ +) (?P<hour>[0-9]{1,2}) : (?P<minute>[0-9]{2})
        (?: : (?P<seconds>[0-9]{2}) (?:[.,](?P<fraction>[0-9]{1,9}))? )?
        (?:\s?(?P<meridiem>[ap])m)?
        (?:\ ?(?P<offset>Z|UTC|GMT|[-+][0-9]{2}(?::?[0-9]{2}){0,2}))?
    )?
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Text in this format takes the fast path of `convert_date`.
_COMMON_ISO_REGEX = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?(?:Z|[-+][\d:]{2,5})?)?", re.ASCII
)
# Three integers with spaces between them are a list, not a date.
_NUMBER_TRIPLE_REGEX = re.compile(r"[0-9]+ [0-9]+ [0-9]+")
# As in POSIX strptime, the years 69 to 99 are 1969 to 1999, and 00 to 68 are 2000 to 2068.
_CENTURY_PIVOT_YEAR = 69


def _match_date(text: str) -> re.Match[str] | None:
    return None if _NUMBER_TRIPLE_REGEX.fullmatch(text) else _DATE_TIME_REGEX.fullmatch(text)


def _get_implied_order(match: re.Match[str]) -> str | None:
    """Return the order that a leading four-digit year or a month name implies, if any."""
    if match["first"].isalpha():
        return "mdy"
    if len(match["first"]) == 4:
        return "ymd"
    return "dmy" if match["second"].isalpha() else None


def _build_date(match: re.Match[str], order: str) -> datetime.date | None:
    """Return the date of `match` with its fields in `order`, or None if there is no such date."""
    fields = dict(zip(order, match.group("first", "second", "third"), strict=True))
    if len(fields["y"]) == 1:
        return None
    try:
        year = int(fields["y"])
        if len(fields["y"]) == 2:
            year += 1900 if year >= _CENTURY_PIVOT_YEAR else 2000
        month = _MONTH_NUMBERS.get(fields["m"].lower()) or int(fields["m"])
        return datetime.date(year, month, int(fields["d"]))
    except ValueError:
        return None


def _format_date_time(date: datetime.date, match: re.Match[str]) -> str:
    """Return the ISO text of `date` at the time in `match`. An invalid time raises ValueError."""
    if match["hour"] is None:
        return convert_value(date)
    hour = int(match["hour"])
    if match["meridiem"]:
        hour %= 12
        if match["meridiem"].lower() == "p":
            hour += 12
    offset = match["offset"] or ""
    if offset.isalpha():
        offset = "Z"
    time = f"{hour:02}:{match['minute']}:{match['seconds'] or '00'}"
    text = convert_value(datetime.datetime.fromisoformat(f"{date}T{time}{offset}"))
    # The fraction is inserted as text, with 6 or 9 digits, because datetime has no nanoseconds.
    # The conversion to UTC does not affect it.
    fraction = (match["fraction"] or "").ljust(9, "0").removesuffix("000")
    if not int(fraction):
        return text
    seconds_end = len("YYYY-MM-DDTHH:MM:SS")
    return f"{text[:seconds_end]}.{fraction}{text[seconds_end:]}"


def is_date(text: str) -> bool:
    """Return whether `text` is a valid date in any order of day, month and year."""
    match = _match_date(text)
    if match is None:
        return False
    implied_order = _get_implied_order(match)
    orders = [implied_order] if implied_order else DATE_ORDERS
    return any(_build_date(match, order) for order in orders)


def infer_date_order(texts: Iterable[str]) -> str | None:
    """Return the order in which all `texts` are valid dates. Reading stops when only one remains.

    Returns None if no text depends on the order. Raises `FieldError` if several orders are valid
    for every text and produce different dates.
    """
    candidate_orders = list(DATE_ORDERS)
    # For each pair of orders, this holds a text for which they produce different dates.
    conflicting_texts: dict[tuple[str, str], str] = {}
    is_order_needed = False
    for text in texts:
        match = _match_date(text)
        if match is None or _get_implied_order(match):
            continue
        dates_by_order = {}
        for order in candidate_orders:
            if date := _build_date(match, order):
                dates_by_order[order] = date
        if not dates_by_order:
            # `convert_date` reports this text later, with its line number.
            continue
        is_order_needed = True
        candidate_orders = list(dates_by_order)
        if len(candidate_orders) == 1:
            break
        for first_order, second_order in itertools.permutations(candidate_orders, 2):
            if dates_by_order[first_order] != dates_by_order[second_order]:
                conflicting_texts[first_order, second_order] = text
    for order_pair, text in conflicting_texts.items():
        if set(order_pair) <= set(candidate_orders):
            options = " or ".join(f"--date-order {order}" for order in candidate_orders)
            raise FieldError(
                f"the order of day, month and year in {format_value(text)} is ambiguous",
                f"pass {options}",
            )
    return candidate_orders[0] if is_order_needed else None


def convert_date(text: str, order: str | None) -> str | None:
    """Return `text` as ISO text, or None if it is not written as a date.

    `order` applies if the format of `text` implies no order. If `order` is None, `text` must be
    unambiguous by itself. A time with an offset is converted to UTC. Raises `FieldError` for a
    date that does not exist in `order`.
    """
    if _COMMON_ISO_REGEX.fullmatch(text):
        if len(text) == len("YYYY-MM-DD"):
            return text
        try:
            return convert_value(datetime.datetime.fromisoformat(text))
        except ValueError, ConversionError:
            pass  # The general path below converts or reports the text.
    match = _match_date(text)
    if match is None:
        return None
    implied_order = _get_implied_order(match)
    order = implied_order or order or infer_date_order([text]) or DATE_ORDERS[0]
    date = _build_date(match, order)
    if date is None and implied_order:
        # The text is a placeholder such as MySQL's 0000-00-00, or has a word that is not a month.
        return None
    if date is None:
        raise FieldError(
            f"{format_value(text)} is not a date in the column's order, {order}", "correct it"
        )
    try:
        return _format_date_time(date, match)
    except ConversionError as error:
        raise FieldError(f"the value {error.problem}", "correct it") from None
    except ValueError:
        return None
