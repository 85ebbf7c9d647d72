"""Overload slows clients down, and a stalled or disconnected client does not affect the others."""

import asyncio
import contextlib
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import zmq
from helpers.datasets import make_collinear_vectors
from helpers.processes import wait_until
from helpers.server import run_server_in_thread

import shardivf
from shardivf.common.filesystem import File
from shardivf.common.owner_file import find_server_socket
from shardivf.model import limits
from shardivf.model.request_table import Permission
from shardivf.model.requests import GetRequest
from shardivf.rpc import protocol
from shardivf.rpc.protocol import Envelope, ReplyStatus
from shardivf.server import admission_control
from shardivf.server.admission_control import AdmissionController
from shardivf.server.request_context import RequestContext, UnsentReply


def create_request_context(connection, size_bytes):
    return RequestContext(
        frontend=None,
        connection=connection,
        request_id=1,
        body=range(size_bytes),  # Admission control uses only the length.
        permission=Permission.OWNER,
        timeout=1,
        arrival_time=0,
    )


def test_in_flight_bytes_are_limited_per_connection_and_in_total_except_for_small_requests():
    admission = AdmissionController()
    max_bytes = admission_control.MAX_BYTES_PER_CONNECTION
    first, second, third = map(admission.get_connection, "abc")
    oversized_request = create_request_context(first, max_bytes + 1)
    assert admission.try_admit(oversized_request)
    assert not admission.try_admit(create_request_context(first, 100_000))
    assert admission.try_admit(create_request_context(second, max_bytes - 1))
    assert not admission.try_admit(create_request_context(third, 100_000))
    assert admission.try_admit(create_request_context(third, 100))
    admission.release(oversized_request)
    assert admission.try_admit(create_request_context(third, 100_000))


def test_one_connection_cannot_take_all_threads_or_all_capacity():
    admission = AdmissionController()
    connection = admission.get_connection("greedy")
    while admission.try_admit(context := create_request_context(connection, 1)):
        connection.waiting_requests.append(context)
    running_requests = []
    while context := admission.pop_runnable_request(connection):
        running_requests.append(context)
    assert len(running_requests) == admission_control.MAX_THREADS_PER_CONNECTION
    assert connection.in_flight_count == admission_control.MAX_REQUESTS_PER_CONNECTION
    assert admission.try_admit(create_request_context(admission.get_connection("other"), 1))
    admission.release(running_requests[0])
    assert admission.pop_runnable_request(connection)


def test_queued_write_is_never_rejected():
    admission = AdmissionController()
    connection = admission.get_connection("a")
    read = create_request_context(connection, 1)
    write = create_request_context(connection, 1)
    write.queued_write = object()
    for context in (read, write):
        assert admission.try_admit(context)
        connection.waiting_requests.append(context)
    assert admission.reject_waiting_requests(connection) == [read]
    assert admission.in_flight == {write}
    assert admission.pop_runnable_request(connection) is write


async def test_writes_beyond_the_limits_are_retried_until_they_succeed_while_searches_continue(
    index_directory, monkeypatch
):
    may_sync = threading.Event()
    rejected_requests = []
    sync_file = File.sync
    try_admit = AdmissionController.try_admit

    def sync_when_allowed(file):
        may_sync.wait()
        sync_file(file)

    def record_rejection(admission, context):
        is_admitted = try_admit(admission, context)
        if not is_admitted:
            rejected_requests.append(context)
        return is_admitted

    monkeypatch.setattr(admission_control, "MAX_IN_FLIGHT_BYTES", 500_000)
    monkeypatch.setattr(AdmissionController, "try_admit", record_rejection)
    with (
        run_server_in_thread(index_directory),
        shardivf.connect(index_directory) as index,
        ThreadPoolExecutor(5) as pool,
    ):
        index.upsert(999, np.zeros(1000))
        monkeypatch.setattr(File, "sync", sync_when_allowed)
        batches = [(range(start, start + 50), np.ones((50, 1000))) for start in range(0, 500, 50)]
        writes = [asyncio.wrap_future(pool.submit(index.insert, *batch)) for batch in batches[:5]]
        writes += [asyncio.create_task(shardivf.aio(index).insert(*batch)) for batch in batches[5:]]
        try:
            await asyncio.to_thread(wait_until, lambda: len(rejected_requests) > 30)
            assert index.search(np.zeros(1000)).ids.tolist() == [999]
        finally:
            may_sync.set()
        await asyncio.gather(*writes)
        assert len(index) == 501


