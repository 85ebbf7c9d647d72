"""The cache of validated filters never changes what `pack_filter` returns or rejects."""

import datetime
import enum
import functools

import msgpack
import numpy as np
import pytest

import shardivf
from shardivf.model.filter_validation import pack_filter

Color = enum.StrEnum("Color", ["RED"])


def get_operand(where):
    return msgpack.unpackb(pack_filter(where))["x"]["$eq"]


def test_equal_operands_of_different_types_stay_distinct():
    operands = [1, 1.0, True, "1", 0, 0.0, -0.0, False, None] * 2
    assert repr([get_operand({"x": operand}) for operand in operands]) == repr(operands)


@pytest.mark.parametrize(
    ("operand", "expected"),
    [
        (np.int64(1), 1),
        (np.float32(0.1), 0.1),
        (np.float64(0.5), 0.5),
        (np.True_, True),
        (np.str_("a"), "a"),
        (Color.RED, "red"),
        (datetime.date(2026, 3, 2), "2026-03-02"),
    ],
    ids=repr,
)
def test_operand_of_a_non_builtin_type_is_converted_on_every_call(operand, expected):
    for _ in range(2):
        assert repr(get_operand({"x": operand})) == repr(expected)


@pytest.mark.parametrize(
    ("valid_filter", "invalid_filter"),
    [
        ({"x": {"$exists": True}}, {"x": {"$exists": 1}}),
        ({"x": {"$gt": 1}}, {"x": {"$gt": True}}),
        ({"x": np.uint8(1)}, {"x": b"\x01"}),
        ({"x": {"$in": np.uint8([1])}}, {"x": {"$in": b"\x01"}}),
        ({"$or": [{"x": 1}]}, {"$or": {"x": 1}}),
    ],
)
def test_valid_filter_does_not_admit_a_similar_invalid_filter(valid_filter, invalid_filter):
    for _ in range(2):
        pack_filter(valid_filter)
        with pytest.raises(shardivf.InvalidInputError, match=r"^replace_where\["):
            pack_filter(invalid_filter, "replace_where")


def test_filter_is_validated_again_after_the_caller_mutates_it():
    where = {"x": {"$in": [1]}}
    pack_filter(where)
    where["x"]["$in"].append(2)
    assert msgpack.unpackb(pack_filter(where)) == {"x": {"$in": [1, 2]}}


def test_repeated_filter_is_packed_only_once():
    packed_filters = [pack_filter({"x": {"$in": [1, 2]}}) for _ in range(2)]
    assert packed_filters[0] is packed_filters[1]


def test_small_filter_with_shared_or_cyclic_references_is_rejected_without_expansion():
    shared = functools.reduce(lambda where, _: {"$or": [where] * 8}, range(20), {"x": 1})
    with pytest.raises(shardivf.InvalidInputError, match="2,048 conditions"):
        pack_filter(shared)
    cyclic = {}
    cyclic["$not"] = cyclic
    with pytest.raises(shardivf.InvalidInputError, match="nested more than 32"):
        pack_filter(cyclic)
