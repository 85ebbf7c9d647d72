"""Validation of a `where` filter, and packing of its normal form as msgpack.

The normal form has only built-in types, and an explicit operator for every condition.
"""

import functools
import marshal
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import msgpack
import numpy as np

from shardivf.errors import InvalidInputError
from shardivf.model.filters import COMPARISON_SIGNS, ID_FIELD
from shardivf.model.formatting import format_value
from shardivf.model.limits import (
    MAX_FILTER_BYTES,
    MAX_FILTER_DEPTH,
    MAX_FILTER_TERM_COUNT,
    MAX_FILTER_VALUE_COUNT,
)
from shardivf.model.metadata import (
    JsonError,
    convert_json_value,
    validate_field_name,
    validate_json_scalar,
)
from shardivf.model.values import is_column, is_missing, is_table, list_elements

# The number of recently used filters whose packed form is cached.
_CACHED_FILTER_COUNT = 1024
# A filter is cached only if neither its cache key nor its packed form is larger than this.
_MAX_CACHED_FILTER_BYTES = 2048
_OPERATOR_LIST = "$eq, $ne, $gt, $gte, $lt, $lte, $in, $nin, $exists or $not"


def pack_filter(where: Any, name: str = "where") -> bytes | None:
    """Validate `where` and return its packed normal form, or None if it is None or empty.

    `name` identifies the argument in error messages.
    """
    if where is None:
        return None
    if type(where) is dict:
        # `marshal` distinguishes 1, 1.0 and True, and writes a shared object only once. msgpack
        # would expand shared objects, so a small invalid filter could exhaust the memory.
        try:
            cache_key = marshal.dumps(where)
        except ValueError:  # The filter contains a type such as datetime, or is nested too deeply.
            pass
        else:
            if len(cache_key) <= _MAX_CACHED_FILTER_BYTES:
                packed = _pack_marshaled_filter(cache_key)
                if packed is not None:
                    return packed
    return _validate_and_pack(where, name)


@functools.lru_cache(_CACHED_FILTER_COUNT)
def _pack_marshaled_filter(cache_key: bytes) -> bytes | None:
    """Return the packed filter, or None if the caller must validate the original object.

    `marshal` turns NumPy values into bytes. Bytes are invalid anywhere in a filter, so a filter
    is cached only if `cache_key` reproduces it exactly.
    """
    try:
        packed = _validate_and_pack(marshal.loads(cache_key), "where")
    except InvalidInputError:
        return None
    return packed if packed and len(packed) <= _MAX_CACHED_FILTER_BYTES else None


def _validate_and_pack(where: Any, name: str) -> bytes | None:
    if isinstance(where, Mapping) and not where:
        return None
    try:
        normalized = _FilterNormalizer().normalize_filter(where, MAX_FILTER_DEPTH)
    except JsonError as error:
        raise InvalidInputError(f"{name}{error.path} {error.problem}") from None
    packed = msgpack.packb(normalized)
    if len(packed) > MAX_FILTER_BYTES:
        raise InvalidInputError(f"{name} is larger than {MAX_FILTER_BYTES >> 20} MiB")
    return packed


def pack_deletion_filter(where: Any, name: str) -> bytes | None:
    """Like `pack_filter`, but reject an empty filter, which would delete every record."""
    packed = pack_filter(where, name)
    if packed is None and where is not None:
        raise InvalidInputError(f"{name}={{}} would remove every record; add a condition")
    return packed


def is_operand_list(values: Any) -> bool:
    """Return whether `values` is a collection whose elements can be the operands of `$in`."""
    if (
        isinstance(values, str | bytes | bytearray | Mapping)
        or is_table(values)
        or is_missing(values)
    ):
        return False
    return np.iterable(values) and isinstance(values, Sized)


