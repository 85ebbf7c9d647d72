"""The worker process, which executes shard operations in the order in which it receives them.

Usage: python -m shardivf_workers SOCKET_PATH LIVENESS_FD QUERY_BUFFER_FD ARENA_FD ARENA_FD

It exits when the parent process closes its end of the liveness socket.
"""

import os
import select
import shutil
import sys
import threading
from collections.abc import Sequence

import zmq

from shardivf_workers import sockets
from shardivf_workers.serialization import ERROR_KEY, decode_message, encode_message
from shardivf_workers.shared_memory import SharedMemoryError

# The position of the queries among the arguments of `Shard.scan`.
_QUERIES_ARGUMENT_INDEX = 1


def monitor_parent(liveness_descriptor: int, socket_path: str) -> None:
    """Send heartbeats until the liveness socket closes, then terminate the process.

    A heartbeat updates the modification time of the stderr file. This function runs on its own
    thread, so that it also works during startup and during a scan.
    """
    poller = select.poll()
    poller.register(liveness_descriptor, select.POLLIN)
    while not poller.poll(1000 * sockets.HEARTBEAT_INTERVAL_SECONDS / 2):
        os.utime(sys.stderr.fileno())
    shutil.rmtree(os.path.dirname(socket_path), ignore_errors=True)
    os._exit(0)


def serve_requests(
    socket_path: str, query_buffer_descriptor: int, arena_descriptors: Sequence[int]
) -> None:
    """Bind `socket_path` and respond to (operation, arguments) requests forever."""
    socket = sockets.create_socket(sockets.create_context(), zmq.ROUTER)
    socket.bind(f"ipc://{socket_path}")

    # Importing Numba is slow, so it happens after the heartbeat and the socket have started.
    from shardivf_workers.kernels.runtime.jit import load_kernels
    from shardivf_workers.query_buffer import SharedQueryBuffer
    from shardivf_workers.shard import Operation, Shard

    load_kernels()
    shard = Shard(arena_descriptors)
    query_buffer = SharedQueryBuffer(query_buffer_descriptor)
    while True:
        routing_id, *frames = sockets.receive_frames(socket)
        operation, arguments = decode_message(frames)
        if operation == Operation.SCAN:
            queries = query_buffer.read_queries(arguments[_QUERIES_ARGUMENT_INDEX])
            arguments[_QUERIES_ARGUMENT_INDEX] = queries
        try:
            response = shard.execute(operation, arguments)
        except SharedMemoryError as error:
            # Exiting would not help, because a replacement worker would fail in the same way.
            response = {ERROR_KEY: str(error)}
        sockets.send_message(socket, encode_message(response), routing_id)


def main() -> None:
    socket_path = sys.argv[1]
    liveness_descriptor, query_buffer_descriptor, *arena_descriptors = map(int, sys.argv[2:])
    monitor_thread = threading.Thread(
        target=monitor_parent, args=(liveness_descriptor, socket_path), daemon=True
    )
    monitor_thread.start()
    serve_requests(socket_path, query_buffer_descriptor, arena_descriptors)


if __name__ == "__main__":
    main()
