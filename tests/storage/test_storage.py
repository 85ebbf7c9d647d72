"""Durability, recovery after a crash, and the directories that `open` accepts."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.datasets import make_clustered_vectors, make_collinear_vectors
from helpers.index_files import flip_bits, read_files
from helpers.processes import start_script

import shardivf
from shardivf.common.filesystem import File
from shardivf.storage import log_segment, metadata_files
from shardivf.storage.settings import Settings


def read_stored_ids(directory):
    with shardivf.open(directory) as index:
        return [record_id for batch in index.scan() for record_id in batch.ids.tolist()]


def list_segments(directory):
    return sorted(Path(directory).glob("log-*"))


@pytest.fixture
def crashed_index(index_directory, tmp_path, no_background_maintenance):
    """The path of an index that was not closed, with ids 0 to 2 in frames of 192 bytes each."""
    with shardivf.open(tmp_path / "live") as index:
        for record_id in range(3):
            index.upsert(record_id, [record_id, 1])
        shutil.copytree(tmp_path / "live", index_directory)
    assert list_segments(index_directory)[0].stat().st_size == 3 * 192
    return index_directory


@pytest.mark.parametrize("size_bytes", [384, 385, 447, 448, 520, 575])
def test_torn_last_frame_is_dropped_and_later_writes_succeed(crashed_index, size_bytes):
    os.truncate(list_segments(crashed_index)[0], size_bytes)
    with shardivf.open(crashed_index) as index:
        index.upsert(9, [9, 9])
    assert read_stored_ids(crashed_index) == [0, 1, 9]


@pytest.mark.parametrize("offset", [192, 200, 255, 256, 320, 383])
def test_corruption_before_the_last_frame_is_reported_and_no_file_changes(crashed_index, offset):
    flip_bits(list_segments(crashed_index)[0], offset, mask=1)
    original_files = read_files(crashed_index)
    with pytest.raises(shardivf.CorruptionError, match=r"log-0+ .* offset 192"):
        shardivf.open(crashed_index)
    assert read_files(crashed_index) == original_files


@pytest.mark.parametrize(
    "corrupt_file",
    [lambda path: flip_bits(path, 512, mask=1), lambda path: os.truncate(path, 384), Path.unlink],
    ids=["flipped", "truncated", "deleted"],
)
def test_loss_of_the_last_frame_is_detected_after_a_clean_close(crashed_index, corrupt_file):
    assert read_stored_ids(crashed_index) == [0, 1, 2]
    corrupt_file(list_segments(crashed_index)[0])
    with pytest.raises(shardivf.CorruptionError):
        shardivf.open(crashed_index)


def test_records_span_segments_and_a_missing_segment_is_detected(index_directory, monkeypatch):
    monkeypatch.setattr(log_segment, "MIN_SEGMENT_BYTES", 4096)
    vectors = make_clustered_vectors(100, 50)
    with shardivf.open(index_directory) as index:
        for start in range(0, 100, 10):
            index.upsert(range(start, start + 10), vectors[start : start + 10])
    with shardivf.open(index_directory) as index:
        assert np.array_equal(index.get(range(100)).vectors, vectors)
    list_segments(index_directory)[3].unlink()
    with pytest.raises(shardivf.CorruptionError, match="missing"):
        shardivf.open(index_directory)


def test_write_is_synced_before_it_is_acknowledged_or_visible(
    index_directory, open_index, monkeypatch, no_background_maintenance
):
    index = open_index(index_directory, dim=2)
    index.upsert(0, [0, 0])
    events = []
    original_write = File.write
    original_sync = File.sync

    def record_write(file, offset, data):
        events.append("write")
        original_write(file, offset, data)

    def record_sync(file):
        original_sync(file)
        events.append(f"synced with {len(index)} visible")

    with monkeypatch.context() as patch:
        patch.setattr(File, "write", record_write)
        patch.setattr(File, "sync", record_sync)
        index.upsert(1, [1, 1])
        index.delete(1)
    assert events == ["write", "synced with 1 visible", "write", "synced with 2 visible"]


@pytest.mark.parametrize(
    "failing_methods", [["write"], ["sync"], ["sync", "truncate"]], ids="+".join
)
def test_failed_write_is_never_applied_and_the_next_write_succeeds(
    index_directory, monkeypatch, failing_methods
):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with shardivf.open(index_directory) as index:
        index.upsert(1, [1, 1])
        with monkeypatch.context() as patch:
            for method_name in failing_methods:
                patch.setattr(File, method_name, raise_disk_full)
            with pytest.raises(shardivf.StorageError, match="free some space"):
                index.upsert(2, [2, 2])
        index.upsert(3, [3, 3])
        assert index.search([0, 0]).ids.tolist() == [1, 3]
    assert read_stored_ids(index_directory) == [1, 3]


@pytest.mark.parametrize(
    "corrupt_file",
    [lambda path: flip_bits(path, 5000, mask=1), lambda path: os.truncate(path, 3), Path.unlink],
    ids=["flipped", "truncated", "deleted"],
)
def test_corrupt_checkpoint_is_rebuilt(index_directory, open_index, corrupt_file):
    with shardivf.open(index_directory) as index:
        index.upsert(*make_collinear_vectors(6000))
    corrupt_file(Path(index_directory, "checkpoint"))
    index = open_index(index_directory)
    assert len(index) == 6000
    assert index.search([77, 0], 1).ids.tolist() == [77]
    assert index.stats().nlist > 100


def test_reopening_keeps_the_cells(index_directory, open_index):
    with shardivf.open(index_directory) as index:
        index.upsert(range(6000), make_clustered_vectors(6000, 8))
        index.optimize()
        centroids = index.centroids()
        cell_sizes = index.stats().cell_sizes
    index = open_index(index_directory)
    assert np.array_equal(index.centroids(), centroids)
    assert np.array_equal(index.stats().cell_sizes, cell_sizes)


def test_writes_after_the_checkpoint_survive_sigkill_in_their_new_cells(
    index_directory, open_index, worker_count
):
    source = """
        import sys, shardivf
        index = shardivf.open(sys.argv[1], workers=int(sys.argv[2]))
        index.upsert(range(10_000), [[row, 0] for row in range(10_000)])
        index.delete(range(1, 10_000, 2))
        index.upsert(0, [20_000, 0])
        print("done", flush=True)
        input()
    """
    with start_script(source, index_directory, worker_count) as process:
        process.read_line()
    assert read_stored_ids(index_directory) == list(range(0, 10_000, 2))
    hits = open_index(index_directory).search([[20_000, 0], [0, 0]], 2, nprobe=1)
    assert hits.ids.tolist() == [[0, 9998], [2, 4]]


@pytest.mark.parametrize("file_name", ["notes.txt", "settings", "manifest", "lock"])
def test_directory_with_an_unrelated_file_is_rejected_and_not_modified(tmp_path, file_name):
    (tmp_path / file_name).write_text("unrelated text, longer than a header")
    with pytest.raises(shardivf.StorageError, match=file_name):
        shardivf.open(tmp_path)
    assert list(read_files(tmp_path)) == [file_name]


def test_path_of_a_regular_file_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(shardivf.StorageError, match="Not a directory"):
        shardivf.open(tmp_path / "file")


def test_newer_format_is_rejected_and_not_modified(crashed_index, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(metadata_files, "FORMAT_VERSION", 2)
        Path(crashed_index, "settings").write_bytes(metadata_files.encode_metadata_file(Settings()))
    original_files = read_files(crashed_index)
    with pytest.raises(shardivf.StorageError, match=r"has format 2.*upgrade shardivf"):
        shardivf.open(crashed_index)
    assert read_files(crashed_index) == original_files


def test_directory_and_files_are_accessible_only_to_their_owner(index_directory, open_index):
    open_index(index_directory).upsert(1, [1])
    paths = [Path(index_directory), *Path(index_directory).iterdir()]
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}


def test_string_ids_and_latest_metadata_survive_a_crash(index_directory, tmp_path, open_index):
    _, vectors = make_collinear_vectors(4)
    with shardivf.open(tmp_path / "live") as index:
        index.upsert(list("abcd"), vectors, [{"n": row} for row in range(4)])
        index.set_metadata(["a", "b", "c"], [{"m": 1}] * 3, merge=True)
        index.upsert("b", [9, 9])
        index.delete(where={"n": {"$gte": 2}})
        index.upsert("c", [8, 8], {"new": True})
        shutil.copytree(tmp_path / "live", index_directory)
    index = open_index(index_directory)
    index.insert("e", [7, 7])
    (records,) = index.scan()
    assert records.ids.tolist() == list("abce")
    assert records.metadata == [{"n": 0, "m": 1}, {}, {"new": True}, {}]


def test_record_rewritten_without_metadata_has_none_after_reopening(index_directory, open_index):
    with shardivf.open(index_directory) as index:
        index.upsert(*make_collinear_vectors(2), [{"n": 0}, {"n": 1}])
        index.upsert(0, [5, 5])
    assert open_index(index_directory).get([0, 1]).metadata == [{}, {"n": 1}]


def test_record_larger_than_a_segment_is_stored_intact(index_directory, monkeypatch):
    monkeypatch.setattr(log_segment, "MIN_SEGMENT_BYTES", 4096)
    metadata = {"text": "x" * 20_000}
    for record_id in range(2):
        with shardivf.open(index_directory) as index:
            index.upsert(record_id, [1, 1], metadata)
            index.upsert(9, [1, 1])
            assert index.get(range(2)).metadata == [metadata] * (record_id + 1)


def test_large_metadata_values_stay_on_disk(open_index):
    index = open_index()
    metadata = [{"text": "x" * 10_000, "n": row} for row in range(1000)]
    index.upsert(*make_collinear_vectors(1000), metadata)
    assert index.count({"n": 5}) == 1
    stats = index.stats()
    assert stats.table_bytes + stats.filter_bytes + stats.memory_bytes < 200_000
    assert stats.disk_bytes > 10**7