class _FilterNormalizer:
    """Converts one filter to the normal form, and enforces the limits during the traversal."""

    def __init__(self) -> None:
        self._condition_count = 0
        self._operand_count = 0
        self._character_count = 0

    def normalize_filter(self, where: Any, remaining_depth: int) -> dict[str, Any]:
        if not isinstance(where, dict | Mapping) or not where:
            raise JsonError(
                "must be a dict with a condition, such as {'genre': 'drama'}, "
                f"not {format_value(where)}"
            )
        return self._normalize_items(where, self._normalize_clause, remaining_depth)

    def _normalize_items(
        self,
        mapping: Mapping[Any, Any],
        normalize_item: Callable[[str, Any, int], Any],
        remaining_depth: int,
    ) -> dict[str, Any]:
        if remaining_depth == 0:
            raise JsonError(f"is nested more than {MAX_FILTER_DEPTH} deep")
        normalized = {}
        for key, value in mapping.items():
            name = self._normalize_scalar(validate_field_name(key))
            try:
                normalized[name] = normalize_item(name, value, remaining_depth)
            except JsonError as error:
                raise error.prepend_key(key) from None
        return normalized

    def _normalize_clause(self, key: str, value: Any, remaining_depth: int) -> Any:
        if key == ID_FIELD or not key.startswith("$"):
            return self._normalize_conditions(value, remaining_depth)
        if key == "$not":
            return self.normalize_filter(value, remaining_depth - 1)
        if key not in ("$and", "$or"):
            raise JsonError(
                "is not a field, nor $and, $or, $not or $id; "
                "other operators belong under a field name"
            )
        if not isinstance(value, list | tuple) or not value:
            raise JsonError(f"must be a list of one or more filters, not {format_value(value)}")
        return _normalize_elements(
            value, lambda where: self.normalize_filter(where, remaining_depth - 1)
        )

    def _normalize_conditions(self, value: Any, remaining_depth: int) -> dict[str, Any]:
        """Normalize what follows a field name: a mapping of operators, or a value for `$eq`."""
        if not isinstance(value, dict):
            value = convert_json_value(value)
        if not isinstance(value, dict | Mapping):
            return {"$eq": self._normalize_operand("$eq", value, remaining_depth)}
        if not value:
            raise JsonError(f"needs a value, or one of {_OPERATOR_LIST}")
        return self._normalize_items(value, self._normalize_operand, remaining_depth)

    def _normalize_operand(self, operator: str, value: Any, remaining_depth: int) -> Any:
        if operator == "$not":
            return self._normalize_conditions(value, remaining_depth - 1)
        self._condition_count += 1
        if self._condition_count > MAX_FILTER_TERM_COUNT:
            raise JsonError(
                f"exceeds the limit of {MAX_FILTER_TERM_COUNT:,} conditions; "
                "$in matches many values in one condition"
            )
        value = convert_json_value(value)
        if operator in ("$in", "$nin"):
            return self._normalize_operand_list(value)
        if operator in ("$eq", "$ne"):
            if isinstance(value, list | tuple | set) or is_column(value):
                raise JsonError(
                    f"is {format_value(value)}; to match any of several values, use $in"
                )
        elif operator == "$exists":
            if not isinstance(value, bool):
                raise JsonError(f"must be True or False, not {format_value(value)}")
        elif operator not in COMPARISON_SIGNS:
            raise JsonError(f"is not an operator; use {_OPERATOR_LIST}")
        elif value is None or isinstance(value, bool):
            raise JsonError(f"must be a number or a string, not {value}")
        return self._normalize_scalar(value)

    def _normalize_operand_list(self, values: Any) -> list[Any]:
        if not is_operand_list(values):
            raise JsonError(f"must be a list of values, not {format_value(values)}")
        self._operand_count += len(values)
        if self._operand_count > MAX_FILTER_VALUE_COUNT:
            raise JsonError(f"exceeds the limit of {MAX_FILTER_VALUE_COUNT:,} values in a filter")
        if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "iu":
            return values.tolist()
        return _normalize_elements(list_elements(values), self._normalize_scalar)

    def _normalize_scalar(self, value: Any) -> Any:
        value = convert_json_value(value)
        if isinstance(value, str):
            self._character_count += len(value)
            if self._character_count > MAX_FILTER_BYTES:
                raise JsonError(f"makes the filter larger than {MAX_FILTER_BYTES >> 20} MiB")
        return validate_json_scalar(value)


def _normalize_elements(elements: Iterable[Any], normalize: Callable[[Any], Any]) -> list[Any]:
    normalized: list[Any] = []
    try:
        # After a failure, `normalized` contains the preceding elements, which gives the index.
        normalized.extend(map(normalize, elements))
    except JsonError as error:
        raise error.prepend_key(len(normalized)) from None
    return normalized
