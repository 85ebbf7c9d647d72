"""The retry policy: when a client resends a request, and which error it raises when it stops.

The blocking and the asyncio transport share these rules, and differ only in how they wait.
"""

import random
import time
from dataclasses import dataclass, field
from typing import Any

from shardivf.client.connection import (
    POLL_INTERVAL_SECONDS,
    Connection,
    ConnectionLostError,
    HandshakeError,
)
from shardivf.client.write_queue import WriteQueue, WriteSlot
from shardivf.errors import AuthenticationError, Error, OutcomeUnknownError, UnavailableError
from shardivf.model.request_table import decode_response
from shardivf.model.requests import Request, WriteRequest
from shardivf.rpc import protocol
from shardivf.rpc.address import Address
from shardivf.rpc.protocol import Envelope, Reply, ReplyStatus

CLOSED_MESSAGE = "this handle is closed"
# The backoff before the first retry. It doubles with each further retry.
INITIAL_BACKOFF_SECONDS = 0.008
MAX_BACKOFF_SECONDS = 0.25
# A request is abandoned after this many disconnects while it was in flight, because it may be the
# cause of a server crash.
MAX_DISCONNECT_COUNT = 3
# Jitter comes from a separate generator, so that it does not affect the user's seeded one.
_jitter_generator = random.SystemRandom()


@dataclass
class ClientSession:
    """The state that all calls of one handle share.

    Attributes:
        timeout: The seconds that a call may go without progress.
        has_connected: Whether the server has ever responded. If so, one failed handshake is
            attributed to a restart and not to the key.
        frame_count: The length of the server's log in the latest successful reply.
    """

    address: Address
    timeout: float
    has_connected: bool
    frame_count: int = 0
    is_closed: bool = False
    write_queue: WriteQueue = field(default_factory=WriteQueue)

    def check_timeout(self, last_progress_time: float) -> ConnectionLostError | None:
        """Return an error if the handle is closed or the timeout has expired, and else None."""
        if self.is_closed:
            return ConnectionLostError(CLOSED_MESSAGE)
        # A server does not send keep-alives often enough for a shorter timeout.
        timeout = max(self.timeout, POLL_INTERVAL_SECONDS)
        if time.monotonic() - last_progress_time >= timeout:
            return ConnectionLostError(
                f"the server at {self.address.location} did not respond within {self.timeout:g} s"
            )
        return None


