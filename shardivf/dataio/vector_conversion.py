"""Conversion of Python lists and Arrow columns to float32 matrices, with row-level errors.

In every function, `start_row` is the file row index of the first vector, and `expected_dim` is the
dimension of the earlier rows, or None for the first batch.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from shardivf.common.optional_imports import import_optional
from shardivf.dataio.parse_errors import ParseError
from shardivf.dataio.scalar_parsing import (
    NULL_MARKERS,
    NUMBER_PATTERN,
    NUMBER_TYPES,
    classify_text,
    classify_value,
    get_majority_type,
)
from shardivf.model.formatting import format_value

# This many values of a batch determine whether its single vector column holds lists or numbers.
_LIST_SAMPLE_ROW_COUNT = 5
# Matches a number whose decimal separator has been replaced with a point.
_NORMALIZED_NUMBER_PATTERN = f"^(?:{NUMBER_PATTERN.replace(',', '')})$"


def convert_python_vectors(
    vectors: list[Any], expected_dim: int | None, start_row: int
) -> np.ndarray:
    """Return the matrix of `vectors`, each of which is a list of numbers or numeric strings."""
    with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
        matrix = np.array(vectors, np.float32)
        if matrix.ndim == 2 and matrix.shape[1] > 0 and expected_dim in (None, matrix.shape[1]):
            return matrix
    for row_index, vector in enumerate(vectors, start_row):
        _validate_python_vector(vector, expected_dim, row_index)
        expected_dim = len(vector)
    raise AssertionError("the conversion failed, but no invalid vector was found")


def _validate_python_vector(vector: Any, expected_dim: int | None, row_index: int) -> None:
    if not isinstance(vector, list) or not vector:
        description = format_value(vector) if vector else "missing"
        raise ParseError(f"the vector is {description}, not a list of numbers", row_index)
    if expected_dim not in (None, len(vector)):
        raise ParseError(
            f"the vector has {len(vector):,} dimensions, but the first has {expected_dim:,}",
            row_index,
        )
    for value in vector:
        try:
            float(value)
        except ValueError, TypeError, OverflowError:
            raise ParseError(
                f"{format_value(value)} is not a number in the float32 range", row_index
            ) from None


def convert_arrow_vectors(
    batch: Any,
    vector_indices: list[int],
    expected_dim: int | None,
    start_row: int,
    decimal_separator: str = ".",
) -> np.ndarray:
    """Return the matrix in the columns `vector_indices` of the Arrow record batch `batch`.

    `decimal_separator` applies to string columns that hold one dimension each.
    """
    columns = [batch.column(index) for index in vector_indices]
    if len(columns) == 1 and _is_list_column(columns[0]):
        return _convert_list_column(columns[0], expected_dim, start_row)
    return _convert_dimension_columns(columns, start_row, decimal_separator)


def _is_list_column(column: Any) -> bool:
    value_types = [
        classify_text(value) if isinstance(value, str) else classify_value(value)
        for value in column.slice(0, _LIST_SAMPLE_ROW_COUNT).to_pylist()
    ]
    return get_majority_type(value_types) not in NUMBER_TYPES


def _convert_dimension_columns(
    columns: list[Any], start_row: int, decimal_separator: str
) -> np.ndarray:
    pa = import_optional("pyarrow")
    row_count = len(columns[0])
    if not pa.types.is_string(columns[0].type):
        columns = [column.cast(pa.float32(), safe=False) for column in columns]
    column_major_values = _convert_to_float32(
        pa.chunked_array(columns),
        decimal_separator,
        get_row_indices=lambda value_indices: start_row + value_indices % row_count,
    )
    return column_major_values.reshape(len(columns), row_count).T


def _convert_list_column(column: Any, expected_dim: int | None, start_row: int) -> np.ndarray:
    """Convert a column of Arrow lists, or of strings such as "[0.5, 1]" or "{0,5;1}"."""
    pa = import_optional("pyarrow")
    pc = import_optional("pyarrow.compute")
    lists = column
    element_separator = ","
    if not pa.types.is_nested(column.type):
        texts = pc.utf8_trim(column.cast(pa.string()), "[]{}() \t\r\n")
        if ";" in (texts[0].as_py() or ""):
            element_separator = ";"
        texts = pc.if_else(pc.is_in(texts, pa.array(NULL_MARKERS)), None, texts)
        lists = pc.ascii_split_whitespace(pc.replace_substring(texts, element_separator, " "))
    decimal_separator = "," if element_separator == ";" else "."
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    dim = expected_dim or int(lengths[0])

    def convert_elements(row_lists: Any) -> np.ndarray:
        return _convert_to_float32(
            row_lists.flatten(),
            decimal_separator,
            get_row_indices=lambda value_indices: start_row + value_indices // dim,
        )

    invalid_indices = np.flatnonzero((lengths != dim) | (lengths == 0))
    if not len(invalid_indices):
        return convert_elements(lists).reshape(len(lists), dim)
    invalid_index = int(invalid_indices[0])
    if invalid_index > 0:
        # If the first row is not numeric, its length is meaningless, and this call reports it.
        convert_elements(lists.slice(0, 1))
    if not lengths[invalid_index]:
        raise ParseError("the vector is missing", start_row + invalid_index)
    raise ParseError(
        f"the vector has {lengths[invalid_index]:,} dimensions, but the first has {dim:,}",
        start_row + invalid_index,
    )


def _convert_to_float32(
    values: Any, decimal_separator: str, get_row_indices: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Convert a flat Arrow array of numbers, or of numeric strings with optional padding.

    `get_row_indices` maps indices of `values` to file row indices. The `ParseError` for invalid
    strings names the earliest row.
    """
    pa = import_optional("pyarrow")
    pc = import_optional("pyarrow.compute")
    if not pa.types.is_string(values.type):
        return np.asarray(values.cast(pa.float32(), safe=False))
    with contextlib.suppress(pa.ArrowInvalid):
        return np.asarray(values.cast(pa.float32()))
    normalized_values = pc.utf8_trim_whitespace(values)
    normalized_values = pc.replace_substring(normalized_values, decimal_separator, ".")
    normalized_values = pc.replace_substring(normalized_values, "\N{MINUS SIGN}", "-")
    with contextlib.suppress(pa.ArrowInvalid):
        return np.asarray(normalized_values.cast(pa.float32()))
    is_number = np.asarray(pc.match_substring_regex(normalized_values, _NORMALIZED_NUMBER_PATTERN))
    invalid_indices = np.flatnonzero(~is_number)
    row_indices = get_row_indices(invalid_indices)
    text = values[int(invalid_indices[row_indices.argmin()])].as_py()
    message = f"{format_value(text)} is not a number" if text else "a value is missing"
    raise ParseError(message, int(row_indices.min()))
