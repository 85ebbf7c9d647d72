"""Reading of each binary format, in one batch and in several, and rejection of invalid files."""

import datetime
import decimal
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from helpers.datasets import read_file_contents

import shardivf
from shardivf.dataio import source

VECTORS = (np.arange(35).reshape(7, 5) * 3).astype(np.float32)
STRING_IDS = ["007", "é", "c", "d", "e", "f", "g"]
THIRD_PARTY_SAMPLE_DIRECTORY = Path(__file__).parents[3] / "shared/samples"
FORMAT_MISMATCH_MESSAGE = "does not match the file extension"


def write_vecs(path, dtype):
    prefix = np.int32(VECTORS.shape[1]).tobytes()
    path.write_bytes(b"".join(prefix + row.astype(dtype).tobytes() for row in VECTORS))


def write_bin(path, dtype):
    path.write_bytes(np.uint32(VECTORS.shape).tobytes() + VECTORS.astype(dtype).tobytes())


def write_hdf5(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update({"train": VECTORS, "test": -VECTORS[:2], "neighbors": np.zeros((2, 3), int)})
        file.attrs["distance"] = "angular"


def write_npy(path, array):
    # Given a path, `np.save` would append .npy to an uppercase extension.
    with path.open("wb") as file:
        np.save(file, array)


def write_truncated_npy(path):
    write_npy(path, VECTORS)
    path.write_bytes(path.read_bytes()[:-30])


def write_parquet_column(path, values):
    pq.write_table(pa.table({"v": values}), path)


def write_feather(path):
    pyarrow.feather.write_feather(pa.table({"v": list(VECTORS.astype(np.int32))}), path)


def write_arrow_stream(path):
    table = pa.table({"emb": list(VECTORS)})
    with pa.ipc.new_stream(str(path), table.schema) as stream:
        stream.write_table(table, max_chunksize=3)


# Each function writes VECTORS, without ids, to the path that it receives.
WRITERS_BY_FILE_NAME = {
    "a.npy": partial(write_npy, array=VECTORS),
    "Großes É.NPY": partial(write_npy, array=np.asfortranarray(VECTORS, ">f8")),
    "a.npz": lambda path: np.savez_compressed(path, VECTORS.astype(np.float16)),
    "a.fvecs": partial(write_vecs, dtype="<f4"),
    "a.ivecs": partial(write_vecs, dtype="<i4"),
    "a.bvecs": partial(write_vecs, dtype="u1"),
    "a.fbin": partial(write_bin, dtype="<f4"),
    "a.u8bin": partial(write_bin, dtype="u1"),
    "a.i8bin": partial(write_bin, dtype="i1"),
    "a.hdf5": write_hdf5,
    "a.parquet": pd.DataFrame(VECTORS).rename(columns=str).to_parquet,
    "polars.parquet": lambda path: pl.DataFrame({"Embedding": VECTORS}).write_parquet(path),
    "text.parquet": partial(write_parquet_column, values=[str(row) for row in VECTORS.tolist()]),
    "a.feather": write_feather,
    "a.arrows": write_arrow_stream,
}


@pytest.mark.parametrize("name", WRITERS_BY_FILE_NAME)
def test_format_yields_rows_in_order_for_any_batch_size(tmp_path, monkeypatch, name):
    path = tmp_path / name
    WRITERS_BY_FILE_NAME[name](path)
    assert read_file_contents(path) == (list(range(7)), VECTORS.tolist(), [{}] * 7)

    monkeypatch.setattr(source, "BATCH_BYTES", 60)
    assert len(list(shardivf.read(path))) > 1
    contents = read_file_contents(path, first_id=100, skip=4)
    assert contents == ([104, 105, 106], VECTORS[4:].tolist(), [{}] * 3)


def test_hdf5_file_supplies_queries_and_a_metric(tmp_path):
    path = tmp_path / "a.h5"
    write_hdf5(path)
    expected_queries = (-VECTORS[:2]).tolist()
    assert read_file_contents(path, queries=True)[1] == expected_queries
    assert read_file_contents(path, vectors="TEST")[1] == expected_queries
    with shardivf.read(path) as reader:
        assert (reader.metric, reader.total, reader.has_ids) == ("cosine", 7, False)


def test_npz_file_supplies_ids_and_requires_a_choice_among_matrices(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, ids=STRING_IDS, one=VECTORS, other=-VECTORS)
    assert read_file_contents(path, vectors="other")[:2] == (STRING_IDS, (-VECTORS).tolist())
    with pytest.raises(shardivf.InvalidInputError, match=r"'one', 'other'.*--vectors"):
        shardivf.read(path)


def test_remaining_parquet_columns_become_metadata(tmp_path):
    columns = {
        "Doc ID": STRING_IDS[:2],
        "year": [1999, None],
        "tags": [["a"], []],
        "pages": [[1, 2], [3]],
        "embedding": list(VECTORS[:2].astype(np.float64)),
        "day": [datetime.date(2024, 3, 1), None],
        "price": [decimal.Decimal("1.50"), decimal.Decimal(2)],
        "score": [float("nan"), 0.5],
        "metadata": [{"author": "x"}, None],
    }
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table(columns), path)
    expected_metadata = [
        {
            "year": 1999,
            "tags": ["a"],
            "pages": [1, 2],
            "day": "2024-03-01",
            "price": 1.5,
            "author": "x",
        },
        {"tags": [], "pages": [3], "price": 2, "score": 0.5},
    ]
    assert read_file_contents(path) == (STRING_IDS[:2], VECTORS[:2].tolist(), expected_metadata)