class RetryState:
    """The state of one request across all of its attempts.

    The caller must call `start`, and then `release_write_slot` even if `start` raised.

    Attributes:
        write_slot: The entry of a write in the session's `WriteQueue`, and None for other requests.
        message: The encoded request, set by `start`.
        last_progress_time: The time from which the timeout is measured, set by `start`.
    """

    def __init__(self, session: ClientSession, request_id: int, request: Request) -> None:
        if session.is_closed:
            raise UnavailableError(CLOSED_MESSAGE)
        self.write_slot = WriteSlot() if isinstance(request, WriteRequest) else None
        self._session = session
        self._request_id = request_id
        self._request = request
        self._first_send_frame_count = session.frame_count
        self._is_in_flight = False
        self._disconnect_count = 0
        self._handshake_failure_count = 0
        self._backoff_seconds = INITIAL_BACKOFF_SECONDS

    def start(self) -> None:
        """Encode the request and start its timeout. A write also gets its sequence number."""
        if self.write_slot is None:
            self._envelope = Envelope(self._request_id, self._session.timeout)
        else:
            self._session.write_queue.append(self.write_slot)
            self._envelope = self._create_write_envelope(self.write_slot)
        self.message = protocol.encode_request(self._envelope, self._request)
        self.last_progress_time = time.monotonic()

    def release_write_slot(self) -> None:
        if self.write_slot is not None:
            self._session.write_queue.remove(self.write_slot)

    def get_write_wait_seconds(self, slot: WriteSlot) -> float:
        """Return 0 if the write may be sent, or else how long to wait for `slot.wake`.

        Raises:
            Error: The handle is closed, or the earlier writes made no progress within the timeout.
        """
        session = self._session
        self.last_progress_time = max(
            self.last_progress_time, session.write_queue.last_progress_time
        )
        if session.is_closed:
            raise self.translate_error(UnavailableError(CLOSED_MESSAGE))
        if slot.may_send():
            return 0
        if timeout_error := session.check_timeout(self.last_progress_time):
            session.write_queue.remove_stalled(slot)
            message = f"{timeout_error}, while this write waited for an earlier one"
            raise self.translate_error(UnavailableError(message))
        remaining_seconds = self.last_progress_time + session.timeout - time.monotonic()
        return max(remaining_seconds, POLL_INTERVAL_SECONDS)

    def send_request(self, connection: Connection) -> None:
        """Start an attempt on `connection`, or raise `ConnectionLostError`."""
        if (slot := self.write_slot) is not None:
            envelope = self._create_write_envelope(slot)
            if envelope != self._envelope:
                self.message = protocol.replace_envelope(self.message, envelope)
                self._envelope = envelope
            # This precedes `send`, which lets other threads run, so that the next write need not
            # wait. If that write arrives first, the server holds it.
            slot.mark_sent(len(self.message))
        connection.send(self.message)
        self._is_in_flight = True

    def record_progress(self, is_write_queued: bool = False) -> None:
        """Restart the timeout, because the server replied or a transfer advanced."""
        self.last_progress_time = time.monotonic()
        if self.write_slot is not None:
            self._session.write_queue.last_progress_time = self.last_progress_time
            if is_write_queued:
                self.write_slot.mark_queued()

    def get_response(self, reply: Reply) -> Any:
        """Return the typed response in a `DONE` reply, or raise the error in a `FAILED` reply."""
        if self.write_slot is not None:
            self.record_progress()
        if reply.status == ReplyStatus.FAILED:
            raise self.translate_error(protocol.decode_error(reply.value))
        self._session.has_connected = True
        self._session.frame_count = reply.frame_count
        return decode_response(self._request, reply.value)

    def handle_busy_reply(self) -> float:
        """Return the seconds to wait before the next attempt, or raise if the handle is closed."""
        self._is_in_flight = False
        self.record_progress()
        if self._session.is_closed:
            raise self.translate_error(UnavailableError(CLOSED_MESSAGE))
        return self._schedule_retry()

    def handle_disconnect(self, error: ConnectionLostError) -> float:
        """Return the seconds to wait before the next attempt, or raise if there is to be none."""
        session = self._session
        if self._is_in_flight:
            self._is_in_flight = False
            self._disconnect_count += 1
        if isinstance(error, HandshakeError):
            self._handshake_failure_count += 1
        else:
            self._handshake_failure_count = 0
        # A server that is shutting down also aborts a handshake.
        max_handshake_failures = 1 if session.has_connected else 0
        if self._handshake_failure_count > max_handshake_failures:
            raise self.translate_error(AuthenticationError(str(error))) from None
        if session.is_closed:
            raise self.translate_error(UnavailableError(CLOSED_MESSAGE)) from None
        has_timed_out = session.check_timeout(self.last_progress_time) is not None
        if has_timed_out or self._disconnect_count >= MAX_DISCONNECT_COUNT:
            raise self.translate_error(UnavailableError(str(error))) from None
        return self._schedule_retry()

    def translate_error(self, error: Error) -> Error:
        """Return the error to raise to the user in place of `error`.

        An `UnavailableError` or `AuthenticationError` can occur before the server looks up the
        idempotency key, so it does not show whether an earlier attempt of a write was applied.
        """
        may_have_been_applied = self.write_slot is not None and self._disconnect_count > 0
        if may_have_been_applied and isinstance(error, UnavailableError | AuthenticationError):
            return OutcomeUnknownError(
                f"{error}; a write received no response. It was applied atomically or not at all; "
                "upsert and delete are idempotent and can be retried"
            )
        return error

    def _create_write_envelope(self, slot: WriteSlot) -> Envelope:
        timeout = self._session.timeout
        # With the frame count, the server detects that it has lost the records of later writes.
        if self._disconnect_count or slot.is_overtaken:
            return Envelope(self._request_id, timeout, slot.token, self._first_send_frame_count)
        return Envelope(self._request_id, timeout, slot.token, None, slot.predecessor_offset)

    def _schedule_retry(self) -> float:
        """Return the next backoff in seconds, with jitter."""
        if self.write_slot is not None:
            self.write_slot.mark_for_retry(is_outcome_unknown=self._disconnect_count > 0)
        backoff_seconds = self._backoff_seconds
        self._backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
        return backoff_seconds * _jitter_generator.uniform(0.5, 1)