@pytest.mark.parametrize("disconnects", [False, True])
def test_client_that_reads_no_replies_uses_little_memory_and_blocks_no_other_client(
    index_directory, monkeypatch, disconnects
):
    monkeypatch.setattr(admission_control, "MAX_UNSENT_REPLY_BYTES", 2 << 20)
    # The response to this request takes one megabyte.
    request = GetRequest(np.arange(250), with_vectors=True, with_metadata=False, where=None)
    message = protocol.encode_request(Envelope(request_id=1, timeout=30), request)
    with (
        run_server_in_thread(index_directory) as server,
        shardivf.connect(index_directory) as index,
        zmq.Context() as context,
    ):
        admission = server.frontend.admission
        index.upsert(range(250), np.ones((250, 1000)))
        with context.socket(zmq.DEALER) as stalled_socket, contextlib.ExitStack() as exit_stack:
            stalled_socket.linger = 1000
            stalled_socket.rcvhwm = 1
            stalled_socket.connect(f"ipc://{find_server_socket(index_directory)}")
            tracemalloc.start()
            exit_stack.callback(tracemalloc.stop)
            for _ in range(500):
                stalled_socket.send(message)
            if disconnects:
                stalled_socket.close()
            for _ in range(20):
                assert index.get(range(250)).vectors.shape == (250, 1000)
            wait_until(lambda: not admission.in_flight)
            _, peak_bytes = tracemalloc.get_traced_memory()
            assert peak_bytes < 100 << 20
            if not disconnects:
                statuses = [protocol.decode_reply(stalled_socket.recv()).status for _ in range(500)]
                assert statuses.count(ReplyStatus.BUSY) > 400
        wait_until(lambda: not admission.connections)


def test_search_from_a_backpressured_connection_is_not_executed_inline(
    index_directory, monkeypatch
):
    with (
        run_server_in_thread(index_directory) as server,
        shardivf.connect(index_directory) as index,
    ):
        admission = server.frontend.admission
        try_execute_inline = server.dispatcher.try_execute_inline
        get_connection = admission.get_connection
        inline_responses = []
        tracker = SimpleNamespace(done=False)
        inline_counts_at_arrival = []

        def record_inline_response(request):
            response = try_execute_inline(request)
            if response is not None:
                inline_responses.append(response)
            return response

        def get_backpressured_connection(peer):
            """Report unread replies for the first attempt only."""
            connection = get_connection(peer)
            inline_counts_at_arrival.append(len(inline_responses))
            tracker.done = len(inline_counts_at_arrival) > 1
            size_bytes = admission_control.MAX_UNSENT_REPLY_BYTES + 1
            connection.unsent_replies.append(UnsentReply(tracker, size_bytes))
            return connection

        def is_search_executed_inline():
            index.search([0, 0], 1)
            return bool(inline_responses)

        index.upsert(*make_collinear_vectors(100))
        monkeypatch.setattr(server.dispatcher, "try_execute_inline", record_inline_response)
        wait_until(is_search_executed_inline)
        monkeypatch.setattr(admission, "get_connection", get_backpressured_connection)
        assert index.search([0, 0], 1).ids.tolist() == [0]
        # The first attempt was rejected without being executed, and the client sent a second.
        assert inline_counts_at_arrival == [1, 1]


def test_large_responses_are_split_or_rejected_and_large_requests_are_rejected(
    index_directory, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_BATCH_BYTES", 10_000)
    monkeypatch.setattr(limits, "MAX_RESPONSE_METADATA_BYTES", 1 << 20)
    with run_server_in_thread(index_directory), shardivf.connect(index_directory) as index:
        metadata = [{"text": "x" * 1000 * (i % 30)} for i in range(100)]
        index.upsert(*make_collinear_vectors(100), metadata)
        requested_ids = np.random.default_rng(0).integers(130, size=300)
        records = index.get(requested_ids)
        expected_ids = requested_ids[requested_ids < 100].tolist()
        assert records.ids.tolist() == records.vectors[:, 0].tolist() == expected_ids
        text_lengths = [len(fields["text"]) for fields in records.metadata]
        assert text_lengths == (records.ids % 30 * 1000).tolist()
        with pytest.raises(shardivf.InvalidInputError, match="fewer"):
            index.search([0, 0], 100, with_metadata=True)
        monkeypatch.setattr(limits, "MAX_MESSAGE_BYTES", 1 << 20)
        with pytest.raises(shardivf.InvalidInputError, match="limit for a message is 1 MiB"):
            index.search([0, 0], exclude=range(200_000))
