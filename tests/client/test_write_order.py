"""The writes of a handle are applied in the order sent, or the earlier one is never applied."""

import asyncio
import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.datasets import make_collinear_vectors
from helpers.internals import get_collection
from helpers.processes import wait_until
from helpers.server import FaultInjectingProxy, run_server_in_thread

import shardivf
from shardivf.client.connection import Connection
from shardivf.client.write_queue import WriteQueue, WriteSlot
from shardivf.collection.queued_write import QueuedWrite
from shardivf.collection.writer import BatchWriter
from shardivf.rpc.keys import create_client_key
from shardivf.rpc.protocol import MAX_SMALL_MESSAGE_BYTES
from shardivf.server import admission_control
from shardivf.server.zmq_frontend import ZmqFrontend

# A server decodes a request of this size on a pool thread.
LARGE_BATCH = make_collinear_vectors(10_000)


@pytest.fixture
def delayed_request(monkeypatch):
    """Block the first large request before it is decoded, until `may_resume` is set."""
    events = SimpleNamespace(
        has_arrived=threading.Event(), may_resume=threading.Event(), is_finished=threading.Event()
    )
    delayed_contexts = []
    decode_request = ZmqFrontend.decode_request

    def decode_after_delay(frontend, context):
        if not delayed_contexts:
            delayed_contexts.append(context)
            events.has_arrived.set()
            events.may_resume.wait(60)
        return decode_request(frontend, context)

    def record_completion(deliver_result):
        def deliver_and_record(frontend, contexts, result):
            deliver_result(frontend, contexts, result)
            if contexts == delayed_contexts:
                events.is_finished.set()

        return deliver_and_record

    monkeypatch.setattr(ZmqFrontend, "decode_request", decode_after_delay)
    for name in ("deliver_responses", "deliver_error"):
        monkeypatch.setattr(ZmqFrontend, name, record_completion(getattr(ZmqFrontend, name)))
    yield events
    events.may_resume.set()


@pytest.fixture
def delayed_commits(monkeypatch):
    """Block every commit until `may_commit` is set, and record the size of each group."""
    commits = SimpleNamespace(may_commit=threading.Event(), group_sizes=[])
    commit_group = BatchWriter._commit_group

    def commit_after_delay(writer, group):
        commits.group_sizes.append(len(group))
        commits.may_commit.wait(60)
        commit_group(writer, group)

    monkeypatch.setattr(BatchWriter, "_commit_group", commit_after_delay)
    yield commits
    commits.may_commit.set()


def prepare_delayed_commits(index, commits):
    """Apply a first write, since an empty index commits writes one at a time, and then block."""
    commits.may_commit.set()
    index.upsert(999, [0, 0])
    commits.may_commit.clear()
    commits.group_sizes.clear()


def wait_for_queued_writes(server, commits, write_count):
    """Wait until the blocked commit and the writer's queue together have `write_count` writes."""
    writer = get_collection(server).writer
    wait_until(lambda: sum(commits.group_sizes) + writer.queued_write_count == write_count)


@pytest.mark.parametrize("later_write", ["delete of a missing record", "upsert"])
@pytest.mark.parametrize("cause", ["canceled", "timed out"])
def test_abandoned_write_is_never_applied_after_a_later_one(
    index_directory, delayed_request, monkeypatch, cause, later_write
):
    monkeypatch.setattr(ZmqFrontend, "_send_keepalives", lambda *_: None)

    async def cancel_upsert(index):
        task = asyncio.create_task(index.upsert(*LARGE_BATCH))
        await asyncio.to_thread(delayed_request.has_arrived.wait)
        task.cancel()
        await asyncio.wait([task])

    with (
        run_server_in_thread(index_directory),
        shardivf.connect(index_directory, timeout=2) as index,
    ):
        if cause == "canceled":
            asyncio.run(cancel_upsert(shardivf.aio(index)))
        else:
            with pytest.raises(shardivf.OutcomeUnknownError):
                index.upsert(*LARGE_BATCH)
        if later_write == "upsert":
            index.upsert(0, [7, 7])
            expected_vectors = [[7, 7]]
        else:
            index.delete(0)
            expected_vectors = []
        delayed_request.may_resume.set()
        assert delayed_request.is_finished.wait(30)
        assert index.get([0, 1]).vectors.tolist() == expected_vectors


