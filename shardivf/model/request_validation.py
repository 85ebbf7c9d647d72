"""One function per request type that validates a caller's arguments and creates the request.

The handle's methods call these functions directly. A server calls the same functions through
`wire_validation`, after it has unpacked a received request. They raise `InvalidInputError`.
A request that they create can exceed the size limit of one request, so the methods split it.
"""

import functools
import math
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardivf.errors import InvalidInputError
from shardivf.model import limits
from shardivf.model.batching import split_into_batches
from shardivf.model.exclusions import validate_exclusions
from shardivf.model.filter_validation import pack_deletion_filter, pack_filter
from shardivf.model.ids import IdArray, raise_if_ids_repeat, validate_ids, validate_ordered_ids
from shardivf.model.metadata import pack_metadata
from shardivf.model.options import validate_path, validate_worker_count
from shardivf.model.requests import (
    CountRequest,
    DeleteRequest,
    ExplainRequest,
    GetRequest,
    ListIdsRequest,
    RangeSearchRequest,
    ResizeRequest,
    SearchRequest,
    SnapshotRequest,
    TuneRequest,
    UpdateMetadataRequest,
    UpsertRequest,
)
from shardivf.model.validation import (
    LazySequence,
    convert_to_float32,
    convert_to_real_array,
    validate_boolean,
    validate_float,
    validate_integer,
    validate_recall,
    validate_vectors,
)
from shardivf.model.values import is_missing

# The number of recently used combinations of search options whose validation result is cached.
_CACHED_OPTIONS_COUNT = 256
# A `where` argument of one of these types contains one filter per query.
_FILTER_LIST_TYPES = (list, tuple, LazySequence)


class ValidatedUpsert(NamedTuple):
    """The validated arguments of an upsert or insert, which can span several requests."""

    ids: IdArray
    vectors: NDArray[Any]
    """These are converted to float32 one batch at a time, which bounds the memory use."""
    is_insert_only: bool
    metadata: list[bytes] | None
    where: bytes | None
    batches: list[slice]
    """The rows of each atomic batch. The list is empty if there are no rows."""

    def create_request(
        self, batch: slice, preceding_row_count: int, following_row_count: int
    ) -> UpsertRequest:
        """Return the request for `batch`. The counts are of the same load's rows in other calls."""
        return UpsertRequest(
            self.ids[batch],
            convert_to_float32(self.vectors[batch]),
            self.is_insert_only,
            preceding_row_count + batch.start,
            max(len(self.ids) - batch.stop, 0) + following_row_count,
            None if self.metadata is None else self.metadata[batch],
            self.where,
        )


def validate_upsert(
    metric: str, ids: Any, vectors: Any, metadata: Any, replace_where: Any, is_insert_only: bool
) -> ValidatedUpsert:
    """Validate all rows of an upsert or insert, so that invalid input writes nothing."""
    where = pack_deletion_filter(replace_where, "replace_where")
    id_array = validate_ordered_ids(ids)
    matrix = convert_to_real_array(vectors, "vectors")
    if len(matrix):
        matrix = np.atleast_2d(matrix)
    if len(matrix) != len(id_array):
        raise InvalidInputError(
            f"there are {len(id_array):,} ids but {len(matrix):,} vectors; "
            "pass one vector for each id"
        )
    packed_metadata = None if is_missing(metadata) else pack_metadata(metadata, len(id_array))
    if not len(matrix):
        return ValidatedUpsert(id_array, matrix, is_insert_only, packed_metadata, where, [])

    # `validate_vectors` rejects a dimension outside these bounds below.
    clamped_dim = min(max(matrix.shape[1], 1), limits.MAX_DIM)
    batches = split_into_batches(id_array, limits.get_max_batch_rows(clamped_dim), packed_metadata)
    if len(batches) == 1:
        matrix = validate_vectors(matrix, metric, "vectors")
    elif where is not None:
        raise InvalidInputError(
            f"replace_where needs one atomic batch, which holds {batches[0].stop:,} such records"
        )
    else:
        for batch in batches:
            validate_vectors(matrix[batch], metric, "vectors", batch.start)
    if is_insert_only:
        raise_if_ids_repeat(id_array)
    return ValidatedUpsert(id_array, matrix, is_insert_only, packed_metadata, where, batches)


def create_update_metadata_request(
    ids: Any, metadata: Any, merge: Any, first_row: int = 0
) -> UpdateMetadataRequest:
    id_array = validate_ordered_ids(ids)
    merge = validate_boolean("merge", merge)
    return UpdateMetadataRequest(id_array, pack_metadata(metadata, len(id_array)), merge, first_row)


def create_delete_request(ids: Any, where: Any) -> DeleteRequest:
    packed_filter = pack_deletion_filter(where, "where")
    if ids is not None:
        return DeleteRequest(validate_ids(ids), packed_filter)
    if packed_filter is None:
        raise InvalidInputError("delete needs the ids to remove, or a filter as where=")
    return DeleteRequest(None, packed_filter)


def create_get_request(
    ids: Any, with_vectors: Any, with_metadata: Any, where: Any = None
) -> GetRequest:
    return GetRequest(
        validate_ids(ids),
        validate_boolean("with_vectors", with_vectors),
        validate_boolean("with_metadata", with_metadata),
        pack_filter(where),
    )


def create_count_request(where: Any) -> CountRequest:
    return CountRequest(pack_filter(where))


def create_list_ids_request(where: Any) -> ListIdsRequest:
    return ListIdsRequest(pack_filter(where))


