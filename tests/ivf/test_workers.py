"""Worker processes: placement, failure, replacement, resizing and cleanup."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from helpers.datasets import make_clustered_vectors, make_collinear_vectors
from helpers.processes import has_exited, wait_until

import shardivf
from shardivf.ivf.index import IvfIndex
from shardivf.ivf.shards.worker_process import WorkerProcess
from shardivf_workers.serialization import decode_message
from shardivf_workers.shard import Operation

ROW_COUNT = 10_000

# A worker that responds to pings, and exits with an error on any other request.
CRASHING_WORKER_SOURCE = """
import sys

import zmq

from shardivf_workers.serialization import decode_message, encode_message
from shardivf_workers.sockets import receive_frames, send_message

socket = zmq.Context().socket(zmq.ROUTER)
socket.bind(f"ipc://{sys.argv[-5]}")
while True:
    peer, *frames = receive_frames(socket)
    operation, _ = decode_message(frames)
    if operation != "ping":
        sys.exit("simulated crash")
    send_message(socket, encode_message(None), peer)
"""


@pytest.fixture
def sharded_index(open_index):
    """An index of `ROW_COUNT` collinear records, with two workers."""
    index = open_index(workers=2, timeout=60)
    index.upsert(*make_collinear_vectors(ROW_COUNT))
    return index


@pytest.fixture
def wrap_interpreter(tmp_path, monkeypatch):
    """Return a function that makes new workers run a shell command before the interpreter."""

    def install_wrapper(shell_command):
        wrapper_path = tmp_path / "python"
        wrapper_path.write_text(f'#!/bin/sh\n{shell_command}\nexec "{sys.executable}" "$@"\n')
        wrapper_path.chmod(0o700)
        monkeypatch.setattr(sys, "executable", str(wrapper_path))

    return install_wrapper


def get_worker_pids(index):
    return [worker.pid for worker in index.stats().workers]


def assert_search_is_complete(index, row_count=ROW_COUNT):
    """Assert that a scan of all cells returns exactly the ids from 0 to `row_count` - 1."""
    assert index.search([0, 0], 20_000, nprobe=10**6).ids.tolist() == list(range(row_count))


@pytest.mark.parametrize(
    "centroids", [None, make_collinear_vectors(12)[1] * 1000], ids=["trained", "fixed"]
)
def test_workers_hold_disjoint_balanced_shards(open_index, centroids):
    index = open_index(workers=3, centroids=centroids)
    _, vectors = make_collinear_vectors(12_000)
    # Only every third cell gets records, so round-robin placement would put all on one worker.
    vectors = vectors[np.round(vectors[:, 0] / 1000) % 3 == 0]
    index.upsert(range(len(vectors)), vectors)
    index.upsert(range(10_000, 10_000 + len(vectors)), vectors + np.float32([0, 1]))
    index.optimize()
    stats = index.stats()
    entry_counts = [worker.entries for worker in stats.workers]
    assert sum(entry_counts) == stats.count
    assert sum(worker.cells for worker in stats.workers) == stats.nlist
    assert np.ptp(entry_counts) <= stats.cell_sizes.max() + stats.nlist
    assert len({os.getpid(), *get_worker_pids(index)}) == 4


def test_search_waits_for_replacement_worker_and_is_never_partial(sharded_index):
    stop_event = threading.Event()

    def search_until_stopped():
        while not stop_event.is_set():
            assert_search_is_complete(sharded_index)

    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(search_until_stopped) for _ in range(2)]
        try:
            for shard_id in (0, 1, 0):
                pid = get_worker_pids(sharded_index)[shard_id]
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda pid=pid: pid not in get_worker_pids(sharded_index))
                assert_search_is_complete(sharded_index)
        finally:
            stop_event.set()
    for future in futures:
        future.result()
    assert [worker.restarts for worker in sharded_index.stats().workers] == [2, 1]


def test_replacement_worker_reuses_shared_memory_without_refill(sharded_index, monkeypatch):
    # Finish all maintenance, since a rebalance that the worker missed would require a refill.
    sharded_index.optimize()
    fill_posting_lists = Mock()
    monkeypatch.setattr(IvfIndex, "fill_posting_lists", fill_posting_lists)
    os.kill(get_worker_pids(sharded_index)[0], signal.SIGKILL)
    assert_search_is_complete(sharded_index)
    fill_posting_lists.assert_not_called()


def test_write_missed_by_killed_worker_is_not_lost(sharded_index, monkeypatch):
    pid = get_worker_pids(sharded_index)[0]
    send_request = WorkerProcess.send_request

    def kill_worker_during_update(process, message):
        operation, _ = decode_message([message])
        if process.pid != pid or operation != Operation.APPLY_UPDATE:
            return send_request(process, message)
        # The worker is stopped first, so that it cannot apply the update before it is killed.
        os.kill(pid, signal.SIGSTOP)
        pooled_socket = send_request(process, message)
        os.kill(pid, signal.SIGKILL)
        return pooled_socket

    # Finish all maintenance, so that the next update is that of the delete.
    sharded_index.optimize()
    monkeypatch.setattr(WorkerProcess, "send_request", kill_worker_during_update)
    assert sharded_index.delete(range(8000, ROW_COUNT)) == 2000
    assert_search_is_complete(sharded_index, 8000)
    assert sharded_index.stats().workers[0].restarts == 1


def test_hung_worker_is_replaced_and_only_short_timeout_search_fails(
    index_directory, open_index, caplog
):
    long_timeout_index = open_index(index_directory, workers=2, timeout=600)
    long_timeout_index.upsert(*make_collinear_vectors(ROW_COUNT))
    long_timeout_index.optimize()
    pid = get_worker_pids(long_timeout_index)[1]
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as executor:
        long_search = executor.submit(assert_search_is_complete, long_timeout_index)
        with pytest.raises(shardivf.UnavailableError, match=f"{pid} did not respond within 1 s"):
            assert_search_is_complete(open_index(index_directory, timeout=1))
    long_search.result()
    assert has_exited(pid)
    assert f"{pid} hung" in caplog.text


def test_crash_looping_worker_reports_stderr_and_restarts_with_backoff(
    index_directory, open_index, wrap_interpreter, tmp_path, caplog
):
    index = open_index(index_directory, workers=1, timeout=60)
    index.upsert(*make_collinear_vectors(ROW_COUNT))
    # New workers run this script for as long as it exists.
    script_path = tmp_path / "crashing_worker.py"
    script_path.write_text(CRASHING_WORKER_SOURCE)
    wrap_interpreter(f'test -e "{script_path}" && exec "{sys.executable}" "{script_path}" "$@"')
    os.kill(get_worker_pids(index)[0], signal.SIGKILL)
    wait_until(lambda: index.stats().workers[0].restarts >= 3)
    expected_message = r"(?s)exit status 1.*end of its stderr.*simulated crash"
    with pytest.raises(shardivf.UnavailableError, match=expected_message):
        assert_search_is_complete(open_index(index_directory, timeout=1))
    assert index.stats().workers[0].restarts <= 5
    assert "simulated crash" in caplog.text
    script_path.unlink()
    assert_search_is_complete(index)


def test_resize_preserves_concurrent_writes_and_searches(sharded_index):
    stop_event = threading.Event()

    def insert_and_search_until_stopped():
        row_count = ROW_COUNT
        while not stop_event.is_set():
            sharded_index.insert(row_count, [row_count, 0])
            row_count += 1
            assert_search_is_complete(sharded_index, row_count)
        return row_count

    with ThreadPoolExecutor(1) as executor:
        workload = executor.submit(insert_and_search_until_stopped)
        try:
            for new_worker_count in (0, 1):
                previous_pids = get_worker_pids(sharded_index)
                sharded_index.resize(new_worker_count)
                assert len(get_worker_pids(sharded_index)) == new_worker_count
                assert all(has_exited(pid) for pid in previous_pids)
        finally:
            stop_event.set()
    assert len(sharded_index) == workload.result()
    with pytest.raises(shardivf.InvalidInputError, match="workers"):
        sharded_index.resize(65)


def test_search_fails_only_while_worker_cannot_restart(index_directory, open_index, monkeypatch):
    index = open_index(index_directory, workers=2, timeout=60)
    index.upsert(*make_collinear_vectors(ROW_COUNT))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/usr/bin/false")
        os.kill(get_worker_pids(index)[0], signal.SIGKILL)
        expected_message = r"no worker was ready within 1 s.*exit status 1"
        with pytest.raises(shardivf.UnavailableError, match=expected_message):
            assert_search_is_complete(open_index(index_directory, timeout=1))
        index.delete(ROW_COUNT - 1)
        assert index.stats().workers[0].restarts < 10
    assert_search_is_complete(index, ROW_COUNT - 1)


def test_worker_start_failure_raises_and_unlocks_directory(
    index_directory, open_index, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/usr/bin/false")
        with pytest.raises(shardivf.UnavailableError, match="exit status 1"):
            shardivf.open(index_directory, workers=2)
    assert len(open_index(index_directory)) == 0


def test_worker_that_exits_during_open_is_replaced(open_index, wrap_interpreter):
    # Only the first worker succeeds in creating the directory, and so only that one exits.
    wrap_interpreter('mkdir "$0.once" 2>&- && exit 1')
    index = open_index(workers=1)
    index.upsert(*make_collinear_vectors(100))
    assert_search_is_complete(index, 100)
    assert index.stats().workers[0].restarts == 1


def test_workers_outlive_the_thread_that_opened_the_index(open_index):
    with ThreadPoolExecutor(1) as executor:
        index = executor.submit(open_index, workers=1).result()
    index.upsert(*make_collinear_vectors(ROW_COUNT))
    assert_search_is_complete(index)
    assert index.stats().workers[0].restarts == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory mappings")
def test_close_releases_processes_threads_descriptors_and_mappings(index_directory, worker_count):
    def get_process_resources():
        process = psutil.Process()
        return {
            "descriptor_count": process.num_fds(),
            "child_pids": {child.pid for child in process.children()},
            "threads": set(threading.enumerate()),
            "mapped_paths": [
                mapping.path
                for mapping in process.memory_maps()
                if "shardivf-lists" in mapping.path or index_directory in mapping.path
            ],
        }

    def use_and_close_index():
        with shardivf.open(index_directory, workers=worker_count) as index:
            index.upsert(range(6000), make_clustered_vectors(6000, 64))
            index.search(make_clustered_vectors(500, 64))
            index.search(make_clustered_vectors(1, 64))
        return index

    # The first use makes libraries allocate resources that they keep for the whole process.
    use_and_close_index()
    expected_resources = get_process_resources()
    # The handle stays referenced, so that garbage collection cannot be what releases them.
    closed_index = use_and_close_index()
    wait_until(lambda: get_process_resources() == expected_resources, timeout=5)
    assert closed_index.dim == 64
