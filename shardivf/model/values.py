"""Conversion of Python, NumPy, pandas, Polars and Arrow values to JSON types.

Metadata, filter operands, file readers and the LangChain store share this conversion, so a value
has the same JSON form on every input path. pandas, Polars and pyarrow are never imported here:
a value of their types can exist only if the library is already in `sys.modules`.
"""

import datetime
import decimal
import math
import os
import re
import sys
import uuid
from collections.abc import Mapping, Set, Sized
from typing import Any

import numpy as np

from shardivf.errors import InvalidInputError
from shardivf.model.limits import MAX_METADATA_DEPTH

_JSON_SCALAR_TYPES = frozenset((str, int, float, bool, type(None)))
_UTC_SUFFIX = "+00:00"
_DATE_TEMPLATE = "0000-01-01"
_DATETIME_TEMPLATE = "0000-01-01T00:00:00"
_SUPPORTED_YEAR_REGEX = re.compile(r"(?!0000)[0-9]{4}(?![0-9])")
# A Decimal with more digits becomes a float, which bounds the cost of `int()`.
_MAX_INTEGER_DIGIT_COUNT = 100
# `timedelta64` units that do not correspond to a fixed number of microseconds.
_VARIABLE_DURATION_UNITS = ("Y", "M", "generic")