def test_awaited_write_is_not_overtaken_by_a_smaller_one(index_directory, delayed_request):
    async def run_writes(index):
        results = asyncio.gather(index.upsert(*LARGE_BATCH), index.delete(0))
        await asyncio.to_thread(delayed_request.has_arrived.wait)
        assert await index.count() == 0  # A read does not wait for the writes.
        delayed_request.may_resume.set()
        return await results

    with run_server_in_thread(index_directory), shardivf.connect(index_directory) as index:
        assert asyncio.run(run_writes(shardivf.aio(index))) == [None, 1]


@pytest.mark.parametrize("scenario", ["embedded", "connected", "overloaded", "disconnected"])
def test_concurrent_awaited_writes_are_all_applied_in_order(
    index_directory, tmp_path, monkeypatch, scenario
):
    async def run_writes(index):
        calls = []
        for version in range(60):
            calls += [index.insert(0, np.full(500, version)), index.delete(0)]
        return await asyncio.gather(*calls)

    with contextlib.ExitStack() as exit_stack:
        if scenario == "embedded":
            index = exit_stack.enter_context(shardivf.open(index_directory))
        else:
            key_file = str(tmp_path / "key")
            create_client_key(index_directory, key_file, read_only=False)
            server = exit_stack.enter_context(
                run_server_in_thread(index_directory, "tcp://127.0.0.1:0")
            )
            proxy = FaultInjectingProxy(server.endpoint)
            exit_stack.callback(proxy.close)
            index = exit_stack.enter_context(shardivf.connect(proxy.endpoint, key_file=key_file))
        if scenario == "overloaded":
            monkeypatch.setattr(admission_control, "MAX_REQUESTS_PER_CONNECTION", 1)
        if scenario == "disconnected":
            proxy.responses_to_drop = 2
        assert asyncio.run(run_writes(shardivf.aio(index))) == [None, 1] * 60
        if scenario == "disconnected":
            assert proxy.responses_to_drop == 0


def test_late_write_is_rejected_after_a_restart(index_directory, monkeypatch):
    captured_messages = []
    send_message = Connection.send

    def capture_and_interrupt(connection, message):
        captured_messages.append(message)
        raise KeyboardInterrupt

    def send_captured_message(connection, message):
        send_message(connection, captured_messages[0])

    with run_server_in_thread(index_directory):
        index = shardivf.connect(index_directory)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Connection, "send", capture_and_interrupt)
            index.upsert(0, [1, 1])
        assert index.delete(0) == 0
    with (
        run_server_in_thread(index_directory),
        index,
        shardivf.connect(index_directory) as other_client,
    ):
        with (
            monkeypatch.context() as patch,
            pytest.raises(shardivf.UnavailableError, match="a later write"),
        ):
            patch.setattr(Connection, "send", send_captured_message)
            other_client.count()
        assert len(index) == 0


def test_threads_of_one_handle_share_a_commit(index_directory, delayed_commits):
    with (
        run_server_in_thread(index_directory) as server,
        shardivf.connect(index_directory) as index,
        ThreadPoolExecutor(8) as pool,
    ):
        prepare_delayed_commits(index, delayed_commits)
        futures = [pool.submit(index.upsert, record_id, [record_id, 0]) for record_id in range(8)]
        wait_for_queued_writes(server, delayed_commits, 8)
        delayed_commits.may_commit.set()
        assert [future.result() for future in futures] == [None] * 8
    assert len(delayed_commits.group_sizes) <= 2


async def test_small_writes_are_queued_without_acknowledgments_or_threads(
    index_directory, delayed_commits, monkeypatch
):
    monkeypatch.setattr(ZmqFrontend, "_acknowledge_write", lambda *_: None)
    write_count = 4 * admission_control.MAX_THREADS_PER_CONNECTION
    with (
        run_server_in_thread(index_directory) as server,
        shardivf.connect(index_directory) as index,
    ):
        prepare_delayed_commits(index, delayed_commits)
        async_index = shardivf.aio(index)
        results = asyncio.gather(*(async_index.upsert(i, [i, 0]) for i in range(write_count)))
        await asyncio.to_thread(wait_for_queued_writes, server, delayed_commits, write_count)
        delayed_commits.may_commit.set()
        assert await results == [None] * write_count
    assert len(delayed_commits.group_sizes) <= 2


