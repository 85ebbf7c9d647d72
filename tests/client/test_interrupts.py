"""Interrupts, cancellation, and changes of the environment while an index is open."""

import asyncio
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from helpers.datasets import make_collinear_vectors
from helpers.processes import get_output, start_script, wait_until
from helpers.server import run_server_in_thread

import shardivf
from shardivf.collection.writer import BatchWriter
from shardivf.common.filesystem import File
from shardivf.server.search_batcher import BATCHING_THREAD_COUNT


def test_keyboard_interrupt_at_any_point_of_a_search_or_write_leaves_the_handle_usable(
    worker_count,
):
    source = """
        import random, signal, sys, numpy as np, shardivf
        vectors = np.random.default_rng(0).random((20_000, 32), np.float32)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with shardivf.open(None, workers=int(sys.argv[1]), timeout=10) as index:
            index.upsert(range(20_000), vectors)
            operations = [
                lambda: index.search(vectors[:1]),
                lambda: index.search(vectors[:51]),
                lambda: index.delete(30_000),
            ]
            for iteration in range(400):
                run_operation = operations[iteration % 3]
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                    for _ in range(200):
                        run_operation()
                except KeyboardInterrupt:
                    index.upsert(iteration, vectors[iteration])
            print(index.search(vectors[5], 1).ids[0])
    """
    with start_script(source, worker_count) as process:
        stdout, stderr = process.communicate(timeout=200)
    assert stderr == ""  # Python reports a swallowed KeyboardInterrupt here.
    assert stdout == "5\n"
    assert process.returncode == 0


def test_keyboard_interrupt_during_close_still_waits_for_the_write_in_progress(index_directory):
    source = """
        import signal, sys, threading, time, traceback, shardivf
        from shardivf.common.filesystem import File

        main_thread_id = threading.get_ident()
        is_syncing = threading.Event()
        is_interrupted = threading.Event()
        has_close_returned = threading.Event()
        is_sync_finished = threading.Event()

        def is_close_waiting_for_a_thread():
            stack = traceback.walk_stack(sys._current_frames()[main_thread_id])
            function_names = [frame.f_code.co_qualname for frame, _ in stack]
            return function_names[0] == "Condition.wait" and "SerialExecutor.stop" in function_names

        def wait_until(condition):
            while not condition():
                time.sleep(0.001)

        def interrupt_close_during_sync(file):
            if is_syncing.is_set():
                return
            is_syncing.set()
            wait_until(is_close_waiting_for_a_thread)
            signal.pthread_kill(main_thread_id, signal.SIGINT)
            is_interrupted.wait()
            wait_until(lambda: is_close_waiting_for_a_thread() or has_close_returned.is_set())
            is_sync_finished.set()

        def raise_keyboard_interrupt(*_):
            is_interrupted.set()
            raise KeyboardInterrupt

        signal.signal(signal.SIGINT, raise_keyboard_interrupt)
        index = shardivf.open(sys.argv[1])
        File.sync = interrupt_close_during_sync
        writer = threading.Thread(target=index.upsert, args=(1, [1, 2]))
        writer.start()
        is_syncing.wait()
        try:
            index.close()
        except KeyboardInterrupt:
            print(is_sync_finished.is_set())
            has_close_returned.set()
            writer.join()
            print(shardivf.open(sys.argv[1]).get(1).vectors.tolist())
    """
    assert get_output(start_script(source, index_directory)) == "True\n[[1.0, 2.0]]"


async def test_canceled_write_does_not_read_arrays_that_the_caller_has_reused(
    index_directory, open_index, monkeypatch
):
    has_started = threading.Event()
    may_commit = threading.Event()
    commit_group = BatchWriter._commit_group

    def commit_after_delay(writer, group):
        has_started.set()
        may_commit.wait(60)
        commit_group(writer, group)

    index = shardivf.aio(open_index(index_directory))
    await index.upsert(1, [1])
    monkeypatch.setattr(BatchWriter, "_commit_group", commit_after_delay)
    ids = np.array([2])
    vectors = np.array([[2]], np.float32)
    task = asyncio.create_task(index.upsert(ids, vectors))
    # The writer has started the commit, but has not yet read the arrays.
    assert await asyncio.to_thread(has_started.wait, 30)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    ids[0] = 3
    vectors[0] = np.nan
    may_commit.set()
    await index.upsert(4, [4])
    assert (await index.get(range(5))).vectors.tolist() == [[1], [2], [4]]


