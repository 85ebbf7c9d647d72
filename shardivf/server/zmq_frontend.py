"""The ZeroMQ front end: an event loop that receives requests and sends replies and keep-alives.

One thread runs the loop and owns the sockets. It never waits for the collection or for a client.
The dispatcher's threads return results through queues, and wake the loop through a pipe.
"""

import contextlib
import os
import queue
import select
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import zmq

from shardivf.errors import InvalidInputError, UnavailableError
from shardivf.model.request_table import encode_response
from shardivf.model.requests import Request
from shardivf.rpc import protocol
from shardivf.rpc.protocol import MAX_SMALL_MESSAGE_BYTES, ReplyStatus
from shardivf.server.admission_control import AdmissionController, is_backpressured
from shardivf.server.dispatcher import RequestDispatcher, is_lightweight
from shardivf.server.metrics import MetricsExporter
from shardivf.server.request_context import ConnectionState, RequestContext, UnsentReply
from shardivf.server.write_sequencer import WriteSequencer
from shardivf.server.zmq_listeners import Listener
from shardivf_workers.sockets import is_readable, receive_frames

# The interval of the periodic tasks while requests are in flight, and while none are.
TICK_SECONDS = 0.02
IDLE_TICK_SECONDS = 0.1
# The number of keep-alives that a request receives within the client's timeout.
KEEPALIVES_PER_TIMEOUT = 4
# At shutdown, clients have this long to receive their last replies.
SHUTDOWN_LINGER_MILLISECONDS = 1000
# The capacity of a pipe on Linux, so that one read consumes all pending wakeups.
_WAKE_PIPE_BYTES = 1 << 16
# pyzmq accepts plain integers faster than enum members.
_SNDMORE = int(zmq.SNDMORE)
_DONTWAIT = int(zmq.DONTWAIT)


class _Completion(NamedTuple):
    """A finished request. If `reply` is None, the client is left to retry on the next server."""

    context: RequestContext
    reply: bytes | None
    error_type: type[Exception] | None = None


