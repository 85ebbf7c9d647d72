"""The server's state for a request and for a connection, and the interface of a front end."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from shardivf.collection.queued_write import QueuedWrite
from shardivf.model.request_table import Permission
from shardivf.model.requests import IdempotencyKey, Request


class Frontend(Protocol):
    """The callbacks through which the dispatcher reaches the source of a request.

    They run on the dispatcher's threads, so they must be thread-safe.
    """

    def decode_request(self, context: RequestContext) -> Request:
        """Return the unvalidated request in `context.body`."""

    def report_write_queued(self, context: RequestContext) -> None:
        """Report that a pool thread has fixed the position of a write in the commit order."""

    def deliver_responses(
        self, contexts: Sequence[RequestContext], responses: Sequence[Any]
    ) -> None:
        """Deliver one typed response per context. If this raises, `deliver_error` follows."""

    def deliver_error(self, contexts: Sequence[RequestContext], error: Exception) -> None:
        """Deliver `error` as the result of each of `contexts`."""


class SendTracker(Protocol):
    """Reports whether the transport has finished sending a reply."""

    @property
    def done(self) -> bool: ...


class UnsentReply(NamedTuple):
    tracker: SendTracker
    size_bytes: int


@dataclass(eq=False, slots=True)
class ConnectionState:
    """The resources that one client connection uses. Only the front end's thread accesses it."""

    # Identifies the connection to its front end. It must be hashable.
    peer: Any
    in_flight_count: int = 0
    # The total size of the large requests in flight.
    in_flight_bytes: int = 0
    # The number of requests that occupy a pool thread.
    thread_count: int = 0
    # Admitted requests that wait for a pool thread, in arrival order.
    waiting_requests: deque[RequestContext] = field(default_factory=deque)
    # Large replies that are still in the server's memory.
    unsent_replies: list[UnsentReply] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class RequestContext:
    """One request, from its arrival to its final reply."""

    frontend: Frontend
    connection: ConnectionState
    request_id: int
    # The encoded request.
    body: memoryview
    permission: Permission
    # The seconds that the client waits without progress.
    timeout: float
    arrival_time: float
    # Only a write has an idempotency key.
    idempotency_key: IdempotencyKey | None = None
    # If nonzero, the write must follow the one whose sequence number is lower by this much.
    predecessor_offset: int = 0
    # Set once the body is decoded, authorized and validated.
    request: Request | None = None
    # Set once a write has its position in the commit order. It can then no longer be rejected.
    queued_write: QueuedWrite | None = None
    # The client has been told that the write is queued.
    is_acknowledged: bool = False
    # The request counts toward `connection.thread_count`.
    has_thread: bool = False
    # The collection enforces the request's timeout, so keep-alives cannot prolong it indefinitely.
    is_dispatched: bool = False
    last_keepalive_time: float = 0.0
