"""Searches, writes and maintenance that run concurrently."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.concurrent_workload import (
    BACKGROUND_ROW_COUNT,
    GROUP_SIZE,
    load_initial_records,
    run_reader,
    run_writer,
)
from helpers.datasets import make_clustered_vectors, make_collinear_vectors
from helpers.internals import get_collection
from helpers.maintenance import get_task_counts
from helpers.processes import wait_until

import shardivf
from shardivf.common.filesystem import File

TIMEOUT_SECONDS = 30


@pytest.mark.usefixtures("randomized_maintenance")
@pytest.mark.parametrize("options", [{"nlist": 50}, {"copies": 2}], ids=str)
def test_readers_never_see_partial_batch_during_maintenance(open_index, worker_count, options):
    round_count = 25
    index = open_index(workers=worker_count, **options)
    load_initial_records(index)
    initial_centroids = index.centroids()
    with ThreadPoolExecutor(5) as executor:
        writers = [executor.submit(run_writer, index, group, round_count) for group in (0, 1)]
        readers = [executor.submit(run_reader, index, group, round_count) for group in (0, 1, 0)]
        assert [future.result() for future in writers + readers] == [round_count] * 5
    assert len(index) == BACKGROUND_ROW_COUNT + 2 * GROUP_SIZE
    assert not np.array_equal(index.centroids(), initial_centroids)


@pytest.mark.parametrize("is_maintenance_randomized", [False, True])
def test_searches_stay_correct_during_concurrent_deletes_and_upserts(
    open_index, worker_count, request, is_maintenance_randomized
):
    if is_maintenance_randomized:
        request.getfixturevalue("randomized_maintenance")
    ids, vectors = make_collinear_vectors(3000)
    index = open_index(workers=worker_count, nlist=64)
    index.upsert(ids, vectors)
    stop_event = threading.Event()

    def write_until_stopped():
        while not stop_event.is_set():
            index.delete(ids[500:])
            index.upsert(ids[500:], vectors[500:])

    def find_nearest_ids(nprobe):
        return [index.search(vector, 1, nprobe=nprobe).ids[0] for vector in vectors[:500]]

    with ThreadPoolExecutor(5) as executor:
        writer = executor.submit(write_until_stopped)
        try:
            assert list(executor.map(find_nearest_ids, [1, 2, 8, 64])) == [list(range(500))] * 4
        finally:
            stop_event.set()
        writer.result()


def test_one_probe_finds_each_record_of_small_index_during_rebalancing(open_index):
    ids, vectors = make_collinear_vectors(3000)
    index = open_index(nlist=64)
    for round_index in range(12):
        index.upsert(ids, vectors)
        initial_rebalance_count = get_task_counts(index)["rebalance"]
        index.delete(ids[500 + round_index :])
        deadline = time.monotonic() + TIMEOUT_SECONDS
        # Search continuously, until 20 searches have followed a rebalancing step of this round.
        search_count_after_rebalance = 0
        while search_count_after_rebalance < 20:
            assert time.monotonic() < deadline, "no rebalancing step ran"
            if get_task_counts(index)["rebalance"] > initial_rebalance_count:
                search_count_after_rebalance += 1
            assert index.search(vectors[:500], 1, nprobe=1).ids[:, 0].tolist() == list(range(500))


def test_background_compaction_frees_memory_during_searches(open_index, worker_count):
    vectors = make_clustered_vectors(100_000, 64)
    index = open_index(workers=worker_count, centroids=make_clustered_vectors(100, 64, seed=1))
    index.upsert(range(100_000), vectors)
    peak_memory_bytes = index.stats().memory_bytes
    retained_ids = np.arange(0, 100_000, 10)
    ids_to_delete = np.setdiff1d(np.arange(100_000), retained_ids)
    stop_event = threading.Event()

    def search_until_stopped():
        query_ids = retained_ids[:50]
        while not stop_event.is_set():
            hits = index.search(vectors[query_ids], 1, nprobe=3)
            assert hits.ids[:, 0].tolist() == query_ids.tolist()

    def is_compacted():
        stats = index.stats()
        return stats.tombstones < 2000 and stats.memory_bytes < 0.2 * peak_memory_bytes

    with ThreadPoolExecutor(1) as executor:
        reader = executor.submit(search_until_stopped)
        try:
            for id_batch in np.array_split(ids_to_delete, 20):
                index.delete(id_batch)
            wait_until(is_compacted)
        finally:
            stop_event.set()
        reader.result()


def test_delete_leaves_tombstone_and_is_visible_immediately(open_index, worker_count):
    index = open_index(workers=worker_count)
    index.upsert(*make_collinear_vectors(200))
    index.delete(0)
    assert index.search([0, 0], 1).ids.tolist() == [1]
    assert index.stats().tombstones == 1


def test_exactly_one_concurrent_insert_of_an_id_succeeds(index_directory, open_index):
    index = open_index(index_directory)

    def try_insert(attempt):
        try:
            index.insert(attempt // 8, [attempt])
        except shardivf.DuplicateIdError:
            return False
        return True

    with ThreadPoolExecutor(8) as executor:
        successful_attempts = np.flatnonzero(list(executor.map(try_insert, range(400))))
    assert index.get(range(50)).vectors.tolist() == successful_attempts[:, None].tolist()


@pytest.mark.usefixtures("no_background_maintenance")
def test_queued_writes_share_one_fsync_and_invalid_writes_fail_individually(
    index_directory, open_index, monkeypatch
):
    index = open_index(index_directory)
    index.upsert([100, 101], [[0], [0]])
    batch_writer = get_collection(index).writer
    synced_files = []
    resume_event = threading.Event()

    def block_sync(file):
        synced_files.append(file)
        assert resume_event.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr(File, "sync", block_sync)
    with ThreadPoolExecutor(20) as executor:
        try:
            # The first write blocks the writer thread in its fsync, so that all others are queued.
            first_upsert = executor.submit(index.upsert, 0, [0])
            wait_until(lambda: synced_files)
            upserts = [executor.submit(index.upsert, value, [value]) for value in range(1, 16)]
            wrong_dimension_upsert = executor.submit(index.upsert, 50, [1, 2])
            duplicate_insert = executor.submit(index.insert, 100, [1])
            delete = executor.submit(index.delete, 101)
            later_writes = [*upserts, wrong_dimension_upsert, duplicate_insert, delete]

            def are_all_queued_or_rejected():
                rejected_count = sum(future.done() for future in later_writes)
                return batch_writer.queued_write_count + rejected_count == len(later_writes)

            wait_until(are_all_queued_or_rejected)
        finally:
            resume_event.set()
    assert [future.result() for future in [first_upsert, *upserts]] == [None] * 16
    assert type(wrong_dimension_upsert.exception()) is shardivf.InvalidInputError
    assert type(duplicate_insert.exception()) is shardivf.DuplicateIdError
    assert delete.result() == 1
    assert len(index) == 17
    assert len(synced_files) == 2


def test_scan_yields_each_surviving_record_once_despite_interleaved_writes(open_index):
    index = open_index()
    index.upsert(*make_collinear_vectors(1000))
    scanned_ids = []
    for batch_index, batch in enumerate(index.scan(batch_size=100)):
        scanned_ids.extend(batch.ids.tolist())
        index.upsert(*make_collinear_vectors(500))
        index.delete(range(900, 1000))
        index.upsert(2000 + batch_index, [0, 0])
    assert scanned_ids == list(range(900))
