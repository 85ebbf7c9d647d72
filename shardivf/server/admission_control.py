"""Load shedding: which requests the server accepts, and when each gets a pool thread.

This module performs no I/O, and is not thread-safe. A rejected request was not executed, so the
client can resend it.
"""

from collections import deque
from collections.abc import Hashable

from shardivf.rpc.protocol import MAX_SMALL_MESSAGE_BYTES
from shardivf.server.request_context import ConnectionState, RequestContext

# Limits on the requests in flight from all connections. A single request may exceed a byte limit.
MAX_IN_FLIGHT_REQUEST_COUNT = 8192
MAX_IN_FLIGHT_BYTES = 512 << 20
# The same limits for one connection.
MAX_REQUESTS_PER_CONNECTION = 1024
MAX_BYTES_PER_CONNECTION = 256 << 20
# The number of pool threads that one connection can occupy.
MAX_THREADS_PER_CONNECTION = 16
# While a connection has more unsent replies than this, its requests are rejected.
MAX_UNSENT_REPLY_BYTES = 64 << 20


def is_backpressured(connection: ConnectionState) -> bool:
    """Return whether the client has too many unread replies. This also prunes the sent ones."""
    if not connection.unsent_replies:
        return False
    connection.unsent_replies = [
        reply for reply in connection.unsent_replies if not reply.tracker.done
    ]
    return sum(reply.size_bytes for reply in connection.unsent_replies) > MAX_UNSENT_REPLY_BYTES


class AdmissionController:
    """Accounts for the requests in flight, in total and per connection.

    Attributes:
        in_flight: The requests that were admitted and are not yet released.
        connections: The state of each recently active connection, by peer.
    """

    def __init__(self) -> None:
        self.in_flight: set[RequestContext] = set()
        self.connections: dict[Hashable, ConnectionState] = {}
        self._in_flight_bytes = 0

    def get_connection(self, peer: Hashable) -> ConnectionState:
        """Return the state of the connection to `peer`, and create it if necessary."""
        connection = self.connections.get(peer)
        if connection is None:
            connection = ConnectionState(peer)
            self.connections[peer] = connection
        return connection

    def try_admit(self, context: RequestContext) -> bool:
        """Return whether the request is within the limits. If so, `release` must follow."""
        connection = context.connection
        if (
            len(self.in_flight) >= MAX_IN_FLIGHT_REQUEST_COUNT
            or connection.in_flight_count >= MAX_REQUESTS_PER_CONNECTION
            or is_backpressured(connection)
        ):
            return False
        size_bytes = _get_accounted_bytes(context)
        if size_bytes and (
            _exceeds_limit(self._in_flight_bytes, size_bytes, MAX_IN_FLIGHT_BYTES)
            or _exceeds_limit(connection.in_flight_bytes, size_bytes, MAX_BYTES_PER_CONNECTION)
        ):
            return False
        self.in_flight.add(context)
        self._in_flight_bytes += size_bytes
        connection.in_flight_count += 1
        connection.in_flight_bytes += size_bytes
        return True

    def release(self, context: RequestContext) -> None:
        """Release the resources of an admitted request."""
        connection = context.connection
        size_bytes = _get_accounted_bytes(context)
        self.in_flight.remove(context)
        self._in_flight_bytes -= size_bytes
        connection.in_flight_count -= 1
        connection.in_flight_bytes -= size_bytes
        if context.has_thread:
            connection.thread_count -= 1

    def pop_runnable_request(self, connection: ConnectionState) -> RequestContext | None:
        """Return the oldest waiting request, if `connection` may occupy another pool thread."""
        if not connection.waiting_requests or connection.thread_count >= MAX_THREADS_PER_CONNECTION:
            return None
        context = connection.waiting_requests.popleft()
        context.has_thread = True
        connection.thread_count += 1
        return context

    def reject_waiting_requests(self, connection: ConnectionState) -> list[RequestContext]:
        """Release and return the waiting requests of `connection`, except queued writes."""
        waiting_requests = connection.waiting_requests
        rejected_requests = [
            context for context in waiting_requests if context.queued_write is None
        ]
        connection.waiting_requests = deque(
            context for context in waiting_requests if context.queued_write is not None
        )
        for context in rejected_requests:
            self.release(context)
        return rejected_requests

    def remove_idle_connections(self) -> None:
        """Drop the state of connections that have no requests in flight and no unsent replies."""
        self.connections = {
            peer: connection
            for peer, connection in self.connections.items()
            if connection.in_flight_count
            or is_backpressured(connection)
            or connection.unsent_replies
        }


def _get_accounted_bytes(context: RequestContext) -> int:
    """Return the size that counts toward the byte limits. Small requests are only counted."""
    size_bytes = len(context.body)
    return size_bytes if size_bytes > MAX_SMALL_MESSAGE_BYTES else 0


def _exceeds_limit(used_bytes: int, requested_bytes: int, max_bytes: int) -> bool:
    """Return whether a request does not fit. Any request fits if nothing is in use."""
    return used_bytes > 0 and used_bytes + requested_bytes > max_bytes
