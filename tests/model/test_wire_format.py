"""The names and field orders that clients of other versions, dashboards and scripts depend on."""

import json
import typing

import msgpack
import numpy as np
import pytest

import shardivf
from shardivf.model import request_table, requests, responses
from shardivf.model.exclusions import Exclusions
from shardivf.model.filter_validation import pack_filter
from shardivf.model.request_table import REQUEST_SPECS
from shardivf_workers.serialization import decode_message, encode_message

IDS = np.array([4, 7])
VECTORS = np.float32([[1, 0], [0, 1]])
WHERE = pack_filter({"n": 1})
METADATA = [msgpack.packb({"n": 1}), msgpack.packb({})]
SEARCH_FIELDS = (
    "queries k recall nprobe probe_radius exact max_distance where exclude with_metadata"
)
# The wire tag, metric label, permission and field order of each request type.
EXPECTED_SPECS = {
    requests.UpsertRequest: (
        "Write",
        "write",
        "WRITE",
        "ids vectors is_insert_only first_row remaining_row_count metadata where",
    ),
    requests.UpdateMetadataRequest: ("Amend", "amend", "WRITE", "ids metadata merge first_row"),
    requests.DeleteRequest: ("Delete", "delete", "WRITE", "ids where"),
    requests.GetRequest: ("Get", "get", "READ", "ids with_vectors with_metadata where"),
    requests.SearchRequest: ("Search", "search", "READ", SEARCH_FIELDS),
    requests.RangeSearchRequest: ("RangeSearch", "range_search", "READ", SEARCH_FIELDS),
    requests.ExplainRequest: ("Explain", "explain", "READ", SEARCH_FIELDS),
    requests.TuneRequest: ("Tune", "tune", "READ", "queries k"),
    requests.DescribeRequest: ("Describe", "describe", "READ", ""),
    requests.CountRequest: ("Count", "count", "READ", "where"),
    requests.ListIdsRequest: ("ListIds", "list_ids", "READ", "where"),
    requests.GetStatsRequest: ("GetStats", "get_stats", "READ", ""),
    requests.GetCentroidsRequest: ("GetCentroids", "get_centroids", "READ", ""),
    requests.OptimizeRequest: ("Optimize", "optimize", "WRITE", ""),
    requests.PurgeRequest: ("Purge", "purge", "WRITE", ""),
    requests.ResizeRequest: ("Resize", "resize", "WRITE", "workers"),
    requests.SnapshotRequest: ("Snapshot", "snapshot", "OWNER", "path"),
}

UPSERT = requests.UpsertRequest(IDS, VECTORS, True, 3, 5, METADATA, WHERE)
UPDATE = requests.UpdateMetadataRequest(IDS, METADATA, True, 3)
GET = requests.GetRequest(IDS, True, False, WHERE)
SEARCH = requests.SearchRequest(
    VECTORS, 2, None, 3, 0.5, False, 9.0, [WHERE, None], Exclusions(IDS, np.array([0, 0, 2])), True
)
RANGE_SEARCH = requests.RangeSearchRequest(VECTORS, 2, 0.9, None, None, False, 9.0, [WHERE])
EXPLAIN = requests.ExplainRequest(VECTORS[:1], 2, None, None, None, True, None)
TUNE = requests.TuneRequest(VECTORS, 5)
VALID_REQUESTS = [
    UPSERT,
    UPDATE,
    requests.DeleteRequest(IDS, WHERE),
    GET,
    SEARCH,
    RANGE_SEARCH,
    EXPLAIN,
    TUNE,
    requests.DescribeRequest(),
    requests.CountRequest(WHERE),
    requests.ListIdsRequest(None),
    requests.GetStatsRequest(),
    requests.GetCentroidsRequest(),
    requests.OptimizeRequest(),
    requests.PurgeRequest(),
    requests.ResizeRequest(2),
    requests.SnapshotRequest(b"/backups/index"),
]
INVALID_REQUESTS = {
    "1 ids but 2 vectors": UPSERT._replace(ids=IDS[:1]),
    "rows in a batch": UPSERT._replace(ids=IDS[:0], vectors=VECTORS[:0], metadata=None),
    "row 0 of vectors is a zero vector": UPSERT._replace(vectors=0 * VECTORS),
    "repeats row 0": UPSERT._replace(ids=IDS[[0, 0]]),
    "is_insert_only": UPSERT._replace(is_insert_only=1),
    "remaining_row_count": UPSERT._replace(remaining_row_count=-1),
    "row 1 of metadata must be a dict": UPSERT._replace(metadata=[METADATA[0], b"\x01"]),
    "metadata must be msgpack": UPDATE._replace(metadata=[{}, {}]),
    "2 ids but metadata for 1": UPDATE._replace(metadata=METADATA[:1]),
    "first_row": UPDATE._replace(first_row=None),
    "delete needs": requests.DeleteRequest(None, None),
    "would remove every record": requests.DeleteRequest(None, msgpack.packb({})),
    "with_vectors": GET._replace(with_vectors=None),
    "is not a field": requests.CountRequest(msgpack.packb({"$gt": 1})),
    "malformed request": requests.ListIdsRequest(b"\xc1"),
    "must be a matrix": SEARCH._replace(queries=VECTORS[0]),
    "k must": SEARCH._replace(k=[2]),
    "3 filters": SEARCH._replace(where=[WHERE] * 3),
    "must be a map": SEARCH._replace(where=[msgpack.packb([{"n": 1}, {"n": 2}])]),
    "offsets": SEARCH._replace(exclude=Exclusions(IDS, np.array([0, 3, 2]))),
    "queries in a request": RANGE_SEARCH._replace(queries=np.ones((5000, 2), np.float32)),
    "max_distance": RANGE_SEARCH._replace(max_distance=None),
    "one query": EXPLAIN._replace(queries=VECTORS),
    "to 1,000": TUNE._replace(queries=np.ones((1001, 2), np.float32)),
    "workers": requests.ResizeRequest(65),
    "expected a path": requests.SnapshotRequest(7),
}

