"""The file `owner.json`, and the private directories that hold Unix sockets.

`owner.json` names the process that has an index directory open, and the location of its sockets.
It is informational: only the directory lock decides who owns the index.
"""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from shardivf.errors import translate_resource_error

# These are entries of the index directory.
OWNER_FILE = "owner.json"
LOCK_FILE = "lock"
KEYS_DIRECTORY = "shardivf-keys"
# It exists while the index is served, for clients that see a different temporary directory.
SOCKET_DIRECTORY = "shardivf-sockets"

# The name of the server's socket in either socket directory.
SERVER_SOCKET = "server"
_SOCKET_DIRECTORY_PREFIX = "shardivf-sockets-"
# The limit of macOS. That of Linux is 107.
_MAX_SOCKET_PATH_BYTES = 103
# A longer temporary directory is not used, since socket paths in it could exceed that limit.
_MAX_PARENT_PATH_BYTES = 50
_FALLBACK_PARENT = "/tmp"


class OwnerInfo(msgspec.Struct, frozen=True):
    """The contents of `owner.json`. Other versions of shardivf read the keys given as `name`."""

    pid: int = msgspec.field(name="pid")
    socket_directory: str = msgspec.field(name="sockets")
    is_serving: bool = msgspec.field(name="serving")
    directory_identity: tuple[int, int] | None = msgspec.field(name="folder")


class SocketDirectory:
    """A private temporary directory with a short path, which is created on first use.

    Attributes:
        directory: Its path.
        index_socket: The path of the server's socket in `SOCKET_DIRECTORY`, if there is one.
    """

    def __init__(self) -> None:
        name = _SOCKET_DIRECTORY_PREFIX + secrets.token_hex(8)
        self.directory = os.path.join(_choose_parent_directory(), name)
        self.index_socket: str | None = None
        self._is_created = False

    def get_socket_path(self, name: str) -> str:
        """Return the path for the socket `name`, creating the directory if it is missing."""
        if not (self._is_created and os.path.isdir(self.directory)):
            os.mkdir(self.directory, 0o700)
            self._is_created = True
        return os.path.join(self.directory, name)

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


def _choose_parent_directory() -> str:
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError:
        # No temporary directory is writable, which is an error only once a socket is needed.
        return _FALLBACK_PARENT
    return parent if len(os.fsencode(parent)) <= _MAX_PARENT_PATH_BYTES else _FALLBACK_PARENT


def create_socket_directory(index_directory: str) -> str | None:
    """Return the path for a socket in `index_directory`, or None if it cannot be made private."""
    directory = os.path.join(index_directory, SOCKET_DIRECTORY)
    with contextlib.suppress(OSError):
        os.mkdir(directory, 0o700)
        status = os.stat(directory)
        # Some file systems ignore the mode or map the owner.
        if status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            return os.path.join(directory, SERVER_SOCKET)
    return None


def remove_socket_directory(index_descriptor: int) -> None:
    """Remove `SOCKET_DIRECTORY`. The caller must hold the lock on the index directory."""
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(SOCKET_DIRECTORY, SERVER_SOCKET), dir_fd=index_descriptor)
    with contextlib.suppress(OSError):
        os.rmdir(SOCKET_DIRECTORY, dir_fd=index_descriptor)


def remove_stale_sockets(index_directory: str) -> None:
    """Remove the temporary socket directory of the previous owner.

    The caller must hold the lock on `index_directory`.
    """
    owner = _read_owner_info(index_directory)
    if owner is None:
        return
    directory = Path(owner.socket_directory)
    if not directory.name.startswith(_SOCKET_DIRECTORY_PREFIX):
        return
    with contextlib.suppress(OSError, ValueError):
        if all(path.is_socket() for path in directory.iterdir()):
            shutil.rmtree(directory)


@contextlib.contextmanager
def shorten_socket_path(path: str) -> Iterator[str]:
    """Yield an alias of `path` that fits a socket address, and is valid inside the block.

    ZeroMQ takes only UTF-8, so other paths get an alias too. An alias resolves only on Linux.
    """
    if path.isprintable() and len(path.encode()) <= _MAX_SOCKET_PATH_BYTES:
        yield path
        return
    directory, name = os.path.split(path)
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def get_directory_identity(path: str) -> tuple[int, int] | None:
    """Return the device and inode numbers of `path`, or None if they cannot be read.

    They are equal for all paths to one directory, and differ for a copy of it.
    """
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def encode_owner_info(index_directory: str, sockets: SocketDirectory, is_serving: bool) -> bytes:
    """Return the contents of `owner.json` that name this process as the owner."""
    identity = get_directory_identity(index_directory)
    owner = OwnerInfo(os.getpid(), sockets.directory, is_serving, identity)
    # Unlike `msgspec.json`, `json` preserves the surrogate escapes of a path that is not UTF-8.
    return json.dumps(msgspec.to_builtins(owner)).encode()


def _read_owner_info(index_directory: str) -> OwnerInfo | None:
    """Return None if `owner.json` is missing or invalid, or was copied from another directory."""
    try:
        content = json.loads(Path(index_directory, OWNER_FILE).read_bytes())
        owner = msgspec.convert(content, OwnerInfo)
    except (OSError, ValueError) as error:
        if resource_error := translate_resource_error(error):
            raise resource_error from error
        return None
    return owner if owner.directory_identity == get_directory_identity(index_directory) else None


def find_server_socket(index_directory: str) -> str | None:
    """Return the path of a listening socket of the server for `index_directory`, or None.

    The path must be passed through `shorten_socket_path` before connecting.
    """
    owner = _read_owner_info(index_directory)
    if owner is None or not owner.is_serving:
        return None
    temporary_socket = os.path.join(owner.socket_directory, SERVER_SOCKET)
    candidates = (
        temporary_socket,
        os.path.join(index_directory, SOCKET_DIRECTORY, SERVER_SOCKET),
        # This enters the server's mount namespace, for file systems that cannot hold a socket.
        f"/proc/{owner.pid}/root{temporary_socket}",
    )
    return next(filter(is_listening, candidates), None)


def is_listening(path: str) -> bool:
    """Return whether `path` is a listening socket that this user owns, or any user's for root."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            # Another user may have created a socket at a stale path.
            if os.geteuid() not in (0, os.stat(path).st_uid):
                return False
            with shorten_socket_path(path) as short_path:
                probe.connect(short_path)
        except BlockingIOError:  # The listener's backlog is full.
            return True
        except (OSError, ValueError) as error:
            if resource_error := translate_resource_error(error):
                raise resource_error from error
            return False
        return True


def describe_lock_holder(index_directory: str) -> str:
    """Return the error message for an `index_directory` that another process has locked."""
    owner = _read_owner_info(index_directory)
    holder = f"process {owner.pid}" if owner else "another process"
    if owner and owner.is_serving:
        return (
            f"{index_directory} is being served by {holder}; "
            f"use shardivf.connect({index_directory!r})"
        )
    return (
        f"{index_directory} is open in {holder}; close it there, "
        f"or run {format_serve_command(index_directory)} to share it between processes"
    )


def describe_missing_server(index_directory: str) -> str:
    """Return the error message for a connection to an `index_directory` that has no server."""
    command = format_serve_command(index_directory)
    return f"no server is serving {index_directory}; start one with {command}, or use shardivf.open"


def format_serve_command(index_directory: str) -> str:
    return f"`shardivf serve {shlex.quote(index_directory)}`"