class SearchOptions(NamedTuple):
    """The validated scalar options of a search, in the field order of `SearchRequest`."""

    k: int
    recall: float | None
    nprobe: int | None
    probe_radius: float | None
    exact: bool
    max_distance: float | None


def validate_search_options(
    k: Any, recall: Any, nprobe: Any, probe_radius: Any, exact: Any, max_distance: Any
) -> SearchOptions:
    """Validate each option, and check that at most one probing mode is selected."""
    k = validate_integer("k", k, 1, limits.MAX_K)
    exact = validate_boolean("exact", exact)
    specified_names = []
    if recall is not None:
        recall = validate_recall(recall)
        specified_names.append("recall")
    if nprobe is not None:
        nprobe = min(validate_integer("nprobe", nprobe, 1), limits.MAX_NLIST)
        specified_names.append("nprobe")
    if probe_radius is not None:
        probe_radius = validate_float("probe_radius", probe_radius)
        specified_names.append("probe_radius")
    if exact:
        specified_names.append("exact")
    if len(specified_names) > 1 and specified_names != ["nprobe", "probe_radius"]:
        raise InvalidInputError(
            f"{' and '.join(specified_names)} each determine which cells are probed; "
            "pass only one, or nprobe with probe_radius"
        )
    if max_distance is not None:
        max_distance = validate_float("max_distance", max_distance)
    return SearchOptions(k, recall, nprobe, probe_radius, exact, max_distance)


# `typed` keeps a cached `k=1` from making the equal but invalid `k=1.0` or `k=True` pass.
_validate_cached_search_options = functools.lru_cache(_CACHED_OPTIONS_COUNT, typed=True)(
    validate_search_options
)


def create_search_request(
    metric: str,
    queries: NDArray[Any],
    options: tuple[Any, ...],
    where: Any,
    exclude: Any,
    with_metadata: Any,
    request_type: type[SearchRequest] = SearchRequest,
) -> SearchRequest:
    """Validate a search. This runs for every query, so an absent option costs no function call.

    `queries` is a result of `convert_to_real_array`: one vector or a matrix. `options` contains
    the arguments of `validate_search_options`.
    """
    try:
        validated_options = _validate_cached_search_options(*options)
    except TypeError, ValueError:
        # An option is invalid, or cannot be hashed. The uncached call raises the right error.
        validated_options = None
    if validated_options is None:
        validated_options = validate_search_options(*options)
    matrix = validate_vectors(queries[None] if queries.ndim == 1 else queries, metric, "queries")
    if where is not None:
        where = _pack_query_filters(where, len(matrix))
    if exclude is not None:
        exclude = validate_exclusions(exclude, len(matrix))
    if with_metadata is not False:
        with_metadata = validate_boolean("with_metadata", with_metadata)
    fields = (matrix, *validated_options, where, exclude, with_metadata)
    return tuple.__new__(request_type, fields)  # Faster than the constructor.


def _pack_query_filters(where: Any, query_count: int) -> list[bytes | None] | None:
    """Return the `where` field of a search request, which is None if no query has a filter."""
    if not isinstance(where, _FILTER_LIST_TYPES):
        packed_filter = pack_filter(where)
        return None if packed_filter is None else [packed_filter]
    if len(where) != query_count:
        raise InvalidInputError(
            f"where has {len(where):,} filters, but there are {query_count:,} queries; "
            "to combine filters, use $and"
        )
    packed_filters = [
        pack_filter(query_filter, f"where[{query_index}]")
        for query_index, query_filter in enumerate(where)
    ]
    return packed_filters if any(packed_filters) else None


def create_range_search_request(
    metric: str,
    queries: NDArray[Any],
    options: tuple[Any, ...],
    where: Any,
    exclude: Any,
    with_metadata: Any,
) -> SearchRequest:
    """Like `create_search_request`, but `k` is named `limit`, and `max_distance` is required."""
    limit, *_, max_distance = options
    validate_integer("limit", limit, 1, limits.MAX_K)
    validate_float("max_distance", max_distance)
    return create_search_request(
        metric, queries, options, where, exclude, with_metadata, RangeSearchRequest
    )


def create_explain_request(
    metric: str,
    queries: NDArray[Any],
    options: tuple[Any, ...],
    where: Any,
    exclude: Any,
    with_metadata: Any = False,
) -> SearchRequest:
    """Like `create_search_request`, for exactly one query."""
    if queries.ndim == 2 and len(queries) != 1:
        raise InvalidInputError(f"explain takes one query, not {len(queries):,}")
    return create_search_request(
        metric, queries, options, where, exclude, with_metadata, ExplainRequest
    )


def create_tune_request(metric: str, queries: Any, k: Any) -> TuneRequest:
    """Validate all `queries`, and keep at most `MAX_TUNING_QUERY_COUNT`, evenly spaced."""
    k = validate_integer("k", k, 1, limits.MAX_TUNING_K)
    if queries is None:
        return TuneRequest(None, k)
    matrix = np.atleast_2d(convert_to_real_array(queries, "queries"))
    matrix = validate_vectors(matrix, metric, "queries")
    query_count = validate_integer("the number of queries", len(matrix), 1)
    stride = math.ceil(query_count / limits.MAX_TUNING_QUERY_COUNT)
    return TuneRequest(np.ascontiguousarray(matrix[::stride]), k)


def create_resize_request(workers: Any) -> ResizeRequest:
    return ResizeRequest(validate_worker_count(workers))


def create_snapshot_request(path: Any) -> SnapshotRequest:
    return SnapshotRequest(os.fsencode(validate_path(path)))