class ZmqFrontend:
    """Serves the requests that arrive on `listeners`, and implements `Frontend`.

    The peer of each connection is a pair of a listener's socket and a ZeroMQ routing id.
    """

    def __init__(
        self,
        listeners: list[Listener],
        dispatcher: RequestDispatcher,
        metrics: MetricsExporter | None,
    ) -> None:
        self.admission = AdmissionController()
        self._listeners = listeners
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._sequencer = WriteSequencer()
        self._is_stopping = False
        self._completions: queue.SimpleQueue[_Completion] = queue.SimpleQueue()
        self._writes_queued_by_pool: queue.SimpleQueue[RequestContext] = queue.SimpleQueue()
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_reader, False)
        os.set_blocking(self._wake_writer, False)

    def run(self) -> None:
        """Run the event loop until `stop` is called."""
        sockets = [listener.socket for listener in self._listeners]
        poller = select.poll()
        poller.register(self._wake_reader, select.POLLIN)
        for socket in sockets:
            poller.register(socket.fileno(), select.POLLIN)
        next_tick_time = 0.0
        while not self._is_stopping:
            self._process_dispatcher_results()
            now = time.monotonic()
            if now >= next_tick_time:
                self._run_periodic_tasks(now)
                next_tick_time = now + TICK_SECONDS
            for listener in self._listeners:
                if is_readable(listener.socket):
                    self._receive_request(listener, now)
            # ZeroMQ's descriptors are edge-triggered, so wait only if all sockets are drained.
            if not any(map(is_readable, sockets)):
                timeout = TICK_SECONDS if self.admission.in_flight else IDLE_TICK_SECONDS
                if (self._wake_reader, select.POLLIN) in poller.poll(1000 * timeout):
                    os.read(self._wake_reader, _WAKE_PIPE_BYTES)
        self._submit_queued_writes()

    def stop(self) -> None:
        """Make `run` return. Any thread or a signal handler may call this."""
        self._is_stopping = True

    def flush_replies(self) -> None:
        """Send the remaining replies. Call this after `run`, once the dispatcher is closed."""
        self._process_dispatcher_results()
        for listener in self._listeners:
            listener.socket.linger = SHUTDOWN_LINGER_MILLISECONDS

    def close(self) -> None:
        os.close(self._wake_reader)
        os.close(self._wake_writer)

    # The `Frontend` interface, which the dispatcher's threads call.

    def decode_request(self, context: RequestContext) -> Request:
        return protocol.decode_request(context.body)

    def report_write_queued(self, context: RequestContext) -> None:
        self._writes_queued_by_pool.put(context)
        self._wake_loop()

    def deliver_responses(
        self, contexts: Sequence[RequestContext], responses: Sequence[Any]
    ) -> None:
        # All replies are encoded before any is queued, so that a failure delivers none of them.
        completions = [
            _Completion(context, self._encode_response(context, response))
            for context, response in zip(contexts, responses, strict=True)
        ]
        for completion in completions:
            self._completions.put(completion)
        self._wake_loop()

    def deliver_error(self, contexts: Sequence[RequestContext], error: Exception) -> None:
        is_caused_by_shutdown = self._dispatcher.is_closing and isinstance(error, UnavailableError)
        for context in contexts:
            reply = None
            if not is_caused_by_shutdown:
                reply = protocol.encode_error_reply(context.request_id, error)
            self._completions.put(_Completion(context, reply, type(error)))
        self._wake_loop()

    def _encode_response(self, context: RequestContext, response: Any) -> bytes:
        assert context.request is not None
        value = encode_response(context.request, response)
        frame_count = self._dispatcher.frame_count
        return protocol.encode_reply(context.request_id, ReplyStatus.DONE, value, frame_count)

    def _wake_loop(self) -> None:
        with contextlib.suppress(BlockingIOError):  # A full pipe already wakes the loop.
            os.write(self._wake_writer, b"\0")

    # The remaining methods run on the event loop's thread.

    def _receive_request(self, listener: Listener, now: float) -> None:
        """Read one request from `listener`, and execute, start or reject it."""
        routing_id, *frames = receive_frames(listener.socket)
        connection = self.admission.get_connection((listener.socket, routing_id.bytes))
        request_id = 0
        try:
            message = frames[0].buffer
            envelope = protocol.decode_envelope(message)
            request_id = envelope.request_id
            if len(frames) > 1:
                raise InvalidInputError("malformed request: it has more than one frame")
            context = RequestContext(
                self,
                connection,
                request_id,
                message[protocol.ENVELOPE_BYTES :],
                listener.get_permission(frames[0]),
                envelope.timeout,
                now,
                protocol.get_idempotency_key(envelope),
                envelope.predecessor_offset,
            )
            # Validating a large request here would delay all other clients.
            if len(context.body) <= MAX_SMALL_MESSAGE_BYTES:
                request = protocol.decode_request(context.body)
                context.request = self._dispatcher.prepare_request(request, context.permission)
        except Exception as error:
            if self._metrics is not None:
                self._metrics.record_request(None, time.monotonic() - now, type(error))
            self._send_reply(connection, protocol.encode_error_reply(request_id, error))
            return
        # Under load the threads have more throughput: they form batches and use the workers.
        is_idle = not self.admission.in_flight and not is_readable(listener.socket)
        if is_idle and self._try_respond_inline(context):
            return
        if not self.admission.try_admit(context):
            if self._metrics is not None:
                self._metrics.record_overload_rejection()
            self._send_busy_reply(context)
        elif is_lightweight(context.request):
            self._dispatcher.submit(context)
        elif context.idempotency_key is None or not self._sequencer.hold_write_if_out_of_order(
            context
        ):
            self._start_requests([context])

    def _try_respond_inline(self, context: RequestContext) -> bool:
        """Execute a cheap search on this thread and send its reply, or return False."""
        if is_backpressured(context.connection):
            return False
        response = self._dispatcher.try_execute_inline(context.request)
        if response is None:
            return False
        try:
            reply = self._encode_response(context, response)
        except MemoryError:  # If it recurs on a dispatcher thread, the client is told.
            return False
        if self._metrics is not None:
            elapsed_seconds = time.monotonic() - context.arrival_time
            self._metrics.record_request(context.request, elapsed_seconds, None)
        self._send_reply(context.connection, reply)
        return True

    def _start_requests(self, contexts: list[RequestContext]) -> None:
        """Make admitted requests wait for pool threads, along with any writes that they unblock.

        A small write is queued here, without a thread, so its order is fixed on arrival.
        """
        ready_requests = deque(contexts)
        while ready_requests and not self._is_stopping:
            context = ready_requests.popleft()
            if context.idempotency_key is not None and self._dispatcher.try_queue_write(context):
                ready_requests.extend(self._sequencer.record_queued(context))
            context.connection.waiting_requests.append(context)
            self._submit_waiting_requests(context.connection)

    def _submit_waiting_requests(self, connection: ConnectionState) -> None:
        if is_backpressured(connection):
            for rejected_request in self.admission.reject_waiting_requests(connection):
                self._send_busy_reply(rejected_request)
        while not self._is_stopping:
            context = self.admission.pop_runnable_request(connection)
            if context is None:
                break
            self._dispatcher.submit(context)

    def _submit_queued_writes(self) -> None:
        """At shutdown, give each queued write a thread, so that its client learns the result."""
        for connection in self.admission.connections.values():
            self.admission.reject_waiting_requests(connection)
            while connection.waiting_requests:
                self._dispatcher.submit(connection.waiting_requests.popleft())

    def _process_dispatcher_results(self) -> None:
        while not self._writes_queued_by_pool.empty():
            context = self._writes_queued_by_pool.get()
            # An acknowledgment must not follow the final reply.
            if context in self.admission.in_flight:
                self._acknowledge_write(context)
            if context.idempotency_key is not None:
                self._start_requests(self._sequencer.record_queued(context))
        while not self._completions.empty():
            context, reply, error_type = self._completions.get()
            self.admission.release(context)
            if self._metrics is not None:
                elapsed_seconds = time.monotonic() - context.arrival_time
                self._metrics.record_request(context.request, elapsed_seconds, error_type)
            if reply is not None:
                self._send_reply(context.connection, reply)
            if context.connection.waiting_requests:
                self._submit_waiting_requests(context.connection)

    def _run_periodic_tasks(self, now: float) -> None:
        for context in self._sequencer.pop_expired_writes(now):
            self.admission.release(context)
            self._send_busy_reply(context)
        self._send_keepalives(now)
        self.admission.remove_idle_connections()
        for listener in self._listeners:
            listener.run_periodic_tasks()

    def _send_keepalives(self, now: float) -> None:
        """Restart the client's timeout for each request that is making progress.

        A small write is acknowledged only here, after one tick. Its successor is normally pipelined
        and needs no acknowledgment, and its final reply normally comes sooner.
        """
        for context in list(self.admission.in_flight):
            if context.queued_write is not None and now - context.arrival_time >= TICK_SECONDS:
                self._acknowledge_write(context)
            previous_time = max(context.arrival_time, context.last_keepalive_time)
            is_due = now - previous_time > context.timeout / KEEPALIVES_PER_TIMEOUT
            # A request that waits for a thread advances as long as other requests succeed.
            is_advancing = (
                context.is_dispatched or self._dispatcher.last_success_time > previous_time
            )
            if is_due and is_advancing:
                context.last_keepalive_time = now
                reply = protocol.encode_reply(context.request_id, ReplyStatus.WORKING)
                self._send_reply(context.connection, reply)

    def _acknowledge_write(self, context: RequestContext) -> None:
        if not context.is_acknowledged:
            context.is_acknowledged = True
            reply = protocol.encode_reply(context.request_id, ReplyStatus.WORKING, True)
            self._send_reply(context.connection, reply)

    def _send_busy_reply(self, context: RequestContext) -> None:
        reply = protocol.encode_reply(context.request_id, ReplyStatus.BUSY)
        self._send_reply(context.connection, reply)

    def _send_reply(self, connection: ConnectionState, reply: bytes) -> None:
        socket, routing_id = connection.peer
        try:
            socket.send(routing_id, _SNDMORE | _DONTWAIT)
        except zmq.ZMQError:  # The client has disconnected, or has reached the high-water mark.
            self.admission.reject_waiting_requests(connection)
            return
        if len(reply) <= MAX_SMALL_MESSAGE_BYTES:
            socket.send(reply, _DONTWAIT)
        else:
            tracker = socket.send(reply, _DONTWAIT, copy=False, track=True)
            connection.unsent_replies.append(UnsentReply(tracker, len(reply)))
