"""Columns of pandas, Polars and Arrow as ids and vectors."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import shardivf

VECTORS = np.arange(12, dtype=np.float32).reshape(4, 3)


def make_pandas_column(values):
    return pd.Series(values, index=[9, 8, 7, 6])


def make_arrow_backed_pandas_column(values):
    return pa.table({"a": values}).to_pandas(types_mapper=pd.ArrowDtype)["a"]


def make_sliced_chunked_array(values):
    return pa.chunked_array([values[:1] + values[:2], values[2:]]).slice(1)


COLUMN_FACTORIES = {
    "pandas": make_pandas_column,
    "pandas on Arrow": make_arrow_backed_pandas_column,
    "Polars": pl.Series,
    "Arrow": pa.array,
    "sliced chunks of Arrow": make_sliced_chunked_array,
}


@pytest.mark.parametrize("make_column", COLUMN_FACTORIES.values(), ids=COLUMN_FACTORIES)
@pytest.mark.parametrize(
    "ids", [[2**63 - 1, 5, 6, 7], ["a", "007", "é", ""]], ids=["integers", "strings"]
)
def test_columns_work_as_ids_vectors_and_queries_and_nulls_are_rejected(
    open_index, make_column, ids
):
    index = open_index()
    index.upsert(make_column(ids), make_column(VECTORS.tolist()))
    assert np.array_equal(index.get(make_column(ids)).vectors, VECTORS)
    assert index.search(make_column(VECTORS.tolist()), 1).ids[:, 0].tolist() == ids
    with pytest.raises(shardivf.InvalidInputError, match="row 2"):
        index.upsert(make_column([*ids[:2], None, ids[3]]), VECTORS)
    with pytest.raises(shardivf.InvalidInputError, match="row 2"):
        index.upsert(ids, make_column([*VECTORS[:2].tolist(), None, [1.0] * 3]))


@pytest.mark.parametrize(
    "vectors",
    [
        pd.DataFrame(VECTORS),
        pl.DataFrame(VECTORS),
        pl.Series(VECTORS),
        pa.array(list(VECTORS), pa.list_(pa.float32(), 3)),
    ],
    ids=["pandas frame", "Polars frame", "Polars array", "Arrow fixed size"],
)
def test_frames_and_fixed_size_columns_are_matrices(open_index, vectors):
    index = open_index()
    index.upsert(pd.RangeIndex(4), vectors)
    assert np.array_equal(index.get(range(4)).vectors, VECTORS)
