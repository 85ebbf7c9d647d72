"""ZeroMQ helpers for workers, servers and clients."""

import os
import select
import time
from typing import Any

import zmq

from shardivf_workers.serialization import decode_message

# A running worker sends a heartbeat at least this often.
HEARTBEAT_INTERVAL_SECONDS = 0.25

# Operations on plain integers are faster than on pyzmq's enums.
ZMQ_EVENTS = int(zmq.EVENTS)
ZMQ_POLLIN = int(zmq.POLLIN)
_ZMQ_SNDMORE = int(zmq.SNDMORE)

# The number of file descriptors that must be free for libzmq to start a context.
_CONTEXT_DESCRIPTOR_COUNT = 8
# The limit on the sockets of one context.
_MAX_SOCKET_COUNT = 1 << 14


def create_context() -> zmq.Context:
    """Return a context whose I/O threads are running.

    libzmq aborts the process if it runs out of descriptors while it starts them, so this function
    first checks that enough are free, and raises `OSError` otherwise.
    """
    descriptors: list[int] = []
    try:
        while len(descriptors) < _CONTEXT_DESCRIPTOR_COUNT:
            descriptors += os.pipe()
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    context = zmq.Context()
    context.max_sockets = _MAX_SOCKET_COUNT
    context.socket(zmq.PAIR).close()  # The first socket starts the threads.
    return context


def create_socket(context: zmq.Context, socket_type: int) -> zmq.Socket:
    """Return a socket with unbounded queues, which discards unsent messages when it is closed."""
    socket = context.socket(socket_type)
    socket.linger = 0
    socket.sndhwm = 0
    socket.rcvhwm = 0
    return socket


def send_message(socket: zmq.Socket, message: bytes, routing_id: zmq.Frame | None = None) -> None:
    """Send `message` as one frame. A ROUTER socket needs `routing_id`, but does not transmit it."""
    if routing_id is not None:
        socket.send(routing_id, _ZMQ_SNDMORE)
    socket.send(message)


def is_readable(socket: Any) -> bool:
    """Return whether a message can be received from `socket` without blocking."""
    return bool(socket.get(ZMQ_EVENTS) & ZMQ_POLLIN)


def wait_for_message(
    socket: zmq.Socket, timeout: float, abort_descriptor: int | None = None
) -> bool:
    """Return whether `socket` has a message within `timeout` seconds.

    The wait also ends when `abort_descriptor` is readable. Signals do not extend it, as they do
    in pyzmq's `poll`, which measures the elapsed time in whole seconds.
    """
    deadline = time.monotonic() + timeout
    poller = select.poll()
    poller.register(socket.fileno(), select.POLLIN)
    if abort_descriptor is not None:
        poller.register(abort_descriptor, select.POLLIN)
    while not is_readable(socket):
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds <= 0:
            return False
        if abort_descriptor in dict(poller.poll(1000 * remaining_seconds)):
            return is_readable(socket)
    return True


def receive_response(socket: zmq.Socket) -> Any:
    """Receive and decode one message.

    The bytes are copied, because the destructor of a `zmq.Frame` suppresses `KeyboardInterrupt`.
    """
    return decode_message([bytearray(socket.recv())])


def receive_frames(socket: zmq.Socket) -> list[zmq.Frame]:
    """Receive all frames of a message. On a ROUTER socket, the first is the routing id."""
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return frames
