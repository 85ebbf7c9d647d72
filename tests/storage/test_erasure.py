"""Users' queries never reach the disk, and `purge` erases deleted and replaced records from it."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers.datasets import compute_recall, find_nearest, make_clustered_vectors
from helpers.processes import PythonProcess, get_output, wait_until

import shardivf
from shardivf.common.filesystem import Directory
from shardivf.ivf.checkpoint import load_checkpoint


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in Path(directory).rglob("*") if path.is_file())


def make_unit_vectors(row_count, seed=0):
    vectors = make_clustered_vectors(row_count, 16, seed)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize(
    "options", [{}, {"metric": "cosine"}, {"nlist": 300}, {"workers": 2}], ids=str
)
@pytest.mark.parametrize("row_count", [300, 6000])
def test_purge_erases_deleted_and_replaced_versions(index_directory, options, row_count):
    vectors = make_unit_vectors(row_count)
    ids = [f"id-{row}-" for row in range(row_count)]
    with shardivf.open(index_directory, **options) as index:
        # The first vector becomes a centroid.
        index.upsert(ids[0], vectors[0], {"text": "text-0-"})
        index.upsert(ids, vectors, [{"text": f"text-{row}-"} for row in range(row_count)])
        index.optimize()
        index.delete(ids[:100])
        index.upsert(ids[100:110], -vectors[100:110])
        index.set_metadata(ids[110:120], [{}] * 10)
        index.purge()
        content = read_all_bytes(index_directory)
        queries = make_unit_vectors(1000, seed=1)
        exact_ids = index.search(queries, exact=True).ids
        assert compute_recall(index.search(queries).ids, exact_ids) > 0.93
    content += read_all_bytes(index_directory)
    erased_values = [record_id.encode() for record_id in ids[:100]]
    erased_values += [vector[:4].tobytes() for vector in vectors[:110]]
    erased_values += [b"text-%d-" % row for row in range(120)]
    assert [value for value in erased_values if value in content] == []
    assert b"text-120-" in content
    with shardivf.open(index_directory) as index:
        assert np.array_equal(index.get(ids[110:]).vectors, vectors[110:])
        assert len(index) == row_count - 100


@pytest.mark.parametrize(
    "options", [{}, {"workers": 1}, {"centroids": np.eye(8)}], ids=["embedded", "workers", "fixed"]
)
def test_purged_empty_index_retains_no_record_and_stays_usable(
    index_directory, open_index, options
):
    vectors = make_clustered_vectors(5000, 8)
    record_id = 0x1122334455667788
    with shardivf.open(index_directory, **options) as index:
        index.purge()
        index.upsert(record_id, vectors[0])
    index = open_index(index_directory, **options)
    index.delete(record_id)
    index.purge()
    content = read_all_bytes(index_directory)
    assert record_id.to_bytes(8, "little") not in content
    assert vectors[0].tobytes() not in content
    index.upsert(range(5000), vectors)
    expected_ids = find_nearest("l2", vectors[:200], vectors, 10)
    assert compute_recall(index.search(vectors[:200]).ids, expected_ids) > 0.93


def test_purge_finishes_during_continuous_writes(index_directory, open_index):
    index = open_index(index_directory)
    vectors = make_clustered_vectors(6000, 64)
    index.upsert(range(6000), vectors)
    index.delete(range(100))
    with ThreadPoolExecutor(1) as executor:
        purge_future = executor.submit(index.purge)

        def write_and_poll_purge():
            index.upsert(range(100, 200), vectors[100:200])
            return purge_future.done()

        wait_until(write_and_poll_purge)
    purge_future.result()
    assert vectors[0].tobytes() not in read_all_bytes(index_directory)
    assert np.array_equal(index.get(range(6000)).vectors, vectors[100:])


@pytest.mark.parametrize("is_served", [False, True])
def test_purge_command_erases_a_deleted_id(index_directory, start_server, is_served):
    with shardivf.open(index_directory) as index:
        index.upsert(["kept-id", "deleted-id"], [[0, 1], [1, 0]])
        index.delete("deleted-id")
    if is_served:
        start_server(index_directory, "--workers", 0)
    assert "Erased" in get_output(PythonProcess("-m", "shardivf", "purge", index_directory))
    content = read_all_bytes(index_directory)
    assert b"kept-id" in content
    assert b"deleted-id" not in content


def test_queries_are_stored_in_neither_the_checkpoint_nor_a_snapshot(tmp_path):
    queries = make_clustered_vectors(1000, 16, seed=1)
    with shardivf.open(tmp_path / "index") as index:
        index.upsert(range(6000), make_clustered_vectors(6000, 16))
        index.search(queries)
        index.optimize()
        index.snapshot(tmp_path / "full")
        index.delete(range(6000))
        index.snapshot(tmp_path / "empty")
    content = read_all_bytes(tmp_path)
    assert not any(query.tobytes() in content for query in queries[::20])


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_opening_erases_the_queries_that_an_earlier_release_stored(
    tmp_path, open_index, no_background_maintenance, is_corrupt
):
    path = shutil.copytree(Path(__file__).parents[1] / "formats/1/numbered", tmp_path / "index")
    with contextlib.closing(Directory(str(path))) as directory:
        stored_queries = load_checkpoint(directory).queries.tobytes()
    assert len(stored_queries) > 200
    shutil.copy(path / "checkpoint", path / "checkpoint.new")
    if is_corrupt:
        with open(path / "checkpoint", "ab") as file:
            file.write(b"x")
    assert len(open_index(path)) == 4198
    assert stored_queries not in read_all_bytes(path)


def test_snapshot_of_a_small_index_has_no_deleted_vector_as_its_centroid(
    tmp_path, open_index, no_background_maintenance
):
    index = open_index()
    vectors = make_clustered_vectors(10, 16)
    index.upsert(range(10), vectors)
    index.delete(0)
    index.snapshot(tmp_path / "copy")
    assert vectors[0].tobytes() not in read_all_bytes(tmp_path)
