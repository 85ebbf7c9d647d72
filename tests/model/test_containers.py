"""An argument is never iterated by keys, columns or characters where rows are expected."""

import collections
import types

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import shardivf

IDS = ["a", "tenant"]
VECTORS = [[1, 0], [2, 0]]
METADATA = [{"tenant": "x"}, {"tenant": "y"}]
ID_CALLS = {
    "delete": lambda index, ids: index.delete(ids),
    "delete with where": lambda index, ids: index.delete(ids, where={"tenant": "y"}),
    "delete list": lambda index, ids: index.delete([ids]),
    "get": lambda index, ids: index.get(ids),
    "upsert": lambda index, ids: index.upsert(ids, [[9, 9]]),
    "insert": lambda index, ids: index.insert(ids, [[9, 9]]),
    "set_metadata": lambda index, ids: index.set_metadata(ids, {}),
    "contains": lambda index, ids: ids in index,
    "search": lambda index, ids: index.search([0, 0], exclude=ids),
    "range_search": lambda index, ids: index.range_search([0, 0], 9, exclude=ids),
    "explain": lambda index, ids: index.explain([0, 0], exclude=ids),
    "first exclude row": lambda index, ids: index.search(VECTORS, exclude=[ids, ["a"]]),
    "second exclude row": lambda index, ids: index.search(VECTORS, exclude=[["a"], ids]),
}
MAPPINGS = [
    {"tenant": "x"},
    {},
    collections.UserDict(tenant="x"),
    types.MappingProxyType({"tenant": "x"}),
    collections.Counter(["tenant"]),
    pa.scalar({"tenant": "x"}),
]
TABLE_TYPES = [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch]


@pytest.fixture
def index(open_index):
    """An index whose records must be unchanged after the test."""
    index = open_index()
    index.upsert(IDS, VECTORS, METADATA)
    yield index
    (records,) = index.scan()
    assert records.ids.tolist() == IDS
    assert records.vectors.tolist() == VECTORS
    assert records.metadata == METADATA


@pytest.mark.parametrize("call", ID_CALLS.values(), ids=ID_CALLS)
def test_mapping_is_not_a_list_of_ids(index, call):
    for mapping in MAPPINGS:
        with pytest.raises(shardivf.InvalidInputError, match="where="):
            call(index, mapping)


@pytest.mark.parametrize("table_type", TABLE_TYPES)
def test_table_is_not_a_list_of_ids_metadata_or_operands(index, table_type):
    table = table_type({"tenant": ["x"]})
    for call in (index.delete, index.get, lambda ids: index.upsert(ids, [9, 9])):
        with pytest.raises(shardivf.InvalidInputError, match="one of its columns"):
            call(table)
    with pytest.raises(shardivf.InvalidInputError, match="a dict for each id"):
        index.set_metadata("a", table)
    with pytest.raises(shardivf.InvalidInputError, match="must be a list of values"):
        index.delete(where={"$id": {"$in": table}})


@pytest.mark.parametrize(
    "vector",
    [
        {0: 0.5, 1: 0.5},
        collections.UserDict({0: 0.5, 1: 0.5}),
        {3.0, 4.0},
        "12",
        b"12",
        np.ma.array([1, 2], mask=[0, 1]),
    ],
    ids=lambda vector: type(vector).__name__,
)
def test_mapping_set_text_or_masked_array_is_not_a_vector(index, vector):
    with pytest.raises(shardivf.InvalidInputError):
        index.upsert("a", vector)
    with pytest.raises(shardivf.InvalidInputError):
        index.search(vector)
    with pytest.raises(shardivf.InvalidInputError, match="row 1"):
        index.upsert(IDS, [[9, 9], vector])


def test_set_is_not_a_list_of_exclusions_for_each_query(index):
    with pytest.raises(shardivf.InvalidInputError, match="no order"):
        index.search(VECTORS, exclude={("a",), ("tenant",)})


@pytest.mark.parametrize("operands", ["xy", b"xy", bytearray(b"xy"), {"x": 1}])
def test_text_or_mapping_is_not_a_list_of_operands(index, operands):
    with pytest.raises(shardivf.InvalidInputError, match="must be a list of values"):
        index.delete(where={"tenant": {"$nin": operands}})


def test_result_object_is_not_a_list_of_ids(index):
    with pytest.raises(TypeError, match=r"read their \.ids"):
        index.delete(index.search([0, 0]))
    for result in (index.search(VECTORS), index.range_search([0, 0], 9), index.get(IDS)):
        with pytest.raises(shardivf.InvalidInputError):
            index.delete(result)


def test_arrow_list_scalar_is_a_vector_or_a_list_of_ids(index):
    column = pa.array(VECTORS)
    assert index.search(column[1], 1).ids.tolist() == ["tenant"]
    assert index.search(list(column), 1).ids.tolist() == [["a"], ["tenant"]]
    assert index.get(pa.scalar(IDS)).ids.tolist() == IDS
