"""Multiplexes the asynchronous calls of one event loop over one connection."""

import asyncio
import contextlib
import itertools
import time
from typing import Any, NamedTuple

from shardivf.client.connection import POLL_INTERVAL_SECONDS, Connection, ConnectionLostError
from shardivf.client.retry import CLOSED_MESSAGE, ClientSession, RetryState
from shardivf.client.write_queue import WriteSlot
from shardivf.errors import Error
from shardivf.model.requests import Request
from shardivf.rpc.protocol import Reply, ReplyStatus, decode_reply
from shardivf_workers.sockets import is_readable

# A request that exceeds this size counts against `MAX_LARGE_REQUESTS_IN_FLIGHT`.
LARGE_REQUEST_BYTES = 1 << 20
# Calls beyond these limits wait in the client.
MAX_REQUESTS_IN_FLIGHT = 256
MAX_LARGE_REQUESTS_IN_FLIGHT = 2
# How often a call checks whether the handshake has finished.
_HANDSHAKE_POLL_SECONDS = 0.002


class _InFlightRequest(NamedTuple):
    state: RetryState
    final_reply: asyncio.Future[Reply]


class AsyncChannel:
    """The connection of one event loop. Only `close` may be called from another thread.

    One reader callback resolves the futures of all calls. No task ever receives from the socket,
    so canceling a task cannot discard the reply to another call.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, session: ClientSession) -> None:
        self._loop = loop
        self._session = session
        self._connection: Connection | None = None
        self._request_ids = itertools.count(1)
        self._in_flight: dict[int, _InFlightRequest] = {}
        self._request_semaphore = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)
        self._large_request_semaphore = asyncio.Semaphore(MAX_LARGE_REQUESTS_IN_FLIGHT)
        # Progress of any call on the connection restarts the timeouts of all of them.
        self._last_progress_time = 0.0
        # Runs `_check_connection` periodically while requests are in flight.
        self._check_timer: asyncio.TimerHandle | None = None

    async def call(self, request: Request) -> Any:
        request_id = next(self._request_ids)
        state = RetryState(self._session, request_id, request)
        try:
            state.start()
            is_large = len(state.message) > LARGE_REQUEST_BYTES
            semaphore = self._large_request_semaphore if is_large else self._request_semaphore
            while True:
                if state.write_slot is not None:
                    await self._wait_for_earlier_writes(state, state.write_slot)
                async with semaphore:
                    try:
                        reply = await self._run_attempt(request_id, state)
                    except ConnectionLostError as error:
                        self._apply_connection_progress(state)
                        backoff_seconds = state.handle_disconnect(error)
                    except Error as error:
                        raise state.translate_error(error) from None
                    else:
                        if reply.status != ReplyStatus.BUSY:
                            return state.get_response(reply)
                        backoff_seconds = state.handle_busy_reply()
                    await asyncio.sleep(backoff_seconds)
        finally:
            state.release_write_slot()

    def close(self) -> None:
        """Close the connection and fail the calls in flight. Any thread may call this."""
        error = ConnectionLostError(CLOSED_MESSAGE)
        if self._loop.is_running():
            self._loop.call_soon_threadsafe(self._drop_connection, error)
        else:
            self._drop_connection(error)

    async def _wait_for_earlier_writes(self, state: RetryState, slot: WriteSlot) -> None:
        """Return when the write in `slot` may be sent."""
        if not state.get_write_wait_seconds(slot):
            return
        wakeup = asyncio.Event()

        def wake_task() -> None:
            with contextlib.suppress(RuntimeError):  # The event loop is closed.
                self._loop.call_soon_threadsafe(wakeup.set)

        slot.wake = wake_task
        while wait_seconds := state.get_write_wait_seconds(slot):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(wakeup.wait(), wait_seconds)
            wakeup.clear()
        slot.wake = None

    async def _run_attempt(self, request_id: int, state: RetryState) -> Reply:
        """Send the request once, and return its final reply."""
        self._apply_connection_progress(state)
        connection = await self._get_connection(state)
        try:
            state.send_request(connection)
        except ConnectionLostError as error:
            self._read_replies()
            self._drop_connection(error)
            raise
        final_reply: asyncio.Future[Reply] = self._loop.create_future()
        self._in_flight[request_id] = _InFlightRequest(state, final_reply)
        if self._check_timer is None:
            self._schedule_check(state.last_progress_time)
        try:
            self._read_replies()
            return await final_reply
        finally:
            del self._in_flight[request_id]
            if not self._in_flight and self._check_timer is not None:
                self._check_timer.cancel()
                self._check_timer = None

    def _apply_connection_progress(self, state: RetryState) -> None:
        state.last_progress_time = max(state.last_progress_time, self._last_progress_time)

    async def _get_connection(self, state: RetryState) -> Connection:
        """Return the connection once its handshake is complete, and open it if necessary."""
        while not self._session.is_closed:
            if self._connection is None:
                self._connection = Connection(self._session.address)
                self._loop.add_reader(self._connection.socket.fileno(), self._read_replies)
            try:
                if self._connection.wait_for_handshake(timeout=0):
                    return self._connection
            except ConnectionLostError, Error:
                self._drop_connection(ConnectionLostError())
                raise
            if timeout_error := self._session.check_timeout(state.last_progress_time):
                self._drop_connection(timeout_error)
                raise timeout_error
            await asyncio.sleep(_HANDSHAKE_POLL_SECONDS)
        raise ConnectionLostError(CLOSED_MESSAGE)

    def _read_replies(self) -> None:
        """Deliver all readable replies.

        The socket's descriptor is edge-triggered, so this must follow every use of the socket.
        """
        assert self._connection is not None
        socket = self._connection.socket
        while is_readable(socket):
            reply = decode_reply(socket.recv())
            self._last_progress_time = time.monotonic()
            request = self._in_flight.get(reply.request_id)
            if request is None or request.final_reply.done():
                continue  # The call was canceled.
            if reply.status == ReplyStatus.WORKING:
                request.state.record_progress(is_write_queued=bool(reply.value))
            else:
                request.final_reply.set_result(reply)

    def _schedule_check(self, start_time: float) -> None:
        self._check_timer = self._loop.call_later(
            POLL_INTERVAL_SECONDS, self._check_connection, start_time
        )

    def _check_connection(self, start_time: float) -> None:
        """Fail the calls in flight after a disconnect or a timeout.

        The timeout runs from `start_time` or from the latest progress, whichever is later.
        """
        self._check_timer = None
        connection = self._connection
        if connection is None or not self._in_flight:
            return
        self._read_replies()
        if connection.has_transfer_advanced():
            self._last_progress_time = time.monotonic()
            for request in self._in_flight.values():
                request.state.record_progress()
        if connection.is_disconnected():
            self._drop_connection(connection.create_disconnect_error())
        elif error := self._session.check_timeout(max(start_time, self._last_progress_time)):
            self._drop_connection(error)
        else:
            self._schedule_check(start_time)

    def _drop_connection(self, error: ConnectionLostError) -> None:
        """Close the connection, and fail each call in flight with its own copy of `error`."""
        connection = self._connection
        if connection is None:
            return
        self._connection = None
        if not self._loop.is_closed():
            self._loop.remove_reader(connection.socket.fileno())
            for request in self._in_flight.values():
                if not request.final_reply.done():
                    request.final_reply.set_exception(ConnectionLostError(*error.args))
        connection.close()
