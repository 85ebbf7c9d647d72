"""A server with local clients: consistency, handle lifetimes, malformed input and shutdown."""

import asyncio
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq
from helpers.concurrent_workload import load_initial_records, run_reader, run_writer
from helpers.datasets import make_collinear_vectors
from helpers.handles import BlockingAdapter
from helpers.processes import ServerProcess, get_output, has_exited, start_script, wait_until
from helpers.server import run_server_in_thread

import shardivf
from shardivf.client.connection import Connection
from shardivf.client.remote_async import MAX_REQUESTS_IN_FLIGHT
from shardivf.common.owner_file import find_server_socket
from shardivf.model.requests import CountRequest
from shardivf.rpc import protocol
from shardivf.rpc.protocol import Envelope, ReplyStatus
from shardivf_workers.serialization import encode_message
from shardivf_workers.sockets import create_socket

ROW_COUNT = 10_000


def encode_raw_request(wire_tag, fields):
    """Return a request with a valid envelope and an arbitrary body."""
    message = encode_message((wire_tag, fields), bytes(protocol.ENVELOPE_BYTES))
    return protocol.replace_envelope(message, Envelope(request_id=1, timeout=1000))


def read_owner_file(index_directory):
    return json.loads(Path(index_directory, "owner.json").read_text())


@pytest.fixture(scope="module")
def served_directory(tmp_path_factory):
    """A served index of `ROW_COUNT` collinear vectors. Tests must restore what they change."""
    directory = str(tmp_path_factory.mktemp("served") / ("deep é" * 30))
    with ServerProcess(directory, "--workers", 2):
        with shardivf.connect(directory) as index:
            index.upsert(*make_collinear_vectors(ROW_COUNT))
        yield directory


@pytest.fixture
def client(served_directory):
    with shardivf.connect(served_directory) as index:
        yield index


def test_concurrent_client_processes_never_see_a_partial_batch(index_directory, start_server):
    start_server(index_directory, "--workers", 2, "--nlist", 50)
    with (
        shardivf.connect(index_directory) as index,
        ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool,
    ):
        load_initial_records(index)
        futures = [
            pool.submit(run_client, index, writer_index, 25)
            for run_client in (run_writer, run_reader)
            for writer_index in range(2)
        ]
        assert [future.result() for future in futures] == [25] * 4


def test_write_is_immediately_visible_to_another_client(served_directory, client):
    with shardivf.connect(served_directory) as other_client:
        for _ in range(200):
            client.upsert(50_000, [-5, 0])
            assert other_client.search([-5, 0], 1).ids.tolist() == [50_000]
            client.delete(50_000)
            assert other_client.search([-5, 0], 1).ids.tolist() == [0]


def test_threads_that_share_a_handle_receive_their_own_responses(client):
    def check_search(record_id):
        k = 1 + record_id % 2
        query_count = 1 + record_id % 3
        if record_id % 17 == 0:
            with pytest.raises(shardivf.InvalidInputError):
                client.search([1, 2, 3], k)
        hits = client.search([[record_id + 0.1, 0]] * query_count, k, recall=1)
        assert hits.ids.tolist() == [[record_id, record_id + 1][:k]] * query_count

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(check_search, range(600)))


async def test_canceling_some_of_thousands_of_tasks_does_not_affect_the_others(
    served_directory, monkeypatch
):
    server_process = psutil.Process(read_owner_file(served_directory)["pid"])
    send_message = Connection.send
    sent_messages = []

    def record_message(connection, message):
        send_message(connection, message)
        sent_messages.append(message)

    async with await shardivf.connect_async(served_directory) as index:
        await index.count()  # Completes the handshake of this event loop's connection.
        monkeypatch.setattr(Connection, "send", record_message)
        # No task can finish while the server is suspended. The cancellations therefore reach both
        # requests that are in flight and requests that are not sent yet.
        server_process.suspend()
        try:
            await asyncio.to_thread(
                wait_until, lambda: server_process.status() == psutil.STATUS_STOPPED
            )
            tasks = [asyncio.create_task(index.search([i, 0], 1, recall=1)) for i in range(3000)]
            await asyncio.to_thread(
                wait_until, lambda: len(sent_messages) == MAX_REQUESTS_IN_FLIGHT
            )
            canceled_tasks = tasks[::3]
            for task in canceled_tasks:
                task.cancel()
            await asyncio.wait(canceled_tasks)
        finally:
            server_process.resume()
        assert all(task.cancelled() for task in canceled_tasks)
        expected_ids = [i for i in range(3000) if i % 3]
        results = await asyncio.gather(*(tasks[i] for i in expected_ids))
        assert [hits.ids[0] for hits in results] == expected_ids
        assert len(sent_messages) > len(expected_ids)  # Some canceled requests had been sent.
    with pytest.raises(shardivf.UnavailableError, match="closed"):
        await index.count()


