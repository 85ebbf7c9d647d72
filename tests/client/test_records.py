"""String ids, metadata and filters, through each type of handle."""

import collections
import datetime

import numpy as np
import pytest
from helpers.datasets import make_collinear_vectors
from helpers.handles import HANDLE_TYPES, open_handle

import shardivf
from shardivf.model import limits

IDS = ["a", "", "007", "7", "é", "e\u0301", "a\0", "\U0001f600" * 4096, "[red]\x1b[0m"]
METADATA = [{"doc": row // 3, "n": row} for row in range(len(IDS))]


@pytest.fixture(
    scope="module", params=[handle_type for handle_type in HANDLE_TYPES if handle_type != "aio"]
)
def handle(request, tmp_path_factory):
    with open_handle(request.param, tmp_path_factory.mktemp("records")) as handle:
        yield handle


@pytest.fixture
def index(handle):
    handle.upsert(
        IDS, make_collinear_vectors(len(IDS))[1], METADATA, replace_where={"$id": {"$exists": True}}
    )
    return handle


def read_metadata_by_id(index):
    return {
        id: metadata
        for batch in index.scan()
        for id, metadata in zip(batch.ids, batch.metadata, strict=True)
    }


def nest_value(depth, wrap, value):
    """Return the result of applying `wrap` to `value` `depth` times."""
    for _ in range(depth):
        value = wrap(value)
    return value


def test_any_string_is_an_id_in_every_method(index):
    assert index.search([0, 0], 20).ids.tolist() == IDS
    assert index.get([*IDS, "A"]).ids.tolist() == IDS
    assert index.search([[0, 0]], 3, max_distance=1).ids.tolist() == [["a", "", None]]
    assert index.range_search([3, 0], 1).ids.tolist()[0] == "7"
    assert "007" in index
    assert "07" not in index
    assert index.get(np.array(["7"])).vectors.tolist() == [[3, 0]]
    with pytest.raises(shardivf.DuplicateIdError, match="'é' in row 1"):
        index.insert(["new", "é"], [[1, 1], [2, 2]])
    index.upsert(np.str_("a"), [50, 0])
    assert index.delete(["", "", "unknown"]) == 1
    assert index.count() == 8
    assert index.search([60, 0], 1).ids.tolist() == ["a"]


def test_metadata_is_returned_unchanged(index):
    metadata = {
        "z": [1, 1.0, True, None, "1", {"in": []}],
        "": -(2**63),
        "$x": 2**64 - 1,
        "text": "ß\0" * 50_000,
    }
    index.upsert("a", [0, 0], metadata)
    hits = index.search([[0, 0]], 10, with_metadata=True)
    returned_metadata = [
        index.get("a").metadata[0],
        read_metadata_by_id(index)["a"],
        hits.metadata[0][0],
        hits[0].metadata[0],
        index.range_search([0, 0], 0, with_metadata=True)[0].metadata[0],
    ]
    assert list(map(repr, returned_metadata)) == [repr(metadata)] * 5
    assert hits.metadata[0][1:] == [*METADATA[1:], None]
    assert len(hits[0].metadata) == 9
    assert index.search([0, 0], 10, with_metadata=True).metadata == hits[0].metadata
    assert index.search([0, 0]).metadata is None
    assert index.get("a", with_metadata=False).metadata is None


def test_metadata_is_concatenated_across_requests(index):
    queries = np.tile([[0, 0], [3, 0]], (2100, 1))
    hits = index.search(queries, 1, with_metadata=True)
    assert hits.metadata == [[METADATA[0]], [METADATA[3]]] * 2100
    range_hits = index.range_search(queries[:250], 0, with_metadata=True)
    assert range_hits.metadata == [METADATA[0], METADATA[3]] * 125


def test_numpy_values_are_converted_to_builtin_types(index):
    metadata = {
        "i": np.uint8(3),
        "f": np.float32(0.5),
        "b": np.True_,
        np.str_("s"): np.str_("x"),
        "l": np.arange(2),
    }
    index.set_metadata("a", collections.OrderedDict(metadata, t=(1,)))
    expected = "[{'i': 3, 'f': 0.5, 'b': True, 's': 'x', 'l': [0, 1], 't': [1]}]"
    assert repr(index.get("a").metadata) == expected
    where = {"i": np.float16(3), "b": np.True_, "l": {"$in": np.array([1, 5])}, "s": {"$in": {"x"}}}
    assert index.count(where) == 1


def test_upsert_replaces_metadata_and_set_metadata_keeps_the_vector(index):
    index.upsert("a", [9, 9])
    assert index.set_metadata(["", "unknown", ""], [{"x": 1}, {}, {"y": 2}]) == 1
    assert index.set_metadata(["7", "7"], [{"n": None}, {"y": 2}], merge=True) == 1
    records = index.get(["a", "", "7"])
    assert records.metadata == [{}, {"y": 2}, {"doc": 1, "n": None, "y": 2}]
    assert records.vectors.tolist() == [[9, 9], [1, 0], [3, 0]]


def test_replace_where_replaces_the_chunks_of_a_document(index):
    index.upsert(["a", "b"], [[0, 0], [1, 1]], [{"doc": 0}] * 2, replace_where={"doc": 0})
    assert list(read_metadata_by_id(index)) == ["a", *IDS[3:], "b"]
    index.upsert([], [], replace_where={"doc": 1})
    assert list(read_metadata_by_id(index)) == ["a", *IDS[6:], "b"]


def test_delete_requires_a_condition_and_intersects_ids_with_the_filter(index):
    for arguments in ({}, {"where": {}}, {"ids": ["a"], "where": {}}, {"where": {"$and": [{}]}}):
        with pytest.raises(shardivf.InvalidInputError):
            index.delete(**arguments)
    assert index.delete([]) == 0
    assert index.delete([], where={"doc": 0}) == 0
    assert index.count({}) == 9
    assert index.delete(["a", "7"], where={"doc": 0}) == 1
    assert index.delete(where={"doc": 2}) == 3
    assert index.count() == 5


def test_missing_field_matches_only_negated_conditions(index):
    index.upsert(
        ["five", "zero", "none"],
        make_collinear_vectors(3)[1],
        [{"m": 5}, {"m": 0}, None],
        replace_where={"n": {"$gte": 0}},
    )
    for where, expected in (({"m": {"$gt": 0}}, ["five"]), ({"m": {"$ne": 5}}, ["zero", "none"])):
        assert index.search([0, 0], where=where).ids.tolist() == expected
        assert index.count(where) == len(expected) == index.delete(where=where)


def test_each_query_may_have_its_own_filter_and_exclusions(index):
    where = [{"doc": 1}, None, {"doc": 9}, {"doc": 1}]
    exclude = [["7"], [], ["a"], ("unknown", "é")]
    expected = [["é", "e\u0301"], ["a", ""], [None, None], ["7", "e\u0301"]]
    assert index.search(np.zeros((4, 2)), 2, where=where, exclude=exclude).ids.tolist() == expected
    hits = index.search(np.zeros((4400, 2)), 2, where=where * 1100, exclude=exclude * 1100)
    assert hits.ids.tolist() == expected * 1100
    assert index.search([[0, 0], [3, 0]], 1, exclude={"a", "7"}).ids.tolist() == [[""], ["007"]]
    range_hits = index.range_search([0, 0], 9, where={"$id": {"$gt": ""}}, exclude="007")
    assert range_hits.ids.tolist() == ["a", "7"]


def test_repr_escapes_and_abbreviates_ids_and_metadata(index):
    results = [
        index.search([8, 0], 2, with_metadata=True),
        index.search([[8, 0]]),
        index.get(IDS),
    ]
    text = "".join(map(repr, results))
    assert "'[red]\\x1b[0m'" in text
    assert "{'doc': 2, 'n': 8}" in text
    assert "\x1b" not in text
    assert "\0" not in text
    assert len(text) < 3000


@pytest.fixture(scope="module")
def unchanged_index():
    """An index with one record, which must be unchanged after the tests."""
    with shardivf.open(None) as index:
        index.upsert("only", [0, 0], {"n": 1})
        yield index
        assert read_metadata_by_id(index) == {"only": {"n": 1}}


CYCLE = []
CYCLE.append(CYCLE)
INVALID_METADATA = {
    r"row 1 of metadata must be a dict": "text",
    r"row 1 of metadata has the key 1, which is not a string": {1: 2},
    r"row 1 of metadata, at \['a'\]\[0\], has the key None": {"a": [{None: 2}]},
    r"at \['a'\], is nan": {"a": float("nan")},
    r"at \['a'\]\[1\], is inf": {"a": np.float32([1, np.inf])},
    r"at \['a'\], contains a lone surrogate": {"a": "\ud800"},
    r"row 1 of metadata contains a lone surrogate": {"\udfff": 1},
    r"at \['a'\], is 18446744073709551616, which does not fit": {"a": 2**64},
    r"of type bytes": {"a": b"x"},
    r"of type set": {"a": {1}},
    r"of type timedelta,": {"a": datetime.timedelta(1)},
    r"at \['a'\], is 10000-01-01, which is outside the years": {"a": np.datetime64("10000-01-01")},
    r"of type timedelta64": {"a": np.timedelta64(1, "ns")},
    r"nested more than 64": {"a": CYCLE},
    r"row 1 of metadata is larger than 16 MiB": {"a": "x" * (16 << 20)},
    r"is larger than 16 MiB": {"a": nest_value(4, lambda inner: [inner] * 10_000, 0)},
}


@pytest.mark.parametrize("message", INVALID_METADATA)
def test_invalid_metadata_is_rejected_with_its_path_and_nothing_is_written(
    unchanged_index, message
):
    with pytest.raises(shardivf.InvalidInputError, match=message):
        unchanged_index.upsert(["a", "b"], [[1, 1], [2, 2]], [{}, INVALID_METADATA[message]])


INVALID_FILTERS = {
    r"where must be a dict": "n > 0",
    r"where\['n'\]\['\$regex'\] is not an operator": {"n": {"$regex": "a"}},
    r"where\['\$gt'\] is not a field": {"$gt": 1},
    r"where\['\$or'\] must be a list of one or more": {"$or": []},
    r"where\['\$and'\]\[1\] must be a dict with a condition": {"$and": [{"n": 1}, {}]},
    r"where\['n'\] needs a value": {"n": {}},
    r"use \$in": {"n": [1, 2]},
    r"\['\$in'\] must be a list": {"n": {"$in": "abc"}},
    r"\['\$nin'\]\[1\] is nan": {"n": {"$nin": [1, float("nan")]}},
    r"\['\$lt'\] must be a number or a string": {"n": {"$lt": True}},
    r"\['\$exists'\] must be True or False": {"n": {"$exists": 1}},
    r"has the key 3": {3: 1},
    r"lone surrogate": {"n": "\ud800"},
    r"nested more than 32": nest_value(5000, lambda inner: {"$not": inner}, {"n": 1}),
    r"limit of 2,048 conditions": nest_value(9, lambda inner: {"$or": [inner] * 100}, {"n": 1}),
    r"limit of 1,000,000 values": {"n": {"$in": range(10**12)}},
}


@pytest.mark.parametrize("message", INVALID_FILTERS)
def test_invalid_filter_is_rejected_with_its_path(unchanged_index, message):
    for call in (
        unchanged_index.count,
        lambda where: unchanged_index.delete(where=where),
        lambda where: unchanged_index.search([0, 0], where=where),
    ):
        with pytest.raises(shardivf.InvalidInputError, match=message):
            call(INVALID_FILTERS[message])


INVALID_CALLS = {
    "row 1 must be a string": lambda index: index.upsert(["a", 1], [[1, 1], [2, 2]]),
    "row 0 contains a lone surrogate": lambda index: index.upsert("\ud800", [1, 1]),
    "longer than 4,096 characters": lambda index: index.get(["x" * 4097]),
    "row 0 is 1, but this index's ids are strings": lambda index: index.upsert(1, [1, 1]),
    "row 0 is 2, but": lambda index: index.search([0, 0], exclude=[2]),
    "'a' in row 1 repeats row 0": lambda index: index.insert(["a", "a"], [[1, 1], [2, 2]]),
    "2 ids but metadata for 1": lambda index: index.upsert(["a", "b"], [[1, 1], [2, 2]], {"n": 1}),
    "1 ids but metadata for 2": lambda index: index.set_metadata(["only"], [{}, {}]),
    "metadata must be a list": lambda index: index.set_metadata("only", None),
    "would remove every record": lambda index: index.upsert("a", [1, 1], replace_where={}),
    "2 filters, but there are 1 queries": lambda index: index.search(
        [0, 0], where=[{"n": 1}, {"n": 2}]
    ),
    r"where\[1\]\['\$x'\]": lambda index: index.search([[0, 0]] * 2, where=[None, {"$x": 2}]),
    "2 sequences of ids, but there are 1": lambda index: index.search(
        [0, 0], exclude=[["a"], ["b"]]
    ),
    r"row 1 of exclude\[0\]": lambda index: index.search([0, 0], exclude=[["a", None]]),
    "codec must be one of": lambda _: shardivf.open(None, codec="PQ8"),
    "multiple of 4": lambda _: shardivf.open(None, codec="pq", code_size=6),
    "with codec='pq'": lambda _: shardivf.open(None, code_size=8),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_is_rejected_with_a_specific_message(unchanged_index, message):
    with pytest.raises(shardivf.InvalidInputError, match=message):
        INVALID_CALLS[message](unchanged_index)


def test_first_write_sets_the_id_type_permanently(index_directory, open_index):
    with shardivf.open(index_directory) as index:
        assert len(index.get(["a"])) == 0
        assert index.delete([1]) == 0
        assert index.set_metadata("a", {}) == 0
        index.upsert(1, [1, 1])
        index.delete(1)
    with pytest.raises(shardivf.InvalidInputError, match="ids are integers"):
        open_index(index_directory).upsert("1", [1, 1])


def test_metadata_counts_toward_the_batch_limit(open_index, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BATCH_BYTES", 1000)
    index = open_index()
    metadata = [{"text": str(row) * 300} for row in range(10)]
    with pytest.raises(shardivf.InvalidInputError, match="one atomic batch, which holds 3 such"):
        index.upsert(*make_collinear_vectors(10), metadata, replace_where={"text": ""})
    index.insert(*make_collinear_vectors(10), metadata)
    assert index.set_metadata(range(10), metadata[::-1]) == 10
    assert index.get(range(10)).metadata == metadata[::-1]


def test_merge_above_the_size_limit_changes_nothing(open_index):
    index = open_index()
    long_text = "x" * (9 << 20)
    index.upsert(*make_collinear_vectors(2), [{}, {"a": long_text}])
    with pytest.raises(shardivf.InvalidInputError, match="row 1 of metadata is larger"):
        index.set_metadata([0, 1], [{"b": 1}, {"b": long_text}], merge=True)
    assert index.count({"b": {"$exists": True}}) == 0


def test_invalid_value_after_a_long_string_is_reported_instead_of_the_size(open_index):
    with pytest.raises(shardivf.InvalidInputError, match="does not fit in 64 bits"):
        open_index().upsert(1, [1], {"text": "x" * (9 << 20), "number": 2**70})
