"""The exception classes that shardivf raises, and the translation of resource errors to them."""

import errno
from typing import NamedTuple

from shardivf_workers.shared_memory import SharedMemoryError


class Error(Exception):
    """The base class of all shardivf exceptions."""

    written: int = 0
    """For a write that was split into batches, the number of rows committed before it failed."""


class InvalidInputError(Error, ValueError):
    """An argument is invalid or exceeds a limit. Nothing was written."""


class DuplicateIdError(InvalidInputError):
    """An id passed to `insert` already exists, or occurs twice in the call."""


class UnavailableError(Error):
    """The index cannot serve the request.

    The causes are an unreachable server, a worker that does not restart, a timeout, a closed
    handle, a directory that another process has locked, and resource exhaustion.
    """


class OutcomeUnknownError(Error):
    """A write was sent and no response arrived in time. It is applied atomically or not at all."""


class StorageError(Error):
    """The disk is full or failing, or this version cannot open the directory."""


class CorruptionSite(NamedTuple):
    """The position of corrupt data. `problem` is a phrase such as "is truncated"."""

    path: str
    offset: int
    problem: str


class CorruptionError(StorageError):
    """A file of the index is corrupt or missing."""

    site: CorruptionSite
    """Set only in the process that detected the corruption."""

    @classmethod
    def from_site(cls, path: str, offset: int, problem: str) -> CorruptionError:
        """Create the error for a `problem` at byte `offset` of the file `path`."""
        error = cls(
            f"{path} {problem} at offset {offset}; restore a snapshot, "
            "or recover the intact records with `shardivf check --salvage`"
        )
        error.site = CorruptionSite(path, offset, problem)
        return error


class AuthenticationError(Error):
    """The client key is missing or unknown, or is read-only and the request needs write access."""


# A client uses this table to raise the exception class that a server's response names.
ERROR_CLASSES_BY_NAME: dict[str, type[Error]] = {
    "Error": Error,
    "InvalidInputError": InvalidInputError,
    "DuplicateIdError": DuplicateIdError,
    "UnavailableError": UnavailableError,
    "OutcomeUnknownError": OutcomeUnknownError,
    "StorageError": StorageError,
    "CorruptionError": CorruptionError,
    "AuthenticationError": AuthenticationError,
}


def translate_resource_error(error: BaseException) -> UnavailableError | None:
    """Return the exception to raise if `error` reports resource exhaustion, and otherwise None."""
    error_number = getattr(error, "errno", None)
    if isinstance(error, SharedMemoryError):
        return UnavailableError(str(error))
    if isinstance(error, MemoryError) or error_number == errno.ENOMEM:
        return UnavailableError("out of memory; free some or use smaller batches, and try again")
    if error_number in (errno.EMFILE, errno.ENFILE):
        return UnavailableError(
            "out of file descriptors; close some or raise `ulimit -n`, and try again"
        )
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return UnavailableError(
            "cannot start a thread; free some memory or raise `ulimit -u`, and try again"
        )
    return None