def test_pandas_range_index_supplies_the_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BATCH_BYTES", 60)
    columns = {"embedding": list(VECTORS)}
    pd.DataFrame(columns, pd.RangeIndex(100, 114, 2, name="id")).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(columns).iloc[3:].to_parquet(tmp_path / "b.parquet")
    assert read_file_contents(tmp_path / "a.parquet")[0] == list(range(100, 114, 2))
    assert read_file_contents(tmp_path / "b.parquet")[0] == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("name", "write_file", "message"),
    [
        ("a.npy", partial(write_npy, array=np.array([{}, {}])), "pickled"),
        ("a.npy", partial(write_npy, array=np.ones((2, 2, 2))), r"shape \(2, 2, 2\)"),
        (
            "a.npy",
            partial(write_npy, array=[[1, 2], [3, np.inf]]),
            "row 1: the vector contains NaN or infinity",
        ),
        ("a.npy", write_truncated_npy, "row 5: .*truncated"),
        ("a.npy", partial(Path.write_text, data="1,2,3\n4,5,6\n"), FORMAT_MISMATCH_MESSAGE),
        ("a.npz", partial(Path.write_text, data="not a zip"), FORMAT_MISMATCH_MESSAGE),
        ("a.fvecs", np.int32([1, 0, 1, 0, 2, 0]).tofile, "row 2: the vector has 2 dimensions"),
        ("a.fvecs", np.int32([2, 0, 0, 2, 0]).tofile, "row 1: .*truncated"),
        ("a.fvecs", VECTORS[1:].tofile, "the first row declares"),
        ("a.fbin", partial(write_bin, dtype="u1"), "requires 148 bytes, but the file has 43"),
        ("a.hdf5", partial(Path.write_text, data="text"), FORMAT_MISMATCH_MESSAGE),
        ("a.parquet", partial(Path.write_text, data="text"), FORMAT_MISMATCH_MESSAGE),
        (
            "a.parquet",
            partial(write_parquet_column, values=[[1.0, 2.0], None, [3.0, 4.0]]),
            "row 1: the vector is missing",
        ),
        (
            "a.parquet",
            partial(write_parquet_column, values=[[1.0, 2.0], [3.0, 4.0], [5.0]]),
            "row 2: the vector has 1 dimensions",
        ),
        (
            "a.parquet",
            partial(write_parquet_column, values=[[1.0, 2.0], [None, 4.0]]),
            "row 1: the vector contains NaN",
        ),
        ("a.xlsx", Path.touch, r"must end in one of \.npy"),
        ("a.npy", Path.mkdir, "Is a directory"),
        ("a.npy", lambda path: None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_the_file_and_the_row(tmp_path, name, write_file, message):
    if name.endswith(".hdf5"):
        pytest.importorskip("h5py")
    write_file(tmp_path / name)
    with pytest.raises(shardivf.InvalidInputError, match=rf"{name}\b.*{message}"):
        read_file_contents(tmp_path / name)


def test_missing_optional_dependency_error_has_installation_instructions(tmp_path, monkeypatch):
    path = tmp_path / "a.hdf5"
    write_hdf5(path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(shardivf.Error, match=r"pip install h5py.*`hdf5`"):
        shardivf.read(path)


def test_large_file_is_read_with_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BATCH_BYTES", 1 << 16)
    path = tmp_path / "a.npz"
    np.savez(path, np.ones((20_000, 100), np.float32))
    tracemalloc.start()
    row_count = sum(map(len, shardivf.read(path)))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert row_count == 20_000
    assert peak_bytes < 1 << 20


@pytest.mark.skipif(
    not THIRD_PARTY_SAMPLE_DIRECTORY.is_dir(),
    reason="third-party sample files are not part of this repository",
)
def test_third_party_files_are_read_or_rejected():
    pytest.importorskip("h5py")
    for pattern, row_count in {"*/*.fvecs": 100, "*/*.fbin": 256, "*/*.hdf5": 600}.items():
        path = next(THIRD_PARTY_SAMPLE_DIRECTORY.glob(pattern))
        assert sum(map(len, shardivf.read(path))) == row_count
    ids, _, _ = read_file_contents(next(THIRD_PARTY_SAMPLE_DIRECTORY.glob("graphrag/*.parquet")))
    assert {type(record_id) for record_id in ids} == {str}
    for path in THIRD_PARTY_SAMPLE_DIRECTORY.glob("parquet/*.parquet"):
        with pytest.raises(shardivf.InvalidInputError, match=r"row \d: the vector"):
            read_file_contents(path)
