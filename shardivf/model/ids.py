"""Validation of record ids. A validated id array has dtype int64, or contains Python strings."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardivf.errors import DuplicateIdError, InvalidInputError
from shardivf.model.formatting import format_value
from shardivf.model.limits import MAX_ID, MAX_ID_CHARACTERS
from shardivf.model.validation import convert_to_unmasked_array, validate_integer
from shardivf.model.values import (
    convert_value,
    is_arrow_scalar,
    is_column,
    is_table,
    list_elements,
)

IdArray = NDArray[Any]
EMPTY_IDS: IdArray = np.empty(0, np.int64)

# What a string id adds to the size of a batch, beyond its UTF-8 bytes.
_STRING_ID_OVERHEAD_BYTES = 4
_BUILTIN_ID_TYPES = frozenset((int, str))
_ONLY_INT = frozenset((int,))
_ONLY_STR = frozenset((str,))


def validate_ids(ids: Any, name: str = "") -> IdArray:
    """Return one id, or any collection of ids, as an id array.

    `name` identifies the argument in error messages. It is empty for the argument `ids`.
    """
    if type(ids) is list:
        return _validate_id_list(ids, name)
    if type(ids) is int:
        return _validate_id_list([ids], name)
    if isinstance(ids, range) and ids.step == 1 and 0 <= ids.start < ids.stop < MAX_ID:
        return np.arange(ids.start, ids.stop, dtype=np.int64)
    if type(ids) is not np.ndarray:
        if is_arrow_scalar(ids):
            ids = convert_value(ids)
        validate_id_collection(ids, name or "ids")
    if hasattr(ids, "__array__") and not isinstance(ids, str):
        return _validate_id_column(ids, name)
    if isinstance(ids, Iterable) and not isinstance(ids, str | bytes | bytearray):
        return _validate_id_list(list(ids), name)
    return _validate_id_list([ids], name)


def validate_ordered_ids(ids: Any) -> IdArray:
    """Like `validate_ids`, for ids that are paired by position with vectors or metadata."""
    if isinstance(ids, set | frozenset) and len(ids) > 1:
        raise InvalidInputError(
            "a set has no order to match the other arguments; pass the ids as a list"
        )
    return validate_ids(ids)


def validate_id_collection(ids: Any, name: str) -> None:
    """Raise if iterating over `ids` would yield keys or columns instead of ids."""
    if isinstance(ids, Mapping):
        raise InvalidInputError(
            f"{name} cannot be a mapping: {format_value(ids)}; "
            "pass a filter as where= (filter= in LangChain), or the keys as a list"
        )
    if is_table(ids):
        raise InvalidInputError(
            f"{name} must be a flat sequence, not a {type(ids).__name__}; pass one of its columns"
        )


def _validate_id_column(ids: Any, name: str) -> IdArray:
    """Validate an object that has an `__array__` method."""
    array = np.atleast_1d(convert_to_unmasked_array(ids, name or "ids"))
    if array.ndim != 1:
        raise InvalidInputError(
            f"{name or 'ids'} must be a flat sequence, not of shape {array.shape}"
        )
    if array.dtype.kind in "iu":
        # Unsigned ids above `MAX_ID` become negative in this conversion.
        converted = np.require(array, np.int64, ("C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"))
        if len(converted) and converted.min() < 0:
            row = int(np.argmax(converted < 0))
            _validate_integer_id(row, array[row].item(), name)  # This raises.
        return converted
    # An integer column that contains a null converts to floats with a NaN.
    if array.dtype.kind == "f" and np.isnan(array).any():
        row = int(np.argmax(np.isnan(array)))
        raise InvalidInputError(f"{_describe_id(row, name)} is missing")
    return _validate_id_list(list_elements(ids if is_column(ids) else array), name)


def _validate_id_list(ids: list[Any], name: str) -> IdArray:
    """Validate a list in bulk. Ids are checked one by one only if the bulk check fails."""
    id_types = set(map(type, ids))
    if not id_types <= _BUILTIN_ID_TYPES:
        ids = [_convert_id(row, id, name) for row, id in enumerate(ids)]
        id_types = set(map(type, ids))
    if ids and isinstance(ids[0], str):
        if (
            id_types != _ONLY_STR
            or max(map(len, ids)) > MAX_ID_CHARACTERS
            or not _is_valid_unicode("".join(ids))
        ):
            ids = [_validate_string_id(row, id, name) for row, id in enumerate(ids)]
        return np.fromiter(ids, object, len(ids))
    if id_types != _ONLY_INT or min(ids) < 0 or max(ids) > MAX_ID:
        ids = [_validate_integer_id(row, id, name) for row, id in enumerate(ids)]
    return np.array(ids, np.int64)


def _convert_id(row: int, value: Any, name: str) -> Any:
    """Return the text of a UUID, path or date, the content of an Arrow scalar, or else `value`."""
    if isinstance(value, str | int):
        return value
    converted = convert_value(value)
    if converted is None:
        raise InvalidInputError(f"{_describe_id(row, name)} is missing")
    if isinstance(converted, Mapping):
        validate_id_collection(converted, _describe_id(row, name))
    return converted if isinstance(converted, str) or is_arrow_scalar(value) else value


def _describe_id(row: int, name: str) -> str:
    return f"the id in row {row} of {name}" if name else f"the id in row {row}"


def _validate_integer_id(row: int, value: Any, name: str) -> int:
    return validate_integer(_describe_id(row, name), value, 0, MAX_ID)


def _validate_string_id(row: int, value: Any, name: str) -> str:
    if not isinstance(value, str):
        problem = "must be a string, like the id in row 0"
    elif len(value) > MAX_ID_CHARACTERS:
        problem = f"is longer than {MAX_ID_CHARACTERS:,} characters"
    elif not _is_valid_unicode(value):
        problem = "contains a lone surrogate, which is not valid Unicode"
    else:
        return str.encode(value).decode()  # This converts a subclass to a plain `str`.
    raise InvalidInputError(f"{_describe_id(row, name)} {problem}: {format_value(value)}")


def _is_valid_unicode(text: str) -> bool:
    try:
        str.encode(text)
    except UnicodeEncodeError:
        return False
    return True


def get_id_sizes(ids: IdArray) -> NDArray[np.int64] | int:
    """Return the bytes that each id adds to a batch. Integer ids count with the vectors, as 0."""
    if not ids.dtype.hasobject:
        return 0
    encoded_sizes = np.fromiter(map(len, map(str.encode, ids)), np.int64, len(ids))
    return encoded_sizes + _STRING_ID_OVERHEAD_BYTES


def raise_if_ids_repeat(ids: IdArray) -> None:
    """Raise `DuplicateIdError` for the first id that occurs more than once."""
    last_occurrences = find_last_occurrences(ids)
    if len(last_occurrences) == len(ids):
        return
    first_row = int(np.setdiff1d(np.arange(len(ids)), last_occurrences)[0])
    duplicate_row = ids.tolist().index(ids[first_row], first_row + 1)
    raise DuplicateIdError(
        f"id {format_value(ids[first_row])} in row {duplicate_row} repeats row {first_row}; "
        "use upsert to keep the last"
    )


def raise_if_ids_exist(ids: IdArray, exists_mask: NDArray[Any], first_row: int) -> None:
    """Raise `DuplicateIdError` for the first id in `exists_mask`. Rows count from `first_row`."""
    if exists_mask.any():
        row = int(np.argmax(exists_mask))
        raise DuplicateIdError(
            f"id {format_value(ids[row])} in row {first_row + row} is already in the index; "
            "use upsert to replace it"
        )


def find_last_occurrences(ids: IdArray) -> NDArray[np.intp]:
    """Return the index of the last occurrence of each distinct id, in ascending order."""
    if ids.dtype.hasobject:
        last_index_by_id = dict(zip(ids, range(len(ids)), strict=True))
        return np.sort(np.fromiter(last_index_by_id.values(), np.intp))
    if (ids[1:] > ids[:-1]).all():
        return np.arange(len(ids))
    _, reversed_indices = np.unique(ids[::-1], return_index=True)
    return np.sort(len(ids) - 1 - reversed_indices)
