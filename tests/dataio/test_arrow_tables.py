"""Directories of Parquet parts, pandas's index metadata and Arrow column types."""

import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from helpers.datasets import read_file_contents

import shardivf

VECTORS = np.arange(18, dtype=np.float32).reshape(6, 3)


def read_records_by_id(path, **options):
    """Return the vector and the metadata of each record, keyed by id."""
    ids, vectors, metadata = read_file_contents(path, **options)
    return dict(zip(ids, zip(vectors, metadata, strict=True), strict=True))


def write_arrow_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


WRITERS_BY_FILE_NAME = {
    "a.parquet": pq.write_table,
    "a.feather": pyarrow.feather.write_feather,
    "a.arrows": write_arrow_stream,
}


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(100, 106, name="id"), pd.RangeIndex(6, name="id"), range(0, 12, 2)]
)
def test_partitioning_that_loses_the_ids_is_an_error(tmp_path, index):
    frame = pd.DataFrame({"vector": list(VECTORS), "part": [0, 1] * 3}, index)
    frame.to_parquet(tmp_path / "lost", partition_cols=["part"])
    for path in (tmp_path / "lost", next((tmp_path / "lost").rglob("*.parquet"))):
        with pytest.raises(shardivf.InvalidInputError, match=r"ids are lost.*index=True"):
            shardivf.read(path)
    assert read_file_contents(tmp_path / "lost", ids=False)[0] == list(range(6))
    frame.to_parquet(tmp_path / "stored", partition_cols=["part"], index=True)
    expected = {
        record_id: (VECTORS[row].tolist(), {"part": row % 2}) for row, record_id in enumerate(index)
    }
    assert read_records_by_id(tmp_path / "stored") == expected


@pytest.mark.parametrize("name", WRITERS_BY_FILE_NAME)
def test_range_index_is_used_only_if_it_matches_the_row_count(tmp_path, name):
    table = pa.table(pd.DataFrame({"vector": list(VECTORS)}, pd.RangeIndex(10, 16, name="id")))
    WRITERS_BY_FILE_NAME[name](table, tmp_path / name)
    assert read_file_contents(tmp_path / name)[0] == list(range(10, 16))
    for stale_table in (table.slice(2), pa.concat_tables([table, table])):
        WRITERS_BY_FILE_NAME[name](stale_table, tmp_path / name)
        with pytest.raises(shardivf.InvalidInputError, match="ids are lost"):
            shardivf.read(tmp_path / name)


def test_partition_columns_become_typed_metadata(tmp_path):
    fields = {
        "tenant_id": [1, 2],
        "zip": ["10115", "80331"],
        "path": ["a/b c", None],
        "_ok": [True, False],
    }
    frame = pd.DataFrame({"vector": list(VECTORS[:2])} | fields)
    frame.to_parquet(tmp_path, partition_cols=list(fields))
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.md").write_text("text")
    expected = [
        {"tenant_id": 1, "zip": "10115", "path": "a/b c", "_ok": True},
        {"tenant_id": 2, "zip": "80331", "_ok": False},
    ]
    assert read_file_contents(tmp_path) == ([0, 1], VECTORS[:2].tolist(), expected)
    assert read_file_contents(min(tmp_path.rglob("*.parquet")))[2] == expected[:1]
    assert read_file_contents(tmp_path, ids="tenant_id", skip=1)[0] == [2]


def test_polars_partitions_are_read(tmp_path):
    frame = pl.DataFrame({"id": range(6), "vector": VECTORS, "code": ["007", "12"] * 3})
    frame.write_parquet(tmp_path / "a.parquet", partition_by="code")
    expected = {row: (VECTORS[row].tolist(), {"code": frame["code"][row]}) for row in range(6)}
    assert read_records_by_id(tmp_path / "a.parquet") == expected