def test_exit_hook_of_the_user_can_still_use_the_index():
    source = """
        import atexit, shardivf
        atexit.register(lambda: print(len(index)))
        index = shardivf.open(None)
    """
    assert get_output(start_script(source)) == "0"


def test_write_to_a_deleted_directory_is_not_acknowledged(index_directory, open_index):
    index = open_index(index_directory)
    index.upsert(1, [1])
    shutil.rmtree(index_directory)
    for _ in range(2):
        with pytest.raises(shardivf.StorageError):
            index.upsert(2, [2])


def test_failed_writes_do_not_leak_address_space(index_directory, open_index, monkeypatch):
    index = open_index(index_directory)
    monkeypatch.setattr(File, "write", lambda *_: os.close(-1))  # This raises an OSError.
    initial_bytes = psutil.Process().memory_info().vms
    for _ in range(100):
        with pytest.raises(shardivf.StorageError):
            index.upsert(1, [1])
    assert psutil.Process().memory_info().vms - initial_bytes < 5e9


def test_workers_start_without_standard_input_or_a_working_directory(tmp_path):
    source = """
        import os, sys, shardivf, shardivf.client.embedded
        sys.path.append("relative")
        os.close(0)
        os.rmdir(os.getcwd())
        with shardivf.open(None, workers=1) as index:
            index.upsert(1, [1])
            print(index.search([0]).ids[0], index.stats().workers[0].restarts)
        try:
            shardivf.open("relative")
        except shardivf.InvalidInputError as error:
            print("working directory" in str(error))
    """
    working_directory = tmp_path / "removed"
    working_directory.mkdir()
    assert get_output(start_script(source, cwd=working_directory)).split() == ["1", "0", "True"]


def test_many_searching_threads_use_few_descriptors(open_index):
    index = open_index(workers=2)
    index.upsert(*make_collinear_vectors(10_000))
    initial_descriptor_count = psutil.Process().num_fds()

    def find_nearest_id(position):
        return index.search([position, 0], 1, nprobe=999).ids[0]

    with ThreadPoolExecutor(200) as pool:
        assert list(pool.map(find_nearest_id, range(1000))) == list(range(1000))
    assert psutil.Process().num_fds() - initial_descriptor_count < 100


def test_server_recreates_its_socket_after_a_cleanup_of_the_temporary_directory(
    index_directory, start_server, short_temporary_directory
):
    environment = os.environ | {"TMPDIR": str(short_temporary_directory)}
    start_server(index_directory, "--workers", 0, env=environment)
    shutil.rmtree(next(short_temporary_directory.glob("shardivf-sockets-*")))
    wait_until(lambda: any(short_temporary_directory.glob("*/server")))
    with shardivf.connect(index_directory) as index:
        assert len(index) == 0


def test_search_queued_behind_blocked_searches_keeps_its_own_timeout(index_directory):
    with (
        run_server_in_thread(index_directory, workers=1) as server,
        shardivf.connect(index_directory) as long_timeout_client,
        shardivf.connect(index_directory, timeout=0.5) as short_timeout_client,
        ThreadPoolExecutor(BATCHING_THREAD_COUNT) as pool,
    ):
        blocked_searches = []

        def is_every_search_dispatched():
            in_flight = server.frontend.admission.in_flight.copy()
            return sum(context.is_dispatched for context in in_flight) == len(blocked_searches)

        long_timeout_client.upsert(1, [1])
        worker_pid = long_timeout_client.stats().workers[0].pid
        os.kill(worker_pid, signal.SIGSTOP)
        try:
            wait_until(lambda: psutil.Process(worker_pid).status() == psutil.STATUS_STOPPED)
            # The searches start one at a time, so that each blocks another batching thread.
            for _ in range(BATCHING_THREAD_COUNT):
                blocked_searches.append(pool.submit(long_timeout_client.search, [0]))
                wait_until(is_every_search_dispatched)
            with pytest.raises(shardivf.UnavailableError, match=r"within 0\.5 s"):
                short_timeout_client.search([0])
            assert not any(search.done() for search in blocked_searches)
        finally:
            os.kill(worker_pid, signal.SIGCONT)


def test_set_of_ids_is_rejected_where_order_matters(open_index):
    with pytest.raises(shardivf.InvalidInputError, match="no order"):
        open_index().upsert({8, 1}, [[8], [1]])