async def test_shutdown_reports_applied_writes_that_still_wait_for_a_thread(
    index_directory, monkeypatch
):
    write_count = 4 * admission_control.MAX_THREADS_PER_CONNECTION
    wait_for_write = QueuedWrite.wait
    with (
        run_server_in_thread(index_directory) as server,
        shardivf.connect(index_directory) as index,
    ):

        def occupy_thread_until_shutdown(write, timeout):
            wait_until(lambda: server.dispatcher.is_closing)
            return wait_for_write(write, timeout)

        monkeypatch.setattr(QueuedWrite, "wait", occupy_thread_until_shutdown)
        async_index = shardivf.aio(index)
        results = asyncio.gather(*(async_index.upsert(i, [i, 0]) for i in range(write_count)))
        await asyncio.to_thread(wait_until, lambda: len(index) == write_count)
        server.stop()
        assert await results == [None] * write_count


def test_write_is_pipelined_only_on_its_first_attempt_and_behind_a_small_write():
    write_queue = WriteQueue()
    large_write, small_write, last_write = [WriteSlot() for _ in range(3)]
    for slot in (large_write, small_write, last_write):
        write_queue.append(slot)
    large_write.mark_sent(MAX_SMALL_MESSAGE_BYTES + 1)
    assert not small_write.may_send()
    large_write.mark_queued()
    assert small_write.may_send()
    assert not last_write.may_send()
    small_write.mark_sent(MAX_SMALL_MESSAGE_BYTES)
    assert last_write.may_send()
    last_write.mark_for_retry(is_outcome_unknown=False)
    assert not last_write.may_send()
    write_queue.remove(small_write)
    assert last_write.may_send()
    assert last_write.predecessor_offset == 2
    last_write.mark_for_retry(is_outcome_unknown=True)
    assert not last_write.may_send()
    write_queue.remove(large_write)
    assert last_write.may_send()
    assert last_write.predecessor_offset == 0


def test_blocking_write_does_not_wait_for_the_event_loop_that_it_blocks(index_directory):
    async def run_writes(index):
        task = asyncio.create_task(shardivf.aio(index).upsert(0, [1, 1]))
        await asyncio.sleep(0)  # This runs the task until it waits for its connection.
        index.upsert(0, [2, 2])
        with contextlib.suppress(shardivf.UnavailableError):
            await task

    with (
        run_server_in_thread(index_directory),
        shardivf.connect(index_directory, timeout=120) as index,
    ):
        asyncio.run(run_writes(index))
        assert index.get(0).vectors.tolist() == [[2, 2]]


def test_overtaken_write_is_not_applied_after_a_purge_and_a_restart(index_directory):
    async def run_writes(index):
        task = asyncio.create_task(shardivf.aio(index).upsert(0, [1, 1]))
        await asyncio.sleep(0)  # This runs the task until it waits for its connection.
        with run_server_in_thread(index_directory):
            index.upsert(0, [2, 2])
            index.purge()
        with run_server_in_thread(index_directory):
            with pytest.raises(shardivf.Error):
                await task
            return index.get(0).vectors.tolist()

    with run_server_in_thread(index_directory):
        index = shardivf.connect(index_directory, timeout=120)
        index.upsert(1, [0, 0])
    with index:
        assert asyncio.run(run_writes(index)) == [[2, 2]]


async def test_awaited_embedded_write_reports_success_without_an_executor(open_index):
    index = open_index()
    pool = ThreadPoolExecutor(1)
    pool.shutdown()
    asyncio.get_running_loop().set_default_executor(pool)
    await shardivf.aio(index).upsert(0, [1, 1])
    assert index.get(0).vectors.tolist() == [[1, 1]]


async def test_awaited_embedded_write_is_never_applied_after_a_later_one(open_index):
    index = open_index()
    may_start = threading.Event()
    with ThreadPoolExecutor(1, initializer=may_start.wait) as pool:
        asyncio.get_running_loop().set_default_executor(pool)
        task = asyncio.create_task(shardivf.aio(index).upsert(0, [1, 1]))
        await asyncio.sleep(0)  # This runs the task until it waits for the blocked executor.
        index.upsert(0, [2, 2])
        may_start.set()
        await task
    assert index.get(0).vectors.tolist() == [[2, 2]]


@pytest.mark.timeout(60, method="thread")
def test_timeout_expires_under_frequent_signals(index_directory, monkeypatch):
    with (
        run_server_in_thread(index_directory),
        shardivf.connect(index_directory, timeout=0.3) as index,
    ):
        monkeypatch.setattr(ZmqFrontend, "_send_reply", lambda *_: None)
        deadline = time.monotonic() + 20

        def fail_after_deadline(*_):
            assert time.monotonic() < deadline

        previous_handler = signal.signal(signal.SIGALRM, fail_after_deadline)
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
        try:
            with pytest.raises(shardivf.UnavailableError, match="did not respond"):
                index.count()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous_handler)
