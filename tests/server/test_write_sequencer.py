"""The server queues pipelined writes in the client's order, whatever their order of arrival."""

import contextlib

import numpy as np
import pytest
import zmq
from helpers.processes import wait_until
from helpers.server import run_server_in_thread

import shardivf
from shardivf.common.owner_file import find_server_socket
from shardivf.model.request_table import Permission
from shardivf.model.requests import (
    SESSION_ID_BYTES,
    DeleteRequest,
    IdempotencyKey,
    UpsertRequest,
    create_idempotency_token,
)
from shardivf.rpc import protocol
from shardivf.rpc.protocol import Envelope, ReplyStatus
from shardivf.server import write_sequencer
from shardivf.server.request_context import RequestContext
from shardivf.server.write_sequencer import MAX_HOLD_SECONDS, WriteSequencer
from shardivf_workers.sockets import create_socket

SESSION_ID = b"a" * SESSION_ID_BYTES
OTHER_SESSION_ID = b"b" * SESSION_ID_BYTES
UPSERT_REQUEST = UpsertRequest(np.arange(1), np.ones((1, 2), np.float32), False, 0, 0)


def create_write(sequence_number, predecessor_offset, session_id=SESSION_ID, arrival_time=0):
    token = create_idempotency_token(session_id, sequence_number)
    return RequestContext(
        frontend=None,
        connection=None,
        request_id=sequence_number,
        body=memoryview(b""),
        permission=Permission.OWNER,
        timeout=1,
        arrival_time=arrival_time,
        idempotency_key=IdempotencyKey(token, None),
        predecessor_offset=predecessor_offset,
    )


@pytest.fixture
def connect_socket(index_directory):
    """A function that opens a new raw connection to the server of `index_directory`."""
    with zmq.Context() as context, contextlib.ExitStack() as exit_stack:

        def create_connected_socket():
            socket = exit_stack.enter_context(create_socket(context, zmq.DEALER))
            socket.connect(f"ipc://{find_server_socket(index_directory)}")
            return socket

        yield create_connected_socket


def send_write(socket, request, sequence_number, predecessor_offset):
    token = create_idempotency_token(SESSION_ID, sequence_number)
    envelope = Envelope(sequence_number, 30, token, predecessor_offset=predecessor_offset)
    socket.send(protocol.encode_request(envelope, request))


def receive_final_reply(socket):
    while True:
        reply = protocol.decode_reply(socket.recv())
        if reply.status != ReplyStatus.WORKING:
            return reply


def test_write_is_held_only_until_its_own_predecessor_is_queued():
    sequencer = WriteSequencer()
    first = create_write(1, predecessor_offset=0)
    third = create_write(3, predecessor_offset=2)  # The client abandoned the second write.
    fourth = create_write(4, predecessor_offset=1)
    assert sequencer.hold_write_if_out_of_order(fourth)
    assert sequencer.hold_write_if_out_of_order(third)
    assert sequencer.record_queued(create_write(9, 0, OTHER_SESSION_ID)) == []
    assert not sequencer.hold_write_if_out_of_order(first)
    assert sequencer.record_queued(first) == [third]
    assert sequencer.record_queued(third) == [fourth]
    assert sequencer.record_queued(fourth) == []
    assert not sequencer.hold_write_if_out_of_order(create_write(5, predecessor_offset=1))


def test_held_write_expires_once_and_is_never_released_afterward():
    sequencer = WriteSequencer()
    older_write = create_write(2, predecessor_offset=1)
    newer_write = create_write(3, predecessor_offset=2, arrival_time=MAX_HOLD_SECONDS / 2)
    assert sequencer.hold_write_if_out_of_order(older_write)
    assert sequencer.hold_write_if_out_of_order(newer_write)
    assert sequencer.pop_expired_writes(now=MAX_HOLD_SECONDS) == [older_write]
    assert sequencer.pop_expired_writes(now=MAX_HOLD_SECONDS) == []
    assert sequencer.record_queued(create_write(1, predecessor_offset=0)) == [newer_write]


def test_write_that_overtakes_its_predecessor_is_applied_after_it(
    index_directory, connect_socket, monkeypatch
):
    monkeypatch.setattr(write_sequencer, "MAX_HOLD_SECONDS", 1000)
    with run_server_in_thread(index_directory) as server:
        upsert_socket = connect_socket()
        delete_socket = connect_socket()
        send_write(delete_socket, DeleteRequest(np.arange(1)), 2, predecessor_offset=1)
        wait_until(lambda: server.frontend.admission.in_flight)
        send_write(upsert_socket, UPSERT_REQUEST, 1, predecessor_offset=0)
        assert receive_final_reply(upsert_socket).status == ReplyStatus.DONE
        delete_reply = receive_final_reply(delete_socket)
        assert (delete_reply.status, delete_reply.value) == (ReplyStatus.DONE, 1)


def test_write_whose_predecessor_never_arrives_is_rejected_and_not_applied(
    index_directory, connect_socket
):
    with (
        run_server_in_thread(index_directory) as server,
        shardivf.connect(index_directory) as index,
    ):
        socket = connect_socket()
        send_write(socket, UPSERT_REQUEST, 2, predecessor_offset=1)
        assert receive_final_reply(socket).status == ReplyStatus.BUSY
        assert not server.frontend.admission.in_flight
        assert len(index) == 0
