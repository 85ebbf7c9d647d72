"""The `exclude` option of a search: ids that must not appear in its results."""

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardivf.errors import InvalidInputError
from shardivf.model.ids import IdArray, validate_ids
from shardivf.model.limits import MAX_EXCLUDED_ID_COUNT
from shardivf.model.validation import convert_to_unmasked_array, validate_integer
from shardivf.model.values import is_missing, list_elements

_BUILTIN_ID_TYPES = (int, str)


class Exclusions(NamedTuple):
    """Query i excludes `ids[offsets[i] : offsets[i + 1]]`, or all `ids` if `offsets` is None.

    The field order is part of the wire format.
    """

    ids: IdArray
    offsets: NDArray[np.int64] | None

    @property
    def max_id_count(self) -> int:
        """The largest number of ids that one query excludes."""
        if self.offsets is None:
            return len(self.ids)
        return int(np.diff(self.offsets).max(initial=0))

    def select_queries(self, query_slice: slice) -> Exclusions:
        """Return the exclusions of a slice of the queries, which has a start and a stop."""
        if self.offsets is None:
            return self
        offsets = self.offsets[query_slice.start : query_slice.stop + 1]
        return Exclusions(self.ids[offsets[0] : offsets[-1]], offsets - offsets[0])


def validate_exclusions(exclude: Any, query_count: int) -> Exclusions:
    """Validate ids for all queries, one sequence of ids per query, or untrusted `Exclusions`."""
    if type(exclude) is list and exclude and type(exclude[0]) in _BUILTIN_ID_TYPES:
        _validate_id_count(len(exclude))
        return Exclusions(validate_ids(exclude, "exclude"), None)
    if isinstance(exclude, Exclusions):
        exclusions = _validate_fields(exclude, query_count)
    else:
        exclusions = _parse_argument(exclude, query_count)
    _validate_id_count(exclusions.max_id_count)
    return exclusions


def _validate_id_count(id_count: int) -> None:
    validate_integer("the number of ids that a query excludes", id_count, 0, MAX_EXCLUDED_ID_COUNT)


def _validate_fields(exclusions: Exclusions, query_count: int) -> Exclusions:
    ids = validate_ids(exclusions.ids, "exclude")
    if exclusions.offsets is None:
        return Exclusions(ids, None)
    offsets = validate_ids(exclusions.offsets, "the offsets of exclude").astype(np.int64)
    if (
        len(offsets) != query_count + 1
        or offsets[0] != 0
        or offsets[-1] != len(ids)
        or (np.diff(offsets) < 0).any()
    ):
        raise InvalidInputError(
            "malformed request: the offsets do not partition the excluded ids among the queries"
        )
    return Exclusions(ids, offsets)


def _parse_argument(exclude: Any, query_count: int) -> Exclusions:
    # Reject a huge collection, such as a range, before it is converted to a list.
    if isinstance(exclude, Sized) and _is_collection(exclude) and len(exclude) != query_count:
        _validate_id_count(len(exclude))
    exclude = _convert_to_indexable(exclude)
    if not _is_collection(exclude) or not len(exclude) or not _is_collection(exclude[0]):
        return Exclusions(validate_ids(exclude, "exclude"), None)
    if len(exclude) != query_count:
        raise InvalidInputError(
            f"exclude has {len(exclude):,} sequences of ids, but there are {query_count:,} queries"
        )
    ids_by_query = [
        validate_ids(ids, f"exclude[{query_index}]") for query_index, ids in enumerate(exclude)
    ]
    if len({ids.dtype for ids in ids_by_query if len(ids)}) > 1:
        raise InvalidInputError("exclude mixes integer ids and string ids")
    offsets = np.cumsum([0, *map(len, ids_by_query)])
    return Exclusions(np.concatenate(ids_by_query), offsets)


def _convert_to_indexable(exclude: Any) -> Any:
    """Return a collection as a list or an array, and any other value unchanged."""
    if hasattr(exclude, "__array__") and not isinstance(exclude, str):
        array = convert_to_unmasked_array(exclude, "exclude")
        if array.ndim == 1 and array.dtype.kind not in "iu":
            return list_elements(exclude)
        return array
    is_unordered = isinstance(exclude, set | frozenset) and len(exclude) > 1
    if is_unordered and any(map(_is_collection, exclude)):
        raise InvalidInputError(
            "a set has no order to match the queries; pass the sequences of exclude as a list"
        )
    return list(exclude) if _is_collection(exclude) else exclude


def _is_collection(value: Any) -> bool:
    """Return whether `value` is an iterable of ids or of id sequences, as opposed to one id."""
    if isinstance(value, list | tuple):
        return True
    if isinstance(value, str | bytes | bytearray | Mapping) or is_missing(value):
        return False
    return np.iterable(value)