def test_async_handle_works_in_consecutive_event_loops(client):
    assert [asyncio.run(shardivf.aio(client).count()) for _ in range(3)] == [ROW_COUNT] * 3


def test_handle_can_be_pickled(client):
    with pickle.loads(pickle.dumps(client)) as copy:
        assert (copy.dim, copy.metric, len(copy)) == (2, "l2", ROW_COUNT)
    assert len(client) == ROW_COUNT


def test_handle_works_after_fork_and_never_imports_numba(served_directory):
    source = """
        import os, sys, shardivf
        index = shardivf.connect(sys.argv[1])
        index.search([0, 0])
        is_parent = os.fork() != 0
        ids = range(1000, 1200) if is_parent else range(200)
        assert [index.search([i, 0], 1, recall=1).ids[0] for i in ids] == list(ids)
        if is_parent:
            _, child_status = os.wait()
            print(child_status, len(index), "numba" in sys.modules)
    """
    assert get_output(start_script(source, served_directory)) == "0 10000 False"


def test_opening_a_served_directory_suggests_connect(served_directory):
    expected_message = r"served by process \d+; use shardivf\.connect"
    with pytest.raises(shardivf.UnavailableError, match=expected_message):
        shardivf.open(served_directory)


def test_copy_of_a_served_directory_is_an_independent_index(
    served_directory, client, index_directory, open_index
):
    # `copytree` cannot copy the socket file.
    shutil.copytree(served_directory, index_directory, ignore=shutil.ignore_patterns("server"))
    with pytest.raises(shardivf.UnavailableError, match="no server"):
        shardivf.connect(index_directory, timeout=0.2)
    open_index(index_directory).delete(0)
    assert 0 in client


def test_socket_is_private_and_local(served_directory):
    assert Path(find_server_socket(served_directory)).parent.stat().st_mode & 0o777 == 0o700
    server_process = psutil.Process(read_owner_file(served_directory)["pid"])
    assert server_process.net_connections("inet") == []


ONE_QUERY = np.ones((1, 2), np.float32)
NO_QUERIES = np.ones((0, 2), np.float32)
# `recall`, `nprobe`, `probe_radius`, `exact` and `max_distance`.
DEFAULT_PROBE_OPTIONS = (None, None, None, False, None)
# The msgpack header of an array with 2**20 elements.
LONG_ARRAY_HEADER = b"\xdd\x00\x10\x00\x00"
MALFORMED_REQUESTS = {
    "invalid msgpack": b"\xc1",
    "empty message": b"",
    "no envelope": encode_message(5),
    "NaN timeout": protocol.encode_request(Envelope(1, float("nan")), CountRequest(None)),
    "huge empty array": encode_raw_request("Count", np.empty((2**40, 0), np.float32)),
    "nested array headers": encode_raw_request("Count", [LONG_ARRAY_HEADER * 300_000]),
    "too many lists in filter": encode_raw_request("Count", [LONG_ARRAY_HEADER + b"\x90" * 2**20]),
    "too many lists in body": encode_raw_request("Count", [[]] * 200_000),
    "negative id": encode_raw_request("Get", (np.int64([-1]), True, True, None)),
    "integer metadata key": encode_raw_request(
        "Amend", (np.arange(1), [b"\x81\x01\x02"], False, 0)
    ),
    "array as filter": encode_raw_request("Count", [np.int64([1, 2])]),
    "too many workers": encode_raw_request("Resize", (10**6,)),
    "unknown wire tag": encode_raw_request("close", ()),
    "negative k": encode_raw_request("Search", (ONE_QUERY, -1, *DEFAULT_PROBE_OPTIONS)),
    "no max_distance": encode_raw_request("RangeSearch", (ONE_QUERY, 1, *DEFAULT_PROBE_OPTIONS)),
    "explain without query": encode_raw_request("Explain", (NO_QUERIES, 1, *DEFAULT_PROBE_OPTIONS)),
    "tune without query": encode_raw_request("Tune", (NO_QUERIES, 1)),
    "more ids than vectors": encode_raw_request(
        "Write", (np.arange(3), np.ones((2, 2), np.float32), False, 0, 0)
    ),
    "NaN vector": encode_raw_request(
        "Write", (np.arange(1), np.full((1, 2), np.nan, np.float32), False, 0, 0)
    ),
    "truncated array": encode_raw_request("Delete", (np.arange(3),))[:-8],
}


