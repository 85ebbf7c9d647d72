"""One client socket to a server: its handshake, and detection of a lost connection."""

import contextlib
import os
import select
import socket
import struct
import sys
from typing import Any, NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from shardivf.common import owner_file
from shardivf.errors import AuthenticationError, UnavailableError, translate_resource_error
from shardivf.rpc.address import Address, get_tcp_options, parse_tcp_url, resolve_endpoint
from shardivf.rpc.keys import load_client_key
from shardivf.rpc.protocol import Reply, decode_reply
from shardivf_workers.sockets import (
    ZMQ_EVENTS,
    ZMQ_POLLIN,
    create_context,
    create_socket,
    wait_for_message,
)

# How often a waiting client checks its connection and its timeout.
POLL_INTERVAL_SECONDS = 0.1
_HANDSHAKE_EVENTS = zmq.Event.ALL & ~(zmq.Event.CONNECT_DELAYED | zmq.Event.MONITOR_STOPPED)
# pyzmq accepts a plain integer faster than an enum member.
_DONTWAIT = int(zmq.DONTWAIT)
# The fields `tcpi_bytes_acked` and `tcpi_bytes_received` of Linux's `struct tcp_info`.
_TCP_BYTE_COUNTERS = struct.Struct("=120x2Q")
# A TCP transfer counts as progress if it advances by this much between two checks.
_MIN_PROGRESS_BYTES = 1024
# Every ZeroMQ peer starts its greeting with this byte.
_ZMTP_SIGNATURE_BYTE = b"\xff"
# A forked child must not use its parent's context.
_contexts_by_pid: dict[int, zmq.Context] = {}


class ConnectionLostError(Exception):
    """The server is unreachable, has disconnected or has timed out. Users never see this error."""


class HandshakeError(ConnectionLostError):
    """A ZeroMQ server aborted the handshake, as it does for a key created for another server."""


class _Endpoint(NamedTuple):
    url: str
    socket_options: dict[str, Any]


