"""The server's ZeroMQ sockets, and the permission that a client has through each of them."""

import contextlib
import os
import time
from typing import override

import zmq
from zmq.auth.thread import ThreadAuthenticator

from shardivf.common.owner_file import SERVER_SOCKET, SocketDirectory, shorten_socket_path
from shardivf.errors import InvalidInputError, UnavailableError
from shardivf.model import limits
from shardivf.model.request_table import Permission
from shardivf.rpc.address import get_tcp_options, parse_tcp_url, resolve_endpoint
from shardivf.rpc.keys import load_allowed_clients, load_server_secret
from shardivf.rpc.protocol import MAX_SMALL_MESSAGE_BYTES
from shardivf.server.authorization import KeyAllowlist
from shardivf_workers.sockets import create_context, create_socket

# The numbers of messages that libzmq buffers for one client, in each direction.
RECEIVE_HIGH_WATER_MARK = 16
SEND_HIGH_WATER_MARK = 4096
# The number of connections that the kernel queues before they are accepted.
CONNECTION_BACKLOG = 1024
HANDSHAKE_TIMEOUT_SECONDS = 10
# How often the local listener checks that its socket file still exists.
REBIND_INTERVAL_SECONDS = 0.1
_AUTHENTICATION_DOMAIN = "shardivf"


def validate_listen_url(index_directory: str, url: str) -> None:
    """Raise `InvalidInputError` for the mistakes that are detectable before the index is opened."""
    parse_tcp_url(url)
    if not load_allowed_clients(index_directory):
        raise InvalidInputError(
            f"no client could use {url}; first create a key with `shardivf keygen DIR KEY_FILE`"
        )


class Listener:
    """A ROUTER socket. Only the front end's thread may use it once the server runs."""

    def __init__(self, context: zmq.Context) -> None:
        self.socket = create_socket(context, zmq.ROUTER)
        self.socket.maxmsgsize = limits.MAX_MESSAGE_BYTES
        self.socket.router_mandatory = True  # Makes `send` fail if the client is unreachable.
        self.socket.backlog = CONNECTION_BACKLOG
        self.socket.rcvhwm = RECEIVE_HIGH_WATER_MARK
        self.socket.sndhwm = SEND_HIGH_WATER_MARK

    def get_permission(self, message: zmq.Frame) -> Permission:
        """Return the permission of the client that sent `message`."""
        raise NotImplementedError

    def run_periodic_tasks(self) -> None:
        """Run housekeeping. The front end calls this on every tick."""

    def close(self) -> None:
        self.socket.close()


class LocalListener(Listener):
    """Listens on Unix sockets in the temporary directory and in the index directory.

    It needs only one of the two. Each is in a subdirectory that only this user can access.
    """

    def __init__(self, context: zmq.Context, socket_directory: SocketDirectory) -> None:
        super().__init__(context)
        self._socket_directory = socket_directory
        self._next_rebind_time = 0.0
        has_index_socket = self._try_bind_index_socket(socket_directory.index_socket)
        try:
            self._bind_temporary_socket()
        except OSError, zmq.ZMQError:
            if not has_index_socket:
                raise

    @override
    def get_permission(self, message: zmq.Frame) -> Permission:
        return Permission.OWNER

    @override
    def run_periodic_tasks(self) -> None:
        """Recreate the socket file if a cleanup of the temporary directory has removed it."""
        now = time.monotonic()
        if now >= self._next_rebind_time:
            self._next_rebind_time = now + REBIND_INTERVAL_SECONDS
            with contextlib.suppress(OSError, zmq.ZMQError):
                self._bind_temporary_socket()

    def _try_bind_index_socket(self, path: str | None) -> bool:
        """Return False if the index's file system does not support a socket at `path`."""
        if path is None:
            return False
        with contextlib.suppress(OSError, zmq.ZMQError), shorten_socket_path(path) as short_path:
            self.socket.bind(f"ipc://{short_path}")
            os.chmod(short_path, 0o600)
            return True
        return False

    def _bind_temporary_socket(self) -> None:
        path = self._socket_directory.get_socket_path(SERVER_SOCKET)
        if not os.path.exists(path):
            self.socket.bind(f"ipc://{path}")


class _CredentialsProvider:
    """Adapts a `KeyAllowlist` to the interface that `zmq.auth` calls during a handshake."""

    def __init__(self, allowlist: KeyAllowlist) -> None:
        self._allowlist = allowlist

    def callback(self, domain: str, public_key: bytes) -> bool:
        return self._allowlist.is_allowed(public_key)


class TcpListener(Listener):
    """Listens on `url` with CURVE encryption.

    `zmq.auth` checks the client's key during the handshake. `get_permission` checks it again for
    each request, so that revoking a key also affects open connections.

    Attributes:
        endpoint: The bound URL, with the port that the system chose if `url` has port 0.
    """

    def __init__(self, context: zmq.Context, index_directory: str, url: str) -> None:
        super().__init__(context)
        self._allowlist = KeyAllowlist(index_directory)
        self.socket.curve_secretkey = load_server_secret(index_directory)
        self.socket.curve_server = True
        self.socket.zap_domain = _AUTHENTICATION_DOMAIN.encode()
        self.socket.handshake_ivl = 1000 * HANDSHAKE_TIMEOUT_SECONDS
        # libzmq accepts any key while no authenticator is running, so it must outlive the binding.
        self._authenticator = ThreadAuthenticator(context)
        self._authenticator.configure_curve_callback(
            _AUTHENTICATION_DOMAIN, _CredentialsProvider(self._allowlist)
        )
        self._authenticator.start()
        try:
            self.endpoint = self._bind_socket(url)
        except BaseException:
            self.close()
            raise

    @override
    def get_permission(self, message: zmq.Frame) -> Permission:
        # The authenticator sets this property to the client's public key.
        return self._allowlist.get_permission(str(message.get("User-Id")).encode())

    @override
    def close(self) -> None:
        super().close()
        self._authenticator.stop()

    def _bind_socket(self, url: str) -> str:
        try:
            endpoint = resolve_endpoint(url)
            for name, value in get_tcp_options(endpoint).items():
                setattr(self.socket, name, value)
            self.socket.bind(endpoint)
        except (OSError, zmq.ZMQError) as error:
            raise UnavailableError(f"cannot listen on {url}: {error.strerror}") from error
        return self.socket.get_string(zmq.LAST_ENDPOINT)


class ListenerGroup:
    """Owns the ZeroMQ context and the listeners of one server."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._context = create_context()
        # The first zero-copy frame starts pyzmq's garbage collector thread, which needs
        # descriptors. It is created now, because the process may have none left later.
        zmq.Frame(bytes(MAX_SMALL_MESSAGE_BYTES + 1), track=True)

    def add_local_listener(self, socket_directory: SocketDirectory) -> None:
        self.listeners.append(LocalListener(self._context, socket_directory))

    def add_tcp_listener(self, index_directory: str, url: str) -> str:
        """Listen on `url`, and return the bound endpoint."""
        listener = TcpListener(self._context, index_directory, url)
        self.listeners.append(listener)
        return listener.endpoint

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()
        self._context.destroy()
