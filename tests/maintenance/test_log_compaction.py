"""Log compaction and snapshots, while the index is in use."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers.datasets import make_clustered_vectors, make_collinear_vectors
from helpers.internals import get_collection
from helpers.maintenance import get_task_counts, is_maintenance_suspended
from helpers.processes import get_output, start_script, wait_until

import shardivf
from shardivf.collection.writer import BatchWriter
from shardivf.common.filesystem import Directory
from shardivf.ivf.checkpoint import load_checkpoint
from shardivf.maintenance.config import LogSizeLimit, MaintenanceConfig
from shardivf.maintenance.log_compaction import LogCompactionTask
from shardivf.maintenance.task import Priority
from shardivf.storage import log_segment
from shardivf.storage.log import LogPin
from shardivf.storage.log_replay import LogReplay
from shardivf.storage.metadata_files import load_manifest
from shardivf.storage.verification import verify_index


def get_directory_bytes(directory):
    return sum(path.stat().st_size for path in Path(directory).iterdir())


def list_segment_numbers(directory):
    return log_segment.parse_segment_numbers(os.listdir(directory))


@pytest.fixture
def eager_compaction(monkeypatch, configure_maintenance):
    monkeypatch.setattr(log_segment, "MIN_SEGMENT_BYTES", 1 << 14)
    write_stall_limit = LogSizeLimit(ratio=1.5, extra_bytes=1 << 14)
    background_limits = (LogSizeLimit(ratio=1.2, extra_bytes=2048),) * 3
    configure_maintenance(log_size_limits=(write_stall_limit, *background_limits))


def test_directory_stays_under_twice_the_data_while_every_record_is_replaced_five_times(
    index_directory, open_index
):
    rng = np.random.default_rng(0)
    vectors = make_clustered_vectors(4000, 2048)
    index = open_index(index_directory)
    index.upsert(range(4000), vectors)
    disk_sizes = []
    for _ in range(5):
        for ids in rng.permutation(4000).reshape(-1, 100):
            vectors[ids] += 1
            index.upsert(ids, vectors[ids])
        disk_sizes.append(index.stats().disk_bytes)
    extra_bytes = MaintenanceConfig().log_size_limits[Priority.WRITE_STALL].extra_bytes
    assert max(disk_sizes) < 2 * vectors.nbytes + extra_bytes
    index.optimize()
    index.close()
    assert get_directory_bytes(index_directory) < 1.5 * vectors.nbytes
    assert np.array_equal(open_index(index_directory).get(range(4000)).vectors, vectors)


def test_load_without_garbage_is_never_written_twice(index_directory, open_index, monkeypatch):
    """Between the append and the publication, the whole write looks like garbage."""
    has_compaction_started = threading.Event()
    publish_records = BatchWriter._publish_records
    run_compaction = LogCompactionTask.run

    def signal_and_compact(*arguments):
        has_compaction_started.set()
        run_compaction(*arguments)

    def publish_after_compaction_starts(*arguments):
        # The scheduler sleeps if the append takes long, so keep it polling.
        get_collection(index).maintenance.activity.record_search()
        assert has_compaction_started.wait(30)
        return publish_records(*arguments)

    monkeypatch.setattr(LogCompactionTask, "run", signal_and_compact)
    monkeypatch.setattr(BatchWriter, "_publish_records", publish_after_compaction_starts)
    index = open_index(index_directory)
    index.upsert(range(1000), make_clustered_vectors(1000, 256))
    index.optimize()
    assert list_segment_numbers(index_directory) == [0]


def test_pinned_segment_is_dropped_after_its_pin_is_released_on_an_idle_index(
    index_directory, open_index, configure_maintenance
):
    configure_maintenance(idle_after_seconds=0)
    index = open_index(index_directory)
    index.upsert(range(1000), make_clustered_vectors(1000, 256))
    pins = get_collection(index).store.log.pins
    pin = LogPin()
    pins.add(pin)
    index.delete(range(1, 1000))
    index.optimize()
    assert get_task_counts(index)["log_compaction"] > 0
    assert 0 in list_segment_numbers(index_directory)
    assert not is_maintenance_suspended(index)
    pins.discard(pin)
    wait_until(lambda: is_maintenance_suspended(index))
    assert 0 not in list_segment_numbers(index_directory)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory mappings of the process")
def test_forked_child_keeps_no_segment_open(index_directory):
    source = """
        import os, sys, psutil, shardivf
        index = shardivf.open(sys.argv[1])
        index.upsert(1, [1])
        if os.fork() == 0:
            open_files = psutil.Process().memory_maps() + psutil.Process().open_files()
            print([file.path for file in open_files if "log-0" in file.path])
    """
    assert get_output(start_script(source, index_directory)) == "[]"


def test_deletes_free_disk_space_and_an_emptied_index_keeps_its_dim_and_id_type(
    index_directory, open_index
):
    with shardivf.open(index_directory) as index:
        for numbers in np.arange(4000).reshape(8, -1).tolist():
            ids = [str(number) for number in numbers]
            metadata = [{"n": number} for number in numbers]
            index.upsert(ids, make_clustered_vectors(500, 512), metadata)
        peak_bytes = get_directory_bytes(index_directory)
        index.delete(where={"n": {"$gte": 400}})
        index.optimize()
        directory_bytes = get_directory_bytes(index_directory)
        owner_file_bytes = Path(index_directory, "owner.json").stat().st_size
        assert directory_bytes == index.stats().disk_bytes + owner_file_bytes
        assert directory_bytes < peak_bytes / 4
    with shardivf.open(index_directory) as index:
        assert index.delete(where={"n": {"$gte": 0}}) == 400
        index.optimize()
    assert sum(path.stat().st_size for path in Path(index_directory).glob("log-*")) < 65_536
    index = open_index(index_directory)
    assert index.dim == 512
    assert len(index) == 0
    with pytest.raises(shardivf.InvalidInputError, match="strings"):
        index.upsert(1, np.ones(512))


@pytest.mark.usefixtures("eager_compaction")
def test_searches_filters_and_verification_are_correct_while_records_move(
    index_directory, open_index, worker_count
):
    index = open_index(index_directory, workers=worker_count, nlist=8)
    ids = [str(number) for number in range(600)]
    _, vectors = make_collinear_vectors(600)
    metadata = [{"text": f"kept {number % 3}", "tags": [number]} for number in range(600)]
    index.upsert(ids, vectors, metadata)
    stop_event = threading.Event()

    def read_until_stopped():
        where = {"text": {"$gt": "kept 1"}}
        while not stop_event.is_set():
            hits = index.search([[0, 0]] * 2, 3, where=where, with_metadata=True)[1]
            assert hits.ids.tolist() == ["2", "5", "8"]
            assert hits.metadata[0] == {"text": "kept 2", "tags": [2]}
            assert index.count({"tags": {"$in": [1, 599]}}) == 2
            assert not verify_index(index_directory, load_checkpoint).corruption_sites

    with ThreadPoolExecutor(1) as executor:
        reader = executor.submit(read_until_stopped)
        try:
            for iteration in range(100):
                index.upsert(list("abcd"), [[-9, 9]] * 4, [{"filler": "x" * 1000}] * 4)
                fields = {"iteration": iteration} if iteration == 1 else {}
                index.set_metadata(ids[iteration], fields, merge=True)
        finally:
            stop_event.set()
    reader.result()
    index.close()
    assert min(list_segment_numbers(index_directory)) > 10
    records = open_index(index_directory).get(ids)
    assert np.array_equal(records.vectors, vectors)
    assert records.metadata[1] == {"text": "kept 1", "tags": [1], "iteration": 1}


@pytest.mark.usefixtures("no_background_maintenance")
def test_moved_records_do_not_count_as_written_since_the_checkpoint(index_directory, open_index):
    index = open_index(index_directory)
    index.upsert(range(6000), make_clustered_vectors(6000, 32))
    index.optimize()
    for _ in range(3):
        index.upsert(0, np.ones(32), {"filler": "x" * 900_000})
    index.set_metadata(0, {})
    index.optimize()
    assert 0 not in list_segment_numbers(index_directory)
    directory = Directory(index_directory)
    replay = LogReplay(directory, load_manifest(directory))
    replay.map_segments()
    source_frame_numbers = replay.read_records(0).source_frame_numbers
    assert (source_frame_numbers >= load_checkpoint(directory).frame_count).sum() <= 1
    replay.close()
    directory.close()


@pytest.mark.usefixtures("eager_compaction")
def test_snapshot_is_consistent_during_writes_and_compaction(index_directory, tmp_path, open_index):
    index = open_index(index_directory, metric="ip", recall=0.9)
    index.upsert(range(3000), np.zeros((3000, 512)))
    stop_event = threading.Event()
    committed_version = 0

    def write_until_stopped():
        nonlocal committed_version
        while not stop_event.is_set():
            index.upsert(range(0, 3000, 5), np.full((600, 512), committed_version + 1))
            committed_version += 1

    with ThreadPoolExecutor(1) as executor:
        writer = executor.submit(write_until_stopped)
        try:
            for iteration in range(4):
                wait_until(lambda iteration=iteration: committed_version > 3 * iteration)
                min_version = committed_version
                snapshot_path = tmp_path / "new" / str(iteration)
                index.snapshot(snapshot_path)
                copy = open_index(snapshot_path)
                vectors = copy.get(range(3000)).vectors
                assert (len(vectors), copy.metric, copy.stats().recall) == (3000, "ip", 0.9)
                assert vectors[::5].min() == vectors.max() >= min_version
        finally:
            stop_event.set()
    writer.result()


@pytest.mark.usefixtures("no_background_maintenance")
def test_snapshot_keeps_the_cells_and_needs_a_new_path(tmp_path, open_index):
    index = open_index()
    index.upsert(range(6000), make_clustered_vectors(6000, 8))
    index.snapshot(tmp_path / "copy")
    copy = open_index(tmp_path / "copy")
    assert np.array_equal(copy.stats().cell_sizes, index.stats().cell_sizes)
    assert (tmp_path / "copy").stat().st_mode & 0o077 == 0
    with pytest.raises(shardivf.InvalidInputError, match="already exists"):
        index.snapshot(tmp_path)
    open_index().snapshot(tmp_path / "empty")
    assert open_index(tmp_path / "empty").dim is None
