"""Which permission a client key has, and which requests a permission allows."""

import contextlib
import threading
import time

from shardivf.errors import AuthenticationError, Error, InvalidInputError
from shardivf.model.request_table import REQUEST_SPECS, Permission
from shardivf.model.requests import Request
from shardivf.rpc.keys import load_allowed_clients

# A revoked key stops working within this time, even on an open connection.
MAX_ALLOWLIST_AGE_SECONDS = 1.0
# An unknown key reloads the allowlist, so that a new key works at once, but at most this often.
MIN_RELOAD_INTERVAL_SECONDS = 0.005


def authorize_request(request: Request, permission: Permission) -> None:
    """Raise an error unless a client with `permission` may send `request`."""
    required_permission = REQUEST_SPECS[type(request)].permission
    if permission >= required_permission:
        return
    if required_permission is Permission.OWNER:
        raise InvalidInputError(
            "a snapshot writes to the server's disk, so it is not allowed over TCP; "
            "create it on the server's host"
        )
    raise AuthenticationError(
        "this key is read-only; create one with write permission with `shardivf keygen`"
    )


class KeyAllowlist:
    """A thread-safe cache of the client keys that `index_directory` allows.

    Keys are Z85-encoded CURVE public keys.
    """

    def __init__(self, index_directory: str) -> None:
        self._index_directory = index_directory
        self._lock = threading.Lock()
        self._load_time = time.monotonic()
        self._may_write_by_key = load_allowed_clients(index_directory)

    def is_allowed(self, public_key: bytes) -> bool:
        """Return whether a client with `public_key` may connect."""
        with self._lock:
            is_known = public_key in self._may_write_by_key
            self._reload_if_older_than(
                MAX_ALLOWLIST_AGE_SECONDS if is_known else MIN_RELOAD_INTERVAL_SECONDS
            )
            return public_key in self._may_write_by_key

    def get_permission(self, public_key: bytes) -> Permission:
        """Return a connected client's permission, or raise `AuthenticationError` if revoked."""
        with self._lock:
            self._reload_if_older_than(MAX_ALLOWLIST_AGE_SECONDS)
            may_write = self._may_write_by_key.get(public_key)
        if may_write is None:
            raise AuthenticationError(
                "this key is no longer allowed; create another with `shardivf keygen`"
            )
        return Permission.WRITE if may_write else Permission.READ

    def _reload_if_older_than(self, max_age_seconds: float) -> None:
        """Requires `_lock`. If the files are unreadable, the previous allowlist stays in effect."""
        now = time.monotonic()
        if now >= self._load_time + max_age_seconds:
            self._load_time = now
            with contextlib.suppress(Error):  # For example, the process is out of descriptors.
                self._may_write_by_key = load_allowed_clients(self._index_directory)