class ConversionError(InvalidInputError):
    """A value has no JSON form. `problem` completes a sentence whose subject is the value."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"a value {self.problem}"


def _is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of a named class, without importing its module."""
    module = sys.modules.get(module_name)
    if module is None:
        return False
    return any(isinstance(value, getattr(module, name, ())) for name in class_names)


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaT, NA, a masked value or an Arrow null. NaN is a float."""
    if value is None:
        return True
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and (np.ma.is_masked(value) or is_missing(value[()]))
    if is_arrow_scalar(value):
        return not value.is_valid
    pandas = sys.modules.get("pandas")
    return any(value is getattr(pandas, name, None) for name in ("NA", "NaT"))


def is_arrow_scalar(value: Any) -> bool:
    return _is_instance(value, "pyarrow", "Scalar")


def is_table(value: Any) -> bool:
    """Return whether `value` is a data frame. Iterating over one yields columns, not rows."""
    return (
        _is_instance(value, "pandas", "DataFrame")
        or _is_instance(value, "polars", "DataFrame", "LazyFrame")
        or _is_instance(value, "pyarrow", "Table", "RecordBatch")
    )


def is_column(value: Any) -> bool:
    """Return whether `value` is an array or a column with one or more dimensions."""
    if not hasattr(value, "__array__") or isinstance(value, np.generic) or is_table(value):
        return False
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0


def convert_value(value: Any) -> Any:
    """Return the JSON form of a scalar, or `value` itself if its type has none.

    An aware datetime becomes ISO text in UTC, and a naive one ISO text without an offset. A date,
    time, UUID or path becomes its text, a float32 or float16 the decimal that it prints as, and a
    missing value None. Containers are not traversed. NaN and infinity stay floats.

    Raises `ConversionError` for a date outside the years 1 to 9999, whose text would not sort.
    """
    if type(value) in _JSON_SCALAR_TYPES:
        return value
    if isinstance(value, np.generic):
        return _convert_numpy_scalar(value)
    if is_missing(value):
        return None
    if isinstance(value, datetime.datetime):
        return _format_datetime(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, decimal.Decimal):
        return _convert_decimal(value)
    if is_arrow_scalar(value):
        return convert_value(_unwrap_arrow_scalar(value))
    if getattr(value, "ndim", None) == 0 and hasattr(value, "__array__"):
        element = np.asarray(value)[()]
        return value if element is value else convert_value(element)
    return value


def coerce_to_json(value: Any, remaining_depth: int = MAX_METADATA_DEPTH) -> Any:
    """Apply `convert_value` recursively, and give every other value a JSON form too.

    This is for values whose types the caller does not choose: those of files and of LangChain
    documents. NaN and infinity become None, bytes hexadecimal text, a set a sorted list, and any
    other object or key its text. Raises `ConversionError` as `convert_value` does, and for nesting
    deeper than `remaining_depth`.
    """
    value = convert_value(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes | bytearray):
        return value.hex()
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return _format_duration(value)
    if not isinstance(value, list | tuple | Mapping | Set) and not is_column(value):
        return str(value)
    if remaining_depth == 0:
        raise ConversionError(f"is nested more than {MAX_METADATA_DEPTH} deep")
    remaining_depth -= 1
    if isinstance(value, Mapping):
        return {
            str(convert_value(key)): coerce_to_json(element, remaining_depth)
            for key, element in value.items()
        }
    elements = [coerce_to_json(element, remaining_depth) for element in list_elements(value)]
    return sorted(elements, key=repr) if isinstance(value, Set) else elements


def list_elements(values: Any) -> list[Any]:
    """Return the elements of an iterable or a column, in a form that `convert_value` accepts.

    Unlike `list` and `tolist`, this keeps float widths, nanoseconds, time zones and nulls.
    """
    if not hasattr(values, "__array__"):
        return list(values)
    if _is_instance(values, "pyarrow", "Array", "ChunkedArray"):
        return _list_arrow_elements(values)
    if _is_instance(values, "polars", "Series"):
        return _list_polars_elements(values)
    if _is_instance(values, "pandas", "Index"):
        return _list_pandas_elements(values.to_flat_index().array)
    if _is_instance(values, "pandas", "Series"):
        return _list_pandas_elements(values.array)
    if _is_instance(values, "pandas.api.extensions", "ExtensionArray"):
        return _list_pandas_elements(values)
    array = values if isinstance(values, np.ma.MaskedArray) else np.asarray(values)
    is_narrow_float = array.dtype.kind == "f" and array.dtype.itemsize < 8
    return list(array) if is_narrow_float or array.dtype.kind in "mM" else array.tolist()


def _list_arrow_elements(column: Any) -> list[Any]:
    types = sys.modules["pyarrow"].types
    exact_type_predicates = (
        types.is_integer,
        types.is_float64,
        types.is_boolean,
        types.is_string,
        types.is_large_string,
    )
    if any(is_exact_type(column.type) for is_exact_type in exact_type_predicates):
        return column.to_pylist()
    return list(column)


def _list_pandas_elements(array: Any) -> list[Any]:
    if _is_instance(array, "pandas.arrays", "ArrowExtensionArray"):
        return _list_arrow_elements(array.__arrow_array__())
    if _is_instance(array, "pandas", "Categorical"):
        categories = list_elements(array.categories)
        return [None if code < 0 else categories[code] for code in array.codes]
    return _replace_nulls(array, np.asarray(array.isna()))


def _list_polars_elements(series: Any) -> list[Any]:
    type_name = series.dtype.base_type().__name__
    if type_name in ("List", "Array"):
        return list(series)
    if type_name == "Struct":
        columns = {name: list_elements(series.struct.field(name)) for name in series.struct.fields}
        elements: Any = (
            {name: column[row] for name, column in columns.items()} for row in range(len(series))
        )
    elif type_name == "Time":
        elements = (_format_time(ticks, "ns") for ticks in series.to_physical().fill_null(0))
    elif type_name == "Datetime" and series.dtype.time_zone:
        elements = (
            None if np.isnat(value) else _format_datetime64(value) + _UTC_SUFFIX
            for value in series.to_numpy()
        )
    elif type_name in ("Float16", "Float32", "Date", "Datetime", "Duration"):
        elements = series.to_numpy()
    else:
        return series.to_list()
    return _replace_nulls(elements, series.is_null())


def _replace_nulls(elements: Any, null_mask: Any) -> list[Any]:
    return [
        None if is_null else element for element, is_null in zip(elements, null_mask, strict=True)
    ]


def _unwrap_arrow_scalar(scalar: Any) -> Any:
    """Return the content of a non-null scalar. `as_py` would widen floats and drop nanoseconds."""
    pyarrow = sys.modules["pyarrow"]
    match scalar:
        case pyarrow.FloatScalar():
            return np.float32(scalar.as_py())
        case pyarrow.HalfFloatScalar():
            return np.float16(scalar.as_py())
        case pyarrow.TimestampScalar():
            text = _format_datetime64(np.datetime64(scalar.value, scalar.type.unit))
            return text + _UTC_SUFFIX if scalar.type.tz else text
        case pyarrow.Date32Scalar():
            return np.datetime64(scalar.value, "D")
        case pyarrow.Date64Scalar():
            return np.datetime64(scalar.value, "ms").astype("datetime64[D]")
        case pyarrow.Time32Scalar() | pyarrow.Time64Scalar():
            return _format_time(scalar.value, scalar.type.unit)
        case pyarrow.DurationScalar():
            return np.timedelta64(scalar.value, scalar.type.unit)
        case pyarrow.StructScalar():
            return {field.name: scalar[index] for index, field in enumerate(scalar.type)}
        case pyarrow.MapScalar():
            return {entry[0].as_py(): entry[1] for entry in scalar.values}
        case pyarrow.ListScalar():
            return scalar.values
        case pyarrow.DictionaryScalar() | pyarrow.RunEndEncodedScalar() | pyarrow.UnionScalar():
            return scalar.value
        case pyarrow.FixedShapeTensorScalar():
            return scalar.value
    return scalar.as_py()


def _convert_numpy_scalar(value: np.generic) -> Any:
    if isinstance(value, np.float32 | np.float16):
        return float(np.format_float_scientific(value, unique=True))
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else _format_datetime64(value)
    if isinstance(value, np.timedelta64):
        return None if np.isnat(value) else value
    return value if isinstance(value, str) else value.item()


def _convert_decimal(value: decimal.Decimal) -> int | float:
    if value.is_nan():
        return math.nan
    is_integer = value.is_finite() and value == value.to_integral_value()
    return (
        int(value) if is_integer and value.adjusted() < _MAX_INTEGER_DIGIT_COUNT else float(value)
    )


def _format_datetime(value: datetime.datetime) -> str:
    is_aware = value.utcoffset() is not None
    if _is_instance(value, "pandas", "Timestamp"):
        text = _format_datetime64(value.to_datetime64())  # type: ignore[attr-defined]
        return text + _UTC_SUFFIX if is_aware else text
    try:
        return datetime.datetime.isoformat(value.astimezone(datetime.UTC) if is_aware else value)
    except OverflowError:
        raise ConversionError(f"is {value}, which in UTC is outside the years 1 to 9999") from None


def _format_datetime64(value: np.datetime64) -> str:
    """Return the text of `isoformat`, which depends on the time and not on the unit of `value`.

    The fraction is omitted for a whole second, and otherwise has 6 digits, or 9, 12, ... if needed.
    Code-point order is then time order, because the end of a string and "+" precede "." and digits.
    """
    text = str(np.datetime_as_string(value))
    if not _SUPPORTED_YEAR_REGEX.match(text):
        raise ConversionError(f"is {text}, which is outside the years 1 to 9999")
    text, _, fraction = text.partition(".")
    template = _DATETIME_TEMPLATE if "T" in text else _DATE_TEMPLATE
    text += template[len(text) :]
    fraction = fraction.rstrip("0")
    if not fraction:
        return text
    digit_count = max(6, 3 * math.ceil(len(fraction) / 3))
    return f"{text}.{fraction.ljust(digit_count, '0')}"


def _format_time(ticks: int, unit: Any) -> str:
    """Return the ISO text of the time that is `ticks` units after midnight."""
    return _format_datetime64(np.datetime64(ticks, unit)).partition("T")[2]


def _format_duration(value: Any) -> str:
    """Return the text of the equal `datetime.timedelta`, or NumPy's text if there is none."""
    if _is_instance(value, "pandas", "Timedelta"):
        value = value.to_timedelta64()
    if (
        isinstance(value, np.timedelta64)
        and np.datetime_data(value.dtype)[0] not in _VARIABLE_DURATION_UNITS
    ):
        microseconds = value.astype("timedelta64[us]")
        if microseconds == value and isinstance(microseconds.item(), datetime.timedelta):
            value = microseconds.item()
    return str(value)
