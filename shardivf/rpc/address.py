"""Server addresses: the served index directory, or a TCP URL with a client key file."""

import socket
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from shardivf.errors import AuthenticationError, InvalidInputError
from shardivf.model.options import validate_path


class Address(NamedTuple):
    """Identifies a server.

    Attributes:
        location: The index directory, or a URL of the form `tcp://HOST:PORT`.
        key_file: The path of the client key for a TCP URL, and None for a directory.
    """

    location: str
    key_file: str | None = None


def validate_address(address: Any, key_file: Any) -> Address:
    """Validate the `address` and `key_file` arguments of `shardivf.connect`."""
    is_url = isinstance(address, str) and "://" in address
    if not is_url:
        if key_file is not None:
            raise InvalidInputError(
                "key_file is for a tcp:// address; "
                "a server that is addressed by its directory accepts only the directory's owner"
            )
        return Address(validate_path(address))
    parse_tcp_url(address)
    if key_file is None:
        raise AuthenticationError(
            f"{address} needs key_file=; create a key on the server's host with `shardivf keygen`"
        )
    return Address(address, validate_path(key_file))


def parse_tcp_url(url: str) -> tuple[str, int]:
    """Return the host and port of `tcp://HOST:PORT`, or raise `InvalidInputError`."""
    try:
        parts = urlsplit(url)
        if (
            parts.scheme == "tcp"
            and parts.hostname
            and parts.port is not None
            and url.endswith(f":{parts.port}")
        ):
            parts.hostname.encode("idna")  # Raises a ValueError if the host name is invalid.
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InvalidInputError(f"expected an address such as tcp://127.0.0.1:7480, not {url!r}")


def resolve_endpoint(url: str) -> str:
    """Return `url` with its host replaced by an IP address, preferring IPv4.

    Raises:
        OSError: The host name does not resolve.
    """
    host, port = parse_tcp_url(url)
    if host == "*":
        host = "0.0.0.0"
    candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, socket_address in candidates:
        if family == socket.AF_INET:
            return f"tcp://{socket_address[0]}:{port}"
    *_, socket_address = candidates[0]
    return f"tcp://[{socket_address[0]}]:{port}"


def get_tcp_options(endpoint: str) -> dict[str, int]:
    """Return the ZeroMQ socket options for either end of a connection to a resolved `endpoint`.

    With these options, an unreachable peer is disconnected within two minutes.
    """
    return {
        "ipv6": "[" in endpoint,
        "tcp_keepalive": 1,
        "tcp_keepalive_idle": 60,  # Seconds.
        "tcp_keepalive_intvl": 10,  # Seconds.
        "tcp_keepalive_cnt": 5,
        "tcp_maxrt": 110_000,  # Milliseconds.
    }
