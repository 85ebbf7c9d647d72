"""The wire format of envelopes and replies, on which clients of other versions depend."""

import os
import struct

import pytest

import shardivf
from shardivf.model.requests import CountRequest
from shardivf.rpc import protocol
from shardivf.rpc.protocol import Envelope, ReplyStatus
from shardivf_workers.serialization import decode_message

TOKEN = b"0123456789abcdef"


@pytest.mark.parametrize(
    ("envelope", "expected_token", "expected_ordering"),
    [
        (Envelope(7, 2.5), bytes(16), -1),
        (Envelope(7, 2.5, TOKEN), TOKEN, -1),
        (Envelope(7, 2.5, TOKEN, first_send_frame_count=0), TOKEN, 0),
        (Envelope(7, 2.5, TOKEN, first_send_frame_count=9), TOKEN, 9),
        (Envelope(7, 2.5, TOKEN, predecessor_offset=3), TOKEN, -4),
    ],
    ids=["read", "write", "resent to an empty log", "resent", "pipelined"],
)
def test_envelope_has_a_fixed_layout(envelope, expected_token, expected_ordering):
    message = protocol.encode_request(envelope, CountRequest(None))
    expected_fields = (b"shardiv1", 7, 2.5, expected_token, expected_ordering)
    assert message[:48] == struct.pack("<8sQd16sq", *expected_fields)
    assert decode_message([message[48:]]) == ["Count", [None]]
    assert protocol.decode_envelope(memoryview(message)) == envelope


def test_reply_has_fixed_fields_and_status_codes():
    status_codes = {status.name: status.value for status in ReplyStatus}
    assert status_codes == {"DONE": 0, "FAILED": 1, "WORKING": 2, "BUSY": 3}
    assert decode_message([protocol.encode_reply(7, ReplyStatus.DONE, 5, 9)]) == [7, 0, 5, 9]
    message = protocol.encode_error_reply(7, shardivf.DuplicateIdError("id 1 exists"))
    assert decode_message([message]) == [7, 1, ["DuplicateIdError", "id 1 exists"], 0]


def test_error_with_an_undecodable_path_can_be_encoded():
    message = protocol.encode_error_reply(1, shardivf.StorageError(os.fsdecode(b"caf\xe9")))
    with pytest.raises(shardivf.StorageError, match="caf"):
        raise protocol.decode_error(protocol.decode_reply(message).value)
