"""Validation of record metadata as JSON, and packing as msgpack, its wire and storage format."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgpack
import numpy as np

from shardivf.errors import InvalidInputError
from shardivf.model.formatting import format_value
from shardivf.model.limits import MAX_METADATA_BYTES, MAX_METADATA_DEPTH
from shardivf.model.validation import LazySequence
from shardivf.model.values import (
    ConversionError,
    convert_value,
    is_column,
    is_missing,
    is_table,
    list_elements,
)

EMPTY_METADATA = msgpack.packb({})

# Values of these types need no check before packing, because msgpack rejects the invalid ones.
_PACKER_CHECKED_TYPES: frozenset[type] = frozenset((str, int, bool, type(None)))
_MSGPACK_INTEGER_RANGE = range(-(2**63), 2**64)
_TOO_LARGE_PROBLEM = f"is larger than {MAX_METADATA_BYTES >> 20} MiB"
# The number of leading keys of a value's path that an error message prints.
_MAX_DISPLAYED_KEY_COUNT = 8


class JsonError(Exception):
    """An invalid value inside metadata or a filter.

    `problem` completes a sentence whose subject is the value, and `keys` is the path to the value.
    """

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.keys: list[Any] = []

    def prepend_key(self, key: Any) -> JsonError:
        """Add the value's key in the enclosing container to the path, and return this error."""
        self.keys.insert(0, key)
        return self

    @property
    def path(self) -> str:
        """The keys as subscripts, such as `['tags'][2]`."""
        path = "".join(f"[{format_value(key)}]" for key in self.keys[:_MAX_DISPLAYED_KEY_COUNT])
        return path + "..." if len(self.keys) > _MAX_DISPLAYED_KEY_COUNT else path


def convert_json_value(value: Any) -> Any:
    """Return `convert_value(value)`. A failure is a `JsonError`, which records the value's path."""
    try:
        return convert_value(value)
    except ConversionError as error:
        raise JsonError(error.problem) from None


def validate_json_scalar(value: Any) -> Any:
    """Return a result of `convert_json_value` as a built-in str, int, float, bool or None."""
    if isinstance(value, str):
        try:
            return str.encode(value).decode()  # This converts a subclass to a plain `str`.
        except UnicodeEncodeError:
            raise JsonError(
                f"contains a lone surrogate, which is not valid Unicode: {format_value(value)}"
            ) from None
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if int(value) not in _MSGPACK_INTEGER_RANGE:
            raise JsonError(
                f"is {format_value(value)}, which does not fit in 64 bits; pass it as a string"
            )
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise JsonError(f"is {value}, which JSON cannot represent; use None, or omit the field")
        return float(value)
    raise JsonError(
        f"is {format_value(value)}, of type {type(value).__name__}, "
        "and not a string, a number, a bool or None"
    )


def validate_field_name(key: Any) -> str:
    """Return a mapping's key as a plain `str`."""
    if not isinstance(key, str):
        raise JsonError(f"has the key {format_value(key)}, which is not a string")
    return validate_json_scalar(key)


