"""The transport of a handle from `connect`, and its blocking calls."""

import asyncio
import contextlib
import os
import queue
import time
import weakref
from functools import partial
from typing import Any

from shardivf.client.connection import POLL_INTERVAL_SECONDS, Connection, ConnectionLostError
from shardivf.client.remote_async import AsyncChannel
from shardivf.client.retry import CLOSED_MESSAGE, ClientSession, RetryState
from shardivf.client.write_queue import WriteQueue, WriteSlot
from shardivf.errors import Error, UnavailableError
from shardivf.model.requests import DescribeRequest, Request
from shardivf.model.responses import DescribeResponse
from shardivf.rpc.address import Address
from shardivf.rpc.protocol import Reply, ReplyStatus
from shardivf_workers.sockets import wait_for_message

type _ChannelsByLoop = dict[asyncio.AbstractEventLoop, AsyncChannel]

# A blocking call has exclusive use of its connection, so it needs no unique request id.
_BLOCKING_REQUEST_ID = 0
_transports: weakref.WeakSet[RemoteTransport] = weakref.WeakSet()
# In a forked child, this keeps the parent's sockets referenced. Even closing them is unsafe.
_inherited_sockets: list[object] = []


class RemoteTransport:
    """Sends requests to a server. It is thread-safe, and survives `fork` and pickling.

    Each blocking call takes a connection from a pool. All asynchronous calls of one event loop
    share one `AsyncChannel`.

    Args:
        timeout: The seconds that a call may go without progress.
        metric: The index's metric, if it is known. Otherwise the constructor requests it.
    """

    def __init__(self, address: Address, timeout: float, metric: str | None = None) -> None:
        self._session = ClientSession(address, timeout, has_connected=metric is not None)
        self._dim: int | None = None
        self._create_connection_pool()
        _transports.add(self)
        self.metric = self._describe_index().metric if metric is None else metric

    @property
    def dim(self) -> int | None:
        if self._dim is None:
            self._describe_index()
        return self._dim

    def call(self, request: Request) -> Any:
        state = RetryState(self._session, _BLOCKING_REQUEST_ID, request)
        try:
            state.start()
            if (slot := state.write_slot) is not None and slot.predecessor is not None:
                # Writes from this thread's event loop cannot advance while this call blocks it.
                self._session.write_queue.remove_stalled(slot, slot.thread_id)
            while True:
                if slot is not None:
                    _wait_for_earlier_writes(state, slot)
                try:
                    reply = self._run_attempt(state)
                except ConnectionLostError as error:
                    _close_connections(self._idle_connections)  # They have the same server.
                    backoff_seconds = state.handle_disconnect(error)
                except Error as error:
                    raise state.translate_error(error) from None
                else:
                    if reply.status != ReplyStatus.BUSY:
                        return state.get_response(reply)
                    backoff_seconds = state.handle_busy_reply()
                time.sleep(backoff_seconds)
        finally:
            state.release_write_slot()

    async def call_async(self, request: Request) -> Any:
        loop = asyncio.get_running_loop()
        if loop not in self._channels:
            self._remove_channels_of_closed_loops()
            self._channels[loop] = AsyncChannel(loop, self._session)
        return await self._channels[loop].call(request)

    def close(self) -> None:
        self._session.is_closed = True
        self._finalizer()

    def reset_after_fork(self) -> None:
        """In a forked child, abandon the parent's connections and start a new write session."""
        _inherited_sockets.append(self._finalizer.detach())
        self._session.write_queue = WriteQueue()
        self._create_connection_pool()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._session.is_closed:
            raise UnavailableError(CLOSED_MESSAGE)
        return RemoteTransport, (self._session.address, self._session.timeout, self.metric)

    def __str__(self) -> str:
        description = f"connected to {self._session.address.location!r}, {self.metric}"
        return f"{description}, closed" if self._session.is_closed else description

    def _create_connection_pool(self) -> None:
        self._idle_connections: list[Connection] = []
        self._channels: _ChannelsByLoop = {}
        self._finalizer = weakref.finalize(
            self, _close_all_sockets, self._idle_connections, self._channels
        )

    def _describe_index(self) -> DescribeResponse:
        response: DescribeResponse = self.call(DescribeRequest())
        self._dim = response.dim
        return response

    def _run_attempt(self, state: RetryState) -> Reply:
        """Send the request once, and return its final reply."""
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            connection = Connection(self._session.address)
        try:
            while not connection.wait_for_handshake(POLL_INTERVAL_SECONDS):
                if timeout_error := self._session.check_timeout(state.last_progress_time):
                    raise timeout_error
            state.send_request(connection)
            while True:
                reply = connection.receive_reply(POLL_INTERVAL_SECONDS)
                if reply is None:
                    self._check_connection(connection, state)
                elif reply.status == ReplyStatus.WORKING:
                    state.record_progress(is_write_queued=bool(reply.value))
                else:
                    break
        except BaseException:
            # The reply could still arrive, and the next call would mistake it for its own.
            connection.close()
            raise
        self._idle_connections.append(connection)
        if self._session.is_closed:
            _close_connections(self._idle_connections)
        return reply

    def _check_connection(self, connection: Connection, state: RetryState) -> None:
        """Raise `ConnectionLostError` after a disconnect or timeout, unless a reply is readable."""
        if connection.has_transfer_advanced():
            state.record_progress()
        if connection.is_disconnected():
            raise connection.create_disconnect_error()
        timeout_error = self._session.check_timeout(state.last_progress_time)
        # The extra wait lets a reply be delivered if this process was suspended past the deadline.
        if timeout_error and not wait_for_message(connection.socket, POLL_INTERVAL_SECONDS):
            raise timeout_error

    def _remove_channels_of_closed_loops(self) -> None:
        for loop in list(self._channels):
            # The thread of another event loop may remove the same channel concurrently.
            if loop.is_closed() and (channel := self._channels.pop(loop, None)):
                channel.close()


def _wait_for_earlier_writes(state: RetryState, slot: WriteSlot) -> None:
    """Block until the write in `slot` may be sent."""
    if not state.get_write_wait_seconds(slot):
        return
    wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
    slot.wake = partial(wakeups.put, None)
    while wait_seconds := state.get_write_wait_seconds(slot):
        with contextlib.suppress(queue.Empty):
            wakeups.get(timeout=wait_seconds)
    slot.wake = None


def _close_connections(connections: list[Connection]) -> None:
    """Remove and close all of `connections`, from which other threads may pop concurrently."""
    with contextlib.suppress(IndexError):
        while True:
            connections.pop().close()


def _close_all_sockets(connections: list[Connection], channels: _ChannelsByLoop) -> None:
    _close_connections(connections)
    with contextlib.suppress(KeyError):
        while True:
            _, channel = channels.popitem()
            channel.close()


def _reset_transports_after_fork() -> None:
    for transport in _transports:
        transport.reset_after_fork()


os.register_at_fork(after_in_child=_reset_transports_after_fork)
