"""`shardivf.open`: options, the directory lock, shared handles, scripts, fork and timeouts."""

import gc
import itertools
import math
import os
import pickle
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.datasets import make_clustered_vectors, make_collinear_vectors
from helpers.processes import PythonProcess, get_output, has_exited, start_script, wait_until

import shardivf
from shardivf.common.filesystem import File
from shardivf.ivf import cost_model, kmeans, rebalance_policy
from shardivf.model.options import get_usable_cpu_count

# Opens an index, prints its workers' pids, and keeps it open until standard input ends.
OWNER_SCRIPT = """
    import sys, shardivf
    index = shardivf.open(sys.argv[1] or None, workers=int(sys.argv[2]))
    index.upsert(1, [1, 2])
    print("pids", *(worker.pid for worker in index.stats().workers), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=[False, True], ids=["closed", "still open"])
def reopen_index(request, index_directory, open_index):
    """A function that opens the index again, either after closing a handle or alongside it."""
    is_still_open = request.param

    def reopen(index, **options):
        if not is_still_open:
            index.close()
        return open_index(index_directory, **options)

    return reopen


def test_conflicting_dim_or_metric_is_rejected_with_both_values(
    index_directory, open_index, reopen_index
):
    index = open_index(index_directory, metric="ip")
    index.upsert(1, [1, 2])
    with pytest.raises(shardivf.InvalidInputError, match=r"dim=3 .* dim=2"):
        reopen_index(index, dim=3)
    with pytest.raises(shardivf.InvalidInputError, match=r"metric='l2' .* metric='ip'"):
        reopen_index(index, metric="l2")
    assert open_index(index_directory).dim == 2
    assert open_index(index_directory, dim=2).metric == "ip"


def test_nlist_centroids_and_workers_take_effect_on_reopening(
    index_directory, open_index, reopen_index
):
    index = open_index(index_directory)
    index.upsert(*make_collinear_vectors(500))
    centroids = make_collinear_vectors(5)[1] * 100
    for options, expected_nlist in [
        ({"nlist": 20}, 20),
        ({}, 20),
        ({"centroids": centroids}, 5),
        ({"workers": 2}, 5),
        ({"nlist": 9}, 9),
    ]:
        index = reopen_index(index, **options)
        assert index.stats().nlist == expected_nlist
        if expected_nlist == len(centroids):
            assert np.array_equal(index.centroids(), centroids)
        if "workers" in options:
            assert len(index.stats().workers) == 2
        assert index.search([0, 0], 500).ids.tolist() == list(range(500))


def test_copies_and_recall_take_effect_on_reopening_and_persist(
    index_directory, open_index, reopen_index
):
    index = open_index(index_directory)
    index.upsert(range(6000), make_clustered_vectors(6000, 24, cluster_count=1))
    for options, expected_copies, expected_recall in [
        ({"copies": 3}, 3, 0.95),
        ({"recall": 0.8}, 3, 0.8),
        ({"copies": 2}, 2, 0.8),
    ]:
        index = reopen_index(index, **options)
        stats = index.stats()
        assert stats.copies == expected_copies
        assert stats.cell_sizes.sum() == 6000 * expected_copies
        assert stats.recall == expected_recall
        assert expected_recall <= stats.estimated_recall < expected_recall + 0.04


def test_copies_option_applies_when_maintenance_chose_the_same_value_but_has_not_reassigned(
    index_directory, open_index, reopen_index, monkeypatch
):
    monkeypatch.setattr(cost_model, "choose_copies", lambda *_: 3)
    monkeypatch.setattr(rebalance_policy, "plan_optional_rebalance", lambda *_: None)
    monkeypatch.setattr(rebalance_policy, "plan_reassignment", lambda *_: None)
    index = open_index(index_directory)
    index.upsert(range(6000), make_clustered_vectors(6000, 24, cluster_count=1))
    index.optimize()
    assert index.stats().copies == 3
    assert index.stats().cell_sizes.sum() == 6000
    assert reopen_index(index, copies=3).stats().cell_sizes.sum() == 18_000


def test_handles_in_one_process_share_the_index_until_the_last_closes(
    index_directory, tmp_path, worker_count
):
    first_handle = shardivf.open(index_directory, workers=worker_count)
    (tmp_path / "alias").symlink_to(index_directory)
    second_handle = shardivf.open(tmp_path / "alias", workers=worker_count)
    first_handle.upsert(1, [1])
    first_handle.close()
    first_handle.close()
    with pytest.raises(shardivf.UnavailableError, match="closed"):
        len(first_handle)
    assert second_handle.search([0]).ids.tolist() == [1]
    second_handle.close()
    source = "import shardivf, sys; print(len(shardivf.open(sys.argv[1])))"
    assert get_output(start_script(source, index_directory)) == "1"


def test_opening_a_directory_deleted_under_an_open_handle_creates_a_new_index(
    index_directory, open_index
):
    old_index = open_index(index_directory)
    old_index.upsert(1, [1])
    shutil.rmtree(index_directory)
    with shardivf.open(index_directory) as new_index:
        new_index.upsert(2, [1, 2])
        old_index.close()
    assert open_index(index_directory).search([0, 0]).ids.tolist() == [2]


def test_garbage_collected_handle_closes_the_index(index_directory):
    (worker,) = shardivf.open(index_directory, workers=1).stats().workers
    gc.collect()
    wait_until(lambda: has_exited(worker.pid) and "owner.json" not in os.listdir(index_directory))


def test_error_in_another_process_names_the_owner_and_suggests_a_server(index_directory):
    with start_script(OWNER_SCRIPT, index_directory, 0) as owner:
        owner.read_line()
        message = f"process {owner.pid}.*`shardivf serve "
        with pytest.raises(shardivf.UnavailableError, match=message):
            shardivf.open(index_directory)
        with pytest.raises(shardivf.UnavailableError, match="no server is serving"):
            shardivf.connect(index_directory, timeout=0.2)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("is_persistent", [True, False])
def test_workers_and_temporary_files_do_not_outlive_the_owner_process(
    index_directory, short_temporary_directory, signal_number, is_persistent
):
    path = index_directory if is_persistent else ""
    environment = os.environ | {"TMPDIR": str(short_temporary_directory)}
    with start_script(OWNER_SCRIPT, path, 2, env=environment, start_new_session=True) as owner:
        worker_pids = [int(pid) for pid in owner.read_line().split()[1:]]
        os.killpg(owner.pid, signal_number)
        owner.wait(30)
        wait_until(lambda: all(map(has_exited, worker_pids)))
    assert len(worker_pids) == 2
    assert list(short_temporary_directory.iterdir()) == []


@pytest.mark.parametrize("script_argument", ["main.py", "-"], ids=["file", "standard input"])
def test_script_without_a_main_guard_works_next_to_a_module_named_workers(
    tmp_path, script_argument
):
    source = (
        "import shardivf\n"
        "index = shardivf.open('db', workers=2)\n"
        "index.upsert(7, [1])\n"
        "print(index.search([0]).ids)\n"
    )
    (tmp_path / "main.py").write_text(source)
    (tmp_path / "workers.py").write_text("raise SystemExit('the wrong module')")
    assert get_output(PythonProcess(script_argument, cwd=tmp_path), source) == "[7]"


def test_embedded_handle_raises_in_a_forked_child_and_keeps_working_in_the_parent(
    index_directory, worker_count
):
    source = """
        import os, sys, shardivf
        index = shardivf.open(sys.argv[1], workers=int(sys.argv[2]))
        index.upsert(1, [1])
        index.search([0])
        if os.fork() == 0:
            for call in (
                lambda: index.search([0]),
                lambda: index.delete(1),
                lambda: shardivf.open(sys.argv[1]),
            ):
                try:
                    call()
                except shardivf.UnavailableError as error:
                    print("fork" in str(error), end=" ")
            index.close()
            sys.exit()
        print(os.wait()[1], end=" ")
        index.upsert(3, [3])
        print(index.search([0]).ids, sum(worker.restarts for worker in index.stats().workers))
    """
    output = get_output(start_script(source, index_directory, worker_count))
    assert output == "True True False 0 [1 3] 0"


def test_forked_child_keeps_neither_the_lock_nor_the_workers_of_a_killed_parent(
    index_directory, open_index
):
    source = """
        import os, sys, shardivf
        index = shardivf.open(sys.argv[1], workers=1)
        index.upsert(1, [1])
        worker_pid = index.stats().workers[0].pid
        if os.fork() == 0:
            print(worker_pid, flush=True)
        sys.stdin.read()
    """
    with start_script(source, index_directory) as parent:
        worker_pid = int(parent.read_line())
        parent.kill()
        parent.wait()
        wait_until(lambda: has_exited(worker_pid))
        assert len(open_index(index_directory)) == 1


def test_index_is_closed_at_exit_after_the_applications_exit_hooks(index_directory):
    source = """
        import atexit, sys, shardivf
        atexit.register(lambda: print(len(index)))
        index = shardivf.open(sys.argv[1])
        index.upsert(1, [1])
    """
    assert get_output(start_script(source, index_directory)) == "1"
    assert "owner.json" not in os.listdir(index_directory)


def test_embedded_handle_cannot_be_pickled(open_index):
    with pytest.raises(shardivf.InvalidInputError, match=r"shardivf\.connect"):
        pickle.dumps(open_index())


@pytest.mark.parametrize("thread_count", [1, 3, None])
def test_threads_option_sets_the_size_of_the_thread_pool(open_index, thread_count):
    initial_threads = set(threading.enumerate())
    index = open_index(threads=thread_count)
    index.upsert(range(20_000), make_clustered_vectors(20_000, 8))
    index.search(make_clustered_vectors(4000, 8))
    new_threads = set(threading.enumerate()) - initial_threads
    pool_threads = [thread for thread in new_threads if thread.name == "shardivf-pool"]
    # The calling thread takes part in the work.
    assert len(pool_threads) + 1 == (thread_count or get_usable_cpu_count())


def test_call_that_makes_progress_can_outlast_the_timeout(
    open_index, no_background_maintenance, monkeypatch
):
    timeout = 1.5
    update_centroids = kmeans.update_centroids
    iteration_times = []

    def update_until_twice_the_timeout(*args):
        iteration_times.append(time.monotonic())
        if iteration_times[-1] - iteration_times[0] > 2 * timeout:
            monkeypatch.setattr(kmeans, "CONVERGENCE_TOLERANCE", 1)
        return update_centroids(*args)

    # k-means iterates until the wrapper lets it converge, so training is slow but never stalls.
    monkeypatch.setattr(kmeans, "MAX_ITERATION_COUNT", 10**9)
    monkeypatch.setattr(kmeans, "CONVERGENCE_TOLERANCE", -math.inf)
    monkeypatch.setattr(kmeans, "update_centroids", update_until_twice_the_timeout)
    index = open_index(timeout=timeout, nlist=10)
    call_durations = []
    for call in (
        lambda: index.upsert(*make_collinear_vectors(100)),
        lambda: index.upsert(range(100, 150), make_collinear_vectors(50)[1]),
        index.optimize,
    ):
        start_time = time.monotonic()
        call()
        call_durations.append(time.monotonic() - start_time)
    assert max(call_durations) > 2 * timeout
    assert index.stats().nlist == 10


def test_blocked_fsync_gives_an_unknown_outcome_and_cancels_the_queued_writes(
    index_directory, open_index, monkeypatch
):
    index = open_index(index_directory, timeout=0.5)
    sync_started = threading.Event()
    sync_released = threading.Event()

    def block_sync(_file):
        sync_started.set()
        sync_released.wait()

    monkeypatch.setattr(File, "sync", block_sync)
    try:
        with ThreadPoolExecutor(1) as executor:
            blocked_write = executor.submit(index.upsert, 1, [1])
            assert sync_started.wait(30)
            with pytest.raises(shardivf.UnavailableError, match="nothing was written"):
                index.upsert(2, [2])
            assert isinstance(blocked_write.exception(), shardivf.OutcomeUnknownError)
            assert len(index) == 0
    finally:
        sync_released.set()
    open_index(index_directory).upsert(3, [3])
    assert index.search([0]).ids.tolist() == [1, 3]


def test_close_ends_the_calls_of_other_threads_and_keeps_acknowledged_writes(
    index_directory, open_index, worker_count
):
    index = open_index(index_directory, workers=worker_count)
    acknowledged_batches = []

    def write_until_closed():
        for first_id in itertools.count(step=500):
            index.upsert(range(first_id, first_id + 500), make_clustered_vectors(500, 8))
            acknowledged_batches.append(first_id)

    def search_until_closed():
        while True:
            index.search(np.ones((50, 8)))

    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(write_until_closed), executor.submit(search_until_closed)]
        try:
            wait_until(lambda: len(acknowledged_batches) > 15)
        finally:
            index.close()
    for future in futures:
        with pytest.raises(shardivf.UnavailableError, match="closed"):
            future.result()
    assert len(open_index(index_directory)) == 500 * len(acknowledged_batches)