STATS_ON_WIRE = {
    "count": 1,
    "nlist": 2,
    "copies": 3,
    "codec": "sq",
    "cell_sizes": np.array([0, 3]),
    "tombstones": 4,
    "memory_bytes": 5,
    "centroid_bytes": 6,
    "table_bytes": 7,
    "filter_bytes": 8,
    "disk_bytes": 9,
    "recall": 0.9,
    "estimated_recall": 0.91,
    "has_string_ids": False,
    "largest_id": 10,
    "upkeep_seconds": 1.5,
    "workers": [[11, 12, 13, 14]],
}
HIT_IDS = np.array([[4, 7], [7, -1]])
DISTANCES = np.float32([[0, 1], [2, np.inf]])
COUNTS = np.array([2, 1])
SCANNED = np.array([20, 30])
HIT_METADATA = [[{"n": [1]}, {}], [{}, None]]
SEARCH_RESPONSE = responses.SearchResponse(
    ids=HIT_IDS, distances=DISTANCES, counts=COUNTS, scanned=SCANNED
)
RANGE_RESPONSE = responses.RangeSearchResponse(
    ids=IDS, distances=DISTANCES[0], counts=COUNTS - 1, truncated=COUNTS > 1, scanned=SCANNED
)
RANGE_COLUMNS = [IDS, DISTANCES[0], COUNTS - 1, np.uint8([1, 0]), SCANNED]
# A request, a response to it, and the value that represents the response on the wire.
RESPONSE_CASES = [
    (SEARCH, SEARCH_RESPONSE, [HIT_IDS, DISTANCES, COUNTS, SCANNED]),
    (
        SEARCH,
        SEARCH_RESPONSE._replace(metadata=HIT_METADATA),
        [HIT_IDS, DISTANCES, COUNTS, SCANNED, np.array(HIT_METADATA, object)],
    ),
    (
        SEARCH,
        SEARCH_RESPONSE._replace(metadata=HIT_METADATA).select_queries(slice(0, 0)),
        [HIT_IDS[:0], DISTANCES[:0], COUNTS[:0], SCANNED[:0], np.empty((0, 2), object)],
    ),
    (RANGE_SEARCH, RANGE_RESPONSE, RANGE_COLUMNS),
    (
        RANGE_SEARCH,
        RANGE_RESPONSE._replace(metadata=HIT_METADATA[0]),
        [*RANGE_COLUMNS, np.array(HIT_METADATA[0], object)],
    ),
    (
        GET,
        responses.GetResponse(ids=IDS, vectors=VECTORS, metadata=None, processed_id_count=3),
        [IDS, VECTORS, None, 3],
    ),
    (
        GET,
        responses.GetResponse(IDS, None, HIT_METADATA[0], 2),
        [IDS, None, np.array(HIT_METADATA[0], object), 2],
    ),
    (
        EXPLAIN,
        responses.ExplainResponse(
            cells=np.int32([1]),
            workers=[0],
            centroid_comparisons=2,
            entry_comparisons=3,
            size_bytes=4,
        ),
        [np.int32([1]), [0], 2, 3, 4],
    ),
    (
        TUNE,
        responses.TuneResponse(nprobe=[1], recall=[0.5], scanned=[9.0], seconds=[0.1]),
        [[1], [0.5], [9.0], [0.1]],
    ),
    (requests.DescribeRequest(), responses.DescribeResponse(metric="ip", dim=None), ["ip", None]),
    (requests.CountRequest(None), 5, 5),
    (requests.ListIdsRequest(None), IDS, IDS),
    (requests.OptimizeRequest(), None, None),
]


