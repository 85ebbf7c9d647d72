"""A server on a thread of the test process, and a TCP proxy that can drop its responses."""

import contextlib
import math
import select
import socket
import threading
import time

from shardivf.model.options import Options
from shardivf.server.server import Server

SERVER_TIMEOUT_SECONDS = 30
# The proxy drops only responses to requests above this size, which excludes the handshake.
LARGE_REQUEST_BYTES = 1000
# A small receive buffer makes the proxy's rate limit apply to the client's sends.
PROXY_RECEIVE_BUFFER_BYTES = 1 << 14
PROXY_CHUNK_BYTES = 1 << 16


@contextlib.contextmanager
def run_server_in_thread(directory, listen=None, metrics=None, **options):
    """Yield a running `Server`, which starts much faster than a server process."""
    server = Server(str(directory), Options(**options), SERVER_TIMEOUT_SECONDS, listen, metrics)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join()


class FaultInjectingProxy:
    """Forwards TCP connections from `self.endpoint` to the loopback port of `server_endpoint`.

    For the next `responses_to_drop` large requests, it closes the connection instead of forwarding
    the response. `bytes_per_second` limits its rate. `forwarded_bytes` holds all data that it has
    received, in both directions.
    """

    def __init__(self, server_endpoint):
        self._server_address = ("127.0.0.1", int(server_endpoint.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, PROXY_RECEIVE_BUFFER_BYTES)
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.responses_to_drop = 0
        self.bytes_per_second = math.inf
        self.forwarded_bytes = b""
        self._thread = threading.Thread(target=self._accept_connections)
        self._thread.start()

    def _accept_connections(self):
        with contextlib.suppress(OSError):  # `close` makes `accept` raise.
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._forward_data, args=(client,), daemon=True).start()

    def _forward_data(self, client):
        with (
            client,
            contextlib.suppress(OSError),
            socket.create_connection(self._server_address) as server,
        ):
            request_bytes = 0
            while True:
                readable_sockets, _, _ = select.select([client, server], [], [])
                source = readable_sockets[0]
                data = source.recv(PROXY_CHUNK_BYTES)
                if not data:
                    return
                self.forwarded_bytes += data
                time.sleep(len(data) / self.bytes_per_second)
                if source is client:
                    request_bytes += len(data)
                    server.sendall(data)
                elif request_bytes > LARGE_REQUEST_BYTES and self.responses_to_drop:
                    self.responses_to_drop -= 1
                    return
                else:
                    request_bytes = 0
                    client.sendall(data)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._thread.join()
