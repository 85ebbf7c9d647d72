"""The table that defines how each request type and its response cross the network.

Wire tags and metric labels are public, and independent of the Python class names. A new request
type needs a class in `requests`, a validator, and one entry in this table.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from shardivf.errors import Error, InvalidInputError
from shardivf.model import requests, responses, wire_validation
from shardivf.model.requests import Request

# The length to which a server truncates the description of a malformed request.
_MAX_ERROR_DETAIL_CHARACTERS = 200


class Permission(enum.IntEnum):
    """What a client may request. Each level includes the lower ones."""

    READ = 0
    WRITE = 1
    OWNER = 2
    """Requests that name a path on the server. TCP clients never have this level."""


def _return_unchanged(value: Any) -> Any:
    return value


class RequestSpec(NamedTuple):
    """The properties of one request type."""

    request_type: type[Request]
    wire_tag: str
    metric_label: str
    """The value of the `kind` label in the Prometheus metrics."""
    permission: Permission
    """The lowest permission that allows the request."""
    validate: Callable[[Any, str], Request]
    """Takes an untrusted request and the index's metric, and returns the validated request."""
    encode_response: Callable[[Any], Any] = _return_unchanged
    decode_response: Callable[[Any], Any] = _return_unchanged


_SPECS = (
    RequestSpec(
        requests.UpsertRequest,
        wire_tag="Write",
        metric_label="write",
        permission=Permission.WRITE,
        validate=wire_validation.validate_upsert,
    ),
    RequestSpec(
        requests.UpdateMetadataRequest,
        wire_tag="Amend",
        metric_label="amend",
        permission=Permission.WRITE,
        validate=wire_validation.validate_update_metadata,
    ),
    RequestSpec(
        requests.DeleteRequest,
        wire_tag="Delete",
        metric_label="delete",
        permission=Permission.WRITE,
        validate=wire_validation.validate_delete,
    ),
    RequestSpec(
        requests.GetRequest,
        wire_tag="Get",
        metric_label="get",
        permission=Permission.READ,
        validate=wire_validation.validate_get,
        encode_response=responses.GetResponse.to_wire,
        decode_response=responses.GetResponse.from_wire,
    ),
    RequestSpec(
        requests.SearchRequest,
        wire_tag="Search",
        metric_label="search",
        permission=Permission.READ,
        validate=wire_validation.validate_search,
        encode_response=responses.SearchResponse.to_wire,
        decode_response=responses.SearchResponse.from_wire,
    ),
    RequestSpec(
        requests.RangeSearchRequest,
        wire_tag="RangeSearch",
        metric_label="range_search",
        permission=Permission.READ,
        validate=wire_validation.validate_range_search,
        encode_response=responses.RangeSearchResponse.to_wire,
        decode_response=responses.RangeSearchResponse.from_wire,
    ),
    RequestSpec(
        requests.ExplainRequest,
        wire_tag="Explain",
        metric_label="explain",
        permission=Permission.READ,
        validate=wire_validation.validate_explain,
        decode_response=responses.ExplainResponse._make,
    ),
    RequestSpec(
        requests.TuneRequest,
        wire_tag="Tune",
        metric_label="tune",
        permission=Permission.READ,
        validate=wire_validation.validate_tune,
        decode_response=responses.TuneResponse._make,
    ),
    RequestSpec(
        requests.DescribeRequest,
        wire_tag="Describe",
        metric_label="describe",
        permission=Permission.READ,
        validate=wire_validation.accept_request,
        decode_response=responses.DescribeResponse._make,
    ),
    RequestSpec(
        requests.CountRequest,
        wire_tag="Count",
        metric_label="count",
        permission=Permission.READ,
        validate=wire_validation.validate_count,
    ),
    RequestSpec(
        requests.ListIdsRequest,
        wire_tag="ListIds",
        metric_label="list_ids",
        permission=Permission.READ,
        validate=wire_validation.validate_list_ids,
    ),
    RequestSpec(
        requests.GetStatsRequest,
        wire_tag="GetStats",
        metric_label="get_stats",
        permission=Permission.READ,
        validate=wire_validation.accept_request,
        encode_response=responses.StatsResponse.to_wire,
        decode_response=responses.StatsResponse.from_wire,
    ),
    RequestSpec(
        requests.GetCentroidsRequest,
        wire_tag="GetCentroids",
        metric_label="get_centroids",
        permission=Permission.READ,
        validate=wire_validation.accept_request,
    ),
    RequestSpec(
        requests.OptimizeRequest,
        wire_tag="Optimize",
        metric_label="optimize",
        permission=Permission.WRITE,
        validate=wire_validation.accept_request,
    ),
    RequestSpec(
        requests.PurgeRequest,
        wire_tag="Purge",
        metric_label="purge",
        permission=Permission.WRITE,
        validate=wire_validation.accept_request,
    ),
    RequestSpec(
        requests.ResizeRequest,
        wire_tag="Resize",
        metric_label="resize",
        permission=Permission.WRITE,
        validate=wire_validation.validate_resize,
    ),
    RequestSpec(
        requests.SnapshotRequest,
        wire_tag="Snapshot",
        metric_label="snapshot",
        permission=Permission.OWNER,
        validate=wire_validation.validate_snapshot,
    ),
)
REQUEST_SPECS: dict[type, RequestSpec] = {spec.request_type: spec for spec in _SPECS}
_REQUEST_TYPES_BY_WIRE_TAG = {spec.wire_tag: spec.request_type for spec in _SPECS}


def encode_request_body(request: Request) -> tuple[str, Request]:
    """Return the wire tag and the fields of `request`, for the serializer."""
    return REQUEST_SPECS[type(request)].wire_tag, request


def decode_request_body(wire_tag: Any, fields: Any) -> Request:
    """Return a received request, whose fields are not yet validated."""
    try:
        return _REQUEST_TYPES_BY_WIRE_TAG[wire_tag](*fields)
    except KeyError, TypeError:
        raise InvalidInputError(
            "unknown request; are the client and the server the same version?"
        ) from None


def validate_request(request: Request, metric: str) -> Request:
    """Return an untrusted request in validated form, or raise `InvalidInputError`."""
    try:
        return REQUEST_SPECS[type(request)].validate(request, metric)
    except Error:
        raise
    except (ValueError, TypeError, LookupError) as error:
        detail = str(error)[:_MAX_ERROR_DETAIL_CHARACTERS]
        raise InvalidInputError(f"malformed request: {detail}") from None


def encode_response(request: Request, response: Any) -> Any:
    """Return the collection's `response` to `request` in its wire representation."""
    return REQUEST_SPECS[type(request)].encode_response(response)


def decode_response(request: Request, value: Any) -> Any:
    """Return the typed response to `request`, from the `value` that a server sent."""
    return REQUEST_SPECS[type(request)].decode_response(value)