def transmit_value(value):
    return decode_message([encode_message(value)])


def receive_request(request):
    """Return `request` as a server of a cosine index decodes and validates it."""
    wire_tag, fields = transmit_value(request_table.encode_request_body(request))
    decoded = request_table.decode_request_body(wire_tag, fields)
    return request_table.validate_request(decoded, "cosine")


def test_every_request_type_has_its_tag_label_permission_and_field_order():
    actual_specs = {
        request_type: (
            spec.wire_tag,
            spec.metric_label,
            spec.permission.name,
            " ".join(request_type._fields),
        )
        for request_type, spec in REQUEST_SPECS.items()
    }
    assert actual_specs == EXPECTED_SPECS
    assert REQUEST_SPECS.keys() == set(typing.get_args(requests.Request))
    assert REQUEST_SPECS.keys() == set(map(type, VALID_REQUESTS))
    assert Exclusions._fields == ("ids", "offsets")


@pytest.mark.parametrize("valid_request", VALID_REQUESTS, ids=lambda value: type(value).__name__)
def test_valid_request_is_unchanged_by_transmission_and_validation(valid_request):
    assert repr(receive_request(valid_request)) == repr(valid_request)


@pytest.mark.parametrize("message", INVALID_REQUESTS)
def test_invalid_request_is_rejected(message):
    with pytest.raises(shardivf.InvalidInputError, match=message):
        receive_request(INVALID_REQUESTS[message])


@pytest.mark.parametrize(
    ("wire_tag", "fields"), [("CountRequest", [None]), ("Count", []), ("Count", 1), ([], [])]
)
def test_unknown_tag_or_wrong_field_count_is_rejected(wire_tag, fields):
    with pytest.raises(shardivf.InvalidInputError, match="unknown request"):
        request_table.decode_request_body(wire_tag, fields)


@pytest.mark.parametrize(("sent_request", "response", "wire_value"), RESPONSE_CASES)
def test_response_has_its_wire_representation(sent_request, response, wire_value):
    encoded = request_table.encode_response(sent_request, response)
    assert encode_message(encoded) == encode_message(wire_value)
    decoded = request_table.decode_response(sent_request, transmit_value(wire_value))
    assert repr(decoded) == repr(response)


def test_stats_response_is_a_map_with_fixed_keys():
    request = requests.GetStatsRequest()
    response = request_table.decode_response(request, transmit_value(STATS_ON_WIRE))
    assert response.workers[0]._asdict() == {
        "pid": 11,
        "cell_count": 12,
        "entry_count": 13,
        "restart_count": 14,
    }
    encoded = request_table.encode_response(request, response)
    assert encode_message(encoded) == encode_message(STATS_ON_WIRE)


def test_stats_attributes_and_json_keys_match_the_wire_keys():
    stats = shardivf.Stats.from_response(responses.StatsResponse.from_wire(STATS_ON_WIRE))
    expected = STATS_ON_WIRE | {
        "cell_sizes": [0, 3],
        "workers": [{"pid": 11, "cells": 12, "entries": 13, "restarts": 14}],
        "imbalance": 2.0,
    }
    assert json.loads(json.dumps(stats.to_json())) == expected
    for key in STATS_ON_WIRE.keys() - {"cell_sizes", "workers"}:
        assert getattr(stats, key) == STATS_ON_WIRE[key]


def test_curve_has_fixed_json_keys():
    columns = [[1, 2, 4], [0.5, 0.9, 1.0], [10.0, 20.0, 40.0], [0.1, 0.2, 0.4]]
    curve = shardivf.Curve(10, *map(np.array, columns))
    assert json.dumps(curve.to_json()) == (
        '{"k": 10, "nprobe": [1, 2, 4], "recall": [0.5, 0.9, 1.0], '
        '"scanned": [10.0, 20.0, 40.0], "seconds": [0.1, 0.2, 0.4], "knee": 2}'
    )


@pytest.mark.parametrize("metadata", [None, HIT_METADATA])
def test_concatenation_reverses_query_selection(metadata):
    response = SEARCH_RESPONSE._replace(metadata=metadata)
    parts = [response.select_queries(slice(0, 1)), response.select_queries(slice(1, 2))]
    assert repr(responses.concatenate_responses(parts)) == repr(response)