def test_parts_are_matched_by_column_name_in_natural_order(tmp_path):
    pq.write_table(pa.table({"doc_id": [1], "vector": [VECTORS[0]]}), tmp_path / "part-2")
    pq.write_table(
        pa.table({"n": [5], "vector": [VECTORS[1].tolist()], "doc_id": [1]}),
        tmp_path / "part-10.parquet",
    )
    assert read_file_contents(tmp_path) == (
        [0, 1],
        VECTORS[:2].tolist(),
        [{"doc_id": 1}, {"doc_id": 1, "n": 5}],
    )
    pq.write_table(pa.table({"vector": [VECTORS[0], VECTORS[0, :2]]}), tmp_path / "part-11.parquet")
    with pytest.raises(
        shardivf.InvalidInputError, match=r"part-11\.parquet, row 1: .*2 dimensions"
    ):
        read_file_contents(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("_SUCCESS", "no Parquet files"),
        ("b.parquet", "b.parquet cannot be read"),
        ("b.csv", "b.csv is not a Parquet file"),
        ("_delta_log", "deleted rows"),
    ],
)
def test_directory_that_cannot_be_read_completely_is_an_error(tmp_path, name, message):
    (tmp_path / name).touch()
    with pytest.raises(shardivf.InvalidInputError, match=message):
        shardivf.read(tmp_path)


@pytest.mark.parametrize("name", WRITERS_BY_FILE_NAME)
@pytest.mark.parametrize("shape", [(3,), (1, 3)])
def test_fixed_shape_tensors_are_vectors(tmp_path, name, shape):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS.reshape(6, *shape))
    WRITERS_BY_FILE_NAME[name](pa.table({"embedding": tensors}), tmp_path / name)
    assert read_file_contents(tmp_path / name)[1] == VECTORS.tolist()


def test_typed_values_are_converted_like_python_values(tmp_path):
    columns = {
        "uuid": pa.array([uuid.UUID(int=7).bytes], pa.uuid()),
        "vector": [VECTORS[0]],
        "at": pa.array([0], pa.timestamp("ms", "America/New_York")),
        "naive": pa.array([1], pa.timestamp("ns")),
        "score": pa.array([0.1], pa.float32()),
        "nested": pa.array([{"score": 0.1}], pa.struct({"score": pa.float32()})),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    expected = {
        "at": "1970-01-01T00:00:00+00:00",
        "naive": "1970-01-01T00:00:00.000000001",
        "score": 0.1,
        "nested": {"score": 0.1},
    }
    assert read_records_by_id(tmp_path / "a.parquet") == {
        str(uuid.UUID(int=7)): (VECTORS[0].tolist(), expected)
    }


@pytest.mark.parametrize("column_name", ["day", "id"])
@pytest.mark.parametrize(
    "dates",
    [
        pa.array([0, 2**31 - 1], pa.date32()),
        pa.array([0, -(10**15)], pa.timestamp("ms")),
        pa.array([0, 2**63 - 1], pa.timestamp("us", "UTC")),
        pa.array([[0], [10**7]], pa.list_(pa.date32())),
    ],
)
def test_out_of_range_date_is_reported_with_its_row(tmp_path, dates, column_name):
    pq.write_table(
        pa.table({"vector": list(VECTORS[:2]), column_name: dates}), tmp_path / "a.parquet"
    )
    with pytest.raises(shardivf.InvalidInputError, match=r"row 1: .*years 1 to 9999"):
        read_file_contents(tmp_path / "a.parquet")


def test_vector_column_of_an_unsupported_type_is_an_error(tmp_path):
    pq.write_table(pa.table({"v": [{"a": 1}]}), tmp_path / "a.parquet")
    with pytest.raises(shardivf.InvalidInputError, match="type that cannot be converted"):
        read_file_contents(tmp_path / "a.parquet", vectors="v")


def test_ids_array_of_the_wrong_length_is_an_error(tmp_path):
    np.savez(tmp_path / "a.npz", ids=np.arange(5), vectors=VECTORS)
    with pytest.raises(shardivf.InvalidInputError, match="'ids' has the shape"):
        shardivf.read(tmp_path / "a.npz")
