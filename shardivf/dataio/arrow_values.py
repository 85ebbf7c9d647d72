"""Conversion of Arrow arrays to Python values: samples, ids and metadata."""

import contextlib
import uuid
from typing import Any

import numpy as np

from shardivf.common.optional_imports import import_optional
from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.source import SAMPLE_ROW_COUNT
from shardivf.model.values import ConversionError, coerce_to_json, convert_value, list_elements

# In a sample, this replaces the values of a column that holds neither numbers, lists nor strings.
_OPAQUE_VALUE = object()
# Only this many values of a nested column are sampled, because each can be large.
_NESTED_SAMPLE_ROW_COUNT = 5


def list_sample_values(array: Any) -> list[Any]:
    """Return Python values that show the type of `array`. An out-of-range date does not raise."""
    types = import_optional("pyarrow").types
    if types.is_temporal(array.type):
        return [_OPAQUE_VALUE]
    row_count = _NESTED_SAMPLE_ROW_COUNT if types.is_nested(array.type) else SAMPLE_ROW_COUNT
    try:
        values = array.slice(0, row_count).to_pylist()
    except OverflowError, ValueError:
        return [_OPAQUE_VALUE]
    return [convert_value(value) if isinstance(value, uuid.UUID) else value for value in values]


def convert_ids(array: Any, start_row: int) -> Any:
    """Return the ids in `array`, which begins at row `start_row`, as a NumPy array or a list."""
    if import_optional("pyarrow").types.is_integer(array.type) and not array.null_count:
        return np.asarray(array)
    ids: list[Any] = []
    try:
        for value in list_elements(array):
            ids.append(coerce_to_json(value))
    except ConversionError as error:
        raise ParseError(f"the id {error.problem}", start_row + len(ids)) from None
    return ids


def list_metadata_values(array: Any) -> list[Any]:
    """Return values for `coerce_to_json`, with a bulk conversion wherever that is lossless."""
    pa = import_optional("pyarrow")
    # If a bulk conversion fails, the conversion by element identifies the row of the value.
    with contextlib.suppress(OverflowError, ValueError):
        if pa.types.is_float32(array.type):
            # The cast through strings gives 0.1, where a direct cast gives 0.10000000149.
            return array.cast(pa.string()).cast(pa.float64()).to_pylist()
        if pa.types.is_timestamp(array.type):
            time_zone = "UTC" if array.type.tz else None
            return array.cast(pa.timestamp("us", time_zone)).to_pylist()
        if _has_exact_python_type(array.type):
            return array.to_pylist()
    return list_elements(array)


def _has_exact_python_type(data_type: Any) -> bool:
    """Return whether `to_pylist` preserves values of `data_type`, which it does not for float32."""
    types = import_optional("pyarrow").types
    if types.is_struct(data_type):
        return all(_has_exact_python_type(field.type) for field in data_type)
    if types.is_list(data_type) or types.is_large_list(data_type) or types.is_dictionary(data_type):
        return _has_exact_python_type(data_type.value_type)
    return bool(
        types.is_float64(data_type)
        or types.is_integer(data_type)
        or types.is_boolean(data_type)
        or types.is_string(data_type)
        or types.is_large_string(data_type)
        or types.is_date32(data_type)
        or types.is_null(data_type)
    )
