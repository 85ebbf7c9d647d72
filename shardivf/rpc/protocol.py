"""The messages between a client and a server. Each is one ZeroMQ frame.

A request is a fixed-size envelope followed by the body `(wire_tag, fields)`. The envelope is
little-endian:

| Bytes | Field |
| --- | --- |
| 8 | `PROTOCOL_MAGIC` |
| 8 | `request_id` |
| 8 | `timeout`, a float |
| 16 | `token` |
| 8 | `first_send_frame_count` for a resent write, and otherwise `-1 - predecessor_offset` |

A reply is `(request_id, status, value, frame_count)`, where `frame_count` is the length of the
server's log. A request receives any number of `WORKING` replies, and then one with another status.
"""

import enum
import struct
from typing import Any, NamedTuple

from shardivf.errors import (
    ERROR_CLASSES_BY_NAME,
    Error,
    InvalidInputError,
    translate_resource_error,
)
from shardivf.model import limits
from shardivf.model.options import validate_timeout
from shardivf.model.request_table import decode_request_body, encode_request_body
from shardivf.model.requests import TOKEN_BYTES, IdempotencyKey, Request
from shardivf_workers.serialization import decode_message, encode_message

# An incompatible change of the protocol must change this prefix.
PROTOCOL_MAGIC = b"shardiv1"
# The token of every request that is not a write.
NO_TOKEN = bytes(TOKEN_BYTES)
_ENVELOPE_FORMAT = struct.Struct("<8sQd16sq")
ENVELOPE_BYTES = _ENVELOPE_FORMAT.size
# A server decodes a request of up to this size on arrival, and a larger one on a pool thread. Its
# limits on memory count only messages that are larger.
MAX_SMALL_MESSAGE_BYTES = 64 << 10
# Limits how much of a decoder's error message, which can quote the request, is sent back.
_MAX_ERROR_DETAIL_CHARACTERS = 200


class ReplyStatus(enum.IntEnum):
    """The `status` field of a reply."""

    # The request succeeded, and `value` is its response.
    DONE = 0
    # The request failed, and `value` is the error's class name and message.
    FAILED = 1
    # A keep-alive that restarts the client's timeout. If `value` is True, it also acknowledges
    # that a write is queued, which fixes its position in the commit order.
    WORKING = 2
    # The server did not execute the request, and the client should resend it after a backoff.
    BUSY = 3


class Envelope(NamedTuple):
    """The request header, which a server reads before it decodes the body.

    Attributes:
        request_id: Matches replies to requests on one connection.
        timeout: The seconds that the client waits without progress.
        token: The idempotency token of a write.
        first_send_frame_count: For a write that is resent after a disconnect, a lower bound on the
            length of the log when it was first sent.
        predecessor_offset: If nonzero, the server must first queue the write of the same session
            whose sequence number is lower by this much. A resent write cannot have one.
    """

    request_id: int
    timeout: float
    token: bytes = NO_TOKEN
    first_send_frame_count: int | None = None
    predecessor_offset: int = 0


class Reply(NamedTuple):
    """A decoded reply. `status` is the integer value of a `ReplyStatus`."""

    request_id: int
    status: int
    value: Any
    frame_count: int


def encode_request(envelope: Envelope, request: Request) -> bytes:
    """Return the message for `request`, or raise `InvalidInputError` if it is too large."""
    message = encode_message(encode_request_body(request), _pack_envelope(envelope))
    if len(message) > limits.MAX_MESSAGE_BYTES:
        raise InvalidInputError(
            f"the request takes {len(message) >> 20:,} MiB, and the limit for a message is "
            f"{limits.MAX_MESSAGE_BYTES >> 20} MiB; "
            "use fewer queries, or smaller filters and exclusions"
        )
    return message


def replace_envelope(message: bytes, envelope: Envelope) -> bytes:
    """Return a copy of the request `message` with another envelope."""
    return b"".join([_pack_envelope(envelope), memoryview(message)[ENVELOPE_BYTES:]])


def _pack_envelope(envelope: Envelope) -> bytes:
    request_id, timeout, token, first_send_frame_count, predecessor_offset = envelope
    ordering = -1 - predecessor_offset if first_send_frame_count is None else first_send_frame_count
    return _ENVELOPE_FORMAT.pack(PROTOCOL_MAGIC, request_id, timeout, token, ordering)


def decode_envelope(message: memoryview) -> Envelope:
    """Return the envelope of an untrusted request, whose body starts at `ENVELOPE_BYTES`."""
    if len(message) < ENVELOPE_BYTES or message[: len(PROTOCOL_MAGIC)] != PROTOCOL_MAGIC:
        raise InvalidInputError(
            "malformed request; are the client and the server the same version?"
        )
    _, request_id, timeout, token, ordering = _ENVELOPE_FORMAT.unpack_from(message)
    timeout = validate_timeout(timeout)
    if ordering < 0:
        return Envelope(request_id, timeout, token, None, -1 - ordering)
    return Envelope(request_id, timeout, token, ordering, 0)


def get_idempotency_key(envelope: Envelope) -> IdempotencyKey | None:
    """Return the idempotency key of a write, or None for any other request."""
    if envelope.token == NO_TOKEN:
        return None
    return IdempotencyKey(envelope.token, envelope.first_send_frame_count)


def decode_request(body: memoryview) -> Request:
    """Decode an untrusted request body. The caller must still validate the request's fields."""
    try:
        wire_tag, fields = decode_message([body], trusted=False)
    except (ValueError, TypeError) as error:
        detail = str(error)[:_MAX_ERROR_DETAIL_CHARACTERS]
        raise InvalidInputError(f"malformed request: {detail}") from None
    return decode_request_body(wire_tag, fields)


def encode_reply(
    request_id: int, status: ReplyStatus, value: Any = None, frame_count: int = 0
) -> bytes:
    return encode_message((request_id, status, value, frame_count))


def encode_error_reply(request_id: int, error: Exception) -> bytes:
    """Return the `FAILED` reply for `error`. An unexpected exception is reported as `Error`."""
    error = translate_resource_error(error) or error
    if isinstance(error, Error):
        class_name = type(error).__name__
        message = str(error)
    else:
        class_name = Error.__name__
        message = f"the server failed: {error!r}"
    # A path in the message can contain surrogates, which are not valid in UTF-8.
    message = message.encode(errors="backslashreplace").decode()
    return encode_reply(request_id, ReplyStatus.FAILED, (class_name, message))


def decode_reply(message: bytes) -> Reply:
    """Decode a reply from a copy of `message`, so that the arrays in it are writable."""
    return Reply(*decode_message([bytearray(message)]))


def decode_error(value: Any) -> Error:
    """Return the exception described by the `value` of a `FAILED` reply."""
    class_name, message = value
    return ERROR_CLASSES_BY_NAME.get(class_name, Error)(message)