class _MetadataPacker:
    """Validates and packs one record's metadata at a time. It is not thread-safe."""

    def __init__(self) -> None:
        self._packer = msgpack.Packer()
        # The size limit minus a lower bound of the packed size so far. It stops the traversal of
        # a structure whose shared references would expand far beyond the limit.
        self._remaining_bytes = 0

    def pack_record(self, metadata: Any) -> bytes:
        if type(metadata) is not dict:
            if is_missing(metadata):
                return EMPTY_METADATA
            if not isinstance(metadata, Mapping):
                raise JsonError(f"must be a dict, not {format_value(metadata)}")
        try:
            packed = self._convert_and_pack(metadata, _PACKER_CHECKED_TYPES)
        except OverflowError, UnicodeEncodeError:
            # msgpack does not report which value it rejected, so check every value to find it.
            packed = self._convert_and_pack(metadata, frozenset())
        if len(packed) > MAX_METADATA_BYTES:
            raise JsonError(_TOO_LARGE_PROBLEM)
        return packed

    def _convert_and_pack(self, metadata: Any, unchecked_types: frozenset[type]) -> bytes:
        self._remaining_bytes = MAX_METADATA_BYTES
        return self._packer.pack(self._convert_value(metadata, MAX_METADATA_DEPTH, unchecked_types))

    def _convert_value(
        self, value: Any, remaining_depth: int, unchecked_types: frozenset[type]
    ) -> Any:
        """Return `value` in built-in types. Elements of `unchecked_types` pass unvalidated."""
        if type(value) is float and math.isfinite(value):
            return value
        if not isinstance(value, dict | list | tuple):
            value = convert_json_value(value)
            if is_column(value):
                value = self._list_column(value)
            elif not isinstance(value, list | tuple | Mapping):
                if isinstance(value, str):
                    self._remaining_bytes -= len(value)
                return validate_json_scalar(value)
        if remaining_depth == 0:
            raise JsonError(f"is nested more than {MAX_METADATA_DEPTH} deep")
        self._remaining_bytes -= len(value)
        if self._remaining_bytes < 0:
            raise JsonError(_TOO_LARGE_PROBLEM)

        is_list = isinstance(value, list | tuple)
        items = enumerate(value) if is_list else value.items()
        converted: dict[Any, Any] = {}
        for key, element in items:
            if not is_list:
                if type(key) is not str or not unchecked_types:
                    key = validate_field_name(key)
                self._remaining_bytes -= len(key)
            if type(element) is str and unchecked_types:
                self._remaining_bytes -= len(element)
            if self._remaining_bytes < 0:
                raise JsonError(_TOO_LARGE_PROBLEM)
            if type(element) in unchecked_types:
                converted[key] = element
                continue
            try:
                converted[key] = self._convert_value(element, remaining_depth - 1, unchecked_types)
            except JsonError as error:
                raise error.prepend_key(key) from None
        return list(converted.values()) if is_list else converted

    def _list_column(self, column: Any) -> list[Any]:
        """Return the elements of `column`, after checking that their number fits the size limit."""
        shape = getattr(column, "shape", None) or (len(column),)
        if max(math.prod(shape), *shape) > self._remaining_bytes:
            raise JsonError(_TOO_LARGE_PROBLEM)
        return list_elements(column)


def pack_metadata(metadata: Any, row_count: int, first_row: int = 0) -> list[bytes]:
    """Validate and pack a dict or None for each of `row_count` records, or one record's dict.

    Error messages number the rows from `first_row`.
    """
    rows = metadata if isinstance(metadata, LazySequence) else _list_metadata_rows(metadata)
    if len(rows) != row_count:
        raise InvalidInputError(
            f"there are {row_count:,} ids but metadata for {len(rows):,}; pass one dict for each id"
        )
    return pack_metadata_rows(rows, first_row)


def _list_metadata_rows(metadata: Any) -> list[Any]:
    if is_table(metadata):
        raise InvalidInputError(
            f"metadata must be a list with a dict for each id, not a {type(metadata).__name__}; "
            'use to_dict("records") in pandas, to_struct() in Polars or to_struct_array() in Arrow'
        )
    if (
        isinstance(metadata, str | bytes | set | frozenset)
        or is_missing(metadata)
        or not np.iterable(metadata)
    ):
        raise InvalidInputError(
            f"metadata must be a list with a dict for each id, not {format_value(metadata)}"
        )
    return [metadata] if isinstance(metadata, Mapping) else list_elements(metadata)


def pack_metadata_rows(rows: Iterable[Any], first_row: int = 0) -> list[bytes]:
    """Validate and pack each of `rows`. Error messages number them from `first_row`."""
    packer = _MetadataPacker()
    packed_rows: list[bytes] = []
    try:
        # After a failure, `packed_rows` contains the preceding rows, which identifies the row.
        packed_rows.extend(map(packer.pack_record, rows))
    except JsonError as error:
        location = f", at {error.path}," if error.keys else ""
        raise InvalidInputError(
            f"row {first_row + len(packed_rows)} of metadata{location} {error.problem}"
        ) from None
    return packed_rows