@pytest.mark.parametrize("message", MALFORMED_REQUESTS.values(), ids=MALFORMED_REQUESTS)
def test_malformed_request_is_rejected_and_the_server_keeps_running(
    served_directory, client, message
):
    with zmq.Context() as context, create_socket(context, zmq.DEALER) as socket:
        socket.connect(f"ipc://{find_server_socket(served_directory)}")
        socket.send(message)
        reply = protocol.decode_reply(socket.recv())
    assert reply.status == ReplyStatus.FAILED
    assert type(protocol.decode_error(reply.value)) is shardivf.InvalidInputError
    assert len(client) == ROW_COUNT


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopped_server_leaks_nothing_and_its_clients_use_the_next_server(
    index_directory, start_server, short_temporary_directory, stop_signal
):
    environment = os.environ | {"TMPDIR": str(short_temporary_directory)}
    server = start_server(index_directory, "--workers", 2, env=environment, start_new_session=True)
    with shardivf.connect(index_directory, timeout=2) as index:
        assert index.dim is None
        index.upsert(*make_collinear_vectors(100))
        worker_pids = [worker.pid for worker in index.stats().workers]
        os.killpg(server.pid, stop_signal)
        assert server.communicate(timeout=30) == ("", "")
        assert server.returncode == (-stop_signal if stop_signal == signal.SIGKILL else 0)
        wait_until(lambda: all(map(has_exited, worker_pids)))
        assert list(short_temporary_directory.iterdir()) == []
        with pytest.raises(shardivf.UnavailableError, match="no server is serving"):
            index.upsert(100, [1, 1])
        start_server(index_directory, "--workers", 1)
        assert (len(index), index.dim) == (100, 2)


def test_server_killed_during_log_replay_leaves_no_socket(
    index_directory, short_temporary_directory
):
    source = """
        import os
        from shardivf.cli.main import main
        from shardivf.storage.log import Log
        Log.replay_frames = lambda *_: os._exit(0)
        main()
    """
    environment = os.environ | {"TMPDIR": str(short_temporary_directory)}
    get_output(start_script(source, "serve", index_directory, env=environment))
    assert list(short_temporary_directory.iterdir()) == []


def test_stale_socket_does_not_block_the_next_server(index_directory, start_server):
    server = start_server(index_directory, "--workers", 0)
    stale_directory = Path(read_owner_file(index_directory)["sockets"])
    server.kill()
    server.wait()
    assert (stale_directory / "server").is_socket()
    with pytest.raises(shardivf.UnavailableError, match="no server is serving"):
        shardivf.connect(index_directory, timeout=0.2)
    start_server(index_directory, "--workers", 0)
    with shardivf.connect(index_directory) as index:
        assert len(index) == 0
    assert not stale_directory.exists()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_killed", [False, True])
def test_hung_or_killed_server_makes_writes_indeterminate_and_reads_unavailable(
    index_directory, start_server, monkeypatch, is_async, is_killed
):
    server = start_server(index_directory, "--workers", 0)
    send_message = Connection.send

    def send_and_kill_server(connection, message):
        send_message(connection, message)
        server.kill()

    with asyncio.Runner() as runner, shardivf.connect(index_directory, timeout=1) as handle:
        index = BlockingAdapter(shardivf.aio(handle), runner) if is_async else handle
        index.count()
        server.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(server.pid).status() == psutil.STATUS_STOPPED)
        if is_killed:
            monkeypatch.setattr(Connection, "send", send_and_kill_server)
        expected_message = "no server" if is_killed else "within 1 s"
        with pytest.raises(shardivf.OutcomeUnknownError, match=expected_message):
            index.upsert(1, [1])
        with pytest.raises(shardivf.UnavailableError):
            index.search([1])
        if not is_killed:
            server.send_signal(signal.SIGCONT)
            index.upsert(1, [2])
            assert index.count() == 1


def test_keepalives_let_a_call_run_longer_than_its_timeout(index_directory, monkeypatch):
    def count_slowly(request, timeout):
        time.sleep(2)
        return 7

    with (
        run_server_in_thread(index_directory) as server,
        shardivf.connect(index_directory, timeout=0.5) as index,
    ):
        monkeypatch.setattr(server.supervisor, "execute", count_slowly)
        assert index.count() == 7
