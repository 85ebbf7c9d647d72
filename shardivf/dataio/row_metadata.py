"""Assembly of each record's metadata from the values of its metadata columns."""

import ast
import json
from collections.abc import Iterable, Sequence
from typing import Any

from shardivf.dataio.parse_errors import ParseError
from shardivf.model.values import ConversionError, coerce_to_json

# The keys of an object in a column of this name become top-level metadata fields.
METADATA_COLUMN_NAME = "metadata"


def build_metadata_from_rows(
    rows: Iterable[Iterable[tuple[str, Any]]], start_row: int
) -> list[dict[str, Any]]:
    """Return the metadata of each row, given its (column name, value) pairs.

    `start_row` is the index of the first row in the file. Raises `ParseError` for a value that
    has no JSON representation.
    """
    metadata: list[dict[str, Any]] = []
    try:
        for named_values in rows:
            metadata.append(_build_fields(named_values))
    except ConversionError as error:
        raise ParseError(f"a metadata value {error.problem}", start_row + len(metadata)) from None
    return metadata


def build_metadata_from_columns(
    names: Sequence[str], columns: Sequence[Sequence[Any]], start_row: int
) -> list[dict[str, Any]]:
    """Like `build_metadata_from_rows`, for columnar values. Returns [] if there are no columns."""
    rows = (zip(names, values, strict=True) for values in zip(*columns, strict=True))
    return build_metadata_from_rows(rows, start_row)


def _build_fields(named_values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return one row's metadata, without null values.

    A key of the `metadata` column that conflicts with another column becomes `metadata.KEY`.
    """
    fields: dict[str, Any] = {}
    nested_fields: dict[str, Any] = {}
    for name, raw_value in named_values:
        value = coerce_to_json(raw_value)
        if name.lower() == METADATA_COLUMN_NAME:
            parsed_value = _parse_object_text(value)
            if isinstance(parsed_value, dict):
                nested_fields |= parsed_value
                continue
        if value is not None:
            fields[name] = value
    for name, value in nested_fields.items():
        has_conflict = name in fields and fields[name] != value
        field_name = f"{METADATA_COLUMN_NAME}.{name}" if has_conflict else name
        fields[field_name] = value
    return fields


def _parse_object_text(value: Any) -> Any:
    """Parse the text of a JSON object, or of a Python dict as `DataFrame.to_csv` writes it.

    Any other `value` is returned unchanged.
    """
    if not isinstance(value, str) or not value.lstrip().startswith("{"):
        return value
    for parse_text in (json.loads, ast.literal_eval):
        try:
            parsed_value = parse_text(value)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
        return coerce_to_json(parsed_value)
    return value
