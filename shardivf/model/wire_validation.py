"""Validation of requests that a server receives. A server trusts no client.

Each function unpacks the msgpack fields of a request, passes them to the function of
`request_validation` that the handle's methods use, and enforces the size limit of one request.
A field of the wrong structure raises `ValueError` or `TypeError`.
"""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from shardivf.model import limits, request_validation
from shardivf.model.exclusions import Exclusions
from shardivf.model.requests import (
    CountRequest,
    DeleteRequest,
    GetRequest,
    ListIdsRequest,
    Request,
    ResizeRequest,
    SearchRequest,
    SnapshotRequest,
    TuneRequest,
    UpdateMetadataRequest,
    UpsertRequest,
)
from shardivf.model.validation import (
    LazySequence,
    convert_to_real_array,
    validate_boolean,
    validate_integer,
)
from shardivf_workers.serialization import unpack_untrusted

# An upper bound of the number of lists and maps in a filter that is within the limits.
_MAX_FILTER_CONTAINER_COUNT = 4 * limits.MAX_FILTER_TERM_COUNT * limits.MAX_FILTER_DEPTH


def validate_upsert(request: UpsertRequest, metric: str) -> UpsertRequest:
    vectors = _validate_matrix(request.vectors, "vectors")
    max_rows = limits.get_max_batch_rows(max(vectors.shape[1], 1))
    row_count = validate_integer("the number of rows in a batch", len(vectors), 1, max_rows)
    metadata = None
    if request.metadata is not None:
        metadata = LazySequence(request.metadata, _unpack_metadata)
    upsert = request_validation.validate_upsert(
        metric,
        request.ids,
        vectors,
        metadata,
        _unpack_filter(request.where),
        validate_boolean("is_insert_only", request.is_insert_only),
    )
    return upsert.create_request(
        slice(0, row_count),
        validate_integer("first_row", request.first_row, 0),
        validate_integer("remaining_row_count", request.remaining_row_count, 0),
    )


def validate_update_metadata(request: UpdateMetadataRequest, metric: str) -> UpdateMetadataRequest:
    return request_validation.create_update_metadata_request(
        request.ids,
        LazySequence(request.metadata, _unpack_metadata),
        request.merge,
        validate_integer("first_row", request.first_row, 0),
    )


def validate_delete(request: DeleteRequest, metric: str) -> DeleteRequest:
    return request_validation.create_delete_request(request.ids, _unpack_filter(request.where))


def validate_get(request: GetRequest, metric: str) -> GetRequest:
    return request_validation.create_get_request(
        request.ids, request.with_vectors, request.with_metadata, _unpack_filter(request.where)
    )


def validate_count(request: CountRequest, metric: str) -> CountRequest:
    return request_validation.create_count_request(_unpack_filter(request.where))


def validate_list_ids(request: ListIdsRequest, metric: str) -> ListIdsRequest:
    return request_validation.create_list_ids_request(_unpack_filter(request.where))


def validate_search(
    request: SearchRequest,
    metric: str,
    create_request: Callable[..., SearchRequest] = request_validation.create_search_request,
) -> SearchRequest:
    where: Any = request.where
    if where is not None:
        where = _unpack_filter(where[0]) if len(where) == 1 else LazySequence(where, _unpack_filter)
    validated = create_request(
        metric,
        _validate_matrix(request.queries, "queries"),
        (request.k, *request.probe_options),
        where,
        None if request.exclude is None else Exclusions(*request.exclude),
        request.with_metadata,
    )
    query_count, dim = validated.queries.shape
    max_query_count = limits.get_max_request_queries(dim, validated.k)
    validate_integer("the number of queries in a request", query_count, 0, max_query_count)
    return validated


def validate_range_search(request: SearchRequest, metric: str) -> SearchRequest:
    return validate_search(request, metric, request_validation.create_range_search_request)


def validate_explain(request: SearchRequest, metric: str) -> SearchRequest:
    return validate_search(request, metric, request_validation.create_explain_request)


def validate_tune(request: TuneRequest, metric: str) -> TuneRequest:
    queries = request.queries
    if queries is not None:
        queries = _validate_matrix(queries, "queries")
        validate_integer(
            "the number of queries in a request", len(queries), 0, limits.MAX_TUNING_QUERY_COUNT
        )
    return request_validation.create_tune_request(metric, queries, request.k)


def validate_resize(request: ResizeRequest, metric: str) -> ResizeRequest:
    return request_validation.create_resize_request(request.workers)


def validate_snapshot(request: SnapshotRequest, metric: str) -> SnapshotRequest:
    return request_validation.create_snapshot_request(request.path)


def accept_request(request: Request, metric: str) -> Request:
    """The validator of the request types that have no fields."""
    return request


def _validate_matrix(vectors: Any, name: str) -> NDArray[Any]:
    """Return `vectors` as a two-dimensional array. A request never contains a flat vector."""
    array = convert_to_real_array(vectors, name)
    if array.ndim != 2:
        raise ValueError(f"{name} must be a matrix, not of shape {array.shape}")
    return array


def _unpack_metadata(packed: Any) -> Any:
    return _unpack_field(packed, "metadata", limits.MAX_METADATA_BYTES, None)


def _unpack_filter(packed: Any) -> dict[str, Any] | None:
    if packed is None:
        return None
    where = _unpack_field(packed, "a filter", limits.MAX_FILTER_BYTES, _MAX_FILTER_CONTAINER_COUNT)
    if where is not None and not isinstance(where, dict):
        raise ValueError(f"a filter must be a map, not of type {type(where).__name__}")
    return where


def _unpack_field(packed: Any, name: str, max_bytes: int, max_containers: int | None) -> Any:
    if type(packed) is not bytes or len(packed) > max_bytes:
        raise ValueError(f"{name} must be msgpack of at most {max_bytes >> 20} MiB")
    return unpack_untrusted(packed, max_containers)