class Connection:
    """A connection to one server process, for use by one thread at a time.

    It never reconnects, so the loss of a message is always detected.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        # libzmq's descriptor for the underlying stream, once it is connected.
        self._stream_descriptor: int | None = None
        self._transferred_bytes = 0
        # Reports the result of the handshake, and is None afterward.
        self._monitor: zmq.Socket | None = None
        with contextlib.ExitStack() as exit_stack:
            try:
                endpoint = _find_endpoint(address, exit_stack)
                self.socket: Any = create_socket(_get_context(), zmq.DEALER)
            except (OSError, zmq.ZMQError) as error:
                if resource_error := translate_resource_error(error):
                    raise resource_error from error
                raise ConnectionLostError(f"cannot reach {address.location}: {error}") from error
            # libzmq connects asynchronously, so the URL must stay valid until the handshake ends.
            self._endpoint_resources = exit_stack.pop_all()
        try:
            self._start_connecting(endpoint)
        except (OSError, zmq.ZMQError) as error:
            self.close()
            if resource_error := translate_resource_error(error):
                raise resource_error from error
            raise UnavailableError(f"cannot connect to {address.location}: {error}") from error
        except BaseException:
            self.close()
            raise

    def _start_connecting(self, endpoint: _Endpoint) -> None:
        for name, value in endpoint.socket_options.items():
            setattr(self.socket, name, value)
        self.socket.immediate = 1  # Makes `send` fail while there is no connection.
        self.socket.reconnect_ivl = -1
        self._poller = select.poll()
        self._poller.register(self.socket.fileno(), select.POLLIN)
        monitor_url = f"inproc://{os.urandom(8).hex()}"
        self._monitor = create_socket(self.socket.context, zmq.PAIR)
        self._monitor.connect(monitor_url)
        self.socket.monitor(monitor_url, _HANDSHAKE_EVENTS)
        # libzmq reports nothing if it has no descriptor for the stream, so check that one is free.
        os.close(os.dup(self.socket.fileno()))
        self.socket.connect(endpoint.url)

    def wait_for_handshake(self, timeout: float) -> bool:
        """Return whether the handshake completes within `timeout` seconds.

        Raises:
            AuthenticationError: The server does not allow the key.
            ConnectionLostError: The handshake failed for another reason.
        """
        while self._monitor is not None:
            if not wait_for_message(self._monitor, timeout):
                return False
            notification = recv_monitor_message(self._monitor)
            event = notification["event"]
            if event == zmq.Event.CONNECTED:
                self._stream_descriptor = notification["value"]
                continue
            self._stop_monitor()
            if event != zmq.Event.HANDSHAKE_SUCCEEDED:
                raise self._create_handshake_error(event)
            self.socket.get(ZMQ_EVENTS)  # Makes the socket attach the new connection.
        return True

    def _create_handshake_error(self, event: int) -> Exception:
        location, key_file = self._address
        if event == zmq.Event.HANDSHAKE_FAILED_AUTH:
            return AuthenticationError(
                f"{location} does not allow the key {key_file}; create one with `shardivf keygen`"
            )
        if key_file and self._stream_descriptor is not None and _is_zeromq_server(location):
            return HandshakeError(
                f"{location} aborted the handshake with the key {key_file}; "
                "was the key created for this server?"
            )
        return _create_missing_server_error(self._address)

    def send(self, message: bytes) -> None:
        """Queue `message` without blocking, or raise `ConnectionLostError`."""
        try:
            self.socket.send(message, _DONTWAIT)
        except zmq.Again:
            raise self.create_disconnect_error() from None

    def receive_reply(self, timeout: float) -> Reply | None:
        """Return the next reply, or None if there is none after at most `timeout` seconds.

        Any event on the socket, such as a disconnect, ends the wait early. Signals do not extend
        it, whereas pyzmq restarts the timeout of a blocking `recv` after each signal.
        """
        # The descriptor is edge-triggered, and reading the events rearms it.
        if not self.socket.get(ZMQ_EVENTS) & ZMQ_POLLIN and not self._poller.poll(1000 * timeout):
            return None
        try:
            # This copies, because a `zmq.Frame` swallows a KeyboardInterrupt in its destructor.
            message = self.socket.recv(_DONTWAIT)
        except zmq.Again:
            return None
        return decode_reply(message)

    def has_transfer_advanced(self) -> bool:
        """Return whether a large TCP transfer has advanced since the previous call.

        Only Linux provides the counters, so the result is always False on other systems.
        """
        if not self._address.key_file or self._stream_descriptor is None:
            return False
        previous_bytes = self._transferred_bytes
        if sys.platform == "linux":
            with (
                contextlib.suppress(OSError, struct.error),
                socket.socket(fileno=os.dup(self._stream_descriptor)) as stream,
            ):
                info = stream.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _TCP_BYTE_COUNTERS.size)
                self._transferred_bytes = sum(_TCP_BYTE_COUNTERS.unpack(info))
        return self._transferred_bytes >= previous_bytes + _MIN_PROGRESS_BYTES

    def is_disconnected(self) -> bool:
        """Return whether the socket can neither send nor receive. Requires a finished handshake."""
        return not self.socket.get(ZMQ_EVENTS)

    def create_disconnect_error(self) -> ConnectionLostError:
        return ConnectionLostError(
            f"the server at {self._address.location} stopped, or the connection to it was lost"
        )

    def close(self) -> None:
        if not self.socket.closed:
            self._stop_monitor()
            self.socket.close()

    def _stop_monitor(self) -> None:
        if self._monitor is not None:
            # Events are disabled first, because one with no receiver blocks libzmq's I/O thread.
            self.socket.monitor(None, 0)
            self._monitor.close(0)
            self._monitor = None
        self._endpoint_resources.close()


def _get_context() -> zmq.Context:
    """Return the ZeroMQ context of this process, and create it on first use."""
    pid = os.getpid()
    if pid not in _contexts_by_pid:
        _contexts_by_pid.setdefault(pid, create_context())  # Another thread may have been first.
    return _contexts_by_pid[pid]


def _find_endpoint(address: Address, exit_stack: contextlib.ExitStack) -> _Endpoint:
    """Return the endpoint for `address`, which is valid until `exit_stack` is closed."""
    if address.key_file:
        key = load_client_key(address.key_file)
        url = resolve_endpoint(address.location)
        curve_options = {
            "curve_publickey": key.public_key,
            "curve_secretkey": key.secret_key,
            "curve_serverkey": key.server_key,
        }
        return _Endpoint(url, curve_options | get_tcp_options(url))
    socket_path = owner_file.find_server_socket(address.location)
    if socket_path is None:
        _validate_directory_access(address.location)
        raise _create_missing_server_error(address)
    short_path = exit_stack.enter_context(owner_file.shorten_socket_path(socket_path))
    return _Endpoint(f"ipc://{short_path}", {})


def _validate_directory_access(index_directory: str) -> None:
    """Raise `UnavailableError` for a path that would stay unreachable after a server starts."""
    try:
        os.stat(os.path.join(index_directory, owner_file.OWNER_FILE))
    except FileNotFoundError:
        pass
    except (NotADirectoryError, PermissionError) as error:
        raise UnavailableError(f"cannot connect to {index_directory}: {error.strerror}") from error


def _is_zeromq_server(url: str) -> bool:
    """Return whether `url` sends a ZeroMQ greeting.

    A tunnel or proxy whose backend is down also accepts and closes connections, but sends nothing.
    """
    with (
        contextlib.suppress(OSError),
        socket.create_connection(parse_tcp_url(url), timeout=1) as stream,
    ):
        return stream.recv(1) == _ZMTP_SIGNATURE_BYTE
    return False


def _create_missing_server_error(address: Address) -> ConnectionLostError:
    if address.key_file:
        return ConnectionLostError(
            f"no server is listening at {address.location}; see `shardivf serve --listen`"
        )
    return ConnectionLostError(owner_file.describe_missing_server(address.location))
