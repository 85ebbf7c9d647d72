"""Calls are retried across disconnects and restarts, and a resent write is applied only once."""

import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers.datasets import make_collinear_vectors
from helpers.handles import BlockingAdapter
from helpers.processes import wait_until
from helpers.server import FaultInjectingProxy, run_server_in_thread

import shardivf
from shardivf.rpc.keys import create_client_key
from shardivf.rpc.protocol import ReplyStatus, decode_reply
from shardivf.server.zmq_frontend import ZmqFrontend
from shardivf.storage import idempotency


@pytest.fixture(params=["blocking", "async"])
def connect(request):
    """`shardivf.connect`, with calls that go through the blocking or the asyncio transport."""
    with asyncio.Runner() as runner, contextlib.ExitStack() as exit_stack:

        def connect_handle(address, **options):
            index = exit_stack.enter_context(shardivf.connect(address, **options))
            if request.param == "blocking":
                return index
            return BlockingAdapter(shardivf.aio(index), runner)

        yield connect_handle


@pytest.fixture
def key_file(index_directory, tmp_path):
    path = str(tmp_path / "key")
    create_client_key(index_directory, path, read_only=False)
    return path


@pytest.fixture
def proxy(index_directory, key_file):
    """A proxy in front of a TCP server that allows `key_file`."""
    with (
        run_server_in_thread(index_directory, "tcp://127.0.0.1:0") as server,
        contextlib.closing(FaultInjectingProxy(server.endpoint)) as proxy,
    ):
        yield proxy


@pytest.fixture
def unacknowledged_delete(index_directory, connect, monkeypatch):
    """A handle, and the future of a delete that a stopped server applied but did not reply to.

    The delete removed ids 1 to 3 of ten records, and id 1 was then inserted again.
    """
    dropped_statuses = []

    def drop_reply(frontend, connection, reply):
        dropped_statuses.append(decode_reply(reply).status)

    with ThreadPoolExecutor(1) as pool:
        with run_server_in_thread(index_directory), monkeypatch.context() as patch:
            index = connect(index_directory)
            index.upsert(*make_collinear_vectors(10))
            patch.setattr(ZmqFrontend, "_send_reply", drop_reply)
            future = pool.submit(index.delete, [1, 2, 3])
            wait_until(lambda: ReplyStatus.DONE in dropped_statuses)
        with shardivf.open(index_directory) as embedded_index:
            embedded_index.upsert(1, [1, 1])
        yield index, future


def test_write_retried_after_a_lost_reply_is_applied_once(proxy, key_file, connect):
    ids, vectors = make_collinear_vectors(500)
    index = connect(proxy.endpoint, key_file=key_file)
    proxy.responses_to_drop = 2
    index.insert(ids, vectors)
    assert proxy.responses_to_drop == 0
    assert index.count() == 500

    proxy.responses_to_drop = 1
    assert index.delete(range(300)) == 300
    assert proxy.responses_to_drop == 0

    proxy.responses_to_drop = 1
    assert index.search(vectors, 1).ids[-1, 0] == 499
    assert proxy.responses_to_drop == 0

    proxy.responses_to_drop = 3
    with pytest.raises(shardivf.OutcomeUnknownError, match="atomically or not at all"):
        index.delete(range(500))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the progress of a transfer")
def test_slow_transfer_counts_as_progress_in_both_directions(proxy, key_file, connect):
    index = connect(proxy.endpoint, key_file=key_file, timeout=1)
    proxy.bytes_per_second = 1e6
    index.upsert(range(400), np.ones((400, 1000)))
    assert index.get(range(400)).vectors.sum() == 400_000


def test_write_retried_after_restart_is_applied_once(
    index_directory, unacknowledged_delete, monkeypatch
):
    index, future = unacknowledged_delete
    monkeypatch.setattr(idempotency, "MAX_IDEMPOTENCY_RECORD_COUNT", 10)
    with run_server_in_thread(index_directory):
        assert future.result() == 3
        assert index.get(range(4)).ids.tolist() == [0, 1]


def test_write_retried_after_idempotency_key_eviction_raises_outcome_unknown(
    index_directory, unacknowledged_delete, monkeypatch
):
    index, future = unacknowledged_delete
    monkeypatch.setattr(idempotency, "MAX_IDEMPOTENCY_RECORD_COUNT", 0)
    with run_server_in_thread(index_directory):
        assert isinstance(future.exception(), shardivf.OutcomeUnknownError)
        assert index.get(range(4)).ids.tolist() == [0, 1]


def test_call_made_while_the_server_is_down_waits_for_the_next_server(index_directory, connect):
    with run_server_in_thread(index_directory):
        index = connect(index_directory)
        short_timeout_index = connect(index_directory, timeout=0.2)
        index.upsert(*make_collinear_vectors(10))
    with pytest.raises(shardivf.UnavailableError, match="no server is serving"):
        short_timeout_index.count()
    with pytest.raises(shardivf.UnavailableError, match="no server is serving"):
        short_timeout_index.insert(99, [0, 0])
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(index.insert, 10, np.ones(2))
        with pytest.raises(TimeoutError):
            future.result(0.2)
        with run_server_in_thread(index_directory):
            assert future.result() is None
            assert index.count() == 11


def test_short_run_of_the_kill_stress_test_loses_no_write_and_leaks_nothing():
    script_path = Path(__file__).parents[2] / "scripts/stress/kills.py"
    command = [sys.executable, script_path, "--kills", "4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "4 kills" in result.stdout
